"""Fetching for any number of topics, with one request at a time to each broker.

Invariant: fetched bytes reach a subscription only after its topic has been seen to have the same ID. No more is
fetched while `FETCH_BYTES` wait to be taken, however many topics there are.
"""

import asyncio
import time
from collections.abc import Collection
from typing import TYPE_CHECKING

from aiokafka.errors import KafkaError, OffsetOutOfRangeError

from producers.kafka._errors import ClusterError
from queue_async.threads import wait_at_most

if TYPE_CHECKING:
    from producers.kafka._brokers import BrokerClient
    from producers.kafka._fetched import FetchedBytes

FETCH_BYTES = 8 * 2**20
WAIT_SECONDS = 0.2
_RETRY_SECONDS = 0.5


class LostOffsetError(ClusterError):
    """A stored offset that the topic does not have: its records were removed, or the topic was replaced."""

    def __init__(self, partition: int, offset: int, *, is_topic_missing: bool = False) -> None:
        self.partition, self.offset, self.is_topic_missing = partition, offset, is_topic_missing
        super().__init__(f"Partition {partition} has no offset {offset}.")


class TopicSubscription:
    """What one topic's reader wants from the fetcher, and what has come for it."""

    def __init__(self, topic: str, topic_id: str | None) -> None:
        self.topic, self.topic_id = topic, topic_id
        self.leaders: list[int] = []
        self.wanted: set[int] = set()  # partitions
        self.offsets: dict[int, int] = {}  # the next to give out
        self.ends: dict[int, int] = {}  # as last heard
        self.fetched: dict[int, FetchedBytes] = {}
        self.served_at: dict[int, float] = {}
        self.may_have_changed = True  # a broker that was away may have come back with other records
        self.error: Exception | None = None
        self.changed = asyncio.Event()

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.changed.set()


class SharedFetcher:
    """A task for each broker, which fetches the partitions that it leads, and one that watches the topics."""

    def __init__(self, brokers: "BrokerClient", look_seconds: float) -> None:
        self._brokers, self._look_seconds = brokers, look_seconds
        self.subscriptions: set[TopicSubscription] = set()
        self._wakers: dict[int, asyncio.Event] = {}  # by broker
        self._tasks = [asyncio.create_task(self._keep_looking())]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    def wake(self) -> None:
        """Call it when a subscription wants something else, or has taken what came."""
        for waker in self._wakers.values():
            waker.set()

    async def look_at(self, subscriptions: Collection[TopicSubscription]) -> None:
        """Check the topics' IDs, and learn their partitions and leaders."""
        topics = await self._brokers.topics({one.topic for one in subscriptions})
        for one in subscriptions:
            found = topics.get(one.topic)
            if found is None or (found.id and one.topic_id not in (None, found.id)):
                one.fail(LostOffsetError(0, one.offsets.get(0, 0), is_topic_missing=found is None))
            elif found.error:
                one.fail(found.error)
            elif found.leaders != one.leaders and len(found.leaders) >= len(one.leaders):
                one.topic_id, one.leaders, one.may_have_changed = (
                    found.id or one.topic_id,
                    found.leaders,
                    True,
                )
                for node in set(found.leaders) - self._wakers.keys() - {-1}:
                    self._wakers[node] = asyncio.Event()
                    self._tasks.append(asyncio.create_task(self._keep_fetching(node)))
                one.changed.set()
                self.wake()

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(self._look_seconds)
            await self._look_or_fail(list(self.subscriptions))

    async def _look_or_fail(self, subscriptions: Collection[TopicSubscription]) -> None:
        try:
            if subscriptions:
                await self.look_at(subscriptions)
        except Exception as error:  # noqa: BLE001 - the readers raise it
            for one in subscriptions:
                one.fail(error)

    async def _keep_fetching(self, node: int) -> None:
        waker = self._wakers[node]
        while True:
            waker.clear()
            wanted = [(one, part) for one in self.subscriptions if not one.error for part in one.wanted]
            held_bytes = sum(one.fetched[part].size_bytes for one, part in wanted if part in one.fetched)
            led = [(one, part) for one, part in wanted if one.leaders[part] == node]
            if (
                not (empty := [pair for pair in led if pair[1] not in pair[0].fetched])
                or held_bytes >= FETCH_BYTES
            ):
                await waker.wait()
                continue
            # The broker must not wait for quiet partitions while a busy one is about to need more.
            is_busy, max_bytes = len(empty) < len(led), max(2**20, FETCH_BYTES // len(self._wakers))
            try:
                size_bytes = await self._fetch(node, empty, max_bytes, 0 if is_busy else WAIT_SECONDS)
            except Exception as error:  # noqa: BLE001 - the readers raise it
                await self._recover({one for one, _ in empty}, error)
                continue
            if (is_busy or size_bytes) and size_bytes < max_bytes // 2:
                await wait_at_most(waker.wait(), WAIT_SECONDS)

    async def _fetch(
        self, node: int, partitions: list[tuple[TopicSubscription, int]], max_bytes: int, wait_seconds: float
    ) -> int:
        partitions.sort(key=lambda pair: pair[0].served_at.get(pair[1], 0.0))
        askers = {(one.topic, partition): one for one, partition in partitions}
        offsets = {key: one.offsets[key[1]] for key, one in askers.items()}
        found = await self._brokers.fetch(node, offsets, max_bytes, int(wait_seconds * 1000))
        if concerned := {askers[key] for key, result in found.items() if result}:
            await self._look_or_fail(concerned)
        size_bytes, has_failed, now = 0, False, time.monotonic()
        for key, result in found.items():
            one, partition = askers[key], key[1]
            if one.offsets[partition] != offsets[key] or one.error:  # its reader has moved meanwhile
                continue
            if isinstance(result, OffsetOutOfRangeError):
                one.fail(LostOffsetError(partition, offsets[key]))
            elif isinstance(result, KafkaError):
                has_failed = one.may_have_changed = True
                if not result.retriable:
                    one.fail(result)
            else:
                one.ends[partition] = result.stable_end
                if result:
                    one.fetched[partition], one.served_at[partition] = result, now
                    size_bytes += result.size_bytes
                    one.changed.set()
        if has_failed and not size_bytes:
            await asyncio.sleep(_RETRY_SECONDS)
        return size_bytes

    async def _recover(self, subscriptions: set[TopicSubscription], error: Exception) -> None:
        """The loss of one broker is no failure, as another may lead its partitions soon."""
        for one in subscriptions:
            one.may_have_changed = True
            if not (isinstance(error, KafkaError) and error.retriable):
                one.fail(error)
        await self._look_or_fail(subscriptions)
        await asyncio.sleep(_RETRY_SECONDS)
