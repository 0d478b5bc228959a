"""Records' times, and offsets by time. Everything here blocks.

A Kafka-shaped topic's record has the time that its producer gave it. Any other has the time of its commit.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from queue_gateway.kafka._rows import YEAR_10000_MS, is_kafka_shaped
from queue_tables import NotFoundError
from queue_tables.core.datafiles.commit_times import TimeMark
from queue_tables.core.datafiles.file_reader import FileReader, Span
from queue_tables.core.metadata.clock import timeline_of
from queue_tables.core.read.scan import Scan
from queue_tables.core.read.search import earliest_offsets, first_unconsumed, offsets_at, surviving_expiry
from queue_tables.engine import BucketId, TableStore, numbers_of, to_datetime


def commit_times_ms(store: TableStore, bucket_id: BucketId, start: int, end: int) -> list[int]:
    """For each offset from `start` up to `end`."""
    find = _marks_in_snapshots if store.definition.is_keyed else _marks_in_files
    marks = surviving_expiry(store, lambda: list(find(store, bucket_id, start, end)))
    offsets, times = zip(*marks or [TimeMark(start, store.runtime.now_ms())], strict=True)
    positions = np.maximum(np.searchsorted(offsets, np.arange(start, end), "right") - 1, 0)
    found: list[int] = np.array(times)[positions].tolist()
    return found


def first_at_time(store: TableStore, bucket_id: BucketId, time_ms: int) -> TimeMark | None:
    """The first record whose time is at least this."""
    moment = to_datetime(time_ms) if time_ms < YEAR_10000_MS else None
    if moment is None:
        return None
    if is_kafka_shaped(store.definition):
        return _first_stamped(store, bucket_id, time_ms)
    try:
        offsets = offsets_at(store, moment)
    except NotFoundError:  # the changes of that time have expired
        offsets = earliest_offsets(store)
    offset = offsets.get(bucket_id, 0)
    if offset >= store.latest()[1].range_of(bucket_id).end:
        return None
    return TimeMark(offset, commit_times_ms(store, bucket_id, offset, offset + 1)[0])


def _first_stamped(store: TableStore, bucket_id: BucketId, time_ms: int) -> TimeMark | None:
    definition = store.definition
    scan = Scan(store, definition, (), pc.field("timestamp") >= to_datetime(time_ms))
    reader = FileReader(store, definition, ["timestamp"])
    for file in filter(scan.may_match, store.latest_files().by_bucket.get(bucket_id, ())):
        offset = file.start
        for rows in reader.read_span(Span.of([file])):
            times_ms = numbers_of(rows["timestamp"].combine_chunks()) // 1000
            if len(late := np.flatnonzero(times_ms >= time_ms)):
                return TimeMark(offset + int(late[0]), int(times_ms[late[0]]))
            offset += len(rows)
    return None


def _marks_in_files(store: TableStore, bucket_id: BucketId, start: int, end: int) -> Iterator[TimeMark]:
    reader, live = FileReader(store, store.definition, ()), store.files_from(store.snapshots.head)
    timeline = timeline_of(store, live.snapshot)
    for file in live.holding(bucket_id, start, end):
        for offset, time_ms in reader.commit_times(file):
            yield TimeMark(offset, timeline.stored_ms(time_ms))


def _marks_in_snapshots(store: TableStore, bucket_id: BucketId, start: int, end: int) -> Iterator[TimeMark]:
    head, low = store.snapshots.head, 1
    ends, timeline = store.state(head).ends(), timeline_of(store, head)
    while start < end:
        snapshot = store.snapshots.get(first_unconsumed(store, {**ends, bucket_id: start}, low, head))
        if snapshot is None:
            return
        yield TimeMark(start, timeline.snapshot_ms(snapshot))
        start, low = store.state(snapshot).range_of(bucket_id).end, snapshot.id + 1
