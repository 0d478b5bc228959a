"""Telling whether stored offsets are those of this Kafka topic, and not of an earlier one with its name.

Invariant: a topic is taken for another only on evidence. The fingerprint of a record that retention or
compaction has removed is none.

A topic's ID tells that for certain. Fingerprints are for brokers and stored positions that have none, and for a
topic that kept its ID but lost its end.
"""

import time
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from aiokafka.errors import OffsetOutOfRangeError, RequestTimedOutError

Fingerprints = dict[str, list[int]]  # by partition: the last record's offset, timestamp and checksum

_WAIT_MS = 200
_PATIENCE_SECONDS = 60
SILENCE_SECONDS = 1.0  # a topic that is replaced sooner is still too short for the consumer's offsets


def fingerprints_of(records: Iterable[Any]) -> Fingerprints:
    last = {record.partition: record for record in records}
    return {str(partition): _fingerprint(record) for partition, record in last.items()}


async def foreign_partition(
    consumer: Any, offsets: Mapping[str, int], fingerprints: Fingerprints
) -> str | None:
    """A partition whose stored offset cannot be this topic's. The consumer's positions stay as they are."""
    assigned = {str(one.partition): one for one in consumer.assignment()}
    starts = await consumer.beginning_offsets(list(assigned.values()))
    ends = await consumer.end_offsets(list(assigned.values()))
    for name, offset in offsets.items():
        if name not in assigned or offset > ends[assigned[name]]:
            return name
    expected = {assigned[name]: one for name, one in fingerprints.items() if one[0] >= starts[assigned[name]]}
    positions = {partition: await consumer.position(partition) for partition in expected}
    found = await _contradicted(consumer, expected)
    for partition, position in positions.items():
        consumer.seek(partition, position)
        consumer.resume(partition)
    return found


async def _contradicted(consumer: Any, unseen: dict[Any, list[int]]) -> str | None:
    """Fetch each fingerprint's record again, and return the first partition in which it differs."""
    gives_up = time.monotonic() + _PATIENCE_SECONDS
    for partition, (offset, *_) in unseen.items():
        consumer.seek(partition, offset)
    while unseen:
        if time.monotonic() > gives_up:
            raise RequestTimedOutError("no record has come for a minute")
        try:
            found, removed = await consumer.getmany(*unseen, timeout_ms=_WAIT_MS), ()
        except OffsetOutOfRangeError as error:
            found, removed = {}, error.args[0]
        for partition, stored in list(unseen.items()):
            if partition in found and _contradicts(_fingerprint(found[partition][0]), stored):
                return str(partition.partition)
            if partition in removed or await consumer.position(partition) > stored[0]:
                consumer.pause(partition)
                del unseen[partition]
    return None


def _fingerprint(record: Any) -> list[int]:
    return [record.offset, record.timestamp, zlib.crc32(record.value or b"", zlib.crc32(record.key or b""))]


def _contradicts(found: list[int], stored: list[int]) -> bool:
    """Either may change alone: a gateway writes a row with today's columns, and a copy may have new times."""
    return found[0] == stored[0] and found[1] != stored[1] and found[2] != stored[2]
