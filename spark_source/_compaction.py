"""Merging a table's files as a Spark job: planned on the driver, rewritten on the executors, committed once."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from queue_tables import Table
from queue_tables.core.kind import Merger
from queue_tables.engine import MergeConflictError, TableStore, store_of
from queue_tables.format.manifest import DataFile
from spark_source._executors import run_tasks
from spark_source._handle import TableHandle

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_TASK_BYTES = 32 * 2**20
_TASK_FILES = 256


class _Rewritten(NamedTuple):
    inputs: Sequence[DataFile]
    result: Any


def compact(spark: "SparkSession", table: Table, *, full: bool = False) -> int:
    """Merge files as `Table.compact` does, but on the executors and with one commit. Returns how many.

    Writers may go on meanwhile. Files that one of them merges first are left to it.
    """
    store = store_of(table)
    store.schemas.refresh()
    store.require_offsets(store.latest()[1])
    merger = store.kind.merger()
    tasks = _tasks(merger, merger.plan(store.latest_files(), full=full))
    parts = run_tasks(spark, partial(_rewrite_all, TableHandle.of(table)), tasks)
    return _commit_those_still_live(store, merger, [one for part in parts for one in part])


def _tasks(merger: Merger, plans: Sequence[Any]) -> list[list[Any]]:
    tasks: list[list[Any]] = []
    size_bytes = files = 0
    for plan in plans:
        if not tasks or size_bytes >= _TASK_BYTES or files >= _TASK_FILES:
            tasks.append([])
            size_bytes = files = 0
        tasks[-1].append(plan)
        inputs = merger.inputs(plan)
        size_bytes, files = size_bytes + sum(file.size_bytes for file in inputs), files + len(inputs)
    return tasks


def _rewrite_all(handle: TableHandle, plans: list[Any]) -> list[_Rewritten]:
    handle.store.schemas.refresh()
    merger, done = handle.store.kind.merger(), []
    try:
        for plan in plans:
            with suppress(MergeConflictError):
                done.append(_Rewritten(merger.inputs(plan), merger.rewrite(plan, lambda: None)))
    except BaseException:
        merger.discard([one.result for one in done])
        raise
    return done


def _commit_those_still_live(store: TableStore, merger: Merger, done: list[_Rewritten]) -> int:
    """One small merge by a writer must not undo the whole job."""
    live = {file.name for file in store.latest_files()}
    kept: list[_Rewritten] = []
    overtaken: list[_Rewritten] = []
    for one in done:
        (kept if all(file.name in live for file in one.inputs) else overtaken).append(one)
    merger.discard([one.result for one in overtaken])
    if kept:
        merger.commit([one.result for one in kept])
        store.snapshots.hint_at_head()
    return sum(len(one.inputs) for one in kept)
