"""Time travel, changes between two points, system tables and overwritten partitions, with no JVM."""

from datetime import UTC, datetime, timedelta

import pytest

from queue_tables import InvalidArgumentError, NotFoundError
from tests.spark_source.driving import (
    batch_reader,
    ids,
    read_batch,
    read_tasks,
    rows,
    run_write_tasks,
    schema_of,
    source,
    stored_ids,
    write_apart,
)
from tests.spark_source.keyed import clean_up, keyed, put, replayed

NOON = datetime(2020, 1, 1, 12, tzinfo=UTC)


def iso(time_ms):
    return datetime.fromtimestamp(time_ms / 1000, UTC).isoformat()


def changes(table, options):
    return sorted(tuple(row.values()) for row in read_batch(table, options))


@pytest.mark.parametrize("primary_key", [None, "id"])
def test_a_batch_travels_by_snapshot_time_watermark_and_tag(catalog, primary_key):
    table = catalog.create_table("t", {"id": int, "at": datetime}, primary_key=primary_key, event_time="at")
    times = write_apart(table, *({"id": hour, "at": NOON + timedelta(hours=hour)} for hour in range(3)))
    table.create_tag("second", snapshot=2)
    half_past = NOON + timedelta(minutes=30)

    for options in [
        {"snapshot": 2},
        {"scan.mode": "from-snapshot", "scan.snapshot-id": 2},
        {"timestamp": iso(times[1])},
        {"scan.timestamp-millis": times[1]},
        {"watermark": half_past.isoformat()},
        {"scan.watermark": int(half_past.timestamp() * 1000)},
        {"scan.mode": "from-snapshot", "scan.tag-name": "second"},
    ]:
        assert ids(read_batch(table, options)) == [0, 1], options
    clean_up(table)
    assert ids(read_batch(table, {"tag": "second"})) == [0, 1]
    with pytest.raises(NotFoundError, match="no tag 'third'"):
        read_batch(table, {"tag": "third"})


def test_the_past_has_the_columns_that_it_had(catalog):
    table = keyed(catalog)
    table.write(put([1], 5))
    table.create_tag("before")
    table.rename_column("n", "count")

    assert read_batch(table, {"tag": "before", "columns": "*"}) == [{"id": 1, "n": 5}]
    assert read_batch(table, {"scan.snapshot-id": 1, "columns": "*"}) == [{"id": 1, "count": 5}]


def test_a_planned_read_of_the_past_survives_an_overwrite_and_expiry(events):
    events.write(rows(0, 5))
    reader = batch_reader(events, {"snapshot": 1})
    tasks = reader.partitions()
    events.write(rows(5, 6), overwrite=True)
    clean_up(events)

    assert ids(read_tasks(reader, tasks)) == list(range(5))


def test_an_append_tables_changes_lie_between_snapshots_times_or_tags(events):
    times = write_apart(events, rows(0, 5), rows(5, 10), rows(10, 15))
    events.create_tag("one", snapshot=1)
    events.create_tag("2030-01-31 12", snapshot=2)

    for options in [
        {"changes": "1,2"},
        {"changes": f"{iso(times[0])}, {iso(times[1])}"},
        {"scan.mode": "incremental", "incremental-between": "1,2"},
        {"incremental-between": "one,2030-01-31 12"},
        {"incremental-between-timestamp": f"{times[0]},{times[1]}"},
    ]:
        assert changes(events, {**options, "columns": "id,_kind"}) == [(n, "+I") for n in range(5, 10)], (
            options
        )
    assert ids(read_batch(events, {"changes": "0", "filter": "id > 12"})) == [13, 14]
    assert read_batch(events, {"changes": "3"}) == []

    events.write(rows(20, 21), overwrite=True)
    assert changes(events, {"changes": "one", "filter": "id in (4, 20)"}) == [
        (4, "user-4", "-D"),
        (20, "user-9", "+I"),
    ]


def test_a_keyed_tables_changes_match_the_engines_and_outlast_expiry_between_tags(catalog):
    table = keyed(catalog)
    table.write(put([1, 2, 3], 1))
    table.create_tag("monday")
    table.write(put([1], 2))
    table.write(put([1, 4], 3) + put([2], None, "-D"))
    table.create_tag("tuesday")
    by_snapshot = batch_reader(table, {"changes": "1,3", "source.split.target-size": "1 b"})
    tasks = by_snapshot.partitions()

    assert read_tasks(by_snapshot, tasks) == table.changes(1, 3).to_pylist()
    table.write(put([5], 1))
    clean_up(table)
    assert changes(table, {"incremental-between": "monday,tuesday"}) == [
        (1, 1, "-U"),
        (1, 3, "+U"),
        (2, 1, "-D"),
        (4, 3, "+I"),
    ]
    assert replayed(read_batch(table, {"changes": "tuesday"})) == {5: 1}
    with pytest.raises(NotFoundError, match="use tags"):
        read_tasks(by_snapshot, tasks)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tag": "a", "snapshot": 1}, "not both"),
        ({"changes": "1", "scan.watermark": 1}, "not both"),
        ({"scan.mode": "incremental"}, "needs the option 'incremental-between'"),
        ({"changes": "1,2,3"}, "`start,end`"),
        ({"changes": "2030-01-01 12:00:00"}, "with a zone"),
        ({"incremental-between-timestamp": "5"}, "`start,end`"),
        ({"scan.watermark": "noon"}, "milliseconds since 1970"),
        ({"changes": "0", "columns": "_offset"}, "no `_bucket` or `_offset`"),
        ({"system-table": "verify"}, "one of snapshots"),
        ({"system-table": "tags", "filter": "id = 1"}, "does not apply to a system table"),
    ],
)
def test_an_option_that_a_batch_cannot_honour_is_refused(events, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        read_batch(events, options)


@pytest.mark.parametrize(
    "name",
    ["snapshots", "files", "offsets", "consumers", "lag", "producers", "tags", "partitions", "schemas"],
)
def test_each_system_table_can_be_read(catalog, name):
    table = catalog.create_table("t", {"id": int, "user": str}, partition_by="user")
    writer = source(table, {"query-id": "q", "batch-id": 0}).writer(schema_of([rows(0, 3)]), False)
    writer.commit(run_write_tasks(writer, [rows(0, 3)]))
    table.create_tag("a")
    table.reset_consumer("billing", "latest")

    assert read_batch(table, {"system-table": name}) == getattr(table, name)().to_pylist() != []


@pytest.mark.parametrize("primary_key", [None, ["user", "id"]])
def test_a_dynamic_overwrite_replaces_only_the_partitions_that_get_rows(catalog, events, primary_key):
    table = catalog.create_table("t", events.schema, partition_by="user", primary_key=primary_key)
    table.write(rows(0, 3))
    dynamic, tasks = {"partitionOverwriteMode": "dynamic"}, [rows(11, 12)]
    writer = source(table, dynamic).writer(schema_of(tasks), True)

    writer.commit(run_write_tasks(writer, [[]]))
    writer.commit(run_write_tasks(writer, tasks))

    assert stored_ids(table) == [1, 2, 11]
    with pytest.raises(InvalidArgumentError, match="no partitions"):
        source(events, dynamic).writer(schema_of(tasks), True)
