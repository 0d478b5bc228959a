"""Growing a table's columns to hold what its source sends.

Invariant: a column is only ever added or widened, so doing it again after a crash changes nothing.
"""

import pyarrow as pa

from producers.cdc._model.row_schemas import MAX_DIGITS, ColumnTypes
from queue_tables import Table

_INTEGER_DIGITS = {8: 3, 16: 5, 32: 10, 64: 19}


def common_type(stored: pa.DataType, given: pa.DataType) -> pa.DataType | None:
    """The narrowest type for the values of both, if there is one."""
    if stored == given:
        return stored
    pair, types = (stored, given), pa.types
    if all(map(types.is_integer, pair)) or all(map(types.is_floating, pair)):
        return max(pair, key=lambda kind: kind.bit_width)
    if all(types.is_integer(kind) or types.is_floating(kind) for kind in pair):
        return pa.float64()
    if all(types.is_integer(kind) or types.is_decimal(kind) for kind in pair):
        whole, scale = map(max, zip(*map(_digits, pair), strict=True))
        return pa.decimal128(min(whole + scale, MAX_DIGITS), scale)
    if all(map(types.is_timestamp, pair)) and stored.tz == given.tz:
        return pa.timestamp("us", stored.tz)
    if (
        all(map(types.is_list, pair))
        and common_type(stored.value_type, given.value_type) == stored.value_type
    ):
        return stored
    return None


def grow(table: Table, wanted: ColumnTypes) -> list[str]:
    """Add and widen columns, and say what was done."""
    stored, done = ColumnTypes(table), []
    for name, kind in wanted.items():
        if name not in stored:
            table.add_column(name, kind)
            done.append(f"Added column {name!r} ({kind}) to {table.name}.")
        elif kind != stored[name]:
            table.widen_column(name, kind)
            done.append(f"Widened column {name!r} of {table.name} from {stored[name]} to {kind}.")
    return done


def _digits(kind: pa.DataType) -> tuple[int, int]:
    if pa.types.is_integer(kind):
        return _INTEGER_DIGITS[kind.bit_width], 0
    return kind.precision - kind.scale, kind.scale
