"""We read and consume the tables that Flink SQL and Spark SQL create with their default options."""

import pytest

from consumers import Consumer
from queue_tables import UnsupportedFeatureError
from tests.interop.samples import exactly, rows_of
from tests.support.paimon_engines import Flink


def create(engine, catalog, options):
    clause = "WITH" if isinstance(engine, Flink) else "TBLPROPERTIES"
    listed = ", ".join(f"'{name}'='{value}'" for name, value in options.items())
    statement = "CREATE TABLE theirs (id BIGINT, name STRING)" + (f" {clause} ({listed})" if listed else "")
    engine.sql(catalog.location, statement, "INSERT INTO theirs VALUES (1, 'a'), (2, 'b')")
    return catalog.table("theirs")


async def consume(table):
    async with Consumer(table, consumer_id="ours", follow=False) as consumer:
        return sorted([(record.value["id"], record.kind, record.value["name"]) async for record in consumer])


async def test_a_keyed_table_is_consumed_through_updates_deletes_and_compaction(sql_engine, catalog):
    table = create(sql_engine, catalog, {"primary-key": "id"})
    assert await consume(table) == [(1, "+I", "a"), (2, "+I", "b")]

    sql_engine.sql(
        catalog.location,
        "INSERT INTO theirs VALUES (2, 'c'), (3, 'd')",
        "DELETE FROM theirs WHERE id = 1",
        "CALL sys.compact(`table` => 'default.theirs')",
    )

    assert await consume(table) == [(1, "-D", "a"), (2, "+I", "c"), (3, "+I", "d")]
    table.write([{"id": 3, "name": "ours"}, {"id": 4, "name": "ours"}])
    rows = [{"id": 2, "name": "c"}, {"id": 3, "name": "ours"}, {"id": 4, "name": "ours"}]
    assert exactly(rows_of(table.read())) == exactly(rows)
    assert exactly(sql_engine.sql(catalog.location, "SELECT * FROM theirs")) == exactly(rows)


async def test_an_append_table_with_buckets_is_consumed_once(sql_engine, catalog):
    table = create(sql_engine, catalog, {"bucket": 2, "bucket-key": "id"})
    assert await consume(table) == [(1, "+I", "a"), (2, "+I", "b")]

    table.write({"id": 3, "name": "ours"})
    sql_engine.sql(catalog.location, "INSERT INTO theirs VALUES (4, 'c'), (5, 'd')")

    assert await consume(table) == [(3, "+I", "ours"), (4, "+I", "c"), (5, "+I", "d")]


async def test_an_append_table_without_buckets_is_read_but_has_no_order_to_consume(sql_engine, catalog):
    table = create(sql_engine, catalog, {})

    assert exactly(rows_of(table.read())) == exactly([{"id": 1, "name": "a"}, {"id": 2, "name": "b"}])
    with pytest.raises(UnsupportedFeatureError, match="bucket"):
        await consume(table)
