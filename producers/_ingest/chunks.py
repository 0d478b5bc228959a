"""The bytes of a file or a pipe, decompressed, in chunks of bounded size.

Invariant: unless they are compressed, bytes that a pipe has delivered are passed on when it pauses.
"""

import io
import itertools
import re
import select
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from queue_tables import InvalidArgumentError, StorageError

CHUNK_BYTES = 4 * 1024 * 1024

_MAGIC_BYTES = 16
_GATHER_SECONDS = 0.1
_PAUSE_SECONDS = 0.01
_CODECS = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P)"),
}


def open_path(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise InvalidArgumentError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def size_of(stream: BinaryIO) -> int | None:
    """The size of a stream that stands at its start and can be read again, else None."""
    with _explaining_failed_read():
        if not hasattr(stream, "seekable") or not stream.seekable() or stream.tell() != 0:
            return None
        size = stream.seek(0, io.SEEK_END)
        stream.seek(0)
    return size


def read_chunks(
    stream: BinaryIO, on_read: Callable[[int], None] | None = None, *, max_bytes: int | None = None
) -> Iterator[bytes]:
    """Yield what the stream has ready. `on_read` is told the number of bytes so far."""
    read = getattr(stream, "read1", stream.read)
    position, ended, max_bytes = 0, False, max_bytes or CHUNK_BYTES
    while not ended:
        with _explaining_failed_read():
            reads = [_checked(read(max_bytes))]
            size, ended = len(reads[0]), not reads[0]
            # A pipe holds only 64 KiB, which would make a fast writer's batches tiny.
            deadline = time.monotonic() + _GATHER_SECONDS
            while not ended and size < max_bytes and time.monotonic() < deadline and is_ready(stream):
                reads.append(_checked(read(max_bytes - size)))
                size, ended = size + len(reads[-1]), not reads[-1]
        position += size
        if on_read:
            on_read(position)
        if size:
            yield b"".join(reads)


def _checked(data: object) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidArgumentError(
            f"The stream gave {data!r:.40} instead of bytes. Open it in binary mode, and let it block."
        )
    return bytes(data)


@contextmanager
def _explaining_failed_read() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:  # the last two come from a stream that decompresses
        raise StorageError(f"Reading the input failed: {error}. Check it and try again.") from error


def is_ready(stream: BinaryIO, seconds: float = _PAUSE_SECONDS) -> bool | None:
    """Whether something can be read within that time, or None if the stream cannot tell."""
    try:
        return bool(select.select([stream], [], [], seconds)[0])
    except (OSError, ValueError, TypeError):
        return None


def peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Enough of the start to tell what kind of file this is, and all the chunks again."""
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= _MAGIC_BYTES or b"\n" in head:
            break
    return head, itertools.chain([head], chunks)


def codec_of(head: bytes) -> str | None:
    return next((codec for codec, magic in _CODECS.items() if magic.match(head)), None)


def decompress(chunks: Iterator[bytes], codec: str) -> Iterator[bytes]:
    try:
        with pa.CompressedInputStream(_ChunkFile(chunks), codec) as stream:
            while chunk := stream.read(CHUNK_BYTES):
                yield chunk
    except (OSError, pa.ArrowException) as error:
        raise InvalidArgumentError(
            f"The {codec} input is damaged or cut short ({error}). Get a complete copy."
        ) from error


def spool(chunks: Iterable[bytes], cleanup: ExitStack) -> BinaryIO:
    """Copy the chunks to a nameless temporary file, so that they can be read more than once."""
    with explaining_lack_of_room():
        copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        copy.writelines(chunks)
        copy.seek(0)
    return copy


@contextmanager
def explaining_lack_of_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot keep a temporary copy of the input: {error}. Set TMPDIR to a folder with room for it."
        ) from error


class _ChunkFile(io.RawIOBase):
    """Chunks as a file, which Arrow can decompress."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._current = chunks, io.BytesIO()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        if data := self._current.read(size):
            return data
        self._current = io.BytesIO(next(self._chunks, b""))
        return self._current.read(size)
