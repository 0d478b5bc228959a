"""The files with a range of a primary-key table's change records, and their times, kept or still in snapshots."""

from collections.abc import Iterator

from queue_tables.core.datafiles.commit_times import TimeMark, read_marks
from queue_tables.core.metadata.clock import timeline_of
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.kept_changes import ChangeIndex
from queue_tables.core.read.search import changes_in, first_unconsumed
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.format.snapshot import Snapshot


def files_of_changes(
    store: TableStore, bucket_id: BucketId, start: int, end: int
) -> Iterator[tuple[DataFile, Snapshot | None]]:
    """Each file with its offsets, and its snapshot unless it is a kept one. Records that are gone are left out."""
    head, low, index = store.snapshots.head, 1, ChangeIndex(store)
    ends, kept = store.state(head).ends(), index.known()
    while start < end:
        if files := kept.holding(bucket_id, start, end):
            yield from ((file, None) for file in files)
            start = files[-1].end
            continue
        snapshot = store.snapshots.get(first_unconsumed(store, {**ends, bucket_id: start}, low, head))
        span = None if snapshot is None else changes_in(store, snapshot, bucket_id).get(bucket_id)
        if (span is None or span.start > start) and (kept := index.read()).holding(bucket_id, start, end):
            continue
        if snapshot is None:
            return
        yield from ((file, snapshot) for file in (span.placed_files(snapshot.time_ms) if span else ()))
        start, low = store.state(snapshot).range_of(bucket_id).end, snapshot.id + 1


def marks_of_changes(store: TableStore, bucket_id: BucketId, start: int, end: int) -> Iterator[TimeMark]:
    timeline = timeline_of(store, store.snapshots.head)
    for file, snapshot in files_of_changes(store, bucket_id, start, end):
        if snapshot is None:
            yield from (TimeMark(at, timeline.stored_ms(time_ms)) for at, time_ms in read_marks(store, file))
        else:
            yield TimeMark(file.start, timeline.snapshot_ms(snapshot))
