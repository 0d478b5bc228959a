"""The records inside a batch, through aiokafka's compiled codec.

aiokafka does not document it, so this module, and no other, uses it. There is no public equal: kio's reader drops
a timestamp's milliseconds, and any codec in Python takes over ten times as long.
"""

from collections.abc import Iterator

from producers.kafka import KafkaRecords
from producers.undocumented import undocumented_part_of

with undocumented_part_of("aiokafka"):
    from aiokafka.errors import CorruptRecordException
    from aiokafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder

READ_ERRORS = (CorruptRecordException, ValueError, OverflowError, MemoryError, SystemError)
OVERRUN_BYTES = 20  # the codec checks where a varint starts, but not where it ends


def read_records(batch: memoryview) -> KafkaRecords:
    """The records of an uncompressed batch, which must be followed in memory by `OVERRUN_BYTES` more."""
    return KafkaRecords.of(DefaultRecordBatch(batch))


def write_batches(records: KafkaRecords, batch_bytes: int) -> Iterator[tuple[int, bytearray]]:
    """Uncompressed batches of about that size, each with its number of records, and a base offset of 0."""
    settings = 2, 0, 0, -1, -1, -1, batch_bytes  # format 2, with no compression, transaction or producer
    builder, count = DefaultRecordBatchBuilder(*settings), 0
    for key, value, headers, timestamp_ms in zip(*records, strict=True):
        if builder.append(count, timestamp_ms, key, value, headers) is None:
            yield count, builder.build()
            builder, count = DefaultRecordBatchBuilder(*settings), 0
            builder.append(count, timestamp_ms, key, value, headers)  # the first always fits
        count += 1
    yield count, builder.build()


def check_codec() -> None:
    """Raise MissingDependencyError unless a record comes back as it was written."""
    sample = KafkaRecords([b"key"], [b"value"], [[("header", None)]], [1001])
    with undocumented_part_of("aiokafka"):
        ((_, batch),) = write_batches(sample, 1000)
        if read_records(memoryview(batch + bytes(OVERRUN_BYTES))[: len(batch)]) != sample:
            raise TypeError("its codec changes a record")
