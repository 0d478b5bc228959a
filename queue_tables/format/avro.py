"""Avro container files.

fastavro encodes and decodes every record, and reads other writers' containers. Blocks are framed here in two cases:
- Our own manifests, which commits write and read. fastavro handles the header's schema for every file, so a file
  of one record takes it three times as long. Nor does it give a record's bytes, which the next commit reuses.
- Zstandard, Paimon's default, for which fastavro needs a further package while pyarrow has the codec.
"""

import io
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import pyarrow as pa

from queue_tables.errors import CorruptFileError, UnsupportedFeatureError
from queue_tables.forks import cached_property, import_lock

_MAGIC = b"Obj\x01"
_SYNC = b"queue_tables\x00\xf7\x9c\x51"
_METADATA = {"type": "map", "values": "bytes"}
_COMPRESS_ABOVE_BYTES = 16 * 1024
_DECODING_ERRORS = (
    ValueError,
    LookupError,
    EOFError,
    TypeError,
    OverflowError,
    MemoryError,
    OSError,
    zlib.error,
)


class AvroFormat:
    """The writer and reader of our containers of one record schema."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._text = json.dumps(schema, separators=(",", ":")).encode()

    @cached_property
    def _schema(self) -> Any:
        return _parse(self._text)

    @cached_property
    def _headers(self) -> dict[str, bytes]:
        return {
            codec: _MAGIC
            + _encode(_METADATA, {"avro.schema": self._text, "avro.codec": codec.encode()})
            + _SYNC
            for codec in ("null", "deflate")
        }

    def encode(self, record: Mapping[str, Any]) -> bytes:
        return _encode(self._schema, record)

    def container(self, records: Sequence[bytes]) -> bytes:
        if not records:
            return self._headers["null"]
        block, codec = b"".join(records), "null"
        if len(block) > _COMPRESS_ABOVE_BYTES:
            block, codec = zlib.compress(block, level=1, wbits=-15), "deflate"
        return b"".join([self._headers[codec], _long(len(records)), _long(len(block)), block, _SYNC])

    def read(self, data: bytes, path: str) -> list[tuple[dict[str, Any], bytes | None]]:
        """Each record of any container, and from a small one of ours also its bytes, which can be written again."""
        for codec, header in self._headers.items():
            if data.startswith(header):
                with suppress(*_DECODING_ERRORS):  # the general way reports them
                    records = _records(data, len(header), codec, self._schema)
                    return [(record, raw if codec == "null" else None) for record, raw in records]
        return [(record, None) for record in read_container(data, path)]


def record_type(name: str, fields: Sequence[tuple[Any, ...]]) -> dict[str, Any]:
    """Each field starts with its name and ends with its type. A list as the type is a union with null."""
    return {
        "type": "record",
        "name": name,
        "fields": [
            {"name": key, "type": ["null", *kind], "default": None}
            if isinstance(kind, list)
            else {"name": key, "type": kind}
            for key, *_, kind in fields
        ],
    }


def array_type(items: Any) -> dict[str, Any]:
    return {"type": "array", "items": items}


def read_container(data: bytes, path: str) -> list[dict[str, Any]]:
    """The records of a container, by the schema in its header. A timestamp may come as a datetime."""
    fastavro, stream = _fastavro(), io.BytesIO(data)
    try:
        if not data.startswith(_MAGIC):
            raise ValueError("wrong first bytes")
        reader = fastavro.reader(stream)
        if reader.codec in ("null", "deflate"):
            return list(reader)
        if reader.codec == "zstandard":
            schema = fastavro.parse_schema(reader.writer_schema)
            return [record for record, _ in _records(data, stream.tell(), reader.codec, schema)]
    except (*_DECODING_ERRORS, fastavro.schema.SchemaParseException) as error:
        raise CorruptFileError(path, f"it is not valid Avro ({error})") from error
    raise UnsupportedFeatureError(
        f"{path} is compressed with {reader.codec}. Set `manifest.compression` to zstd or deflate."
    )


def _records(
    data: bytes, header_bytes: int, codec: str, schema: Any
) -> Iterator[tuple[dict[str, Any], bytes]]:
    """Each record with its bytes. The header ends with the marker that also follows each block."""
    stream, sync = io.BytesIO(data), data[header_bytes - len(_SYNC) : header_bytes]
    stream.seek(header_bytes)
    while stream.tell() < len(data):
        count, size = _decode(stream, "long"), _decode(stream, "long")
        block = _decompress(stream.read(size), codec)
        if stream.read(len(sync)) != sync:
            raise ValueError("a block is cut short")
        inside = io.BytesIO(block)
        for _ in range(count):
            start = inside.tell()
            yield _decode(inside, schema), block[start : inside.tell()]


def _decompress(block: bytes, codec: str) -> bytes:
    if codec == "zstandard":
        return bytes(pa.CompressedInputStream(pa.BufferReader(block), "zstd").read())
    return zlib.decompress(block, wbits=-15) if codec == "deflate" else block


@cache
def _fastavro() -> Any:
    """A seventh of our import time, which waits for the first manifest."""
    with import_lock:
        return import_module("fastavro")


def _parse(text: bytes) -> Any:
    def without_logical_type(node: dict[str, Any]) -> Any:
        # Times stay integers, which is quicker.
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
