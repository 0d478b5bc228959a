"""An open primary-key table: the log, with its merge rules and caches."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from queue_tables.core.metadata.cache import Cache
from queue_tables.core.metadata.changes import change_files
from queue_tables.core.metadata.definition import Definition
from queue_tables.core.metadata.schemas import Schemas
from queue_tables.core.metadata.state import STATE_PROPERTY, KeyedBucket, OffsetRange, QueueState
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import CorruptFileError
from queue_tables.format.manifest import DataFile
from queue_tables.format.schema import TableSchema
from queue_tables.format.snapshot import Snapshot
from queue_tables.keyed.keys import Key, KeyCodec
from queue_tables.keyed.records import KIND, SEQUENCE
from queue_tables.keyed.rules import MergeRules
from queue_tables.storage import Storage


class KeyedStore(TableStore):
    def __init__(self, storage: Storage, name: str, schemas: Schemas | None = None) -> None:
        super().__init__(storage, name, schemas)
        self._described: tuple[Definition, MergeRules, KeyCodec] | None = None
        self._key_ranges: Cache[tuple[int, bytes, bytes], tuple[Key, Key]] = Cache(20_000)
        self.decoded: Cache[Any, Any] = Cache(self.definition.options.lookup_cache_bytes)  # for lookups
        # Bounds on the summed columns of files, by name and schema id.
        self.magnitudes: Cache[tuple[str, int], NDArray[np.float64]] = Cache(20_000)
        self._stored_schemas: dict[int, pa.Schema] = {}
        self._describe()  # refuses rules that we cannot honour

    @property
    def rules(self) -> MergeRules:
        return self._describe()[1]

    @property
    def codec(self) -> KeyCodec:
        return self._describe()[2]

    def stored_schema(self, schema: TableSchema) -> pa.Schema:
        """The columns of a data file. Values may be null whatever the table says, for a delete by key."""
        if schema.id not in self._stored_schemas:
            keys = [
                schema.arrow.field(name) for name in schema.primary_keys if name not in schema.partition_keys
            ]
            values = (
                field.with_nullable(field.nullable or field.name not in schema.primary_keys)
                for field in schema.arrow
            )
            copies = (field.with_name(f"_KEY_{field.name}") for field in keys)
            self._stored_schemas[schema.id] = pa.schema([*copies, SEQUENCE, KIND, *values])
        return self._stored_schemas[schema.id]

    def key_range(self, file: DataFile) -> tuple[Key, Key]:
        """A file's lowest and highest key."""
        identity = file.schema_id, file.min_key, file.max_key
        if cached := self._key_ranges.get(identity):
            return cached
        try:
            bounds = self.codec.of_binary_row(file.min_key), self.codec.of_binary_row(file.max_key)
        except (ValueError, TypeError, AttributeError) as error:
            path = self.storage.describe(self.definition.path_of(file))
            raise CorruptFileError(path, f"its manifest entry has no valid keys ({error})") from error
        return self._key_ranges.put(identity, bounds)

    def _derived_state(self, snapshot: Snapshot) -> QueueState:
        """Paimon's writers do not count change records, so count them from the last snapshot that has a count."""
        uncounted = [snapshot]
        while (known := self._counted_state(uncounted[-1].id - 1)) is None:
            if (earlier := self.snapshots.get(uncounted[-1].id - 1)) is None:
                return QueueState(has_offsets=False)
            uncounted.append(earlier)
        offsets, keyed = dict(known.offsets), dict(known.keyed)
        for one in uncounted:
            for bucket_id, files in change_files(self.manifests, self.definition, one).items():
                offsets[bucket_id] = OffsetRange(
                    0, offsets.get(bucket_id, OffsetRange()).end + sum(file.row_count for file in files)
                )
        for bucket_id, live in self.files(snapshot).by_bucket.items():
            offsets.setdefault(bucket_id, OffsetRange())
            next_sequence = 1 + max(file.max_sequence for file in live)
            keyed[bucket_id] = KeyedBucket(
                max(next_sequence, keyed.get(bucket_id, KeyedBucket()).next_sequence + 1)
            )
        state = known._replace(
            offsets=offsets, keyed=keyed, writes=known.writes + len(uncounted), side_file=None
        )
        return state._replace(recent=state.all_keys())

    def _counted_state(self, snapshot_id: int) -> QueueState | None:
        if not snapshot_id:
            return QueueState()
        if cached := self._states.get(snapshot_id):
            return cached
        snapshot = self.snapshots.get(snapshot_id)
        return (
            self.state(snapshot) if snapshot is not None and STATE_PROPERTY in snapshot.properties else None
        )

    def _describe(self) -> tuple[Definition, MergeRules, KeyCodec]:
        definition = self.definition
        if self._described is None or self._described[0] is not definition:
            codec = KeyCodec(list(definition.schema_of(definition.key_names)))
            self._described = definition, MergeRules(definition.schema, definition.options), codec
        return self._described
