"""A quiet table is looked at less and less often, unless something is waiting for the time to pass."""

import math
import os
import sys
import threading
from contextlib import AsyncExitStack
from datetime import UTC, datetime

import pytest

from consumers import Consumer
from producers import Producer
from queue_tables.core.read.head_watcher import LOCAL_POLL_SECONDS
from queue_tables.engine import ConsumerGroup, TableReader, TableWriter, maintenance_of, store_of
from queue_tables.maintenance import background
from queue_tables.storage import inotify
from tests.consumers.helpers import append, catalog_with, numbers, offsets_of, take, until
from tests.producers.faults import MovableClock

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="inotify")


class StepByStep:
    """A job whose steps the test makes."""

    def __init__(self, runtime, name, step, patience):
        self.step, self.wakes = step, []

    def start(self, pause):
        self.pause = pause

    def wake(self, within=0):
        self.wakes.append(within)

    def pause_after(self, steps):
        return [self.step() for _ in range(steps)][-1]


@pytest.fixture
def job_of(monkeypatch):
    monkeypatch.setattr(background, "RecurringJob", StepByStep)
    return lambda table: maintenance_of(table).in_background()._job


def commit_to_the_journal(table, row):
    writer = TableWriter(store_of(table), uses_journal=True)
    writer.append(writer.stager.stage(writer.stager.check_rows(row), None))


def test_maintenance_rests_until_its_process_commits_and_not_while_that_is_uncut(catalog, job_of):
    table = numbers(catalog, rows=1, **{"queue.snapshot-interval": "1 h"})
    job = job_of(table)
    assert job.pause_after(9) <= 1
    assert 50 < job.pause_after(10) <= 60

    commit_to_the_journal(table, {"n": 1})

    assert job.wakes == [1]
    assert job.pause_after(20) <= 1


def test_maintenance_wakes_when_a_reader_finds_anothers_commit(catalog, job_of):
    job = job_of(table := numbers(catalog))
    append(catalog.table("numbers"), 1)
    TableReader(store_of(table)).poll_head()

    assert job.wakes == [1]


@pytest.mark.parametrize("is_made_again", [False, True])
def test_maintenance_of_a_dropped_table_stops_and_logs_nothing(catalog, job_of, caplog, is_made_again):
    job = job_of(numbers(catalog, rows=1))
    job.step()

    catalog.drop_table("numbers")
    if is_made_again:
        numbers(catalog)

    assert math.inf in (job.step() for _ in range(20))
    assert not caplog.text


def test_maintenance_goes_on_with_the_next_commit_to_a_table_that_was_away(catalog, job_of, tmp_path):
    job = job_of(table := numbers(catalog, rows=1))
    os.rename(table.location, tmp_path / "away")
    assert math.inf in (job.step() for _ in range(20))
    os.rename(tmp_path / "away", table.location)

    commit_to_the_journal(table, {"n": 1})

    assert job.wakes == [1]
    assert job.step() <= 1


def test_retention_goes_on_while_maintenance_rests(catalog, job_of):
    numbers(catalog, rows=1, **{"queue.retention-time": "100 s"})
    clock = MovableClock()
    job = job_of(table := catalog_with(catalog, runtime=clock).table("numbers"))
    assert 5 < job.pause_after(20) <= 10
    assert len(table.read()) == 1

    clock.ahead_seconds = 200
    job.step()

    assert len(table.read()) == 0


async def test_maintenance_does_not_rest_while_the_watermark_waits_for_a_producer_to_go_idle(catalog, job_of):
    table = catalog.create_table("t", {"at": datetime}, event_time="at", options={"queue.journal": False})
    for year in (2020, 2021):
        writer = TableWriter(store_of(table), f"p{year}")
        rows = writer.stager.check_rows({"at": datetime(year, 1, 1, tzinfo=UTC)})
        writer.claim()
        writer.append(writer.stager.stage(rows, None))

    assert table.watermark().year == 2020
    assert job_of(table).pause_after(20) <= 1


@on_linux
@pytest.mark.parametrize(("kind", "longest"), [("ext4", 10), ("nfs", LOCAL_POLL_SECONDS)])
def test_a_reader_rests_only_while_file_events_are_dependable(catalog, monkeypatch, kind, longest):
    monkeypatch.setattr(inotify, "file_system_of", lambda folder: kind)
    table, clock = numbers(catalog), MovableClock()
    reader = TableReader(store_of(catalog_with(catalog, runtime=clock).table("numbers")))

    def pause_after(seconds):
        clock.ahead_seconds += seconds
        return reader.pause_seconds(reader.poll_head().commit_number)

    reader.watch()
    assert pause_after(60) == longest
    append(table, 1)
    assert pause_after(60) == LOCAL_POLL_SECONDS
    assert pause_after(60) == longest
    reader.stop_watching()
    assert pause_after(60) == LOCAL_POLL_SECONDS


@on_linux
def test_only_a_lone_member_ticks_less_often(catalog, monkeypatch):
    monkeypatch.setattr(inotify, "file_system_of", lambda folder: "ext4")
    group = ConsumerGroup(store_of(numbers(catalog)), "billing")
    first, second = (group.member(3600, None, 60) for _ in range(2))
    first.join("earliest", "snapshot")
    unwatch = first.watch(lambda: None)
    assert first.pause_seconds(unwatch) > first.pause_seconds(lambda: None) == first.tick_seconds

    second.join("earliest", "snapshot")
    first.tick()

    assert first.pause_seconds(unwatch) == first.tick_seconds
    unwatch()


@on_linux
async def test_open_tables_hold_no_threads(catalog):
    def busy_threads():
        return sum(not one.name.endswith(" worker") for one in threading.enumerate())

    before = busy_threads()
    async with AsyncExitStack() as stack:
        for number in range(12):
            table = catalog.create_table(f"t{number}", {"n": int})
            producer = await stack.enter_async_context(Producer(table))
            consumer = await stack.enter_async_context(Consumer(table, "billing"))
            await producer.send_and_wait({"n": 0})
            assert offsets_of(await take(consumer, 1)) == [0]

        await until(lambda: busy_threads() <= before + 1)
