"""The change records that lead from one state of some keys to the next."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from queue_tables.format.row_kinds import DELETE, INSERT, UPDATE_AFTER, UPDATE_BEFORE
from queue_tables.keyed.keys import positions_in
from queue_tables.keyed.records import KIND, SEQUENCE, Flags, Sorted, take, with_numbers
from queue_tables.rows.buffers import items_of, numbers_of, validity


def changes_between(before: Sorted | None, after: Sorted, *, skips_equal_rows: bool) -> pa.Table:
    """Whole rows in key order. Both have one record per key, and `after` has every key of `before`."""
    is_there = after.is_added()
    if before is None or not len(before.keys):
        inserted = after.where(is_there).table()
        return with_numbers(inserted, KIND, np.full(len(inserted), INSERT))
    at, is_known = positions_in(before.keys, after.keys)
    was_there = is_known & before.is_added()[at]
    if skips_equal_rows:
        # By value alone, as a key that has changed buckets can get a sequence number that it had before.
        is_changed = np.ones(len(at), bool)
        if len(updated := np.flatnonzero(was_there & is_there)):
            is_changed[updated] = ~_equal_rows(before.at(at[updated]), after.at(updated))
    else:
        is_changed = ~is_known | (before.numbers(SEQUENCE)[at] != after.numbers(SEQUENCE))
    # Two places for each key: the old row, then the new one.
    is_shown = np.column_stack([is_changed & was_there, is_changed & is_there]).ravel()
    sources = np.column_stack([at, len(before.keys) + np.arange(len(at))]).ravel()
    kinds = np.column_stack(
        [np.where(is_there, UPDATE_BEFORE, DELETE), np.where(was_there, UPDATE_AFTER, INSERT)]
    )
    rows = take(pa.concat_tables([before.table(), after.table()]), sources[is_shown])
    return with_numbers(rows, KIND, kinds.ravel()[is_shown])


def _equal_rows(old: pa.Table, new: pa.Table) -> Flags:
    names = [name for name in old.column_names if name not in (SEQUENCE.name, KIND.name)]
    return _equal_columns(len(old), *([rows[name].combine_chunks() for name in names] for rows in (old, new)))


def _equal_columns(rows: int, old: list[pa.Array], new: list[pa.Array]) -> Flags:
    equal = np.ones(rows, bool)
    for one, other in zip(old, new, strict=True):
        equal &= _equal_values(one, other)
    return equal


def _equal_values(old: pa.Array, new: pa.Array) -> Flags:
    if pa.types.is_nested(old.type):
        equal: Flags = validity(old) == validity(new)
        if len(both := np.flatnonzero(equal & validity(old))):
            equal[both] = _equal_contents(take(old, both), take(new, both))
        return equal
    if pa.types.is_floating(old.type):  # by their bits, so that NaN equals itself
        bits = pa.int64() if old.type == pa.float64() else pa.int32()
        old, new = old.view(bits), new.view(bits)
    same = pc.coalesce(pc.equal(old, new), pc.and_(old.is_null(), new.is_null()))
    return numbers_of(same.cast(pa.int8())).astype(bool)


def _equal_contents(old: pa.Array, new: pa.Array) -> Flags:
    """Of structs, lists or maps that are not null."""
    if pa.types.is_struct(old.type):
        return _equal_columns(len(old), old.flatten(), new.flatten())
    lengths = np.diff(items_of(old)[1])
    equal: Flags = lengths == np.diff(items_of(new)[1])
    if len(alike := np.flatnonzero(equal & (lengths > 0))):
        is_equal_item = _equal_values(items_of(take(old, alike))[0], items_of(take(new, alike))[0])
        equal[np.repeat(alike, lengths[alike])[~is_equal_item]] = False
    return equal
