"""The step of a commit that gives a bucket's new records their sequence numbers, and computes its changelog.

Invariant: every number is above all that the parent snapshot has in that bucket, so commit order is merge order;
and a lookup changelog is computed against exactly the parent's rows. The numbers are inside the files, so a
writer that loses a race for the same bucket does this step again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format.index_manifest import IndexFile
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.keyed.caches import rules_of
from queue_tables.keyed.changelog import changes_between
from queue_tables.keyed.engines import Merged, merge_records
from queue_tables.keyed.hash_index import HashIndex, hashes_of
from queue_tables.keyed.lookup import Lookup
from queue_tables.keyed.record_reader import in_step
from queue_tables.keyed.record_writer import RecordWriter
from queue_tables.keyed.records import SEQUENCE, Sorted, combine, with_numbers
from queue_tables.keyed.runs import Run
from queue_tables.keyed.totals import Totals


class Base(NamedTuple):
    """The parent snapshot's files and sequence numbers, which the new records go on top of."""

    files: Mapping[BucketId, Sequence[DataFile]]
    sequences: Mapping[BucketId, int]
    index_files: Sequence[IndexFile]
    headroom: int  # numbers to skip, so that smaller commits can come first without undoing this work
    is_known: bool = True  # or `files` are left out, and the commit has yet to check the totals


class BucketWrite(NamedTuple):
    """One bucket's new files, and the sequence numbers that they use."""

    bucket_id: BucketId
    first_sequence: int
    next_sequence: int
    runs: Sequence[Run]  # oldest first
    changelog: Sequence[DataFile]


@dataclass(eq=False, repr=False)
class Numbered:
    """The files that numbering has made."""

    buckets: list[BucketWrite] = field(default_factory=list)
    index: HashIndex | None = None
    index_files: list[IndexFile] = field(default_factory=list)
    unwritten: dict[str, bytes] = field(default_factory=dict)

    def paths(self, store: TableStore) -> list[str]:
        files = (file for bucket in self.buckets for run in (*bucket.runs, bucket.changelog) for file in run)
        return [*map(store.definition.path_of, files), *(file.path for file in self.index_files)]


def number_records(
    store: TableStore,
    target: BucketId,
    streams: Sequence[Iterator[tuple[Sorted, bool]]],
    base: Base,
    on_progress: Callable[[], None],
    *,
    is_small: bool,
) -> Numbered:
    """Write the records of `streams`, oldest first. With dynamic buckets, `target` only names the partition."""
    numbered = Numbered()
    index = numbered.index = (
        HashIndex(store, target.partition, base.index_files) if store.definition.is_dynamic else None
    )
    outputs: dict[int, _BucketOutput] = {}
    try:
        for parts in in_step(streams):
            records = combine(list(parts.values()))
            buckets = None if index is None else index.assign(hashes_of(store, records.rows))
            if buckets is not None and records.order is not None:
                buckets = buckets[records.order]
            for bucket in [target.bucket] if buckets is None else np.unique(buckets).tolist():
                if bucket not in outputs:
                    bucket_id = BucketId(target.partition, bucket)
                    outputs[bucket] = _BucketOutput(
                        store, bucket_id, base, numbered.unwritten if is_small else None
                    )
                outputs[bucket].write(records if buckets is None else records.where(buckets == bucket))
            on_progress()
        numbered.buckets = [outputs[bucket].finish() for bucket in sorted(outputs)]
    except BaseException:
        for output in outputs.values():
            output.abandon()
        raise
    if index is not None:
        numbered.index_files = index.new_files(numbered.unwritten)
    return numbered


class _BucketOutput:
    """The writer that numbers and merges one bucket's new records, and computes their changelog."""

    def __init__(
        self, store: TableStore, bucket_id: BucketId, base: Base, unwritten: dict[str, bytes] | None
    ) -> None:
        self._rules, self._options = rules_of(store), store.definition.options
        self._bucket_id, self._older_files = bucket_id, base.files.get(bucket_id, ())
        self._first = self._next = base.sequences.get(bucket_id, 0) + base.headroom
        self._lookup = Lookup(store) if store.definition.looks_up_on_write else None
        # A lookup merges the new records with the older ones anyway, which checks all but the factors.
        unchecked = self._rules.divided if self._lookup else self._rules.sums + self._rules.products
        self._totals = Totals(store, self._older_files) if unchecked and base.is_known else None
        # A file of level 0 is a run of its own, so only a run that gets a level can have several.
        self._main = RecordWriter(store, bucket_id, rolls=self._lookup is not None, unwritten=unwritten)
        self._earlier = RecordWriter(store, bucket_id, unwritten=unwritten)
        self._changelog = RecordWriter(store, bucket_id, prefix="changelog", unwritten=unwritten)

    def write(self, records: Sorted) -> None:
        count = len(records.keys)
        numbers = np.empty(count, np.int64)
        numbers[slice(None) if records.order is None else records.order] = np.arange(
            self._next, self._next + count
        )
        records = records._replace(rows=with_numbers(records.rows, SEQUENCE, numbers))
        self._next += count
        if self._options.changelog_producer == "input":
            self._changelog.write(records.table())
        merged = merge_records(records, self._rules)
        if self._totals is not None:
            self._totals.check(records, merged.main)
        if self._lookup is not None:
            merged = self._against_older(self._lookup, merged)
        if merged.earlier is not None:
            self._earlier.write(merged.earlier.table())
        self._main.write(merged.main.table())

    def finish(self) -> BucketWrite:
        runs = [run for run in (self._earlier.finish(), self._main.finish()) if run]
        return BucketWrite(self._bucket_id, self._first, self._next, runs, self._changelog.finish())

    def abandon(self) -> None:
        for writer in (self._earlier, self._main, self._changelog):
            writer.abandon()

    def _against_older(self, lookup: Lookup, new: Merged) -> Merged:
        """The keys' whole rows, where they have changed: Paimon takes the newest such record as it is."""
        before, after = lookup.find(self._older_files, new.main.keys), new.main
        if before is not None and (self._rules.engine != "deduplicate" or self._rules.sequence_fields):
            parts = [part for part in (before, new.earlier, new.main) if part is not None]
            after = merge_records(combine(parts), self._rules).main
        if self._options.changelog_producer == "lookup":
            self._changelog.write(
                changes_between(before, after, skips_equal_rows=self._options.row_deduplicate)
            )
        return Merged(after.where(after.numbers(SEQUENCE) >= self._first))
