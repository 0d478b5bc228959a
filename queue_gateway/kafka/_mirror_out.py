"""Copying a table, or its changelog, out to a Kafka topic.

Invariant: the consumer ID passes a row only after Kafka has acknowledged it. Nothing is lost, and after a crash
the last batch may be sent again.
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.errors import KafkaTimeoutError, RequestTimedOutError

from consumers import Consumer
from producers.kafka import (
    Cluster,
    ClusterError,
    KafkaRecords,
    connected,
    find_topic,
    to_records,
    topic_settings,
)
from queue_async.threads import off_loop
from queue_gateway.kafka._batches import MAX_BATCH_BYTES
from queue_tables import Table
from queue_tables.engine import ConsumerGroup, ReadBatch, TableReader, read_batches_of, store_of

STALL_SECONDS = 60.0
_POLL_SECONDS = 0.25
_BATCH_BYTES = 512 * 2**10
# The most that Kafka's format adds to a record in a batch of its own, and to each of its headers.
_RECORD_FRAMING_BYTES, _HEADER_FRAMING_BYTES = 97, 10

_logger = logging.getLogger("queue_tables")


async def mirror_to_kafka(
    table: Table,
    cluster: Cluster,
    *,
    consumer_id: str | None = None,
    follow: bool = False,
    should_stop: Callable[[], bool] = lambda: False,
) -> int:
    """Send the records that a Kafka client would read from the table. Returns how many.

    A missing topic is created with a partition for each bucket, and the table's retention time. A primary-key
    table begins with its rows.
    """
    reader, topic, count = TableReader(store_of(table)), cluster.topic, 0
    buckets = await off_loop(reader.bucket_count)
    retention = {"retention.ms": str(reader.store.definition.options.retention_ms or -1)}
    cluster_id, partitions = await find_topic(cluster, create_with=buckets, settings=retention)
    digest = hashlib.sha256(f"{cluster_id}/{topic}".encode()).hexdigest()
    consumer_id = consumer_id or f"mirror-{topic[:100]}-{digest[:8]}"
    await _warn_if_created_anew(reader, consumer_id, cluster, partitions)
    limits = _TopicLimits(topic, await topic_settings(cluster))
    settings = {
        "enable_idempotence": True,
        "max_batch_size": min(_BATCH_BYTES, limits.batch_bytes),
        "max_request_size": MAX_BATCH_BYTES,
        # Kafka takes a record with neither key nor value, which aiokafka refuses unless the value is wrapped.
        "value_serializer": itemgetter(0),
    }
    consumer = Consumer(table, consumer_id, auto_commit=False, follow=follow)
    async with connected(cluster, AIOKafkaProducer, **settings) as producer, consumer:
        while not consumer.finished and not should_stop():
            messages = []
            for part in read_batches_of(await consumer.poll(_POLL_SECONDS)):
                bucket, records = (
                    part.bucket_id.bucket,
                    await off_loop(to_records, reader, reader.store.definition, part),
                )
                limits.check(part, records)
                for key, value, headers, time_ms in zip(*records, strict=True):
                    # With other counts than the table's, keys go by hash and the rest stay in order.
                    partition = bucket % partitions if key is None or partitions == buckets else None
                    messages.append((topic, (value,), key, partition, time_ms, headers))
            if messages:
                if not await _deliver(producer, messages, follow, should_stop):
                    break
                await consumer.commit()
                count += len(messages)
    return count


class _TopicLimits:
    """What a topic takes and keeps, going by its settings."""

    def __init__(self, topic: str, settings: Mapping[str, str]) -> None:
        self._topic = topic
        self.batch_bytes = min(int(settings.get("max.message.bytes", MAX_BATCH_BYTES)), MAX_BATCH_BYTES)
        deletes = "delete" in settings.get("cleanup.policy", "")
        deletes_by_our_times = deletes and settings.get("message.timestamp.type") == "CreateTime"
        self._retention_ms = int(settings.get("retention.ms", -1)) if deletes_by_our_times else -1

    def check(self, part: ReadBatch, records: KafkaRecords) -> None:
        """Refuse a record before it is sent. If Kafka refused it, those behind it could still be stored."""
        for index, (key, value, headers, _) in enumerate(zip(*records, strict=True)):
            size = _RECORD_FRAMING_BYTES + len(key or b"") + len(value or b"")
            size += sum(
                _HEADER_FRAMING_BYTES + len(name.encode()) + len(data or b"") for name, data in headers
            )
            if size > self.batch_bytes:
                row = "A row" if part.is_initial_state else f"The record at offset {part.offset_of(index)}"
                raise ClusterError(
                    f"{row} of bucket {part.bucket_id.bucket} takes {size:,} bytes, and the limit for "
                    f"{self._topic!r} is {self.batch_bytes:,}. Raise the topic's max.message.bytes, and run again."
                )
        now_ms = time.time() * 1000
        if 0 <= self._retention_ms < now_ms - min(filter(None, records.timestamps_ms), default=now_ms):
            self._retention_ms = -1  # once is enough
            _logger.warning(
                f"Some records are older than the retention.ms of {self._topic!r}, so Kafka may delete them at "
                "once."
            )


async def _warn_if_created_anew(
    reader: TableReader, consumer_id: str, cluster: Cluster, partitions: int
) -> None:
    """Only a warning, as the user may have moved the consumer ID ahead on purpose."""
    offsets = (await off_loop(ConsumerGroup.offsets_by_name, reader.store)).get(consumer_id, {})
    if max(offsets.values(), default=0) <= 0:
        return
    async with connected(cluster, AIOKafkaConsumer) as client:
        ends = await client.end_offsets([TopicPartition(cluster.topic, one) for one in range(partitions)])
    if not any(ends.values()):
        _logger.warning(
            f"{cluster.topic!r} has never had a record, but the consumer ID {consumer_id!r} has passed some. If "
            "the topic was created anew, reset that ID to send them again."
        )


async def _deliver(
    producer: Any, messages: Sequence[Any], follow: bool, should_stop: Callable[[], bool]
) -> bool:
    """Whether Kafka acknowledged all. The producer retries for ever, so ending the wait in an outage is our job."""
    acks: list[asyncio.Future[Any]] = []
    sending = asyncio.create_task(_send(producer, messages, acks))
    acknowledged, heard_at, has_warned = 0, time.monotonic(), False
    try:
        while not (await asyncio.wait([sending], timeout=_POLL_SECONDS))[0]:
            if (done := sum(ack.done() for ack in acks)) > acknowledged:
                acknowledged, heard_at = done, time.monotonic()
            silence = time.monotonic() - heard_at
            if should_stop() and silence > STALL_SECONDS / 10:
                return False
            if silence > STALL_SECONDS and not has_warned:
                if not follow:
                    raise RequestTimedOutError(f"no acknowledgement has come for {STALL_SECONDS:g} s")
                has_warned = True
                _logger.warning("Kafka acknowledges nothing. The mirror waits for the brokers to come back.")
        sending.result()
        return True
    finally:
        sending.cancel()


async def _send(producer: Any, messages: Sequence[Any], acks: list[asyncio.Future[Any]]) -> None:
    while len(acks) < len(messages):
        with suppress(KafkaTimeoutError):  # the producer's buffer stayed full, so it has not taken this one
            acks.append(await producer.send(*messages[len(acks)]))
    for outcome in await asyncio.gather(*acks, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
