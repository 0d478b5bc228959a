"""A record in one task's hand is not done because another task reads."""

import asyncio
import gc
import weakref

import pytest

from consumers import AlignedConsumer, Consumer
from tests.consumers.helpers import PATIENCE_SECONDS, append, committed, numbers, until


async def poll_one(consumer):
    [record] = await consumer.poll(None, max_records=1)
    return record


async def poll_in_a_task(consumer):
    [record] = await asyncio.create_task(consumer.poll(None, max_records=1))
    return record


async def iterate_once(consumer):
    async for record in consumer:
        return record
    raise AssertionError("There was no record.")


READS = {
    "poll": poll_one,
    "poll in a task": poll_in_a_task,
    "anext": anext,
    "async for": iterate_once,
    "wait_for": lambda consumer: asyncio.wait_for(anext(consumer), PATIENCE_SECONDS),
}
each_read = pytest.mark.parametrize("read", READS.values(), ids=READS)


@pytest.fixture
def table(catalog):
    return numbers(catalog, rows=10)


@pytest.fixture(params=["Consumer", "AlignedConsumer"])
def consumer(request, table):
    if request.param == "Consumer":
        return Consumer(table, "billing")
    return AlignedConsumer([table], "billing", max_drift=1)


class Worker:
    """A task that makes the calls that it is given, until one raises or `end` is called."""

    def __init__(self):
        self._calls, self._results = asyncio.Queue(), asyncio.Queue()
        self.task = asyncio.create_task(self._run())

    async def do(self, function, *arguments):
        self._calls.put_nowait((function, arguments))
        return await asyncio.wait_for(self._results.get(), PATIENCE_SECONDS)

    async def end(self, outcome=None):
        """With that result, or raising it."""
        self._calls.put_nowait((None, outcome))
        await asyncio.gather(self.task, return_exceptions=True)

    async def _run(self):
        while (call := await self._calls.get())[0] is not None:
            self._results.put_nowait(await call[0](*call[1]))
        if isinstance(call[1], BaseException):
            raise call[1]
        return call[1]


@each_read
async def test_the_position_waits_for_the_slowest_task(table, consumer, read):
    slow, fast = Worker(), Worker()
    async with consumer:
        await fast.do(read, consumer)
        assert (await slow.do(read, consumer)).offset == 1
        for _ in range(3):
            await fast.do(read, consumer)
        await fast.do(consumer.commit)
        assert committed(table) == {0: 1}

        assert (await slow.do(read, consumer)).offset == 5
        await fast.do(read, consumer)
        await consumer.commit()
        assert committed(table) == {0: 5}

        await slow.do(lambda: asyncio.wait_for(consumer.commit(), PATIENCE_SECONDS))
        assert committed(table) == {0: 6}
    assert committed(table) == {0: 6}  # the fast task is still working on its record
    await asyncio.gather(slow.end(), fast.end())


@pytest.mark.parametrize("read", [READS["anext"], READS["wait_for"]], ids=["anext", "wait_for"])
async def test_tasks_may_share_one_iterator(table, consumer, read):
    other = Worker()
    async with consumer:
        records = aiter(consumer)
        await read(records)
        await other.do(read, records)
        await read(records)
        await consumer.commit()
        assert committed(table) == {0: 1}
    await other.end()


async def test_an_error_leaves_every_tasks_record_undone(table, consumer):
    other = Worker()

    async def fail():
        async with consumer:
            await anext(consumer)
            await other.do(anext, consumer)
            await anext(consumer)
            await anext(consumer)
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await fail()
    assert committed(table) == {0: 1}
    await other.end()


@each_read
@pytest.mark.parametrize("is_in_a_task", [False, True])
async def test_a_single_readers_record_is_in_hand_until_its_next_read(table, consumer, read, is_in_a_task):
    async def read_one():
        return await read(consumer)

    async def fail_at_the_third():
        async with consumer:
            for _ in range(3):
                await (asyncio.create_task(read_one()) if is_in_a_task else read_one())
                await asyncio.sleep(0)
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await fail_at_the_third()
    assert committed(table) == {0: 2}


async def test_a_commit_covers_the_record_that_a_task_has_just_returned(table, consumer):
    async with consumer:
        await asyncio.create_task(poll_one(consumer))
        await consumer.commit()
        assert committed(table) == {0: 1}


async def test_another_thread_may_have_the_loop_read_and_commit(table, consumer):
    loop = asyncio.get_running_loop()

    def read_and_commit():
        for call in (consumer.__anext__, consumer.__anext__, consumer.commit):
            asyncio.run_coroutine_threadsafe(call(), loop).result(PATIENCE_SECONDS)

    async with consumer:
        await asyncio.to_thread(read_and_commit)
        assert committed(table) == {0: 2}


async def test_the_record_of_a_task_that_ends_well_is_done(table):
    worker = Worker()
    async with Consumer(table, "billing", commit_interval=0.01) as consumer:
        await worker.do(anext, consumer)
        await worker.do(anext, consumer)
        await worker.end()
        await until(lambda: committed(table) == {0: 2})


async def test_the_records_of_a_task_that_returns_a_result_are_done_while_another_waits(table):
    worker = Worker()
    async with Consumer(table, "billing", commit_interval=0.01) as consumer:
        await worker.do(consumer.poll, None)
        waiting = asyncio.create_task(consumer.poll(None))
        await worker.end("a result")
        await until(lambda: committed(table) == {0: 10})
        waiting.cancel()


@pytest.mark.parametrize("error", [ZeroDivisionError(), asyncio.CancelledError()], ids=repr)
async def test_the_position_waits_for_the_record_of_a_task_that_failed(table, consumer, error, caplog):
    worker = Worker()
    async with consumer:
        await anext(consumer)
        await worker.do(anext, consumer)
        await worker.end(error)
        await consumer.poll(None)
        await consumer.commit()
        assert committed(table) == {0: 1}
    assert committed(table) == {0: 1}
    assert "The position in buckets [0] waits" in caplog.text


@pytest.mark.parametrize(("outcome", "resumes_at"), [(None, 2), (ZeroDivisionError(), 0)], ids=repr)
async def test_a_bucket_moves_once_the_task_with_its_records_has_ended(catalog, outcome, resumes_at):
    table, worker = numbers(catalog, buckets=3), Worker()
    append(table, 2, bucket=1)
    async with Consumer(table, "billing", commit_interval=3600) as first:
        await worker.do(first.poll, None)
        async with Consumer(table, "billing", buckets=[1, 2]) as second:
            await until(lambda: second.assignment)
            await first.poll(0)
            assert second.assignment == {2}
            await worker.end(outcome)
            await until(lambda: second.assignment == {1, 2})
            assert second.position(1) == resumes_at


async def test_run_in_a_task_counts_as_its_callers_next_read(table):
    offsets = []
    async with Consumer(table, "billing", follow=False) as consumer:
        await anext(consumer)
        await asyncio.create_task(consumer.run(lambda record: offsets.append(record.offset), concurrency=1))
        assert (offsets, committed(table)) == (list(range(1, 10)), {0: 10})


async def test_a_task_does_not_keep_the_consumers_that_it_has_closed(catalog):
    table = numbers(catalog, rows=2)
    async with Consumer(table, "billing") as consumer:
        await anext(consumer)
    kept = weakref.ref(table)  # whatever keeps the consumer's delivery keeps its table too
    del consumer, table
    await until(lambda: gc.collect() is not None and kept() is None)
