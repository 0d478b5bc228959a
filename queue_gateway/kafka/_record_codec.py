"""The records inside a batch, through aiokafka's compiled codec.

aiokafka does not document it, so this module, and no other, uses it. There is no public equal: kio's reader drops
a timestamp's milliseconds, and any codec in Python takes over ten times as long.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from producers.kafka import KafkaRecords
from queue_tables.engine import undocumented_part_of

with undocumented_part_of("aiokafka"):
    from aiokafka.errors import CorruptRecordException
    from aiokafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder

READ_ERRORS = (CorruptRecordException, ValueError, OverflowError, MemoryError, SystemError)
MAX_OFFSET_DELTA = 2**31 - 1  # from a batch's base offset
OVERRUN_BYTES = 20  # the codec checks where a varint starts, but not where it ends
_BATCH_BYTES = 32 * 2**10  # small, because a consumer is sent the whole of the batch that has its offset


class Encoded(NamedTuple):
    """A record batch as it is sent to a consumer."""

    end: int  # the offset after its last record
    data: bytes

    @property
    def start(self) -> int:
        return int.from_bytes(self.data[:8])


def read_records(batch: memoryview) -> KafkaRecords:
    """The records of an uncompressed batch, which must be followed in memory by `OVERRUN_BYTES` more."""
    return KafkaRecords.of(DefaultRecordBatch(batch))


def encode_batches(offsets: Sequence[int], records: KafkaRecords) -> Iterator[Encoded]:
    """Records as uncompressed batches."""
    settings = 2, 0, 0, -1, -1, -1, _BATCH_BYTES  # format 2, with no compression, transaction or producer
    builder, start, last = DefaultRecordBatchBuilder(*settings), offsets[0], 0

    def finished() -> Encoded:
        data = builder.build()
        data[:8] = start.to_bytes(8)  # the base offset, which is outside the checksum
        return Encoded(last + 1, bytes(data))

    for offset, key, value, headers, timestamp_ms in zip(offsets, *records, strict=True):
        delta = offset - start
        if delta > MAX_OFFSET_DELTA or builder.append(delta, timestamp_ms, key, value, headers) is None:
            yield finished()
            builder, start = DefaultRecordBatchBuilder(*settings), offset
            builder.append(0, timestamp_ms, key, value, headers)  # the first always fits
        last = offset
    yield finished()


def check_codec() -> None:
    """Raise MissingDependencyError unless a record comes back as it was written."""
    sample = KafkaRecords([b"key"], [b"value"], [[("header", None)]], [1001])
    with undocumented_part_of("aiokafka"):
        ((_, batch),) = encode_batches([0], sample)
        if read_records(memoryview(batch + bytes(OVERRUN_BYTES))[: len(batch)]) != sample:
            raise TypeError("its codec changes a record")
