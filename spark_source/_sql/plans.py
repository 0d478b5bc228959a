"""What a query needs of its tables, by Spark's plan. Plans are internal to Spark, and only this module reads them.

A stand-in has a table's columns and no source, and the optimizer knows nothing of its rows. So whatever it proves
of a stand-in holds for the table: the query has the same result without the other columns and rows.
"""

import re
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from py4j.java_gateway import JavaObject  # type: ignore[import-untyped]
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

_MAX_FILTER_DEPTH = 64
_MAX_LISTED_VALUES = 2000  # each takes several calls to the JVM
_CLOCKS = "current_date()", "current_timestamp()", "now()", "localtimestamp()"
_WORD_FOR_A_TIME = re.compile(r"""(?i)(['"]|cast\()\s*(now|today|tomorrow|yesterday)\b""")


class ScanNeed(NamedTuple):
    """What one scan must give: these columns, of the rows that meet a condition in the form of `_filters.py`."""

    columns: set[str]
    condition: list[Any] | None


class QueryPlans:
    """The plans of one statement's queries."""

    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark
        self._jvm: Any = spark._jvm

    def stand_in(self, schema: StructType) -> tuple[int, DataFrame]:
        """An empty DataFrame, and the number by which `needs` calls it."""
        session = self._spark._jsparkSession
        rows = self._spark.sparkContext._jsc.emptyRDD()
        frame = session.createDataFrame(rows, session.parseDataType(schema.json()))
        return frame.queryExecution().analyzed().rdd().id(), DataFrame(frame, self._spark)

    def at_one_time(self, frame: DataFrame) -> DataFrame:
        """The query with constants for `current_date()` and the like, which Spark reads anew for each plan."""
        plan = frame._jdf.queryExecution().analyzed()
        if frame.isStreaming or not self._has(plan, "CURRENT_LIKE"):
            return frame
        fixed = plan.transformAllExpressionsWithSubqueries(self._times)
        dataset = self._jvm.org.apache.spark.sql.classic.Dataset
        result = DataFrame(dataset.ofRows(self._spark._jsparkSession, fixed), self._spark)
        # A cache has its own times, so a query that would lose one stays as it is.
        return result if _cached_parts(result) == _cached_parts(frame) else frame

    def needs(self, frame: DataFrame, text: str) -> dict[int, list[ScanNeed]]:
        """Each stand-in's scans. There are none if the query's next plan could need other rows than this one."""
        query = frame._jdf.queryExecution()
        plan = query.analyzed()
        if (
            frame.isStreaming
            or self._has(plan, "CURRENT_LIKE")
            or _WORD_FOR_A_TIME.search(f"{text} {plan.toString()}")
            # The optimizer runs that part itself.
            or (self._has(plan, "LOCAL_RELATION") and not plan.deterministic())
        ):
            return {}
        found = defaultdict(list)
        for leaf, project, where in _scans(query.optimizedPlan()):
            found[leaf.rdd().id()].append(_need(leaf, project, where))
        return found

    @cached_property
    def _times(self) -> Any:
        """From each clock to its value. Scala takes a map wherever it takes a rewriting function."""
        plan = self._spark.sql(f"SELECT {', '.join(_CLOCKS)}")._jdf.queryExecution().analyzed()
        fixed = self._jvm.org.apache.spark.sql.catalyst.optimizer.ComputeCurrentTime.apply(plan)
        times = self._jvm.scala.collection.mutable.HashMap()
        for clock, value in zip(_items(plan.projectList()), _items(fixed.projectList()), strict=True):
            times.update(clock.child(), value.child())
        return times

    def _has(self, plan: Any, pattern: str) -> bool:
        return bool(plan.containsPattern(self._patterns.withName(pattern)))

    @cached_property
    def _patterns(self) -> Any:
        return getattr(self._jvm, "org.apache.spark.sql.catalyst.trees.TreePattern")


def _cached_parts(frame: DataFrame) -> int:
    return str(frame._jdf.queryExecution().withCachedData().toString()).count("InMemoryRelation")


def _scans(plan: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each leaf that may be a stand-in, with the projection and the filter directly above it, or None."""
    waiting = [(plan, None, None)]
    while waiting:
        node, project, where = waiting.pop()
        if (kind := node.nodeName()) == "LogicalRDD":
            yield node, project, where
            continue
        if kind == "Filter":
            above = project if where is None else None, node
        else:
            above = node if kind == "Project" else None, None
        waiting += [(child, *above) for child in _items(node.children())]
        waiting += [(subquery, None, None) for subquery in _items(node.subqueries())]


def _need(leaf: Any, project: Any, where: Any) -> ScanNeed:
    """A reference has its column's name in the case in which the query wrote it, so columns go by their ids."""
    names = {column.exprId().id(): column.name() for column in _items(leaf.output())}
    used = set(names)
    if project is not None:
        lists = (node.references().toSeq() for node in (project, where) if node is not None)
        used = {column.exprId().id() for one in lists for column in _items(one)}
    can_push = where is not None and where.condition().deterministic()
    return ScanNeed(
        {name for number, name in names.items() if number in used},
        _described(where.condition(), names) if can_push else None,
    )


def _described(expression: Any, names: dict[int, str], depth: int = 0) -> list[Any]:
    kind = expression.nodeName()
    if kind == "Literal":
        return _constant(expression.value())
    if kind == "AttributeReference" and (number := expression.exprId().id()) in names:
        return ["Column", names[number]]
    children = expression.children()
    listed = expression.hset().toVector() if kind == "InSet" else None
    if depth == _MAX_FILTER_DEPTH or (children if listed is None else listed).size() > _MAX_LISTED_VALUES:
        return ["Unknown"]
    parts = [_described(child, names, depth + 1) for child in _items(children)]
    return [kind, *parts, *([] if listed is None else map(_constant, _items(listed)))]


def _constant(value: Any) -> list[Any]:
    """Text goes as bytes, since it need not be valid UTF-8. Dates and times are numbers already."""
    if isinstance(value, JavaObject):
        kind = value.getClass().getSimpleName()
        if kind not in ("UTF8String", "Decimal"):
            return ["Unknown"]
        value = value.getBytes() if kind == "UTF8String" else value.toString()
    return ["Literal", b64encode(value).decode() if isinstance(value, bytes | bytearray) else value]


def _items(sequence: Any) -> list[Any]:
    return [sequence.apply(index) for index in range(sequence.size())]
