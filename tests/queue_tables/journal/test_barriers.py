"""Whatever needs a snapshot of its own comes after the journal's commits, and loses none of them."""

import pyarrow as pa
import pytest

from queue_tables import FencedError, UnconsumedRowsError
from queue_tables.core.write import staging
from queue_tables.engine import store_of
from tests.queue_tables.harness import (
    consumed,
    data_files,
    file_ranges,
    live_paths,
    numbers,
    snapshot_ids,
    write_each,
)
from tests.queue_tables.journal.helpers import NEVER_DUE, Appender, added_rows, entries, in_order, reopened

KEEPING_ALL_ROWS = {
    "add_column": lambda table: table.add_column("note", str),
    "set_options": lambda table: table.set_options({"snapshot.time-retained": "3 h"}),
    "rescale": lambda table: table.rescale(2),
    "reset_watermark": lambda table: table.reset_watermark(),
    "delete_producer": lambda table: table.delete_producer("loader"),
    "compact": lambda table: table.compact(full=True),
    "claim": lambda table: Appender(table, "other").writer.claim(),
    "journal off": lambda table: table.set_options({"queue.journal": False}),
}


@pytest.mark.parametrize("barrier", KEEPING_ALL_ROWS)
async def test_a_barrier_follows_the_promised_snapshot_and_the_writer_goes_on_after_it(table, barrier):
    table.write({"n": 0})
    appender = Appender(table, "loader")
    assert [appender.append({"n": n}, marker=n) for n in (1, 2)] == [2, 2]

    KEEPING_ALL_ROWS[barrier](table)

    assert (added_rows(table), entries(table)) == ([1, 2, 0], [])
    assert appender.append_each([3]) == [4]
    assert sorted(n for *_, n in await consumed(reopened(table))) == [0, 1, 2, 3]
    assert (numbers(table, snapshot=2), sorted(numbers(table, snapshot=4))) == ([0, 1, 2], [0, 1, 2, 3])
    table.verify()


async def test_a_blocking_write_has_a_snapshot_of_its_own_after_the_journals(table):
    appender = Appender(table)
    appender.append_each([0, 1])

    assert table.write({"n": 2}) == 2
    assert (added_rows(table), entries(table)) == ([2, 1], [])
    assert appender.append_each([3]) == [3]
    assert await consumed(table) == in_order(range(4))


async def test_a_large_batch_goes_into_files_after_the_journals_rows(table, monkeypatch):
    monkeypatch.setattr(staging, "INLINE_BYTES", 1000)
    appender = Appender(table)
    appender.append_each([0, 1])

    assert appender.append(pa.table({"n": range(2, 500)})) == 2
    assert (file_ranges(table), entries(table)) == ([(0, 2), (2, 500)], [])
    assert await consumed(table) == in_order(range(500))


def test_uncut_rows_follow_each_change_of_their_columns(catalog):
    table = catalog.create_table("t", {"n": "INT", "old": str, "gone": str}, options=NEVER_DUE)
    appender = Appender(table)
    changes = [
        lambda: table.rename_column("old", "new"),
        lambda: table.drop_column("gone"),
        lambda: table.widen_column("n", "BIGINT"),
        lambda: table.add_column("added", str),
    ]
    for n, change in enumerate(changes):
        appender.append({"n": n, "old": f"v{n}"})
        change()
    appender.append({"n": 2**40, "new": "last", "added": "x"})

    expected = [{"n": n, "new": f"v{n}", "added": None} for n in range(4)]
    assert reopened(table).read().to_pylist() == [*expected, {"n": 2**40, "new": "last", "added": "x"}]
    assert table.read(snapshot=1).to_pylist() == [{"n": 0, "old": "v0", "gone": None}]
    table.verify()


def test_a_change_of_type_is_checked_against_uncut_rows(table):
    Appender(table).append({"n": 2**53 + 1})

    with pytest.raises(ValueError, match="beyond 2"):
        table.widen_column("n", "DOUBLE")
    assert numbers(table) == [2**53 + 1]


async def test_a_writer_routes_by_the_new_number_of_buckets(catalog):
    table = catalog.create_table("t", {"n": int}, bucket_key="n", buckets=1, options=NEVER_DUE)
    twin = catalog.create_table("twin", {"n": int}, bucket_key="n", buckets=1, options=NEVER_DUE)
    appender = Appender(table)
    for first in (0, 10):
        appender.append(rows := pa.table({"n": range(first, first + 10)}))
        twin.write(rows)
        for one in (table, twin):
            one.rescale(4)

    assert sorted(await consumed(table)) == sorted(await consumed(twin))
    assert table.offsets().num_rows > 1


REFUSED_WHILE_BEHIND = {
    "overwrite": lambda table: table.write({"n": 9}, overwrite=True),
    "rollback": lambda table: table.rollback(1),
    "drop_partition": lambda table: table.drop_partition({"n": 1}),
    "rescale": lambda table: table.rescale(2),
}


@pytest.mark.parametrize("barrier", REFUSED_WHILE_BEHIND)
async def test_a_consumer_id_protects_rows_that_are_only_in_the_journal(catalog, barrier):
    table = catalog.create_table(
        "t", {"n": int, "key": int}, partition_by="n", bucket_key="key", options=NEVER_DUE
    )
    table.write({"n": 0})
    await consumed(table, "billing")
    Appender(table).append({"n": 1})

    with pytest.raises(UnconsumedRowsError, match="billing"):
        REFUSED_WHILE_BEHIND[barrier](table)
    assert [n for *_, n in await consumed(table, "billing")] == [1]


@pytest.mark.parametrize(
    ("remove", "left"),
    [
        (lambda table: table.write({"n": 9}, overwrite=True), [(3, 9), (4, 3)]),
        (lambda table: table.rollback(1), [(0, 0), (3, 3)]),
    ],
    ids=["overwrite", "rollback"],
)
async def test_removing_rows_takes_the_uncut_ones_too_but_not_their_offsets(table, remove, left):
    table.write({"n": 0})
    appender = Appender(table)
    appender.append_each([1, 2])

    assert remove(table) == 3
    appender.append({"n": 3})

    assert [(offset, n) for _, offset, n in await consumed(reopened(table))] == left
    assert numbers(table, snapshot=2) == [0, 1, 2]
    table.verify()


async def test_a_merge_that_commits_between_entries_keeps_them_all(table, disk):
    write_each(table, range(3))
    appender = Appender(table)
    disk.once("before link", "/journal/", lambda: appender.append_each([3, 4]))

    assert table.compact(full=True) >= 3
    appender.append({"n": 5})

    assert await consumed(reopened(table)) == in_order(range(6))
    assert numbers(table, snapshot=4) == list(range(5))
    table.verify()


async def test_retention_takes_old_rows_by_the_time_of_their_commits_and_not_of_their_cut(table, clock):
    table.set_options({"queue.retention-time": "1 h"})
    appender = Appender(table)
    appender.append_each([0, 1])
    clock.advance(hours=2)
    table.write({"n": 2})
    appender.append({"n": 3})

    assert table.maintain().removed_rows == 2
    assert await consumed(reopened(table)) == [(0, 2, 2), (0, 3, 3)]
    table.verify()


async def test_a_sweep_of_any_age_leaves_the_journal_and_fails_no_entry(table, clock):
    table.write({"n": 0})
    appender = Appender(table)
    appender.append_each([1, 2])
    clock.advance(days=30)
    assert (table.remove_orphans(0), entries(table)) == (0, ["2-1", "2-2"])
    store_of(table).storage.create("bucket-0/data-left-behind.parquet", b"1")

    assert table.remove_orphans(0) == 1
    appender.append({"n": 3})

    assert table.remove_orphans(0) == 0
    assert data_files(table) == sorted(live_paths(table))
    assert await consumed(reopened(table)) == in_order(range(4))
    assert numbers(table, timestamp=table.snapshots()["committed_at"][1].as_py())[:3] == [0, 1, 2]
    table.verify()


async def test_expiry_leaves_the_snapshot_that_the_journal_builds_on(table):
    write_each(table, range(3))
    Appender(table).append_each([3, 4])

    assert table.expire_snapshots(retain=1) == 2
    assert await consumed(reopened(table)) == in_order(range(5))
    table.verify()


async def test_a_new_consumer_id_at_the_end_starts_after_the_uncut_rows(table):
    appender = Appender(table)
    appender.append_each([0, 1])

    assert await consumed(table, "billing", start="latest") == []
    appender.append({"n": 2})
    assert await consumed(table, "billing") == [(0, 2, 2)]


async def test_a_new_consumer_id_keeps_uncut_rows_from_retention(table, clock):
    table.set_options({"queue.retention-time": "1 h"})
    appender = Appender(table)
    appender.append_each([0, 1])

    table.reset_consumer("billing", "earliest", create=True)

    assert (added_rows(table), appender.append_each([2])) == ([0, 2, 0], [4])
    clock.advance(hours=2)
    assert table.maintain().removed_rows == 0
    assert await consumed(table, "billing") == in_order(range(3))
    assert table.maintain().removed_rows == 3


def test_a_claim_sees_the_uncut_marker_and_fences_its_writer(table):
    first, second = Appender(table, "loader"), Appender(table, "loader")
    first.writer.claim()
    first.append({"n": 0}, marker="kept")

    second.writer.claim()

    assert (second.writer.committed.marker, second.writer.committed.rows) == ("kept", 1)
    with pytest.raises(FencedError):
        first.append({"n": 1}, marker="lost")
    assert numbers(table) == [0]


async def test_open_writers_and_readers_follow_the_journal_off_and_on(table):
    appender, reader = Appender(table), reopened(table)
    appender.append_each([0, 1])
    assert numbers(reader) == [0, 1]

    table.set_options({"queue.journal": False})
    assert appender.append_each([2, 3]) == [3, 4]
    assert (snapshot_ids(table), entries(table), numbers(reader)) == ([1, 2, 3, 4], [], [0, 1, 2, 3])

    table.set_options({"queue.journal": True})
    *_, promised = appender.append_each([4, 5, 6])
    assert entries(table)[-2:] == [f"{promised}-{len(entries(table)) - back}" for back in (1, 0)]
    assert await consumed(reader) == in_order(range(7))
    table.verify()
