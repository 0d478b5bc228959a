"""Primary-key tables on a real Spark."""

import sys

import pytest

import spark_source
from queue_tables import InvalidArgumentError, MissingDependencyError
from spark_source import _writing
from tests.spark_source.driving import FORMAT, drain, forget_last_commit, read_stream
from tests.spark_source.keyed import clean_up, keyed, numbered_by_the_commit, put, stored

pytestmark = pytest.mark.xdist_group("spark")


def test_a_stream_copies_state_and_changes_once_even_if_its_last_batch_is_replayed_after_expiry(
    spark, catalog, checkpoint
):
    table = keyed(catalog)
    sums = {"table.merge-engine": "aggregation", "table.fields.n.aggregate-function": "sum"}
    changes = read_stream(spark, table, {"consumer-id": "etl", "maxRowsPerTrigger": 12})
    writer = changes.selectExpr("id % 2 AS id", "n", "_kind").writeStream.format(FORMAT)
    writer = writer.options(**sums, **{"primary-key": "id"})
    table.write(put(range(20), 1))
    drain(writer, checkpoint, f"{catalog.location}/default.db/sums")
    table.write(put([0, 2], 5) + put([1], None, "-D"))
    drain(writer, checkpoint, catalog.table("sums").location)

    clean_up(table)
    forget_last_commit(checkpoint)
    replay = drain(writer, checkpoint, catalog.table("sums").location)

    assert [progress.numInputRows for progress in replay.recentProgress] == [5]
    assert stored(catalog.table("sums")) == {0: 18, 1: 9}


@pytest.mark.parametrize(("way", "shape"), [("format", "none"), ("function", "lookup")])
def test_executors_number_the_rows_and_the_last_row_of_a_key_wins(spark, catalog, monkeypatch, way, shape):
    table = keyed(catalog, shape, {"write-only": True})
    table.write(put([0, 1], -1))
    frame = spark.range(0, 3000, numPartitions=3).selectExpr(
        "id % 100 AS id", "id AS n", "IF(id = 2901, '-D', '+I') AS _kind"
    )
    monkeypatch.setattr(_writing, "ROWS_WORTH_A_JOB", 1)
    on_the_driver = numbered_by_the_commit(monkeypatch)

    if way == "format":
        frame.write.format(FORMAT).mode("append").save(table.location)
        assert table.files().num_rows > 3 * table.buckets  # each task's files are committed as they are
    else:
        spark_source.write(frame, table)
        assert on_the_driver == []
        assert table.changes(1).num_rows == 101

    read = spark.read.format(FORMAT).load(table.location).collect()
    assert {row.id: row.n for row in read} == {key: 2900 + key for key in range(100) if key != 1}
    assert table.snapshots().num_rows == 2
    table.verify()


def test_a_full_compaction_job_makes_one_commit_with_its_changelog(spark, catalog):
    table = keyed(catalog, "full-compaction", {"write-only": True})
    table.write(put(range(30), 1))
    table.write(put(range(20), 2) + put([29], None, "-D"))
    before = stored(table)

    assert spark_source.compact(spark, table, full=True) == 6

    assert table.snapshots()["kind"].to_pylist() == ["APPEND", "APPEND", "COMPACT"]
    assert (stored(table), table.files().num_rows, table.changes(2).num_rows) == (before, 3, 29)
    table.verify()


def test_a_lookup_join_gives_each_bucket_to_one_task(spark, catalog):
    table = keyed(catalog)
    table.write([{"id": key, "n": 10 * key} for key in range(30)])
    buckets = dict(spark.read.format(FORMAT).load(table.location, columns="id,_bucket").collect())
    frame = spark.range(0, 90, numPartitions=3).selectExpr(
        "id AS `the.row`", "int(nullif(id % 40, 5)) AS key"
    )

    rows = (
        spark_source.lookup_join(frame, table, "key")
        .selectExpr("*", "spark_partition_id() AS task")
        .collect()
    )

    assert sorted((row[0], row.n) for row in rows) == [
        (row, 10 * (row % 40) if row % 40 < 30 and row % 40 != 5 else None) for row in range(90)
    ]
    pairs = {(buckets[row.key], row.task) for row in rows if row.n is not None}
    assert (len(pairs), {task for _, task in pairs}) == (table.buckets, {0, 1})


def test_a_lookup_join_follows_new_commits(spark, catalog):
    table = catalog.create_table("t", {"id": int, "n": int}, primary_key="id")
    joined = spark_source.lookup_join(spark.range(3), table, how="inner")
    table.write(put([1], 7))

    assert [tuple(row) for row in joined.collect()] == [(1, 7)]


def test_without_pandas_a_job_says_how_to_get_it(spark, catalog, monkeypatch):
    table = keyed(catalog)
    monkeypatch.setitem(sys.modules, "pandas", None)

    with pytest.raises(MissingDependencyError, match=r"pip install 'queue-tables\[spark\]'"):
        spark_source.write(spark.range(3), table)


def test_a_lookup_join_that_cannot_work_is_refused_before_any_task(spark, catalog, events):
    table, frame = keyed(catalog), spark.range(1).selectExpr("id", "string(id) AS text", "id AS n")

    for arguments, message in [
        ((events,), "needs a primary key"),
        ((table,), "Both sides have n"),
        ((table, "missing"), "names 'missing'"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            spark_source.lookup_join(frame, *arguments)
    with pytest.raises(InvalidArgumentError, match="Cast it first"):
        spark_source.lookup_join(frame.drop("n"), table, "text")


def test_executors_leave_out_the_rows_that_paimons_deletion_vectors_mark(spark, catalog, current_java):
    location = f"{catalog.location}/default.db/t"
    options = {"bucket": "1", "deletion-vectors.enabled": "true", "deletion-vectors.bitmap64": "true"}
    current_java.create_table(location, {"id": "INT", "n": "INT"}, primary_key=["id"], options=options)
    current_java.write(location, put(range(3000), 1))
    current_java.write(location, put([1], 2) + put([2], None, "-D"))

    rows = spark.read.format(FORMAT).load(location, columns="id,n").orderBy("id").collect()

    assert len(rows) == 2999
    assert [row.asDict() for row in rows] == sorted(current_java.read(location), key=lambda row: row["id"])
