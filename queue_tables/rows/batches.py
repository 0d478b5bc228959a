"""Bring a batch of any common form to a table's schema, a bounded piece at a time.

Invariant: every piece holds only rows that `RecordChecker.check` could have produced.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import pyarrow as pa

from queue_tables.errors import InvalidRecordError
from queue_tables.format.row_kinds import DEFAULT_KIND, KIND_COLUMN
from queue_tables.rows.buffers import Numbers, running_total
from queue_tables.rows.casts import cast_members
from queue_tables.rows.checker import RecordChecker, Row
from queue_tables.rows.frames import frame_batches
from queue_tables.rows.problems import InvalidValueError, OversizeError, check_names, shown
from queue_tables.rows.sizes import extra_bytes, fixed_bytes
from queue_tables.rows.sources import (
    is_arrow,
    is_data_frame,
    may_be_records,
    normalized,
    not_rows,
    open_arrow,
)

PIECE_BYTES = 64 * 1024 * 1024
_PIECE_RECORDS = 65_536  # As Python objects, small records take many times their size.
_PIECE_BATCHES = 1024  # So do small batches.
_MEASURED_ROWS = 1 << 20

_KIND_FIELD = pa.field(KIND_COLUMN, pa.string())


def conform(data: Any, checker: RecordChecker) -> Iterator[pa.Table]:
    """Yield `data` in order, as tables with exactly the checker's schema. No table is empty.

    `data` is Arrow data or anything that exports it, a DataFrame or a Series, one record or an iterable of
    records. An `InvalidRecordError` may come after earlier pieces; its `row` counts from the start of `data`.
    """
    if isinstance(data, Mapping):
        return _from_records([data], checker)
    data = normalized(data)
    if is_data_frame(data):
        fields = _fields_for(list(data.columns), checker.schema)
        return _from_batches(frame_batches(data, fields, checker.max_record_bytes), checker)
    if is_arrow(data):
        return _from_arrow(data, checker)
    if may_be_records(data):
        return _from_records(data, checker)
    raise not_rows(data)


def _not_an_insert(kind: object, row: int) -> InvalidRecordError:
    problem = f"is {shown(kind)}, but an append-only table takes only inserts ({DEFAULT_KIND!r})."
    return InvalidRecordError(KIND_COLUMN, problem, row)


def _from_records(records: Iterable[Any], checker: RecordChecker) -> Iterator[pa.Table]:
    check = checker.check
    rows: list[Row] = []
    held_bytes = 0
    drops_kind = KIND_COLUMN not in checker.schema.names
    for row, record in enumerate(records):
        if drops_kind and (type(record) is dict or isinstance(record, Mapping)) and KIND_COLUMN in record:
            record = _without_kind(record, row)
        try:
            values, size = check(record)
        except InvalidRecordError as error:
            raise InvalidRecordError(error.field, error.problem, row) from None
        if rows and (held_bytes + size > PIECE_BYTES or len(rows) == _PIECE_RECORDS):
            yield checker.to_arrow(rows)
            rows, held_bytes = [], 0
        rows.append(values)
        held_bytes += size
    if rows:
        yield checker.to_arrow(rows)


def _without_kind(record: Mapping[Any, Any], row: int) -> dict[Any, Any]:
    rest = dict(record)
    kind = rest.pop(KIND_COLUMN)
    if not isinstance(kind, str) or kind != DEFAULT_KIND:
        raise _not_an_insert(kind, row)
    return rest


def _from_arrow(data: Any, checker: RecordChecker) -> Iterator[pa.Table]:
    reader = open_arrow(data)
    # Close only a stream that we opened. Left open after a refusal, it would block a DuckDB connection.
    with nullcontext() if reader is data else reader:
        _fields_for(reader.schema.names, checker.schema)
        yield from _from_batches(reader, checker)


def _fields_for(names: list[Any], schema: pa.Schema) -> list[pa.Field]:
    """The field that each named column is meant for."""
    fields = {KIND_COLUMN: _KIND_FIELD} | {field.name: field for field in schema}
    try:
        check_names(names, fields.values() if KIND_COLUMN in set(names) else schema)
    except InvalidValueError as error:
        raise error.for_caller() from None
    return [fields[name] for name in names]


def _from_batches(batches: Iterable[pa.RecordBatch], checker: RecordChecker) -> Iterator[pa.Table]:
    """Gather small batches into one piece, without copying them."""
    held: list[pa.RecordBatch] = []
    held_bytes = 0
    for batch, size, first_row in _bounded_slices(batches, checker):
        if held and (held_bytes + size > PIECE_BYTES or len(held) == _PIECE_BATCHES):
            yield pa.Table.from_batches(held, checker.schema)
            held, held_bytes = [], 0
        held.append(_cast_batch(batch, checker.schema, first_row))
        held_bytes += size
    if held:
        yield pa.Table.from_batches(held, checker.schema)


def _bounded_slices(
    batches: Iterable[pa.RecordBatch], checker: RecordChecker
) -> Iterator[tuple[pa.RecordBatch, int, int]]:
    """Slices that stay within a piece's size once cast, each with that size and its first row's index."""
    first_row = 0
    for batch in batches:
        for offset in range(0, batch.num_rows, _MEASURED_ROWS):
            part = batch.slice(offset, _MEASURED_ROWS)
            totals, start = running_total(_row_sizes(part, checker, first_row)), 0
            while start < part.num_rows:
                end = max(start + 1, int(np.searchsorted(totals, totals[start] + PIECE_BYTES, "right")) - 1)
                yield part.slice(start, end - start), int(totals[end] - totals[start]), first_row + start
                start = end
            first_row += part.num_rows


def _row_sizes(batch: pa.RecordBatch, checker: RecordChecker, first_row: int) -> Numbers:
    given = dict(zip(batch.schema.names, batch.columns, strict=True))

    def field_sizes(field: pa.Field, start: int, count: int) -> Numbers:
        array = given[field.name].slice(start, count) if field.name in given else pa.nulls(count)
        return extra_bytes(array, field.type) + fixed_bytes(field.type)

    sizes = np.zeros(batch.num_rows, np.int64)
    for field in checker.schema:
        sizes += field_sizes(field, 0, batch.num_rows)
    oversized = sizes > checker.max_record_bytes
    if oversized.any():
        row = int(oversized.argmax())
        largest = max(checker.schema, key=lambda field: int(field_sizes(field, row, 1)[0]))
        oversize = OversizeError(int(sizes[row]), checker.max_record_bytes)
        raise oversize.within(f".{largest.name}").for_caller(first_row + row)
    return sizes


def _cast_batch(batch: pa.RecordBatch, schema: pa.Schema, first_row: int) -> pa.RecordBatch:
    names, every_row = batch.schema.names, np.ones(batch.num_rows, bool)
    try:
        if KIND_COLUMN in names and KIND_COLUMN not in schema.names:
            _check_inserts(cast_members(names, batch.columns, [_KIND_FIELD], every_row)[0], first_row)
        columns = cast_members(names, batch.columns, list(schema), every_row)
    except InvalidValueError as error:
        raise error.for_caller(first_row + error.index) from None
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _check_inserts(kinds: pa.Array, first_row: int) -> None:
    for kind in kinds.unique().to_pylist():  # In order of first appearance.
        if kind != DEFAULT_KIND:
            raise _not_an_insert(kind, first_row + kinds.to_pylist().index(kind))
