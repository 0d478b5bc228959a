"""MySQL's binary log as entries.

A position is the number of a log file, the offset at which a transaction starts, how far into that transaction
it has been read, or 0, and the file's stamp. Reading resumes at the start of the transaction.

An XA transaction is logged when it is prepared, but no query sees it until it is committed. So its rows are held
until then, and meanwhile the position to store ends in the file number and offset from which to read them again.
"""

import secrets
import zlib
from collections.abc import Container, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import pymysql
from pymysqlreplication import BinLogStreamReader, event, row_event

from producers.cdc._errors import PositionLostError
from producers.cdc._mysql_rows import RowReader
from producers.cdc._mysql_statements import with_effects_of
from producers.cdc._source import Entry, Position

_HEARTBEAT_SECONDS = 0.1
_FIRST_OFFSET = 4
_TRANSACTION_HEADERS = (33, 34, 42)  # a GTID: plain, anonymous or tagged
_COMPRESSED_TRANSACTION = 40
_MAX_HELD_BYTES = 32 * 2**20


def file_number(name: str) -> int:
    return int(name.rpartition(".")[2])


def replaced_log(file: str) -> PositionLostError:
    return PositionLostError(
        f"The binary log {file} is no longer the file that was read under that name.",
        "RESET BINARY LOGS does that, and so does restoring the server from a backup.",
    )


@dataclass(frozen=True)
class Stamp:
    """Tells a log file from another of its name, as a reset numbers the files from 1 again.

    `first` is a checksum of the first transaction's header, which has its time in microseconds, or 0 before that.
    """

    created_at: int = 0
    first: int = 0

    def __int__(self) -> int:
        return self.created_at ^ self.first

    def after(self, found: Any) -> "Stamp":
        if self.first or found.event_type not in _TRANSACTION_HEADERS:
            return self
        data = found.packet.get_all_data()[:-4]  # with its own checksum, every event would give the same
        return Stamp(self.created_at, zlib.crc32(data) or 1)


def stamp_at(settings: Mapping[str, Any], file: str, offset: int) -> Stamp:
    with closing(_open(settings, file, _FIRST_OFFSET, [])) as reader:
        while not isinstance(found := _next_event(reader), event.FormatDescriptionEvent):
            pass
        stamp = Stamp(found.timestamp)
        while not stamp.first and reader.log_pos < offset and reader.log_file == file:
            stamp = stamp.after(_next_event(reader))
        return stamp


@dataclass
class _XaTransaction:
    """`entries` has one for each row event and statement; those whose rows are not held mark their table stale."""

    start: Position
    entries: list[Entry] = field(default_factory=list)
    size_bytes: int = 0


class Binlog:
    def __init__(
        self,
        settings: Mapping[str, Any],
        database: str,
        start: tuple[str, int],
        stamp: Stamp,
        wanted: Container[str],
    ) -> None:
        self._settings, self._database, self._wanted = settings, database, wanted
        (self._file, offset), self._stamp = start, stamp
        self._position: Position = (file_number(self._file), offset, 0, int(stamp))
        self._has_connected = self._is_in_transaction = False
        self._undecided: dict[str, _XaTransaction] = {}  # oldest first
        self._open_xid: str | None = None
        self._rows = RowReader()
        self._reader = _open(settings, self._file, offset, [database])
        self._steps = self._read()

    @property
    def position(self) -> Position:
        oldest = next(iter(self._undecided.values()), None)
        return self._position if oldest is None else self._position + oldest.start

    def entries(self, until: Position | None) -> Iterator[Entry]:
        while until is None or self._position < until:
            entry, is_idle = next(self._steps)
            yield entry
            if until is None and is_idle:
                return

    def close(self) -> None:
        self._reader.close()

    def _read(self) -> Iterator[tuple[Entry, bool]]:
        """Each entry, and whether it only says that the log is silent."""
        while True:
            found = _next_event(self._reader)
            is_idle = isinstance(found, event.HeartbeatLogEvent)
            self._follow_file(found)
            is_rows = isinstance(found, row_event.RowsEvent)
            for entry in self._read_rows(found) if is_rows else self._read_other(found):
                yield entry, is_idle

    def _follow_file(self, found: Any) -> None:
        if not isinstance(found, event.FormatDescriptionEvent):
            self._stamp = self._stamp.after(found)
        elif self._reader.log_file != self._file:
            self._file, self._stamp = self._reader.log_file, Stamp(found.timestamp)
        elif not self._has_connected:
            self._has_connected = True
        # The driver has connected again without a word, as it does after a reset.
        elif stamp_at(self._settings, self._file, self._reader.log_pos) != self._stamp:
            raise replaced_log(self._file)

    def _read_rows(self, found: Any) -> Iterator[Entry]:
        self._advance_within(found.packet.log_pos)
        entry, is_wanted = Entry(self._position, found.table), found.table in self._wanted
        if self._open_xid is None:
            if is_wanted:
                yield entry._replace(changes=self._rows.changes(found), size_bytes=found.event_size)
            return
        held = self._undecided[self._open_xid]
        if is_wanted and held.size_bytes < _MAX_HELD_BYTES:
            held.size_bytes += found.event_size
            held.entries.append(
                entry._replace(changes=self._rows.changes(found), size_bytes=found.event_size)
            )
        else:
            held.entries.append(Entry(self._position, stale={found.table}.__contains__))

    def _read_other(self, found: Any) -> Iterator[Entry]:
        if found.event_type == _COMPRESSED_TRANSACTION:
            cause = "The binary log holds a compressed transaction, which cannot be read."
            raise PositionLostError(cause, "Keep binlog_transaction_compression OFF in every session.")
        query = found.query if isinstance(found, event.QueryEvent) else ""
        yield from self._follow_transaction(found, query)
        if self._is_in_transaction:
            self._advance_within(found.packet.log_pos)
        elif self._reader.log_file == self._file:  # or else the next file's stamp is yet to come
            place = (file_number(self._file), self._reader.log_pos, 0, int(self._stamp))
            self._position = max(self._position, place)
        entry = Entry(self._position, ends_transaction=not self._is_in_transaction)
        if query:
            entry = with_effects_of(query, found.schema.decode(errors="replace"), self._database, entry)
        if self._open_xid is not None:
            self._undecided[self._open_xid].entries += [entry] if entry.stale else []
        elif query or entry.ends_transaction:
            yield entry

    def _follow_transaction(self, found: Any, query: str) -> Iterator[Entry]:
        if query.startswith("XA START "):
            self._is_in_transaction, self._open_xid = True, query.split(" ", 2)[2]
            self._undecided.pop(self._open_xid, None)
            self._undecided[self._open_xid] = _XaTransaction(self._position[:2])
        elif query == "BEGIN" or query.endswith("START TRANSACTION"):
            self._is_in_transaction = True
        elif query.startswith("XA COMMIT "):
            yield from self._commit_xa(query.split(" ", 2)[2], found.packet.log_pos)
        elif query.startswith("XA ROLLBACK "):
            self._undecided.pop(query.split(" ", 2)[2], None)
        elif query in ("COMMIT", "ROLLBACK") or isinstance(found, event.XidEvent | event.XAPrepareEvent):
            xid, self._open_xid, self._is_in_transaction = self._open_xid, None, False
            if xid is not None and getattr(found, "one_phase", True):
                yield from self._commit_xa(xid, found.packet.log_pos)

    def _commit_xa(self, xid: str, end: int) -> Iterator[Entry]:
        if xid not in self._undecided:  # prepared before the part of the log that was read, in any table
            self._position = (self._position[0], end, 0, int(self._stamp))
            yield Entry(self._position, stale=lambda _: True)
            return
        for count, entry in enumerate(self._undecided[xid].entries):
            self._advance_within(end + count)
            yield entry._replace(position=self._position)
        del self._undecided[xid]

    def _advance_within(self, end: int) -> None:
        """To the event's last byte: a stored position that has its end and no stamp must not sort before this."""
        number, offset, _, stamp = self._position
        self._position = max(self._position, (number, offset, end - 1, stamp))


def _open(settings: Mapping[str, Any], file: str, offset: int, databases: list[str]) -> Any:
    return BinLogStreamReader(
        dict(settings),
        server_id=2**30 + secrets.randbelow(2**30),  # the server drops a replica whose id another takes
        log_file=file,
        log_pos=offset,
        resume_stream=True,
        blocking=True,
        only_schemas=databases,
        filter_non_implemented_events=False,
        slave_heartbeat=_HEARTBEAT_SECONDS,
        enable_logging=False,
        pymysql_wrapper=_connect,
    )


def _next_event(reader: Any) -> Any:
    if (found := reader.fetchone()) is None:
        raise ConnectionError("the server ended the binary log stream")
    return found


def _connect(db: str | None = None, **settings: Any) -> Any:
    """The log's driver passes `db`, which PyMySQL has deprecated."""
    return pymysql.connect(database=db, **settings)
