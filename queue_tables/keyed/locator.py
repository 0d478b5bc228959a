"""Which bucket has a key, for reading it and for sending a join's rows to the process that has that bucket."""

import zlib
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.schemas import schema_id_after
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.search import surviving_expiry
from queue_tables.core.write.routing import Router, Share
from queue_tables.format.bucket_hash import bucket_ids
from queue_tables.format.manifest import BucketId
from queue_tables.format.snapshot import Snapshot
from queue_tables.keyed.hash_index import UNKNOWN, HashIndex, hashes_of
from queue_tables.keyed.records import Integers, take
from queue_tables.rows import RecordChecker, conform
from queue_tables.rows.buffers import validity


class Locator:
    """The finder of the buckets that given keys are in."""

    def __init__(self, store: TableStore) -> None:
        self._store, self._definition = store, store.definition
        self._routers = {self._definition.schema.id: Router(self._definition, store.runtime)}
        keys = self._definition.schema_of(self._definition.schema.primary_keys)
        self._checker = RecordChecker(
            pa.schema(field.with_nullable(True) for field in keys), self._definition.options.max_record_bytes
        )

    def probes(self, keys: pa.Table) -> Iterator[tuple[pa.Table, Integers]]:
        """A join's keys in the table's types, piece by piece, and the positions of those with no null."""
        for piece in conform(keys, self._checker):
            is_whole = np.logical_and.reduce([validity(column.combine_chunks()) for column in piece.columns])
            yield piece, np.flatnonzero(is_whole)

    def shares(self, keys: pa.Table, snapshot: Snapshot) -> list[Share]:
        """The keys by their buckets in a snapshot. With dynamic buckets, one that has none is left out."""
        if (schema_id := schema_id_after(snapshot)) not in self._routers:  # a rescale, perhaps
            self._store.schemas.follow(snapshot)
            self._routers[schema_id] = Router(
                self._store.schemas.definition_of(schema_id), self._store.runtime
            )
        shares = self._routers[schema_id].split(keys, None)[1]
        return list(self._indexed(keys, shares, snapshot)) if self._definition.is_dynamic else shares

    def stored_shares(self, keys: pa.Table, live: LiveFiles) -> list[Share]:
        """Like `shares`, but goes by the files where Paimon has left a partition another number of buckets."""
        shares = self.shares(keys, live.snapshot)
        buckets = self._store.schemas.get(schema_id_after(live.snapshot)).options.get("bucket", "-1")
        others = live.partitions_not_in(int(buckets))
        moved: defaultdict[bytes, list[Integers]] = defaultdict(list)
        for (partition, _), rows in shares:
            if partition in others:
                moved[partition].append(rows)
        shares = [share for share in shares if share.bucket_id.partition not in others]
        for partition, parts in moved.items():
            mine = np.sort(np.concatenate(parts))
            found = bucket_ids(
                take(keys, mine).select(self._definition.bucket_key).columns, others[partition]
            )
            shares += [
                Share(BucketId(partition, one), mine[found == one]) for one in np.unique(found).tolist()
            ]
        return shares

    def slots(self, keys: pa.Table, count: int) -> Integers:
        """A number below `count` for each key, equal for the keys of one bucket.

        It never depends on a key's place among the others, so that a retried task sends each row where it went.
        """
        pieces = [np.zeros(0, np.int64)]
        for piece, whole in self.probes(keys):
            pieces.append(np.zeros(len(piece), np.int64))
            if len(whole):
                pieces[-1][whole] = self._spread(take(piece, whole)) % count
        return np.concatenate(pieces)

    def _spread(self, keys: pa.Table) -> Integers:
        store, numbers = self._store, np.zeros(len(keys), np.int64)
        if self._definition.is_dynamic:
            numbers[:] = hashes_of(store, keys)  # for those that have no bucket
        shares = surviving_expiry(store, lambda: self.shares(keys, store.snapshots.poll()))
        for (partition, bucket), rows in shares:
            numbers[rows] = zlib.crc32(partition) + bucket
        return numbers

    def _indexed(self, keys: pa.Table, by_partition: list[Share], snapshot: Snapshot) -> Iterator[Share]:
        hashes, index_files = hashes_of(self._store, keys), self._store.manifests.index_files(snapshot)
        for (partition, _), mine in by_partition:
            buckets = HashIndex(self._store, partition, index_files).find(hashes[mine])
            for bucket in np.unique(buckets[buckets != UNKNOWN]).tolist():
                yield Share(BucketId(partition, bucket), mine[buckets == bucket])
