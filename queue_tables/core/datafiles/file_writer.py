"""Writing data files."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from queue_tables.core.datafiles.block_checksums import BlockSink
from queue_tables.core.datafiles.commit_times import FOOTER_KEY, MarkArray, encode_marks
from queue_tables.core.datafiles.envelopes import is_enveloped, prefix_for
from queue_tables.core.datafiles.file_opener import WHOLE_FILE_BYTES, Parts
from queue_tables.core.datafiles.file_reader import Piece
from queue_tables.core.datafiles.holes import OffsetArray, with_offsets
from queue_tables.core.datafiles.parquet_sink import ParquetSink, layout_in
from queue_tables.core.metadata.definition import Definition
from queue_tables.core.metadata.journal_entries import block_files
from queue_tables.errors import InvalidArgumentError
from queue_tables.format import parquet
from queue_tables.format.file_names import HOLES, INLINE, TIMED, new_name
from queue_tables.format.inline_rows import RowBlock
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.format.statistics import Stats, collect_stats, merge_stats, offered_columns
from queue_tables.rows.buffers import concatenated
from queue_tables.runtime import Runtime
from queue_tables.storage import Storage

_MAX_OFFSET = 2**62  # which leaves room for all later rows


def encode_file(
    definition: Definition,
    runtime: Runtime,
    bucket_id: BucketId,
    rows: pa.Table,
    marks: MarkArray | None = None,
    offsets: OffsetArray | None = None,
) -> tuple[DataFile, bytes]:
    """A data file in memory, for a commit to write. `marks` are for rows that already have offsets and times.

    With the rows' `offsets` it is a file with holes, which may have no rows.
    """
    holes, rows = ("", rows) if offsets is None else (HOLES, with_offsets(rows, offsets))
    footer = {FOOTER_KEY: encode_marks(marks)} if marks is not None and len(marks) > 1 else {}
    # Rows seldom grow this much when stored, and a small commit is spared the calls into Python.
    is_small = rows.get_total_buffer_size() <= WHOLE_FILE_BYTES // 8
    data = _encoded(definition, rows, footer, has_blocks=not is_small, has_holes=bool(holes))
    if is_small and len(data) > WHOLE_FILE_BYTES:  # as when columns share a buffer
        data = _encoded(definition, rows, footer, has_blocks=True, has_holes=bool(holes))
    prefix = prefix_for("data" + holes + (TIMED if footer else ""), has_envelopes=is_enveloped(rows))
    name = new_name(prefix, data if len(data) <= WHOLE_FILE_BYTES else None, runtime, ".parquet")
    return _describe(definition, bucket_id, name, len(data), rows.num_rows, _stats(definition, rows)), data


def inline_files(
    definition: Definition, rows: pa.Table, counts: Sequence[tuple[BucketId, int]], size_bytes: int
) -> list[DataFile]:
    """Stand-ins for the files of rows that are to go into a journal entry. `counts` divides them among buckets."""
    name, block = prefix_for(INLINE, has_envelopes=is_enveloped(rows)), RowBlock(rows)
    return block_files(block, name, counts, size_bytes, definition.schema.id, definition.options.buckets)


def _encoded(
    definition: Definition, rows: pa.Table, footer: dict[bytes, bytes], *, has_blocks: bool, has_holes: bool
) -> bytes:
    sink, options = pa.BufferOutputStream(), definition.options
    blocks = BlockSink(sink.write) if has_blocks else None
    layout = parquet.layout_for(rows).with_offsets() if has_holes else parquet.layout_for(rows)
    layout = layout_in(definition, layout)
    with parquet.open_writer(blocks or sink, layout, options.compression, options.zstd_level) as writer:
        if len(rows):
            parquet.write_rows(writer, rows)
        if blocks:
            blocks.finish(writer, footer)
        elif footer:
            writer.add_key_value_metadata(footer)
    return bytes(sink.getvalue())


class GrowingFile:
    """An append table's data file while it is written. Small writes are held until they make a row group."""

    def __init__(
        self, definition: Definition, storage: Storage, bucket_id: BucketId, *, has_holes: bool = False
    ) -> None:
        """With `has_holes`, the rows come `with_offsets`."""
        self._definition, self._bucket_id = definition, bucket_id
        self._sink = ParquetSink(definition, storage, bucket_id, "data" + HOLES * has_holes)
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

    def copy(self, file: DataFile, parts: Parts, on_progress: Callable[[], None]) -> bool:
        """Add the rows of a file of this schema without decoding them. False if that cannot be done."""
        if is_copied := self._sink.copy(parts, self._flush, on_progress):
            self._stats.append(file.value_stats)
            self._counts.append(file.row_count)
        return is_copied

    def finish(self, footer: dict[bytes, bytes]) -> DataFile:
        self._flush()
        name, definition = self._sink.finish(footer), self._definition
        stats = merge_stats(self._stats, self._counts, definition.schema.arrow.types)
        return _describe(definition, self._bucket_id, name, self.size_bytes, sum(self._counts), stats)

    def _flush(self) -> None:
        if self._held_rows:
            rows = concatenated(self._held)
            self._held, self._held_bytes, self._held_rows = [], 0, 0
            self._sink.write_row_group(rows, parquet.ROW_GROUP_ROWS)
            self._stats.append(_stats(self._definition, rows))
            self._counts.append(rows.num_rows)


def write_with_holes(definition: Definition, storage: Storage, bucket_id: BucketId, piece: Piece) -> DataFile:
    """One durable file that covers a piece's offsets."""
    offsets, start, end = piece.offset_array, piece.start, piece.next_offset
    if (
        not 0 <= start < end <= _MAX_OFFSET
        or len(offsets) != len(piece.rows)
        or not _ascend(offsets, start, end)
    ):
        raise InvalidArgumentError(
            f"Each row needs an offset, ascending from {start} to below {end}, and within 0 to {_MAX_OFFSET}."
        )
    output = GrowingFile(definition, storage, bucket_id, has_holes=True)
    try:
        step = max(1, len(offsets) * parquet.ROW_GROUP_BYTES // max(1, piece.rows.nbytes))
        for first in range(0, len(offsets), step):
            output.write(with_offsets(piece.rows.slice(first, step), offsets[first : first + step]))
        return output.finish({}).placed_at(start, None, end)
    except BaseException:
        output.abandon()
        raise


def _ascend(offsets: OffsetArray, start: int, end: int) -> bool:
    edges = np.concatenate([[start - 1], offsets, [end]])
    return offsets.dtype.kind == "i" and bool(np.all(edges[:-1] < edges[1:]))


def _stats(definition: Definition, rows: pa.Table) -> Stats:
    """Readers find a column's bounds by its place in the schema, and skip files by them."""
    names = definition.schema.arrow.names
    if not len(rows):
        return merge_stats([], [], definition.schema.arrow.types)
    return collect_stats(rows if rows.column_names == names else rows.select(names))


def _describe(
    definition: Definition, bucket_id: BucketId, name: str, size_bytes: int, rows: int, stats: Stats
) -> DataFile:
    schema, buckets = definition.schema, definition.options.buckets
    offered = offered_columns(stats, schema.arrow, rows)
    return DataFile(bucket_id, buckets, name, size_bytes, rows, schema.id, stats, stats_columns=offered)
