"""Filling in the values that a log leaves out of an update, such as PostgreSQL's unchanged TOAST values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from queue_tables.format.row_kinds import DELETE, KIND_COLUMN, KINDS
from queue_tables.rows import to_dicts

Key = tuple[Any, ...]
Find = Callable[[pa.Table], pa.Table]  # from keys to the rows that have them, in any order


class Gap(NamedTuple):
    """`is_moved`: the key changed, and the row before this one deletes the old key."""

    columns: Sequence[str]
    is_moved: bool
    asks_source: bool


def keys_of(rows: pa.Table, key: Sequence[str]) -> list[Key]:
    return [tuple(row.values()) for row in to_dicts(rows.select(key))]


def fill_gaps(
    rows: pa.Table, key: Sequence[str], gaps: Mapping[int, Gap], in_table: Find, in_source: Find | None
) -> tuple[pa.Table, list[int]]:
    """The rows with their gaps filled, and the indexes of those for which nothing was found.

    A value comes from the source if the gap asks for that, or else from the key's last row among `rows`, or
    else from the table. The source is the last resort, as it may be ahead of the log.
    """
    keys, kinds = keys_of(rows, key), rows[KIND_COLUMN].to_pylist()
    pool = [rows.drop_columns(KIND_COLUMN)]

    def look_up(find: Find | None, indexes: list[int]) -> dict[Key, int]:
        if find is None or not indexes:
            return {}
        start = sum(map(len, pool))
        pool.append(find(rows.select(key).take(indexes)).cast(pool[0].schema))
        return {found: start + index for index, found in enumerate(keys_of(pool[-1], key))}

    latest = look_up(in_table, [index - gap.is_moved for index, gap in gaps.items()])
    asking = [index for index, gap in gaps.items() if gap.asks_source or keys[index] not in latest]
    current = look_up(in_source, asking)
    names = {name.lower() for gap in gaps.values() for name in gap.columns}  # as tables ignore case
    places = {name: list(range(sum(map(len, pool)))) for name in names}
    unfilled = []
    for index, kind in enumerate(kinds):
        if gap := gaps.get(index):
            choices = [latest.get(keys[index - gap.is_moved]), current.get(keys[index])]
            found = [choice for choice in choices if choice is not None]
            if not found:
                unfilled.append(index)
                continue
            for name in map(str.lower, gap.columns):
                places[name][index] = places[name][found[-1 if gap.asks_source else 0]]
        if kind != KINDS[DELETE]:
            latest[keys[index]] = index
    everything = pa.concat_tables(pool)
    for name in rows.column_names:
        if taken := places.get(name.lower()):
            filled = everything[name].take(taken[: len(rows)])
            rows = rows.set_column(rows.schema.get_field_index(name), name, filled)
    return rows, unfilled
