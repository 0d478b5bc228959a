import json
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pytest

from producers import Producer
from queue_tables import InvalidArgumentError
from queue_tables.core.read.search import first_reaching_watermark
from queue_tables.table import store_of
from tests.consumers.pipelines.events import at, event_table, events
from tests.producers.faults import until


async def test_a_producers_watermark_is_its_highest_event_time_less_the_delay(any_catalog):
    table = event_table(any_catalog, options={"queue.watermark-delay": "5 s"})

    async with Producer(table) as producer:
        await producer.send_and_wait({"n": 0, "at": None})
        assert table.watermark() is None
        await producer.send_batch(events(10, 30, 20))
        assert table.watermark() == at(25)
        await producer.send_batch(events(12))
        assert table.watermark() == at(25)


@pytest.mark.parametrize(
    ("kind", "value"),
    [(pa.int64(), 1_577_836_807_000), (pa.timestamp("ms"), datetime(2020, 1, 1, 0, 0, 7))],
    ids=["milliseconds", "zoneless"],
)
def test_an_event_time_without_a_zone_counts_as_utc(catalog, kind, value):
    table = catalog.create_table("events", pa.schema({"at": kind}), event_time="at")

    table.write({"at": value})

    assert table.watermark() == at(7)


def test_the_watermark_is_stored_in_paimons_snapshot_field(catalog):
    table = event_table(catalog)

    snapshot_id = table.write(events(1))

    snapshot = json.loads(Path(table.location, "snapshot", f"snapshot-{snapshot_id}").read_text())
    assert snapshot["watermark"] == 1_577_836_801_000


async def test_a_watermark_set_by_hand_covers_earlier_sends_and_only_rises(catalog):
    table = catalog.create_table("numbers", {"n": int})

    async with Producer(table) as producer:
        await producer.send({"n": 1})
        await producer.advance_watermark(at(10))
        await producer.advance_watermark(at(5))
        with pytest.raises(InvalidArgumentError, match="time zone"):
            await producer.advance_watermark(datetime(2021, 1, 1))

    snapshots = table.snapshots().to_pylist()
    assert {(one["watermark"], one["total_rows"]) for one in snapshots if one["watermark"]} == {(at(10), 1)}


async def test_without_auto_watermark_event_times_do_not_move_it(catalog):
    table = event_table(catalog)

    async with Producer(table, auto_watermark=False) as producer:
        await producer.send_batch(events(100))
        assert table.watermark() is None
        await producer.advance_watermark(at(40))
        await producer.send_batch(events(200))

    assert table.watermark() == at(40)


async def test_the_tables_watermark_is_the_lowest_among_its_producers(catalog):
    table = event_table(catalog)

    async with Producer(table) as slow, Producer(catalog.table("events")) as fast:
        await slow.send_batch(events(10))
        await fast.send_batch(events(100))
        assert table.watermark() == at(10)
        await slow.send_batch(events(150))
        assert table.watermark() == at(100)


async def test_a_producer_that_joins_behind_holds_the_watermark_but_cannot_take_it_back(catalog):
    table = event_table(catalog)

    async with Producer(table) as first, Producer(table) as second:
        await first.send_batch(events(100))
        await second.send_batch(events(10))
        await first.send_batch(events(200))

        assert table.watermark() == at(100)


@pytest.mark.parametrize(
    ("options", "idle_seconds"), [({}, 60), ({"queue.watermark-idle-timeout": "1 h"}, 3600)]
)
async def test_an_idle_producer_is_not_waited_for_until_it_sends_again(catalog, clock, options, idle_seconds):
    table = event_table(catalog, options=options)

    async with Producer(table) as quiet, Producer(table) as busy:
        await quiet.send_batch(events(10))
        clock.ahead_seconds = idle_seconds - 30
        await busy.send_batch(events(100))
        assert table.watermark() == at(10)
        clock.ahead_seconds = idle_seconds + 1
        await until(lambda: table.watermark() == at(100))  # with no further send

        await quiet.send_batch(events(120))
        await busy.send_batch(events(200))
        assert table.watermark() == at(120)


async def test_an_anonymous_producer_stops_holding_the_watermark_when_it_closes(catalog):
    table = event_table(catalog)

    async with Producer(table) as staying:
        async with Producer(table) as leaving:
            await leaving.send_batch(events(10))
            await staying.send_batch(events(100))

        assert table.watermark() == at(100)


async def test_a_named_producer_holds_the_watermark_after_closing_until_it_is_idle(catalog, clock):
    table = event_table(catalog)
    async with Producer(table, "sensor") as producer:
        await producer.send_batch(events(10))

    table.write(events(100))
    assert table.watermark() == at(10)
    clock.ahead_seconds = 61
    table.maintain()
    assert table.watermark() == at(100)


async def test_a_single_write_moves_the_watermark_but_never_holds_it(catalog):
    table = event_table(catalog)

    table.write(events(10))
    assert table.watermark() == at(10)
    async with Producer(table) as producer:
        await producer.send_batch(events(100))
        assert table.watermark() == at(100)


async def test_replayed_events_keep_the_watermark_in_2020_through_idleness_merging_and_expiry(catalog, clock):
    table = event_table(catalog, options={"write-only": True})

    async with Producer(table) as producer:
        for n in range(6):
            await producer.send_batch(events(n))
            table.create_tag(f"cut-{n}")
        clock.ahead_seconds = 3600
        assert table.compact(full=True) == 6
        table.maintain()
        table.expire_snapshots(retain=1)

        assert catalog.table("events").watermark() == at(5)


@pytest.mark.parametrize("buffer_bytes", [10, 2**20], ids=["written ahead", "buffered"])
async def test_late_rows_are_stored_and_counted(catalog, buffer_bytes):
    table = event_table(catalog)

    async with Producer(table, buffer_bytes=buffer_bytes) as producer:
        await producer.send_batch(events(50, 10))
        await producer.send_batch(events(49, 50, 3, 60))

    assert len(table.read()) == 6
    assert table.snapshots()["late_rows"].to_pylist()[-1] == 2


@pytest.mark.parametrize(
    ("carried", "sought", "found"),
    [
        ([100, None, None, 300, None], 200, 4),
        ([100, None, None, 300, None], 100, 1),
        ([100, None, None, 300, None], 301, None),
        ([None] * 5, 200, None),
    ],
)
def test_the_search_for_a_watermark_passes_over_snapshots_that_carry_none(catalog, carried, sought, found):
    table = catalog.create_table("numbers", {"n": int}, options={"write-only": True})
    written = [store_of(table).snapshots.require(table.write({"n": n})) for n in range(5)]
    for snapshot, watermark in zip(written, carried, strict=True):
        path = Path(table.location, "snapshot", f"snapshot-{snapshot.id}")
        path.write_bytes(snapshot._replace(watermark=watermark).to_json())
    store = store_of(catalog.table("numbers"))

    snapshot = first_reaching_watermark(store, sought, 1, store.snapshots.refresh().id)

    assert (snapshot and snapshot.id) == found
