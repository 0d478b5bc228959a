"""MongoDB as a source: one change stream for the database.

A position is a resume token, whose text sorts in the stream's order and begins with its cluster time. Copies read
what a majority has, as the stream does, so neither sees a write that is later rolled back.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any
from urllib.parse import quote, urlencode

import bson
from bson import Timestamp, json_util
from pymongo import MongoClient, errors

from producers.cdc._address import PASSWORD_VARIABLE
from producers.cdc._documents import KEY, DocumentShape, key_text, key_value
from producers.cdc._errors import PositionLostError, SourceError, SourceUnavailableError
from producers.cdc._gaps import Key
from producers.cdc._pending import DELETE, INSERT, UPDATE, Change
from producers.cdc._shapes import Row
from producers.cdc._source import CONNECT_SECONDS, Entry, Position, Source, SourceTable, signature_of

_WAIT_MS = 100
_EVENTS_PER_LOOKUP = 500
_CHUNK_BYTES = 64 * 2**20
_OLDEST_WIRE_VERSION = 17  # of MongoDB 6.0
_UNAUTHORIZED, _BAD_PASSWORD, _HISTORY_LOST = 13, 18, (280, 286)
_PASSING = (2, 43, 175, 237)  # a collection was dropped under a query, or a cursor was killed
_NO_SNAPSHOT = (72, 239, 246)  # the server cannot read as of that time, or no longer
_KINDS = {"insert": INSERT, "update": UPDATE, "replace": UPDATE, "delete": DELETE}
_SHAPE = DocumentShape()


class MongoDb(Source):
    driver_errors = (errors.PyMongoError,)

    @cached_property
    def _closers(self) -> ExitStack:
        return ExitStack()

    def connect(self) -> None:
        address = self.address
        given = {name.lower() for name in address.parameters}
        defaults = (
            {}
            if "serverselectiontimeoutms" in given
            else {"serverSelectionTimeoutMS": 1000 * CONNECT_SECONDS}
        )
        query = urlencode(address.parameters | defaults, quote_via=quote)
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
        self._watched: set[str] = set()
        self._read_ahead_to = Timestamp(0, 0)
        hello = self._database.command("hello")
        if "setName" not in hello and hello.get("msg") != "isdbgrid":
            raise SourceError(
                f"{address} is a standalone server, which has no change streams. Restart it with "
                "--replSet rs0, and run rs.initiate() once."
            )
        if hello["maxWireVersion"] < _OLDEST_WIRE_VERSION:
            raise SourceError(f"{address} is older than MongoDB 6.0. Upgrade it.")
        self.identity = f"mongodb:{hello.get('setName', 'sharded')}/{address.name}"

    def tables(self) -> dict[str, SourceTable]:
        return {
            found["name"]: SourceTable(
                found["name"],
                (KEY,),
                _SHAPE,
                signature_of(bytes(found["info"].get("uuid", b""))),
                None if found["type"] == "collection" else "A time series has no change stream.",
            )
            for found in self._database.list_collections()
            if found["type"] != "view" and not found["name"].startswith("system.")
        }

    def start(self, position: Position | None) -> None:
        self._stream = self._closers.enter_context(
            self._database.watch(
                [{"$project": {"updateDescription": 0}}],
                full_document="whenAvailable",
                start_after=None if position is None else {"_data": position[0]},
                max_await_time_ms=_WAIT_MS,
            )
        )
        self._unread: list[Entry] = []
        self.position = position or ("",)
        if position is None:
            self._read_some()
            self.position, self._unread = self._unread[-1].position, []

    def watch(self, tables: Sequence[SourceTable]) -> bool:
        self._watched |= {table.name for table in tables}
        return False

    def entries(self, *, to_the_end: bool) -> Iterator[Entry]:
        end = self._majority_time() if to_the_end else Timestamp(0, 0)
        is_done = False
        while self._unread or not is_done:
            if not self._unread:
                is_drained = self._read_some()
                reached = _time_of(self._unread[-1].position)
                is_done = (is_drained and reached >= end) or (to_the_end and reached > end)
            entry = self._unread.pop(0)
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
        return self._find(table.name, [key_value(text) for (text,) in keys])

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
        if code in _PASSING or isinstance(error, errors.ConnectionFailure):
            return SourceUnavailableError(f"{said} Check the URL, and that the server is running.")
        return SourceError(f"{said} Correct that, and run the sync again.")

    def close(self) -> None:
        with suppress(errors.PyMongoError):
            self._closers.close()

    def _majority_time(self) -> Timestamp:
        hello = self._database.command("hello")
        latest: Timestamp = (
            hello["lastWrite"]["majorityOpTime"]["ts"] if "lastWrite" in hello else hello["operationTime"]
        )
        return latest

    def _find(self, collection: str, ids: Sequence[Any]) -> list[Row]:
        return list(self._database[collection].find({KEY: {"$in": ids}}))

    def _read_some(self) -> bool:
        """Queue some entries, at least one. True if the stream has no more for now."""
        if not self._stream.alive:  # the database was dropped
            self.start((self._token(),))
        events: list[Row] = []
        size_bytes, due_at = 0, time.monotonic() + _WAIT_MS / 1000
        while not events or (
            len(events) < _EVENTS_PER_LOOKUP
            and size_bytes < _CHUNK_BYTES
            and time.monotonic() < due_at
            and self._stream.alive
        ):
            if (event := self._stream.try_next()) is None:
                self._unread += [*self._entries_of(events), Entry((self._token(),), ends_transaction=True)]
                return True
            event["size_bytes"] = len(bson.encode(event.get("fullDocument") or {}))
            size_bytes += event["size_bytes"]
            events.append(event)
        self._unread += self._entries_of(events)
        return False

    def _token(self) -> str:
        assert self._stream.resume_token is not None
        return str(self._stream.resume_token["_data"])

    def _add_post_images(self, events: Sequence[Row]) -> None:
        """Unless its collection keeps them, an updated document is read as of a time before it changed again.

        Of a document's updates that no read can tell apart, as in one transaction, only the last gets it.
        """
        waiting: dict[tuple[str, str], Row] = {}
        at = Timestamp(0, 0)
        writes = (
            one for one in events if one["operationType"] in _KINDS and one["ns"]["coll"] in self._watched
        )
        for when, group in groupby(writes, itemgetter("clusterTime")):
            last = {(one["ns"]["coll"], key_text(one["documentKey"][KEY])): one for one in group}
            if when > self._read_ahead_to and not waiting.keys().isdisjoint(last):
                self._look_up(waiting, at)
                if when > self._read_ahead_to:  # or else that read came too late
                    waiting = {}
            for document, event in last.items():
                if overtaken := waiting.pop(document, None):
                    overtaken["fullDocument"] = None
                if event["operationType"] == "update" and not event.get("fullDocument"):
                    waiting[document], at = event, when
        self._look_up(waiting, at)

    def _look_up(self, updates: Mapping[tuple[str, str], Row], at: Timestamp) -> None:
        wanted: dict[str, list[Any]] = {}
        for (name, _), event in updates.items():
            wanted.setdefault(name, []).append(event["documentKey"][KEY])
        for name, ids in wanted.items():
            for row in self._find_as_of(name, ids, at):
                if update := updates.get((name, key_text(row[KEY]))):
                    update["fullDocument"] = row

    def _find_as_of(self, collection: str, ids: Sequence[Any], at: Timestamp) -> list[Row]:
        """Or as they are now, if the server has forgotten. No later read then goes back before that."""
        command = {
            "find": collection,
            "filter": {KEY: {"$in": ids}},
            "batchSize": len(ids) + 1,
            "readConcern": {"level": "snapshot", "atClusterTime": max(at, self._read_ahead_to)},
        }
        try:
            return list(self._database.cursor_command(command, codec_options=self._database.codec_options))
        except errors.OperationFailure as error:
            if error.code not in _NO_SNAPSHOT:
                raise
        rows = self._find(collection, ids)
        self._read_ahead_to = self._majority_time()
        return rows

    def _entries_of(self, events: Sequence[Row]) -> Iterator[Entry]:
        self._add_post_images(events)
        for event in events:
            entry = Entry((event["_id"]["_data"],), ends_transaction="txnNumber" not in event)
            name, kind = event.get("ns", {}).get("coll"), _KINDS.get(event["operationType"])
            if kind is None:  # dropped or renamed
                names = {name, event.get("to", {}).get("coll")}
                yield entry._replace(stale=names.__contains__)
                continue
            row = {KEY: event["documentKey"][KEY]} if kind == DELETE else event.get("fullDocument")
            size_bytes = event["size_bytes"] or len(bson.encode(row or {}))
            yield entry._replace(
                table=name, changes=[Change(_SHAPE, kind, row)] if row else (), size_bytes=size_bytes
            )


def _exact_json(value: Any) -> str:
    return json_util.dumps(value, json_options=json_util.CANONICAL_JSON_OPTIONS)


def _time_of(position: Position) -> Timestamp:
    return Timestamp(int(position[0][2:10], 16), int(position[0][10:18], 16))
