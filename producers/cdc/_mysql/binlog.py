"""MySQL's binary log as entries.

A position is the number of a log file, the offset at which a transaction starts, how far into that transaction
it has been read, or 0, and the file's stamp. Reading resumes at the start of the transaction.

An XA transaction is logged when it is prepared, but no query sees it until it is committed. So its rows are held
until then, and meanwhile the position to store ends in the file number and offset from which to read them again.
"""

import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from producers.cdc._model.errors import PositionLostError
from producers.cdc._model.pending import DELETE, UPDATE, Change
from producers.cdc._model.row_schemas import UNREADABLE
from producers.cdc._model.source import Doubt, LogEntry, Position
from producers.cdc._mysql import binlog_events as events
from producers.cdc._mysql.binlog_events import BinlogEvent, read_events
from producers.cdc._mysql.catalog import Cascade, TableName
from producers.cdc._mysql.charsets import BINARY, Charsets
from producers.cdc._mysql.rows import ROW_KINDS, RowReader
from producers.cdc._mysql.statements import with_effects_of
from producers.cdc._mysql.table_map import table_of

_TRANSACTION_HEADERS = (events.GTID, events.ANONYMOUS_GTID, events.TAGGED_GTID)
_TABLE_ID_BYTES = 6
MAX_HELD_BYTES = 32 * 2**20

_CASCADED = (
    "This server does not log what a foreign key's CASCADE or SET NULL does, as MySQL does from 9.6 on."
)
_ROLLED_BACK = (
    "The log has rows that were rolled back, as their transaction also wrote a table that cannot be."
)
_UNREADABLE = "The log has rows in a form that this version cannot read."
_RESTARTED = Doubt(
    "The server was restarted, and may have lost or left out a part of its log.", lambda _: True
)
_INCIDENT = Doubt("The server reports that it could not log some changes.", lambda _: True)


def file_number(name: str) -> int:
    return int(name.rpartition(".")[2])


def replaced_log(file: str) -> PositionLostError:
    return PositionLostError(
        f"The binary log {file} is no longer the file that was read under that name.",
        "RESET BINARY LOGS does that, and so does restoring the server from a backup.",
    )


@dataclass(frozen=True)
class FileStamp:
    """A mark that tells a log file from another of its name, as a reset numbers the files from 1 again.

    `first` is a checksum of the first transaction's header, which has its time in microseconds, or 0 before that.
    """

    created_at: int = 0
    first: int = 0

    def __int__(self) -> int:
        return self.created_at ^ self.first

    def after(self, found: BinlogEvent) -> "FileStamp":
        if self.first or found.type not in _TRANSACTION_HEADERS:
            return self
        data = found.packet[:-4]  # with its own checksum, every event would give the same
        return FileStamp(self.created_at, zlib.crc32(data) or 1)


def stamp_at(settings: Mapping[str, Any], file: str, offset: int) -> FileStamp:
    with closing(read_events(settings, file, events.FIRST_OFFSET)) as log:
        found = next(one for one in log if one.type == events.FORMAT_DESCRIPTION)
        stamp = FileStamp(found.timestamp)
        while not stamp.first and found.end < offset and found.file == file:
            stamp = stamp.after(found := next(log))
        return stamp


@dataclass
class BinlogScope:
    """The tables whose rows are wanted, and the foreign keys that change them unlogged.

    Both go by names after `fold`, which lowers them on a server that ignores their case.
    """

    database: str
    fold: Callable[[str], str]
    wanted: dict[TableName, str] = field(default_factory=dict)
    cascades: Mapping[TableName, list[Cascade]] = field(default_factory=dict)


@dataclass
class _XaTransaction:
    """An XA transaction that has not ended.

    `entries` has one for each row event and statement; those whose rows are not held mark their table stale.
    """

    start: Position
    entries: list[LogEntry] = field(default_factory=list)
    size_bytes: int = 0


class Binlog:
    """A reader of the binary log, which follows its transactions and keeps its position."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        start: tuple[str, int],
        stamp: FileStamp,
        scope: BinlogScope,
        charsets: Charsets,
    ) -> None:
        self._scope, self._charsets, self._rows = scope, charsets, RowReader(charsets)
        (self._file, offset), self._stamp = start, stamp
        self._position: Position = (file_number(self._file), offset, 0, int(stamp))
        self._undecided: dict[str, _XaTransaction] = {}  # oldest first
        self._open_xid: str | None = None
        self._is_in_transaction = False
        self._logged_at = 0.0
        self._table_maps: dict[bytes, tuple[TableName, bytes]] = {}  # of this transaction, by table ID
        self._events = read_events(settings, self._file, offset)
        self._steps = self._read()

    @property
    def position(self) -> Position:
        oldest = next(iter(self._undecided.values()), None)
        return self._position if oldest is None else self._position + oldest.start

    def entries(self, until: Position | None) -> Iterator[LogEntry]:
        while until is None or self._position < until:
            entry, is_idle = next(self._steps)
            yield entry
            if until is None and is_idle:
                return

    def close(self) -> None:
        self._events.close()

    def _read(self) -> Iterator[tuple[LogEntry, bool]]:
        """Each entry, and whether it only says that the log is silent."""
        for found in self._events:
            if not self._logged_at and found.type == events.QUERY:  # reading began inside a transaction
                self._logged_at = found.timestamp + 1
            if found.type == events.TABLE_MAP:
                database, table = map(self._scope.fold, table_of(found.body))
                self._table_maps[found.body[:_TABLE_ID_BYTES]] = (database, table), found.body
                continue
            for entry in self._read_rows(found) if found.type in ROW_KINDS else self._read_other(found):
                yield entry, found.type == events.HEARTBEAT

    def _read_rows(self, found: BinlogEvent) -> Iterator[LogEntry]:
        self._advance_within(found.progress)
        name, table_map = self._table_maps[found.body[:_TABLE_ID_BYTES]]
        held = None if self._open_xid is None else self._undecided[self._open_xid]
        if held is not None and name[0] == self._scope.database:
            # The table may be wanted by the time of the commit.
            if name not in self._scope.wanted or held.size_bytes >= MAX_HELD_BYTES:
                entry = self._entry_of(found, name, table_map, None)
                held.entries.append(entry._replace(stale=lambda one: self._scope.fold(one) == name[1]))
                return
            held.size_bytes += len(found.body)
        entry = self._entry_of(found, name, table_map, self._scope.wanted.get(name))
        if entry.table is None and entry.doubt is None:
            return
        if held is None:
            yield entry
        else:
            held.entries.append(entry)

    def _entry_of(self, found: BinlogEvent, name: TableName, table_map: bytes, table: str | None) -> LogEntry:
        """With the changes of `table`, and a doubt about the tables to which they cascade."""
        kind, cascades = ROW_KINDS[found.type], self._scope.cascades.get(name, ())
        may_cascade = kind == UPDATE and any(one.on_update for one in cascades)
        changes: list[Change] = []
        try:
            changes = self._rows.changes(found, table_map) if table or may_cascade else []
        except (*UNREADABLE, struct.error, StopIteration):
            cause, reached = _UNREADABLE, {name}.union(*(one.reached for one in cascades))
        else:
            acting = [
                one.reached
                for one in cascades
                if (kind == DELETE and one.on_delete) or (kind == UPDATE and one.follows(changes))
            ]
            cause, reached = _CASCADED, set().union(*acting)
        return LogEntry(
            self._position,
            table,
            changes if table else (),
            len(found.body),
            doubt=self._doubt(cause, reached),
            logged_at=self._logged_at,
        )

    def _doubt(self, cause: str, tables: set[TableName]) -> Doubt | None:
        scope = self._scope
        return Doubt(cause, lambda table: (scope.database, scope.fold(table)) in tables) if tables else None

    def _read_other(self, found: BinlogEvent) -> Iterator[LogEntry]:
        doubt = _INCIDENT if found.type == events.INCIDENT else None
        if found.type == events.FORMAT_DESCRIPTION and found.file != self._file:
            self._file, self._stamp = found.file, FileStamp(found.timestamp)
            doubt = _RESTARTED if events.marks_server_start(found) else None
        elif found.type in _TRANSACTION_HEADERS:
            self._stamp, self._logged_at = self._stamp.after(found), events.commit_time(found)
            self._table_maps = {}
        statement, query = None, ""
        if found.type in (events.QUERY, events.LOAD_QUERY):
            statement = events.statement_in(found)
            query = self._text_of(statement)
        if query.startswith("ROLLBACK"):  # also to a savepoint
            doubt = self._doubt(_ROLLED_BACK, {name for name, _ in self._table_maps.values()})
        yield from self._follow_transaction(found, query)
        if self._is_in_transaction:
            self._advance_within(found.progress)
        elif found.file == self._file:  # or else the next file's stamp is yet to come
            self._position = max(self._position, (file_number(self._file), found.end, 0, int(self._stamp)))
        entry = LogEntry(
            self._position,
            ends_transaction=not self._is_in_transaction,
            doubt=doubt,
            logged_at=self._logged_at,
        )
        if statement is not None and query != "BEGIN":
            entry = with_effects_of(query, statement, self._scope.database, entry)
        if self._open_xid is not None:
            self._undecided[self._open_xid].entries += [entry] if entry.stale or entry.doubt else []
        elif query or entry.ends_transaction:
            yield entry

    def _text_of(self, statement: events.Statement) -> str:
        """A statement is in its client's character set. It can hold bytes that are no text, but not in names."""
        if statement.text.isascii():
            return statement.text.decode()
        return self._charsets.decoder(statement.collation or BINARY)(statement.text)

    def _follow_transaction(self, found: BinlogEvent, query: str) -> Iterator[LogEntry]:
        if query.startswith("XA START "):
            self._is_in_transaction, self._open_xid = True, query.split(" ", 2)[2]
            self._undecided.pop(self._open_xid, None)
            self._undecided[self._open_xid] = _XaTransaction(self._position[:2])
        elif query == "BEGIN" or query.endswith("START TRANSACTION"):
            self._is_in_transaction = True
        elif query.startswith("XA COMMIT "):
            yield from self._commit_xa(query.split(" ", 2)[2], found)
        elif query.startswith("XA ROLLBACK "):
            self._undecided.pop(query.split(" ", 2)[2], None)
        elif query in ("COMMIT", "ROLLBACK") or found.type in (events.XID, events.XA_PREPARE):
            xid, self._open_xid, self._is_in_transaction = self._open_xid, None, False
            if xid is not None and (found.type != events.XA_PREPARE or found.body[0]):  # in one phase
                yield from self._commit_xa(xid, found)

    def _commit_xa(self, xid: str, found: BinlogEvent) -> Iterator[LogEntry]:
        if xid not in self._undecided:  # prepared before the part of the log that was read, in any table
            self._position = (self._position[0], found.end, 0, int(self._stamp))
            yield LogEntry(self._position, stale=lambda _: True)
            return
        for count, entry in enumerate(self._undecided[xid].entries):
            self._advance_within(found.progress + count)
            yield entry._replace(position=self._position, logged_at=self._logged_at)
        del self._undecided[xid]

    def _advance_within(self, end: int) -> None:
        """Move to an event's last byte. A stored position with its end and no stamp must not sort before that."""
        number, offset, _, stamp = self._position
        self._position = max(self._position, (number, offset, end - 1, stamp))
