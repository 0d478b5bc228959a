"""Events that cannot be applied, on their way to a table like the one for a file's bad rows.

Invariant: they are committed before the good events around them. A crash in between repeats them, and loses none.
"""

from dataclasses import dataclass
from typing import Any

from producers._ingest.dead_letters import (
    check_dead_letter_name,
    dead_letter,
    existing_dead_letter_table,
    open_dead_letter_table,
)
from producers.cdc._apply.target_table import TargetTable
from producers.cdc._events.event import Origin
from producers.cdc._model.errors import BadChangeError
from producers.cdc._model.pending import PendingChanges
from queue_tables import Catalog


@dataclass(eq=False, slots=True)
class RejectableEvent:
    """A message, kept whole in case it is rejected.

    It equals only itself, as the events of an array on one line share their origin.
    """

    value: str | bytes | None
    key: str | bytes | None
    origin: object

    def __str__(self) -> str:
        return str(self.origin)

    def row(self, origin_table: str, problem: str) -> dict[str, Any]:
        origin, message = self.origin, self.value or self.key
        place, number = (origin.place, origin.number) if isinstance(origin, Origin) else (str(origin), None)
        text = message.decode(errors="backslashreplace") if isinstance(message, bytes) else message
        return dead_letter(origin_table, place, (number, None, problem, text))


class RejectedEvents:
    """The events that are rejected before the next commit.

    Each pending change that it sifts has a `RejectableEvent` as its origin.
    """

    def __init__(self, catalog: Catalog, name: str, origin_table: str) -> None:
        check_dead_letter_name(name, origin_table)
        self._catalog, self._name = catalog, name
        self._table = existing_dead_letter_table(catalog, name)
        self._problems: dict[RejectableEvent, str] = {}

    def reject(self, event: object, problem: str) -> None:
        assert isinstance(event, RejectableEvent)
        self._problems.setdefault(event, problem)

    def sift(self, pending: PendingChanges, target: TargetTable) -> PendingChanges:
        """What is left once each event with a row that does not fit is rejected whole."""
        self._reject_type_errors(pending, target)
        if not self._problems:
            return pending
        return pending.take([at for at, origin in enumerate(pending.origins) if origin not in self._problems])

    def store(self, origin_table: str) -> int:
        rows = [event.row(origin_table, problem) for event, problem in self._problems.items()]
        if rows:
            self._table = self._table or open_dead_letter_table(self._catalog, self._name)
            self._table.write(rows)
        self._problems = {}
        return len(rows)

    def _reject_type_errors(self, pending: PendingChanges, target: TargetTable) -> None:
        """Rows are converted by the column, which finds one fault at a time, so this halves them."""
        try:
            if pending:
                target.check(pending)
        except BadChangeError as error:
            if len(pending) == 1:
                return self.reject(pending.origins[0], error.problem)
            for half in range(len(pending) // 2), range(len(pending) // 2, len(pending)):
                self._reject_type_errors(pending.take(half), target)
        return None
