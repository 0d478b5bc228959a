"""The sync's own logic, with no server: copies woven into the log, stops, and lost connections."""

from types import SimpleNamespace

import pytest

from producers.cdc import PositionLostError, SourceUnavailableError
from producers.cdc._sync import run, session
from queue_tables.keyed.hash_index import SMALL_INDEX_KEYS
from tests.producers.cdc.sync.scripted import ScriptedDatabase
from tests.queue_tables.harness import stored


@pytest.fixture
def database(catalog):
    return ScriptedDatabase(catalog, rows=10)


@pytest.fixture
def clock(monkeypatch):
    """The time between connections, which passes only when the sync or the test sleeps."""
    slept = []
    clock = SimpleNamespace(monotonic=lambda: sum(slept), sleep=lambda seconds: slept.append(seconds + 0.001))
    monkeypatch.setattr(run, "time", clock)
    return clock


def changes_stored(database):
    return sum(database.catalog.table("shop.items").offsets()["end_offset"].to_pylist())


def test_a_chunk_does_not_undo_what_was_written_after_it_was_read(database):
    def write_inside_and_ahead():
        database.write(0, version=1)
        database.delete(1)
        database.write(7, version=1)

    database.after_chunks = [write_inside_and_ahead, lambda: database.write(-1, version=1)]

    assert database.sync() == (7, 4)
    assert database.is_level()


def test_a_copy_that_was_stopped_goes_on_after_its_last_chunk(database):
    assert database.sync(should_stop=lambda: database.chunks == 2) == (6, 0)
    database.write(0, version=1)

    assert database.sync() == (4, 1)
    assert (database.is_level(), database.chunks) == (True, 4)


def test_a_later_run_applies_only_what_is_new_and_then_lets_the_log_go(database):
    database.sync()
    database.write(3, version=1)
    database.delete(4)

    assert [database.sync(), database.sync()] == [(0, 2), (0, 0)]
    assert (database.is_level(), database.released) == (True, 2)


def test_each_change_is_stored_once_when_the_connection_is_lost(database):
    database.after_chunks = [lambda: [database.write(key, version=1) for key in range(-4, 0)]]
    database.cut_at = {3}

    database.sync()

    assert (database.is_level(), database.connections, changes_stored(database)) == (True, 2, 14)


@pytest.mark.parametrize("seconds_to_fail", [0, 120, 3600])
def test_a_lasting_error_is_raised_however_long_it_takes_to_show(database, clock, seconds_to_fail):
    def fail_again():
        assert database.connections < 100
        clock.sleep(seconds_to_fail)
        database.cut_at.add(2)

    database.sync()
    database.write(1, version=1)
    database.write(2, version=1)
    database.cut_at, database.on_cut = {2}, fail_again

    with pytest.raises(SourceUnavailableError, match="cut off"):
        database.sync()

    assert database.connections > 5
    assert clock.monotonic() > run.RECONNECT_SECONDS


def test_a_backlog_is_read_to_its_end_however_often_a_working_connection_is_lost(
    database, clock, monkeypatch
):
    monkeypatch.setattr(session, "MAX_PENDING_ROWS", 2)
    database.sync()
    for key in range(10):
        database.write(key, version=1)
    database.cut_at, database.on_cut = set(range(1, 11)), lambda: clock.sleep(120)

    database.sync()

    assert (database.is_level(), database.connections) == (True, 12)


def test_a_truncation_deletes_only_the_rows_before_it(database):
    database.sync()
    database.write(10, version=1)
    database.truncate()
    database.write(5, version=2)

    database.sync()

    assert database.stored() == [{"id": 5, "version": 2}]


def test_a_new_column_is_filled_by_a_copy(database):
    database.sync()
    database.columns.append("size")
    for row in database.rows.values():
        row["size"] = 7

    assert database.sync() == (10, 0)
    assert database.is_level()


def test_a_purged_log_is_refused_until_a_recopy_mends_just_the_rows_that_differ(database):
    database.sync()
    database.write(3, version=1)
    database.delete(4)
    database.purged = 2

    with pytest.raises(PositionLostError, match="--recopy"):
        database.sync()

    assert database.sync(recopy=True) == (2, 0)
    assert database.is_level()


def test_a_sync_copies_a_large_hash_index_only_when_it_ends(catalog):
    options = {"dynamic-bucket.max-buckets": 1, "write-only": True}
    database = ScriptedDatabase(catalog, rows=12)
    table = catalog.create_table(
        "shop.items", {"id": int, "version": int}, primary_key="id", buckets=-1, options=options
    )
    database.sync(should_stop=lambda: database.chunks == 1)
    table.write([{"id": -key, "version": 0} for key in range(1, SMALL_INDEX_KEYS + 1)])
    before = set(stored(table, "index/*"))

    database.sync()

    sizes = sorted(path.stat().st_size for path in set(stored(table, "index/*")) - before)
    assert sizes == [12, 24, 36, 4 * (SMALL_INDEX_KEYS + 12)]
