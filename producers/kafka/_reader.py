"""Reading a Kafka topic from a position that the caller stores, with no consumer group.

Invariant: fetched records are given out only after the topic has been seen to be the one that the position
belongs to.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import (
    KafkaError,
    KafkaTimeoutError,
    KafkaUnavailableError,
    OffsetOutOfRangeError,
    RequestTimedOutError,
)

from producers.kafka._clients import ClusterError, KafkaRequestError
from producers.kafka._cluster import Cluster
from producers.kafka._fingerprints import SILENCE_SECONDS, Fingerprints, fingerprints_of, foreign_partition
from queue_tables.engine import undocumented_part_of

Offsets = Mapping[int, int]  # by partition

LOOK_SECONDS = 5.0  # how often to look for new partitions while no record comes
_WAIT_MS = 200
_RETRY_SECONDS = 1.0


class LostOffsetError(ClusterError):
    """A stored offset that the topic does not have: its records were removed, or the topic was replaced."""

    def __init__(self, partition: int, offset: int, *, is_topic_missing: bool = False) -> None:
        self.partition, self.offset, self.is_topic_missing = partition, offset, is_topic_missing
        super().__init__(f"Partition {partition} has no offset {offset}.")


class TopicPosition:
    """How far a topic has been used, and what tells that topic from a later one with its name."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.topic_id: str | None = stored.get("topic_id")
        self.offsets: dict[str, int] = stored.get("offsets", {})
        self.fingerprints: Fingerprints = stored.get("landmarks", {})

    def advance(self, records: Iterable[Any], offsets: dict[str, int]) -> None:
        """Move to `offsets`, past these records."""
        self.offsets, self.fingerprints = offsets, self.fingerprints | fingerprints_of(records)

    def to_json(self) -> dict[str, Any]:
        return {"topic_id": self.topic_id, "offsets": self.offsets, "landmarks": self.fingerprints}


class TopicReader:
    """A reader of the committed records in all of a topic's partitions, including those that are added later.

    `choose_starts` is given the earliest offset of each partition that a connection has not read yet, and returns
    the offsets to read them from. `next_offsets` has the next one to fetch from each partition.
    """

    def __init__(
        self,
        cluster: Cluster,
        position: TopicPosition,
        choose_starts: Callable[[Offsets], Offsets],
        *,
        stall_seconds: float,
        **consumer_settings: Any,
    ) -> None:
        self._cluster, self._position, self._choose_starts = cluster, position, choose_starts
        self._stall_seconds, self._settings = stall_seconds, cluster.settings | consumer_settings
        self.next_offsets: dict[int, int] = {}
        self._has_connected = self._is_connected = False

    async def run(
        self,
        read: Callable[[], Awaitable[None]],
        *,
        follow: bool,
        should_stop: Callable[[], bool],
        on_outage: Callable[[KafkaRequestError], None],
    ) -> None:
        """Connect, and call `read`, which uses the methods below. Raises LostOffsetError or KafkaRequestError.

        With `follow`, an outage is waited out, and `read` is called again on a new connection. That starts from
        the position, so what was fetched and not yet used is fetched again.
        """
        while True:
            try:
                return await self._connect_and(read)
            except OffsetOutOfRangeError as error:
                one, offset = next(iter(error.args[0].items()))
                raise LostOffsetError(one.partition, offset) from None
            except KafkaError as error:
                failure, is_outage = KafkaRequestError(self._cluster, error), _is_outage(error)
            if not (follow and self._has_connected and is_outage):
                raise failure  # outside the handler, as the driver's error may show a password
            if self._is_connected:
                self._is_connected = False
                on_outage(failure)
            if should_stop():
                return None
            await asyncio.sleep(_RETRY_SECONDS)

    async def fetch(self, behind: Sequence[int] = ()) -> dict[int, list[Any]]:
        """The next records of the partitions that are known to be `behind`, or with none of all partitions."""
        partitions = self._named(behind or self.next_offsets)
        found = await self._consumer.getmany(*partitions, timeout_ms=_WAIT_MS)
        # A position also moves past what a consumer never sees, such as the markers of transactions.
        reached = {one.partition: await self._consumer.position(one) for one in partitions}
        now = time.monotonic()
        if not behind or not reached.items() <= self.next_offsets.items():
            self._heard_at = now
        elif now - self._heard_at > self._stall_seconds:
            raise RequestTimedOutError(f"no record has come for {self._stall_seconds:g} s")
        self.next_offsets |= reached
        if found or now - self._looked_at > LOOK_SECONDS:
            await self._look_at_topic()
        if found:
            await self._check_fingerprints()
        return {one.partition: found.get(one, []) for one in partitions}

    async def ends(self) -> Offsets:
        ends = await self._consumer.end_offsets(self._named(self.next_offsets))
        return {one.partition: end for one, end in ends.items()}

    async def offsets_at(self, time_ms: int) -> Offsets:
        """The offset of each partition's first record with that timestamp or a later one, if it has any."""
        found = await self._consumer.offsets_for_times(dict.fromkeys(self._named(self.next_offsets), time_ms))
        return {one.partition: first.offset for one, first in found.items() if first is not None}

    def seek(self, offsets: Offsets) -> None:
        self.next_offsets |= offsets
        for one in self._named(offsets):
            self._consumer.seek(one, offsets[one.partition])

    async def _connect_and(self, read: Callable[[], Awaitable[None]]) -> None:
        with undocumented_part_of("aiokafka"):  # imported here, so that a change to it stops only readers
            from producers.kafka._metadata import MetadataClient, start_client
        self._consumer = consumer = AIOKafkaConsumer(
            **self._settings,
            enable_auto_commit=False,
            auto_offset_reset="none",
            isolation_level="read_committed",
            fetch_max_wait_ms=_WAIT_MS,
        )
        self._metadata, self._checked_at = MetadataClient(self._cluster), -math.inf
        self.next_offsets = {}
        try:
            await start_client(self._metadata, self._cluster)
            await start_client(consumer, self._cluster)
            await self._look_at_topic()
            await self._check_fingerprints()
            self._has_connected = self._is_connected = True
            self._heard_at = time.monotonic()
            await read()
        finally:
            await self._metadata.close()
            with suppress(asyncio.CancelledError):  # which it raises if a fetch was waiting to be tried again
                await consumer.stop()

    async def _look_at_topic(self) -> None:
        """Check the topic's ID, and start on any new partitions."""
        topic, position = await self._metadata.describe_topic(), self._position
        if topic is None or (topic.id and position.topic_id not in (None, topic.id)):
            raise LostOffsetError(0, position.offsets.get("0", 0), is_topic_missing=topic is None)
        if new := range(len(self.next_offsets), topic.partitions):
            self._consumer.assign(self._named(range(topic.partitions)))  # which forgets every position
            earliest = await self._consumer.beginning_offsets(self._named(new))
            starts = self._choose_starts({one.partition: earliest[one] for one in self._named(new)})
            self.seek({**self.next_offsets, **starts})
        position.topic_id, self._looked_at = topic.id or position.topic_id, time.monotonic()

    async def _check_fingerprints(self) -> None:
        """Only at the start, and after a silence in which the topic could have been replaced."""
        offsets, fingerprints = self._position.offsets, self._position.fingerprints
        is_due = time.monotonic() - self._checked_at > SILENCE_SECONDS
        if is_due and (name := await foreign_partition(self._consumer, offsets, fingerprints)) is not None:
            raise LostOffsetError(int(name), offsets[name])
        self._checked_at = time.monotonic()

    def _named(self, partitions: Iterable[int]) -> list[Any]:
        return [TopicPartition(self._cluster.topic, partition) for partition in partitions]


def _is_outage(error: KafkaError) -> bool:
    """Whether the same request may work later, unlike one with a wrong password or without permission."""
    return error.retriable or isinstance(error, KafkaTimeoutError | KafkaUnavailableError)
