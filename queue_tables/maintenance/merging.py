"""Running a table's merges: in bounded steps in this process, or as a job that many processes share."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import (
    AggregateError,
    CorruptFileError,
    MergeConflictError,
    MissingFileError,
    QueueTablesError,
)
from queue_tables.format.manifest import DataFile
from queue_tables.runtime import CPU_WIDTH

TASK_BYTES, TASK_FILES = 32 * 2**20, 256
_STEP_BYTES, _STEP_FILES = 512 * 2**20, 4000
_THREADS_ABOVE_FILE_BYTES = 256 * 2**10
_RELEASE_ABOVE_BYTES = 12 * 2**20

_logger = logging.getLogger("queue_tables")


class MergeTask(NamedTuple):
    """The plans that one process rewrites in one go, and the size of their inputs. It can be pickled."""

    plans: list[Any]
    size_bytes: int = 0
    files: int = 0


class Rewritten(NamedTuple):
    """A merge whose files are written and not yet committed. It can be pickled."""

    inputs: Sequence[DataFile]
    result: Any


MergeTaskResult = list[Rewritten]


class Merging:
    """The merges of one table, of either kind."""

    def __init__(self, store: TableStore) -> None:
        self._store, self._merger = store, store.kind.merger()
        # By file name. Plans go around these, so that small files do not pile up behind them.
        self.unreadable: dict[str, QueueTablesError] = {}
        self._planned_for = store.definition

    def plan(self, live: LiveFiles, *, full: bool) -> Sequence[Any]:
        if self._planned_for is not self._store.definition:  # a column may have been widened
            self._planned_for, self.unreadable = self._store.definition, {}
        if plans := self._merger.plan(live, full=full, left_alone=self.unreadable):
            self._store.require_offsets(self._store.latest()[1])
        return plans

    def planner_of_backlog(self, *, full: bool) -> Callable[[], list[Any]]:
        """Gives a function that plans only for the rows that are there now, so that writers cannot prolong it."""
        state = self._store.latest()[1]
        self.unreadable.clear()  # they may have been restored
        return lambda: [
            plan
            for plan in self.plan(self._store.latest_snapshot_files(), full=full)
            if self._merger.predates(plan, state)
        ]

    def step(self, plans: Sequence[Any], on_progress: Callable[[], None]) -> int:
        """Merge one step's worth, the most crowded first. Returns the number of files merged."""
        by_crowding = sorted(plans, key=lambda plan: -len(self._merger.inputs(plan)))
        task = self._tasks(by_crowding, _STEP_BYTES, _STEP_FILES)[0]
        # Small files are mostly work for Python, so more threads would only take the GIL from the writers.
        width = CPU_WIDTH if task.size_bytes > task.files * _THREADS_ABOVE_FILE_BYTES else 1
        with suppress(MergeConflictError):  # someone else did the work, and the next plan will show it
            return self._commit(
                self._rewrite_all(task, partial(self._rewrite_if_readable, on_progress), width)
            )
        return 0

    def plan_job(self, *, full: bool) -> list[MergeTask]:
        store = self._store
        store.schemas.refresh().check_writable()
        store.require_offsets(store.latest()[1])
        return self._tasks(
            self._merger.plan(store.latest_snapshot_files(), full=full), TASK_BYTES, TASK_FILES
        )

    def run_task(self, task: MergeTask) -> MergeTaskResult:
        def rewrite_if_live(plan: Any) -> Any:
            with suppress(MergeConflictError):
                return self._merger.rewrite(plan, lambda: None)
            return None

        self._store.schemas.refresh()
        return self._rewrite_all(task, rewrite_if_live, width=1)

    def commit_job(self, results: Sequence[MergeTaskResult]) -> int:
        """Commit the merges whose inputs are all still live, so that a writer's small merge cannot undo the job."""
        live = {file.name for file in self._store.latest_snapshot_files()}
        kept: list[Rewritten] = []
        overtaken: list[Rewritten] = []
        for one in (one for result in results for one in result):
            (kept if all(file.name in live for file in one.inputs) else overtaken).append(one)
        self._merger.discard([one.result for one in overtaken])
        if files := self._commit(kept):
            self._store.snapshots.hint_at_head()
        return files

    def _tasks(self, plans: Iterable[Any], max_bytes: int, max_files: int) -> list[MergeTask]:
        """Each task takes plans, in order, until it has reached one of the limits."""
        tasks: list[MergeTask] = []
        for plan in plans:
            is_full = not tasks or tasks[-1].size_bytes >= max_bytes or tasks[-1].files >= max_files
            task, inputs = MergeTask([]) if is_full else tasks.pop(), self._merger.inputs(plan)
            task.plans.append(plan)
            tasks.append(MergeTask(task.plans, task.size_bytes + _size_of(inputs), task.files + len(inputs)))
        return tasks

    def _rewrite_all(self, task: MergeTask, rewrite: Callable[[Any], Any], width: int) -> list[Rewritten]:
        """`rewrite` gives None for a plan that it leaves out. If it raises, no new file is left."""
        done: dict[int, Rewritten] = {}

        def rewrite_one(index: int) -> None:
            inputs = self._merger.inputs(task.plans[index])
            if result := rewrite(task.plans[index]):
                done[index] = Rewritten(inputs, result)
            if _size_of(inputs) > _RELEASE_ABOVE_BYTES:
                pa.default_memory_pool().release_unused()  # Arrow would keep it for this thread

        try:
            self._store.runtime.map(rewrite_one, range(len(task.plans)), width)
        except BaseException:
            self._merger.discard([one.result for one in done.values()])
            raise
        return [done[index] for index in sorted(done)]

    def _rewrite_if_readable(self, on_progress: Callable[[], None], plan: Any) -> Any:
        names = [file.name for file in self._merger.inputs(plan)]
        try:
            return self._merger.rewrite(plan, on_progress)
        except AggregateError as error:
            self.unreadable.update(dict.fromkeys(names, error))
            _logger.warning("Merging in %s goes on without some files: %s", self._store.name, error)
        except (CorruptFileError, MissingFileError) as error:
            if (name := next(filter(error.path.endswith, names), None)) is None:
                raise
            self.unreadable[name] = error
            _logger.warning("Merging in %s goes on without one file: %s", self._store.name, error)
        return None

    def _commit(self, merges: Sequence[Rewritten]) -> int:
        if merges:
            self._merger.commit([one.result for one in merges])
        return sum(len(one.inputs) for one in merges)


def _size_of(files: Iterable[DataFile]) -> int:
    return sum(file.size_bytes for file in files)
