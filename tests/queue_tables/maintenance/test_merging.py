import asyncio
import math
import random
from pathlib import Path

import pyarrow as pa
import pytest

from consumers import Consumer
from producers import Producer
from queue_tables import CorruptFileError
from tests.queue_tables.harness import (
    PATIENCE_SECONDS,
    WRITE_ONLY,
    WatchedDisk,
    another_handle,
    consumed,
    data_files,
    file_ranges,
    flip,
    live_paths,
    numbers,
    snapshot_ids,
    stored,
    wait_until,
    write_each,
)


def merge_three_while_a_fourth_arrives(table, disk):
    write_each(table, [1, 2, 3])
    disk.before_commit(lambda: another_handle(table).write([{"n": 4}]))
    assert table.compact(full=True) == 3


async def test_a_merge_committed_after_an_append_keeps_order_and_offsets(table, disk):
    merge_three_while_a_fourth_arrives(table, disk)

    assert file_ranges(table) == [(0, 3), (3, 4)]
    assert await consumed(another_handle(table)) == [(0, 0, 1), (0, 1, 2), (0, 2, 3), (0, 3, 4)]


@pytest.mark.xdist_group("java")
def test_java_reads_a_merge_committed_after_an_append_in_order(table, disk, java):
    merge_three_while_a_fourth_arrives(table, disk)

    assert [row["n"] for row in java.read(table.location)] == [1, 2, 3, 4]
    assert [row["n"] for row in java.stream(table.location, from_snapshot=1)] == [1, 2, 3, 4]


@pytest.mark.parametrize(("moment", "path"), [("before link", "snapshot-4"), ("before read", "/data-")])
def test_the_loser_of_two_mergers_plans_again_and_leaves_no_file(table, disk, moment, path):
    def merge_expire_and_append():
        rival = another_handle(table)
        rival.compact(full=True)
        rival.expire_snapshots(retain=1)
        rival.write([{"n": 4}])

    write_each(table, [1, 2, 3])
    disk.once(moment, path, merge_expire_and_append)
    table.compact(full=True)
    table.expire_snapshots(retain=1)

    assert numbers(table) == [1, 2, 3, 4]
    assert data_files(table) == sorted(live_paths(table))
    table.verify()


async def test_no_send_fails_while_two_mergers_fight(table):
    is_sending = True

    def keep_merging(handle):
        while is_sending:
            handle.compact(full=True)
            handle.expire_snapshots(retain=1)

    mergers = asyncio.gather(*(asyncio.to_thread(keep_merging, another_handle(table)) for _ in range(2)))
    try:
        async with Producer(another_handle(table)) as producer:
            offsets = [(await producer.send_and_wait({"n": n})).offset for n in range(40)]
    finally:
        is_sending = False
        await mergers

    assert offsets == numbers(table) == list(range(40))
    table.verify()


async def test_a_live_consumer_sees_each_row_once_through_merges_and_expiry(table):
    seen = []
    async with Consumer(another_handle(table)) as consumer:
        for start in range(0, 30, 3):
            write_each(table, range(start, start + 3))
            table.compact(full=True)
            table.expire_snapshots(retain=1)
            seen += await consumer.poll(PATIENCE_SECONDS, max_records=2)
        while len(seen) < 30:
            seen += await consumer.poll(PATIENCE_SECONDS)
        assert await consumer.lag() == 0

    assert [(record.offset, record.value["n"]) for record in seen] == [(n, n) for n in range(30)]


@pytest.mark.parametrize("sizes", [[1], [1, 1, 1, 1, 300], [40, 2, 700, 1, 1, 9]], ids=str)
def test_each_row_is_rewritten_a_logarithmic_number_of_times(catalog, sizes):
    table = catalog.create_table("t", {"n": int})
    seen, rows = {}, 0
    for commit in range(130):
        count = sizes[commit % len(sizes)]
        table.write(pa.table({"n": range(rows, rows + count)}))
        rows += count
        files = table.files()
        seen.update(zip(files["path"].to_pylist(), files["rows"].to_pylist(), strict=True))
        assert files.num_rows <= 4 * (1 + math.log(rows, 5))

    assert sum(seen.values()) / rows < 3 * math.log(130, 5)
    assert numbers(table) == list(range(rows))


def test_sizeable_files_wait_for_a_large_merge_while_small_ones_behind_them_do_not(catalog):
    table = catalog.create_table("t", {"blob": bytes}, options={"target-file-size": "20 mb"})
    sizeable = [{"blob": random.Random(1).randbytes(2_200_000)}]
    for rows in [*[sizeable] * 6, *[[{"blob": b""}]] * 5]:
        table.write(rows)
    assert table.files()["rows"].to_pylist() == [1, 1, 1, 1, 1, 1, 5]

    for _ in range(5):
        table.write(sizeable)
    assert table.files()["rows"].to_pylist() == [15, 1]


def test_a_merge_holds_a_few_row_groups_however_large_its_files_are(catalog, disk):
    table = catalog.create_table("t", {"blob": bytes}, options={**WRITE_ONLY, "file.compression": "none"})
    noise = random.Random(1)
    rows = pa.table({"blob": [noise.randbytes(4096) for _ in range(2500)]})
    for _ in range(10):
        table.write(rows)
    before, held, writes = pa.total_allocated_bytes(), [], []

    def measured_write(descriptor, data):
        held.append(pa.total_allocated_bytes() - before)
        writes.append(len(data))
        WatchedDisk.write(disk, descriptor, data)

    disk.write = measured_write
    assert table.compact(full=True) == 10

    assert sum(writes) > 100e6
    assert max(held) + max(writes) < 60e6


def test_files_that_have_reached_the_target_size_are_left_alone(catalog):
    table = catalog.create_table("t", {"n": int}, options={**WRITE_ONLY, "target-file-size": "8 kb"})
    noise = random.Random(1)
    for _ in range(30):
        table.write({"n": noise.getrandbits(62)} for _ in range(200))
    rows = numbers(table)

    table.compact(full=True)

    assert 4 < table.files().num_rows < 12
    assert (table.compact(full=True), numbers(table)) == (0, rows)


def test_short_lived_writers_merge_and_expire_between_them(catalog):
    table = catalog.create_table("t", {"n": int}, options={"snapshot.num-retained.max": 5})
    for n in range(40):
        another_handle(table).write([{"n": n}])

    assert table.files().num_rows < 8
    assert len(snapshot_ids(table)) == 5
    assert numbers(table) == list(range(40))


async def test_a_producer_merges_in_the_background(catalog):
    table = catalog.create_table("t", {"n": int})
    async with Producer(table) as producer:
        for n in range(10):
            await producer.send_and_wait({"n": n})
        await asyncio.to_thread(wait_until, lambda: table.files().num_rows < 7)

    assert numbers(table) == list(range(10))


async def test_write_only_leaves_all_the_work_to_maintain(catalog):
    table = catalog.create_table("t", {"n": int}, options={**WRITE_ONLY, "snapshot.num-retained.max": 2})
    write_each(table, range(6))
    async with Producer(table) as producer:
        await producer.send({"n": 6})
    assert table.files().num_rows == len(snapshot_ids(table)) == 7

    report = another_handle(table).maintain()

    assert (report.merged_files, report.expired_snapshots) == (7, 6)
    assert numbers(table) == list(range(7))


def test_maintain_writes_nothing_when_nothing_is_due(table, disk):
    write_each(table, range(6))
    table.maintain()
    disk.calls.clear()

    assert not any(vars(table.maintain()).values())
    assert disk.paths("create") == []


def test_a_writer_leaves_the_work_to_one_that_is_at_it_until_that_one_falls_silent(catalog, disk, clock):
    table = catalog.create_table("t", {"n": int})
    other, file_counts = another_handle(table, clock), []

    def write_meanwhile():
        for n in (5, 6):
            other.write([{"n": n}])
            file_counts.append(other.files().num_rows)
            clock.advance(minutes=1)

    write_each(table, range(4))
    disk.once("before read", "/data-", write_meanwhile)
    table.write([{"n": 4}])

    assert file_counts == [6, 1]
    assert numbers(table) == list(range(7))


async def test_several_producers_share_the_work(catalog):
    table = catalog.create_table("t", {"n": int}, buckets=2)

    async def produce(values):
        async with Producer(another_handle(table)) as producer:
            for n in values:
                await producer.send_and_wait({"n": n})

    await asyncio.gather(*(produce(range(first, 120, 3)) for first in range(3)))

    assert sorted(numbers(table)) == list(range(120))
    assert table.files().num_rows < 60
    assert table.remove_orphans(0) == 0


def test_merging_goes_around_a_damaged_file_and_never_copies_it(catalog, caplog):
    table = catalog.create_table("t", {"n": int})
    write_each(table, range(3))
    damaged = live_paths(table)[1]
    flip(damaged, 30)

    for n in range(3, 30):
        another_handle(table).write([{"n": n}])

    assert table.files().num_rows < 10
    assert damaged.name in caplog.text
    with pytest.raises(CorruptFileError, match=damaged.name):
        table.compact(full=True)
    flip(damaged, 30)
    table.compact(full=True)
    assert (file_ranges(table), numbers(table)) == ([(0, 30)], list(range(30)))


def test_a_damaged_lease_does_not_stop_maintenance(catalog):
    table = catalog.create_table("t", {"n": int})
    write_each(table, range(5))
    for path in stored(table, "queue/maintenance/*"):
        path.write_bytes(b"")

    write_each(another_handle(table), range(5))

    assert table.files().num_rows == 2


def test_a_damaged_pin_stops_expiry_but_not_merging(catalog, caplog):
    table = catalog.create_table("t", {"n": int}, options={"snapshot.num-retained.max": 2})
    table.reset_consumer("reader", "earliest")
    Path(table.location, "consumer/consumer-reader").write_bytes(b"")

    write_each(table, range(10))

    assert (table.files().num_rows, snapshot_ids(table)[0]) == (2, 1)
    assert "consumer-reader" in caplog.text
