"""A join with a primary-key table that never scans it.

Invariant: rows are first sent to the task for their key's bucket, so each bucket is loaded by one task only.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Literal

import pyarrow as pa

from queue_tables import Table
from queue_tables.engine import ScanSpec, TableReader, store_of
from spark_source._destination import check_joinable
from spark_source._executors import Batches, map_batches
from spark_source._handle import TableHandle
from spark_source._spark_internals import arrow_schema

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

How = Literal["left", "inner"]

_SLOT = "_queue_tables_slot"


def lookup_join(
    frame: "DataFrame",
    table: Table,
    on: str | Iterable[str] | Mapping[str, str] | None = None,
    *,
    columns: Iterable[str] | None = None,
    how: How = "left",
) -> "DataFrame":
    """`Table.lookup_join` for a batch or streaming DataFrame. Each row meets the latest commit, with no state.

    Unless the table has a single bucket, this shuffles the rows.
    """
    from pyspark.sql.types import IntegerType, StructField, StructType  # PySpark is optional

    from spark_source._types import spark_schema

    definition = TableReader(store_of(table)).latest_definition()
    on = on if on is None or isinstance(on, str | Mapping) else list(on)
    left, keys = arrow_schema(frame.schema), definition.schema.primary_keys
    # Joining no rows checks the arguments, and tells the columns.
    joined = table.lookup_join(pa.Table.from_batches([], left), on, columns=columns, how=how).schema
    if on is None or isinstance(on, Mapping):
        probes = [(on or {}).get(key, key) for key in keys]
    else:
        probes = [on] if isinstance(on, str) else on
    for probe, key in zip(probes, keys, strict=True):
        check_joinable(left.field(probe), definition.visible.field(key))
    added = spark_schema(list(joined)[len(left) :])
    schema = StructType([*frame.schema, *added])
    handle, spec = TableHandle.of(table), ScanSpec(definition.schema.id, added.names)
    result = arrow_schema(schema)

    def with_columns(batches: Batches) -> Batches:
        for rows in handle.reader.lookup_join(spec, probes).joined(batches, how):
            yield from rows.rename_columns(result.names).cast(result).to_batches()

    # 0 stands for a number of buckets that has no bound.
    buckets = 0 if definition.is_dynamic or definition.schema.partition_keys else definition.options.buckets
    if buckets == 1:
        return map_batches(frame, with_columns, schema)
    tasks = int(frame.sparkSession.conf.get("spark.sql.shuffle.partitions") or 1)
    tasks = min(tasks, buckets or tasks)
    slotted = map_batches(
        frame,
        lambda batches: handle.reader.lookup_join(spec, probes).with_slots(batches, _SLOT, tasks),
        StructType([*frame.schema, StructField(_SLOT, IntegerType())]),
    )
    return map_batches(slotted.repartitionById(tasks, _SLOT).drop(_SLOT), with_columns, schema)
