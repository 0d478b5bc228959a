import errno
import shutil
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest

from consumers import Consumer
from producers import Producer
from queue_tables import NotFoundError, StorageError
from tests.queue_tables.harness import (
    PATIENCE_SECONDS,
    WRITE_ONLY,
    another_handle,
    catalog_at,
    consumed,
    data_files,
    live_paths,
    numbers,
    snapshot_ids,
    stored,
    write_each,
)


def write_and_merge(table, count):
    write_each(table, range(count))
    table.compact(full=True)


def test_snapshots_expire_by_count(catalog):
    table = catalog.create_table("t", {"n": int}, options={"snapshot.num-retained.max": 3})
    write_each(table, range(20))

    assert len(snapshot_ids(table)) == len(stored(table, "snapshot/snapshot-*")) == 3
    assert numbers(table) == list(range(20))


def test_snapshots_last_five_minutes_by_default_and_the_minimum_always_stays(catalog, clock):
    table = catalog.create_table("t", {"n": int}, options={**WRITE_ONLY, "snapshot.num-retained.min": 10})
    write_each(table, range(15))
    clock.advance(minutes=3)
    write_each(table, range(15))
    assert table.expire_snapshots() == 0

    clock.advance(minutes=3)
    assert table.expire_snapshots() == 14  # the 15th was the latest until three minutes ago
    clock.advance(days=3)
    table.expire_snapshots()
    assert snapshot_ids(table) == list(range(21, 31))


def test_retain_overrides_the_options_and_leaves_only_what_is_in_use(catalog):
    table = catalog.create_table("t", {"n": int}, options={**WRITE_ONLY, "snapshot.expire.limit": 3})
    assert table.expire_snapshots(retain=1) == 0
    write_and_merge(table, 20)

    assert table.expire_snapshots(retain=1) == 20
    assert data_files(table) == live_paths(table)
    assert table.remove_orphans(0) == 0
    assert numbers(another_handle(table)) == list(range(20))


def test_a_consumer_id_pins_its_snapshot_until_it_is_deleted(table):
    write_and_merge(table, 6)
    table.reset_consumer("reader", 4)

    assert table.expire_snapshots(retain=1) == 3
    assert numbers(another_handle(table), snapshot=4) == [0, 1, 2, 3]
    table.delete_consumer("reader")
    assert table.expire_snapshots(retain=1) == 3


def test_a_pin_of_paimons_reader_counts_until_it_is_dead(catalog, clock):
    table = catalog.create_table("t", {"n": int}, options={**WRITE_ONLY, "consumer.expiration-time": "1 h"})
    write_and_merge(table, 6)
    pin = Path(table.location, "consumer/consumer-flink")
    pin.parent.mkdir()
    pin.write_text('{"nextSnapshot": 3}')

    assert table.expire_snapshots(retain=1) == 2
    assert table.consumers().select(["consumer_id", "rows_behind"]).to_pylist() == [
        {"consumer_id": "flink", "rows_behind": 4}
    ]
    clock.advance(hours=2)
    assert table.expire_snapshots(retain=1) == 4
    assert not pin.exists()


def test_a_pin_that_appears_just_before_expiry_announces_itself_saves_its_files(table, disk):
    write_and_merge(table, 6)
    before = set(stored(table, "manifest/*") + data_files(table))
    disk.once("before link", "intent", lambda: another_handle(table).reset_consumer("late", 2))

    assert table.expire_snapshots(retain=1) == 0
    assert before <= set(stored(table))


def test_a_tag_keeps_its_files(table):
    write_each(table, range(2))
    tagged = live_paths(table)
    Path(table.location, "tag").mkdir()
    shutil.copy(f"{table.location}/snapshot/snapshot-2", f"{table.location}/tag/tag-old")
    write_and_merge(table, 2)

    table.expire_snapshots(retain=1)
    table.remove_orphans(0)

    assert data_files(table) == sorted(tagged + live_paths(table))
    table.verify()


async def test_a_consumer_that_pins_only_rows_lets_small_files_go_and_reads_merged_ones(table, disk):
    table.write([{"n": -1}])
    await consumed(table, "away", pin="rows")
    write_and_merge(table, 30)
    table.expire_snapshots(retain=1)

    assert len(snapshot_ids(table)) == len(data_files(table)) == 1
    assert table.consumers().select(["pin", "rows_behind", "pinned_snapshots"]).to_pylist() == [
        {"pin": "rows", "rows_behind": 30, "pinned_snapshots": 0}
    ]
    assert await consumed(table, "away", pin="rows") == [(0, n + 1, n) for n in range(30)]


async def test_a_consumer_far_behind_reads_merged_files_though_it_pins_the_small_ones(table, disk):
    table.reset_consumer("slow", "earliest")
    write_and_merge(table, 30)
    disk.calls.clear()

    assert len(await consumed(table, "slow")) == 30
    assert len(disk.paths("read", "/data-")) == 1


@pytest.mark.parametrize("pin", ["snapshot", "rows"])
async def test_a_bucket_far_behind_the_other_resumes_with_no_gap(catalog, pin):
    table = catalog.create_table("t", {"n": int}, buckets=2, options=WRITE_ONLY)
    for n in range(10):
        table.write([{"n": n}, {"n": n}])
    async with Consumer(table, "reader", pin=pin) as consumer:
        await consumer.seek(bucket=0, offset=10)
        await consumer.seek(bucket=1, offset=2)
        await consumer.commit()
    table.compact(full=True)
    table.expire_snapshots(retain=1)

    assert snapshot_ids(table)[0] == (3 if pin == "snapshot" else 11)
    assert await consumed(another_handle(table), "reader", pin=pin) == [(1, n, n) for n in range(2, 10)]


async def test_a_dead_id_is_dropped_but_not_one_that_is_open_and_idle(catalog, clock):
    table = catalog.create_table("t", {"n": int}, options={**WRITE_ONLY, "consumer.expiration-time": "1 s"})
    table.reset_consumer("dead", "earliest")
    write_each(table, range(3))

    async with Consumer(table, "idle", session_timeout=3600):
        clock.advance(minutes=1)
        assert table.expire_snapshots(retain=1) == 0
        assert table.consumers()["consumer_id"].to_pylist() == ["idle"]


async def test_the_backlog_of_a_dead_consumer_goes_in_bounded_steps_while_sends_go_on(catalog, clock, disk):
    options = {"consumer.expiration-time": "1 d", "snapshot.expire.limit": 10, "queue.orphan-age": "9 d"}
    table = catalog.create_table("t", {"n": int}, options=options)
    table.reset_consumer("dead", "earliest")
    write_each(table, range(100))
    clock.advance(days=2)
    other = another_handle(table, clock)
    disk.once("after link", "boundary", lambda: other.write([{"n": 100}]))

    table.write([{"n": 101}])
    assert 1 < snapshot_ids(table)[0] <= 41
    for n in range(102, 105):
        async with Producer(table) as producer:
            await producer.send_and_wait({"n": n})

    boundaries = [int(path.rpartition("-")[2]) for path in disk.paths("link", "boundary")]
    assert max(high - low for low, high in zip([1, *boundaries], boundaries, strict=False)) == 10
    assert snapshot_ids(table)[0] > 100
    assert sorted(numbers(table)) == list(range(105))


async def test_whoever_starts_between_the_deletes_of_expiry_sees_a_snapshot_whole_or_not_at_all(
    table, disk, tmp_path
):
    write_and_merge(table, 3)
    moments = []

    def copy_the_table(path):
        moments.append(tmp_path / f"moment-{len(moments)}")
        shutil.copytree(Path(table.location).parents[1], moments[-1])

    disk.after_unlink = copy_the_table
    table.expire_snapshots(retain=1)

    assert len(moments) > 10
    for moment in moments:
        paused = catalog_at(moment).table(table.name)
        assert await consumed(paused, "new") == [(0, n, n) for n in range(3)]
        for snapshot in (1, 2, 3):
            with suppress(NotFoundError):
                assert numbers(paused, snapshot=snapshot) == list(range(snapshot))
        paused.verify()


@pytest.mark.parametrize("deletes", [2, 5, 9, 14])
def test_expiry_that_was_cut_short_is_finished_by_the_next(table, disk, deletes):
    def fail_at_some_point(path):
        if not path.endswith(".tmp") and len(disk.paths("unlink")) >= deletes:
            raise OSError(errno.EIO, "injected")

    write_and_merge(table, 4)
    disk.calls.clear()
    disk.after_unlink = fail_at_some_point
    with pytest.raises(StorageError):
        table.expire_snapshots(retain=1)

    other = another_handle(table)
    other.expire_snapshots(retain=1)
    assert len(stored(table, "snapshot/snapshot-*")) == len(data_files(table)) == 1
    assert (other.remove_orphans(0), numbers(other)) == (0, [0, 1, 2, 3])


def test_a_damaged_old_snapshot_can_still_be_expired(table):
    write_and_merge(table, 4)
    for path in stored(table, "snapshot/snapshot-[13]"):
        path.write_bytes(b"")

    assert another_handle(table).expire_snapshots(retain=1) == 4
    table.verify()


def test_a_hint_that_a_stalled_process_left_at_an_expired_snapshot_is_mended(table):
    write_each(table, range(3))
    table.expire_snapshots(retain=1)
    hint = Path(table.location, "snapshot/LATEST")
    hint.write_text("1")

    table.maintain()

    assert hint.read_text() == "3"


def test_a_long_scan_survives_merging_and_expiry_and_keeps_to_its_snapshot(table):
    write_each(table, range(40))
    reader = table.scan()
    first = reader.read_next_batch()

    other = another_handle(table)
    other.write([{"n": 99}])
    other.compact(full=True)
    other.expire_snapshots(retain=1)

    assert first["n"].to_pylist() + reader.read_all()["n"].to_pylist() == list(range(40))


async def test_any_offset_or_time_can_be_reached_after_its_snapshot_has_gone(table, clock):
    times = []
    for n in range(8):
        table.write([{"n": n}])
        times.append(table.snapshots()["committed_at"][-1].as_py())
        table.compact(full=n % 3 == 2)
        clock.advance(seconds=10)
    table.expire_snapshots(retain=1)

    async with Consumer(another_handle(table)) as consumer:
        for n in (5, 0, 7, 2):
            for place in ({"offset": n}, {"to": times[n]}, {"to": times[n] - timedelta(seconds=1)}):
                await consumer.seek(bucket=0, **place)
                (record,) = await consumer.poll(PATIENCE_SECONDS, max_records=1)
                assert (record.offset, record.value["n"]) == (n, n)
    assert await consumed(table, "new", start=times[4]) == [(0, n, n) for n in range(4, 8)]
    with pytest.raises(NotFoundError, match="no snapshot 2"):
        await consumed(table, start=2)
