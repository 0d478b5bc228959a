"""What `verify` checks in a primary-key table. Each check yields its faults."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.state import QueueState
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.kept_changes import ChangeIndex
from queue_tables.errors import CorruptFileError, MissingFileError
from queue_tables.format.bucket_hash import bucket_ids
from queue_tables.format.manifest import DataFile
from queue_tables.keyed.caches import key_range
from queue_tables.keyed.hash_index import HashIndex, hashes_of
from queue_tables.keyed.record_reader import RecordReader
from queue_tables.keyed.records import SEQUENCE
from queue_tables.keyed.runs import sorted_runs


def keyed_checks(store: TableStore, live: LiveFiles, state: QueueState) -> list[Callable[[], Iterator[str]]]:
    changelog = partial(_changelog_faults, store, live)
    levels = [partial(_level_faults, store, files) for files in live.by_bucket.values()]
    counts = partial(_bucket_count_faults, store, live)
    kept = partial(_kept_faults, store)
    return [
        changelog,
        kept,
        counts,
        *levels,
        *(partial(_file_faults, store, live, state, file) for file in live),
    ]


def _kept_faults(store: TableStore) -> Iterator[str]:
    """The kept changes, and the initial states that consumer IDs hold. What has been dropped meanwhile is fine."""
    index, reader = ChangeIndex(store), RecordReader(store)
    kept = index.read()

    def read(files: Iterable[DataFile]) -> None:
        for file in files:
            with reader.opener.opened(file) as opened:
                for group in range(opened.metadata.num_row_groups):
                    reader.row_group(file, opened, group)

    for file in kept.all_files():
        try:
            read([file])
        except (CorruptFileError, MissingFileError) as error:
            if file in index.read().all_files():
                yield str(error)
    for snapshot_id, held in kept.states.items():
        try:
            read(store.files(held.snapshot))
        except (CorruptFileError, MissingFileError) as error:
            if snapshot_id in index.read().states:
                yield str(error)


def _bucket_count_faults(store: TableStore, live: LiveFiles) -> Iterator[str]:
    first: dict[bytes, DataFile] = {}
    for file in () if store.definition.is_dynamic else live:
        other = first.setdefault(file.bucket_id.partition, file)
        if file.total_buckets != other.total_buckets:
            yield (
                f"{store.definition.path_of(file)} was written for {file.total_buckets} buckets, and {other.name} "
                f"for {other.total_buckets}, so a key can have two rows."
            )


def _level_faults(store: TableStore, files: Sequence[DataFile]) -> Iterator[str]:
    for run in sorted_runs(store, files):
        for one, following in pairwise(run):
            if key_range(store, one)[1] >= key_range(store, following)[0]:  # type: ignore[operator]
                yield f"{store.definition.path_of(one)} and {following.name} overlap on level {one.level}."


def _file_faults(store: TableStore, live: LiveFiles, state: QueueState, file: DataFile) -> Iterator[str]:
    definition, path, last = store.definition, store.definition.path_of(file), None
    low, high = key_range(store, file)
    if state.has_offsets and file.max_sequence >= state.next_sequences().get(file.bucket_id, 0):
        yield f"{path} has sequence numbers that the next write would use again."
    for records, _ in RecordReader(store).read_run([file]):
        if not len(keys := records.keys):
            continue
        sequences = records.numbers(SEQUENCE)
        if (keys[1:] <= keys[:-1]).any() or (last is not None and keys[0] <= last):
            yield f"The keys of {path} are not in order, or repeat."
        is_numbered_within = file.min_sequence <= sequences.min() and sequences.max() <= file.max_sequence
        if keys[0] < low or keys[-1] > high or not is_numbered_within:
            yield f"{path} has keys or sequence numbers outside the bounds in its manifest entry."
        if definition.is_dynamic:
            index = HashIndex(store, file.bucket_id.partition, store.manifests.index_files(live.snapshot))
            buckets = index.find(hashes_of(store, records.rows))
        else:
            buckets = bucket_ids(records.rows.select(definition.bucket_key).columns, file.total_buckets)
        if np.any(buckets != file.bucket_id.bucket):
            yield f"{path} has keys that belong to another bucket."
        last = keys[-1]


def _changelog_faults(store: TableStore, live: LiveFiles) -> Iterator[str]:
    entries, counted = store.manifests.changelog(live.snapshot), live.snapshot.changelog_record_count or 0
    rows = sum(
        len(records.keys) for entry in entries for records, _ in RecordReader(store).read_run([entry.file])
    )
    if rows != counted and not store.definition.options.ignore_delete:
        yield f"Snapshot {live.snapshot.id} counts {counted} change records, but its files have {rows}."
