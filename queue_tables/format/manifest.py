"""Paimon's manifests, which add and delete data files, and the manifest lists that name them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from queue_tables.errors import CorruptFileError
from queue_tables.forks import cached_property
from queue_tables.format.avro import AvroFormat, array_type, record_type
from queue_tables.format.binary_row import EMPTY_ROW
from queue_tables.format.deletion_vector import VectorLocation
from queue_tables.format.file_names import HOLES, has_holes
from queue_tables.format.inline_rows import InlineRows
from queue_tables.format.statistics import EMPTY_STATS, Stats
from queue_tables.times import to_ms

Record = TypeVar("Record")

_RECORD_VERSION = 2
_REMEMBERED_STATS_BYTES = 1024
_KIND_AT, _DELETE_KIND = 1, b"\x02"  # an entry's second byte, and Avro's 1


class BucketId(NamedTuple):
    """The unit of order. `partition` is a serialised BinaryRow."""

    partition: bytes
    bucket: int


class DataFile(msgspec.Struct, frozen=True, gc=False):
    """A data file as manifests describe it. In an append table its sequence numbers are offsets.

    The garbage collector does not track it. A busy table makes thousands a second, which would bring on full
    collections in the user's process.
    """

    bucket_id: BucketId
    total_buckets: int
    name: str
    size_bytes: int
    row_count: int
    schema_id: int
    value_stats: Stats
    min_sequence: int = 0
    max_sequence: int = 0
    creation_ms: int | None = None
    source: int | None = 0  # 0 for a write, 1 for a merge
    level: int = 0
    min_key: bytes = EMPTY_ROW
    max_key: bytes = EMPTY_ROW
    key_stats: Stats = EMPTY_STATS
    delete_row_count: int | None = 0
    stats_columns: tuple[str, ...] | None = None
    extra_files: tuple[str, ...] = ()
    embedded_index: bytes | None = None
    external_path: str | None = None
    # Manifests have none of these.
    vector: VectorLocation | None = None  # its deletion vector, which a read attaches
    inline: InlineRows | None = None  # its rows, if it only stands for one bucket's part of a journal entry
    folder: str | None = None  # where it lies, if it is a file of kept changes

    @property
    def start(self) -> int:
        return self.min_sequence

    @property
    def end(self) -> int:
        """The offset after the last that it covers."""
        if HOLES in self.name and self.has_holes:
            return self.max_sequence + 1
        return self.min_sequence + self.row_count

    @property
    def has_holes(self) -> bool:
        """Whether some of its offsets may have no row. `core/datafiles/holes.py` explains them."""
        return has_holes(self.name)

    @property
    def identity(self) -> tuple[BucketId, int, str]:
        return self.bucket_id, self.level, self.name

    @property
    def described_columns(self) -> tuple[str, ...] | None:
        """The columns in `value_stats`, or None for all. Ours has all, even where `stats_columns` offers fewer."""
        listed = self.stats_columns
        return None if listed is None or len(self.value_stats.null_counts or ()) > len(listed) else listed

    def placed_at(self, offset: int, time_ms: int | None, end: int = 0) -> "DataFile":
        """Only a file with holes needs to be told its `end`."""
        last = (end if HOLES in self.name and self.has_holes else offset + self.row_count) - 1
        return replace(self, min_sequence=offset, max_sequence=last, creation_ms=time_ms)


@dataclass(frozen=True)
class ManifestEntry:
    """The adding or deleting of a file."""

    file: DataFile
    is_delete: bool = False

    @cached_property
    def encoded(self) -> bytes:
        """Kept, because an entry is written again each time that its manifest is merged."""
        is_small = len(self.file.value_stats.min_values) <= _REMEMBERED_STATS_BYTES
        added = (_remembered_as_added if is_small else _encoded_as_added)(self.file)
        return added[:_KIND_AT] + _DELETE_KIND + added[_KIND_AT + 1 :] if self.is_delete else added


def _encoded_as_added(file: DataFile) -> bytes:
    record = {key: getattr(file, name) for key, name, _ in _FILE_FIELDS}
    record["_KEY_STATS"] = _stats_record(file.key_stats)
    record["_VALUE_STATS"] = _stats_record(file.value_stats)
    record["_EXTRA_FILES"] = list(file.extra_files)
    record["_VALUE_STATS_COLS"] = None if file.stats_columns is None else list(file.stats_columns)
    return _MANIFEST.encode(
        {
            "_VERSION": _RECORD_VERSION,
            "_KIND": 0,
            "_PARTITION": file.bucket_id.partition,
            "_BUCKET": file.bucket_id.bucket,
            "_TOTAL_BUCKETS": file.total_buckets,
            "_FILE": record,
        }
    )


# A merge deletes hundreds of files that were added a moment ago, and other commits wait meanwhile.
_remembered_as_added = lru_cache(maxsize=4096)(_encoded_as_added)


@dataclass(frozen=True)
class Manifest:
    """A manifest as a manifest list describes it."""

    name: str
    size_bytes: int
    added_files: int
    deleted_files: int
    partition_stats: Stats
    schema_id: int

    @property
    def entry_count(self) -> int:
        return self.added_files + self.deleted_files

    @cached_property
    def encoded(self) -> bytes:
        record = {key: getattr(self, name) for key, name, _ in _MANIFEST_FIELDS}
        record["_PARTITION_STATS"] = _stats_record(self.partition_stats)
        return _MANIFEST_LIST.encode({"_VERSION": _RECORD_VERSION, **record})


def encode_manifest(entries: Sequence[ManifestEntry]) -> bytes:
    return _MANIFEST.container([entry.encoded for entry in entries])


def encode_manifest_list(manifests: Sequence[Manifest]) -> bytes:
    return _MANIFEST_LIST.container([manifest.encoded for manifest in manifests])


def decode_manifest(data: bytes, path: str) -> tuple[ManifestEntry, ...]:
    try:
        return tuple(_with_bytes(_entry(record), raw) for record, raw in _MANIFEST.read(data, path))
    except (KeyError, TypeError) as error:
        raise CorruptFileError(path, f"it is not a manifest ({error})") from error


def decode_manifest_list(data: bytes, path: str) -> tuple[Manifest, ...]:
    try:
        return tuple(_with_bytes(_manifest(record), raw) for record, raw in _MANIFEST_LIST.read(data, path))
    except (KeyError, TypeError) as error:
        raise CorruptFileError(path, f"it is not a manifest list ({error})") from error


def _with_bytes(decoded: Record, raw: bytes | None) -> Record:
    """Writers that take turns would otherwise encode each other's records again at every commit."""
    if raw is not None:
        vars(decoded)["encoded"] = raw
    return decoded


def _manifest(record: dict[str, Any]) -> Manifest:
    values = {name: record[key] for key, name, _ in _MANIFEST_FIELDS}
    values["partition_stats"] = _stats(values["partition_stats"])
    return Manifest(**values)


def _entry(record: dict[str, Any]) -> ManifestEntry:
    values = {name: record["_FILE"].get(key) for key, name, _ in _FILE_FIELDS}
    values["key_stats"], values["value_stats"] = _stats(values["key_stats"]), _stats(values["value_stats"])
    if isinstance(created := values["creation_ms"], datetime):
        values["creation_ms"] = to_ms("_CREATION_TIME", created.replace(tzinfo=created.tzinfo or UTC))
    values["extra_files"] = tuple(values["extra_files"])
    if values["stats_columns"] is not None:
        values["stats_columns"] = tuple(values["stats_columns"])
    bucket_id = BucketId(record["_PARTITION"], record["_BUCKET"])
    return ManifestEntry(DataFile(bucket_id, record["_TOTAL_BUCKETS"], **values), record["_KIND"] == 1)


def _stats(record: dict[str, Any]) -> Stats:
    counts = record["_NULL_COUNTS"]
    return Stats(record["_MIN_VALUES"], record["_MAX_VALUES"], None if counts is None else tuple(counts))


def _stats_record(stats: Stats) -> dict[str, Any]:
    counts = None if stats.null_counts is None else list(stats.null_counts)
    return {"_MIN_VALUES": stats.min_values, "_MAX_VALUES": stats.max_values, "_NULL_COUNTS": counts}


def _stats_type(name: str) -> dict[str, Any]:
    counts = [array_type(["null", "long"])]
    return record_type(name, [("_MIN_VALUES", "bytes"), ("_MAX_VALUES", "bytes"), ("_NULL_COUNTS", counts)])


# Paimon's key, our attribute and the Avro type. Newer Paimon versions rely on the order.
_FILE_FIELDS: list[tuple[str, str, Any]] = [
    ("_FILE_NAME", "name", "string"),
    ("_FILE_SIZE", "size_bytes", "long"),
    ("_ROW_COUNT", "row_count", "long"),
    ("_MIN_KEY", "min_key", "bytes"),
    ("_MAX_KEY", "max_key", "bytes"),
    ("_KEY_STATS", "key_stats", _stats_type("key_stats")),
    ("_VALUE_STATS", "value_stats", _stats_type("value_stats")),
    ("_MIN_SEQUENCE_NUMBER", "min_sequence", "long"),
    ("_MAX_SEQUENCE_NUMBER", "max_sequence", "long"),
    ("_SCHEMA_ID", "schema_id", "long"),
    ("_LEVEL", "level", "int"),
    ("_EXTRA_FILES", "extra_files", array_type("string")),
    ("_CREATION_TIME", "creation_ms", [{"type": "long", "logicalType": "timestamp-millis"}]),
    ("_DELETE_ROW_COUNT", "delete_row_count", ["long"]),
    ("_EMBEDDED_FILE_INDEX", "embedded_index", ["bytes"]),
    ("_FILE_SOURCE", "source", ["int"]),
    ("_VALUE_STATS_COLS", "stats_columns", [array_type("string")]),
    ("_EXTERNAL_PATH", "external_path", ["string"]),
]
_MANIFEST_FIELDS: list[tuple[str, str, Any]] = [
    ("_FILE_NAME", "name", "string"),
    ("_FILE_SIZE", "size_bytes", "long"),
    ("_NUM_ADDED_FILES", "added_files", "long"),
    ("_NUM_DELETED_FILES", "deleted_files", "long"),
    ("_PARTITION_STATS", "partition_stats", _stats_type("partition_stats")),
    ("_SCHEMA_ID", "schema_id", "long"),
]
# Paimon's fields that we leave null.
_UNUSED_FILE_FIELDS = [("_FIRST_ROW_ID", ["long"]), ("_WRITE_COLS", [array_type("string")])]
_UNUSED_MANIFEST_FIELDS = [
    (key, ["int"]) for key in ("_MIN_BUCKET", "_MAX_BUCKET", "_MIN_LEVEL", "_MAX_LEVEL")
]

_ENTRY_FIELDS = [
    ("_VERSION", "int"),
    ("_KIND", "int"),
    ("_PARTITION", "bytes"),
    ("_BUCKET", "int"),
    ("_TOTAL_BUCKETS", "int"),
    ("_FILE", record_type("data_file", [*_FILE_FIELDS, *_UNUSED_FILE_FIELDS])),
]
_MANIFEST = AvroFormat(record_type("manifest_entry", _ENTRY_FIELDS))
_MANIFEST_LIST = AvroFormat(
    record_type("manifest", [("_VERSION", "int"), *_MANIFEST_FIELDS, *_UNUSED_MANIFEST_FIELDS])
)
