from collections import Counter
from datetime import date, timedelta

import pytest

from queue_tables import (
    InvalidArgumentError,
    InvalidRecordError,
    NotFoundError,
    OffsetGoneError,
    UnconsumedRowsError,
)
from queue_tables.times import to_datetime
from tests.queue_tables.harness import data_files, live_paths, numbers
from tests.queue_tables.helpers import apply_changes, counted, records_of, squeeze

KINDS = {
    "append": {},
    "keyed": {"primary_key": ["day", "n"]},
    "dynamic": {"primary_key": ["day", "n"], "buckets": -1},
}
each_kind = pytest.mark.parametrize("key", KINDS.values(), ids=KINDS)


def daily(catalog, key, kind=str, **options):
    return catalog.create_table("t", {"day": kind, "n": int}, partition_by="day", **key, options=options)


def days_of(table):
    return [values["day"] for values in table.partitions()["values"].to_pylist()]


@each_kind
def test_partitions_are_listed_overwritten_and_dropped(catalog, key):
    table = daily(catalog, key)
    table.write([{"day": day, "n": n} for n, day in enumerate(["a/b", "mon", "mon", "tue"])])
    listed = table.partitions().select(["partition", "rows", "files"]).to_pylist()
    assert [tuple(row.values()) for row in listed] == [
        ("day=a%2Fb", 1, 1),
        ("day=mon", 2, 1),
        ("day=tue", 1, 1),
    ]

    table.write([{"day": "mon", "n": 9}], overwrite=True, partition={"day": "mon"})
    table.drop_partition(table.partitions()["values"][0].as_py())
    table.write([{"day": "tue", "n": 4}])
    squeeze(table)

    assert (days_of(table), sorted(numbers(table))) == (["mon", "tue"], [3, 4, 9])
    assert data_files(table) == sorted(live_paths(table))
    table.verify()


def test_some_partition_columns_name_all_the_partitions_that_share_them(catalog):
    table = catalog.create_table("t", {"day": date, "hour": int, "n": int}, partition_by=["day", "hour"])
    table.write([{"day": date(2020, 1, 1 + n // 2), "hour": n, "n": n} for n in range(4)] + [{"n": 4}])

    table.drop_partition({"day": date(2020, 1, 1)})
    table.drop_partition({"hour": None})

    assert sorted(numbers(table)) == [2, 3]


@each_kind
def test_a_mistake_about_a_partition_removes_nothing(catalog, key):
    table = daily(catalog, key)
    table.write({"day": "mon", "n": 1})

    with pytest.raises(InvalidRecordError, match="outside the partition"):
        table.write([{"day": "tue", "n": 2}], overwrite=True, partition={"day": "mon"})
    with pytest.raises(NotFoundError, match="no rows in such a partition"):
        table.drop_partition({"day": "tue"})
    for wrong in ({}, {"n": 1}, {"day": 5}, "mon"):
        with pytest.raises(InvalidArgumentError, match="partition"):
            table.drop_partition(wrong)
    with pytest.raises(InvalidArgumentError, match="overwrite=True"):
        table.write([], partition={"day": "mon"})
    assert (numbers(table), len(data_files(table))) == ([1], 1)


async def test_dropping_unconsumed_rows_takes_force_and_offsets_go_on(catalog):
    table = daily(catalog, {})
    table.write({"day": "mon", "n": 1})
    await records_of(table, "billing")
    table.write({"day": "tue", "n": 2})

    table.drop_partition({"day": "mon"})
    with pytest.raises(UnconsumedRowsError, match="billing"):
        table.drop_partition({"day": "tue"})
    table.drop_partition({"day": "tue"}, force=True)
    table.write({"day": "tue", "n": 3})

    with pytest.raises(OffsetGoneError, match="the earliest is 1"):
        await records_of(table, "billing")
    assert [record.offset for record in await records_of(table)] == [1]


@pytest.mark.parametrize("producer", ["none", "input", "lookup", "full-compaction"])
async def test_a_keyed_tables_consumer_hears_of_an_overwrite_and_a_drop(catalog, producer):
    table = daily(catalog, KINDS["dynamic"], **{"changelog-producer": producer})
    table.reset_consumer("mirror", "earliest")
    table.write([{"day": day, "n": n} for n, day in enumerate(["mon", "mon", "tue", "wed"])])

    table.write([{"day": "mon", "n": 1}, {"day": "mon", "n": 7}], overwrite=True, partition={"day": "mon"})
    table.drop_partition({"day": "tue"})
    table.compact(full=True)

    records = await records_of(table, "mirror")
    assert apply_changes(Counter(), [(one.kind, one.value) for one in records]) == counted(table)
    assert counted(table) == Counter([("mon", 1), ("mon", 7), ("wed", 3)])
    assert table.get({"day": "wed", "n": 3}) is not None


@each_kind
async def test_old_partitions_expire_once_every_consumer_has_read_them(catalog, clock, key):
    table = daily(catalog, key, date, **{"partition.expiration-time": "7 d"})
    table.reset_consumer("billing", "earliest")
    today = to_datetime(clock.now_ms()).date()
    table.write([{"day": today - timedelta(days=age), "n": age} for age in (1, 5, 9)])
    table.maintain()
    assert sorted(numbers(table)) == [1, 5, 9]

    assert len(await records_of(table, "billing")) == 3
    table.maintain()
    assert sorted(numbers(table)) == [1, 5]
    clock.advance(days=3)
    table.maintain()

    assert numbers(table) == [1]
    assert await records_of(table, "billing") == []
    table.verify()


@pytest.mark.parametrize(
    ("kind", "old", "other", "options"),
    [
        (str, "2020-01-31", "not a day", {}),
        (str, "2020-01-31 10:00:00", "2999-01-31", {}),
        (int, 20200131, 29990131, {"partition.timestamp-formatter": "yyyyMMdd"}),
        (str, "20200131", "202012", {"partition.timestamp-formatter": "yyyyMMdd"}),
        (str, "2020-01-31T10:00:00", None, {}),
        (str, "2020-01", None, {"partition.timestamp-pattern": "$day-01"}),
        (str, "2020T01", "2020-01-31", {"partition.timestamp-formatter": "yyyy'T'MM"}),
    ],
)
def test_a_writer_expires_partitions_by_the_time_that_their_values_spell(catalog, kind, old, other, options):
    table = daily(catalog, {}, kind, **{"partition.expiration-time": "1 d", **options})

    table.write([{"day": old, "n": 1}, {"day": other, "n": 2}])

    assert days_of(table) == [other]


async def test_a_partition_does_not_expire_before_its_rows_reach_the_changelog(catalog):
    options = {"changelog-producer": "full-compaction", "full-compaction.delta-commits": 5}
    table = daily(catalog, KINDS["keyed"], **options, **{"partition.expiration-time": "1 d"})
    table.reset_consumer("billing", "latest")
    table.write({"day": "2020-01-01", "n": 1})

    table.maintain()
    table.compact(full=True)

    assert len(await records_of(table, "billing")) == 1
    table.maintain()
    assert days_of(table) == []


BY_LAST_WRITE = {"partition.expiration-time": "1 d", "partition.expiration-strategy": "update-time"}


def test_partitions_can_expire_by_their_last_write(catalog, clock):
    table = daily(catalog, {}, **BY_LAST_WRITE)
    table.write([{"day": "quiet", "n": 1}, {"day": "busy", "n": 2}])
    clock.advance(hours=20)
    table.write({"day": "busy", "n": 3})
    clock.advance(hours=20)

    table.maintain()

    assert days_of(table) == ["busy"]


@pytest.mark.parametrize("rewrite", [lambda table: table.compact(full=True), lambda table: table.rescale(3)])
def test_rewriting_a_keyed_partition_does_not_put_off_its_expiry(catalog, clock, rewrite):
    table = daily(catalog, KINDS["keyed"], **BY_LAST_WRITE)
    for _ in range(2):
        table.write({"day": "mon", "n": 1})
    clock.advance(hours=20)
    rewrite(table)
    clock.advance(hours=20)

    table.maintain()

    assert days_of(table) == []


@pytest.mark.parametrize("kind", ["keyed", "dynamic"])
def test_a_rollback_counts_as_a_write_only_to_the_partitions_whose_rows_it_changes(catalog, clock, kind):
    table = daily(catalog, KINDS[kind], **BY_LAST_WRITE)
    for _ in range(2):
        table.write([{"day": "merged", "n": 1}, {"day": "changed", "n": 1}])
    table.create_tag("before")
    table.write({"day": "changed", "n": 2})
    table.compact(full=True)
    clock.advance(hours=20)
    table.rollback("before")
    clock.advance(hours=20)

    table.maintain()

    assert days_of(table) == ["changed"]


def test_a_delete_that_empties_a_bucket_still_counts_as_a_write_after_compaction(catalog, clock):
    table = daily(catalog, KINDS["keyed"], **BY_LAST_WRITE)
    table.rescale(2)
    table.write([{"day": "mon", "n": n} for n in range(10)])
    one_bucket = table.read()[: table.files()["rows"][0].as_py()]
    clock.advance(hours=20)
    table.delete(one_bucket)
    table.compact(full=True)
    clock.advance(hours=20)

    table.maintain()

    assert len(table.read()) == 10 - len(one_bucket) > 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "gives no time"),
        ({"partition.timestamp-pattern": "$dy"}, "must name partition columns"),
        ({"partition.timestamp-formatter": "YYYYww"}, "a pattern such as"),
    ],
)
def test_partition_expiry_that_could_never_happen_is_refused(catalog, options, reason):
    with pytest.raises(InvalidArgumentError, match=reason):
        daily(catalog, {}, int, **{"partition.expiration-time": "1 d", **options})
