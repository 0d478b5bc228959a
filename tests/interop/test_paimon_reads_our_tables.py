"""Java Paimon, pypaimon and pypaimon-rust each get back exactly the rows that we wrote."""

import asyncio
from datetime import UTC, date, datetime

import pyarrow as pa
import pytest

from producers import Producer
from tests.interop.observing import snapshot_ids
from tests.interop.samples import (
    BEYOND_JAVA,
    EVENT,
    EVERY_TYPE,
    PARTITION_VALUES,
    column_of,
    events,
    exactly,
    rows_of,
)
from tests.queue_tables.maintenance.large_commits import HUGE, LARGE, SCHEMA, row_groups, write_commits

pytestmark = pytest.mark.xdist_group("java")


def without_route(rows):
    """Paimon shows the column that routes a keyless table's rows."""
    assert all("_route" in row for row in rows)
    return [{name: value for name, value in row.items() if name != "_route"} for row in rows]


@pytest.mark.parametrize("partition_by", [[], ["id"]], ids=["whole", "partitioned"])
@pytest.mark.parametrize("type_name", EVERY_TYPE)
def test_every_type_keeps_its_nulls_and_extremes(catalog, paimon_read, reader_name, type_name, partition_by):
    if reader_name == "old_java" and type_name in BEYOND_JAVA:
        pytest.skip("Java Paimon 0.9 cannot read this type from its own files either.")
    schema, rows = column_of(*EVERY_TYPE[type_name])
    table = catalog.create_table("values", schema, buckets=2, partition_by=partition_by)

    table.write(rows)

    assert exactly(without_route(paimon_read(table))) == exactly(rows)


@pytest.mark.parametrize("type_name", PARTITION_VALUES)
def test_every_partition_is_found_whatever_its_value(catalog, paimon_read, type_name):
    schema, rows = column_of(*PARTITION_VALUES[type_name])
    table = catalog.create_table("values", schema, buckets=2, bucket_key="id", partition_by="value")

    table.write(rows)

    assert exactly(paimon_read(table)) == exactly(rows)


def test_partitions_nest_in_the_order_declared(catalog, paimon_read):
    columns = {"id": int, "day": date, "the region": str}
    table = catalog.create_table("shop.sales", columns, bucket_key="id", partition_by=["the region", "day"])
    rows = [
        {"id": 1, "day": date(2024, 2, 29), "the region": "eu/west"},
        {"id": 2, "day": None, "the region": "eu/west"},
        {"id": 3, "day": date(1969, 12, 31), "the region": None},
    ]

    table.write(rows)

    assert exactly(paimon_read(table)) == exactly(rows)


def test_a_table_with_no_commit_is_empty(topic, paimon_read):
    assert paimon_read(topic) == []


async def test_a_producers_rows_are_all_there(catalog, paimon_read):
    table = catalog.create_table("events", EVENT, buckets=4, bucket_key="user")

    async with Producer(table) as producer:
        await asyncio.gather(*[producer.send_and_wait(row) for row in events(0, 50)])
        await producer.send_batch(pa.Table.from_pylist(events(50, 5000), EVENT))

    assert exactly(paimon_read(table)) == exactly(events(0, 5000))


def test_only_paimon_shows_the_routing_column_of_a_keyless_table(catalog, paimon_read):
    table = catalog.create_table("events", EVENT, buckets=4)

    for start in range(0, 40, 10):
        table.write(events(start, start + 10))

    assert exactly(without_route(paimon_read(table))) == exactly(events(0, 40))
    assert table.read().column_names == EVENT.names


def test_a_kafka_shaped_topic_keeps_keys_values_and_headers(catalog, paimon_read):
    table = catalog.create_topic("messages", buckets=3)
    headers = [{"key": "trace", "value": b"\0"}, {"key": "trace", "value": None}]
    messages = [
        (b"ada", b"\xff\0", headers),
        (None, b"keyless", []),
        (b"tombstone", None, []),
        (b"", b"", []),
    ]
    rows = [
        {"key": key, "value": value, "headers": headers, "timestamp": datetime(2024, 1, day, tzinfo=UTC)}
        for day, (key, value, headers) in enumerate(messages, start=1)
    ]

    table.write(rows)

    assert sorted(without_route(paimon_read(table)), key=lambda row: row["timestamp"]) == rows
    assert rows_of(table.read().sort_by("timestamp")) == rows


def test_rows_survive_merged_manifests_merged_files_and_expiry(topic, paimon_read):
    for start in range(0, 240, 3):
        topic.write(events(start, start + 3))
    assert exactly(paimon_read(topic)) == exactly(events(0, 240))

    topic.compact()
    topic.write(events(240, 250))
    topic.expire_snapshots(retain=1)

    assert len(snapshot_ids(topic)) == 1
    assert exactly(paimon_read(topic)) == exactly(events(0, 250))


@pytest.mark.parametrize("counts", [[LARGE, 2, 3, HUGE, 1], [20, LARGE]], ids=str)
def test_a_merged_file_of_copied_row_groups_is_read(catalog, paimon_read, counts):
    table = catalog.create_table("t", SCHEMA, options={"write-only": True})
    written = write_commits(table, counts)
    table.compact(full=True)
    assert LARGE in row_groups(table)

    assert without_route(paimon_read(table)) == written.to_pylist()
