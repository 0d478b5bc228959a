"""Maintaining tables for as long as the process runs.

Invariant: tables take turns in bounded steps, so one that is busy or broken does not starve the others.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from queue_cli._output import tell
from queue_cli._signals import StopSignals
from queue_tables import Catalog, MaintenanceReport, NotFoundError, QueueTablesError, Table
from queue_tables.engine import maintenance_of

_LONGEST_PAUSE_SECONDS = 60.0


@dataclass
class _Turn:
    table: Table | None = None
    due_at: float = 0.0
    pause_seconds: float = 0.0  # after a failure


class Follower:
    """`names` of None means all tables, also those that are created later."""

    def __init__(
        self,
        catalog: Catalog,
        names: Sequence[str] | None,
        on_work: Callable[[Table, MaintenanceReport], None],
    ) -> None:
        self._catalog, self._on_work, self._follows_all = catalog, on_work, names is None
        self._turns = {table.name: _Turn(table) for table in map(catalog.table, names or ())}
        # On an object store each look is a paid request.
        self._step_seconds, self._list_seconds = (5.0, 60.0) if "://" in catalog.location else (1.0, 2.0)

    def run(self, signals: StopSignals) -> None:
        """Ends by raising Interrupted, between two steps."""
        list_at = 0.0
        while True:
            if time.monotonic() >= list_at:
                self._find_tables()
                list_at = time.monotonic() + self._list_seconds
            for name, turn in self._turns.items():
                if time.monotonic() >= turn.due_at and not signals.is_requested:
                    self._take(name, turn)
            wake_at = min([list_at, *(turn.due_at for turn in self._turns.values())])
            with signals.interruptible():
                time.sleep(max(0.0, wake_at - time.monotonic()))

    def _find_tables(self) -> None:
        if self._follows_all:
            try:
                self._turns = {name: self._turns.get(name) or _Turn() for name in self._catalog.tables()}
            except QueueTablesError as error:
                tell(f"Warning: Listing the tables failed and will be tried again: {error}")

    def _take(self, name: str, turn: _Turn) -> None:
        report = MaintenanceReport()
        table = turn.table
        try:
            table = turn.table = table or self._catalog.table(name)
            maintenance_of(table).step(report)
            turn.pause_seconds = 0.0
        except QueueTablesError as error:
            turn.table = None  # it may have been dropped and created again
            turn.pause_seconds = min(2 * turn.pause_seconds or self._step_seconds, _LONGEST_PAUSE_SECONDS)
            if not (self._follows_all and isinstance(error, NotFoundError)):
                tell(f"Warning: Maintenance of {name} failed and will be tried again: {error}")
        # Waiting even after work lets each merge take many files, so that rows are rewritten fewer times.
        turn.due_at = time.monotonic() + (turn.pause_seconds or self._step_seconds)
        if table is not None and report != MaintenanceReport():
            self._on_work(table, report)
