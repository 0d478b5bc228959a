"""What a Parquet file's footer says about its types that pyarrow leaves out of the Arrow schema."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from producers.parsing.names import join_path
from queue_tables import InvalidRecordError
from queue_tables.engine import buffers, logical_types, thrift

AS_TEXT = "Cast it to text where the file is written."

_BUFFER_BYTES = 256 * 1024
_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
_SPARK_VERSION = b"org.apache.spark.version"
# pyarrow shows a group's logical type only in the schema's text.
_VARIANT_GROUP = re.compile(r"group field_id=\S+ (.*) \(Variant(?:\(\d+\))?\) \{$", re.MULTILINE)
# The numbers of fields in Parquet's parquet.thrift.
_FOOTER_SCHEMA, _TYPE_LENGTH, _NAME, _CHILD_COUNT, _CONVERTED_TYPE, _LOGICAL_TYPE = 2, 2, 4, 5, 6, 10


def open_buffered(stream: BinaryIO, metadata: pq.FileMetaData, **options: Any) -> pq.ParquetFile:
    """A reader that holds a small buffer for each column, and never a whole row group."""
    return pq.ParquetFile(stream, metadata=metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False, **options)


def row_count(metadata: pq.FileMetaData) -> int:
    """By the row groups, as some writers leave the footer's own count at zero."""
    return sum(metadata.row_group(number).num_rows for number in range(metadata.num_row_groups))


def variant_names(file: pq.ParquetFile) -> set[str]:
    """The names of the columns, members and items that are variants. pyarrow takes them for structs."""
    return set(_VARIANT_GROUP.findall(str(file.schema)))


def is_from_spark(file: pq.ParquetFile) -> bool:
    return _SPARK_SCHEMA in (file.metadata.metadata or {})


def has_julian_dates(file: pq.ParquetFile, physical_type: str) -> bool:
    """Whether Spark counted old dates of this type in the Julian calendar, as it did up to version 3.0."""
    metadata = file.metadata.metadata or {}
    key, since = (b"legacyINT96", (3, 1)) if physical_type == "INT96" else (b"legacyDateTime", (3, 0))
    version = tuple(map(int, re.findall(rb"\d{1,9}", metadata.get(_SPARK_VERSION, b""))))
    return is_from_spark(file) and (version < since or b"org.apache.spark." + key in metadata)


def check_spark_types(file: pq.ParquetFile) -> None:
    """Refuse the types that Spark writes as plain integers or structs, and names only in its own schema."""
    try:
        described = json.loads((file.metadata.metadata or {}).get(_SPARK_SCHEMA, b"{}"))
    except (ValueError, RecursionError):
        return  # Spark too goes by the Parquet schema then
    names = set(file.schema_arrow.names)
    for column, path, name in _spark_types(described, None, ""):
        if column in names and (name.startswith("interval") or name == "variant"):
            raise logical_types.unsupported_type(path, name.upper(), AS_TEXT)


def _spark_types(node: Any, column: str | None, path: str) -> Iterator[tuple[str | None, str, str]]:
    """Each type that is not nested, after its column and its path."""
    match node:
        case str():
            yield column, path, node
        case {"fields": list(fields)}:
            for field in fields:
                if isinstance(field, dict) and isinstance(name := field.get("name"), str):
                    yield from _spark_types(field.get("type"), column or name, join_path(path, name))
        case dict():
            for part in ("elementType", "keyType", "valueType"):
                yield from _spark_types(node.get(part), column, path)


def int96_unit(stream: BinaryIO, metadata: pq.FileMetaData) -> str:
    """The unit in which no INT96 timestamp of the file changes.

    pyarrow wraps nanoseconds around outside the years 1678 to 2261, and cuts microseconds short, both in
    silence. So the columns are read both ways and compared.
    """
    places = [at for at, column in enumerate(metadata.schema) if column.physical_type == "INT96"]
    has_nanoseconds, far_column = False, None
    for place in places:
        both = (_int96_ticks(stream, metadata, place, unit) for unit in ("us", "ns"))
        for micros, nanos in zip(*both, strict=True):
            has_nanoseconds |= bool((micros * 1000 != nanos).any())  # the product wraps in the same way
            if (np.abs(micros) >= 2**63 // 1000).any():
                far_column = metadata.schema.column(place).path
    if has_nanoseconds and far_column:
        raise InvalidRecordError(
            far_column,
            "has a time outside the years 1678 to 2261, in a file whose times have nanoseconds. "
            "Round them to microseconds where the file is written.",
        )
    return "ns" if has_nanoseconds else "us"


def _int96_ticks(stream: BinaryIO, metadata: pq.FileMetaData, place: int, unit: str) -> Iterator[Any]:
    file = open_buffered(stream, metadata, coerce_int96_timestamp_unit=unit)
    groups = list(range(metadata.num_row_groups))
    for batch in file.reader.iter_batches(8192, groups, column_indices=[place], use_threads=False):
        values = batch[0]
        while pa.types.is_nested(values.type):
            values = buffers.items_of(values)[0] if buffers.is_any_list(values.type) else values.flatten()[0]
        yield buffers.numbers_of(values)


def int128_refusal(stream: BinaryIO) -> InvalidRecordError | None:
    """For a file of Polars that pyarrow will not open because of a 128-bit integer, whose place it does not say."""
    stream.seek(-8, io.SEEK_END)
    size = int.from_bytes(stream.read(4), "little")
    stream.seek(-8 - size, io.SEEK_END)
    try:
        elements = thrift.decode(stream.read(size))[_FOOTER_SCHEMA].values
    except ValueError:
        return None
    column, unread = "", 0  # the elements list the schema's tree depth first, after its root
    for element in elements[1:]:
        if not unread:
            column, unread = element[_NAME].decode(errors="replace"), 1
        unread += element.get(_CHILD_COUNT, 0) - 1
        if element.get(_TYPE_LENGTH) == 16 and not {_CONVERTED_TYPE, _LOGICAL_TYPE} & element.keys():
            return logical_types.unsupported_type(
                column, "Int128", "Cast it to a decimal where the file is written."
            )
    return None
