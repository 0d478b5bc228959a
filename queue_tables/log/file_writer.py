"""Writing data files."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq

from queue_tables.errors import StorageError
from queue_tables.format import parquet
from queue_tables.format.file_names import new_name
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.format.statistics import Stats, collect_stats, merge_stats
from queue_tables.log.blocks import BlockSink
from queue_tables.log.commit_times import FOOTER_KEY, TimeMark, encode_marks
from queue_tables.log.definition import Definition
from queue_tables.log.file_opener import WHOLE_FILE_BYTES
from queue_tables.rows.buffers import concatenated
from queue_tables.runtime import Runtime
from queue_tables.storage import Storage

_JOINED_BELOW_BYTES = 64 * 2**10


def encode_file(
    definition: Definition, runtime: Runtime, bucket_id: BucketId, rows: pa.Table
) -> tuple[DataFile, bytes]:
    """A data file in memory, for a commit to write."""
    # Rows seldom grow this much when stored, and a small commit is spared the calls into Python.
    is_small = rows.get_total_buffer_size() <= WHOLE_FILE_BYTES // 8
    data = _encoded(definition, rows, has_blocks=not is_small)
    if is_small and len(data) > WHOLE_FILE_BYTES:  # as when columns share a buffer
        data = _encoded(definition, rows, has_blocks=True)
    name = new_name("data", data if len(data) <= WHOLE_FILE_BYTES else None, runtime, ".parquet")
    return _describe(definition, bucket_id, name, len(data), rows.num_rows, collect_stats(rows)), data


def _encoded(definition: Definition, rows: pa.Table, *, has_blocks: bool) -> bytes:
    sink, options = pa.BufferOutputStream(), definition.options
    blocks = BlockSink(sink.write) if has_blocks else None
    with parquet.open_writer(blocks or sink, rows, options.compression, options.zstd_level) as writer:
        parquet.write_rows(writer, rows)
        if blocks:
            writer.add_key_value_metadata(blocks.footer_entry())
    return bytes(sink.getvalue())


def write_merged_file(
    definition: Definition,
    storage: Storage,
    bucket_id: BucketId,
    pieces: Iterable[pa.Table],
    marks: Sequence[TimeMark],
) -> DataFile:
    """Write one durable file from any number of rows, holding about one row group at a time.

    `marks` is read after the last piece, so whatever yields the pieces can fill it.
    """
    file = GrowingFile(definition, storage, bucket_id)
    try:
        for rows in pieces:
            file.write(rows)
        return file.finish({FOOTER_KEY: encode_marks(marks)})._replace(source=1)
    except BaseException:
        file.abandon()
        raise


class GrowingFile:
    """An append table's file. Small pieces are held until they make a row group."""

    def __init__(self, definition: Definition, storage: Storage, bucket_id: BucketId) -> None:
        self._definition, self._bucket_id = definition, bucket_id
        self._sink = ParquetSink(definition, storage, bucket_id)
        self._least_bytes = min(parquet.ROW_GROUP_BYTES // 4, definition.options.target_file_bytes)
        self._held: list[pa.Table] = []
        self._held_bytes = self._held_rows = 0
        self._stats: list[Stats] = []
        self._counts: list[int] = []
        self.abandon = self._sink.abandon

    @property
    def size_bytes(self) -> int:
        return self._sink.size_bytes

    def write(self, rows: pa.Table) -> None:
        self._held.append(rows)
        self._held_bytes += rows.nbytes
        self._held_rows += rows.num_rows
        if self._held_bytes >= self._least_bytes or self._held_rows >= parquet.ROW_GROUP_ROWS // 2:
            self._flush()

    def finish(self, footer: dict[bytes, bytes]) -> DataFile:
        self._flush()
        name, definition = self._sink.finish(footer), self._definition
        stats = merge_stats(self._stats, self._counts, definition.schema.arrow.types)
        return _describe(definition, self._bucket_id, name, self.size_bytes, sum(self._counts), stats)

    def _flush(self) -> None:
        if self._held:
            rows = concatenated(self._held)
            self._held, self._held_bytes, self._held_rows = [], 0, 0
            self._sink.write_row_group(rows, parquet.ROW_GROUP_ROWS)
            self._stats.append(collect_stats(rows))
            self._counts.append(rows.num_rows)


def _describe(
    definition: Definition, bucket_id: BucketId, name: str, size_bytes: int, rows: int, stats: Stats
) -> DataFile:
    return DataFile(
        bucket_id, definition.options.buckets, name, size_bytes, rows, definition.schema.id, stats
    )


class ParquetSink:
    """One file, written a row group at a time. Whoever does not `finish` it must `abandon` it.

    A small file is held back until its checksum is known for the name, and then goes to `unwritten` if that is
    given. A large one is streamed to storage.
    """

    def __init__(
        self,
        definition: Definition,
        storage: Storage,
        bucket_id: BucketId,
        prefix: str = "data",
        unwritten: dict[str, bytes] | None = None,
    ) -> None:
        self._options, self._storage, self._folder = definition.options, storage, definition.folder(bucket_id)
        self._prefix, self._unwritten = prefix, unwritten
        self._held: list[bytes] = []
        self._blocks = BlockSink(self._held.append)
        self._writer: pq.ParquetWriter | None = None
        self._stream = ExitStack()
        self._write: Callable[[bytes], None] | None = None
        self._name = ""

    @property
    def size_bytes(self) -> int:
        return self._blocks.size_bytes

    def write_row_group(self, rows: pa.Table, max_rows: int | None = None) -> None:
        """One row group, or several of `max_rows`."""
        if self._writer is None:
            self._writer = parquet.open_writer(
                self._blocks, rows, self._options.compression, self._options.zstd_level
            )
        self._writer.write_table(rows, row_group_size=max_rows or len(rows))
        if self.size_bytes > WHOLE_FILE_BYTES:
            self._spill()

    def finish(self, footer: dict[bytes, bytes]) -> str:
        """Returns the file's name."""
        if self._writer is not None:
            self._writer.add_key_value_metadata(footer | self._blocks.footer_entry())
            self._writer.close()
        if self._write is not None:
            self._spill()
            self._stream.close()
            return self._name
        data = b"".join(self._held)
        self._name = new_name(self._prefix, data, self._storage.runtime, ".parquet")
        if self._unwritten is None:
            self._storage.write_all({self._folder + self._name: data})
        else:
            self._unwritten[self._folder + self._name] = data
        return self._name

    def abandon(self) -> None:
        if self._writer is not None:
            self._writer.close()
        failure = InterruptedError("The file was abandoned.")
        with suppress(StorageError):  # the stream reports our own exception back
            self._stream.__exit__(type(failure), failure, None)
        if self._name:
            self._storage.discard([self._folder + self._name])

    def _spill(self) -> None:
        if self._write is None:
            self._name = new_name(self._prefix, None, self._storage.runtime, ".parquet")
            self._write = self._stream.enter_context(self._storage.write_stream(self._folder + self._name))
        pieces = self._held.copy()
        self._held.clear()
        for is_page, run in groupby(pieces, lambda piece: len(piece) > _JOINED_BELOW_BYTES):
            for data in run if is_page else [b"".join(run)]:
                self._write(data)
