"""What writers spend on reading positions, and that they still remove what is due."""

import shutil
from pathlib import Path

import pytest

from tests.queue_tables.harness import another_handle, numbers, snapshot_ids, write_each

WRITES = 60


def with_ids(catalog, count, options):
    table = catalog.create_table(
        f"t{count}", {"n": int}, options={"snapshot.time-retained": "0 ms", **options}
    )
    table.write({"n": 0})
    table.reset_consumer("id0", "earliest", create=True)
    for number in range(1, count):
        shutil.copytree(
            Path(table.location, "queue/consumers/id0"), Path(table.location, f"queue/consumers/id{number}")
        )
    return table


@pytest.mark.parametrize(
    "options", [{}, {"queue.retention-time": "0 ms"}, {"consumer.expiration-time": "1 d"}]
)
@pytest.mark.parametrize("is_reopened", [False, True])
def test_the_positions_read_for_each_write_do_not_grow_with_the_ids(
    catalog, clock, disk, options, is_reopened
):
    table = with_ids(catalog, 200, options)
    disk.calls.clear()
    for number in range(WRITES):
        (another_handle(table, clock, disk) if is_reopened else table).write({"n": number})
    assert 0 < len(disk.paths("read", "/queue/consumers/")) / WRITES < 30


@pytest.mark.parametrize("is_reopened", [False, True])
def test_a_table_with_few_commits_is_still_cleaned_up(catalog, clock, disk, is_reopened):
    table = with_ids(catalog, 100, {"queue.retention-time": "0 ms"})
    write_each(table, [1, 2])
    for number in range(100):
        table.delete_consumer(f"id{number}")
    for number in (3, 4):
        clock.advance(minutes=1)
        (another_handle(table, clock, disk) if is_reopened else table).write({"n": number})
    assert numbers(table) == []
    assert snapshot_ids(table)[0] > 3


def test_a_backlog_of_snapshots_is_worked_off_without_waiting_for_the_next_round(catalog, clock):
    table = with_ids(catalog, 100, {"snapshot.expire.limit": 3})
    write_each(table, range(6))
    for number in range(100):
        table.delete_consumer(f"id{number}")
    clock.advance(minutes=1)
    table.write({"n": 6})
    assert len(snapshot_ids(table)) == 1
