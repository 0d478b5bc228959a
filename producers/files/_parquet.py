"""Stream a Parquet file's rows as they are, in batches of bounded size."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from producers.files._faults import Lines
from producers.files._source import CHUNK_BYTES
from queue_tables.errors import InvalidArgumentError
from queue_tables.rows.json_text import plain_rows, to_json

# The byte after the mark opens a Thrift struct, which tells Parquet from a CSV column called PAR1.
MAGIC = b"PAR1\x15"

_BATCH_ROWS = 65_536
_BUFFER_BYTES = 256 * 1024


class Rows(NamedTuple):
    """Rows, and their numbers in the file, which stand in for lines."""

    batch: pa.RecordBatch
    lines: Lines

    def take(self, rows: Lines) -> "Rows":
        return Rows(self.batch.take(rows), self.lines[rows])

    def text_of(self, row: int) -> str:
        try:
            return to_json(plain_rows(self.batch.slice(row, 1))[0])
        except (ValueError, TypeError, OverflowError):  # the bad value may be one that Python cannot hold
            return str(self.batch.slice(row, 1))


def read_parquet(stream: BinaryIO, on_read: Callable[[int, int], None]) -> tuple[pa.Schema, Iterator[Rows]]:
    """The schema and the batches. `on_read` is told the rows so far and the rows in all."""
    with _explaining_damage():
        file = pq.ParquetFile(
            stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        return file.schema_arrow, _batches(file, on_read)


def _batches(file: pq.ParquetFile, on_read: Callable[[int, int], None]) -> Iterator[Rows]:
    total, done = file.metadata.num_rows, 0
    size_bytes = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
    batch_rows = max(1, min(_BATCH_ROWS, total * CHUNK_BYTES // max(size_bytes, 1)))
    with _explaining_damage():
        for batch in file.iter_batches(batch_rows, use_threads=False):
            done += len(batch)
            on_read(done, total)
            yield Rows(batch, np.arange(done - len(batch), done) + 1)


@contextmanager
def _explaining_damage() -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
        raise InvalidArgumentError(
            f"The input is not a readable Parquet file ({str(error).strip()}). "
            "Get a complete copy, or name its real format with --format."
        ) from error
