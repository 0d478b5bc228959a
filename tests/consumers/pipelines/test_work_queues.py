import asyncio
import random
import signal
import threading
import time
from collections import Counter
from itertools import pairwise

import pytest

from consumers import Consumer
from queue_tables import InvalidArgumentError
from tests.consumers.pipelines import worker_program
from tests.consumers.pipelines.events import all_of, lag_of, numbers_in
from tests.producers.faults import PATIENCE_SECONDS, until
from tests.producers.processes import address_of, running


def job_table(catalog, count, **arguments):
    table = catalog.create_table("jobs", {"n": int, "user": str}, **arguments)
    table.write([{"n": n, "user": f"u{n % 7}"} for n in range(count)])
    return table


async def run_all(table, handler, columns=None, **arguments):
    async with Consumer(table, "workers", follow=False, columns=columns) as consumer:
        await consumer.run(handler, **arguments)


async def left_over(table):
    async with Consumer(table, "workers", follow=False) as consumer:
        return sorted(numbers_in(await all_of(consumer)))


class Work:
    """A handler that takes a varying number of turns of the event loop."""

    def __init__(self, release=None):
        self.running, self.done, self.most_at_once = set(), [], 0
        self._chance, self._release = random.Random(0), release

    async def handle(self, record):
        self.running.add(n := record.value["n"])
        self.most_at_once = max(self.most_at_once, len(self.running))
        if self._release is not None:
            await self._release.wait()
        for _ in range(self._chance.randint(1, 20)):
            await asyncio.sleep(0)
        self.running.remove(n)
        self.done.append(n)


async def test_as_many_calls_run_at_once_as_allowed_and_no_more(any_catalog):
    table, work = job_table(any_catalog, 200), Work()

    await run_all(table, work.handle, concurrency=5)

    assert (work.most_at_once, sorted(work.done), lag_of(table)) == (5, list(range(200)), 0)


async def test_plain_functions_run_side_by_side_in_threads(catalog):
    table, together, done = job_table(catalog, 12), threading.Barrier(4, timeout=PATIENCE_SECONDS), []

    await run_all(
        table, lambda record: done.append((together.wait(), record.offset)), concurrency=4, retries=0
    )

    assert sorted(offset for _, offset in done) == list(range(12))


@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ({"bucket_key": "user", "buckets": 2}, {}),
        ({"bucket_key": "user", "buckets": 4}, {"columns": ["n"]}),
        ({}, {"key": "user"}),
        ({}, {"key": lambda record: record.value["n"] % 7}),
    ],
    ids=["bucket key", "bucket key not read", "column", "function"],
)
async def test_each_key_keeps_its_order_through_retries_while_others_run_beside_it(catalog, shape, arguments):
    table, work, failed = job_table(catalog, 200, **shape), Work(), set()

    async def fail_now_and_then(record):
        if (n := record.value["n"]) % 10 == 0 and n not in failed:
            failed.add(n)
            raise ConnectionError
        await work.handle(record)

    await run_all(table, fail_now_and_then, backoff=0.001, **arguments)

    assert sorted(work.done, key=lambda n: n % 7) == sorted(range(200), key=lambda n: n % 7)
    assert work.most_at_once > 1


async def test_a_failing_call_is_retried_after_pauses_that_double(catalog, clock):
    pauses, times = [], []
    clock.jitter = lambda seconds: pauses.append(seconds) or seconds

    async def fail_three_times(record):
        times.append(time.monotonic())
        if len(times) <= 3:
            raise TimeoutError

    await run_all(job_table(catalog, 1), fail_three_times, retries=3, backoff=0.015)

    assert pauses == [0.015, 0.03, 0.06]
    assert all(b - a >= 0.9 * pause for (a, b), pause in zip(pairwise(times), pauses, strict=True))


async def test_without_a_dead_letter_table_the_error_is_raised_and_the_record_is_next(catalog):
    table, calls = job_table(catalog, 10), Counter()

    def fail_on_four(record):
        calls[record.offset] += 1
        if record.offset == 4:
            raise KeyError("no such account")

    with pytest.raises(KeyError, match="offset 4 of bucket 0"):
        await run_all(table, fail_on_four, key=lambda record: "all", retries=2, backoff=0)

    assert calls == {0: 1, 1: 1, 2: 1, 3: 1, 4: 3}
    assert await left_over(table) == [4, 5, 6, 7, 8, 9]


async def test_a_failure_does_not_wait_for_other_records_to_back_off(catalog):
    class NotRetried(BaseException):
        pass

    async def fail(record):
        raise ConnectionError if record.offset == 0 else NotRetried

    table = job_table(catalog, 2)
    with pytest.raises(NotRetried):
        async with asyncio.timeout(PATIENCE_SECONDS):
            await run_all(table, fail, backoff=3600)

    assert await left_over(table) == [0, 1]


async def test_a_handler_that_awaits_a_cancelled_task_fails_like_any_other(catalog):
    async def fail(record):
        raise asyncio.CancelledError

    with pytest.raises(RuntimeError, match="awaited something that was cancelled"):
        await run_all(job_table(catalog, 1), fail, retries=1, backoff=0)


async def test_a_handler_that_raises_stop_iteration_fails_like_any_other(catalog):
    with pytest.raises((StopIteration, RuntimeError)):
        async with asyncio.timeout(10):
            await run_all(job_table(catalog, 1), lambda record: next(iter(())), retries=0)


async def test_the_position_passes_only_finished_records(catalog):
    table, release, done = job_table(catalog, 20), asyncio.Event(), []

    async def stall_on_five(record):
        if record.offset == 5:
            await release.wait()
        done.append(record.offset)

    async with Consumer(table, "workers", follow=False, commit_interval=0.01) as consumer:
        task = asyncio.create_task(consumer.run(stall_on_five))
        await until(lambda: len(done) == 19 and lag_of(table) == 15)
        await consumer.commit()
        assert lag_of(table) == 15
        release.set()
        await task

        assert lag_of(table) == 0


async def test_cancelling_run_cancels_the_calls_and_their_records_come_again(catalog):
    table, stalled = job_table(catalog, 10), Work(asyncio.Event())

    async def stall_from_three_on(record):
        if record.offset >= 3:
            await stalled.handle(record)

    tasks = asyncio.all_tasks()
    task = asyncio.create_task(run_all(table, stall_from_three_on, concurrency=2))
    await until(lambda: len(stalled.running) == 2)
    task.cancel()
    await asyncio.wait([task])

    assert task.cancelled()
    assert asyncio.all_tasks() == tasks
    assert await left_over(table) == list(range(3, 10))


async def test_stop_finishes_what_was_taken_and_leaves_exactly_the_rest(catalog):
    table, work = job_table(catalog, 300, buckets=2, bucket_key="user"), Work(release := asyncio.Event())

    async with Consumer(table, "workers") as consumer:
        task = asyncio.create_task(consumer.run(work.handle, concurrency=2))
        await until(lambda: work.running)
        consumer.stop()
        release.set()
        await task

    assert 0 < len(work.done) <= 16
    assert sorted(work.done + await left_over(table)) == list(range(300))


async def test_a_bucket_moves_to_a_new_member_only_after_its_calls_have_ended(catalog):
    table, release = job_table(catalog, 100), asyncio.Event()
    held, free = Work(release), Work()

    async with Consumer(table, "workers") as first:
        tasks = [asyncio.create_task(first.run(held.handle, concurrency=2))]
        await until(lambda: held.running)
        async with Consumer(table, "workers", buckets=[0]) as second:
            tasks.append(asyncio.create_task(second.run(free.handle)))
            await first.commit()
            assert (first.assignment, second.assignment) == ({0}, set())
            release.set()
            await until(lambda: second.assignment)
            table.write({"n": 100})
            await until(lambda: 100 in free.done)
            first.stop()
            second.stop()
            await asyncio.gather(*tasks)

    assert sorted(held.done + free.done) == list(range(101))


async def test_sigterm_drains_a_process_which_commits_and_exits_cleanly(catalog, request):
    table = job_table(catalog, 500)

    async with running(worker_program, address_of(catalog, request)) as process:
        first_line = await process.stdout.readline()
        process.terminate()
        lines = [line.split() for line in (first_line + await process.stdout.read()).decode().splitlines()]
        assert await process.wait() == 0

    began, ended = (sorted(int(n) for step, n in lines if step == wanted) for wanted in ("began", "ended"))
    assert began == ended
    assert len(ended) < 500
    assert ended + await left_over(table) == list(range(500))


async def test_the_programs_sigterm_handler_is_back_after_run(catalog):
    table, before, during = job_table(catalog, 1), signal.getsignal(signal.SIGTERM), []

    await run_all(table, lambda record: during.append(signal.getsignal(signal.SIGTERM)))

    assert signal.getsignal(signal.SIGTERM) is before
    assert during != [before]


async def test_run_works_outside_the_main_thread(catalog):
    table, work = job_table(catalog, 5), Work()

    await asyncio.to_thread(asyncio.run, run_all(table, work.handle))

    assert sorted(work.done) == list(range(5))


def generator(record):
    yield record


@pytest.mark.parametrize(
    "arguments",
    [{"handler": None}, {"handler": generator}, {"concurrency": 0}, {"retries": -1}, {"key": "colour"}],
    ids=["no handler", "generator", "concurrency", "retries", "key"],
)
async def test_bad_arguments_are_refused_before_a_record_is_taken(catalog, arguments):
    table = job_table(catalog, 3)

    with pytest.raises(InvalidArgumentError, match=next(iter(arguments))):
        await run_all(table, **{"handler": print, **arguments})

    assert lag_of(table) == 3


async def test_an_error_in_the_key_function_loses_no_record(catalog):
    table, work = job_table(catalog, 10), Work()

    with pytest.raises(ZeroDivisionError):
        await run_all(table, work.handle, key=lambda record: 1 / (record.offset - 5))

    assert set(work.done + await left_over(table)) == set(range(10))


@pytest.mark.parametrize("retries", [0, 3])
async def test_cancelling_stops_at_once_though_a_handlers_clean_up_fails(catalog, retries):
    table, calls = job_table(catalog, 3), []
    dead = catalog.create_dead_letter_table("dead", table)

    async def handle(record):
        calls.append(record.value["n"])
        try:
            await asyncio.sleep(PATIENCE_SECONDS if len(calls) == 1 else 0)
        except asyncio.CancelledError:
            raise ConnectionError from None

    run = asyncio.create_task(run_all(table, handle, key=lambda _: 0, retries=retries, dead_letter=dead))
    await until(lambda: calls)
    run.cancel()
    await asyncio.gather(run, return_exceptions=True)

    assert (calls, len(dead.read()), await left_over(table)) == ([0], 0, [0, 1, 2])
