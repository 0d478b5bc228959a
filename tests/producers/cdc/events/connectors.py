"""Debezium's real connectors on a test's database, with the settings that docs/cdc.md gives."""

import re
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from producers.cdc import ChangeWriter, apply_kafka
from tests.producers.cdc.sources import by_key
from tests.support.databases import HOST, PASSWORD, USER

_DOCS = Path(__file__).resolve().parents[4] / "docs" / "cdc.md"
_PATIENCE_SECONDS = 120
_MYSQL_USER = "debezium"
_numbers = count(100)


def documented_settings(database):
    """Those for every connector, and those under the database's name."""
    (block,) = re.findall(r"```properties\n(.*?)```", _DOCS.read_text(), re.DOTALL)
    sections = {title: lines for title, *lines in map(str.splitlines, block.split("# ")[1:])}
    return dict(line.split("=") for line in sections["Every connector"] + sections[database])


class Connector:
    """Sends a source's changes to the broker while it is `running`. `apply` takes them from there."""

    def __init__(self, connect, source):
        self._connect, self._source, self._name = connect, source, None
        self.broker, self.notices = connect.broker, []

    @contextmanager
    def running(self, settings=(), resume=False):
        """A setting that is None is left at Debezium's default. `resume` goes on where the last run ended."""
        source, number = self._source, next(_numbers)
        self._name = self._name if resume else f"{source.name}_{number}"
        common = {
            "database.hostname": HOST,
            "database.port": source.server.port,
            "database.password": PASSWORD,
        }
        common |= {"topic.prefix": source.name, "poll.interval.ms": 50}
        chosen = common | self._settings(number) | dict(settings)
        with self._connect.running(
            self._name, {name: one for name, one in chosen.items() if one is not None}
        ):
            yield

    def wait_for_events(self, table, total):
        """Until the table's topic has that many records, tombstones included."""

        def has_them():
            self._connect.check(self._name)
            return len(self.broker.records(self.topic(table))) >= total

        self._connect.wait_until(has_them)

    def apply(self, table, **arguments):
        """Returns the rows of the table that follows the source's."""
        catalog = self._source.catalog
        writer = ChangeWriter(catalog, table, "debezium-json", on_notice=self.notices.append, **arguments)
        apply_kafka(writer, self.broker.url(self.topic(table)))
        self.applied = writer.applied
        return by_key(writer.table.read().to_pylist()) if writer.table else []

    def assert_reaches(self, table, rows, **arguments):
        """Apply events as they come, until the table has exactly these rows."""
        self.wait_for_events(table, 1)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (found := self.apply(table, **arguments)) != rows and time.monotonic() < deadline:
            self._connect.check(self._name)
        assert found == rows


class PostgresConnector(Connector):
    def topic(self, table):
        return f"{self._source.name}.public.{table}"

    def _settings(self, number):
        return documented_settings("PostgreSQL") | {
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.user": USER,
            "database.dbname": self._source.name,
            "slot.name": self._source.name,
            "publication.autocreate.mode": "filtered",  # which needs no superuser
        }


class MySqlConnector(Connector):
    def topic(self, table):
        return f"{self._source.name}.{self._source.name}.{table}"

    def _settings(self, number):
        rights = "SELECT, RELOAD, SHOW DATABASES, REPLICATION SLAVE, REPLICATION CLIENT, LOCK TABLES"
        self._source.run(
            f"CREATE USER IF NOT EXISTS {_MYSQL_USER} IDENTIFIED BY '{PASSWORD}'",
            f"GRANT {rights} ON *.* TO {_MYSQL_USER}",
        )
        return documented_settings("MySQL") | {
            "connector.class": "io.debezium.connector.mysql.MySqlConnector",
            "database.user": _MYSQL_USER,
            "database.server.id": number,
            "database.include.list": self._source.name,
            "schema.history.internal.kafka.bootstrap.servers": self.broker.address,
            "schema.history.internal.kafka.topic": f"{self._name}-history",
            "schema.history.internal.store.only.captured.databases.ddl": True,
        }
