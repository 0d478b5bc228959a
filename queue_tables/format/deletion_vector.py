"""Paimon's deletion vector: a Roaring bitmap of the rows of one data file that no longer count.

An index file holds several. Each is its length, a magic number that tells the bitmap's width, the bitmap, and a
CRC-32 of the magic number and the bitmap.
"""

import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from queue_tables.errors import CorruptFileError

_MAGIC_32, _MAGIC_64 = (1581511376).to_bytes(4, "big"), (1681511377).to_bytes(4, "little")
_FRAME_BYTES = 8  # the length and the checksum


class VectorLocation(NamedTuple):
    """Where a data file's deletion vector is stored."""

    index_path: str
    index_size_bytes: int
    start: int
    length: int

    @property
    def most_bytes(self) -> int:
        """How much to read. Paimon's length includes the frame for one width, but not for the other."""
        return min(self.length + _FRAME_BYTES, self.index_size_bytes - self.start)


def decode_vector(data: bytes, path: str) -> NDArray[np.int64]:
    """The positions of the deleted rows, in ascending order. `data` may go on beyond the vector."""
    from pyroaring import BitMap, BitMap64  # most programs are spared its import

    end = 4 + int.from_bytes(data[:4], "big")
    body = data[4:end]
    if body[:4] not in (_MAGIC_32, _MAGIC_64) or data[end : end + 4] != zlib.crc32(body).to_bytes(4, "big"):
        raise CorruptFileError(path, "a deletion vector in it is damaged")
    try:
        bitmap = BitMap.deserialize(body[4:]) if body[:4] == _MAGIC_32 else BitMap64.deserialize(body[4:])
    except ValueError as error:
        raise CorruptFileError(path, f"a deletion vector in it is no Roaring bitmap ({error})") from error
    return np.array(bitmap.to_array(), np.int64)
