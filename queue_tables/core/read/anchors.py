"""Tying a position to the history in which its offsets count.

A table that is restored from an older copy gives its lost offsets to new rows, and nothing in the table shows
that this happened. So whoever stores offsets also stores an anchor, which names the snapshot that had reached
them, and checks it before using them again. Paimon's rollback is such a restore. Its overwrites and deletes
keep the history, but also void every position whose anchor is older.
"""

from collections.abc import Mapping
from typing import NamedTuple

from queue_tables.core.metadata.changes import InitialPosition
from queue_tables.core.metadata.head import Head
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import HistoryMismatchError, MissingFileError
from queue_tables.format.manifest import BucketId
from queue_tables.format.snapshot import Snapshot


class Anchor(NamedTuple):
    """A snapshot's id and fingerprint. The default stands before the first snapshot, so it fits any history."""

    snapshot_id: int = 0
    fingerprint: int = 0

    @property
    def is_set(self) -> bool:
        return self.snapshot_id > 0

    @classmethod
    def at(cls, snapshot: Snapshot) -> "Anchor":
        return cls(snapshot.id, snapshot.fingerprint) if snapshot.id else cls()

    @classmethod
    def of(cls, head: Head) -> "Anchor":
        return cls.at(head.snapshot)

    @classmethod
    def from_json(cls, value: object) -> "Anchor":
        """None, as in a position that was stored without one, gives the default. Raises ValueError."""
        match value:
            case None:
                return cls()
            case [int(snapshot_id), int(fingerprint)] if 0 <= snapshot_id < 2**63:
                return cls(snapshot_id, fingerprint)
        raise ValueError("an anchor is not two whole numbers")


NO_ANCHOR = Anchor()


def anchor_for(store: TableStore, offsets: Mapping[BucketId, int], previous: Anchor) -> Anchor:
    """The first snapshot from `previous` on that has reached `offsets`.

    The first, so that restoring a copy that has all the rows read so far does not void the position.
    """

    def has_reached(snapshot: Snapshot) -> bool:
        try:
            state = store.state(snapshot)
        except MissingFileError:  # it has just expired
            return False
        return all(
            snapshot.id >= initial.snapshot_id
            if (initial := InitialPosition.of(offset))
            else offset <= state.range_of(bucket_id).end
            for bucket_id, offset in offsets.items()
        )

    snapshots, rewritten_at = store.snapshots, store.known_head().rewritten_at
    if 0 < previous.snapshot_id < rewritten_at or not (any(offsets.values()) or rewritten_at):
        return previous  # a void position stays void
    head = snapshots.head if has_reached(snapshots.head) else snapshots.refresh()
    if head.id <= previous.snapshot_id:
        return previous
    low = max(previous.snapshot_id, snapshots.boundary.last_seen, rewritten_at, 1)
    before_head = snapshots.get(head.id - 1) if head.id > rewritten_at else None
    if before_head is None or not has_reached(before_head):  # the usual case, of a reader that keeps up
        return Anchor.at(head)
    return Anchor.at(snapshots.get(snapshots.first(has_reached, low, head.id - 1)) or head)


def is_in_history(store: TableStore, anchor: Anchor) -> bool:
    """Whether the offsets that go with the anchor still mean the same rows."""
    return store.snapshots.has_had(*anchor) and not 0 < anchor.snapshot_id < store.known_head().rewritten_at


def check_anchor(store: TableStore, anchor: Anchor, what: str, remedy: str) -> None:
    """Raise HistoryMismatchError unless the table's history has the anchor. `what` names the position."""
    if not store.snapshots.has_had(*anchor):
        raise HistoryMismatchError(
            f"{what} counts rows that table {store.name} does not have: its snapshot {anchor.snapshot_id} is gone "
            f"or is another commit now, as after a restore from an older copy or Paimon's rollback. {remedy}"
        )
    if anchor.is_set:
        store.check_not_rewritten(store.known_head().state, anchor.snapshot_id, what, remedy)
