"""A dropped table's journal and writers never reach a later table of its name."""

import shutil
from pathlib import Path

import pytest

from queue_tables import AlreadyExistsError, NotFoundError
from queue_tables.catalog import drop_if_never_used
from queue_tables.core.commit.cuts import cut
from queue_tables.engine import store_of
from tests.queue_tables.harness import consumed, numbers, stored
from tests.queue_tables.journal.helpers import (
    NEVER_DUE,
    Appender,
    entries,
    in_order,
    journal_folder,
    reopened,
)


def create_again(catalog):
    catalog.drop_table("numbers")
    return catalog.create_table("numbers", {"n": int}, options=NEVER_DUE)


def test_a_drop_takes_the_journal(catalog, table):
    Appender(table).append_each([0, 1])

    new = create_again(catalog)

    assert [path.name for path in stored(new)] == ["schema-0"]
    assert (numbers(new), Appender(new).append_each([5]), numbers(new)) == ([], [1], [5])


@pytest.mark.parametrize("entries_before", [0, 2])
@pytest.mark.parametrize("moment", [None, "before link", "after link"])
async def test_the_dropped_tables_writer_is_refused(catalog, table, disk, moment, entries_before):
    def replace():
        Appender(create_again(catalog)).append_each([0, 1])

    old = Appender(table, disk=disk)
    old.append_each([-1] * entries_before)
    disk.once(moment, "/journal/", replace) if moment else replace()

    with pytest.raises(NotFoundError, match="dropped"):
        old.append_each([-1])

    new = catalog.table("numbers")
    assert (entries(new), await consumed(new)) == (["1-1", "1-2"], in_order([0, 1]))
    new.verify()


@pytest.mark.parametrize("step", [None, "/1-3", "snapshot-1"])
def test_the_dropped_tables_rows_are_not_cut_into_the_new_one(catalog, table, disk, step):
    Appender(table).append_each([-1, -1])
    assert numbers(table) == [-1, -1]
    disk.once("before link", step, lambda: create_again(catalog)) if step else create_again(catalog)

    with pytest.raises(NotFoundError, match="dropped"):
        cut(store_of(table))
    with pytest.raises(NotFoundError, match="dropped"):
        numbers(table)

    new = catalog.table("numbers")
    assert (new.write({"n": 0}), numbers(new)) == (1, [0])
    new.verify()


def test_entries_that_its_writer_left_are_passed_over_and_swept(catalog, table, tmp_path):
    Appender(table).append_each([-1, -1])
    folder = journal_folder(table)
    copy = shutil.copytree(folder, tmp_path / "entries")
    new = create_again(catalog)
    shutil.copytree(copy, folder)

    Appender(new).append({"n": 0})

    assert numbers(reopened(new)) == [0]
    assert (new.remove_orphans(0), list(Path(folder).glob("*")), numbers(new)) == (2, [], [0])
    new.verify()


def test_undoing_a_creation_keeps_a_table_whose_only_rows_are_uncut(catalog, table):
    Appender(table).append({"n": 0})

    with pytest.raises(AlreadyExistsError, match="in use"):
        drop_if_never_used(catalog, table)
    assert numbers(catalog.table("numbers")) == [0]
