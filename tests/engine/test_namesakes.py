"""A table that is dropped and created again is another table, whatever the first one's writers still do."""

import shutil
from pathlib import Path
from unittest import mock

import pytest

from queue_tables import NotFoundError
from queue_tables.log.draft import Draft
from queue_tables.table import log_of
from tests.engine.harness import WRITE_ONLY, WatchedDisk, another_handle, numbers, snapshot_ids, write_each


def create(catalog):
    return catalog.create_table("numbers", {"n": int}, options=WRITE_ONLY)


def create_again(catalog):
    catalog.drop_table("numbers")
    return create(catalog)


def with_strays(catalog, tmp_path, stray_ids):
    """A new table, with the snapshots that a writer of its dropped namesake left before it died."""
    old = create(catalog)
    write_each(old, range(100, 100 + max(stray_ids)))
    copy = shutil.copytree(old.location, tmp_path / "old")
    new = create_again(catalog)
    Path(new.location, "snapshot").mkdir()
    for name in (*(f"snapshot-{number}" for number in stray_ids), "LATEST"):
        shutil.copy(copy / "snapshot" / name, Path(new.location, "snapshot"))
    return new


@pytest.mark.parametrize("commits_before", [0, 3])
def test_a_writer_whose_table_is_replaced_while_it_builds_a_commit_is_refused(any_catalog, commits_before):
    old, seal = create(any_catalog), Draft.seal
    write_each(old, range(commits_before))

    def seal_and_replace(draft, *arguments):
        create_again(any_catalog)
        return seal(draft, *arguments)

    with mock.patch.object(Draft, "seal", seal_and_replace), pytest.raises(NotFoundError, match="dropped"):
        old.write({"n": -1})

    new = any_catalog.table("numbers")
    write_each(new, range(6))
    assert (numbers(new), snapshot_ids(new)) == (list(range(6)), list(range(1, 7)))


@pytest.mark.parametrize("commits_before", [0, 3])
def test_a_writer_whose_table_is_replaced_just_before_it_publishes_is_refused(any_catalog, commits_before):
    old = create(any_catalog)
    write_each(old, range(commits_before))

    def replace(deadline):
        create_again(any_catalog)
        return True

    with (
        mock.patch("queue_tables.log.commit.CommitDeadline.enter_doubt", replace),
        pytest.raises(NotFoundError, match="dropped"),
    ):
        old.write({"n": -1})

    new = any_catalog.table("numbers")
    write_each(new, range(6))
    assert numbers(any_catalog.table("numbers")) == list(range(6))
    new.verify()


@pytest.mark.parametrize("stray_ids", [[1], [3], [2, 3, 5]])
def test_a_new_table_never_shows_a_stray_snapshot_and_grows_past_it(catalog, tmp_path, stray_ids):
    table = with_strays(catalog, tmp_path, stray_ids)

    for n in range(7):
        assert numbers(another_handle(table)) == list(range(n))
        table.verify()
        assert another_handle(table).write({"n": n}) == n + 1


def test_of_two_writers_that_find_a_stray_snapshot_neither_loses_its_rows(catalog, tmp_path):
    table, disk = with_strays(catalog, tmp_path, [1]), WatchedDisk()
    disk.once("before link", "takeovers", lambda: write_each(table, [1, 2]))

    assert another_handle(table, disk=disk).write({"n": 3}) == 3
    assert numbers(another_handle(table)) == [1, 2, 3]


def test_an_old_handle_is_never_given_the_new_tables_snapshots(catalog):
    old = create(catalog)
    write_each(another_handle(old), range(3))
    assert numbers(old) == [0, 1, 2]
    write_each(create_again(catalog), range(10, 15))

    with pytest.raises(NotFoundError, match="dropped"):
        log_of(old).snapshots.peek(1)
    with pytest.raises(NotFoundError, match="dropped"):
        numbers(old)
