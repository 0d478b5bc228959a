"""A damaged or missing entry is an error that names it, and nobody builds on it."""

import pytest

from queue_tables import CorruptFileError, QueueTablesError, VerificationError
from queue_tables.core.commit import cuts
from queue_tables.engine import store_of
from tests.producers.faults import MovableClock
from tests.queue_tables.harness import another_handle, consumed, flip, numbers, snapshot_ids
from tests.queue_tables.journal.helpers import Appender, entries, in_order, journal_folder, reopened

NAMES = ["2-1", "2-2", "2-3", "3-1", "3-2"]  # the third is an empty seal
USES = {
    "read": lambda table: table.read(),
    "offsets": lambda table: table.offsets(),
    "append": lambda table: Appender(table).append({"n": -1}),
    "write": lambda table: table.write({"n": -1}),
    "tag": lambda table: table.create_tag("all"),
    "maintain": lambda table: table.maintain(),
}


@pytest.fixture
def table(table):
    table.write({"n": 0})
    appender = Appender(table)
    appender.append_each([1, 2])
    cuts.seal(store := store_of(appender.table), store.head())
    appender.append_each([3, 4])
    assert entries(table) == NAMES
    return table


def assert_named(table, path):
    with pytest.raises(QueueTablesError) as raised:
        reopened(table).read()
    assert f"{path} " in str(raised.value)


def every(step):
    return pytest.param(step, marks=[pytest.mark.full] * (step == 1))


@pytest.mark.parametrize("step", [every(1), every(11)])
@pytest.mark.parametrize("name", ["2-2", "2-3", "3-2"])
def test_a_change_to_any_byte_is_named(table, name, step):
    path = journal_folder(table) / name
    for index in range(0, path.stat().st_size, step):
        flip(path, index)
        assert_named(table, path)
        flip(path, index)
    assert numbers(reopened(table)) == list(range(5))


@pytest.mark.parametrize("step", [every(1), every(11)])
@pytest.mark.parametrize("name", ["2-3", "3-2"])
def test_any_other_length_is_named(table, name, step):
    path = journal_folder(table) / name
    data = path.read_bytes()
    for damaged in [*(data[:size] for size in range(len(data) - 1, -1, -step)), b"", data + b"\n"]:
        path.write_bytes(damaged)
        assert_named(table, path)


DAMAGE = {
    "flipped": lambda path: flip(path, path.stat().st_size // 2),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "missing": lambda path: path.unlink(),
    "misplaced": lambda path: path.write_bytes(path.with_name("3-2").read_bytes()),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", NAMES[:-1])
async def test_readers_writers_and_verify_refuse_until_the_entry_is_restored(table, name, damage):
    path = journal_folder(table) / name
    data = path.read_bytes()
    DAMAGE[damage](path)
    left = entries(table)

    for use in USES.values():
        with pytest.raises(CorruptFileError) as raised:
            use(reopened(table))
        assert raised.value.path == str(path)
    with pytest.raises(CorruptFileError, match=f"{path} "):
        await consumed(reopened(table))
    with pytest.raises(VerificationError, match=f"{path} "):
        table.verify()
    assert entries(table) == left

    path.write_bytes(data)
    assert snapshot_ids(reopened(table)) == [1]
    assert await consumed(reopened(table)) == in_order(range(5))


@pytest.mark.parametrize("is_sealed", [False, True])
def test_a_handle_that_was_open_names_a_missing_entry_at_once(table, is_sealed):
    clock = MovableClock()
    reader, writer, other = reopened(table), Appender(another_handle(table, clock)), Appender(table)
    writer.append({"n": 5})
    assert numbers(reader) == list(range(6))
    if is_sealed:
        cuts.seal(store := store_of(other.table), store.head())
    other.append_each([6] if is_sealed else [6, 7])
    (path := journal_folder(table) / "3-4").unlink()
    left, clock.ahead_seconds = entries(table), 1

    for use in (reader.read, lambda: writer.append({"n": -1})):
        with pytest.raises(CorruptFileError, match=f"{path} "):
            use()
    assert entries(table) == left


def test_a_handle_that_was_open_names_several_missing_entries_within_ten_seconds(table):
    reader = another_handle(table, clock := MovableClock())
    assert numbers(reader) == list(range(5))
    Appender(table).append_each([5, 6, 7])
    (path := journal_folder(table) / "3-3").unlink()
    path.with_name("3-4").unlink()

    clock.ahead_seconds = 10

    with pytest.raises(CorruptFileError, match=f"{path} "):
        reader.read()


def test_a_writer_does_not_go_on_once_its_own_last_entry_is_missing(table):
    appender = Appender(table)
    appender.append({"n": 5})
    (path := journal_folder(table) / "3-3").unlink()

    with pytest.raises(QueueTablesError, match=f"{path} "):
        appender.append({"n": 6})
    assert entries(table) == NAMES


def test_damage_to_what_a_cut_remembers_of_its_commits_is_named(table):
    table.create_tag("all")
    path = next(journal_folder(table).parents[1].glob("state/commits-*"))
    flip(path, path.stat().st_size // 2)

    with pytest.raises(VerificationError, match=path.name):
        table.verify()
    assert numbers(reopened(table)) == list(range(5))
