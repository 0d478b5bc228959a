"""Sorted records seen as one group for each key."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from queue_tables.forks import cached_property
from queue_tables.keyed.keys import Keys
from queue_tables.keyed.records import Flags, Integers
from queue_tables.rows.buffers import numbers_of


class Groups:
    """Sorted records as one group for each key.

    Positions count records. A method that picks one record per group gives -1 where there is none.
    """

    def __init__(self, keys: Keys) -> None:
        self.records = len(keys)
        self.first = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))[: len(keys)]
        self.last = np.append(self.first[1:], len(keys))[: len(self.first)] - 1

    def __len__(self) -> int:
        return len(self.first)

    @cached_property
    def of_record(self) -> Integers:
        return np.repeat(np.arange(len(self)), self.last - self.first + 1)

    def any(self, flags: Flags) -> Flags:
        return np.logical_or.reduceat(flags, self.first)

    def count(self, flags: Flags) -> Integers:
        return np.add.reduceat(flags.astype(np.int64), self.first)

    def last_where(self, flags: Flags) -> Integers:
        return np.maximum.reduceat(np.where(flags, np.arange(self.records), -1), self.first)

    def first_where(self, flags: Flags) -> Integers:
        return self.highest(np.arange(self.records)[::-1], flags)

    def highest(self, ascending: Integers, flags: Flags) -> Integers:
        """Of the flagged records, the one that comes last in `ascending`, which lists all positions."""
        ranks = np.empty(self.records, np.int64)
        ranks[ascending] = np.arange(self.records)
        best = np.maximum.reduceat(np.where(flags, ranks, -1), self.first)
        return np.where(best >= 0, ascending[best], -1)


def ascending_by(columns: Sequence[pa.Array]) -> Integers:
    """Positions in the order of some columns: nulls first, NaN last, and ties as they stand."""
    keys = [
        key for column in columns for key in ([column.is_valid(), column] if column.null_count else [column])
    ]
    table = pa.Table.from_arrays(keys, names=[str(index) for index in range(len(keys))])
    order = pc.sort_indices(table, sort_keys=[(name, "ascending") for name in table.column_names])
    return numbers_of(order).astype(np.int64)
