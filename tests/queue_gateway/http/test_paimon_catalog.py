import asyncio
import json
import subprocess
from pathlib import Path

import pytest

from queue_gateway._tokens import Tokens
from tests.queue_gateway.http.client import rows, served
from tests.queue_tables.journal.helpers import NEVER_DUE, Appender
from tests.support import installed_tool

DEFAULT = "/v1/paimon/databases/default"


async def test_pypaimon_finds_and_reads_tables_by_name_but_cannot_change_them(catalog):
    orders = catalog.create_table("shop.orders", {"id": int, "day": str}, buckets=2, partition_by="day")
    orders.write({"id": 1, "day": "mon"})
    orders.create_tag("first")
    orders.write({"id": 2, "day": "mon"})
    catalog.create_table("shop.users", {"id": int, "name": str}, primary_key="id").write(rows(7, 7, 8))
    catalog.create_table("shop.empty", {"id": int})
    program = [
        installed_tool("references/bin/python"),
        "-I",
        Path(__file__).with_name("paimon_rest_client.py"),
    ]

    async with served(catalog, Tokens(["writer"], ["reader"])) as api:
        output = await asyncio.to_thread(subprocess.check_output, [*program, api.url])

    assert json.loads(output) == {
        "databases": ["default", "shop"],
        "database": "shop",
        "tables": ["empty", "orders", "users"],
        "pages": [["empty", "orders"], ["users"]],
        "like": ["orders"],
        "ids": {"empty": [], "orders": [1, 2], "users": [7, 8]},
        "tags": ["first"],
        "tagged": 1,
        "partitions": [{"day": "mon"}],
        "failures": [
            "TableNotExistException",
            "DatabaseNotExistException",
            "TableNoPermissionException",
            "NotAuthorizedException",
        ],
    }
    assert len(orders.read()) == 2


async def test_a_table_is_not_external_so_that_engines_send_their_commits_here(catalog):
    catalog.create_table("orders", {"id": int})

    async with served(catalog) as api:
        assert (await api.get(f"{DEFAULT}/tables/orders"))["isExternal"] is False
        assert (await api.post(f"{DEFAULT}/tables/orders/commit", {})).status == 403


@pytest.mark.parametrize(("plural", "kind"), [("views", "VIEW"), ("functions", "FUNCTION")])
async def test_a_database_has_no_views_or_functions(catalog, plural, kind):
    async with served(catalog) as api:
        listing, one = await api.get(f"{DEFAULT}/{plural}"), await api.get(f"{DEFAULT}/{plural}/id")
        elsewhere = await api.get(f"/v1/paimon/databases/absent/{plural}")

    assert (listing.status, listing[plural]) == (200, [])
    assert (one.status, one["resourceType"]) == (404, kind)
    assert (elsewhere.status, elsewhere["resourceType"]) == (404, "DATABASE")


@pytest.mark.parametrize("space", ["+", "%20"])
async def test_an_hourly_tag_is_found_however_its_space_is_sent(catalog, space):
    orders = catalog.create_table("orders", {"id": int})
    orders.write({"id": 1})
    orders.create_tag("2025-03-31 14")

    async with served(catalog) as api:
        tag = await api.get(f"{DEFAULT}/tables/orders/tags/2025-03-31{space}14")

    assert (tag["tagName"], tag["snapshot"]["id"]) == ("2025-03-31 14", 1)


async def test_loading_a_table_cuts_its_journal_and_a_streams_poll_waits_until_that_is_due(catalog):
    appender = Appender(catalog.create_table("orders", {"n": int}, options=NEVER_DUE))
    appender.append_each([1, 2])

    async with served(catalog) as api:
        assert (await api.get(f"{DEFAULT}/tables/orders/snapshot")).status == 404
        await api.get(f"{DEFAULT}/tables/orders")
        assert (await api.get(f"{DEFAULT}/tables/orders/snapshot"))["snapshot"]["recordCount"] == 2

        appender.table.set_options({"queue.snapshot-interval": "1 ms"})
        appender.append_each([3])
        assert (await api.get(f"{DEFAULT}/tables/orders/snapshot"))["snapshot"]["recordCount"] == 3
