"""The `Merger` of primary-key tables."""

from collections.abc import Callable, Container, Sequence

from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.state import QueueState
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format.manifest import DataFile
from queue_tables.keyed import compaction


class KeyedMerger:
    """Merges a primary-key table's sorted runs."""

    def __init__(self, store: TableStore) -> None:
        self._store = store

    def plan(
        self, live: LiveFiles, *, full: bool, left_alone: Container[str] = ()
    ) -> Sequence[compaction.CompactionPlan]:
        return compaction.plan_compactions(self._store, live, full=full, left_alone=left_alone)

    def inputs(self, plan: compaction.CompactionPlan) -> Sequence[DataFile]:
        return plan.files

    def predates(self, plan: compaction.CompactionPlan, state: QueueState) -> bool:
        sequences, top_level = state.next_sequences(), self._store.definition.options.top_level
        return any(
            file.level < top_level and file.max_sequence < sequences.get(file.bucket_id, 0)
            for file in plan.files
        )

    def rewrite(
        self, plan: compaction.CompactionPlan, on_progress: Callable[[], None]
    ) -> compaction.Compacted:
        return compaction.compact(self._store.frozen(), plan, on_progress)

    def commit(self, results: Sequence[compaction.Compacted]) -> None:
        compaction.commit_compactions(self._store, results)

    def discard(self, results: Sequence[compaction.Compacted]) -> None:
        compaction.discard_compactions(self._store, results)
