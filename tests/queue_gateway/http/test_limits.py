import asyncio
import gzip
import io
import json
import os
import random
import ssl
from contextlib import AsyncExitStack

import pyarrow as pa
import pytest

from queue_gateway import _appender
from queue_gateway._appender import Appender
from queue_gateway.http import _decoder
from queue_tables.table import store_of
from tests.producers.faults import until
from tests.queue_gateway.http.client import (
    ARROW,
    JSON,
    ORDERS,
    RECORDS,
    arrow_stream,
    memory_traced,
    post_head,
    rows,
    served,
    stored_ids,
)

HEALTH = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"


async def status_from(reader):
    return int((await reader.readline()).split()[1])


async def test_a_body_that_is_too_large_is_refused_before_it_is_sent(api, orders):
    async with api.socket(post_head(16 * 2**20 + 1)) as (reader, _):
        assert await status_from(reader) == 413


async def test_a_body_is_refused_once_it_passes_the_limit_however_it_is_packed(catalog, orders):
    async def chunks():
        for _ in range(20):
            yield b" " * 10_000

    wide = pa.table({"user": ["x" * 200_000]})
    async with served(catalog, body_bytes=100_000) as api:
        replies = [
            await api.post_bytes(chunks()),
            await api.post_bytes(gzip.compress(b" " * 20_000_000), {**JSON, "Content-Encoding": "gzip"}),
            await api.post_bytes(arrow_stream(wide, compression="zstd"), ARROW),
            await api.post_bytes(
                arrow_stream(pa.table({"user": wide["user"].dictionary_encode()}), compression="lz4"), ARROW
            ),
        ]

        assert ([reply.status for reply in replies], api.server.context.held_body_bytes) == ([413] * 4, 0)


@pytest.mark.parametrize(
    "table",
    [
        pa.table({"id": pa.nulls(100_001)}),
        pa.table({"user": pa.DictionaryArray.from_arrays([0] * 90_000, ["x" * 100_000])}),
        pa.table({"id": pa.ListArray.from_arrays([0, 10**8], pa.nulls(10**8))}),
    ],
    ids=["records", "a repeated value", "values"],
)
async def test_a_small_arrow_stream_that_stands_for_too_much_is_refused(api, orders, table):
    assert (await api.post_bytes(arrow_stream(table), ARROW)).status == 413


async def test_too_many_json_records_are_refused(api, orders):
    assert (await api.post_bytes(b"{}" * 100_001)).status == 413


@pytest.mark.parametrize("depth", [40, 300_000])
async def test_deep_nesting_is_refused(api, orders, depth):
    nested = b'{"user":' + b"[" * depth + b"]" * depth + b"}"

    refused = await api.post_bytes(nested)

    assert (refused.status, "limit of 32 levels" in refused["message"]) == (400, True)
    assert (await api.request("POST", "/v1/tables", data=nested, headers=JSON)).status == 400


async def test_a_connection_over_the_limit_gets_503_until_another_closes(catalog):
    async with served(catalog, connections=3) as api:
        async with AsyncExitStack() as sockets:
            statuses = [
                await status_from((await sockets.enter_async_context(api.socket(HEALTH)))[0])
                for _ in range(4)
            ]
        await until(lambda: not api.server.connections)

        assert (statuses, await api.metric("qtab_http_refused_connections_total")) == (
            [200, 200, 200, 503],
            1,
        )


async def test_tls_handshakes_count_as_connections(catalog):
    async with served(
        catalog, ssl_context=ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), connections=1
    ) as api:
        async with api.socket() as (silent, _), api.socket() as (refused, _):
            await until(lambda: refused.at_eof() or refused.exception())

            assert not silent.at_eof()
        await until(lambda: not api.server.admitted_count)


async def test_a_client_that_stalls_in_its_headers_or_body_is_let_go(catalog, orders):
    async with (
        served(catalog, patience_seconds=0.2) as api,
        api.socket(HEALTH[:20]) as (in_headers, _),
        api.socket(post_head(100) + b"[") as (in_body, _),
    ):
        await until(lambda: in_headers.at_eof() or in_headers.exception())

        assert await status_from(in_body) == 408


async def test_a_follower_that_takes_nothing_holds_about_a_page_and_is_then_let_go(catalog, orders):
    orders.write([{"id": number, "user": os.urandom(5000).hex()} for number in range(3000)])
    async with served(catalog, patience_seconds=1) as api:
        most_bytes = 0

        def is_let_go():
            nonlocal most_bytes
            transports = [one.transport for one in api.server.connections if one.transport]
            most_bytes = max([most_bytes, *(one.get_write_buffer_size() for one in transports)])
            return most_bytes and not transports

        async with api.socket(f"GET {ORDERS}/events HTTP/1.0\r\n\r\n".encode()):
            await until(is_let_go)

    assert most_bytes < 2 * 2**20


async def test_a_table_that_cannot_keep_up_gives_429_and_stores_only_what_it_took(
    api, orders, disk, monkeypatch
):
    monkeypatch.setattr(_appender, "BUFFER_BYTES", 1000)
    with disk.hanging("link", "/journal/") as fault:
        taken = asyncio.create_task(api.post(RECORDS, rows(1)))
        await fault.reached()
        refused = await api.post(RECORDS, rows(2))

    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    assert ((await taken).status, stored_ids(orders)) == (200, [1])


async def test_a_server_that_holds_too_many_bodies_gives_503(catalog, orders):
    async with served(catalog, body_bytes=1000, all_bodies_bytes=1000) as api:
        async with api.socket(post_head(1000) + b" " * 999):
            await until(lambda: api.server.context.held_body_bytes == 999)
            assert (await api.post(RECORDS, rows(1))).status == 503
        await until(lambda: not api.server.context.held_body_bytes)

        assert (await api.post(RECORDS, rows(1))).status == 200


async def test_a_client_that_leaves_keeps_its_turn_until_its_large_body_is_decoded(orders, monkeypatch):
    decoder, appender, body = (
        _decoder.Decoder(),
        Appender(store_of(orders)),
        arrow_stream(pa.table({"id": [1]})),
    )
    begun, may_end = asyncio.Queue(), asyncio.Event()

    async def slowly(work):
        begun.put_nowait(work)
        await may_end.wait()
        return work()

    monkeypatch.setattr(_decoder, "off_loop", slowly)
    *leaving, staying = [asyncio.create_task(decoder.from_arrow(appender, body, 2**20)) for _ in range(3)]
    for request in leaving:
        await begun.get()
        request.cancel()
    await asyncio.wait(leaving)
    for _ in range(5):
        await asyncio.sleep(0)

    assert begun.empty()
    may_end.set()
    assert len(await staying) == 1


@pytest.mark.parametrize("form", ["array", "lines"])
async def test_a_large_json_body_gives_its_rows_wherever_it_is_cut(api, catalog, form):
    table = catalog.create_table("orders", {"id": int, "notes": list[str]}, primary_key="id")
    pick = random.Random(0)
    records = [{"id": n, "notes": ["".join(pick.choices('{}[],:"\\é\n', k=300))]} for n in range(4000)]
    texts = [json.dumps(one, ensure_ascii=False) for one in [*records, {"id": 0, "_kind": "-D"}]]

    def body(*more):
        return (
            "\r\n".join([*texts, *more]) if form == "lines" else f"[{','.join([*texts, *more])}]"
        ).encode()

    refused = await api.post_bytes(body('{"id": "x"}'))
    assert (refused["row"], refused["field"], (await api.post_bytes(body()))["rows"]) == (4001, "id", 4001)
    assert table.read().to_pylist() == records[1:]


async def test_a_json_record_with_too_many_values_is_refused_but_punctuation_in_text_is_not_counted(
    api, orders
):
    refused = await api.post_bytes(b'[{"id": 1}, {"user": [%b{}]}]' % (b"{}," * 600_000))
    stored = await api.post(RECORDS, {"ID": 1, "user": '\\"{},' * 600_000})

    assert (refused.status, refused["row"], "keys and values" in refused["message"]) == (400, 1, True)
    assert stored.status == 200


@pytest.mark.parametrize("headers", [JSON, {**JSON, "Idempotency-Key": "a"}], ids=["plain", "with a key"])
@pytest.mark.full
async def test_a_refused_body_is_never_parsed_whole_and_is_freed_at_once(api, catalog, headers):
    catalog.create_table("orders", {"lists": list[list[int]]})
    body = io.BytesIO((b'{"lists": [%b[]]}\n' % (b"[]," * 200)) * 5000 + b'{"unknown": 1}')
    size_bytes = len(body.getvalue())
    await api.post(RECORDS, {"unknown": 1}, headers)

    with memory_traced() as traced:
        assert (await api.post_bytes(body, headers))["row"] == 5000
        held_bytes, most_bytes = traced()

    assert (held_bytes < size_bytes / 2, most_bytes < 12 * size_bytes) == (True, True), (
        held_bytes,
        most_bytes,
    )


@pytest.mark.parametrize("item", [b"{}", b"null"])
async def test_the_fields_that_json_leaves_out_of_structs_count_as_values(api, catalog, item):
    wide = pa.struct([(f"f{n}", pa.bool_()) for n in range(1000)])
    catalog.create_table("orders", pa.schema({"many": pa.list_(wide)}))

    refused = await api.post_bytes(b'{"many": [%b]}' % b",".join([item] * 10_001))

    assert (refused.status, "10,000,000 values" in refused["message"]) == (413, True)
