import io
import json

import fastavro
import pyarrow as pa
import pytest

from queue_tables import CorruptFileError, UnsupportedFeatureError
from queue_tables.format.manifest import BucketId, DataFile, ManifestEntry, decode_manifest, encode_manifest
from queue_tables.format.statistics import EMPTY_STATS


def entries(count):
    return tuple(
        ManifestEntry(
            DataFile(
                BucketId(b"", 0), 1, f"data-{n}", 1, 1, 0, EMPTY_STATS, creation_ms=1_700_000_000_123 + n
            )
        )
        for n in range(count)
    )


def as_another_writer_stores(written, codec, time_type="timestamp-millis"):
    """A container with one block for each entry."""
    schema = json.dumps(fastavro.reader(io.BytesIO(encode_manifest([]))).writer_schema)
    header = {
        "avro.schema": schema.replace("timestamp-millis", time_type).encode(),
        "avro.codec": codec.encode(),
    }
    stream, sync = io.BytesIO(), bytes(range(16))
    stream.write(b"Obj\x01")
    fastavro.schemaless_writer(stream, {"type": "map", "values": "bytes"}, header)
    stream.write(sync)
    for entry in written:
        block = pa.compress(entry.encoded, "zstd", asbytes=True) if codec == "zstandard" else entry.encoded
        fastavro.schemaless_writer(stream, "long", 1)
        fastavro.schemaless_writer(stream, "bytes", block)
        stream.write(sync)
    return stream.getvalue()


@pytest.mark.parametrize("count", [0, 1, 500], ids=["empty", "plain", "compressed"])
def test_our_manifests_read_back(count):
    assert decode_manifest(encode_manifest(entries(count)), "manifest") == entries(count)


@pytest.mark.parametrize("time_type", ["timestamp-millis", "local-timestamp-millis"])
@pytest.mark.parametrize("codec", ["null", "zstandard"])
def test_another_writers_manifest_is_read_with_its_times_as_milliseconds(codec, time_type):
    assert decode_manifest(as_another_writer_stores(entries(3), codec, time_type), "manifest") == entries(3)


def test_another_codec_is_refused_by_name():
    with pytest.raises(UnsupportedFeatureError, match="compressed with snappy"):
        decode_manifest(as_another_writer_stores(entries(1), "snappy"), "manifest")


@pytest.mark.parametrize("codec", ["null", "zstandard"])
def test_a_manifest_that_ends_inside_its_header_or_a_block_is_reported_as_damaged(codec):
    data, header = as_another_writer_stores(entries(1), codec), as_another_writer_stores([], codec)
    for size in {*range(0, len(header), 50), *range(len(header) - 20, len(data))} - {len(header)}:
        with pytest.raises(CorruptFileError):
            decode_manifest(data[:size], "manifest")
