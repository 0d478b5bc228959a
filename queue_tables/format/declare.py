"""Turn the columns that a user declares into the Arrow schema that a table stores.

Every type in the result has an exact Paimon counterpart that all of Paimon's readers accept,
and declaring the result again changes nothing.
"""

from collections.abc import Iterable, Mapping
from datetime import date, datetime, time
from decimal import Decimal
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import pyarrow as pa

from queue_tables.errors import InvalidArgumentError, InvalidRecordError
from queue_tables.format.logical_types import (
    check_logical_types,
    exportable_polars_type,
    is_instance_of,
    value_type,
)
from queue_tables.format.type_text import parse_field
from queue_tables.format.types import LIST_TYPES, MAX_NESTING, decimal_type

_OUR_NAMES = {"_bucket", "_offset", "_kind", "_route"}
_PAIMON_NAMES = {"_SEQUENCE_NUMBER", "_VALUE_KIND", "_VALUE_COUNT", "_LEVEL", "_ROW_ID", "rowkind"}
# Files have more columns than their table: Paimon's copies of the key, and the envelopes of Kafka's records.
_RESERVED_PREFIXES = ("_KEY_", "_QUEUE_ENVELOPE")

_PYTHON_TYPES = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    bytes: pa.binary(),
    datetime: pa.timestamp("us", "UTC"),
    date: pa.date32(),
    time: pa.time32("ms"),
    Decimal: pa.decimal128(38, 18),
}
# Each stored type, with the other Arrow types that become it. A type's id ignores its size and unit.
_VARIANTS = {
    pa.bool_(): [],
    pa.int8(): [],
    pa.int16(): [pa.uint8()],
    pa.int32(): [pa.uint16()],
    pa.int64(): [pa.uint32()],
    pa.decimal128(20, 0): [pa.uint64()],
    pa.float32(): [pa.float16()],
    pa.float64(): [],
    pa.string(): [pa.large_string(), pa.string_view()],
    pa.binary(): [pa.large_binary(), pa.binary_view(), pa.binary(1)],
    pa.date32(): [pa.date64()],
    pa.time32("ms"): [pa.time64("us")],
}
_STORED_BY_ID = {kind.id: stored for stored, others in _VARIANTS.items() for kind in (stored, *others)}


def declare_schema(spec: Any) -> pa.Schema:
    """The stored schema for an Arrow schema, or for a dict of column names and types.

    A type in a dict is a Python type (`int`, `list[str]`, `Decimal | None`), a dict of a struct's
    members, a `pyarrow.DataType`, or text such as `"DECIMAL(10, 2) NOT NULL"`. In text, `int` and
    `float` have 64 bits as in Python; `INT` and `FLOAT` have 32 as in SQL.
    """
    try:
        columns = _named_types(spec)
    except InvalidRecordError as error:
        raise InvalidArgumentError(f"Column {error.field!r} {error.problem}") from None
    try:
        _check_names([name for name, _ in columns], "column")
    except ValueError as error:
        raise InvalidArgumentError(f"The schema cannot be used: {error}.") from None
    return pa.schema([_column(name, declared) for name, declared in columns])


def _named_types(spec: Any) -> list[tuple[Any, Any]]:
    if is_instance_of(spec, "polars", "Schema"):
        spec = type(spec)({name: exportable_polars_type(name, dtype) for name, dtype in spec.items()})
    if hasattr(spec, "__arrow_c_schema__"):
        return _exported(spec)
    if isinstance(spec, Mapping):
        return list(spec.items())
    raise InvalidArgumentError(
        f"A schema cannot be a {type(spec).__name__}. Pass a pyarrow.Schema, or a dict such as {{'id': int}}."
    )


def _exported(spec: Any) -> list[tuple[Any, Any]]:
    try:
        schema = spec if isinstance(spec, pa.Schema) else pa.schema(_SchemaOnly(spec))
    except (pa.ArrowException, TypeError) as error:
        raise InvalidArgumentError(f"The schema cannot be read: {error}. Pass a pyarrow.Schema.") from None
    return [(field.name, field) for field in schema]


class _SchemaOnly:
    """A wrapper that shows only an object's Arrow export. pyarrow takes a bare Polars schema for a dict."""

    def __init__(self, source: Any) -> None:
        self.__arrow_c_schema__ = source.__arrow_c_schema__


def _column(name: str, declared: Any) -> pa.Field:
    if name.lower() in _OUR_NAMES or name in _PAIMON_NAMES or name.startswith(_RESERVED_PREFIXES):
        raise InvalidArgumentError(f"The column name {name!r} is reserved. Choose another name.")
    try:
        return _field(name, declared, 0)
    except InvalidRecordError as error:
        raise InvalidArgumentError(f"Column {name!r} {error.problem}") from None
    except ValueError as error:
        raise InvalidArgumentError(
            f"Column {name!r} cannot be declared: {error}. Use a type such as int, float, str, bytes, bool, "
            "datetime, date, 'DECIMAL(10, 2)' or 'ARRAY<STRING>'."
        ) from None


def _check_names(names: list[Any], what: str) -> None:
    if not names:
        raise ValueError(f"at least one {what} is needed")
    seen: dict[str, str] = {}
    for name in names:
        if not isinstance(name, str) or not name.strip() or not _is_storable(name):
            raise ValueError(f"{name!r} cannot name a {what}; a name is text that is not blank")
        # Spark and most SQL engines ignore case.
        if name.lower() in seen:
            raise ValueError(f"the {what}s {seen[name.lower()]!r} and {name!r} need different names")
        seen[name.lower()] = name


def _is_storable(name: str) -> bool:
    return not any(char == "\0" or "\ud800" <= char <= "\udfff" for char in name)


def _field(name: str, declared: Any, depth: int) -> pa.Field:
    if depth > MAX_NESTING:
        raise ValueError(f"it is nested more than {MAX_NESTING} levels deep")
    if isinstance(declared, str):
        declared = parse_field(name, declared)
    if isinstance(declared, pa.DataType):
        declared = pa.field(name, declared)
    if isinstance(declared, pa.Field):
        check_logical_types([declared])
        return pa.field(name, _from_arrow(declared.type, depth), declared.nullable)
    return pa.field(name, _from_python(declared, depth))


def _from_python(declared: Any, depth: int) -> pa.DataType:
    if isinstance(declared, Mapping):
        return _struct(declared.items(), depth)
    origin, arguments = get_origin(declared), get_args(declared)
    if origin in (Union, UnionType) and len(arguments) == 2 and NoneType in arguments:
        return _from_python(next(kind for kind in arguments if kind is not NoneType), depth)
    if origin is list and len(arguments) == 1:
        return pa.list_(_field("item", arguments[0], depth + 1))
    if origin is dict and len(arguments) == 2:
        return _map(arguments[0], arguments[1], depth)
    if declared is list or declared is dict:
        raise ValueError("a list or dict must say what it holds, as in list[str] or dict[str, int]")
    if isinstance(declared, type) and declared in _PYTHON_TYPES:
        return _PYTHON_TYPES[declared]
    raise ValueError(f"{declared!r:.80} is not a supported type")


def _from_arrow(arrow: pa.DataType, depth: int) -> pa.DataType:
    if isinstance(arrow, pa.BaseExtensionType):
        return _from_arrow(value_type(arrow), depth)
    if pa.types.is_dictionary(arrow) or pa.types.is_run_end_encoded(arrow):
        return _from_arrow(arrow.value_type, depth)
    if pa.types.is_struct(arrow):
        return _struct(((member.name, member) for member in arrow), depth)
    if pa.types.is_map(arrow):
        return _map(arrow.key_field, arrow.item_field, depth)
    if isinstance(arrow, LIST_TYPES):
        return pa.list_(_field("item", arrow.value_field, depth + 1))
    if pa.types.is_decimal(arrow):
        return decimal_type(arrow.precision, arrow.scale)
    if pa.types.is_timestamp(arrow):
        # Paimon stores nanoseconds as INT96, which pyarrow cannot mix with other units in one file.
        return pa.timestamp("ms" if arrow.unit in ("s", "ms") else "us", "UTC" if arrow.tz else None)
    if arrow.id not in _STORED_BY_ID:
        raise ValueError(f"Paimon has no type for {arrow}")
    return _STORED_BY_ID[arrow.id]


def _struct(named_types: Iterable[tuple[Any, Any]], depth: int) -> pa.DataType:
    members = list(named_types)
    _check_names([name for name, _ in members], "member")
    return pa.struct([_field(name, declared, depth + 1) for name, declared in members])


def _map(key: Any, value: Any, depth: int) -> pa.DataType:
    return pa.map_(_field("key", key, depth + 1).type, _field("value", value, depth + 1))
