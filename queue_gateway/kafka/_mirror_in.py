"""Copying a Kafka topic into a table.

Invariant: each commit stores rows together with the topic's offsets after them, under a producer ID that fences
an earlier mirror. So however a run ends, the next one stores each record exactly once.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError, OffsetOutOfRangeError

from producers.kafka._cluster import Cluster
from producers.kafka._fingerprints import TopicCheck, landmarks_of
from producers.kafka._metadata import describe_topic, is_outage, metadata_client
from queue_async.threads import off_loop, result_within
from queue_gateway.kafka._batches import Records
from queue_gateway.kafka._cluster import ClusterError, cluster_id, connected, partition_count
from queue_gateway.kafka._rows import is_kafka_shaped, to_rows
from queue_tables import Catalog, InvalidRecordError, NotFoundError, Table
from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.core.write.routing import ANY_BUCKET, Integers
from queue_tables.core.write.staging import Staged, Stager
from queue_tables.core.write.writer import Writer
from queue_tables.engine import (
    DEFAULT_TIMEOUT_SECONDS,
    Definition,
    maintenance_of,
    store_of,
)

_MARKER_VERSION = 1
_POLL_MS = 250
_NEW_PARTITIONS_SECONDS = 30.0
_SILENCE_SECONDS = 60.0
_RETRY_SECONDS = 1.0

_logger = logging.getLogger("queue_tables")


async def mirror_from_kafka(
    cluster: Cluster,
    catalog: Catalog,
    name: str,
    *,
    follow: bool = False,
    should_stop: Callable[[], bool] = lambda: False,
) -> int:
    """Copy what the topic has, or with `follow` go on until `should_stop`. Returns the number of records.

    A missing table is created as a Kafka-shaped topic with a bucket for each partition.
    """
    topic = cluster.topic
    settings = {"enable_auto_commit": False, "auto_offset_reset": "none", "isolation_level": "read_committed"}
    async with connected(cluster, AIOKafkaAdminClient) as admin:
        if not (partitions := await partition_count(admin, topic)):
            raise NotFoundError(f"Kafka at {cluster.servers} has no topic {topic!r}.")
        table = await off_loop(_table_or_new_topic, catalog, name, partitions)
        writer = Writer(store_of(table), f"mirror:{await cluster_id(cluster, admin)}:{topic}")
        await _committing(writer, partial(_take_over, writer))
        maintenance = maintenance_of(table).in_background()
        try:
            async with (
                connected(cluster, AIOKafkaConsumer, **settings) as consumer,
                metadata_client(cluster) as metadata,
            ):
                copy = _Copy(writer, consumer, metadata, topic)
                await copy.assign(partitions)
                await copy.check_topic()
                await (copy.follow(should_stop) if follow else copy.catch_up(should_stop))
                return copy.count
        finally:
            await off_loop(maintenance.close, DEFAULT_TIMEOUT_SECONDS / 2)


def _table_or_new_topic(catalog: Catalog, name: str, partitions: int) -> Table:
    with suppress(NotFoundError):
        return catalog.table(name)
    return catalog.create_topic(name, partitions, exist_ok=True)


async def _committing(writer: Writer, work: Callable[[CommitDeadline], Any]) -> None:
    deadline = CommitDeadline(writer.store)
    await result_within(
        writer.store.runtime.submit(partial(work, deadline)), deadline.seconds, deadline.abandon
    )


def _take_over(writer: Writer, deadline: CommitDeadline) -> None:
    """A mirror whose position cannot be read is not fenced either."""
    writer.store.latest()[1].marker_of(writer.name or "", _MARKER_VERSION)
    writer.claim(deadline)


def _conformed(stager: Stager, rows: pa.Table) -> pa.Table:
    return pa.concat_tables(stager.conform(rows))


class _Copy:
    def __init__(self, writer: Writer, consumer: Any, metadata: Any, topic: str) -> None:
        self._writer, self._consumer, self._metadata, self._topic = writer, consumer, metadata, topic
        self._topic_id: str | None = (writer.mark.marker or {}).get("topic_id")
        self._partitions: list[Any] = []
        self._check = TopicCheck(consumer)
        self.count = 0

    async def assign(self, count: int) -> None:
        self._partitions = [TopicPartition(self._topic, index) for index in range(count)]
        self._consumer.assign(self._partitions)
        starts, stored = await self._consumer.beginning_offsets(self._partitions), self._stored()
        for one in self._partitions:
            # A partition that was added since the last commit must be there from its start.
            self._consumer.seek(one, stored.get(str(one.partition), 0 if stored else starts[one]))
        if not stored and (removed := sum(starts.values())):
            _logger.warning(
                f"Kafka has removed the first {removed:,} record(s) of {self._topic!r}; the rest is copied."
            )

    async def check_topic(self) -> int:
        """Raises unless it is the topic that the offsets belong to. Returns its number of partitions."""
        topic, offsets = await describe_topic(self._metadata, self._topic), self._stored()
        if topic is None or (topic.id and self._topic_id not in (None, topic.id)):
            raise self._gone({self._partitions[0]: offsets.get("0", 0)})
        if (name := await self._check.foreign_partition(offsets, self._stored("landmarks"))) is not None:
            raise self._gone({TopicPartition(self._topic, int(name)): offsets[name]})
        self._topic_id = topic.id or self._topic_id
        return topic.partitions

    async def catch_up(self, should_stop: Callable[[], bool]) -> None:
        ends, heard_at = await self._consumer.end_offsets(self._partitions), time.monotonic()
        while not should_stop():
            positions = {one: await self._consumer.position(one) for one in ends}
            if all(positions[one] >= end for one, end in ends.items()):
                return
            if await self._step():
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > _SILENCE_SECONDS:
                raise ClusterError(
                    f"Kafka has sent nothing for {_SILENCE_SECONDS:g} s. Run the mirror again."
                )

    async def follow(self, should_stop: Callable[[], bool]) -> None:
        counted_at, was_cut_off = time.monotonic(), False
        while not should_stop():
            try:
                if was_cut_off or time.monotonic() - counted_at > _NEW_PARTITIONS_SECONDS:
                    count = await self.check_topic()
                    if was_cut_off or count > len(self._partitions):
                        await self.assign(count)  # which goes back to what was fetched, but not stored
                    counted_at, was_cut_off = time.monotonic(), False
                await self._step()
            except KafkaError as error:
                if not is_outage(error):
                    raise
                was_cut_off = True
                await asyncio.sleep(_RETRY_SECONDS)

    async def _step(self) -> bool:
        try:
            fetched = await self._consumer.getmany(timeout_ms=_POLL_MS)
        except OffsetOutOfRangeError as error:
            raise self._gone(error.args[0]) from None
        records = [record for in_partition in fetched.values() for record in in_partition]
        if records:
            await self.check_topic()
        # These also pass what a consumer never sees, such as the markers of transactions.
        offsets = {str(one.partition): await self._consumer.position(one) for one in self._partitions}
        if offsets == self._stored():
            return False
        await _committing(self._writer, partial(self._commit, records, offsets))
        self.count += len(records)
        return True

    def _commit(self, records: Sequence[Any], offsets: Mapping[str, int], deadline: CommitDeadline) -> None:
        stager, staged = self._writer.follow_schema(), Staged()
        try:
            if records:
                conform = partial(_conformed, stager)
                rows = to_rows(stager.definition, Records.of(records), conform)
                stager.add(staged, rows, self._buckets(stager.definition, records))
        except InvalidRecordError as error:
            good, bad = records[: error.row or 0], records[error.row or 0]
            passed = {str(record.partition): record.offset + 1 for record in good}
            self._commit(good, {**self._stored(), **passed}, deadline)
            where = f"at offset {bad.offset} of partition {bad.partition}"
            raise InvalidRecordError(error.field, f"{where} {error.problem}") from None
        landmarks = self._stored("landmarks") | landmarks_of(records)
        marker = {
            "version": _MARKER_VERSION,
            "offsets": offsets,
            "landmarks": landmarks,
            "topic_id": self._topic_id,
        }
        self._writer.commit(staged, deadline, prepare=lambda _: marker)

    def _buckets(self, definition: Definition, records: Sequence[Any]) -> Integers | None:
        """With another number of buckets than partitions, keys go by their hash and the rest stay in order."""
        if not definition.has_route_column:
            return None
        buckets: Integers = np.array([record.partition for record in records]) % definition.options.buckets
        if definition.options.buckets == len(self._partitions) or not is_kafka_shaped(definition):
            return buckets
        return np.where([record.key is None for record in records], buckets, ANY_BUCKET)

    def _stored(self, part: str = "offsets") -> dict[str, Any]:
        return dict((self._writer.mark.marker or {}).get(part, {}))

    def _gone(self, offsets: Mapping[Any, int]) -> ClusterError:
        one, offset = next(iter(offsets.items()))
        return ClusterError(
            f"Partition {one.partition} of {self._topic!r} has no offset {offset} as the mirror knew it: its "
            "records were removed, or the topic was created anew. To copy the topic again from its start, use "
            f"a new table, or delete the producer ID {self._writer.name!r}."
        )
