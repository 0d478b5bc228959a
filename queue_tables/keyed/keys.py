"""Primary keys as values that numpy can sort and search, in Paimon's order.

A key of one integer-like column is an int64. Any other is a byte string: numbers big-endian with the sign
flipped, and text with its bytes 0 and 1 escaped and a 0 after it. No key is then a prefix of another, so the
trailing zeros that numpy pads with and strips do not matter.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from queue_tables.format.binary_row import decode_raw, slot_of
from queue_tables.rows.buffers import numbers_of

Keys = NDArray[Any]
Key = int | bytes

MAX_PADDED_BYTES = 64 * 2**20  # beyond this, one long key would cost too much, so Python's bytes are used


class KeyCodec:
    """The conversion of some key columns to sortable keys."""

    def __init__(self, fields: Sequence[pa.Field]) -> None:
        self.names = [field.name for field in fields]
        self.types = [field.type for field in fields]
        self.slots = [slot_of(kind) for kind in self.types]
        self._is_integer = len(fields) == 1 and _width(self.types[0]) == 8

    def of_rows(self, rows: pa.Table) -> Keys:
        columns = [rows.column(name).combine_chunks() for name in self.names]
        if self._is_integer:
            return _integers(columns[0])
        parts = [_sortable(column) for column in columns]
        separated: list[Any] = []
        for kind, part in zip(self.types, parts, strict=True):
            separated += [part, _scalar(b"\0")] if _width(kind) is None else [part]
        return _padded(parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*separated, _scalar(b"")))

    def of_values(self, raw: Sequence[Any]) -> Key:
        """The key of raw values, equal to what `of_rows` gives for them."""
        if self._is_integer:
            return int(raw[0])
        parts = []
        for kind, value in zip(self.types, raw, strict=True):
            if (width := _width(kind)) is None:
                parts.append(value.replace(b"\1", b"\1\2").replace(b"\0", b"\1\1") + b"\0")
            else:
                parts.append((int(value) + (1 << (8 * width - 1))).to_bytes(width, "big"))
        return b"".join(parts).rstrip(b"\0")

    def of_binary_row(self, data: bytes) -> Key:
        return self.of_values(decode_raw(data, self.slots))


def _width(kind: pa.DataType) -> int | None:
    if pa.types.is_string(kind) or pa.types.is_binary(kind):
        return None
    return 16 if pa.types.is_decimal(kind) else 8


def _integers(column: pa.Array) -> Keys:
    numbers = column.cast(pa.int8()) if pa.types.is_boolean(column.type) else column
    return numbers_of(numbers).astype(np.int64, copy=False)


def _sortable(column: pa.Array) -> pa.Array:
    width, count = _width(column.type), len(column)
    if width is None:
        column = column.view(pa.binary())
        data, _ = _bytes_and_lengths(column)
        if len(data) and data.min() <= 1:
            column = pc.replace_substring(pc.replace_substring(column, b"\1", b"\1\2"), b"\0", b"\1\1")
        return column
    stored = column.buffers()[1] if width == 16 else _integers(column)
    little = np.frombuffer(stored, np.uint8, width * count, 16 * column.offset if width == 16 else 0)
    big = little.reshape(count, width)[:, ::-1].copy()
    big[:, 0] ^= 0x80
    offsets = np.arange(count + 1, dtype=np.int32) * np.int32(width)
    return pa.Array.from_buffers(pa.binary(), count, [None, pa.py_buffer(offsets), pa.py_buffer(big)])


def _bytes_and_lengths(column: pa.Array) -> tuple[Keys, Keys]:
    _, offset_buffer, data_buffer = column.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(column) + 1, 4 * column.offset)
    return np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]], np.diff(offsets)


def _padded(column: pa.Array) -> Keys:
    data, lengths = _bytes_and_lengths(column)
    width = max(1, int(lengths.max(initial=0)))
    if width > 64 and width * len(column) > MAX_PADDED_BYTES:
        return np.array([key.rstrip(b"\0") for key in column.to_pylist()], object)
    padded = np.zeros((len(column), width), np.uint8)
    padded[np.arange(width) < lengths[:, None]] = data
    return padded.view(f"S{width}").ravel()


def joined(parts: Sequence[Keys]) -> Keys:
    if len(parts) == 1:
        return parts[0]
    width = max(part.itemsize for part in parts)
    is_too_wide = width > 64 and width * sum(map(len, parts)) > MAX_PADDED_BYTES
    return np.concatenate([part.astype(object) for part in parts] if is_too_wide else parts)


def stable_order(keys: Keys) -> Keys:
    """Positions in key order, with equal keys as they stand."""
    if keys.dtype == np.int64:  # the unstable sort is several times faster, and will do if no key repeats
        order = np.argsort(keys)
        ascending = keys[order]
        if (ascending[1:] != ascending[:-1]).all():
            return order
    return np.argsort(keys, kind="stable")


def positions_in(haystack: Keys, needles: Keys) -> tuple[Keys, Keys]:
    """Where each needle is or would be in the sorted haystack, and whether it is there."""
    if not len(haystack):
        return np.zeros(len(needles), np.int64), np.zeros(len(needles), bool)
    at = np.minimum(np.searchsorted(haystack, needles), len(haystack) - 1)
    return at, haystack[at] == needles


def _scalar(data: bytes) -> pa.Scalar:
    """Without `pa.scalar`, which imports pandas."""
    offsets = pa.py_buffer(np.array([0, len(data)], np.int32))
    return pa.Array.from_buffers(pa.binary(), 1, [None, offsets, pa.py_buffer(data)])[0]
