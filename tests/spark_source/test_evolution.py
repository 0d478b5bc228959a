"""Queries that run while their tables' columns and buckets change, or are rolled back."""

import random

import pyarrow as pa
import pytest

import spark_source
from queue_tables import InvalidArgumentError, OffsetGoneError, UnsupportedFeatureError
from tests.spark_source.driving import (
    FORMAT,
    Stream,
    batch_writer,
    ids,
    keeps_each_users_order,
    read_stream,
    rows,
    rows_behind,
    run_write_tasks,
    schema_of,
    source,
    stored_ids,
    write_apart,
    write_batch,
)
from tests.spark_source.keyed import SHAPES, keyed, random_changes, replayed, stored

pytestmark = pytest.mark.xdist_group("spark")


@pytest.fixture(params=[None, "id"], ids=["append", "keyed"])
def table(catalog, request):
    schema = pa.schema(
        [("id", pa.int64()), ("a", pa.string()), pa.field("c", pa.string(), False), ("n", pa.int32())]
    )
    return catalog.create_table("t", schema, primary_key=request.param, buckets=2, bucket_key="id")


def evolve(table):
    table.rename_column("a", "b")
    table.drop_column("c")
    table.widen_column("n", int)
    table.add_column("d", int)


def test_a_running_source_keeps_its_columns_and_a_restart_gets_the_new_ones(table):
    options = {"columns": "*,_kind", "filter": "n > 0"}
    stream = Stream(table, options)
    stream.rest()
    evolve(table)
    table.write({"id": 1, "b": "renamed", "n": 5, "d": 7})
    assert stream.rest() == [{"id": 1, "a": "renamed", "c": None, "n": 5, "_kind": "+I"}]

    table.write({"id": 2, "n": 2**40})
    checkpoint = stream.position
    with pytest.raises(UnsupportedFeatureError, match="widened after `load`"):
        stream.rest()
    assert Stream(table, options, checkpoint).rest() == [
        {"id": 2, "b": None, "n": 2**40, "d": None, "_kind": "+I"}
    ]


def test_a_running_sink_follows_its_columns_even_within_a_batch(table):
    def batch(number):
        return [[{"id": number, "a": "text", "c": "dropped", "n": number}]]

    def writer():
        return source(table, {"buckets": 2}).streamWriter(schema_of(batch(0)), False)

    messages = run_write_tasks(writer(), batch(0))
    evolve(table)
    table.rescale(3)
    writer().commit(messages, 0)
    writer().commit(run_write_tasks(writer(), batch(1), batch_id=1), 1)

    assert table.read().sort_by("id").to_pylist() == [
        {"id": n, "b": "text", "n": n, "d": None} for n in (0, 1)
    ]
    table.verify()


def test_a_new_query_or_a_batch_may_not_use_former_columns(table):
    evolve(table)
    tasks = [[{"id": 1, "a": "renamed", "c": "dropped"}]]

    with pytest.raises(InvalidArgumentError, match="dropped or renamed 'a', 'c'"):
        run_write_tasks(source(table).streamWriter(schema_of(tasks), False), tasks, batch_id=0)
    with pytest.raises(InvalidArgumentError, match="nothing was written"):
        write_batch(table, tasks)


def test_columns_are_added_only_on_request_and_only_if_the_rest_fits(table):
    tasks = [[{"id": 1, "c": "x", "tags": ["new"]}]]
    with pytest.raises(InvalidArgumentError, match="'tags'"):
        write_batch(table, tasks)
    with pytest.raises(InvalidArgumentError, match="'id'"):
        write_batch(table, [[{"id": "one", "c": "x", "tags": ["new"]}]], {"add-columns": True})
    assert "tags" not in table.schema.names

    write_batch(table, tasks, {"add-columns": True})

    assert table.read(["id", "tags"]).to_pylist() == [{"id": 1, "tags": ["new"]}]


@pytest.mark.parametrize("options", [{}, {"maxRowsPerTrigger": 25}])
def test_each_keys_order_holds_across_rescales_that_a_query_is_behind(events, options):
    stream = Stream(events, options)
    for buckets, start in ((7, 0), (2, 40), (3, 80)):
        write_apart(events, rows(start, start + 20), rows(start + 20, start + 40))
        events.rescale(buckets)
    events.compact(full=True)

    delivered = stream.rest()

    assert ids(delivered) == list(range(120))
    assert keeps_each_users_order(delivered)


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape != "dynamic"])
def test_a_keyed_stream_rebuilds_the_table_across_rescales_and_a_rollback(catalog, shape):
    table, chance = keyed(catalog, shape), random.Random(shape)
    table.write(random_changes(chance, 50))
    stream = Stream(table, {"maxRowsPerTrigger": 5})
    delivered = stream.next_batch()
    for buckets in (5, 2):
        tasks = [random_changes(chance, 50) for _ in range(2)]
        writer = batch_writer(table, tasks)
        messages = run_write_tasks(writer, tasks)
        table.rescale(buckets)
        writer.commit(messages)
        write_apart(table, random_changes(chance, 50))
    table.rollback(1)
    table.write(random_changes(chance, 20))

    assert replayed(delivered + Stream(table, position=stream.position).rest()) == stored(table)
    assert replayed(delivered + stream.rest()) == stored(table)


@pytest.mark.parametrize("options", [{}, {"maxRowsPerTrigger": 3}])
def test_a_query_passes_over_the_gap_that_a_rollback_leaves(events, options):
    behind, caught_up = Stream(events, options), Stream(events, {**options, "consumer-id": "etl"})
    events.write(rows(0, 10))
    events.write(rows(10, 30))
    caught_up.rest()
    events.rollback(1)
    events.write(rows(30, 40))

    assert ids(behind.rest()) == stored_ids(events) == [*range(10), *range(30, 40)]
    assert ids(caught_up.rest()) == list(range(30, 40))
    assert rows_behind(events) == 0


def test_a_query_that_has_read_part_of_what_was_rolled_back_stops(catalog):
    table = catalog.create_table("t", {"id": int, "user": str})
    table.write(rows(0, 2))
    table.write(rows(2, 10))
    stream = Stream(table, {"maxRowsPerTrigger": 4})
    stream.next_batch()
    table.rollback(1)

    with pytest.raises(OffsetGoneError):
        stream.plan()


def test_a_real_query_survives_changes_to_its_source_lookup_and_sink(spark, catalog, checkpoint):
    columns = {"id": int, "a": str, "c": str, "n": pa.int32()}
    events = catalog.create_table("events", columns, buckets=2, bucket_key="id")
    names = catalog.create_table("names", {"id": int, "name": str}, primary_key="id", buckets=2)
    copy = catalog.create_table("copy", columns, primary_key="id")
    names.write([{"id": 1, "name": "ada"}, {"id": 2, "name": "bo"}])
    events.write({"id": 1, "a": "before", "c": "x", "n": 1})
    writer = spark_source.lookup_join(read_stream(spark, events), names).writeStream.format(FORMAT)
    query = writer.options(checkpointLocation=str(checkpoint), **{"add-columns": True}).start(copy.location)
    try:
        query.processAllAvailable()
        for changed in (events, copy):
            evolve(changed)
        names.rename_column("name", "title")
        for changed in (events, names, copy):
            changed.rescale(3)
        events.write({"id": 2, "b": "after", "n": 2, "d": 7})
        query.processAllAvailable()
    finally:
        query.stop()

    assert copy.read().sort_by("id").to_pylist() == [
        {"id": 1, "b": "before", "n": 1, "name": "ada", "c": None, "d": None},
        {"id": 2, "b": "after", "n": 2, "name": "bo", "c": None, "d": None},
    ]


def test_real_batches_read_a_tag_changes_and_a_system_table(spark, catalog):
    table = keyed(catalog)
    table.write({"id": 1, "n": 1})
    table.create_tag("before")
    table.rename_column("n", "count")
    spark_source.write(spark.sql("SELECT 1 AS id, 2 AS count, 'new' AS note"), table, add_columns=True)

    def read(options):
        return [row.asDict() for row in spark.read.format(FORMAT).load(table.location, **options).collect()]

    assert read({"scan.tag-name": "before"}) == [{"id": 1, "n": 1, "_kind": "+I"}]
    assert read({"changes": "before"}) == table.changes("before").to_pylist()
    assert len(read({"system-table": "schemas"})) == 3


def test_a_frame_from_before_a_float_was_widened_rounds_nothing(spark, catalog):
    table = catalog.create_table("t", {"x": "FLOAT"})
    exact, rounded = (spark.read.format(FORMAT).load(table.location) for _ in range(2))
    table.widen_column("x", float)

    table.write([{"x": 0.5}, {"x": float("nan")}, {"x": None}])
    assert [str(row.x) for row in exact.collect()] == ["0.5", "nan", "None"]
    table.write({"x": 16777217.0})
    with pytest.raises(Exception, match="was widened after `load`"):
        rounded.collect()


def test_a_frame_does_not_read_a_later_table_of_the_same_name(spark, catalog):
    frame = spark.read.format(FORMAT).load(catalog.create_table("t", {"id": int}).location)
    catalog.drop_table("t")
    catalog.create_table("t", {"id": int}).write({"id": 1})

    with pytest.raises(Exception, match="NotFoundError"):
        frame.collect()
