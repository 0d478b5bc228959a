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
from queue_tables.core.groups.group_state import Pin, Position
from queue_tables.core.metadata.changes import InitialPosition
from queue_tables.core.metadata.clock import SKEW_MS
from queue_tables.core.metadata.table_store import Log
from queue_tables.core.metadata.versioned_document import Register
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

    def __init__(self, log: Log, name: str, *, keeps_last_step: bool = False) -> None:
        self._log, self.name, self._keeps_last_step = log, name, keeps_last_step
        self.register = Register(log.storage, f"{_POSITION_FOLDER}/{name}")
        self._pin_path = _PIN_PREFIX + name
        self._is_spelling_unchecked = False
        self._mirrored: int | None = _UNKNOWN  # what we last put in Paimon's pin file
        self.results: StoredResults | None = None  # goes into the next write; any thread may set it

    @classmethod
    def named(cls, log: Log, name: str, *, keeps_last_step: bool = False) -> "ConsumerId":
        """For a name that a user gives, which may not be spelled as a stored one is. This makes no request."""
        consumer_id = cls(log, checked_name("consumer ID", name), keeps_last_step=keeps_last_step)
        consumer_id._is_spelling_unchecked = True
        return consumer_id

    @property
    def position(self) -> Position | None:
        """As last seen."""
        position = self._decode(self.register.value)
        return None if position.is_deleted else position

    def read(self) -> Position | None:
        self._refresh()
        return self.position

    def check_history(self, position: Position) -> None:
        """Raise HistoryMismatchError if the position counts rows that the table has lost."""
        remedy = "Choose where it goes on with `reset_consumer`, or `qtab consumers reset`."
        check_anchor(self._log, position.anchor, f"Consumer ID {self.name!r}", remedy)

    def open(
        self, start: Start, pin: Pin, change: Callable[[Position], Position], deadline: Deadline
    ) -> Position:
        """Like `update`, but an ID with no position begins at `start`, or where Paimon's reader stopped."""
        self._log.require_offsets(self._log.latest()[1])
        if pin == "rows" and self._log.definition.is_keyed:
            raise InvalidArgumentError(
                'A primary-key table keeps its changes in snapshots. Use pin="snapshot".'
            )

        def create_or_change(stored: Position) -> Position:
            if stored.is_deleted:
                paimon_pin = self.read_pin()
                fresh = self._starting_at(start if paimon_pin is None else paimon_pin)
                stored = replace(fresh, generation=stored.generation, epoch=stored.epoch)
            self.check_history(stored)
            return change(replace(stored, pin=pin))

        self._refresh()
        return self._confirmed(self._write(create_or_change, deadline), deadline)

    def update(self, change: Callable[[Position], Position], deadline: Deadline) -> Position:
        """Change the position by compare-and-swap. `change` may run several times."""
        moves_back = False

        def checked_change(stored: Position) -> Position:
            nonlocal moves_back
            if stored.is_deleted:
                self._log.schemas.check_identity()
                raise FencedError(
                    f"Consumer ID {self.name!r} of table {self._log.name} was deleted, or dropped by "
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

    def advance(self, offsets: Offsets, deadline: Deadline) -> Position:
        """Move offsets forward, never back, without regard to leases."""
        return self.update(lambda stored: _advanced(stored, offsets), deadline)

    def reset(self, to: Start, *, force: bool, deadline: Deadline) -> None:
        fresh = self._starting_at(to)
        with self._log.storage.freeing_space():
            generation = self._generation_after(self._stored_if_idle(force, deadline))
            position = self._write(
                lambda stored: replace(fresh, pin=stored.pin, generation=generation, epoch=stored.epoch),
                deadline,
            )
            self._confirmed(position, deadline)

    def delete(self, *, force: bool, deadline: Deadline) -> None:
        stored = self._stored_if_idle(force, deadline)
        if stored.is_deleted and self._log.storage.read(self._pin_path) is None:
            raise NotFoundError(f"Table {self._log.name} has no consumer ID {self.name!r}.")
        self._bury(lambda _: self._generation_after(stored), deadline)

    def drop_if_unused_since(self, cutoff_ms: int, deadline: Deadline) -> None:
        now_ms = self._log.runtime.now_ms()

        def generation(stored: Position) -> int | None:
            is_used = stored.last_used_ms(now_ms) >= cutoff_ms or stored.has_live_members(now_ms)
            return None if is_used and not stored.is_deleted else stored.generation

        self._bury(generation, deadline)

    def read_pin(self) -> int | None:
        data = self._log.storage.read(self._pin_path)
        try:
            return None if data is None else max(1, int(json.loads(data)["nextSnapshot"]))
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            raise CorruptFileError(
                self._log.storage.describe(self._pin_path), "it names no snapshot"
            ) from error

    def delete_pin_file(self) -> None:
        """Paimon's file alone. A position goes on holding its snapshots against our own expiry."""
        self._log.storage.delete([self._pin_path])
        self._log.storage.sync(_PIN_FOLDER)

    def _refresh(self) -> bytes | None:
        if self._is_spelling_unchecked:
            self._log.storage.check_spelling(f"{_POSITION_FOLDER}/{self.name}")
            self._log.storage.check_spelling(self._pin_path)
        value = self.register.refresh()
        self._is_spelling_unchecked &= value is None  # a position's folder is never removed
        return value

    def _generation_after(self, stored: Position) -> int:
        """By the clock, so that it is usually above even those lost generations that nobody has met yet."""
        return max(stored.generation + 1, stored.lost_generation + 1, self._log.runtime.now_ms())

    def _stored_if_idle(self, force: bool, deadline: Deadline) -> Position:
        """For a reset or a deletion. By force, these also replace a file that is damaged."""
        now_ms = self._log.runtime.now_ms()
        try:
            stored = self._decode(self._refresh())
        except CorruptFileError:
            if not force:
                raise
            stored = Position(generation=now_ms, epoch=now_ms)  # above any that the damaged file held
            with self._log.storage.freeing_space():
                self.register.update(lambda _: stored.encode(), deadline)
        if stored.has_live_members(now_ms) and not force:
            raise InvalidArgumentError(
                f"Consumer ID {self.name!r} of table {self._log.name} is in use. Stop its consumers, or force it."
            )
        return stored

    def _bury(self, generation_of: Callable[[Position], int | None], deadline: Deadline) -> None:
        """Leave a tombstone: with no versions at all, a stale member could bring the ID back."""

        def tombstone(value: bytes | None) -> bytes | None:
            stored = self._decode(value)
            generation = generation_of(stored)
            if generation is None:
                return None
            return Position(is_deleted=True, generation=generation, epoch=stored.epoch).encode()

        with self._log.storage.freeing_space():
            self.register.update(tombstone, deadline)
        if self.position is None:
            self.delete_pin_file()

    def _write(self, change: Callable[[Position], Position], deadline: Deadline) -> Position:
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

    def _pinned(self, stored: Position, change: Callable[[Position], Position]) -> Position:
        log = self._log
        if _pin_of(stored) != self._mirrored:
            self._mirrored = _UNKNOWN  # someone else has moved it
        before = self._with_pin_checked(stored) if stored.is_pin_unchecked else stored
        position = self._anchored(change(before), stored)
        is_state_open = log.definition.is_keyed and bool(position.unconfirmed)  # it will be chosen again
        pin = position.next_snapshot if is_state_open else self._first_needed(position)
        if self._keeps_last_step and not stored.is_deleted and not stored.is_pin_unchecked:
            has_moved = position.offsets != stored.offsets
            pin = min(pin, self._first_needed(stored) if has_moved else stored.next_snapshot)
        is_new = pin < (_pin_of(before) or 2**63) or is_state_open
        now_ms = log.runtime.now_ms()
        seen_ms = [stored.updated_ms, stored.later_ms, log.snapshots.head.time_ms]
        seen_ms += [step.from_ms for step in log.known_state().clock_steps.values()]
        return replace(
            position,
            next_snapshot=pin,
            is_pin_unchecked=is_new and position.pin == "snapshot",
            updated_ms=now_ms,
            later_ms=max(seen_ms) if max(seen_ms) > now_ms + SKEW_MS else 0,
        )

    def _anchored(self, position: Position, before: Position) -> Position:
        if position.offsets != before.offsets or not position.anchor.snapshot_id:
            position = replace(position, anchor=anchor_for(self._log, position.offsets, position.anchor))
        if (results := self.results) and results.generation == position.generation:
            earlier = position.output_anchor if position.output == results.output else NO_ANCHOR
            position = replace(position, output=results.output, output_anchor=max(earlier, results.anchor))
        return position

    def _first_needed(self, position: Position) -> int:
        snapshots = self._log.snapshots
        low, head = max(position.next_snapshot, snapshots.gate.boundary), snapshots.head
        return low if low > head.id else first_unconsumed(self._log, position.offsets, low, head)

    def _with_pin_checked(self, stored: Position) -> Position:
        """A pin that nobody has relied on yet gives way to an expiry that may not have seen it."""
        gate = self._log.snapshots.gate
        gate.look()
        floor = gate.intent
        if self._log.definition.is_keyed and stored.unconfirmed:  # the state first chosen may be expiring
            stored = replace(stored, offsets=offsets_at(self._log, "earliest"), unconfirmed=None)
            floor = max(floor, _state_snapshot_id(stored))
        return replace(stored, next_snapshot=max(stored.next_snapshot, floor), is_pin_unchecked=False)

    def _mirror(self, position: Position) -> None:
        """Writes of the pin file can overtake each other, so each is followed by a look at the position."""
        while (pin := _pin_of(position)) != self._mirrored:
            if pin is None:
                self._log.storage.delete([self._pin_path])
            else:
                data = json.dumps({"nextSnapshot": pin}).encode()
                self._log.storage.replace(self._pin_path, data, durable=True)
            self._mirrored = pin
            position = self._decode(self.register.refresh())

    def _starting_at(self, start: Start) -> Position:
        position = Position(offsets_at(self._log, start))
        if self._log.definition.is_keyed:
            unconfirmed: Literal["earliest"] | None = "earliest" if start == "earliest" else None
            return replace(position, next_snapshot=_state_snapshot_id(position), unconfirmed=unconfirmed)
        if not self._log.definition.options.has_retention:
            return position
        return replace(position, unconfirmed="earliest" if start == "earliest" else "exact")

    def _confirmed(self, position: Position, deadline: Deadline) -> Position:
        """Make sure that retention has seen a new position. The duty is stored, as its creator may die first."""
        if position.unconfirmed is None or self._log.definition.is_keyed:
            return position
        starts = self._starts_after_retention(deadline)

        def confirm(stored: Position) -> Position:
            if stored.generation != position.generation:
                return stored
            raised = _advanced(stored, starts) if stored.unconfirmed == "earliest" else stored
            return replace(raised, unconfirmed=None)

        return self.update(confirm, deadline)

    def _starts_after_retention(self, deadline: Deadline) -> Offsets:
        """The earliest offsets, once no retention that missed the stored position can still commit."""
        if not self._log.definition.options.has_retention or not self._log.snapshots.refresh().id:
            return {}
        barrier = CommitDeadline(self._log, deadline.seconds)
        return commit(self._log, lambda draft: draft.state.starts(), barrier).result

    def _decode(self, value: bytes | None) -> Position:
        try:
            return Position(is_deleted=True) if value is None else Position.decode(value, self.register.path)
        except CorruptFileError as error:
            remedy = f"a forced reset of consumer ID {self.name!r} would replace it"
            raise CorruptFileError(error.path, f"{error.problem} ({remedy})") from error


def _advanced(position: Position, offsets: Offsets) -> Position:
    ahead = {key: offset for key, offset in offsets.items() if offset > position.offsets.get(key, 0)}
    return replace(position, offsets={**position.offsets, **ahead})


def _state_snapshot_id(position: Position) -> int:
    """The snapshot whose rows a new position in a primary-key table begins with, or else the first."""
    initial = InitialPosition.of(min(position.offsets.values(), default=0))
    return initial.snapshot_id if initial else 1


def _pin_of(position: Position) -> int | None:
    return position.next_snapshot if position.pin == "snapshot" and not position.is_deleted else None


class Claim(NamedTuple):
    """What one consumer ID holds back. An ID of Paimon's own readers has no `position`."""

    consumer_id: ConsumerId
    position: Position | None
    pinned_snapshot: int | None
    updated_ms: int

    def offsets(self, log: Log) -> Offsets:
        if self.position is not None:
            return self.position.offsets
        head, state = log.latest()
        if (self.pinned_snapshot or 0) > head.id:
            return state.ends()
        snapshot = log.snapshots.get(self.pinned_snapshot or 0)
        return {} if snapshot is None else offsets_before(log, snapshot)


def consumer_id_names(log: Log) -> list[str]:
    """Also those that have been deleted."""
    return sorted({*_pin_times(log), *log.storage.folders(_POSITION_FOLDER)})


def count_positions(log: Log) -> int:
    """How many positions `read_claims` would read, those of deleted IDs included."""
    return len(log.storage.folders(_POSITION_FOLDER))


def _pin_times(log: Log) -> dict[str, int]:
    pins = (file for file in log.storage.walk(_PIN_FOLDER) if file.path.startswith(_PIN_PREFIX))
    return {file.path.removeprefix(_PIN_PREFIX): file.modified_ms for file in pins}


def read_claims(log: Log) -> list[Claim]:
    pin_times = _pin_times(log)

    def read(name: str) -> Claim:
        consumer_id = ConsumerId(log, name)
        position = consumer_id.read()
        if position is not None and not is_in_history(log, position.anchor):
            position = replace(position, offsets={}, next_snapshot=1)  # it may have consumed none of the rows
        pins = [
            consumer_id.read_pin() if name in pin_times else None,
            _pin_of(position) if position else None,
        ]
        lowest = min((pin for pin in pins if pin is not None), default=None)
        used_ms = position.last_used_ms(log.runtime.now_ms()) if position else pin_times.get(name, 0)
        return Claim(consumer_id, position, lowest, used_ms)

    names = sorted({*pin_times, *log.storage.folders(_POSITION_FOLDER)})
    claims = log.runtime.map(read, names, width=16 if log.storage.remote else 1)
    return [claim for claim in claims if claim.position is not None or claim.pinned_snapshot is not None]
