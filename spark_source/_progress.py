"""A query's consumer ID. It follows the checkpoint, forward only, and takes no lease."""

from dataclasses import replace

from queue_tables.core.groups.consumer_ids import ConsumerId
from queue_tables.core.groups.group_state import Position
from queue_tables.core.metadata.table_store import Log
from queue_tables.core.read.search import Offsets, Start
from queue_tables.runtime import Deadline

_RENEWALS_PER_EXPIRATION = 4


class Progress:
    def __init__(self, log: Log, name: str) -> None:
        self._log, self._id = log, ConsumerId.named(log, name, keeps_last_step=log.definition.is_keyed)
        self._position: Position | None = None

    def open(self, start: Start) -> Offsets:
        """Set the pin, and return the ID's position. `start` counts only if it has none."""
        self._position = self._id.open(start, "snapshot", lambda stored: stored, Deadline(self._log.runtime))
        return self._position.offsets

    def resume(self, checkpoint: Offsets) -> None:
        """Set the pin for a query that has a checkpoint, which is where a new ID begins."""
        if self._position is not None:
            return
        if self._log.definition.is_keyed and self._id.read() is None:
            # In one write: any `start` is ahead of the checkpoint, and an ID left there would never move back.
            self._position = self._id.open(
                "latest",
                "snapshot",
                lambda stored: replace(stored, offsets=checkpoint, next_snapshot=1),
                Deadline(self._log.runtime),
            )
        else:
            self.open("earliest")

    def advance(self, finished: Offsets) -> None:
        """Record what the query has finished."""
        stored = (self._position or Position()).offsets
        finished = {**dict.fromkeys(stored, 0), **finished}  # an offset can rise to 0 from within a state
        if any(offset > stored.get(key, 0) for key, offset in finished.items()):
            self._position = self._id.advance(finished, Deadline(self._log.runtime))

    def renew(self) -> None:
        """Show `consumer.expiration-time` that the ID is in use."""
        expiration_ms = self._log.definition.options.consumer_expiration_ms
        age_ms = self._log.runtime.now_ms() - (self._position or Position()).updated_ms
        if expiration_ms is not None and age_ms * _RENEWALS_PER_EXPIRATION >= expiration_ms:
            self._position = self._id.advance({}, Deadline(self._log.runtime))
