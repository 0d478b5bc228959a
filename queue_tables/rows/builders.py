"""Build Arrow arrays from values that a converter returned, straight into buffers.

A required member of a null struct holds a blank and not a null, because Parquet's writer refuses nulls in
a required column wherever they are.
"""

import struct
from collections.abc import Callable, Iterable
from itertools import accumulate, chain
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from queue_tables.rows.buffers import bitmap_of, entries_type, running_total

Builder = Callable[[list[Any]], pa.Array]
# Given values with no None among them, returns the buffers after the validity bitmap, and the children.
_Layout = Callable[[list[Any]], tuple[list[pa.Buffer], list[pa.Array] | None]]

_MANY_VALUES = 256
_INTEGER_CODES = {8: "b", 16: "h", 32: "i", 64: "q"}
_FLOAT_CODES = {32: "f", 64: "d"}


class _TooLongError(Exception):
    """The values need offsets of more than 32 bits."""


def build_column(build: Builder, values: list[Any]) -> pa.Array | pa.ChunkedArray:
    """One array, or several if the values are too much for one."""
    try:
        return build(values)
    except _TooLongError:
        half = len(values) // 2
        halves = build_column(build, values[:half]), build_column(build, values[half:])
        return pa.chunked_array(chain.from_iterable(getattr(part, "chunks", [part]) for part in halves))


def array_builder(target: pa.DataType) -> Builder:
    lay_out, filler = _layout(target), blank(target)
    from_buffers = pa.Array.from_buffers

    def build(values: list[Any]) -> pa.Array:
        nulls = None
        if not all(values) and None in values:  # `all` is much the quicker, and usually settles it.
            nulls = bitmap_of([value is not None for value in values])
            values = [filler if value is None else value for value in values]
        buffers, children = lay_out(values)
        return from_buffers(target, len(values), [nulls, *buffers], -1, 0, children)

    return build


def blank(target: pa.DataType) -> Any:
    """The value that fills a slot which no reader sees."""
    if pa.types.is_struct(target):
        return tuple(None if field.nullable else blank(field.type) for field in target)
    if pa.types.is_nested(target):
        return ()
    if pa.types.is_string(target):
        return ""
    return b"" if pa.types.is_binary(target) else 0


def _layout(target: pa.DataType) -> _Layout:
    if pa.types.is_struct(target):
        members = [(itemgetter(at), array_builder(field.type)) for at, field in enumerate(target)]
        return lambda values: ([], [build(list(map(pick, values))) for pick, build in members])
    if pa.types.is_nested(target):
        build = array_builder(entries_type(target) if pa.types.is_map(target) else target.value_type)
        return lambda values: ([_offsets(values)], [build(list(chain.from_iterable(values)))])
    if pa.types.is_string(target):
        return _strings
    if pa.types.is_binary(target):
        return _binaries
    if pa.types.is_boolean(target):
        return lambda values: ([bitmap_of(bytearray(values))], None)
    if pa.types.is_decimal(target):
        return _decimals
    code = (_FLOAT_CODES if pa.types.is_floating(target) else _INTEGER_CODES)[target.bit_width]
    return lambda values: ([_packed(code, len(values), values)], None)


def _packed(code: str, count: int, numbers: Iterable[Any]) -> pa.Buffer:
    return pa.py_buffer(struct.Struct(f"<{count}{code}").pack(*numbers))


def _offsets(values: list[Any]) -> pa.Buffer:
    if len(values) > _MANY_VALUES:
        totals = running_total(np.fromiter(map(len, values), np.int64, len(values)))
        if totals[-1] < 2**31:
            return pa.py_buffer(totals.astype(np.int32))
    try:
        return _packed("i", len(values) + 1, accumulate(map(len, values), initial=0))
    except struct.error:
        raise _TooLongError from None


def _strings(values: list[str]) -> tuple[list[pa.Buffer], None]:
    offsets, text = _offsets(values), "".join(values)
    if text.isascii():
        return [offsets, pa.py_buffer(text.encode())], None
    return _binaries(list(map(str.encode, values)))


def _binaries(values: list[bytes]) -> tuple[list[pa.Buffer], None]:
    return [_offsets(values), pa.py_buffer(b"".join(values))], None


def _decimals(values: list[int]) -> tuple[list[pa.Buffer], None]:
    return [pa.py_buffer(b"".join([value.to_bytes(16, "little", signed=True) for value in values]))], None
