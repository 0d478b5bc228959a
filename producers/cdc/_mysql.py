"""MySQL as a source. It only reads, and takes no lock beyond those of a plain SELECT."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import pymysql

from producers.cdc._address import PASSWORD_VARIABLE
from producers.cdc._binlog import Binlog, Stamp, file_number, replaced_log, stamp_at
from producers.cdc._errors import PositionLostError, SourceError, SourceUnavailableError
from producers.cdc._gaps import Key
from producers.cdc._mysql_types import base_name, column_for
from producers.cdc._shapes import Row, TypedShape
from producers.cdc._source import CONNECT_SECONDS, Entry, Position, Source, SourceTable, signature_of
from producers.cdc._values import clock_text
from queue_tables import InvalidArgumentError

_NEEDED = {
    "binlog_format": "ROW",
    "binlog_row_image": "FULL",
    "binlog_row_metadata": "FULL",
    "binlog_transaction_compression": "OFF",
}
_CONSULTED = ("log_bin", "server_uuid", "version", "innodb_native_foreign_keys", "lower_case_table_names")
_PARAMETERS = ("ssl_ca", "ssl_cert", "ssl_key", "ssl_verify_identity", "unix_socket")
_ANSWER_SECONDS = 300
_SETTLE_SECONDS = 30.0
_LOGS_CASCADES_FROM = (9, 6)
_KEEP_THE_LOG = "Set binlog_expire_logs_seconds above the longest downtime."

_BAD_PASSWORD, _NO_DATABASE, _BAD_SYNTAX, _LOG_UNREADABLE = 1045, 1049, 1064, 1236
_DENIED = (1044, 1142, 1143, 1227)
_PASSING = (1040, 1053, 1054, 1146, 1205, 1317, 1412, 2003, 2006, 2013, 4031)

_COLUMNS = """
    SELECT c.TABLE_NAME, c.COLUMN_NAME, c.COLUMN_TYPE FROM information_schema.COLUMNS c
        JOIN information_schema.TABLES t USING (TABLE_SCHEMA, TABLE_NAME)
    WHERE c.TABLE_SCHEMA = DATABASE() AND t.TABLE_TYPE = 'BASE TABLE' ORDER BY c.ORDINAL_POSITION
"""
_KEYS = """
    SELECT TABLE_NAME, COLUMN_NAME FROM information_schema.STATISTICS
    WHERE TABLE_SCHEMA = DATABASE() AND INDEX_NAME = 'PRIMARY' ORDER BY SEQ_IN_INDEX
"""
_CASCADES = """
    SELECT DISTINCT TABLE_NAME FROM information_schema.REFERENTIAL_CONSTRAINTS WHERE CONSTRAINT_SCHEMA = DATABASE()
        AND (DELETE_RULE IN ('CASCADE', 'SET NULL') OR UPDATE_RULE IN ('CASCADE', 'SET NULL'))
"""
_COMMITTING = """
    SELECT ID FROM information_schema.PROCESSLIST
    WHERE STATE = 'waiting for handler commit' OR STATE LIKE 'Waiting for semi-sync ACK%'
"""


class MySql(Source):
    driver_errors = (pymysql.MySQLError, ConnectionError)
    gaps_are_unchanged = False

    @cached_property
    def _closers(self) -> ExitStack:
        return ExitStack()

    def connect(self) -> None:
        self._sql = self._closers.enter_context(
            pymysql.connect(**self._settings(), database=self.address.name)
        )
        self._watched: set[str] = set()
        self._query("SET time_zone = '+00:00', sql_mode = ''")
        names = (*_NEEDED, *_CONSULTED)
        self._variables = dict(self._query("SHOW GLOBAL VARIABLES WHERE Variable_name IN %s", [names]))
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
        self._check_filters()
        self.identity = f"mysql:{self._variables['server_uuid']}/{self.address.name}"

    def tables(self) -> dict[str, SourceTable]:
        self._types: dict[str, dict[str, str]] = defaultdict(dict)
        keys: dict[str, tuple[str, ...]] = defaultdict(tuple)
        for table, column, sql_type in self._query(_COLUMNS):
            self._types[table][column] = sql_type
        for table, column in self._query(_KEYS):
            keys[table] += (column,)
        return {
            name: SourceTable(
                name,
                keys[name],
                TypedShape({column: column_for(sql_type) for column, sql_type in types.items()}),
                signature_of(types),
                None
                if keys[name]
                else f"It has no primary key. Run ALTER TABLE {_quoted(name)} ADD PRIMARY KEY (...).",
            )
            for name, types in self._types.items()
        }

    def start(self, position: Position | None) -> None:
        position = position or self._end()
        logs = self._logs()
        stamp = self._checked_stamp(position, logs)
        number, offset = position[:2]
        if position[4:] and position[4] in logs:  # an XA transaction began there, and had not ended
            number, offset = position[4:]
            stamp = stamp_at(self._settings(), logs[number][0], offset)
        self._binlog = Binlog(
            self._settings(), self.address.name, (logs[number][0], offset), stamp, self._watched
        )
        self._closers.callback(self._binlog.close)
        self.position = self._binlog.position

    def check(self, position: Position) -> None:
        self._checked_stamp(position, self._logs())

    def watch(self, tables: Sequence[SourceTable]) -> bool:
        names = {table.name for table in tables}
        version = tuple(int(part) for part in self._variables["version"].split(".")[:2])
        is_native = version < _LOGS_CASCADES_FROM or self._variables.get("innodb_native_foreign_keys") == "ON"
        if is_native and (new := names - self._watched):
            for name in new.intersection(name for (name,) in self._query(_CASCADES)):
                self.notify(
                    f"This server does not log what a foreign key's CASCADE or SET NULL does to {name}. "
                    "Only --recopy brings those changes over."
                )
        self._watched |= names
        return False

    def settle(self, tables: Sequence[SourceTable]) -> None:
        """A transaction is logged before it is committed. Seeing others' threads takes the PROCESS privilege."""
        committing, give_up_at = set(self._query(_COMMITTING)), time.monotonic() + _SETTLE_SECONDS
        self.pause(0.2)
        while (
            committing := committing.intersection(self._query(_COMMITTING))
        ) and time.monotonic() < give_up_at:
            self.pause(0.01)

    def entries(self, *, to_the_end: bool) -> Iterator[Entry]:
        for entry in self._binlog.entries(self._end() if to_the_end else None):
            self.position = self._binlog.position
            yield entry

    def chunk(self, table: SourceTable, after: Any, limit: int) -> tuple[list[Row], Any]:
        types, key = self._types[table.name], [_quoted(name) for name in table.key]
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
        return self._select(table, f"WHERE ({', '.join(map(_quoted, table.key))}) IN ({listed})", [])[0]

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
        if code in _PASSING or isinstance(error, ConnectionError | pymysql.InterfaceError):
            return SourceUnavailableError(f"{said} Check the URL, and that the server is running.")
        return SourceError(f"{said} Correct that, and run the sync again.")

    def close(self) -> None:
        with suppress(pymysql.MySQLError):  # a lost connection counts as closed already
            self._closers.close()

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
        if not (only or ignored):
            return
        option, listed = ("--binlog-do-db", only) if only else ("--binlog-ignore-db", ignored)
        fold = str if self._variables["lower_case_table_names"] == "0" else str.lower
        if (fold(f",{self.address.name},") in fold(f",{listed},")) != bool(only):
            raise SourceError(
                f"{self.address} runs with {option}={listed}, so it logs no change to {self.address.name}. "
                "Restart the server without that option. If tables were synced before, then run the sync once "
                "with --recopy (recopy=True)."
            )
        self.notify(
            f"This server runs with {option}={listed}. It does not log a TRUNCATE or an ALTER TABLE from a "
            "session whose default database is filtered out. Only --recopy brings those changes over."
        )

    def _checked_stamp(self, position: Position, logs: Mapping[int, tuple[str, int]]) -> Stamp:
        """A position of three parts has no stamp to compare."""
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
        found = self._query(f"SELECT {selected} FROM {_quoted(table.name)} {clauses}")
        return [dict(zip(types, values, strict=False)) for values in found], found[-1][
            len(types) :
        ] if found else ()


def _quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _selected(name: str, sql_type: str, as_numbers: Sequence[str]) -> str:
    if base_name(sql_type) == "float":
        return f"{_quoted(name)} + 0e0"  # or it is sent rounded to six digits
    return f"CAST({_quoted(name)} AS UNSIGNED)" if base_name(sql_type) in as_numbers else _quoted(name)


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
