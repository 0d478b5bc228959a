"""The columns and rows that a read asks for."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from queue_tables import InvalidArgumentError
from queue_tables.engine import METADATA_COLUMNS, ScanSpec, TableReader, arguments, row_kinds
from spark_source._filter import parse_filter
from spark_source._options import Options


class ReadRequest(NamedTuple):
    """A read's checked options: the schema of its DataFrame, and the same for the engine."""

    schema: pa.Schema
    spec: ScanSpec

    @classmethod
    def checked(
        cls, table: TableReader, schema_id: int, options: Options, columns: Sequence[str] | None
    ) -> "ReadRequest":
        """A DataFrame keeps to one schema, so any column may be null: it could be dropped meanwhile."""
        definition = table.definition_of(schema_id)
        visible = definition.visible
        offered = {one.name: one.with_nullable(True) for one in visible}
        offered |= {one.name: one for one in METADATA_COLUMNS}
        # Spark asks for the columns without saying whether it is for a stream, which cannot do without kinds.
        columns = columns or (
            ["*", row_kinds.KIND_COLUMN] if definition.has_row_kinds or options.changes else ["*"]
        )
        names = [name for given in columns for name in (visible.names if given == "*" else [given])]
        schema = pa.schema(
            offered[name] for name in arguments.checked_columns("columns", names, list(offered))
        )
        if options.changes and {"_bucket", "_offset"} & set(names):
            raise InvalidArgumentError(
                "Changes between two points have no `_bucket` or `_offset`. Leave them out."
            )
        if "_offset" in names:
            table.require_offsets(table.head())
        if options.filter is None:
            return cls(schema, ScanSpec(schema_id, schema.names))
        return cls(schema, ScanSpec(schema_id, schema.names, *parse_filter(options.filter, visible)))
