"""The request counts that docs/s3.md prices. They are upper bounds, so a busy machine cannot break them."""

import asyncio
import time
from collections import Counter

import pytest

from consumers import Consumer
from producers import Producer
from queue_tables.catalog import catalog_on
from queue_tables.engine import TableWriter
from queue_tables.maintenance.maintainer import MaintenanceReport
from queue_tables.runtime import Runtime
from queue_tables.storage import open_storage
from queue_tables.table import maintenance_of, store_of

NO_JOURNAL = {"queue.journal": False}


class SkippingClock(Runtime):
    skipped_seconds = 0

    def monotonic(self):
        return super().monotonic() + self.skipped_seconds

    def now_ms(self):
        return super().now_ms() + 1000 * self.skipped_seconds


@pytest.fixture
def clock():
    return SkippingClock()


@pytest.fixture
def catalog(s3_warehouse, options, clock):
    return catalog_on(open_storage(s3_warehouse.url, options, clock))


def kinds(requests):
    return Counter("LIST" if "list-type" in request.path else request.method for request in requests)


def round_trips(requests):
    """The length of the longest chain of requests in which each starts after the one before has ended."""
    count, busy_until = 0, 0.0
    for request in sorted((one for one in requests if one.end), key=lambda one: one.end):
        if request.start >= busy_until:
            count, busy_until = count + 1, request.end
    return count


def commit_one_row(writer):
    staged = writer.stager.stage(writer.stager.check_rows({"n": 1}), None)
    writer.append(staged)


async def idle_until(consumer, condition):
    async with asyncio.timeout(120):
        while not condition():
            await consumer.poll(0.1)


@pytest.mark.parametrize(("settings", "most"), [({}, 2), (NO_JOURNAL, 3)], ids=["journal", "no journal"])
async def test_a_producers_commit_takes_two_round_trips_or_three(catalog, proxy, settings, most):
    trips = []
    async with Producer(catalog.create_table("t", {"n": "BIGINT"}, options=settings)) as producer:
        await producer.send_and_wait({"n": 0})
        proxy.delay_seconds = 0.1
        # A busy machine or background maintenance can only add to the count, so one clean commit shows it.
        while len(trips) < 20 and min(trips, default=most + 1) > most:
            proxy.requests.clear()
            await producer.send_and_wait({"n": 1})
            trips.append(round_trips(proxy.requests))
        proxy.delay_seconds = 0
    assert 0 < min(trips) <= most


@pytest.mark.parametrize(
    ("settings", "uses_journal", "puts"),
    [({}, True, 1), (NO_JOURNAL, True, 5), ({}, False, 7)],
    ids=["entry", "no journal", "a snapshot beside a journal"],
)
def test_a_commit_to_one_bucket_is_a_list_a_get_and_its_puts(catalog, proxy, settings, uses_journal, puts):
    table = catalog.create_table("t", {"n": "BIGINT"}, options=settings)
    writer, counts = TableWriter(store_of(table), uses_journal=uses_journal), []
    for _ in range(3):  # the first also checks the store, and one in 15 s deletes old entries
        proxy.requests.clear()
        commit_one_row(writer)
        counts.append(kinds(proxy.requests))
    assert {"PUT": puts, "LIST": 1, "GET": 1} in counts


def test_a_reader_that_is_behind_asks_for_entries_side_by_side(table, direct, proxy):
    writer = TableWriter(store_of(direct.table("t")), uses_journal=True)
    commit_one_row(writer)
    table.read()
    for _ in range(40):
        commit_one_row(writer)
    proxy.requests.clear()
    proxy.delay_seconds = 0.1

    assert table.read().num_rows == 41
    assert round_trips(proxy.requests) <= 30


def commit_each_second(table, proxy, clock, seconds, uncounted):
    """With a producer's maintenance. Returns what that did, and the requests of an average counted second."""
    writer, report = TableWriter(store_of(table), uses_journal=True), MaintenanceReport()
    for second in range(1, uncounted + seconds + 1):
        clock.skipped_seconds += 1
        commit_one_row(writer)
        if second % 5 == 0:
            maintenance_of(table).step(report)
        if second == uncounted:
            proxy.requests.clear()
    counts = kinds(proxy.requests)
    return report, counts["GET"] / seconds, (counts.total() - counts["GET"]) / seconds


def test_cuts_and_expiry_add_under_half_to_the_requests_at_one_commit_a_second(catalog, proxy, clock):
    table = catalog.create_table("t", {"n": "BIGINT"}, options={"snapshot.time-retained": "5 s"})
    report, gets, others = commit_each_second(table, proxy, clock, 150, uncounted=5)
    assert report.expired_snapshots >= 1
    assert others <= 3
    assert gets <= 2.2


def test_without_a_journal_merging_and_expiry_about_double_them(catalog, proxy, clock):
    table = catalog.create_table("t", {"n": "BIGINT"}, options={"snapshot.time-retained": "5 s"} | NO_JOURNAL)
    report, gets, others = commit_each_second(table, proxy, clock, 30, uncounted=15)
    assert min(report.merged_files, report.expired_snapshots) >= 30
    assert others <= 13
    assert gets <= 6


async def test_an_idle_consumer_without_an_id_sends_only_a_get_a_second(table, proxy, clock):
    table.write({"n": 1})
    async with Consumer(table) as consumer:
        await anext(consumer)
        proxy.requests.clear()
        await idle_until(consumer, lambda: len(proxy.requests) >= 3)
        clock.skipped_seconds += 60
        proxy.requests.clear()
        started = time.monotonic()
        await idle_until(consumer, lambda: len(proxy.requests) >= 4)
        counts = kinds(proxy.requests)
        assert set(counts) == {"GET"}
        assert counts["GET"] <= 1.1 * (time.monotonic() - started) + 3


async def test_an_idle_consumer_with_an_id_adds_a_put_and_a_list_for_each_heartbeat(table, proxy, clock):
    table.write({"n": 1})
    async with Consumer(table, "reader", session_timeout=10) as consumer:
        await anext(consumer)
        await consumer.commit()
        clock.skipped_seconds += 9  # polling slows down as the last commit recedes
        proxy.requests.clear()
        await idle_until(consumer, lambda: kinds(proxy.requests)["LIST"])
        proxy.requests.clear()
        started = time.monotonic()
        await idle_until(consumer, lambda: kinds(proxy.requests)["LIST"])
        counts, seconds = kinds(proxy.requests), time.monotonic() - started
        assert 1 <= counts["PUT"] <= 0.3 * seconds + 1
        assert counts["LIST"] <= 0.3 * seconds + 1
        assert counts["GET"] <= 3 * seconds + 3
