"""`get`, `get_many`, `lookup_join` and `delete`."""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from consumers import Consumer
from queue_tables.errors import InvalidArgumentError, InvalidRecordError
from queue_tables.keyed import keys
from queue_tables.keyed.getter import Getter
from queue_tables.table import store_of
from tests.queue_tables.harness import WatchedDisk, another_handle
from tests.queue_tables.keyed.helpers import LOOKUP, SUM, WRITE_ONLY, accounts, changes, upsert, values


@pytest.fixture
def prices(catalog):
    columns = {"shop": str, "item": int, "price": int, "note": str}
    table = catalog.create_table(
        "prices", columns, primary_key=["shop", "item"], partition_by="shop", buckets=2
    )
    table.write([{"shop": "a", "item": 1, "price": 10}, {"shop": "b", "item": 1, "price": 20}])
    return table


def test_get_follows_the_commits_of_another_process(catalog):
    writer = accounts(catalog, buckets=2)
    reader = another_handle(writer)
    assert reader.get({"id": 1}) is None

    upsert(writer, [1], 1)
    assert reader.get({"id": 1}) == {"id": 1, "v": 1}
    upsert(writer, [1], 2)
    writer.compact(full=True)
    writer.expire_snapshots(retain=1)
    assert reader.get({"id": 1}) == {"id": 1, "v": 2}
    writer.delete({"id": 1})
    assert reader.get({"id": 1}) is None


def test_get_follows_a_rescale_by_another_process(catalog):
    writer = accounts(catalog, buckets=2)
    upsert(writer, range(20), 1)
    getter = Getter(store_of(another_handle(writer)).frozen())

    writer.rescale(5)

    assert [getter.get({"id": key}) for key in range(20)] == [{"id": key, "v": 1} for key in range(20)]


@pytest.mark.parametrize("buckets", [4, -1])
def test_get_reads_only_its_keys_bucket_and_only_once(catalog, buckets):
    table = accounts(catalog, {"dynamic-bucket.target-row-num": 25} if buckets < 0 else {}, buckets=buckets)
    upsert(table, range(100), 1)
    reader = another_handle(table, disk=(disk := WatchedDisk()))

    assert [reader.get({"id": 42}) for _ in range(3)] == [{"id": 42, "v": 1}] * 3
    assert len(table.files()) == 4
    assert len(disk.paths("read", "/data-")) == 1


def test_the_cache_stays_within_its_size(catalog):
    table = accounts(catalog, {"lookup.cache-max-memory-size": "2 mb"})
    upsert(table, range(400_000), 1)
    before = pa.total_allocated_bytes()

    assert all(table.get({"id": key}) for key in range(0, 400_000, 10_000))
    assert pa.total_allocated_bytes() - before < 3 * 2**20


def test_get_many_answers_in_the_order_asked(prices):
    asked = [{"shop": shop, "item": 1} for shop in "bcab"]

    for given in (asked, pa.Table.from_pylist(asked), pd.DataFrame(asked)):
        assert [row and row["price"] for row in prices.get_many(given)] == [20, None, 10, 20]
    assert prices.get_many([]) == []


@pytest.mark.parametrize(
    ("key", "field"),
    [({"shop": "a"}, "item"), ({"shop": "a", "item": "1"}, "item"), ({"shop": "a", "item": 1, "x": 1}, "x")],
)
def test_a_bad_key_is_refused_by_its_field(prices, key, field):
    with pytest.raises(InvalidRecordError, match=field):
        prices.get(key)


def test_a_bare_value_is_refused_as_a_key(prices):
    with pytest.raises(InvalidArgumentError, match="a dict with the keys shop, item"):
        prices.get("a")


def test_lookups_need_a_primary_key(catalog):
    with pytest.raises(InvalidArgumentError, match="needs a primary key"):
        catalog.create_table("events", {"id": int}).get({"id": 1})


def test_keys_of_very_different_lengths_are_merged_and_found(catalog, monkeypatch, small_row_groups):
    monkeypatch.setattr(keys, "MAX_PADDED_BYTES", 1000)
    table = catalog.create_table("t", {"id": str, "v": int}, primary_key="id", options=LOOKUP | WRITE_ONLY)
    short, long = ["", "a", "b", "b\0", "c", "é"], ["b" * 2000, "b" * 2000 + "\1"]
    for v, ids in enumerate([short, [*long, "a"], ["c"]]):
        table.write([{"id": key, "v": v} for key in ids])
    expected = dict.fromkeys(short, 0) | dict.fromkeys([*long, "a"], 1) | {"c": 2}

    assert list(values(table).items()) == sorted(expected.items())
    assert [table.get({"id": key})["v"] for key in expected] == list(expected.values())
    assert [row["v"] for row in table.get_many([{"id": key} for key in expected])] == list(expected.values())
    table.compact(full=True)
    table.verify()


def test_a_left_join_keeps_every_row_in_order(prices):
    orders = pa.table({"store": ["b", None, "a", "a"], "item": pa.array([1, 1, 2, 1], pa.int32())})

    joined = prices.lookup_join(orders, {"shop": "store"}, columns=["price"])

    assert joined.equals(orders.append_column("price", pa.array([20, None, None, 10])))


def test_an_inner_join_keeps_the_rows_that_match(prices):
    orders = pd.DataFrame({"store": ["b", "c", "a"], "product": [1, 1, 1]})

    joined = prices.lookup_join(orders, ["store", "product"], how="inner")

    assert joined.column_names == ["store", "product", "price", "note"]
    assert joined["price"].to_pylist() == [20, 10]


@pytest.mark.parametrize("ids", [[], [None]], ids=["no rows", "only nulls"])
@pytest.mark.parametrize("how", ["left", "inner"])
def test_a_join_with_nothing_to_look_up_has_all_the_columns(catalog, ids, how):
    table = catalog.create_table("t", {"id": str, "v": int}, primary_key="id")
    table.write({"id": "", "v": 1})

    joined = table.lookup_join(pa.table({"id": pa.array(ids, pa.string())}), how=how)

    assert joined.column_names == ["id", "v"]
    assert joined["v"].to_pylist() == (ids if how == "left" else [])


def test_one_column_can_stand_for_two_of_the_key(catalog):
    table = catalog.create_table("t", {"a": int, "b": int, "v": int}, primary_key=["a", "b"])
    table.write({"a": 1, "b": 1, "v": 7})

    assert table.lookup_join(pa.table({"n": [1]}), {"a": "n", "b": "n"})["v"].to_pylist() == [7]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"on": "shop"}, "each of shop, item"),
        ({"on": ["shop", "missing"]}, "missing"),
        ({"columns": ["item"]}, "Both sides have item"),
        ({"how": "outer"}, "outer"),
    ],
)
def test_a_join_that_makes_no_sense_is_refused(prices, arguments, problem):
    with pytest.raises(InvalidArgumentError, match=problem):
        prices.lookup_join(pa.table({"shop": ["a"], "item": [1]}), **arguments)


async def test_a_consumers_batch_is_joined_with_the_latest_rows(catalog, prices):
    orders, joined = catalog.create_table("orders", {"shop": str, "item": int}), []

    async with Consumer(orders) as consumer:
        for price in (11, 12):
            prices.write({"shop": "a", "item": 1, "price": price})
            orders.write({"shop": "a", "item": 1})
            joined += prices.lookup_join(await consumer.poll(timeout=60))["price"].to_pylist()

    assert joined == [11, 12]


@pytest.mark.parametrize("producer", ["none", "input", "lookup"])
def test_delete_counts_the_rows_that_were_there_and_shows_them_whole(catalog, producer):
    table = accounts(catalog, {"changelog-producer": producer})
    upsert(table, [1, 2], 1)
    written = upsert(table, [3, 4], 2)

    assert table.delete([{"id": 1}, {"id": 1}, {"id": 9}]) == 1
    assert table.delete(filter=pc.field("v") == 2) == 2
    assert table.delete(filter=pc.field("v") == 2) == table.delete([]) == 0
    assert values(table) == {2: 1}
    assert changes(table, written) == [("-D", 1, 1), ("-D", 3, 2), ("-D", 4, 2)]


def test_delete_removes_a_row_whatever_its_sequence_field(catalog):
    table = accounts(catalog, {"sequence.field": "v"})
    upsert(table, [1], 100)

    assert table.delete({"id": 1}) == 1
    assert values(table) == {}


def test_delete_without_keys_or_a_filter_deletes_nothing(prices):
    with pytest.raises(InvalidArgumentError, match="`keys` or a `filter`"):
        prices.delete()


@pytest.mark.parametrize("options", [SUM, {"merge-engine": "first-row"}, {"ignore-delete": True}])
def test_delete_is_refused_where_it_would_not_remove_the_row(catalog, options):
    table = accounts(catalog, options)
    upsert(table, [1], 1)

    with pytest.raises(InvalidArgumentError, match="cannot be deleted"):
        table.delete({"id": 1})
