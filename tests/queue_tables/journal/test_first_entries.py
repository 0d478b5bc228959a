"""A table with entries and no snapshot at all is not an empty table."""

from datetime import UTC, datetime, timedelta

import pytest

from queue_tables import NotFoundError, UnconsumedRowsError
from queue_tables.description import description
from queue_tables.times import to_datetime
from tests.queue_tables.harness import consumed, numbers, snapshot_ids
from tests.queue_tables.journal.helpers import NEVER_DUE, Appender, RefusingDisk, in_order, reopened

EVENT_TIMES = [datetime(2020, 1, day, tzinfo=UTC) for day in (1, 2, 3)]


@pytest.fixture
def before():
    """For each commit, a time just before it."""
    return []


@pytest.fixture
def table(catalog, clock, before):
    table = catalog.create_table("t", {"n": int, "at": datetime}, event_time="at", options=NEVER_DUE)
    table.reset_consumer("billing", "earliest", create=True)
    appender = Appender(table)
    for n, at in enumerate(EVENT_TIMES):
        before.append(to_datetime(clock.now_ms()))
        clock.advance(seconds=30)
        appender.append({"n": n, "at": at})
        clock.advance(seconds=30)
    assert snapshot_ids(table) == []
    return reopened(table)


READS = {
    "read": (lambda table, _: numbers(table), [0, 1, 2]),
    "snapshot": (lambda table, _: numbers(table, snapshot=1), [0, 1, 2]),
    "time": (lambda table, before: numbers(table, timestamp=before[2]), [0, 1]),
    "by watermark": (lambda table, _: numbers(table, watermark=EVENT_TIMES[1]), [0, 1]),
    "changes": (lambda table, _: table.changes(0)["n"].to_pylist(), [0, 1, 2]),
    "changes by time": (lambda table, before: table.changes(*before[1:])["n"].to_pylist(), [1]),
    "watermark": (lambda table, _: table.watermark(), EVENT_TIMES[2]),
    "offsets": (lambda table, _: table.offsets()["end_offset"].to_pylist(), [3]),
    "lag": (lambda table, _: table.lag()["rows_behind"].to_pylist(), [3]),
    "consumers": (lambda table, _: table.consumers()["time_behind"][0].as_py() // timedelta(minutes=1), 2),
    "description": (lambda table, _: description(table)["rows"], 3),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("disk_type", [None, RefusingDisk], ids=["writable", "read-only"])
def test_each_read_has_the_rows(table, before, read, disk_type):
    function, expected = READS[read]
    handle = reopened(table, disk_type and disk_type())

    assert function(handle, before) == expected
    handle.verify()


def test_there_is_no_past_before_the_first_entry(table, before):
    with pytest.raises(NotFoundError, match="keeps no snapshot"):
        table.read(timestamp=before[0])


async def test_consumers_start_and_stop_at_the_commit(table, before):
    assert [await consumed(table, start=time) for time in before] == [
        in_order(range(3))[n:] for n in range(3)
    ]
    assert await consumed(table, until_watermark=EVENT_TIMES[1]) == in_order([0, 1])
    assert await consumed(table, start="latest") == []
    assert await consumed(table, "billing") == in_order(range(3))
    assert (await consumed(table, "billing"), snapshot_ids(table)) == ([], [])


def test_a_rollback_protects_the_rows_and_goes_to_the_commit(table, before):
    with pytest.raises(UnconsumedRowsError, match="billing"):
        table.rollback(before[1])

    assert (table.rollback(before[1], force=True), numbers(table)) == (2, [0])


def test_clean_up_keeps_the_rows(table, clock):
    clock.advance(days=30)

    assert (table.remove_orphans(0), table.expire_snapshots(retain=1)) == (0, 0)
    assert numbers(reopened(table)) == [0, 1, 2]
