import subprocess
import sys
from datetime import UTC, date, datetime

import pytest

from tests.queue_tables.harness import live_paths


def test_tags_are_made_compared_rolled_back_to_and_deleted(qtab, orders):
    assert (
        qtab("tags", "create", "orders", "2020-01-01", "--snapshot", 1, "--lifetime", "7 d")[0]["snapshot_id"]
        == 1
    )
    [tag] = qtab("tags", "list", "orders")
    assert (tag["tag"], tag["total_rows"], tag["expires_at"] is None) == ("2020-01-01", 5, False)
    assert [(row["id"], row["_kind"]) for row in qtab("changes", "orders", "2020-01-01")] == [
        (n, "+I") for n in range(5, 10)
    ]
    assert len(qtab("changes", "orders", 0, 1)) == 5
    assert len(qtab("changes", "orders", "10 min ago")) == 10

    orders.reset_consumer("billing", "earliest")
    assert "'billing' have not consumed" in qtab.error("rollback", "orders", "--to", "2020-01-01")
    qtab("rollback", "orders", "--to", "2020-01-01", "--force")
    qtab("tags", "delete", "orders", "2020-01-01")

    assert (len(qtab("read", "orders")), qtab("tags", "list", "orders")) == (5, [])
    assert [row["kind"] for row in qtab("inspect", "orders", "snapshots")] == [
        "APPEND",
        "APPEND",
        "OVERWRITE",
    ]


def test_columns_options_and_buckets_are_changed(qtab, orders):
    qtab("alter", "add-column", "orders", "price:DECIMAL(5,2)")
    qtab("alter", "widen-column", "orders", "price:DECIMAL(9,2)")
    qtab("alter", "rename-column", "orders", "user", "customer")
    assert qtab("alter", "drop-column", "orders", "id")[0]["columns"] == ["customer", "price"]
    qtab("alter", "set-options", "orders", "write-only=true", "queue.retention-time=1 d")
    qtab("alter", "set-options", "orders", "write-only=")
    qtab("rescale", "orders", "--buckets", 3)

    [facts] = qtab("describe", "orders")
    assert (facts["buckets"], facts["columns"][1]["type"]) == (3, "DECIMAL(9, 2)")
    assert (facts["options"]["queue.retention-time"], "write-only" in facts["options"]) == ("1 d", False)


def test_partitions_are_listed_and_dropped_by_their_values(qtab, catalog):
    table = catalog.create_table("t", {"day": date, "n": int}, partition_by="day")
    table.write([{"day": date(2020, 1, 1), "n": 1}, {"day": date(2020, 1, 2), "n": 2}, {"n": 3}])

    qtab("partitions", "drop", "t", "day=2020-01-01")
    qtab("partitions", "drop", "t", "day=")

    assert [row["values"] for row in qtab("partitions", "list", "t")] == [{"day": "2020-01-02"}]
    assert "which 'monday' is not" in qtab.error("partitions", "drop", "t", "day=monday")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["changes", "orders", "v1"], "no tag 'v1'"),
        (["changes", "orders", "2020-01-01T10:00"], "names no time zone"),
        (["tags", "create", "orders", "v1", "--lifetime", "long"], "must be a duration"),
        (["alter", "widen-column", "orders", "id:str"], "does not hold all its values"),
        (["inspect", "orders", "drop"], "no system table"),
        (["sql", "select * from nothing"], "no table nothing in"),
        (["sql", "SHOW TABLES"], "`qtab tables` lists all"),
        (["sql", "selec 1"], "syntax error"),
        (["sql", "select at from orders"], "put it in double quotes"),
        (["sql", "select sum(9223372036854775807) from orders"], "DECIMAL(38, 0)"),
        (["sql", "delete from orders"], "runs one SELECT"),
        (["sql", 'from "orders@v1"'], "no tag 'v1'"),
        (["sql", 'from "orders$verify"'], "no system table"),
    ],
)
def test_a_mistake_gets_one_line(qtab, orders, arguments, reason):
    assert reason in qtab.error(*arguments)


def test_sql_joins_tables_their_past_and_their_metadata(qtab, catalog, orders):
    users = catalog.create_table("shop.users", {"user": str, "city": str}, primary_key="user")
    users.write([{"user": "user-0", "city": "Oslo"}, {"user": "user-1", "city": "Rome"}])
    users.write({"user": "user-0", "city": "Lima"})
    orders.create_tag("v 1", 1)

    def rows(query):
        return [tuple(row.values()) for row in qtab("sql", query)]

    joined = (
        "select city, count(*) from Orders join shop.users using (user) where id > 0 group by all order by 1"
    )
    assert rows(joined) == [("Lima", 3), ("Rome", 3)]
    assert rows('select min(id) from (from orders except from "orders@v 1")') == [(5,)]
    assert rows("select city from shop.\"users@1\" where user in ('user-0', 'shop.users')") == [("Oslo",)]
    assert rows('select count(*) from orders a, "default".orders b') == [(100,)]
    assert rows("select distinct 'default.orders' from default.orders") == [("default.orders",)]
    for name, count in {
        "snapshots": 2,
        "files": 2,
        "consumers": 0,
        "tags": 1,
        "partitions": 0,
        "schemas": 1,
    }.items():
        assert len(qtab("sql", f'from "orders${name}"')) == count


def test_sql_prints_a_sum_of_integers_as_a_number_and_a_decimal_as_text(qtab, orders):
    query = "select sum(id) as n, sum(id)::DECIMAL(38, 0) as exact, sum(null::int) as none from orders"

    assert qtab("sql", query) == [{"n": 45, "exact": "45", "none": None}]


def test_sql_reads_only_the_files_that_it_needs_and_names_one_that_is_missing(qtab, orders):
    live_paths(orders)[0].unlink()

    assert qtab("sql", "select user from orders where id = 7") == [{"user": "user-1"}]
    assert ".parquet is missing" in qtab.error("sql", "select sum(id) from orders")


def test_sql_without_duckdb_says_how_to_get_it():
    program = "import sys; sys.modules['duckdb'] = None; import queue_cli; queue_cli.main()"
    result = subprocess.run(
        [sys.executable, "-c", program, "sql", "select 1"], capture_output=True, text=True
    )

    assert (result.returncode, "[sql]" in result.stderr) == (1, True)


def test_a_watermark_is_reset_to_a_time_or_to_its_last_plausible_value(qtab, catalog):
    events = catalog.create_table("events", {"at": datetime}, event_time="at")
    events.write({"at": (at := datetime(2020, 1, 1, tzinfo=UTC))})

    qtab("alter", "reset-watermark", "events", "--to", "2999-01-01T00:00:00Z")
    assert events.watermark().year == 2999

    qtab("alter", "reset-watermark", "events")
    assert events.watermark() == at
