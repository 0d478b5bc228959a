"""Rows that come as bare JSON. The table's columns say how to read them, and a new column goes by its values.

Invariant: text never becomes a number or a time unless the table declares that.
"""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from producers.cdc._events.decimal_text import DecimalText
from producers.cdc._model.row_schemas import (
    MAX_DIGITS,
    ColumnTypes,
    ExplainedError,
    Row,
    SourceColumn,
    column_name,
    folded_name,
    same_but_for_case,
)
from producers.cdc._model.values import (
    as_text,
    days_or_end,
    decimal_text,
    from_base64,
    instant_or_end,
    parse_date,
    parse_local_time,
    scaled_decimal,
    ticks_or_end,
    to_decimal,
)

_USUAL_SCALE = 18
_MILLISECONDS_BELOW = 10**13  # the year 2286, or as microseconds April 1970


class UntypedSchema:
    """The row schema of bare JSON.

    With `decimal_text`, a decimal may be Debezium's: the base64 of its unscaled value, or `{scale, value}`.
    """

    def __init__(self, decimal_text: DecimalText | None = None) -> None:
        self._decimal_text = decimal_text

    def arrays(self, rows: Sequence[Row], stored: ColumnTypes) -> dict[str, pa.Array]:
        """A column that has had only nulls is left out, as nothing says what its type is."""
        known, arrays = stored.by_folded_name(), {}
        spellings: dict[str, list[str]] = {}
        for name in dict.fromkeys(chain.from_iterable(rows)):
            spellings.setdefault(name.lower(), []).append(name)
        for name, *others in spellings.values():
            values = _in_any_case(rows, [name, *others]) if others else [row.get(name) for row in rows]
            if kinds := set(map(type, values)) - {type(None)}:
                column = self._column(name.lower(), values, kinds, known.get(folded_name(name)))
                arrays[column_name(name)] = column.array(name, values)
        return arrays

    def type_errors(self, name: str, rows: Sequence[Row], stored: pa.DataType) -> Iterator[int]:
        """The indexes of the rows whose value of `name` a column of type `stored` refuses."""
        values = [row.get(name) for row in rows]
        if kinds := set(map(type, values)) - {type(None)}:
            for index, _ in self._column(name.lower(), values, kinds, stored).type_errors(name, values):
                yield index

    def _column(
        self, name: str, values: list[Any], kinds: set[type], stored: pa.DataType | None
    ) -> SourceColumn:
        types = pa.types
        if self._decimal_text and kinds == {dict} and all(map(_is_scaled, values)):
            if stored is not None and types.is_decimal(stored):
                return SourceColumn(stored, _scaled)
            if stored is None or types.is_string(stored):
                return SourceColumn(pa.string(), lambda pair: decimal_text(_scaled(pair)))
        if stored is None:
            return _inferred(values, kinds)
        if types.is_string(stored):
            return _text(kinds)
        if types.is_integer(stored) and kinds <= {int, float, Decimal}:
            fits = kinds == {int} and _bits_of(values) <= stored.bit_width
            return SourceColumn(stored) if fits else _inferred(values, kinds)
        if types.is_decimal(stored):
            if self._decimal_text and str in kinds:
                return self._decimal_text.column(name, stored, values)
            return SourceColumn(stored, to_decimal)
        return SourceColumn(stored, _parser_for(stored, kinds))


def _is_scaled(value: Row | None) -> bool:
    return value is None or (value.keys() == {"scale", "value"} and type(value["scale"]) is int)


def _scaled(pair: Row) -> Decimal:
    return scaled_decimal(pair["scale"], pair["value"])


def _in_any_case(rows: Sequence[Row], spellings: list[str]) -> list[Any]:
    """Tables ignore case, so these are one column, whether or not the rows share a commit."""
    values = []
    for index, row in enumerate(rows):
        given = [name for name in spellings if row.get(name) is not None]
        if len(given) > 1:
            raise same_but_for_case(index, *given[:2])
        values.append(row[given[0]] if given else None)
    return values


def _parser_for(stored: pa.DataType, kinds: set[type]) -> Any:
    types = pa.types
    if types.is_floating(stored):
        return None if kinds == {float} else _float
    if types.is_boolean(stored):
        return None if kinds == {bool} else {0: False, 1: True}.__getitem__  # as MySQL has them
    if types.is_binary(stored):
        return from_base64
    if types.is_date(stored):
        return lambda value: parse_date(value) if isinstance(value, str) else days_or_end(value)
    return partial(_timestamp, stored) if types.is_timestamp(stored) else None


def _inferred(values: list[Any], kinds: set[type]) -> SourceColumn:
    if kinds == {bool}:
        return SourceColumn(pa.bool_())
    if not kinds <= {int, float, Decimal}:
        return _text(kinds)
    if kinds == {int} and _bits_of(values) <= 64:
        return SourceColumn(pa.int64())
    if kinds == {float} or (kinds == {int, float} and _bits_of(values) <= 54):
        return SourceColumn(pa.float64())
    numbers = [to_decimal(value) for value in values if value is not None]
    scale = max(0, *(-number.as_tuple().exponent for number in numbers if number.is_finite()))  # type: ignore[operator]
    room = MAX_DIGITS - max(number.adjusted() + 1 for number in numbers)
    if scale > min(room, MAX_DIGITS):
        return _text(kinds)
    return SourceColumn(pa.decimal128(MAX_DIGITS, scale and max(scale, min(room, _USUAL_SCALE))), to_decimal)


def _bits_of(values: list[Any]) -> int:
    """The width that the integers among the values need, with their sign."""
    integers = [value for value in values if type(value) is int]
    return int(max(max(integers), ~min(integers), 0).bit_length()) + 1


def _text(kinds: set[type]) -> SourceColumn:
    return SourceColumn(pa.string(), None if kinds == {str} else as_text)


def _float(value: Any) -> float:
    if value in ("NaN", "Infinity", "-Infinity") or type(value) is float:
        return float(value)
    if type(value) is Decimal and to_decimal(float(value)) == value:
        return float(value)
    if type(value) is not int or float(value) != value:
        raise ValueError
    return float(value)


def _timestamp(stored: pa.DataType, value: Any) -> Any:
    if isinstance(value, str):
        return instant_or_end(value) if stored.tz else parse_local_time(value)
    if stored.unit == "us" and 0 < abs(value) < _MILLISECONDS_BELOW:
        raise ExplainedError("It looks like milliseconds. If so, declare the column as TIMESTAMP(3).")
    return ticks_or_end(stored.unit, value)
