"""A lookup join that runs in many processes, and may outlast changes of the table's schema."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.write.staging import gathered
from queue_tables.format.evolution import project, stored_names
from queue_tables.keyed.getter import Getter
from queue_tables.keyed.locator import Locator
from queue_tables.query.splits.model import ScanSpec
from queue_tables.rows.buffers import array_of


class LookupJoin:
    """One process's part in adding a spec's columns to rows whose columns `on` hold the primary key."""

    def __init__(self, store: TableStore, spec: ScanSpec, on: Sequence[str]) -> None:
        self._store, self._spec, self._on = store, spec, list(on)

    def with_slots(
        self, batches: Iterable[pa.RecordBatch], name: str, count: int
    ) -> Iterator[pa.RecordBatch]:
        """Add a column with a number below `count`, which is equal for the rows whose keys share a bucket."""
        definition = self._store.schemas.refresh()
        locator, keys = Locator(self._store.frozen(definition)), definition.schema.primary_keys
        for batch in batches:
            slots = locator.slots(pa.table(batch.select(self._on).columns, names=keys), count)
            yield batch.append_column(name, array_of(slots, pa.int32()))

    def joined(self, batches: Iterable[pa.RecordBatch], how: str) -> Iterator[pa.Table]:
        """Keys are found under the latest schema, which has today's number of buckets."""
        store, names = self._store, self._spec.columns
        for rows in gathered(pa.Table.from_batches([batch]) for batch in batches):
            planned, latest = store.schemas.get(self._spec.schema_id), store.schemas.refresh()
            wanted = stored_names(latest.schema, planned, names)
            # One of the table's columns may since have been given the name of one of ours.
            aliases = {name: f"_queue_tables_left_{index}" for index, name in enumerate(rows.column_names)}
            on = [aliases[name] for name in self._on]
            found = Getter(store.frozen(latest)).join(rows.rename_columns(aliases), on, wanted, how)
            right = project(found.select(wanted), latest.schema, planned, names)
            yield pa.table([*found.columns[: len(aliases)], *right.columns], names=[*aliases, *names])
