"""Reading a primary-key table that has deletion vectors.

Paimon's writers put new records on level 0. Its compaction merges each into the key's row, stores the result on a
higher level, and marks the old row in its file's deletion vector. No record of a delete is kept, so a reader that
missed the vectors would bring deleted rows back.

Vectors belong to a snapshot, and not to a file. So a read attaches them to the files that it plans, and they travel
with its splits.
"""

from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format.deletion_vector import VectorLocation, decode_vector
from queue_tables.keyed.caches import caches_of
from queue_tables.keyed.records import Integers, take
from queue_tables.paimon_options import is_on

_BYTES_PER_FILE = 500  # roughly, for the cache


def visible_files(store: TableStore, live: LiveFiles) -> LiveFiles:
    """The files that hold a snapshot's rows. As in Paimon, level 0 counts only once it has been compacted."""
    definition = store.definition
    if not definition.has_deletion_vectors:
        return live
    merges_on_read = is_on(definition.schema.options, "deletion-vectors.merge-on-read")
    return with_vectors(store, live, lowest_level=0 if merges_on_read else 1)


def with_vectors(store: TableStore, live: LiveFiles, lowest_level: int = 0) -> LiveFiles:
    """The same files from a level up, each with its deletion vector."""
    if not store.definition.has_deletion_vectors:
        return live
    cache, key = caches_of(store).decoded, (live.snapshot.delta_manifest_list, lowest_level)
    attached: LiveFiles | None = cache.get(key)
    if attached is None:
        vectors = {
            name: VectorLocation(index.path, index.size_bytes, start, length)
            for index in store.manifests.index_files(live.snapshot)
            for name, start, length in index.vector_ranges
        }
        by_bucket = {
            bucket_id: [
                replace(one, vector=vectors.get(one.name)) for one in files if one.level >= lowest_level
            ]
            for bucket_id, files in live.by_bucket.items()
        }
        attached = LiveFiles(live.snapshot, by_bucket)
        cache.put(key, attached, _BYTES_PER_FILE * (1 + sum(map(len, by_bucket.values()))))
    return attached


def without_deleted(
    store: TableStore, rows: pa.Table, vector: VectorLocation, metadata: pq.FileMetaData, row_group: int
) -> pa.Table:
    """The rows of one row group that its file's vector does not mark."""
    first = sum(metadata.row_group(index).num_rows for index in range(row_group))
    deleted = _positions(store, vector)
    low, high = np.searchsorted(deleted, [first, first + len(rows)])
    return rows if low == high else take(rows, np.delete(np.arange(len(rows)), deleted[low:high] - first))


def _positions(store: TableStore, vector: VectorLocation) -> Integers:
    cache = caches_of(store).decoded
    positions: Integers | None = cache.get(vector)
    if positions is None:
        with closing(store.storage.open(vector.index_path, vector.index_size_bytes)) as file:
            file.seek(vector.start)
            data = bytes(file.read(vector.most_bytes))
        positions = decode_vector(data, store.storage.describe(vector.index_path))
        cache.put(vector, positions, 200 + positions.nbytes)
    return positions
