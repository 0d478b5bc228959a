"""Writes with markers, as the loaders, the gateway and Spark make them."""

import pyarrow as pa
import pytest

from queue_tables import FencedError, QueueTablesError
from queue_tables.engine import (
    MarkerChanges,
    MarkerRule,
    Markers,
    Overwrite,
    SchemaChangedError,
    TableWriter,
    store_of,
)
from queue_tables.errors import MissingFileError
from tests.queue_tables.harness import WRITE_ONLY, another_handle, data_files, live_paths, numbers, stored


def staged(writer, *values):
    stager, pieces = writer.check([{"n": value} for value in values])
    return stager.stage_table(pa.concat_tables(pieces))


class NoteOffsets(MarkerRule):
    """Stores the rows' offsets as the marker, with a file that is named after the commit."""

    def changes(self, commit):
        return MarkerChanges(commit.placement.offsets.tolist(), files={f"notes/{commit.commit_number}": b"1"})


class FirstOnly(MarkerRule):
    def check(self, stored):
        if "loader" in stored:
            raise QueueTablesError("It is there already.")


def test_the_loser_of_a_race_asks_its_rule_again_and_drops_its_first_answer(table, disk):
    writer = TableWriter(store_of(table), "loader")
    disk.before_commit(lambda: another_handle(table).write({"n": 0}))

    written = writer.append(staged(writer, 1, 2), rule=NoteOffsets())

    assert (written.snapshot_id, written.placement.offsets.tolist()) == (2, [1, 2])
    assert Markers.latest(store_of(another_handle(table)))["loader"].marker == [1, 2]
    assert [path.name for path in stored(table, "notes/*")] == [str(written.commit_number)]


def test_a_rule_that_refuses_the_winners_marker_leaves_no_file(table, disk):
    writer, rival = (
        TableWriter(store_of(table), "loader"),
        TableWriter(store_of(another_handle(table)), "loader"),
    )
    disk.before_commit(lambda: rival.append(staged(rival, 1), rule=FirstOnly()))

    with pytest.raises(QueueTablesError, match="there already"):
        writer.append(staged(writer, 2), rule=FirstOnly())

    assert (numbers(table), data_files(table)) == ([1], live_paths(table))


def test_a_claim_fences_the_earlier_writer_and_tells_its_marker(table):
    first, second = (TableWriter(store_of(another_handle(table)), "loader") for _ in range(2))
    first.claim()
    first.append(staged(first, 1, 2), marker="line 2")

    second.claim()

    with pytest.raises(FencedError):
        first.append(staged(first, 3), marker="line 3")
    assert (second.committed.rows, second.committed.marker, numbers(table)) == (2, "line 2", [1, 2])


def test_the_placement_of_rows_that_were_staged_again_is_where_they_are(catalog):
    table = catalog.create_table("t", {"n": int}, bucket_key="n", options=WRITE_ONLY)
    writer = TableWriter(store_of(table))
    rows = staged(writer, *range(20))
    table.rescale(3)

    placement = writer.append(rows).placement

    buckets = placement.for_each_row(lambda bucket_id: bucket_id.bucket)
    assert set(buckets) == {0, 1, 2}
    assert numbers(table) == sorted(range(20), key=lambda n: (buckets[n], placement.offsets[n]))


def test_a_write_that_must_not_be_staged_again_fails_after_any_schema_change(table):
    writer = TableWriter(store_of(table))
    rows = staged(writer, 1)
    writer.stager.write_out(rows)
    another_handle(table).add_column("note", str)

    with pytest.raises(SchemaChangedError):
        writer.append(rows, restages=False)

    assert not data_files(table)


def test_an_overwrite_of_the_written_partitions_keeps_the_others(catalog):
    table = catalog.create_table("t", {"n": int, "note": str}, partition_by="n", options=WRITE_ONLY)
    table.write([{"n": 1, "note": "old"}, {"n": 2, "note": "old"}])
    writer = TableWriter(store_of(table))

    writer.append(staged(writer, 2), replacing=Overwrite(only_written=True))

    assert table.read().sort_by("n").to_pylist() == [{"n": 1, "note": "old"}, {"n": 2, "note": None}]


def test_a_write_whose_parent_expires_while_it_is_read_leaves_no_unused_manifests(table, monkeypatch):
    store, rival = store_of(table), another_handle(table)
    writer, read_state = TableWriter(store), store.state
    rival.write({"n": 0})
    rows = staged(writer, 2)

    def expires_meanwhile(snapshot):
        monkeypatch.setattr(store, "state", read_state)
        rival.write({"n": 1})
        raise MissingFileError("The state's side file")

    monkeypatch.setattr(store, "state", expires_meanwhile)
    written = writer.append(rows)

    assert (written.snapshot_id, numbers(table)) == (3, [0, 1, 2])
    assert len(stored(table, "manifest/manifest-list-*")) == 2 * 3
