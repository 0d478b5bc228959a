"""Reading a Kafka topic into a `ChangeWriter`.

Invariant: fetched records are used only after the topic has been seen to be the one that the offsets belong to.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError, OffsetOutOfRangeError, RequestTimedOutError

from producers.cdc._events.merge import Offsets, PartitionMerge, missing_start
from producers.cdc._events.writer import ChangeWriter, notifier_of
from producers.cdc._model.errors import SourceError, SourceUnavailableError
from producers.kafka._cluster import Cluster
from producers.kafka._fingerprints import Landmarks, TopicCheck, landmarks_of
from producers.kafka._metadata import describe_topic, is_outage, metadata_client

_WAIT_MS = 200
_RECORDS_PER_POLL = 10_000
_COMMIT_SECONDS = 0.5
_LOOK_SECONDS = 5.0  # for new partitions, while no record comes
_STALL_SECONDS = 300.0
_RETRY_SECONDS = 1.0


class KafkaReader:
    """Each connection starts from the writer's stored position, so an outage leaves nothing half done."""

    def __init__(
        self,
        cluster: Cluster,
        writer: ChangeWriter,
        follow: bool,
        allow_missing_start: bool,
        should_stop: Callable[[], bool],
    ) -> None:
        self._cluster, self._address, self._topic, self._writer = (
            cluster,
            cluster.address,
            cluster.topic,
            writer,
        )
        self._follow, self._allow_missing_start, self._should_stop = follow, allow_missing_start, should_stop
        stored = writer.position if isinstance(writer.position, dict) else {}
        stored = stored if stored.get("kafka") == cluster.topic else {}
        self._offsets: dict[str, int] = dict(stored.get("offsets", {}))
        self._landmarks: Landmarks = dict(stored.get("landmarks", {}))
        self._topic_id: str | None = stored.get("topic_id")
        self._has_connected = self._is_connected = False

    def run(self) -> None:
        while True:
            try:
                return asyncio.run(self._connect_and_read())
            except OffsetOutOfRangeError:
                failure = self._offsets_gone()
                break
            except KafkaError as error:
                said = f"{self._address} says: {self._address.without_secrets(error)}."
                if not (self._follow and self._has_connected and is_outage(error)):
                    failure = SourceUnavailableError(
                        f"{said} Check the URL, and that the brokers are running."
                    )
                    break
            self._commit()
            if self._is_connected:
                self._is_connected = False
                notifier_of(self._writer)(f"{said} Waiting for the brokers to come back.")
            if self._should_stop():
                return None
            time.sleep(_RETRY_SECONDS)
        raise failure  # outside the handler, as the driver's error may show a password

    async def _connect_and_read(self) -> None:
        self._consumer = consumer = AIOKafkaConsumer(
            **self._cluster.settings,
            enable_auto_commit=False,
            auto_offset_reset="none",
            isolation_level="read_committed",
            fetch_max_wait_ms=_WAIT_MS,
        )
        self._merge, self._check = PartitionMerge(self._writer, "partition"), TopicCheck(consumer)
        self._merge.allow_rereading()
        try:
            async with metadata_client(self._cluster) as self._metadata:
                await consumer.start()
                await self._look_at_topic()
                await self._check_landmarks()
                self._has_connected = self._is_connected = True
                await self._read()
        finally:
            with suppress(asyncio.CancelledError):  # which it raises if a fetch was waiting to be tried again
                await consumer.stop()

    async def _read(self) -> None:
        """In rounds, each up to the ends that the partitions had when it began."""
        merge, ends = self._merge, await self._ends()
        committed_at = looked_at = heard_at = time.monotonic()
        while not self._should_stop():
            if (time_ms := merge.reread_ms) is not None:
                await self._go_back_to(time_ms)
            wanted = merge.wanted(ends)
            if not wanted and not self._follow:
                break
            count = await self._fetch(wanted) if wanted or merge.is_empty else 0
            now = time.monotonic()
            if count or now - looked_at > _LOOK_SECONDS:
                await self._look_at_topic()
                looked_at = now
            if count:
                await self._check_landmarks()
            if len(merge.fetched) == 1 and self._follow:
                ends = dict(merge.fetched)
            elif not wanted and not merge.is_empty:
                ends = await self._ends()
            self._landmarks |= landmarks_of(merge.apply(ends))
            self._offsets = merge.offsets
            if self._writer.is_full or not count or now - committed_at > _COMMIT_SECONDS:
                await asyncio.to_thread(self._commit)
                committed_at = now
            heard_at = now if count or not wanted else heard_at
            if now - heard_at > _STALL_SECONDS:
                raise RequestTimedOutError("no record has come for five minutes")
        await asyncio.to_thread(self._commit)

    async def _look_at_topic(self) -> None:
        topic = await describe_topic(self._metadata, self._topic)
        if topic is None:
            raise SourceError(
                f"The brokers of {self._address} have no topic {self._topic!r}. Check its name."
            )
        if topic.id and self._topic_id not in (None, topic.id):
            raise self._offsets_gone()
        if topic.partitions > len(self._merge.fetched):
            await self._assign(topic.partitions)
        self._topic_id = topic.id or self._topic_id

    async def _check_landmarks(self) -> None:
        if await self._check.foreign_partition(self._offsets, self._landmarks) is not None:
            raise self._offsets_gone()

    async def _assign(self, count: int) -> None:
        consumer, merge = self._consumer, self._merge
        partitions = [TopicPartition(self._topic, index) for index in range(count)]
        consumer.assign(partitions)
        starts = await consumer.beginning_offsets(partitions)
        for one in partitions:
            if one.partition not in merge.fetched:
                stored = self._offsets.get(str(one.partition))
                if stored is None and starts[one] and not self._allow_missing_start:
                    raise missing_start(f"Partition {one.partition} of {self._address}", starts[one])
                merge.start(one.partition, starts[one] if stored is None else stored)
            consumer.seek(one, merge.fetched[one.partition])

    async def _go_back_to(self, time_ms: int) -> None:
        """A truncation came late, so the events that were sent after it are applied again."""
        consumer = self._consumer
        found = await consumer.offsets_for_times(dict.fromkeys(consumer.assignment(), time_ms))
        offsets = {one.partition: first.offset for one, first in found.items() if first is not None}
        for partition, offset in self._merge.go_back(offsets).items():
            consumer.seek(TopicPartition(self._topic, partition), offset)
        self._offsets = self._merge.offsets

    async def _ends(self) -> Offsets:
        ends = await self._consumer.end_offsets(list(self._consumer.assignment()))
        return {one.partition: end for one, end in ends.items()}

    async def _fetch(self, wanted: list[int]) -> int:
        """From these partitions, or with none from all."""
        consumer = self._consumer
        partitions = [TopicPartition(self._topic, index) for index in wanted or self._merge.fetched]
        found: Any = await consumer.getmany(*partitions, timeout_ms=_WAIT_MS, max_records=_RECORDS_PER_POLL)
        for one in partitions:  # the position also moves past transactions' markers
            self._merge.add(one.partition, found.get(one, ()), await consumer.position(one))
        return sum(map(len, found.values()))

    def _commit(self) -> None:
        where = {"kafka": self._topic, "topic_id": self._topic_id}
        self._writer.commit(where | {"offsets": self._offsets, "landmarks": self._landmarks})

    def _offsets_gone(self) -> SourceError:
        return SourceError(
            f"{self._address} does not have the offsets at which this table stands: the events were removed, or it "
            "is another topic of that name. Have the source send a snapshot, and apply the topic to a new table. "
            "Or pass another --producer-id to apply it from its start, which keeps any row whose delete was missed."
        )
