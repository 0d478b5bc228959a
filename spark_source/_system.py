"""Reading a system table, such as a table's snapshots. It is small, so the driver makes it."""

from collections.abc import Iterator

import pyarrow as pa
from pyspark.sql.datasource import DataSourceReader, InputPartition
from pyspark.sql.types import StructType

from queue_tables.engine import arguments
from spark_source._handle import TableHandle
from spark_source._spark_internals import arrow_schema
from spark_source._types import check_same_types, spark_batches


def system_table(handle: TableHandle, name: str) -> pa.Table:
    return getattr(handle.table, name)()


class SystemReader(DataSourceReader):
    """The source of a DataFrame of one system table."""

    def __init__(self, handle: TableHandle, name: str, schema: StructType) -> None:
        self._handle, self._name, self._schema = handle, name, schema

    def partitions(self) -> list[InputPartition]:
        rows = system_table(self._handle, self._name)
        rows = rows.select(arguments.checked_columns("schema", self._schema.names, rows.column_names))
        check_same_types(self._schema, rows.schema)
        return [InputPartition(rows)]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        return spark_batches([partition.value], arrow_schema(self._schema))
