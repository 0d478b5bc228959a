"""Flink SQL and Spark SQL read our tables in batch, through Paimon's own connectors.

They answer many queries from our manifests alone, so each answer is compared with one computed from the rows.
"""

from collections import Counter
from datetime import date, time

import pyarrow as pa
import pytest

from tests.interop.samples import EVENT, EVERY_TYPE, NAN, events, exactly, rows_of
from tests.support.paimon_engines import Flink, on_paimon_spark

BUCKETED_SCANS = {
    "spark.paimon.scan.preserve-data-grouping": "true",
    "spark.sql.sources.v2.bucketing.enabled": "true",
    "spark.sql.autoBroadcastJoinThreshold": "-1",
}
both_kinds = pytest.mark.parametrize(
    "key", [{"bucket_key": "id"}, {"primary_key": "id"}], ids=["append", "keyed"]
)


def answer(engine, warehouse, query):
    """The one value that the query gives."""
    [row] = engine.sql(warehouse, query)
    [value] = row.values()
    return value


@both_kinds
def test_every_type_keeps_its_nulls_and_extremes(sql_engine, catalog, key):
    # Spark 4.0 has no type for a time of day, and Flink drops its milliseconds.
    types = {name: sample for name, sample in EVERY_TYPE.items() if name != "time"}
    if isinstance(sql_engine, Flink):
        types["time"] = pa.time32("ms"), [time(0), time(23, 59, 59)]
    schema = pa.schema({"id": pa.int64()} | {name: kind for name, (kind, _) in types.items()})
    rows = [
        {"id": n} | {name: values[n] if n < len(values) else None for name, (_, values) in types.items()}
        for n in range(8)
    ]
    catalog.create_table("samples", schema, buckets=2, **key).write(rows)

    found = sql_engine.sql(catalog.location, "SELECT * FROM samples")

    # PySpark gives this column's smallest value with two zeros more, so it is compared as a number.
    assert {row["id"]: row.pop("decimal38") for row in found} == {
        row["id"]: row.pop("decimal38") for row in rows
    }
    assert exactly(found) == exactly(rows)


def test_an_append_table_is_read_through_its_history(sql_engine, catalog, warehouse):
    table = catalog.create_table("events", EVENT, buckets=2, bucket_key="id", partition_by="user")
    table.write(events(0, 20))
    table.create_tag("2025-03-31 14")
    table.write(events(20, 30))
    table.rollback("2025-03-31 14")
    table.write(events(30, 40))
    table.compact(full=True)
    table.rescale(3)
    table.add_column("score", int)
    table.write([row | {"score": row["id"] * 2} for row in events(40, 50)])
    table.drop_partition({"user": "user-3"})
    table.expire_snapshots(retain=1)
    rows = rows_of(table.read())

    assert exactly(sql_engine.sql(warehouse, "SELECT * FROM events")) == exactly(rows)
    assert answer(sql_engine, warehouse, "SELECT count(*) FROM events") == len(rows) == 34
    assert answer(sql_engine, warehouse, "SELECT min(score) FROM events") == 80
    assert answer(sql_engine, warehouse, "SELECT max(id) FROM events") == 49
    assert answer(sql_engine, warehouse, "SELECT count(*) FROM events WHERE id IN (1, 2, 21, 41, 42)") == 4
    counts = sql_engine.sql(warehouse, "SELECT `user`, count(*) AS n FROM events GROUP BY `user`")
    assert {row["user"]: row["n"] for row in counts} == Counter(row["user"] for row in rows)
    is_flink = isinstance(sql_engine, Flink)
    as_of = "/*+ OPTIONS('scan.tag-name'='2025-03-31 14') */" if is_flink else "VERSION AS OF '2025-03-31 14'"
    assert exactly(sql_engine.sql(warehouse, f"SELECT id, `user` FROM events {as_of}")) == exactly(
        events(0, 20)
    )


@pytest.mark.parametrize(
    "layout",
    [{"buckets": 2}, {"buckets": -1}, {"buckets": 2, "options": {"changelog-producer": "lookup"}}],
    ids=["fixed", "dynamic", "lookup"],
)
def test_a_keyed_table_is_read_before_and_after_compaction(sql_engine, catalog, warehouse, layout):
    table = catalog.create_table("scores", {"id": int, "score": int}, primary_key="id", **layout)
    table.write([{"id": n, "score": 100} for n in range(10)])
    table.write([{"id": n, "score": n} for n in range(10)])
    table.delete([{"id": 0}, {"id": 9}])
    rows = [{"id": n, "score": n} for n in range(1, 9)]

    for _ in range(2):
        assert exactly(sql_engine.sql(warehouse, "SELECT * FROM scores")) == exactly(rows)
        assert answer(sql_engine, warehouse, "SELECT count(*) FROM scores") == 8
        assert answer(sql_engine, warehouse, "SELECT max(score) FROM scores") == 8
        assert sql_engine.sql(warehouse, "SELECT id FROM scores WHERE score = 100") == []
        table.compact(full=True)


def test_an_append_table_joins_a_keyed_one(sql_engine, catalog, warehouse):
    catalog.create_table("events", EVENT, buckets=3, bucket_key="user").write(events(0, 21))
    users = catalog.create_table("users", {"user": str, "team": int}, buckets=3, primary_key="user")
    users.write([{"user": f"user-{n}", "team": 0} for n in range(6)])
    users.write([{"user": f"user-{n}", "team": n} for n in range(6)])
    query = "SELECT id, team FROM events JOIN users ON events.`user` = users.`user`"

    joined = sql_engine.sql(warehouse, query, settings=BUCKETED_SCANS)

    assert exactly(joined) == exactly({"id": n, "team": n % 7} for n in range(21) if n % 7 < 6)


@pytest.mark.parametrize("is_merged", [False, True], ids=["as written", "merged"])
def test_a_nan_hides_no_value_from_min_max_or_top_n(sql_engine, catalog, is_merged):
    columns = {"id": int, "x": float, "day": date}
    table = catalog.create_table("readings", columns, bucket_key="id", partition_by="day")
    for day, values in (1, [-100.0, NAN]), (1, [100.0, None]), (2, [5.0, 6.0]):
        table.write([{"id": day, "x": x, "day": date(2025, 1, day)} for x in values])
    if is_merged:
        table.compact(full=True)

    # With a sum beside it, the engine has to read the rows. Engines differ in where they sort a NaN.
    for function in "min", "max":
        [by_rows] = sql_engine.sql(catalog.location, f"SELECT {function}(x) AS x, sum(id) FROM readings")
        by_bounds = answer(sql_engine, catalog.location, f"SELECT {function}(x) FROM readings")
        assert repr(by_bounds) == repr(by_rows["x"])
        assert by_bounds not in (5.0, 6.0)
    assert (
        answer(sql_engine, catalog.location, "SELECT x FROM readings ORDER BY x NULLS LAST LIMIT 1") == -100
    )
    assert answer(sql_engine, catalog.location, "SELECT x FROM readings WHERE x < 0") == -100


@on_paimon_spark
@pytest.mark.parametrize(("before", "after"), [(2, 3), (4, 2)])
@pytest.mark.parametrize(
    ("key", "settings"),
    [({"bucket_key": "id"}, {}), ({"primary_key": "id"}, BUCKETED_SCANS)],
    ids=["append", "keyed"],
)
def test_spark_groups_and_joins_rightly_after_a_rescale(paimon_spark, catalog, key, settings, before, after):
    rows = [{"id": n} for n in range(12)]
    catalog.create_table("other", {"id": int}, buckets=before, **key).write(rows)
    table = catalog.create_table("rescaled", {"id": int}, buckets=before, **key)
    table.write(rows)
    table.rescale(after)
    table.write(rows if after < before else rows[:1])
    counts = Counter(table.read()["id"].to_pylist())

    for source in "rescaled", "rescaled JOIN other USING (id)":
        query = f"SELECT id, count(*) AS n FROM {source} GROUP BY id"
        groups = paimon_spark.sql(catalog.location, query, settings=settings)
        assert sorted((row["id"], row["n"]) for row in groups) == sorted(counts.items())


@on_paimon_spark
def test_sparks_bucketed_scan_of_a_rescaled_append_table_is_right_once_it_is_rewritten(paimon_spark, catalog):
    table = catalog.create_table("rescaled", {"id": int}, buckets=4, bucket_key="id")
    table.write([{"id": n} for n in range(12)])
    table.rescale(2)
    table.write([{"id": n} for n in range(12)])

    table.write(table.read(), overwrite=True)

    query = "SELECT count(*) AS n FROM rescaled GROUP BY id"
    assert paimon_spark.sql(catalog.location, query, settings=BUCKETED_SCANS) == [{"n": 2}] * 12
