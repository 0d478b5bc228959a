"""Columns' default values, which Paimon's writers store in place of null."""

from collections.abc import Mapping

import pyarrow as pa

from queue_tables.errors import UnsupportedFeatureError
from queue_tables.forks import import_lock
from queue_tables.format.schema import TableSchema


def default_values(schema: TableSchema) -> dict[str, pa.Scalar]:
    """By column name. Raises for a default that is not a plain literal."""
    defaults = {}
    for column in schema.columns:
        if (text := column.other_members.get("defaultValue")) is not None:
            literal = str(text)[1:-1] if str(text)[:1] == str(text)[-1:] == "'" else str(text)
            try:
                with import_lock:  # Arrow loads pandas for this
                    defaults[column.name] = pa.scalar(literal).cast(column.type.arrow)
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                raise UnsupportedFeatureError(
                    f"Column {column.name!r} has the default value {text}, which is not supported, so the table "
                    "can be read but not written. Give it a plain literal."
                ) from error
    return defaults


def with_defaults(rows: pa.Table, defaults: Mapping[str, pa.Scalar]) -> pa.Table:
    for name, value in defaults.items():
        rows = rows.set_column(
            rows.schema.get_field_index(name), rows.field(name), rows[name].fill_null(value)
        )
    return rows
