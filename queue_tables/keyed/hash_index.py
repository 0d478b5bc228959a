"""Dynamic buckets: a key stays in the bucket whose index has its hash, and new keys fill buckets in turn.

Paimon has one index file for each bucket, which is written whole whenever it gains a hash. For a few new keys that
is too dear once the file is large. So they go to one of a few unfilled buckets whose index is still small. When
there is none, a large index is *split*: it gains small parts, which are merged as they grow. Paimon's writers
cannot use a split index, so it is joined again when our writer closes (`index_joining.py`).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format.bucket_hash import key_hashes
from queue_tables.format.file_names import check_content, new_name
from queue_tables.format.index_manifest import HASH_INDEX, IndexFile, decode_hashes, encode_hashes
from queue_tables.format.manifest import BucketId
from queue_tables.keyed.caches import caches_of
from queue_tables.keyed.keys import positions_in
from queue_tables.keyed.records import Integers

Hashes = NDArray[np.int32]
UNKNOWN = -1

SMALL_INDEX_KEYS = 16_384  # writing so many costs about as much as the rest of a commit
MAX_UNFILLED_BUCKETS = 4
REWRITTEN_PER_NEW_KEY = 16
SMALL_PART_KEYS = 1024  # one block of a disk


class _IndexPart(NamedTuple):
    """One of a bucket's index files, decoded and sorted."""

    number: int
    hashes: Hashes


def hashes_of(store: TableStore, rows: pa.Table) -> Hashes:
    return key_hashes([rows.column(name) for name in store.definition.key_names])


class HashIndex:
    """One partition's index as of a snapshot, plus what a commit adds to it."""

    def __init__(self, store: TableStore, partition: bytes, files: Sequence[IndexFile]) -> None:
        self._store, self._partition = store, partition
        self._parts: dict[int, list[_IndexPart]] = {}  # by bucket, oldest first
        mine = (
            file for file in files if file.bucket_id.partition == partition and file.index_type == HASH_INDEX
        )
        for file in sorted(mine, key=lambda file: (file.bucket_id, file.part)):
            self._parts.setdefault(file.bucket_id.bucket, []).append(_IndexPart(file.part, self._load(file)))
        self._added: dict[int, Hashes] = {}

    def find(self, hashes: Hashes) -> Integers:
        buckets = np.full(len(hashes), UNKNOWN)
        stored = ((bucket, part.hashes) for bucket, parts in self._parts.items() for part in parts)
        for bucket, known in (*stored, *self._added.items()):
            buckets[positions_in(known, hashes)[1]] = bucket
        return buckets

    def assign(self, hashes: Hashes) -> Integers:
        options, buckets = self._store.definition.options, self.find(hashes)
        new = np.unique(hashes[buckets == UNKNOWN])
        if not len(new):
            return buckets
        while len(new) and (bucket := self._bucket_to_fill(len(new))) is not None:
            room = options.dynamic_bucket_rows - self._size(bucket)
            self._add(bucket, new[:room])
            new = new[room:]
        for bucket, share in enumerate(np.array_split(new, options.max_dynamic_buckets) if len(new) else ()):
            self._add(bucket, share)  # every bucket is full
        return self.find(hashes)

    def new_files(self, unwritten: dict[str, bytes], *, may_split: bool) -> list[IndexFile]:
        """One for each bucket that has gained a hash. It replaces that bucket's parts from its own number on."""
        files = []
        for bucket, added in sorted(self._added.items()):
            is_split = may_split and not _is_cheap(self._size(bucket) - len(added), len(added))
            kept = self._parts_to_keep(bucket) if is_split else 0
            files.append(self._new_file(bucket, kept, unwritten))
        return files

    def joined_files(self, unwritten: dict[str, bytes]) -> list[IndexFile]:
        """A whole file for each bucket whose index is split."""
        return [self._new_file(bucket, 0, unwritten) for bucket in self._parts if self._is_split(bucket)]

    def _bucket_to_fill(self, count: int) -> int | None:
        """Where so many new keys go. None if every bucket is full."""
        options, used = self._store.definition.options, sorted({*self._parts, *self._added})
        unfilled = [bucket for bucket in used if self._size(bucket) < options.dynamic_bucket_rows]
        for bucket in unfilled:
            if bucket in self._added or self._is_split(bucket) or _is_cheap(self._size(bucket), count):
                return bucket
        unused = next((at for at, bucket in enumerate(used) if at != bucket), len(used))
        if len(unfilled) < MAX_UNFILLED_BUCKETS and unused < options.max_dynamic_buckets:
            return unused
        return min(unfilled, key=self._size, default=None)

    def _parts_to_keep(self, bucket: int) -> int:
        """Each kept part is over twice as large as the next. So there are few, and a hash is seldom rewritten."""
        sizes, merged = [len(part.hashes) for part in self._parts[bucket]], len(self._added[bucket])
        while sizes and sizes[-1] <= max(SMALL_PART_KEYS, 2 * merged):
            merged += sizes.pop()
        return len(sizes)

    def _new_file(self, bucket: int, kept: int, unwritten: dict[str, bytes]) -> IndexFile:
        parts = self._parts.get(bucket, [])
        pieces = [part.hashes for part in parts[kept:]] + (
            [self._added[bucket]] if bucket in self._added else []
        )
        hashes = np.sort(np.concatenate(pieces), kind="stable")
        hashes = hashes[
            np.append(True, hashes[1:] != hashes[:-1])
        ]  # parts overlap if a join overtook a write
        data = encode_hashes(hashes)
        name, number = new_name("index", data, self._store.runtime), parts[kept - 1].number + 1 if kept else 0
        file = IndexFile(BucketId(self._partition, bucket), name, len(data), len(hashes), part=number)
        unwritten[file.path] = data
        caches_of(self._store).decoded.put(name, hashes, hashes.nbytes)
        return file

    def _size(self, bucket: int) -> int:
        return sum(len(part.hashes) for part in self._parts.get(bucket, ())) + len(
            self._added.get(bucket, ())
        )

    def _is_split(self, bucket: int) -> bool:
        return any(part.number for part in self._parts.get(bucket, ()))

    def _add(self, bucket: int, new: Hashes) -> None:
        if len(new):
            known = self._added.get(bucket, new[:0])
            self._added[bucket] = np.insert(known, np.searchsorted(known, new), new)

    def _load(self, file: IndexFile) -> Hashes:
        hashes: Hashes | None = caches_of(self._store).decoded.get(file.name)
        if hashes is None:
            data, path = self._store.storage.require(file.path), self._store.storage.describe(file.path)
            check_content(path, data)
            hashes = np.sort(decode_hashes(data, path))
            caches_of(self._store).decoded.put(file.name, hashes, hashes.nbytes)
        return hashes


def _is_cheap(stored_keys: int, new_keys: int) -> bool:
    """Whether writing an index whole is in proportion to its new keys."""
    return stored_keys < max(SMALL_INDEX_KEYS, REWRITTEN_PER_NEW_KEY * new_keys)
