"""Commits that race, lose their replies, sleep, or meet a store that has stopped answering."""

import asyncio
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

from consumers import Consumer
from producers import Producer
from queue_tables.catalog import catalog_on
from queue_tables.core.commit.cuts import trim
from queue_tables.errors import CommitFailedError, CommitUnknownError, StorageError
from queue_tables.runtime import Runtime
from queue_tables.storage import open_storage
from queue_tables.table import store_of
from tests.support.slow_proxy import Fault

SNAPSHOT = "snapshot/snapshot-"
ENTRY = "queue/journal/"
NO_JOURNAL = {"queue.journal": False}
PATIENCE_SECONDS = 15  # far above the deadlines used here, and below the timeout of a request


def numbers_in(table):
    return table.read()["n"].to_pylist()


def commit_fifty_times(table, start, writer):
    start.wait()
    for number in range(50):
        table.write({"n": 100 * writer + number})


@pytest.mark.timeout(900)  # the waiting writers poll, which a busy machine feels
def test_eight_processes_released_together_each_commit_everything_once_and_take_turns(direct):
    table = direct.create_table("t", {"n": "BIGINT"}, options={"write-only": True})
    context = multiprocessing.get_context("spawn")
    start = context.Barrier(8)
    processes = [
        context.Process(target=commit_fifty_times, args=(table, start, n), daemon=True) for n in range(8)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()

    assert [process.exitcode for process in processes] == [0] * 8
    numbers = numbers_in(table)
    for writer in range(8):
        assert [number % 100 for number in numbers if number // 100 == writer] == list(range(50))
    assert store_of(table).snapshots.stored_ids() == list(range(1, 401))
    assert {number // 100 for number in numbers[:200]} == set(range(8))


@pytest.mark.parametrize("fault", [Fault.DROP_REPLY, Fault.ERROR_REPLY, Fault.HOLD_REPLY])
def test_a_snapshot_that_is_stored_but_not_confirmed_is_one_success(
    s3_warehouse, options, proxy, direct, fault
):
    direct.create_table("t", {"n": "BIGINT"}).write({"n": 0})
    table = catalog_on(open_storage(s3_warehouse.url, {**options, "timeout": "2s"}, Runtime())).table("t")
    injection = proxy.inject(fault, "PUT", SNAPSHOT)
    assert table.write({"n": 1}) == 2
    assert injection.hits == 1
    assert numbers_in(direct.table("t")) == [0, 1]
    direct.table("t").verify()


def test_a_writer_frozen_until_its_snapshot_id_has_expired_commits_once_at_the_head(catalog, direct, proxy):
    others = direct.create_table("t", {"n": "BIGINT"}, options={"write-only": True} | NO_JOURNAL)
    for number in range(1, 5):
        others.write({"n": number})
    frozen = proxy.inject(Fault.HOLD_REQUEST, "PUT", f"{SNAPSHOT}5")
    with ThreadPoolExecutor() as pool:
        write = pool.submit(catalog.table("t").write, {"n": -1})
        frozen.wait_until_struck()
        for number in range(5, 21):
            others.write({"n": number})
        others.expire_snapshots(retain=6)
        frozen.release()
        assert write.result() == 21
    assert numbers_in(direct.table("t")) == [*range(1, 21), -1]
    assert store_of(others).snapshots.stored_ids() == list(range(15, 22))
    others.verify()


@pytest.mark.parametrize(("path", "place"), [(ENTRY, 20), (SNAPSHOT, 4)], ids=["entry", "snapshot"])
def test_with_a_journal_such_a_writer_commits_once_where_it_took_a_slot(catalog, direct, proxy, path, place):
    others = direct.create_table("t", {"n": "BIGINT"}, options={"write-only": True})
    expected = list(range(20))
    for number in expected[:4]:
        others.write({"n": number})
    frozen = proxy.inject(Fault.HOLD_REQUEST, "PUT", path)
    with ThreadPoolExecutor() as pool:
        write = pool.submit(catalog.table("t").write, {"n": -1})
        frozen.wait_until_struck()
        for number in expected[4:]:
            others.write({"n": number})
        others.expire_snapshots(retain=6)
        trim(store_of(others), at_once=True)
        frozen.release()
        assert write.result() == place + 1
    expected.insert(place, -1)
    assert numbers_in(direct.table("t")) == expected
    others.verify()


@pytest.mark.parametrize("fault", [Fault.DROP_REPLY, Fault.ERROR_REPLY, Fault.HOLD_REPLY])
async def test_an_entry_that_is_stored_but_not_confirmed_is_one_success(
    s3_warehouse, options, proxy, direct, fault
):
    direct.create_table("t", {"n": "BIGINT"})
    table = catalog_on(open_storage(s3_warehouse.url, {**options, "timeout": "2s"}, Runtime())).table("t")
    async with Producer(table) as producer:
        await producer.send_and_wait({"n": 0})
        injection = proxy.inject(fault, "PUT", ENTRY)
        assert (await producer.send_and_wait({"n": 1})).offset == 1
        assert (injection.hits, numbers_in(direct.table("t"))) == (1, [0, 1])
    direct.table("t").verify()


async def test_a_producer_frozen_until_its_slot_is_trimmed_commits_once_at_the_head(table, direct, proxy):
    others = direct.table("t")
    async with Producer(table) as producer:
        await producer.send_and_wait({"n": 0})
        frozen = proxy.inject(Fault.HOLD_REQUEST, "PUT", ENTRY)
        pending = await producer.send({"n": -1})
        await asyncio.to_thread(frozen.wait_until_struck)
        others.write({"n": 1})
        others.maintain()
        frozen.release()
        assert (await pending).offset == 2
    assert numbers_in(direct.table("t")) == [0, 1, -1]
    others.verify()


async def test_a_cut_that_fails_loses_nothing_and_is_made_by_the_next_maintenance(table, direct, proxy):
    async with Producer(table, timeout=2) as producer:
        await producer.send_and_wait({"n": 1})
        proxy.inject(Fault.HOLD_REQUEST, "PUT", "/data-", times=None)

    assert (numbers_in(direct.table("t")), direct.table("t").files().num_rows) == ([1], 0)
    direct.table("t").maintain()
    assert (numbers_in(direct.table("t")), direct.table("t").files().num_rows) == ([1], 1)


async def test_a_send_and_the_close_fail_for_certain_if_the_store_stops_before_the_snapshot(
    table, direct, proxy
):
    producer = await Producer(table, timeout=0.5).__aenter__()
    outage = proxy.inject(Fault.HOLD_REQUEST, times=None)
    async with asyncio.timeout(PATIENCE_SECONDS):
        with pytest.raises(CommitFailedError, match="stored nothing"):
            await producer.send_and_wait({"n": 1})
        with pytest.raises(CommitFailedError):
            await producer.close()
    outage.release()
    await asyncio.to_thread(table.write, {"n": 2})  # waits for the abandoned commit to end
    assert numbers_in(direct.table("t")) == [2]


@pytest.mark.parametrize(
    ("settings", "path"), [({}, ENTRY), (NO_JOURNAL, SNAPSHOT)], ids=["entry", "snapshot"]
)
async def test_a_send_and_the_close_say_unknown_if_the_store_stops_at_the_commit(
    catalog, direct, proxy, settings, path
):
    table = catalog.create_table("t", {"n": "BIGINT"}, options=settings)
    producer = await Producer(table, timeout=3).__aenter__()
    proxy.inject(Fault.HOLD_REPLY, "PUT", path, times=None)
    async with asyncio.timeout(PATIENCE_SECONDS):
        with pytest.raises(CommitUnknownError, match="may or may not"):
            await producer.send_and_wait({"n": 1})
        with pytest.raises(CommitUnknownError):
            await producer.close()
    assert numbers_in(direct.table("t")) == [1]
    direct.table("t").verify()


async def test_a_consumers_commit_and_close_say_unknown_if_the_store_stops(table, proxy):
    table.write({"n": 1})
    consumer = await Consumer(table, "reader", auto_commit=False, timeout=2).__aenter__()
    await anext(consumer)
    outage = proxy.inject(Fault.HANG, times=None)
    async with asyncio.timeout(PATIENCE_SECONDS):
        with pytest.raises(CommitUnknownError, match="may or may not"):
            await consumer.commit()
        with pytest.raises(CommitUnknownError):
            await consumer.__aexit__(None, None, None)
    outage.release()


class FastClock(Runtime):
    speed = 1

    def monotonic(self):
        return super().monotonic() * self.speed


def test_a_blocking_write_ends_if_the_store_stops(s3_warehouse, options, direct, proxy):
    direct.create_table("t", {"n": "BIGINT"})
    clock = FastClock()
    table = catalog_on(open_storage(s3_warehouse.url, {**options, "timeout": "500ms"}, clock)).table("t")
    table.write({"n": 1})
    clock.speed = 100
    proxy.inject(Fault.HANG, times=None)
    with pytest.raises(CommitFailedError, match="did not answer") as raised:
        table.write({"n": 2})
    assert isinstance(raised.value.__cause__, StorageError)
    assert numbers_in(direct.table("t")) == [1]


def test_the_first_write_of_a_process_outlasts_a_short_outage(direct, catalog, proxy):
    direct.create_table("t", {"n": "BIGINT"})
    table = catalog.table("t")
    proxy.inject(Fault.REFUSE, "PUT", times=4)
    assert table.write({"n": 1}) == 1
