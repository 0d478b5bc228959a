"""The step of a commit that gives a bucket's new records their sequence numbers, and computes its changelog.

Invariant: every number is above all that the parent snapshot has in that bucket, so commit order is merge order;
and a lookup changelog is computed against exactly the parent's rows. The numbers are inside the files, so a
writer that loses a race for the same bucket does this step again.

Other processes may number records ahead of the commit, which then only checks and lists files. Their work is used
only on the terms on which a commit reuses its own earlier attempt. Where another writer has overtaken it, the
commit numbers that bucket again from the staged files.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format.index_manifest import IndexFile
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.keyed.caches import codec_of, rules_of
from queue_tables.keyed.changelog import changes_between
from queue_tables.keyed.engines import Merged, merge_records
from queue_tables.keyed.envelopes import Envelopes
from queue_tables.keyed.hash_index import HashIndex, hashes_of
from queue_tables.keyed.keys import Keys
from queue_tables.keyed.lookup import Lookup
from queue_tables.keyed.record_reader import RecordReader, in_step
from queue_tables.keyed.record_writer import RecordWriter
from queue_tables.keyed.records import SEQUENCE, Sorted, combine, with_numbers
from queue_tables.keyed.retractions import without_leading_values
from queue_tables.keyed.runs import Run
from queue_tables.keyed.totals import Totals

UNKNOWN_SEQUENCE = -1  # the parent's number, for an attempt that did not see the parent's files
_NUMBERS_PER_PLACE = 2**26  # a place with more records in one bucket is numbered again by the commit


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
    has_looked_up: bool = False  # whether a retraction was stored according to the bucket's older records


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


class NumberingAttempt(NamedTuple):
    """A bucket's numbered files, and the sequence numbers of the parent that they were made for."""

    target: BucketId
    parent_sequences: Mapping[BucketId, int]
    numbered: Numbered


def needs_whole_buckets(store: TableStore) -> bool:
    """Whether a bucket's new records can be numbered only all together, as they depend on the older ones."""
    return store.definition.looks_up_on_write or store.definition.is_dynamic


def number_ahead(store: TableStore, files: Sequence[DataFile], place: int = 0) -> NumberingAttempt:
    """Number one bucket's staged files as a commit would now, above those of any lower `place`."""
    (head, state), target, reader = store.latest(), files[0].bucket_id, RecordReader(store)
    headroom, sequences = (place + 1) * _NUMBERS_PER_PLACE, state.next_sequences()
    if needs_whole_buckets(store):
        sequences = {key: number for key, number in sequences.items() if key.partition == target.partition}
        base = Base(store.files(head).by_bucket, sequences, store.manifests.index_files(head), headroom)
    else:  # above every bucket's numbers, as that is where an overwrite goes on
        sequences = {target: max(sequences.values(), default=0)}
        base = Base({}, sequences, (), headroom, is_known=False)
    streams = [reader.read_run([file]) for file in files]
    numbered = number_records(store, target, streams, base, lambda: None, is_small=False)
    store.storage.write_all(numbered.unwritten)
    sequences = sequences if base.is_known else {target: UNKNOWN_SEQUENCE}
    return NumberingAttempt(target, sequences, replace(numbered, index=None, unwritten={}))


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
    index = HashIndex(store, target.partition, base.index_files) if store.definition.is_dynamic else None
    numbered = Numbered(index=index)
    unwritten = numbered.unwritten if is_small else None
    outputs: dict[int, _BucketOutput] = {}
    try:
        for parts in in_step(streams):
            records = combine(list(parts.values()))
            buckets = None if index is None else index.assign(hashes_of(store, records.rows))
            if buckets is not None and records.order is not None:
                buckets = buckets[records.order]
            for bucket in [target.bucket] if buckets is None else np.unique(buckets).tolist():
                if bucket not in outputs:
                    outputs[bucket] = _BucketOutput(store, target._replace(bucket=bucket), base, unwritten)
                outputs[bucket].write(records if buckets is None else records.where(buckets == bucket))
            on_progress()
        numbered.buckets = [outputs[bucket].finish() for bucket in sorted(outputs)]
    except BaseException:
        for output in outputs.values():
            output.abandon()
        raise
    if index is not None:
        may_split = is_small and store.definition.options.format_version >= 2
        numbered.index_files = index.new_files(numbered.unwritten, may_split=may_split)
    return numbered


class _BucketOutput:
    """The writer that numbers and merges one bucket's new records, and computes their changelog."""

    def __init__(
        self, store: TableStore, bucket_id: BucketId, base: Base, unwritten: dict[str, bytes] | None
    ) -> None:
        self._rules, self._options = rules_of(store), store.definition.options
        self._store, self._has_looked_up = store, False
        self._codec = codec_of(store)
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
        count, order = len(records.keys), slice(None) if records.order is None else records.order
        numbers = np.empty(count, np.int64)
        numbers[order] = np.arange(self._next, self._next + count)
        envelopes = Envelopes(
            records._replace(rows=with_numbers(records.rows, SEQUENCE, numbers)), self._codec
        )
        records = envelopes.records
        self._next += count
        if self._options.changelog_producer == "input":
            self._changelog.write(envelopes.added_to(records.table()))
        if self._rules.groups:
            records = without_leading_values(records, self._rules, self._find_older)
        merged = merge_records(records, self._rules)
        if self._totals is not None:
            self._totals.check(records, merged.main)
        if self._lookup is not None:
            merged = self._against_older(self._lookup, merged, envelopes)
        is_own_changelog = self._options.changelog_producer == "none"
        for writer, run in ((self._earlier, merged.earlier), (self._main, merged.main)):
            if run is not None:
                writer.write(envelopes.added_to(run.table()) if is_own_changelog else run.table())

    def finish(self) -> BucketWrite:
        runs = [run for run in (self._earlier.finish(), self._main.finish()) if run]
        return BucketWrite(
            self._bucket_id, self._first, self._next, runs, self._changelog.finish(), self._has_looked_up
        )

    def abandon(self) -> None:
        for writer in (self._earlier, self._main, self._changelog):
            writer.abandon()

    def _find_older(self, keys: Keys) -> Sorted | None:
        self._has_looked_up = True
        return Lookup(self._store).find(self._older_files, keys)

    def _against_older(self, lookup: Lookup, new: Merged, envelopes: Envelopes) -> Merged:
        """The keys' whole rows, where they have changed: Paimon takes the newest such record as it is."""
        before, after = lookup.find(self._older_files, new.main.keys), new.main
        if before is not None and (self._rules.engine != "deduplicate" or self._rules.sequence_fields):
            parts = [part for part in (before, new.earlier, new.main) if part is not None]
            after = merge_records(combine(parts), self._rules, is_whole=True).main
        if self._options.changelog_producer == "lookup":
            changes = changes_between(before, after, skips_equal_rows=self._options.row_deduplicate)
            self._changelog.write(envelopes.added_to(changes, after))
        return Merged(after.where(after.numbers(SEQUENCE) >= self._first))
