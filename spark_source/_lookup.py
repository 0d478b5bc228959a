"""A join with a primary-key table that never scans it.

Invariant: rows are first sent to the task for their key's bucket, so each bucket is loaded by one task only.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import pyarrow as pa

from queue_tables import Table
from queue_tables.core.write.staging import gathered
from queue_tables.engine import array_of, store_of
from queue_tables.format.evolution import project, stored_names
from queue_tables.keyed.locator import Locator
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

    definition = store_of(table).schemas.refresh()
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
    join = _Join(TableHandle.of(table), definition.schema.id, probes, added.names, how, arrow_schema(schema))
    buckets = 0 if definition.is_dynamic or definition.schema.partition_keys else definition.options.buckets
    if buckets != 1:
        tasks = int(frame.sparkSession.conf.get("spark.sql.shuffle.partitions") or 1)
        tasks = min(tasks, buckets or tasks)
        slotted = StructType([*frame.schema, StructField(_SLOT, IntegerType())])
        frame = map_batches(frame, lambda batches: join.with_slots(batches, tasks), slotted)
        frame = frame.repartitionById(tasks, _SLOT).drop(_SLOT)
    return map_batches(frame, join.joined, schema)


@dataclass(frozen=True)
class _Join:
    handle: TableHandle
    schema_id: int  # the one that `names` are from
    probes: Sequence[str]
    names: Sequence[str]
    how: How
    result: pa.Schema

    def with_slots(self, batches: Batches, count: int) -> Batches:
        store = self.handle.store
        keys = store.schemas.refresh().schema.primary_keys
        locator = Locator(store.frozen())
        for batch in batches:
            slots = locator.slots(pa.table(batch.select(self.probes).columns, names=keys), count)
            yield batch.append_column(_SLOT, array_of(slots, pa.int32()))

    def joined(self, batches: Batches) -> Batches:
        """Keys are found under the latest schema, which has today's number of buckets."""
        schemas = self.handle.store.schemas
        for rows in gathered(pa.Table.from_batches([batch]) for batch in batches):
            planned, latest = schemas.get(self.schema_id), schemas.refresh().schema
            wanted = stored_names(latest, planned, self.names)
            aliases = {name: f"{_SLOT}_{index}" for index, name in enumerate(rows.column_names)}
            found = self.handle.table.lookup_join(
                rows.rename_columns(aliases),
                [aliases[name] for name in self.probes],
                columns=wanted,
                how=self.how,
            )
            right = project(found.select(wanted), latest, planned, self.names)
            both = pa.table([*found.columns[: rows.num_columns], *right.columns], names=self.result.names)
            yield from both.cast(self.result).to_batches()
