"""The dead-letter table, which keeps the rows of files and the change events that were rejected."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from queue_tables import Catalog, InvalidArgumentError, NotFoundError, Table
from queue_tables.engine import arguments, full_name

_MAX_RECORD_BYTES = 512 * 2**20  # the largest change event, with each of its bytes escaped

SCHEMA = pa.schema(
    {
        "_origin_table": pa.string(),
        "_file": pa.string(),
        "_line": pa.int64(),
        "_column": pa.string(),
        "_error": pa.string(),
        "_text": pa.string(),
        "_failed_at": pa.timestamp("us", "UTC"),
    }
)


def check_dead_letter_name(name: str, origin_table: str) -> None:
    arguments.checked_name("table name", name)
    if full_name(name) == full_name(origin_table):
        raise InvalidArgumentError("--dead-letter names the table being loaded. Name another.")


def existing_dead_letter_table(catalog: Catalog, name: str) -> Table | None:
    try:
        table = catalog.table(name)
    except NotFoundError:
        return None
    if not set(SCHEMA.names) <= set(table.schema.names):
        raise InvalidArgumentError(
            f"Table {table.name} lacks the columns for bad rows. Give --dead-letter a new name."
        )
    return table


def open_dead_letter_table(catalog: Catalog, name: str) -> Table:
    return existing_dead_letter_table(catalog, name) or catalog.create_table(
        name, SCHEMA, options={"queue.max-record-size": _MAX_RECORD_BYTES}, exist_ok=True
    )


def dead_letter(origin_table: str, file: str | None, row: Sequence[Any]) -> dict[str, Any]:
    """`row` has the fields of a `BadRow`. Half of a surrogate pair may be the very fault, so it is escaped."""
    values = origin_table, file, *row, datetime.now(UTC)
    return {
        name: escaped(value) if isinstance(value, str) else value
        for name, value in zip(SCHEMA.names, values, strict=True)
    }


def escaped(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
