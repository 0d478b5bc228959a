"""Which of a table's columns each of a DataFrame's is for, while the table's columns change."""

from collections.abc import Sequence

import pyarrow as pa

from queue_tables.engine import Definition, TableReader, row_kinds


class ColumnMap:
    """The present names of a DataFrame's columns.

    A name that the table no longer has means the column that last had it, from `oldest_schema_id` on. So a running
    query's values follow a renamed column, and with `discards`, are left out for a dropped one.
    """

    def __init__(
        self,
        table: TableReader,
        definition: Definition,
        oldest_schema_id: int,
        names: Sequence[str],
        *,
        discards: bool,
    ) -> None:
        latest = definition.schema
        self.former: dict[str, str | None] = {}  # with the present name, or None if dropped
        for name in names:
            if name not in latest.field_ids and name != row_kinds.KIND_COLUMN:
                history = (
                    table.definition_of(id_).schema for id_ in reversed(range(oldest_schema_id, latest.id))
                )
                field_id = next((one.field_ids[name] for one in history if name in one.field_ids), None)
                if field_id in latest.columns_by_id:
                    self.former[name] = latest.columns_by_id[field_id].name
                elif field_id is not None and discards:
                    self.former[name] = None
        present = (self.former.get(name, name) for name in names)
        self._kept = {index: name for index, name in enumerate(present) if name is not None}

    def schema(self, schema: pa.Schema) -> pa.Schema:
        return pa.schema(schema.field(index).with_name(name) for index, name in self._kept.items())

    def batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return batch.select(list(self._kept)).rename_columns(list(self._kept.values()))
