"""Joining adjacent files of an append table into one, and copying a part of one.

Small files are decoded, and their rows gathered into larger row groups. A file whose row groups are large enough
already is copied page by page, at a tenth of the cost. Either way every byte passes its checksum first.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace
from numpy.typing import NDArray

from queue_tables.core.datafiles.commit_times import (
    FOOTER_KEY,
    TimeMark,
    encode_marks,
    marks_between,
    marks_of,
    read_marks,
)
from queue_tables.core.datafiles.envelopes import with_envelopes
from queue_tables.core.datafiles.file_opener import FileOpener
from queue_tables.core.datafiles.file_reader import FileReader, Piece
from queue_tables.core.datafiles.file_writer import GrowingFile
from queue_tables.core.datafiles.holes import with_offsets
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import CorruptFileError
from queue_tables.format.file_names import has_envelopes, written_ms
from queue_tables.format.manifest import DataFile
from queue_tables.format.parquet import OFFSET_COLUMN, ROW_GROUP_BYTES
from queue_tables.rows.buffers import array_of, numbers_of

# Both before compression. Below them, readers would spend much of their time between the pieces.
_LEAST_ROW_GROUP_BYTES = ROW_GROUP_BYTES // 8
_LEAST_CHUNK_BYTES = 32 * 2**10
_LEAST_FILE_BYTES = _LEAST_ROW_GROUP_BYTES // 2


def join_files(store: TableStore, files: Sequence[DataFile], on_progress: Callable[[], None]) -> DataFile:
    """Write one durable file, holding about one row group at a time."""
    definition, marks = store.definition, list[TimeMark]()
    opener = FileOpener(store.storage, definition)
    reader = FileReader(store, definition, definition.schema.arrow.names)
    for before, file in pairwise(files):
        if file.start != before.end:
            raise CorruptFileError(
                opener.describe(file), f"it starts at offset {file.start}, not {before.end}"
            )
    has_holes = any(file.has_holes for file in files)
    output = GrowingFile(definition, store.storage, files[0].bucket_id, has_holes=has_holes)
    keeps_envelopes = any(has_envelopes(file.name) for file in files)
    try:
        for file, data in opener.with_small_contents(files):
            if not keeps_envelopes and not has_holes and _may_copy(file, definition.schema.id):
                with opener.in_parts(file, data) as parts:
                    if _has_large_row_groups(parts.metadata) and output.copy(file, parts, on_progress):
                        marks += marks_of(file, parts.metadata, opener.describe(file))
                        continue
            pieces = _stored(reader.read_whole(file, data, marks), has_holes=has_holes)
            for rows in with_envelopes(pieces, opener, file, data) if keeps_envelopes else pieces:
                on_progress()
                output.write(rows)
        return replace(output.finish({FOOTER_KEY: encode_marks(marks)}), source=1)
    except BaseException:
        output.abandon()
        raise


def part_of(
    store: TableStore,
    file: DataFile,
    start: int,
    end: int,
    on_progress: Callable[[], None],
    removed: NDArray[np.bool_] | None = None,
) -> DataFile:
    """Write one durable file for a range of another's offsets. The rows that `removed` marks become holes."""
    definition, has_holes = store.definition, file.has_holes or removed is not None
    opener, marks = FileOpener(store.storage, definition), marks_between(read_marks(store, file), start, end)
    reader = FileReader(store, definition, definition.schema.arrow.names)
    pieces, index = _stored(reader.read_whole(file, None, []), has_holes=True), 0
    if removed is not None and removed.all():
        pieces = iter(())
    elif has_envelopes(file.name):
        pieces = with_envelopes(pieces, opener, file, None)
    output = GrowingFile(definition, store.storage, file.bucket_id, has_holes=has_holes)
    try:
        for rows in pieces:
            offsets = numbers_of(rows[OFFSET_COLUMN].combine_chunks())
            is_kept = (start <= offsets) & (offsets < end)
            if removed is not None:
                is_kept &= ~removed[index : index + len(rows)]
            index += len(rows)
            kept = rows if is_kept.all() else rows.take(array_of(np.flatnonzero(is_kept), pa.int64()))
            on_progress()
            output.write(kept if has_holes else kept.drop_columns(OFFSET_COLUMN))
        written = output.finish({FOOTER_KEY: encode_marks(marks)})
    except BaseException:
        output.abandon()
        raise
    return replace(written, source=1, total_buckets=file.total_buckets).placed_at(
        start, int(marks[-1, 1]), end
    )


def _stored(pieces: Iterator[Piece], *, has_holes: bool) -> Iterator[pa.Table]:
    return (with_offsets(piece.rows, piece.offset_array) if has_holes else piece.rows for piece in pieces)


def _may_copy(file: DataFile, schema_id: int) -> bool:
    """A change of columns or of compression makes a new schema, and a merge then applies it."""
    is_ours = written_ms(file.name) is not None
    return file.size_bytes >= _LEAST_FILE_BYTES and file.schema_id == schema_id and is_ours


def _has_large_row_groups(metadata: pq.FileMetaData) -> bool:
    """On average, so that a file that keeps getting a few more rows is decoded now and then."""
    count: int = metadata.num_row_groups
    size_bytes: int = sum(metadata.row_group(index).total_byte_size for index in range(count))
    least_bytes: int = max(_LEAST_ROW_GROUP_BYTES, _LEAST_CHUNK_BYTES * metadata.num_columns)
    return size_bytes >= count * least_bytes
