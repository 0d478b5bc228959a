import asyncio
import errno
import gzip
import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from queue_gateway import _tables
from queue_tables.engine import TableWriter
from queue_tables.table import store_of
from tests.producers.faults import until
from tests.producers.reading import commits_of
from tests.queue_gateway.http.client import (
    ARROW,
    JSON,
    LINES,
    RECORDS,
    arrow_stream,
    ids_in,
    rows,
    served,
    stored_ids,
)

KEY = {"Idempotency-Key": "order-1"}


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b'[{"id": 1}, {"id": 2}]', JSON),
        (
            json.dumps(rows(1, 2), indent=2).encode("utf-8-sig"),
            {"Content-Type": "application/json; charset=utf-8"},
        ),
        (b'{"id": 1}\n{"id": 2}\n', LINES),
        (b'{"id": 1}\r\n\r\n{"id": 2}', LINES),
        (
            gzip.compress(b'{"id": 1}\n') + gzip.compress(b'{"id": 2}\n'),
            {**LINES, "Content-Encoding": "gzip"},
        ),
        (arrow_stream(pa.table({"id": [1, 2]})), ARROW),
        (
            arrow_stream(
                pa.table({"id": [1, 2], "user": pa.array("ab").dictionary_encode()}), compression="zstd"
            ),
            ARROW,
        ),
    ],
    ids=["array", "as saved by an editor", "lines", "windows lines", "gzip", "arrow", "compressed arrow"],
)
async def test_every_kind_of_body_is_stored_and_answered_with_offsets(api, orders, body, headers):
    reply = await api.post_bytes(body, headers)

    assert (reply["rows"], reply["offsets"], stored_ids(orders)) == (2, [0, 1], [1, 2])


@pytest.mark.parametrize(
    ("body", "headers"),
    [(b"[]", JSON), (b"", LINES), (arrow_stream(pa.table({"id": [1]})[:0]), ARROW)],
    ids=["array", "lines", "arrow"],
)
async def test_a_request_with_no_records_commits_nothing(api, orders, body, headers):
    assert ((await api.post_bytes(body, headers))["offsets"], len(orders.snapshots())) == ([], 0)


async def test_the_answer_waits_for_the_commit_and_later_requests_share_the_next(api, orders, disk):
    with disk.hanging("link", "/journal/") as fault:
        first = asyncio.create_task(api.post(RECORDS, rows(0)))
        await fault.reached()
        later = asyncio.gather(*[api.post(RECORDS, rows(n)) for n in range(1, 30)])
        async with api.tables.appender("orders") as appender:
            await until(lambda: appender.queued_writes == 30)
        assert not first.done()

    assert {reply.status for reply in [await first, *await later]} == {200}
    assert [count for count, _ in commits_of(orders)] == [1, 29]


async def test_each_record_is_found_where_its_answer_says(any_catalog):
    any_catalog.create_table(
        "orders", {"id": int, "day": str}, buckets=3, bucket_key="id", partition_by="day"
    )
    requests = [[{"id": 10 * n + m, "day": "a/b"[m % 2 :]} for m in range(10)] for n in range(5)]
    async with served(any_catalog) as api:
        replies = await asyncio.gather(
            *[api.post(RECORDS, one, {"Idempotency-Key": str(one[0])}) for one in requests]
        )
        again = await api.post(RECORDS, requests[4], {"Idempotency-Key": str(requests[4][0])})
        page = await api.get(RECORDS)

    found = {(one["partition"], one["bucket"], one["offset"]): one["value"] for one in page["records"]}
    places = [zip(reply["partitions"], reply["buckets"], reply["offsets"], strict=True) for reply in replies]
    assert [[found[place] for place in one] for one in places] == requests
    assert again.body == {**replies[4].body, "duplicate": True}


async def test_values_of_every_type_are_read_as_they_were_sent(api, catalog):
    columns = {
        "id": int,
        "at": datetime,
        "day": date,
        "data": bytes,
        "price": "DECIMAL(30, 2)",
        "ratio": float,
    }
    table = catalog.create_table("orders", {**columns, "tags": "MAP<INT, ARRAY<STRING>>", "user": str})
    record = {
        "id": 2**63 - 1,
        "at": "2025-03-31T14:30:00.000001Z",
        "day": "2025-03-31",
        "data": "AP8=",
        "price": "12345678901234567890.12",
        "ratio": "NaN",
        "tags": {"1": ["a", None]},
        "user": 'Zoë "\u2028\n😀',
    }

    await api.post(RECORDS, record)

    assert (await api.get(RECORDS))["records"][0]["value"] == record
    [stored] = table.read(["at", "data", "price"]).to_pylist()
    assert list(stored.values()) == [
        datetime(2025, 3, 31, 14, 30, 0, 1, UTC),
        b"\0\xff",
        Decimal(record["price"]),
    ]


@pytest.mark.parametrize(
    ("bad", "field"),
    [
        ({"id": "7"}, "id"),
        ({"id": 1.5}, "id"),
        ({"id": 2**63}, "id"),
        ({"id": None}, "id"),
        ({"id": 1, "user": 5}, "user"),
        ({"id": 1, "usr": "ada"}, "usr"),
        ({"id": 1, "at": "2025-03-31T14:30:00"}, "at"),
        ({"id": 1, "user": "x" * 2000}, "user"),
        ({"id": 1, "_kind": "-D"}, "_kind"),
    ],
)
async def test_a_bad_row_rejects_its_own_request_with_row_and_field(api, catalog, bad, field):
    columns = {"id": "int NOT NULL", "user": str, "at": datetime}
    table = catalog.create_table("orders", columns, options={"queue.max-record-size": "1 kb"})

    before, refused, after = await asyncio.gather(
        *[api.post(RECORDS, one) for one in (rows(1), [*rows(8, 9), bad], rows(2))]
    )

    assert (refused.status, refused["row"], refused["field"]) == (400, 2, field)
    assert "--" not in refused["message"]
    assert (before.status, after.status, sorted(stored_ids(table))) == (200, 200, [1, 2])


@pytest.mark.parametrize(
    ("day", "ending"),
    [
        ("soon (see --help)", "with or without a time. Correct the value."),
        ("2025-02-30", "is not on the calendar. Correct the value."),
        ("03/04/2025", "could have the day or the month first."),
    ],
)
async def test_a_refusal_quotes_the_whole_value_and_advises_no_flag(api, catalog, day, ending):
    catalog.create_table("orders", {"day": "DATE"})

    message = (await api.post(RECORDS, [{"day": day}]))["message"]

    assert message.startswith(f"Row 0: Field 'day' has {day!r}, which ")
    assert message.endswith(ending)


async def test_a_bad_arrow_row_is_named_too(api, orders):
    refused = await api.post_bytes(arrow_stream(pa.table({"id": pa.array([1, 2**63], pa.uint64())})), ARROW)

    assert (refused.status, refused["row"], refused["field"]) == (400, 1, "id")


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (b'[{"id": 1},', JSON, 400),
        (b'[{"id": 1, "id": 2}]', JSON, 400),
        (b'[{"id": 1}, null]', JSON, 400),
        (b'{"user": "\xe9"}', JSON, 400),
        (gzip.compress(b'{"id": 1}\n' * 99)[:-9], {**LINES, "Content-Encoding": "gzip"}, 400),
        (arrow_stream(pa.table({"id": [1, 2]}))[:-20], ARROW, 400),
        (arrow_stream(pa.table({"user": ["zzzz"]})).replace(b"zzzz", b"\xff" * 4), ARROW, 400),
        (b'[{"id": 1}]', {"Content-Type": "text/plain"}, 415),
        (b'[{"id": 1}]', {**JSON, "Content-Encoding": "br"}, 415),
    ],
    ids=["cut", "key twice", "null", "latin-1", "cut gzip", "cut arrow", "arrow latin-1", "text", "brotli"],
)
async def test_a_damaged_body_stores_nothing(api, orders, body, headers, status):
    assert ((await api.post_bytes(body, headers))["code"], stored_ids(orders)) == (status, [])


async def test_a_bucket_can_be_chosen_only_where_no_key_decides_it(api, catalog):
    catalog.create_table("orders", {"id": int}, buckets=4)
    catalog.create_table("keyed", {"id": int}, buckets=4, bucket_key="id")

    assert (await api.post(RECORDS, rows(1, 2), bucket=3))["buckets"] == [3, 3]
    assert (await api.post(RECORDS, rows(1), bucket=4)).status == 400
    assert (await api.post("/v1/tables/keyed/records", rows(1), bucket=0)).status == 400


async def test_a_primary_key_table_takes_kinds_and_gives_rows_by_key(api, catalog):
    catalog.create_table(
        "orders", {"id": int, "day": date, "user": str}, primary_key=["id", "day"], buckets=-1
    )
    ada, bo = ({"id": number, "day": "2025-03-31"} for number in (1, 2))

    reply = await api.post(
        RECORDS, [{**ada, "user": "ada"}, {**bo, "user": "bo"}, {**bo, "_kind": "-D"}], KEY
    )
    found = [
        await api.get("/v1/tables/orders/row", key=key)
        for key in (json.dumps(ada), json.dumps(bo), '{"id":1}', "1")
    ]

    assert (reply["rows"], reply["buckets"], reply["offsets"]) == (3, None, None)
    assert [one.status for one in found] == [200, 404, 400, 400]
    assert found[0]["value"] == {**ada, "user": "ada"}


async def test_one_idempotency_key_sent_to_two_servers_at_once_is_stored_once(api, catalog, orders):
    async with served(catalog) as other:
        replies = await asyncio.gather(*[one.post(RECORDS, rows(1, 2), KEY) for one in [api, other] * 5])

    assert sorted(reply["duplicate"] for reply in replies) == [False] + [True] * 9
    assert ([reply["offsets"] for reply in replies], stored_ids(orders)) == ([[0, 1]] * 10, [1, 2])


async def test_an_idempotency_key_cannot_be_used_for_other_records(api, orders):
    await api.post(RECORDS, rows(1), KEY)

    assert ((await api.post(RECORDS, rows(2), KEY)).status, stored_ids(orders)) == (422, [1])


async def test_a_failing_disk_gives_503_and_the_retry_is_stored(api, orders, disk):
    with disk.failing("create", "/journal/", errno.EACCES):
        refused = await api.post(RECORDS, rows(1), KEY)

    assert (refused.status, refused["error"], refused.headers["Retry-After"]) == (
        503,
        "CommitFailedError",
        "1",
    )
    assert (await api.post(RECORDS, rows(1), KEY))["offsets"] == [0]


async def test_a_column_that_another_process_adds_can_be_used_at_once(api, orders):
    await api.post(RECORDS, rows(1))
    assert ids_in(await api.get(RECORDS)) == [1]
    orders.add_column("note", str)

    await api.post(RECORDS, {"id": 2, "note": "new"})

    assert [record["value"]["note"] for record in (await api.get(RECORDS))["records"]] == [None, "new"]


async def test_a_retry_gets_its_first_answer_though_its_records_no_longer_fit(api, orders):
    record = {"id": 1, "user": "ada"}
    first = await api.post(RECORDS, record, KEY)
    orders.drop_column("user")
    await api.get(RECORDS)

    retry, new = (
        await api.post(RECORDS, record, KEY),
        await api.post(RECORDS, record, {"Idempotency-Key": "new"}),
    )

    assert retry.body == {**first.body, "duplicate": True}
    assert (new.status, new["row"], new["field"]) == (400, 0, "user")
    assert stored_ids(orders) == [1]


async def test_a_bucket_that_another_process_adds_can_be_used_at_once(api, orders):
    await api.post(RECORDS, rows(1))
    orders.rescale(4)

    assert (await api.post(RECORDS, rows(2), bucket=3))["buckets"] == [3]


async def test_idempotency_keys_from_a_newer_version_are_refused(api, orders):
    TableWriter(store_of(orders), "gateway-receipts").append(marker={"version": 2})

    reply = await api.post(RECORDS, rows(1), {"Idempotency-Key": "a"})

    assert (reply.status, len(orders.read())) == (422, 0)
    assert "Upgrade queue_tables" in reply["message"]


async def test_an_error_has_the_name_of_a_public_class(api, orders):
    reply = await api.post_bytes(b'{"id": 1}\n{"id": oops}')

    assert (reply.status, reply["error"]) == (400, "InvalidRecordError")


@pytest.mark.parametrize("primary_key", [None, "id"])
@pytest.mark.parametrize("is_arrow", [False, True], ids=["json", "arrow"])
async def test_a_record_sent_after_a_schema_change_is_read_under_it(
    api, catalog, monkeypatch, is_arrow, primary_key
):
    async def send(**record):
        body = arrow_stream(pa.Table.from_pylist([record])) if is_arrow else json.dumps(record)
        return await api.post_bytes(body, ARROW if is_arrow else JSON)

    monkeypatch.setattr(_tables, "TRUSTED_SECONDS", 600)
    table = catalog.create_table(
        "orders", {"id": int, "price": int, "weight": "FLOAT"}, primary_key=primary_key
    )
    await send(id=0)

    table.rename_column("price", "old_price")
    table.add_column("price", int)
    await send(id=1, price=5)
    table.widen_column("weight", float)
    await send(id=2, weight=0.1)
    table.rename_column("price", "cost")
    refused = await send(id=3, price=5)

    assert (refused.status, refused["field"]) == (400, "price")
    assert table.read().to_pylist()[1:] == [
        {"id": 1, "old_price": None, "weight": None, "cost": 5},
        {"id": 2, "old_price": None, "weight": 0.1, "cost": None},
    ]
