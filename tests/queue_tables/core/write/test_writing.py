import pickle
from collections import Counter
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path

import polars
import pyarrow as pa
import pytest

from queue_tables import InvalidArgumentError, InvalidRecordError, UnconsumedRowsError
from tests.queue_tables.harness import (
    WRITE_ONLY,
    another_handle,
    consumed,
    data_files,
    deciding_file,
    file_ranges,
    numbers,
    snapshot_ids,
    write_each,
)

EXTREMES = {
    **{
        pa.type_for_alias(f"int{bits}"): [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1] for bits in (8, 16, 32, 64)
    },
    pa.float32(): [-0.5, float("inf")],
    pa.float64(): [5e-324, float("-inf")],
    pa.decimal128(5, 2): [Decimal("-999.99"), Decimal("0.01")],
    pa.decimal128(18, 0): [Decimal(1 - 10**18), Decimal(0)],
    pa.decimal128(38, 10): [Decimal("-" + "9" * 28 + "." + "9" * 10), Decimal(1)],
    pa.bool_(): [False, True],
    pa.string(): ["", "\0é😀" * 20],
    pa.binary(): [b"", b"\xff" * 40],
    pa.date32(): [date.min, date.max],
    pa.time32("ms"): [time.min, time(23, 59, 59, 999_000)],
    pa.timestamp("ms"): [datetime(1969, 12, 31, 23, 59, 59, 999_000), datetime(2262, 5, 1)],
    pa.timestamp("us"): [datetime.min, datetime.max],
    pa.timestamp("us", "UTC"): [datetime(1, 1, 2, tzinfo=UTC), datetime(2024, 2, 29, 1, 2, 3, 4, tzinfo=UTC)],
    pa.list_(pa.int64()): [[], [1, None]],
    pa.map_(pa.string(), pa.list_(pa.string())): [[], [("a", None), ("b", ["c", None])]],
    pa.struct({"x": pa.int32(), "in": pa.struct({"y": pa.string()})}): [
        {"x": None, "in": None},
        {"x": 1, "in": {"y": "z"}},
    ],
}


@pytest.mark.parametrize("kind", EXTREMES, ids=str)
def test_every_type_comes_back_as_it_was_written_also_after_a_merge(catalog, kind):
    table = catalog.create_table("t", pa.schema({"value": kind}))
    values = [*EXTREMES[kind], None]
    table.write([{"value": value} for value in values])
    table.write(pa.table({"value": pa.array(values, kind)}))

    assert table.read()["value"].to_pylist() == 2 * values
    assert table.compact(full=True) == 2
    assert another_handle(table).read()["value"].to_pylist() == 2 * values
    assert table.read().schema == table.schema
    table.verify()


def test_dicts_frames_and_streams_are_each_one_commit(table):
    batch = pa.record_batch({"n": [4, 5]})
    sources = [{"n": 1}, iter([{"n": 2}]), polars.DataFrame({"n": [3]}), pa.table(batch).to_reader()]

    assert [table.write(source) for source in sources] == [1, 2, 3, 4]
    assert table.write([]) is None
    assert numbers(table) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("row", "field"), [({"n": 1.5}, "n"), ({"n": 2**63}, "n"), ({"n": 1, "m": 2}, "m")])
def test_one_bad_row_stores_nothing(table, row, field):
    with pytest.raises(InvalidRecordError) as caught:
        table.write([{"n": 0}, row])

    assert (caught.value.field, caught.value.row) == (field, 1)
    assert data_files(table) == snapshot_ids(table) == []


def test_an_append_table_takes_only_inserts(table):
    with pytest.raises(InvalidRecordError, match="only inserts"):
        table.write([{"n": 1}], kind="-D")


async def test_a_key_keeps_to_one_bucket_and_its_rows_keep_their_order(catalog):
    table = catalog.create_table("t", {"n": int, "user": str}, buckets=4, bucket_key="user")
    for start in range(0, 200, 25):
        table.write({"n": n, "user": f"user {n % 20}" if n % 20 else None} for n in range(start, start + 25))

    records = await consumed(table)
    for user in range(20):
        own = [(bucket, n) for bucket, _, n in records if n % 20 == user]
        assert own == [(own[0][0], n) for n in range(user, 200, 20)]
    for bucket in range(4):
        offsets = [offset for one, offset, _ in records if one == bucket]
        assert offsets == list(range(max(1, len(offsets))))
    with pytest.raises(InvalidArgumentError, match="bucket key decides"):
        table.write([{"n": 0}], bucket=1)


async def test_keyless_rows_are_spread_evenly_or_go_where_they_are_sent(catalog):
    table = catalog.create_table("t", {"n": int}, buckets=4)
    write_each(table, range(8))
    table.write({"n": n} for n in range(40))
    table.write([{"n": 99}], bucket=2)

    records = await consumed(table)
    assert Counter(bucket for bucket, *_ in records) == {0: 12, 1: 12, 2: 13, 3: 12}
    assert (2, 12, 99) in records
    assert (table.read().column_names, table.bucket_key) == (["n"], ())
    with pytest.raises(InvalidArgumentError, match="from 0 to 3"):
        table.write([{"n": 0}], bucket=4)


def test_a_topic_routes_keys_as_kafka_does_and_stamps_the_time(catalog):
    topic = catalog.create_topic("t", buckets=7)
    topic.write([{"key": b"foobar", "value": b"v", "headers": [{"key": "h", "value": b"1"}]}])

    murmur2_of_foobar = -790332482
    assert topic.files()["bucket"].to_pylist() == [(murmur2_of_foobar & 0x7FFFFFFF) % 7]
    assert topic.read().column_names == ["key", "value", "headers", "timestamp"]
    assert topic.read()["timestamp"].null_count == 0


def test_each_partition_counts_its_own_offsets_whatever_its_value(catalog, tmp_path):
    table = catalog.create_table("t", {"n": int, "place": str}, partition_by="place", options=WRITE_ONLY)
    places = ["a", "../../../up", "a/b=c", "%2F", "é 😀", "", " ", None, "__DEFAULT_PARTITION__"]
    for n in range(3):
        table.write([{"n": n, "place": place} for place in places])
    table.compact(full=True)
    table.expire_snapshots(retain=1)
    table.remove_orphans(0)

    rows = another_handle(table).read().to_pylist()
    assert all([row["n"] for row in rows if row["place"] == place] == [0, 1, 2] for place in places)
    assert file_ranges(table) == [(0, 3)] * len(places)
    assert {path.parents[2] for path in tmp_path.rglob("data-*")} == {Path(table.location)}
    table.verify()


async def test_overwrite_waits_for_consumers_and_offsets_go_on(table):
    write_each(table, range(3))
    table.reset_consumer("slow", "earliest")
    before = data_files(table)

    with pytest.raises(UnconsumedRowsError, match="slow"):
        table.write([{"n": 9}], overwrite=True)
    assert (numbers(table), data_files(table)) == ([0, 1, 2], before)

    await consumed(table, "slow")
    table.write([{"n": 9}], overwrite=True)
    assert (numbers(table), numbers(table, snapshot=3)) == ([9], [0, 1, 2])
    assert await consumed(table, "slow") == [(0, 3, 9)]


def test_overwrite_sees_rows_that_arrive_while_it_commits(any_table, disk):
    table = any_table
    table.write([{"n": 0}])
    table.reset_consumer("prompt", "latest")
    disk.once("before link", deciding_file(table, 2), lambda: another_handle(table).write([{"n": 1}]))

    with pytest.raises(UnconsumedRowsError) as caught:
        table.write([], overwrite=True)
    assert pickle.loads(pickle.dumps(caught.value)).consumer_ids == ["prompt"]
    assert numbers(table) == [0, 1]


def test_a_topic_takes_headers_as_pairs_as_kafkas_clients_give_them(catalog):
    topic = catalog.create_topic("events")

    topic.write({"value": b"v", "headers": [("a", b"1"), ["a", None], {"key": "b", "value": b"2"}]})

    assert [tuple(header.values()) for header in topic.read()["headers"][0].as_py()] == [
        ("a", b"1"),
        ("a", None),
        ("b", b"2"),
    ]
    with pytest.raises(InvalidRecordError, match=r"headers\[0\]"):
        topic.write({"headers": [("a", b"1", b"2")]})
