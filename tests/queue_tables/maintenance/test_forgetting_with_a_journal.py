"""A forgotten partition that comes back through the journal goes on at its old offsets, for every reader."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from consumers import Consumer
from queue_tables import OffsetGoneError
from queue_tables.engine import TableReader, description, store_of
from tests.queue_tables.harness import WatchedDisk, numbers, snapshot_ids, stored
from tests.queue_tables.journal.helpers import NEVER_DUE, Appender, entries, reopened
from tests.queue_tables.maintenance.forgetting import daily, forget, places, remembered, taken, write


@pytest.fixture
def table(catalog):
    """Monday has had two rows, and is forgotten."""
    table = daily(catalog, **NEVER_DUE)
    write(table, "mon", 0, 1)
    drop(table, "mon")
    assert remembered(table) == []
    return table


def drop(table, day):
    table.drop_partition({"day": day})
    forget(table)


def count_of_names(table):
    return len(list(Path(table.location).rglob("*")))


def append(appender, day, *numbers):
    return appender.append([{"day": day, "n": n} for n in numbers])


@pytest.mark.parametrize("is_cut", [False, True])
async def test_late_rows_go_on_at_the_old_offsets(table, is_cut):
    table.reset_consumer("g", "latest")
    first, second = Appender(table), Appender(table)
    append(first, "tue", 0)
    snapshot_id = append(second, "mon", 2)
    append(first, "mon", 3)
    assert len(entries(table)) == 3
    if is_cut:
        table.compact()
    table, expected = reopened(table), [("mon", 2, 2), ("mon", 3, 3), ("tue", 0, 0)]

    assert table.consumers()["rows_behind"].to_pylist() == [3]
    assert description(table)["committed_rows"] == 5
    table.verify()
    assert await places(table) == await places(table, start=snapshot_id) == expected
    assert await places(table, "g") == expected
    assert await places(table, "g") == await places(table, start=snapshot_id + 1) == []


@pytest.mark.parametrize("is_cut", [False, True])
async def test_a_time_between_commits_of_one_snapshot_is_exact(table, clock, is_cut):
    appender, times = Appender(table), []
    for day, n in [("tue", 0), ("mon", 2), ("mon", 3)]:
        clock.advance(seconds=10)
        times.append(datetime.fromtimestamp(clock.now_ms() / 1000, UTC) - timedelta(seconds=5))
        append(appender, day, n)
    if is_cut:
        table.compact()

    assert await places(table, start=times[1]) == [("mon", 2, 2), ("mon", 3, 3)]
    assert await places(table, start=times[2]) == [("mon", 3, 3)]
    assert [sorted(numbers(table, timestamp=time)) for time in times] == [[], [0], [0, 2]]
    assert table.changes(times[1], times[2])["n"].to_pylist() == [2]


@pytest.mark.parametrize("later", [1, 2])
async def test_a_rollback_to_a_commit_before_the_return_leaves_a_gap(table, clock, later):
    table.reset_consumer("g", "latest")
    appender = Appender(table)
    for _ in range(later):
        append(appender, "tue", 0)
    time = datetime.fromtimestamp(clock.now_ms() / 1000 + 5, UTC)
    clock.advance(seconds=10)
    append(appender, "mon", 2)

    table.rollback(time, force=True)
    append(appender, "mon", 3)

    assert [place for place in await places(table, "g") if place[0] == "mon"] == [("mon", 3, 3)]
    table.verify()


@pytest.mark.parametrize("is_cut", [False, True])
async def test_a_partition_that_a_rollback_emptied_returns_with_its_gap(table, is_cut):
    before = write(table, "tue", 0)
    write(table, "wed", 0)
    table.rollback(before)
    forget(table)
    assert remembered(table) == ["tue"]

    append(Appender(table), "wed", 1)
    if is_cut:
        table.compact()

    assert await places(reopened(table)) == [("tue", 0, 0), ("wed", 1, 1)]


async def test_a_running_reader_follows_a_partition_that_comes_and_goes(table):
    appender = Appender(table)
    async with Consumer(reopened(table), "g", pin="rows") as consumer:
        for n in (2, 3, 4):
            append(appender, "mon", n)
            assert await taken(consumer, 1) == [("mon", n, n)]
            await consumer.commit()
            drop(table, "mon")
            assert remembered(table) == []
    table.verify()


async def test_a_consumers_position_stays_at_the_end_of_a_forgotten_partition(table):
    async with Consumer(table, "g") as consumer:
        assert [consumer.position(0, {"day": day}) for day in ("mon", "tue")] == [2, 0]


def test_a_position_that_missed_rows_is_told_also_while_the_return_is_uncut(table):
    reader, appender = TableReader(store_of(table)), Appender(table)
    position = reader.offsets_at("latest")
    append(appender, "mon", 2)
    drop(table, "mon")
    append(appender, "mon", 3)

    head, offsets, _ = reader.current_position(reader.head(), position)

    [key] = head.ends()
    with pytest.raises(OffsetGoneError) as raised:
        reader.read(head, key, offsets[key])
    assert raised.value.earliest == 3


def test_a_partition_whose_only_rows_are_in_the_journal_is_remembered(table):
    write(table, "tue", 0)
    table.drop_partition({"day": "tue"})
    append(Appender(table), "tue", 1)

    table.expire_snapshots(retain=1)

    assert (remembered(table), numbers(table)) == (["tue"], [1])
    table.verify()


def test_expiry_passes_over_a_table_that_has_only_entries(catalog):
    table = daily(catalog, **NEVER_DUE)
    append(Appender(table), "mon", 0)

    assert table.expire_snapshots(retain=1) == 0

    assert (remembered(table), numbers(table)) == (["mon"], [0])


def test_the_forgetting_loses_its_race_to_an_entry(table, disk):
    write(table, "tue", 0)
    table.drop_partition({"day": "tue"})
    appender = Appender(table)
    disk.once("before link", "queue/journal", lambda: append(appender, "tue", 1))

    table.expire_snapshots(retain=1)

    assert (remembered(table), numbers(table)) == (["tue"], [1])
    table.verify()


@pytest.mark.parametrize("day", ["mon", "tue"], ids=["its page is replaced", "it is forgotten"])
async def test_an_entry_loses_its_race_to_the_forgetting(table, day):
    write(table, "tue", 0, 1)
    table.drop_partition({"day": "tue"})
    appender = Appender(table, disk=(disk := WatchedDisk()))
    disk.once("before link", "queue/journal", lambda: table.expire_snapshots(retain=1))

    append(appender, day, 2)

    assert entries(table)[-1] == f"{snapshot_ids(table)[0] + 1}-1"
    assert await places(table) == [(day, 2, 2)]
    table.verify()


@pytest.mark.parametrize("kind", ["append", "dynamic"])
async def test_a_tables_size_stays_level_while_partitions_come_and_go(catalog, clock, kind):
    table = daily(catalog, kind)
    appender, names, sizes = Appender(table), [], []
    for hour in range(24):
        appender.append([{"day": f"{hour:02}-{n}", "n": n} for n in range(10)])
        await places(table, "g")
        table.write([{"day": "live", "n": hour}], overwrite=True)
        await places(table, "g")
        clock.advance(hours=1)
        table.expire_snapshots(retain=1)
        names.append(count_of_names(table))
        sizes.append(sum(path.stat().st_size for path in stored(table) if "forgotten-" not in path.name))

    assert len(snapshot_ids(table)) <= 2
    assert max(names[12:]) <= max(names[:12]) + 2
    assert max(sizes[12:]) < 1.1 * max(sizes[:12])
