"""Replacing a primary-key table's files: with those of another time, with none, or in other buckets.

Invariant: replaying the changelog still rebuilds the table. Whatever a replacement does to the rows, the same
snapshot has the change records for it. Records keep their sequence numbers, which only order one key's records.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from queue_tables.core.commit.draft import Draft
from queue_tables.core.commit.rewrites import Rewrites
from queue_tables.core.metadata.clock import Timeline, timeline_of
from queue_tables.core.metadata.state import KeyedBucket
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import MergeConflictError
from queue_tables.format.bucket_hash import bucket_ids
from queue_tables.format.index_manifest import IndexFile
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.keyed.caches import rules_of
from queue_tables.keyed.compaction import dated_as
from queue_tables.keyed.differences import Comparison, comparisons, difference, merged_in_step
from queue_tables.keyed.engines import Merged
from queue_tables.keyed.hash_index import HashIndex, hashes_of
from queue_tables.keyed.record_writer import RecordWriter
from queue_tables.keyed.records import RecordTest, take


class _Replacement(NamedTuple):
    """The files that replace those of one comparison."""

    data: list[DataFile]
    changelog: list[DataFile]
    index_files: list[IndexFile]


def replace_records(
    store: TableStore, draft: Draft, rewrites: Rewrites, now: Iterable[DataFile], wanted: Iterable[DataFile]
) -> None:
    """Put the rows of `wanted`, which may be none, in the place of the live files `now`."""
    store, index_files = store.frozen(draft.definition), store.manifests.index_files(draft.parent)
    draft.kind = "OVERWRITE"
    for pair in comparisons(store, now, wanted):
        key = (*(file.identity for file in (*pair.before, *pair.after)), draft.definition.schema.id)
        written = rewrites.once(key, partial(_replacement, store, rewrites, pair, index_files))
        if written.changelog:
            dated = [replace(file, creation_ms=draft.time_ms) for file in written.data]
        else:  # the same rows in other files, which is no write to their partition
            newest = _newest(timeline_of(store, draft.parent), map(store.dated, [*pair.before, *pair.after]))
            dated = dated_as(newest, written.data)
        _swap(draft, pair.before, dated, written.changelog)
        draft.put_index_files(written.index_files)


def remove_records(
    store: TableStore, draft: Draft, rewrites: Rewrites, now: Iterable[DataFile], is_doomed: RecordTest
) -> None:
    """Rewrite the live files of some buckets without some keys. It works whatever the merge engine."""
    index_files, draft.kind = store.manifests.index_files(draft.parent), "OVERWRITE"
    for partition, files, _ in comparisons(store, now, []):
        pair = Comparison(partition, files, files)
        written = rewrites.once(
            object(), partial(_replacement, store, rewrites, pair, index_files, is_doomed)
        )
        _swap(
            draft,
            files,
            [replace(file, creation_ms=draft.time_ms) for file in written.data],
            written.changelog,
        )
        draft.put_index_files(written.index_files)


def forget_records(store: TableStore, draft: Draft, buckets: Mapping[BucketId, Sequence[DataFile]]) -> None:
    """Remove whole buckets without change records, so that totals built from them stay."""
    partitions, index_files = {key.partition for key in buckets}, store.manifests.index_files(draft.parent)
    _hide_from_streams(draft)
    draft.index_files = [file for file in index_files if file.bucket_id.partition not in partitions]
    for bucket_id, files in buckets.items():
        draft.remove(*files)
        # A new sequence number, so that a write that was prepared on these files is made again.
        bucket = draft.state.keyed[bucket_id]
        draft.editor.put("keyed", bucket_id, bucket._replace(next_sequence=bucket.next_sequence + 1))


class Regrouping:
    """The same records in another number of buckets.

    Nearly all is rewritten ahead of the commit, which then only adds what writers have committed since.
    """

    def __init__(
        self, store: TableStore, rewrites: Rewrites, buckets: int, on_progress: Callable[[], None]
    ) -> None:
        self._store, self._rewrites, self._buckets, self._on_progress = store, rewrites, buckets, on_progress
        options = store.definition.options
        self._settled = [file for file in store.latest_files() if file.level >= options.changelog_level]
        self._base = self._regrouped(store.frozen(), self._settled, options.top_level)

    def apply(self, draft: Draft) -> None:
        store = self._store.frozen(draft.definition)
        live, names = list(store.files(draft.parent)), {file.name for file in self._settled}
        newer = [file for file in live if file.name not in names]
        options = store.definition.options
        top_level, changelog_level = options.top_level, options.changelog_level
        has_lost_files = len(live) - len(newer) < len(names)
        if has_lost_files or any(file.level == changelog_level == top_level for file in newer):
            raise MergeConflictError
        _hide_from_streams(draft)
        _swap(draft, live, [*self._base, *self._regrouped(store, newer, top_level - 2)], [])

    def _regrouped(self, store: TableStore, files: Sequence[DataFile], level: int) -> list[DataFile]:
        is_top = level == store.definition.options.top_level

        def write(partition: bytes, mine: list[DataFile]) -> list[DataFile]:
            earlier, main = (
                _PartitionWriter(store, self._rewrites, partition, self._buckets) for _ in range(2)
            )
            for [merged] in merged_in_step(store, mine, is_whole=is_top):
                if merged is not None and merged.earlier is not None and not is_top:
                    earlier.write(merged.earlier.table())
                main.write(_as_oldest(store, merged) if is_top else _whole(merged))
                self._on_progress()
            return dated_as(
                _newest(timeline, map(store.dated, mine)), [*earlier.finish(level + 1), *main.finish(level)]
            )

        timeline, by_partition = timeline_of(store), dict[bytes, list[DataFile]]()
        for file in files:
            by_partition.setdefault(file.bucket_id.partition, []).append(file)
        regrouped = []
        for partition, mine in by_partition.items():
            key = tuple(file.name for file in mine)
            regrouped += self._rewrites.once(key, partial(write, partition, mine), keep=is_top)
        return regrouped


class _PartitionWriter:
    """A writer of one sorted stream of a partition's records, which sends each to its bucket's files."""

    def __init__(
        self,
        store: TableStore,
        rewrites: Rewrites,
        partition: bytes,
        buckets: int | HashIndex,
        prefix: str = "data",
    ) -> None:
        self._store, self._rewrites, self._partition = store, rewrites, partition
        self._buckets, self._prefix = buckets, prefix
        self._writers: dict[int, RecordWriter] = {}

    def write(self, records: pa.Table | None) -> None:
        if records is None or not len(records):
            return
        if isinstance(self._buckets, HashIndex):
            buckets = self._buckets.assign(hashes_of(self._store, records))
        else:
            buckets = bucket_ids(records.select(self._store.definition.bucket_key).columns, self._buckets)
        for bucket in np.unique(buckets).tolist():
            if bucket not in self._writers:
                bucket_id = BucketId(self._partition, bucket)
                self._writers[bucket] = RecordWriter(self._store, bucket_id, prefix=self._prefix, rolls=True)
                self._rewrites.on_failure(self._writers[bucket].abandon)
            self._writers[bucket].write(take(records, np.flatnonzero(buckets == bucket)))
        self._rewrites.keep_alive()

    def finish(self, level: int) -> list[DataFile]:
        total = -1 if isinstance(self._buckets, HashIndex) else self._buckets
        files = [file for writer in self._writers.values() for file in writer.finish()]
        self._rewrites.wrote(map(self._store.definition.path_of, files))
        return [replace(file, level=level, source=1, total_buckets=total) for file in files]


def _replacement(
    store: TableStore,
    rewrites: Rewrites,
    pair: Comparison,
    index_files: Sequence[IndexFile],
    is_doomed: RecordTest | None = None,
) -> _Replacement:
    options = store.definition.options
    index = HashIndex(store, pair.partition, index_files) if store.definition.is_dynamic else None
    data, changelog = (
        _PartitionWriter(store, rewrites, pair.partition, index or options.buckets, prefix)
        for prefix in ("data", "changelog")
    )
    logged = [file for file in pair.before if file.level >= options.changelog_level]
    for before, merged in merged_in_step(store, logged, pair.after):
        after = Merged(merged.main.where(~is_doomed(merged.main.table()))) if merged and is_doomed else merged
        changelog.write(difference(before, after))
        data.write(_as_oldest(store, after))
    unwritten: dict[str, bytes] = {}
    new_index_files = index.new_files(unwritten, may_split=False) if index else []
    rewrites.wrote(unwritten)
    store.storage.write_all(unwritten)
    return _Replacement(data.finish(options.top_level), changelog.finish(0), new_index_files)


def _hide_from_streams(draft: Draft) -> None:
    """Give a commit without change records a kind that Paimon's streams pass over.

    A stream that reads overwrites would get a delete for every old row. After a rescale, it could get a key's
    delete from the old bucket after its insert from the new one.
    """
    draft.kind = "COMPACT" if draft.definition.options.streams_overwrites else "OVERWRITE"


def _newest(timeline: Timeline, files: Iterable[DataFile]) -> DataFile:
    return max(files, key=lambda file: timeline.stored_ms(file.creation_ms or 0))


def _whole(merged: Merged | None) -> pa.Table | None:
    return None if merged is None else merged.main.table()


def _as_oldest(store: TableStore, merged: Merged | None) -> pa.Table | None:
    if merged is None or rules_of(store).keeps_tombstones:
        return _whole(merged)
    return merged.main.where(merged.main.is_added()).table()


def _swap(
    draft: Draft, old: Sequence[DataFile], new: Sequence[DataFile], changelog: Sequence[DataFile]
) -> None:
    draft.bring_back(file.bucket_id for file in (*new, *changelog))
    draft.remove(*old)
    for file in new:
        draft.add(file)
    # Above every number in use, and changed, so that a write that was prepared on the old files is made again.
    highest = max((file.max_sequence for file in new), default=0)
    next_sequence = 1 + max([highest, *draft.state.next_sequences().values()])
    for bucket_id in sorted({file.bucket_id for file in (*old, *new, *changelog)}):
        draft.add_changes(bucket_id, [file for file in changelog if file.bucket_id == bucket_id])
        draft.editor.put("keyed", bucket_id, KeyedBucket(next_sequence, draft.state.writes))
