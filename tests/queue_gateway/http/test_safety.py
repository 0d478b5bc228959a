from importlib.resources import files

import pytest

from queue_gateway import serving
from queue_gateway._tokens import Permission, Tokens
from queue_gateway.http import Limits
from queue_gateway.http._app import ROUTES
from queue_tables import InvalidArgumentError
from tests.queue_gateway.http.client import ORDERS, RECORDS, ids_in, rows, served, stored_ids

TOKENS = Tokens(["writer"], ["reader"])
NAMES = {"name": "orders", "consumer_id": "billing", "database": "default", "table": "orders", "tag": "t"}
CALLS = [(route, route.path.format(**NAMES)) for route in ROUTES if route.method != "*"]


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


async def test_every_route_but_health_needs_a_token_and_every_change_a_read_write_one(catalog, orders):
    async with served(catalog, TOKENS) as api:
        for route, path in CALLS:
            for headers in ({}, bearer("wrong"), bearer(""), {"Authorization": "Basic writer"}):
                status = (await api.request(route.method, path, headers=headers)).status
                assert status == (200 if path == "/healthz" else 401), path
            if route.method != "GET":
                assert route.needs == Permission.WRITE
                assert (await api.request(route.method, path, headers=bearer("reader"))).status == 403

        assert (await api.post(RECORDS, rows(1), bearer("writer"))).status == 200
        assert ids_in(await api.get(RECORDS, bearer("reader"))) == [1]
        assert (await api.get("/v1/server", bearer("reader")))["permission"] == "read"


async def test_a_read_only_token_reads_at_a_consumer_id_but_cannot_create_one(catalog, orders):
    orders.reset_consumer("billing", "earliest")
    async with served(catalog, TOKENS) as api:
        replies = [await api.get(RECORDS, bearer("reader"), consumer_id=name) for name in ("billing", "new")]

    assert ([reply.status for reply in replies], len(orders.consumers())) == ([200, 404], 1)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"},
        {"Host": "other.example"},
        {"Host": "other.example", "Origin": "http://other.example"},
        {"Host": "localhost.other.example:80"},
        {"Host": "localhost@other.example"},
    ],
    ids=str,
)
async def test_another_origin_or_a_foreign_host_can_neither_read_nor_write(api, orders, headers):
    for method, path in [*((route.method, path) for route, path in CALLS), ("OPTIONS", RECORDS)]:
        reply = await api.request(method, path, json=rows(1), headers=headers)

        assert (reply.status, reply.headers.get("Access-Control-Allow-Origin")) == (403, None), path
    assert stored_ids(orders) == []


async def test_the_console_s_own_origin_and_allowed_names_are_let_in(catalog, orders):
    async with served(catalog, allowed_hosts=["Queue.Example"]) as api:
        for headers in (
            {"Origin": api.url, "Sec-Fetch-Site": "same-origin"},
            {"Host": "localhost:9"},
            {"Host": "[::1]:9"},
            {"Host": "queue.example", "Origin": "https://queue.example"},
        ):
            assert (await api.post(RECORDS, rows(1), headers)).status == 200


@pytest.mark.parametrize(
    "name", ["..", "%2E%2E", "..%2F..%2Foutside", "a%2Fb", "..%5Coutside", "%00", "a" * 300]
)
async def test_names_cannot_leave_the_warehouse(api, orders, tmp_path, name):
    (tmp_path / "outside/schema").mkdir(parents=True)
    before, plain = set(tmp_path.rglob("*")), name.replace("%2F", "/").replace("%2E", ".")
    for request in (
        f"DELETE /v1/tables/{name}",
        f"GET /v1/tables/{name}.orders",
        f"GET {RECORDS}?consumer_id={name}",
        f"DELETE {ORDERS}/consumers/{name}",
        f"GET /v1/paimon/databases/{name}/tables",
        f"GET /v1/paimon/databases/default/tables/orders/tags/{name}",
        f"GET /{name}/_console.py",
    ):
        async with api.socket(f"{request} HTTP/1.0\r\n\r\n".encode()) as (reader, _):
            assert (await reader.readline()).split()[1] in (b"400", b"404"), request

    assert (await api.post("/v1/tables", {"name": plain, "topic": True})).status == 400
    assert set(tmp_path.rglob("*")) == before


async def test_no_response_lets_a_browser_run_a_record_s_text(api, orders):
    await api.post(RECORDS, {"user": "<script>alert(1)</script>\n\ndata: forged"})

    for reply in (await api.get(RECORDS), await api.get(RECORDS, start="<script>")):
        assert (reply.headers["Content-Type"], reply.headers["X-Content-Type-Options"]) == (
            "application/json",
            "nosniff",
        )
    async with api.events() as events:
        assert (await events.next())["data"]["records"][0]["value"]["user"].endswith("\n\ndata: forged")


async def test_the_console_needs_no_token_can_be_linked_to_and_loads_only_its_own_files(catalog):
    index = files("queue_gateway").joinpath("console/static/index.html").read_text()
    async with served(catalog, TOKENS) as api:
        page = await api.get("/", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"})
        framed = await api.get("/", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"})

    policy = dict(rule.split(" ", 1) for rule in page.headers["Content-Security-Policy"].split("; "))
    assert (page.body, framed.status) == (index, 403)
    assert (policy["default-src"], policy["script-src"], policy["frame-ancestors"]) == (
        "'none'",
        "'self'",
        "'none'",
    )


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0"])
async def test_an_address_that_others_can_reach_needs_a_token(catalog, monkeypatch, host):
    monkeypatch.setattr(serving, "HttpServer", lambda *_, **__: pytest.fail("It would have listened."))
    settings = serving.GatewaySettings(host, 0, Tokens(), None, (), Limits(), None, None, True)

    with pytest.raises(InvalidArgumentError, match="needs a token"):
        await serving.serving(catalog, settings).__aenter__()
