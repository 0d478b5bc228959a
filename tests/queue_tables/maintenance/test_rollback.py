import pytest

from consumers import Consumer
from queue_tables import NotFoundError, OffsetGoneError, UnconsumedRowsError
from tests.consumers.helpers import take
from tests.queue_tables.harness import (
    WRITE_ONLY,
    WatchedDisk,
    another_handle,
    consumed,
    data_files,
    file_ranges,
    live_paths,
    numbers,
    write_each,
)
from tests.queue_tables.helpers import both_kinds, records_of, rows_of, squeeze


@pytest.fixture
def table(catalog):
    table = catalog.create_table("t", {"n": int}, options=WRITE_ONLY)
    write_each(table, range(4))
    return table


@both_kinds
def test_a_rollback_to_a_tag_is_a_new_commit_that_outlives_the_tag(any_catalog, key):
    table = any_catalog.create_table("t", {"n": int}, **key, buckets=2)
    write_each(table, range(3))
    table.create_tag("good")
    write_each(table, range(3, 8))
    squeeze(table)
    latest = table.snapshots()["snapshot_id"][-1].as_py()

    assert table.rollback("good") == latest + 1
    assert sorted(numbers(table, snapshot=latest)) == list(range(8))
    table.delete_tag("good")
    table.expire_snapshots(retain=1)

    assert sorted(numbers(table)) == [0, 1, 2]
    assert table.remove_orphans(older_than=0) == 0
    table.verify()


async def test_offsets_are_not_used_again_and_no_merge_crosses_the_gap(table):
    table.rollback(2)
    write_each(table, [10, 11])
    squeeze(table)

    assert file_ranges(table) == [(0, 2), (4, 6)]
    table.reset_consumer("late", "earliest")
    assert table.lag()["rows_behind"].to_pylist() == [4]
    assert await consumed(table, "late") == [(0, 0, 0), (0, 1, 1), (0, 4, 10), (0, 5, 11)]
    table.verify()


def test_files_that_are_still_right_stay_in_place(table):
    table.compact(full=True)
    write_each(table, [4, 5])
    merged = live_paths(table)[0]

    table.rollback(4)

    assert live_paths(table) == [merged]


async def test_a_rollback_over_unconsumed_rows_takes_force(table):
    await consumed(table, "done")
    table.reset_consumer("before", 2)
    table.reset_consumer("within", 4)

    with pytest.raises(UnconsumedRowsError, match="'before', 'within'"):
        table.rollback(2)
    table.rollback(2, force=True)
    write_each(table, [10])

    assert await consumed(table, "done") == [(0, 4, 10)]
    assert await consumed(table, "before") == [(0, 1, 1), (0, 4, 10)]
    with pytest.raises(OffsetGoneError, match=r"Offset 3 .* the earliest is 4"):
        await consumed(table, "within")


async def test_a_consumer_passes_a_gap_at_the_end_and_lets_go_of_its_pin(table):
    table.rollback(2)

    assert len(await consumed(table, "billing")) == 2
    assert table.consumers().select(["rows_behind", "pinned_snapshots"]).to_pylist() == [
        {"rows_behind": 0, "pinned_snapshots": 0}
    ]


async def test_a_rollback_can_be_undone_and_restores_overwritten_rows(table):
    table.rollback(2)
    table.write([{"n": 10}], overwrite=True)

    table.rollback(4)

    assert await consumed(table) == [(0, n, n) for n in range(4)]
    assert table.changes(6).num_rows == 0
    table.verify()


def test_a_scan_does_not_end_short_when_its_rows_are_rolled_back(table):
    scan = table.scan()
    table.rollback(2)
    write_each(table, [10])
    squeeze(table)

    with pytest.raises(OffsetGoneError):
        scan.read_all()


@both_kinds
def test_a_rollback_that_loses_a_race_takes_back_the_winners_rows_and_leaves_no_garbage(catalog, key):
    table, disk = catalog.create_table("t", {"n": int}, **key, options=WRITE_ONLY), WatchedDisk()
    write_each(table, range(3))
    table.compact(full=True)

    def write_and_expire():
        write_each(table, [3])
        table.expire_snapshots(retain=1)

    disk.before_commit(write_and_expire)
    another_handle(table, disk=disk).rollback(1)
    table.expire_snapshots(retain=1)

    assert numbers(table) == [0]
    assert len(set(data_files(table)) - set(live_paths(table))) == 1  # what the hold spared
    table.verify()


def test_a_snapshot_that_has_expired_cannot_be_rolled_back_to(table):
    squeeze(table)

    with pytest.raises(NotFoundError, match="no snapshot 1"):
        table.rollback(1)


@pytest.mark.parametrize("producer", ["none", "input", "lookup", "full-compaction"])
async def test_a_keyed_tables_consumer_gets_the_changes_that_undo_the_writes(catalog, producer):
    options = {
        "merge-engine": "aggregation",
        "fields.v.aggregate-function": "sum",
        "changelog-producer": producer,
    }
    table = catalog.create_table("t", {"n": int, "v": int}, primary_key="n", options=options)
    table.write([{"n": 1, "v": 1}, {"n": 2, "v": 2}])
    table.create_tag("good")
    table.write([{"n": 1, "v": 10}, {"n": 3, "v": 3}])

    async with Consumer(table, "mirror", start="latest") as consumer:
        table.rollback("good")
        records = await take(consumer, 3)
    table.write({"n": 1, "v": 100})

    assert [(one.kind, *one.value.values()) for one in records] == [("-U", 1, 11), ("+U", 1, 1), ("-D", 3, 3)]
    assert rows_of(table) == [{"n": 1, "v": 101}, {"n": 2, "v": 2}]
    assert (await records_of(table, "mirror"))[0].offset == records[-1].offset + 1
