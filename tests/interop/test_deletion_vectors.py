"""Java's primary-key tables with deletion vectors give us the rows that they give Java."""

import json
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from consumers import Consumer
from queue_tables import Catalog, CorruptFileError, UnsupportedFeatureError, VerificationError
from tests.interop.observing import take
from tests.queue_cli.running import Qtab
from tests.queue_tables.keyed.helpers import LOOKUP, SUM, dicts
from tests.spark_source.driving import Stream, read_batch

pytestmark = pytest.mark.xdist_group("java")

KEYS = 3000
# Paimon rewrites a file that is not much larger than the new ones, and then needs no vector.
VECTORS = {
    "deletion-vectors.enabled": "true",
    "bucket": "2",
    "parquet.block.size": "4096",
    "parquet.page.size": "1024",
}
WIDE = {"deletion-vectors.bitmap64": "true"}
SHAPES = {
    "32 bits": {},
    "64 bits": WIDE,
    "lookup": WIDE | LOOKUP,
    "dynamic buckets": {"bucket": "-1", "changelog-producer": "input"},
    "thin files": {"data-file.thin-mode": "true"},
}


def create(java, location, options):
    columns = {"id": "BIGINT", "v": "BIGINT", "text": "STRING"}
    java.create_table(location, columns, primary_key=["id"], options=VECTORS | options)
    java.write(location, [{"id": key, "v": 1, "text": str(hash((key, 1)))} for key in range(KEYS)])


def change(java, location, updated, deleted, value):
    deletes = [{"id": key, "_kind": "-D"} for key in deleted]
    java.write(location, [*({"id": key, "v": value} for key in updated), *deletes])


def in_order(rows):
    return sorted(rows, key=lambda row: row["id"])


def replayed(changes):
    last = {change["id"]: change for change in changes}.values()
    return in_order(
        {name: one[name] for name in ("id", "v", "text")} for one in last if one["_kind"][0] == "+"
    )


@pytest.fixture(scope="module", params=SHAPES)
def written(request, current_java, tmp_path_factory):
    """A table in which updates and deletes have left vectors on several levels, and its rows according to Java."""
    catalog = Catalog(str(tmp_path_factory.mktemp("vectors")))
    location = Path(catalog.location, "default.db", "t")
    create(current_java, location, SHAPES[request.param])
    change(current_java, location, range(0, KEYS, 100), [*range(1001, 1090), KEYS - 1], 2)
    current_java.create_tag(location, "middle", 4)
    change(current_java, location, [5, 1001], [100, 7], 3)
    table = catalog.table("t")
    largest = table.files().sort_by("rows")["path"][-1].as_py()
    assert pq.read_metadata(location / largest).num_row_groups > 1
    assert pc.sum(table.files()["rows"]).as_py() > KEYS
    return table, in_order(current_java.read(location))


def test_reads_and_filters_leave_out_the_marked_rows(written):
    table, rows = written

    assert len(rows) == KEYS - 91
    assert in_order(dicts(table.read())) == in_order(dicts(table.scan().read_all())) == rows
    assert table.read(["v"], pc.field("v") == 1).num_rows == sum(row["v"] == 1 for row in rows)
    assert table.read(filter=pc.field("id").isin([7, 100, 1002])).num_rows == 0
    table.verify()


def test_a_marked_row_is_not_found_by_its_key(written):
    table, rows = written
    by_key = {row["id"]: row for row in rows}

    assert table.get_many([{"id": key} for key in range(KEYS)]) == [by_key.get(key) for key in range(KEYS)]
    assert [table.get({"id": key}) for key in (5, 7)] == [by_key[5], None]


def test_the_past_has_the_vectors_of_its_time(written, current_java):
    table, rows = written
    middle = current_java.read(table.location, tag="middle")

    for snapshot in table.snapshots()["snapshot_id"].to_pylist():
        theirs = current_java.read(table.location, snapshot=snapshot)
        assert in_order(dicts(table.read(snapshot=snapshot))) == in_order(theirs)
    assert in_order(dicts(table.read(tag="middle"))) == in_order(middle)
    assert replayed([*(row | {"_kind": "+I"} for row in middle), *dicts(table.changes("middle"))]) == rows


async def test_a_consumer_gets_the_changes_that_java_streams(written, current_java):
    table, rows = written
    theirs = current_java.changes(table.location, from_snapshot=1)

    async with Consumer(table, "changes", start=1) as consumer:
        changes = [record.value | {"_kind": record.kind} for record in await take(consumer, len(theirs))]
    async with Consumer(table, start="earliest", follow=False) as consumer:
        state = [record.value async for record in consumer]

    assert in_order(changes) == in_order(theirs)
    assert replayed(changes) == in_order(state) == rows


def test_sparks_tasks_carry_the_vectors(written):
    table, rows = written

    assert in_order(read_batch(table, {"columns": "id,v,text"})) == rows
    assert replayed(Stream(table).rest()) == rows


def test_sql_counts_only_the_rows_that_are_left(written):
    table, rows = written
    answer = Qtab(Path(table.location).parents[1])("sql", "select count(*) as n, sum(v)::int as total from t")

    assert answer == [{"n": len(rows), "total": sum(row["v"] for row in rows)}]


def test_the_table_is_neither_written_nor_maintained(written):
    table, _ = written

    for attempt in (
        lambda: table.write({"id": 1}),
        lambda: table.delete({"id": 1}),
        table.compact,
        table.maintain,
    ):
        with pytest.raises(UnsupportedFeatureError, match=r"deletion-vectors\.enabled"):
            attempt()


@pytest.mark.parametrize("merges_on_read", [False, True])
def test_records_that_await_compaction_count_as_they_do_in_java(
    current_java, catalog, foreign_location, merges_on_read
):
    create(current_java, foreign_location, SUM)
    change(current_java, foreign_location, [1, 2], [], 10)
    schema = json.loads((foreign_location / "schema/schema-0").read_text())
    schema["options"] |= {"write-only": "true", "deletion-vectors.merge-on-read": str(merges_on_read)}
    (foreign_location / "schema/schema-1").write_text(json.dumps(schema | {"id": 1}))
    change(current_java, foreign_location, [2], [], 100)
    table = catalog.table("foreign")

    assert in_order(dicts(table.read())) == in_order(current_java.read(foreign_location))
    assert table.get({"id": 2})["v"] == (111 if merges_on_read else 11)


def test_an_open_table_follows_new_vectors(java, catalog, foreign_location):
    create(java, foreign_location, {})
    table = catalog.table("foreign")

    for key in (1, 2):
        assert table.get({"id": key})["v"] == 1
        change(java, foreign_location, [], [key], None)
        assert table.get({"id": key}) is None
    assert in_order(dicts(table.read())) == in_order(java.read(foreign_location))


def test_a_damaged_vector_is_an_error(current_java, catalog, foreign_location):
    create(current_java, foreign_location, {})
    change(current_java, foreign_location, [], [1], None)
    [index] = (foreign_location / "index").glob("index-*")
    data = bytearray(index.read_bytes())
    data[-5] ^= 1
    index.write_bytes(data)

    with pytest.raises(CorruptFileError, match=index.name):
        catalog.table("foreign").read()
    with pytest.raises(VerificationError, match=index.name):
        catalog.table("foreign").verify()
