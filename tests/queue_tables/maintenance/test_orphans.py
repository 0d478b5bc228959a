from pathlib import Path

import pytest

from queue_tables import CommitFailedError
from tests.queue_tables.harness import WatchedDisk, another_handle, deciding_file, numbers, stored, write_each


@pytest.fixture
def table(any_table):
    return any_table


class Crash(BaseException):
    pass


def crash():
    raise Crash


def leave_orphans(table):
    """The files of a writer that died just before its commit."""
    before, disk = set(stored(table)), WatchedDisk()
    disk.before_commit(crash)
    disk.unlink = lambda path: None
    with pytest.raises(Crash):
        another_handle(table, disk=disk).write([{"n": -1}])
    return set(stored(table)) - before


def test_what_a_crash_left_goes_once_it_is_a_day_old(table, clock):
    write_each(table, range(3))
    table.compact(full=True)
    orphans = leave_orphans(table)
    assert table.remove_orphans() == 0

    clock.advance(hours=25)

    assert table.remove_orphans() == len(orphans) > 3
    assert not orphans & set(stored(table))
    assert numbers(another_handle(table), snapshot=2) == [0, 1]
    table.verify()


def test_writers_clean_up_by_themselves(catalog, clock):
    table = catalog.create_table("t", {"n": int})
    orphans = leave_orphans(table)
    clock.advance(hours=25)

    table.write([{"n": 1}])

    assert not orphans & set(stored(table))


def test_files_that_we_could_not_have_written_are_left_alone(table):
    table.write([{"n": 1}])
    foreign = [Path(table.location, name) for name in ("README", "bucket-0/notes.txt", "manifest/data-1")]
    for path in foreign:
        path.write_text("keep")

    assert table.remove_orphans(0) == 0
    assert all(path.exists() for path in foreign)


def test_a_commit_in_flight_is_not_touched(table, disk):
    disk.before_commit(lambda: another_handle(table).remove_orphans())

    assert table.write([{"n": 1}]) == 1
    table.verify()


def test_a_commit_that_was_frozen_for_longer_than_the_age_fails_cleanly(table, disk, clock):
    def sweep_two_days_later():
        clock.advance(days=2)
        assert another_handle(table, clock).remove_orphans() > 0

    table.write([{"n": 1}])
    disk.before_commit(sweep_two_days_later)

    with pytest.raises(CommitFailedError, match="orphan"):
        table.write([{"n": 2}])
    table.write([{"n": 3}])
    assert numbers(table) == [1, 3]
    table.verify()


def test_a_commit_that_lands_while_its_files_are_taken_for_orphans_keeps_them(table, disk, clock):
    table.write([{"n": 1}])
    late_disk, decisive = WatchedDisk(), Path(table.location, deciding_file(table, 2))
    orphans = leave_orphans(table)
    (staged,) = (path for path in orphans if path.parent == decisive.parent)
    clock.advance(days=2)
    disk.before_commit(lambda: late_disk.link(str(staged), str(decisive)))

    table.remove_orphans()

    assert numbers(another_handle(table)) == [1, -1]
    table.verify()


def test_a_sweep_under_a_fast_clock_does_not_put_off_later_ones(catalog, clock):
    table = catalog.create_table("t", {"n": int})
    clock.advance(days=365)
    table.write({"n": 1})
    clock.advance(days=-363)
    orphan = Path(table.location, "bucket-0/data-left-behind.parquet")
    orphan.touch()
    another_handle(table, clock).write({"n": 2})
    assert not orphan.exists()
