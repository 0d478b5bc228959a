"""MongoDB's documents as rows: a column for each top-level field.

Invariant: no value is dropped or coerced. One that its field's column cannot hold goes to a column beside it,
named after its type, such as `age__string`. No two fields share a column.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from decimal import Context, Decimal
from functools import lru_cache
from typing import Any

import pyarrow as pa
from bson import Decimal128, Int64, ObjectId, json_util
from bson.errors import BSONError

from producers.cdc._model.row_schemas import ColumnTypes, Row, column_name

KEY = "_id"

_TYPES = {
    "boolean": pa.bool_(),
    "long": pa.int64(),
    "double": pa.float64(),
    "date": pa.timestamp("ms", "UTC"),
    "binary": pa.binary(),
    "string": pa.string(),
}
_TYPE_NAMES = {
    bool: "boolean",
    int: "long",
    Int64: "long",
    float: "double",
    datetime: "date",
    bytes: "binary",
}
_EXACT_IN_DOUBLE = 2**53
_LONGS = 2**63
_DECIMAL_128 = Context(prec=34)
_MADE_UP_ENDING = re.compile(rf"__(?:{'|'.join(_TYPES)}|[0-9a-f]{{8}})\Z", re.IGNORECASE)
_TYPE_ENDING = re.compile(rf"__(?:{'|'.join(_TYPES)})\Z")
_OBJECT_ID = re.compile(r"[0-9a-f]{24}")
_JSON_START = re.compile(r'["{\d-]|true$|false$|null$')


def key_text(value: Any) -> str:
    """An `_id` of any type as text. A string is quoted if it could be taken for something else."""
    if isinstance(value, ObjectId) or (type(value) is str and key_value(value) is value):
        return str(value)
    return json_text(_with_plain_numbers(value))


def key_value(text: str) -> Any:
    if _OBJECT_ID.fullmatch(text):
        return ObjectId(text)
    try:
        return json_util.loads(text) if _JSON_START.match(text) else text
    except (ValueError, TypeError, BSONError):
        return text


class DocumentSchema:
    """The row schema of documents, whose columns go by the values that they have."""

    def arrays(self, rows: Sequence[Row], stored: ColumnTypes) -> dict[str, pa.Array]:
        by_field: dict[str, dict[str, dict[int, Any]]] = defaultdict(lambda: defaultdict(dict))
        for index, row in enumerate(rows):
            for field, value in row.items():
                if value is not None and field != KEY:
                    by_field[field][_TYPE_NAMES.get(type(value), "string")][index] = value
        arrays = {KEY: pa.array([key_text(row[KEY]) for row in rows], pa.string())}
        spelled = {name.lower(): name for name in (*stored, KEY)}
        for field, by_type in by_field.items():
            name = column_name(field)
            # Tables ignore case, and MongoDB does not.
            if _looks_made_up(field) or spelled.setdefault(name.lower(), name) != name:
                name = _with_hash(field)
            own = stored.get(name, _TYPES[next(iter(by_type))])
            # Drivers store 5 and 5.5 as different types, but they belong in one column.
            if own == pa.int64() and "double" in by_type and stored.try_doubles(name):
                own = pa.float64()
            if own == pa.float64() and "long" in by_type:
                _make_doubles(by_type)
            for type_name, values in by_type.items():
                kind, convert = _TYPES[type_name], _text if type_name == "string" else lambda value: value
                cells = [convert(values[index]) if index in values else None for index in range(len(rows))]
                arrays[name if kind == own else f"{name}__{type_name}"] = pa.array(cells, kind)
        return arrays


def document_of(row: Row) -> Row:
    """A document that gives this row of a table. What the row has as text stays text."""
    return {_field_of(name): value for name, value in row.items() if value is not None}


@lru_cache(4096)
def _field_of(column: str) -> str:
    name = _TYPE_ENDING.sub("", column)
    unhashed = name.rpartition("__")[0]
    for field in (unhashed, unhashed.partition("_")[2]):
        if _with_hash(field) == name:
            return field
    unprefixed = name.partition("_")[2]
    return unprefixed if column_name(unprefixed) == name else name


def _with_hash(field: str) -> str:
    return f"{column_name(field)}__{zlib.crc32(field.encode()):08x}"


def _looks_made_up(field: str) -> bool:
    """Whether another field's values could go to a column of this name, even if none has so far."""
    rest = field.partition("_")[2]
    return bool(_MADE_UP_ENDING.search(field)) or column_name(rest) == field


def _with_plain_numbers(value: Any) -> Any:
    """Equal numbers are one `_id` whatever their types, and a replacement may change the type."""
    if isinstance(value, dict):
        return {name: _with_plain_numbers(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_plain_numbers(item) for item in value]
    if not isinstance(value, float | Decimal128):
        return value
    exact = Decimal(value) if isinstance(value, float) else value.to_decimal()
    if exact.is_nan():
        return float("nan")
    if -_LONGS <= exact < _LONGS and exact == int(exact):
        return int(exact)
    return float(exact) if Decimal(float(exact)) == exact else Decimal128(exact.normalize(_DECIMAL_128))


def _make_doubles(by_type: dict[str, dict[int, Any]]) -> None:
    for index, value in by_type.pop("long").items():
        if abs(value) <= _EXACT_IN_DOUBLE:
            by_type["double"][index] = float(value)
        else:
            by_type["long"][index] = value


def _text(value: Any) -> str:
    return str(value) if isinstance(value, str | ObjectId | Decimal128) else json_text(value)


def json_text(value: Any) -> str:
    return json_util.dumps(value, ensure_ascii=False, separators=(",", ":"))
