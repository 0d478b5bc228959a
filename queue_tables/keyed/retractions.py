"""Retractions in a partial-update table, stored so that Paimon's releases and we read the same rows.

Paimon's current release begins a row with all the values of a key's first record, even of a retraction, and
with those of a `-D` that removes the row. Its older releases ignore them, and its compaction may drop them.
So we store no such values. It also refuses a null there in a NOT NULL column, which therefore gets a
placeholder. The next record has a value in that column, so the placeholder never shows in a row.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from queue_tables.keyed.groups import Groups
from queue_tables.keyed.keys import Keys, positions_in
from queue_tables.keyed.records import KIND, Flags, Sorted, column_numbers, take_or_null, with_value
from queue_tables.keyed.rules import MergeRules
from queue_tables.rows.buffers import validity


def without_leading_values(
    records: Sorted, rules: MergeRules, find: Callable[[Keys], Sorted | None]
) -> Sorted:
    """New records, where a retraction from a key with no row keeps only its ordering fields.

    `find` gives the stored records of some keys. It is not called if no key begins with a retraction.
    """
    groups, is_added = Groups(records.keys), records.is_added()
    first_added = groups.first_where(is_added)[groups.of_record]
    is_leading = (first_added < 0) | (np.arange(len(is_added)) < first_added)
    if not is_leading.any():
        return records
    if (stored := find(np.unique(records.keys[is_leading]))) is not None:
        is_leading &= ~positions_in(stored.keys[stored.is_added()], records.keys)[1]
    names = (name for name, rule in rules.fields.items() if name not in rule.ordered_by)
    return Sorted(_blanked(records.table(), names, is_leading), records.keys)


def with_placeholders(records: pa.Table, rules: MergeRules) -> pa.Table:
    """Records as they go into a file."""
    for name in rules.required_in_deletes:
        is_null = ~validity(records[name].combine_chunks())
        records = with_value(records, name, is_null, _placeholder(records.field(name).type))
    return records


def without_placeholders(records: pa.Table, rules: MergeRules) -> pa.Table:
    """The records of a file of ours, as they were before `with_placeholders`."""
    names = [name for name in rules.required_in_deletes if name in records.column_names]
    return _blanked(records, names, column_numbers(records, KIND) & 1 == 1)


def _blanked(records: pa.Table, names: Iterable[str], flags: Flags) -> pa.Table:
    positions = np.where(flags, -1, np.arange(len(records)))
    for name in names if flags.any() else ():
        place = records.schema.get_field_index(name)
        records = records.set_column(place, records.field(name), take_or_null(records[name], positions))
    return records


def _placeholder(kind: pa.DataType) -> Any:
    if pa.types.is_struct(kind):
        return {member.name: _placeholder(member.type) for member in kind}
    if pa.types.is_nested(kind):
        return []
    return {pa.string(): "", pa.binary(): b"", pa.bool_(): False}.get(kind, 0)
