"""Reading a bucket's records by offset, whatever the kind of table."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from queue_tables.core.datafiles.file_reader import FileReader, plan_span
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.format.snapshot import Snapshot
from queue_tables.rows.buffers import array_of


class Chunk(NamedTuple):
    """Consecutive rows of one bucket, the first of them at offset `start`. With no rows, a jump to there."""

    bucket_id: BucketId
    start: int
    rows: pa.Table
    held_bytes: int = 0  # the memory that it keeps in use

    @property
    def end(self) -> int:
        return self.start + int(self.rows.num_rows)


def offsets_of(chunk: Chunk) -> pa.Array:
    """Null for the rows of a primary-key table's initial state."""
    if chunk.start < 0:
        return pa.nulls(len(chunk.rows), pa.int64())
    return array_of(np.arange(chunk.start, chunk.end), pa.int64())


class RowSource(Protocol):
    schema: pa.Schema

    def priority(self, bucket_id: BucketId) -> int:
        """Buckets with a lower number should be read first."""

    def read(
        self, head: Snapshot, bucket_id: BucketId, start: int, end: int, max_files: int | None
    ) -> Iterator[Chunk]:
        """At least one chunk from `start` on. It may stop before `end`, which `head` must have reached."""

    def read_ahead(self, files: Sequence[DataFile]) -> None:
        """These files will probably be wanted next."""


class AppendSource:
    def __init__(self, store: TableStore, names: Sequence[str]) -> None:
        self._store, definition = store, store.definition
        self._reader, self.schema = FileReader(store, definition, names), definition.schema_of(names)

    def read_ahead(self, files: Sequence[DataFile]) -> None:
        self._reader.read_ahead(files)

    def priority(self, bucket_id: BucketId) -> int:
        return 0

    def read(
        self, head: Snapshot, bucket_id: BucketId, start: int, end: int, max_files: int | None
    ) -> Iterator[Chunk]:
        store, live = self._store, self._store.files_from(head)
        at_start = live.holding(bucket_id, start, start + 1)
        if not at_start and (after := store.latest()[1].past_gaps(bucket_id, start)) > start:
            yield Chunk(bucket_id, after, pa.Table.from_batches([], self.schema))
            return
        span = plan_span(store, live, bucket_id, start, end, max_files)
        for rows in self._reader.read_span(span):
            yield Chunk(bucket_id, start, rows)
            start += len(rows)
