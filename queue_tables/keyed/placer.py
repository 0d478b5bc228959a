"""Committing the staged records of a primary-key table.

Their sequence numbers must follow commit order, so each attempt numbers them against its own head. The loser of a
race does that again, but only for the buckets that others have changed.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise

import numpy as np
from msgspec.structs import replace

from queue_tables.core.commit.draft import Draft
from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.core.datafiles.early_writes import early_writes
from queue_tables.core.metadata.state import KeyedBucket
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.write.placement import Placement
from queue_tables.core.write.placer import Placer
from queue_tables.core.write.routing import Share
from queue_tables.core.write.staged import Staged
from queue_tables.errors import (
    CommitFailedError,
    CommitUnknownError,
    QueueTablesError,
    StorageError,
    UnsupportedFeatureError,
)
from queue_tables.format.index_manifest import IndexFile
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.keyed.compaction import CrowdedError, free_level, is_crowded, make_room
from queue_tables.keyed.hash_index import HashIndex
from queue_tables.keyed.numbering import (
    UNKNOWN_SEQUENCE,
    Base,
    BucketWrite,
    Numbered,
    NumberingAttempt,
    number_records,
)
from queue_tables.keyed.record_reader import RecordReader
from queue_tables.keyed.records import Sorted
from queue_tables.keyed.totals import Totals
from queue_tables.runtime import CPU_WIDTH

THREADS_ABOVE_ROWS = 5000
_HEADROOM_PER_ROW = 1024
_LARGE_COMMIT_ROWS = 10_000


class KeyedPlacer(Placer):
    """The step that numbers a write's records and puts their files into a draft.

    A *target* is the bucket that records were routed to. With dynamic buckets it only names their partition.
    """

    def __init__(self, store: TableStore, staged: Staged, deadline: CommitDeadline) -> None:
        super().__init__(store, staged)
        self._deadline = deadline
        self._sources: defaultdict[BucketId, list[DataFile | Sorted]] = defaultdict(list)
        for file in staged.files:
            self._sources[file.bucket_id].append(file)
        for bucket_id, records in staged.held:
            self._sources[bucket_id].append(records)
        self._attempts: dict[BucketId, NumberingAttempt] = {}
        self._superseded: list[str] = []  # the paths of earlier attempts' files
        self._indexes: dict[bytes, HashIndex | None] = {}  # by partition, with dynamic buckets
        self._adopt(staged.numbered)

    def place(self, draft: Draft) -> None:
        store, definition = self._store, self._store.definition
        files = {} if draft.kind == "OVERWRITE" else store.files(draft.parent).by_bucket
        index_files = store.manifests.index_files(draft.parent)
        for spilled in self._staged.files:
            draft.check_not_swept(spilled.name)
        if files:
            self._check_bucket_counts(draft)
        self._check_room(files)
        draft.bring_back(self._sources)
        self._number(draft, files, index_files)
        numbered = [self._attempts[target].numbered for target in sorted(self._sources)]
        for write in (write for one in numbered for write in one.buckets):
            self._add(draft, write, files.get(write.bucket_id, ()))
        draft.put_index_files(file for one in numbered for file in one.index_files)
        if numbered:
            draft.editor.raise_counter("writes", draft.state.writes + 1)
            if definition.options.changelog_producer == "lookup" and draft.kind == "APPEND":
                draft.kind = "COMPACT"  # the only kind in which Java Paimon looks for this changelog

    def placement(self, starts: Sequence[int]) -> Placement:
        staged = self._staged
        if staged.hashes is None:
            return Placement.of(staged.shares)
        shares = []
        for (partition, _), rows in staged.shares:
            index = self._indexes.get(partition)  # none if every row was an ignored delete
            buckets = np.maximum(0, index.find(staged.hashes[rows])) if index else np.zeros(len(rows), int)
            shares += [
                Share(BucketId(partition, one), rows[buckets == one]) for one in np.unique(buckets).tolist()
            ]
        return Placement.of(shares)

    def recover_from(self, error: QueueTablesError) -> None:
        if not isinstance(error, CrowdedError) or not self._deadline.remaining:
            raise error
        try:
            with self._deadline.working():
                make_room(self._store, error.buckets)
        except (StorageError, CommitFailedError, CommitUnknownError):  # about the compaction, not our rows
            self._deadline.back_off()

    def clean_up(self, *, is_committed: bool) -> None:
        store = self._store
        attempts = () if is_committed else self._attempts.values()
        unused = [path for one in attempts for path in one.numbered.paths(store)]
        spilled = map(store.definition.path_of, self._staged.files)
        store.storage.discard([*spilled, *self._superseded, *unused])

    def _adopt(self, attempts: Sequence[NumberingAttempt]) -> None:
        """Take work that was done elsewhere as this commit's own earlier attempt."""
        by_target: defaultdict[BucketId, list[NumberingAttempt]] = defaultdict(list)
        for attempt in attempts:
            by_target[attempt.target].append(attempt)
        for target, parts in by_target.items():
            writes = [write for part in parts for write in part.numbered.buckets]
            if len(parts) == 1:
                self._attempts[target] = parts[0]
            elif all(older.next_sequence <= newer.first_sequence for older, newer in pairwise(writes)):
                self._attempts[target] = NumberingAttempt(
                    target, {target: UNKNOWN_SEQUENCE}, Numbered(writes)
                )
            else:  # a large commit came between two of the parts
                self._superseded += Numbered(writes).paths(self._store)

    def _check_bucket_counts(self, draft: Draft) -> None:
        """A key whose old records are in another bucket would be stored twice."""
        store, buckets = self._store, draft.definition.options.buckets
        others = store.files(draft.parent).partitions_not_in(buckets)
        for target in self._sources:
            if target.partition in others:
                folder = f"{store.name}/{draft.definition.partition_text(target)}".rstrip("/")
                raise UnsupportedFeatureError(
                    f"The rows of {folder} are in {others[target.partition]} buckets, but Paimon has left the "
                    f"option `bucket` at {buckets}. Move them with `rescale({buckets})`, and write again."
                )

    def _check_room(self, files: Mapping[BucketId, Sequence[DataFile]]) -> None:
        partitions = {target.partition for target in self._sources}
        is_dynamic = self._store.definition.is_dynamic
        touched = (
            key for key in files if key in self._sources or (is_dynamic and key.partition in partitions)
        )
        if crowded := [key for key in touched if is_crowded(self._store, files[key])]:
            raise CrowdedError(crowded)

    def _number(
        self, draft: Draft, files: Mapping[BucketId, Sequence[DataFile]], index_files: Sequence[IndexFile]
    ) -> None:
        store, staged, sequences = self._store, self._staged, draft.state.next_sequences()
        stale = [
            target
            for target in sorted(self._sources)
            if not (self.still_holds(target, sequences) and self._still_fits(target, files.get(target, ())))
        ]
        wants_headroom = bool(self._attempts) or staged.row_count >= _LARGE_COMMIT_ROWS
        base = Base(files, sequences, index_files, _HEADROOM_PER_ROW * staged.row_count * wants_headroom)
        reader = RecordReader(store)

        def number(target: BucketId) -> None:
            streams = [
                iter([(source, True)]) if isinstance(source, Sorted) else reader.read_run([source])
                for source in self._sources[target]
            ]
            numbered = number_records(
                store, target, streams, base, self._deadline.keep_alive, is_small=not staged.files
            )
            add_files(numbered.unwritten)
            self._indexes[target.partition] = numbered.index
            self._attempts[target] = NumberingAttempt(target, sequences, numbered)

        for target in stale:
            if attempt := self._attempts.pop(target, None):
                for path in attempt.numbered.paths(store):
                    self.unwritten.pop(path, None)
                    self._superseded.append(path)
        width = CPU_WIDTH if staged.row_count > THREADS_ABOVE_ROWS else 8 if store.storage.remote else 1
        with self._deadline.working(), early_writes(store.storage, self.unwritten) as add_files:
            store.runtime.map(number, stale, width)

    def still_holds(self, target: BucketId, sequences: Mapping[BucketId, int]) -> bool:
        """Whether the last attempt's numbers, and the rows that it looked up, are still right."""
        attempt, definition = self._attempts.get(target), self._store.definition
        if attempt is None:
            return False
        if definition.is_dynamic:
            keys = [key for key in sequences if key.partition == target.partition]
        elif definition.looks_up_on_write or any(write.has_looked_up for write in attempt.numbered.buckets):
            keys = [target]
        else:
            return all(write.first_sequence >= sequences.get(target, 0) for write in attempt.numbered.buckets)
        return all(sequences.get(key) == attempt.parent_sequences.get(key) for key in keys)

    def _still_fits(self, target: BucketId, older: Sequence[DataFile]) -> bool:
        """Whether an attempt that holds needs no new check of its totals, though `older` may have grown."""
        if self._store.definition.is_dynamic or self._store.definition.looks_up_on_write:
            return True  # it holds only on the rows that it was checked against
        runs = (run for write in self._attempts[target].numbered.buckets for run in write.runs)
        return Totals(self._store, chain(older, *runs)).surely_fit

    def _add(self, draft: Draft, write: BucketWrite, older: Sequence[DataFile]) -> None:
        definition = self._store.definition
        level = free_level(self._store, older) if definition.looks_up_on_write else 0
        for run in write.runs:
            for file in run:
                draft.add(replace(file, level=level, creation_ms=draft.time_ms))
            level = max(0, level - 1)
        is_own_changelog = definition.options.changelog_producer == "none"
        changes = list(chain(*write.runs)) if is_own_changelog else write.changelog
        draft.add_changes(write.bucket_id, changes)
        is_compacted = all(file.level == definition.options.top_level for file in older)
        compacted_writes = (
            draft.state.writes if is_compacted else draft.state.keyed[write.bucket_id].compacted_writes
        )
        draft.editor.put("keyed", write.bucket_id, KeyedBucket(write.next_sequence, compacted_writes))
