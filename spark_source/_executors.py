"""Running our functions on Spark's executors, under Spark Connect too."""

import gc
import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, TypeVar

import pyarrow as pa

from queue_tables import MissingDependencyError
from spark_source._noise import without_pandas_warning
from spark_source._spark_internals import is_reused_worker

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.types import StructType

T = TypeVar("T")
R = TypeVar("R")
Batches = Iterator[pa.RecordBatch]


@cache
def settle_worker() -> None:
    """Exempt a worker's imports from garbage collection, which Spark runs after each task at a high cost."""
    if is_reused_worker():
        gc.collect()
        gc.freeze()


def map_batches(
    frame: "DataFrame", function: Callable[[Batches], Batches], schema: "StructType"
) -> "DataFrame":
    """`mapInArrow`, for any column names."""
    names = frame.columns

    def with_names(batches: Batches) -> Batches:
        settle_worker()
        return function(batch.rename_columns(names) for batch in batches)

    plain = frame.toDF(*(f"_{index}" for index in range(len(names))))  # PySpark trips over dots
    try:
        with without_pandas_warning():
            return plain.mapInArrow(with_names, schema)
    except ImportError as error:  # PySpark asks for pandas here, though it uses none
        raise MissingDependencyError.for_extra("Running a job on Spark", "spark", error) from error


def reduce_tasks(frame: "DataFrame", function: Callable[[Batches], R]) -> list[R]:
    """The function's result for each of the frame's partitions, in their order."""
    from pyspark.sql.types import BinaryType, StructType  # PySpark is optional

    def run(batches: Batches) -> Batches:
        yield pa.record_batch({"result": pa.array([pickle.dumps(function(batches))], pa.binary())})

    results = map_batches(frame, run, StructType().add("result", BinaryType())).collect()
    return [pickle.loads(result) for (result,) in results]


def run_tasks(spark: "SparkSession", function: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
    """The function's result for each task, in order."""

    def run(batches: Batches) -> list[R]:
        return [function(tasks[index]) for batch in batches for index in batch["id"].to_pylist()]

    parts = reduce_tasks(spark.range(len(tasks), numPartitions=len(tasks)), run) if tasks else []
    return [result for part in parts for result in part]
