"""Tags and partitions that were dated by a clock that was wrong by years, once it is right again."""

from contextlib import contextmanager
from datetime import timedelta

import pytest

from queue_tables.times import to_datetime
from tests.queue_tables.harness import numbers, stored, write_each

fast_and_slow = pytest.mark.parametrize("years", [2, -2])
DAILY = {"tag.automatic-creation": "process-time", "compaction.min.file-num": 100}


@contextmanager
def wrong_by(clock, years):
    clock.advance(days=365 * years)
    yield
    clock.advance(days=-365 * years)


def tags_after(table, clock, **duration):
    clock.advance(**duration)
    table.maintain()
    return table.tags()["tag"].to_pylist()


def yesterday(clock):
    return str(to_datetime(clock.now_ms()).date() - timedelta(days=1))


@fast_and_slow
@pytest.mark.parametrize("writes", [[], [2]], ids=["idle", "written"])
def test_a_tag_gets_its_lifetime_and_no_more(table, clock, years, writes):
    write_each(table, [1])
    clock.advance(days=30)
    with wrong_by(clock, years):
        write_each(table, writes)
        table.create_tag("week", lifetime=timedelta(days=7))
        table.maintain()

    assert tags_after(table, clock, days=0) == tags_after(table, clock, days=6) == ["week"]
    left = table.tags()["expires_at"][0].as_py() - to_datetime(clock.now_ms())
    assert timedelta(hours=23) < left <= timedelta(days=1)
    assert tags_after(table, clock, days=2) == stored(table, "queue/tag-lifetimes/*") == []


@fast_and_slow
def test_automatic_tags_go_on_and_the_newest_are_kept(catalog, clock, years):
    table = catalog.create_table("t", {"n": int}, options=DAILY | {"tag.num-retained-max": 2})
    write_each(table, [0])
    with wrong_by(clock, years):
        for number in (1, 2):
            write_each(table, [number])
            clock.advance(days=1)

    days = []
    for number in (3, 4, 5):
        clock.advance(days=1)
        write_each(table, [number])
        days.append(yesterday(clock))

    assert [name for name in sorted(table.tags()["tag"].to_pylist()) if name <= days[-1]] == days[1:]
    assert numbers(table, tag=days[1]) == [0, 1, 2, 3, 4]


def test_a_tag_that_a_fast_clock_named_gives_way_when_its_day_comes(catalog, clock):
    table = catalog.create_table("t", {"n": int}, options=DAILY)
    with wrong_by(clock, 1):
        write_each(table, [1])
    write_each(table, [2])

    for number in range(3, 8):
        clock.advance(days=73)
        write_each(table, [number])

    assert numbers(table, tag=yesterday(clock)) == list(range(1, 8))


def test_a_slow_clock_deletes_no_tag(catalog, clock):
    table = catalog.create_table("t", {"n": int}, options=DAILY | {"tag.num-retained-max": 1})
    write_each(table, [1])
    table.create_tag("week", lifetime=timedelta(days=7))
    before = table.tags()["tag"].to_pylist()

    with wrong_by(clock, -2):
        write_each(table, [2])
        table.maintain()

    assert set(before) <= set(tags_after(table, clock, days=0))


@fast_and_slow
@pytest.mark.parametrize("key", [{}, {"primary_key": ["day", "n"]}], ids=["append", "keyed"])
def test_a_partition_expires_a_lifetime_after_its_last_write(catalog, clock, key, years):
    options = {"partition.expiration-time": "7 d", "partition.expiration-strategy": "update-time"}
    table = catalog.create_table("t", {"day": str, "n": int}, partition_by="day", options=options, **key)
    table.write({"day": "first", "n": 0})
    with wrong_by(clock, years):
        table.write([{"day": "quiet", "n": 1}, {"day": "busy", "n": 2}])
    for number in (3, 4):
        table.write({"day": "busy", "n": number})
        clock.advance(days=3)
    table.compact(full=True)

    def kept_after(days):
        clock.advance(days=days)
        table.maintain()
        return sorted(set(numbers(table)) - {0})

    assert [kept_after(days) for days in (0, 2, 3)] == [[1, 2, 3, 4], [2, 3, 4], []]
