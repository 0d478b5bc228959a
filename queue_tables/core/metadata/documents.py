"""Our own stored JSON: versioned, checksummed, and parsed into an error that names the file.

Beside its body a document can have optional fields, which a reader that does not know them passes over.
"""

import json
import zlib
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, TypeVar

from queue_tables.errors import CorruptFileError, UnsupportedFeatureError
from queue_tables.format.binary_row import EMPTY_ROW
from queue_tables.format.manifest import BucketId

T = TypeVar("T")

_FIRST_VERSION = _VERSION = 1
_BODY_KEY = b',"body":'
_ENCODER = json.JSONEncoder(separators=(",", ":"))
_OFFSETS = range(-(2**126), 2**63)  # those below zero are within a primary-key table's initial state


def encode_document(body: Mapping[str, Any] | bytes, optional: Mapping[str, Any] | None = None) -> bytes:
    """The body may be JSON already."""
    text, header = body if isinstance(body, bytes) else _compact(body), b""
    if optional:
        fields = _compact(optional)
        header = b',"optional":[%d,%b]' % (zlib.crc32(fields), fields)
    return b'{"version":%d,"crc32":%d%b%b%b}' % (_VERSION, zlib.crc32(text), header, _BODY_KEY, text)


def decode_document(data: bytes, path: str, build: Callable[[dict[str, Any]], T]) -> T:
    try:
        document = json.loads(data)
        if document["version"] > _VERSION:
            raise UnsupportedFeatureError(
                f"{path} has format version {document['version']}. Upgrade queue_tables."
            )
        if document["version"] < _FIRST_VERSION:
            raise CorruptFileError(path, "its version is wrong")
        if document["crc32"] != zlib.crc32(data.partition(_BODY_KEY)[2][:-1]):
            raise CorruptFileError(path, "its checksum is wrong")
        checksum, optional = document.get("optional", (None, {}))
        if optional and checksum != zlib.crc32(_compact(optional)):
            raise CorruptFileError(path, "its checksum is wrong")
        return build(document["body"] | optional)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        problem = f"it cannot be parsed ({error!r})" if data else "it is empty"
        raise CorruptFileError(path, problem) from error


def _compact(fields: Mapping[str, Any]) -> bytes:
    return _ENCODER.encode(fields).encode()


@lru_cache(maxsize=4096)
def bucket_text(bucket_id: BucketId) -> str:
    """A bucket as a JSON key: its number, after the partition's row in hex if there is one."""
    partition, bucket = bucket_id
    return str(bucket) if partition == EMPTY_ROW else f"{partition.hex()}/{bucket}"


@lru_cache(maxsize=4096)
def parse_bucket_text(text: str) -> BucketId:
    partition, _, bucket = text.rpartition("/")
    return BucketId(bytes.fromhex(partition) or EMPTY_ROW, int(bucket))


def offsets_to_json(offsets: Mapping[BucketId, int]) -> dict[str, int]:
    return {bucket_text(bucket_id): offsets[bucket_id] for bucket_id in sorted(offsets)}


def offsets_from_json(document: Mapping[str, int]) -> dict[BucketId, int]:
    if not all(type(offset) is int and offset in _OFFSETS for offset in document.values()):
        raise ValueError("an offset is not a whole number of 64 bits")
    return {parse_bucket_text(text): offset for text, offset in document.items()}
