"""Existing rows as the records that delete them.

They are whole rows, so a consumer sees what went, and a `sequence.field` ties with the row that it deletes.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import InvalidArgumentError
from queue_tables.format.row_kinds import DELETE, KIND_COLUMN, kind_texts
from queue_tables.keyed.caches import rules_of


class Deletions:
    """A stream of rows, each turned into the record that deletes it."""

    def __init__(self, store: TableStore, rows: Iterable[pa.RecordBatch]) -> None:
        if not rules_of(store).deletes_rows:
            raise InvalidArgumentError(
                f"Rows cannot be deleted from {store.name}. That takes the deduplicate engine, or partial-update "
                "with `partial-update.remove-record-on-delete`, and no `ignore-delete`."
            )
        self._rows, self._kind_column = rows, store.definition.options.kind_field or KIND_COLUMN
        schema = store.definition.change_schema_of(store.definition.visible.names)
        self._schema = (
            schema if self._kind_column in schema.names else schema.append(pa.field(KIND_COLUMN, pa.string()))
        )
        self.count = 0  # so far

    def stream(self) -> pa.RecordBatchReader:
        return pa.RecordBatchReader.from_batches(self._schema, self._batches())

    def _batches(self) -> Iterator[pa.RecordBatch]:
        for batch in self._rows:
            self.count += len(batch)
            kinds = kind_texts(np.full(len(batch), DELETE))
            columns = [
                kinds if name == self._kind_column else batch.column(name) for name in self._schema.names
            ]
            yield pa.RecordBatch.from_arrays(columns, schema=self._schema)
