"""MySQL's binary JSON, read into what parsing the server's own text of the document gives."""

import base64
import struct
from typing import Any

from pymysql.constants import FIELD_TYPE

from producers.cdc._model.values import parse_json
from producers.cdc._mysql.packed import calendar_fields, decimal_digits

_SMALL_OBJECT, _LARGE_OBJECT, _SMALL_ARRAY, _LARGE_ARRAY, _LITERAL, _STRING = 0, 1, 2, 3, 4, 12
_LITERALS = (None, True, False)
_NUMBERS = {kind: struct.Struct(f"<{code}") for kind, code in enumerate("hHiIqQd", 5)}
_TEMPORAL = (FIELD_TYPE.DATE, FIELD_TYPE.TIME, FIELD_TYPE.DATETIME, FIELD_TYPE.TIMESTAMP)


def parse_binary_json(data: bytes) -> Any:
    return _value(data[0], data, 1) if data else None


def _value(kind: int, data: bytes, at: int) -> Any:
    if kind <= _LARGE_ARRAY:
        return _container(kind, data, at)
    if kind == _LITERAL:
        return _LITERALS[data[at]]
    if kind in _NUMBERS:
        return _NUMBERS[kind].unpack_from(data, at)[0]
    if kind == _STRING:
        return _counted_bytes(data, at).decode()
    return _sql_value(data[at], _counted_bytes(data, at + 1))


def _container(kind: int, data: bytes, start: int) -> Any:
    """A count and a size, an entry for each key and each value, and then what the entries point at."""
    code, width = ("H", 2) if kind in (_SMALL_OBJECT, _SMALL_ARRAY) else ("I", 4)
    is_object = kind in (_SMALL_OBJECT, _LARGE_OBJECT)
    (count,) = struct.unpack_from(f"<{code}", data, start)
    at, keys, values = start + 2 * width, [], []
    for _ in range(count if is_object else 0):
        offset, length = struct.unpack_from(f"<{code}H", data, at)
        keys.append(data[start + offset : start + offset + length].decode())
        at += width + 2
    for _ in range(count):
        inner, offset = struct.unpack_from(f"<B{code}", data, at)
        is_inline = inner == _LITERAL or (inner in _NUMBERS and _NUMBERS[inner].size <= width)
        values.append(_value(inner, data, at + 1 if is_inline else start + offset))
        at += width + 1
    return dict(zip(keys, values, strict=True)) if is_object else values


def _counted_bytes(data: bytes, at: int) -> bytes:
    length = shift = 0
    while True:
        length |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return data[at : at + length]


def _sql_value(sql_type: int, data: bytes) -> Any:
    if sql_type == FIELD_TYPE.NEWDECIMAL:
        return parse_json(decimal_digits(data[0], data[1], data[2:]))
    if sql_type in _TEMPORAL:
        return _temporal_text(sql_type, int.from_bytes(data, "little", signed=True))
    if sql_type == FIELD_TYPE.VAR_STRING:
        return data.decode(errors="replace")
    return f"base64:type{sql_type}:{base64.encodebytes(data).decode().rstrip()}"


def _temporal_text(sql_type: int, packed: int) -> str:
    seconds, microseconds = divmod(abs(packed), 1 << 24)
    year, month, day, hour, minute, second = calendar_fields(seconds)
    below_hours = f"{minute:02d}:{second:02d}.{microseconds:06d}"
    if sql_type == FIELD_TYPE.TIME:
        return f"{'-' * (packed < 0)}{seconds >> 12:02d}:{below_hours}"
    date = f"{year:04d}-{month:02d}-{day:02d}"
    return date if sql_type == FIELD_TYPE.DATE else f"{date} {hour:02d}:{below_hours}"
