"""MySQL as a source. It only reads, and takes no lock beyond those of a plain SELECT."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

import pymysql

from producers._address import PASSWORD_VARIABLE
from producers.cdc._model.errors import PositionLostError, SourceError
from producers.cdc._model.omitted import Key
from producers.cdc._model.row_schemas import Row
from producers.cdc._model.source import (
    CONNECT_SECONDS,
    LogEntry,
    Position,
    Source,
    SourceTable,
    TableError,
    other_failure,
)
from producers.cdc._model.values import clock_text
from producers.cdc._mysql.binlog import Binlog, BinlogScope, FileStamp, file_number, replaced_log, stamp_at
from producers.cdc._mysql.catalog import quoted, read_cascades, read_tables
from producers.cdc._mysql.charsets import Charsets
from producers.cdc._mysql.sessions import Sessions
from producers.cdc._mysql.types import base_name
from queue_tables import InvalidArgumentError

_NEEDED = {"binlog_format": "ROW", "binlog_row_image": "FULL", "binlog_row_metadata": "FULL"}
_PARAMETERS = ("ssl_ca", "ssl_cert", "ssl_key", "ssl_verify_identity", "unix_socket")
_ANSWER_SECONDS = 300
_SETTLE_SECONDS = 30.0
_UNLIMITED = 2**64 - 1
_KEEP_THE_LOG = "Set binlog_expire_logs_seconds above the longest downtime."

_BAD_PASSWORD, _NO_DATABASE, _BAD_SYNTAX, _LOG_UNREADABLE = 1045, 1049, 1064, 1236
_DENIED = (1044, 1142, 1143, 1227)
_PASSING = (1040, 1053, 1054, 1146, 1205, 1317, 1412, 2003, 2006, 2013, 4031)

# Whatever the server has set for new sessions. Older servers lack some of these.
_SESSION = {
    "time_zone": "+00:00",
    "sql_mode": "",
    "autocommit": "ON",
    "transaction_isolation": "READ-COMMITTED",
    "max_execution_time": 0,
    "wait_timeout": 86_400,
    "information_schema_stats_expiry": 0,
    "show_gipk_in_create_table_and_information_schema": "ON",
}
_COMMITTING = """
    SELECT ID FROM information_schema.PROCESSLIST
    WHERE STATE = 'waiting for handler commit' OR STATE LIKE 'Waiting for semi-sync ACK%'
"""


class MySql(Source):
    """A MySQL database, read through its binary log."""

    driver_errors = (pymysql.MySQLError, ConnectionError)
    omits_only_unchanged = False

    def connect(self) -> None:
        self._types: dict[str, dict[str, str]] = {}
        self._open_session()
        self._sessions = Sessions(self._query)
        if "server_uuid" not in self._variables or "binlog_row_metadata" not in self._variables:
            raise SourceError(
                f"{self.address} is version {self._variables['version']}. Use MySQL 8.0 or later."
            )
        if self._variables["log_bin"] != "ON":
            raise SourceError(f"{self.address} keeps no binary log. Restart the server with --log-bin.")
        if wrong := [name for name, value in _NEEDED.items() if self._variables.get(name, value) != value]:
            raise SourceError(
                f"{self.address} has {', '.join(f'{name}={self._variables[name]}' for name in wrong)}. "
                f"Run SET PERSIST {', '.join(f'{name} = {_NEEDED[name]!r}' for name in wrong)}."
            )
        fold: Callable[[str], str] = str if self._variables["lower_case_table_names"] == "0" else str.lower
        self._scope = BinlogScope(fold(self.address.name), fold)
        self._check_filters()
        self._check_replica()
        self.identity = f"mysql:{self._variables['server_uuid']}/{self.address.name}"

    def tables(self) -> dict[str, SourceTable]:
        tables, types = read_tables(self._query, self._sessions.switches())
        self._types |= types  # a table that has gone may still be asked for rows
        # Before 9.6 there is no such variable, and InnoDB always carries out the cascades.
        if self._variables.get("innodb_native_foreign_keys", "ON") == "ON":
            self._scope.cascades = read_cascades(self._query, self.address.name, self._scope.fold)
        return tables

    def start(self, position: Position | None) -> None:
        position = position or self._end()
        logs = self._logs()
        stamp = self._checked_stamp(position, logs)
        number, offset = position[:2]
        if position[4:] and position[4] in logs:  # an XA transaction began there, and had not ended
            number, offset = position[4:]
            stamp = stamp_at(self._settings(), logs[number][0], offset)
        self._binlog = Binlog(
            self._settings(), (logs[number][0], offset), stamp, self._scope, Charsets(self._query)
        )
        self._closers.callback(self._binlog.close)
        self.position = self._binlog.position

    def check(self, position: Position) -> None:
        self._checked_stamp(position, self._logs())

    def watch(self, tables: Sequence[SourceTable]) -> bool:
        scope = self._scope
        scope.wanted |= {(scope.database, scope.fold(table.name)): table.name for table in tables}
        return False

    def settle(self, tables: Sequence[SourceTable]) -> None:
        """A transaction is logged before it is committed. Seeing others' threads takes the PROCESS privilege."""
        committing, give_up_at = set(self._query(_COMMITTING)), time.monotonic() + _SETTLE_SECONDS
        self.pause(0.2)
        while (committing := committing & set(self._query(_COMMITTING))) and time.monotonic() < give_up_at:
            self.pause(0.01)
        # A later change within the same second would not show in a table's times.
        latest = {second for table in tables if table.times for second in table.times[:2]}
        while self._query("SELECT UNIX_TIMESTAMP()")[0][0] in latest and time.monotonic() < give_up_at:
            self.pause(0.02)

    def entries(self, *, to_the_end: bool) -> Iterator[LogEntry]:
        for entry in self._binlog.entries(self._end() if to_the_end else None):
            self.position = self._binlog.position
            yield entry

    def chunk(self, table: SourceTable, after: Any, limit: int) -> tuple[list[Row], Any]:
        types, key = self._types[table.name], [quoted(name) for name in table.key]
        start = ""
        if after is not None:  # spelled out, as MySQL does not use the index to compare rows
            values = [self._sql.escape(_from_json(value)) for value in after]
            equal = [f"{name} = {value}" for name, value in zip(key, values, strict=True)]
            start = "WHERE " + " OR ".join(
                f"({' AND '.join([*equal[:index], f'{name} > {values[index]}'])})"
                for index, name in enumerate(key)
            )
        ordering = [_selected(name, types[name], ("enum", "set", "bit")) for name in table.key]
        rows, last = self._select(table, f"{start} ORDER BY {', '.join(key)} LIMIT {limit:d}", ordering)
        return rows, [_to_json(value) for value in last] or after

    def fetch(self, table: SourceTable, keys: Sequence[Key]) -> list[Row]:
        def literal(value: Any) -> str:
            return str(self._sql.escape(value.replace(tzinfo=None) if isinstance(value, datetime) else value))

        listed = ", ".join(f"({', '.join(map(literal, key))})" for key in keys)
        return self._select(table, f"WHERE ({', '.join(map(quoted, table.key))}) IN ({listed})", [])[0]

    def explain(self, error: Exception) -> SourceError:
        code = error.args[0] if error.args else None
        said = f"{self.address} says: {self.address.without_secrets(Exception(*error.args[-1:]))}."
        if code == _LOG_UNREADABLE:
            return PositionLostError(said, _KEEP_THE_LOG)
        if code == _BAD_PASSWORD and "REPLICATION" not in said:
            return SourceError(
                f"{said} Check the user, the password in {PASSWORD_VARIABLE}, and their grants."
            )
        if code in _DENIED or code == _BAD_PASSWORD:
            return SourceError(
                f"{said} Run GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO the user."
            )
        if code == _NO_DATABASE:
            return SourceError(f"{said} Correct the name at the end of the URL.")
        may_pass = code in _PASSING or isinstance(error, ConnectionError | pymysql.InterfaceError)
        return other_failure(said, may_pass=may_pass)

    def _open_session(self) -> None:
        self._sql = pymysql.connect(**self._settings(), database=self.address.name)
        self._closers.callback(_disconnect, self._sql)
        # These come first, as the server's own settings could garble or cut the next answer.
        self._query("SET NAMES utf8mb4, sql_select_limit = %s, sql_big_selects = ON", [_UNLIMITED])
        self._variables = dict(self._query("SHOW GLOBAL VARIABLES"))
        session = {name: value for name, value in _SESSION.items() if name in self._variables}
        self._query(f"SET {', '.join(f'{name} = %s' for name in session)}", list(session.values()))

    def _settings(self) -> dict[str, Any]:
        address, place = self.address, urlsplit(f"//{self.address.hosts}")
        if address.parameters.keys() - _PARAMETERS or "," in address.hosts:
            raise InvalidArgumentError(
                f"A mysql:// URL has one host, and may set only {', '.join(_PARAMETERS)}."
            )
        settings: dict[str, Any] = dict(address.parameters)
        if "ssl_ca" in settings:
            checks_name = settings.get("ssl_verify_identity", "true").lower() not in ("false", "0")
            settings |= {"ssl_verify_cert": True, "ssl_verify_identity": checks_name}
        return settings | {
            "host": place.hostname,
            "port": place.port or 3306,
            "user": address.user,
            "password": (address.password or "").encode(),
            "charset": "utf8mb4",
            "autocommit": True,
            "connect_timeout": CONNECT_SECONDS,
            "read_timeout": _ANSWER_SECONDS,
        }

    def _query(self, statement: str, values: Sequence[Any] | None = None) -> list[tuple[Any, ...]]:
        with self._sql.cursor() as cursor:
            cursor.execute(statement, values)
            return list(cursor.fetchall())

    def _check_filters(self) -> None:
        only, ignored = self._log_status()[2:4]
        option, listed = ("--binlog-do-db", only) if only else ("--binlog-ignore-db", ignored)
        if (f",{self._scope.database}," in self._scope.fold(f",{listed},")) != bool(only):
            raise SourceError(
                f"{self.address} runs with {option}={listed}, so it logs no change to {self.address.name}. "
                "Restart the server without that option. If tables were synced before, then run the sync once "
                "with --recopy (recopy=True)."
            )
        if listed:
            self.notify(
                f"This server runs with {option}={listed}, so it logs no TRUNCATE or ALTER TABLE from a session "
                "whose default database is filtered out. Remove that option."
            )

    def _check_replica(self) -> None:
        is_new = "log_replica_updates" in self._variables
        name = "log_replica_updates" if is_new else "log_slave_updates"
        if self._variables[name] != "ON" and self._query(f"SHOW {'REPLICA' if is_new else 'SLAVE'} STATUS"):
            raise SourceError(
                f"{self.address} is a replica with {name}=OFF, so its log lacks the changes that it replicates. "
                f"Restart it with {name}=ON, or sync from its source."
            )

    def _checked_stamp(self, position: Position, logs: Mapping[int, tuple[str, int]]) -> FileStamp:
        """The stamp of a position's file, which must be the position's own if that has one."""
        number, offset = position[:2]
        if number not in logs:
            raise PositionLostError(f"Binary log {number} of {self.address} has been purged.", _KEEP_THE_LOG)
        file, size_bytes = logs[number]
        if offset > size_bytes:
            raise replaced_log(file)
        stamp = stamp_at(self._settings(), file, offset)
        if position[3:] and position[3] != int(stamp):
            raise replaced_log(file)
        return stamp

    def _logs(self) -> dict[int, tuple[str, int]]:
        return {file_number(name): (name, size) for name, size, *_ in self._query("SHOW BINARY LOGS")}

    def _log_status(self) -> tuple[Any, ...]:
        try:
            return self._query("SHOW BINARY LOG STATUS")[0]
        except pymysql.ProgrammingError as error:
            if error.args[0] != _BAD_SYNTAX:
                raise
            return self._query("SHOW MASTER STATUS")[0]  # its name before 8.2

    def _end(self) -> Position:
        file, offset, *_ = self._log_status()
        return file_number(file), offset, 0

    def _select(
        self, table: SourceTable, clauses: str, extras: list[str]
    ) -> tuple[list[Row], tuple[Any, ...]]:
        """The rows, and the values of `extras` in the last one."""
        types = self._types[table.name]
        selected = ", ".join(
            [*(_selected(name, sql_type, ("bit",)) for name, sql_type in types.items()), *extras]
        )
        try:
            found = self._query(f"SELECT {selected} FROM {quoted(table.name)} {clauses}")
        except UnicodeDecodeError as error:
            _disconnect(self._sql)  # the driver has left the rest of the answer unread
            self._open_session()
            raise TableError(
                f"Table {table.name} has text that is not valid Unicode: {error.object!r:.60}. Correct it in "
                "the source, and run the sync again."
            ) from None
        last = found[-1][len(types) :] if found else ()
        return [dict(zip(types, values, strict=False)) for values in found], last


def _disconnect(connection: Any) -> None:
    if connection.open:
        connection.close()


def _selected(name: str, sql_type: str, as_numbers: Sequence[str]) -> str:
    if base_name(sql_type) == "float":
        return f"{quoted(name)} * 1e0"  # or it is sent rounded to six digits
    if base_name(sql_type) == "vector":
        return f"CAST({quoted(name)} AS BINARY)"  # or PyMySQL takes it for text
    return f"CAST({quoted(name)} AS UNSIGNED)" if base_name(sql_type) in as_numbers else quoted(name)


def _to_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"hex": value.hex()}
    if isinstance(value, Decimal):
        return {"decimal": str(value)}
    if isinstance(value, timedelta):
        return clock_text(value)
    return value if isinstance(value, int | float) else str(value)


def _from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return bytes.fromhex(value["hex"]) if "hex" in value else Decimal(value["decimal"])
