"""Reading Kafka topics from positions that the caller stores, with no consumer group.

Invariant: fetched records are given out only after the topic has been seen to be the one that the position
belongs to.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from typing import Any, Self, TypeVar

from aiokafka.errors import KafkaError, RequestTimedOutError

from producers.kafka._clients import explained
from producers.kafka._cluster import Cluster
from producers.kafka._errors import KafkaRequestError
from producers.kafka._fetcher import (
    FETCH_BYTES,
    WAIT_SECONDS,
    LostOffsetError,
    SharedFetcher,
    TopicSubscription,
)
from producers.kafka._fingerprints import SILENCE_SECONDS, Fingerprints, contradicts, fingerprints_of
from producers.kafka._model import ConsumedRecord, PartitionRecords
from queue_async.threads import wait_at_most
from queue_tables.engine import undocumented_part_of

T = TypeVar("T")
Offsets = Mapping[int, int]  # by partition

LOOK_SECONDS = 5.0  # how often to look for new partitions while no record comes
LATEST, EARLIEST = -1, -2  # as times to list offsets for
_RETRY_SECONDS = 1.0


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


class ClusterReader:
    """The connections and fetches that any number of `TopicReader`s share, for an `async with` block."""

    def __init__(self, cluster: Cluster, *, stall_seconds: float, client_id: str = "qtab") -> None:
        with undocumented_part_of("aiokafka"):  # imported here, so that a change to it stops only readers
            from producers.kafka._brokers import BrokerClient
        self.cluster, self.stall_seconds = cluster, stall_seconds
        self.brokers = BrokerClient(cluster, client_id, stall_seconds)
        self._has_connected = False

    async def __aenter__(self) -> Self:
        self.fetcher = SharedFetcher(self.brokers, LOOK_SECONDS)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.fetcher.close()
        await self.brokers.close()

    async def topic_names(self) -> list[str]:
        """The topics that the URL names. A pattern leaves out Kafka's own, such as `__consumer_offsets`."""
        cluster = self.cluster
        topics = await self.brokers.topics(None if cluster.is_pattern else [cluster.topic])
        chosen = (name for name, one in topics.items() if not (one.is_internal and cluster.is_pattern))
        return sorted(filter(cluster.matches, chosen))

    async def persist(
        self,
        work: Callable[[], Awaitable[T]],
        *,
        follow: bool = False,
        should_stop: Callable[[], bool] = lambda: False,
        on_outage: Callable[[KafkaRequestError], None] = lambda _: None,
    ) -> T | None:
        """Do work that makes requests. Their errors become KafkaRequestError.

        With `follow`, an outage after the first connection is waited out, and the work is begun again.
        """
        has_told = False
        while True:
            try:
                await self.brokers.connect()
                self._has_connected, started = True, time.monotonic()
                try:
                    return await work()
                finally:
                    has_told &= time.monotonic() - started < LOOK_SECONDS
            except KafkaError as error:
                failure = await explained(self.cluster, error)
            if not (follow and self._has_connected and failure.is_outage):
                raise failure  # outside the handler, as the driver's error may show a password
            if not has_told:
                has_told = True
                on_outage(failure)
            if should_stop():
                return None
            await asyncio.sleep(_RETRY_SECONDS)


class TopicReader:
    """A reader of the committed records in all of a topic's partitions, including those that are added later.

    `choose_starts` is given the earliest offset of each partition that `run` has not read yet, and
    returns the offsets to read them from. `next_offsets` has the next one to give out from each partition.
    """

    def __init__(
        self,
        shared: ClusterReader,
        topic: str,
        position: TopicPosition,
        choose_starts: Callable[[Offsets], Offsets],
    ) -> None:
        self._shared, self._topic, self._position, self._choose_starts = (
            shared,
            topic,
            position,
            choose_starts,
        )
        self._subscription = TopicSubscription(topic, position.topic_id)
        self._heard_at, self._stops_at_ends, self._ready = 0.0, False, set[int]()

    @property
    def next_offsets(self) -> Offsets:
        return self._subscription.offsets

    @property
    def offsets_behind(self) -> int:
        """How far the ends that were last heard of are ahead."""
        ends = self._subscription.ends
        return sum(max(0, ends.get(partition, 0) - offset) for partition, offset in self.next_offsets.items())

    async def run(self, read: Callable[[], Awaitable[None]], **waiting: Any) -> None:
        """Call `read`, which uses the methods below. Raises LostOffsetError or KafkaRequestError.

        `waiting` is as for `ClusterReader.persist`. After an outage `read` starts from the position again, so what
        was fetched and not yet used is fetched again.
        """

        async def subscribe_and_read() -> None:
            fetcher = self._shared.fetcher
            self._subscription = subscription = TopicSubscription(self._topic, self._position.topic_id)
            fetcher.subscriptions.add(subscription)
            try:
                await fetcher.look_at([subscription])
                await self._catch_up_with_topic()
                await self._check_position()
                await read()
            finally:
                fetcher.subscriptions.remove(subscription)
                subscription.fetched.clear()
                fetcher.wake()

        await self._shared.persist(subscribe_and_read, **waiting)

    async def wait(self, behind: Collection[int] = (), seconds: float = WAIT_SECONDS) -> bool:
        """Whether there is something to `take` from the partitions that are known to be `behind`, or from any."""
        subscription, stall_seconds = self._subscription, self._shared.stall_seconds
        self._stops_at_ends = bool(behind)
        if (wanted := set(behind or subscription.offsets)) != subscription.wanted:
            subscription.wanted = wanted
            self._shared.fetcher.wake()
        if not subscription.error and wanted.isdisjoint(subscription.fetched):
            subscription.changed.clear()
            await wait_at_most(subscription.changed.wait(), seconds)
        await self._catch_up_with_topic()
        silent_seconds = time.monotonic() - self._heard_at
        if wanted.isdisjoint(subscription.fetched):
            if behind and silent_seconds > stall_seconds:
                raise RequestTimedOutError(f"no record has come for {stall_seconds:g} s")
            if not behind and subscription.topic_id:
                self._heard_at = time.monotonic()
            return False
        if subscription.may_have_changed or (not subscription.topic_id and silent_seconds > SILENCE_SECONDS):
            await self._check_position()
        self._heard_at, self._ready = time.monotonic(), wanted & subscription.fetched.keys()
        return True

    def take(self, max_records: float = math.inf) -> dict[int, PartitionRecords]:
        """Decode some of what `wait` has found. Offsets also pass aborted records and markers."""
        subscription, taken, room_bytes = self._subscription, {}, 2 * FETCH_BYTES
        for partition in [one for one in subscription.fetched if one in self._ready]:
            fetched = subscription.fetched[partition]
            taken[partition] = found = fetched.decode(room_bytes, max_records)
            subscription.offsets[partition] = found.next_offset
            if not fetched:
                del subscription.fetched[partition]
                if self._stops_at_ends and found.next_offset >= fetched.stable_end:
                    subscription.wanted.discard(partition)
            if (room_bytes := room_bytes - found.size_bytes) <= 0:
                break
        self._shared.fetcher.wake()
        return taken

    async def fetch(
        self, behind: Collection[int] = (), max_records: float = math.inf
    ) -> dict[int, list[ConsumedRecord]]:
        """`wait` and `take`, for a caller who wants an object for each record."""
        taken = self.take(max_records) if await self.wait(behind) else {}
        return {one: taken[one].each(one) if one in taken else [] for one in behind or self.next_offsets}

    async def ends(self) -> Offsets:
        ends = await self._offsets(LATEST)
        self._subscription.ends |= ends
        return ends

    async def offsets_at(self, time_ms: int) -> Offsets:
        """The offset of each partition's first record with that timestamp or a later one, if it has any."""
        return {one: offset for one, offset in (await self._offsets(time_ms)).items() if offset >= 0}

    def seek(self, offsets: Offsets) -> None:
        self._subscription.offsets |= offsets
        for partition in offsets:
            self._subscription.fetched.pop(partition, None)
        self._shared.fetcher.wake()

    async def _offsets(self, time_ms: int) -> dict[int, int]:
        return await self._shared.brokers.offsets(self._topic, list(self.next_offsets), time_ms)

    async def _catch_up_with_topic(self) -> None:
        """Raise what the fetcher has met, and start on any new partitions."""
        subscription = self._subscription
        if isinstance(error := subscription.error, LostOffsetError) and not subscription.offsets:
            offset = self._position.offsets.get("0", 0)
            raise LostOffsetError(0, offset, is_topic_missing=error.is_topic_missing)
        if error:
            raise error
        if new := range(len(subscription.offsets), len(subscription.leaders)):
            self.seek(self._choose_starts(await self._shared.brokers.offsets(self._topic, new, EARLIEST)))
        self._position.topic_id = subscription.topic_id

    async def _check_position(self) -> None:
        """Raise unless the topic has the stored offsets, and the same records before them."""
        subscription, position = self._subscription, self._position
        subscription.may_have_changed = False
        ends = await self.ends() if position.offsets else {}
        for name, offset in position.offsets.items():
            if offset > ends.get(int(name), -1):
                raise LostOffsetError(int(name), offset)
        for name, stored in position.fingerprints.items():
            key = self._topic, int(name)
            found = (await self._shared.brokers.fetch(subscription.leaders[key[1]], {key: stored[0]}, 1))[key]
            if isinstance(found, KafkaError):  # the record is gone, or its leader has moved
                subscription.may_have_changed |= found.retriable
            elif (records := found.decode(math.inf, 1).each(key[1])) and contradicts(records[0], stored):
                raise LostOffsetError(key[1], position.offsets[name])
        self._heard_at = time.monotonic()
