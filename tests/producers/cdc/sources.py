"""A fresh database on one of the servers, with the few verbs that all three have."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pymysql
import pytest

from producers.cdc import sync
from producers.cdc._apply.target_table import TargetTable
from queue_tables.table import store_of
from tests.queue_cli.running import wait_until
from tests.support.databases import USER, new_name

_SOURCES = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("my", "pg", "mongo")]
on_each_database = pytest.mark.parametrize("source", _SOURCES, indirect=True)
on_sql_databases = pytest.mark.parametrize("source", _SOURCES[:2], indirect=True)


def by_key(rows, key="id"):
    return sorted(rows, key=lambda row: row[key])


class Source:
    """`create` makes a table of `id`, `version` and `note`."""

    def __init__(self, server, catalog):
        self.server, self.catalog, self.name, self.notices = server, catalog, new_name(), []
        self.url = server.url(self.name)

    def sync(self, *tables, **arguments):
        arguments = {"follow": False, "on_notice": self.notices.append} | arguments
        return {one.source_table: one for one in sync(self.catalog, self.url, tables, **arguments)}

    @contextmanager
    def following(self, *tables, **arguments):
        """Gives a function that waits for a condition, or raises what ended the sync."""
        stop = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(self.sync, *tables, follow=True, should_stop=stop.is_set, **arguments)
            try:
                yield lambda condition: wait_until(
                    lambda: running.result() if running.done() else condition()
                )
            finally:
                stop.set()
            running.result()

    def table(self, name):
        return self.catalog.table(f"{self.name}.{name}")

    def mirrored(self, name):
        return by_key(self.table(name).read().to_pylist())

    def marker(self, name):
        if f"{self.name}.{name}" not in self.catalog.tables():
            return {}
        mark = store_of(self.table(name)).latest()[1].producers.get("sync")
        return (mark and mark.marker) or {}

    def store_marker(self, name, marker):
        target = TargetTable(self.catalog, f"{self.name}.{name}", "sync", None, print)
        target.claim()
        target.commit(None, marker)

    @contextmanager
    def crashing_once_stored(self, name, rows):
        """A sync inside the block must die just after the commit that brings the table to so many rows."""
        commit = TargetTable.commit

        def commit_and_crash(*given, **named):
            commit(*given, **named)
            if len(self.mirrored(name)) == rows:
                raise ZeroDivisionError

        with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
            patch.setattr(TargetTable, "commit", commit_and_crash)
            yield

    def is_level(self, name):
        return f"{self.name}.{name}" in self.catalog.tables() and self.mirrored(name) == self.rows(name)


class SqlSource(Source):
    def create(self, table, rows=0):
        self.run(f"CREATE TABLE {table} (id INT PRIMARY KEY, version INT, note TEXT)")
        self.insert(table, *range(rows))

    def insert(self, table, *ids, version=0, note="new"):
        if ids:
            values = ", ".join(f"({number}, {version}, '{note}')" for number in ids)
            self.run(f"INSERT INTO {table} (id, version, note) VALUES {values}")

    def update(self, table, number, version):
        self.run(f"UPDATE {table} SET version = {version} WHERE id = {number}")

    def move(self, table, old, new, version):
        self.run(f"UPDATE {table} SET id = {new}, version = {version} WHERE id = {old}")

    def delete(self, table, number):
        self.run(f"DELETE FROM {table} WHERE id = {number}")

    def drop(self, table):
        self.run(f"DROP TABLE {table}")

    def rename(self, table, name):
        self.run(f"ALTER TABLE {table} RENAME TO {name}")

    def rows(self, table):
        return self.run(f"SELECT * FROM {table} ORDER BY id")

    def run(self, *statements):
        """The rows of the last statement."""
        with self.connection.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)
            names = [column[0] for column in cursor.description or ()]
            return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()] if names else []

    def __exit__(self, *_):
        self.connection.close()


class MySqlSource(SqlSource):
    def __enter__(self):
        self.connection = self.server.connect()
        self.run(f"CREATE DATABASE {self.name}", f"USE {self.name}")
        return self

    def cut_connections(self):
        for row in self.run(f"SELECT ID FROM information_schema.PROCESSLIST WHERE USER = '{USER}'"):
            with suppress(pymysql.OperationalError):  # it has ended by itself
                self.run(f"KILL {row['ID']}")


class PostgresSource(SqlSource):
    def __enter__(self):
        with self.server.connect() as connection:
            connection.execute(f"CREATE DATABASE {self.name} OWNER {USER}")
        self.connection = self.server.connect(self.name)
        self.run(f"SET ROLE {USER}")
        return self

    def cut_connections(self):
        self.run(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{USER}'")

    def __exit__(self, *_):
        """The server has fewer slots than there are tests."""
        with self.server.connect() as connection:
            slots = f"FROM pg_replication_slots WHERE database = '{self.name}'"
            wait_until(lambda: not connection.execute(f"SELECT 1 {slots} AND active").fetchall())
            connection.execute(f"SELECT pg_drop_replication_slot(slot_name) {slots}")
        super().__exit__()

    def slot(self):
        (slot,) = self.run(f"SELECT * FROM pg_replication_slots WHERE database = '{self.name}'")
        return slot


class MongoSource(Source):
    def __enter__(self):
        self.client = self.server.connect()
        self.database = self.client[self.name]
        return self

    def __exit__(self, *_):
        self.client.close()

    def create(self, table, rows=0):
        """Every other collection keeps post-images, so a test of two has one of each kind."""
        keeps_images = len(self.database.list_collection_names()) % 2 == 1
        self.database.create_collection(table, changeStreamPreAndPostImages={"enabled": keeps_images})
        self.insert(table, *range(rows))

    def insert(self, table, *ids, version=0, note="new"):
        if ids:
            self.database[table].insert_many(
                {"_id": number, "version": version, "note": note} for number in ids
            )

    def update(self, table, number, version):
        self.database[table].update_one({"_id": number}, {"$set": {"version": version}})

    def move(self, table, old, new, version):
        document = self.database[table].find_one_and_delete({"_id": old})
        self.insert(table, new, version=version, note=document["note"])

    def delete(self, table, number):
        self.database[table].delete_one({"_id": number})

    def drop(self, table):
        self.database.drop_collection(table)

    def rename(self, table, name):
        self.database[table].rename(name)

    def rows(self, table):
        return by_key({"id": row.pop("_id"), **row} for row in self.database[table].find())

    def mirrored(self, name):
        return by_key({"id": int(row.pop("_id")), **row} for row in self.table(name).read().to_pylist())

    def cut_connections(self):
        """The next read of the stream fails as if its server had stepped down, and so does the driver's retry."""
        data = {"failCommands": ["getMore", "aggregate"], "closeConnection": True}
        self.client.admin.command("configureFailPoint", "failCommand", mode={"times": 3}, data=data)
