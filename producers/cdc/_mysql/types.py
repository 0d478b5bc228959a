"""MySQL's types, by their SQL names, and the one spelling for values that a query and the log give differently."""

import re
from collections.abc import Callable
from datetime import UTC, date, datetime
from typing import Any

import pyarrow as pa

from producers.cdc._model.row_schemas import SourceColumn
from producers.cdc._model.values import (
    INSTANT,
    LOCAL_TIME,
    clock_text,
    decimal_column,
    json_text,
    parse_date,
    parse_json,
)

_UNSIGNED_64 = pa.decimal128(20, 0)
_INTEGERS = {  # signed and unsigned
    "tinyint": (pa.int8(), pa.int16()),
    "smallint": (pa.int16(), pa.int32()),
    "mediumint": (pa.int32(), pa.int32()),
    "int": (pa.int32(), pa.int64()),
    "integer": (pa.int32(), pa.int64()),
    "bigint": (pa.int64(), _UNSIGNED_64),
    "year": (pa.int16(), pa.int16()),
}
_OTHERS = {
    "float": pa.float32(),
    "double": pa.float64(),
    "real": pa.float64(),
    "date": pa.date32(),
    "datetime": LOCAL_TIME,
    "timestamp": INSTANT,
}
_BINARY = re.compile(r"binary|blob|geom|point|linestring|polygon|vector")
_TYPE = re.compile(r"\s*(\w*)\s*(?:\((\d+)(?:,\s*(\d+))?\))?")
_EPOCH = datetime(1970, 1, 1)


def base_name(sql_type: str) -> str:
    return _parts(sql_type)[0]


def arrow_type(sql_type: str) -> pa.DataType:
    """For a type such as `int(10) unsigned` or `decimal(12,2)`."""
    name, size, scale = _parts(sql_type)
    if name in _INTEGERS:
        return _INTEGERS[name]["unsigned" in sql_type.lower()]
    if name in ("decimal", "numeric"):
        return pa.string() if size is None else decimal_column(size, scale).type
    if name == "bit":
        return _UNSIGNED_64 if size in (None, 64) else pa.int64()
    return pa.binary() if _BINARY.search(name) else _OTHERS.get(name, pa.string())


def column_for(sql_type: str) -> SourceColumn:
    """For values from PyMySQL or from the binlog."""
    name, size, scale = _parts(sql_type)
    if name == "decimal" and size is not None:
        return decimal_column(size, scale)
    if name == "binary" and size is not None:
        return SourceColumn(pa.binary(), lambda value: value.ljust(size, b"\0"))  # the log drops the padding
    return SourceColumn(arrow_type(sql_type), _PARSERS.get(name))


class JsonValue:
    """A JSON column's value as the binlog gives it: parsed."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _parts(sql_type: str) -> tuple[str, int | None, int]:
    match = _TYPE.match(sql_type.lower())
    assert match is not None
    return match[1], int(match[2]) if match[2] else None, int(match[3] or 0)


def _valid_date(value: Any) -> date | None:
    """A date that is in no calendar comes as text. A zero date is null, and 31 April is refused."""
    return value if isinstance(value, date) else parse_date(value[:10])


def _instant(value: Any) -> datetime | None:
    return value.replace(tzinfo=UTC) if isinstance(value, datetime) and value != _EPOCH else None


def _json(value: str | JsonValue) -> str:
    return json_text(value.value if isinstance(value, JsonValue) else parse_json(value))


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "date": _valid_date,
    "datetime": _valid_date,
    "timestamp": _instant,
    "time": clock_text,
    "json": _json,
}
