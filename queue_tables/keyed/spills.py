"""The temporary files of a write that is too large for memory. Each is sorted by key, and none is numbered.

A commit merges all of a bucket's at once, a row group of each at a time. Merging them in tiers beforehand keeps
their number, and so that memory, logarithmic in the size of the write.
"""

from collections.abc import Iterable, Sequence

import pyarrow as pa

from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.metadata.tiers import crowded_runs
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.keyed.record_reader import RecordReader, in_step
from queue_tables.keyed.record_writer import RecordWriter
from queue_tables.keyed.records import combine

FAN_IN = 32


def spill(store: TableStore, bucket_id: BucketId, pieces: Iterable[pa.Table]) -> list[DataFile]:
    """One file, or none if there are no records."""
    writer = RecordWriter(store, bucket_id)
    try:
        for records in pieces:
            writer.write(records)
        return writer.finish()
    except BaseException:
        writer.abandon()
        raise


def merge_crowded(store: TableStore, files: list[DataFile], bucket_id: BucketId) -> None:
    """Replace some of a bucket's neighbouring files in `files` by one, keeping each key's records in order."""
    while True:
        mine = [file for file in files if file.bucket_id == bucket_id]
        if (crowded := next(crowded_runs([file.row_count for file in mine], FAN_IN), None)) is None:
            return
        inputs = mine[crowded.start : crowded.stop]
        place, merged = files.index(inputs[0]), spill(store, bucket_id, _in_order(store, inputs))
        files[place:] = [*merged, *(file for file in files[place:] if file not in inputs)]
        store.storage.discard([store.definition.path_of(file) for file in inputs])


def _in_order(store: TableStore, files: Sequence[DataFile]) -> Iterable[pa.Table]:
    reader = RecordReader(store)
    steps = in_step([reader.read_run([file]) for file in files])
    return (combine(list(parts.values())).table() for parts in steps)
