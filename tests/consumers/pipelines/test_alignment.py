import asyncio
from datetime import timedelta

import pytest

from consumers import AlignedConsumer, Consumer
from queue_tables import InvalidArgumentError
from tests.consumers.pipelines.events import all_of, at, event_table, events, lag_of, next_of, numbers_in
from tests.producers.faults import PATIENCE_SECONDS, until


@pytest.fixture
def tables(catalog):
    return [event_table(catalog, name, buckets=2, bucket_key="n") for name in ("left", "right")]


def write_each(table, seconds):
    for n in seconds:
        table.write(events(n))


def largest_lead(records):
    """How far a table's watermark was ahead of the other's when it was read once more."""
    reached, leads = {"default.left": 0, "default.right": 0}, []
    for record in records:
        leads.append(reached[record.table] - min(reached.values()))
        reached[record.table] = max(reached[record.table], record.value["n"])
    return max(leads)


async def is_silent(consumer):
    return len(await consumer.poll(timeout=0.2)) == 0


@pytest.mark.parametrize("merged", [False, True], ids=["small files", "merged"])
async def test_in_a_backlog_no_table_is_read_while_it_is_more_than_the_drift_ahead(tables, merged):
    write_each(tables[0], range(0, 61, 2))
    write_each(tables[1], range(0, 61, 6))
    if merged:
        for table in tables:
            table.compact(full=True)

    async with AlignedConsumer(tables, max_drift=timedelta(seconds=5), follow=False) as consumer:
        records = await all_of(consumer)
        assert (consumer.finished, consumer.watermark) == (True, at(60))

    assert sorted(numbers_in(records)) == sorted([*range(0, 61, 2), *range(0, 61, 6)])
    assert largest_lead(records) <= 5 + 2  # and one commit


async def test_live_a_table_that_runs_ahead_is_paused_until_the_other_catches_up(tables):
    left, right = tables
    async with AlignedConsumer(tables, max_drift=10) as consumer:
        write_each(right, [0])
        write_each(left, [0, 10, 20, 30, 40])
        assert sorted(numbers_in(await next_of(consumer, 4))) == [0, 0, 10, 20]
        assert await is_silent(consumer)
        assert consumer.watermarks == {left.name: at(20), right.name: at(0)}

        write_each(right, [15])
        assert numbers_in(await next_of(consumer, 2)) == [15, 30]
        assert await is_silent(consumer)
        assert consumer.watermark == at(15)


async def test_a_batch_has_one_tables_rows_and_the_watermark_of_all(tables):
    write_each(tables[0], [1, 50])
    write_each(tables[1], [2, 60])
    waiting = {1, 2, 50, 60}

    async with AlignedConsumer(tables, max_drift=0, follow=False) as consumer:
        while waiting:
            batch = await consumer.poll(max_records=1)
            waiting -= set(numbers_in(batch))
            assert {record.table for record in batch} <= {batch.table}
            assert batch.watermark is None or all(at(n) > batch.watermark for n in waiting)


async def test_a_quiet_table_holds_the_others_back_until_it_is_idle_and_again_when_it_wakes(tables, clock):
    left, right = tables
    write_each(left, [10, 20, 30])

    async with AlignedConsumer(tables, max_drift=1, idle_timeout=600) as consumer:
        assert numbers_in(await next_of(consumer, 1)) == [10]
        assert await is_silent(consumer)
        assert consumer.watermark is None
        clock.ahead_seconds = 601
        assert sorted(numbers_in(await next_of(consumer, 2))) == [20, 30]
        assert consumer.watermark == at(30)

        write_each(right, [5])
        assert numbers_in(await next_of(consumer, 1)) == [5]
        write_each(left, [40])
        assert await is_silent(consumer)
        assert consumer.watermark == at(30)


async def test_with_no_idle_timeout_a_quiet_table_is_waited_for_for_ever(tables, clock):
    write_each(tables[0], [10, 20])

    async with AlignedConsumer(tables, max_drift=1, idle_timeout=None) as consumer:
        await next_of(consumer, 1)
        assert await is_silent(consumer)
        clock.ahead_seconds = 10**6
        assert await is_silent(consumer)


async def test_when_all_tables_are_idle_the_highest_watermark_stands(tables, clock):
    write_each(tables[0], [10])
    write_each(tables[1], [20])

    async with AlignedConsumer(tables, max_drift=100) as consumer:
        await next_of(consumer, 2)
        assert consumer.watermark == at(10)
        clock.ahead_seconds = 61
        assert consumer.watermark == at(20)


async def test_stopping_does_not_release_the_watermark(tables):
    write_each(tables[0], [10, 20, 30])

    async with AlignedConsumer(tables, max_drift=0) as consumer:
        await next_of(consumer, 1)
        write_each(tables[1], [100])  # any sooner, and the first table's commits could come as one
        await next_of(consumer, 1)
        consumer.stop()

        assert await all_of(consumer) == []
        assert consumer.watermark == at(10)


async def test_a_table_that_has_ended_holds_nobody_back(tables):
    write_each(tables[0], [10, 20, 30])

    async with AlignedConsumer(tables, max_drift=0, idle_timeout=None, follow=False) as consumer:
        assert sorted(numbers_in(await all_of(consumer))) == [10, 20, 30]


async def test_a_consumer_id_resumes_at_the_exact_row_of_each_table(tables):
    for index, table in enumerate(tables):
        for start in range(index * 5, 60, 10):
            table.write(events(*range(start, start + 5)))

    async with AlignedConsumer(tables, "join", max_drift=5) as consumer:
        first = await next_of(consumer, 23)
    async with AlignedConsumer(tables, "join", max_drift=5, follow=False) as consumer:
        rest = await all_of(consumer)

    assert sorted(numbers_in(first + rest)) == list(range(60))


async def test_without_auto_commit_only_commit_stores_the_positions(tables):
    for table in tables:
        write_each(table, [1, 2])

    async with AlignedConsumer(tables, "join", auto_commit=False, max_drift=0) as consumer:
        await next_of(consumer, 2)
        await consumer.commit()
        await next_of(consumer, 2)

    assert [lag_of(table) for table in tables] == [1, 1]


async def test_members_share_the_tables_and_do_not_wait_for_one_whose_buckets_others_have(catalog):
    wide, narrow = event_table(catalog, "wide", buckets=2), event_table(catalog, "narrow")
    seen = []

    async def consume(member):
        async for record in member:
            seen.append(record.value["n"])

    one, other = (AlignedConsumer([wide, narrow], "join", max_drift=1, idle_timeout=None) for _ in range(2))
    async with one, other, asyncio.TaskGroup() as tasks:
        for member in (one, other):
            tasks.create_task(consume(member))
        for n in range(0, 40, 4):
            await asyncio.to_thread(wide.write, events(n, n + 1))
            await asyncio.to_thread(narrow.write, events(n + 2))
        await until(lambda: len(seen) >= 30 and one.watermark and other.watermark)
        one.stop()
        other.stop()

    assert sorted(seen) == [n for n in range(40) if n % 4 != 3]


async def test_the_watermark_starts_again_when_a_bucket_with_older_rows_is_gained(catalog):
    table = event_table(catalog, buckets=2)
    table.write(events(1, 2), bucket=0)
    table.write(events(50), bucket=1)
    holder = await Consumer(table, "join", buckets=[0]).__aenter__()

    async with AlignedConsumer([table], "join", max_drift=0) as consumer:
        assert numbers_in(await next_of(consumer, 1)) == [50]
        assert consumer.watermark == at(50)
        await holder.__aexit__(None, None, None)
        batch = await consumer.poll(timeout=PATIENCE_SECONDS, max_records=1)

    assert (numbers_in(batch), batch.watermark) == ([1], None)


def test_the_tables_must_be_a_list_of_different_ones(tables):
    for wrong in ([], tables[0], [tables[0], tables[0]], ["left"]):
        with pytest.raises(InvalidArgumentError):
            AlignedConsumer(wrong, max_drift=1)
