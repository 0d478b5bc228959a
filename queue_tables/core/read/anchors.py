"""Tying a position to the history in which its offsets count.

A table that is restored from an older copy gives its lost offsets to new rows, and nothing in the table shows
that this happened. So whoever stores offsets also stores an anchor, which names the snapshot that had reached
them, and checks it before using them again. Paimon's rollback is such a restore. Its overwrites and deletes
keep the history, but also void every position whose anchor is older.

Where commits share a snapshot, the fingerprint is that of one commit, whether it has been cut or not.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from queue_tables.core.metadata.changes import InitialPosition
from queue_tables.core.metadata.commit_marks import Cut, is_of_entry
from queue_tables.core.metadata.head import Head
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.commits import CommitRun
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
        return cls(snapshot.id, (Cut.of(snapshot) or snapshot).fingerprint) if snapshot.id else cls()

    @classmethod
    def of(cls, head: Head) -> "Anchor":
        return cls.at(head.snapshot) if head.mark is None else cls(head.snapshot_id, head.mark.fingerprint)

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
    """The first commit from `previous` on that has reached `offsets`.

    The first, so that restoring a copy that has all the rows read so far does not void the position.
    """
    head = store.known_head()
    if 0 < previous.snapshot_id < head.rewritten_at or not (any(offsets.values()) or head.rewritten_at):
        return previous  # a void position stays void
    if not _has_reached(head, offsets):
        head = store.head()
    if head.snapshot_id < previous.snapshot_id + (not is_of_entry(previous.fingerprint)):
        return previous
    low = max(previous.snapshot_id, store.snapshots.boundary.last_seen, head.rewritten_at, 1)
    snapshot_id = _first_reaching(store, offsets, low, head)
    with suppress(MissingFileError):  # it has just expired
        if commits := CommitRun.of(store, head, snapshot_id):
            mark = commits.last_read(offsets)
            return max(previous, Anchor(mark.snapshot_id, mark.fingerprint))
    found = Anchor.at(snapshot) if (snapshot := store.snapshots.get(snapshot_id)) else Anchor.of(head)
    return max(previous, found) if is_of_entry(previous.fingerprint) else found


def _first_reaching(store: TableStore, offsets: Mapping[BucketId, int], low: int, head: Head) -> int:
    """A snapshot's id from `low` on. The one after the last stands for the journal."""

    def has_reached(snapshot: Snapshot | None) -> bool:
        with suppress(MissingFileError):  # it has just expired
            return snapshot is not None and _has_reached(store.head_of(snapshot), offsets)
        return False

    last_id = head.snapshot.id + bool(head.entries)
    if last_id <= low or not has_reached(store.snapshots.get(last_id - 1)):  # as for a reader that keeps up
        return last_id
    return store.snapshots.first(has_reached, low, last_id - 1)


def _has_reached(head: Head, offsets: Mapping[BucketId, int]) -> bool:
    return all(
        head.snapshot_id >= initial.snapshot_id
        if (initial := InitialPosition.of(offset))
        else offset <= head.range_of(bucket_id).end
        for bucket_id, offset in offsets.items()
    )


def has_had(store: TableStore, anchor: Anchor) -> bool:
    """Whether the commit is in the table's history. True also if it expired too long ago to tell."""
    if is_of_entry(anchor.fingerprint) and anchor.snapshot_id > store.snapshots.head.id:
        head = store.known_head()
        head = head if Anchor.of(head) >= anchor else store.head()
        if anchor.snapshot_id > head.snapshot.id:
            return any(
                (one.mark.snapshot_id, one.mark.fingerprint) == anchor for one in reversed(head.entries)
            )
    return store.snapshots.has_had(*anchor)


def is_in_history(store: TableStore, anchor: Anchor) -> bool:
    """Whether the offsets that go with the anchor still mean the same rows."""
    return has_had(store, anchor) and not 0 < anchor.snapshot_id < store.known_head().rewritten_at


def check_anchor(store: TableStore, anchor: Anchor, what: str, remedy: str) -> None:
    """Raise HistoryMismatchError unless the table's history has the anchor. `what` names the position."""
    if not has_had(store, anchor):
        raise HistoryMismatchError(
            f"{what} counts rows that table {store.name} does not have: its snapshot {anchor.snapshot_id} is gone "
            f"or is another commit now, as after a restore from an older copy or Paimon's rollback. {remedy}"
        )
    if anchor.is_set:
        store.check_not_rewritten(store.known_head().state, anchor.snapshot_id, what, remedy)
