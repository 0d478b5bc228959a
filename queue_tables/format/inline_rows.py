"""Rows that are in a journal's entry, or on their way into one, and so in no Parquet file yet."""

from typing import Any

import msgspec
import pyarrow as pa

from queue_tables.errors import CorruptFileError


def read_stream(data: bytes | pa.Buffer, path: str) -> pa.Table:
    """The rows of a stored Arrow stream, whose checksum has been checked."""
    try:
        return pa.ipc.open_stream(data).read_all()
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise CorruptFileError(path, f"its rows cannot be read ({error})") from error


class RowBlock:
    """One commit's rows, bucket after bucket, as a table or as an Arrow stream that is decoded when first read.

    It is pickled without them, since a process that is sent a split can find its rows by offset.
    """

    __slots__ = ("__weakref__", "_path", "_row_count", "_stream", "_table")

    def __init__(
        self,
        table: pa.Table | None = None,
        stream: pa.Buffer | None = None,
        path: str = "",
        row_count: int = 0,
    ) -> None:
        """A stream comes with its file's `path`, and the `row_count` that the file gives for it, if any."""
        self._table, self._stream, self._path, self._row_count = table, stream, path, row_count

    def __reduce__(self) -> tuple[Any, ...]:
        return RowBlock, ()

    @property
    def is_at_hand(self) -> bool:
        return self._table is not None or self._stream is not None

    @property
    def table(self) -> pa.Table:
        return self.decode() if self._table is None else self._table

    def decode(self) -> pa.Table:
        table = read_stream(self._stream, self._path)
        if self._row_count not in (0, len(table)):
            raise CorruptFileError(self._path, f"it has {len(table)} rows, and offsets for {self._row_count}")
        self._table = table
        return table

    def encoded(self) -> pa.Buffer:
        sink, table = pa.BufferOutputStream(), self.table
        with pa.ipc.RecordBatchStreamWriter(sink, table.schema, options=_OPTIONS) as writer:
            writer.write_table(table)
        return sink.getvalue()


_OPTIONS = pa.ipc.IpcWriteOptions(use_threads=False)  # given, or pyarrow would go by environment variables


class InlineRows(msgspec.Struct, frozen=True, gc=False):
    """One bucket's part of a block."""

    block: RowBlock
    first_row: int
    row_count: int

    @property
    def table(self) -> pa.Table:
        return self.block.table.slice(self.first_row, self.row_count)
