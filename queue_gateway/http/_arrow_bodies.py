"""An Arrow stream from a client, measured before it is decompressed and validated before it is used."""

import struct
from collections.abc import Iterator

import pyarrow as pa

from queue_gateway.http._errors import too_large
from queue_gateway.http._limits import MAX_VALUES_PER_REQUEST
from queue_tables import InvalidArgumentError

_MAX_MESSAGES = 10_000
# The numbers of fields in Arrow's Message.fbs.
_MESSAGE_HEADER, _DICTIONARY_DATA = 2, 1
_BATCH_NODES, _BATCH_BUFFERS, _BATCH_COMPRESSION = 1, 2, 3


def read_stream(body: bytes, limit_bytes: int, max_records: int) -> pa.Table:
    try:
        _check_sizes(body, limit_bytes)
        rows = pa.ipc.open_stream(body).read_all()
        if rows.num_rows > max_records:
            raise too_large(f"The request has more than {max_records:,} records.")
        rows.validate(full=True)
        rows.schema.to_string()  # fails for names that are not UTF-8
    except (pa.ArrowException, OSError, OverflowError, struct.error, UnicodeDecodeError) as error:
        raise InvalidArgumentError(
            f"The body is not a valid Arrow IPC stream ({error!s:.200}). Write it with `pyarrow.ipc.new_stream`."
        ) from None
    return rows


def _check_sizes(body: bytes, limit_bytes: int) -> None:
    """Refuse a stream that claims too much memory. pyarrow would allocate it, and takes no limit."""
    size_bytes = values = 0
    for count, message in enumerate(pa.ipc.MessageReader.open_stream(body)):
        if count > _MAX_MESSAGES:
            raise too_large(f"The Arrow stream has more than {_MAX_MESSAGES:,} batches.")
        if message.type == "schema":
            continue
        # An older format could say elsewhere that it is compressed.
        if message.metadata_version < pa.ipc.MetadataVersion.V5:
            raise pa.ArrowInvalid("it has the format of Arrow before 1.0")
        metadata = message.metadata.to_pybytes()
        batch = _child(metadata, _follow(metadata, 0), _MESSAGE_HEADER)
        if message.type == "dictionary":
            batch = _child(metadata, batch, _DICTIONARY_DATA)
        values += sum(length for length, _ in _pairs(metadata, batch, _BATCH_NODES))
        is_compressed = _child(metadata, batch, _BATCH_COMPRESSION)
        for offset, length in _pairs(metadata, batch, _BATCH_BUFFERS):
            claimed = struct.unpack_from("<q", message.body, offset)[0] if is_compressed and length else 0
            size_bytes += max(length, claimed)
        if size_bytes > limit_bytes:
            raise too_large(f"The Arrow stream is over the limit of {limit_bytes:,} bytes once decompressed.")
        if values > max(limit_bytes, MAX_VALUES_PER_REQUEST):
            raise too_large("The Arrow stream has too many values.")


def _follow(data: bytes, at: int) -> int:
    return at + int(struct.unpack_from("<I", data, at)[0])


def _child(data: bytes, table: int, field: int) -> int:
    """Where a FlatBuffers table's field points, or 0 if it is absent."""
    if not table:
        return 0
    index = table - struct.unpack_from("<i", data, table)[0]
    slot = 4 + 2 * field
    if slot >= struct.unpack_from("<H", data, index)[0]:
        return 0
    offset = struct.unpack_from("<H", data, index + slot)[0]
    return _follow(data, table + offset) if offset else 0


def _pairs(data: bytes, table: int, field: int) -> Iterator[tuple[int, int]]:
    """A field's vector of pairs. They are read as unsigned, so that a negative size counts as a huge one."""
    start = _child(data, table, field)
    count = struct.unpack_from("<I", data, start)[0] if start else 0
    return struct.iter_unpack("<QQ", data[start + 4 : start + 4 + 16 * count])
