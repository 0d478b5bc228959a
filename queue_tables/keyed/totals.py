"""The check that a write leaves each key's sums, counts and products in their columns' ranges.

Invariant: after each of our commits, every key's records merge to values that fit. So readers, consumers and
Paimon never meet an overflow, and a compaction that takes in a bucket's oldest run always succeeds.
Files' statistics bound the sums, so keys are looked up only in a bucket that is near a limit, or has a product.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format.binary_row import FieldSlot, slot_of
from queue_tables.format.manifest import DataFile
from queue_tables.format.statistics import ColumnStats, collect_stats, decode_stats
from queue_tables.keyed.aggregate_errors import not_a_factor
from queue_tables.keyed.arithmetic import largest
from queue_tables.keyed.caches import caches_of, rules_of
from queue_tables.keyed.engines import merge_records
from queue_tables.keyed.lookup import Lookup
from queue_tables.keyed.records import Sorted, combine
from queue_tables.rows.buffers import validity

Magnitudes = NDArray[np.float64]  # for each column that is summed, a bound on its absolute values

_MARGIN = 0.999  # for the rounding of the bounds


class Totals:
    """The aggregates in one bucket's files."""

    def __init__(self, store: TableStore, files: Iterable[DataFile]) -> None:
        self._store, self._rules, self._files = store, rules_of(store), list(files)
        self._types = [self._rules.schema.arrow.field(name).type for name in self._rules.sums]
        self._room = np.array([_MARGIN * largest(kind) for kind in self._types])
        by_run: dict[int | str, Magnitudes] = {}  # a run has one record of a key at most
        for file in self._files if self._rules.sums else ():
            run = file.level or file.name
            by_run[run] = np.maximum(by_run.get(run, 0.0), self._of_file(file))
        with np.errstate(all="ignore"):
            self._room -= sum(by_run.values())

    @property
    def surely_fit(self) -> bool:
        return not self._rules.products and bool((self._room > 0).all())

    def check(self, records: Sorted, merged: Sorted) -> None:
        """Raises AggregateError unless new records, which merge to `merged`, can go on top of the files."""
        if self.surely_fit and (self._of_rows(merged.rows) < self._room).all():
            return
        before = Lookup(self._store).find(self._files, merged.keys)
        if before is not None:
            merge_records(combine([before, records]), self._rules)
        if self._rules.products and not records.is_added().all():
            older = [] if before is None else [before.where(before.is_added())]
            self._check_factors(combine([*older, records]))

    def _check_factors(self, records: Sorted) -> None:
        """A retraction that is left over has nothing older to divide."""
        for part in filter(None, merge_records(records, self._rules)):
            for name in self._rules.divided:
                is_left = ~part.is_added() & validity(part.table()[name].combine_chunks())
                if is_left.any():
                    raise not_a_factor(self._rules, name, part.where(is_left).table())

    def _of_rows(self, rows: pa.Table) -> Magnitudes:
        columns = decode_stats(collect_stats(rows.select(self._rules.sums)), _slots(self._types))
        return np.array([_magnitude(*column, len(rows)) for column in zip(columns, self._types, strict=True)])

    def _of_file(self, file: DataFile) -> Magnitudes:
        current, cache = self._rules.schema, caches_of(self._store).magnitudes
        if (cached := cache.get((file.name, current.id))) is not None:
            return cached
        written = self._store.schemas.get(file.schema_id)
        names = written.arrow.names if file.stats_columns is None else file.stats_columns
        types = [written.arrow.field(name).type for name in names]
        known = dict(zip(names, decode_stats(file.value_stats, _slots(types)), strict=True))
        stored = (written.columns_by_id.get(current.field_ids[name]) for name in self._rules.sums)
        magnitudes = [
            _magnitude(known.get(column.name, ColumnStats()), column.type.arrow, file.row_count)
            if column
            else 0
            for column in stored
        ]
        return cache.put((file.name, current.id), np.array(magnitudes, np.float64))


def _slots(types: Sequence[pa.DataType]) -> list[FieldSlot]:
    return [slot_of(kind) for kind in types]


def _magnitude(stats: ColumnStats, kind: pa.DataType, rows: int) -> float:
    if stats.null_count == rows:
        return 0.0
    if not isinstance(stats.low, int | float):
        return math.inf
    return float(max(abs(stats.low), abs(stats.high)) / 10 ** getattr(kind, "scale", 0))
