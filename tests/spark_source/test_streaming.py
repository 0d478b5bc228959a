"""Streaming queries on a real Spark."""

from datetime import UTC, datetime, timedelta

import pytest
from pyspark.errors import StreamingQueryException
from pyspark.sql import functions

import spark_source
from tests.spark_source.driving import (
    FORMAT,
    data_files,
    drain,
    forget_last_commit,
    ids,
    keeps_each_users_order,
    read_stream,
    rows,
    rows_behind,
    stored_ids,
    wait_until,
)

pytestmark = pytest.mark.xdist_group("spark")

NOON = datetime(2020, 1, 1, 12, tzinfo=UTC)


def counts(table):
    return sorted((row["user"], row["count"]) for row in table.read().to_pylist())


def test_a_restart_midway_leaves_no_gap_no_repeat_and_no_batch_over_the_limit(spark, events, checkpoint):
    events.write(rows(0, 10_000))
    frame = read_stream(spark, events, {"read.stream.maxRowsPerTrigger": 1000, "consumer-id": "etl"})
    batches, interrupted = [], []

    def keep(batch, batch_id):
        records = batch.toArrow().to_pylist()
        if batch_id == 4 and not interrupted:
            interrupted.append(records)
            raise InterruptedError("stopped midway")
        batches.append(records)

    with pytest.raises(StreamingQueryException, match="stopped midway"):
        drain(frame.writeStream.foreachBatch(keep), checkpoint)
    assert rows_behind(events) == 6000
    drain(frame.writeStream.foreachBatch(keep), checkpoint)

    delivered = [row for batch in batches for row in batch]
    assert [len(batch) for batch in batches] == [1000] * 10
    assert batches[4] == interrupted[0]
    assert ids(delivered) == list(range(10_000))
    assert keeps_each_users_order(delivered)
    assert rows_behind(events) == 0


def test_a_replayed_batch_is_stored_once_even_after_expiry_and_a_new_checkpoint_writes_anew(
    spark, catalog, events, checkpoint, tmp_path
):
    copy = catalog.create_table("copy", events.schema)
    for start in range(0, 30, 10):
        events.write(rows(start, start + 10))
    writer = read_stream(spark, events, {"maxRowsPerTrigger": 20}).writeStream.format(FORMAT)
    drain(writer, checkpoint, copy.location)
    copy.write(rows(-1, 0))
    for table in (events, copy):
        table.compact(full=True)
        table.expire_snapshots(retain=1)
    files = data_files(copy)

    forget_last_commit(checkpoint)
    replay = drain(writer, checkpoint, copy.location)

    assert [progress.numInputRows for progress in replay.recentProgress] == [10]
    assert stored_ids(copy) == list(range(-1, 30))
    assert data_files(copy) == files

    drain(read_stream(spark, events).writeStream.format(FORMAT), tmp_path / "new", copy.location)
    assert stored_ids(copy) == sorted([-1, *range(30), *range(30)])


def test_a_running_query_follows_the_table_and_maintains_its_output(spark, catalog, events, checkpoint):
    events.write(rows(0, 5))
    frame = read_stream(spark, events, {"start": "latest", "consumer-id": "etl"})
    query = (
        frame.writeStream.format(FORMAT)
        .options(checkpointLocation=str(checkpoint), **{"table.compaction.min.file-num": 2})
        .queryName("copying")
        .start(f"{catalog.location}/default.db/copy")
    )
    try:
        query.processAllAvailable()
        copy = catalog.table("copy")
        assert copy.snapshots().num_rows == 0  # the empty first batch has made no commit
        for start in (5, 10):
            events.write(rows(start, start + 5))
            wait_until(lambda: query.exception() or rows_behind(events) == 0)
    finally:
        query.stop()

    assert stored_ids(copy) == list(range(5, 15))
    assert copy.files().num_rows == 1
    assert copy.producers()["producer_id"].to_pylist() == [f"spark:{query.id}"]


def test_windows_close_by_the_watermark_and_set_the_outputs_watermark(spark, catalog, checkpoint):
    clicks = catalog.create_table("clicks", {"at": datetime}, buckets=2)
    for minute in range(4):
        clicks.write([{"at": NOON + timedelta(minutes=minute, seconds=second)} for second in (5, 10, 15)])
    per_minute = (
        read_stream(spark, clicks, {"maxRowsPerTrigger": 6})
        .withWatermark("at", "1 second")
        .groupBy(functions.window("at", "1 minute"))
        .count()
        .select("window.start", "count")
    )

    writer = per_minute.writeStream.format(FORMAT).option("event-time", "start")
    drain(writer, checkpoint, f"{catalog.location}/default.db/minutes")

    minutes = catalog.table("minutes")
    assert minutes.read().sort_by("start").to_pylist() == [
        {"start": NOON + timedelta(minutes=minute), "count": 3} for minute in range(3)
    ]
    assert minutes.watermark() == NOON + timedelta(minutes=2)


def test_complete_mode_replaces_the_rows_but_not_unconsumed_ones_unless_forced(
    spark, catalog, events, checkpoint
):
    totals = catalog.create_table("totals", {"user": str, "count": int})
    totals.reset_consumer("report", "earliest")
    writer = (
        read_stream(spark, events).groupBy("user").count().writeStream.format(FORMAT).outputMode("complete")
    )
    events.write([{"user": "ada"}, {"user": "bo"}])
    drain(writer, checkpoint, totals.location)
    events.write({"user": "ada"})

    with pytest.raises(StreamingQueryException, match="'report' have not consumed"):
        drain(writer, checkpoint, totals.location)
    assert counts(totals) == [("ada", 1), ("bo", 1)]

    drain(writer.option("force", True), checkpoint, totals.location)
    assert counts(totals) == [("ada", 2), ("bo", 1)]


def test_foreach_batch_appends_and_upserts_each_update_once(spark, catalog, events, checkpoint):
    updates = catalog.create_table("updates", {"user": str, "count": int})
    totals = catalog.create_table(
        "totals", updates.schema, primary_key="user", options={"changelog-producer": "lookup"}
    )
    append = spark_source.foreach_batch(updates, lambda batch: batch.where("user != 'bot'"))
    upsert = spark_source.foreach_batch(totals)

    def write(batch, batch_id):
        append(batch.persist(), batch_id)
        upsert(batch, batch_id)
        batch.unpersist()

    writer = (
        read_stream(spark, events)
        .groupBy("user")
        .count()
        .writeStream.outputMode("update")
        .foreachBatch(write)
    )
    events.write([{"user": "ada"}, {"user": "bo"}, {"user": "bot"}])
    drain(writer, checkpoint)

    forget_last_commit(checkpoint)
    events.write({"user": "ada"})
    drain(writer, checkpoint)

    assert counts(updates) == [("ada", 1), ("ada", 2), ("bo", 1)]
    assert [tuple(row.values()) for row in totals.changes(0).to_pylist()] == [
        ("ada", 1, "+I"),
        ("bo", 1, "+I"),
        ("bot", 1, "+I"),
        ("ada", 1, "-U"),
        ("ada", 2, "+U"),
    ]


def test_a_second_write_of_one_batch_to_one_table_is_refused_and_not_dropped(
    spark, catalog, events, checkpoint
):
    write = spark_source.foreach_batch(catalog.create_table("copy", events.schema))
    events.write(rows(0, 2))

    def twice(batch, batch_id):
        write(batch.where("id = 0"), batch_id)
        write(batch.where("id = 1"), batch_id)

    with pytest.raises(StreamingQueryException, match="would pass for a replay"):
        drain(read_stream(spark, events).writeStream.foreachBatch(twice), checkpoint)
