"""Finding records by the timestamps that Kafka's clients see, which need not be in order.

A Kafka-shaped topic has them in a column. Any other table's record has the time of its commit.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from queue_tables.core.datafiles.commit_times import TimeMark
from queue_tables.core.datafiles.file_reader import FileReader, Span
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.row_times import commit_times_ms, first_committed_since
from queue_tables.core.read.scan import AppendScan
from queue_tables.core.read.search import earliest_offsets
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.rows.buffers import numbers_of
from queue_tables.times import to_datetime

_COLUMN = "timestamp"

Piece = tuple[int, NDArray[np.int64]]  # an offset, and the times in milliseconds of the records from there


def first_stamped_since(store: TableStore, bucket_id: BucketId, time_ms: int) -> TimeMark | None:
    if store.definition.options.routing != "kafka":
        return first_committed_since(store, bucket_id, time_ms)
    for file in filter(_scan_since(store, time_ms).may_match, _files(store, bucket_id)):
        for offset, times_ms in _times_in(store, file):
            if len(late := np.flatnonzero(times_ms >= time_ms)):
                return TimeMark(offset + int(late[0]), int(times_ms[late[0]]))
    return None


def highest_stamped(store: TableStore, bucket_id: BucketId) -> TimeMark | None:
    if store.definition.options.routing != "kafka":
        end = store.head().range_of(bucket_id).end
        if end <= earliest_offsets(store).get(bucket_id, 0):
            return None
        return first_committed_since(store, bucket_id, commit_times_ms(store, bucket_id, [end - 1])[0])
    highest_ms = -1
    for file in reversed(_files(store, bucket_id)):  # the newest usually has it, and rules the others out
        if _scan_since(store, highest_ms + 1).may_match(file):
            highest_ms = max(highest_ms, *(int(times_ms.max()) for _, times_ms in _times_in(store, file)))
    return first_stamped_since(store, bucket_id, max(highest_ms, 0))


def _files(store: TableStore, bucket_id: BucketId) -> list[DataFile]:
    return list(store.latest_files().by_bucket.get(bucket_id, ()))


def _scan_since(store: TableStore, time_ms: int) -> AppendScan:
    return AppendScan(store, store.definition, (), pc.field(_COLUMN) >= to_datetime(time_ms))


def _times_in(store: TableStore, file: DataFile) -> Iterator[Piece]:
    offset = file.start
    for rows in FileReader(store, store.definition, [_COLUMN]).read_span(Span.of([file])):
        yield offset, numbers_of(rows[_COLUMN].combine_chunks()) // 1000
        offset += len(rows)
