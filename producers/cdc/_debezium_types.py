"""The types in a Debezium event's schema envelope."""

from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import pyarrow as pa

from producers.cdc._shapes import MAX_DIGITS, Column
from producers.cdc._values import (
    INSTANT,
    LOCAL_TIME,
    clock_text,
    decimal_column,
    decimal_text,
    from_base64,
    parse_instant,
    scaled_decimal,
)

_EPOCH = datetime(1970, 1, 1)
_INFINITE_TICKS = 9 * 10**18  # PostgreSQL's infinity is sent as a number just below 2**63
_ENDS = {"infinity": "9999-12-31T23:59:59.999999Z", "-infinity": "0001-01-01T00:00:00Z"}


def _microseconds(ticks: int) -> int | datetime:
    return ticks if abs(ticks) < _INFINITE_TICKS else datetime.max if ticks > 0 else datetime.min


def _nanoseconds_text(ticks: int) -> str:
    seconds, fraction = divmod(ticks, 10**9)
    return f"{(_EPOCH + timedelta(seconds=seconds)).isoformat()}.{fraction:09d}"


_BY_TYPE = {
    "boolean": Column(pa.bool_()),
    "int8": Column(pa.int8()),
    "int16": Column(pa.int16()),
    "int32": Column(pa.int32()),
    "int64": Column(pa.int64()),
    "float": Column(pa.float32(), float),
    "float32": Column(pa.float32(), float),
    "double": Column(pa.float64(), float),
    "float64": Column(pa.float64(), float),
    "string": Column(pa.string()),
    "bytes": Column(pa.binary(), from_base64),
}
_BY_NAME = {
    "io.debezium.time.Date": Column(pa.date32()),
    "io.debezium.time.Time": Column(pa.string(), partial(clock_text, digits=3)),
    "io.debezium.time.MicroTime": Column(pa.string(), partial(clock_text, digits=6)),
    "io.debezium.time.NanoTime": Column(pa.string(), partial(clock_text, digits=9)),
    "io.debezium.time.Timestamp": Column(pa.timestamp("ms")),
    "io.debezium.time.MicroTimestamp": Column(LOCAL_TIME, _microseconds),
    "io.debezium.time.NanoTimestamp": Column(pa.string(), _nanoseconds_text),
    "io.debezium.time.ZonedTimestamp": Column(INSTANT, lambda text: parse_instant(_ENDS.get(text, text))),
    "io.debezium.data.VariableScaleDecimal": Column(
        pa.string(), lambda pair: decimal_text(scaled_decimal(pair["scale"], pair["value"]))
    ),
    "org.apache.kafka.connect.data.Date": Column(pa.date32()),
    "org.apache.kafka.connect.data.Time": Column(pa.string(), partial(clock_text, digits=3)),
    "org.apache.kafka.connect.data.Timestamp": Column(pa.timestamp("ms")),
}


def columns_of(struct: Mapping[str, Any]) -> dict[str, Column]:
    columns = {field["field"]: _column(field) for field in struct["fields"]}
    if not all(isinstance(name, str) for name in columns):
        raise TypeError("a field's name is not text")
    return columns


def _column(field: Mapping[str, Any]) -> Column:
    name, kind = field.get("name"), field["type"]
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name == "org.apache.kafka.connect.data.Decimal":
        scale = int(field["parameters"]["scale"])
        precision = int(field["parameters"].get("connect.decimal.precision", MAX_DIGITS))
        return decimal_column(precision, scale, partial(scaled_decimal, scale))
    if kind == "array":
        item = _column(field["items"])
        return Column(pa.list_(item.type), partial(_items, _reader(item)))
    if kind == "map":
        keys, values = _column(field["keys"]), _column(field["values"])
        return Column(pa.map_(keys.type, values.type), partial(_entries, _reader(keys), _reader(values)))
    if kind == "struct":
        members = columns_of(field)
        struct = pa.struct({member: column.type for member, column in members.items()})
        return Column(
            struct, lambda row: {one: _reader(column)(row.get(one)) for one, column in members.items()}
        )
    return _BY_TYPE[kind]


def _reader(column: Column) -> Callable[[Any], Any]:
    return lambda value: value if value is None or column.parse is None else column.parse(value)


def _items(read: Callable[[Any], Any], items: Any) -> list[Any]:
    if not isinstance(items, list):
        raise TypeError
    return list(map(read, items))


def _entries(read_key: Callable[[Any], Any], read_value: Callable[[Any], Any], entries: Any) -> list[Any]:
    """A map is an object if its keys are text, and otherwise a list of pairs."""
    pairs = entries.items() if isinstance(entries, dict) else entries
    return [(read_key(key), read_value(value)) for key, value in pairs]
