"""What a batch covers, and the spans that hold it. This reads metadata only, and knows nothing of Spark.

A batch is a range of offsets in each bucket. Offsets are permanent, so planning the same range again gives the
same rows whatever has been merged or expired since. A limit takes rows in the order of their commits, so that
no bucket runs ahead of the others and makes their rows late for Spark's watermark.
"""

import heapq
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, groupby
from operator import attrgetter

from queue_tables import InvalidArgumentError
from queue_tables.core.datafiles.commit_times import TimeMark
from queue_tables.core.datafiles.file_reader import FileReader, Span, plan_span
from queue_tables.core.read.scan import Scan
from queue_tables.core.read.search import Offsets, surviving_expiry
from queue_tables.engine import BucketId, TableStore
from queue_tables.format.manifest import DataFile
from spark_source._limits import Budget, Limits, Piece


def stream_spans(store: TableStore, scan: Scan, start: Offsets, end: Offsets) -> list[Span]:
    """The rows from `start` up to `end`, without the files that the scan's filter rules out."""
    return [
        part._replace(start=max(part.start, whole.start), end=min(part.end, whole.end))
        for whole in _waiting(store, start, end)[0]
        for part in scan.plan(whole.files)
    ]


def latest_offsets(store: TableStore) -> dict[BucketId, int]:
    _, state = store.latest()
    store.require_offsets(state)
    return state.ends()


def batch_end(store: TableStore, start: Offsets, target: Offsets, limits: Limits) -> dict[BucketId, int]:
    """How far towards `target` the batch that begins at `start` goes."""

    def cut() -> dict[BucketId, int]:
        waiting, reached = _waiting(store, start, target)
        if Budget(limits).covers(waiting):
            return reached
        end, budget = dict(start), Budget(limits)
        by_bucket = groupby(waiting, attrgetter("bucket_id"))
        streams = [chain(*(_pieces(store, span) for span in spans)) for _, spans in by_bucket]
        for _, pieces in groupby(heapq.merge(*streams, key=attrgetter("time_ms")), attrgetter("time_ms")):
            end |= budget.spend(list(pieces))
            if budget.is_spent:
                break
        return end

    return surviving_expiry(store, cut)


def check_reached(store: TableStore, *positions: Offsets) -> None:
    reached = latest_offsets(store)
    if any(offset > reached.get(key, 0) for offsets in positions for key, offset in offsets.items()):
        raise InvalidArgumentError(
            f"The query's position is past the end of table {store.name}. If the table was restored from a "
            "backup, start the query with a new checkpoint."
        )


def _waiting(store: TableStore, start: Offsets, end: Offsets) -> tuple[list[Span], dict[BucketId, int]]:
    """The spans in a range, and the position after them. Raises OffsetGoneError if rows have been removed.

    A gap that a rollback has left is passed over, unless the query has read some of what was taken back.
    """
    check_reached(store, start, end)
    spans, reached = [], dict(start)
    for key in sorted(key for key in end if end[key] > start.get(key, 0)):
        live = store.files_from(store.snapshots.head)
        state, position = store.state(live.snapshot), start.get(key, 0)
        while position < end[key] and (position := state.past_gaps(key, position)) < end[key]:
            spans.append(plan_span(store, live, key, position, end[key]))
            position = spans[-1].end
        reached[key] = position
    return spans, reached


def _pieces(store: TableStore, span: Span) -> Iterator[Piece]:
    for file in span.files:
        marks = (
            _merged_commit_times(store, file)
            if file.source
            else [TimeMark(file.start, file.creation_ms or 0)]
        )
        first = max(0, bisect_right(marks, span.start, key=attrgetter("offset")) - 1)
        for index in range(first, len(marks)):
            start = max(span.start, marks[index].offset)
            end = min(span.end, marks[index + 1].offset if index + 1 < len(marks) else file.end)
            if start < end:
                yield Piece(marks[index].time_ms, file, start, end)


@lru_cache(maxsize=1024)
def _merged_commit_times(store: TableStore, file: DataFile) -> list[TimeMark]:
    """From the file's footer, which many batches in a row may need."""
    return FileReader(store, store.definition, ()).commit_times(file)
