"""A query's checkpoint in a table that forgets its empty partitions."""

import pytest

from queue_tables import OffsetGoneError
from tests.queue_tables.harness import stored
from tests.queue_tables.maintenance.forgetting import daily, each_kind, remembered, write
from tests.spark_source.driving import Stream

OLD, OTHER, FUTURE = "2001-01-01", "2001-01-02", "2999-01-01"
EXPIRING = {"partition.expiration-time": "1 d"}
COLUMNS = {"columns": "n,_offset,_kind"}


def expire(table):
    table.maintain()
    table.expire_snapshots(retain=1)
    assert set(remembered(table)) <= {FUTURE}


def places(rows):
    return [(row["_offset"], row["n"]) for row in rows]


@each_kind
def test_a_checkpoint_names_only_live_partitions_and_gets_a_late_row_once(catalog, kind):
    table = daily(catalog, kind, **EXPIRING)
    table.write([{"day": f"20{n:02}-01-01", "n": n} for n in range(20)])
    stream = Stream(table, COLUMNS)
    assert len(stream.rest()) == 20
    long = stream.position
    expire(table)
    assert stream.batches() == []
    write(table, FUTURE, 30)

    assert places(stream.rest()) == [(0, 30)]

    short = stream.position
    assert (len(long["offsets"]), len(short["offsets"])) == (20, 2)
    assert places(Stream(table, COLUMNS).read(long, short)) == [(0, 30)]
    write(table, OLD, 31)
    assert places(stream.rest()) == [(1, 31)]
    assert places(Stream(table, COLUMNS).read(short, stream.position)) == [(1, 31)]
    assert sorted(places(Stream(table, COLUMNS, long).rest())) == [(0, 30), (1, 31)]


@each_kind
@pytest.mark.parametrize("returns", [False, True])
@pytest.mark.parametrize("day", [OLD, OTHER], ids=["named", "unnamed"])
def test_a_query_that_missed_rows_fails_and_so_does_a_replay_of_them(catalog, kind, day, returns):
    table = daily(catalog, kind, **EXPIRING)
    write(table, OLD, 1)
    stream = Stream(table, COLUMNS)
    stream.rest()
    write(table, day, 2)
    start, end = stream.position, stream.plan()
    expire(table)
    write(table, day if returns else FUTURE, 3)

    with pytest.raises(OffsetGoneError, match=day):
        Stream(table, COLUMNS, start).next_batch()
    with pytest.raises(OffsetGoneError, match=day):
        Stream(table, COLUMNS).read(start, end)


def test_rows_that_a_rollback_brought_back_reach_a_new_query(catalog):
    table = daily(catalog, **EXPIRING)
    write(table, OLD, 1, 2)
    table.create_tag("full")
    expire(table)

    table.rollback("full")

    assert places(Stream(table, COLUMNS).rest()) == [(0, 1), (1, 2)]


def test_an_idle_query_does_not_keep_rewriting_its_consumer_id(catalog):
    table = daily(catalog, **EXPIRING)
    write(table, OLD, 1)
    options = COLUMNS | {"consumer-id": "q"}
    first = Stream(table, options)
    first.rest()
    table.maintain()
    Stream(table, options, first.position).rest()
    expire(table)
    stream = Stream(table, options, first.position)
    stream.rest()
    versions = stored(table, "queue/consumers/q/*")

    assert [stream.next_batch() for _ in range(3)] == [None] * 3

    assert stored(table, "queue/consumers/q/*") == versions
    write(table, OLD, 2)
    assert places(stream.rest()) == [(1, 2)]
    table.verify()
