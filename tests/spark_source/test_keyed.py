"""Reading primary-key tables. These call the source as Spark does, but need no JVM."""

import random
from pathlib import Path

import pytest

from consumers import Consumer
from queue_tables import InvalidArgumentError, NotFoundError, OffsetGoneError
from queue_tables.core.metadata.versioned_document import VersionedDocument
from queue_tables.runtime import Runtime
from tests.spark_source.driving import (
    Stream,
    batch_reader,
    read_batch,
    read_tasks,
    rows_behind,
)
from tests.spark_source.keyed import (
    SHAPES,
    clean_up,
    keyed,
    put,
    random_changes,
    replayed,
    stored,
)


def test_a_batch_reads_merged_rows_and_filters_them_after_merging(catalog):
    table = keyed(catalog, "none", {"write-only": True})
    table.write(put(range(4), 1))
    table.write(put([1], 2) + put([2], None, "-D"))

    assert replayed(read_batch(table)) == {0: 1, 1: 2, 3: 1}
    assert len(read_batch(table)) == 3
    assert read_batch(table, {"columns": "*,_offset", "filter": "n > 1"}) == [
        {"id": 1, "n": 2, "_offset": None}
    ]
    assert replayed(read_batch(table, {"filter": "n = 1"})) == {0: 1, 3: 1}
    assert replayed(read_batch(table, {"snapshot": 1})) == dict.fromkeys(range(4), 1)


def test_a_planned_batch_survives_expiry_until_its_hold_lapses(catalog, monkeypatch):
    table = keyed(catalog, "none", {"write-only": True})
    table.write(put(range(9), 1))
    reader = batch_reader(table)
    tasks = reader.partitions()
    batch_reader(table).partitions()
    table.write(put(range(9), 2))
    clean_up(table)

    assert replayed(read_tasks(reader, tasks)) == dict.fromkeys(range(9), 1)
    assert len(list(Path(table.location, "queue/holds").iterdir())) == 1

    tasks = reader.partitions()
    table.write(put(range(9), 3))
    tomorrow_ms = Runtime().now_ms() + 86_400_000
    monkeypatch.setattr(Runtime, "now_ms", lambda _: tomorrow_ms)
    clean_up(table)
    with pytest.raises(NotFoundError, match="Call `load` again"):
        read_tasks(reader, tasks)


def test_a_stream_gives_the_state_and_then_the_changes(catalog):
    table = keyed(catalog)
    table.write(put([1], 1))
    table.write(put([1], 2))
    stream = Stream(table, {"columns": "_kind,n,_offset"})
    state = stream.rest()
    table.write(put([1], 3))
    table.delete({"id": 1})

    assert [tuple(row.values()) for row in state + stream.rest()] == [
        ("+I", 2, None),
        ("-U", 2, 3),
        ("+U", 3, 4),
        ("-D", 3, 5),
    ]
    assert [row["_kind"] for row in Stream(table, {"start": 2}).rest()] == ["-U", "+U", "-U", "+U", "-D"]
    assert Stream(table, {"start": "latest"}).rest() == []


def test_a_stream_without_kinds_is_refused(catalog):
    with pytest.raises(InvalidArgumentError, match="only `_kind` tells"):
        Stream(keyed(catalog), {"columns": "*"})


@pytest.mark.parametrize("shape", SHAPES)
def test_limited_batches_rebuild_the_table_and_the_last_can_be_replayed_after_expiry(catalog, shape):
    table, chance = keyed(catalog, shape), random.Random(shape)
    for _ in range(3):
        table.write(random_changes(chance, 25))
    options = {"consumer-id": "etl", "maxRowsPerTrigger": 11, "source.split.target-size": "40 b"}
    stream, delivered, writes = Stream(table, options), [], 4

    while True:
        start, batch = stream.position, stream.next_batch()
        if batch is None:
            break
        assert len(batch) <= 11
        delivered += batch
        if writes := max(0, writes - 1):
            table.write(random_changes(chance, 10))
        stream.plan()  # which moves the consumer ID past the batch
        clean_up(table)
        assert Stream(table, options).read(start, stream.position) == batch

    assert replayed(delivered) == stored(table)
    assert rows_behind(table) == 0
    assert table.snapshots().num_rows <= 4


def test_the_state_under_a_limit_has_each_row_once(catalog):
    table = keyed(catalog, "none", {"write-only": True})
    for n in range(3):
        table.write(put(range(20), n))

    for limit in ({"maxRowsPerTrigger": 4}, {"maxFilesPerTrigger": 1}, {"maxBytesPerTrigger": "1 kb"}):
        batches = Stream(table, limit).batches()
        assert len(batches) >= 3
        assert sorted((row["id"], row["n"]) for batch in batches for row in batch) == [
            (i, 2) for i in range(20)
        ]


async def test_a_consumer_carries_on_from_the_middle_of_a_querys_state(catalog):
    table = keyed(catalog)
    table.write(put(range(20), 1))
    stream = Stream(table, {"consumer-id": "etl", "maxRowsPerTrigger": 9})
    seen = [row["id"] for row in stream.next_batch()]
    stream.plan()

    async with Consumer(table, consumer_id="etl", follow=False) as consumer:
        seen += [record.value["id"] async for record in consumer]

    assert sorted(seen) == list(range(20))


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_consumer_id_that_is_added_to_a_query_begins_at_its_checkpoint(catalog, monkeypatch, is_killed):
    def write_and_die(*args, real=VersionedDocument.update):
        real(*args)
        raise InterruptedError

    table = keyed(catalog)
    table.write(put([1], 1))
    first_run = Stream(table)
    first_run.rest()
    for n in (2, 3):
        table.write(put([1], n))
    if is_killed:
        with monkeypatch.context() as patched:
            patched.setattr(VersionedDocument, "update", write_and_die)
            with pytest.raises(InterruptedError):
                Stream(table, {"consumer-id": "etl"}, first_run.position).plan()
    second_run = Stream(table, {"consumer-id": "etl"}, first_run.position)
    second_run.plan()

    clean_up(table)

    assert rows_behind(table) == 4
    assert [row["n"] for row in second_run.rest()] == [1, 2, 2, 3]


def test_without_a_consumer_id_what_has_expired_stops_the_query(catalog):
    table = keyed(catalog, more={"queue.change-retention-time": "0 ms"})
    table.write(put(range(9), 1))
    in_state, in_changes = Stream(table, {"maxRowsPerTrigger": 1}), Stream(table)
    planned = in_state.reader.partitions(in_state.position, in_state.plan())
    in_state.next_batch()
    in_changes.rest()
    for n in (2, 3):
        table.write(put(range(9), n))
    clean_up(table)

    with pytest.raises(NotFoundError, match="`consumer-id`"):
        in_state.rest()
    with pytest.raises(NotFoundError, match="`consumer-id`"):
        read_tasks(in_state.reader, planned)
    with pytest.raises(OffsetGoneError):
        in_changes.rest()
