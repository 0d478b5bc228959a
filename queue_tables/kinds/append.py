"""Append tables."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import pyarrow.compute as pc

from queue_tables.core.commit.draft import Draft
from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.core.commit.rewrites import Rewrites
from queue_tables.core.datafiles.file_reader import Span
from queue_tables.core.metadata.definition import Definition
from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.state import STATE_PROPERTY, OffsetRange, QueueState
from queue_tables.core.read.row_source import AppendSource, RowSource
from queue_tables.core.read.scan import AppendScan, Scan
from queue_tables.core.read.search import Offsets
from queue_tables.core.write.placer import Placer
from queue_tables.core.write.staged import Staged
from queue_tables.core.write.staging import Stager
from queue_tables.forks import import_lock
from queue_tables.format.manifest import DataFile
from queue_tables.format.snapshot import Snapshot
from queue_tables.kinds.base import Merger, TableKind
from queue_tables.maintenance import removal, verify
from queue_tables.maintenance.append_merger import AppendMerger
from queue_tables.maintenance.retention import Fronts
from queue_tables.query.splits import append_stream
from queue_tables.query.splits.limits import BatchLimits

if TYPE_CHECKING:
    from queue_tables.query.splits.model import Split


class AppendKind(TableKind):
    """A table without a primary key. Its offsets number the rows of its data files."""

    offsets_in_files = True
    has_initial_state = scans_need_lease = rescale_moves_rows = merges_on_write = False
    why_no_offsets = "was written by a program that does not number rows densely, such as pypaimon"

    def stager(self) -> Stager:
        return Stager(self.store)

    def placer(self, staged: Staged, deadline: CommitDeadline) -> Placer:
        return Placer(self.store, staged)

    def row_source(self, names: Sequence[str]) -> RowSource:
        return AppendSource(self.store, names)

    def scan(
        self, definition: Definition, columns: str | Iterable[str] | None, filter: pc.Expression | None
    ) -> AppendScan:
        return AppendScan(self.store, definition, columns, filter)

    def merger(self) -> Merger:
        return AppendMerger(self.store)

    def remove_files(self, draft: Draft, rewrites: Rewrites, doomed: Fronts, *, force: bool) -> None:
        if not force:
            removal.refuse_if_unconsumed(self.store, {key: files[-1].end for key, files in doomed.items()})
        self.expire_files(draft, doomed)

    def expire_files(self, draft: Draft, fronts: Fronts) -> None:
        for bucket_id, files in fronts.items():
            draft.trim(bucket_id, files)

    def restore_files(self, draft: Draft, rewrites: Rewrites, target: LiveFiles, *, force: bool) -> None:
        removal.restore_rows(self.store, draft, rewrites, target, force=force)

    def row_checks(self, live: LiveFiles, state: QueueState) -> list[verify.Check]:
        return verify.append_checks(self.store, live, state)

    def change_splits(self, files: Sequence[DataFile]) -> Sequence["Split"]:
        return [Span.of([file]) for file in files]

    def difference_splits(self, before: LiveFiles, after: LiveFiles) -> Sequence["Split"]:
        with import_lock:
            from queue_tables.query.increments import removed_and_added
        return removed_and_added(self.store, before, after)

    def batch_end(self, start: Offsets, target: Offsets, limits: BatchLimits) -> Offsets:
        return append_stream.batch_end(self.store, start, target, limits)

    def batch_splits(self, scan: Callable[[], Scan[Any]], start: Offsets, end: Offsets) -> Sequence["Split"]:
        return append_stream.batch_splits(self.store, scan(), start, end)

    def derived_state(self, snapshot: Snapshot) -> QueueState:
        """Paimon's writers drop our properties, so take offsets from the files and the rest from before."""
        earlier = self._state_before(snapshot)
        offsets = {bucket_id: OffsetRange(end, end) for bucket_id, (_, end) in earlier.offsets.items()}
        has_offsets = True
        for bucket_id, files in self.store.files(snapshot).by_bucket.items():
            has_offsets = (
                has_offsets
                and files[-1].end >= earlier.range_of(bucket_id).end
                and all(file.max_sequence + 1 == file.end for file in files)
                and all(
                    earlier.past_gaps(bucket_id, one.end) == after.start for one, after in pairwise(files)
                )
            )
            offsets[bucket_id] = OffsetRange(files[0].start, files[-1].end)
        state = earlier._replace(offsets=offsets, has_offsets=has_offsets, side_file=None)
        return state._replace(recent=state.all_keys())

    def _state_before(self, snapshot: Snapshot) -> QueueState:
        for earlier_id in range(snapshot.id - 1, 0, -1):
            if cached := self.store.cached_state(earlier_id):
                return cached
            earlier = self.store.snapshots.get(earlier_id)
            if earlier is None:
                break
            if STATE_PROPERTY in earlier.properties:
                return self.store.state(earlier)
        return QueueState()
