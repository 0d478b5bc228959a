"""Positions in a table that forgets its empty partitions.

A position leaves out a partition that it has not begun, and also one that it has finished and the table has
forgotten. Its *horizon* tells the two apart: it had read all of whatever was forgotten up to that commit. There is
one for each bucket number, kept among the offsets under a key of its own, so it is stored and assigned with them.

Invariant: a horizon passes a forgetting only after a check against the forgotten buckets' ends. It speaks only for
buckets that the position does not name, so adding an entry from an older position can never hide unread rows.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeVar

from queue_tables.core.metadata.changes import InitialPosition
from queue_tables.core.metadata.forgotten import ForgottenBucket
from queue_tables.core.metadata.head import Head
from queue_tables.core.metadata.state import QueueState, horizon_of, is_horizon
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import MissingFileError, OffsetGoneError
from queue_tables.format.manifest import BucketId

T = TypeVar("T")
_Offsets = Mapping[BucketId, int]


class CurrentPosition(NamedTuple):
    """A position that names the partitions of `head`, and of the forgotten ones only those with missed rows."""

    head: Head
    offsets: _Offsets
    missed: OffsetGoneError | None = None  # for rows of a forgotten partition

    def checked(self) -> "CurrentPosition":
        if self.missed is not None:
            raise self.missed
        return self


def without_horizons(offsets: _Offsets) -> dict[BucketId, int]:
    return {key: offset for key, offset in offsets.items() if not is_horizon(key)}


def with_returned(state: QueueState, offsets: _Offsets) -> _Offsets:
    """The position with an entry for each bucket that was forgotten and is back. It does not block."""
    unnamed = {
        key: end if forgotten_at <= _horizon(offsets, key) else 0
        for key, (forgotten_at, end) in state.returned.items()
        if key not in offsets
    }
    return {**offsets, **unnamed} if unnamed else offsets


def is_current(head: Head, offsets: _Offsets, buckets: Collection[int] | None = None) -> bool:
    """Whether `current_position` surely has nothing to change. It does not block."""
    state = head.state
    if not state.horizons:
        return not any(map(is_horizon, offsets.keys() - state.offsets.keys()))
    wanted = {
        key: at for key, at in state.horizon_offsets().items() if buckets is None or key.bucket in buckets
    }
    return {key: offsets[key] for key in offsets.keys() - state.offsets.keys()} == wanted and all(
        key in offsets for key in state.returned if buckets is None or key.bucket in buckets
    )


def current_position(
    store: TableStore,
    head: Head,
    offsets: _Offsets,
    buckets: Collection[int] | None = None,
    partition: str | None = None,
) -> CurrentPosition:
    """The same position as of `head`, or of a later head if it needs one. It is for these buckets and partition."""
    if not store.definition.schema.partition_keys or is_current(head, offsets, buckets):
        return CurrentPosition(head, offsets)

    def is_wanted(key: BucketId) -> bool:
        return (buckets is None or key.bucket in buckets) and (
            partition is None or is_horizon(key) or store.definition.partition_text(key) == partition
        )

    return _as_of(store, head, offsets, lambda head: _made_current(store, head, offsets, is_wanted))


def offsets_in(store: TableStore, offsets: _Offsets, keys: Collection[BucketId]) -> dict[BucketId, int]:
    """Where a position stands in these buckets, whether or not it names them."""

    def find(head: Head) -> dict[BucketId, int]:
        named, found = with_returned(head.state, offsets), {}
        for key in keys:
            horizon = 0 if key in named or is_horizon(key) else _horizon(offsets, key)
            bucket = store.forgotten.find(head.state, key) if horizon else None
            found[key] = (
                bucket.offsets.end if bucket and bucket.forgotten_at <= horizon else named.get(key, 0)
            )
        return found

    if not any(map(is_horizon, offsets)):
        return {key: offsets.get(key, 0) for key in keys}
    return _as_of(store, store.known_head(), offsets, find)


def forgotten_bucket(store: TableStore, head: Head, bucket_id: BucketId) -> ForgottenBucket | None:
    return _as_of(store, head, {}, lambda head: store.forgotten.find(head.state, bucket_id))


def partition_ends(store: TableStore, head: Head, text: str) -> dict[BucketId, int]:
    """The ends of the buckets of the partition with this name, also if it has been forgotten."""

    def find(head: Head) -> dict[BucketId, int]:
        ends = {key: end for key, end in head.ends().items() if store.definition.partition_text(key) == text}
        return ends or {key: one.offsets.end for key, one in store.forgotten.named(head.state, text).items()}

    return _as_of(store, head, {}, find)


def readable_range(
    store: TableStore, head: Head, start: _Offsets, end: _Offsets
) -> tuple[_Offsets, _Offsets]:
    """The part of a range in the latest head's buckets. Raises OffsetGoneError if others have rows in it."""
    if not head.state.horizons:
        return without_horizons(start), without_horizons(end)
    last = without_horizons(end)
    first = without_horizons(start) | offsets_in(store, start, last)
    for key in sorted(last.keys() - head.state.offsets.keys()):
        if bucket := forgotten_bucket(store, head, key):
            if first[key] < last[key] and _has_missed(bucket, first[key]):
                raise _missed(store, key, bucket, first[key])
            del first[key], last[key]
    return {key: at for key, at in first.items() if key in last or key in head.state.offsets}, last


def _made_current(
    store: TableStore, head: Head, offsets: _Offsets, is_wanted: Callable[[BucketId], bool]
) -> CurrentPosition:
    state, forgotten = head.state, store.forgotten
    horizons = {key: at for key, at in state.horizon_offsets().items() if is_wanted(key)}
    behind = {key.bucket: offsets.get(key, 0) for key, at in horizons.items() if offsets.get(key, 0) < at}
    to_check = {
        key: bucket
        for key, bucket in (forgotten.since(state, min(behind.values())) if behind else ())
        if bucket.forgotten_at > behind.get(key.bucket, bucket.forgotten_at) and is_wanted(key)
    }
    named = (key for key in offsets.keys() - state.offsets.keys() - to_check.keys() if not is_horizon(key))
    to_check |= {key: found for key in named if is_wanted(key) and (found := forgotten.find(state, key))}
    missed = sorted(key for key, bucket in to_check.items() if _has_missed(bucket, offsets.get(key, 0)))
    held = {key.bucket for key in missed}  # these stay as they are, so that the error comes again
    current = {
        key: offset
        for key, offset in with_returned(state, offsets).items()
        if (key in offsets or is_wanted(key)) and not (is_horizon(key) and key not in state.horizons)
        # An offset beyond the end is from a later head, in which the bucket has returned.
        if key not in to_check or key.bucket in held or offset > to_check[key].offsets.end
    }
    current |= {key: at for key, at in horizons.items() if key.bucket not in held}
    error = _missed(store, missed[0], to_check[missed[0]], offsets.get(missed[0], 0)) if missed else None
    return CurrentPosition(head, current, error)


def _as_of(store: TableStore, head: Head, offsets: _Offsets, find: Callable[[Head], T]) -> T:
    """Call with a head that knows of every forgetting that the position does, and whose pages have not expired."""
    if any(offset > head.range_of(key).end for key, offset in offsets.items() if is_horizon(key)):
        head = store.head()
    while True:
        try:
            return find(head)
        except MissingFileError:
            if (later := store.head()).commit_number == head.commit_number:
                raise
            head = later


def _horizon(offsets: _Offsets, key: BucketId) -> int:
    return offsets.get(horizon_of(key.bucket), 0)


def _has_missed(bucket: ForgottenBucket, offset: int) -> bool:
    """While nothing of an initial state has been read, a later one does just as well, and that is empty."""
    initial = InitialPosition.of(offset)
    return initial.rows_read > 0 if initial else bucket.has_rows_from(offset)


def _missed(store: TableStore, key: BucketId, bucket: ForgottenBucket, offset: int) -> OffsetGoneError:
    return store.offset_gone(key, max(0, offset), bucket.offsets.end)
