"""After Paimon has changed a table, a consumer gets every new row once, or an error that names the cause."""

import shutil
from itertools import product
from pathlib import Path

import pytest

from consumers import Consumer
from queue_tables.errors import CorruptFileError, HistoryMismatchError, NotFoundError, OffsetGoneError
from queue_tables.table import store_of
from tests.interop.observing import snapshot_ids, take
from tests.queue_gateway.http.client import ids_in, served
from tests.spark_source.driving import Stream
from tests.support.paimon_engines import on_flink, on_paimon_spark

on_java = pytest.mark.xdist_group("java")
both_kinds = pytest.mark.parametrize("primary_key", [None, "id"], ids=["append", "keyed"])


def rows(*ids):
    return [{"id": one} for one in ids]


def ours(catalog, primary_key=None, **options):
    """A table with the rows 1, 2 and 3, each in a snapshot of its own."""
    key = {"primary_key": primary_key} if primary_key else {"bucket_key": "id"}
    table = catalog.create_table("t", {"id": int}, **key, options={"write-only": True, **options})
    for row in rows(1, 2, 3):
        table.write(row)
    return table


def javas_keyed(java, location, *ids):
    java.create_table(location, {"id": "BIGINT"}, primary_key=["id"])
    for one in ids:
        java.write(location, rows(one))


async def consumed(catalog, name="t", consumer_id="c", **arguments):
    """All that an ID has yet to read, through a table that is opened afresh, as by another process."""
    async with Consumer(catalog.table(name), consumer_id=consumer_id, follow=False, **arguments) as consumer:
        return [record.value["id"] async for record in consumer]


@on_java
@both_kinds
@pytest.mark.parametrize(
    ("java", "change"),
    [
        *product(["old_java", "current_java"], ["truncate", "overwrite"]),
        ("current_java", "rollback_to_as_latest"),
    ],
    indirect=["java"],
)
async def test_a_position_from_before_a_rewrite_is_refused_until_it_is_reset(
    java, catalog, primary_key, change
):
    table = ours(catalog, primary_key)
    assert await consumed(catalog) == [1, 2, 3]
    arguments, left = {"truncate": ([], []), "overwrite": ([rows(9)], [9])}.get(change, ([1], [1]))

    getattr(java, change)(table.location, *arguments)
    java.write(table.location, rows(10, 11, 12, 13))
    catalog.table("t").write(rows(14))

    with pytest.raises(HistoryMismatchError, match=r"before snapshot [45] .* Paimon"):
        await consumed(catalog)
    catalog.table("t").reset_consumer("c", "earliest")
    assert await consumed(catalog) == [*left, 10, 11, 12, 13, 14]
    table.write(rows(15))
    assert await consumed(catalog) == [15]
    table.expire_snapshots(retain=1)
    assert snapshot_ids(table) == [7]
    table.verify()
    assert java.read(table.location) == rows(*left, 10, 11, 12, 13, 14, 15)


@on_java
@both_kinds
@pytest.mark.parametrize("consumer_id", [None, "c"])
async def test_a_running_consumer_stops_at_an_overwrite(java, catalog, primary_key, consumer_id):
    table = ours(catalog, primary_key)

    with pytest.raises(HistoryMismatchError, match="Paimon"):  # noqa: PT012
        async with Consumer(table, consumer_id=consumer_id) as consumer:
            await take(consumer, 3)
            java.overwrite(table.location, rows(10, 11, 12, 13))
            await take(consumer, 1)

    if consumer_id:
        with pytest.raises(HistoryMismatchError):
            await consumed(catalog)


@on_java
async def test_an_http_position_from_before_an_overwrite_is_refused(java, catalog):
    table, path = ours(catalog), "/v1/tables/t/records"
    async with served(catalog) as api:
        position = (await api.get(path))["position"]

        java.overwrite(table.location, rows(10, 11, 12, 13))

        assert (await api.get(path, position=position))["error"] == "HistoryMismatchError"
        assert ids_in(page := await api.get(path)) == [10, 11, 12, 13]
        table.write(rows(14))
        assert ids_in(await api.get(path, position=page["position"])) == [14]


@on_java
@both_kinds
@pytest.mark.parametrize("new_ids", [[10], [10, 11, 12], [10, 11, 12, 13]], ids=["fewer", "as many", "more"])
def test_a_spark_query_stops_at_an_overwrite(old_java, catalog, primary_key, new_ids):
    table = ours(catalog, primary_key)
    stream = Stream(table)
    stream.rest()

    old_java.overwrite(table.location, rows(*new_ids))

    with pytest.raises(HistoryMismatchError, match="Paimon"):
        stream.rest()


@on_java
def test_a_rollback_to_a_tag_that_our_expiry_had_passed_names_its_remedy(current_java, catalog):
    table = ours(catalog)
    table.create_tag("first", snapshot=1)
    table.expire_snapshots(retain=1)

    current_java.rollback(table.location, 1)

    with pytest.raises(CorruptFileError, match=r"if Paimon rolled back .* delete queue/gate"):
        catalog.table("t").read()
    shutil.rmtree(Path(table.location, "queue/gate"))
    catalog.table("t").write(rows(4))
    assert catalog.table("t").read().to_pylist() == current_java.read(table.location) == rows(1, 4)


@on_java
async def test_an_insert_into_a_bucket_that_retention_emptied_is_not_skipped(java, catalog):
    table = ours(catalog, **{"queue.retention-size": "1 b"})
    assert await consumed(catalog) == [1, 2, 3]
    table.maintain()
    assert len(table.read()) == 0

    java.write(table.location, rows(10, 11, 12, 13))

    inserted = snapshot_ids(table)[-1]
    with pytest.raises(HistoryMismatchError, match=f"before snapshot {inserted} "):
        await consumed(catalog)
    table.reset_consumer("c", inserted)
    assert await consumed(catalog) == [10, 11, 12, 13]


@on_java
async def test_a_truncation_is_an_error_only_for_an_id_that_had_rows_to_read(java, catalog):
    table = ours(catalog)
    assert await consumed(catalog) == await consumed(catalog, consumer_id="behind") == [1, 2, 3]
    table.write(rows(4))
    assert await consumed(catalog) == [4]

    java.truncate(table.location)
    table.write(rows(5))

    assert await consumed(catalog) == [5]
    with pytest.raises(OffsetGoneError):
        await consumed(catalog, consumer_id="behind")


@on_java
@both_kinds
async def test_a_rollback_is_noticed_after_the_table_has_grown_again(java, catalog, primary_key):
    table = ours(catalog, primary_key)
    assert await consumed(catalog) == [1, 2, 3]
    table.read()

    java.rollback(table.location, 1)
    for row in rows(10, 11, 12):
        java.write(table.location, [row])

    with pytest.raises(NotFoundError, match="Open it again"):
        table.read()
    with pytest.raises(HistoryMismatchError, match="Paimon's rollback"):
        await consumed(catalog)
    catalog.table("t").reset_consumer("c", "earliest")
    assert await consumed(catalog) == [1, 10, 11, 12]


@on_java
@both_kinds
def test_our_expiry_spares_files_that_a_later_rollback_brought_back(current_java, catalog, primary_key):
    table = ours(catalog, primary_key)
    table.compact(full=True)
    current_java.rollback_to_as_latest(table.location, 2)

    table.expire_snapshots(retain=2)

    assert snapshot_ids(table) == [4, 5]
    assert table.read().to_pylist() == current_java.read(table.location) == rows(1, 2)


@on_java
async def test_an_id_goes_on_in_a_keyed_table_whose_snapshots_paimon_expires(java, catalog, foreign_location):
    javas_keyed(java, foreign_location, 1, 2)
    assert await consumed(catalog, "foreign") == [1, 2]

    for first in range(10, 60, 10):
        ids = list(range(first, first + 4))
        for one in ids:
            java.write(foreign_location, rows(one))
        assert java.expire_snapshots(foreign_location) > 0
        assert await consumed(catalog, "foreign") == ids

    table = catalog.table("foreign")
    assert len(store_of(table).storage.names("queue/derived")) < snapshot_ids(table)[-1] - 5
    table.write(rows(99))
    assert await consumed(catalog, "foreign") == [99]
    table.expire_snapshots(retain=1)
    table.verify()


@on_java
async def test_a_new_id_starts_in_a_keyed_table_that_paimon_has_expired(java, catalog, foreign_location):
    javas_keyed(java, foreign_location, 1, 2, 3)
    java.expire_snapshots(foreign_location)

    assert await consumed(catalog, "foreign") == [1, 2, 3]
    java.write(foreign_location, rows(4))
    java.expire_snapshots(foreign_location)
    assert await consumed(catalog, "foreign") == [4]


@on_java
async def test_a_position_that_kept_no_snapshots_is_refused_once_changes_have_expired_uncounted(
    java, catalog, foreign_location
):
    javas_keyed(java, foreign_location, 1)
    path = "/v1/tables/foreign/records"
    async with served(catalog) as api:
        position = (await api.get(path, start="latest"))["position"]
        for one in (2, 3):
            java.write(foreign_location, rows(one, one + 10))
        java.expire_snapshots(foreign_location)

        refused = await api.get(path, position=position)

    assert refused["error"] == "HistoryMismatchError"
    assert "never counted" in refused["message"]


@on_java
@both_kinds
async def test_an_id_goes_on_after_paimon_has_expired_our_last_commit(java, catalog, primary_key):
    table = ours(catalog, primary_key)
    assert await consumed(catalog) == [1, 2, 3]
    for row in rows(4, 5):
        java.write(table.location, [row])

    java.expire_snapshots(table.location)

    assert snapshot_ids(table) == [4, 5]
    assert await consumed(catalog) == [4, 5]


@on_java
@both_kinds
async def test_an_id_goes_to_paimons_reader_and_back(java, catalog, primary_key):
    table = ours(catalog, primary_key)
    assert await consumed(catalog) == [1, 2, 3]
    table.write(rows(4))
    table.write(rows(5))
    assert java.stream(table.location, consumer_id="c") == rows(4, 5)
    table.write(rows(6))

    table.expire_snapshots(retain=1)

    assert snapshot_ids(table) == [6]
    assert await consumed(catalog) == [6]


async def test_a_pin_file_of_ours_that_a_crash_left_ahead_skips_nothing(catalog):
    table = ours(catalog)
    assert await consumed(catalog) == [1, 2, 3]
    storage = store_of(table).storage
    ahead = storage.require("consumer/consumer-c")
    table.reset_consumer("c", 2)

    storage.replace("consumer/consumer-c", ahead, durable=True)

    assert await consumed(catalog) == [2, 3]


@on_paimon_spark
@pytest.mark.parametrize("statement", ["DELETE FROM t WHERE id = 5", "UPDATE t SET v = 1 WHERE id = 2"])
async def test_sparks_row_changes_in_an_append_table_are_not_taken_for_new_rows(
    paimon_spark, catalog, statement
):
    table = catalog.create_table("t", {"id": int, "v": int}, bucket_key="id", options={"write-only": True})
    for ids in ([1], [2, 3], [4], [5]):
        table.write(rows(*ids))
    assert await consumed(catalog) == [1, 2, 3, 4, 5]

    found = paimon_spark.sql(catalog.location, statement, "INSERT INTO t VALUES (6, 0)", "SELECT id FROM t")

    with pytest.raises(HistoryMismatchError, match=r"before snapshot 5 .* Paimon"):
        await consumed(catalog)
    table.reset_consumer("c", "earliest")
    table.write(rows(7))
    assert sorted(await consumed(catalog)) == sorted([*(row["id"] for row in found), 7])
    table.compact(full=True)
    table.verify()


@on_paimon_spark
def test_sparks_statistics_outlive_our_commits_but_not_a_schema_change(paimon_spark, catalog):
    table = ours(catalog)
    paimon_spark.sql(catalog.location, "ANALYZE TABLE t COMPUTE STATISTICS")
    counted = "SELECT mergedRecordCount AS n FROM `t$statistics`"

    table.write(rows(4))
    table.expire_snapshots(retain=1)
    assert paimon_spark.sql(catalog.location, counted) == [{"n": 3}]

    table.add_column("v", int)
    table.write(rows(5))
    table.expire_snapshots(retain=1)
    assert list(Path(table.location, "statistics").glob("stat*")) == []
    assert len(paimon_spark.sql(catalog.location, "SELECT * FROM t")) == 5


@on_flink
async def test_an_id_follows_a_keyed_table_that_flink_writes_and_expires(flink, catalog):
    expiry = "'snapshot.num-retained.min' = '1', 'snapshot.num-retained.max' = '1'"
    create = f"CREATE TABLE t (id BIGINT, PRIMARY KEY (id) NOT ENFORCED) WITH ({expiry})"
    flink.sql(catalog.location, create, "INSERT INTO t VALUES (1)", "INSERT INTO t VALUES (2)")
    assert await consumed(catalog) == [1, 2]

    flink.sql(catalog.location, "INSERT INTO t VALUES (3)", "INSERT INTO t VALUES (4)")

    assert snapshot_ids(catalog.table("t")) == [3, 4]
    assert await consumed(catalog) == [3, 4]
