"""Append tables."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import pyarrow.compute as pc

from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.core.kind import Merger, TableKind
from queue_tables.core.metadata.definition import Definition
from queue_tables.core.metadata.state import STATE_PROPERTY, OffsetRange, QueueState
from queue_tables.core.read.row_source import AppendSource, RowSource
from queue_tables.core.read.scan import AppendScan
from queue_tables.core.write.placer import Placer
from queue_tables.core.write.staged import Staged
from queue_tables.core.write.staging import Stager
from queue_tables.format.snapshot import Snapshot
from queue_tables.maintenance.append_merger import AppendMerger


class AppendKind(TableKind):
    """A table without a primary key. Its offsets number the rows of its data files."""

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
