"""Java Paimon's ordering, skipping, streaming and clean-up all hold on tables that we write."""

import json
from pathlib import Path

import fastavro
import pytest

from consumers import Consumer
from producers import Producer
from tests.interop.observing import by_bucket, data_files, snapshot_ids, take
from tests.interop.samples import EVENT, PARTITION_VALUES, PLAIN, column_of, events, exactly, rows_of

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("java")]


def commit_one_by_one(table, rows):
    for row in rows:
        table.write([row])


def manifests_in_latest_snapshot(table):
    snapshot = json.loads(Path(table.location, "snapshot", f"snapshot-{snapshot_ids(table)[-1]}").read_text())
    with Path(table.location, "manifest", snapshot["baseManifestList"]).open("rb") as manifest_list:
        return len(list(fastavro.reader(manifest_list)))


def leave_orphan(table):
    orphan = Path(table.location, "bucket-0", "data-orphan-0.parquet")
    orphan.touch()
    return orphan


def assert_java_finds_each_value(java, table, rows):
    for row in rows:
        assert exactly(java.read(table.location, where={"value": row["value"]})) == exactly([row])


async def test_java_reads_each_bucket_in_offset_order_through_merges_and_expiry(java, topic):
    commit_one_by_one(topic, events(0, 100))
    async with Consumer(topic) as consumer:
        records = await take(consumer, 100)
        assert manifests_in_latest_snapshot(topic) < 50
        assert java.read_buckets(topic.location) == by_bucket(records)

        topic.compact()
        commit_one_by_one(topic, events(100, 110))
        records += await take(consumer, 10)
        assert java.read_buckets(topic.location) == by_bucket(records)

    topic.expire_snapshots(retain=1)
    assert len(data_files(topic)) < 50
    assert java.read_buckets(topic.location) == by_bucket(records)


async def test_java_reads_in_order_what_a_producer_merged_as_it_went(java, catalog):
    table = catalog.create_table("events", EVENT, buckets=1, bucket_key="user")

    async with Producer(table) as producer:
        for row in events(0, 200):
            await producer.send_and_wait(row)

    assert len(java.planned_files(table.location)) < 100
    assert java.read(table.location) == events(0, 200)


def test_java_reads_an_earlier_snapshot(java, topic):
    commit_one_by_one(topic, events(0, 5))
    topic.compact()

    assert exactly(java.read(topic.location, snapshot=3)) == exactly(events(0, 3))


@pytest.mark.parametrize("type_name", PLAIN)
def test_java_looks_for_each_key_in_the_bucket_where_we_put_it(java, catalog, type_name):
    schema, rows = column_of(*PLAIN[type_name])
    table = catalog.create_table("values", schema, buckets=16, bucket_key="value")

    table.write(rows)

    assert_java_finds_each_value(java, table, rows)


@pytest.mark.parametrize("rows_per_file", [1, 3])
@pytest.mark.parametrize("type_name", PLAIN)
def test_our_statistics_hide_no_row_from_java(java, catalog, type_name, rows_per_file):
    schema, rows = column_of(*PLAIN[type_name])
    table = catalog.create_table("values", schema, buckets=1, bucket_key="id", options={"write-only": "true"})
    for start in range(0, len(rows), rows_per_file):
        table.write(rows[start : start + rows_per_file])
    assert_java_finds_each_value(java, table, rows)

    table.compact(full=True)

    assert_java_finds_each_value(java, table, rows)


@pytest.mark.parametrize("type_name", PARTITION_VALUES)
def test_our_partition_statistics_hide_no_row_from_java(java, catalog, type_name):
    schema, rows = column_of(*PARTITION_VALUES[type_name])
    table = catalog.create_table("values", schema, buckets=1, bucket_key="id", partition_by="value")

    table.write(rows[:2])
    table.write(rows[2:])

    assert_java_finds_each_value(java, table, rows)


def test_java_skips_our_files_by_bucket_and_by_statistics(java, topic):
    for start in (0, 100, 200):
        topic.write(events(start, start + 100))

    assert len(java.planned_files(topic.location)) == 9
    assert len(java.planned_files(topic.location, where={"user": "user-3"})) == 3
    assert len(java.planned_files(topic.location, where={"id": 150})) == 3


def test_java_filters_on_the_columns_around_a_nan(java, catalog):
    others = {f"n{n}": n for n in range(70)}  # enough to lengthen the header of a row of statistics
    table = catalog.create_table(
        "wide", {"id": int, "x": float} | dict.fromkeys(others, int), bucket_key="id"
    )
    for number in 1, 2:
        table.write({"id": number, "x": float("nan")} | others)

    assert len(java.planned_files(table.location, where={"id": 1})) == 1
    assert [row["id"] for row in java.read(table.location, where={"n0": 0, "n69": 69})] == [1, 2]


def test_java_streams_each_of_our_rows_once_and_passes_over_our_merges(java, topic):
    commit_one_by_one(topic, events(0, 20))
    assert java.stream(topic.location, from_snapshot=3, consumer_id="flink") == events(2, 20)

    topic.compact(full=True)
    assert snapshot_ids(topic)[-1] > 20
    commit_one_by_one(topic, events(20, 25))

    assert java.stream(topic.location, consumer_id="flink") == events(20, 25)


def test_a_consumer_id_that_java_wrote_pins_our_expiry(java, topic):
    commit_one_by_one(topic, events(0, 5))
    java.stream(topic.location, from_snapshot=1, consumer_id="flink")
    commit_one_by_one(topic, events(5, 20))
    topic.compact(full=True)

    topic.expire_snapshots(retain=1)

    assert snapshot_ids(topic)[0] == 6
    assert java.stream(topic.location, consumer_id="flink") == events(5, 20)


def test_a_tag_that_java_made_keeps_its_files_through_our_expiry(java, topic):
    commit_one_by_one(topic, events(0, 20))
    java.create_tag(topic.location, "audit", snapshot=10)
    topic.compact(full=True)

    topic.expire_snapshots(retain=1)

    assert exactly(java.read(topic.location, tag="audit")) == exactly(events(0, 10))


async def test_javas_expiry_honours_our_consumers_pin(java, topic):
    commit_one_by_one(topic, events(0, 5))
    async with Consumer(topic, consumer_id="billing") as consumer:
        await take(consumer, 5)
        await consumer.commit()
    commit_one_by_one(topic, events(5, 20))
    topic.compact(full=True)

    java.expire_snapshots(topic.location, retain=1)

    assert snapshot_ids(topic)[0] == 6
    async with Consumer(topic, consumer_id="billing") as consumer:
        assert exactly(record.value for record in await take(consumer, 15)) == exactly(events(5, 20))


async def test_our_table_works_on_after_javas_expiry(java, topic):
    commit_one_by_one(topic, events(0, 40))
    topic.compact(full=True)

    assert java.expire_snapshots(topic.location, retain=1) >= 40

    topic.write(events(40, 50))
    topic.verify()
    assert exactly(rows_of(topic.read())) == exactly(events(0, 50))
    async with Consumer(topic) as consumer:
        assert by_bucket(await take(consumer, 50)) == java.read_buckets(topic.location)


async def test_javas_orphan_clean_up_spares_our_rows_and_positions(java, topic):
    commit_one_by_one(topic, events(0, 40))
    async with Consumer(topic, consumer_id="billing") as consumer:
        records = await take(consumer, 25)
        await consumer.commit()
    topic.compact(full=True)
    topic.expire_snapshots(retain=1)
    orphan = leave_orphan(topic)

    assert orphan in java.remove_orphans(topic.location)

    topic.write(events(40, 50))
    topic.verify()
    async with Consumer(topic, consumer_id="billing") as consumer:
        records += await take(consumer, 25)
    assert by_bucket(records) == java.read_buckets(topic.location)
