"""Tables with the options that Flink and Paimon's Spark connector give them."""

import pytest

from queue_tables import InvalidArgumentError
from tests.support.paimon_engines import Flink, on_flink


def test_we_write_and_maintain_a_table_that_an_engine_created(sql_engine, catalog):
    properties = "('bucket' = '1', 'primary-key' = 'id', 'file-index.bloom-filter.columns' = 'v')"
    keyword = "WITH" if isinstance(sql_engine, Flink) else "TBLPROPERTIES"
    sql_engine.sql(
        catalog.location, f"CREATE TABLE t (id INT, v INT) COMMENT 'theirs' {keyword} {properties}"
    )
    table = catalog.table("t")

    table.write([{"id": 1, "v": 1}, {"id": 2, "v": 2}])
    table.maintain()

    assert sql_engine.sql(catalog.location, "SELECT * FROM t WHERE v = 2") == [{"id": 2, "v": 2}]


@on_flink
def test_no_change_of_ours_breaks_flinks_watermark_or_computed_column(flink, catalog):
    flink.sql(
        catalog.location,
        "CREATE TABLE t (id INT, n INT, spare INT, ts TIMESTAMP(3), twice AS n * 2, WATERMARK FOR ts AS ts) "
        "WITH ('bucket' = '1', 'bucket-key' = 'id')",
    )
    table = catalog.table("t")

    for name in ("ts", "n"):
        with pytest.raises(InvalidArgumentError, match=r"option 'schema\."):
            table.rename_column(name, "other")
    with pytest.raises(InvalidArgumentError, match=r"option 'schema\."):
        table.drop_column("spare")
    table.rename_column("spare", "other")
    table.add_column("more", "INT")
    table.write({"id": 1, "n": 2, "other": 3, "more": 5})

    assert flink.sql(catalog.location, "SELECT twice, other, more FROM t") == [
        {"twice": 4, "other": 3, "more": 5}
    ]
