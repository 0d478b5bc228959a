"""PostgreSQL's replication stream, in version 1 of the `pgoutput` protocol.

A position is a transaction's commit LSN and the number of its changes read, or any LSN between transactions
and 0. Streaming from that LSN sends the transaction again from its start.
"""

import select
import struct
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import psycopg
from psycopg import errors, pq

from producers.cdc._model.errors import SourceError
from producers.cdc._model.pending import DELETE, INSERT, UPDATE, Change
from producers.cdc._model.row_schemas import Row, SourceColumn, TypedSchema
from producers.cdc._model.source import LogEntry, Position

_QUIET_SECONDS = 0.05
_SILENCE_SECONDS = 120.0
_DATA_HEADER_BYTES = 25
# The classes of SQLSTATE that may pass: connection, resources and shutdown. libpq gives a lost connection none.
_PASSING_CLASSES = ("08", "53", "57", "")
_KINDS = {b"I": INSERT, b"U": UPDATE, b"D": DELETE}

_Layout = list[tuple[str, int, int]]  # each column's name, type and modifier


class ExpectedTable(NamedTuple):
    """A table as the catalog last described it. The log describes it as it was at each change."""

    name: str
    layout: _Layout
    key: frozenset[str]
    partitions: Collection[int]
    is_refused: bool


class _LoggedRelation(NamedTuple):
    """A table as the log describes it. `identity` names the columns whose old values are logged."""

    name: str
    row_schema: TypedSchema
    layout: _Layout
    identity: set[str]


def lsn_number(text: str) -> int:
    high, _, low = text.partition("/")
    return int(high, 16) << 32 | int(low, 16)


def table_name(schema: str, name: str) -> str:
    name = f'"{name}"' if "." in name else name
    return name if schema == "public" else f"{schema}.{name}"


class ReplicationStream:
    """A reader of a slot's stream.

    psycopg has no replication cursor, so this drives the connection's COPY through its libpq layer.
    """

    def __init__(
        self,
        connection: psycopg.Connection[Any],
        slot: str,
        start: Position,
        column_for: Callable[[int, int], SourceColumn],
        decode_errors: str = "strict",
    ) -> None:
        self._decode_errors = decode_errors
        self._libpq, self._column_for = connection.pgconn, column_for
        self.position: Position = (start[0], 0)
        self._relations: dict[int, _LoggedRelation] = {}
        self._expected: Mapping[int, ExpectedTable] = {}
        self._announced: list[int] = []  # the relations described since the last change
        self._is_in_transaction = False
        self._released_lsn = 0
        lsn = f"{start[0] >> 32:X}/{start[0] & 0xFFFFFFFF:X}"
        command = (
            f"START_REPLICATION SLOT \"{slot}\" LOGICAL {lsn} (proto_version '1', publication_names '{slot}')"
        )
        result = self._libpq.exec_(command.encode())
        if result.status != pq.ExecStatus.COPY_BOTH:
            raise _error_of(result)

    def expect(self, tables: Mapping[int, ExpectedTable]) -> None:
        """A change that was made to a table in any other state marks it as stale.

        The catalog cannot show what was done and undone between two looks, such as a rename.
        """
        self._expected = tables

    def entries(self, until_lsn: int | None) -> Iterator[LogEntry]:
        heard_at, has_asked = time.monotonic(), False
        while self._is_in_transaction or until_lsn is None or self.position[0] < until_lsn:
            if (message := self._receive()) is not None:
                heard_at = time.monotonic()
                if entry := self._read(message):
                    yield entry
                if has_asked and until_lsn is None and not self._is_in_transaction:
                    return
            elif time.monotonic() - heard_at > _SILENCE_SECONDS:
                raise psycopg.OperationalError("the server has stopped answering")
            else:
                self._report(wants_reply=True)
                has_asked = True

    def release(self, lsn: int) -> None:
        if lsn > self._released_lsn:
            self._released_lsn = lsn
            self._report(wants_reply=False, flushed_lsn=lsn)

    def _receive(self) -> bytes | None:
        size, data = self._libpq.get_copy_data(1)
        if size == 0:
            select.select([self._libpq.socket], [], [], _QUIET_SECONDS)
            self._libpq.consume_input()
            size, data = self._libpq.get_copy_data(1)
        if size < 0:
            result = self._libpq.get_result()
            if result is not None and result.status == pq.ExecStatus.FATAL_ERROR:
                raise _error_of(result)
            raise psycopg.OperationalError("the server ended the replication stream")
        return bytes(data) if size else None

    def _report(self, *, wants_reply: bool, flushed_lsn: int = 0) -> None:
        """Tell the server how far the log has been read. Only `flushed_lsn` moves the slot.

        A server that shuts down waits until all it sent is flushed, or just read if no flush is reported.
        """
        lsns = self.position[0], flushed_lsn, flushed_lsn
        self._libpq.put_copy_data(struct.pack(">cQQQq?", b"r", *lsns, 0, wants_reply))
        self._libpq.flush()

    def _read(self, message: bytes) -> LogEntry | None:
        try:
            return self._read_message(message)
        except (ValueError, LookupError, struct.error) as error:
            raise SourceError(
                f"PostgreSQL sent a replication message that cannot be read ({type(error).__name__}). Nothing "
                "after it was applied. Connect to the server without a proxy, and run the sync again."
            ) from None

    def _read_message(self, message: bytes) -> LogEntry | None:
        if message[:1] == b"k":
            sent_lsn, _, wants_reply = struct.unpack_from(">Qq?", message, 1)
            entry = None if self._is_in_transaction else self._between_transactions(sent_lsn)
            if wants_reply:
                self._report(wants_reply=False)
            return entry
        tag, body = message[_DATA_HEADER_BYTES : _DATA_HEADER_BYTES + 1], message[_DATA_HEADER_BYTES + 1 :]
        if tag == b"B":
            self.position, self._is_in_transaction = (struct.unpack_from(">Q", body)[0], 0), True
        elif tag == b"C":
            self._is_in_transaction = False
            return self._between_transactions(struct.unpack_from(">Q", body, 9)[0])
        elif tag == b"R":
            self._read_relation(body)
        elif tag == b"T" or tag in _KINDS:
            self.position = (self.position[0], self.position[1] + 1)
            return self._read_truncation(body) if tag == b"T" else self._read_change(_KINDS[tag], body)
        return None

    def _between_transactions(self, lsn: int) -> LogEntry:
        self.position = max(self.position, (lsn, 0))
        return LogEntry(self.position, ends_transaction=True)

    def _read_relation(self, body: bytes) -> None:
        schema, name, rest = body[4:].split(b"\0", 2)
        count, rest, layout, identity = int.from_bytes(rest[1:3]), rest[3:], [], set()
        for _ in range(count):
            is_in_identity, (column, rest) = rest[0] & 1, rest[1:].split(b"\0", 1)
            (kind, modifier), rest = struct.unpack_from(">Ii", rest), rest[8:]
            layout.append((column.decode(), kind, modifier))
            if is_in_identity:
                identity.add(column.decode())
        row_schema = TypedSchema(
            {column: self._column_for(kind, modifier) for column, kind, modifier in layout}
        )
        oid = int.from_bytes(body[:4])
        self._relations[oid] = _LoggedRelation(
            table_name(schema.decode(), name.decode()), row_schema, layout, identity
        )
        self._announced.append(oid)

    def _read_truncation(self, body: bytes) -> LogEntry:
        oids = struct.unpack_from(f">{int.from_bytes(body[:4])}I", body, 5)
        self._announced.clear()
        stale = {name for oid in oids for name in self._stale_names(oid)}
        names = [self._relations[oid].name for oid in oids]
        return LogEntry(self.position, truncated=names, stale=stale.__contains__ if stale else None)

    def _read_change(self, kind: str, body: bytes) -> LogEntry:
        oid = int.from_bytes(body[:4])
        name, row_schema, _, identity = self._relations[oid]
        stale = self._stale_names(oid)
        self._announced.clear()
        expected = self._expected.get(oid)
        if stale and expected and (expected.is_refused or not expected.key <= identity):
            return LogEntry(self.position, stale=stale.__contains__)  # the change could hit the wrong row
        before: Row | None = None
        row, omitted, end = _read_tuple(body, 5, row_schema, self._decode_errors)
        if end < len(body):  # that was the old key, or the whole old row
            before, (row, omitted, _) = row, _read_tuple(body, end + 1, row_schema, self._decode_errors)
            row |= {column: before[column] for column in omitted if before.get(column) is not None}
            omitted = [column for column in omitted if column not in row]
        changes = [Change(row_schema, kind, row, before, omitted)]
        return LogEntry(self.position, name, changes, len(body), stale=stale.__contains__ if stale else None)

    def _stale_names(self, oid: int) -> tuple[str, ...]:
        """The tables that a change to this relation may leave different from the source."""
        relation, expected = self._relations[oid], self._expected.get(oid)
        if expected is None:
            return (relation.name,)
        is_as_expected = (
            not expected.is_refused
            and relation.name == expected.name
            and relation.layout == expected.layout
            and expected.key <= relation.identity
        )
        for other in self._announced:  # a partition is described before its first change, with its table
            if other != oid:
                is_as_expected &= (
                    other in expected.partitions and expected.key <= self._relations[other].identity
                )
        return () if is_as_expected else (relation.name, expected.name)


def _error_of(result: pq.abc.PGresult) -> psycopg.Error:
    """The error for a failed result. A code that psycopg does not know ends the sync, unless its class may pass."""
    state = (result.error_field(pq.DiagnosticField.SQLSTATE) or b"").decode()
    try:
        kind = errors.lookup(state)
    except KeyError:
        kind = psycopg.OperationalError if state[:2] in _PASSING_CLASSES else psycopg.DatabaseError
    return kind(pq.error_message(result))


def _read_tuple(
    body: bytes, start: int, row_schema: TypedSchema, decode_errors: str
) -> tuple[Row, list[str], int]:
    """The values, the columns whose TOAST value is unchanged and left out, and where the tuple ends."""
    row: Row = {}
    omitted, at = [], start + 2
    for name in row_schema.columns:
        form, at = body[at : at + 1], at + 1
        if form == b"t":
            end = at + 4 + int.from_bytes(body[at : at + 4])
            row[name], at = body[at + 4 : end].decode(errors=decode_errors), end
        elif form == b"u":
            omitted.append(name)
        elif form == b"n":
            row[name] = None
        else:
            raise ValueError(form)
    if at > len(body) or int.from_bytes(body[start : start + 2]) != len(row_schema.columns):
        raise ValueError("the row does not have its relation's columns")
    return row, omitted, at
