"""JSON records as Arrow columns, in the spellings of `qtab produce`.

Invariant: a body gives the same rows whether it is converted alone or along with others.
"""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from producers.files._faults import LineError, bad_value
from producers.files._json_columns import JsonColumns, kinds_of
from producers.files._json_rows import Values, read_objects, to_text
from producers.files._numbers import PLAIN
from producers.files._options import ReadOptions
from producers.files._scalars import ScalarParser, is_text
from queue_gateway.http._errors import too_large
from queue_tables.errors import InvalidArgumentError, InvalidRecordError
from queue_tables.format.row_kinds import KIND_COLUMN

Records = list[dict[str, Any]]

_ADVICE_ON_FLAGS = re.compile(r" \([^()]*--[a-z][^()]*\)| Pass --date-order.*")
_OPTIONS = ReadOptions()


class GuessedDateOrderError(Exception):
    """Some dates told whether day or month comes first, which must not decide it for another request."""


class _StrictColumns(JsonColumns):
    def column(self, values: Values, field: pa.Field, path: str) -> pa.Array:
        """A file's reader keeps other values in a text column, with a notice. Here nobody would see that."""
        if is_text(field.type) and kinds_of(values) - {str}:
            item, row = next(
                pair for pair in zip(*values, strict=True) if type(pair[0]) not in (str, type(None))
            )
            raise bad_value(path, row, to_text(item), "is not a JSON string. Put it in quotes.")
        return super().column(values, field, path)


def parse_records(body: bytes, max_records: int) -> Records:
    """An array of objects, or objects one after another."""
    try:
        text = body.decode()
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(
            f"The body is not UTF-8 at byte {error.start}. Encode it as UTF-8."
        ) from None
    records: Records = []
    for batch in read_objects(iter([text + "\n"]), 1):
        records += batch.items
        if len(records) > max_records:
            raise too_large(f"The request has more than {max_records:,} records.")
    return records


def to_columns(bodies: Sequence[Records], schema: pa.Schema) -> pa.Table:
    """All the bodies' records, and their `_kind` if any has one. Required values are checked by the engine."""
    records = list(chain.from_iterable(bodies))
    fields = [field.with_nullable(True) for field in schema]
    if KIND_COLUMN not in schema.names and any(KIND_COLUMN in record for record in records):
        fields.append(pa.field(KIND_COLUMN, pa.string()))
    parser = ScalarParser(_OPTIONS, [PLAIN])
    try:
        # Rows stand in for lines, since an array of records is often all on one line.
        columns = _StrictColumns(parser, lambda notice: None).fields(
            Values(records, np.arange(len(records))), fields
        )
    except LineError as error:
        raise InvalidRecordError(error.field, _ADVICE_ON_FLAGS.sub("", error.fault), error.line) from None
    if len(bodies) > 1 and parser.has_guessed_date_order:
        raise GuessedDateOrderError
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))
