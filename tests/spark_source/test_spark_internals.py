"""What we use of Spark beyond its documented interface. A failure here means that an upgrade has changed it."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from pyspark import TaskContext
from pyspark.sql.pandas import types as pandas_types

import spark_source
from queue_tables import InvalidArgumentError, UnsupportedFeatureError
from spark_source._executors import run_tasks, settle_worker
from spark_source._spark_internals import arrow_schema, batch_of_task, running_query_id, running_run_id
from spark_source._types import spark_schema
from tests.interop.samples import EVERY_TYPE
from tests.spark_source.driving import FORMAT, drain, read_batch, read_stream, rows, stored_ids

pytestmark = pytest.mark.xdist_group("spark")


def test_our_arrow_schema_is_the_one_that_a_session_gives(spark):
    schema = spark_schema(pa.field(name, kind) for name, (kind, _) in EVERY_TYPE.items())

    assert arrow_schema(schema).types == spark.createDataFrame([], schema).toArrow().schema.types


def test_a_pyspark_that_converts_types_in_another_way_is_named(events, monkeypatch):
    monkeypatch.setattr(pandas_types, "to_arrow_schema", lambda schema: None)
    with pytest.raises(UnsupportedFeatureError, match="Upgrade queue_tables"):
        read_batch(events)

    monkeypatch.setitem(sys.modules, pandas_types.__name__, None)
    with pytest.raises(UnsupportedFeatureError, match="Upgrade queue_tables"):
        read_batch(events)


def test_a_query_tells_its_ids_to_foreach_batch_and_to_its_tasks(spark, events, checkpoint):
    told = []

    def note(frame, _):
        session = frame.sparkSession
        in_tasks = run_tasks(session, lambda _: batch_of_task(TaskContext.get()), [None])
        told.append((running_query_id(session), running_run_id(session), *in_tasks))

    events.write(rows(0, 1))
    query = drain(read_stream(spark, events).writeStream.foreachBatch(note), checkpoint)

    assert told == [(str(query.id), str(query.runId), (str(query.id), 0))]


def test_another_thread_gets_the_session_unchanged_and_can_start_a_query(spark, catalog, events, checkpoint):
    def copy():
        same = spark_source.session()
        drain(read_stream(same, events).writeStream.format(FORMAT), checkpoint, target.location)
        return same

    target, setting = catalog.create_table("copy", events.schema), "spark.sql.timeType.enabled"
    events.write(rows(0, 3))
    spark.conf.set(setting, False)
    try:
        with ThreadPoolExecutor() as pool:
            assert pool.submit(copy).result() is spark
        assert spark.conf.get(setting) == "false"
    finally:
        spark.conf.set(setting, True)
    assert stored_ids(target) == [0, 1, 2]


def test_ids_that_spark_does_not_tell_are_asked_of_the_user(spark):
    with pytest.raises(InvalidArgumentError, match="Pass `query_id`"):
        running_query_id(spark)
    with pytest.raises(UnsupportedFeatureError, match="with a `query_id`"):
        batch_of_task(None)


def test_only_sparks_workers_keep_their_imports_from_garbage_collection(spark):
    before = gc.get_freeze_count()
    settle_worker()

    (in_a_worker,) = run_tasks(spark, lambda _: gc.get_freeze_count(), [None])

    assert gc.get_freeze_count() <= before
    assert in_a_worker > 10_000
