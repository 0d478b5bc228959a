"""A commit's delta has all that the next state depends on."""

import copy
import sys
from datetime import UTC, datetime

import pytest

from queue_tables.core.commit import protocol
from queue_tables.core.commit.delta import encode_commit
from queue_tables.core.metadata.state import QueueState
from queue_tables.engine import TableWriter, store_of
from tests.queue_tables.harness import WRITE_ONLY, another_handle, snapshot_ids


def apply(state, delta):
    return state.changed(delta.changes)


@pytest.fixture(params=[None, "n"], ids=["append", "keyed"])
def history(request, catalog, clock, monkeypatch):
    """The deltas of many kinds of commit, and the state that another process reads after each."""
    deltas = []

    def recording(store, parent, state, delta):
        deltas.append(delta)
        return encode_commit(store, parent, state, delta)

    monkeypatch.setattr(protocol, "encode_commit", recording)
    columns, at = {"n": int, "at": datetime}, datetime(2020, 1, 1, tzinfo=UTC)
    table = catalog.create_table(
        "events", columns, buckets=2, event_time="at", primary_key=request.param, options=WRITE_ONLY
    )
    writer = TableWriter(store_of(table), "loader")
    writer.claim()
    for number in range(4):
        stager, pieces = writer.check({"n": number, "at": at.replace(day=9 - number)})
        writer.append(stager.stage(pieces), marker={"line": number})
        clock.advance(minutes=1)
    table.compact(full=True)
    table.rollback(3)
    table.write({"n": 9, "at": at}, overwrite=True)
    table.reset_watermark(at)
    table.delete_producer("loader")
    reader = store_of(another_handle(table))
    reader.head()
    return deltas, [reader.state(reader.snapshots.get(one)) for one in snapshot_ids(table)]


def test_applying_the_deltas_in_order_gives_every_stored_state(history):
    state, (deltas, stored) = QueueState(), history

    for delta, expected in zip(deltas, stored, strict=True):
        state = apply(state, delta)
        assert state._replace(recent=set(state.recent)) == expected._replace(recent=set(expected.recent))
    numbers = [delta.commit_number for delta in deltas]
    assert (len(numbers), numbers) == (10, sorted(set(numbers)))


def test_applying_a_delta_changes_neither_it_nor_the_state(history):
    deltas, stored = history
    for state, delta in zip(stored, deltas[1:], strict=False):
        before = copy.deepcopy((state, delta.changes))

        assert apply(state, delta) == apply(state, delta) != state
        assert (state, delta.changes) == before


def test_applying_a_delta_calls_only_methods_of_dicts_and_tuples(history):
    """Storage, a clock and randomness can each be reached only through a built-in function of some module."""
    (deltas, _), state, called = history, QueueState(), set()

    sys.setprofile(lambda _, event, function: event == "c_call" and called.add(function.__qualname__))
    try:
        for delta in deltas:
            state = apply(state, delta)
    finally:
        sys.setprofile(None)

    others = {name for name in called if not name.startswith(("dict.", "tuple."))}
    assert "dict.items" in called
    assert others <= {"getattr", "len", "setprofile"}
