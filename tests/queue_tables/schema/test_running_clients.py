"""Producers and consumers that stay open while their table changes."""

import asyncio
from datetime import datetime

import pyarrow as pa
import pytest

from consumers import Consumer
from producers import Producer
from queue_tables import CommitFailedError, InvalidRecordError
from tests.consumers.helpers import take
from tests.queue_tables.harness import another_handle
from tests.queue_tables.helpers import both_kinds, records_of, rows_of, squeeze


@both_kinds
async def test_later_records_carry_a_column_that_is_added_while_both_ends_run(any_catalog, key):
    table = any_catalog.create_table("t", {"n": int}, **key)
    async with (
        Producer(any_catalog.table("t")) as producer,
        Consumer(any_catalog.table("t"), "id") as consumer,
    ):
        await producer.send_and_wait({"n": 1})
        records = await take(consumer, 1)

        await asyncio.to_thread(table.add_column, "note", str)
        await producer.send({"n": 2, "note": "new"})
        await producer.send({"n": 3})
        records += await take(consumer, 2)

    assert [record.value for record in records] == [{"n": 1}, {"n": 2, "note": "new"}, {"n": 3, "note": None}]


@both_kinds
async def test_a_running_producer_may_use_a_columns_old_name_or_its_new_one(catalog, key, caplog):
    table = catalog.create_table("t", {"n": int, "a": str, "gone": str}, **key)
    async with Producer(another_handle(table)) as producer:
        table.rename_column("a", "b")
        table.drop_column("gone")

        await producer.send_and_wait({"n": 1, "a": "before it knows", "gone": "x"})
        await producer.send({"n": 2, "a": "after", "gone": "x"})
        await producer.send({"n": 3, "b": "new name"})
        await producer.send_batch(pa.table({"n": [4], "a": ["batch"], "gone": ["x"]}))
        await producer.send_batch(iter([{"n": 5, "a": "stream"}]))
        with pytest.raises(InvalidRecordError, match="renamed 'b', which is given too"):
            await producer.send({"n": 6, "a": "one", "b": "other"})

    assert [row["b"] for row in rows_of(table)] == ["before it knows", "after", "new name", "batch", "stream"]
    assert "'gone' of default.t has been dropped" in caplog.text
    with pytest.raises(InvalidRecordError, match="'a'"):
        table.write({"n": 7, "a": "no"})


@both_kinds
async def test_a_value_for_a_column_that_was_dropped_and_added_again_is_kept(catalog, key):
    table = catalog.create_table("t", {"n": int, "c": str}, **key)
    async with Producer(another_handle(table)) as producer:
        table.drop_column("c")
        table.add_column("c", str)
        await producer.send({"n": 1, "c": "kept"})

    assert rows_of(table) == [{"n": 1, "c": "kept"}]


@both_kinds
@pytest.mark.parametrize(("value", "new_type"), [(5, str), (5, bool), (5, datetime), ("007", int)])
async def test_a_buffered_value_is_not_coerced_for_a_new_column_of_its_name(catalog, key, value, new_type):
    table = catalog.create_table("t", {"n": int, "c": type(value)}, **key)
    async with Producer(another_handle(table), linger=60) as producer:
        await producer.send({"n": 1, "c": value})
        table.drop_column("c")
        table.add_column("c", new_type)

        with pytest.raises(CommitFailedError, match="Field 'c' is now"):
            await producer.close()

    assert rows_of(table) == []


@both_kinds
async def test_buffered_values_that_fit_go_into_a_widened_column_and_a_new_one_of_their_name(catalog, key):
    table = catalog.create_table("t", {"n": int, "wide": "INT", "c": "INT", "unused": int}, **key)
    async with Producer(another_handle(table), linger=60) as producer:
        await producer.send({"n": 1, "wide": 7, "c": 5})
        table.widen_column("wide", "DECIMAL(12, 2)")
        for name, new_type in [("c", int), ("unused", str)]:
            table.drop_column(name)
            table.add_column(name, new_type)

    assert rows_of(table) == [{"n": 1, "wide": 7, "c": 5, "unused": None}]


async def test_a_producer_takes_wider_values_once_the_column_does(any_catalog):
    table = any_catalog.create_table("t", {"n": "INT"})
    async with Producer(any_catalog.table("t")) as producer:
        await producer.send({"n": 1})
        await asyncio.to_thread(table.widen_column, "n", int)
        ack = await producer.send_and_wait({"n": 2**40})

    assert (ack.offset, rows_of(table)) == (1, [{"n": 1}, {"n": 2**40}])


async def test_producers_that_add_the_same_column_agree_and_keep_their_order(catalog):
    table = catalog.create_table("t", {"n": int, "by": int})

    async def produce(name):
        async with Producer(another_handle(table), add_columns=True) as producer:
            for number in range(6):
                await producer.send({"n": number, "by": name, f"c{number // 2}": number})

    await asyncio.gather(produce(0), produce(1))

    rows = table.read().to_pylist()
    assert table.schema.names == ["n", "by", "c0", "c1", "c2"]
    for name in (0, 1):
        assert [row[f"c{row['n'] // 2}"] for row in rows if row["by"] == name] == list(range(6))


async def test_a_stale_producers_lookup_changelog_has_whole_rows(catalog):
    options = {"merge-engine": "partial-update", "changelog-producer": "lookup"}
    table = catalog.create_table("t", {"n": int, "a": int}, primary_key="n", options=options)
    async with Producer(another_handle(table)) as producer:
        table.add_column("b", int)
        table.write({"n": 1, "b": 5})
        await producer.send({"n": 1, "a": 2})

    assert table.changes(2).to_pylist()[-1] == {"n": 1, "a": 2, "b": 5, "_kind": "+U"}


@both_kinds
async def test_a_stale_handle_that_merges_files_keeps_the_new_column(catalog, key):
    table = catalog.create_table("t", {"n": int}, **key)
    stale = another_handle(table)
    stale.write({"n": 1})
    table.write({"n": 2, "a": "kept"}, add_columns=True)

    squeeze(stale)

    assert rows_of(table) == [{"n": 1, "a": None}, {"n": 2, "a": "kept"}]


@both_kinds
async def test_a_consumer_of_named_columns_keeps_its_names(catalog, key):
    table = catalog.create_table("t", {"n": int, "a": "INT", "b": "STRING NOT NULL"}, **key)
    async with Consumer(another_handle(table), columns=["b", "a"]) as consumer:
        table.rename_column("a", "z")
        table.widen_column("z", int)
        table.drop_column("b")
        table.add_column("a", str)
        table.write({"n": 1, "z": 2**40, "a": "another"})

        [record] = await take(consumer, 1)

    assert record.value == {"b": None, "a": 2**40}


async def test_a_batch_ends_where_the_schema_changes(catalog):
    table = catalog.create_table("t", {"n": int})
    table.write([{"n": 1}, {"n": 2}])
    async with Consumer(table) as consumer:
        await take(consumer, 1)
        table.write({"n": 3, "a": "x"}, add_columns=True)
        batches = [await consumer.poll(timeout=None) for _ in range(2)]

    assert [batch.to_arrow().to_pylist() for batch in batches] == [[{"n": 2}], [{"n": 3, "a": "x"}]]


async def test_a_transform_passes_new_columns_on_and_dead_letters_gain_them(catalog):
    table, output = (catalog.create_table(name, {"n": int}) for name in ("t", "output"))
    letters = catalog.create_dead_letter_table("letters", table)
    table.write({"n": 1, "a": "x"}, add_columns=True)

    async with Consumer(table, "copy", follow=False) as consumer:
        await consumer.transform(lambda batch: batch, into=output, add_columns=True)
    async with Consumer(table, "fail", follow=False) as consumer:
        await consumer.run(lambda record: 1 / 0, retries=0, dead_letter=letters)

    assert rows_of(output) == letters.read(["n", "a"]).to_pylist() == [{"n": 1, "a": "x"}]
    assert await records_of(table, "fail") == []
