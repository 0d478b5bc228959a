"""Avro container files.

fastavro encodes the records. The framing is done here because fastavro builds and parses the header's
schema for every file, which costs more than the one or two records that a small commit writes.
"""

import io
import json
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import pyarrow as pa

from queue_tables.errors import CorruptFileError, UnsupportedFeatureError
from queue_tables.forks import cached_property

_MAGIC = b"Obj\x01"
_SYNC = b"queue_tables\x00\xf7\x9c\x51"
_METADATA = b'{"type":"map","values":"bytes"}'
_COMPRESS_ABOVE_BYTES = 16 * 1024
_DECODING_ERRORS = (ValueError, LookupError, EOFError, TypeError, OverflowError, MemoryError, OSError)


class AvroWriter:
    """Writes containers of one record schema."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._text = json.dumps(schema, separators=(",", ":")).encode()

    @cached_property
    def _schema(self) -> Any:
        return _parse(self._text)

    @cached_property
    def _headers(self) -> dict[bytes, bytes]:
        return {
            codec: _MAGIC
            + _encode(_parse(_METADATA), {"avro.schema": self._text, "avro.codec": codec})
            + _SYNC
            for codec in (b"null", b"deflate")
        }

    def encode(self, record: Mapping[str, Any]) -> bytes:
        return _encode(self._schema, record)

    def container(self, records: Sequence[bytes]) -> bytes:
        if not records:
            return self._headers[b"null"]
        block, codec = b"".join(records), b"null"
        if len(block) > _COMPRESS_ABOVE_BYTES:
            block, codec = zlib.compress(block, level=1, wbits=-15), b"deflate"
        return b"".join([self._headers[codec], _long(len(records)), _long(len(block)), block, _SYNC])

    def read(self, data: bytes, path: str) -> list[tuple[dict[str, Any], bytes | None]]:
        """Each record of any container, and from a small one of ours also its bytes, which can be written again."""
        header = self._headers[b"null"]
        if data.startswith(header):
            with suppress(*_DECODING_ERRORS):  # the general way reports them
                stream = io.BytesIO(data)
                stream.seek(len(header))
                count, size = _decode(stream, "long"), _decode(stream, "long")
                end, records = stream.tell() + size, list[tuple[dict[str, Any], bytes | None]]()
                for _ in range(count):
                    start, record = stream.tell(), _decode(stream, self._schema)
                    records.append((record, data[start : stream.tell()]))
                if stream.tell() == end and data[end:] == _SYNC:
                    return records
        return [(record, None) for record in read_container(data, path)]


def record_type(name: str, fields: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """A list as a field's type is a union with null."""
    return {
        "type": "record",
        "name": name,
        "fields": [
            {"name": key, "type": ["null", *kind], "default": None}
            if isinstance(kind, list)
            else {"name": key, "type": kind}
            for key, kind in fields
        ],
    }


def array_type(items: Any) -> dict[str, Any]:
    return {"type": "array", "items": items}


def read_container(data: bytes, path: str) -> list[dict[str, Any]]:
    """The records of a container, by the schema in its header."""
    try:
        return _read_container(data, path)
    except (*_DECODING_ERRORS, zlib.error, _fastavro().schema.SchemaParseException) as error:
        raise CorruptFileError(path, f"it is not valid Avro ({error})") from error


def _read_container(data: bytes, path: str) -> list[dict[str, Any]]:
    stream = io.BytesIO(data)
    if stream.read(4) != _MAGIC:
        raise ValueError("wrong first bytes")
    metadata = _decode(stream, _parse(_METADATA))
    schema, sync = _parse(metadata["avro.schema"]), stream.read(16)
    records: list[dict[str, Any]] = []
    while stream.tell() < len(data):
        count, size = _decode(stream, "long"), _decode(stream, "long")
        block = io.BytesIO(_decompress(stream.read(size), metadata.get("avro.codec", b"null"), path))
        if stream.read(16) != sync:
            raise ValueError("a block is cut short")
        records.extend(_decode(block, schema) for _ in range(count))
    return records


def _decompress(block: bytes, codec: bytes, path: str) -> bytes:
    if codec == b"null":
        return block
    if codec == b"deflate":
        return zlib.decompress(block, wbits=-15)
    if codec == b"zstandard":
        return bytes(pa.CompressedInputStream(pa.BufferReader(block), "zstd").read())
    raise UnsupportedFeatureError(
        f"{path} is compressed with {codec.decode()}. Set `manifest.compression` to zstd or deflate."
    )


@cache
def _fastavro() -> Any:
    """A seventh of our import time, which waits for the first manifest."""
    return import_module("fastavro")


@lru_cache(maxsize=32)
def _parse(text: bytes) -> Any:
    def without_logical_type(node: dict[str, Any]) -> Any:
        # Times stay integers.
        return node["type"] if "logicalType" in node else node

    return _fastavro().parse_schema(json.loads(text, object_hook=without_logical_type))


def _encode(schema: Any, value: Any) -> bytes:
    stream = io.BytesIO()
    _fastavro().schemaless_writer(stream, schema, value)
    return stream.getvalue()


def _decode(stream: io.BytesIO, schema: Any) -> Any:
    return _fastavro().schemaless_reader(stream, schema, None)


def _long(value: int) -> bytes:
    return _encode("long", value)
