"""A table's types and rows as Spark takes them."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
from pyspark.sql import types

from queue_tables import InvalidArgumentError

_SMALL_BATCH_ROWS = 4096
_SMALL_BATCH_BYTES = 4 * 2**20
_LARGEST_BATCH_ROWS = 65_536
_PLAIN_TYPES: dict[pa.DataType, types.DataType] = {
    pa.null(): types.NullType(),
    pa.bool_(): types.BooleanType(),
    pa.int8(): types.ByteType(),
    pa.int16(): types.ShortType(),
    pa.int32(): types.IntegerType(),
    pa.int64(): types.LongType(),
    pa.float32(): types.FloatType(),
    pa.float64(): types.DoubleType(),
    pa.string(): types.StringType(),
    pa.binary(): types.BinaryType(),
    pa.date32(): types.DateType(),
}


def spark_schema(fields: Iterable[pa.Field]) -> types.StructType:
    return types.StructType(
        [types.StructField(one.name, _spark_type(one.type), one.nullable) for one in fields]
    )


def _spark_type(kind: pa.DataType) -> types.DataType:
    if pa.types.is_struct(kind):
        return spark_schema(kind)
    if pa.types.is_map(kind):
        return types.MapType(
            _spark_type(kind.key_type), _spark_type(kind.item_type), kind.item_field.nullable
        )
    if pa.types.is_list(kind):
        return types.ArrayType(_spark_type(kind.value_type), kind.value_field.nullable)
    if pa.types.is_decimal(kind):
        return types.DecimalType(kind.precision, kind.scale)
    if pa.types.is_timestamp(kind):
        return types.TimestampType() if kind.tz else types.TimestampNTZType()
    if pa.types.is_duration(kind):
        return types.DayTimeIntervalType()
    return types.TimeType() if pa.types.is_time(kind) else _PLAIN_TYPES[kind]


def check_same_types(asked: types.StructType, stored: pa.Schema) -> None:
    """A schema that the user gives may leave columns out, but converts nothing."""
    for field, actual in zip(asked, spark_schema(stored), strict=True):
        wanted, found = field.dataType.simpleString(), actual.dataType.simpleString()
        if wanted != found:
            raise InvalidArgumentError(
                f"Column {field.name!r} is {found}, not {wanted}. Read it as it is, and then cast it."
            )


def spark_batches(pieces: Iterable[pa.Table], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """The rows in Spark's types. Tiny pieces are joined, as each batch has a price."""
    held: list[pa.Table] = []
    held_rows = held_bytes = 0
    for piece in pieces:
        held.append(piece)
        held_rows, held_bytes = held_rows + piece.num_rows, held_bytes + piece.get_total_buffer_size()
        if held_rows >= _SMALL_BATCH_ROWS or held_bytes >= _SMALL_BATCH_BYTES:
            yield from _joined(held, schema)
            held, held_rows, held_bytes = [], 0, 0
    if held_rows:
        yield from _joined(held, schema)


def _joined(pieces: list[pa.Table], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    rows = pieces[0] if len(pieces) == 1 else pa.concat_tables(pieces).combine_chunks()
    yield from rows.cast(schema).to_batches(_LARGEST_BATCH_ROWS)
