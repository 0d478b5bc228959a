"""Reading a primary-key table's rows: bucket by bucket in key order, merged as they are read."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from queue_tables.core.metadata.definition import Definition
from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.scan import Scan
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.keyed.deletion_vectors import visible_files
from queue_tables.keyed.record_reader import RecordReader
from queue_tables.keyed.records import as_rows
from queue_tables.keyed.runs import sections

_SPLIT_BYTES = 16 * 2**20


class MergeSplit(NamedTuple):
    """Files of one bucket that hold all the records of their keys. Merged by key, they give those keys' rows."""

    bucket_id: BucketId
    files: Sequence[DataFile]


class KeyedScan(Scan[MergeSplit]):
    """A scan of a primary-key table. Its splits cannot be planned again, so a long read leases its snapshot."""

    def __init__(
        self,
        store: TableStore,
        definition: Definition,
        columns: str | Iterable[str] | None,
        filter: pc.Expression | None,
    ) -> None:
        super().__init__(store, definition, columns, filter)
        self._records = RecordReader(store, self._read_names)
        self._read_schema = definition.schema_of(self._read_names)

    def plan(self, files: LiveFiles) -> list[MergeSplit]:
        # A filter on values applies to merged rows, so among overlapping files only the keys can rule one out.
        by_bucket: defaultdict[BucketId, list[DataFile]] = defaultdict(list)
        key_names = self._store.definition.key_names
        for file in visible_files(self._store, files):
            by_keys = replace(file, value_stats=file.key_stats, stats_columns=key_names)
            if self.may_match(by_keys, is_merged=True):
                by_bucket[file.bucket_id].append(file)
        splits = []
        for bucket_id, candidates in by_bucket.items():
            packed: list[DataFile] = []
            for section in sections(self._store, candidates):
                if len(section) > 1 or self.may_match(section[0]):
                    packed += section
                if sum(file.size_bytes for file in packed) >= _SPLIT_BYTES:
                    splits.append(MergeSplit(bucket_id, packed))
                    packed = []
            if packed:
                splits.append(MergeSplit(bucket_id, packed))
        return splits

    def _unfiltered(self, split: MergeSplit) -> Iterator[pa.Table]:
        return (as_rows(records, self._read_schema) for records in self._records.read_rows(split.files))
