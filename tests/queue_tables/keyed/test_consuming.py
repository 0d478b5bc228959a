"""A consumer gets a keyed table's state and then its changes, with no gap or overlap."""

import asyncio
from itertools import product
from random import Random

import pytest

from consumers import Consumer
from queue_tables.errors import InvalidArgumentError, NotFoundError, OffsetGoneError
from tests.consumers.helpers import PATIENCE_SECONDS, read_all, shares, take, until
from tests.queue_tables.harness import another_handle, snapshot_ids
from tests.queue_tables.keyed.helpers import (
    LOOKUP,
    SUM,
    WRITE_ONLY,
    accounts,
    changes,
    replayed,
    upsert,
    values,
    write_and_compact,
)
from tests.queue_tables.keyed.model import ENGINES, LAYOUTS, Model

FULL = {"changelog-producer": "full-compaction"}


def seen(records):
    return [(record.kind, record.value["id"], record.value["v"]) for record in records]


async def rest(table, consumer_id=None, **arguments):
    return await read_all(Consumer(another_handle(table), consumer_id, follow=False, **arguments))


def compact_and_expire(table):
    table.compact(full=True)
    table.expire_snapshots(retain=1)


@pytest.mark.parametrize(
    ("producer", "expected"),
    [
        ("none", [("+I", 1, 1), ("+I", 1, 3), ("-D", 1, None)]),
        ("input", [("+I", 1, 1), ("+I", 1, 2), ("+I", 1, 3), ("-D", 1, None)]),
        ("lookup", [("+I", 1, 1), ("-U", 1, 1), ("+U", 1, 3), ("-D", 1, 3)]),
        ("full-compaction", [("+I", 1, 1), ("-U", 1, 1), ("+U", 1, 3), ("-D", 1, 3)]),
    ],
)
async def test_each_producer_has_its_own_account_of_the_same_writes(catalog, producer, expected):
    table = accounts(catalog, {"changelog-producer": producer})

    async with Consumer(table) as consumer:
        upsert(table, [1], 1)
        table.write([{"id": 1, "v": 2}, {"id": 1, "v": 3}])
        table.write({"id": 1}, kind="-D")
        records = await take(consumer, len(expected))

    assert seen(records) == changes(table) == expected
    assert [record.offset for record in records] == list(range(len(expected)))


@pytest.mark.parametrize("producer", ["none", "lookup"])
def test_a_first_row_table_passes_each_key_on_once(catalog, producer):
    table = accounts(catalog, {"merge-engine": "first-row", "changelog-producer": producer})
    upsert(table, [1, 1, 2], 1)
    upsert(table, [2], 2)
    upsert(table, [2, 3], 3)

    assert changes(table) == [("+I", 1, 1), ("+I", 2, 1), ("+I", 3, 3)]


def test_a_lookup_changelog_is_in_the_snapshot_that_the_write_returns(catalog):
    table = accounts(catalog, LOOKUP | WRITE_ONLY)
    upsert(table, [1], 1)

    snapshot = upsert(table, [1], 2)

    assert table.changes(snapshot - 1, snapshot)["_kind"].to_pylist() == ["-U", "+U"]


@pytest.mark.parametrize("skips_equal_rows", [False, True])
def test_a_row_that_is_deleted_and_comes_back_unchanged_is_inserted_again(catalog, skips_equal_rows):
    table = accounts(catalog, LOOKUP | {"changelog-producer.row-deduplicate": skips_equal_rows})
    for kind in ("+I", "-D", "+I"):
        upsert(table, [1], 1, kind=kind)

    assert changes(table) == [("+I", 1, 1), ("-D", 1, 1), ("+I", 1, 1)]


@pytest.mark.parametrize("producer", ["lookup", "full-compaction"])
@pytest.mark.parametrize(("skips_equal_rows", "updates"), [(False, 2), (True, 1)])
def test_row_deduplicate_leaves_out_updates_that_change_nothing(catalog, producer, skips_equal_rows, updates):
    options = {"changelog-producer": producer, "changelog-producer.row-deduplicate": skips_equal_rows}
    columns = {"id": int, "ratio": float, "ratios": list[float], "note": str}
    table = catalog.create_table("t", columns, primary_key="id", options=options)
    for note in (None, None, "changed"):
        table.write({"id": 1, "ratio": float("nan"), "ratios": [1.5, float("nan")], "note": note})

    assert table.changes(0)["_kind"].to_pylist() == ["+I", *["-U", "+U"] * updates]


def test_row_deduplicate_sees_every_difference_inside_a_nested_value(catalog):
    columns = {"id": int, "v": dict[str, list[int]], "point": {"x": int}}
    options = LOOKUP | {"changelog-producer.row-deduplicate": True}
    table = catalog.create_table("t", columns, primary_key="id", options=options)
    maps = [None, {}, {"a": None}, {"a": []}, {"a": [None]}, {"a": [1]}, {"b": [1]}, {"b": [1, 2]}]
    rows = [*({"v": one} for one in maps), *({"point": {"x": x}} for x in (None, 1, 2))]
    pairs = list(product(rows, rows))

    for side in (0, 1):
        table.write([{"id": key, **pair[side]} for key, pair in enumerate(pairs)])

    assert table.changes(1)["id"].to_pylist()[::2] == [
        key for key, (old, new) in enumerate(pairs) if old != new
    ]


def test_full_compaction_tells_the_net_change_after_so_many_commits(catalog):
    table, told = accounts(catalog, FULL | {"full-compaction.delta-commits": 3}), []
    for v in range(1, 8):
        upsert(table, [1], v)
        told.append(replayed(changes(table)).get(1))
    table.compact(full=True)

    assert told == [None, None, 3, 3, 3, 6, 6]
    assert [v for kind, _, v in changes(table) if kind[0] == "+"] == [3, 6, 7]


@pytest.mark.parametrize("options", [LOOKUP, FULL], ids=["lookup", "full-compaction"])
async def test_a_new_consumer_gets_the_state_and_then_the_changes(catalog, options):
    table = accounts(catalog, options)
    upsert(table, [1, 2, 3], 1)
    upsert(table, [2], 2)
    table.delete({"id": 3})

    async with Consumer(table) as consumer:
        upsert(table, [1], 3)
        records = await take(consumer, 4)

    assert seen(records) == [("+I", 1, 1), ("+I", 2, 2), ("-U", 1, 1), ("+U", 1, 3)]
    assert [record.offset for record in records] == [None, None, 6, 7]


async def test_rows_that_await_a_full_compaction_are_left_to_its_changes(catalog):
    table = accounts(catalog, FULL | WRITE_ONLY)
    upsert(table, [1], 1)
    table.compact(full=True)
    upsert(table, [1, 2], 2)

    assert seen(await rest(table, "mirror")) == [("+I", 1, 1)]
    table.compact(full=True)
    assert seen(await rest(table, "mirror")) == [("-U", 1, 1), ("+U", 1, 2), ("+I", 2, 2)]


@pytest.mark.parametrize(
    ("engine", "producer", "layout"),
    [
        ("deduplicate", "lookup", "dynamic buckets"),
        ("retraction", "lookup", "partitions"),
        ("remove on delete", "full-compaction", "composite key"),
    ],
)
async def test_a_consumer_resumes_anywhere_while_the_table_is_written_compacted_and_expired(
    catalog, small_row_groups, engine, producer, layout
):
    model, random, records = Model(ENGINES[engine], LAYOUTS[layout]), Random(engine), []
    table = model.create(catalog, **{"changelog-producer": producer})
    table.write(model.random_write(random, 40))

    for _ in write_and_compact(table, model, random, writes=8):
        async with Consumer(another_handle(table), "mirror", follow=False) as consumer:
            records += await consumer.poll(timeout=PATIENCE_SECONDS, max_records=random.randint(1, 5))
        table.expire_snapshots(retain=1)
    table.compact(full=True)
    records += await rest(table, "mirror")

    assert {record.offset is None for record in records} == {True, False}
    assert model.replay(record.value | {"_kind": record.kind} for record in records) == model.rows()


async def test_a_consumer_50_snapshots_behind_gets_a_delete_as_a_delete(catalog):
    table = accounts(catalog)
    upsert(table, [1], 1)
    await rest(table, "slow")
    table.delete({"id": 1})
    for v in range(50):
        upsert(table, [2], v)
    compact_and_expire(table)

    assert seen(await rest(table, "slow")) == [("-D", 1, 1), *(("+I", 2, v) for v in range(50))]
    table.expire_snapshots(retain=1)
    assert len(snapshot_ids(table)) == 1


async def test_a_consumer_reads_some_columns_of_merged_rows(catalog):
    table = accounts(catalog, SUM)
    upsert(table, [1], 1)
    upsert(table, [1], 2)

    async with Consumer(table, columns=["v"]) as consumer:
        batch = await consumer.poll(timeout=PATIENCE_SECONDS)

    assert batch.to_arrow(offsets=True).to_pylist() == [
        {"v": 3, "_kind": "+I", "_bucket": 0, "_offset": None}
    ]


async def test_a_consumer_can_start_or_seek_among_the_changes(catalog):
    table = accounts(catalog, LOOKUP)
    for v in (1, 2, 3):
        upsert(table, [1], v)

    assert seen(await rest(table, start=3)) == [("-U", 1, 2), ("+U", 1, 3)]
    async with Consumer(table, start="latest") as consumer:
        await consumer.seek(bucket=0, offset=2)
        assert seen(await take(consumer, 3)) == [("+U", 1, 2), ("-U", 1, 2), ("+U", 1, 3)]
        await consumer.seek(to="earliest")
        assert seen(await take(consumer, 1)) == [("+I", 1, 3)]


async def test_asking_for_changes_that_are_gone_is_an_error(catalog):
    table = accounts(catalog, LOOKUP | {"queue.change-retention-time": "0 ms"})
    for v in (1, 2, 3):
        upsert(table, [1], v)
    compact_and_expire(table)

    async with Consumer(table) as consumer:
        with pytest.raises(OffsetGoneError):
            await consumer.seek(bucket=0, offset=1)
    with pytest.raises(NotFoundError):
        table.changes(0)
    with pytest.raises(InvalidArgumentError, match="pin"):
        await rest(table, "mirror", pin="rows")


@pytest.mark.parametrize(
    ("options", "buckets"), [({}, 4), ({"dynamic-bucket.target-row-num": 10}, -1)], ids=["fixed", "dynamic"]
)
async def test_a_group_shares_the_state_and_the_changes(catalog, options, buckets):
    table = accounts(catalog, LOOKUP | options, buckets=buckets)
    upsert(table, range(20), 1)
    records, readers = [], set()

    async def gather(consumer):
        async for record in consumer:
            records.append(record)
            readers.add(consumer)

    async with Consumer(table, "mirror") as one:
        records += await take(one, 3)
        async with Consumer(another_handle(table), "mirror") as other, asyncio.TaskGroup() as tasks:
            gathering = [tasks.create_task(gather(consumer)) for consumer in (one, other)]
            await until(lambda: shares(one, other)[0] > 0)
            upsert(table, range(40), 2)
            await until(lambda: len(records) >= 80)
            for task in gathering:
                task.cancel()

    assert readers == {one, other}
    assert replayed(seen(records)) == values(table)


async def test_a_changelog_keeps_an_aggregate_right_through_corrections_and_cancellations(catalog):
    orders = catalog.create_table(
        "orders", {"order": int, "id": int, "v": int}, primary_key="order", options=LOOKUP
    )
    revenue = accounts(catalog, SUM)

    for rows in (
        [{"order": 1, "id": 7, "v": 10}, {"order": 2, "id": 7, "v": 5}, {"order": 3, "id": 8, "v": 1}],
        [{"order": 1, "id": 8, "v": 20}, {"order": 3, "_kind": "-D"}],
    ):
        orders.write(rows)
        async with Consumer(orders, "revenue", follow=False) as consumer:
            await consumer.transform(lambda batch: batch.to_arrow().drop_columns("order"), into=revenue)

    assert values(revenue) == {7: 5, 8: 20}
