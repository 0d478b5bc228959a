"""What an open primary-key table works out once: its merge rules, its files' key ranges, decoded keys."""

from typing import Any, Protocol, cast
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from queue_tables.core.metadata.cache import Cache
from queue_tables.core.metadata.definition import Definition
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import CorruptFileError
from queue_tables.format.manifest import DataFile
from queue_tables.format.schema import TableSchema
from queue_tables.keyed.keys import Key, KeyCodec
from queue_tables.keyed.records import KIND, SEQUENCE
from queue_tables.keyed.rules import MergeRules


class KeyedCaches:
    """The caches that all views of one primary-key table share."""

    def __init__(self, definition: Definition) -> None:
        self.decoded: Cache[Any, Any] = Cache(definition.options.lookup_cache_bytes)  # for lookups
        # Bounds on the summed columns of files, by name and schema id.
        self.magnitudes: Cache[tuple[str, int], NDArray[np.float64]] = Cache(20_000)
        self.key_ranges: Cache[tuple[int, bytes, bytes], tuple[Key, Key]] = Cache(20_000)
        self.stored_schemas: dict[int, pa.Schema] = {}
        self._described: WeakKeyDictionary[Definition, tuple[MergeRules, KeyCodec]] = WeakKeyDictionary()
        self.described(definition)  # refuses rules that we cannot honour

    def described(self, definition: Definition) -> tuple[MergeRules, KeyCodec]:
        if (known := self._described.get(definition)) is None:
            codec = KeyCodec(list(definition.schema_of(definition.key_names)))
            known = self._described[definition] = MergeRules(definition.schema, definition.options), codec
        return known


class _KindWithCaches(Protocol):
    """The keyed kind, as far as the modules that it is built from need to know it."""

    caches: KeyedCaches


def caches_of(store: TableStore) -> KeyedCaches:
    return cast(_KindWithCaches, store.kind).caches


def rules_of(store: TableStore) -> MergeRules:
    return caches_of(store).described(store.definition)[0]


def codec_of(store: TableStore) -> KeyCodec:
    return caches_of(store).described(store.definition)[1]


def stored_schema(store: TableStore, schema: TableSchema) -> pa.Schema:
    """The columns of a data file. Values may be null whatever the table says, for a delete by key."""
    known = caches_of(store).stored_schemas
    if schema.id not in known:
        keys = [schema.arrow.field(name) for name in schema.primary_keys if name not in schema.partition_keys]
        values = (
            field.with_nullable(field.nullable or field.name not in schema.primary_keys)
            for field in schema.arrow
        )
        copies = (field.with_name(f"_KEY_{field.name}") for field in keys)
        known[schema.id] = pa.schema([*copies, SEQUENCE, KIND, *values])
    return known[schema.id]


def key_range(store: TableStore, file: DataFile) -> tuple[Key, Key]:
    """A file's lowest and highest key."""
    known, identity = caches_of(store).key_ranges, (file.schema_id, file.min_key, file.max_key)
    if cached := known.get(identity):
        return cached
    try:
        codec = codec_of(store)
        bounds = codec.of_binary_row(file.min_key), codec.of_binary_row(file.max_key)
    except (ValueError, TypeError, AttributeError) as error:
        path = store.storage.describe(store.definition.path_of(file))
        raise CorruptFileError(path, f"its manifest entry has no valid keys ({error})") from error
    return known.put(identity, bounds)
