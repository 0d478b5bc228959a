"""Entries that were made under a wrong clock, whether or not they have been cut."""

from datetime import datetime, timedelta

import pytest

from queue_tables.times import to_datetime
from tests.queue_tables.harness import consumed, numbers
from tests.queue_tables.journal.helpers import NEVER_DUE, Appender, reopened

wrong_by_days = pytest.mark.parametrize("days", [3650, 2, -2, -3650])


def now(clock):
    return to_datetime(clock.now_ms())


def append_under_a_wrong_clock(appender, clock, days, rows):
    clock.advance(days=days)
    appender.append(rows)
    clock.advance(days=-days)


@wrong_by_days
async def test_searches_by_time_are_right_around_a_wrong_clock(table, clock, days):
    appender, times = Appender(table), []
    for n in range(7):
        clock.advance(minutes=1)
        times.append(now(clock))
        clock.advance(minutes=1)
        append_under_a_wrong_clock(appender, clock, days if n in (1, 2) else 0, {"n": n})
    clock.advance(minutes=1)

    for _ in ("uncut", "cut"):
        assert numbers(table, timestamp=now(clock)) == list(range(7))
        for first in (4, 5, 6):
            assert numbers(table, timestamp=times[first]) == list(range(first))
        for first in (0, 4, 5, 6):
            assert [n for *_, n in await consumed(table, start=times[first])] == list(range(first, 7))
        table.compact(full=True)
    table.verify()


@wrong_by_days
async def test_a_wrong_clocks_entry_is_read_by_time_before_any_other_follows(table, clock, days):
    appender = Appender(table)
    appender.append({"n": 0})
    append_under_a_wrong_clock(appender, clock, days, {"n": 1})

    for _ in ("uncut", "cut"):
        assert numbers(reopened(table), timestamp=now(clock)) == [0, 1]
        table.compact()


def test_a_partition_is_never_dated_in_the_future(catalog, clock):
    table = catalog.create_table("t", {"n": int, "p": int}, partition_by="p", options=NEVER_DUE)
    append_under_a_wrong_clock(Appender(table), clock, 3650, {"n": 0, "p": 0})

    assert table.partitions()["updated_at"][0].as_py() <= now(clock)


def test_the_watermark_goes_back_with_the_clock_to_that_of_the_last_right_entry(catalog, clock):
    table = catalog.create_table("t", {"at": datetime}, event_time="at", options=NEVER_DUE)
    appender, first = Appender(table), now(clock)
    appender.append({"at": first})
    append_under_a_wrong_clock(appender, clock, 3650, {"at": first + timedelta(days=3650)})

    appender.append({"at": first - timedelta(seconds=1)})

    assert (table.watermark(), table.late_rows()) == (first, 1)
