"""How often writers read the positions of a table's consumer IDs.

Nothing may be removed before every position has been read, and that takes time for each ID. So the more IDs a table
has, the more commits share one reading, and a write costs the same on average however many there are.
"""

from queue_tables.core.groups.consumer_ids import stored_names
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format.snapshot import Snapshot

_IDS_READ_AT_EVERY_COMMIT = 16
_IDS_PER_COMMIT = 4
_MS_PER_ID = 500  # for a table with few commits
_REMOTE_RECOUNT_SECONDS = 60.0


class RemovalPacing:
    """The schedule for reading the positions: once in each round of a table's history, by snapshot id and by time.

    Every process finds the same rounds, so writers that make only one commit each still take their share.
    """

    def __init__(self, store: TableStore) -> None:
        self._store = store
        self._ids = 0
        self._count_again_at = float("-inf")
        self._last: tuple[int, int] | None = None  # the head's id and the time, at the last call
        self._has_backlog = False

    def take_turn(self, head: Snapshot) -> bool:
        """Whether to read the positions now."""
        if self._last is None:
            self._count_ids()
        now = head.id, self._store.runtime.now_ms()
        is_turn = self._has_backlog or self._begins_round(head, now)
        if is_turn and self._last is not None:
            self._count_ids()
        self._last, self._has_backlog = now, False
        return is_turn

    def allow_another(self) -> None:
        """For a step that stopped at its limit, with work left."""
        self._has_backlog = True

    def _begins_round(self, head: Snapshot, now: tuple[int, int]) -> bool:
        extra_ids = self._ids - _IDS_READ_AT_EVERY_COMMIT
        if extra_ids <= 0:
            return True
        if (last := self._last) is None:
            parent = self._store.snapshots.get(head.id - 1)
            last = head.id - 1, parent.time_ms if parent else 0
        lengths = max(1, extra_ids // _IDS_PER_COMMIT), extra_ids * _MS_PER_ID
        return any(
            one // length != other // length for one, other, length in zip(last, now, lengths, strict=True)
        )

    def _count_ids(self) -> None:
        store = self._store
        if store.runtime.monotonic() >= self._count_again_at:
            self._ids = len(stored_names(store))
            self._count_again_at = store.runtime.monotonic() + _REMOTE_RECOUNT_SECONDS * store.storage.remote
