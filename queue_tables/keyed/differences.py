"""The change records that lead from one set of a primary-key table's files to another."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format.manifest import DataFile
from queue_tables.format.row_kinds import DELETE
from queue_tables.keyed.changelog import changes_between
from queue_tables.keyed.engines import Merged, merge_stored
from queue_tables.keyed.keys import positions_in
from queue_tables.keyed.record_reader import RecordReader, in_step
from queue_tables.keyed.records import KIND, SEQUENCE, Sorted, combine, with_numbers
from queue_tables.keyed.runs import Run, sorted_runs


class Comparison(NamedTuple):
    """Files of one partition that hold the same keys, before and after."""

    partition: bytes
    before: Sequence[DataFile]
    after: Sequence[DataFile]


def comparisons(store: TableStore, before: Iterable[DataFile], after: Iterable[DataFile]) -> list[Comparison]:
    """One for each bucket that differs, or for its whole partition where a key may have changed buckets."""
    sides, definition = (list(before), list(after)), store.definition
    mixed = {file.bucket_id.partition for file in sides[1] if definition.is_dynamic}
    buckets = definition.options.buckets
    mixed |= {file.bucket_id.partition for file in chain(*sides) if file.total_buckets != buckets}
    groups: dict[tuple[bytes, int], tuple[list[DataFile], list[DataFile]]] = defaultdict(lambda: ([], []))
    for index, side in enumerate(sides):
        for file in side:
            partition, bucket = file.bucket_id
            groups[partition, 0 if partition in mixed else bucket][index].append(file)
    return [
        Comparison(partition, old, new)
        for (partition, _), (old, new) in sorted(groups.items())
        if {(file.identity, file.vector) for file in old} != {(file.identity, file.vector) for file in new}
    ]


def merged_in_step(
    store: TableStore, *sides: Sequence[DataFile], is_whole: bool = True
) -> Iterator[list[Merged | None]]:
    """For one range of keys after another, what each side's files merge to. A side may span buckets."""
    reader, runs, side_of = RecordReader(store), list[Run](), list[int]()
    for index, files in enumerate(sides):
        for bucket_id in sorted({file.bucket_id for file in files}):
            runs += sorted_runs(store, (file for file in files if file.bucket_id == bucket_id))
        side_of += [index] * (len(runs) - len(side_of))
    for parts in in_step(reader.streams(runs)):
        by_side = [
            [(runs[run][0].level, part) for run, part in parts.items() if side_of[run] == index]
            for index in range(len(sides))
        ]
        yield [merge_stored(side, reader.rules, is_whole=is_whole) if side else None for side in by_side]


def difference(before: Merged | None, after: Merged | None) -> pa.Table:
    """Whole rows in key order. One of the two must be there."""
    parts = [] if after is None else [after.main]
    if before is not None:
        gone = before.main
        if after is not None:
            gone = gone.where(~positions_in(after.main.keys, gone.keys)[1])
        rows = with_numbers(gone.table(), KIND, np.full(len(gone.keys), DELETE))
        parts.append(Sorted(with_numbers(rows, SEQUENCE, gone.numbers(SEQUENCE) + 1), gone.keys))
    return changes_between(before.main if before else None, combine(parts), skips_equal_rows=True)
