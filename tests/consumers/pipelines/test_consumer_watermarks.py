import asyncio

import pytest

from consumers import Consumer
from producers import Producer
from tests.consumers.pipelines.events import all_of, at, event_table, events, next_of, numbers_in
from tests.producers.faults import PATIENCE_SECONDS, until


def write_in_tens(table, count):
    for start in range(0, count, 10):
        table.write(events(*range(start, start + 10)))


def is_complete(seen, watermark):
    """Event n happens at second n, and is committed in that order."""
    return watermark is None or seen >= set(range(int((watermark - at(0)).total_seconds()) + 1))


@pytest.mark.parametrize("merged", [False, True], ids=["small files", "merged"])
@pytest.mark.parametrize("prefetch_bytes", [1, 2**20])
async def test_in_a_backlog_small_polls_never_report_a_watermark_ahead_of_rows(
    catalog, merged, prefetch_bytes
):
    table = event_table(catalog, buckets=3, bucket_key="n", options={"write-only": True})
    write_in_tens(table, 100)
    if merged:
        table.compact(full=True)
    seen, reported = set(), []

    async with Consumer(table, prefetch_bytes=prefetch_bytes) as consumer:
        while len(seen) < 100:
            batch = await consumer.poll(max_records=7)
            seen.update(numbers_in(batch))
            assert is_complete(seen, batch.watermark)
            reported += [batch.watermark] if batch.watermark else []

    assert reported == sorted(reported)
    assert reported[-1] == at(99)


async def test_live_the_watermark_follows_the_records_handed_out(any_catalog):
    table = event_table(any_catalog, buckets=3, bucket_key="n")
    seen = set()

    async with Consumer(table, "reader", columns=["n"]) as consumer:
        writing = asyncio.create_task(asyncio.to_thread(write_in_tens, table, 60))
        while len(seen) < 60:
            seen.update(numbers_in(await next_of(consumer, 1)))
            assert is_complete(seen, consumer.watermark)
        await writing

        assert consumer.watermark == at(59)


async def test_a_paused_bucket_with_rows_holds_the_watermark_back(catalog):
    table = event_table(catalog, buckets=2)
    for n, bucket in [(1, 0), (2, 1), (3, 0)]:
        table.write(events(n), bucket=bucket)

    async with Consumer(table) as consumer:
        consumer.pause(1)
        assert numbers_in(await next_of(consumer, 2)) == [1, 3]
        assert consumer.watermark == at(1)
        consumer.resume()
        assert numbers_in(await next_of(consumer, 1)) == [2]
        assert consumer.watermark == at(3)


async def test_a_watermark_reaches_a_consumer_that_gets_no_rows(catalog):
    table = event_table(catalog, buckets=2)

    async with Consumer(table, buckets=[1]) as consumer:
        table.write(events(5), bucket=0)
        await until(lambda: consumer.watermark)
        batch = await consumer.poll(timeout=0)

    assert (len(batch), batch.watermark) == (0, at(5))


async def test_going_back_withdraws_the_watermark_until_the_rows_are_delivered_again(catalog):
    table = event_table(catalog)
    table.write(events(1, 2))

    async with Consumer(table) as consumer:
        await next_of(consumer, 2)
        await consumer.seek(to="earliest")
        await next_of(consumer, 1)
        assert consumer.watermark is None
        await next_of(consumer, 1)
        assert consumer.watermark == at(2)


@pytest.mark.parametrize("columns", [None, ["n"]])
async def test_late_rows_are_delivered_and_counted(catalog, columns):
    table = event_table(catalog)
    table.write(events(50, 10))

    async with Consumer(table, columns=columns) as consumer:
        await next_of(consumer, 2)
        table.write([*events(49, 50, 3, 60), {"n": 0, "at": None}])
        batch = await consumer.poll(timeout=None)

        assert numbers_in(batch) == [49, 50, 3, 60, 0]
        assert (batch.late_rows, consumer.late_rows) == (2, 2)


@pytest.mark.parametrize("by_option", [False, True], ids=["until_watermark", "scan.bounded.watermark"])
async def test_a_bounded_read_ends_with_the_commit_that_reaches_the_watermark(catalog, by_option):
    options = {"scan.bounded.watermark": int(at(25).timestamp() * 1000)} if by_option else {}
    table = event_table(catalog, buckets=2, options=options)
    write_in_tens(table, 60)
    table.compact(full=True)

    async with Consumer(table, until_watermark=None if by_option else at(25)) as consumer:
        assert sorted(numbers_in(await all_of(consumer))) == list(range(30))
        assert (consumer.finished, consumer.watermark) == (True, at(29))


async def test_a_bounded_read_whose_end_has_expired_ends_with_the_oldest_snapshot(catalog):
    table = event_table(catalog, options={"write-only": True})
    write_in_tens(table, 50)
    table.expire_snapshots(retain=2)

    async with Consumer(catalog.table("events"), until_watermark=at(5)) as consumer:
        assert numbers_in(await all_of(consumer)) == list(range(40))


async def test_a_bounded_read_waits_for_a_watermark_that_has_not_come_yet(catalog):
    table = event_table(catalog)

    async with Producer(table) as producer, Consumer(table, until_watermark=at(25)) as consumer:
        await producer.send_batch(events(10))
        await next_of(consumer, 1)
        assert not consumer.finished
        await producer.send_batch(events(20))
        await producer.advance_watermark(at(25))
        await producer.send_batch(events(30))

        assert numbers_in(await all_of(consumer)) == [20]


async def test_bounded_reads_under_one_id_go_on_from_each_other(catalog):
    table = event_table(catalog)
    write_in_tens(table, 40)
    runs = []

    for end in (5, 25, 15, 39):
        async with Consumer(table, "hourly", until_watermark=at(end)) as consumer:
            runs.append(numbers_in(await all_of(consumer)))

    assert runs == [list(range(10)), list(range(10, 30)), [], list(range(30, 40))]


async def test_without_follow_a_read_ends_even_if_the_watermark_is_never_reached(catalog):
    table = event_table(catalog)
    table.write(events(1))

    async with Consumer(table, until_watermark=at(25), follow=False) as consumer:
        assert numbers_in(await all_of(consumer)) == [1]


@pytest.mark.parametrize("growth", ["rescale", "dynamic buckets"])
async def test_a_members_watermark_and_end_wait_for_the_rows_of_new_buckets(catalog, growth):
    dynamic = {"primary_key": "n", "buckets": -1, "options": {"dynamic-bucket.target-row-num": 10}}
    table = event_table(catalog, **({"bucket_key": "n"} if growth == "rescale" else dynamic))
    seen = set()

    async with asyncio.timeout(PATIENCE_SECONDS), Consumer(table, "g", until_watermark=at(39)) as consumer:
        if growth == "rescale":
            table.rescale(4)
        table.write(events(*range(40)))
        while not consumer.finished:
            batch = await consumer.poll()
            seen.update(numbers_in(batch))
            assert is_complete(seen, batch.watermark)

    assert seen == set(range(40))
