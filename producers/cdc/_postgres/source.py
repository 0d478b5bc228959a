"""PostgreSQL as a source: a replication slot, and a publication of the same name.

Invariant: the application's writes neither fail nor wait for the sync. PostgreSQL refuses updates to a published
table whose replica identity is missing or not sent in full, so such a table is never added to the publication, and
each look at the catalog takes out those that have become so. Our event trigger, if any, does that at once.
"""

import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import quote, urlencode

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from psycopg.sql import SQL, Composable, Identifier, Literal

from producers._address import PASSWORD_VARIABLE, Address
from producers.cdc._model.errors import PositionLostError, SourceError, SourceUnavailableError
from producers.cdc._model.omitted import Key
from producers.cdc._model.row_schemas import Row, TypedSchema
from producers.cdc._model.source import (
    CONNECT_SECONDS,
    LogEntry,
    Position,
    Source,
    SourceTable,
    other_failure,
)
from producers.cdc._postgres.catalog import DescribedTable, PostgresCatalog, settings_for
from producers.cdc._postgres.guard import FIND_GUARD, create_guard
from producers.cdc._postgres.pgoutput import ExpectedTable, ReplicationStream, lsn_number
from producers.cdc._postgres.types import SETTINGS, key_text
from queue_tables import InvalidArgumentError

_OLDEST_VERSION = 130000
SLOT_RELEASE_SECONDS = 5.0
_KEEP_THE_SLOT = "A slot must not be dropped or shared, and `max_slot_wal_keep_size` must cover any downtime."

# Whatever the server, the database or the role has set. Older servers lack some of these.
_SESSION = SETTINGS | {
    "row_security": "off",  # an error, where a policy would hide rows from the copy
    "synchronous_commit": "local",
    "default_transaction_isolation": "read committed",  # a serializable reader can make writers fail
    "wal_sender_timeout": "5min",
    "statement_timeout": "0",
    "lock_timeout": "0",
    "transaction_timeout": "0",
    "idle_session_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
}
_CONFIGURE = SQL(
    "SELECT set_config(name, value, false) FROM json_each_text({}) given(name, value) JOIN pg_settings USING (name)"
)
# Long enough for the server to cancel an autovacuum in the way. So short that in a deadlock, as with CREATE INDEX
# CONCURRENTLY, our check comes before the other side's, and ours is the statement that fails.
_LIMIT_LOCK_WAIT = """
    SELECT set_config('lock_timeout', (setting::int * 3 / 2)::text, true) FROM pg_settings
    WHERE name = 'deadlock_timeout'
"""
_WRITERS = """
    SELECT virtualtransaction FROM pg_locks
    WHERE mode = 'RowExclusiveLock' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
        AND coalesce(pg_partition_root(relation), relation)::oid = ANY(%s::oid[])
"""


class Postgres(Source):
    """A PostgreSQL database, read through a logical replication slot."""

    driver_errors = (psycopg.Error,)

    def __init__(
        self, address: Address, notify: Callable[[str], None], pause: Callable[[float], None], slot: str
    ) -> None:
        super().__init__(address, notify, pause)
        if not re.fullmatch(r"[a-z0-9_]{1,63}", slot):
            raise InvalidArgumentError(
                "A slot's name has up to 63 lower-case letters, digits and underscores."
            )
        self._slot, self._blocked = slot, ""
        self._described: dict[str, DescribedTable] = {}
        self._expected: dict[int, ExpectedTable] = {}

    def connect(self) -> None:
        self._sql = self._open()
        level, is_standby = self._query("SELECT current_setting('wal_level'), pg_is_in_recovery()")[0]
        if self._sql.info.server_version < _OLDEST_VERSION or is_standby:
            raise SourceError(f"{self.address} is a standby, or older than version 13. Use a newer primary.")
        if level != "logical":
            raise SourceError(
                f"{self.address} has wal_level={level}, so its log does not describe rows. "
                "Run ALTER SYSTEM SET wal_level = logical, and restart the server."
            )
        self._check_synchronous_standbys()
        self._catalog = PostgresCatalog(self._query, self._alter, self._slot, self._sql.info.server_version)
        # A database without an encoding can hold any bytes, and one that is not UTF-8 would end the stream.
        is_raw = self._sql.info.parameter_status("server_encoding") == "SQL_ASCII"
        self._decode_errors = "surrogateescape" if is_raw else "strict"
        self._replication = self._open(
            replication="database", client_encoding="SQL_ASCII" if is_raw else "UTF8"
        )
        system = self._replication.pgconn.exec_(b"IDENTIFY_SYSTEM").get_value(0, 0) or b""
        self.identity = f"postgresql:{system.decode()}/{self.address.name}"
        give_up_at = time.monotonic() + SLOT_RELEASE_SECONDS
        while self._query("SELECT 1 FROM pg_replication_slots WHERE slot_name = %s AND active", self._slot):
            if time.monotonic() > give_up_at:
                raise SourceUnavailableError(
                    f"The replication slot {self._slot} is in use. Stop the other sync, or give this one its "
                    "own tables and its own --slot."
                )
            self.pause(0.05)

    def tables(self) -> dict[str, SourceTable]:
        found = {one.table.name: one for one in self._catalog.tables()}
        self._described |= found  # a table that has gone may still be asked for rows
        self._expected = {one.oid: one.expected for one in found.values()}
        return {name: one.table for name, one in found.items()}

    def start(self, position: Position | None) -> None:
        found = self._query(
            "SELECT confirmed_flush_lsn::text, wal_status = 'lost' FROM pg_replication_slots WHERE slot_name = %s",
            self._slot,
        )
        is_published = bool(self._query("SELECT 1 FROM pg_publication WHERE pubname = %s", self._slot))
        is_new = not found or found[0][1] or not is_published
        if is_new:
            if position is not None:
                cause = f"The replication slot {self._slot}, its publication or its log has been removed."
                raise PositionLostError(cause, _KEEP_THE_SLOT)
            found = self._create_slot(is_published, replaces=bool(found))
        if not self._guard() and is_new:
            self.notify(
                "A migration that drops a table's primary key will make its updates fail until the sync "
                "unpublishes it. To prevent that with an event trigger, run this sync once as a superuser."
            )
        kept_from = lsn_number(found[0][0])
        if position is not None and position[0] < kept_from:
            cause = f"The replication slot {self._slot} has moved past a table's position."
            raise PositionLostError(cause, _KEEP_THE_SLOT)
        start, column_for = position or (kept_from, 0), self._catalog.column
        self._stream = ReplicationStream(
            self._replication, self._slot, start, column_for, self._decode_errors
        )
        self.position = self._stream.position

    def check(self, position: Position) -> None:
        if position[0] > lsn_number(self._query("SELECT pg_current_wal_insert_lsn()::text")[0][0]):
            cause = f"The log of {self.address} ends before a table's position."
            raise PositionLostError(cause, "Restoring the server from a backup does that.")

    def watch(self, tables: Sequence[SourceTable]) -> bool:
        unpublished = [table.name for table in tables if not table.is_logged]
        for name in unpublished:
            add = SQL("ALTER PUBLICATION {} ADD TABLE {}")
            self._alter(add.format(Identifier(self._slot), self._relation(name)).as_string())
        return bool(unpublished)

    def settle(self, tables: Sequence[SourceTable]) -> None:
        """What an open transaction wrote before its table was published will never be sent."""
        oids = [self._described[table.name].oid for table in tables]
        writers, waits = set(self._query(_WRITERS, oids)), 0
        while writers := writers.intersection(self._query(_WRITERS, oids)):
            if (waits := waits + 1) == 40:
                self.notify("Waiting for open transactions to end before a copy can begin.")
            if waits % 40 == 0:
                self.tables()  # which repairs the publication
            self.pause(0.05)

    def entries(self, *, to_the_end: bool) -> Iterator[LogEntry]:
        # A commit of our own forces out what asynchronous commits have left unflushed, and so unsent.
        mark = "SELECT pg_logical_emit_message(true, 'qtab', '')::text"
        self._stream.expect(self._expected)
        for entry in self._stream.entries(lsn_number(self._query(mark)[0][0]) + 1 if to_the_end else None):
            self.position = entry.position
            yield entry

    def release(self, position: Position) -> None:
        self._stream.release(position[0])

    def chunk(self, table: SourceTable, after: Any, limit: int) -> tuple[list[Row], Any]:
        key = _listed(Identifier, table.key)
        start = SQL("") if after is None else SQL("WHERE ({}) > ({})").format(key, _listed(Literal, after))
        # An extension's operators may be off the search path. Then `>` is another type's, and so must the order be.
        order = SQL(", ").join(SQL("{} USING <").format(Identifier(name)) for name in table.key)
        rows = self._select(table, SQL("{} ORDER BY {} LIMIT {}").format(start, order, limit))
        return rows, [rows[-1][name] for name in table.key] if rows else after

    def fetch(self, table: SourceTable, keys: Sequence[Key]) -> list[Row]:
        values = SQL(", ").join(SQL("({})").format(_listed(Literal, [*map(key_text, key)])) for key in keys)
        condition = SQL("WHERE ({}) IN ({})").format(_listed(Identifier, table.key), values)
        try:
            return self._select(table, condition)
        except errors.InvalidTextRepresentation:  # no row has a key with an enum's former label
            half = len(keys) // 2
            return self.fetch(table, keys[:half]) + self.fetch(table, keys[half:]) if half else []

    def explain(self, error: Exception) -> SourceError:
        said = f"{self.address} says: {self.address.without_secrets(error)}."
        if re.search("WAL sender|replication role|for replication", said):
            return SourceError(f"{said} Run ALTER ROLE ... REPLICATION, and allow the user in pg_hba.conf.")
        if "password" in said:
            return SourceError(f"{said} Check the user, and the password in {PASSWORD_VARIABLE}.")
        if "row-level security" in said:
            return SourceError(f"{said} Run ALTER ROLE ... BYPASSRLS, so that the user sees every row.")
        if isinstance(error, errors.InsufficientPrivilege):
            return SourceError(
                f"{said} Let the user own the tables and CREATE in the database, or have their owner run CREATE "
                f"PUBLICATION {self._slot} FOR TABLE ... WITH (publish_via_partition_root)."
            )
        if isinstance(error, errors.ConfigurationLimitExceeded):
            return SourceError(f"{said} Drop an unused slot, or raise max_replication_slots.")
        may_pass = isinstance(
            error, psycopg.OperationalError | errors.UndefinedTable | errors.UndefinedColumn
        )
        return other_failure(said, may_pass=may_pass)

    def _open(self, **extra: str) -> psycopg.Connection[Any]:
        address = self.address
        query = urlencode(address.parameters, quote_via=quote)
        given = conninfo_to_dict(f"postgresql://{address.hosts}/{quote(address.name, safe='')}?{query}")
        credentials = {"user": address.user, "password": address.password}
        settings: dict[str, Any] = {"connect_timeout": CONNECT_SECONDS, "application_name": "qtab sync"}
        settings |= given | {name: value for name, value in credentials.items() if value is not None}
        settings |= {"client_encoding": "UTF8", **extra}
        connection = psycopg.connect(autocommit=True, prepare_threshold=None, **settings)
        self._closers.callback(connection.close)
        connection.execute("SET statement_timeout = 0")
        connection.execute(_CONFIGURE.format(json.dumps(_SESSION)))
        return connection

    def _check_synchronous_standbys(self) -> None:
        """The server takes any replication connection with a matching name for a synchronous standby."""
        ((standbys, name),) = self._query(
            "SELECT current_setting('synchronous_standby_names'), current_setting('application_name')"
        )
        listed = {
            (quoted or bare).lower() for quoted, bare in re.findall(r'"([^"]*)"|([^\s,()"]+)', standbys)
        }
        if not listed.isdisjoint({"*", name.lower()}):
            raise SourceError(
                f"{self.address} has synchronous_standby_names={standbys}, so it would take the sync for a "
                "standby, and commits would wait for it. List the real standbys by name in that setting."
            )

    def _query(self, statement: str, *values: Any) -> list[tuple[Any, ...]]:
        cursor = self._sql.execute(statement.encode(), values or None)
        return cursor.fetchall() if cursor.description else []

    def _alter(self, statement: str) -> None:
        """Change the publication, unless a table's lock is taken. The caller looks again, and repeats it."""
        try:
            with self._sql.transaction():
                self._query(_LIMIT_LOCK_WAIT)
                self._query(statement)
        except (errors.LockNotAvailable, errors.DeadlockDetected):
            if statement != self._blocked:
                self.notify(f"Waiting for a table's lock, to run {statement}.")
            self._blocked = statement
            self.pause(0.05)

    def _select(self, table: SourceTable, clauses: Composable) -> list[Row]:
        """Through COPY, whose text is the same as the log's."""
        assert isinstance(table.row_schema, TypedSchema)
        names, relation = list(table.row_schema.columns), self._relation(table.name)
        statement = SQL("COPY (SELECT {} FROM {} {}) TO STDOUT").format(
            _listed(Identifier, names), relation, clauses
        )
        with self._sql.cursor() as cursor, cursor.copy(statement) as copy:
            return [dict(zip(names, values, strict=True)) for values in copy.rows()]

    def _relation(self, name: str) -> Composable:
        one = self._described[name]
        return one.identifier if one.is_partitioned else SQL("ONLY {}").format(one.identifier)

    def _guard(self) -> bool:
        """Whether the event trigger is there. Hosts have their own roles, so we just try to make it."""
        if not self._query(FIND_GUARD, self._slot):
            try:
                self._sql.execute(create_guard(self._slot))  # as one transaction
            except psycopg.DatabaseError:  # not allowed, by a privilege, a read-only role or another trigger
                return False
            self.notify(
                f"Created the event trigger {self._slot}, which keeps tables writable through migrations. It "
                f"stays until you run DROP FUNCTION qtab.{self._slot} CASCADE."
            )
        return True

    def _create_slot(self, is_published: bool, *, replaces: bool) -> list[tuple[Any, ...]]:
        """The publication comes first: a slot cannot decode from before it."""
        if not is_published:
            create = SQL("CREATE PUBLICATION {} WITH ({})")
            options = SQL(settings_for(self._sql.info.server_version))
            self._sql.execute(create.format(Identifier(self._slot), options))
        if replaces:
            self._query("SELECT pg_drop_replication_slot(%s)", self._slot)
        created = self._query(
            "SELECT lsn::text FROM pg_create_logical_replication_slot(%s, 'pgoutput')", self._slot
        )
        self.notify(
            f"Created the replication slot {self._slot}. The server keeps its log for it until you run "
            f"SELECT pg_drop_replication_slot('{self._slot}')."
        )
        return created


def _listed(quoted: Callable[[str], Composable], texts: Sequence[str]) -> Composable:
    return SQL(", ").join(map(quoted, texts))
