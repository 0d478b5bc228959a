"""Flink and Spark find tables through our REST catalog, and cannot commit through it."""

import pytest

from tests.support.paimon_engines import on_flink, on_paimon_spark
from tests.support.reference_process import PaimonError

SPARK_CHANGES = [
    "TRUNCATE TABLE {}",
    "INSERT INTO {} VALUES (9, 9)",
    "INSERT OVERWRITE {} VALUES (9, 9)",
    "DELETE FROM {} WHERE id = 1",
    "UPDATE {} SET n = 0",
    "ALTER TABLE {} ADD COLUMN extra INT",
    "CALL sys.rollback(table => '{}', version => '1')",
    "DROP TABLE {}",
]
FLINK_CHANGES = [
    "TRUNCATE TABLE {}",
    "INSERT INTO {} VALUES (9, 9)",
    "CALL sys.rollback_to(`table` => 'default.{}', snapshot_id => 1)",
    "DROP TABLE {}",
]


def test_an_engine_lists_databases_tables_and_partitions(sql_engine, catalog, rest_catalog):
    orders = catalog.create_table("shop.orders", {"id": int, "region": str}, partition_by="region")
    orders.write({"id": 1, "region": "eu"})

    def shown(*statements):
        return {value for row in sql_engine.sql(rest_catalog, *statements) for value in row.values()}

    assert shown("SHOW DATABASES") >= {"default", "shop"}
    assert "orders" in shown("USE shop", "SHOW TABLES")
    assert shown("USE shop", "SHOW VIEWS") == set()
    assert "abs" in {str(name).lower() for name in shown("USE shop", "SHOW FUNCTIONS")}
    assert shown("SHOW PARTITIONS shop.orders") == {"region=eu"}
    assert shown("SELECT snapshot_id FROM shop.`orders$snapshots`") == {1}


@pytest.mark.parametrize("key", [{"bucket_key": "id"}, {"primary_key": "id"}], ids=["append", "keyed"])
@pytest.mark.parametrize(
    ("engine", "changes"),
    [
        pytest.param("flink", FLINK_CHANGES, marks=on_flink, id="flink"),
        pytest.param("paimon_spark", SPARK_CHANGES, marks=on_paimon_spark, id="spark"),
    ],
)
def test_every_change_is_refused_and_leaves_the_rows(request, catalog, rest_catalog, engine, changes, key):
    table = catalog.create_table("guarded", {"id": int, "n": int}, **key)
    rows = [{"id": n, "n": n} for n in (1, 2)]
    for row in rows:
        table.write(row)
    # Paimon would try each commit ten times, with pauses.
    settings = {"spark.paimon.commit.max-retries": "0", "paimon.*.*.*.commit.max-retries": "0"}

    for change in changes:
        with pytest.raises(PaimonError, match=r"no permission|read-only"):
            request.getfixturevalue(engine).sql(rest_catalog, change.format("guarded"), settings=settings)

    assert catalog.table("guarded").read().to_pylist() == rows
    table.verify()
