"""One consumer that reads several tables."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import pytest

from consumers import AlignedConsumer, BlockingConsumer, Consumer
from queue_tables import Catalog, InvalidArgumentError, InvalidRecordError, NotFoundError
from tests.consumers.helpers import committed, read_all, take, until
from tests.consumers.pipelines.events import at, event_table, events, next_of
from tests.consumers.several.tables import ALL, by_table, numbered, short_name


@dataclass
class Order:
    n: int


@dataclass
class Refund:
    n: int


async def test_each_table_comes_in_order_and_keeps_its_own_position(orders, refunds):
    assert by_table(await read_all(Consumer([orders, refunds], "billing", follow=False))) == ALL
    refunds.write({"n": 3})

    assert by_table(await read_all(Consumer([refunds, orders], "billing", follow=False))) == {"refunds": [3]}
    assert (committed(orders), committed(refunds)) == ({0: 5}, {0: 4})


async def test_a_table_with_several_dots_may_be_named_as_it_was_created(catalog, refunds):
    catalog.create_database("shop")
    orders = numbered(catalog, "shop.orders.v1", 2)

    records = await read_all(Consumer([orders, refunds], start={"shop.orders.v1": "latest"}, follow=False))

    assert by_table(records) == {"refunds": ALL["refunds"]}


async def test_tables_may_be_of_both_kinds_and_of_different_warehouses(orders, tmp_path_factory):
    users = numbered(Catalog(tmp_path_factory.mktemp("other")), "users", 2, primary_key="n")

    async with Consumer([orders, users], "billing") as consumer:
        assert by_table(await next_of(consumer, 7)) == {"orders": ALL["orders"], "users": [0, 1]}
        users.delete([{"n": 1}])
        [record] = await next_of(consumer, 1)

    assert (record.table, record.kind) == (users.name, "-D")


async def test_a_quiet_table_holds_nothing_back_and_is_read_when_it_wakes(catalog, orders):
    quiet = event_table(catalog, "quiet")

    async with Consumer([quiet, orders]) as consumer:
        assert by_table(await next_of(consumer, 5)) == {"orders": ALL["orders"]}
        assert not await consumer.poll(0)
        quiet.write(events(7))
        assert by_table(await next_of(consumer, 1)) == {"quiet": [7]}


@pytest.mark.parametrize("read", [take, next_of], ids=["poll", "iteration"])
async def test_a_busy_table_starves_none(catalog, refunds, read):
    busy, records = numbered(catalog, "busy", 200_000), []

    async with Consumer([busy, refunds]) as consumer:
        while len(by_table(records).get("refunds", ())) < 3:
            records = [record for record in records if record.table == refunds.name] + await read(
                consumer, 50
            )
        assert await consumer.lag(table=busy) > 100_000


async def test_a_slow_reader_changes_tables_before_a_whole_batch_is_done(catalog):
    tables, seen = [numbered(catalog, name, 1000) for name in ("orders", "refunds")], []

    async with Consumer(tables) as consumer:
        async for record in consumer:
            time.sleep(0.01)  # noqa: ASYNC251 - the work
            seen.append(record)
            if len(by_table(seen)) == 2:
                break

    assert len(seen) < 500


async def test_the_record_in_hand_comes_again_after_an_error_and_no_other_does(orders, refunds):
    with suppress(ZeroDivisionError):
        async with Consumer([orders, refunds], "billing") as consumer:
            records = await next_of(consumer, 7)
            raise ZeroDivisionError

    again = await read_all(Consumer([orders, refunds], "billing", follow=False))
    assert by_table(records[:6] + again) == ALL


async def test_a_batch_is_of_one_table_and_commit_covers_all(orders, refunds):
    async with Consumer([orders, refunds], "billing", auto_commit=False) as consumer:
        batches = [await consumer.poll(None), await consumer.poll(None)]
        assert (committed(orders), committed(refunds)) == ({}, {})
        await consumer.commit()

        assert {batch.table: len(batch.to_arrow()) for batch in batches} == {orders.name: 5, refunds.name: 3}
        assert (committed(orders), committed(refunds)) == ({0: 5}, {0: 3})


async def test_a_dropped_table_does_not_keep_the_others_from_being_committed(catalog, orders, refunds):
    async with Consumer([refunds, orders], "billing", auto_commit=False) as consumer:
        await take(consumer, 8)
        catalog.drop_table("refunds")
        with pytest.raises(NotFoundError):
            await consumer.commit()

    assert committed(orders) == {0: 5}


async def test_seek_position_lag_and_pause_take_a_table(orders, refunds):
    async with Consumer([orders, refunds], start="latest") as consumer:
        await consumer.seek(0, 3, table=orders)
        assert (consumer.position(0, table="orders"), consumer.position(0, table=refunds.name)) == (3, 3)
        assert by_table(await take(consumer, 2)) == {"orders": [3, 4]}

        consumer.pause(table=orders)
        await consumer.seek(to=timedelta(days=1))
        assert (await consumer.lag(), await consumer.lag(table=refunds)) == (8, 3)
        assert by_table(await take(consumer, 3)) == {"refunds": [0, 1, 2]}
        assert not await consumer.poll(0)
        consumer.resume()
        assert by_table(await take(consumer, 5)) == {"orders": ALL["orders"]}

        for call in (lambda: consumer.seek(0, 0), lambda: consumer.seek(to=1), lambda: consumer.pause(0)):
            with pytest.raises(InvalidArgumentError, match="`table=`"):
                await call()


async def test_arguments_are_one_for_all_or_one_for_each_table(catalog, orders, refunds):
    async def values(tables=(orders, refunds), **arguments):
        records = await read_all(Consumer(tables, follow=False, **arguments))
        return {short_name(record): record.value for record in reversed(records)}

    wide = catalog.create_table("wide", {"n": int, "note": str}, buckets=2)
    for bucket in (0, 1):
        wide.write({"n": bucket, "note": "x"}, bucket=bucket)
    snapshot = orders.write({"n": 5})

    assert await values(model=Order) == {"orders": Order(0), "refunds": Order(0)}
    assert await values(model={orders: Order, "refunds": Refund}) == {
        "orders": Order(0),
        "refunds": Refund(0),
    }
    assert await values(start={orders: snapshot}) == {"orders": {"n": 5}, "refunds": {"n": 0}}
    assert (await values([orders, wide], columns=iter(["n"]), buckets={wide: [1]}))["wide"] == {"n": 1}
    assert (await values([orders, wide], columns={wide: ["note"]}))["wide"] == {"note": "x"}
    aligned = AlignedConsumer([orders, refunds], max_drift=0, follow=False, model={refunds: Refund})
    assert {type(record.value) for record in await read_all(aligned)} == {dict, Refund}


async def test_a_row_that_does_not_fit_its_model_stops_only_its_own_table(catalog, orders):
    broken, records = catalog.create_table("broken", {"n": int}), []
    broken.write({"n": None})

    async with asyncio.timeout(60), Consumer([broken, orders], model=Order) as consumer:
        errors = 0
        while len(records) < 5 or not errors:
            try:
                records.append(await anext(consumer))
            except InvalidRecordError:
                errors += 1

    assert [record.value.n for record in records] == ALL["orders"]


def test_what_cannot_work_is_refused(orders, refunds, catalog, tmp_path_factory):
    namesake = numbered(Catalog(tmp_path_factory.mktemp("other")), "orders", 0)
    for tables, arguments, reason in [
        ([], {}, "list of different tables"),
        ([orders, "refunds"], {}, "Expected a Table"),
        ([orders, catalog.table("orders")], {}, "default.orders twice"),
        ([orders, namesake], {}, "could not tell them apart"),
        ([orders, refunds], {"start": 1}, "numbers its own snapshots"),
        ([orders, refunds], {"model": {"order": Order}}, "not among this consumer's tables"),
        ([orders, refunds], {"start": {namesake: "latest"}}, "not among this consumer's tables"),
        ([orders, refunds], {"model": {"orders": Order, orders: Order}}, "one table twice"),
        ([orders, refunds], {"dead_letter": refunds}, "which this consumer reads"),
        ([orders, refunds], {"on_assign": 3}, "must be a function"),
    ]:
        with pytest.raises(InvalidArgumentError, match=reason):
            Consumer(tables, **arguments)


async def test_a_table_that_cannot_be_opened_leaves_no_member_in_the_others(catalog, orders, refunds):
    consumer = Consumer([orders, refunds], "billing", session_timeout=600)
    catalog.drop_table("refunds")
    with pytest.raises(NotFoundError):
        await consumer.start()

    assert len(await read_all(Consumer(orders, "billing", follow=False))) == 5


async def test_each_table_is_read_up_to_the_watermark_and_the_consumers_is_the_lowest(catalog):
    early, late = event_table(catalog, "early"), event_table(catalog, "late")
    for table, seconds in ((early, (1, 10, 20)), (late, (50, 60))):
        for second in seconds:
            table.write(events(second))

    consumer = Consumer([early, late], until_watermark=at(10))

    assert by_table(await read_all(consumer)) == {"early": [1, 10], "late": [50]}
    assert (consumer.watermark, consumer.finished) == (at(10), True)


async def test_members_share_the_buckets_of_each_table_and_hooks_name_the_table(catalog):
    tables, revoked = [numbered(catalog, name, 0, buckets=2) for name in ("orders", "refunds")], set()

    async with Consumer(tables, "billing", on_revoke=revoked.update) as first:
        everything = first.assignment
        async with Consumer(tables, "billing") as second:
            await until(lambda: len(second.assignment) == 2)
            assert second.assignment == revoked == everything - first.assignment
            for table in tables:
                for bucket in (0, 1):
                    table.write({"n": bucket}, bucket=bucket)
            for member in (first, second):
                assert {(one.table, one.bucket) for one in await take(member, 2)} == member.assignment

    assert everything == {(table.name, bucket) for table in tables for bucket in (0, 1)}
    assert [committed(table) for table in tables] == [{0: 1, 1: 1}] * 2


async def test_a_hook_seeks_and_commits_in_its_own_table(orders, refunds):
    async def skip_two(buckets):
        for name, bucket in buckets:
            await consumer.seek(bucket, 2, table=name)
        await consumer.commit()

    consumer = Consumer([orders, refunds], "billing", auto_commit=False, follow=False, on_assign=skip_two)

    assert by_table(await read_all(consumer)) == {"orders": [2, 3, 4], "refunds": [2]}
    assert (committed(orders), committed(refunds)) == ({0: 2}, {0: 2})


def test_a_blocking_consumer_reads_several_tables(orders, refunds):
    assigned = set()
    with BlockingConsumer([orders, refunds], "billing", follow=False, on_assign=assigned.update) as consumer:
        assert by_table(consumer) == ALL
        consumer.seek(0, 2, table=refunds)
        assert by_table(consumer.poll(None)) == {"refunds": [2]}
        assert consumer.assignment == assigned == {(orders.name, 0), (refunds.name, 0)}

    assert (committed(orders), committed(refunds)) == ({0: 5}, {0: 3})
