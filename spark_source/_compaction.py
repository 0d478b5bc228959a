"""Merging a table's files as a Spark job: planned on the driver, rewritten on the executors, committed once."""

from functools import partial
from typing import TYPE_CHECKING

from queue_tables import Table
from queue_tables.engine import MergeTask, MergeTaskResult, maintenance_of
from spark_source._executors import run_tasks
from spark_source._handle import TableHandle

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def compact(spark: "SparkSession", table: Table, *, full: bool = False) -> int:
    """Merge files as `Table.compact` does, but on the executors and with one commit. Returns how many.

    Writers may go on meanwhile. Files that one of them merges first are left to it.
    """
    maintenance = maintenance_of(table)
    tasks = maintenance.plan_merge_job(full=full)
    return maintenance.commit_merge_job(run_tasks(spark, partial(_run_task, TableHandle.of(table)), tasks))


def _run_task(handle: TableHandle, task: MergeTask) -> MergeTaskResult:
    return maintenance_of(handle.table).run_merge_task(task)
