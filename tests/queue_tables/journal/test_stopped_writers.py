"""Writers that die, lose a reply or sleep, in the middle of an entry, a cut or a barrier."""

import asyncio
import errno
import os
import signal

import pytest

from producers import Producer
from queue_tables import CommitUnknownError
from queue_tables.core.commit.cuts import cut
from queue_tables.engine import store_of
from tests.queue_tables.harness import (
    PROCESSES,
    WatchedDisk,
    catalog_at,
    consumed,
    fail_with,
    numbers,
    snapshot_ids,
    wait_until,
)
from tests.queue_tables.journal.helpers import (
    Appender,
    RefusingDisk,
    added_rows,
    entries,
    in_order,
    journal_folder,
    reopened,
)


def send_and_write_until_killed(warehouse, moment, text):
    """Two entries, then their seal 1-3 and their cut, then the barrier 2-1 and its snapshot."""
    disk = WatchedDisk()
    disk.once(moment, text, lambda: os.kill(os.getpid(), signal.SIGKILL))
    table = catalog_at(warehouse, disk=disk).table("numbers")

    async def send():
        async with Producer(table) as producer:
            for n in (0, 1):
                await producer.send_and_wait({"n": n})
            table.write({"n": 2})

    asyncio.run(send())


@pytest.fixture
def kill_a_writer(table, tmp_path):
    def kill(moment, text):
        process = PROCESSES.Process(
            target=send_and_write_until_killed, args=(tmp_path / "warehouse", moment, text)
        )
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL

    return kill


@pytest.mark.parametrize(
    ("moment", "text", "seen", "kept"),
    [
        ("before link", "/1-2", 1, 1),
        ("after link", "/1-2", 2, 2),
        ("after link", "/1-3", 2, 2),
        ("before link", "snapshot-1", 2, 2),
        ("after link", "snapshot-1", 2, 2),
        ("before link", "/2-1", 2, 2),
        ("after link", "/2-1", 2, 3),
        ("after link", "snapshot-2", 3, 3),
    ],
)
async def test_the_next_writer_goes_on_wherever_one_was_killed(
    table, clock, kill_a_writer, moment, text, seen, kept
):
    kill_a_writer(moment, text)
    assert await consumed(reopened(table, RefusingDisk())) == in_order(range(seen))
    table.verify()

    Appender(table).append({"n": kept})

    assert await consumed(table) == in_order(range(kept + 1))
    clock.advance(days=2)
    table.maintain()
    assert sum(table.files()["rows"].to_pylist()) == kept + 1
    assert list(journal_folder(table).iterdir()) == []
    table.verify()


def test_whoever_looks_for_a_dead_writers_rows_finds_those_that_will_be_stored(table, kill_a_writer):
    kill_a_writer("after link", "/2-1")

    assert numbers(reopened(table)) == [0, 1, 2]


@pytest.mark.parametrize("job", ["maintain", "remove_orphans"])
def test_maintenance_finishes_a_dead_writers_barrier_and_keeps_its_files(table, clock, kill_a_writer, job):
    kill_a_writer("after link", "/2-1")
    clock.advance(days=2)

    getattr(table, job)()

    assert numbers(reopened(table)) == [0, 1, 2]
    table.verify()


async def test_an_idle_producer_cuts_a_dead_writers_entries_after_the_interval(table, clock):
    table.set_options({"queue.snapshot-interval": "1 h"})
    async with Producer(table):
        Appender(table).append_each([0, 1])
        clock.advance(hours=1)

        await asyncio.to_thread(wait_until, lambda: added_rows(table) == [0, 2])


@pytest.mark.parametrize(
    ("moment", "code"), [("before link", errno.EIO), ("after link", errno.EIO), ("after link", errno.EEXIST)]
)
@pytest.mark.parametrize("text", ["/1-2", "/1-3", "snapshot-1", "/2-1", "snapshot-2"])
async def test_a_lost_request_or_reply_stores_nothing_twice(table, disk, text, moment, code):
    appender = Appender(table, disk=disk)
    disk.once(moment, text, fail_with(code))

    assert [*appender.append_each([0, 1]), appender.table.write({"n": 2})] == [1, 1, 2]
    assert (added_rows(table), await consumed(table)) == ([2, 1], in_order(range(3)))
    table.verify()


def test_an_entry_whose_outcome_is_unknown_is_reported_as_such(table, disk):
    def lose_the_reply_and_access():
        disk.once("before read", "/journal/", fail_with(errno.EACCES))
        raise OSError(errno.EIO, "injected")

    disk.once("after link", "/1-1", lose_the_reply_and_access)

    with pytest.raises(CommitUnknownError):
        Appender(table, disk=disk).append({"n": 1})
    assert numbers(table) == [1]


def test_a_reader_makes_an_entry_durable_before_it_hands_out_the_rows(table, disk):
    reader, seen = reopened(table, readers_disk := WatchedDisk()), []
    disk.once("after link", "/1-1", lambda: seen.extend(numbers(reader)))

    Appender(table, disk=disk).append({"n": 1})

    assert seen == [1]
    assert str(journal_folder(table)) in readers_disk.paths("sync")


def overtake(table, numbers, *, expires):
    other = Appender(table)
    for n in numbers:
        other.append({"n": n})
        cut(store_of(other.table))
    if expires:
        other.table.expire_snapshots(retain=1)


@pytest.mark.parametrize("expires", [False, True])
@pytest.mark.parametrize("slot", ["2-1", "2-2"])
async def test_a_writer_that_slept_until_its_slot_was_trimmed_commits_at_the_head(table, disk, slot, expires):
    table.write({"n": 0})
    sleeper, seen = Appender(table, disk=disk), []
    *earlier, _ = range(1, 1 + int(slot[-1]))
    sleeper.append_each(earlier)
    readers = [reopened(table), reopened(table)]
    readers[0].read()
    disk.once("before link", f"/{slot}", lambda: overtake(table, [7, 8], expires=expires))
    disk.once("after link", f"/{slot}", lambda: seen.extend(map(numbers, readers)))

    assert sleeper.append({"n": 99}) == 4

    assert seen == [[0, *earlier, 7, 8]] * 2
    assert await consumed(reopened(table)) == in_order([0, *earlier, 7, 8, 99])
    table.verify()
    table.maintain()
    assert entries(table) == []


@pytest.mark.parametrize("expires", [False, True])
async def test_a_writer_that_slept_after_its_entry_does_not_repeat_it_once_that_is_trimmed(
    table, disk, expires
):
    disk.once("after link", "/1-1", lambda: overtake(table, [1, 2], expires=expires))

    assert Appender(table, disk=disk).append({"n": 0}) == 1
    assert await consumed(table) == in_order(range(3))


@pytest.mark.parametrize("expires", [False, True])
async def test_a_cutter_that_slept_while_another_cut_changes_nothing(table, disk, expires):
    Appender(table).append_each([0, 1])
    disk.once("before link", "snapshot-1", lambda: overtake(table, [2, 3], expires=expires))

    cut(store_of(table))

    assert await consumed(reopened(table)) == in_order(range(4))
    assert snapshot_ids(table) == ([3] if expires else [1, 2, 3])
    table.verify()


async def test_a_barrier_that_slept_until_its_slot_was_trimmed_commits_at_the_head(table, disk):
    table.write({"n": 0})
    disk.once("before link", "/2-1", lambda: overtake(table, [1, 2], expires=False))

    assert table.write({"n": 3}) == 4
    assert await consumed(reopened(table)) == in_order(range(4))
    assert entries(table) == []
    table.verify()
