import asyncio
import json
import subprocess
from pathlib import Path

from queue_gateway._tokens import Tokens
from tests.queue_gateway.http.client import rows, served
from tests.support import installed_tool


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
