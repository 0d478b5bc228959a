"""A Kafka group's offsets in one table, which are those of a consumer ID. Everything here blocks.

A consumer ID always has a position, and a Kafka group has none in a partition until it commits there. So a
group's ID begins at the earliest offsets, which protects every row, and notes beside it say which of those were
never committed. A note counts only while the offset that it names is the position, and a missing note can only
make a client read more. The first notes are written before the ID, so that no kill leaves it looking committed.

Clients commit only where they have read, so a partition may never get a commit. In an append table such a
partition keeps its rows, which outlive their snapshots, and does not hold the snapshots too.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from kio.schema.errors import ErrorCode

from queue_gateway.kafka._errors import RefusalError
from queue_tables.core.groups.consumer_ids import ConsumerId
from queue_tables.core.groups.group_state import GroupState
from queue_tables.core.metadata.documents import decode_document, encode_document
from queue_tables.core.metadata.versioned_document import VersionedDocument
from queue_tables.core.read.search import Offsets, Start, first_unconsumed
from queue_tables.engine import BucketId, Deadline, TableStore
from queue_tables.format.binary_row import EMPTY_ROW

_NOTES_FOLDER = "queue/kafka-groups"

Notes = dict[str, Any]  # by bucket: an offset, and its commit's metadata or None if it was not committed


class Committed(NamedTuple):
    offset: int
    metadata: str = ""


class _Noted(NamedTuple):
    buckets: Notes
    first_epoch: int | None = (
        None  # the position's when a Kafka group created it; None after its first commit
    )


def in_use_elsewhere(store: TableStore, name: str) -> RefusalError:
    return RefusalError(
        ErrorCode.coordinator_load_in_progress,
        f"Consumer ID {name!r} of {store.name} is held by other consumers or another gateway. The client will "
        "retry.",
    )


def noted_names(store: TableStore) -> list[str]:
    """The consumer IDs that have ever been a Kafka group's."""
    return store.storage.folders(_NOTES_FOLDER)


class GroupPosition:
    """Not safe to share between threads."""

    def __init__(self, store: TableStore, name: str) -> None:
        self._store, self._id = store, ConsumerId.named(store, name)
        self._notes = VersionedDocument(store.storage, f"{_NOTES_FOLDER}/{name}")

    def exists(self) -> bool:
        return self._id.read() is not None

    def committed(self) -> dict[int, Committed]:
        position = self._id.read()
        if position is None or self._store.definition.schema.partition_keys:
            return {}
        self._id.check_history(position)
        self._check_has_offsets(position)
        self._notes.refresh()
        return self._committed_in(position)

    def if_never_committed(self) -> GroupState | None:
        """The position, if a Kafka group created it and nobody has moved it since."""
        if (position := self._id.read()) is None:
            return None
        self._notes.refresh()
        if self._valid(self._notes.value, position).first_epoch is None:
            return None
        # A bucket that was added since has no note either.
        stored = {bucket_id.bucket for bucket_id in position.offsets}
        return position if stored <= (uncommitted := self._uncommitted(position)) and uncommitted else None

    def has_had_members(self, position: GroupState) -> bool:
        """For a position that `if_never_committed` has just given."""
        return position.epoch != self._valid(self._notes.value, position).first_epoch

    def create_if_missing(self) -> GroupState:
        if (position := self._id.read()) is not None:
            return position
        store, is_new = self._store, self._id.read_pin() is None
        store.snapshots.refresh()
        start: Start = (
            (store.snapshots.earliest_id() or "latest") if store.definition.is_keyed else "earliest"
        )
        created: GroupState | None = None

        def with_notes(position: GroupState) -> GroupState:
            nonlocal created
            if not is_new or self._id.position is not None:
                created = None
                return position
            # In a generation of their own, notes that a kill leaves alone fit no ID that others create.
            created = replace(position, generation=position.generation + 1)
            self._note_as_new(created)
            return created

        position = self._id.open(start, "snapshot", with_notes, Deadline(store.runtime))
        if created is not None and created.offsets != position.offsets:
            self._note_as_new(position)  # retention has moved the start
        return position

    def open_for_members(self) -> GroupState:
        position = self.create_if_missing()
        self._check_has_offsets(position)
        return position

    def note(self, commits: Mapping[int, Committed]) -> Offsets:
        """The first step of a commit. It writes only for a partition's first commit, or for metadata."""
        position = self.create_if_missing()

        def change(noted: _Noted) -> _Noted:
            kept = {bucket: note for bucket, note in noted.buckets.items() if int(bucket) not in commits}
            return _Noted(kept | {str(bucket): list(one) for bucket, one in commits.items() if one.metadata})

        self._notes.refresh()
        self._change_notes(position, change)
        return {BucketId(EMPTY_ROW, bucket): one.offset for bucket, one in commits.items()}

    def commit_without_members(self, commits: Mapping[int, Committed]) -> None:
        """For a client that chose its own partitions. Members that only seem dead lose their leases."""

        def check_is_idle(stored: GroupState) -> None:
            if stored.has_live_members(self._store.runtime.now_ms()):
                raise in_use_elsewhere(self._store, self._id.name)

        def change(stored: GroupState) -> GroupState:
            check_is_idle(stored)
            return replace(stored, offsets={**stored.offsets, **offsets}, members={}, plan={}, leases={})

        check_is_idle(position := self.create_if_missing())
        self._id.check_history(position)
        offsets = self.note(commits)
        self._store.snapshots.refresh()
        self._id.update(change, Deadline(self._store.runtime))
        self.release_snapshots()

    def release_snapshots(self) -> None:
        """The last step of a commit: pin only the snapshots that the committed partitions have not finished."""
        store = self._store

        def released(stored: GroupState) -> GroupState:
            if not (uncommitted := self._uncommitted(stored)):
                return stored
            others = frozenset(range(store.bucket_count())) - uncommitted
            pin = first_unconsumed(store, stored.offsets, stored.next_snapshot, store.snapshots.head, others)
            return replace(stored, next_snapshot=max(pin, stored.next_snapshot))

        known = self._id.position
        if store.definition.is_keyed or known is None or not self._uncommitted(known):
            return
        if (position := self._id.read()) is not None and released(position) != position:
            self._id.update(released, Deadline(store.runtime))

    def delete(self) -> None:
        self._id.delete(force=False, deadline=Deadline(self._store.runtime))

    def delete_if_still(self, position: GroupState) -> None:
        """Delete the ID if it is as `if_never_committed` gave it. Any member's heartbeat changes it."""
        if self.if_never_committed() == position:
            self._id.delete_pin_file()  # first: left alone by a kill, it would pass for a Paimon reader's ID
            self._id.delete(force=True, deadline=Deadline(self._store.runtime))

    def _committed_in(self, position: GroupState) -> dict[int, Committed]:
        notes, found = self._valid(self._notes.value, position).buckets, {}
        for bucket, offset in self._offsets_of(position).items():
            noted_offset, metadata = notes.get(str(bucket), (None, ""))
            if noted_offset != offset or metadata is not None:
                found[bucket] = Committed(offset, metadata if noted_offset == offset else "")
        return found

    def _uncommitted(self, position: GroupState) -> set[int]:
        return self._offsets_of(position).keys() - self._committed_in(position).keys()

    def _offsets_of(self, position: GroupState) -> dict[int, int]:
        buckets = range(self._store.bucket_count())
        return {bucket: position.offsets.get(BucketId(EMPTY_ROW, bucket), 0) for bucket in buckets}

    def _check_has_offsets(self, position: GroupState) -> None:
        if min(position.offsets.values(), default=0) < 0:
            raise RefusalError(
                ErrorCode.invalid_group_id,
                f"Consumer ID {self._id.name!r} is among the initial rows of {self._store.name}, which have no "
                "offsets. Let a Python consumer finish them, or reset the ID to `latest`.",
            )

    def _note_as_new(self, position: GroupState) -> None:
        fresh = {str(bucket): [offset, None] for bucket, offset in self._offsets_of(position).items()}
        self._change_notes(position, lambda _: _Noted(fresh, position.epoch))

    def _valid(self, stored: bytes | None, position: GroupState) -> _Noted:
        """Resetting or deleting the ID voids its notes."""

        def build(body: dict[str, Any]) -> _Noted:
            is_valid = body["generation"] == position.generation
            return _Noted(dict(body["buckets"]), body.get("first_epoch", 0)) if is_valid else _Noted({})

        return _Noted({}) if stored is None else decode_document(stored, self._notes.path, build)

    def _change_notes(self, position: GroupState, change: Callable[[_Noted], _Noted]) -> None:
        def changed(stored: bytes | None) -> bytes | None:
            before = self._valid(stored, position)
            after = change(before)
            body = {"generation": position.generation, **after._asdict()}
            return None if after == before else encode_document(body)

        self._notes.update(changed, Deadline(self._store.runtime))
