import asyncio
from datetime import UTC, datetime

import pytest

from consumers import Consumer
from queue_gateway.http._positions import ReadPosition
from queue_tables.format.manifest import BucketId
from queue_tables.table import store_of
from tests.producers.faults import MovableClock, catalog_with, until
from tests.queue_gateway.http.client import ORDERS, RECORDS, ids_in, rows, served

BILLING = f"{ORDERS}/consumers/billing"


async def read_all(api, **query):
    page = await api.get(RECORDS, **query)
    records = page["records"]
    while not page["caught_up"]:
        page = await api.get(RECORDS, position=page["position"], max_records=query.get("max_records", 1000))
        records += page["records"]
    return records, page["position"]


async def test_pages_give_every_record_once_and_each_bucket_in_order(api, catalog):
    table = catalog.create_table("orders", {"id": int}, buckets=11, bucket_key="id")
    for first in range(0, 300, 100):
        table.write(rows(*range(first, first + 100)))

    records, _ = await read_all(api, max_records=7)

    assert sorted(record["value"]["id"] for record in records) == list(range(300))
    for bucket in range(11):
        offsets = [record["offset"] for record in records if record["bucket"] == bucket]
        assert offsets == list(range(len(offsets)))


async def test_a_page_ends_at_about_a_megabyte_but_holds_any_one_record(api, orders):
    orders.write([{"id": n, "user": "x" * 600_000} for n in range(5)])

    assert ids_in(await api.get(RECORDS)) == [0, 1]


async def test_reading_starts_at_an_offset_a_snapshot_a_time_or_the_end(api, orders):
    orders.write(rows(0, 1))
    written_at = orders.snapshots()["committed_at"][0].as_py()
    await until(lambda: (datetime.now(UTC) - written_at).total_seconds() > 0.002)
    time = datetime.now(UTC).isoformat()
    orders.write(rows(2, 3))
    starts = [{"offset": 3}, {"offset": 4, "bucket": 0}, {"start": 2}, {"start": time}, {"start": "latest"}]

    assert [ids_in(await api.get(RECORDS, **one)) for one in starts] == [[3], [], [2, 3], [2, 3], []]


async def test_a_position_keeps_its_choice_of_buckets_and_partition(api, catalog):
    table = catalog.create_table("orders", {"id": int, "day": str}, buckets=2, partition_by="day")
    position = (await api.get(RECORDS, bucket=1, partition="day=tue"))["position"]
    for number, (day, bucket) in enumerate([("mon", 1), ("tue", 0), ("tue", 1), ("tue", 1)]):
        table.write({"id": number, "day": day}, bucket=bucket)

    assert ids_in(await api.get(RECORDS, position=position)) == [2, 3]
    assert ids_in(await api.get(RECORDS, bucket=1, partition="day=tue", offset=1)) == [3]


@pytest.mark.parametrize(
    "query",
    [
        {"offset": 1},
        {"offset": 0, "start": "latest"},
        {"offset": -1},
        {"bucket": 1},
        {"partition": "day=mon"},
        {"start": "2025-03-31T14:30"},
        {"position": "1abc"},
        {"timeout": 61},
        {"max_records": 0},
    ],
    ids=str,
)
async def test_a_place_that_makes_no_sense_is_refused(api, orders, query):
    assert (await api.get(RECORDS, **query)).status == 400


async def test_a_position_from_a_newer_server_is_refused_as_such(api, orders):
    reply = await api.get(RECORDS, position="2" + (await api.get(RECORDS))["position"][1:])

    assert (reply.status, "upgrade this one" in reply["message"]) == (400, True)


async def test_a_position_with_a_partition_that_does_not_fit_the_table_is_refused(api, catalog):
    table = catalog.create_table("orders", {"id": int, "day": str}, partition_by="day")
    forged = ReadPosition(store_of(table).schemas.identity, {BucketId(b"short", 0): 1}, None, "day=mon", None)

    assert (await api.get(RECORDS, position=forged.text)).status == 400


async def test_a_position_from_a_table_that_was_replaced_is_refused(api, catalog, orders):
    position = (await api.get(RECORDS))["position"]
    catalog.drop_table("orders")
    catalog.create_table("orders", {"id": int})

    assert (await api.get(RECORDS, position=position)).status == 404


async def test_records_that_are_gone_give_410_with_the_earliest_offset(api, orders):
    orders.write(rows(0, 1))
    assert ids_in(await api.get(RECORDS)) == [0, 1]
    orders.write(rows(2), overwrite=True)

    gone = await api.get(RECORDS, offset=0)

    assert (gone.status, gone["earliest"]) == (410, 2)


async def test_reading_passes_over_the_gap_that_a_rollback_leaves(api, orders):
    first = orders.write(rows(0))
    orders.write(rows(1))
    assert ids_in(await api.get(RECORDS)) == [0, 1]
    orders.rollback(first)
    orders.write(rows(2))

    assert [(one["offset"], one["value"]["id"]) for one in (await api.get(RECORDS))["records"]] == [
        (0, 0),
        (2, 2),
    ]


async def test_a_position_inside_a_rollback_s_gap_is_refused_while_the_rows_around_it_are_cached(api, orders):
    kept = orders.write(rows(0))
    orders.write(rows(1, 2))
    inside = (await api.get(RECORDS, max_records=2))["position"]
    orders.rollback(kept)
    orders.write(rows(3, 4))

    records, _ = await read_all(api, max_records=1)

    assert [(one["offset"], one["value"]["id"]) for one in records] == [(0, 0), (3, 3), (4, 4)]
    assert (await api.get(RECORDS, position=inside)).status == 410


async def test_a_long_poll_ends_with_another_writer_s_commit_or_at_its_timeout(any_catalog):
    table = any_catalog.create_table("orders", {"id": int})
    async with served(any_catalog) as api:
        empty, feed = await api.get(RECORDS, timeout=0.05), await api.tables.feed("orders")
        poll = asyncio.create_task(api.get(RECORDS, position=empty["position"], timeout=60))
        await until(lambda: feed.waiters)
        table.write(rows(1))

        assert (ids_in(empty), ids_in(await poll)) == ([], [1])


async def test_a_primary_key_table_gives_its_rows_and_then_its_changes(api, catalog):
    table = catalog.create_table("orders", {"id": int, "n": int}, primary_key="id", buckets=2)
    for version in range(2):
        table.write([{"id": number, "n": version} for number in range(9)])

    state, position = await read_all(api, max_records=2)
    table.write({"id": 4}, kind="-D")
    [change] = (await api.get(RECORDS, position=position))["records"]

    assert sorted((one["offset"], *one["value"].values()) for one in state) == [
        (None, n, 1) for n in range(9)
    ]
    assert (change["kind"], change["value"]["id"]) == ("-D", 4)


async def test_a_consumer_id_gets_its_records_again_until_it_commits(api, orders):
    orders.write(rows(0, 1, 2))
    first = await api.get(RECORDS, consumer_id="billing", max_records=1)
    second = await api.get(RECORDS, consumer_id="billing", max_records=2)

    await api.post(f"{BILLING}/commit", {"position": second["position"]})
    late = await api.post(f"{BILLING}/commit", {"position": first["position"]})

    assert (ids_in(first), ids_in(second), late["offsets"][0]["offset"]) == ([0], [0, 1], 2)
    async with Consumer(orders, "billing") as consumer:
        assert [record.value["id"] for record in await consumer.poll(60)] == [2]
        assert (await api.post(f"{BILLING}/commit", {"position": second["position"]})).status == 409
        assert (await api.post(f"{BILLING}/reset", {"to": "earliest"})).status == 409


async def test_a_first_read_pins_the_id_s_records_until_it_is_deleted(api, orders):
    await api.get(RECORDS, consumer_id="billing")
    for number in range(3):
        orders.write(rows(number))

    assert orders.expire_snapshots(retain=1) == 0
    assert (await api.request("DELETE", BILLING)).status == 200
    assert orders.expire_snapshots(retain=1) == 2


async def test_polling_a_quiet_table_keeps_an_id_from_expiring(tmp_path):
    catalog = catalog_with(tmp_path, clock=(clock := MovableClock()))
    table = catalog.create_table("orders", {"id": int}, options={"consumer.expiration-time": "1 h"})
    table.write(rows(0))
    async with served(catalog) as api:
        for _ in range(3):
            await api.get(RECORDS, consumer_id="billing", start="latest")
            clock.ahead_seconds += 2000
            table.maintain()

            assert table.consumers()["consumer_id"].to_pylist() == ["billing"]


async def test_clients_share_an_id_by_taking_a_bucket_each(api, catalog):
    table = catalog.create_table("orders", {"id": int}, buckets=2)
    for bucket in range(2):
        table.write(rows(bucket), bucket=bucket)

    page = await api.get(RECORDS, consumer_id="billing", bucket=1)
    await api.post(f"{BILLING}/commit", {"position": page["position"]})

    assert (ids_in(page), ids_in(await api.get(RECORDS, consumer_id="billing"))) == ([1], [0])


@pytest.mark.parametrize(
    "reset", [{"to": 2}, {"offsets": [{"bucket": 0, "offset": 1}]}], ids=["to", "offsets"]
)
async def test_a_reset_moves_an_id_back_and_voids_positions_read_before_it(api, orders, reset):
    for number in range(3):
        orders.write(rows(number))
    page = await api.get(RECORDS, consumer_id="billing")
    await api.post(f"{BILLING}/commit", {"offsets": [{"bucket": 0, "offset": 3}]})

    await api.post(f"{BILLING}/reset", reset)

    assert (await api.post(f"{BILLING}/commit", {"position": page["position"]})).status == 409
    assert ids_in(await api.get(RECORDS, consumer_id="billing")) == [1, 2]


async def test_a_reset_says_when_it_creates_an_id_and_can_be_told_not_to(api, orders):
    refused = await api.post(f"{BILLING}/reset", {"to": "latest", "create": False})
    assert (refused.status, len(orders.consumers())) == (404, 0)

    assert [(await api.post(f"{BILLING}/reset", {"to": "latest"}))["created"] for _ in range(2)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("body", [{}, {"offsets": [{"bucket": 0, "offset": 1}]}, {"position": "x"}], ids=str)
async def test_a_bad_commit_creates_no_id(api, orders, body):
    assert ((await api.post(f"{BILLING}/commit", body)).status, len(orders.consumers())) == (400, 0)


async def test_events_follow_a_table_and_resume_on_another_server_from_the_last_id(api, catalog, orders):
    orders.write(rows(0))
    async with api.events(start="latest") as events:
        assert ids_in((await events.next())["data"]) == []
        await api.post(RECORDS, rows(1, 2))
        event = await events.next()
    orders.write(rows(3))

    async with (
        served(catalog) as other,
        other.events({"Last-Event-ID": event["id"]}, start="latest") as events,
    ):
        assert (ids_in(event["data"]), await events.ids(1)) == ([1, 2], [3])


async def test_many_followers_each_get_every_record_once(api, orders):
    async def follow(max_records):
        async with api.events(max_records=max_records) as events:
            return await events.ids(60)

    followers = asyncio.gather(*[follow(1 + number % 5) for number in range(40)])
    for first in range(0, 60, 6):
        await api.post(RECORDS, rows(*range(first, first + 6)))

    assert await followers == [list(range(60))] * 40


async def test_a_stream_ends_with_a_failure_when_its_table_is_dropped(api, orders):
    async with api.events() as events:
        await events.next()
        await api.request("DELETE", ORDERS)
        failure = await events.next()

        assert (failure["event"], failure["data"]["code"], await events.next()) == ("failure", 404, None)


async def test_a_quiet_stream_gets_comments_so_that_proxies_keep_it(catalog, orders):
    request = f"GET {ORDERS}/events HTTP/1.0\r\n\r\n".encode()
    async with served(catalog, heartbeat_seconds=0.01) as api, api.socket(request) as (reader, _):
        assert b'"records":[]' in await reader.readuntil(b"\n\n:\n\n")


async def test_partitions_that_share_a_folder_have_names_of_their_own(api, catalog):
    table = catalog.create_table("orders", {"id": int, "day": str}, partition_by="day")
    days = [None, "", " ", "__DEFAULT_PARTITION__", "%20"]
    table.write([{"id": number, "day": day} for number, day in enumerate(days)])

    names = {record["value"]["id"]: record["partition"] for record in (await api.get(RECORDS))["records"]}

    assert [names[number] for number in range(3)] == ["day=__DEFAULT_PARTITION__", "day=", "day=%20"]
    for number, name in names.items():
        assert ids_in(await api.get(RECORDS, partition=name, bucket=0, offset=0)) == [number]
