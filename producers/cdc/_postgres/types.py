"""PostgreSQL's types. The copy and the log both give values as text, under the settings here.

`lc_monetary` stays the database's own: `money` is stored as a count of that locale's smallest coin.
"""

from collections.abc import Callable
from datetime import UTC, date, datetime
from typing import Any

import pyarrow as pa

from producers.cdc._model.row_schemas import SourceColumn
from producers.cdc._model.values import INSTANT, LOCAL_TIME, decimal_column

SETTINGS = {
    "DateStyle": "ISO",
    "IntervalStyle": "iso_8601",
    "TimeZone": "UTC",
    "bytea_output": "hex",
    "extra_float_digits": "3",
}
_NUMERIC = 1700
_MODIFIER_HEADER = 4


def _or_infinite(parse: Callable[[str], Any], first: Any, last: Any) -> Callable[[str], Any]:
    ends = {"-infinity": first, "infinity": last}
    return lambda text: ends.get(text) or parse(text)


_FIRST, _LAST = datetime.min, datetime.max
_BY_OID = {
    16: SourceColumn(pa.bool_(), "t".__eq__),
    17: SourceColumn(pa.binary(), lambda text: bytes.fromhex(text[2:])),
    20: SourceColumn(pa.int64(), int),
    21: SourceColumn(pa.int16(), int),
    23: SourceColumn(pa.int32(), int),
    26: SourceColumn(pa.int64(), int),
    700: SourceColumn(pa.float32(), float),
    701: SourceColumn(pa.float64(), float),
    1082: SourceColumn(pa.date32(), _or_infinite(date.fromisoformat, date.min, date.max)),
    1114: SourceColumn(LOCAL_TIME, _or_infinite(datetime.fromisoformat, _FIRST, _LAST)),
    1184: SourceColumn(
        INSTANT, _or_infinite(datetime.fromisoformat, _FIRST.replace(tzinfo=UTC), _LAST.replace(tzinfo=UTC))
    ),
}


def column_for(oid: int, modifier: int) -> SourceColumn:
    if oid == _NUMERIC and modifier >= _MODIFIER_HEADER:
        precision, scale = divmod(modifier - _MODIFIER_HEADER, 1 << 16)
        column = decimal_column(precision, (scale & 0x7FF ^ 0x400) - 0x400)  # 11 bits, with a sign
        return column if pa.types.is_decimal(column.type) else SourceColumn(pa.string())
    return _BY_OID.get(oid, SourceColumn(pa.string()))


def key_text(value: Any) -> str:
    """A stored key's value as PostgreSQL reads it."""
    if isinstance(value, bytes):
        return f"\\x{value.hex()}"
    if isinstance(value, date):
        plain = value.replace(tzinfo=None) if isinstance(value, datetime) else value
        return {_FIRST: "-infinity", date.min: "-infinity", _LAST: "infinity", date.max: "infinity"}.get(
            plain, value.isoformat()
        )
    return str(value)
