"""Several writers: commit order is merge order, and a changelog is computed against the snapshot it lands on."""

import itertools

import pytest

from consumers import Consumer
from producers import Producer
from queue_tables import Catalog
from queue_tables.errors import InvalidRecordError
from tests.consumers.helpers import read_all
from tests.queue_tables.core.commit.test_processes import run_to_the_end, running
from tests.queue_tables.harness import (
    PATIENCE_SECONDS,
    PROCESSES,
    another_handle,
    data_files,
    live_paths,
    wait_until,
)
from tests.queue_tables.keyed.helpers import (
    LOOKUP,
    SUM,
    WRITE_ONLY,
    accounts,
    changes,
    replayed,
    upsert,
    values,
)

DYNAMIC = {"dynamic-bucket.target-row-num": 4}


def test_of_two_writers_that_update_a_key_in_turn_the_later_commit_wins(catalog):
    one = accounts(catalog)
    other = another_handle(one)
    upsert(one, range(1000), 0)

    for v, writer in enumerate([other, one, other, one, other], 1):
        upsert(writer, [999], v)
        assert one.get({"id": 999}) == other.get({"id": 999}) == {"id": 999, "v": v}


@pytest.mark.parametrize("rows", [1, 20_000], ids=["small", "large"])
@pytest.mark.parametrize("options", [{}, LOOKUP], ids=["none", "lookup"])
def test_the_loser_of_a_race_is_merged_after_the_winner(catalog, disk, options, rows):
    table = accounts(catalog, options | WRITE_ONLY)
    disk.once("before link", "snapshot-1", lambda: upsert(another_handle(table), range(-50, 1), 1))

    assert upsert(table, range(rows), 2) == 2

    assert table.get({"id": 0})["v"] == 2
    assert not options or replayed(changes(table)) == values(table)
    assert set(data_files(table)) == set(live_paths(table))
    table.verify()


def test_the_loser_of_a_race_does_not_replace_a_first_row(catalog, disk):
    table = accounts(catalog, LOOKUP | {"merge-engine": "first-row"})
    disk.once("before link", "snapshot-1", lambda: upsert(another_handle(table), [1], 1))

    upsert(table, [1, 2], 2)

    assert changes(table) == [("+I", 1, 1), ("+I", 2, 2)]


def test_racing_writers_give_a_new_key_one_dynamic_bucket(catalog, disk):
    table = accounts(catalog, SUM | DYNAMIC, buckets=-1)
    disk.once("before link", "snapshot-1", lambda: upsert(another_handle(table), range(10), 1))

    upsert(table, range(5, 15), 1)

    assert values(table) == {key: 1 + (5 <= key < 10) for key in range(15)}
    table.verify()


def test_a_write_that_loses_to_an_overwrite_is_looked_up_again(catalog, disk):
    table = accounts(catalog, SUM | LOOKUP)
    upsert(table, [1], 1)
    disk.once("before link", "snapshot-2", lambda: another_handle(table).write([], overwrite=True))

    upsert(table, [1], 2)

    assert values(table) == {1: 2}


def test_a_compaction_that_loses_to_an_overwrite_brings_no_rows_back(catalog, disk):
    table = accounts(catalog, WRITE_ONLY)
    upsert(table, [1], 1)
    upsert(table, [2], 1)
    disk.once("before link", "snapshot-3", lambda: upsert(another_handle(table), [3], 1, overwrite=True))

    table.compact(full=True)

    assert values(table) == {3: 1}


def add_ones(table, barrier, writer):
    barrier.wait(PATIENCE_SECONDS)
    for _ in range(10):
        upsert(table, [*range(6), 100 + writer], 1)


@pytest.mark.parametrize(
    ("options", "buckets"),
    [(LOOKUP | {"num-levels": 6}, 2), (DYNAMIC | {"changelog-producer": "full-compaction"}, -1)],
    ids=["lookup", "full compaction, dynamic"],
)
def test_racing_processes_lose_no_update_and_leave_a_complete_changelog(tmp_path, options, buckets):
    table, barrier = accounts(Catalog(tmp_path), SUM | options, buckets=buckets), PROCESSES.Barrier(3)

    run_to_the_end(*(PROCESSES.Process(target=add_ones, args=(table, barrier, n)) for n in range(3)))

    table.compact(full=True)
    assert values(table) == dict.fromkeys(range(6), 30) | dict.fromkeys(range(100, 103), 10)
    assert replayed(changes(table)) == values(table)
    table.verify()


def add_until_killed(table, acknowledged):
    for count in itertools.count(1):
        upsert(table, range(6), 1)
        acknowledged.value = count


def test_a_killed_writer_leaves_rows_and_changelog_in_step(tmp_path):
    table, acknowledged = accounts(Catalog(tmp_path), SUM | LOOKUP, buckets=2), PROCESSES.RawValue("i")

    with running([PROCESSES.Process(target=add_until_killed, args=(table, acknowledged))]):
        wait_until(lambda: acknowledged.value >= 8)

    assert set(values(table).values()) in ({acknowledged.value}, {acknowledged.value + 1})
    assert replayed(changes(table)) == values(table)
    table.verify()


@pytest.mark.parametrize(("options", "buckets"), [({}, 3), (DYNAMIC, -1)], ids=["fixed", "dynamic"])
async def test_an_ack_names_the_keys_bucket_and_has_no_offset(catalog, options, buckets):
    table = accounts(catalog, options, buckets=buckets)

    async with Producer(table) as producer:
        acks = [await pending for pending in [await producer.send({"id": key, "v": 1}) for key in range(10)]]

    stored_in = {one.value["id"]: one.bucket for one in await read_all(Consumer(table, follow=False))}
    assert [(ack.bucket, ack.offset) for ack in acks] == [(stored_in[key], None) for key in range(10)]
    assert len(set(stored_in.values())) == 3


async def test_a_producer_applies_kinds_in_the_order_sent(catalog):
    table = catalog.create_table("t", {"id": int, "v": "BIGINT NOT NULL"}, primary_key="id")

    async with Producer(table) as producer:
        await producer.send({"id": 1, "v": 1})
        await producer.send_batch([{"id": 2, "v": 1}, {"id": 1, "_kind": "-D"}, {"id": 3, "v": 1}])
        await producer.send({"id": 2}, kind="-D")
        with pytest.raises(InvalidRecordError, match="v"):
            await producer.send({"id": 3}, kind="+U")
        await producer.send({"id": 3, "v": 2}, kind="+U")

    assert values(table) == {3: 2}


@pytest.mark.parametrize("buckets", [1, -1])
async def test_an_ignored_delete_is_acknowledged(catalog, buckets):
    table = accounts(catalog, {"ignore-delete": True}, buckets=buckets)
    upsert(table, [1], 1)

    async with Producer(table) as producer:
        ack = await producer.send_and_wait({"id": 1}, kind="-D")

    assert ack.bucket == 0
    assert values(table) == {1: 1}


async def test_a_keyed_table_is_written_consumed_looked_up_and_maintained_anywhere(any_catalog):
    table = accounts(any_catalog, LOOKUP | DYNAMIC, buckets=-1)
    other = any_catalog.table("accounts")
    for v, writer in enumerate([table, other] * 3):
        upsert(writer, range(v, v + 3), v)
    records = await read_all(Consumer(table, "mirror", follow=False))
    async with Producer(other) as producer:
        await producer.send({"id": 0}, kind="-D")
        await producer.send({"id": 1, "v": 9})
    table.compact(full=True)
    table.expire_snapshots(retain=1)

    records += await read_all(Consumer(table, "mirror", follow=False))

    expected = {1: 9, 2: 2, 3: 3, 4: 4, 5: 5, 6: 5, 7: 5}
    assert replayed((one.kind, *one.value.values()) for one in records) == values(table) == expected
    assert table.get_many([{"id": 0}, {"id": 1}]) == [None, {"id": 1, "v": 9}]
    table.verify()
