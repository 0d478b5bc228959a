"""The tables that a statement reads, each loaded with only the columns and rows that a query needs.

Spark tells a Python source neither, so a query is made twice: over stand-ins, to see what it needs, and then over
loads of just that. Invariant: its filters stay in the query, so a load may give more rows but never fewer.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import NumericType

from queue_tables import Table
from spark_source._handle import TableHandle
from spark_source._source import TableFormat
from spark_source._sql.plans import QueryPlans, ScanNeed


class TableScan:
    """A table with the options of a read. All its views show one load, and so one commit."""

    def __init__(
        self,
        spark: SparkSession,
        plans: QueryPlans,
        table: Table,
        options: Mapping[str, str],
        *,
        is_empty: bool,
    ) -> None:
        self._format = TableFormat(spark, TableHandle.of(table), options)
        self._is_empty = is_empty
        self.is_fixed = is_empty or "snapshot" in options  # so that any two loads agree
        self.number, self.stand_in = plans.stand_in(self._format.schema)
        self.views: dict[str, Sequence[str]] = {}  # each with the columns that it hides

    def show(self, frame: DataFrame) -> None:
        for view, hidden in self.views.items():
            # Replacing the view would drop the rows that are held from it.
            frame.sparkSession.catalog.dropTempView(view)
            (frame.drop(*hidden) if hidden else frame).createTempView(view)

    @cached_property
    def whole(self) -> DataFrame:
        return self.stand_in if self._is_empty else self._format.load(self._format.schema.names, [None])

    def narrowed(self, needs: Sequence[ScanNeed]) -> DataFrame:
        """What any of these scans needs. The other columns are null, so that the query's text still fits."""
        if self._is_empty or not needs:
            return self.whole
        schema, used = self._format.schema, {name for need in needs for name in need.columns}
        # The optimizer drops a column from `count(column)` and the like if it is never null.
        names = [one.name for one in schema if one.name in used or not one.nullable]
        if not names:  # a cheap one, to count the rows by
            names = [min(schema, key=lambda one: not isinstance(one.dataType, NumericType)).name]
        frame = self._format.load(names, [need.condition for need in needs])
        if len(names) == len(schema):
            return frame
        # Spark optimizes this to a projection.
        return self.stand_in.limit(0).unionByName(frame, allowMissingColumns=True)
