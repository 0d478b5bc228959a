"""A consumer ID pins only so many snapshots. Past that it protects its rows."""

import errno
import json
import shutil
from pathlib import Path

import pytest

from consumers import Consumer
from producers import Producer
from queue_tables import HistoryMismatchError, OffsetGoneError, StorageError
from tests.queue_tables.harness import (
    PATIENCE_SECONDS,
    WRITE_ONLY,
    another_handle,
    consumed,
    snapshot_ids,
    stored,
    write_each,
)

BOUND = {"queue.max-pinned-snapshots": 5}


@pytest.fixture
def table(catalog):
    table = catalog.create_table("t", {"n": int}, options={**WRITE_ONLY, **BOUND})
    table.reset_consumer("slow", "earliest")
    return table


def pin_file(table):
    return Path(table.location, "consumer/consumer-slow")


def pin_of(table):
    (one,) = table.consumers().to_pylist()
    return one["pin"], one["pinned_snapshots"]


async def consume_some(table, count):
    async with Consumer(table, "slow") as consumer:
        for _ in range(count):
            assert len(await consumer.poll(PATIENCE_SECONDS, max_records=1)) == 1


async def test_a_pin_holds_up_to_the_bound_and_past_it_the_rows_come_from_merged_files(table):
    write_each(table, range(5))
    assert (table.expire_snapshots(retain=1), pin_of(table)) == (0, ("snapshot", 5))

    table.compact(full=True)
    assert (table.expire_snapshots(retain=1), pin_of(table)) == (5, ("rows", 0))
    assert not pin_file(table).exists()
    assert await consumed(another_handle(table), "slow") == [(0, n, n) for n in range(5)]


async def test_writers_keep_a_stopped_ids_files_bounded_and_retention_spares_its_rows(catalog):
    options = {**BOUND, "snapshot.num-retained.max": 3, "queue.retention-time": "0 ms"}
    table = catalog.create_table("t", {"n": int}, options=options)
    table.reset_consumer("slow", "earliest")
    write_each(table, range(60))

    assert len(snapshot_ids(table)) <= 5
    assert len(stored(table)) < 120
    assert await consumed(table, "slow") == [(0, n, n) for n in range(60)]


async def test_an_id_that_stopped_inside_a_cut_gets_the_rest_and_then_the_journal(table):
    async with Producer(table) as producer:
        for number in range(24):
            await producer.send_and_wait({"n": number})
            if number == 1:
                await consume_some(table, 2)
            if number % 3 == 2 and number < 22:
                table.compact(full=True)
        table.expire_snapshots(retain=1)

        assert pin_of(table) == ("rows", 0)
        assert await consumed(another_handle(table), "slow") == [(0, n, n) for n in range(2, 24)]
        assert pin_of(table)[0] == "snapshot"


async def test_a_lapsed_id_notices_a_restore(table, tmp_path):
    write_each(table, range(2))
    backup = shutil.copytree(table.location, tmp_path / "backup")
    write_each(table, range(2, 12))
    await consume_some(table, 4)
    table.expire_snapshots(retain=1)
    shutil.copytree(Path(table.location, "queue/consumers"), backup / "queue/consumers", dirs_exist_ok=True)
    shutil.rmtree(backup / "consumer")
    shutil.rmtree(table.location)
    backup.rename(table.location)
    table = another_handle(table)
    write_each(table, range(100, 110))
    table.expire_snapshots(retain=1)

    assert (len(snapshot_ids(table)), pin_of(table)) == (1, ("rows", 0))
    with pytest.raises(HistoryMismatchError):
        await consumed(table, "slow")


async def test_a_lapsed_id_notices_that_a_rollback_took_rows_that_it_had_read(table):
    write_each(table, range(6))
    await consume_some(table, 4)
    table.rollback(2, force=True)
    write_each(table, range(6, 12))
    table.expire_snapshots(retain=1)

    assert pin_of(table) == ("rows", 0)
    with pytest.raises(OffsetGoneError):
        await consumed(table, "slow")


def test_a_pin_that_keeps_nothing_from_expiring_stays(table):
    write_each(table, range(8))

    assert (table.expire_snapshots(), pin_of(table)) == (0, ("snapshot", 8))


async def test_an_id_pins_again_only_once_it_has_caught_up_with_the_snapshots(table):
    write_each(table, range(8))
    table.expire_snapshots(retain=3)

    await consume_some(table, 2)
    assert (pin_of(table), pin_file(table).exists()) == (("rows", 0), False)
    await consume_some(table, 4)
    assert (pin_of(table), json.loads(pin_file(table).read_text())["nextSnapshot"]) == (("snapshot", 2), 7)
    assert table.expire_snapshots(retain=1) == 1


async def test_a_running_member_keeps_its_buckets_when_its_pin_lapses(table):
    async with Consumer(table, "slow") as consumer:
        write_each(table, range(8))
        assert another_handle(table).expire_snapshots(retain=1) == 7
        given = []
        while len(given) < 8:
            given += [record.value["n"] for record in await consumer.poll(PATIENCE_SECONDS)]

    assert (given, pin_of(table), pin_file(table).exists()) == (list(range(8)), ("snapshot", 0), True)


def test_a_reset_gives_a_lapsed_id_a_pin(table):
    write_each(table, range(8))
    table.expire_snapshots(retain=3)
    table.reset_consumer("slow", 7)

    assert (table.expire_snapshots(retain=1), pin_of(table)) == (1, ("snapshot", 2))


@pytest.mark.parametrize("name", ["slow", "flink"])
@pytest.mark.parametrize("text", ['{"nextSnapshot":1}', '{"nextSnapshot": 1}', '{\n  "nextSnapshot" : 1\n}'])
def test_a_pin_that_paimon_wrote_is_honoured_however_far_behind(table, name, text):
    write_each(table, range(8))
    theirs = pin_file(table).with_name(f"consumer-{name}")
    theirs.write_text(text)

    assert (table.expire_snapshots(retain=1), theirs.read_text()) == (0, text)


def test_the_pins_file_is_durably_gone_before_any_snapshot_is(table, disk):
    write_each(table, range(8))
    disk.calls.clear()
    table.expire_snapshots(retain=1)

    (boundary,) = disk.paths("link", "boundary")
    before = disk.calls[: disk.calls.index(("link", boundary))]
    assert ("sync", str(pin_file(table).parent)) in before[before.index(("unlink", str(pin_file(table)))) :]


def test_a_file_that_a_failure_left_behind_is_deleted_by_the_next_expiry(table, disk):
    def fail(path):
        if path == str(pin_file(table)):
            pin_file(table).write_bytes(content)
            raise OSError(errno.EIO, "injected")

    write_each(table, range(8))
    content, disk.after_unlink = pin_file(table).read_bytes(), fail
    with pytest.raises(StorageError):
        table.expire_snapshots(retain=1)
    assert len(snapshot_ids(table)) == 8

    assert (another_handle(table).expire_snapshots(retain=1), pin_file(table).exists()) == (7, False)


def test_an_id_that_moves_on_just_before_its_pin_would_lapse_keeps_it(table, disk):
    write_each(table, range(8))
    disk.once("before link", "queue/consumers", lambda: another_handle(table).reset_consumer("slow", 6))

    assert (table.expire_snapshots(retain=1), pin_of(table)) == (5, ("snapshot", 3))


def test_a_lapse_does_not_put_off_the_dropping_of_an_unused_id(table, clock):
    table.set_options({"consumer.expiration-time": "1 h"})
    write_each(table, range(8))
    clock.advance(minutes=40)
    table.expire_snapshots(retain=1)
    clock.advance(minutes=40)
    table.expire_snapshots(retain=1)

    assert len(table.consumers()) == 0
