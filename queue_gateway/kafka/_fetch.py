"""Fetch, with long polling, and ListOffsets.

Each cached batch is encoded once, so every consumer of those offsets gets the same bytes.
"""

import asyncio
from bisect import bisect_right
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter

from kio.schema.errors import ErrorCode

from producers.kafka import YEAR_10000_MS, is_kafka_shaped, to_records
from queue_async.threads import off_loop, wait_at_most
from queue_gateway._feed import CachedBatch, Feed
from queue_gateway._tables import ServedTables
from queue_gateway.kafka._batches import encode_gap
from queue_gateway.kafka._errors import RefusalError, failure, outcome
from queue_gateway.kafka._names import table_name
from queue_gateway.kafka._partitions import readable_bucket
from queue_gateway.kafka._record_codec import Encoded, encode_batches
from queue_gateway.kafka._session import Session
from queue_gateway.kafka._wire import Message, naming
from queue_tables import QueueTablesError
from queue_tables.engine import Head

MAX_FETCH_BYTES = 32 * 2**20
MAX_WAIT_SECONDS = 30.0
_ENCODED_IN_THREAD_ABOVE_BYTES = 16_384
# What ListOffsets takes in place of a time, and the first version that takes each. Nothing here is tiered.
_LATEST, _EARLIEST, _HIGHEST_TIME, _EARLIEST_LOCAL, _LATEST_TIERED, _EARLIEST_NOT_TIERED = range(-1, -7, -1)
_FIRST_VERSIONS = {
    _LATEST: 0,
    _EARLIEST: 0,
    _HIGHEST_TIME: 7,
    _EARLIEST_LOCAL: 8,
    _LATEST_TIERED: 9,
    _EARLIEST_NOT_TIERED: 11,
}


@dataclass
class _PartitionFetch:
    """One partition of a fetch request, and what has been gathered for it."""

    index: int
    offset: int  # after what has been gathered
    room_bytes: int
    batches: list[bytes] = field(default_factory=list)
    fields: Message = field(default_factory=lambda: {"high_watermark": -1})

    def response(self) -> Message:
        return {"partition_index": self.index, "records": b"".join(self.batches), **self.fields}


@dataclass
class _TopicFetch:
    """One topic of a fetch request."""

    named: Message  # by its name or its ID
    partitions: list[_PartitionFetch]
    feed: Feed | None = None
    commit_number: int = 0  # of the head that has been read

    @classmethod
    def of(cls, topic: Message) -> "_TopicFetch":
        asked = itemgetter("partition", "fetch_offset", "partition_max_bytes")
        return cls(naming(topic), [_PartitionFetch(*asked(part)) for part in topic["partitions"]])


async def fetch(tables: ServedTables, session: Session, request: Message) -> Message:
    """Answer a Fetch. There are no fetch sessions, as the protocol allows: each request names all partitions."""
    if request.get("session_epoch", -1) > 0:
        return {"error_code": ErrorCode.fetch_session_id_not_found}
    return await _Fetch(tables, session, request).response()


class _Fetch:
    """A fetch request, which gathers records until it has enough or its time is up."""

    def __init__(self, tables: ServedTables, session: Session, request: Message) -> None:
        self._tables, self._share, self._fetched = tables, session.response, session.fetched
        self._topic_ids, self._loop = session.topic_ids, asyncio.get_running_loop()
        self._until = self._loop.time() + min(request["max_wait"] / 1000, MAX_WAIT_SECONDS)
        self._min_bytes, self._max_bytes = request["min_bytes"], min(request["max_bytes"], MAX_FETCH_BYTES)
        self._size_bytes, self._is_due = 0, False
        self._lacking_bytes = 0  # the size of a batch for which the server had no memory
        self._topics = [_TopicFetch.of(topic) for topic in request["topics"]]

    async def response(self) -> Message:
        while True:
            for topic in self._topics:
                await self._gather(topic)
            seconds = self._until - self._loop.time()
            if self._lacking_bytes and not self._size_bytes and seconds > 0:
                size_bytes, self._lacking_bytes = self._lacking_bytes, 0
                await wait_at_most(self._share.take(size_bytes), seconds)
            elif self._is_due or self._size_bytes >= self._min_bytes or seconds <= 0:
                break
            else:
                await self._next_commit(seconds)
        return {
            "responses": [
                {**topic.named, "partitions": [part.response() for part in topic.partitions]}
                for topic in self._topics
            ]
        }

    async def _next_commit(self, seconds: float) -> None:
        waits = [self._wait_for(topic, seconds) for topic in self._topics] or [asyncio.sleep(seconds)]
        if len(waits) == 1:  # the usual case, which a task would delay
            await waits[0]
            return
        tasks = list(map(asyncio.create_task, waits))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*done)  # which raises their errors
        finally:
            for task in tasks:
                task.cancel()

    async def _wait_for(self, topic: _TopicFetch, seconds: float) -> None:
        try:
            await (topic.feed.after(topic.commit_number, seconds) if topic.feed else asyncio.sleep(seconds))
        except QueueTablesError:
            self._is_due = True  # the next request meets the same error, with the partitions that it concerns

    async def _gather(self, topic: _TopicFetch) -> None:
        try:
            name = await self._topic_ids.table_of(topic.named)
            if topic.feed is None:
                feed, head = await self._tables.latest(name)
            elif (feed := await self._tables.feed(name)) is topic.feed:
                head = await feed.after(topic.commit_number, 0)
            else:  # opened again, perhaps with another history than that of what has been gathered
                self._is_due = True
                return
        except QueueTablesError as error:
            self._fail(topic.partitions, error)
            return
        topic.feed, topic.commit_number = feed, head.commit_number
        for part in topic.partitions:
            try:
                await self._gather_partition(feed, head, part)
            except QueueTablesError as error:
                self._fail([part], error)

    async def _gather_partition(self, feed: Feed, head: Head, part: _PartitionFetch) -> None:
        bucket_id = readable_bucket(feed.store, part.index)
        await self._fetched.check(feed, bucket_id, part.offset)
        start, end = head.range_of(bucket_id)
        if not part.batches and not start <= part.offset <= end:
            raise RefusalError(ErrorCode.offset_out_of_range)
        has_room = self._size_bytes < self._max_bytes or not self._size_bytes
        while part.offset < end and has_room:
            # A client may stand anywhere in what a rollback took back, and an error would reset its offset.
            if gap := head.gap_at(bucket_id, part.offset):
                batches = [encode_gap(part.offset, gap.end)]
            else:
                cached = await feed.read(head, bucket_id, part.offset)
                batches = await _encoded(feed, cached)
                batches = batches[bisect_right(batches, part.offset, key=attrgetter("end")) :]
                batches = batches or [encode_gap(part.offset, cached.batch.next_offset)]
            has_room = all(self._take(part, batch) for batch in batches)
        await self._fetched.note(feed, head, bucket_id, part.offset)
        self._is_due = self._is_due or part.offset < end
        end = max(end, part.offset)
        part.fields = {"high_watermark": end, "last_stable_offset": end, "log_start_offset": start}

    def _take(self, part: _PartitionFetch, batch: Encoded) -> bool:
        """Add a batch if it fits the limits. The first may exceed them, or its consumer would be stuck."""
        size_bytes = len(batch.data)
        if part.batches and size_bytes > part.room_bytes:
            return False
        if self._size_bytes and self._size_bytes + size_bytes > self._max_bytes:
            return False
        if not self._share.try_to_hold(self._size_bytes + size_bytes):
            self._lacking_bytes = self._lacking_bytes or size_bytes
            return False
        part.batches.append(batch.data)
        part.offset, part.room_bytes = batch.end, part.room_bytes - size_bytes
        self._size_bytes += size_bytes
        return True

    def _fail(self, parts: list[_PartitionFetch], error: QueueTablesError) -> None:
        self._is_due = True
        for part in parts:
            if not part.batches:  # otherwise those go first
                part.fields = {"high_watermark": -1, **failure(error)}


async def _encoded(feed: Feed, cached: CachedBatch) -> list[Encoded]:
    batch = cached.batch

    def encode() -> list[Encoded]:
        return list(encode_batches(batch.row_offsets(), to_records(feed.reader, cached.definition, batch)))

    if "kafka" not in cached.encoded and len(batch.rows):
        is_quick = is_kafka_shaped(cached.definition) and batch.held_bytes <= _ENCODED_IN_THREAD_ABOVE_BYTES
        cached.encoded["kafka"] = encode() if is_quick else await off_loop(encode)
    batches: list[Encoded] = cached.encoded.get("kafka", [])
    return batches


async def list_offsets(tables: ServedTables, session: Session, request: Message) -> Message:
    async def answer(topic: str, part: Message) -> Message:
        found = await outcome(_offset_at(tables, topic, part, session.version))
        return {"partition_index": part["partition_index"], **found}

    topics = []
    for topic in request["topics"]:
        partitions = [await answer(topic["name"], part) for part in topic["partitions"]]
        topics.append({"name": topic["name"], "partitions": partitions})
    return {"topics": topics}


async def _offset_at(tables: ServedTables, topic: str, part: Message, version: int) -> Message:
    feed, head = await tables.latest(table_name(topic))
    reader, time_ms = feed.reader, part["timestamp"]
    bucket_id = readable_bucket(feed.store, part["partition_index"])
    if time_ms < 0 and version < _FIRST_VERSIONS.get(time_ms, version + 1):
        raise RefusalError(ErrorCode.unsupported_version)
    if time_ms == _LATEST:
        return {"offset": head.range_of(bucket_id).end}
    if time_ms in (_EARLIEST, _EARLIEST_LOCAL):
        return {"offset": (await off_loop(reader.earliest_offsets)).get(bucket_id, 0)}
    if time_ms == _HIGHEST_TIME:
        found = await off_loop(reader.highest_stamped, bucket_id)
    elif 0 <= time_ms < YEAR_10000_MS:
        found = await off_loop(reader.first_stamped_since, bucket_id, time_ms)
    else:
        return {}
    return {} if found is None else {"offset": found.offset, "timestamp": found.time_ms}
