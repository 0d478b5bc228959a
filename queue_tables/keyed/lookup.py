"""Finding the records of given keys, at a cost that follows the keys rather than the table's size.

Files are immutable, so decoded row groups are cached by file name and deletion vector, and never go stale.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from queue_tables.core.metadata.documents import decode_document
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format.manifest import DataFile
from queue_tables.keyed.caches import caches_of, key_range
from queue_tables.keyed.engines import merge_stored
from queue_tables.keyed.keys import Keys, positions_in
from queue_tables.keyed.record_reader import RecordReader
from queue_tables.keyed.record_writer import FIRST_KEYS
from queue_tables.keyed.records import Sorted


class Lookup:
    """The finder of given keys' records in one bucket's files."""

    def __init__(self, store: TableStore) -> None:
        self._store, self.reader = store, RecordReader(store)
        self._schema_id, self._decoded = store.definition.schema.id, caches_of(store).decoded

    def find(self, files: Sequence[DataFile], keys: Keys) -> Sorted | None:
        """One merged record for each key that a bucket has, tombstones too. `keys` are sorted and unique."""
        lowest, highest = keys[0], keys[-1]
        ranges = ((file, key_range(self._store, file)) for file in files)
        in_range = [file for file, (low, high) in ranges if low <= highest and lowest <= high]
        has_to_fetch = self._store.storage.remote and any(self._cached(one, None) is None for one in in_range)
        width = 16 if has_to_fetch else 1
        found = self._store.runtime.map(lambda file: list(self._matches(file, keys)), in_range, width)
        parts = [
            (file.level, part) for file, matches in zip(in_range, found, strict=True) for part in matches
        ]
        return merge_stored(parts, self.reader.rules).main if parts else None

    def _matches(self, file: DataFile, keys: Keys) -> Iterator[Sorted]:
        with ExitStack() as stack:
            opener = self.reader.opener
            opened = cache(lambda: stack.enter_context(opener.opened(file)))
            first_keys = self._cached(file, None)
            if first_keys is None:
                first_keys = self._first_keys(file, opened())
                self._remember(file, None, first_keys, 200 + 64 * len(first_keys))
            end = int(np.searchsorted(keys, key_range(self._store, file)[1], "right"))
            cuts = [*(int(np.searchsorted(keys, key)) for key in first_keys), end] if len(keys) > 1 else None
            spans = enumerate(pairwise(cuts)) if cuts else [(bisect_right(first_keys, keys[0]) - 1, (0, 1))]
            for index, (start, stop) in spans:
                if start < stop:
                    group = self._cached(file, index)
                    if group is None:
                        group = self.reader.sorted(
                            self.reader.row_group(file, opened(), index).combine_chunks()
                        )
                        size_bytes = group.rows.get_total_buffer_size() + group.keys.nbytes + 2000
                        self._remember(file, index, group, size_bytes)
                    at, is_there = positions_in(group.keys, keys[start:stop])
                    if len(at := at[is_there]):
                        rows = group.rows.slice(int(at[0]), 1) if len(at) == 1 else group.at(at)
                        yield Sorted(rows, group.keys[at])

    def _first_keys(self, file: DataFile, opened: pq.ParquetFile) -> list[Any]:
        """The lowest key of each row group."""
        codec, count = self.reader.codec, opened.metadata.num_row_groups
        if count == 1:
            return [key_range(self._store, file)[0]]
        if stored := (opened.metadata.metadata or {}).get(FIRST_KEYS):
            return decode_document(
                stored,
                self.reader.opener.describe(file),
                lambda body: [codec.of_binary_row(bytes.fromhex(key)) for key in body["first_keys"]],
            )
        firsts = (
            self.reader.row_group(file, opened, index, codec.names).slice(0, 1) for index in range(count)
        )
        return [codec.of_rows(row)[0] for row in firsts]

    def _cached(self, file: DataFile, row_group: int | None) -> Any:
        return self._decoded.get((file.name, file.vector, row_group, self._schema_id))

    def _remember(self, file: DataFile, row_group: int | None, value: Any, size_bytes: int) -> None:
        self._decoded.put((file.name, file.vector, row_group, self._schema_id), value, size_bytes)
