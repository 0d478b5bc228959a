"""The bounds and null counts that manifests keep for each column, so that readers can skip files.

Bounds may be wider than the data, never narrower. NULL bounds mean that nothing is known,
unless the null count shows that the column holds no values at all.

Paimon's engines also answer MIN, MAX and top-N queries on numbers, booleans and dates from these bounds, and take
NULL bounds for "no values". So `offered_columns` keeps such a column from them unless its bounds are known.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from queue_tables.format.binary_row import EMPTY_ROW, FieldSlot, decode_raw, encode_raw, slot_of
from queue_tables.format.raw_values import raw_values

_STRING_BOUND_CHARS = 16
_FEW_ROWS = 128
_MANY_ROWS = 4096
_PROSE_BYTES = 96
_STRING = pa.string().id
_FLOATS = (pa.float32().id, pa.float64().id)
_UNBOUNDED = {arrow.id for arrow in (pa.binary(), pa.list_(pa.int8()), pa.struct([]), pa.map_("i1", "i1"))}


class Stats(NamedTuple):
    """A serialised row of lower bounds, one of upper bounds, and the nulls in each column."""

    min_values: bytes
    max_values: bytes
    null_counts: tuple[int | None, ...] | None


EMPTY_STATS = Stats(EMPTY_ROW, EMPTY_ROW, ())


class ColumnStats(NamedTuple):
    """The statistics of one column. The bounds are raw values, and both are None or neither."""

    low: Any = None
    high: Any = None
    null_count: int | None = None


def collect_stats(table: pa.Table) -> Stats:
    """Statistics for every column. Bytes, nested columns and floats with a NaN get no bounds."""
    columns, slots = [], []
    for column in table.columns:
        arrow = column.type
        low, high = (None, None) if arrow.id in _UNBOUNDED else _bounds(_candidates(column), arrow)
        if arrow.id == _STRING and low is not None and high is not None:
            low, high = _shorten(low, high)
        columns.append(ColumnStats(low, high, column.null_count))
        slots.append(slot_of(arrow))
    return _encode(columns, slots)


def merge_stats(parts: Sequence[Stats], row_counts: Sequence[int], types: Sequence[pa.DataType]) -> Stats:
    """Statistics for the rows of several files that were written with the same columns."""
    slots = [slot_of(arrow) for arrow in types]
    decoded = [decode_stats(part, slots) for part in parts]
    merged = [_merge([part[index] for part in decoded], row_counts) for index in range(len(slots))]
    return _encode(merged, slots)


def partition_stats(partitions: Collection[bytes], types: Sequence[pa.DataType]) -> Stats:
    """Exact statistics over the serialised partitions of a manifest's entries."""
    if not types:
        return EMPTY_STATS
    slots = [slot_of(arrow) for arrow in types]
    rows = [decode_raw(partition, slots) for partition in partitions]
    columns = []
    for index, arrow in enumerate(types):
        values = [row[index] for row in rows]
        low, high = _bounds(values, arrow)
        columns.append(ColumnStats(low, high, values.count(None)))
    return _encode(columns, slots)


def decode_stats(stats: Stats, slots: Sequence[FieldSlot]) -> list[ColumnStats]:
    """Each column's statistics. Those that do not fit the columns tell nothing, which is always safe."""
    try:
        lows, highs = decode_raw(stats.min_values, slots), decode_raw(stats.max_values, slots)
    except ValueError:
        return [ColumnStats()] * len(slots)
    counts = stats.null_counts
    if counts is None or len(counts) != len(slots):
        counts = (None,) * len(slots)
    # A NaN, which other writers may store as a bound, fails the comparison too.
    return [
        ColumnStats(low, high, count)
        if low is not None and high is not None and low <= high
        else ColumnStats(null_count=count)
        for low, high, count in zip(lows, highs, counts, strict=True)
    ]


def offered_columns(stats: Stats, schema: pa.Schema, row_count: int) -> tuple[str, ...] | None:
    """The columns whose statistics Paimon may use, as a manifest entry lists them. None means all.

    The list ends before the first column that would mislead, such as a float with a NaN. The statistics themselves
    keep every column, because Paimon 0.9 knows of no list and goes by position.
    """
    types = schema.types
    for index, column in enumerate(decode_stats(stats, [slot_of(arrow) for arrow in types])):
        if column.low is None and column.null_count != row_count and pa.types.is_primitive(types[index]):
            return tuple(schema.names[:index])
    return None


def _encode(columns: Sequence[ColumnStats], slots: Sequence[FieldSlot]) -> Stats:
    if not columns:
        return EMPTY_STATS
    lows, highs, null_counts = zip(*columns, strict=True)
    return Stats(encode_raw(lows, slots), encode_raw(highs, slots), null_counts)


def _candidates(column: pa.ChunkedArray) -> list[Any]:
    """A few raw values that include the column's least and greatest, and a NaN if it has one."""
    if len(column) <= _FEW_ROWS:
        return raw_values(column)
    if column.type.id == _STRING and len(column) > _MANY_ROWS and column.nbytes > _PROSE_BYTES * len(column):
        return []  # bounds on so many long texts would rule nothing out
    if column.type.id in _FLOATS and pc.any(pc.is_nan(column)).as_py():
        return [math.nan]
    extremes = pa.repeat(pc.min_max(column), 1)
    return raw_values(extremes.field("min")) + raw_values(extremes.field("max"))


def _bounds(values: list[Any], arrow: pa.DataType) -> tuple[Any, Any]:
    present = [value for value in values if value is not None]
    if not present:
        return None, None
    if arrow.id not in _FLOATS:
        return min(present), max(present)
    if any(map(math.isnan, present)):
        return None, None
    # Java sorts -0.0 below 0.0, so a zero bound has to admit both.
    return min(present) or -0.0, max(present) or 0.0


def _shorten(low: bytes, high: bytes) -> tuple[bytes | None, bytes | None]:
    """Cut the bounds of a string column as Paimon's `truncate(16)` does."""
    if len(low) > _STRING_BOUND_CHARS:
        low = _utf8(_prefix(low))
    if len(high) <= _STRING_BOUND_CHARS or _utf8(prefix := _prefix(high)) == high:
        return low, high
    for index in reversed(range(len(prefix))):
        code = ord(prefix[index])
        if code < 0x10FFFF and not 0xD800 <= code <= 0xDFFF:
            return low, _utf8(prefix[:index] + chr(0xE000 if code == 0xD7FF else code + 1))
    return None, None


def _prefix(text: bytes) -> str:
    return text[: 4 * _STRING_BOUND_CHARS].decode(errors="surrogateescape")[:_STRING_BOUND_CHARS]


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _merge(parts: Sequence[ColumnStats], row_counts: Sequence[int]) -> ColumnStats:
    counts = [part.null_count for part in parts if part.null_count is not None]
    null_count = sum(counts) if len(counts) == len(parts) else None
    with_values = [part for part, rows in zip(parts, row_counts, strict=True) if part.null_count != rows]
    if not with_values or any(part.low is None for part in with_values):
        return ColumnStats(null_count=null_count)
    low, high = min(part.low for part in with_values), max(part.high for part in with_values)
    if isinstance(low, float):
        low, high = low or -0.0, high or 0.0
    return ColumnStats(low, high, null_count)
