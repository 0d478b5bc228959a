"""The reading half of Paimon's REST catalog protocol.

It tells an engine where a table is, and its schema and latest snapshot. The engine then reads the files by
itself, with its own credentials. Its commits come here and are refused, because Paimon's writers do not keep
offsets. The journal is cut when an engine loads a table, so that its query has every acknowledged row.
"""

import json
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote_plus

from aiohttp import web

from queue_async.threads import off_loop
from queue_gateway._tokens import Permission
from queue_gateway.http._errors import HttpError, described
from queue_gateway.http._json_schemas import ANY_OBJECT
from queue_gateway.http._responses import json_response
from queue_gateway.http._routing import Call, Handler, Routes
from queue_tables import InvalidArgumentError, NotFoundError, Table
from queue_tables.engine import TableReader, store_of

Answer = dict[str, Any] | web.Response
TableHandler = Callable[[Call, Table, TableReader], Answer]

routes = Routes()

_PREFIX = "paimon"
_DATABASE = f"/v1/{_PREFIX}/databases/{{database}}"
_TABLE = f"{_DATABASE}/tables/{{table}}"
_AS_PAIMON: dict[str, Any] = {"needs": Permission.READ, "gives": ANY_OBJECT, "is_ours": False}
_MAX_PATTERN_CHARS = 200


def _get(path: str) -> Callable[[Handler], Handler]:
    return routes.add(f"GET {path}", **_AS_PAIMON)


@_get("/v1/config")
async def paimon_config(call: Call) -> dict[str, Any]:
    return {"defaults": {}, "overrides": {"prefix": _PREFIX}}


@_get(f"/v1/{_PREFIX}/databases")
async def paimon_databases(call: Call) -> dict[str, Any]:
    return _page(call, "databases", await _databases(call), "databaseNamePattern")


@_get(_DATABASE)
async def paimon_database(call: Call) -> Answer:
    name = call.request.match_info["database"]
    if name not in await _databases(call):
        return _missing("DATABASE", name)
    location = f"{call.context.tables.catalog.location}/{name}.db"
    return {"id": name, "name": name, "location": location, "options": {}, **_audit(0)}


@_get(f"{_DATABASE}/tables")
async def paimon_tables(call: Call) -> Answer:
    database = call.request.match_info["database"]
    if database not in await _databases(call):
        return _missing("DATABASE", database)
    found = await off_loop(call.context.tables.catalog.tables, database)
    return _page(call, "tables", (name.partition(".")[2] for name in found), "tableNamePattern")


def _has_none(plural: str, kind: str) -> None:
    """Add the routes of a kind of thing that no database has. Engines ask for these even in plain queries."""

    @_get(f"{_DATABASE}/{plural}")
    async def listing(call: Call) -> Answer:
        database = call.request.match_info["database"]
        return (
            _page(call, plural, ()) if database in await _databases(call) else _missing("DATABASE", database)
        )

    @_get(f"{_DATABASE}/{plural}/{{name}}")
    async def one(call: Call) -> Answer:
        return _missing(kind, call.request.match_info["name"])


_has_none("views", "VIEW")
_has_none("functions", "FUNCTION")


def _of_table(path: str) -> Callable[[TableHandler], None]:
    def register(read: TableHandler) -> None:
        @_get(_TABLE + path)
        async def handle(call: Call) -> Answer:
            database, name = call.request.match_info["database"], call.request.match_info["table"]
            try:
                table = await call.context.tables.table(f"{database}.{name}", fresh=True)
            except (NotFoundError, InvalidArgumentError):
                return _missing("TABLE", name)
            return await off_loop(read, call, table, TableReader(store_of(table)))

    return register


@_of_table("")
def _table(call: Call, table: Table, reader: TableReader) -> dict[str, Any]:
    reader.snapshot_listing.cut(only_if_due=False)
    schema, (database, _, name) = reader.store.definition.schema, table.name.partition(".")
    stored = json.loads(schema.to_json())
    return {
        "id": reader.table_identity,
        "database": database,
        "name": name,
        "path": table.location,
        "isExternal": False,  # to an external table, engines commit without asking the catalog
        "schemaId": schema.id,
        "schema": {
            key: stored.get(key) for key in ("fields", "partitionKeys", "primaryKeys", "options", "comment")
        },
        **_audit(schema.time_ms),
    }


@_of_table("/snapshot")
def _snapshot(call: Call, table: Table, reader: TableReader) -> Answer:
    reader.snapshot_listing.cut(only_if_due=True)  # a stream asks again and again
    latest = reader.snapshot_listing.latest()
    return _missing("SNAPSHOT", table.name) if latest is None else {"snapshot": latest}


@_of_table("/tags")
def _tags(call: Call, table: Table, reader: TableReader) -> dict[str, Any]:
    prefix = call.request.query.get("tagNamePrefix", "")
    return _page(call, "tags", (one for one in reader.snapshot_listing.tag_names() if one.startswith(prefix)))


@_of_table("/tags/{tag}")
def _tag(call: Call, table: Table, reader: TableReader) -> Answer:
    name = unquote_plus(call.request.rel_url.raw_name)  # Java sends a space as "+"
    snapshot = reader.snapshot_listing.tagged(name)
    return _missing("TAG", name) if snapshot is None else {"tagName": name, "snapshot": snapshot}


@routes.add(f"* /v1/{_PREFIX}/{{rest:.*}}", **_AS_PAIMON)
async def paimon_other(call: Call) -> dict[str, Any]:
    if call.request.method != "GET":
        raise HttpError(403, "ForbiddenError", "This catalog is read-only. Write through queue_tables.")
    # On this status, Paimon's clients look in the table's files instead.
    raise HttpError(
        501, "NotImplementedError", "This catalog serves only databases, tables, snapshots and tags."
    )


async def _databases(call: Call) -> list[str]:
    """The databases, always with `default`, which engines would otherwise try to create."""
    return sorted({"default", *await off_loop(call.context.tables.catalog.databases)})


def _page(call: Call, kind: str, names: Iterable[str], pattern_parameter: str = "") -> dict[str, Any]:
    """The page of a listing that the query asks for, of the names that match its SQL pattern."""
    query = call.request.query
    like = query.get(pattern_parameter, "%")[:_MAX_PATTERN_CHARS]
    pattern = re.sub(r"\\_|[%_*?\[]", lambda match: {"%": "*", "_": "?", "\\_": "_"}.get(match[0], "/"), like)
    found = sorted(name for name in names if name > query.get("pageToken", "") and fnmatchcase(name, pattern))
    most = query.get("maxResults", "")
    page = found[: int(most)] if re.fullmatch(r"[1-9][0-9]{0,8}", most) else found
    return {kind: page, "nextPageToken": page[-1] if len(page) < len(found) else None}


def _audit(time_ms: int) -> dict[str, Any]:
    return {"owner": "", "createdAt": time_ms, "createdBy": "", "updatedAt": time_ms, "updatedBy": ""}


def _missing(kind: str, name: str) -> web.Response:
    error = NotFoundError(f"There is no {kind.lower()} for the name {name!r:.200}.")
    return json_response({**described(error), "resourceType": kind, "resourceName": name}, 404)
