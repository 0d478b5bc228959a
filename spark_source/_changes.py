"""What a batch of a primary-key table's stream covers. This reads metadata only.

A negative offset is a place in the rows of one snapshot, and the others count change records. Both are fixed
once that snapshot exists, so a range gives the same rows for as long as its snapshots are kept.
"""

from collections.abc import Iterator

from queue_tables import NotFoundError
from queue_tables.core.datafiles.file_reader import Span
from queue_tables.core.metadata.changes import InitialPosition, change_files
from queue_tables.core.read.search import Offsets, earliest_offsets, first_unconsumed, surviving_expiry
from queue_tables.engine import BucketId, TableStore
from queue_tables.format.manifest import DataFile
from spark_source._limits import Budget, Limits, Piece
from spark_source._planning import check_reached


def keyed_batch_end(
    store: TableStore, start: Offsets, target: Offsets, limits: Limits
) -> dict[BucketId, int]:
    """Under a limit, all the state comes before any change."""

    def cut() -> dict[BucketId, int]:
        check_reached(store, start)
        end, budget, states = dict(start), Budget(limits), _states(store, start)
        if not any(limits):
            end |= {state.bucket_id: state.end for state in states}
            return end | {key: offset for key, offset in target.items() if offset > end.get(key, 0)}
        for state in states:
            end[state.bucket_id] = _state_end(state, budget)
            if budget.is_spent:
                break
        for commit in () if states else _commits(store, start, target):
            end |= budget.spend(commit)
            if budget.is_spent:
                break
        return end

    return surviving_expiry(store, cut)


def keyed_spans(store: TableStore, start: Offsets, end: Offsets) -> list[Span]:
    """Bucket by bucket, the state and then the changes. The spans' files only tell how much work they are."""

    def plan() -> list[Span]:
        check_reached(store, end)
        moved = {key: offset for key, offset in start.items() if offset < end.get(key, 0)}
        states = [one._replace(end=min(one.end, end.get(one.bucket_id, 0))) for one in _states(store, moved)]
        changes = [
            Span(piece.file.bucket_id, piece.start, piece.end, [piece.file])
            for commit in _commits(store, {**start, **{one.bucket_id: one.end for one in states}}, end)
            for piece in commit
        ]
        return sorted([*states, *changes], key=lambda span: (span.bucket_id, span.start))

    return surviving_expiry(store, plan)


def state_expired(store: TableStore, snapshot_id: int) -> NotFoundError:
    return NotFoundError(
        f"Snapshot {snapshot_id} of {store.name} expired while the query was reading its rows. Start again with "
        "a new checkpoint and a `consumer-id`, which keeps the snapshot."
    )


def _states(store: TableStore, offsets: Offsets) -> list[Span]:
    """For each bucket that is within its state, a span from there to its first change record."""
    spans = []
    for bucket_id, offset in sorted(offsets.items()):
        if initial := InitialPosition.of(offset):
            snapshot = store.snapshots.get(initial.snapshot_id)
            if snapshot is None or snapshot.id < store.snapshots.gate.boundary:
                raise state_expired(store, initial.snapshot_id)
            files = store.files(snapshot).by_bucket.get(bucket_id, ())
            spans.append(Span(bucket_id, offset, store.state(snapshot).range_of(bucket_id).end, files))
    return spans


def _state_end(state: Span, budget: Budget) -> int:
    """Only merging tells how many rows there are, so the files' records are counted, which are no fewer."""
    initial, records = InitialPosition.of(state.start), sum(file.row_count for file in state.files)
    assert initial is not None
    if initial.rows_read >= records:
        return state.end
    size_bytes = sum(file.size_bytes for file in state.files)
    whole = state.files[0]._replace(row_count=records, size_bytes=size_bytes).placed_at(0, None)
    reached = budget.spend([Piece(0, whole, initial.rows_read, records)]).get(
        state.bucket_id, initial.rows_read
    )
    return state.end if reached == records else initial._replace(rows_read=reached).offset


def _commits(store: TableStore, start: Offsets, end: Offsets) -> Iterator[list[Piece]]:
    """Each snapshot's change records within the range. Raises OffsetGoneError if some are missing."""
    head, state = store.latest()
    waiting = {key: start.get(key, 0) for key, offset in end.items() if offset > start.get(key, 0)}
    snapshot_id = 0
    while waiting:
        low = max(snapshot_id + 1, store.snapshots.gate.boundary)
        snapshot_id = _next_with_changes(store, {**state.ends(), **waiting}, low, head.id)
        snapshot = store.snapshots.get(snapshot_id)
        if snapshot is None:
            raise _gone(store, *min(waiting.items()))
        ends, found = store.state(snapshot).ends(), change_files(store.manifests, store.definition, snapshot)
        pieces: list[Piece] = []
        for key in [key for key in sorted(waiting) if ends.get(key, 0) > waiting[key]]:
            first = ends[key] - sum(file.row_count for file in found.get(key, ()))
            if first > waiting[key]:
                raise _gone(store, key, waiting[key])
            pieces += _pieces(found[key], snapshot.time_ms, first, range(waiting[key], end[key]))
            waiting[key] = ends[key]
            if ends[key] >= end[key]:
                del waiting[key]
        yield pieces


def _next_with_changes(store: TableStore, offsets: Offsets, low: int, head_id: int) -> int:
    following = store.snapshots.get(low)
    if following and any(end > offsets.get(key, 0) for key, end in store.state(following).ends().items()):
        return low
    return first_unconsumed(store, offsets, low, store.snapshots.get(head_id) or store.snapshots.head)


def _pieces(files: list[DataFile], time_ms: int, first: int, wanted: range) -> Iterator[Piece]:
    for file in files:
        placed, first = file.placed_at(first, time_ms), first + file.row_count
        if (start := max(wanted.start, placed.start)) < (end := min(wanted.stop, placed.end)):
            yield Piece(time_ms, placed, start, end)


def _gone(store: TableStore, bucket_id: BucketId, offset: int) -> Exception:
    return store.offset_gone(bucket_id, offset, earliest_offsets(store).get(bucket_id, 0))
