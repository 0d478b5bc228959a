"""Merging files in three steps, the same for both kinds of table: plan, rewrite anywhere, commit."""

from collections.abc import Callable, Container, Sequence

from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.state import QueueState
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format.manifest import DataFile
from queue_tables.keyed import compaction
from queue_tables.maintenance import merge


class AppendMerger:
    def __init__(self, store: TableStore) -> None:
        self._store = store

    def plan(self, live: LiveFiles, *, full: bool, left_alone: Container[str] = ()) -> Sequence[merge.Run]:
        return merge.plan_merges(live, self._store.definition.options, full=full, left_alone=left_alone)

    def inputs(self, plan: merge.Run) -> Sequence[DataFile]:
        return plan

    def predates(self, plan: merge.Run, state: QueueState) -> bool:
        return plan[1].start < state.range_of(plan[1].bucket_id).end

    def rewrite(self, plan: merge.Run, on_progress: Callable[[], None]) -> merge.Merge:
        return merge.rewrite(self._store, plan, on_progress)

    def commit(self, results: Sequence[merge.Merge]) -> None:
        merge.commit_merges(self._store, results)

    def discard(self, results: Sequence[merge.Merge]) -> None:
        merge.discard_merges(self._store, results)


class KeyedMerger:
    def __init__(self, store: TableStore) -> None:
        self._store = store

    def plan(
        self, live: LiveFiles, *, full: bool, left_alone: Container[str] = ()
    ) -> Sequence[compaction.Plan]:
        return compaction.plan_compactions(self._store, live, full=full, left_alone=left_alone)

    def inputs(self, plan: compaction.Plan) -> Sequence[DataFile]:
        return plan.files

    def predates(self, plan: compaction.Plan, state: QueueState) -> bool:
        sequences, top_level = state.next_sequences(), self._store.definition.options.top_level
        return any(
            file.level < top_level and file.max_sequence < sequences.get(file.bucket_id, 0)
            for file in plan.files
        )

    def rewrite(self, plan: compaction.Plan, on_progress: Callable[[], None]) -> compaction.Compacted:
        return compaction.compact(self._store.frozen(), plan, on_progress)

    def commit(self, results: Sequence[compaction.Compacted]) -> None:
        compaction.commit_compactions(self._store, results)

    def discard(self, results: Sequence[compaction.Compacted]) -> None:
        compaction.discard_compactions(self._store, results)
