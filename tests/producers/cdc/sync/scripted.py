"""A database in memory, whose writes and faults a test can place at exact points of a sync."""

import pyarrow as pa

from producers.cdc import PositionLostError
from producers.cdc._model.pending import DELETE, INSERT, UPDATE, Change
from producers.cdc._model.row_schemas import SourceColumn, TypedSchema
from producers.cdc._model.source import LogEntry, Source, SourceTable, other_failure, signature_of
from producers.cdc._sync.followed_tables import SyncPlan
from producers.cdc._sync.run import sync_from
from tests.producers.cdc.sources import by_key


class ScriptedDatabase:
    """One table, `items`, and its log. A position is the number of entries read.

    Each of `after_chunks` runs once a query has read a chunk of rows. The connection is lost before each of the
    positions in `cut_at` is read, once, and `on_cut` runs first.
    """

    def __init__(self, catalog, rows):
        self.catalog, self.columns = catalog, ["id", "version"]
        self.rows = {key: {"id": key, "version": 0} for key in range(rows)}
        self.log, self.purged = [], 0
        self.after_chunks, self.cut_at, self.on_cut = [], set(), lambda: None
        self.connections = self.chunks = self.released = 0

    @property
    def row_schema(self):
        return TypedSchema(dict.fromkeys(self.columns, SourceColumn(pa.int64())))

    def write(self, key, version):
        kind, self.rows[key] = UPDATE if key in self.rows else INSERT, {"id": key, "version": version}
        self._log(table="items", changes=[Change(self.row_schema, kind, dict(self.rows[key]))])

    def delete(self, key):
        self._log(table="items", changes=[Change(self.row_schema, DELETE, self.rows.pop(key))])

    def truncate(self):
        self.rows.clear()
        self._log(truncated=["items"])

    def sync(self, *, recopy=False, should_stop=lambda: False):
        """Returns the number of rows copied, and of changes applied."""
        plan = SyncPlan(self.catalog, "shop", (), None, 3, recopy, lambda _: None, should_stop)
        (synced,) = sync_from(lambda: _Connection(self), plan, follow=False)
        return synced.copied_rows, synced.changes

    def stored(self):
        return by_key(self.catalog.table("shop.items").read().to_pylist())

    def is_level(self):
        return self.stored() == by_key(self.rows.values())

    def _log(self, **fields):
        self.log.append(LogEntry((len(self.log) + 1,), ends_transaction=True, **fields))


class _Connection(Source):
    driver_errors = (ConnectionError,)
    identity = "scripted"

    def __init__(self, database):
        super().__init__("scripted://shop", print, lambda _: None)
        self._database = database

    def connect(self):
        self._database.connections += 1

    def tables(self):
        database = self._database
        return {"items": SourceTable("items", ("id",), database.row_schema, signature_of(database.columns))}

    def start(self, position):
        self.position = position or (len(self._database.log),)
        if self.position[0] < self._database.purged:
            raise PositionLostError("The log has been purged.", "Keep it longer.")

    def entries(self, *, to_the_end):
        for entry in self._database.log[self.position[0] :]:
            if entry.position[0] in self._database.cut_at:
                self._database.cut_at.remove(entry.position[0])
                self._database.on_cut()
                raise ConnectionError("cut off")
            self.position = entry.position
            yield entry

    def chunk(self, table, after, limit):
        database = self._database
        keys = [key for key in sorted(database.rows) if after is None or key > after][:limit]
        rows = [dict(database.rows[key]) for key in keys]
        database.chunks += 1
        if database.after_chunks:
            database.after_chunks.pop(0)()
        return rows, keys[-1] if keys else after

    def fetch(self, table, keys):
        return [self._database.rows[key] for (key,) in keys if key in self._database.rows]

    def release(self, position):
        self._database.released = position[0]

    def explain(self, error):
        return other_failure(f"It says: {error}.", may_pass=True)
