"""A consumer reads a commit's files before the commit is certain, and delivers only what is."""

from pathlib import Path

import pytest

from consumers import Consumer
from producers import Producer
from queue_tables.storage.disk import Disk
from queue_tables.table import store_of
from tests.consumers.helpers import append, catalog_with, numbers, take, until
from tests.producers.faults import FaultyDisk


class CountingDisk(Disk):
    def __init__(self):
        self.data_files_read, self.temporary_files_read, self.listeners = [], [], {}

    def watch(self, folder, on_file):
        self.listeners[Path(folder).name] = on_file
        return super().watch(folder, on_file)

    def read(self, path):
        if path.endswith(".parquet"):
            self.data_files_read.append(path)
        if path.endswith(".tmp"):
            self.temporary_files_read.append(path)
        return super().read(path)


@pytest.fixture
async def race(catalog):
    """A caught-up consumer, and a way to hold a commit back once the consumer has read its file."""
    table = numbers(catalog, rows=1, **{"write-only": True, "queue.journal": False})
    reading, writing = CountingDisk(), FaultyDisk()
    async with (
        Consumer(catalog_with(catalog, disk=reading).table("numbers")) as consumer,
        Producer(catalog_with(catalog, disk=writing).table("numbers")) as producer,
    ):
        await take(consumer, 1)
        reading.data_files_read.clear()
        yield table, consumer, producer, reading, writing


async def read_ahead(folder, reading, files_read):
    """A temporary file's event can come before its content, so it is repeated."""

    def has_read():
        for staged in folder.glob(".*.tmp"):
            reading.listeners[folder.name](staged.name)
        return files_read

    await until(has_read)


async def test_rows_that_were_read_ahead_wait_for_their_commit_and_are_not_read_again(race):
    table, consumer, producer, reading, writing = race
    with writing.hanging("link", "snapshot-"):
        await producer.send({"n": 100})
        await read_ahead(Path(table.location, "snapshot"), reading, reading.data_files_read)
        assert len(await consumer.poll(0.05)) == 0

    assert [(one.offset, one.value) for one in await take(consumer, 1)] == [(1, {"n": 100})]
    assert len(reading.data_files_read) == 1


async def test_rows_that_were_read_ahead_get_the_offsets_of_the_attempt_that_wins(race):
    table, consumer, producer, reading, writing = race
    with writing.hanging("link", "snapshot-"):
        await producer.send({"n": 100})
        await read_ahead(Path(table.location, "snapshot"), reading, reading.data_files_read)
        append(table, 2)
        assert [one.value["n"] for one in await take(consumer, 2)] == [1, 2]

    assert [(one.offset, one.value) for one in await take(consumer, 1)] == [(3, {"n": 100})]


async def test_an_entry_that_was_read_ahead_is_not_delivered_if_another_takes_its_slot(catalog):
    table, reading, writing = numbers(catalog, rows=1), CountingDisk(), FaultyDisk()
    async with (
        Consumer(catalog_with(catalog, disk=reading).table("numbers")) as consumer,
        Producer(catalog_with(catalog, disk=writing).table("numbers")) as slow,
        Producer(table) as quick,
    ):
        await take(consumer, 1)
        folder = Path(table.location, store_of(table).journal.folder)
        await until(lambda: folder.name in reading.listeners)
        with writing.hanging("link", "/journal/") as held:
            await slow.send({"n": 100})
            await held.reached()
            await read_ahead(folder, reading, reading.temporary_files_read)
            assert len(await consumer.poll(0.05)) == 0
            await quick.send_and_wait({"n": 1})
            assert [(one.offset, one.value) for one in await take(consumer, 1)] == [(1, {"n": 1})]

        assert [(one.offset, one.value) for one in await take(consumer, 1)] == [(2, {"n": 100})]
