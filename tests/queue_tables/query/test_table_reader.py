"""Reading by offset across gaps, and waiting for commits."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from consumers import Consumer
from queue_tables import OffsetGoneError
from queue_tables.core.read import head_watcher
from queue_tables.engine import TableReader, store_of
from tests.consumers.helpers import PATIENCE_SECONDS, append, committed, numbers

KEPT = [0, 1, 5, 6, 9]


@pytest.fixture
def table(catalog):
    """Rollbacks have taken back the offsets 2 to 4, 7 and 8, and 10 and 11."""
    table = numbers(catalog, **{"write-only": True})
    for kept_rows, lost_rows in (2, 3), (2, 2), (1, 2):
        kept = append(table, kept_rows)
        append(table, lost_rows)
        table.rollback(kept)
    return table


def read(table, start):
    reader = TableReader(store_of(table))
    head = reader.head()
    return reader.read(head, *head.ends(), start)


def test_one_batch_spans_the_gaps_between_its_rows_and_after_them(table):
    batch = read(table, 0)

    assert batch.rows["n"].to_pylist() == batch.row_offsets() == batch.offset_column().to_pylist() == KEPT
    assert (batch.start, batch.next_offset) == (0, 12)


def test_consecutive_rows_need_no_array_of_offsets(table):
    batch = read(table, 9)

    assert (list(batch.row_offsets()), batch.offsets, batch.next_offset) == ([9], None, 12)


def test_a_slice_ends_where_the_next_begins(table):
    slices = [read(table, 0).slice(first, 2) for first in (0, 2, 4)]

    assert [(one.start, one.row_offsets(), one.next_offset) for one in slices] == [
        (0, [0, 1], 5),
        (5, [5, 6], 9),
        (9, [9], 12),
    ]


def test_a_reader_at_the_start_of_a_gap_moves_on_and_one_inside_it_is_refused(table):
    batch = read(table, 2)

    assert (len(batch.rows), batch.next_offset) == (0, 5)
    with pytest.raises(OffsetGoneError) as raised:
        read(table, 3)
    assert (raised.value.offset, raised.value.earliest) == (3, 5)


async def test_a_consumer_s_batch_has_each_row_s_own_offset(table):
    async with Consumer(table) as consumer:
        batch = await consumer.poll(PATIENCE_SECONDS)

        assert [one.offset for one in batch] == batch.to_arrow(offsets=True)["_offset"].to_pylist() == KEPT
        assert (len(batch), consumer.position(0)) == (5, 12)


@pytest.mark.parametrize("offset", [1, 5, 9])
async def test_an_error_beside_a_gap_leaves_the_position_at_the_record_in_hand(table, offset):
    async def fail_there():
        async with Consumer(table, "billing") as consumer:
            async for record in consumer:
                if record.offset == offset:
                    raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await fail_there()
    assert committed(table) == {0: offset}


async def test_run_stops_at_the_offset_of_a_record_that_fails_after_a_gap(table):
    async with Consumer(table, "billing") as consumer:
        with pytest.raises(ZeroDivisionError):
            await consumer.run(lambda record: 1 / (record.offset - 6), concurrency=1, retries=0)

    assert committed(table) == {0: 6}


def test_a_file_event_ends_a_wait_and_so_does_a_wake(catalog, monkeypatch):
    monkeypatch.setattr(head_watcher, "LOCAL_POLL_SECONDS", 2 * PATIENCE_SECONDS)
    table = numbers(catalog)
    reader = TableReader(store_of(catalog.table("numbers")))

    def first_commit():
        while not (head := reader.wait_for_head(0)).has_commits:
            pass
        return head

    with ThreadPoolExecutor(1) as thread:
        reader.watch()
        assert reader.wait_for_head(0).commit_number == 0
        waiting = thread.submit(first_commit)
        append(table, 3)
        head = waiting.result(PATIENCE_SECONDS)
        reader.stop_watching()
        append(table, 1)
        reader.wake()

        assert list(head.ends().values()) == [3]
        assert (
            thread.submit(reader.wait_for_head, head.commit_number).result(PATIENCE_SECONDS).snapshot_id == 2
        )
