"""Checksums for a data file that is too large to be fetched and checked as a whole.

Parquet's page checksums leave out the page headers, where one changed byte can make a page decode to other
values. So in their place the footer holds a CRC-32 for each block of the pages. The footer's own lies in the four
bytes before it, where no Parquet reader looks.
"""

import zlib
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from queue_tables.core.metadata.documents import decode_document, encode_document
from queue_tables.errors import CorruptFileError, UnsupportedFeatureError
from queue_tables.format.parquet import TRAILER_BYTES, footer_bytes

BLOCKS_KEY = b"queue.block-checksums"
_CHECKSUM_BYTES = 4
_BLOCK_BYTES = 64 * 2**10


class BlockSink:
    """A file for pyarrow to write to, which passes the bytes on and takes their checksums."""

    closed = False

    def __init__(self, write: Callable[[Any], object]) -> None:
        self._write = write
        self._checksums: list[int] = []
        self._footer: list[bytes] | None = None
        self.size_bytes = 0

    def write(self, data: bytes | memoryview) -> None:
        if self._footer is not None:
            self._footer.append(bytes(data))
            return
        rest = memoryview(data)
        while rest:
            used = self.size_bytes % _BLOCK_BYTES
            part, rest = rest[: _BLOCK_BYTES - used], rest[_BLOCK_BYTES - used :]
            self._checksums.append(zlib.crc32(part, self._checksums.pop() if used else 0))
            self.size_bytes += len(part)
        self._write(data)

    def finish(
        self, writer: pq.ParquetWriter, entries: dict[bytes, bytes], mend: Callable[[bytes], bytes] = bytes
    ) -> None:
        """Close the writer that writes here. Its footer gets these entries, and then passes through `mend`."""
        body = {"block_bytes": _BLOCK_BYTES, "size_bytes": self.size_bytes, "crc32": self._checksums}
        writer.add_key_value_metadata(entries | {BLOCKS_KEY: encode_document(body)})
        self._footer = []
        writer.close()
        ending = b"".join(self._footer)
        if footer_bytes(ending) != len(ending):
            raise UnsupportedFeatureError(
                f"pyarrow {pa.__version__} writes more than a footer when it closes a file, and those bytes "
                "would have no checksum. Install an earlier pyarrow."
            )
        footer = mend(ending)
        self._write(footer_checksum(footer) + footer)
        self.size_bytes += _CHECKSUM_BYTES + len(footer)


def read_footer(file: Any, size_bytes: int, path: str) -> bytes:
    """The checked footer of a file that a BlockSink has finished, with its trailer."""
    file.seek(size_bytes - TRAILER_BYTES)
    count = _CHECKSUM_BYTES + footer_bytes(file.read(TRAILER_BYTES))
    if count <= size_bytes:
        file.seek(size_bytes - count)
        data: bytes = file.read(count)
        if len(data) == count and data[:_CHECKSUM_BYTES] == footer_checksum(data[_CHECKSUM_BYTES:]):
            return data[_CHECKSUM_BYTES:]
    raise CorruptFileError(path, "the checksum of its footer is wrong")


def footer_checksum(footer: bytes) -> bytes:
    return zlib.crc32(footer).to_bytes(_CHECKSUM_BYTES, "little")


class BlockSource:
    """A file for pyarrow to read pages from, which checks each block that a read touches."""

    closed = False

    def __init__(self, file: Any, footer_entry: bytes, path: str) -> None:
        self._file, self._path, self._position = file, path, 0
        self._block_bytes, self._size_bytes, self._checksums = decode_document(
            footer_entry, path, lambda body: (body["block_bytes"], body["size_bytes"], body["crc32"])
        )

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, self._size_bytes)[whence] + offset
        return self._position

    def read(self, count: int) -> memoryview:
        block, end = self._block_bytes, min(self._position + count, self._size_bytes)
        first = self._position - self._position % block
        self._file.seek(first)
        data = memoryview(self._file.read(max(0, min(end + -end % block, self._size_bytes) - first)))
        for start in range(first, end, block):
            if zlib.crc32(data[start - first : start - first + block]) != self._checksums[start // block]:
                raise CorruptFileError(self._path, f"the checksum of the block at byte {start} is wrong")
        wanted, self._position = data[self._position - first : end - first], end
        return wanted
