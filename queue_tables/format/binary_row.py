"""BinaryRow, the encoding of partitions, bucket keys and statistics.

A row is a header of null bits, an 8-byte slot for each field and an area for what fits no slot.
Equal values always give equal bytes, the same as Java's key rows, because Paimon hashes and compares
rows as bytes. The serialised form, which manifests hold, starts with the number of fields.
"""

import struct
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa

from queue_tables.errors import CorruptFileError
from queue_tables.format.raw_values import UNITS_PER_SECOND, from_raw, to_raw

EMPTY_ROW = bytes(12)
MAX_INLINE_BYTES = 7
INLINE_MARK = 0x80
NANOS_PER_MILLI = 1_000_000

_MAX_COMPACT_PRECISION = 18
_POINTER = struct.Struct("<II")
_INT64 = struct.Struct("<q")
_NUMBER_FORMATS = {
    pa.bool_(): "?",
    pa.int8(): "b",
    pa.int16(): "h",
    pa.int32(): "i",
    pa.int64(): "q",
    pa.float32(): "f",
    pa.float64(): "d",
    pa.date32(): "i",
    pa.time32("ms"): "i",
}


class BadRowError(CorruptFileError, ValueError):
    """Bytes that are no row of the given types. A row does not know which file it came from."""

    def __init__(self, problem: str) -> None:
        super().__init__("A stored partition or key", problem)


class SlotKind(Enum):
    """The ways in which a row can hold a value."""

    NUMBER = auto()
    BYTES = auto()
    WIDE_DECIMAL = auto()
    FINE_TIMESTAMP = auto()
    NESTED = auto()


class FieldSlot(NamedTuple):
    """The way in which a row holds the values of one type."""

    kind: SlotKind
    number: struct.Struct = _INT64
    units_per_milli: int = 1


@lru_cache(maxsize=256)
def slot_of(arrow: pa.DataType) -> FieldSlot:
    if arrow in _NUMBER_FORMATS:
        return FieldSlot(SlotKind.NUMBER, struct.Struct("<" + _NUMBER_FORMATS[arrow]))
    if arrow in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        return FieldSlot(SlotKind.BYTES)
    if pa.types.is_decimal128(arrow):
        return FieldSlot(
            SlotKind.NUMBER if arrow.precision <= _MAX_COMPACT_PRECISION else SlotKind.WIDE_DECIMAL
        )
    if pa.types.is_timestamp(arrow) and arrow.unit != "s":
        per_milli = UNITS_PER_SECOND[arrow.unit] // 1000
        return FieldSlot(
            SlotKind.NUMBER if per_milli == 1 else SlotKind.FINE_TIMESTAMP, units_per_milli=per_milli
        )
    if pa.types.is_nested(arrow):
        return FieldSlot(SlotKind.NESTED)
    raise ValueError(f"{arrow} is not a type that tables store")


def header_size(fields: int) -> int:
    return 8 * ((fields + 71) // 64)


def encode_row(values: Sequence[Any], types: Sequence[pa.DataType]) -> bytes:
    """Serialise Python values. Fields of a nested type can only be None."""
    raw = [to_raw(value, arrow) for value, arrow in zip(values, types, strict=True)]
    return encode_raw(raw, [slot_of(arrow) for arrow in types])


def decode_row(data: bytes, types: Sequence[pa.DataType]) -> tuple[Any, ...]:
    """The Python values of a serialised row. Raises `BadRowError` if it is not a row of these types."""
    raw = decode_raw(data, [slot_of(arrow) for arrow in types])
    try:
        return tuple(_value(value, arrow) for value, arrow in zip(raw, types, strict=True))
    except ValueError as error:
        raise BadRowError(str(error)) from error


def _value(raw: Any, arrow: pa.DataType) -> Any:
    if raw is not None and pa.types.is_decimal128(arrow) and abs(raw) >= 10**arrow.precision:
        raise ValueError(f"a number has more digits than {arrow}")
    return from_raw(raw, arrow)


def encode_raw(values: Sequence[Any], slots: Sequence[FieldSlot]) -> bytes:
    return len(slots).to_bytes(4, "big") + row_bytes(values, slots)


def row_bytes(values: Sequence[Any], slots: Sequence[FieldSlot]) -> bytearray:
    """The row of some raw values, without the field count: what the bucket hash covers."""
    header = header_size(len(slots))
    row = bytearray(header + 8 * len(slots))
    try:
        for index, (value, slot) in enumerate(zip(values, slots, strict=True)):
            if value is None:
                row[1 + index // 8] |= 1 << index % 8
            _write(row, header + 8 * index, value, slot)
    except (struct.error, OverflowError) as error:
        raise ValueError(f"a value does not fit its type: {error}") from error
    return row


def decode_raw(data: bytes, slots: Sequence[FieldSlot]) -> list[Any]:
    """The raw values of a serialised row. Fields of a nested type read as None."""
    header, row = header_size(len(slots)), data[4:]
    if len(data) < 4 or int.from_bytes(data[:4], "big") != len(slots):
        raise BadRowError(f"the row does not have {len(slots)} field(s)")
    if slots and len(row) < header + 8 * len(slots):
        raise BadRowError("the row is cut short")
    return [
        None if row[1 + index // 8] >> index % 8 & 1 else _read(row, header + 8 * index, slot)
        for index, slot in enumerate(slots)
    ]


def _write(row: bytearray, at: int, value: Any, slot: FieldSlot) -> None:
    # A NULL wide decimal or fine timestamp still takes its room in the variable area, as in Java.
    kind = slot.kind
    if kind is SlotKind.FINE_TIMESTAMP:
        millis, rest = divmod(value or 0, slot.units_per_milli)
        _POINTER.pack_into(row, at, rest * (NANOS_PER_MILLI // slot.units_per_milli), len(row))
        row += _INT64.pack(millis)
    elif kind is SlotKind.WIDE_DECIMAL:
        size = 0 if value is None else max(value, ~value).bit_length() // 8 + 1
        _POINTER.pack_into(row, at, size, len(row))
        row += (value or 0).to_bytes(16, "big", signed=True)[16 - size :].ljust(16, b"\0")
    elif value is None:
        return
    elif kind is SlotKind.NUMBER:
        slot.number.pack_into(row, at, value)
    elif kind is SlotKind.NESTED:
        raise ValueError("a nested value cannot be part of a key")
    elif len(value) <= MAX_INLINE_BYTES:
        row[at : at + len(value)] = value
        row[at + 7] = INLINE_MARK | len(value)
    else:
        _POINTER.pack_into(row, at, len(value), len(row))
        row += value + bytes(-len(value) % 8)


def _read(row: bytes, at: int, slot: FieldSlot) -> Any:
    kind = slot.kind
    if kind is SlotKind.NUMBER:
        return slot.number.unpack_from(row, at)[0]
    if kind is SlotKind.NESTED:
        return None
    if kind is SlotKind.BYTES and INLINE_MARK <= row[at + 7] <= INLINE_MARK + MAX_INLINE_BYTES:
        return row[at : at + row[at + 7] - INLINE_MARK]
    size, offset = _POINTER.unpack_from(row, at)
    if kind is SlotKind.FINE_TIMESTAMP:
        if size >= NANOS_PER_MILLI:
            raise BadRowError("a timestamp has more nanoseconds than a millisecond")
        millis = _INT64.unpack(_variable_part(row, at, offset, 8))[0]
        return (millis * NANOS_PER_MILLI + size) * slot.units_per_milli // NANOS_PER_MILLI
    content = _variable_part(row, at, offset, size)
    if kind is SlotKind.BYTES:
        return content
    if not 1 <= size <= 16:
        raise BadRowError(f"a decimal cannot have {size} bytes")
    return int.from_bytes(content, "big", signed=True)


def _variable_part(row: bytes, slot_at: int, offset: int, size: int) -> bytes:
    if offset < slot_at + 8 or offset + size > len(row):
        raise BadRowError("a field points outside the row's variable area")
    return row[offset : offset + size]
