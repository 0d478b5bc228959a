"""The binary log's description of a table, which comes before the table's rows in each statement."""

import struct
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from itertools import count, repeat
from typing import Any, NamedTuple

from producers.cdc._model.errors import PositionLostError
from producers.cdc._mysql import packed
from producers.cdc._mysql.binary_json import parse_binary_json
from producers.cdc._mysql.binlog_events import Cursor
from producers.cdc._mysql.charsets import BINARY, Charsets
from producers.cdc._mysql.types import JsonValue

_FLOAT, _DOUBLE, _DATE, _YEAR, _VARCHAR, _BIT, _TIMESTAMP, _DATETIME, _TIME = 4, 5, 10, 13, 15, 16, 17, 18, 19
_VECTOR, _JSON, _DECIMAL, _ENUM, _SET, _BLOB, _CHAR, _GEOMETRY = 242, 245, 246, 247, 248, 252, 254, 255
_INTEGERS = {1: ("tinyint", 1), 2: ("smallint", 2), 9: ("mediumint", 3), 3: ("int", 4), 8: ("bigint", 8)}
_FLOATS = {_FLOAT: ("float", struct.Struct("<f")), _DOUBLE: ("double", struct.Struct("<d"))}
_CLOCKS: dict[int, tuple[str, int, Callable[[bytes], Any]]] = {
    _TIMESTAMP: ("timestamp", 4, packed.read_timestamp),
    _DATETIME: ("datetime", 5, packed.read_datetime),
    _TIME: ("time", 3, packed.read_time),
}
_METADATA_BYTES = {
    **dict.fromkeys((*_INTEGERS, _DATE, _YEAR), 0),
    **dict.fromkeys((*_FLOATS, *_CLOCKS, _VECTOR, _JSON, _BLOB, _GEOMETRY), 1),
    **dict.fromkeys((_VARCHAR, _BIT, _DECIMAL, _CHAR), 2),
}
# The optional fields. Each has an item for every column of some types.
_SIGNS, _NAMES, _SET_LABELS, _ENUM_LABELS = 1, 4, 5, 6
_TEXT_COLLATIONS, _LABEL_COLLATIONS = (2, 3), (10, 11)  # a default with exceptions, or else a list
_NAMES_START = 8


class LoggedColumn(NamedTuple):
    """A column as a table map describes it.

    A value takes `size` bytes. If it `is_counted`, those give the number of bytes that follow.
    """

    name: str
    sql_type: str
    read: Callable[[bytes], Any]
    size: int
    is_counted: bool = False


def table_of(body: bytes) -> tuple[str, str]:
    """The database and the table."""
    return _read_names(Cursor(body, _NAMES_START))


def columns_of(body: bytes, charsets: Charsets) -> list[LoggedColumn]:
    cursor = Cursor(body, _NAMES_START)
    _read_names(cursor)
    types, metadata = cursor.counted(), Cursor(cursor.counted())
    cursor.take((len(types) + 7) // 8)  # which columns can be null
    fields = {}
    while cursor:
        field = cursor.integer(1)
        fields[field] = cursor.counted()
    if _NAMES not in fields:
        cause = "Part of the binary log was written without column names."
        raise PositionLostError(cause, "Keep binlog_row_metadata FULL.")
    names, details = Cursor(fields[_NAMES]), _Details(fields, charsets)
    return [
        LoggedColumn(names.counted().decode(), *details.column(kind, metadata.take(_METADATA_BYTES[kind])))
        for kind in types
    ]


class _Details:
    """The optional fields, which are used up column by column."""

    def __init__(self, fields: Mapping[int, bytes], charsets: Charsets) -> None:
        self._charsets = charsets
        self._are_unsigned = (
            bool(byte << bit & 0x80) for byte in fields.get(_SIGNS, b"") for bit in range(8)
        )
        self._text_collations = _collations(*map(fields.get, _TEXT_COLLATIONS))
        self._label_collations = _collations(*map(fields.get, _LABEL_COLLATIONS))
        self._labels = {
            _SET: Cursor(fields.get(_SET_LABELS, b"")),
            _ENUM: Cursor(fields.get(_ENUM_LABELS, b"")),
        }

    def column(self, kind: int, metadata: bytes) -> tuple[Any, ...]:
        """The fields of a `LoggedColumn` after its name."""
        if kind in (*_INTEGERS, *_FLOATS, _DECIMAL, _YEAR):
            return _number(kind, metadata, is_unsigned=next(self._are_unsigned))
        if kind in _CLOCKS:
            name, size, read = _CLOCKS[kind]
            return name, read, size + (metadata[0] + 1) // 2
        if kind == _DATE:
            return "date", packed.read_date, 3
        if kind == _BIT:
            bits = 8 * metadata[1] + metadata[0]
            return f"bit({bits})", int.from_bytes, (bits + 7) // 8
        if kind == _JSON:
            return "json", lambda data: JsonValue(parse_binary_json(data)), metadata[0], True
        if kind == _GEOMETRY:
            return "geometry", bytes, metadata[0], True
        if kind == _CHAR and metadata[0] in self._labels:
            return self._labelled(*metadata)
        return self._string(kind, metadata)

    def _string(self, kind: int, metadata: bytes) -> tuple[Any, ...]:
        binary_type, size = "blob", metadata[0]
        if kind == _VARCHAR:
            size = 2 if metadata[1] else 1
        elif kind == _CHAR:  # the length's two high bits are inverted, inside the type's byte
            length = (~metadata[0] & 0x30) << 4 | metadata[1]
            binary_type, size = f"binary({length})", 2 if length > 255 else 1
        if (collation := next(self._text_collations)) == BINARY:
            return binary_type, bytes, size, True
        return "text", self._charsets.decoder(collation), size, True

    def _labelled(self, kind: int, size: int) -> tuple[Any, ...]:
        decode, listed = self._charsets.decoder(next(self._label_collations)), self._labels[kind]
        labels = [decode(listed.counted()) for _ in range(listed.packed_integer())]
        if kind == _ENUM:
            choices = ["", *labels]
            return "enum", lambda data: choices[int.from_bytes(data, "little")], size

        def read_set(data: bytes) -> str:
            bits = int.from_bytes(data, "little")
            chosen = ",".join(label for bit, label in enumerate(labels) if bits >> bit & 1)
            return chosen.lstrip(",")  # the server puts no comma after a leading empty label

        return "set", read_set, size


def _number(kind: int, metadata: bytes, *, is_unsigned: bool) -> tuple[Any, ...]:
    if kind in _INTEGERS:
        (name, size), is_signed = _INTEGERS[kind], not is_unsigned
        sql_type = f"{name} unsigned" if is_unsigned else name
        return sql_type, lambda data: int.from_bytes(data, "little", signed=is_signed), size
    if kind in _FLOATS:
        name, layout = _FLOATS[kind]
        return name, lambda data: layout.unpack(data)[0], layout.size
    if kind == _YEAR:
        return "year", lambda data: data[0] and 1900 + data[0], 1
    precision, scale = metadata
    return (
        f"decimal({precision},{scale})",
        lambda data: Decimal(packed.decimal_digits(precision, scale, data)),
        packed.decimal_bytes(precision, scale),
    )


def _collations(with_exceptions: bytes | None, listed: bytes | None) -> Iterator[int]:
    cursor, numbers = Cursor(with_exceptions or listed or b""), []
    while cursor:
        numbers.append(cursor.packed_integer())
    if not with_exceptions:
        return iter(numbers)
    exceptions = dict(zip(numbers[1::2], numbers[2::2], strict=True))
    return map(exceptions.get, count(), repeat(numbers[0]))


def _read_names(cursor: Cursor) -> tuple[str, str]:
    database, table = (
        cursor.take(cursor.packed_integer() + 1)[:-1].decode(errors="replace") for _ in range(2)
    )
    return database, table
