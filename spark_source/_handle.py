"""A table as it travels between Spark's processes."""

import pickle
from dataclasses import dataclass, field
from functools import lru_cache

from queue_tables import Table
from queue_tables.engine import TableStore, store_of


@dataclass(frozen=True)
class TableHandle:
    """Opens the very table that it was made from, never a later one at the same location."""

    identity: str
    pickled: bytes = field(repr=False)  # may hold credentials

    @classmethod
    def of(cls, table: Table) -> "TableHandle":
        return cls(store_of(table).schemas.identity, pickle.dumps(table))

    @property
    def table(self) -> Table:
        if store_of(_opened(self)).snapshots.has_lost_head:  # so that a query can start again after a restore
            _opened.cache_clear()
            _opened_under.cache_clear()
        return _opened(self)

    @property
    def store(self) -> TableStore:
        return store_of(self.table)

    def latest_schema_id(self) -> int:
        return self.store.schemas.refresh().schema.id

    def log_under(self, schema_id: int) -> TableStore:
        """A view that keeps to one schema, as a DataFrame's columns never change."""
        return _opened_under(self, schema_id)


@lru_cache(maxsize=8)
def _opened(handle: TableHandle) -> Table:
    """Spark reuses its Python workers, so one task can leave its connections and metadata to the next."""
    table: Table = pickle.loads(handle.pickled)
    if store_of(table).schemas.identity != handle.identity:
        raise store_of(table).schemas.dropped()
    return table


@lru_cache(maxsize=8)
def _opened_under(handle: TableHandle, schema_id: int) -> TableStore:
    return handle.store.frozen(handle.store.schemas.definition_of(schema_id))
