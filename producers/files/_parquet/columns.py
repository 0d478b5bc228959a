"""Give a Parquet file's columns the names and types that their values have, or refuse them by name.

Invariant: what the footer adds to the stored numbers and bytes, such as an index or a time zone, is applied.
"""

from collections.abc import Callable
from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from producers.files._parquet import footer
from producers.files._schemas import named_like
from producers.parsing.errors import Lines, Notify, ParseError
from producers.parsing.scalars import first_refused
from producers.parsing.times import zone_offsets
from queue_tables import InvalidArgumentError, InvalidRecordError
from queue_tables.engine import buffers, indexes, instants, logical_types

_Convert = Callable[[pa.Array], pa.Array]
_Plan = tuple[pa.DataType, _Convert | None]  # no function if the values stay as they are

# From these days on, Spark's two calendars agree. For times, the zones' old offsets differ too.
_FIRST_SURE_DATE, _FIRST_SURE_TIME = date(1582, 10, 15), date(1900, 1, 1)


class ParquetColumns:
    """A converter from the columns that pyarrow reads to those that the file means.

    `known` is the table's schema, if there is one. `timezone` is for times that have no zone.
    """

    def __init__(
        self, file: pq.ParquetFile, known: pa.Schema | None, timezone: str | None, notify: Notify
    ) -> None:
        stated = file.schema_arrow
        logical_types.check_logical_types(stated)
        footer.check_spark_types(file)
        self._file, self._timezone = file, timezone
        self._variants, self._leaves = footer.variant_names(file), iter(file.schema)
        self._index = indexes.named_range_index(stated)
        self._index_place = self._place_index(stated)
        fields = list(stated)
        if self._index and self._index_place == len(fields):
            fields.append(pa.field(self._index.name, pa.int64()))
        known_types = {} if known is None else dict(zip(known.names, known.types, strict=True))
        row_numbers = [] if known is None else indexes.row_number_columns(stated)
        self._columns: list[tuple[int, pa.Field, _Convert | None]] = []
        for at, field in enumerate(fields if known is None else named_like(pa.schema(fields), known)):
            kind, convert = field.type, None
            if at < len(stated):
                kind, convert = self._plan(stated.field(at), field, known_types.get(field.name), field.name)
            if field.name in row_numbers and field.name not in known_types:
                notify(f"Column {field.name!r} is left out, as it has only the row numbers of pandas.")
            else:
                self._columns.append((at, field.with_type(kind), convert))
        metadata = {key: value for key, value in (stated.metadata or {}).items() if key != b"pandas"}
        is_as_stated = self._index is None and len(self._columns) == len(stated)
        self.schema = pa.schema(
            [field for _, field, _ in self._columns], stated.metadata if is_as_stated else metadata
        )

    def convert(self, batch: pa.RecordBatch, rows: Lines) -> pa.RecordBatch:
        """`rows` has each row's number in the file, from 1."""
        given, columns = self._with_index(batch.columns, rows), []
        for at, field, convert in self._columns:
            column = given[at] if convert is None else _converted(convert, given[at], field.name, rows)
            columns.append(column if column.type == field.type else column.view(field.type))
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)

    def _place_index(self, stated: pa.Schema) -> int:
        """The column that repeats the range index, or else the place after the last."""
        if self._index is None:
            return len(stated)
        rows, values = footer.row_count(self._file.metadata), self._index.values
        if values == range(values.start, values.start + rows * values.step, values.step):
            return [*stated.names, self._index.name].index(self._index.name)
        if self._index.name in stated.names:  # the rows were changed after pandas, and the column with them
            self._index = None
            return len(stated)
        raise InvalidRecordError(
            self._index.name,
            f"is a pandas index that only the file's metadata holds, and does not fit its {rows:,} rows. "
            "Write the file with `index=True`.",
        )

    def _with_index(self, columns: list[pa.Array], rows: Lines) -> list[pa.Array]:
        if self._index is None:
            return columns
        numbers = self._index.values.start + (rows - 1) * self._index.values.step
        if self._index_place == len(columns):
            return [*columns, buffers.array_of(numbers, pa.int64())]
        column = columns[self._index_place]
        has_integers = pa.types.is_integer(column.type) and not column.null_count
        if not has_integers or (buffers.numbers_of(column) != numbers).any():
            raise InvalidArgumentError(str(indexes.index_differs_from_column(self._index.name)))
        return columns

    def _plan(self, stated: pa.Field, named: pa.Field, known: pa.DataType | None, path: str) -> _Plan:
        """`named` is `stated` with the table's spellings. Takes the file's leaf columns in their order."""
        kind = named.type
        if pa.types.is_struct(kind):
            if stated.name in self._variants and stated.type.get_field_index("metadata") >= 0:
                raise logical_types.unsupported_type(path, "VARIANT", footer.AS_TEXT)
            types = {one.name: one.type for one in known} if isinstance(known, pa.StructType) else {}
            pairs = zip(stated.type, kind, strict=True)
            plans = [self._plan(old, new, types.get(new.name), f"{path}.{new.name}") for old, new in pairs]
            return _struct_plan(kind, plans)
        if pa.types.is_map(kind):
            types = {0: known.key_type, 1: known.item_type} if isinstance(known, pa.MapType) else {}
            pairs = zip(buffers.entries_type(stated.type), buffers.entries_type(kind), strict=True)
            plans = [self._plan(old, new, types.get(at), path) for at, (old, new) in enumerate(pairs)]
            entries, convert = _struct_plan(buffers.entries_type(kind), plans)
            return _list_plan(kind, pa.map_(*entries), convert)
        if buffers.is_any_list(kind):
            known_item = known.value_type if isinstance(known, pa.ListType) else None
            item, convert = self._plan(stated.type.value_field, kind.value_field, known_item, path)
            return _list_plan(kind, pa.list_(kind.value_field.with_type(item)), convert)
        return self._leaf_plan(kind, next(self._leaves), known, path)

    def _leaf_plan(
        self, kind: pa.DataType, leaf: pq.ColumnSchema, known: pa.DataType | None, path: str
    ) -> _Plan:
        if leaf.converted_type == "INTERVAL":
            raise logical_types.unsupported_type(path, "INTERVAL", footer.AS_TEXT)
        if leaf.converted_type == "ENUM" and kind == pa.binary() and known != pa.binary():
            return pa.string(), lambda array: array.view(pa.string())
        is_int96 = leaf.physical_type == "INT96"
        target, convert = self._zone_plan(kind, is_int96, known, path) if _is_naive(kind) else (kind, None)
        is_dated = is_int96 or pa.types.is_date(kind) or (pa.types.is_timestamp(kind) and kind.tz)
        if is_dated and footer.has_julian_dates(self._file, leaf.physical_type):
            return target, partial(_unless_julian, convert)
        return target, convert

    def _zone_plan(self, kind: pa.DataType, is_int96: bool, known: pa.DataType | None, path: str) -> _Plan:
        """INT96 names no zone, but Spark writes it in UTC. A column without a zone takes times as they are."""
        zoned = pa.timestamp(kind.unit, "UTC")
        if known is not None and (_is_naive(known) or not pa.types.is_timestamp(known)):
            return kind, None
        if (is_int96 and footer.is_from_spark(self._file)) or self._timezone == "UTC":
            return zoned, lambda array: array.view(zoned)
        if known is None and self._timezone is None:
            return kind, None
        return zoned, partial(_in_utc, self._timezone, path)


def _is_naive(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) and kind.tz is None)


def _struct_plan(kind: pa.StructType, plans: list[_Plan]) -> _Plan:
    if not any(convert for _, convert in plans):
        return kind, None
    target = pa.struct(field.with_type(member) for field, (member, _) in zip(kind, plans, strict=True))

    def convert_struct(array: pa.Array) -> pa.Array:
        pairs = zip(array.flatten(), plans, strict=True)
        members = [convert(one) if convert else one.view(member) for one, (member, convert) in pairs]
        return pa.Array.from_buffers(target, len(array), [buffers.null_bitmap(array)], children=members)

    return target, convert_struct


def _list_plan(kind: pa.DataType, target: pa.DataType, convert: _Convert | None) -> _Plan:
    if convert is None:
        return kind, None

    def convert_list(array: pa.Array) -> pa.Array:
        items, starts = buffers.items_of(array)
        layout = [buffers.null_bitmap(array), pa.py_buffer(starts.astype(np.int32))]
        return pa.Array.from_buffers(target, len(array), layout, children=[convert(items)])

    return target, convert_list


def _in_utc(timezone: str | None, path: str, local: pa.Array) -> pa.Array:
    zoned = pa.timestamp(local.type.unit, "UTC")
    if local.null_count == len(local):
        return local.view(zoned)
    if timezone is None:  # no one row's fault
        raise InvalidArgumentError(
            f"Field {path!r} has no time zone, but the column needs one. Name it with --timezone, such as UTC."
        )
    try:
        return pc.subtract_checked(local, zone_offsets(local, timezone)).cast(zoned)
    except (OverflowError, pa.ArrowInvalid):
        raise ParseError("is too far from today to be given a time zone") from None


def _unless_julian(convert: _Convert | None, array: pa.Array) -> pa.Array:
    first = _FIRST_SURE_DATE if pa.types.is_date(array.type) else _FIRST_SURE_TIME
    first_ns = (first - instants.EPOCH_DATE).days * instants.NS_PER_UNIT["D"]
    if (buffers.numbers_of(array) < first_ns // instants.tick_ns(array.type)).any():
        raise ParseError(
            f"lies before {first}, where Spark's legacy calendar differs (write the file again with the "
            "rebase modes set to CORRECTED)"
        )
    return convert(array) if convert else array


def _converted(convert: _Convert, column: pa.Array, name: str, rows: Lines) -> pa.Array:
    try:
        return convert(column)
    except ParseError as error:
        index, cause = first_refused(convert, column, error)
        raise InvalidRecordError(name, f"in row {rows[index]} has a time that {cause.problem}.") from None
