"""The aggregate functions that gather lists and maps. They work on the items of all keys at once."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from queue_tables.keyed.groups import Groups
from queue_tables.keyed.records import Flags, Integers, take, with_value
from queue_tables.keyed.rules import MergeRules
from queue_tables.rows.buffers import array_of, bitmap_of, items_of, numbers_of, running_total, validity


class _GatheredItems:
    """The items of the records that count, in order."""

    def __init__(self, values: pa.Array, groups: Groups, adds: Flags, retracts: Flags) -> None:
        self._type, self._groups, self._has_value = values.type, groups, groups.any(adds)
        records = np.flatnonzero(adds | retracts)
        self.values, offsets = items_of(take(values, records))
        record_of = np.repeat(records, np.diff(offsets))
        self.group_of, self.is_added = groups.of_record[record_of], adds[record_of]

    def alike(self, identity: pa.Array) -> tuple[Integers, Groups]:
        """An order that brings together a key's items of equal `identity`, and those groups."""
        encoded = pc.dictionary_encode(identity, null_encoding="encode")
        codes = self.group_of * len(encoded.dictionary) + numbers_of(encoded.indices)
        order = np.argsort(codes, kind="stable")
        return order, Groups(codes[order])

    def result(self, added: Integers, retracted: Integers) -> tuple[pa.Array, pa.Array | None]:
        """Each key's container of the items at these positions, which must be in the order of the keys."""
        has_retracted = np.bincount(self.group_of[retracted], minlength=len(self._groups)) > 0
        taken_back = self._pack(retracted, has_retracted) if len(retracted) else None
        return self._pack(added, self._has_value), taken_back

    def _pack(self, positions: Integers, has_value: Flags) -> pa.Array:
        counts = np.bincount(self.group_of[positions], minlength=len(self._groups))
        buffers = [bitmap_of(has_value), array_of(running_total(counts), pa.int32()).buffers()[1]]
        return pa.Array.from_buffers(
            self._type, len(counts), buffers, children=[take(self.values, positions)]
        )


def collect(
    values: pa.Array, groups: Groups, adds: Flags, retracts: Flags, is_distinct: bool
) -> tuple[pa.Array, pa.Array | None]:
    """A retraction removes the last equal item for each of its own.

    Paimon removes the first, which a merge of only the newer records cannot know of.
    """
    items = _GatheredItems(values, groups, adds, retracts)
    if is_distinct:
        return _last_of_each(items, items.values)
    if items.is_added.all():
        return items.result(np.arange(len(items.values)), np.arange(0))
    order, alike = items.alike(items.values)
    is_added, group_of = items.is_added[order], alike.of_record

    def running(numbers: Integers) -> Integers:
        totals = np.cumsum(numbers)
        return totals - (totals - numbers)[alike.first][group_of]

    balance, retracted_so_far = running(np.where(is_added, 1, -1)), running((~is_added).astype(np.int64))
    unmatched = np.maximum(0, -np.minimum.reduceat(balance, alike.first))
    # An item stays if the balance never falls below its own again. Each group is lifted above those before it.
    lifted = balance + group_of * (2 * len(order) + 1)
    survivors = order[is_added & (np.minimum.accumulate(lifted[::-1])[::-1] == lifted)]
    return items.result(
        np.sort(survivors), np.sort(order[~is_added & (retracted_so_far <= unmatched[group_of])])
    )


def merge_map(
    values: pa.Array, groups: Groups, adds: Flags, retracts: Flags
) -> tuple[pa.Array, pa.Array | None]:
    """A later entry replaces an earlier one, and a retraction removes its keys."""
    items = _GatheredItems(values, groups, adds, retracts)
    return _last_of_each(items, items.values.field(0))


def without_duplicates(lists: pa.Array) -> pa.Array:
    """Each list with only the first of its equal items."""
    has_list = validity(lists)
    return collect(lists, Groups(np.arange(len(lists))), has_list, np.zeros_like(has_list), True)[0]


def without_null_containers(records: pa.Table, retracts: Flags, rules: MergeRules) -> pa.Table:
    """Java Paimon 0.9 fails on a retraction of null, so that is stored as the retraction of no items."""
    for name, rule in rules.fields.items():
        is_container = rule.function in ("collect", "merge_map")
        if is_container and not rule.ignores_retractions and name in records.column_names:
            records = with_value(records, name, retracts & ~validity(records[name].combine_chunks()), [])
    return records


def _last_of_each(items: _GatheredItems, identity: pa.Array) -> tuple[pa.Array, pa.Array | None]:
    """An item stands where it first came after its last retraction, with its last value."""
    if not len(identity):
        return items.result(np.arange(0), np.arange(0))
    order, alike = items.alike(identity)
    last_retraction = alike.last_where(~items.is_added[order])
    survives = last_retraction < alike.last
    places = order[np.maximum(last_retraction + 1, alike.first)[survives]]
    survivors = order[alike.last[survives]][np.argsort(places)]
    return items.result(survivors, np.sort(order[last_retraction[last_retraction >= 0]]))
