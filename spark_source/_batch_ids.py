"""Which of a query's batches a table has had.

A batch with rows is recorded in the snapshot that holds them. An empty one makes no commit, and is recorded in a
small file of the table instead. So a batch that follows neither shows that the table has lost the one before it,
by a restore or by being dropped and created again.

Spark replays only its last batch, with the same input. An earlier batch, or the last with more rows than it had,
shows that the checkpoint has gone back instead. Skipping that batch would lose the rows that are new in it.
"""

from dataclasses import dataclass

from queue_tables import HistoryMismatchError, QueueTablesError
from queue_tables.engine import EmptyBatches, MarkerRule, Markers, TableStore

_MARKER_VERSION = 1


class AlreadyStoredError(QueueTablesError):
    """The table has this batch, so its commit is called off."""


@dataclass(frozen=True)
class MicroBatch(MarkerRule):
    """One batch of a query. As the rule of a commit, it lets that commit store the batch only once."""

    query_id: str
    id: int

    @property
    def producer_id(self) -> str:
        return f"spark:{self.query_id}"

    def marker(self, row_count: int) -> dict[str, int]:
        return {"version": _MARKER_VERSION, "batch": self.id, "rows": row_count}

    def check(self, stored: Markers) -> None:
        if self.last_stored_id(stored) >= self.id:
            raise AlreadyStoredError

    def last_stored_id(self, stored: Markers) -> int:
        """Of this query's batches with rows; -1 if there is none."""
        return int(stored.marker(self.producer_id, _MARKER_VERSION).get("batch", -1))

    def check_follows(self, store: TableStore, remedy: str, *, may_start_late: bool) -> None:
        """Raise HistoryMismatchError unless the table has had the batch before this one."""
        empty_batches = EmptyBatches(store, self.query_id)
        stored_id, empty_id = self.last_stored_id(Markers.latest(store)), empty_batches.last_id()
        last_id = max(stored_id, -1 if empty_id is None else empty_id)
        # With rows but no file, it was written by a version that kept no record of empty batches.
        cannot_tell = may_start_late if stored_id < 0 else empty_id is None
        if last_id < self.id - 1 and not cannot_tell:
            raise HistoryMismatchError(
                f"Table {store.name} lacks batches {last_id + 1} to {self.id - 1} of this query, as after a "
                f"restore from an older copy, or if it is a new table. Use a new checkpointLocation, or {remedy}."
            )
        if empty_id is None:
            empty_batches.record(-1)

    def check_is_new_or_replayed(self, store: TableStore, row_count: int, remedy: str) -> None:
        """Raise HistoryMismatchError if the table would skip this batch, though it is not a replay."""
        stored = Markers.latest(store).marker(self.producer_id, _MARKER_VERSION)
        last_id, stored_rows = stored.get("batch", -1), stored.get("rows", row_count)
        if self.id < last_id or (self.id == last_id and row_count > stored_rows):
            raise HistoryMismatchError(
                f"Table {store.name} has batch {last_id} of this query, and batch {self.id} with {row_count} rows "
                "is not a replay of it, as after the checkpoint was restored from an older copy. Use a new "
                f"checkpointLocation and choose its `start`, or {remedy}."
            )

    def record_as_empty(self, store: TableStore) -> None:
        EmptyBatches(store, self.query_id).record(self.id)
