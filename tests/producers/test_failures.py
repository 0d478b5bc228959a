import asyncio
import errno

import numpy as np
import pyarrow as pa
import pytest

from producers import Producer
from queue_tables import CommitFailedError, CommitUnknownError, DeadlineExceededError, QueueTablesError
from queue_tables.table import store_of
from tests.producers.faults import PATIENCE_SECONDS, until
from tests.producers.reading import batch_of, data_files_on_disk, stored

SHORT = 0.3  # for a deadline that is meant to pass
LONG_ENOUGH = 2.0  # for one that must not pass before the commit has reached the fault


async def opened(table, **arguments):
    return await Producer(table, **arguments).__aenter__()


async def commit_has_ended(table):
    await until(lambda: not store_of(table).writer.lock.locked())


async def test_send_waits_while_the_buffer_is_full_and_goes_on_when_there_is_room(numbers, disk):
    accepted = []

    async def send_many():
        for n in range(100):
            accepted.append(await producer.send({"n": n}))

    async with Producer(numbers, buffer_bytes=3000) as producer:
        with disk.hanging("link") as fault:
            sending = asyncio.create_task(send_many())
            await fault.reached()
            assert 1 < len(accepted) < 12
        await sending

    assert stored(numbers) == list(range(100))


async def test_a_send_that_finds_no_room_by_its_deadline_is_not_sent(numbers, disk):
    with disk.hanging("create"):
        producer = await opened(numbers, buffer_bytes=1, timeout=SHORT)
        await producer.send({"n": 1})
        with pytest.raises(DeadlineExceededError, match="buffer stayed full"):
            await producer.send({"n": 2})
        with pytest.raises(CommitFailedError):
            await producer.close()


async def test_a_store_that_hangs_before_the_snapshot_fails_send_flush_and_close_for_certain(numbers, disk):
    with disk.hanging("create"):
        producer = await opened(numbers, timeout=SHORT)
        with pytest.raises(CommitFailedError, match="stored nothing"):
            await producer.send_and_wait({"n": 1})
        for call in (producer.flush, producer.close):
            with pytest.raises(CommitFailedError):
                await call()

    await commit_has_ended(numbers)
    assert stored(numbers) == []
    await until(lambda: not data_files_on_disk(numbers))


async def test_a_store_that_hangs_on_the_snapshot_makes_that_commit_unknown_and_later_ones_failed(
    numbers, disk
):
    with disk.hanging("link") as fault:
        producer = await opened(numbers, timeout=LONG_ENOUGH)
        in_doubt = await producer.send({"n": 1})
        await fault.reached()
        behind = await producer.send({"n": 2})
        with pytest.raises(CommitUnknownError, match="may or may not"):
            await producer.close()

    assert isinstance(in_doubt.exception(), CommitUnknownError)
    assert isinstance(behind.exception(), CommitFailedError)
    await commit_has_ended(numbers)
    assert stored(numbers) == [1]


async def test_opening_a_named_producer_has_a_deadline_too(numbers, disk):
    with disk.hanging("create"), pytest.raises(CommitFailedError):
        await opened(numbers, producer_id="loader", timeout=SHORT)


async def test_a_commit_that_is_retried_until_its_deadline_names_the_cause(numbers, disk):
    producer = await opened(numbers, timeout=SHORT)
    with disk.failing("create", error=errno.ENOSPC):
        await producer.send({"n": 1})
        with pytest.raises(CommitFailedError, match="No space left"):
            await producer.close()


@pytest.mark.parametrize("step", ["create", "link", "linked"])
@pytest.mark.parametrize("buffer_bytes", [100, 2**20], ids=["written ahead", "buffered"])
async def test_a_passing_fault_is_retried_and_stores_the_rows_once(numbers, disk, step, buffer_bytes):
    with disk.failing(step, times=1) as fault:
        async with Producer(numbers, buffer_bytes=buffer_bytes) as producer:
            await producer.send_batch(batch_of(100))

    assert fault.hits == 1
    assert stored(numbers) == list(range(100))


async def test_nothing_is_stored_behind_a_commit_that_failed_for_good(numbers, disk):
    producer = await opened(numbers, buffer_bytes=2000)
    await producer.send_and_wait({"n": 0})
    with disk.hanging("create", "/journal/") as held, disk.failing("create", "/journal/", errno.EACCES):
        failed = await producer.send({"n": 1})
        await held.reached()
        files = len(data_files_on_disk(numbers))
        behind = [await producer.send({"n": 2}), asyncio.create_task(producer.send_batch(batch_of(1000)))]
        await until(lambda: len(data_files_on_disk(numbers)) > files)
        held.lifted.set()
        errors = await asyncio.gather(failed, *behind, return_exceptions=True)

    assert [type(error) for error in errors] == [CommitFailedError] * 3
    assert all("Permission denied" in str(error) for error in errors)
    untouched = iter([{"n": 4}])
    for call in (producer.send({"n": 3}), producer.send_batch(untouched), producer.flush(), producer.close()):
        with pytest.raises(CommitFailedError):
            await call
    assert list(untouched) == [{"n": 4}]
    assert stored(numbers) == [0]
    await until(lambda: len(data_files_on_disk(numbers)) == 1)


async def test_leaving_the_block_reports_a_failure_that_nobody_waited_for(numbers, disk):
    with disk.failing("create", error=errno.EACCES), pytest.raises(CommitFailedError):
        async with Producer(numbers) as producer:
            await producer.send({"n": 1})


async def test_a_failure_to_close_is_noted_on_the_error_that_left_the_block(numbers, disk):
    async def send_and_crash():
        async with Producer(numbers) as producer:
            await producer.send({"n": 1})
            raise ZeroDivisionError

    with disk.failing("create", error=errno.EACCES), pytest.raises(ZeroDivisionError, match="stored nothing"):
        await send_and_crash()


async def test_a_producer_whose_table_was_dropped_fails_and_does_not_bring_it_back(catalog):
    producer = await opened(catalog.create_table("numbers", {"n": int}), timeout=LONG_ENOUGH)
    await producer.send_and_wait({"n": 1})
    catalog.drop_table("numbers")

    await producer.send({"n": 2})
    with pytest.raises(QueueTablesError):
        await producer.close()
    assert catalog.tables() == []


async def test_a_large_batch_whose_files_hang_fails_alone_and_leaves_none(numbers, disk):
    async with Producer(numbers, buffer_bytes=100, timeout=SHORT) as producer:
        with disk.hanging("create"), pytest.raises(DeadlineExceededError, match="send it again"):
            await producer.send_batch(batch_of(1000))

    await until(lambda: any(".parquet" in path for path in disk.created) and not data_files_on_disk(numbers))
    assert stored(numbers) == []


async def test_cancelling_one_of_a_hundred_sends_that_share_a_commit_harms_no_other(numbers, disk):
    async with Producer(numbers) as producer:
        with disk.hanging("link") as fault:
            sends = [asyncio.create_task(producer.send_and_wait({"n": n})) for n in range(100)]
            await fault.reached()
            sends.pop(42).cancel()
        acks = await asyncio.gather(*sends)
        await producer.send_and_wait({"n": 100})

    assert [ack.offset for ack in acks] == [n for n in range(100) if n != 42]
    assert stored(numbers) == list(range(101))


class CancelledAtAwait:
    """Drives a coroutine, and cancels the current task when that suspends for the `count`th time."""

    def __init__(self, coroutine, count):
        self._coroutine, self._count = coroutine, count

    def __await__(self):
        steps = self._coroutine.__await__()
        try:
            for _ in range(self._count):
                yield steps.send(None)
            waiting = steps.send(None)
            asyncio.current_task().cancel()
            while True:
                try:
                    yield waiting
                    waiting = steps.send(None)
                except asyncio.CancelledError as error:
                    waiting = steps.throw(error)
        except StopIteration as end:
            return end.value


@pytest.mark.parametrize(
    ("call", "rows"),
    [
        (lambda producer: producer.send({"n": 1}), [1]),
        (lambda producer: producer.send_and_wait({"n": 1}), [1]),
        (lambda producer: producer.send_batch(batch_of(1, 4)), [1, 2, 3]),
        (lambda producer: producer.send_batch(batch_of(1, 400)), list(range(1, 400))),
        (lambda producer: producer.flush(), []),
    ],
    ids=["send", "send_and_wait", "batch", "large batch", "flush"],
)
async def test_a_call_cancelled_at_any_await_stores_all_or_nothing_and_the_producer_goes_on(
    catalog, call, rows
):
    for count in range(20):
        table = catalog.create_table(f"t{count}", {"n": int}, options={"write-only": True})
        async with Producer(table, buffer_bytes=280) as producer:
            await producer.send({"n": 0})
            task = asyncio.ensure_future(CancelledAtAwait(call(producer), count))
            await asyncio.wait([task])
            await producer.send_and_wait({"n": -1})

        assert stored(table) in ([0, -1], [0, *rows, -1])
        await until(lambda table=table: len(data_files_on_disk(table)) == len(table.files()))
        if not task.cancelled():
            break
    assert count > 0
    assert stored(table) == [0, *rows, -1]


async def test_a_send_cancelled_while_it_waits_for_room_is_not_sent(numbers, disk):
    async with Producer(numbers, buffer_bytes=1) as producer:
        with disk.hanging("link") as fault:
            sends = [asyncio.create_task(producer.send({"n": n})) for n in range(3)]
            await fault.reached()
            sends[1].cancel()

    assert stored(numbers) == [0, 2]


async def test_a_cancelled_close_does_not_take_back_what_was_sent(numbers, disk):
    producer = await opened(numbers)
    with disk.hanging("link") as fault:
        pending = await producer.send({"n": 1})
        closing = asyncio.create_task(producer.close())
        await fault.reached()
        closing.cancel()

    assert (await pending).offset == 0


async def test_a_cancelled_opening_does_not_fence_the_producer_that_has_the_id(numbers, disk):
    async with Producer(numbers, "loader") as producer:
        with disk.hanging("create") as fault:
            opening = asyncio.create_task(opened(numbers, producer_id="loader"))
            await fault.reached()
            opening.cancel()
            await asyncio.wait([opening])
        await producer.send({"n": 1})

    assert stored(numbers) == [1]


async def test_a_program_that_cancels_all_its_tasks_can_still_close_the_producer(numbers):
    others = asyncio.all_tasks()
    async with Producer(numbers) as producer:
        await producer.send({"n": 1})
        for task in asyncio.all_tasks() - others:
            task.cancel()
        await asyncio.sleep(0)

    assert stored(numbers) == [1]


async def test_memory_that_is_changed_after_a_cancelled_batch_is_not_what_is_stored(numbers):
    values = np.arange(1, 4)
    async with Producer(numbers, linger=PATIENCE_SECONDS) as producer:
        before = asyncio.all_tasks()
        sending = asyncio.create_task(producer.send_batch(pa.table({"n": values})))
        await until(lambda: asyncio.all_tasks() - before - {sending})  # the one that lingers over the batch
        sending.cancel()
        await asyncio.wait([sending])
        values[:] = 0

    assert numbers.read()["n"].to_pylist() == [1, 2, 3]
