import asyncio
import errno
import random
import signal

import pytest

from consumers import Consumer
from producers import Producer
from queue_tables import (
    CommitFailedError,
    CommitUnknownError,
    FencedError,
    InvalidArgumentError,
    InvalidRecordError,
    UnsupportedFeatureError,
)
from queue_tables.core.commit.protocol import commit
from queue_tables.core.metadata.state import ProducerState
from queue_tables.table import store_of
from tests.consumers.pipelines import doubling_program
from tests.consumers.pipelines.doubling_program import doubled
from tests.consumers.pipelines.events import at, event_table, events, lag_of, numbers_in
from tests.producers.faults import until
from tests.producers.processes import address_of, running
from tests.producers.reading import batch_of, commits_of, data_files_on_disk, stored


@pytest.fixture
def source(catalog):
    table = event_table(catalog, "source")
    table.write(events(*range(10)))
    return table


@pytest.fixture
def results(catalog):
    return catalog.create_table("results", {"n": int}, options={"write-only": True})


async def transform_all(source, results, function=doubled, max_records=3, **arguments):
    async with Consumer(source, "doubler", follow=False, **arguments) as consumer:
        await consumer.transform(function, into=results, max_records=max_records)


def doubles(count):
    return list(range(0, 2 * count, 2))


async def test_each_batch_is_one_commit_and_a_second_run_takes_only_new_rows(source, results):
    await transform_all(source, results)
    source.write(events(10))
    await transform_all(source, results)

    assert stored(results) == doubles(11)
    assert [rows for rows, _ in commits_of(results) if rows] == [3, 3, 3, 1, 1]
    assert lag_of(source) == 0


async def test_a_position_that_a_newer_version_stored_is_refused(source, results):
    await transform_all(source, results)
    [name] = results.producers()["producer_id"].to_pylist()
    newer = ProducerState(owner="", marker={"version": 2})
    commit(store_of(results), lambda draft: draft.editor.put("producers", name, newer))
    source.write(events(10))

    with pytest.raises(UnsupportedFeatureError, match="Upgrade"):
        await transform_all(source, results)
    assert stored(results) == doubles(10)


async def test_a_function_may_be_async_and_return_arrow_or_nothing(source, results):
    async def later_rows(batch):
        return batch.to_arrow().select(["n"]) if numbers_in(batch)[0] >= 6 else None

    await transform_all(source, results, later_rows)

    assert (stored(results), lag_of(source)) == ([6, 7, 8, 9], 0)


async def test_positions_are_kept_for_each_partition_and_bucket(catalog, results):
    source = catalog.create_table("source", {"n": int, "day": str}, buckets=2, partition_by="day")
    for start in (0, 20):
        source.write([{"n": n, "day": f"d{n % (3 + start)}"} for n in range(start, start + 20)])
        await transform_all(source, results, max_records=7)

    assert sorted(stored(results)) == doubles(40)


async def test_processes_killed_at_random_points_store_each_result_once(any_catalog, request):
    source = any_catalog.create_table("source", {"n": int}, buckets=4, bucket_key="n")
    results = any_catalog.create_table("results", {"n": int}, buckets=2)
    source.write(batch_of(3000))
    address = address_of(any_catalog, request)

    async def kill_repeatedly(chance):
        for _ in range(2):
            async with running(doubling_program, address) as member:
                for _ in range(chance.randint(2, 8)):
                    assert await member.stdout.readline()
                await asyncio.sleep(chance.uniform(0, 0.02))  # somewhere in a commit

    await asyncio.gather(kill_repeatedly(random.Random(1)), kill_repeatedly(random.Random(2)))
    assert stored(results)
    await transform_all(source, results, max_records=1000)

    assert sorted(stored(results)) == doubles(3000)
    results.verify()


async def test_a_member_that_wakes_after_losing_its_buckets_repeats_no_result(catalog, results, request):
    source = catalog.create_table("source", {"n": int}, buckets=2)
    source.write(batch_of(3000))

    async with running(doubling_program, address_of(catalog, request)) as member:
        await member.stdout.readline()
        member.send_signal(signal.SIGSTOP)
        await transform_all(source, results, max_records=1000)
        source.write(batch_of(3000, 3010))
        member.send_signal(signal.SIGCONT)
        await until(lambda: len(stored(results)) >= 3010)

    assert sorted(stored(results)) == doubles(3010)


async def test_a_member_that_joins_and_leaves_meanwhile_changes_no_result(catalog, results):
    source = catalog.create_table("source", {"n": int}, buckets=4)
    helped, count = [], 0

    def help_out(batch):
        helped.append(len(batch))
        return doubled(batch)

    async with Consumer(source, "doubler") as staying:
        running_on = asyncio.create_task(staying.transform(doubled, into=results, max_records=5))
        async with Consumer(source, "doubler") as passing:
            helping = asyncio.create_task(passing.transform(help_out, into=results, max_records=5))
            while len(helped) < 3:
                await asyncio.to_thread(source.write, batch_of(count, count := count + 40))
            passing.stop()
            await helping
        await until(lambda: len(stored(results)) >= count)
        staying.stop()
        await running_on

    assert sorted(stored(results)) == doubles(count)


async def test_the_inputs_watermark_reaches_the_output_with_the_last_of_its_rows(source, results):
    await transform_all(source, results)

    assert commits_of(results) == [(3, None), (3, None), (3, None), (1, at(9).timestamp() * 1000)]


async def test_a_watermark_without_rows_is_passed_on_whatever_the_outputs_own_times(catalog, source):
    results = event_table(catalog, "results")

    async with Consumer(source, "shifter", until_watermark=at(50)) as consumer, Producer(source) as producer:
        task = asyncio.create_task(consumer.transform(lambda batch: events(1000), into=results))
        await until(lambda: results.watermark() == at(9))
        await producer.advance_watermark(at(50))
        await task

    assert (stored(results), results.watermark()) == ([1000], at(50))


async def test_the_output_follows_its_own_event_time_if_the_input_has_none(catalog):
    source, results = catalog.create_table("source", {"n": int}), event_table(catalog, "results")
    source.write(batch_of(8))

    await transform_all(source, results, lambda batch: events(*numbers_in(batch)))

    assert results.watermark() == at(7)


async def test_the_outputs_watermark_waits_for_the_slowest_bucket(catalog, results):
    source = event_table(catalog, "source", buckets=2)
    source.write(events(1, 2))
    await transform_all(source, results, buckets=[0])
    assert results.watermark() is None

    source.write(events(3, 4))
    await transform_all(source, results, buckets=[1])
    assert results.watermark() == at(2)


@pytest.mark.parametrize(
    ("mistake", "error"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: [{"n": "x"}], InvalidRecordError)]
)
async def test_a_batch_that_fails_stores_nothing_and_is_next_in_line(source, results, mistake, error):
    async with Consumer(source, "doubler", follow=False) as consumer:

        async def fail_on_four(batch):
            await consumer.commit()  # which must not pass the rows in hand
            return mistake() if 4 in numbers_in(batch) else doubled(batch)

        with pytest.raises(error):
            await consumer.transform(fail_on_four, into=results, max_records=3)
    assert (stored(results), lag_of(source)) == (doubles(3), 7)

    await transform_all(source, results)
    assert stored(results) == doubles(10)


async def test_an_output_that_refuses_the_commit_leaves_the_position_and_no_file(source, results, disk):
    with (
        disk.failing("create", "/results/queue/journal/", errno.EACCES),
        pytest.raises(CommitFailedError, match="Permission denied"),
    ):
        await transform_all(source, results)

    assert (lag_of(source), data_files_on_disk(results)) == (10, [])


@pytest.mark.parametrize("step", ["link", "linked"])
async def test_a_commit_with_an_unknown_outcome_counts_once(catalog, source, results, disk, step):
    with disk.hanging(step, "/results/queue/journal/"), pytest.raises(CommitUnknownError):
        await transform_all(source, results, timeout=2.0)

    await transform_all(source, catalog.table("results"), max_records=4)

    assert stored(results) == doubles(10)


async def test_a_cancelled_transform_can_be_started_again(source, results, disk):
    async with Consumer(source, "doubler", follow=False) as consumer:
        with disk.hanging("link", "/results/queue/journal/") as fault:
            task = asyncio.create_task(consumer.transform(doubled, into=results, max_records=3))
            await fault.reached()
            task.cancel()
            await asyncio.wait([task])
        await consumer.transform(doubled, into=results)

    assert stored(results) == doubles(10)


@pytest.mark.parametrize(
    "start_anew",
    [
        lambda table: table.reset_consumer("doubler", "earliest"),
        lambda table: table.delete_consumer("doubler"),
    ],
    ids=["reset", "deleted"],
)
async def test_after_the_consumer_id_is_reset_the_rows_are_transformed_again(source, results, start_anew):
    await transform_all(source, results)

    start_anew(source)
    await transform_all(source, results)

    assert stored(results) == doubles(10) * 2


async def test_a_forced_reset_fences_a_running_transform(source, results):
    async def run_until_reset():
        async with Consumer(source, "doubler") as consumer:
            await consumer.transform(doubled, into=results)

    task = asyncio.create_task(run_until_reset())
    await until(lambda: stored(results))
    await asyncio.to_thread(source.reset_consumer, "doubler", "earliest", force=True)
    with pytest.raises(FencedError, match="reset"):
        await task

    await transform_all(source, results)
    assert stored(results) == doubles(10) * 2


async def test_inputs_with_the_same_consumer_id_have_positions_of_their_own(catalog, source, results):
    other = catalog.create_table("other", {"n": int})
    other.write(batch_of(10, 15))

    await transform_all(source, results)
    await transform_all(other, results)

    assert stored(results) == doubles(15)


async def test_misuse_is_refused_before_a_row_is_read(source, results):
    async with Consumer(source) as anonymous, Consumer(source, "doubler") as named:
        for consumer, function, into, problem in [
            (anonymous, doubled, results, "consumer_id"),
            (named, doubled, source, "another table"),
            (named, doubled, "results", "Expected a Table"),
            (named, None, results, "function"),
        ]:
            with pytest.raises(InvalidArgumentError, match=problem):
                await consumer.transform(function, into=into)

    assert lag_of(source) == 10
