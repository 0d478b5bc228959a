"""A query's consumer ID. It follows the checkpoint, forward only, and takes no lease."""

from queue_tables.core.read.search import Offsets, Start
from queue_tables.engine import ConsumerGroup, GroupState, TableStore


class Progress:
    def __init__(self, store: TableStore, name: str) -> None:
        self._store = store
        self._group = ConsumerGroup(store, name, keeps_last_step=store.definition.is_keyed)
        self._position: GroupState | None = None

    def open(self, start: Start) -> Offsets:
        """Set the pin, and return the ID's position. `start` counts only if it has none."""
        self._position = self._group.open(start)
        return self._position.offsets

    def resume(self, checkpoint: Offsets) -> None:
        """Set the pin for a query that has a checkpoint, which is where a new ID begins."""
        if self._position is not None:
            return
        if self._store.definition.is_keyed and self._group.read() is None:
            self._position = self._group.open_at(checkpoint)
        else:
            self.open("earliest")

    def advance(self, finished: Offsets) -> None:
        """Record what the query has finished."""
        stored = (self._position or GroupState()).offsets
        finished = {**dict.fromkeys(stored, 0), **finished}  # an offset can rise to 0 from within a state
        if any(offset > stored.get(key, 0) for key, offset in finished.items()):
            self._position = self._group.commit(finished)

    def renew(self) -> None:
        """Show `consumer.expiration-time` that the ID is in use."""
        if self._group.needs_renewal(self._position or GroupState()):
            self._position = self._group.commit({})
