"""Change events from a Kafka topic.

Invariant: the offsets are stored with the rows and nowhere else, so no consumer group is involved.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from producers.cdc._address import Address
from producers.cdc._cluster import Cluster
from producers.cdc._errors import SourceError, SourceUnavailableError
from producers.cdc._event import Origin
from producers.cdc._landmarks import Landmarks, TopicCheck, landmarks_of
from producers.cdc._writer import Applied, ChangeWriter
from queue_tables import MissingDependencyError

_WAIT_MS = 200
_RECORDS_PER_POLL = 10_000
_COMMIT_SECONDS = 0.5
_LOOK_SECONDS = 30.0  # for new partitions
_STALL_SECONDS = 300.0

logging.getLogger("aiokafka").addHandler(logging.NullHandler())  # its failures reach us as errors too


def apply_kafka(
    writer: ChangeWriter, url: str, *, follow: bool = False, should_stop: Callable[[], bool] = lambda: False
) -> Applied:
    """Apply the committed events of `kafka://host:9092/topic`, up to its present end or, following, until stopped.

    It blocks, and runs an event loop of its own.
    """
    try:
        import aiokafka  # optional
    except ImportError as error:
        raise MissingDependencyError.for_extra("Reading Kafka", "kafka", error) from error
    cluster = Cluster(url)
    address = cluster.address
    try:
        asyncio.run(_Reader(aiokafka, cluster, writer).run(follow, should_stop))
        return writer.applied
    except aiokafka.errors.OffsetOutOfRangeError:
        failure = _offsets_gone(address)
    except aiokafka.errors.KafkaError as error:
        failure = SourceUnavailableError(
            f"{address} says: {address.without_secrets(error)}. Check the URL, and that the brokers are running."
        )
    raise failure


def _offsets_gone(address: Address) -> SourceError:
    return SourceError(
        f"{address} does not have the offsets at which this table stands: the events were removed, or it is "
        "another topic of that name. Have the source send a snapshot, and apply the topic to a new table; or "
        "pass another --producer-id to apply it from its start."
    )


class _Reader:
    def __init__(self, aiokafka: Any, cluster: Cluster, writer: ChangeWriter) -> None:
        self._aiokafka, self._writer = aiokafka, writer
        self._address, self._settings = cluster.address, cluster.settings
        stored = writer.position if isinstance(writer.position, dict) else {}
        stored = stored if stored.get("kafka") == cluster.topic else {}
        self._offsets: dict[str, int] = dict(stored.get("offsets", {}))
        self._landmarks: Landmarks = dict(stored.get("landmarks", {}))
        self._assigned: list[Any] = []

    async def run(self, follow: bool, should_stop: Callable[[], bool]) -> None:
        self._consumer = consumer = self._new_consumer()
        self._check = TopicCheck(consumer)
        try:
            await consumer.start()
            await self._assign()
            await self._check_topic()
            ends = await consumer.end_offsets(self._assigned)
            committed_at = looked_at = heard_at = time.monotonic()
            while not should_stop() and (
                follow or any(self._offsets[str(p.partition)] < end for p, end in ends.items())
            ):
                count, now = await self._poll(), time.monotonic()
                if self._writer.is_full or not count or now - committed_at > _COMMIT_SECONDS:
                    await self._commit()
                    committed_at = now
                if now - looked_at > _LOOK_SECONDS:
                    await self._assign()
                    looked_at = now
                heard_at = now if count or follow else heard_at
                if now - heard_at > _STALL_SECONDS:
                    raise self._aiokafka.errors.RequestTimedOutError("no record has come for five minutes")
            await self._commit()
        finally:
            await consumer.stop()

    async def _assign(self) -> None:
        name, consumer = self._address.name, self._consumer
        if name not in await consumer.topics():
            raise SourceError(f"The brokers of {self._address} have no topic {name!r}. Check its name.")
        if not self._assigned:
            consumer.assign([self._aiokafka.TopicPartition(name, 0)])  # makes the client track the topic
            await consumer.beginning_offsets(list(consumer.assignment()))
        partitions = [
            self._aiokafka.TopicPartition(name, one) for one in sorted(consumer.partitions_for_topic(name))
        ]
        if partitions != self._assigned:
            firsts = await consumer.beginning_offsets(partitions)
            consumer.assign(partitions)
            for partition in partitions:
                consumer.seek(
                    partition, self._offsets.setdefault(str(partition.partition), firsts[partition])
                )
            self._assigned = partitions

    async def _check_topic(self) -> None:
        if await self._check.foreign_partition(self._offsets, self._landmarks) is not None:
            raise _offsets_gone(self._address)

    async def _poll(self) -> int:
        found = await self._consumer.getmany(timeout_ms=_WAIT_MS, max_records=_RECORDS_PER_POLL)
        if found:
            await self._check_topic()
        for partition, records in found.items():
            place = f"partition {partition.partition}"
            self._writer.add_batch(
                [record.value for record in records],
                [record.key for record in records],
                origins=[Origin(place, record.offset, "offset") for record in records],
            )
            self._landmarks |= landmarks_of(records[-1:])
        for partition in self._assigned:  # the position also moves past transactions' markers
            self._offsets[str(partition.partition)] = await self._consumer.position(partition)
        return sum(map(len, found.values()))

    async def _commit(self) -> None:
        position = {"kafka": self._address.name, "offsets": self._offsets, "landmarks": self._landmarks}
        await asyncio.to_thread(self._writer.commit, position)

    def _new_consumer(self) -> Any:
        return self._aiokafka.AIOKafkaConsumer(
            **self._settings,
            enable_auto_commit=False,
            auto_offset_reset="none",
            isolation_level="read_committed",
            fetch_max_wait_ms=_WAIT_MS,
            metadata_max_age_ms=int(1000 * _LOOK_SECONDS),
        )
