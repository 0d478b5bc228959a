"""Record batches (format 2), through aiokafka's compiled codec.

The codec is given only batches whose length and checksum are right, and that have been decompressed within a limit.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder
from aiokafka.record.util import decode_varint
from crc32c import crc32c
from kio.schema.errors import ErrorCode

from queue_gateway.kafka._compression import decompressed, too_large
from queue_gateway.kafka._errors import RefusalError

MAX_BATCH_BYTES = 32 * 2**20  # decompressed
MAX_BATCH_RECORDS = 1_000_000  # as many as librdkafka can be set to send
MAX_BATCH_HEADERS = 1_000_000  # decoded, an empty one takes 30 times its two bytes

Headers = Sequence[tuple[str, bytes | None]]

_HEADER = struct.Struct(">qiibIhiqqqhii")
_MAGIC, _MAGIC_AT = 2, 16
_LENGTH_COUNTS_FROM, _CHECKSUM_COVERS_FROM = 12, 21
_CODEC_BITS, _TRANSACTION_BITS = 0x07, 0x30
_LONGEST_VARINT = 10
_ENCODED_BATCH_BYTES = 32 * 2**10


class Records(NamedTuple):
    """Kafka's records, column by column."""

    keys: Sequence[bytes | None]
    values: Sequence[bytes | None]
    headers: Sequence[Headers]
    timestamps_ms: Sequence[Any]  # None where a producer gave none

    @classmethod
    def of(cls, records: Iterable[Any]) -> "Records":
        """From aiokafka's records. Keeping no empty list of theirs spares the garbage collector."""
        keys, values, headers, times = [], [], [], []
        for record in records:
            keys.append(record.key)
            values.append(record.value)
            headers.append(record.headers or ())
            times.append(record.timestamp)
        return cls(
            keys, values, headers, [None if ms == -1 else ms for ms in times] if -1 in times else times
        )


class BatchHeader(NamedTuple):
    base_offset: int = 0
    length: int = _HEADER.size - _LENGTH_COUNTS_FROM
    leader_epoch: int = -1
    magic: int = _MAGIC
    checksum: int = 0
    attributes: int = 0
    last_offset_delta: int = 0
    first_timestamp: int = -1
    max_timestamp: int = -1
    producer_id: int = -1
    producer_epoch: int = -1
    base_sequence: int = -1
    record_count: int = 0

    @property
    def codec(self) -> int:
        """0 unless the batch is compressed."""
        return self.attributes & _CODEC_BITS


class Batch(NamedTuple):
    records: Records
    size_bytes: int


class Encoded(NamedTuple):
    end: int  # the offset after its last record
    data: bytes


def decode_batch(header: BatchHeader, data: bytes, limit_bytes: int) -> Batch:
    """The one batch that a produce request has for a partition, with the header that `checked_header` gave."""
    limit_bytes = min(limit_bytes, MAX_BATCH_BYTES)
    body = memoryview(data)[_HEADER.size :]
    if header.codec:
        body = decompressed(header.codec, body, limit_bytes)
    if len(body) > limit_bytes:
        raise too_large()
    plain = header._replace(attributes=header.attributes & ~_CODEC_BITS)
    # The codec checks where a varint starts but not where it ends, so it gets room to overrun.
    padded = memoryview(b"".join([_HEADER.pack(*plain), body, bytes(2 * _LONGEST_VARINT)]))
    try:
        if len(body) > 2 * MAX_BATCH_HEADERS:
            _check_header_count(padded, _HEADER.size + len(body), header.record_count)
        records = Records.of(DefaultRecordBatch(padded[: _HEADER.size + len(body)]))
    except (CorruptRecordException, ValueError, OverflowError, MemoryError, SystemError) as error:
        raise RefusalError(ErrorCode.invalid_record, f"A record cannot be parsed: {error!r:.200}") from None
    return Batch(records, len(body))


def _check_header_count(batch: memoryview, end: int, record_count: int) -> None:
    """The codec builds as many headers as a record claims. Records that are cut short are left to it."""
    at, count = _HEADER.size, 0

    def take_number() -> int:
        nonlocal at
        number, at = decode_varint(batch, at) if at < end else (0, end)
        return max(int(number), 0)  # -1 is the length of a null

    for _ in range(record_count):
        next_record = take_number() + at
        at += 1  # the attributes
        take_number()  # the time
        take_number()  # the offset
        at = take_number() + at  # the key
        at = take_number() + at  # the value
        if (count := count + take_number()) > MAX_BATCH_HEADERS:
            raise RefusalError(
                ErrorCode.message_too_large, f"A batch has over {MAX_BATCH_HEADERS:,} headers."
            )
        at = next_record


def encode_batches(start: int, records: Records) -> list[Encoded]:
    """Small batches, because a consumer is sent the whole of the one that has its offset."""
    batches: list[Encoded] = []
    builder, count = _new_builder(), 0
    for key, value, headers, timestamp_ms in zip(*records, strict=True):
        if builder.append(count, timestamp_ms, key, value, headers) is None:
            batches.append(_finished(builder, start, count))
            builder, start, count = _new_builder(), start + count, 0
            builder.append(count, timestamp_ms, key, value, headers)  # the first always fits
        count += 1
    return [*batches, _finished(builder, start, count)]


def encode_gap(start: int, end: int) -> Encoded:
    """A batch with no records, such as compaction leaves in Kafka, which moves a consumer on towards `end`."""
    end = min(end, start + 2**31)
    header = BatchHeader(start, last_offset_delta=end - start - 1)
    checksum = crc32c(_HEADER.pack(*header)[_CHECKSUM_COVERS_FROM:])
    return Encoded(end, _HEADER.pack(*header._replace(checksum=checksum)))


def _new_builder() -> Any:
    return DefaultRecordBatchBuilder(_MAGIC, 0, 0, -1, -1, -1, _ENCODED_BATCH_BYTES)


def _finished(builder: Any, start: int, count: int) -> Encoded:
    data = builder.build()
    data[:8] = start.to_bytes(8)  # outside the checksum
    return Encoded(start + count, bytes(data))


def checked_header(data: bytes) -> BatchHeader:
    if len(data) > _MAGIC_AT and data[_MAGIC_AT] != _MAGIC:
        raise RefusalError(ErrorCode.unsupported_for_message_format, "Only record format 2 is supported.")
    if len(data) < _HEADER.size:
        raise RefusalError(ErrorCode.invalid_record, "A partition's data must be one record batch.")
    header = BatchHeader(*_HEADER.unpack_from(data))
    if header.length + _LENGTH_COUNTS_FROM != len(data):
        raise RefusalError(ErrorCode.invalid_record, "A partition's data must be exactly one record batch.")
    if crc32c(memoryview(data)[_CHECKSUM_COVERS_FROM:]) != header.checksum:
        raise RefusalError(ErrorCode.corrupt_message, "A batch's checksum is wrong.")
    if header.attributes & _TRANSACTION_BITS:
        raise RefusalError(ErrorCode.invalid_txn_state, "Kafka's transactions are not supported.")
    if not 0 < header.record_count == header.last_offset_delta + 1:
        raise RefusalError(ErrorCode.invalid_record, "A batch's offsets do not match its number of records.")
    if header.record_count > MAX_BATCH_RECORDS:
        raise RefusalError(ErrorCode.message_too_large, f"A batch has over {MAX_BATCH_RECORDS:,} records.")
    return header
