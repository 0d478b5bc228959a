"""Nothing that was stored under a wrong clock harms the table once the clock is right."""

from datetime import UTC, datetime, timedelta

import pytest

from consumers import Consumer
from producers import Producer
from queue_tables import NotFoundError
from queue_tables.engine import TableWriter
from queue_tables.table import store_of
from queue_tables.times import to_datetime
from tests.queue_tables.harness import (
    PATIENCE_SECONDS,
    WRITE_ONLY,
    Clock,
    another_handle,
    consumed,
    numbers,
    snapshot_ids,
    write_each,
)

YEAR_2999 = datetime(2999, 1, 1, tzinfo=UTC)
WRONG_BY_DAYS = pytest.mark.parametrize("days", [3650, 2, -2, -3650])


def now(clock):
    return to_datetime(clock.now_ms())


def write_under_a_wrong_clock(table, clock, days, values):
    clock.advance(days=days)
    write_each(table, values)
    clock.advance(days=-days)


@pytest.fixture
def events(catalog):
    return catalog.create_table("events", {"at": datetime}, event_time="at", options=WRITE_ONLY)


@WRONG_BY_DAYS
@pytest.mark.parametrize("is_merged_and_expired", [False, True])
async def test_searches_by_time_are_right_around_a_wrong_clock(table, clock, days, is_merged_and_expired):
    times = []
    for n in range(6):
        clock.advance(minutes=1)
        times.append(now(clock))
        clock.advance(minutes=1)
        write_under_a_wrong_clock(table, clock, days if n in (1, 2) else 0, [n])
    clock.advance(minutes=1)

    committed = table.snapshots()["committed_at"].to_pylist()
    assert committed == sorted(committed)
    assert times[0] < committed[0] <= committed[-1] < now(clock)
    assert numbers(table, timestamp=now(clock)) == list(range(6))
    assert numbers(table, timestamp=times[4]) == [0, 1, 2, 3]
    assert table.changes(times[4])["n"].to_pylist() == [4, 5]
    if is_merged_and_expired:
        table.compact(full=True)
        table.expire_snapshots(retain=1)
    for n in (0, 4, 5):
        assert [n for *_, n in await consumed(table, start=times[n])] == list(range(n, 6))


@WRONG_BY_DAYS
def test_a_wrong_clocks_commit_is_read_by_time_before_any_other_follows(table, clock, days):
    write_each(table, [0])
    write_under_a_wrong_clock(table, clock, days, [1])

    assert numbers(table, timestamp=now(clock)) == [0, 1]


@WRONG_BY_DAYS
@pytest.mark.parametrize("later_rows", [[], [2]])
def test_retention_neither_stops_nor_comes_early(catalog, clock, days, later_rows):
    options = {"queue.retention-time": "1 d", "snapshot.num-retained.min": 1, **WRITE_ONLY}
    table = catalog.create_table("numbers", {"n": int}, options=options)
    write_each(table, [0])
    write_under_a_wrong_clock(table, clock, days, [1])
    write_each(table, later_rows)

    table.maintain()
    assert numbers(table) == [0, 1, *later_rows]
    assert snapshot_ids(table)[0] == 1

    clock.advance(hours=25)
    table.maintain()
    assert numbers(table) == []
    assert snapshot_ids(table)[0] > 2


def test_a_table_that_began_under_a_fast_clock_recovers(catalog, clock):
    clock.advance(days=365)
    table = catalog.create_table("numbers", {"n": int}, options=WRITE_ONLY)
    write_each(table, [0])
    clock.advance(days=-365)
    write_each(table, [1])

    assert numbers(table, timestamp=now(clock)) == [0, 1]


def test_a_clock_that_is_wrong_twice_leaves_the_commits_between_at_their_times(table, clock):
    write_under_a_wrong_clock(table, clock, 365, [0])
    write_each(table, [1])
    clock.advance(hours=2)
    between = now(clock)
    clock.advance(hours=2)
    write_under_a_wrong_clock(table, clock, 365, [2])
    write_each(table, [3])

    assert numbers(table, timestamp=between) == [0, 1]
    assert numbers(table, timestamp=now(clock)) == [0, 1, 2, 3]


def test_two_writers_whose_clocks_disagree_keep_the_times_in_order_and_the_state_small(table):
    fast = Clock()
    fast.advance(minutes=30)
    writers = table, another_handle(table, fast)
    for n in range(40):
        writers[n % 2].write({"n": n})

    committed = writers[1].snapshots()["committed_at"].to_pylist()
    assert committed == sorted(committed)
    assert len(store_of(table).latest()[1].clock_steps) <= 4


def test_an_orphan_from_a_fast_clock_does_not_stop_later_commits(table, clock):
    write_each(table, [0])
    clock.advance(days=365)
    stager = TableWriter(store_of(table)).stager
    stager.write_out(stager.stage(stager.check_rows([{"n": -1}])))
    assert table.remove_orphans(0) == 1
    clock.advance(days=-365)

    write_each(table, [1, 2])
    assert numbers(table) == [0, 1, 2]


@WRONG_BY_DAYS
async def test_a_consumer_id_that_was_used_under_a_wrong_clock_expires_in_its_time(catalog, clock, days):
    options = {"consumer.expiration-time": "1 d", **WRITE_ONLY}
    table = catalog.create_table("numbers", {"n": int}, options=options)
    write_each(table, [0])
    clock.advance(days=days)
    await consumed(table, "billing")
    clock.advance(days=-days)

    table.maintain()
    assert table.consumers().num_rows == 1

    clock.advance(hours=25)
    table.maintain()
    assert table.consumers().num_rows == 0


def test_an_event_time_far_beyond_the_clock_is_stored_but_moves_no_watermark(events, clock):
    at = now(clock)
    events.write([{"at": at}, {"at": YEAR_2999}])
    events.write([{"at": at + timedelta(seconds=1)}])

    assert events.watermark() == at + timedelta(seconds=1)
    assert (events.read().num_rows, events.late_rows()) == (3, 0)


@WRONG_BY_DAYS
def test_the_watermark_follows_the_events_again_once_the_clock_is_right(events, clock, days):
    first = now(clock)
    events.write({"at": first})
    clock.advance(days=days)
    events.write({"at": now(clock)})
    clock.advance(days=-days, minutes=1)
    late_before, last = events.late_rows(), now(clock)
    events.write({"at": last})

    assert (events.watermark(), events.late_rows()) == (last, late_before)
    assert events.read(watermark=first).num_rows == 1
    assert events.read(watermark=last).num_rows == 3


@pytest.mark.parametrize(("minutes", "goes_back"), [(5, False), (60, True), (720, True)])
def test_a_watermark_goes_back_with_a_clock_that_was_hours_fast_but_not_minutes(
    events, clock, minutes, goes_back
):
    events.write({"at": now(clock)})
    clock.advance(minutes=minutes)
    events.write({"at": (ahead := now(clock))})
    clock.advance(minutes=-minutes)
    events.write({"at": (last := now(clock))})

    assert (events.watermark(), events.late_rows()) == ((last, 0) if goes_back else (ahead, 1))


async def test_a_reset_takes_the_watermark_back_for_open_producers_and_consumers(events, clock):
    first = now(clock)
    second = first + timedelta(seconds=1)
    async with Producer(another_handle(events)) as producer, Consumer(another_handle(events)) as consumer:
        await producer.send({"at": first})
        await producer.flush()
        await producer.advance_watermark(YEAR_2999)
        await producer.flush()
        while consumer.watermark != YEAR_2999:
            await consumer.poll(0.01)

        assert events.reset_watermark() == first

        await producer.send({"at": second})
        await producer.flush()
        assert len(await consumer.poll(PATIENCE_SECONDS)) == 1
        await consumer.poll(0)
        assert (events.watermark(), consumer.watermark) == (second, second)
        assert (events.late_rows(), consumer.late_rows) == (0, 0)
    assert events.read(watermark=second).num_rows == 2


def test_a_watermark_is_reset_to_a_given_time(events, clock):
    events.write({"at": now(clock)})
    earlier = now(clock) - timedelta(hours=1)

    assert events.reset_watermark(earlier) == earlier == another_handle(events).watermark()


async def test_a_transform_passes_a_reset_of_the_watermark_on(catalog, events, clock):
    output = catalog.create_table("output", {"at": datetime}, options=WRITE_ONLY)

    async def copy_rows():
        async with Consumer(events, "etl", follow=False) as consumer:
            await consumer.transform(lambda batch: batch.to_arrow(), into=output)

    events.write({"at": now(clock)})
    events.reset_watermark(YEAR_2999)
    await copy_rows()
    assert output.watermark() == YEAR_2999

    events.reset_watermark()
    events.write({"at": (last := now(clock))})
    await copy_rows()
    assert output.watermark() == last


def test_a_clock_that_jumps_while_a_tag_is_created_leaves_no_broken_tag(table, clock, disk):
    write_each(table, range(2))
    other = another_handle(table, clock)

    def jump_and_expire():
        clock.advance(days=365)
        other.compact(full=True)
        other.expire_snapshots(retain=1)

    disk.once("before link", "tag-kept", jump_and_expire)

    table.create_tag("kept")
    assert numbers(other, tag="kept") == [0, 1]


def test_a_rollback_whose_snapshot_a_jumping_clock_expires_says_that_it_is_gone(table, clock, disk):
    write_each(table, range(3))
    table.compact(full=True)
    other = another_handle(table, clock)

    def jump_and_expire():
        clock.advance(days=365)
        other.expire_snapshots(retain=1)

    disk.once("before read", ".parquet", jump_and_expire)

    with pytest.raises(NotFoundError, match="no snapshot 2"):
        table.rollback(2)
    assert numbers(other) == [0, 1, 2]


def test_rows_that_a_slow_clock_adds_to_an_idle_table_are_kept_for_their_time(catalog, clock):
    table = catalog.create_table("numbers", {"n": int}, options={"queue.retention-time": "1 d", **WRITE_ONLY})
    write_each(table, [0])
    clock.advance(days=5)
    write_under_a_wrong_clock(table, clock, -365, [1])

    table.maintain()
    assert numbers(table) == [1]
