"""Writing and joining primary-key tables. These call the sink as Spark does, but need no JVM."""

import random

import pyarrow as pa
import pytest

import spark_source
from queue_tables import AggregateError, InvalidArgumentError, UnsupportedFeatureError
from queue_tables.engine import Staged, TableWriter
from queue_tables.keyed.locator import Locator
from queue_tables.table import store_of
from spark_source._destination import prepare_sink
from spark_source._handle import TableHandle
from spark_source._sink import WriteMode
from tests.spark_source.driving import (
    Stream,
    batch_writer,
    data_files,
    read_batch,
    run_write_tasks,
    schema_of,
    source,
    write_batch,
)
from tests.spark_source.keyed import (
    SHAPES,
    clean_up,
    keyed,
    numbered_by_the_commit,
    put,
    random_changes,
    replayed,
    stored,
)


def check_holds_only(table, changes):
    assert stored(table) == replayed(changes)
    table.verify()
    clean_up(table)
    assert table.remove_orphans(0) == 0


@pytest.mark.parametrize("shape", SHAPES)
def test_the_later_task_wins_and_a_repeated_batch_stores_nothing(catalog, shape):
    table, chance = keyed(catalog, shape), random.Random(shape)
    first, second = ([random_changes(chance, 30) for _ in range(3)] for _ in range(2))

    for batch_id, tasks in ((0, first), (1, second), (0, first)):
        write_batch(table, tasks, {"query-id": "q", "batch-id": batch_id})

    changes = [change for task in first + second for change in task]
    assert replayed(Stream(table, {"start": 1}).rest()) == replayed(changes)
    check_holds_only(table, changes)


def test_tasks_number_their_own_rows_and_still_win_over_a_commit_that_came_first(catalog, monkeypatch):
    table = keyed(catalog, "input", {"write-only": True})
    tasks = [put(range(20), 1), put(range(10), 2)]
    writer = batch_writer(table, tasks)
    messages = run_write_tasks(writer, tasks)
    table.write(put(range(30), 0))
    redone = numbered_by_the_commit(monkeypatch)

    writer.commit(messages)

    assert redone == []
    check_holds_only(table, put(range(30), 0) + tasks[0] + tasks[1])


@pytest.mark.parametrize("shape", SHAPES)
def test_sums_that_overflow_only_across_tasks_are_refused_by_the_commit(catalog, shape):
    table = keyed(catalog, shape, {"merge-engine": "aggregation", "fields.n.aggregate-function": "sum"})
    tasks = [put(range(3), 2**62), put([1], 2**62)]

    with pytest.raises(AggregateError, match="'id': 1"):
        write_batch(table, tasks)
    write_batch(table, [*tasks, put([1], 1, "-U")])

    assert stored(table) == {0: 2**62, 1: 2**63 - 1, 2: 2**62}


def test_of_two_spark_writes_the_one_that_commits_later_wins(catalog):
    table = keyed(catalog, "none")
    slow, quick = [put(range(9), 1), put(range(5), 2)], [put(range(9), 3)] * 3
    writer = batch_writer(table, slow)
    last_task = run_write_tasks(writer, slow[1:], first_index=1)
    write_batch(table, quick)

    writer.commit(run_write_tasks(writer, slow[:1]) + last_task)

    check_holds_only(table, slow[0] + slow[1])


@pytest.mark.parametrize("shape", ["lookup", "dynamic"])
@pytest.mark.parametrize("event", ["nothing", "rival"])
def test_a_changelog_computed_ahead_is_used_only_against_its_own_parent(catalog, monkeypatch, shape, event):
    table = keyed(catalog, shape)
    table.write(put(range(30), 1))
    sink = prepare_sink(
        TableHandle.of(table),
        0,
        table.schema.append(pa.field("_kind", pa.string())),
        WriteMode(),
    )
    whole = sink.joined([sink.stage(pa.Table.from_pylist(put(range(40), n)).to_batches()) for n in (2, 3)])
    whole = whole._replace(staged=Staged.join([sink.number_ahead(part) for part in whole.staged.by_bucket()]))
    before = table.write(put([7], 9)) if event == "rival" else 1
    redone = numbered_by_the_commit(monkeypatch)

    sink.commit([whole], None)

    assert len(redone) == (event == "rival")
    of_key = [(row["_kind"], row["n"]) for row in table.changes(before).to_pylist() if row["id"] == 7]
    expected = {"nothing": [("-U", 1), ("+U", 3)], "rival": [("-U", 9), ("+U", 3)]}
    assert of_key == expected[event]
    check_holds_only(table, put(range(40), 3))


@pytest.mark.parametrize("shape", SHAPES)
def test_an_overwrite_reaches_a_running_stream_as_changes(catalog, shape):
    table, tasks = keyed(catalog, shape), [put(range(5, 15), 2), put(range(10, 20), 3)]
    table.write(put(range(10), 1))
    stream = Stream(table, {"consumer-id": "etl"})
    delivered, writer = stream.rest(), source(table).writer(schema_of(tasks), True)

    writer.commit(run_write_tasks(writer, tasks))

    assert replayed(delivered + stream.rest()) == stored(table) == replayed(tasks[0] + tasks[1])
    table.verify()


def test_an_aborted_write_leaves_no_file(catalog):
    table, tasks = keyed(catalog, "input"), [put(range(9), 1)]
    writer = batch_writer(table, tasks)

    writer.abort([*run_write_tasks(writer, tasks), None])

    assert not data_files(table)


def test_a_missing_table_is_created_with_its_primary_key_and_an_existing_one_must_match(catalog, events):
    options = {"PATH": f"{catalog.location}/default.db/sums", "primary-key": "id", "buckets": 2}
    options |= {"table.merge-engine": "aggregation", "table.fields.n.aggregate-function": "sum"}

    for _ in range(2):
        write_batch(events, [put([1, 2], 5), put([1], 2, "-U")], options)

    sums = catalog.table("sums")
    assert (sums.primary_key, sums.schema.names, stored(sums)) == (("id",), ["id", "n"], {1: 6, 2: 10})
    with pytest.raises(InvalidArgumentError, match="its primary key is"):
        write_batch(sums, [put([1], 1)], {"primary-key": "n"})
    with pytest.raises(InvalidArgumentError, match="'id'"):
        write_batch(sums, [[{"n": 1}]])


def test_a_delete_needs_only_the_key_even_where_other_columns_are_required(catalog):
    schema = pa.schema([("id", pa.int64()), pa.field("n", pa.int64(), nullable=False)])
    table = catalog.create_table("t", schema, primary_key="id")
    table.write(put([1, 2], 1))

    write_batch(table, [[{"id": 1, "_kind": "-D"}]])

    assert stored(table) == {2: 1}
    assert source(table).schema()["n"].nullable


@pytest.mark.parametrize("shape", ["none", "dynamic"])
def test_the_keys_of_one_bucket_go_to_one_lookup_task(catalog, shape):
    table = keyed(catalog, shape)
    table.write(put(range(45), 1))
    bucket_of = {row["id"]: row["_bucket"] for row in read_batch(table, {"columns": "id,_bucket"})}

    slots = Locator(store_of(table)).slots(pa.table({"id": [*range(45), None, 99]}), 3)

    assert len({(bucket_of[number], slots[number]) for number in range(45)}) == 3
    assert set(slots) == {0, 1, 2}


@pytest.mark.parametrize("shape", ["none", "dynamic"])
def test_a_retried_shuffle_sends_each_row_to_the_same_lookup_task(catalog, shape):
    table, keys = keyed(catalog, shape), [*range(60), None, None]
    table.write(put(range(45), 1))
    locator = Locator(store_of(table))

    first, again = (locator.slots(pa.table({"id": order}), 3) for order in (keys, keys[::-1]))

    assert list(again[::-1]) == list(first)


def test_no_lookup_is_done_ahead_under_a_schema_that_changed_while_the_tasks_ran(catalog):
    columns = pa.schema({"id": pa.int64(), "n": pa.int32()})
    table = catalog.create_table("t", columns, primary_key="id", options={"changelog-producer": "lookup"})
    sink = prepare_sink(TableHandle.of(table), 0, columns, WriteMode())
    output = sink.stage(pa.table({"id": [1], "n": [2]}, columns).to_batches())
    assert sink.can_number_ahead()
    table.widen_column("n", int)
    before = table.write({"id": 1, "n": 2**40})

    assert not sink.can_number_ahead()
    sink.commit([output], None)

    assert [(row["_kind"], row["n"]) for row in table.changes(before).to_pylist()] == [
        ("-U", 2**40),
        ("+U", 2),
    ]


def test_an_overwrite_that_is_only_truthy_is_refused(events):
    with pytest.raises(InvalidArgumentError, match="must be True, False or"):
        spark_source.foreach_batch(events, overwrite=1)


def test_a_query_s_marker_from_a_newer_version_is_refused_and_nothing_is_stored(catalog):
    table = keyed(catalog)
    write_batch(table, [put([1], 1)], {"query-id": "q", "batch-id": "0"})
    assert table.producers()["marker"].to_pylist() == ['{"version": 1, "batch": 0, "rows": 1}']
    TableWriter(store_of(table), "spark:q").append(marker={"version": 2, "batch": 0})

    with pytest.raises(UnsupportedFeatureError, match="Upgrade"):
        write_batch(table, [put([2], 2)], {"query-id": "q", "batch-id": "1"})

    check_holds_only(table, put([1], 1))
