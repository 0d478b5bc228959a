"""What a consumer of a primary-key table reads: the rows of one snapshot, if it asked for them, then changes."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from queue_tables.core.groups.consumer_pins import is_state_held
from queue_tables.core.metadata.changes import InitialPosition
from queue_tables.core.metadata.head import Head
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.batches import ReadBatch
from queue_tables.core.read.kept_changes import ChangeIndex, find_initial_state
from queue_tables.core.read.search import changes_in, earliest_offsets
from queue_tables.errors import MissingFileError, NotFoundError, OffsetGoneError
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.format.row_kinds import INSERT, KIND_COLUMN
from queue_tables.format.snapshot import Snapshot
from queue_tables.keyed.deletion_vectors import with_vectors
from queue_tables.keyed.record_reader import RecordReader
from queue_tables.keyed.records import KIND, as_rows, with_numbers

_PREFETCHED_SNAPSHOTS = 64


class ChangeSource:
    """The row source of a primary-key table. Its batches have the columns `names` and then `_kind`."""

    def __init__(self, store: TableStore, names: Sequence[str]) -> None:
        self._store, self._reader = store, RecordReader(store, names)
        kind = pa.field(KIND_COLUMN, pa.string(), nullable=False)
        self.schema = store.definition.change_schema_of(names).append(kind)
        self._open_states: dict[BucketId, tuple[int, Iterator[ReadBatch]]] = {}  # with the position reached
        self._last_found: dict[BucketId, tuple[int, int]] = {}  # a snapshot, and the offset at its start

    def priority(self, bucket_id: BucketId) -> int:
        """A merge that has begun goes first, so that few are open at once."""
        return -1 if bucket_id in self._open_states else 0

    def read(
        self, head: Head, bucket_id: BucketId, start: int, end: int, max_files: int | None
    ) -> Iterator[ReadBatch]:
        if initial := InitialPosition.of(start):
            return self._read_state(bucket_id, initial)
        self._open_states.pop(bucket_id, None)
        if len(self._last_found) > 2 * len(head.state.offsets):  # most are of forgotten partitions
            self._last_found = {}
        return self._read_changes(head.snapshot, bucket_id, start, end, max_files)

    def read_ahead(self, files: Sequence[DataFile]) -> None:
        """Which files hold a commit's changes depends on its snapshot, so only its manifests are read ahead."""

    def rows_of(self, files: Iterable[DataFile], skip: int = 0) -> Iterator[pa.Table]:
        """The change records in some files, in order, after the first `skip`."""
        opener = self._reader.opener
        for file, data in opener.with_small_contents(list(files)):
            with opener.opened(file, data) as opened:
                for index in range(opened.metadata.num_row_groups):
                    count = opened.metadata.row_group(index).num_rows
                    if skip < count:
                        yield as_rows(self._reader.row_group(file, opened, index).slice(skip), self.schema)
                    skip = max(0, skip - count)

    def _read_state(self, bucket_id: BucketId, initial: InitialPosition) -> Iterator[ReadBatch]:
        position, batches = self._open_states.pop(bucket_id, (0, iter(())))
        if position != initial.offset:
            batches = self._state_batches(bucket_id, initial)
        for batch in batches:
            if len(batch.rows):
                self._open_states[bucket_id] = batch.next_offset, batches
            yield batch
            self._open_states.pop(bucket_id, None)

    def _state_batches(self, bucket_id: BucketId, initial: InitialPosition) -> Iterator[ReadBatch]:
        store, options, position = self._store, self._store.definition.options, initial.offset
        if initial.snapshot_id > store.snapshots.head.id:  # another member chose it
            store.snapshots.refresh()
        may_soon_expire = initial.snapshot_id < store.snapshots.boundary.intent
        if may_soon_expire and not initial.rows_read and not is_state_held(store, initial.snapshot_id):
            yield self._later_state(bucket_id, position)
            return
        try:
            if (found := find_initial_state(store, initial.snapshot_id)) is None:
                raise MissingFileError(f"Snapshot {initial.snapshot_id}")
            files = with_vectors(store, store.files(found.snapshot)).by_bucket.get(bucket_id, ())
            end, skip = found.state.range_of(bucket_id).end, initial.rows_read
            # Skip files whose change records are still to come: the consumer gets those from the changelog.
            logged = [file for file in files if file.level >= options.changelog_level]
            for records in self._reader.read_rows(logged):
                if skip < len(records):
                    records = records.slice(skip)
                    rows = as_rows(with_numbers(records, KIND, np.full(len(records), INSERT)), self.schema)
                    yield ReadBatch.of(bucket_id, position, rows)
                    position, skip = position + len(rows), 0
                else:
                    skip -= len(records)
        except MissingFileError:
            store.snapshots.refresh()  # the last known head never counts as expired
            if initial.snapshot_id >= store.snapshots.earliest_id():
                raise
            if position > InitialPosition(initial.snapshot_id, 0).offset:
                raise NotFoundError(
                    f"Snapshot {initial.snapshot_id} of {store.name} expired while its rows were being read. Seek "
                    'to "earliest" to read them as they are now, and use a `consumer_id`, which keeps the snapshot.'
                ) from None
            yield self._later_state(bucket_id, position)
        else:
            yield self._move(bucket_id, position, end)

    def _later_state(self, bucket_id: BucketId, position: int) -> ReadBatch:
        """While nothing of a bucket has been read, a later state does just as well."""
        return self._move(bucket_id, position, InitialPosition(self._store.snapshots.refresh().id, 0).offset)

    def _move(self, bucket_id: BucketId, start: int, next_offset: int) -> ReadBatch:
        return ReadBatch(bucket_id, start, pa.Table.from_batches([], self.schema), next_offset)

    def _read_changes(
        self, head: Snapshot, bucket_id: BucketId, start: int, end: int, max_files: int | None
    ) -> Iterator[ReadBatch]:
        store, position = self._store, start
        while True:
            kept = ChangeIndex(store).known()
            try:
                if files := kept.holding(bucket_id, position, end)[:max_files]:
                    first = files[0].start
                else:
                    files, first = self._plan(head, bucket_id, position, end, max_files)
                for rows in self.rows_of(files, position - first):
                    yield ReadBatch.of(bucket_id, position, rows.slice(0, min(len(rows), end - position)))
                    position += len(rows)
                    if position >= end:
                        break
            except (MissingFileError, OffsetGoneError) as error:
                earliest = earliest_offsets(store).get(bucket_id, 0)
                if ChangeIndex(store).read().serial != kept.serial:
                    continue  # the records may have moved
                if earliest <= position or isinstance(error, OffsetGoneError):
                    raise
                raise store.offset_gone(bucket_id, position, earliest) from None
            return

    def _plan(
        self, head: Snapshot, bucket_id: BucketId, start: int, end: int, max_files: int | None
    ) -> tuple[list[DataFile], int]:
        """The snapshots' files with a range of offsets, and the offset at which the first begins."""
        store, files = self._store, list[DataFile]()
        low, low_offset = self._last_found.get(bucket_id, (1, 0))
        low, position, first = low if low_offset <= start else 1, start, start
        while position < end and (max_files is None or len(files) < max_files):
            snapshot = self._next_with_changes(bucket_id, position, low, head)
            found = None if snapshot is None else changes_in(store, snapshot, bucket_id).get(bucket_id)
            if snapshot is None or found is None or found.start > position:
                if files:
                    break
                if (earliest := earliest_offsets(store).get(bucket_id, 0)) <= position:
                    earliest = found.start if found else position
                raise store.offset_gone(bucket_id, position, earliest)
            self._last_found[bucket_id] = snapshot.id, found.start
            first = first if files else found.start
            files += found.files
            position, low = found.end, snapshot.id + 1
        return files, first

    def _next_with_changes(
        self, bucket_id: BucketId, position: int, low: int, head: Snapshot
    ) -> Snapshot | None:
        store, snapshots = self._store, self._store.snapshots

        def is_past(snapshot: Snapshot) -> bool:
            try:
                return store.state(snapshot).range_of(bucket_id).end > position
            except MissingFileError:  # expired
                return False

        if low > 1:  # usually the very next snapshot, or one soon after
            snapshots.prefetch(range(low, min(head.id + 1, low + _PREFETCHED_SNAPSHOTS)))
            for near in range(low, min(head.id + 1, low + 3)):
                if (snapshot := snapshots.get(near)) and is_past(snapshot):
                    return snapshot
        return snapshots.get(snapshots.first(is_past, low, head.id))
