"""Consumer IDs: their stored positions, and the pins by which they protect what they have not consumed.

Pinning races with clean-up, so both sides write first and look afterwards. Expiry publishes its intent and
then reads the pins; an ID stores a new pin as unchecked, and the next swap, whoever makes it, reads the intent.
Retention reads the positions inside its commit; an ID that moves back makes an empty commit, which
retention's either precedes or conflicts with.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

from queue_tables.arguments import checked_name
from queue_tables.core.commit.protocol import CommitDeadline, commit
from queue_tables.core.groups.group_state import GroupState, Pin
from queue_tables.core.metadata.changes import InitialPosition
from queue_tables.core.metadata.clock import SKEW_MS
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.metadata.versioned_document import VersionedDocument
from queue_tables.core.read.anchors import NO_ANCHOR, Anchor, anchor_for, check_anchor, is_in_history
from queue_tables.core.read.search import Offsets, Start, first_unconsumed, offsets_at, offsets_before
from queue_tables.errors import CorruptFileError, FencedError, InvalidArgumentError, NotFoundError
from queue_tables.runtime import Deadline

_POSITION_FOLDER = "queue/consumers"
_PIN_FOLDER = "consumer"
_PIN_PREFIX = f"{_PIN_FOLDER}/consumer-"
_UNKNOWN = 0  # no snapshot has this id


class StoredResults(NamedTuple):
    """The commit in a transform's output that holds the results of what a consumer ID has consumed."""

    generation: int
    output: str
    anchor: Anchor


class ConsumerId:
    """Not safe to share between threads.

    With `keeps_last_step`, the pin rises only when the offsets move, and only as far as those stored before.
    That is for a reader that may have to repeat its last step, whose change records go with their snapshots.
    """

    def __init__(self, store: TableStore, name: str, *, keeps_last_step: bool = False) -> None:
        self._store, self.name, self._keeps_last_step = store, name, keeps_last_step
        self.register = VersionedDocument(store.storage, f"{_POSITION_FOLDER}/{name}")
        self._pin_path = _PIN_PREFIX + name
        self._is_spelling_unchecked = False
        self._mirrored: int | None = _UNKNOWN  # what we last put in Paimon's pin file
        self.results: StoredResults | None = None  # goes into the next write; any thread may set it

    @classmethod
    def named(cls, store: TableStore, name: str, *, keeps_last_step: bool = False) -> "ConsumerId":
        """For a name that a user gives, which may not be spelled as a stored one is. This makes no request."""
        consumer_id = cls(store, checked_name("consumer ID", name), keeps_last_step=keeps_last_step)
        consumer_id._is_spelling_unchecked = True
        return consumer_id

    @property
    def position(self) -> GroupState | None:
        """As last seen."""
        position = self._decode(self.register.value)
        return None if position.is_deleted else position

    def read(self) -> GroupState | None:
        self._refresh()
        return self.position

    def check_history(self, position: GroupState) -> None:
        """Raise HistoryMismatchError if the position counts rows that the table has lost."""
        remedy = "Choose where it goes on with `reset_consumer`, or `qtab consumers reset`."
        check_anchor(self._store, position.anchor, f"Consumer ID {self.name!r}", remedy)

    def open(
        self, start: Start, pin: Pin, change: Callable[[GroupState], GroupState], deadline: Deadline
    ) -> GroupState:
        """Like `update`, but an ID with no position begins at `start`, or where Paimon's reader stopped."""
        self._store.require_offsets(self._store.latest()[1])
        if pin == "rows" and self._store.definition.is_keyed:
            raise InvalidArgumentError(
                'A primary-key table keeps its changes in snapshots. Use pin="snapshot".'
            )

        def create_or_change(stored: GroupState) -> GroupState:
            if stored.is_deleted:
                paimon_pin = self.read_pin()
                fresh = self._starting_at(start if paimon_pin is None else paimon_pin)
                stored = replace(fresh, generation=stored.generation, epoch=stored.epoch)
            self.check_history(stored)
            return change(replace(stored, pin=pin))

        self._refresh()
        return self._confirmed(self._write(create_or_change, deadline), deadline)

    def update(self, change: Callable[[GroupState], GroupState], deadline: Deadline) -> GroupState:
        """Change the position by compare-and-swap. `change` may run several times."""
        moves_back = False

        def checked_change(stored: GroupState) -> GroupState:
            nonlocal moves_back
            if stored.is_deleted:
                self._store.schemas.check_identity()
                raise FencedError(
                    f"Consumer ID {self.name!r} of table {self._store.name} was deleted, or dropped by "
                    "`consumer.expiration-time`. Open the consumer again to start anew."
                )
            self.check_history(stored)
            changed = change(stored)
            if any(
                changed.offsets.get(bucket_id, 0) < offset for bucket_id, offset in stored.offsets.items()
            ):
                moves_back = True
                return replace(changed, next_snapshot=1)
            return changed

        position = self._write(checked_change, deadline)
        if moves_back:
            self._starts_after_retention(deadline)  # rows that are gone raise an error when read
        return position

    def advance(self, offsets: Offsets, deadline: Deadline) -> GroupState:
        """Move offsets forward, never back, without regard to leases."""
        return self.update(lambda stored: _advanced(stored, offsets), deadline)

    def reset(self, to: Start, *, force: bool, deadline: Deadline) -> None:
        fresh = self._starting_at(to)
        with self._store.storage.freeing_space():
            generation = self._generation_after(self._stored_if_idle(force, deadline))
            position = self._write(
                lambda stored: replace(fresh, pin=stored.pin, generation=generation, epoch=stored.epoch),
                deadline,
            )
            self._confirmed(position, deadline)

    def delete(self, *, force: bool, deadline: Deadline) -> None:
        stored = self._stored_if_idle(force, deadline)
        if stored.is_deleted and self._store.storage.read(self._pin_path) is None:
            raise NotFoundError(f"Table {self._store.name} has no consumer ID {self.name!r}.")
        self._bury(lambda _: self._generation_after(stored), deadline)

    def drop_if_unused_since(self, cutoff_ms: int, deadline: Deadline) -> None:
        now_ms = self._store.runtime.now_ms()

        def generation(stored: GroupState) -> int | None:
            is_used = stored.last_used_ms(now_ms) >= cutoff_ms or stored.has_live_members(now_ms)
            return None if is_used and not stored.is_deleted else stored.generation

        self._bury(generation, deadline)

    def read_pin(self) -> int | None:
        data = self._store.storage.read(self._pin_path)
        try:
            return None if data is None else max(1, int(json.loads(data)["nextSnapshot"]))
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            raise CorruptFileError(
                self._store.storage.describe(self._pin_path), "it names no snapshot"
            ) from error

    def delete_pin_file(self) -> None:
        """Paimon's file alone. A position goes on holding its snapshots against our own expiry."""
        self._store.storage.delete([self._pin_path])
        self._store.storage.sync(_PIN_FOLDER)

    def _refresh(self) -> bytes | None:
        if self._is_spelling_unchecked:
            self._store.storage.check_spelling(f"{_POSITION_FOLDER}/{self.name}")
            self._store.storage.check_spelling(self._pin_path)
        value = self.register.refresh()
        self._is_spelling_unchecked &= value is None  # a position's folder is never removed
        return value

    def _generation_after(self, stored: GroupState) -> int:
        """By the clock, so that it is usually above even those lost generations that nobody has met yet."""
        return max(stored.generation + 1, stored.lost_generation + 1, self._store.runtime.now_ms())

    def _stored_if_idle(self, force: bool, deadline: Deadline) -> GroupState:
        """For a reset or a deletion. By force, these also replace a file that is damaged."""
        now_ms = self._store.runtime.now_ms()
        try:
            stored = self._decode(self._refresh())
        except CorruptFileError:
            if not force:
                raise
            stored = GroupState(generation=now_ms, epoch=now_ms)  # above any that the damaged file held
            with self._store.storage.freeing_space():
                self.register.update(lambda _: stored.encode(), deadline)
        if stored.has_live_members(now_ms) and not force:
            raise InvalidArgumentError(
                f"Consumer ID {self.name!r} of table {self._store.name} is in use. Stop its consumers, or force it."
            )
        return stored

    def _bury(self, generation_of: Callable[[GroupState], int | None], deadline: Deadline) -> None:
        """Leave a tombstone: with no versions at all, a stale member could bring the ID back."""

        def tombstone(value: bytes | None) -> bytes | None:
            stored = self._decode(value)
            generation = generation_of(stored)
            if generation is None:
                return None
            return GroupState(is_deleted=True, generation=generation, epoch=stored.epoch).encode()

        with self._store.storage.freeing_space():
            self.register.update(tombstone, deadline)
        if self.position is None:
            self.delete_pin_file()

    def _write(self, change: Callable[[GroupState], GroupState], deadline: Deadline) -> GroupState:
        """Returns only once the pin holds: a new or lowered one takes a second swap, which checks it."""

        def changed(value: bytes | None) -> bytes:
            return self._pinned(self._decode(value), change).encode()

        def checked(value: bytes | None) -> bytes | None:
            stored = self._decode(value)
            return self._pinned(stored, lambda same: same).encode() if stored.is_pin_unchecked else None

        self.register.update(changed, deadline)
        position = self._decode(self.register.value)
        if position.is_pin_unchecked:
            self.register.update(checked, deadline)
            position = self.position or position
        self._mirror(self._decode(self.register.value))
        return position

    def _pinned(self, stored: GroupState, change: Callable[[GroupState], GroupState]) -> GroupState:
        store = self._store
        if _pin_of(stored) != self._mirrored:
            self._mirrored = _UNKNOWN  # someone else has moved it
        before = self._with_pin_checked(stored) if stored.is_pin_unchecked else stored
        position = self._anchored(change(before), stored)
        is_state_open = store.definition.is_keyed and bool(position.unconfirmed)  # it will be chosen again
        pin = position.next_snapshot if is_state_open else self._first_needed(position)
        if self._keeps_last_step and not stored.is_deleted and not stored.is_pin_unchecked:
            has_moved = position.offsets != stored.offsets
            pin = min(pin, self._first_needed(stored) if has_moved else stored.next_snapshot)
        is_new = pin < (_pin_of(before) or 2**63) or is_state_open
        now_ms = store.runtime.now_ms()
        seen_ms = [stored.updated_ms, stored.later_ms, store.snapshots.head.time_ms]
        seen_ms += [step.from_ms for step in store.known_state().clock_steps.values()]
        return replace(
            position,
            next_snapshot=pin,
            is_pin_unchecked=is_new and position.pin == "snapshot",
            updated_ms=now_ms,
            later_ms=max(seen_ms) if max(seen_ms) > now_ms + SKEW_MS else 0,
        )

    def _anchored(self, position: GroupState, before: GroupState) -> GroupState:
        if position.offsets != before.offsets or not position.anchor.snapshot_id:
            position = replace(position, anchor=anchor_for(self._store, position.offsets, position.anchor))
        if (results := self.results) and results.generation == position.generation:
            earlier = position.output_anchor if position.output == results.output else NO_ANCHOR
            position = replace(position, output=results.output, output_anchor=max(earlier, results.anchor))
        return position

    def _first_needed(self, position: GroupState) -> int:
        snapshots = self._store.snapshots
        low, head = max(position.next_snapshot, snapshots.gate.boundary), snapshots.head
        return low if low > head.id else first_unconsumed(self._store, position.offsets, low, head)

    def _with_pin_checked(self, stored: GroupState) -> GroupState:
        """A pin that nobody has relied on yet gives way to an expiry that may not have seen it."""
        gate = self._store.snapshots.gate
        gate.look()
        floor = gate.intent
        if self._store.definition.is_keyed and stored.unconfirmed:  # the state first chosen may be expiring
            stored = replace(stored, offsets=offsets_at(self._store, "earliest"), unconfirmed=None)
            floor = max(floor, _state_snapshot_id(stored))
        return replace(stored, next_snapshot=max(stored.next_snapshot, floor), is_pin_unchecked=False)

    def _mirror(self, position: GroupState) -> None:
        """Writes of the pin file can overtake each other, so each is followed by a look at the position."""
        while (pin := _pin_of(position)) != self._mirrored:
            if pin is None:
                self._store.storage.delete([self._pin_path])
            else:
                data = json.dumps({"nextSnapshot": pin}).encode()
                self._store.storage.replace(self._pin_path, data, durable=True)
            self._mirrored = pin
            position = self._decode(self.register.refresh())

    def _starting_at(self, start: Start) -> GroupState:
        position = GroupState(offsets_at(self._store, start))
        if self._store.definition.is_keyed:
            unconfirmed: Literal["earliest"] | None = "earliest" if start == "earliest" else None
            return replace(position, next_snapshot=_state_snapshot_id(position), unconfirmed=unconfirmed)
        if not self._store.definition.options.has_retention:
            return position
        return replace(position, unconfirmed="earliest" if start == "earliest" else "exact")

    def _confirmed(self, position: GroupState, deadline: Deadline) -> GroupState:
        """Make sure that retention has seen a new position. The duty is stored, as its creator may die first."""
        if position.unconfirmed is None or self._store.definition.is_keyed:
            return position
        starts = self._starts_after_retention(deadline)

        def confirm(stored: GroupState) -> GroupState:
            if stored.generation != position.generation:
                return stored
            raised = _advanced(stored, starts) if stored.unconfirmed == "earliest" else stored
            return replace(raised, unconfirmed=None)

        return self.update(confirm, deadline)

    def _starts_after_retention(self, deadline: Deadline) -> Offsets:
        """The earliest offsets, once no retention that missed the stored position can still commit."""
        if not self._store.definition.options.has_retention or not self._store.snapshots.refresh().id:
            return {}
        barrier = CommitDeadline(self._store, deadline.seconds)
        return commit(self._store, lambda draft: draft.state.starts(), barrier).result

    def _decode(self, value: bytes | None) -> GroupState:
        try:
            return (
                GroupState(is_deleted=True) if value is None else GroupState.decode(value, self.register.path)
            )
        except CorruptFileError as error:
            remedy = f"a forced reset of consumer ID {self.name!r} would replace it"
            raise CorruptFileError(error.path, f"{error.problem} ({remedy})") from error


def _advanced(position: GroupState, offsets: Offsets) -> GroupState:
    ahead = {key: offset for key, offset in offsets.items() if offset > position.offsets.get(key, 0)}
    return replace(position, offsets={**position.offsets, **ahead})


def _state_snapshot_id(position: GroupState) -> int:
    """The snapshot whose rows a new position in a primary-key table begins with, or else the first."""
    initial = InitialPosition.of(min(position.offsets.values(), default=0))
    return initial.snapshot_id if initial else 1


def _pin_of(position: GroupState) -> int | None:
    return position.next_snapshot if position.pin == "snapshot" and not position.is_deleted else None


class ConsumerPin(NamedTuple):
    """What one consumer ID holds back. An ID of Paimon's own readers has no `position`."""

    consumer_id: ConsumerId
    position: GroupState | None
    pinned_snapshot: int | None
    updated_ms: int

    def offsets(self, store: TableStore) -> Offsets:
        if self.position is not None:
            return self.position.offsets
        head, state = store.latest()
        if (self.pinned_snapshot or 0) > head.id:
            return state.ends()
        snapshot = store.snapshots.get(self.pinned_snapshot or 0)
        return {} if snapshot is None else offsets_before(store, snapshot)


def consumer_id_names(store: TableStore) -> list[str]:
    """Also those that have been deleted."""
    return sorted({*_pin_times(store), *store.storage.folders(_POSITION_FOLDER)})


def count_positions(store: TableStore) -> int:
    """How many positions `read_claims` would read, those of deleted IDs included."""
    return len(store.storage.folders(_POSITION_FOLDER))


def _pin_times(store: TableStore) -> dict[str, int]:
    pins = (file for file in store.storage.walk(_PIN_FOLDER) if file.path.startswith(_PIN_PREFIX))
    return {file.path.removeprefix(_PIN_PREFIX): file.modified_ms for file in pins}


def read_claims(store: TableStore) -> list[ConsumerPin]:
    pin_times = _pin_times(store)

    def read(name: str) -> ConsumerPin:
        consumer_id = ConsumerId(store, name)
        position = consumer_id.read()
        if position is not None and not is_in_history(store, position.anchor):
            position = replace(position, offsets={}, next_snapshot=1)  # it may have consumed none of the rows
        pins = [
            consumer_id.read_pin() if name in pin_times else None,
            _pin_of(position) if position else None,
        ]
        lowest = min((pin for pin in pins if pin is not None), default=None)
        used_ms = position.last_used_ms(store.runtime.now_ms()) if position else pin_times.get(name, 0)
        return ConsumerPin(consumer_id, position, lowest, used_ms)

    names = sorted({*pin_times, *store.storage.folders(_POSITION_FOLDER)})
    claims = store.runtime.map(read, names, width=16 if store.storage.remote else 1)
    return [claim for claim in claims if claim.position is not None or claim.pinned_snapshot is not None]
