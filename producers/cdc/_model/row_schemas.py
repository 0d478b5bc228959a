"""Rows as a source gives them, and how they become Arrow columns.

Invariant: a value reaches its column unchanged in meaning, or is refused with its row's index.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from producers.cdc._model.errors import BadChangeError
from queue_tables import InvalidArgumentError, Table
from queue_tables.engine import FLOAT32_OVERFLOW

Row = dict[str, Any]

MAX_DIGITS = 38
UNREADABLE = (ValueError, TypeError, ArithmeticError, LookupError, AttributeError, RecursionError)
_RESERVED = {"_bucket", "_offset", "_kind", "_route", "rowkind"}
_RESERVED |= {"_sequence_number", "_value_kind", "_value_count", "_level", "_row_id"}


class BadValueError(Exception):
    """A value that its column cannot hold, in the row at `index`. Users get it as a `reported_as`."""

    def __init__(self, index: int, problem: str, reported_as: type[BadChangeError] = BadChangeError) -> None:
        self.index, self.problem, self.reported_as = index, problem, reported_as


def same_but_for_case(index: int, name: str, other: str) -> BadValueError:
    return BadValueError(index, f"The columns {name!r} and {other!r} differ only in case. Rename one.")


class ColumnTypes(dict[str, pa.DataType]):
    """A table's column types, and those that it is about to get."""

    def __init__(self, table: Table | None) -> None:
        super().__init__(() if table is None else ((field.name, field.type) for field in table.schema))
        self._table = table

    def by_folded_name(self) -> dict[str, pa.DataType]:
        return {name.lower(): kind for name, kind in self.items()}

    def try_doubles(self, name: str) -> bool:
        """Make a column of integers one of doubles, unless that would round a stored value."""
        if self._table is not None and name in self:
            try:
                self._table.widen_column(name, pa.float64())
            except InvalidArgumentError:
                return False
            self[name] = pa.float64()
        return True


class RowSchema(Protocol):
    """A way to turn a source's rows into Arrow columns."""

    def arrays(self, rows: Sequence[Row], stored: ColumnTypes) -> dict[str, pa.Array]:
        """The rows' columns, under their names in the table, whose types so far are `stored`."""


class SourceColumn(NamedTuple):
    """A source column's Arrow type. `parse` turns a value that is not null into one that Arrow takes for it."""

    type: pa.DataType
    parse: Callable[[Any], Any] | None = None

    def array(self, name: str, values: Sequence[Any]) -> pa.Array:
        try:
            return self._array(values)
        except UNREADABLE:
            for index, problem in self.type_errors(name, values):
                raise BadValueError(index, problem) from None
            raise

    def type_errors(self, name: str, values: Sequence[Any]) -> Iterator[tuple[int, str]]:
        """The index of each value that is refused, and why."""
        with suppress(*UNREADABLE):
            self._array(values)
            return
        for index, value in enumerate(values):
            try:
                self._array([value])
            except UNREADABLE as error:
                reason = f" {error}" if isinstance(error, ExplainedError) else ""
                yield index, f"Column {name!r} is {self.type}, which cannot hold {value!r:.60}.{reason}"

    def _array(self, values: Sequence[Any]) -> pa.Array:
        if parse := self.parse:
            values = [None if value is None else parse(value) for value in values]
        if not _is_taken_unchanged(values, self.type):
            raise ValueError
        return pa.array(values, self.type)


def _is_taken_unchanged(values: Sequence[Any], kind: pa.DataType) -> bool:
    """Arrow refuses most bad values, but it cuts off fractions, splits text into lists and drops members."""
    types = pa.types
    if types.is_integer(kind) or types.is_temporal(kind):
        return {float, Decimal, bool}.isdisjoint(map(type, values))
    if types.is_floating(kind):
        overflows = kind.bit_width == 32 and any(
            one and FLOAT32_OVERFLOW <= abs(one) < math.inf for one in values
        )
        return not overflows and bool not in map(type, values)
    if types.is_decimal(kind):  # with more digits it gives a wrong number, or crashes
        parts: list[Any] = [one.as_tuple() for one in values if type(one) is Decimal]
        return all(len(digits) <= MAX_DIGITS >= abs(exponent) for _, digits, exponent in parts)
    if not types.is_nested(kind):
        return True
    present = [value for value in values if value is not None]
    if types.is_struct(kind):
        names = {field.name for field in kind}
        return all(value.keys() <= names for value in present) and all(
            _is_taken_unchanged([value.get(field.name) for value in present], field.type) for field in kind
        )
    if types.is_map(kind):
        pairs = [pair for value in present for pair in (value.items() if isinstance(value, dict) else value)]
        keys, items = [key for key, _ in pairs], [item for _, item in pairs]
        return _is_taken_unchanged(keys, kind.key_type) and _is_taken_unchanged(items, kind.item_type)
    items = [item for value in present for item in value]
    return all(isinstance(value, list) for value in present) and _is_taken_unchanged(items, kind.value_type)


class ExplainedError(ValueError):
    """An error from a `parse` whose reason is worth showing to the user."""


class TypedSchema:
    """The row schema of a source that declares its columns."""

    def __init__(self, columns: Mapping[str, SourceColumn]) -> None:
        self.columns = columns

    def arrays(self, rows: Sequence[Row], stored: ColumnTypes) -> dict[str, pa.Array]:
        return {
            column_name(name): column.array(name, [row.get(name) for row in rows])
            for name, column in self.columns.items()
        }


def column_name(name: str) -> str:
    """A source's name for a column, with a prefix if tables keep that name for themselves."""
    is_reserved = (
        name.lower() in _RESERVED or name.startswith(("_KEY_", "_QUEUE_ENVELOPE")) or not name.strip()
    )
    return f"source_{name}" if is_reserved else name


def folded_name(name: str) -> str:
    """A source's name for a column, in the form in which tables compare names: they ignore case."""
    return column_name(name).lower()
