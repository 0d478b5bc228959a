"""MongoDB as a source: one change stream for the database.

A position is a resume token, whose text sorts in the stream's order and begins with its cluster time. Copies read
what a majority has, as the stream does, so neither sees a write that is later rolled back.
"""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

import bson
from bson import Timestamp, json_util
from bson.errors import BSONError, InvalidBSON
from bson.raw_bson import RawBSONDocument
from pymongo import MongoClient, errors

from producers._address import PASSWORD_VARIABLE
from producers.cdc._model.errors import PositionLostError, SourceError
from producers.cdc._model.omitted import Key
from producers.cdc._model.pending import DELETE, INSERT, UPDATE, Change
from producers.cdc._model.row_schemas import Row
from producers.cdc._model.source import (
    CONNECT_SECONDS,
    Completed,
    FindStored,
    LogEntry,
    Position,
    Source,
    SourceTable,
    other_failure,
    signature_of,
)
from producers.cdc._mongodb.documents import KEY, DocumentSchema, key_value
from producers.cdc._mongodb.updates import Update, Versions

_WAIT_MS = 100
_READ_BYTES = 16 * 2**20
_OLDEST_WIRE_VERSION = 17  # of MongoDB 6.0
_UNAUTHORIZED, _BAD_PASSWORD, _HISTORY_LOST = 13, 18, (280, 286)
_PASSING = (2, 43, 175, 237)  # a collection was dropped under a query, or a cursor was killed
_NO_SNAPSHOT = (72, 239, 246)  # the server cannot read as of that time, or no longer
_KINDS = {"insert": INSERT, "update": UPDATE, "replace": UPDATE, "delete": DELETE}
_SCHEMA = DocumentSchema()
# An event of over 16 MiB would end the stream, so an update keeps its description only if that is needed and fits.
_NEEDS_NO_DESCRIPTION = {"$or": ["$fullDocument", {"$gt": [{"$bsonSize": "$updateDescription"}, 15 * 2**20]}]}
_PIPELINE: list[Row] = [
    {"$match": {"operationType": {"$in": [*_KINDS, "drop", "rename", "dropDatabase", "invalidate"]}}},
    {"$set": {"updateDescription": {"$cond": [_NEEDS_NO_DESCRIPTION, "$$REMOVE", "$updateDescription"]}}},
]


class MongoDb(Source):
    """A MongoDB database, read through its change stream."""

    driver_errors = (errors.PyMongoError, BSONError)

    def connect(self) -> None:
        address = self.address
        parameters: dict[str, Any] = dict(address.parameters)
        if "serverselectiontimeoutms" not in map(str.lower, parameters):
            parameters["serverSelectionTimeoutMS"] = 1000 * CONNECT_SECONDS
        query = urlencode(parameters, quote_via=quote)
        credentials: dict[str, Any] = (
            {"username": address.user, "password": address.password} if address.user else {}
        )
        client: MongoClient[Row] = MongoClient(
            f"{address.scheme}://{address.hosts}/{quote(address.name, safe='')}?{query}",
            readConcernLevel="majority",
            readPreference="primary",
            datetime_conversion="DATETIME_AUTO",
            tz_aware=True,
            **credentials,
        )
        self._database = self._closers.enter_context(client)[address.name]
        hello = self._database.command("hello")
        if "setName" not in hello and hello.get("msg") != "isdbgrid":
            raise SourceError(
                f"{address} is a standalone server, which has no change streams. Restart it with "
                "--replSet rs0, and run rs.initiate() once."
            )
        if hello["maxWireVersion"] < _OLDEST_WIRE_VERSION:
            raise SourceError(f"{address} is older than MongoDB 6.0. Upgrade it.")
        self._check_spelling()
        self.identity = f"mongodb:{hello.get('setName', 'sharded')}/{address.name}"

    def tables(self) -> dict[str, SourceTable]:
        return {
            found["name"]: SourceTable(
                found["name"],
                (KEY,),
                _SCHEMA,
                signature_of(bytes(found["info"].get("uuid", b""))),
                None if found["type"] == "collection" else "A time series has no change stream.",
            )
            for found in self._database.list_collections()
            if found["type"] != "view" and not found["name"].startswith("system.")
        }

    def start(self, position: Position | None) -> None:
        raw: Any = self._database.codec_options.with_options(document_class=RawBSONDocument)
        self._stream: Any = self._closers.enter_context(
            self._database.with_options(raw).watch(
                _PIPELINE,
                show_expanded_events=True,  # for the paths of fields with dots in their names
                full_document="whenAvailable",
                start_after=None if position is None else {"_data": position[0]},
                max_await_time_ms=_WAIT_MS,
            )
        )
        self._unread: deque[LogEntry] = deque()
        self.position = position or ("",)
        if position is None:
            self._read_some()
            self.position, self._unread = self._unread[-1].position, deque()

    def entries(self, *, to_the_end: bool) -> Iterator[LogEntry]:
        end = self._majority_time() if to_the_end else Timestamp(0, 0)
        is_done = False
        while self._unread or not is_done:
            if not self._unread:
                is_drained = self._read_some()
                reached = _time_of(self._unread[-1].position)
                is_done = (is_drained and reached >= end) or (to_the_end and reached > end)
            entry = self._unread.popleft()
            self.position = max(self.position, entry.position)
            yield entry

    def chunk(self, table: SourceTable, after: Any, limit: int) -> tuple[list[Row], Any]:
        cursor = self._database[table.name].find().sort(KEY).hint([(KEY, 1)])
        if after is None:
            rows = list(cursor.limit(limit))
        else:  # `$gt` would stop at the end of the key's type, but a bound on the index does not
            rows = list(cursor.min([(KEY, json_util.loads(after))]).limit(limit + 1))
            rows = [row for row in rows if _exact_json(row[KEY]) != after]
        return rows, _exact_json(rows[-1][KEY]) if rows else after

    def fetch(self, table: SourceTable, keys: Sequence[Key]) -> list[Row]:
        return list(self._database[table.name].find({KEY: {"$in": [key_value(text) for (text,) in keys]}}))

    def complete(
        self, table: SourceTable, entries: Sequence[LogEntry], find: FindStored, *, is_in_sync: bool
    ) -> Completed:
        return Versions(find, partial(self._find_as_of, table.name), is_in_sync=is_in_sync).complete(entries)

    def explain(self, error: Exception) -> SourceError:
        details, code = getattr(error, "details", None), getattr(error, "code", None)
        reason = Exception(details.get("errmsg", error)) if isinstance(details, dict) else error
        said = f"{self.address} says: {self.address.without_secrets(reason).partition(', Topology Desc')[0]}."
        if code in _HISTORY_LOST:
            return PositionLostError(
                said, "Keep the oplog longer than any downtime, with replSetResizeOplog."
            )
        if code == _BAD_PASSWORD:
            return SourceError(
                f"{said} Check the user, ?authSource=, and the password in {PASSWORD_VARIABLE}."
            )
        if code == _UNAUTHORIZED:
            return SourceError(f"{said} Connect as a user with the role `read` on the database.")
        may_pass = code in _PASSING or isinstance(error, errors.ConnectionFailure)
        return other_failure(said, may_pass=may_pass)

    def _majority_time(self) -> Timestamp:
        hello = self._database.command("hello")
        latest: Timestamp = (
            hello["lastWrite"]["majorityOpTime"]["ts"] if "lastWrite" in hello else hello["operationTime"]
        )
        return latest

    def _check_spelling(self) -> None:
        """MongoDB forbids two names that differ only in case, but finds nothing under the wrong one."""
        name = self.address.name
        listed = self._database.client.list_databases(nameOnly=True, authorizedDatabases=True)
        for other in (one["name"] for one in listed):
            if other != name and other.lower() == name.lower():
                raise SourceError(
                    f"The server spells the database of {self.address} as {other}. Correct the URL."
                )

    def _read_some(self) -> bool:
        """Queue some entries, at least one. True if the stream has no more for now."""
        if not self._stream.alive:  # the database was dropped
            self.start((self._token(),))
        size_bytes, due_at = 0, time.monotonic() + _WAIT_MS / 1000
        while not self._unread or (
            size_bytes < _READ_BYTES and time.monotonic() < due_at and self._stream.alive
        ):
            if (event := self._stream.try_next()) is None:
                self._unread.append(LogEntry((self._token(),), ends_transaction=True))
                return True
            self._unread.append(self._entry_of(event))
            size_bytes += len(event.raw)
        return False

    def _token(self) -> str:
        assert self._stream.resume_token is not None
        return str(self._stream.resume_token["_data"])

    def _find_as_of(self, collection: str, ids: Sequence[Any], at: Timestamp) -> list[Row] | None:
        """None if the server has forgotten that time."""
        command = {
            "find": collection,
            "filter": {KEY: {"$in": ids}},
            "batchSize": len(ids) + 1,
            "readConcern": {"level": "snapshot", "atClusterTime": at},
        }
        try:
            return list(self._database.cursor_command(command, codec_options=self._database.codec_options))
        except errors.OperationFailure as error:
            if error.code not in _NO_SNAPSHOT:
                raise
        return None

    def _entry_of(self, raw: RawBSONDocument) -> LogEntry:
        """Events are decoded one by one, as a document in any collection can hold text that is not UTF-8."""
        try:
            event: Any = bson.decode(raw.raw, self._database.codec_options)
        except InvalidBSON:
            event = raw
        entry = LogEntry((event["_id"]["_data"],), ends_transaction="txnNumber" not in event)
        name, kind = event.get("ns", {}).get("coll"), _KINDS.get(event["operationType"])
        if kind is None or event is raw:  # dropped, renamed or unreadable
            return entry._replace(stale={name, event.get("to", {}).get("coll")}.__contains__)
        row = event.get("fullDocument") or {KEY: event["documentKey"][KEY]}
        change = Change(_SCHEMA, kind, row)
        if kind == UPDATE and not event.get("fullDocument"):
            change = Update(
                _SCHEMA, kind, row, description=event.get("updateDescription"), at=event["clusterTime"]
            )
        return entry._replace(table=name, changes=[change], size_bytes=len(raw.raw))


def _exact_json(value: Any) -> str:
    return json_util.dumps(value, json_options=json_util.CANONICAL_JSON_OPTIONS)


def _time_of(position: Position) -> Timestamp:
    return Timestamp(int(position[0][2:10], 16), int(position[0][10:18], 16))
