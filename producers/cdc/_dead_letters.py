"""Events that cannot be applied, on their way to a table like the one for a file's bad rows.

Invariant: they are committed before the good events around them. A crash in between repeats them, and loses none.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from producers.cdc._errors import BadChangeError
from producers.cdc._event import Origin
from producers.cdc._mirror import Mirror
from producers.cdc._pending import Pending
from producers.files._dead_letters import SCHEMA, existing_dead_letter_table
from queue_tables import Catalog

_MAX_RECORD_BYTES = 512 * 2**20


@dataclass(eq=False, slots=True)
class Letter:
    """One message. It equals only itself, as the events of an array on one line share their origin."""

    value: str | bytes | None
    key: str | bytes | None
    origin: object

    def __str__(self) -> str:
        return str(self.origin)


class DeadLetters:
    """The origin of each pending change that it sifts is a `Letter`."""

    def __init__(self, catalog: Catalog, name: str) -> None:
        self._catalog, self._name = catalog, name
        self._table = existing_dead_letter_table(catalog, name)
        self._problems: dict[Letter, str] = {}

    def reject(self, letter: object, problem: str) -> None:
        assert isinstance(letter, Letter)
        self._problems.setdefault(letter, problem)

    def sift(self, pending: Pending, mirror: Mirror) -> Pending:
        """What is left once each event with a row that does not fit is rejected whole."""
        self._reject_misfits(pending, mirror)
        if not self._problems:
            return pending
        return pending.take([at for at, origin in enumerate(pending.origins) if origin not in self._problems])

    def store(self, origin_table: str) -> int:
        rows = [self._row(origin_table, letter, problem) for letter, problem in self._problems.items()]
        if rows:
            options = {"queue.max-record-size": _MAX_RECORD_BYTES}
            self._table = self._table or self._catalog.create_table(
                self._name, SCHEMA, options=options, exist_ok=True
            )
            self._table.write(rows)
        self._problems = {}
        return len(rows)

    def _reject_misfits(self, pending: Pending, mirror: Mirror) -> None:
        """Rows are converted by the column, which finds one fault at a time, so this halves them."""
        try:
            if pending:
                mirror.checked(mirror.rows_of(pending), ())
        except BadChangeError as error:
            if len(pending) == 1:
                return self.reject(pending.origins[0], error.problem)
            halves: Sequence[range] = range(len(pending) // 2), range(len(pending) // 2, len(pending))
            for half in halves:
                self._reject_misfits(pending.take(half), mirror)
        return None

    def _row(self, origin_table: str, letter: Letter, problem: str) -> dict[str, Any]:
        origin = letter.origin
        place, number = (origin.place, origin.number) if isinstance(origin, Origin) else (str(origin), None)
        texts = {"_file": place, "_error": problem, "_text": letter.value or letter.key}
        return {"_origin_table": origin_table, "_line": number, "_failed_at": datetime.now(UTC)} | {
            name: _storable(text) for name, text in texts.items() if text is not None
        }


def _storable(text: str | bytes) -> str:
    data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return data.decode(errors="backslashreplace")
