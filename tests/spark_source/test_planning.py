"""What each batch covers. These call the source as Spark does, but need no JVM."""

import json
from datetime import UTC, datetime

import pyarrow as pa
import pytest

from consumers import Consumer
from queue_tables import InvalidArgumentError, OffsetGoneError, UnsupportedFeatureError
from queue_tables.runtime import Runtime
from tests.spark_source.driving import (
    Stream,
    batch_reader,
    data_files,
    ids,
    keeps_each_users_order,
    read_batch,
    read_tasks,
    rows,
    rows_behind,
    write_apart,
)


def test_a_stream_starts_at_the_earliest_the_latest_a_snapshot_or_a_time(events):
    after_first = write_apart(events, rows(0, 5), rows(5, 10), rows(10, 15))[0] + 1
    starts = [
        ({}, 0),
        ({"scan.mode": "latest-full"}, 0),
        ({"start": "latest"}, 15),
        ({"scan.mode": "latest"}, 15),
        ({"start": 3}, 10),
        ({"scan.mode": "from-snapshot", "scan.snapshot-id": 2}, 5),
        ({"scan.timestamp-millis": after_first}, 5),
        ({"start": datetime.fromtimestamp(after_first / 1000, UTC).isoformat()}, 5),
    ]
    for options, first in starts:
        assert ids(Stream(events, options).rest()) == list(range(first, 15)), options


def test_a_first_batch_that_started_at_the_latest_is_replayed_from_where_it_began(events):
    events.write(rows(0, 5))
    logged = Stream(events, {"start": "latest"}).plan()
    events.write(rows(5, 10))

    restarted = Stream(events, {"start": "latest"}, position=logged)

    assert restarted.read(restarted.reader.initialOffset(), logged) == []
    assert ids(restarted.rest()) == list(range(5, 10))


def test_a_replayed_batch_has_the_same_rows_after_merging_and_expiry(events):
    for start in range(0, 100, 10):
        events.write(rows(start, start + 10))
    stream = Stream(events, {"maxRowsPerTrigger": 37, "columns": "*,_bucket,_offset"})
    stream.next_batch()
    start, first_time = stream.position, stream.next_batch()
    planned_before, small_files = stream.reader.partitions(start, stream.position), data_files(events)

    events.write(rows(100, 110))
    events.compact(full=True)
    events.expire_snapshots(retain=1)

    assert not small_files & data_files(events)
    assert stream.read(start, stream.position) == first_time
    assert read_tasks(stream.reader, planned_before) == first_time


def test_after_300_consumed_files_are_merged_the_next_batch_is_the_one_new_row(catalog):
    table = catalog.create_table("t", {"id": int, "user": str}, options={"write-only": True})
    for number in range(300):
        table.write(rows(number, number + 1))
    stream = Stream(table, {"maxRowsPerTrigger": 10})
    assert len(stream.batches()) == 30

    assert table.compact(full=True) == 300
    assert stream.next_batch() is None
    table.write(rows(300, 301))

    assert stream.batches() == [rows(300, 301)]


@pytest.mark.parametrize("limit", [1, 3, 64])
def test_a_row_limit_cuts_at_exact_rows_and_keeps_each_buckets_order(events, limit):
    write_apart(events, rows(0, 50), rows(50, 51), rows(51, 130))

    batches = Stream(events, {"read.stream.maxRowsPerTrigger": limit}).batches()

    delivered = [row for batch in batches for row in batch]
    assert {len(batch) for batch in batches[:-1]} == {limit}
    assert ids(delivered) == list(range(130))
    assert keeps_each_users_order(delivered)


def test_limits_on_files_and_bytes_hold_and_always_let_a_row_through(catalog):
    table = catalog.create_table("t", {"id": int, "user": str}, options={"write-only": True})
    write_apart(table, *(rows(start, start + 4) for start in range(0, 20, 4)))
    largest_file = max(path.stat().st_size for path in data_files(table))

    def sizes(options):
        return [len(batch) for batch in Stream(table, options).batches()]

    assert sizes({"read.stream.maxFilesPerTrigger": 2}) == [8, 8, 4]
    assert sizes({"read.stream.maxBytesPerTrigger": 2 * largest_file + 1}) == [8, 8, 4]
    assert sizes({"maxBytesPerTrigger": "1 b"}) == [1] * 20
    assert sizes({"maxFilesPerTrigger": 1, "maxRowsPerTrigger": 3}) == [3, 1] * 5


def test_a_limit_takes_rows_in_commit_order_even_from_merged_partitions(catalog):
    table = catalog.create_table("t", {"id": int, "region": str}, partition_by="region")
    regions = "bbaabbccca"
    write_apart(table, *([{"id": number, "region": region}] for number, region in enumerate(regions)))
    table.compact(full=True)
    table.expire_snapshots(retain=1)

    batches = Stream(table, {"maxRowsPerTrigger": 3}).batches()

    assert [ids(batch) for batch in batches] == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]


def test_available_now_ends_at_what_was_there_when_it_began(events):
    events.write(rows(0, 10))
    stream = Stream(events, {"maxRowsPerTrigger": 4})
    stream.reader.prepareForTriggerAvailableNow()
    events.write(rows(10, 20))

    assert ids(stream.rest()) == list(range(10))
    assert ids(Stream(events, position=stream.position).rest()) == list(range(10, 20))


def test_planning_opens_no_data_file_and_packs_small_files_into_one_task(events):
    for start in range(0, 200, 20):
        events.write(rows(start, start + 20))
    for path in data_files(events):
        path.unlink()
    stream = Stream(events, {"maxRowsPerTrigger": 190})

    assert len(stream.reader.partitions(stream.position, stream.plan())) == 1
    assert len(batch_reader(events).partitions()) == 1


def test_a_large_backlog_in_one_file_is_spread_over_tasks_in_order(catalog):
    table = catalog.create_table("t", {"id": int})
    table.write(pa.table({"id": pa.arange(0, 2_000_000)}))
    stream = Stream(table)

    tasks = stream.reader.partitions(stream.position, stream.plan())

    assert len(tasks) >= 3
    read = pa.Table.from_batches(batch for task in tasks for batch in stream.reader.read(task))
    assert read.equals(table.read())
    assert len(batch_reader(table, {"source.split.target-size": "1 mb"}).partitions()) > 30


def test_offsets_stay_true_under_a_filter_that_skips_files(catalog):
    table = catalog.create_table("t", {"id": int, "user": str})
    table.write(rows(0, 10))
    (ruled_out,) = data_files(table)
    table.write(rows(10, 20))
    ruled_out.unlink()
    options = {"columns": "_offset, _kind, _bucket", "filter": "id in (12, 17)"}
    expected = [{"_offset": offset, "_kind": "+I", "_bucket": 0} for offset in (12, 17)]

    assert Stream(table, options).rest() == expected
    assert read_batch(table, options) == expected


def test_rows_removed_before_they_were_read_stop_the_query(events):
    events.write(rows(0, 10))
    stream = Stream(events)
    stream.rest()
    events.write(rows(10, 20))
    events.write(rows(20, 30), overwrite=True)

    with pytest.raises(OffsetGoneError):
        stream.plan()


def test_a_checkpoint_that_does_not_describe_the_table_is_refused(catalog):
    table = catalog.create_table("t", {"id": int, "user": str})
    table.write(rows(0, 3))
    position = Stream(table).plan()

    with pytest.raises(UnsupportedFeatureError, match="Upgrade"):
        Stream(table, position={**position, "version": 2}).plan()
    with pytest.raises(InvalidArgumentError, match="past the end"):
        Stream(table, position={**position, "offsets": {"0": 4}}).plan()
    with pytest.raises(InvalidArgumentError, match="another source"):
        Stream(table, position={"logOffset": 3}).plan()
    catalog.drop_table("t")
    with pytest.raises(InvalidArgumentError, match="created again"):
        Stream(catalog.create_table("t", {"id": int, "user": str}), position=position).plan()


def test_a_consumer_id_pins_what_the_query_has_not_finished(events):
    stream = Stream(events, {"consumer-id": "etl"})
    stream.next_batch()
    for start in range(0, 30, 10):
        events.write(rows(start, start + 10))
    stream.next_batch()

    assert events.expire_snapshots(retain=1) == 0
    assert rows_behind(events) == 30
    assert stream.next_batch() is None
    assert rows_behind(events) == 0
    assert events.expire_snapshots(retain=1) == 2


async def test_a_query_with_no_checkpoint_and_then_a_consumer_carry_on_from_the_consumer_id(events):
    events.write(rows(0, 10))
    Stream(events, {"consumer-id": "etl"}).rest()
    events.write(rows(10, 20))
    assert ids(Stream(events, {"consumer-id": "etl"}).rest()) == list(range(10, 20))
    events.write(rows(20, 21))

    async with Consumer(events, consumer_id="etl") as consumer:
        assert (await anext(aiter(consumer))).value["id"] == 20


def test_with_commit_only_the_consumer_id_waits_for_sparks_commit(events):
    events.write(rows(0, 10))
    stream = Stream(events, {"consumer-id": "etl", "consumer.commit-only": "true"})
    stream.rest()
    assert rows_behind(events) == 10

    stream.reader.commit(json.loads(json.dumps(stream.position)))

    assert rows_behind(events) == 0


def test_an_idle_query_keeps_its_consumer_id_from_expiring(catalog, monkeypatch):
    table = catalog.create_table("t", {"id": int}, options={"consumer.expiration-time": "1 h"})
    table.write({"id": 1})
    idle = Stream(table, {"consumer-id": "idle"})
    idle.rest()
    Stream(table, {"consumer-id": "stopped"}).rest()
    began_ms = Runtime().now_ms()

    for minutes in (40, 80):
        monkeypatch.setattr(Runtime, "now_ms", lambda _, minutes=minutes: began_ms + minutes * 60_000)
        assert idle.next_batch() is None
        table.maintain()

    assert table.consumers()["consumer_id"].to_pylist() == ["idle"]
