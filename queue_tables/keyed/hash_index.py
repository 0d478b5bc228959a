"""Dynamic buckets: a key stays in the bucket whose index file has its hash, and new keys fill buckets in turn."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format.bucket_hash import key_hashes
from queue_tables.format.file_names import check_content, new_name
from queue_tables.format.index_manifest import IndexFile, decode_hashes, encode_hashes
from queue_tables.format.manifest import BucketId
from queue_tables.keyed.caches import caches_of
from queue_tables.keyed.keys import positions_in
from queue_tables.keyed.records import Integers

Hashes = NDArray[np.int32]
UNKNOWN = -1


def hashes_of(store: TableStore, rows: pa.Table) -> Hashes:
    return key_hashes([rows.column(name) for name in store.definition.key_names])


class HashIndex:
    """One partition's index as of a snapshot, plus what a commit adds to it."""

    def __init__(self, store: TableStore, partition: bytes, files: Sequence[IndexFile]) -> None:
        self._store, self._partition = store, partition
        self._hashes = {
            file.bucket_id.bucket: self._load(file)
            for file in files
            if file.bucket_id.partition == partition and file.index_type == "HASH"
        }
        self._grown: set[int] = set()

    def find(self, hashes: Hashes) -> Integers:
        buckets = np.full(len(hashes), UNKNOWN)
        for bucket, known in self._hashes.items():
            buckets[positions_in(known, hashes)[1]] = bucket
        return buckets

    def assign(self, hashes: Hashes) -> Integers:
        options, buckets = self._store.definition.options, self.find(hashes)
        new = np.unique(hashes[buckets == UNKNOWN])
        if not len(new):
            return buckets
        for bucket in range(options.max_dynamic_buckets):
            if not len(new):
                break
            if (room := options.dynamic_bucket_rows - len(self._hashes.get(bucket, ()))) > 0:
                self._add(bucket, new[:room])
                new = new[room:]
        for bucket, share in enumerate(np.array_split(new, options.max_dynamic_buckets) if len(new) else ()):
            self._add(bucket, share)  # every bucket is full
        return self.find(hashes)

    def new_files(self, unwritten: dict[str, bytes]) -> list[IndexFile]:
        """An index file is written whole whenever it gains a hash."""
        files = []
        for bucket in sorted(self._grown):
            hashes = self._hashes[bucket]
            data = encode_hashes(hashes)
            name = new_name("index", data, self._store.runtime)
            files.append(IndexFile(BucketId(self._partition, bucket), name, len(data), len(hashes)))
            unwritten[files[-1].path] = data
            caches_of(self._store).decoded.put(name, hashes, hashes.nbytes)
        return files

    def _add(self, bucket: int, new: Hashes) -> None:
        if len(new):
            known = self._hashes.get(bucket, new[:0])
            self._hashes[bucket] = np.insert(known, np.searchsorted(known, new), new)
            self._grown.add(bucket)

    def _load(self, file: IndexFile) -> Hashes:
        hashes: Hashes | None = caches_of(self._store).decoded.get(file.name)
        if hashes is None:
            data, path = self._store.storage.require(file.path), self._store.storage.describe(file.path)
            check_content(path, data)
            hashes = np.sort(decode_hashes(data, path))
            caches_of(self._store).decoded.put(file.name, hashes, hashes.nbytes)
        return hashes
