"""Thrift's compact encoding, as far as the footers of our own Parquet files use it.

pyarrow reads and writes these footers but cannot change one. Only bytes that have passed a checksum, or that
pyarrow has decoded, come here.
"""

from typing import Any, NamedTuple

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST = range(1, 10)
_STRUCT = 12
_LONG_LIST = 15
_RAW_BYTES = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}  # in a list, a boolean takes a byte


class Items(NamedTuple):
    """A Thrift list, with the type of its values."""

    kind: int
    values: list[Any]


class Struct(dict[int, Any]):
    """A Thrift struct, by field number. Integers, `Items` and structs are decoded; the rest stays bytes."""

    __slots__ = ("kinds",)

    def __init__(self) -> None:
        self.kinds: dict[int, int] = {}


def decode(data: bytes) -> Struct:
    """Raises ValueError for a kind of value that is not known here."""
    return _ThriftReader(data).struct()


def encode(struct: Struct) -> bytes:
    output = bytearray()
    _write(output, _STRUCT, struct)
    return bytes(output)


def structs(encoded: list[bytes]) -> Items:
    return Items(_STRUCT, encoded)


class _ThriftReader:
    """A position in encoded bytes, from which values are read."""

    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def struct(self) -> Struct:
        struct, number = Struct(), 0
        while header := self._take(1)[0]:
            step, kind = divmod(header, 16)
            number = number + step if step else self._value(_I16)
            struct.kinds[number] = kind
            struct[number] = kind == _TRUE if kind <= _FALSE else self._value(kind)
        return struct

    def _value(self, kind: int) -> Any:
        if _I16 <= kind <= _I64:
            zigzag = self._varint()
            return zigzag >> 1 ^ -(zigzag & 1)
        if kind == _BINARY:
            return self._take(self._varint())
        if kind == _STRUCT:
            return self.struct()
        if kind == _LIST:
            count, kind = divmod(self._take(1)[0], 16)
            count = self._varint() if count == _LONG_LIST else count
            return Items(kind, [self._value(kind) for _ in range(count)])
        if kind not in _RAW_BYTES:
            raise ValueError(f"Thrift type {kind} is not supported")
        return self._take(_RAW_BYTES[kind])

    def _take(self, count: int) -> bytes:
        self._position += count
        return self._data[self._position - count : self._position]

    def _varint(self) -> int:
        number = shift = 0
        while (byte := self._data[self._position]) > 127:
            number |= (byte & 127) << shift
            shift += 7
            self._position += 1
        self._position += 1
        return number | byte << shift


def _write(output: bytearray, kind: int, value: Any) -> None:
    if _I16 <= kind <= _I64:
        _write_varint(output, value << 1 ^ value >> 63)
    elif isinstance(value, Struct):
        _write_fields(output, value)
    elif kind == _LIST:
        output.append(min(len(value.values), _LONG_LIST) * 16 + value.kind)
        if len(value.values) >= _LONG_LIST:
            _write_varint(output, len(value.values))
        for item in value.values:
            _write(output, value.kind, item)
    else:
        if kind == _BINARY:
            _write_varint(output, len(value))
        output += value


def _write_fields(output: bytearray, struct: Struct) -> None:
    last = 0
    for number, value in struct.items():
        kind = struct.kinds[number]
        if 0 < number - last < 16:
            output.append((number - last) * 16 + kind)
        else:
            output.append(kind)
            _write(output, _I16, number)
        if kind > _FALSE:
            _write(output, kind, value)
        last = number
    output.append(0)


def _write_varint(output: bytearray, number: int) -> None:
    while number > 127:
        output.append(number & 127 | 128)
        number >>= 7
    output.append(number)
