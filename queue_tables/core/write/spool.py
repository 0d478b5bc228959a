"""Writing many rows straight to their buckets' files, in memory that does not grow with their number.

Each bucket has one open file, so a large write gives files of the target size and nothing for a merge to do.
While threads encode one piece, the caller reads, checks and routes the next.
"""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial

import pyarrow as pa

from queue_tables.core.datafiles.file_writer import GrowingFile
from queue_tables.core.metadata.definition import Definition
from queue_tables.core.write.routing import Share, rows_of
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.format.parquet import ROW_GROUP_BYTES
from queue_tables.runtime import CPU_WIDTH
from queue_tables.storage import Storage


class Spool:
    """The open files of one large write. Whoever does not `finish` it must `abandon` it."""

    def __init__(self, definition: Definition, storage: Storage) -> None:
        self._definition, self._storage = definition, storage
        self._max_open = 16 if storage.remote else 64  # each holds a buffer
        self._width = CPU_WIDTH * (2 if storage.remote else 1)
        self._open: dict[BucketId, GrowingFile] = {}
        self._files: list[DataFile] = []  # each bucket's in order
        self._writing: Future[list[None]] | None = None

    def write(self, rows: pa.Table, shares: Sequence[Share]) -> None:
        """Returns once the piece before this one is written."""
        self._wait()
        runtime = self._storage.runtime
        self._writing = runtime.submit(partial(runtime.map, partial(self._append, rows), shares, self._width))

    def finish(self) -> list[DataFile]:
        self._wait()
        self._storage.runtime.map(self._close, list(self._open))
        return self._files

    def abandon(self) -> None:
        if self._writing is not None:
            wait([self._writing])
        for file in self._open.values():
            file.abandon()
        self._storage.discard([self._definition.path_of(file) for file in self._files])

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def _append(self, rows: pa.Table, share: Share) -> None:
        bucket_id, target_bytes = share.bucket_id, self._definition.options.target_file_bytes
        is_one_too_many = bucket_id not in self._open and len(self._open) >= self._max_open
        mine = rows_of(rows, share)
        step = max(1, len(mine) * min(ROW_GROUP_BYTES, target_bytes) // max(1, mine.nbytes))
        for start in range(0, len(mine), step):
            if bucket_id not in self._open:
                self._open[bucket_id] = GrowingFile(self._definition, self._storage, bucket_id)
            self._open[bucket_id].write(mine.slice(start, step))
            if self._open[bucket_id].size_bytes >= target_bytes:
                self._close(bucket_id)
        if is_one_too_many and bucket_id in self._open:
            self._close(bucket_id)

    def _close(self, bucket_id: BucketId) -> None:
        self._files.append(self._open[bucket_id].finish({}))
        del self._open[bucket_id]
