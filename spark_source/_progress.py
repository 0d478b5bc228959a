"""A query's consumer ID. It follows the checkpoint, forward only, and takes no lease."""

from dataclasses import replace

from queue_tables.core.groups.consumer_ids import ConsumerId
from queue_tables.core.groups.group_state import GroupState
from queue_tables.core.read.search import Offsets, Start
from queue_tables.engine import Deadline, TableStore

_RENEWALS_PER_EXPIRATION = 4


class Progress:
    def __init__(self, store: TableStore, name: str) -> None:
        self._store, self._id = (
            store,
            ConsumerId.named(store, name, keeps_last_step=store.definition.is_keyed),
        )
        self._position: GroupState | None = None

    def open(self, start: Start) -> Offsets:
        """Set the pin, and return the ID's position. `start` counts only if it has none."""
        self._position = self._id.open(
            start, "snapshot", lambda stored: stored, Deadline(self._store.runtime)
        )
        return self._position.offsets

    def resume(self, checkpoint: Offsets) -> None:
        """Set the pin for a query that has a checkpoint, which is where a new ID begins."""
        if self._position is not None:
            return
        if self._store.definition.is_keyed and self._id.read() is None:
            # In one write: any `start` is ahead of the checkpoint, and an ID left there would never move back.
            self._position = self._id.open(
                "latest",
                "snapshot",
                lambda stored: replace(stored, offsets=checkpoint, next_snapshot=1),
                Deadline(self._store.runtime),
            )
        else:
            self.open("earliest")

    def advance(self, finished: Offsets) -> None:
        """Record what the query has finished."""
        stored = (self._position or GroupState()).offsets
        finished = {**dict.fromkeys(stored, 0), **finished}  # an offset can rise to 0 from within a state
        if any(offset > stored.get(key, 0) for key, offset in finished.items()):
            self._position = self._id.advance(finished, Deadline(self._store.runtime))

    def renew(self) -> None:
        """Show `consumer.expiration-time` that the ID is in use."""
        expiration_ms = self._store.definition.options.consumer_expiration_ms
        age_ms = self._store.runtime.now_ms() - (self._position or GroupState()).updated_ms
        if expiration_ms is not None and age_ms * _RENEWALS_PER_EXPIRATION >= expiration_ms:
            self._position = self._id.advance({}, Deadline(self._store.runtime))
