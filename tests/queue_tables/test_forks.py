"""After a fork at any moment, each object works as a new one or raises at once."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pyarrow as pa
import pytest

from consumers import Consumer
from producers import Producer
from queue_tables import ClosedError, FencedError
from queue_tables.forks import Lock, cached_property
from queue_tables.query.reads import READ_AT_ONCE_BYTES
from tests.consumers.helpers import committed, take, until
from tests.producers.faults import FaultyDisk, catalog_with
from tests.queue_tables.harness import PATIENCE_SECONDS, numbers, stored

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")


@contextmanager
def forked(function):
    """Runs a function, plain or async, in a child. Gives a function that waits for its result or error."""
    ours, theirs = FORK.Pipe()

    def report():
        try:
            result = function()
            theirs.send(asyncio.run(result) if asyncio.iscoroutine(result) else result)
        except Exception as error:  # noqa: BLE001 - raised in the parent
            theirs.send(error)

    def outcome():
        assert ours.poll(PATIENCE_SECONDS), "The child hangs."
        if isinstance(result := ours.recv(), Exception):
            raise result
        return result

    child = FORK.Process(target=report)
    child.start()
    try:
        yield outcome
    finally:
        child.kill()
        child.join()


def in_child(function):
    with forked(function) as outcome:
        return outcome()


async def test_a_consumer_created_before_a_fork_is_another_member_in_the_child(catalog):
    table = catalog.create_table("t", {"n": int}, buckets=2)
    consumer = Consumer(table, "billing", session_timeout=600)

    async def read_one():
        async with consumer:
            return (await take(consumer, 1))[0].bucket

    with forked(read_one) as childs_bucket:
        async with consumer:
            await until(
                lambda: table.consumers()["members"].to_pylist() == [2] and len(consumer.assignment) == 1
            )
            [ours] = consumer.assignment
            table.write({"n": 0}, bucket=ours)
            table.write({"n": 1}, bucket=1 - ours)
            assert await asyncio.to_thread(childs_bucket) == 1 - ours


async def test_a_named_producer_created_before_a_fork_fences_its_copy(table):
    producer, parent_has_opened = Producer(table, "importer"), FORK.Event()

    async def send():
        parent_has_opened.wait(PATIENCE_SECONDS)
        async with producer:
            await producer.send_and_wait({"n": 1})

    with forked(send) as sent:
        await producer.__aenter__()
        parent_has_opened.set()
        sent()
    await producer.send({"n": 2})
    with pytest.raises(FencedError):
        await producer.close()

    assert numbers(table) == [1]


async def test_an_open_producer_refuses_a_child_and_keeps_what_it_has_buffered(tmp_path):
    disk = FaultyDisk()
    table = catalog_with(tmp_path, disk).create_table("t", {"n": int})
    async with Producer(table, buffer_bytes=10_000) as producer:
        with disk.hanging("link", "journal") as commit:
            acks = [await producer.send({"n": 0})]
            await commit.reached()
            acks.append(await producer.send({"n": 1}))

            async def use_and_close():
                for call in (
                    *acks,
                    producer.send({"n": 9}),
                    producer.send_batch([{"n": 9}]),
                    producer.flush(),
                ):
                    with pytest.raises(ClosedError, match="before a fork"):
                        await call
                await producer.close()

            in_child(use_and_close)
        await producer.send_batch(pa.table({"n": [2]}))

    assert numbers(table) == [0, 1, 2]


async def test_an_open_consumer_refuses_a_child_whose_closing_leaves_the_group_alone(table):
    table.write([{"n": number} for number in range(3)])
    async with Consumer(table, "billing", commit_interval=600) as consumer:
        await anext(consumer)

        async def use_and_close():
            for call in (anext(consumer), consumer.poll(None), consumer.commit()):
                with pytest.raises(ClosedError, match="before a fork"):
                    await call
            await consumer.__aexit__(None, None, None)

        in_child(use_and_close)
        assert (table.consumers()["members"].to_pylist(), committed(table)) == ([1], {})
        assert (await anext(consumer)).offset == 1


def test_a_child_that_closes_an_inherited_scan_leaves_the_parents_snapshot_held(catalog):
    table = catalog.create_table("t", {"n": int, "noise": bytes}, primary_key="n")
    table.write({"n": n, "noise": os.urandom(2**20)} for n in range(READ_AT_ONCE_BYTES // 2**20 + 1))
    scans = [table.scan()]

    in_child(scans.clear)

    assert len(stored(table, "queue/holds/*")) == 1
    scans.clear()
    assert not stored(table, "queue/holds/*")


def test_locks_that_another_thread_holds_are_free_in_the_child():
    lock, is_inside, may_leave = Lock(), threading.Event(), threading.Event()

    class Slow:
        @cached_property
        def value(self):
            with lock:
                if not is_inside.is_set():
                    is_inside.set()
                    may_leave.wait(PATIENCE_SECONDS)
            return os.getpid()

    holder = threading.Thread(target=lambda: Slow().value)
    holder.start()
    is_inside.wait(PATIENCE_SECONDS)
    try:
        assert in_child(lambda: Slow().value) != os.getpid()
    finally:
        may_leave.set()
        holder.join()


FORK_DURING_AN_IMPORT = """
import os, signal, sys, threading
from queue_tables import Catalog

is_importing, is_forking = threading.Event(), threading.Event()
os.register_at_fork(before=is_forking.set)

def pause(event, arguments):
    if event == "import" and arguments[0].startswith("queue_tables.keyed."):
        is_importing.set()
        is_forking.wait()

sys.addaudithook(pause)
catalog = Catalog(sys.argv[1])
threading.Thread(target=catalog.table, args=["keyed"]).start()
is_importing.wait()
if not os.fork():
    signal.alarm(20)
    catalog.table("keyed").write({"id": 1})
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_child_can_use_code_that_another_thread_was_importing_at_the_fork(catalog):
    table = catalog.create_table("keyed", {"id": int}, primary_key="id")

    subprocess.run(
        [sys.executable, "-c", FORK_DURING_AN_IMPORT, catalog.location], check=True, timeout=PATIENCE_SECONDS
    )

    assert table.read().to_pylist() == [{"id": 1}]


async def test_children_forked_from_a_busy_process_write_and_consume_through_its_handle(catalog):
    table = catalog.create_table("t", {"n": int})

    async def write_and_read():
        table.write({"n": -1})
        async with Consumer(table, follow=False) as consumer:
            return -1 in [record.value["n"] async for record in consumer]

    async with Producer(table) as producer, Consumer(table, "billing") as consumer:
        for number in range(10):
            await producer.send({"n": number})
            await consumer.poll(0.001 * number)
            assert in_child(write_and_read)

    assert sorted(numbers(table)) == [-1] * 10 + list(range(10))


async def test_a_child_of_a_handler_obeys_a_sigterm_however_soon_it_comes(table):
    table.write([{"n": number} for number in range(5)])
    codes = []

    def handle(record):
        child = FORK.Process(target=time.sleep, args=(PATIENCE_SECONDS,))
        child.start()
        time.sleep(0.02 * record.value["n"])
        child.terminate()
        child.join()
        codes.append(child.exitcode)

    async with Consumer(table, follow=False) as consumer:
        await consumer.run(handle, concurrency=1)

    assert codes == [-signal.SIGTERM] * 5


WATCH_FOR_PANDAS = """
import datetime, sys
from producers import BlockingProducer
from queue_tables import Catalog
from queue_tables.forks import import_lock

class Watcher:
    def find_spec(self, name, *_):
        if name == "pandas":
            print("A fork would wait." if import_lock._is_owned() else "A fork would not wait.")
            raise ImportError

sys.meta_path.insert(0, Watcher())
table = Catalog(sys.argv[1]).create_table("days", {"day": datetime.date, "n": int}, partition_by=["day"])
with BlockingProducer(table) as producer:
    producer.send({"day": datetime.date(2027, 1, 1), "n": 1})
"""


def test_a_producers_thread_loads_pandas_only_while_forks_wait(catalog):
    """Arrow loads it for a partition's date. A child that was forked in the middle of that would hang."""
    program = [sys.executable, "-c", WATCH_FOR_PANDAS, catalog.location]

    ended = subprocess.run(program, capture_output=True, text=True, timeout=PATIENCE_SECONDS, check=True)

    assert set(ended.stdout.splitlines()) == {"A fork would wait."}


FORK_WHILE_PANDAS_LOADS = """
import os, sys, threading
import pyarrow as pa
import queue_tables

is_loading, is_forking = threading.Event(), threading.Event()

class Staller:
    def find_spec(self, name, *_):
        if name == "pandas.core":
            is_loading.set()
            is_forking.wait()

sys.meta_path.insert(0, Staller())
os.register_at_fork(before=is_forking.set)
threading.Thread(target=pa.%s).start()
is_loading.wait()
if not (child := os.fork()):
    os._exit(not hasattr(sys.modules["pandas"], "DataFrame") or len(pa.array([pa.scalar(1)])) != 1)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.parametrize("conversion", ["array, args=[[1]]", "scalar, args=[1]"])
def test_a_fork_waits_while_arrow_loads_pandas_in_any_thread(conversion):
    program = [sys.executable, "-c", FORK_WHILE_PANDAS_LOADS % conversion]

    assert subprocess.run(program, timeout=PATIENCE_SECONDS, check=False).returncode == 0
