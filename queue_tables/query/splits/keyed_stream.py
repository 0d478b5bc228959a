"""The batches of a primary-key table's stream: where each ends, and the splits that hold it.

A negative offset is a place in the rows of one snapshot, and the others count change records. Both are fixed
once that snapshot exists, so a range gives the same rows for as long as they are kept.
"""

from collections.abc import Iterator
from itertools import chain

from msgspec.structs import replace

from queue_tables.core.datafiles.file_reader import Span
from queue_tables.core.metadata.changes import InitialPosition
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.kept_changes import ChangeIndex, find_initial_state
from queue_tables.core.read.search import Offsets, changes_in, earliest_offsets, first_unconsumed
from queue_tables.errors import MissingFileError, OffsetGoneError
from queue_tables.format.manifest import BucketId
from queue_tables.query.splits.append_stream import commits_in
from queue_tables.query.splits.limits import BatchLimits, Budget, FileSlice
from queue_tables.query.splits.model import ChangeSpan, StateSpan
from queue_tables.query.splits.reading import state_expired


def batch_end(store: TableStore, start: Offsets, target: Offsets, limits: BatchLimits) -> Offsets:
    """Under a limit, all the state comes before any change."""
    end, budget, states = dict(start), Budget(limits), _states(store, start)
    if not any(limits):
        end |= {state.bucket_id: state.end for state in states}
        return end | {key: offset for key, offset in target.items() if offset > end.get(key, 0)}
    for state in states:
        end[state.bucket_id] = _state_end(state, budget)
        if budget.is_spent:
            break
    if states:
        return end
    kept = _kept(store, start, target)
    later = _commits(store, {**start, **{span.bucket_id: span.end for span in kept}}, target)
    return end | budget.spend(chain(commits_in(store, kept), later))


def batch_splits(store: TableStore, start: Offsets, end: Offsets) -> list[StateSpan | ChangeSpan]:
    """Bucket by bucket, the state and then the changes."""
    moved = {key: offset for key, offset in start.items() if offset < end.get(key, 0)}
    states = [one._replace(end=min(one.end, end.get(one.bucket_id, 0))) for one in _states(store, moved)]
    start = {**start, **{one.bucket_id: one.end for one in states}}
    kept = _kept(store, start, end)
    commits = _commits(store, {**start, **{span.bucket_id: span.end for span in kept}}, end)
    splits: list[StateSpan | ChangeSpan] = [*states, *(ChangeSpan(*span) for span in kept)]
    splits += (ChangeSpan(file.bucket_id, low, high, [file]) for _, file, low, high, _ in chain(*commits))
    return sorted(splits, key=lambda span: (span.bucket_id, span.start))


def _states(store: TableStore, offsets: Offsets) -> list[StateSpan]:
    """For each bucket that is within its state, a span from there to its first change record."""
    spans = []
    for bucket_id, offset in sorted(offsets.items()):
        if initial := InitialPosition.of(offset):
            if (found := find_initial_state(store, initial.snapshot_id)) is None:
                raise state_expired(store, initial.snapshot_id)
            files = store.files(found.snapshot).by_bucket.get(bucket_id, ())
            spans.append(StateSpan(bucket_id, offset, found.state.range_of(bucket_id).end, files))
    return spans


def _state_end(state: StateSpan, budget: Budget) -> int:
    """How far the budget goes into a state, which counts as one file with all its files' records.

    Only merging tells how many rows there are, but they are no more than the records.
    """
    initial, records = InitialPosition.of(state.start), sum(file.row_count for file in state.files)
    assert initial is not None
    if initial.rows_read >= records:
        return state.end
    size_bytes = sum(file.size_bytes for file in state.files)
    whole = replace(state.files[0], row_count=records, size_bytes=size_bytes).placed_at(0, None)
    reached = budget.spend([[FileSlice(0, whole, initial.rows_read, records)]])
    rows_read = reached.get(state.bucket_id, initial.rows_read)
    return state.end if rows_read == records else initial._replace(rows_read=rows_read).offset


def _kept(store: TableStore, start: Offsets, end: Offsets) -> list[Span]:
    """The part of a range that is in kept files, which comes before the rest in every bucket."""
    kept = ChangeIndex(store).recent()
    return [
        Span(key, start.get(key, 0), min(offset, files[-1].end), files)
        for key, offset in sorted(end.items())
        if (files := kept.holding(key, start.get(key, 0), offset))
    ]


def _commits(store: TableStore, start: Offsets, end: Offsets) -> Iterator[list[FileSlice]]:
    """Each snapshot's change records within the range. Raises OffsetGoneError if some are missing."""
    head, state = store.latest()
    waiting = {key: start.get(key, 0) for key, offset in end.items() if offset > start.get(key, 0)}
    snapshot_id = 0
    while waiting:
        low = max(snapshot_id + 1, store.snapshots.boundary.last_seen)
        snapshot_id = _next_with_changes(store, {**state.ends(), **waiting}, low, head.id)
        snapshot = store.snapshots.get(snapshot_id)
        if snapshot is None:
            raise _gone(store, *min(waiting.items()))
        ends, changes = store.state(snapshot).ends(), changes_in(store, snapshot)
        slices: list[FileSlice] = []
        for key in [key for key in sorted(waiting) if ends.get(key, 0) > waiting[key]]:
            if key not in changes or changes[key].start > waiting[key]:
                raise _gone(store, key, waiting[key])
            slices += _slices(changes[key], snapshot.time_ms, waiting[key], end[key])
            waiting[key] = ends[key]
            if ends[key] >= end[key]:
                del waiting[key]
        yield slices


def _next_with_changes(store: TableStore, offsets: Offsets, low: int, head_id: int) -> int:
    following = store.snapshots.get(low)
    if following and any(end > offsets.get(key, 0) for key, end in store.state(following).ends().items()):
        return low
    return first_unconsumed(store, offsets, low, store.snapshots.get(head_id) or store.snapshots.head)


def _slices(changes: Span, time_ms: int, start: int, end: int) -> Iterator[FileSlice]:
    for placed in changes.placed_files(time_ms):
        if (low := max(start, placed.start)) < (high := min(end, placed.end)):
            yield FileSlice(time_ms, placed, low, high)


def _gone(store: TableStore, bucket_id: BucketId, offset: int) -> OffsetGoneError | MissingFileError:
    """If the records have just moved to kept files, the error is the one after which a plan is made again."""
    if (earliest := earliest_offsets(store).get(bucket_id, 0)) <= offset:
        return MissingFileError(f"The snapshot with offset {offset} of {store.definition.folder(bucket_id)}")
    return store.offset_gone(bucket_id, offset, earliest)
