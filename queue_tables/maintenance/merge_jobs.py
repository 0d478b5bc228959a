"""Merging a table's files as a job: planned in one process, rewritten in many, and committed once."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from queue_tables.core.kind import Merger
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import MergeConflictError
from queue_tables.format.manifest import DataFile

TASK_BYTES = 32 * 2**20
TASK_FILES = 256


class MergeTask(NamedTuple):
    """The merges that one process does in one go. It can be pickled."""

    plans: list[Any]


class MergeTaskResult(NamedTuple):
    """A task's finished merges, each as its input files and the merger's result. It can be pickled."""

    merges: list[tuple[Sequence[DataFile], Any]]


def group_into_tasks(merger: Merger, plans: Sequence[Any], max_bytes: int, max_files: int) -> list[MergeTask]:
    """Each task takes plans, in order, until it has reached one of the limits."""
    tasks: list[MergeTask] = []
    size_bytes = files = 0
    for plan in plans:
        if not tasks or size_bytes >= max_bytes or files >= max_files:
            tasks.append(MergeTask([]))
            size_bytes = files = 0
        tasks[-1].plans.append(plan)
        inputs = merger.inputs(plan)
        size_bytes, files = size_bytes + sum(file.size_bytes for file in inputs), files + len(inputs)
    return tasks


def plan_job(store: TableStore, merger: Merger, *, full: bool) -> list[MergeTask]:
    store.schemas.refresh()
    store.require_offsets(store.latest()[1])
    return group_into_tasks(merger, merger.plan(store.latest_files(), full=full), TASK_BYTES, TASK_FILES)


def run_task(store: TableStore, merger: Merger, task: MergeTask) -> MergeTaskResult:
    store.schemas.refresh()
    done = []
    try:
        for plan in task.plans:
            with suppress(MergeConflictError):
                done.append((merger.inputs(plan), merger.rewrite(plan, lambda: None)))
    except BaseException:
        merger.discard([result for _, result in done])
        raise
    return MergeTaskResult(done)


def commit_job(store: TableStore, merger: Merger, results: Sequence[MergeTaskResult]) -> int:
    """Commit the merges whose inputs are all still live, so that a writer's small merge cannot undo the job."""
    live = {file.name for file in store.latest_files()}
    kept, overtaken, files = [], [], 0
    for inputs, result in (merge for task in results for merge in task.merges):
        if all(file.name in live for file in inputs):
            kept.append(result)
            files += len(inputs)
        else:
            overtaken.append(result)
    merger.discard(overtaken)
    if kept:
        merger.commit(kept)
        store.snapshots.hint_at_head()
    return files
