"""When the rows of a merged or cut file were committed, kept in its footer so that it outlives their snapshots."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray

from queue_tables.core.datafiles.file_opener import FileOpener
from queue_tables.core.metadata.documents import decode_document, encode_document
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format.file_names import has_commit_times
from queue_tables.format.manifest import DataFile
from queue_tables.rows.buffers import array_of

COMMIT_TIME = pa.field("_commit_time", pa.timestamp("us", "UTC"))
FOOTER_KEY = b"queue.commit-times"
_MAX_MARKS = 8192

MarkArray = NDArray[np.int64]  # with a row for each TimeMark


class TimeMark(NamedTuple):
    """The commit time of the rows from `offset` up to the next mark. If marks were thinned, it may be too late."""

    offset: int
    time_ms: int


def encode_marks(marks: ArrayLike) -> bytes:
    """From a list or an array of marks."""
    kept = np.asarray(marks, np.int64).reshape(-1, 2)
    while len(kept) > _MAX_MARKS:
        kept = _thinned(kept)
    offsets, times_ms = np.diff(kept, axis=0, prepend=0).T.tolist()
    return encode_document({"offsets": offsets, "times": times_ms})


def marks_of(file: DataFile, metadata: pq.FileMetaData, path: str) -> list[TimeMark]:
    if (data := (metadata.metadata or {}).get(FOOTER_KEY)) is None:
        return [TimeMark(file.start, file.creation_ms or 0)]

    def build(body: dict[str, Any]) -> list[TimeMark]:
        return list(map(TimeMark, accumulate(body["offsets"]), accumulate(body["times"])))

    return decode_document(data, path, build)


def has_marks(file: DataFile) -> bool:
    return bool(file.source) or has_commit_times(file.name)


def marks_between(marks: ArrayLike, start: int, end: int) -> MarkArray:
    """Those for a range of offsets, without any that repeats the time before it."""
    kept = np.asarray(marks, np.int64)
    first, last = _indexes_at(kept, [start, end - 1])
    kept = kept[first : last + 1]
    kept = kept[np.r_[True, kept[1:, 1] != kept[:-1, 1]]]
    kept[0, 0] = start
    return kept


def read_marks(store: TableStore, file: DataFile) -> list[TimeMark]:
    """When a file's rows were committed. Only one that `has_marks` has to be opened for that."""
    file = store.dated(file)
    if not has_marks(file):
        return [TimeMark(file.start, file.creation_ms or 0)]
    opener = FileOpener(store.storage, store.definition)
    with opener.opened(file) as opened:
        return marks_of(file, opened.metadata, opener.describe(file))


def index_of_mark(marks: Sequence[TimeMark], offset: int) -> int:
    """The mark that covers an offset, or the first if the offset is before them all."""
    return max(0, bisect_right(marks, offset, key=lambda mark: mark.offset) - 1)


def times_at(marks: ArrayLike, offsets: ArrayLike) -> NDArray[np.int64]:
    """The commit time of each offset in milliseconds, from a list or an array of marks."""
    array = np.asarray(marks, np.int64)
    return array[:, 1].take(_indexes_at(array, offsets))


def time_column(marks: ArrayLike, offsets: ArrayLike) -> pa.Array:
    return array_of(times_at(marks, offsets) * 1000, COMMIT_TIME.type)


def _indexes_at(marks: MarkArray, offsets: ArrayLike) -> NDArray[np.intp]:
    return np.maximum(np.searchsorted(marks[:, 0], offsets, "right") - 1, 0)


def _thinned(marks: MarkArray) -> MarkArray:
    """Join neighbours under the later time, so that a seek by time may start early but never skips a row.

    The pairs that are closest in time go first, which spreads the error evenly over old and new rows.
    """
    spans = marks[1::2, 1] - marks[:-1:2, 1]
    firsts = 2 * np.flatnonzero(spans <= np.sort(spans)[len(spans) // 2])
    joined = marks.copy()
    joined[firsts, 1] = marks[firsts + 1, 1]
    return np.delete(joined, firsts + 1, axis=0)
