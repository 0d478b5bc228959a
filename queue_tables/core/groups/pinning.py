"""A consumer ID's pin: the first snapshot that expiry must keep for it.

Pinning races with expiry, so both sides write first and look afterwards. Expiry publishes its intent and then
reads the pins. An ID stores a new pin as unchecked, and the next swap, whoever makes it, reads the intent.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from queue_tables.core.groups.group_state import GroupState
from queue_tables.core.metadata.changes import InitialPosition
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.search import first_unconsumed, is_consumed, offsets_at
from queue_tables.errors import CorruptFileError

_FOLDER = "consumer"
_PREFIX = f"{_FOLDER}/consumer-"
_UNKNOWN = 0  # no snapshot has this id
_OUR_KEY = "queueTables"  # Paimon passes over it when it reads the file, and drops it when it saves


class PinFile:
    """Paimon's own file for a consumer ID. It repeats our pin, so that Paimon's expiry respects it too."""

    def __init__(self, store: TableStore, name: str) -> None:
        self._storage, self.path = store.storage, _PREFIX + name
        self._written: int | None = _UNKNOWN

    def exists(self) -> bool:
        return self._storage.read(self.path) is not None

    def read(self) -> int | None:
        return self._parsed(self._storage.read(self.path))

    def is_paimons(self) -> bool:
        """Whether there is a file that may be one of Paimon's readers'. Release 0.1.0 wrote such files too."""
        data = self._storage.read(self.path)
        return (pin := self._parsed(data)) is not None and data != _encoded(pin)

    def read_if_ahead(self, state: GroupState) -> int | None:
        """Where one of Paimon's readers stopped, if it has taken the ID beyond the state.

        Our own file can be ahead too, after a crash while the ID moved back. Its layout tells it from Paimon's.
        """
        with suppress(CorruptFileError):  # our next write replaces it
            pin = self._parsed(data := self._storage.read(self.path))
            is_in_changes = min(state.offsets.values(), default=0) >= 0  # Paimon's reader got no initial rows
            if pin is not None and pin > state.next_snapshot and is_in_changes:
                from_first_release = json.dumps({"nextSnapshot": pin}).encode()
                return None if data in (_encoded(pin), from_first_release) else pin
        return None

    def _parsed(self, data: bytes | None) -> int | None:
        try:
            return None if data is None else max(1, int(json.loads(data)["nextSnapshot"]))
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            raise CorruptFileError(self._storage.describe(self.path), "it names no snapshot") from error

    def observe(self, stored: GroupState) -> None:
        """If someone else has moved the pin, the file may no longer hold what we wrote."""
        if stored.pinned_snapshot != self._written:
            self._written = _UNKNOWN

    def mirror(self, state: GroupState, read_state: Callable[[], GroupState]) -> None:
        """Write the state's pin. Such writes can overtake each other, so each is followed by a new look."""
        while (pin := state.pinned_snapshot) != self._written:
            if pin is None:
                self._storage.delete([self.path])
            else:
                self._storage.replace(self.path, _encoded(pin), durable=True)
            self._written = pin
            state = read_state()

    def delete(self) -> None:
        self._storage.delete([self.path])
        self._storage.sync(_FOLDER)


def _encoded(pin: int) -> bytes:
    return json.dumps({"nextSnapshot": pin, _OUR_KEY: 1}).encode()


def sync_pin_files(store: TableStore) -> None:
    """Keep a power cut from bringing back a file that has been seen as deleted."""
    store.storage.sync(_FOLDER)


def pin_file_times(store: TableStore) -> dict[str, int]:
    """When each consumer ID's pin file was last written, in milliseconds."""
    files = (file for file in store.storage.walk(_FOLDER) if file.path.startswith(_PREFIX))
    return {file.path.removeprefix(_PREFIX): file.modified_ms for file in files}


def first_needed_snapshot(store: TableStore, state: GroupState) -> int:
    """The first snapshot, from the state's pin on, with a row that it has not consumed."""
    low, head = max(state.next_snapshot, store.snapshots.boundary.last_seen), store.snapshots.head
    return low if low > head.id else first_unconsumed(store, state.offsets, low, head)


def is_past_bound(store: TableStore, pinned_id: int) -> bool:
    """Whether a pin keeps more snapshots than the table allows, and its ID could do without them."""
    count = store.snapshots.head.id - pinned_id + 1
    outlives_snapshots = store.kind.offsets_in_files or store.definition.keeps_changes
    return outlives_snapshots and count > store.definition.options.max_pinned_snapshots


def can_pin_again(store: TableStore, state: GroupState, pin: int) -> bool:
    """Whether an ID whose pin has lapsed is back within the bound, and needs no row from before that snapshot."""
    before = None if is_past_bound(store, pin) else store.snapshots.get(pin - 1)
    return before is not None and bool(is_consumed(store, before, state.protected_offsets))


def with_pin_checked(store: TableStore, stored: GroupState) -> GroupState:
    """Raise a pin that nobody has relied on yet above an expiry that may not have seen it."""
    store.snapshots.boundary.look()
    floor = store.snapshots.boundary.intent
    if store.kind.has_initial_state and stored.unconfirmed:  # the initial rows first chosen may be expiring
        stored = replace(stored, offsets=offsets_at(store, "earliest"), unconfirmed=None, is_pin_lapsed=False)
        floor = max(floor, initial_snapshot_id(stored))
    return replace(
        stored,
        next_snapshot=max(stored.next_snapshot, floor),
        is_pin_unchecked=False,
        is_pin_lapsed=stored.is_pin_lapsed and floor > stored.next_snapshot,
    )


def initial_snapshot_id(state: GroupState) -> int:
    """The snapshot whose rows a new position in a primary-key table begins with, or else the first."""
    initial = InitialPosition.of(min(state.offsets.values(), default=0))
    return initial.snapshot_id if initial else 1
