import asyncio

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from consumers import Consumer
from producers import Producer
from queue_tables import CommitFailedError, InvalidArgumentError, UnconsumedRowsError
from tests.consumers.helpers import take, until
from tests.queue_tables.harness import (
    WRITE_ONLY,
    WatchedDisk,
    another_handle,
    data_files,
    live_paths,
    numbers,
)
from tests.queue_tables.helpers import both_kinds, changes_of, records_of, rows_of, squeeze
from tests.spark_source.driving import Stream


def fill(table, start=0, count=40):
    table.write(pa.table({"n": range(start, start + count)}))


def places(records):
    return {record.value["n"]: (record.bucket, record.offset) for record in records}


@both_kinds
@pytest.mark.parametrize("buckets", [2, 5])
def test_every_row_is_still_found_by_its_key(any_catalog, key, buckets):
    table = any_catalog.create_table("t", {"n": int}, **key, buckets=3)
    fill(table, count=12)

    table.rescale(buckets)
    fill(table, 12, 12)
    squeeze(table)

    assert any_catalog.table("t").buckets == buckets
    assert [numbers(table, filter=pc.field("n") == n) for n in range(0, 24, 3)] == [
        [n] for n in range(0, 24, 3)
    ]
    assert sorted(numbers(table)) == list(range(24))
    table.verify()


@pytest.mark.parametrize("buckets", [2, 5])
async def test_an_append_tables_rows_offsets_and_positions_stay(catalog, buckets):
    table = catalog.create_table("t", {"n": int}, bucket_key="n", buckets=3)
    fill(table)
    before, files = places(await records_of(table, "billing")), data_files(table)

    table.rescale(buckets)
    assert data_files(table) == files
    fill(table, 40)

    after = places(await records_of(table, "billing"))
    assert sorted(after) == list(range(40, 80))
    assert {bucket for bucket, _ in after.values()} == set(range(buckets))
    assert places(await records_of(table, "new")) == places(await records_of(table)) == before | after


@both_kinds
async def test_rescaling_while_a_consumer_is_behind_takes_force_and_loses_nothing(catalog, key):
    table = catalog.create_table("t", {"n": int}, **key, buckets=4)
    table.reset_consumer("billing", "earliest")
    fill(table)

    with pytest.raises(UnconsumedRowsError, match="billing"):
        table.rescale(2)
    table.rescale(2, force=True)
    fill(table, 40)

    assert sorted(record.value["n"] for record in await records_of(table, "billing")) == list(range(80))


@both_kinds
@pytest.mark.parametrize("consumer_id", [None, "billing"])
async def test_running_clients_follow_a_rescale(catalog, key, consumer_id):
    table = catalog.create_table("t", {"n": int}, **key)
    async with (
        Producer(another_handle(table)) as producer,
        Consumer(another_handle(table), consumer_id) as consumer,
    ):
        table.rescale(4)
        acks = await asyncio.gather(*[await producer.send({"n": n}) for n in range(40)])
        records = await take(consumer, 40)

    assert {ack.bucket for ack in acks} == {0, 1, 2, 3}
    assert {n: bucket for n, (bucket, _) in places(records).items()} == {
        n: ack.bucket for n, ack in enumerate(acks)
    }
    assert "primary_key" in key or places(records) == {
        n: (ack.bucket, ack.offset) for n, ack in enumerate(acks)
    }


async def test_a_group_shares_the_new_buckets(catalog):
    table = catalog.create_table("t", {"n": int}, buckets=2)
    async with Consumer(table, "billing") as one, Consumer(another_handle(table), "billing") as other:
        table.rescale(6)
        await until(lambda: len(one.assignment) == len(other.assignment) == 3)

        assert one.assignment | other.assignment == set(range(6))


@both_kinds
async def test_a_batch_that_was_written_to_files_before_a_rescale_lands_in_the_new_buckets(catalog, key):
    table = catalog.create_table("t", {"n": int, "v": int}, **key, buckets=2)
    rows = pa.table({"n": [n % 20 for n in range(60)], "v": range(60)})
    disk = WatchedDisk()
    disk.before_commit(lambda: table.rescale(3))

    async with Producer(another_handle(table, disk=disk), buffer_bytes=100) as producer:
        await producer.send_batch(rows)

    expected = [47] if "primary_key" in key else [7, 27, 47]
    assert table.read(filter=pc.field("n") == 7)["v"].to_pylist() == expected
    assert set(table.files()["bucket"].to_pylist()) == {0, 1, 2}
    assert table.remove_orphans(older_than=0) == 0
    table.verify()


async def test_a_retired_bucket_takes_no_more_rows(catalog):
    table = catalog.create_table("t", {"n": int}, buckets=4)
    producer = await Producer(another_handle(table)).__aenter__()
    table.rescale(2)

    with pytest.raises(CommitFailedError, match="there are now 2 buckets"):
        await producer.send_and_wait({"n": 1}, bucket=3)
    with pytest.raises(CommitFailedError):
        await producer.close()
    with pytest.raises(InvalidArgumentError, match="from 0 to 1"):
        table.write({"n": 1}, bucket=3)


@pytest.mark.parametrize("producer", ["none", "lookup", "full-compaction"])
def test_writes_that_land_while_a_keyed_table_is_rewritten_are_kept_once(catalog, producer):
    options = {
        "merge-engine": "aggregation",
        "fields.v.aggregate-function": "sum",
        "changelog-producer": producer,
    }
    table = catalog.create_table(
        "t", {"n": int, "v": int}, primary_key="n", buckets=2, options=options | WRITE_ONLY
    )
    ones, disk, reader = [{"n": n, "v": 1} for n in range(20)], WatchedDisk(), another_handle(table)
    table.write(ones)
    assert reader.get({"n": 0}) == {"n": 0, "v": 1}
    disk.once(
        "before link", "snapshot-", lambda: [table.write(ones), table.write(ones), table.write(ones, "-U")]
    )

    rescaled = another_handle(table, disk=disk)
    rescaled.rescale(5)

    assert len(table.changes(table.snapshots()["snapshot_id"][-2].as_py())) == 0
    assert (
        [reader.get({"n": n}) for n in range(20)] == rows_of(table) == [{"n": n, "v": 2} for n in range(20)]
    )
    table.verify()
    squeeze(table)
    assert data_files(table) == sorted(live_paths(table))


def test_dynamic_buckets_are_not_rescaled(catalog):
    with pytest.raises(InvalidArgumentError, match="grow by themselves"):
        catalog.create_table("t", {"n": int}, primary_key="n", buckets=-1).rescale(2)


@pytest.mark.parametrize("producer", ["none", "input", "lookup", "full-compaction"])
def test_a_key_that_comes_back_in_a_new_bucket_shows_in_a_net_difference_and_a_rollback(catalog, producer):
    options = {"changelog-producer": producer}
    table = catalog.create_table("t", {"n": int, "v": str}, primary_key="n", buckets=1, options=options)
    table.write({"n": 0, "v": "old"})
    table.create_tag("before")
    table.delete({"n": 0})
    table.compact(full=True)
    table.rescale(4)
    table.write({"n": 0, "v": "new"})
    table.compact(full=True)
    assert table.files()["bucket"].to_pylist() != [0]  # so its records are numbered from 0 again

    assert changes_of(table, "before") == [("+U", 0, "new"), ("-U", 0, "old")]
    rollback = table.rollback("before")
    assert changes_of(table, rollback - 1) == [("+U", 0, "old"), ("-U", 0, "new")]


def rewritten_around_rescales(catalog):
    """Each key gets the values 0 to 5, with the number of buckets changed twice on the way."""
    table = catalog.create_table("t", {"n": int, "v": int}, primary_key="n", buckets=3, options=WRITE_ONLY)
    for value in range(6):
        table.write([{"n": n, "v": value} for n in range(20)])
        if buckets := {1: 5, 3: 2}.get(value):
            table.rescale(buckets)
    return table


def values_by_key(rows):
    return [[row["v"] for row in rows if row["n"] == n] for n in range(20)]


async def test_a_consumer_that_starts_before_rescales_gets_each_keys_changes_in_order(catalog):
    async with Consumer(rewritten_around_rescales(catalog), start=1, follow=False) as consumer:
        rows = [record.value async for record in consumer]

    assert values_by_key(rows) == [list(range(6))] * 20


def test_a_spark_stream_that_starts_before_rescales_gets_each_keys_changes_in_order(catalog):
    rows = Stream(rewritten_around_rescales(catalog), {"start": 1}).rest()

    assert values_by_key(rows) == [list(range(6))] * 20
