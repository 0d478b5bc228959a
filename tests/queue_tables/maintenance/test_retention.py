import random

import pytest

from consumers import Consumer
from queue_tables import OffsetGoneError
from tests.queue_tables.harness import (
    WRITE_ONLY,
    another_handle,
    consumed,
    data_files,
    file_ranges,
    numbers,
    write_each,
)

BY_AGE = {"queue.retention-time": "1 h"}


@pytest.fixture
def hourly(catalog):
    return catalog.create_table("hourly", {"n": int}, options={**WRITE_ONLY, **BY_AGE})


def test_rows_are_kept_for_ever_by_default(table, clock):
    write_each(table, range(3))
    clock.advance(days=5000)

    assert (table.maintain().removed_rows, numbers(table)) == (0, [0, 1, 2])


def test_a_writer_removes_old_rows_however_steadily_it_writes_and_merges(catalog, clock):
    table = catalog.create_table("t", {"n": int}, options=BY_AGE)
    for n in range(90):
        clock.advance(minutes=2)
        table.write([{"n": n}])

    kept = numbers(table)
    assert 30 <= len(kept) <= 38
    assert kept == list(range(90 - len(kept), 90))
    table.verify()


def test_the_oldest_rows_of_all_buckets_go_once_the_table_is_too_large(catalog):
    table = catalog.create_table(
        "t", {"n": int, "noise": list[int]}, buckets=2, options={"queue.retention-size": "50 kb"}
    )
    noise = random.Random(1)
    for n in range(60):
        table.write([{"n": n, "noise": [noise.getrandbits(62) for _ in range(200)]}])

    assert 35 * 1024 < sum(table.files()["size_bytes"].to_pylist()) <= 50 * 1024
    assert set(range(52, 60)) <= set(numbers(table)) <= set(range(25, 60))


@pytest.mark.parametrize("pin", ["snapshot", "rows"])
@pytest.mark.parametrize("limit", [BY_AGE, {"queue.retention-size": "1 b"}], ids=["age", "size"])
async def test_retention_never_passes_a_consumer(catalog, clock, pin, limit):
    table = catalog.create_table("t", {"n": int}, options={**WRITE_ONLY, **limit})
    table.write([{"n": 0}])
    table.write([{"n": 1}, {"n": 2}])
    async with Consumer(table, "slow", pin=pin) as consumer:
        await consumer.seek(bucket=0, offset=2)
        await consumer.commit()
    clock.advance(hours=2)

    assert table.maintain().removed_rows == 1
    assert await consumed(table, "slow", pin=pin) == [(0, 2, 2)]
    assert table.maintain().removed_rows == 2


async def test_a_consumer_id_that_appears_while_retention_commits_keeps_its_rows(hourly, clock, disk):
    write_each(hourly, range(3))
    clock.advance(hours=2)
    disk.before_commit(lambda: another_handle(hourly).reset_consumer("late", "earliest"))

    assert hourly.maintain().removed_rows == 0
    assert len(await consumed(hourly, "late")) == 3


async def test_offsets_go_on_after_a_bucket_has_emptied(hourly, clock):
    write_each(hourly, range(3))
    clock.advance(hours=2)
    assert hourly.maintain().removed_rows == 3
    hourly.expire_snapshots(retain=1)
    assert data_files(hourly) == numbers(hourly) == []

    other = another_handle(hourly, clock)
    other.write([{"n": 3}])

    assert file_ranges(other) == [(3, 4)]
    assert await consumed(other, "new") == [(0, 3, 3)]
    async with Consumer(other) as consumer:
        with pytest.raises(OffsetGoneError) as caught:
            await consumer.seek(bucket=0, offset=1)
    assert caught.value.earliest == 3
    other.verify()


async def test_a_consumer_whose_rows_were_removed_by_force_must_be_reset(table):
    write_each(table, range(3))
    table.reset_consumer("slow", "earliest")
    table.write([{"n": 9}], overwrite=True, force=True)

    with pytest.raises(OffsetGoneError, match="earliest is 3"):
        await consumed(table, "slow")
    table.reset_consumer("slow", "earliest", force=True)
    assert await consumed(table, "slow") == [(0, 3, 9)]


def test_a_merge_cannot_bring_back_rows_that_were_removed_meanwhile(table, disk):
    write_each(table, range(3))
    disk.before_commit(lambda: another_handle(table).write([{"n": 9}], overwrite=True))

    assert (table.compact(full=True), numbers(table)) == (0, [9])


def test_a_scan_raises_rather_than_skip_rows_that_retention_deleted(hourly, clock):
    write_each(hourly, range(3))
    reader = hourly.scan()
    reader.read_next_batch()
    clock.advance(hours=2)
    hourly.maintain()
    hourly.expire_snapshots(retain=1)

    with pytest.raises(OffsetGoneError):
        reader.read_all()
