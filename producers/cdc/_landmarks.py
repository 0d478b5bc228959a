"""Telling whether stored offsets are those of this Kafka topic, and not of an earlier one with its name.

Invariant: a topic is taken for another only on evidence. A landmark that retention or compaction has removed
says nothing.
"""

import asyncio
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

Landmarks = dict[str, list[int]]  # by partition: the last record's offset, timestamp and checksum

_WAIT_MS = 200
_PATIENCE_SECONDS = 60


def landmarks_of(records: Iterable[Any]) -> Landmarks:
    last = {record.partition: record for record in records}
    return {str(partition): _landmark(record) for partition, record in last.items()}


async def foreign_partition(consumer: Any, offsets: Mapping[str, int], landmarks: Landmarks) -> str | None:
    """One whose stored offset cannot be this topic's. The consumer stands at `offsets`, before and after."""
    assigned = {str(one.partition): one for one in consumer.assignment()}
    starts = await consumer.beginning_offsets(list(assigned.values()))
    ends = await consumer.end_offsets(list(assigned.values()))
    for name, offset in offsets.items():
        if name not in assigned or offset > ends[assigned[name]]:
            return name
    unseen = {assigned[name]: mark for name, mark in landmarks.items() if mark[0] >= starts[assigned[name]]}
    for partition, (offset, *_) in unseen.items():
        consumer.seek(partition, offset)
    gives_up = asyncio.get_running_loop().time() + _PATIENCE_SECONDS
    while unseen:
        found = await consumer.getmany(*unseen, timeout_ms=_WAIT_MS)
        for partition, mark in list(unseen.items()):
            if partition in found and _contradicts(_landmark(found[partition][0]), mark):
                return str(partition.partition)
            if await consumer.position(partition) > mark[0]:
                consumer.pause(partition)
                del unseen[partition]
        if unseen and asyncio.get_running_loop().time() > gives_up:
            from aiokafka.errors import RequestTimedOutError  # optional

            raise RequestTimedOutError("no record has come for a minute")
    for name in landmarks:
        consumer.seek(assigned[name], offsets[name])
        consumer.resume(assigned[name])
    return None


def _landmark(record: Any) -> list[int]:
    return [record.offset, record.timestamp, zlib.crc32(record.value or b"", zlib.crc32(record.key or b""))]


def _contradicts(found: list[int], stored: list[int]) -> bool:
    """Either may change alone: a gateway writes a row with today's columns, and a copy may have new times."""
    return found[0] == stored[0] and found[1] != stored[1] and found[2] != stored[2]
