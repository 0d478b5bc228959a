"""The merge engines: from each key's records to one, with the result that Paimon gives.

A stretch of records that does not reach back to the key's first cannot always become one record: "delete, then
set b" must still clear the older a. It then becomes a pair, whose `earlier` half goes to a file of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from queue_tables.format.row_kinds import DELETE, INSERT
from queue_tables.keyed.aggregate_errors import out_of_range
from queue_tables.keyed.aggregates import Inputs, aggregate
from queue_tables.keyed.arithmetic import OutOfRangeError
from queue_tables.keyed.containers import without_null_containers
from queue_tables.keyed.groups import Groups, ascending_by
from queue_tables.keyed.keys import Keys
from queue_tables.keyed.records import (
    KIND,
    SEQUENCE,
    Flags,
    Integers,
    Sorted,
    column_numbers,
    combine,
    take,
    take_or_null,
    with_numbers,
)
from queue_tables.keyed.rules import MergeRules
from queue_tables.rows.buffers import array_of, numbers_of, validity


class Merged(NamedTuple):
    """The result of merging each key's records."""

    main: Sorted  # one record for each key
    earlier: Sorted | None = None  # retractions that come before some of them


def merge_stored(parts: Sequence[tuple[int, Sorted]], rules: MergeRules, *, is_whole: bool = True) -> Merged:
    """Merge records that were read from files, given with each file's level."""
    settled = [part for level, part in parts if level > 0]
    if not (rules.stores_whole_rows and rules.fields and len(settled) > 1):
        return merge_records(combine([part for _, part in parts]), rules, is_whole=is_whole)
    records = combine(settled)
    last = Groups(records.keys).last
    newest = Sorted(records.at(last), records.keys[last])
    return merge_records(
        combine([newest, *(part for level, part in parts if level == 0)]), rules, is_whole=is_whole
    )


def merge_records(records: Sorted, rules: MergeRules, *, is_whole: bool = False) -> Merged:
    """As in Paimon, a key's only record stays as it is, even a retraction.

    `is_whole` says that the keys have no older records.
    """
    groups = Groups(records.keys)
    if len(groups) == groups.records:
        return Merged(Sorted(records.table(), records.keys))
    if rules.sequence_fields:
        records = _by_sequence_fields(records, groups, rules)
    keys = records.keys[groups.first]
    if not rules.fields:
        return Merged(Sorted(records.at(groups.first if rules.engine == "first-row" else groups.last), keys))
    return _FieldMerge(records.table().combine_chunks(), groups, rules, is_whole=is_whole).merged(keys)


def _by_sequence_fields(records: Sorted, groups: Groups, rules: MergeRules) -> Sorted:
    ordering = Sorted(records.rows.select(rules.sequence_fields), records.keys, records.order).table()
    ascending = ascending_by([column.combine_chunks() for column in ordering.columns])
    order = ascending[np.argsort(groups.of_record[ascending], kind="stable")]
    return Sorted(records.rows, records.keys, order if records.order is None else records.order[order])


class _FieldMerge:
    """A merge by partial update or aggregation, in which each column has its own rule."""

    def __init__(self, rows: pa.Table, groups: Groups, rules: MergeRules, *, is_whole: bool) -> None:
        self._rows, self._groups, self._rules = rows, groups, rules
        kinds = column_numbers(rows, KIND)
        self._adds = kinds & 1 == 0
        self._retracts = ~self._adds
        self._last_delete = np.full(len(groups), -1)
        if rules.removes_on_delete:
            self._last_delete = groups.last_where(kinds == DELETE)
            self._adds = self._adds & (np.arange(len(rows)) > self._last_delete[groups.of_record])
        # Retractions from sequence groups make no row. Until a key has one, they merge to a retraction.
        self._has_row = groups.any(self._adds) if rules.groups else np.ones(len(groups), bool)
        # The retractions with whose values Paimon begins a partial-update row. See `retractions.py`.
        self._begins = np.zeros(len(rows), bool)
        if is_whole and rules.engine == "partial-update":
            self._begins[groups.first[self._has_row & (self._last_delete < 0)]] = True
        self._begins[self._last_delete[self._last_delete >= 0]] = True
        self._begins &= self._retracts
        self._winners: dict[tuple[str, ...], tuple[Flags, Integers]] = {}

    def merged(self, keys: Keys) -> Merged:
        groups, schema = self._groups, self._rows.schema
        added, retracted = zip(*(self._merge_column(name) for name in schema.names), strict=True)
        kinds = np.where(self._has_row, INSERT, DELETE)
        main = with_numbers(pa.Table.from_arrays(list(added), schema=schema), KIND, kinds)
        ends_deleted = (self._last_delete >= 0) & ~groups.any(self._adds)
        # A key's only record stays as it is. Merging could change it if it retracts, has duplicates, or
        # has values in a sequence group with nothing to order them by.
        has_sets = any(rule.is_distinct for rule in self._rules.fields.values())
        may_change = self._retracts[groups.last] | has_sets | bool(self._rules.groups)
        stands = ends_deleted | ((groups.first == groups.last) & may_change)
        if stands.any():
            originals = take(self._rows, groups.last[stands])
            source = np.where(stands, len(groups) + np.cumsum(stands) - 1, np.arange(len(groups)))
            main = take(pa.concat_tables([main, originals]), source)
        has_earlier = self._last_delete >= 0
        for values in retracted:
            if values is not None:
                has_earlier |= validity(values)
        has_earlier &= ~stands
        if not has_earlier.any():
            return Merged(Sorted(main, keys))
        return Merged(Sorted(main, keys), Sorted(self._earlier(retracted), keys).where(has_earlier))

    def _earlier(self, retracted: tuple[pa.Array | None, ...]) -> pa.Table:
        groups, schema = self._groups, self._rows.schema
        columns = []
        for field, values in zip(schema, retracted, strict=True):
            if field.name not in self._rules.fields:  # keys, and the oldest record's sequence number
                values = take(self._column(field.name), groups.first)
            columns.append(pa.nulls(len(groups), field.type) if values is None else values)
        rows = with_numbers(pa.Table.from_arrays(columns, schema=schema), KIND, np.full(len(groups), DELETE))
        return without_null_containers(rows, np.ones(len(rows), bool), self._rules)

    def _merge_column(self, name: str) -> tuple[pa.Array, pa.Array | None]:
        rule, values, groups = self._rules.fields.get(name), self._column(name), self._groups
        if name == SEQUENCE.name:
            return array_of(np.maximum.reduceat(numbers_of(values), groups.first), values.type), None
        if rule is None:
            return take(values, groups.last), None
        adds, retracts = self._adds, self._retracts & (not rule.ignores_retractions)
        if rule.ordered_by:
            counts, winner = self._winner(rule.ordered_by)
            if rule.function == "last_value":
                is_cleared = ~self._adds[winner] & (name not in rule.ordered_by)
                first = np.where(self._begins[groups.first], groups.first, -1)
                return take_or_null(
                    values, np.where(winner < 0, first, np.where(is_cleared, -1, winner))
                ), None
            has_row = self._has_row[groups.of_record]
            adds, retracts = np.where(has_row, adds, retracts) & counts, retracts & has_row & counts
        try:
            return aggregate(Inputs(values, groups, adds | self._begins, retracts, rule))
        except OutOfRangeError as error:
            raise out_of_range(self._rules, name, take(self._rows, groups.first[error.groups])) from None

    def _winner(self, ordered_by: tuple[str, ...]) -> tuple[Flags, Integers]:
        """Which records take part in a sequence group, and for each key the one that comes last in its order."""
        if ordered_by not in self._winners:
            columns = [self._column(name) for name in ordered_by]
            counts = np.logical_or.reduce([validity(column) for column in columns])
            self._winners[ordered_by] = counts, self._groups.highest(ascending_by(columns), counts)
        return self._winners[ordered_by]

    def _column(self, name: str) -> pa.Array:
        return self._rows.column(name).combine_chunks()
