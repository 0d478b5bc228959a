"""Copying a table, or its changelog, out to a Kafka topic.

Invariant: the consumer ID passes a row only after Kafka has acknowledged it. Nothing is lost, and after a crash
the last batch may be sent again.
"""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from aiokafka import AIOKafkaProducer

from consumers import Consumer
from producers.kafka import Cluster, KafkaRecords, connected, find_topic, to_records
from queue_async.threads import off_loop
from queue_gateway.kafka._batches import MAX_BATCH_BYTES
from queue_tables import Table
from queue_tables.engine import ReadBatch, TableReader, read_batches_of, store_of

_POLL_SECONDS = 0.25
_BATCH_BYTES = 512 * 2**10


async def mirror_to_kafka(
    table: Table,
    cluster: Cluster,
    *,
    consumer_id: str | None = None,
    follow: bool = False,
    should_stop: Callable[[], bool] = lambda: False,
) -> int:
    """Send the records that a Kafka client would read from the table. Returns how many.

    A missing topic is created with a partition for each bucket. A primary-key table begins with its rows.
    """
    reader, topic, count = TableReader(store_of(table)), cluster.topic, 0
    buckets = await off_loop(reader.bucket_count)
    cluster_id, partitions = await find_topic(cluster, create_with=buckets)
    digest = hashlib.sha256(f"{cluster_id}/{topic}".encode()).hexdigest()
    settings = {
        "enable_idempotence": True,
        "max_batch_size": _BATCH_BYTES,
        "max_request_size": MAX_BATCH_BYTES,
        # Kafka takes a record with neither key nor value, which aiokafka refuses unless the value is wrapped.
        "value_serializer": itemgetter(0),
    }
    consumer = Consumer(
        table, consumer_id or f"mirror-{topic[:100]}-{digest[:8]}", auto_commit=False, follow=follow
    )
    async with connected(cluster, AIOKafkaProducer, **settings) as producer, consumer:
        while not consumer.finished and not should_stop():
            acks = []
            for part in read_batches_of(await consumer.poll(_POLL_SECONDS)):
                bucket, records = part.bucket_id.bucket, await off_loop(_records_of, reader, part)
                for key, value, headers, time_ms in zip(*records, strict=True):
                    # With other counts than the table's, keys go by hash and the rest stay in order.
                    partition = bucket % partitions if key is None or partitions == buckets else None
                    acks.append(await producer.send(topic, (value,), key, partition, time_ms, headers))
            if acks:
                await _acknowledged(acks)
                await consumer.commit()
                count += len(acks)
    return count


def _records_of(reader: TableReader, part: ReadBatch) -> KafkaRecords:
    def times() -> Sequence[int | None]:
        return [None] * len(part.rows) if part.is_initial_state else reader.commit_times_ms(part)

    return to_records(reader.store.definition, part.rows, times)


async def _acknowledged(acks: list[asyncio.Future[Any]]) -> None:
    for outcome in await asyncio.gather(*acks, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
