"""Writing sorted records to files."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from queue_tables.core.datafiles.envelopes import ENVELOPE, is_enveloped
from queue_tables.core.datafiles.parquet_sink import ParquetSink
from queue_tables.core.metadata.documents import encode_document
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format.binary_row import encode_raw
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.format.parquet import ROW_GROUP_BYTES
from queue_tables.format.raw_values import raw_values
from queue_tables.format.statistics import Stats, collect_stats, merge_stats
from queue_tables.keyed.caches import codec_of, rules_of, stored_schema
from queue_tables.keyed.records import KIND, SEQUENCE, column_numbers
from queue_tables.keyed.retractions import with_placeholders
from queue_tables.rows.buffers import concatenated

FIRST_KEYS = b"queue.first-keys"
MAX_ROW_GROUP_ROWS = 32_768  # a lookup decodes one row group per run


class RecordWriter:
    """A writer of one sorted stream of a bucket's records.

    Small files go to `unwritten`, if given, for the commit to write. With `rolls`, a new file begins at the
    target size. A key's records always share a row group.
    """

    def __init__(
        self,
        store: TableStore,
        bucket_id: BucketId,
        *,
        prefix: str = "data",
        rolls: bool = False,
        unwritten: dict[str, bytes] | None = None,
    ) -> None:
        self._store, self._definition, self._codec = store, store.definition, codec_of(store)
        self._bucket_id, self._prefix, self._rolls, self._unwritten = bucket_id, prefix, rolls, unwritten
        self._schema = stored_schema(store, self._definition.schema)
        self._held: list[pa.Table] = []
        self._held_rows = self._held_bytes = 0
        self._sink: ParquetSink | None = None
        self._parts: list[DataFile] = []  # one for each row group of the open file
        self.files: list[DataFile] = []

    def write(self, records: pa.Table) -> None:
        """Records with all the table's columns, whose keys are above those written before."""
        if len(records):
            self._held.append(records)
            self._held_rows += len(records)
            self._held_bytes += records.nbytes
            if self._held_rows >= MAX_ROW_GROUP_ROWS or self._held_bytes >= ROW_GROUP_BYTES:
                self._flush()

    def finish(self) -> list[DataFile]:
        self._flush()
        self._close_file()
        return self.files

    def abandon(self) -> None:
        if self._sink is not None:
            self._sink.abandon()
        self._store.storage.discard([self._definition.path_of(file) for file in self.files])

    def _flush(self) -> None:
        if not self._held:
            return
        records = concatenated(self._held)
        group_bytes = min(ROW_GROUP_BYTES, self._definition.options.target_file_bytes)
        count = max(-(-len(records) // MAX_ROW_GROUP_ROWS), -(-self._held_bytes // group_bytes))
        self._held, self._held_rows, self._held_bytes = [], 0, 0
        cuts = [0, len(records)]
        if count > 1:
            keys = self._codec.of_rows(records)
            even = np.arange(count) * len(records) // count
            cuts = [*np.unique(np.searchsorted(keys, keys[even])).tolist(), len(records)]
        for start, end in pairwise(cuts):
            self._write_row_group(records.slice(start, end - start))

    def _write_row_group(self, records: pa.Table) -> None:
        definition, keys = self._definition, records.select(self._codec.names)
        values = with_placeholders(records, rules_of(self._store)).select(definition.schema.arrow.names)
        columns = [*keys.columns, records[SEQUENCE.name], records[KIND.name], *values.columns]
        if self._sink is None:
            self._sink = ParquetSink(
                definition, self._store.storage, self._bucket_id, self._prefix, self._unwritten
            )
        stored = pa.Table.from_arrays(columns, schema=self._schema)
        if is_enveloped(records):
            stored = stored.append_column(ENVELOPE, records[ENVELOPE.name])
        self._sink.write_row_group(stored)
        sequences = column_numbers(records, SEQUENCE)
        self._parts.append(
            DataFile(
                self._bucket_id,
                definition.options.buckets,
                name="",
                size_bytes=0,
                row_count=len(records),
                schema_id=definition.schema.id,
                value_stats=collect_stats(values),
                key_stats=collect_stats(keys),
                min_sequence=int(sequences.min()),
                max_sequence=int(sequences.max()),
                min_key=self._key_row(keys, 0),
                max_key=self._key_row(keys, len(keys) - 1),
                delete_row_count=int(np.count_nonzero(column_numbers(records, KIND) & 1)),
            )
        )
        if self._rolls and self._sink.size_bytes >= definition.options.target_file_bytes:
            self._close_file()

    def _close_file(self) -> None:
        if self._sink is None:
            return
        parts, counts = self._parts, [part.row_count for part in self._parts]
        # Lookups find a key's row group by these. Parquet's own bounds are per column.
        first_keys = encode_document({"first_keys": [part.min_key.hex() for part in parts]})
        name = self._sink.finish({FIRST_KEYS: first_keys} if len(parts) > 1 else {})

        def merged(stats: list[Stats], types: list[pa.DataType]) -> Stats:
            return stats[0] if len(stats) == 1 else merge_stats(stats, counts, types)

        self.files.append(
            replace(
                parts[0],
                name=name,
                size_bytes=self._sink.size_bytes,
                row_count=sum(counts),
                value_stats=merged([part.value_stats for part in parts], self._definition.schema.arrow.types),
                key_stats=merged([part.key_stats for part in parts], self._codec.types),
                min_sequence=min(part.min_sequence for part in parts),
                max_sequence=max(part.max_sequence for part in parts),
                max_key=parts[-1].max_key,
                delete_row_count=sum(part.delete_row_count or 0 for part in parts),
                creation_ms=self._store.runtime.now_ms(),
            )
        )
        self._sink, self._parts = None, []

    def _key_row(self, keys: pa.Table, row: int) -> bytes:
        return encode_raw([raw_values(column.slice(row, 1))[0] for column in keys.columns], self._codec.slots)
