"""Routes about the server itself."""

from itertools import chain
from typing import Any

from aiohttp import web

from queue_async.threads import off_loop
from queue_gateway._tokens import Permission
from queue_gateway.http._json_schemas import INTEGER, TEXT, about, answer
from queue_gateway.http._metrics import Sample, samples_of
from queue_gateway.http._routing import Call, Routes
from queue_tables import __version__

routes = Routes()


@routes.add("GET /healthz", Permission.NONE, gives=answer(status=TEXT))
async def check_health(call: Call) -> dict[str, Any]:
    """Answer while the server takes requests. It needs no token, and does not touch the warehouse."""
    return {"status": "ok"}


@routes.add(
    "GET /v1/server",
    Permission.READ,
    gives=answer(
        version=TEXT,
        warehouse=TEXT,
        permission=about(TEXT, "What this request's token allows.", enum=["read", "write"]),
        max_body_bytes=INTEGER,
    ),
)
async def describe_server(call: Call) -> dict[str, Any]:
    """Show the server's version and warehouse, and what the token may do."""
    return {
        "version": __version__,
        "warehouse": call.context.tables.catalog.location,
        "permission": call.permission.name.lower(),
        "max_body_bytes": call.context.limits.body_bytes,
    }


@routes.add("GET /metrics", Permission.READ, gives=TEXT, media_type="text/plain")
async def get_metrics(call: Call) -> web.Response:
    """Get metrics in Prometheus's text format."""
    found, failed = await call.context.tables.for_each(samples_of)
    unreadable: list[Sample] = [("table_readable", (name,), 0) for name in failed]
    text = await off_loop(call.context.metrics.text, chain(*found.values(), unreadable))
    return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
