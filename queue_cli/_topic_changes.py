"""Change events from one of our own topics.

Invariant: the offsets are stored with the rows. The consumer ID only keeps unread events from being removed.
"""

import asyncio
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
import pyarrow as pa

from consumers import Batch, Consumer
from producers.cdc import ChangeWriter
from producers.cdc.topics import Offsets, TopicApplier, TopicRecord
from queue_cli._output import tell_note
from queue_tables import InvalidArgumentError, Table
from queue_tables.engine import KAFKA_SCHEMA, TableReader, json_text, store_of

_WAIT_SECONDS = 0.2
_RECORDS_PER_POLL = 50_000


class _EventRecord(msgspec.Struct, gc=False):
    """A row of the topic, in the form of a Kafka record."""

    partition: int
    offset: int
    timestamp: int
    key: Any
    value: Any
    headers: Any


class OwnTopicApplier(TopicApplier):
    """The loop from one of our topics to a `ChangeWriter`."""

    def __init__(self, topic: Table, writer: ChangeWriter, *, allow_missing_start: bool) -> None:
        if topic.primary_key or topic.partition_by:
            raise InvalidArgumentError(
                f"Table {topic.name} has a primary key or partitions, so it does not keep events in order. "
                "Use a topic made with `qtab create --topic`."
            )
        super().__init__(writer, topic.name, "bucket", allow_missing_start=allow_missing_start)
        self._topic, self._identity, self._has_stored = topic, topic.options.get("queue.table-id"), False
        stored = writer.position if isinstance(writer.position, dict) else {}
        self._stored = stored.get("offsets", {}) if stored.get("topic") == self._identity else {}
        if _has_kafka_columns(topic.schema):
            self._allow_rereading()
        self._may_be_unordered = not self._stored and TableReader(store_of(topic)).was_rescaled()

    async def run(self, consumer_id: str, *, follow: bool, should_stop: Callable[[], bool]) -> None:
        ends = await self._ends()  # before the consumer ID is made, as this may refuse the topic
        async with Consumer(self._topic, consumer_id, auto_commit=False, pin="rows") as self._consumer:
            await self._consumer.seek(to="earliest")
            await self._seek(self._merge.fetched)
            await self._apply(ends, follow, should_stop)
            await self._end_round()

    async def _ends(self) -> Offsets:
        buckets = (await asyncio.to_thread(self._topic.offsets)).to_pylist()
        for one in buckets:
            self._start_if_new(one["bucket"], one["start_offset"])
        for bucket in range(self._topic.buckets):  # those that have had no row are not listed
            self._start_if_new(bucket, 0)
        return {one["bucket"]: one["end_offset"] for one in buckets}

    def _start_if_new(self, bucket: int, earliest: int) -> None:
        if bucket not in self._merge.fetched:
            self._start(bucket, earliest, self._stored.get(str(bucket)))

    async def _fetch(self, partitions: Sequence[int]) -> bool:
        consumer, merge = self._consumer, self._merge
        if partitions:
            consumer.pause()
        consumer.resume(*partitions)
        batch = await consumer.poll(_WAIT_SECONDS, _RECORDS_PER_POLL)
        found = _records_by_bucket(batch) if batch else {}
        for bucket, records in found.items():
            self._start_if_new(bucket, records[0].offset)
            if self._may_be_unordered and not records[0].timestamp:
                self._may_be_unordered = False
                tell_note(
                    f"Topic {self._topic.name} has been rescaled, and its records have no timestamp to order a "
                    "key's events from before and after. Rows may end up stale: have the source send a snapshot."
                )
        for bucket in merge.fetched.keys() & consumer.assignment:  # the position also moves past a rollback
            merge.add(bucket, found.get(bucket, ()), consumer.position(bucket) or 0)
        return bool(found)

    async def _offsets_at(self, time_ms: int) -> Offsets:
        start, offsets = datetime.fromtimestamp(time_ms / 1000, UTC), dict[int, int]()
        async with Consumer(self._topic, columns=["timestamp"], follow=False) as consumer:
            async for record in consumer:
                if record.offset is not None and (record.value["timestamp"] or start) >= start:
                    offsets.setdefault(record.bucket, record.offset)
        return offsets

    async def _seek(self, offsets: Offsets) -> None:
        for bucket, offset in offsets.items():
            await self._consumer.seek(bucket, offset)

    async def _store(self, added: Sequence[TopicRecord], *, is_idle: bool) -> None:
        if added:
            position = {"topic": self._identity, "offsets": self._merge.offsets}
            await asyncio.to_thread(self._writer.commit, position)
            self._has_stored = True

    async def _end_round(self) -> None:
        """Commit the consumer ID at the stored offsets. What was fetched beyond them is fetched again."""
        if self._has_stored:
            self._has_stored = False
            await self._seek(self._merge.drop_waiting())
            await self._consumer.commit()


def _has_kafka_columns(schema: pa.Schema) -> bool:
    columns = {field.name: field.type for field in schema}
    return all(columns.get(field.name) == field.type for field in KAFKA_SCHEMA)


def _pairs(headers: list[dict[str, Any] | None] | None) -> tuple[Any, ...]:
    return tuple((one["key"], one["value"]) for one in headers if one) if headers else ()


def _records_by_bucket(batch: Batch) -> dict[int, list[_EventRecord]]:
    """A row holds an event in its `value`, or is one."""
    rows = batch.to_arrow(offsets=True)
    buckets, offsets = rows["_bucket"].to_pylist(), rows["_offset"].to_pylist()
    rows = rows.drop_columns(["_bucket", "_offset"])
    columns = rows.column_names
    values = (
        rows["value"].to_pylist()
        if "value" in columns
        else map(json_text.to_json, json_text.plain_rows(rows))
    )
    keys = rows["key"].to_pylist() if "key" in columns else [None] * len(rows)
    times = [0] * len(rows)
    headers: list[Any] = [()] * len(rows)
    if _has_kafka_columns(rows.schema):
        milliseconds = rows["timestamp"].cast(pa.timestamp("ms", "UTC"), safe=False).cast(pa.int64())
        times = milliseconds.fill_null(0).to_pylist()
        headers = list(map(_pairs, rows["headers"].to_pylist()))
    found: dict[int, list[_EventRecord]] = {}
    for record in map(_EventRecord, buckets, offsets, times, keys, values, headers):
        found.setdefault(record.partition, []).append(record)
    return found
