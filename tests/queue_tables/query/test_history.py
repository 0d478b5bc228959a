"""Time travel and incremental queries."""

from datetime import UTC, datetime, timedelta

import duckdb
import polars
import pytest

from queue_tables import InvalidArgumentError, NotFoundError
from queue_tables.core.pins.snapshot_leases import SnapshotLease
from queue_tables.query import reads
from queue_tables.times import to_datetime
from tests.queue_tables.harness import WRITE_ONLY, another_handle, numbers, write_each
from tests.queue_tables.helpers import both_kinds, changes_of, rows_of, squeeze

NOON = datetime(2020, 1, 1, 12, tzinfo=UTC)


def write_a_minute_apart(table, clock, values):
    """Returns a time after each commit."""
    times = []
    for value in values:
        write_each(table, [value])
        times.append(to_datetime(clock.now_ms() + 1000))
        clock.advance(minutes=1)
    return times


@both_kinds
def test_the_past_is_found_by_snapshot_time_watermark_and_tag(catalog, clock, key):
    table = catalog.create_table("t", {"n": int, "at": datetime}, **key, event_time="at", options=WRITE_ONLY)
    for number in (1, 2, 3):
        clock.advance(minutes=1)
        table.write({"n": number, "at": NOON + timedelta(hours=number)})
    table.create_tag("two", 2)
    second = table.snapshots()["committed_at"][1].as_py()

    moments = {"snapshot": 2, "tag": "two", "timestamp": second, "watermark": NOON + timedelta(minutes=61)}
    for name, value in moments.items():
        assert numbers(table, **{name: value}) == [1, 2]
        assert table.scan(**{name: value}).read_all() == table.read(snapshot=2)
    with pytest.raises(NotFoundError, match="has not reached"):
        table.read(watermark=NOON + timedelta(days=1))
    with pytest.raises(InvalidArgumentError, match="`snapshot` or `tag`, not both"):
        table.read(snapshot=1, tag="two")


@both_kinds
def test_the_past_has_the_columns_that_it_had(catalog, key):
    table = catalog.create_table("t", {"n": int, "a": str, "b": str}, **key)
    table.write({"n": 1, "a": "x", "b": "y"})
    table.create_tag("before")
    table.rename_column("a", "c")
    table.drop_column("b")
    table.write({"n": 2, "c": "z"})
    squeeze(table)

    assert rows_of(table, tag="before") == [{"n": 1, "a": "x", "b": "y"}]
    assert table.changes("before").to_pylist() == [{"n": 2, "c": "z", "_kind": "+I"}]


@both_kinds
def test_changes_lie_between_snapshots_times_or_tags(catalog, clock, key):
    table = catalog.create_table("t", {"n": int}, **key, options=WRITE_ONLY)
    times = write_a_minute_apart(table, clock, [1, 2, 3, 4])
    table.create_tag("one", 1)
    table.create_tag("three", 3)

    for start in (1, times[0], "one"):
        for end in (3, times[2], "three"):
            assert changes_of(table, start, end) == [("+I", 2), ("+I", 3)]
        assert len(table.changes(start)) == 3
    assert (
        len(table.changes(NOON, "three"))
        == len(table.changes(NOON, 3))
        == len(table.changes(0, "three"))
        == 3
    )
    assert len(table.changes("one", "one")) == 0
    for backwards in [("three", "one"), (times[2], times[0]), (3, "one")]:
        with pytest.raises(InvalidArgumentError, match="later than"):
            table.changes(*backwards)


def test_an_append_tables_changes_by_tag_and_by_time_outlast_its_snapshots(catalog, clock):
    table = catalog.create_table("t", {"n": int}, buckets=2, options=WRITE_ONLY)
    times = write_a_minute_apart(table, clock, range(6))
    table.create_tag("a", 2)
    table.compact(full=True)
    write_each(table, [6])
    table.create_tag("b")
    squeeze(table)

    assert changes_of(table, "a", "b") == [("+I", n) for n in range(2, 7)]
    assert changes_of(table, times[1], times[4]) == [("+I", n) for n in range(2, 5)]
    with pytest.raises(NotFoundError, match="no snapshot 3"):
        table.changes(2, 4)


def test_rows_that_were_removed_between_two_tags_come_as_deletes(catalog):
    table = catalog.create_table("t", {"n": int})
    write_each(table, [1, 2])
    table.create_tag("a")
    table.write([{"n": 3}], overwrite=True)

    assert changes_of(table, "a") == [("+I", 3), ("-D", 1), ("-D", 2)]


@pytest.mark.parametrize("buckets", [1, 3, -1])
def test_between_tags_a_keyed_table_gives_its_net_changes_also_after_expiry(catalog, buckets):
    table = catalog.create_table("t", {"n": int, "v": str}, primary_key="n", buckets=buckets)
    table.write([{"n": n, "v": "old"} for n in range(4)])
    table.create_tag("a")
    table.write([{"n": 1, "v": "passing"}, {"n": 3, "v": "old"}, {"n": 8, "v": "passing"}])
    table.write([{"n": 1, "v": "new"}, {"n": 9, "v": "new"}])
    table.delete([{"n": 2}, {"n": 8}])
    table.compact(full=True)
    table.create_tag("b")
    before_expiry = changes_of(table, "a", "b")

    table.write({"n": 0, "v": "later"})
    squeeze(table)

    expected = [("+I", 9, "new"), ("+U", 1, "new"), ("-D", 2, "old"), ("-U", 1, "old")]
    assert changes_of(table, "a", "b") == before_expiry == expected


def test_a_keyed_tables_changes_by_time_say_when_they_have_expired(catalog, clock):
    table = catalog.create_table("t", {"n": int}, primary_key="n")
    times = write_a_minute_apart(table, clock, range(3))
    squeeze(table)

    with pytest.raises(NotFoundError, match="Use tags"):
        table.changes(times[0])


@both_kinds
def test_duckdb_and_polars_query_an_evolved_table_directly(catalog, key):
    table = catalog.create_table("t", {"n": int, "a": "INT"}, **key, buckets=2)
    table.write({"n": 1, "a": 5})
    table.widen_column("a", int)
    table.rename_column("a", "b")
    table.write({"n": 2, "b": 2**40})

    assert duckdb.sql('select sum(b) from "table"').fetchall() == [(2**40 + 5,)]
    assert polars.DataFrame(table).sort("n").to_dicts() == [{"n": 1, "b": 5}, {"n": 2, "b": 2**40}]


def test_a_keyed_scan_of_a_snapshot_that_expires_as_it_begins_says_so_at_once(catalog, monkeypatch):
    table = catalog.create_table("t", {"n": int}, primary_key="n", options={"write-only": True})
    table.write({"n": 1})
    table.write({"n": 1})

    def too_late(*arguments, **keywords):
        squeeze(table)
        return SnapshotLease(*arguments, **keywords)

    monkeypatch.setattr(reads, "READ_AT_ONCE_BYTES", 0)
    monkeypatch.setattr(reads, "SnapshotLease", too_late)

    with pytest.raises(NotFoundError, match="no snapshot 1"):
        table.scan(snapshot=1)


@pytest.mark.parametrize("moment", [{}, {"snapshot": 2}], ids=["now", "past"])
def test_a_scan_never_gives_nulls_for_values_that_were_dropped_and_expired_under_it(catalog, moment):
    table = catalog.create_table("t", {"n": int, "note": str})
    for number in (1, 2):
        table.write({"n": number, "note": "kept"})
    with_notes, without = table.scan(**moment), table.scan(["n"], **moment)

    table.drop_column("note")
    squeeze(table)

    with pytest.raises(NotFoundError, match=r"'note' .* was dropped during this read"):
        with_notes.read_all()
    assert without.read_all()["n"].to_pylist() == [1, 2]


def test_a_keyed_read_that_moves_on_to_a_later_snapshot_takes_its_columns(catalog, disk):
    table = catalog.create_table("t", {"n": int, "note": str}, primary_key="n", buckets=1)
    for number in (1, 2):
        table.write({"n": number, "note": "kept"})

    def drop_and_expire():
        (other := another_handle(table)).drop_column("note")
        squeeze(other)

    disk.once("before read", ".parquet", drop_and_expire)

    assert table.read().to_pylist() == [{"n": 1}, {"n": 2}]


def test_a_scan_goes_on_in_a_merged_file_whose_later_rows_need_a_wider_column(catalog):
    table = catalog.create_table("t", {"n": "INT"})
    write_each(table, [1, 2])
    begun = table.scan(snapshot=2)

    table.widen_column("n", "BIGINT")
    write_each(table, [2**40])
    squeeze(table)

    assert begun.read_all()["n"].to_pylist() == [1, 2]
