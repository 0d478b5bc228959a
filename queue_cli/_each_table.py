"""Running a command over several tables.

Invariant: one table's failure is reported and fails the command, but only after the others have had their turn.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeVar

import typer

from queue_cli._output import tell_error
from queue_tables import Catalog, NotFoundError, QueueTablesError, Table

T = TypeVar("T")


class EachTable:
    """The tables that a command runs over: those in `names`, or with None, all."""

    def __init__(self, catalog: Catalog, names: Sequence[str] | None) -> None:
        self._catalog, self._were_named = catalog, names is not None
        self.names = catalog.tables() if names is None else names
        self.has_failed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and self.has_failed:
            raise typer.Exit(1)

    def map(self, action: Callable[[Table], T]) -> Iterator[tuple[Table, T]]:
        for name in self.names:
            try:
                table = self._catalog.table(name)
                yield table, action(table)
            except QueueTablesError as error:
                was_dropped = isinstance(error, NotFoundError) and not self._were_named
                if not was_dropped:
                    tell_error(error, "Error" if len(self.names) == 1 else f"Error in {name}")
                    self.has_failed = True
