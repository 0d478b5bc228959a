"""A table's whole life on S3."""

import random

import pyarrow as pa
import pytest

from consumers import Consumer
from producers import Producer
from queue_tables.errors import (
    AlreadyExistsError,
    CorruptFileError,
    NotFoundError,
    StorageError,
    VerificationError,
)
from queue_tables.table import store_of
from tests.queue_tables.maintenance import large_commits
from tests.support.slow_proxy import Fault


def data_paths(table):
    return [file.path for file in store_of(table).storage.walk("") if "/data-" in file.path]


def noise(rows, seed=0):
    """A kilobyte a row that does not compress, in eight columns."""
    chance = random.Random(seed)
    return pa.table({f"c{column}": [chance.randbytes(128) for _ in range(rows)] for column in range(8)})


async def test_a_consumer_gets_what_is_sent_and_its_successor_resumes_after_it(catalog, table):
    async with Consumer(catalog.table("t"), "reader") as consumer, Producer(table) as producer:
        for number in range(3):
            await producer.send_and_wait({"n": number})
        assert [(await anext(consumer)).value["n"] for _ in range(2)] == [0, 1]
    async with Consumer(catalog.table("t"), "reader", follow=False) as consumer:
        assert [(record.offset, record.value["n"]) async for record in consumer] == [(2, 2)]


def test_partitions_with_awkward_values_get_paimons_keys_and_survive_maintenance(catalog):
    folders = {
        "a/b": "a%2Fb",
        "a b+c": "a b+c",
        "x=1%": "x%3D1%25",
        "東京": "東京",
        "..": "..",
        "<&>\n": "<&>%0A",
    }
    table = catalog.create_table("t", {"k": "STRING", "n": "INT"}, partition_by="k")
    for number in range(2):
        table.write([{"k": value, "n": number} for value in folders])
    table.compact(full=True)
    table.expire_snapshots(retain=1)
    assert table.remove_orphans(older_than=0) == 0
    table.verify()
    assert sorted(path.split("/")[0] for path in data_paths(table)) == sorted(
        f"k={one}" for one in folders.values()
    )
    assert sorted(row["k"] for row in table.read().to_pylist()) == sorted([*folders, *folders])


def test_large_files_merge_into_a_multipart_one_that_is_read_with_few_requests(catalog, proxy):
    parts = [noise(5000, seed) for seed in range(3)]
    table = catalog.create_table("t", parts[0].schema)
    for part in parts:
        table.write(part)
    proxy.requests.clear()
    assert table.compact(full=True) == 3
    assert sum("partNumber" in request.path for request in proxy.requests) == 2
    proxy.requests.clear()
    assert table.read().equals(pa.concat_tables(parts))
    assert sum("/data-" in request.path for request in proxy.requests) == 3  # the footer and two pieces
    table.verify()


@pytest.mark.parametrize("passing", [0, 1], ids=["footer", "row group"])
@pytest.mark.parametrize("rows", [5000, 20_000], ids=["one thread", "many threads"])
@pytest.mark.usefixtures("brief_retries")
def test_a_store_that_fails_in_the_middle_of_a_large_file_is_not_taken_for_damage(
    catalog, proxy, passing, rows
):
    chance = random.Random(0)
    data = pa.table({name: [chance.randbytes(2_500_000 // rows) for _ in range(rows)] for name in "ab"})
    table = catalog.create_table("t", data.schema)
    table.write(data)
    proxy.inject(Fault.IGNORE_CONDITION, "GET", "/data-", times=passing)  # harmless on a GET
    proxy.inject(Fault.REFUSE, "GET", "/data-", times=None)
    with pytest.raises(StorageError, match="503"):
        table.read()


def test_a_large_file_that_was_cut_short_is_reported_as_damaged(catalog):
    data = noise(5000)
    table = catalog.create_table("t", data.schema)
    table.write(data)
    [path], storage = data_paths(table), store_of(table).storage
    storage.replace(path, storage.read(path)[:1_000_000], durable=True)
    with pytest.raises(CorruptFileError, match=path):
        table.read()


def test_expiry_deletes_merged_files_but_not_while_a_consumer_id_pins_them(table):
    table.write({"n": 0})
    table.reset_consumer("reader", "earliest")
    table.write({"n": 1})
    table.compact(full=True)
    table.expire_snapshots(retain=1)
    assert len(data_paths(table)) == 3
    table.delete_consumer("reader")
    table.expire_snapshots(retain=1)
    assert (len(data_paths(table)), len(store_of(table).snapshots.stored_ids())) == (1, 1)
    assert table.read()["n"].to_pylist() == [0, 1]


async def test_offsets_go_on_after_retention_has_emptied_a_bucket(catalog):
    table = catalog.create_table(
        "t", {"n": "INT"}, options={"queue.retention-time": "0 ms", "write-only": True}
    )
    table.write([{"n": 0}, {"n": 1}])
    assert table.maintain().removed_rows == 2
    table.expire_snapshots(retain=1)
    assert data_paths(table) == []
    async with Producer(table) as producer:
        assert (await producer.send_and_wait({"n": 2})).offset == 2


def test_orphans_go_once_they_are_old_enough_and_other_files_stay(table):
    table.write({"n": 1})
    storage = store_of(table).storage
    storage.write_all({"bucket-0/data-left-behind.parquet": b"", "notes.txt": b"mine"})
    assert (table.remove_orphans(), table.remove_orphans(older_than=0)) == (0, 1)
    assert storage.read("notes.txt") == b"mine"
    table.verify()


def test_verify_names_a_missing_file(table):
    table.write({"n": 1})
    [path] = data_paths(table)
    store_of(table).storage.delete([path])
    with pytest.raises(VerificationError, match=path):
        table.verify()


def test_databases_and_tables_are_created_listed_and_dropped(catalog, storage):
    catalog.create_database("empty")
    for name in ("shop.orders", "shop.orders2"):
        catalog.create_table(name, {"n": "INT"}).write({"n": 1})
    with pytest.raises(AlreadyExistsError):
        catalog.create_table("shop.orders", {"n": "INT"})
    catalog.drop_table("shop.orders")
    assert (catalog.databases(), catalog.tables()) == (["empty", "shop"], ["shop.orders2"])
    catalog.drop_table("shop.orders2")
    for name in catalog.databases():
        catalog.drop_database(name)
    assert storage.walk("") == []


def test_a_writer_that_outlives_its_table_is_told_so_and_leaves_nothing(catalog, table):
    table.write({"n": 1})
    catalog.drop_table("t")
    with pytest.raises(NotFoundError):
        table.write({"n": 2})
    assert store_of(table).storage.walk("") == []


def test_large_row_groups_are_copied_by_a_merge(catalog, direct):
    table = catalog.create_table("large", large_commits.SCHEMA, options={"write-only": True})
    written = large_commits.write_commits(table, [1, large_commits.HUGE, 600, large_commits.LARGE, 2])

    assert table.compact(full=True) == 5

    assert direct.table("large").read().equals(written)
    table.verify()
