"""Paimon's index manifest, which lists every live index file, and the hash index of dynamic buckets.

Paimon allows a bucket one hash index file, and keeps only one entry for each bucket number. So the parts of a split
index are listed under numbers that no bucket has, where its expiry and clean-up treat them as any other file. The
bucket's own entry names a file that does not exist. Paimon's writers fail on that, where they would otherwise store
keys twice. Its readers never look at a hash index.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from queue_tables.errors import CorruptFileError
from queue_tables.format.avro import AvroFormat, array_type, read_container, record_type
from queue_tables.format.manifest import BucketId

HASH_INDEX = "HASH"
SPLIT_INDEX_NOTICE = "index-is-split--run-qtab-compact-first"
_NUMBERS_PER_PART = 2**16  # Paimon has fewer dynamic buckets than this
_RANGES = "_DELETIONS_VECTORS_RANGES"


class IndexFile(NamedTuple):
    """One bucket's index file, as the index manifest describes it."""

    bucket_id: BucketId
    name: str
    size_bytes: int
    row_count: int
    index_type: str = HASH_INDEX
    vector_ranges: tuple[tuple[str, int, int], ...] = ()  # each deletion vector's data file, start and length
    part: int = 0  # its place among the files of a split hash index

    @property
    def path(self) -> str:
        return f"index/{self.name}"


def encode_index_manifest(files: Sequence[IndexFile]) -> bytes:
    def record(file: IndexFile) -> dict[str, Any]:
        ranges = [
            {"f0": name, "f1": start, "f2": length} for name, start, length in file.vector_ranges
        ] or None
        values = 1, 0, *file.bucket_id, file.index_type, file.name, file.size_bytes, file.row_count, ranges
        return dict(zip((key for key, _ in _FIELDS), values, strict=True))

    split = {file.bucket_id for file in files if file.part}
    listed = [IndexFile(bucket_id, SPLIT_INDEX_NOTICE, 0, 0) for bucket_id in sorted(split)]  # met first
    listed += (_as_listed(file) if file.bucket_id in split else file for file in files)
    return _FORMAT.container([_FORMAT.encode(record(file)) for file in listed])


def decode_index_manifest(data: bytes, path: str) -> tuple[IndexFile, ...]:
    try:
        listed = [
            IndexFile(
                BucketId(record["_PARTITION"], record["_BUCKET"]),
                record["_FILE_NAME"],
                record["_FILE_SIZE"],
                record["_ROW_COUNT"],
                record["_INDEX_TYPE"],
                tuple((one["f0"], one["f1"], one["f2"]) for one in record.get(_RANGES) or ()),
            )
            for record in read_container(data, path)
        ]
        return tuple(_as_part(file) for file in listed if file.name != SPLIT_INDEX_NOTICE)
    except (KeyError, TypeError) as error:
        raise CorruptFileError(path, f"it is not an index manifest ({error})") from error


def _as_listed(file: IndexFile) -> IndexFile:
    partition, bucket = file.bucket_id
    return file._replace(bucket_id=BucketId(partition, bucket + (file.part + 1) * _NUMBERS_PER_PART))


def _as_part(file: IndexFile) -> IndexFile:
    place, bucket = divmod(file.bucket_id.bucket, _NUMBERS_PER_PART)
    if place < 1 or file.index_type != HASH_INDEX:
        return file
    return file._replace(bucket_id=file.bucket_id._replace(bucket=bucket), part=place - 1)


def encode_hashes(hashes: NDArray[np.int32]) -> bytes:
    return hashes.astype(">i4").tobytes()


def decode_hashes(data: bytes, path: str) -> NDArray[np.int32]:
    if len(data) % 4:
        raise CorruptFileError(path, "it is cut short")
    return np.frombuffer(data, ">i4").astype(np.int32)


_RANGE = record_type("deletion_vector_range", [("f0", "string"), ("f1", "int"), ("f2", "int")])
_FIELDS: list[tuple[str, Any]] = [
    ("_VERSION", "int"),
    ("_KIND", "int"),
    ("_PARTITION", "bytes"),
    ("_BUCKET", "int"),
    ("_INDEX_TYPE", "string"),
    ("_FILE_NAME", "string"),
    ("_FILE_SIZE", "long"),
    ("_ROW_COUNT", "long"),
    (_RANGES, [array_type(["null", _RANGE])]),
]
_FORMAT = AvroFormat(record_type("index_file", _FIELDS))
