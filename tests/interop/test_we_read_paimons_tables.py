"""We read and tail what Paimon writes, and refuse by name what we cannot honour."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from consumers import Consumer
from queue_tables.errors import UnsupportedFeatureError
from tests.interop.observing import by_bucket, data_files, take
from tests.interop.samples import EVENT, EVERY_TYPE, PARTITION_VALUES, column_of, events, exactly, rows_of

pytestmark = pytest.mark.xdist_group("java")

BY_ID = {"bucket": "3", "bucket-key": "id"}


@pytest.mark.parametrize("type_name", EVERY_TYPE)
def test_we_read_every_type_as_java_wrote_it(java, catalog, foreign_location, type_name):
    schema, rows = column_of(*EVERY_TYPE[type_name])
    java.create_table(foreign_location, schema, options=BY_ID)
    java.write(foreign_location, rows)

    data = catalog.table("foreign").read()

    assert data.schema == schema
    assert exactly(rows_of(data)) == exactly(rows)


@pytest.mark.parametrize("type_name", PARTITION_VALUES)
def test_we_find_every_partition_that_java_wrote(java, catalog, foreign_location, type_name):
    schema, rows = column_of(*PARTITION_VALUES[type_name])
    java.create_table(foreign_location, schema, partition_by=["value"], options=BY_ID)
    java.write(foreign_location, rows)

    assert exactly(rows_of(catalog.table("foreign").read())) == exactly(rows)


def test_our_filters_lose_no_row_to_javas_buckets_or_truncated_statistics(java, catalog, foreign_location):
    schema, rows = column_of(*EVERY_TYPE["string"])
    java.create_table(foreign_location, schema, options={"bucket": "4", "bucket-key": "value"})
    java.write(foreign_location, rows)
    table = catalog.table("foreign")

    for row in rows[:-1]:
        assert rows_of(table.read(filter=pc.field("value") == row["value"])) == [row]


def test_we_follow_columns_that_java_added_renamed_and_dropped(java, catalog, foreign_location):
    java.create_table(foreign_location, {"id": "BIGINT", "name": "STRING", "note": "STRING"}, options=BY_ID)
    java.write(foreign_location, [{"id": 1, "name": "ada", "note": "dropped"}])
    java.rename_column(foreign_location, "name", "user")
    java.drop_column(foreign_location, "note")
    java.write(foreign_location, [{"id": 2, "user": "bob"}])
    java.add_column(foreign_location, "note", "INT")
    java.add_column(foreign_location, "name", "STRING")
    java.write(foreign_location, [{"id": 3, "user": "cy", "note": 7, "name": "new"}])

    assert rows_of(catalog.table("foreign").read().sort_by("id")) == [
        {"id": 1, "user": "ada", "note": None, "name": None},
        {"id": 2, "user": "bob", "note": None, "name": None},
        {"id": 3, "user": "cy", "note": 7, "name": "new"},
    ]


async def test_we_tail_with_dense_offsets_while_java_writes_and_compacts(java, catalog, foreign_location):
    java.create_table(foreign_location, EVENT, options=BY_ID)
    records = []

    async with Consumer(catalog.table("foreign"), consumer_id="tail") as consumer:
        for start in range(0, 120, 10):
            java.write(foreign_location, events(start, start + 10))
            if start % 40 == 30:
                java.compact(foreign_location)
            records += await take(consumer, 10)
        assert len(await consumer.poll(timeout=0.1)) == 0

    assert by_bucket(records) == java.read_buckets(foreign_location)


async def test_offsets_outlive_javas_compaction_and_expiry(java, catalog, foreign_location):
    java.create_table(foreign_location, EVENT, options={"bucket": "1", "bucket-key": "id"})
    for start in range(0, 60, 10):
        java.write(foreign_location, events(start, start + 10))
    java.compact(foreign_location)
    java.expire_snapshots(foreign_location, retain=1)
    table = catalog.table("foreign")
    assert len(data_files(table)) < 6

    async with Consumer(table) as consumer:
        assert by_bucket(await take(consumer, 60)) == {0: events(0, 60)}
        await consumer.seek(bucket=0, offset=42)
        assert [record.value for record in await take(consumer, 18)] == events(42, 60)


async def test_offsets_stay_dense_when_java_and_we_take_turns_to_write(java, catalog, foreign_location):
    java.create_table(foreign_location, EVENT, options=BY_ID)
    table = catalog.table("foreign")

    for start in range(0, 60, 20):
        java.write(foreign_location, events(start, start + 10))
        table.write(events(start + 10, start + 20))

    async with Consumer(table) as consumer:
        assert by_bucket(await take(consumer, 60)) == java.read_buckets(foreign_location)


@pytest.mark.parametrize("options", [{}, BY_ID], ids=["unbucketed", "bucketed"])
@pytest.mark.parametrize("writer", ["pypaimon", "paimon_rust"])
async def test_a_table_without_dense_offsets_is_read_but_not_consumed(
    request, catalog, foreign_location, writer, options
):
    for start in (0, 20):
        data = pa.Table.from_pylist(events(start, start + 20), EVENT)
        request.getfixturevalue(writer).write(foreign_location, data, options=options)
    table = catalog.table("foreign")

    assert exactly(rows_of(table.read())) == exactly(events(0, 40))
    with pytest.raises(UnsupportedFeatureError):
        async with Consumer(table) as consumer:
            await take(consumer, 40)


@pytest.mark.parametrize(
    ("declaration", "feature"),
    [
        ({"options": {"deletion-vectors.enabled": "true"}}, "deletion-vectors"),
        ({"options": {"file.format": "orc"}}, "orc"),
        ({"options": {"file.format": "avro"}}, "avro"),
    ],
    ids=["deletion vectors without a key", "orc", "avro"],
)
def test_a_feature_that_we_lack_is_refused_by_name(java, catalog, foreign_location, declaration, feature):
    java.create_table(foreign_location, EVENT, **declaration)
    java.write(foreign_location, events(0, 3))

    with pytest.raises(UnsupportedFeatureError, match=rf"(?i)\b{feature}s?\b"):
        catalog.table("foreign").read()
