"""Envelopes: the key, headers and timestamp with which a Kafka client sent a row to a typed table.

They are one more column of the file that has the rows, so they are committed, checked and removed with them. No
schema has that column, and every engine reads a file by its schema, so only those who ask for envelopes see them.
The file's name says that it has them, and other files cost nothing.
"""

from collections.abc import Iterator

import pyarrow as pa

from queue_tables.core.datafiles.file_opener import FileOpener
from queue_tables.format.file_names import ENVELOPED, has_envelopes
from queue_tables.format.manifest import DataFile

_HEADERS = pa.list_(pa.struct({"key": pa.string(), "value": pa.binary()}))
ENVELOPE = pa.field(
    "_QUEUE_ENVELOPE", pa.struct({"key": pa.binary(), "headers": _HEADERS, "timestamp_ms": pa.int64()})
)
TIMES_ONLY = f"{ENVELOPE.name}.timestamp_ms"


def is_enveloped(rows: pa.Table) -> bool:
    """Whether rows that are on their way to a file have envelopes, which are then their last column."""
    return bool(rows.schema.field(-1).equals(ENVELOPE))


def prefix_for(prefix: str, *, has_envelopes: bool) -> str:
    return prefix + ENVELOPED if has_envelopes else prefix


def read_envelopes(
    opener: FileOpener,
    file: DataFile,
    start: int,
    end: int,
    part: str = ENVELOPE.name,
    data: bytes | None = None,
) -> Iterator[pa.ChunkedArray]:
    """The envelopes of a file's rows from index `start` up to `end`, a row group at a time."""
    if file.inline is not None:
        column = file.inline.table[ENVELOPE.name].slice(first := max(0, start), end - first)
        yield (
            column if part == ENVELOPE.name else column.cast(pa.struct([ENVELOPE.type.field("timestamp_ms")]))
        )
        return
    with opener.opened(file, data) as opened:
        first = 0
        for index in range(opened.metadata.num_row_groups):
            count = opened.metadata.row_group(index).num_rows
            if (low := max(start, first)) < (high := min(end, first + count)):
                column = opener.read_row_group(file, opened, index, [part], out_of=0).column(0)
                yield column.slice(low - first, high - low)
            first += count


def with_envelopes(
    pieces: Iterator[pa.Table], opener: FileOpener, file: DataFile, data: bytes | None
) -> Iterator[pa.Table]:
    """All of a file's row groups with their envelopes, which are null if it has none."""
    if not has_envelopes(file.name):
        return (rows.append_column(ENVELOPE, pa.nulls(len(rows), ENVELOPE.type)) for rows in pieces)
    pairs = zip(pieces, read_envelopes(opener, file, 0, file.row_count, data=data), strict=True)
    return (rows.append_column(ENVELOPE, envelopes.cast(ENVELOPE.type)) for rows, envelopes in pairs)
