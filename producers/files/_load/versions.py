"""Tell whether a file is one that was seen before, even if it has grown, been compressed or has another name."""

import ctypes
import hashlib
import itertools
import os
import struct
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from producers._ingest.chunks import codec_of, decompress, open_path, peek, read_chunks
from queue_tables import InvalidArgumentError, QueueTablesError
from queue_tables.engine import ThreadStartError, forks, start_thread

Marker = Mapping[str, Any]

FILE_PREFIX = "file:"
_HASH_AHEAD_ABOVE_BYTES = 64 * 2**20
_USUAL_COMPRESSION = 8
_HEAD_BYTES = 64
# From statx(2), which Python does not offer.
_STATX = getattr(ctypes.CDLL(None), "statx", None) if sys.platform == "linux" else None
_AT_EMPTY_PATH, _STATX_BTIME, _STATX_BYTES = 0x1000, 0x800, 256
_MASK_AND_BIRTH = struct.Struct("=I76xqI")


def path_in(producer_id: str) -> str:
    return unquote(producer_id.removeprefix(FILE_PREFIX).partition("#")[0], errors="surrogateescape")


class Content(NamedTuple):
    """Some bytes, as their number and their hash."""

    size: int
    sha256: str


def text_in(marker: Marker) -> Content:
    """What a marker's file held, decompressed if the marker tells of that."""
    # An earlier version passes `text` on unchanged when the file grows, so it names the size that it is for.
    for_size, *text = marker.get("text", [None])
    return Content(*text) if for_size == marker["size"] else Content(marker["size"], marker["sha256"])


class FileVersion:
    """A file as it was when this was made: its status, and hashes of its content on demand."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = FILE_PREFIX + quote(os.fsencode(os.path.realpath(path)))
        with open_path(path) as file:
            self.status, self.born_ns = _status(file.fileno()), birth_time_ns(file.fileno())
            self.head = peek(read_chunks(file, max_bytes=_HEAD_BYTES))[0]
        self._codec = codec_of(self.head)
        # The hashes of its first bytes, by their number. None past the end.
        self._stored_starts: dict[int, str | None] = {}
        self._text_starts: dict[int, str | None] = {} if self._codec else self._stored_starts

    @forks.cached_property
    def sha256(self) -> str:
        self._hash_stored([self.status["size"]])
        return self._stored_starts[self.status["size"]] or ""

    @forks.cached_property
    def text(self) -> Content | None:
        """The content, decompressed. None if it is damaged, which reading it reports."""
        return self._hash_text([]) if self._codec else Content(self.status["size"], self.sha256)

    @property
    def times(self) -> dict[str, int | None]:
        return {"born_ns": self.born_ns, "modified_ns": self.status["modified_ns"]}

    def identity(self) -> dict[str, Any]:
        """What a marker keeps, for the methods below."""
        text = {"text": [self.status["size"], *self.text]} if self._codec and self.text else {}
        return {**self.status, "born_ns": self.born_ns, "sha256": self.sha256, **text}

    def start_hashing(self) -> None:
        """Compute a large file's `identity` in a thread. If that fails, the commit does it again and raises."""

        def prepare() -> None:
            with suppress(QueueTablesError):
                self.identity()

        if self.status["size"] * (_USUAL_COMPRESSION if self._codec else 1) > _HASH_AHEAD_ABOVE_BYTES:
            with suppress(ThreadStartError):  # then the commit does the hashing
                start_thread("hash", prepare)

    def is_unchanged_since(self, marker: Marker) -> bool:
        return self.status.items() <= marker.items()

    def hash_starts(self, markers: Sequence[Marker]) -> None:
        """Prepare `starts_with` for all these, in one pass over the file."""
        sizes = {text_in(marker).size for marker in markers} - self._text_starts.keys()
        if self._codec:
            self._hash_stored([marker["size"] for marker in markers])
            if sizes:
                self.text = self._hash_text(sizes)
        else:
            self._hash_stored(sizes)

    def starts_with(self, marker: Marker) -> bool:
        """Whether it has the marker's content, and perhaps more, be either of them compressed or not."""
        if self.is_unchanged_since(marker):
            return True
        self.hash_starts([marker])
        return self._stored_starts.get(marker["size"]) == marker["sha256"] or self.holds(text_in(marker))

    def holds(self, text: Content) -> bool:
        """Whether its decompressed content starts with that."""
        self.hash_starts([text._asdict()])
        return self._text_starts.get(text.size) == text.sha256

    def equals(self, marker: Marker) -> bool:
        """Given that it starts with the marker's content, whether it has no more than that."""
        size = self.status["size"]
        if self.is_unchanged_since(marker) or (size == marker["size"] and self.sha256 == marker["sha256"]):
            return True
        return self.text == text_in(marker) if self._codec else size == text_in(marker).size

    def is_same_file(self, marker: Marker) -> bool:
        """Whether it is the marker's file, under any name. Inodes are reused, so one alone does not tell."""
        if self.status["inode"] != marker.get("inode"):
            return False
        if self.born_ns and marker.get("born_ns"):
            return bool(self.born_ns == marker["born_ns"])
        has_grown = self.status["size"] > marker["size"]
        return bool(has_grown or self.status["modified_ns"] == marker["modified_ns"])

    def check_unchanged(self) -> None:
        with self._reopened("inode", "size", "modified_ns"):
            pass

    @contextmanager
    def _reopened(self, *unchanged: str) -> Iterator[Iterator[bytes]]:
        """The file's chunks, if those parts of its status are as they were."""
        with open_path(self.path) as file:
            now = _status(file.fileno())
            if any(now[key] != self.status[key] for key in unchanged):
                raise InvalidArgumentError(
                    f"{self.path} changed while it was read. Load it once it is finished."
                )
            yield read_chunks(file)

    def _hash_stored(self, sizes: Iterable[int]) -> None:
        if wanted := {size for size in sizes if size <= self.status["size"]} - self._stored_starts.keys():
            with self._reopened("inode") as chunks:
                self._stored_starts.update(_hashes(chunks, wanted, to_the_end=False)[0])

    def _hash_text(self, sizes: Collection[int]) -> Content | None:
        with self._reopened("inode") as chunks:
            try:
                starts, whole = _hashes(decompress(chunks, self._codec or ""), sizes, to_the_end=True)
            except InvalidArgumentError:
                starts, whole = dict.fromkeys(sizes), None
        self._text_starts.update(starts)
        return whole


def _hashes(
    chunks: Iterator[bytes], sizes: Collection[int], *, to_the_end: bool
) -> tuple[dict[int, str | None], Content]:
    """The hash of the first bytes for each of the sizes, and of all that was read."""
    starts: dict[int, str | None] = dict.fromkeys(sizes)
    digest, position, left = hashlib.sha256(), 0, sorted(sizes, reverse=True)
    for chunk in itertools.chain(chunks, [b""]):
        rest = memoryview(chunk)
        while left and (count := left[-1] - position) <= len(rest):
            digest.update(rest[:count])
            rest, position = rest[count:], left.pop()
            starts[position] = digest.hexdigest()
        if not left and not to_the_end:
            break
        digest.update(rest)
        position += len(rest)
    return starts, Content(position, digest.hexdigest())


def _status(descriptor: int) -> dict[str, int]:
    status = os.fstat(descriptor)
    return {
        "inode": status.st_ino,
        "size": status.st_size,
        "modified_ns": status.st_mtime_ns,
        "changed_ns": status.st_ctime_ns,
    }


def birth_time_ns(descriptor: int) -> int | None:
    """When the file was created, if its file system says."""
    if _STATX is None:
        return int(getattr(os.fstat(descriptor), "st_birthtime", 0) * 10**9) or None
    answer = ctypes.create_string_buffer(_STATX_BYTES)
    if _STATX(descriptor, b"", _AT_EMPTY_PATH, _STATX_BTIME, answer):
        return None
    mask, seconds, nanoseconds = _MASK_AND_BIRTH.unpack_from(answer)
    return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else None
