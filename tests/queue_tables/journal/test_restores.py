"""A copy that was taken between two commits of one snapshot is told from the history that went on."""

import pytest

from consumers import Consumer
from queue_tables import HistoryMismatchError, QueueTablesError, VerificationError
from tests.queue_tables.harness import consumed, numbers
from tests.queue_tables.journal.helpers import Appender, in_order, reopened

POSITIONS = ["queue/consumers", "consumer"]
LATER = {"uncut": lambda table: None, "cut": lambda table: table.create_tag("all")}


@pytest.fixture
async def appender(table):
    await consumed(table, "billing")
    appender = Appender(table)
    appender.append_each([0, 1])
    return appender


@pytest.mark.parametrize("new_rows", [0, 1, 5])
@pytest.mark.parametrize("read_when", LATER)
@pytest.mark.parametrize("later", LATER)
async def test_a_position_beyond_the_copy_is_refused(table, appender, back_up, read_when, later, new_rows):
    restore = back_up(table)
    appender.append_each([2, 3])
    LATER[read_when](table)
    assert await consumed(table, "billing") == in_order(range(4))
    table = restore(keeping=POSITIONS)
    Appender(table).append_each(range(100, 100 + new_rows))
    LATER[later](table)

    with pytest.raises(HistoryMismatchError, match="'billing'"):
        await consumed(table, "billing")
    with pytest.raises(VerificationError, match="'billing'"):
        table.verify()

    table.reset_consumer("billing", "earliest")
    assert await consumed(table, "billing") == in_order([0, 1, *range(100, 100 + new_rows)])


@pytest.mark.parametrize("later", LATER)
async def test_a_position_within_the_copy_goes_on(table, appender, back_up, later):
    assert await consumed(table, "billing") == in_order([0, 1])
    restore = back_up(table)
    appender.append_each([2, 3])
    table = restore(keeping=POSITIONS)
    Appender(table).append({"n": 100})
    LATER[later](table)

    assert await consumed(table, "billing") == [(0, 2, 100)]
    table.verify()


@pytest.mark.parametrize("read_when", LATER)
async def test_a_position_that_was_stored_after_the_lost_commits_but_counts_none_of_them_goes_on(
    table, appender, back_up, read_when
):
    restore = back_up(table)
    appender.append_each([2, 3])
    LATER[read_when](table)
    async with Consumer(table, "billing") as consumer:
        assert [(await anext(consumer)).value["n"] for _ in range(2)] == [0, 1]
    table = restore(keeping=POSITIONS)
    Appender(table).append({"n": 100})

    assert await consumed(table, "billing") == [(0, 2, 100)]


@pytest.mark.parametrize("has_lost_rows", [False, True])
async def test_a_transform_tells_the_histories_apart_after_their_snapshot_has_expired(
    table, catalog, back_up, has_lost_rows
):
    async def copy_rows(source):
        async with Consumer(source, "etl", follow=False, pin="rows") as consumer:
            await consumer.transform(lambda batch: batch.to_arrow(), into=output)

    output = catalog.create_table("output", {"n": int})
    await copy_rows(table)
    appender = Appender(table)
    promised, _ = appender.append_each([0, 1])
    restore = back_up(table)
    appender.append_each([2] * has_lost_rows)
    await copy_rows(table)
    table = restore()
    Appender(table).append_each([100, 101])
    table.write({"n": 102})
    assert table.expire_snapshots(retain=1) == promised

    if has_lost_rows:
        with pytest.raises(HistoryMismatchError):
            await copy_rows(reopened(table))
    else:
        await copy_rows(reopened(table))
    assert numbers(output) == ([0, 1, 2] if has_lost_rows else [0, 1, 100, 101, 102])


@pytest.mark.parametrize("new_rows", [0, 1, 2, 5])
@pytest.mark.parametrize("later", LATER)
def test_handles_that_were_open_across_a_restore_must_be_opened_again(
    table, appender, back_up, later, new_rows
):
    restore = back_up(table)
    appender.append_each([2, 3])
    assert numbers(table) == [0, 1, 2, 3]
    restored = restore()
    Appender(restored).append_each(range(100, 100 + new_rows))
    LATER[later](restored)

    with pytest.raises(QueueTablesError, match="pen it again"):
        numbers(table)
    with pytest.raises(QueueTablesError, match="pen it again"):
        appender.append({"n": -1})
    assert numbers(reopened(restored)) == [0, 1, *range(100, 100 + new_rows)]
    restored.verify()
