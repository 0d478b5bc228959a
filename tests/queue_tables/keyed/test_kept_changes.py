"""A primary-key table's change records outlive their snapshots."""

import shutil
from datetime import timedelta
from pathlib import Path

import pytest

from consumers import Consumer
from queue_tables import (
    HistoryMismatchError,
    InvalidArgumentError,
    NotFoundError,
    OffsetGoneError,
    Table,
    UnsupportedFeatureError,
)
from queue_tables.engine import maintenance_of
from queue_tables.times import to_datetime
from tests.interop.samples import EVERY_TYPE
from tests.queue_tables.harness import PATIENCE_SECONDS, another_handle, snapshot_ids, stored
from tests.queue_tables.keyed.helpers import LOOKUP, WRITE_ONLY, accounts, replayed, upsert, values
from tests.queue_tables.keyed.keeping import BOUND, NO_RETENTION, RETENTION, earliest, kept_files, records
from tests.queue_tables.maintenance.forgetting import daily, forget, places, remembered, write


@pytest.mark.parametrize("producer", ["none", "input", "lookup", "full-compaction"])
async def test_a_slow_reader_without_an_id_gets_what_a_live_one_got(catalog, clock, producer):
    table = accounts(catalog, {"changelog-producer": producer}, buckets=2)
    async with Consumer(table, start="latest") as live, Consumer(table, start="latest") as slow:
        seen, late = [], []
        for v in range(12):
            upsert(table, [v % 3, 5, 6], v)
            table.delete([{"id": 6}])
            while len(seen) < sum(table.offsets()["end_offset"].to_pylist()):
                seen += await live.poll(PATIENCE_SECONDS)
            clock.advance(hours=1)
            table.expire_snapshots()
        while len(late) < len(seen):
            late += await slow.poll(PATIENCE_SECONDS)

    given = sorted((one.bucket, one.offset, one.kind, one.value) for one in seen)
    assert (len(snapshot_ids(table)), table.verify()) == (1, None)
    assert sorted((one.bucket, one.offset, one.kind, one.value) for one in late) == given
    assert await records(another_handle(table), offset=0) == given


async def test_many_commits_end_up_in_few_files(catalog):
    table = accounts(catalog, {"snapshot.num-retained.max": 2})
    for v in range(60):
        upsert(table, [1], v)

    assert len(kept_files(table)) <= 12
    assert [one[3]["v"] for one in await records(table, offset=0)] == list(range(60))


@pytest.mark.parametrize(
    "look_after", [Table.maintain, lambda table: maintenance_of(table).after_write()], ids=["asked", "due"]
)
async def test_changes_go_after_a_day_also_if_nobody_writes(catalog, clock, look_after):
    table = accounts(catalog)
    for v in range(4):
        upsert(table, [1], v)
    clock.advance(hours=23)
    table.maintain()
    assert earliest(table) == 0

    clock.advance(hours=2)
    look_after(another_handle(table, clock))
    assert (earliest(table) >= 3, kept_files(table)) == (True, [])
    with pytest.raises(OffsetGoneError):
        await records(table, offset=0)


def test_old_changes_go_while_newer_ones_stay(catalog, clock):
    table = accounts(catalog, {**WRITE_ONLY, RETENTION: "4 h"})
    for v in range(12):
        upsert(table, [1], v)
        clock.advance(minutes=59)
        table.expire_snapshots()

    assert earliest(table) in (7, 8)


async def test_a_reader_can_start_at_a_time_among_them_unless_some_since_are_gone(catalog, clock):
    table, times = accounts(catalog, WRITE_ONLY), []
    for v in range(4):
        times.append(to_datetime(clock.now_ms()) - timedelta(seconds=1))
        upsert(table, [1], v)
        clock.advance(hours=7)
    table.expire_snapshots()

    assert [one[3]["v"] for one in await records(table, start=times[2])] == [2, 3]
    assert [one[3]["v"] for one in await records(table, start=times[1])] == [1, 2, 3]
    with pytest.raises(NotFoundError, match="have expired"):
        await records(table, start=times[0])


async def test_a_stopped_id_keeps_its_changes_for_ever_but_not_their_snapshots(catalog, clock):
    table = accounts(catalog, {**LOOKUP, **BOUND}, buckets=2)
    table.reset_consumer("slow", "earliest")
    for v in range(40):
        upsert(table, [v % 4, 9], v)
        clock.advance(days=1)
    (slow,) = table.consumers().to_pylist()

    assert (slow["pin"], slow["time_behind"].days) == ("rows", 40)
    assert len(stored(table)) < 100
    given = await records(another_handle(table), "slow")
    assert len(given) == slow["rows_behind"]
    assert replayed((kind, row["id"], row["v"]) for _, _, kind, row in given) == values(table)
    table.maintain()
    assert (table.consumers()["pin"][0].as_py(), kept_files(table)) == ("snapshot", [])


async def test_held_bytes_of_a_lapsed_id_are_its_kept_changes(catalog):
    table = accounts(catalog, {**WRITE_ONLY, **BOUND, **NO_RETENTION})
    table.reset_consumer("slow", "earliest")
    for v in range(8):
        upsert(table, range(5000), v)
    table.expire_snapshots(retain=1)

    size_bytes = sum(path.stat().st_size for path in kept_files(table))
    assert table.consumers()["held_bytes"][0].as_py() == pytest.approx(size_bytes, rel=0.2)


@pytest.mark.parametrize("rows_read", [0, 3])
async def test_an_id_inside_the_initial_rows_holds_that_snapshot_alone(catalog, rows_read):
    table = accounts(catalog, {**LOOKUP, **BOUND, **NO_RETENTION}, buckets=2)
    upsert(table, range(8), 0)
    async with Consumer(table, "slow") as consumer:
        first = [
            one for _ in range(rows_read) for one in await consumer.poll(PATIENCE_SECONDS, max_records=1)
        ]
    for v in range(1, 8):
        upsert(table, range(8), v)
    table.compact(full=True)
    table.expire_snapshots(retain=1)
    table.remove_orphans(timedelta(0))
    table.verify()

    assert len(snapshot_ids(table)) <= 2
    given = [(one.kind, one.value) for one in first]
    given += [one[2:] for one in await records(another_handle(table), "slow")]
    assert len(given) == 8 + 7 * 16
    assert replayed((kind, row["id"], row["v"]) for kind, row in given) == values(table)


async def test_a_keys_changes_keep_their_order_across_a_rescale_and_a_rollback(catalog):
    table = accounts(catalog, {**LOOKUP, **BOUND, **NO_RETENTION}, buckets=3)
    table.reset_consumer("slow", "earliest")
    for v in range(3):
        upsert(table, range(9), v)
    table.rescale(2, force=True)
    good = upsert(table, range(9), 3)
    upsert(table, range(12), 4)
    table.rollback(good, force=True)
    table.expire_snapshots(retain=1)

    assert len(snapshot_ids(table)) == 1
    async with Consumer(another_handle(table), "slow", follow=False) as consumer:
        given = [(one.kind, one.value["id"], one.value["v"]) async for one in consumer]
    assert replayed(given) == dict.fromkeys(range(9), 3)


async def test_a_lapsed_id_notices_a_restore(catalog, tmp_path):
    table = accounts(catalog, {**WRITE_ONLY, **BOUND})
    upsert(table, [1], 0)
    backup = shutil.copytree(table.location, tmp_path / "backup")
    upsert(table, [1], 1)
    await records(table, "slow")
    shutil.copytree(Path(table.location, "queue/consumers"), backup / "queue/consumers")
    shutil.rmtree(table.location)
    backup.rename(table.location)
    table = another_handle(table)
    for v in range(8):
        upsert(table, [1], v)

    assert table.expire_snapshots(retain=1) == 8
    with pytest.raises(HistoryMismatchError):
        await records(table, "slow")


@pytest.mark.parametrize("producer", ["none", "input"])
async def test_they_follow_schema_changes_and_keep_a_deletes_missing_values(catalog, producer):
    columns = {"id": int, "v": "INT NOT NULL", "old": str}
    options = {**WRITE_ONLY, "changelog-producer": producer}
    table = catalog.create_table("t", columns, primary_key="id", options=options)
    table.write({"id": 1, "v": 1, "old": "a"})
    table.write({"id": 1}, kind="-D")
    table.rename_column("old", "renamed")
    table.add_column("new", int)
    table.write({"id": 2, "v": 2, "renamed": "b", "new": 3})
    table.write({"id": 3, "v": 3})
    before = await records(table, offset=0)
    table.expire_snapshots(retain=1)

    assert before[1][2:] == ("-D", {"id": 1, "v": None, "renamed": None, "new": None})
    assert await records(another_handle(table), offset=0) == before


async def test_values_of_every_type_stay_as_they_were(catalog):
    columns = {f"c{index}": sample for index, sample in enumerate(EVERY_TYPE.values())}
    types = {name: kind for name, (kind, _) in columns.items()}
    table = catalog.create_table("t", {"id": int, **types}, primary_key="id", options=WRITE_ONLY)
    for row in range(max(len(samples) for _, samples in columns.values()) + 1):
        table.write(
            {"id": 1, **{name: samples[row % len(samples)] for name, (_, samples) in columns.items()}}
        )
    before = await records(table, offset=0)
    table.expire_snapshots(retain=1)

    assert (len(kept_files(table)), repr(await records(another_handle(table), offset=0))) == (1, repr(before))


def test_a_column_does_not_become_a_double_while_a_kept_change_would_be_rounded(catalog):
    table = accounts(catalog, WRITE_ONLY)
    upsert(table, [1], 2**53 + 1)
    upsert(table, [1], 1)
    table.compact(full=True)
    table.expire_snapshots(retain=1)
    with pytest.raises(InvalidArgumentError, match=RETENTION):
        table.widen_column("v", float)

    table.set_options(NO_RETENTION)
    table.expire_snapshots(retain=1)
    table.widen_column("v", float)
    assert values(table) == {1: 1.0}


async def test_a_dropped_partition_is_forgotten_only_after_its_changes_have_gone(catalog, clock):
    table = daily(catalog, "keyed", **{RETENTION: "1 d"})
    write(table, "mon", 1)
    table.drop_partition({"day": "mon"})
    forget(table)
    assert [one[2] for one in await records(table, start=to_datetime(1000))] == ["+I", "-D"]

    clock.advance(days=2)
    table.expire_snapshots(retain=1)
    assert (remembered(table), kept_files(table)) == ([], [])


async def test_a_start_by_time_passes_over_a_forgotten_partition_and_follows_its_return(catalog, clock):
    table = daily(catalog, "keyed", **{RETENTION: "1 d"})
    write(table, "mon", 1)
    table.drop_partition({"day": "mon"})
    clock.advance(days=2)
    start = to_datetime(clock.now_ms() - 1000)
    write(table, "tue", 2)
    forget(table)
    assert (remembered(table), await places(table, start=start)) == (["tue"], [("tue", 0, 2)])

    write(table, "mon", 3)
    forget(table)
    assert await places(table, start=start) == [("mon", 2, 3), ("tue", 0, 2)]


def in_version_1(table):
    schema = Path(table.location, "schema/schema-0")
    schema.write_text(
        schema.read_text().replace('"queue.format-version": "2"', '"queue.format-version": "1"')
    )
    return another_handle(table)


async def test_a_table_of_version_1_keeps_none_and_its_pins_hold_until_it_is_upgraded(catalog):
    table = in_version_1(accounts(catalog, {**WRITE_ONLY, **BOUND}))
    upsert(table, [1], 0)
    table.reset_consumer("slow", "latest")
    for v in range(1, 9):
        upsert(table, [1], v)

    assert (table.expire_snapshots(retain=1), earliest(table), kept_files(table)) == (1, 1, [])
    with pytest.raises(UnsupportedFeatureError, match=f"qtab upgrade {table.name}"):
        table.set_options({RETENTION: "1 h"})

    table.upgrade()
    assert table.expire_snapshots(retain=1) == 8
    assert [one[3]["v"] for one in await records(table, "slow")] == list(range(1, 9))
