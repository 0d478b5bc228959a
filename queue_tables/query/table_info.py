"""What a table tells about itself."""

from collections.abc import Mapping
from datetime import datetime
from types import MappingProxyType

import pyarrow as pa

from queue_tables.core.metadata.table_store import TableStore
from queue_tables.query import system_tables
from queue_tables.times import to_datetime


class TableInfo:
    """The part of `Table` that changes nothing and reads no rows."""

    _store: TableStore

    @property
    def name(self) -> str:
        """The name with its database, such as `default.orders`."""
        return self._store.name

    @property
    def location(self) -> str:
        """The table's folder or `s3://` address."""
        return self._store.storage.location

    @property
    def schema(self) -> pa.Schema:
        return self._store.schemas.refresh().visible

    @property
    def buckets(self) -> int:
        """-1 for dynamic buckets."""
        return self._store.schemas.refresh().options.buckets

    @property
    def bucket_key(self) -> tuple[str, ...]:
        """The columns that decide a row's bucket: none for a keyless table, `key` for a Kafka-shaped one."""
        options = self._store.definition.options
        return {"keyless": (), "kafka": ("key",)}.get(options.routing, self._store.definition.bucket_key)

    @property
    def primary_key(self) -> tuple[str, ...]:
        return self._store.definition.schema.primary_keys

    @property
    def partition_by(self) -> tuple[str, ...]:
        return self._store.definition.schema.partition_keys

    @property
    def event_time(self) -> str | None:
        return self._store.definition.options.event_time

    @property
    def options(self) -> Mapping[str, str]:
        return MappingProxyType(self._store.schemas.refresh().schema.options)

    def watermark(self) -> datetime | None:
        """The event time up to which the table is taken to be complete."""
        return to_datetime(self._store.snapshots.refresh().watermark)

    def late_rows(self) -> int:
        """How many rows have ever been committed with an event time before the table's watermark."""
        return self._store.latest()[1].late_rows

    def snapshots(self) -> pa.Table:
        """The snapshots that have not expired. `late_rows` counts from the table's beginning."""
        return system_tables.snapshots(self._store)

    def files(self) -> pa.Table:
        """The live data files."""
        return system_tables.files(self._store)

    def offsets(self) -> pa.Table:
        """The first offset and the next one, for each bucket that has had a row."""
        return system_tables.offsets(self._store)

    def consumers(self) -> pa.Table:
        """Each consumer ID: how far behind it is, and what it holds back."""
        return system_tables.consumers(self._store)

    def lag(self) -> pa.Table:
        """Each consumer ID's committed offset in each bucket, and how far behind that is."""
        return system_tables.lag(self._store)

    def producers(self) -> pa.Table:
        """The named producers, transforms and Spark queries, and what each last committed."""
        return system_tables.producers(self._store)

    def tags(self) -> pa.Table:
        """The tags, by their snapshots' order."""
        return system_tables.tags(self._store)

    def partitions(self) -> pa.Table:
        """The partitions that have rows. `values` is what `drop_partition` takes."""
        return system_tables.partitions(self._store)

    def schemas(self) -> pa.Table:
        """Every version of the columns and options."""
        return system_tables.schemas(self._store)
