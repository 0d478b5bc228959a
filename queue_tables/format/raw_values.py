"""Values as they are stored, whatever Python's own types can hold.

A raw value is a bool, an int, a float, bytes or None: text is its UTF-8, a decimal its unscaled
integer, and a date, time or timestamp the count of its type's unit. Raw values of one type sort as
Paimon sorts them, and no year or precision is out of their range.
"""

from decimal import Decimal
from typing import Any

import pyarrow as pa

from queue_tables.forks import import_lock

UNITS_PER_SECOND = {"s": 1, "ms": 1_000, "us": 1_000_000, "ns": 1_000_000_000}

_STRING = pa.string().id
_DECIMAL = pa.decimal128(1).id
_TEMPORAL = {pa.date32().id: pa.int32(), pa.time32("ms").id: pa.int32(), pa.timestamp("us").id: pa.int64()}
_VIEWS = {_STRING: pa.binary(), pa.large_string().id: pa.large_binary(), **_TEMPORAL}


def raw_values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Every value of a short column of a type that is not nested."""
    if isinstance(column, pa.ChunkedArray):
        return [value for index in range(column.num_chunks) for value in raw_values(column.chunk(index))]
    arrow = column.type
    if arrow.id == _DECIMAL:
        return [to_raw(value, arrow) for value in column.to_pylist()]
    view = _VIEWS.get(arrow.id)
    values: list[Any] = (column if view is None else column.view(view)).to_pylist()
    return values


def to_raw(value: Any, arrow: pa.DataType) -> Any:
    """The raw form of a Python value. A date, time or timestamp may be given as its count already."""
    if isinstance(value, str):
        return value.encode()
    if value is not None and arrow.id == _DECIMAL:
        # Decimal's own arithmetic would round to the precision of the caller's context.
        numerator, denominator = value.as_integer_ratio()
        unscaled, lost = divmod(numerator * 10**arrow.scale, denominator)
        if lost:
            raise ValueError(f"{value} has more decimal places than {arrow}")
        return unscaled
    if value is not None and arrow.id in _TEMPORAL and not isinstance(value, int):
        with import_lock:  # Arrow loads pandas for this
            return pa.scalar(value, arrow).value
    return value


def from_raw(raw: Any, arrow: pa.DataType) -> Any:
    """The Python value that Arrow's `as_py` gives. Raises `ValueError` if Python cannot hold it."""
    if raw is None:
        return None
    if arrow.id == _STRING:
        return raw.decode()
    if arrow.id == _DECIMAL:
        return Decimal(f"{raw}E{-arrow.scale}")
    if arrow.id in _TEMPORAL:
        try:
            with import_lock:  # Arrow loads pandas for this
                return pa.scalar(raw, arrow).as_py()
        except OverflowError as error:
            raise ValueError(f"{raw} is outside the range of {arrow} in Python") from error
    return raw
