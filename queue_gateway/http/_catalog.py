"""Creating, listing, describing and dropping tables, and creating and deleting their tags."""

from typing import Any

from aiohttp import web

from queue_async.threads import off_loop
from queue_gateway._tokens import Permission
from queue_gateway.http._json_schemas import (
    BOOLEAN,
    INTEGER,
    NUMBER,
    OFFSET,
    TEXT,
    TIME,
    about,
    answer,
    arguments,
    array_of,
    map_of,
    or_null,
)
from queue_gateway.http._responses import json_response
from queue_gateway.http._routing import Call, Routes
from queue_tables import AlreadyExistsError, Catalog, InvalidArgumentError, Table
from queue_tables.engine import description, full_name

routes = Routes()

_NAMES = array_of(TEXT)
_TYPE = about(TEXT, "As `qtab create` takes it, such as `int`, `str` or `DECIMAL(9, 2) NOT NULL`.")
DESCRIPTION = answer(
    table=TEXT,
    identity=about(TEXT, "It differs from that of an earlier table of the same name."),
    location=TEXT,
    buckets=about(INTEGER, "-1 for dynamic buckets."),
    bucket_key=_NAMES,
    primary_key=_NAMES,
    partition_by=_NAMES,
    event_time=or_null(TEXT),
    topic=about(BOOLEAN, "Whether it has Kafka's columns and routing."),
    watermark=or_null(TIME),
    snapshot_id=or_null(INTEGER),
    committed_at=or_null(TIME),
    committed_rows=about(
        INTEGER, "Ever committed, also to partitions that are gone or in aborted Kafka transactions."
    ),
    rows=about(INTEGER, "In the live data files."),
    files=INTEGER,
    size_bytes=INTEGER,
    columns=array_of(answer(name=TEXT, type=_TYPE)),
    options=map_of(TEXT),
)
UNREADABLE = array_of(answer(table=TEXT, message=TEXT))
_LAYOUT = {
    "buckets": INTEGER,
    "bucket_key": _NAMES,
    "primary_key": _NAMES,
    "partition_by": _NAMES,
    "event_time": TEXT,
    "options": map_of({"type": ["string", "integer", "boolean"]}),
}
_NEW_TABLE = arguments(
    "name",
    name=TEXT,
    columns=array_of(arguments("name", "type", name=TEXT, type=_TYPE)),
    topic=about(BOOLEAN, "Kafka's columns and routing, in place of `columns` and keys."),
    exist_ok=about(BOOLEAN, "Accept an existing table if it has this shape."),
    **_LAYOUT,
) | {"examples": [{"name": "orders", "columns": [{"name": "id", "type": "int"}], "buckets": 4}]}


@routes.add(
    "GET /v1/tables",
    Permission.READ,
    gives=answer(tables=array_of(DESCRIPTION), unreadable=UNREADABLE),
)
async def list_tables(call: Call) -> dict[str, Any]:
    """List the tables of all databases."""
    found, failed = await call.context.tables.for_each(description)
    return {
        "tables": list(found.values()),
        "unreadable": [{"table": name, "message": str(error)} for name, error in failed.items()],
    }


@routes.add("GET /v1/table-names", Permission.READ, gives=answer(tables=_NAMES))
async def list_table_names(call: Call) -> dict[str, Any]:
    """List only the tables' names, which costs far less than describing them."""
    return {"tables": await call.context.tables.names()}


@routes.add("POST /v1/tables", Permission.WRITE, takes=_NEW_TABLE, gives=DESCRIPTION, statuses=(201, 200))
async def create_table(call: Call) -> web.Response:
    """Create a table, and its database if need be. The status is 200 if `exist_ok` found it there."""
    catalog = call.context.tables.catalog
    try:
        table, status = await off_loop(_create, catalog, call.arguments, False), 201
    except AlreadyExistsError:
        if not call.arguments.get("exist_ok"):
            raise
        table, status = await off_loop(_create, catalog, call.arguments, True), 200
    await call.context.tables.table(table.name, fresh=True)
    call.context.survey.note_change(table.name)
    return json_response(await off_loop(description, table), status)


@routes.add("GET /v1/tables/{name}", Permission.READ, gives=DESCRIPTION)
async def describe_table(call: Call) -> dict[str, Any]:
    """Show a table's columns, layout, size and options."""
    return await off_loop(description, await call.table())


@routes.add("DELETE /v1/tables/{name}", Permission.WRITE, gives=answer(dropped=TEXT))
async def drop_table(call: Call) -> dict[str, Any]:
    """Delete a table with all its rows and consumer positions."""
    await call.context.tables.drop(call.name)
    call.context.survey.note_change(full_name(call.name))
    return {"dropped": call.name}


@routes.add(
    "POST /v1/tables/{name}/tags",
    Permission.WRITE,
    takes=arguments(
        "tag",
        tag=about(TEXT, "Its name.", examples=["audit"]),
        snapshot_id=about(OFFSET, "By default the latest."),
        lifetime=about(NUMBER, "The seconds after which it is deleted. By default it stays."),
    ),
    gives=answer(tag=TEXT, snapshot_id=INTEGER),
)
async def create_tag(call: Call) -> dict[str, Any]:
    """Keep a snapshot and its files under a name."""
    table, given = await call.table(), call.arguments
    snapshot_id = await off_loop(
        lambda: table.create_tag(given["tag"], given.get("snapshot_id"), lifetime=given.get("lifetime"))
    )
    return {"tag": given["tag"], "snapshot_id": snapshot_id}


@routes.add("DELETE /v1/tables/{name}/tags/{tag}", Permission.WRITE, gives=answer(deleted=TEXT))
async def delete_tag(call: Call) -> dict[str, Any]:
    """Delete a tag, and the files that only it kept."""
    name = call.request.match_info["tag"]
    await off_loop((await call.table()).delete_tag, name)
    return {"deleted": name}


def _create(catalog: Catalog, given: dict[str, Any], exist_ok: bool) -> Table:
    layout = {key: given[key] for key in _LAYOUT if key in given}
    columns = {column["name"]: column["type"] for column in given.get("columns", ())}
    if len(columns) < len(given.get("columns", ())):
        raise InvalidArgumentError("Two columns have the same name. Rename one.")
    if not given.get("topic"):
        return catalog.create_table(given["name"], columns, **layout, exist_ok=exist_ok)
    if columns or layout.keys() - {"buckets", "options"}:
        raise InvalidArgumentError(
            "A topic has Kafka's columns and routing. Give it only `buckets` and `options`."
        )
    return catalog.create_topic(given["name"], **layout, exist_ok=exist_ok)
