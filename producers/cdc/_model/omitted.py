"""Filling in the values that a log leaves out of an update, such as PostgreSQL's unchanged TOAST values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from queue_tables.engine import row_kinds, to_dicts

Key = tuple[Any, ...]
Find = Callable[[pa.Table], pa.Table]  # from keys to the rows that have them, in any order


class Omission(NamedTuple):
    """The columns whose values the log left out of one row.

    If it `is_moved`, its key changed, and the row before it deletes the old key. If it `asks_source`, the
    database's present values are preferred to the table's.
    """

    columns: Sequence[str] = ()
    is_moved: bool = False
    asks_source: bool = False


def keys_of(rows: pa.Table, key: Sequence[str]) -> list[Key]:
    return [tuple(row.values()) for row in to_dicts(rows.select(key))]


def fill_omitted(
    rows: pa.Table,
    key: Sequence[str],
    omitted: Mapping[int, Omission],
    in_table: Find,
    in_source: Find | None,
    old_keys: Mapping[int, pa.Table] | None = None,
    deleted_rows: Sequence[pa.Table] = (),
) -> tuple[pa.Table, list[int]]:
    """The rows with their omitted values filled in, and the indexes of those for which nothing was found.

    A value comes from the source if the omission asks for that, or else from the key's last row among `rows`, or
    else from the table. The source is the last resort, as it may be ahead of the log.

    `old_keys` has the earlier key of each moved row whose delete came by itself. If the new key has a row
    already, the move is a repeat, and the values are taken from there. `deleted_rows` are those that such a
    delete took out of the table in an earlier commit.
    """
    keys, kinds = keys_of(rows, key), rows[row_kinds.KIND_COLUMN].to_pylist()
    pool = [rows.drop_columns(row_kinds.KIND_COLUMN)]
    old_keys = old_keys or {}
    moved_from = {index: keys_of(old, key)[0] for index, old in old_keys.items()}

    def look_up(find: Find | None, indexes: list[int], *others: pa.Table) -> dict[Key, int]:
        if find is None or not indexes:
            return {}
        start = sum(map(len, pool))
        wanted = pa.concat_tables([rows.select(key).take(indexes), *others])
        pool.append(find(wanted).cast(pool[0].schema))
        return {found: start + index for index, found in enumerate(keys_of(pool[-1], key))}

    latest = look_up(
        in_table, [index - omission.is_moved for index, omission in omitted.items()], *old_keys.values()
    )
    gone = {keys_of(row, key)[0]: row for row in deleted_rows}
    deleted = gone.keys() - latest.keys()
    for old in deleted:
        latest[old] = sum(map(len, pool))
        pool.append(gone[old])
    asking = [index for index, one in omitted.items() if one.asks_source or keys[index] not in latest]
    current = look_up(in_source, asking)
    names = {name.lower() for one in omitted.values() for name in one.columns}  # as tables ignore case
    places = {name: list(range(sum(map(len, pool)))) for name in names}
    unfilled = []
    for index, kind in enumerate(kinds):
        if omission := omitted.get(index):
            earlier = keys[index - omission.is_moved]
            if index in moved_from and (earlier not in latest or earlier in deleted):
                earlier = moved_from[index]
            choices = [latest.get(earlier), current.get(keys[index])]
            found = [choice for choice in choices if choice is not None]
            if not found:
                unfilled.append(index)
                continue
            for name in map(str.lower, omission.columns):
                places[name][index] = places[name][found[-1 if omission.asks_source else 0]]
        if kind == row_kinds.KINDS[row_kinds.DELETE]:
            deleted.add(keys[index])
        else:
            latest[keys[index]] = index
            deleted.discard(keys[index])
    everything = pa.concat_tables(pool)
    for name in rows.column_names:
        if taken := places.get(name.lower()):
            filled = everything[name].take(taken[: len(rows)])
            rows = rows.set_column(rows.schema.get_field_index(name), name, filled)
    return rows, unfilled
