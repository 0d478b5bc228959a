"""Stream a Parquet file's rows, in batches of bounded size."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from producers._ingest.chunks import CHUNK_BYTES
from producers.files._parquet.columns import ParquetColumns
from producers.files._parquet.footer import int96_unit, int128_refusal, open_buffered, row_count
from producers.parsing.errors import Lines, Notify
from queue_tables import InvalidArgumentError, UnsupportedFeatureError
from queue_tables.engine import indexes, json_text

# The byte after the mark opens a Thrift struct, which tells Parquet from a CSV column called PAR1.
MAGIC = b"PAR1\x15"

_BATCH_ROWS = 65_536
_WORST_BATCH_BYTES = 32 * 2**20  # if every value were the longest of its column
_UNKNOWN_VALUE_BYTES = 32 * 1024
_FEW_ROWS = 1024


class ParquetRows(NamedTuple):
    """Rows, and their numbers in the file, which stand in for lines."""

    batch: pa.RecordBatch
    lines: Lines

    def take(self, rows: Lines) -> "ParquetRows":
        return ParquetRows(self.batch.take(rows), self.lines[rows])

    def text_of(self, row: int) -> str:
        try:
            return json_text.to_json(json_text.plain_rows(self.batch.slice(row, 1))[0])
        except (ValueError, TypeError, OverflowError, UnsupportedFeatureError):  # Python cannot hold it
            return str(self.batch.slice(row, 1))


class ParquetInput:
    """An open Parquet file: its rows as pyarrow reads them, and their conversion to `schema`.

    `known` is the table's schema, if there is one. `zone` is for times that have no zone.
    """

    def __init__(self, stream: BinaryIO, known: pa.Schema | None, zone: str | None, notify: Notify) -> None:
        self._stream = stream
        with _explaining_damage():
            try:
                metadata = pq.read_metadata(stream)
            except pa.ArrowNotImplementedError as error:
                raise int128_refusal(stream) or error from None
            unit = int96_unit(stream, metadata)
            self._file = open_buffered(
                stream, metadata, page_checksum_verification=True, coerce_int96_timestamp_unit=unit
            )
            self._columns = ParquetColumns(self._file, known, zone, notify)
            # Those that pandas held as text, including those that it has moved into the folders' names.
            self.text_columns = indexes.pandas_text_columns(self._file.schema_arrow)
        self.schema = self._columns.schema

    def batches(self, on_read: Callable[[int, int], None]) -> Iterator[ParquetRows]:
        """`on_read` is told the rows so far and the rows in all."""
        total, done = row_count(self._file.metadata), 0
        with _explaining_damage():
            sizes = _batch_rows(self._stream, self._file.metadata)
            for rows, groups in itertools.groupby(range(len(sizes)), sizes.__getitem__):
                batches = self._file.iter_batches(rows, list(groups), use_threads=False)
                for batch in _gathered(batches) if rows < _FEW_ROWS else batches:
                    done += len(batch)
                    on_read(done, max(done, total, 1))
                    yield ParquetRows(batch, np.arange(done - len(batch), done) + 1)

    def convert(self, rows: ParquetRows) -> pa.RecordBatch:
        return self._columns.convert(*rows)

    def has_only_nulls(self, name: str) -> bool:
        """Such a column's type says little: pandas writes it as floats, whatever it is meant for.

        This reads up to the first value. Statistics may be missing, and pyarrow aborts on damaged ones.
        """
        with _explaining_damage():
            if name not in self._file.schema_arrow.names:  # an index that only the metadata holds
                return False
            batches = self._file.iter_batches(_FEW_ROWS, columns=[name], use_threads=False)
            return all(column.null_count == len(column) for batch in batches for column in batch.columns)


def _batch_rows(stream: BinaryIO, metadata: pq.FileMetaData) -> list[int]:
    """For each row group. Its stored size says little, as a value that repeats is stored once."""
    columns = [metadata.schema.column(index) for index in range(metadata.num_columns)]
    texts = [index for index, column in enumerate(columns) if column.physical_type == "BYTE_ARRAY"]
    probe = open_buffered(stream, metadata, read_dictionary=texts)
    sizes = []
    for number in range(metadata.num_row_groups):
        # Reading no rows checks the group's metadata. On damage, `group.column` would abort the process.
        next(probe.reader.iter_batches(0, [number], use_threads=False), None)
        group, decoded_bytes = metadata.row_group(number), 1
        for index, column in enumerate(columns):
            longest = _longest_shared_value(probe, number, index) if index in texts else max(8, column.length)
            decoded_bytes += group.column(index).num_values * (longest + 4)
        rows = min(
            group.num_rows * CHUNK_BYTES // max(group.total_byte_size, 1),
            group.num_rows * _WORST_BATCH_BYTES // decoded_bytes,
        )
        # A power of two, so that like groups are read together.
        sizes.append(1 << max(1, min(rows, _BATCH_ROWS)).bit_length() - 1)
    return sizes


def _longest_shared_value(probe: pq.ParquetFile, group: int, column: int) -> int:
    """The most bytes that a value can take from its dictionary, or from the value before it."""
    chunk = probe.metadata.row_group(group).column(column)
    stored_bytes = int(chunk.total_uncompressed_size)
    if "DELTA_BYTE_ARRAY" in chunk.encodings or "DELTA_LENGTH_BYTE_ARRAY" in chunk.encodings:
        return min(stored_bytes, _UNKNOWN_VALUE_BYTES) if "DELTA_BYTE_ARRAY" in chunk.encodings else 0
    if not any("DICTIONARY" in encoding for encoding in chunk.encodings) or not chunk.num_values:
        return 0
    # The first row brings the whole dictionary along.
    first = next(probe.reader.iter_batches(1, [group], column_indices=[column], use_threads=False), None)
    if first is None:
        raise pa.ArrowInvalid("A row group has values but no rows")
    values = first[0]
    while pa.types.is_nested(values.type):
        values = values.field(0) if pa.types.is_struct(values.type) else values.values
    if not pa.types.is_dictionary(values.type) or not len(values.dictionary):
        return min(stored_bytes, _UNKNOWN_VALUE_BYTES)
    return int(pc.max(pc.binary_length(values.dictionary)).as_py())


def _gathered(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Small batches joined, as one long value should not slow all the other rows."""
    held: list[pa.RecordBatch] = []
    size_bytes = 0
    for batch in batches:
        if not held and any(map(_has_dictionary, batch.schema.types)):  # whose size is not yet known
            yield batch
            continue
        held.append(batch)
        size_bytes += batch.get_total_buffer_size()
        if size_bytes >= CHUNK_BYTES or len(held) >= _FEW_ROWS:
            yield pa.concat_batches(held)
            held, size_bytes = [], 0
    if held:
        yield pa.concat_batches(held)


def _has_dictionary(type_: pa.DataType) -> bool:
    members = (type_.field(index).type for index in range(type_.num_fields))
    return bool(pa.types.is_dictionary(type_)) or any(map(_has_dictionary, members))


@contextmanager
def _explaining_damage() -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
        raise InvalidArgumentError(
            f"The input is not a readable Parquet file ({str(error).strip()}). "
            "Get a complete copy, or name its real format with --format."
        ) from error
