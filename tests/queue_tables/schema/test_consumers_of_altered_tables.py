"""Hooks, pauses, positions and pipelines, across rescales, rollbacks and schema changes."""

import asyncio
from datetime import UTC, datetime

import pytest

from consumers import AlignedConsumer, Consumer
from queue_tables import InvalidArgumentError, OffsetGoneError
from tests.consumers.helpers import offsets_of, take, until
from tests.queue_tables.harness import WRITE_ONLY, another_handle, numbers, write_each
from tests.queue_tables.helpers import records_of

with_and_without_an_id = pytest.mark.parametrize("consumer_id", [None, "id"])


@pytest.fixture
def gapped(catalog):
    """Offsets 0, 1 and 4 have rows, whose `n` they are."""
    table = catalog.create_table("gapped", {"n": int}, options={**WRITE_ONLY, "queue.retention-time": "1 h"})
    write_each(table, range(4))
    table.rollback(2)
    write_each(table, [4])
    return table


@with_and_without_an_id
async def test_hooks_hear_of_new_buckets_before_their_first_record(table, consumer_id):
    heard = []

    async def on_assign(buckets):
        heard.append(buckets)
        if 2 in buckets:
            await consumer.seek(2, 1)

    consumer = Consumer(another_handle(table), consumer_id, on_assign=on_assign, on_revoke=heard.append)
    async with consumer:
        table.rescale(3)
        table.write([{"n": 0}, {"n": 1}], bucket=2)
        [record] = await take(consumer, 1)

    assert (record.bucket, record.offset) == (2, 1)
    assert heard == [{0}, {1, 2}, {0, 1, 2}]


async def test_an_error_from_the_hook_for_a_new_bucket_is_raised_once_and_loses_nothing(table):
    async with Consumer(table, on_assign=lambda buckets: 1 / (0 in buckets)) as consumer:
        table.rescale(2)
        table.write({"n": 7}, bucket=1)

        with pytest.raises(ZeroDivisionError):
            await take(consumer, 1)
        assert [record.value for record in await take(consumer, 1)] == [{"n": 7}]


@with_and_without_an_id
async def test_pausing_all_buckets_covers_those_that_a_rescale_adds(table, consumer_id):
    async with Consumer(another_handle(table), consumer_id) as consumer:
        consumer.pause()
        table.rescale(2)
        table.write({"n": 1}, bucket=1)
        await until(lambda: consumer.assignment == {0, 1})
        consumer.resume(0)
        table.write({"n": 0}, bucket=0)

        assert [record.bucket for record in await consumer.poll(timeout=None)] == [0]
        assert not len(await consumer.poll(timeout=0.1))
        consumer.resume()
        assert [record.bucket for record in await take(consumer, 1)] == [1]


async def test_an_old_handle_can_name_new_columns_and_buckets(catalog):
    table = catalog.create_table("t", {"n": int, "again": str})
    stale = [another_handle(table) for _ in range(3)]
    table.drop_column("again")
    table.rescale(2)
    table.write({"n": 1, "again": 2, "new": 3}, bucket=1, add_columns=True)

    for handle, column, value in zip(stale, ["again", "new"], [2, 3], strict=False):
        assert [one.value for one in await records_of(handle, columns=iter([column]))] == [{column: value}]
    assert [one.bucket for one in await records_of(stale[2], buckets=[1])] == [1]


async def test_lag_and_seek_allow_for_a_gap(gapped):
    async with Consumer(gapped, "id", auto_commit=False) as consumer:
        assert await consumer.lag() == gapped.consumers()["rows_behind"][0].as_py() == 3
        await consumer.seek(0, 2)
        assert offsets_of(await take(consumer, 1)) == [4]

        await consumer.seek(0, 3)
        with pytest.raises(OffsetGoneError) as gone:
            await take(consumer, 1)
    assert gone.value.earliest == 4


async def test_run_and_an_aligned_consumer_pass_a_gap(gapped, table):
    handled = []
    async with Consumer(gapped, "run", follow=False) as consumer:
        await consumer.run(lambda record: handled.append(record.offset))
    async with AlignedConsumer([gapped, table], "aligned", max_drift=0, follow=False) as aligned:
        assert [record.offset async for record in aligned] == sorted(handled) == [0, 1, 4]

    assert gapped.lag()["offset"].to_pylist() == [5, 5]


async def test_retention_passes_a_gap_but_not_a_consumer_before_it(gapped, clock):
    async with Consumer(gapped, "id") as consumer:
        await take(consumer, 1)
    clock.advance(hours=2)

    gapped.maintain()
    assert offsets_of(await records_of(gapped, "id")) == [1, 4]
    gapped.maintain()

    assert numbers(gapped) == []
    gapped.verify()


async def test_a_transform_stores_each_result_once_across_a_gap_and_rescales(catalog, gapped):
    output = catalog.create_table("output", {"n": int})
    for step, buckets in enumerate([3, 2], 1):
        gapped.rescale(buckets)
        gapped.write([{"n": 10 * step + n} for n in range(3)])
        async with Consumer(gapped, "copy", follow=False) as consumer:
            await consumer.transform(lambda batch: batch, into=output, max_records=2)

    assert sorted(numbers(output)) == [0, 1, 4, 10, 11, 12, 20, 21, 22]


async def test_an_aligned_consumer_follows_a_rescale(catalog):
    def row(second):
        return {"at": datetime.fromtimestamp(second, UTC)}

    left, right = (catalog.create_table(name, {"at": datetime}, event_time="at") for name in "lr")
    async with AlignedConsumer([left, right], max_drift=10) as consumer:
        left.rescale(2)
        left.write(row(1), bucket=1)
        right.write(row(2))

        assert {(one.table, one.bucket) for one in await take(consumer, 2)} == {
            ("default.l", 1),
            ("default.r", 0),
        }


async def test_run_keeps_a_keys_order_while_its_column_is_renamed(catalog):
    table, finished = catalog.create_table("t", {"n": int, "user": str}), []
    table.write({"n": 0, "user": "ada"})

    async def handle(record):
        if record.value["n"] == 0:
            table.rename_column("user", "customer")
            table.write([{"n": 1, "customer": "ada"}, {"n": 2, "customer": "bob"}])
            await until(lambda: finished)
        finished.append(record.value["n"])
        if len(finished) == 3:
            consumer.stop()

    async with Consumer(table) as consumer, asyncio.timeout(60):
        await consumer.run(handle, key="user")

    assert finished == [2, 0, 1]


@pytest.mark.parametrize("remove", ["rollback", "overwrite"])
async def test_a_record_that_is_removed_while_it_fails_still_becomes_a_dead_letter(catalog, table, remove):
    letters = catalog.create_dead_letter_table("letters", table)
    write_each(table, [0, 1])

    def fail(record):
        table.rollback(1) if remove == "rollback" else table.write([], overwrite=True)
        raise ValueError

    async with Consumer(table, start=2, follow=False) as consumer:
        await consumer.run(fail, retries=0, dead_letter=letters)

    assert letters.read(["n", "_origin_offset"]).to_pylist() == [{"n": 1, "_origin_offset": 1}]


async def test_dead_letters_follow_their_source_or_say_what_is_in_the_way(catalog):
    table = catalog.create_table("t", {"n": "INT", "gone": "STRING NOT NULL", "again": str})
    catalog.create_dead_letter_table("letters", table)
    table.widen_column("n", int)
    table.drop_column("gone")
    table.drop_column("again")
    table.write({"n": 2**40, "again": 1, "new": True}, add_columns=True)
    letters = catalog.create_dead_letter_table("letters", table, exist_ok=True)

    async def fail_all():
        async with Consumer(table, "id", follow=False) as consumer:
            await consumer.run(lambda record: 1 / 0, retries=0, dead_letter=letters)

    with pytest.raises(InvalidArgumentError, match=r"'again' is string in default\.letters.*Rename it"):
        await fail_all()
    letters.rename_column("again", "before")
    await fail_all()

    assert letters.read(["n", "gone", "again", "new"]).to_pylist() == [
        {"n": 2**40, "gone": None, "again": 1, "new": True}
    ]
