"""Rows of a database that its table cannot hold: finding them, and naming them by their key."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from producers.cdc._model.errors import BadChangeError, ColumnConflictError
from producers.cdc._model.pending import RowRun
from producers.cdc._model.row_schemas import Row, TypedSchema

_REMEDY = "Correct the row in the source, and run the sync again."


def type_errors_in(runs: Sequence[RowRun]) -> Iterator[tuple[int, Row, str]]:
    """The index, the row and the problem, for each value that its own column's type cannot hold."""
    start = 0
    for row_schema, rows in runs:
        if isinstance(row_schema, TypedSchema):
            for name, column in row_schema.columns.items():
                for index, problem in column.type_errors(name, [row.get(name) for row in rows]):
                    yield start + index, rows[index], problem
        start += len(rows)


def row_name(table: str, key: Sequence[str], row: Row) -> str:
    return f"{table}, key {', '.join(f'{name}={row.get(name)!s:.60}' for name in key)}"


@contextmanager
def naming_rows(table: str, key: Sequence[str], row_at: Callable[[int], Row]) -> Iterator[None]:
    """Wraps a call whose origins are the rows' indexes, so that its error names the row by its key."""
    try:
        yield
    except BadChangeError as error:
        if not isinstance(error.origin, int):
            raise
        if isinstance(error, ColumnConflictError):
            raise BadChangeError(error.problem, table) from None
        origin = row_name(table, key, row_at(error.origin))
        raise BadChangeError(f"{error.problem} {_REMEDY}", origin) from None
