"""Copying a Kafka topic into a table.

Invariant: each commit stores rows together with the topic's offsets after them, under a producer ID that fences
an earlier mirror. So however a run ends, the next one stores each record exactly once.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from producers.kafka._clients import MIRROR_CLIENT_ID, ClusterError, KafkaRequestError, find_topic
from producers.kafka._cluster import Cluster
from producers.kafka._reader import LostOffsetError, TopicPosition, TopicReader
from producers.kafka._rows import KafkaRecords, is_kafka_shaped, row_pieces, with_envelopes
from queue_async.threads import commit_in_thread, off_loop
from queue_tables import Catalog, InvalidRecordError, NotFoundError, Table
from queue_tables.engine import (
    ANY_BUCKET,
    DEFAULT_TIMEOUT_SECONDS,
    CommitDeadline,
    Definition,
    Integers,
    Stager,
    TableWriter,
    maintenance_of,
    store_of,
)

_MARKER_VERSION = 1
_STALL_SECONDS = 60.0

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
    cluster_id, partitions = await find_topic(cluster)
    if not partitions:
        raise NotFoundError(f"Kafka at {cluster.servers} has no topic {cluster.topic!r}.")
    table = await off_loop(_table_or_new_topic, catalog, name, partitions)
    producer_id = f"mirror:{cluster_id}:{cluster.topic}"
    writer = TableWriter(store_of(table), producer_id, uses_journal=True)
    await _committing(writer, partial(_take_over, writer))
    maintenance = maintenance_of(table).in_background()
    try:
        return await _Mirror(cluster, table, writer).run(follow, should_stop)
    except LostOffsetError as error:
        raise ClusterError(
            f"Partition {error.partition} of {cluster.topic!r} has no offset {error.offset} as the mirror knew it: "
            "its records were removed, or the topic was created anew. To copy the topic again from its start, use "
            f"a new table, or delete the producer ID {producer_id!r}."
        ) from None
    finally:
        await off_loop(maintenance.close, DEFAULT_TIMEOUT_SECONDS / 2)


def _table_or_new_topic(catalog: Catalog, name: str, partitions: int) -> Table:
    with suppress(NotFoundError):
        return catalog.table(name)
    return catalog.create_topic(name, partitions, exist_ok=True)


async def _committing(writer: TableWriter, work: Callable[[CommitDeadline], None]) -> None:
    deadline = CommitDeadline(writer.store)
    await commit_in_thread(writer.store, partial(work, deadline), deadline)


def _take_over(writer: TableWriter, deadline: CommitDeadline) -> None:
    """Fence an earlier mirror, unless its position is in a newer version's form."""
    writer.read_marker(_MARKER_VERSION)
    writer.claim(deadline)


def _warn_of(outage: KafkaRequestError) -> None:
    _logger.warning("Kafka says: %s. The mirror waits for the brokers to come back.", outage.reason)


def _checked(stager: Stager, rows: pa.Table) -> pa.Table:
    return pa.concat_tables(stager.check_rows(rows))


class _Mirror:
    """One run's copy of a topic, which makes a commit of each fetch."""

    def __init__(self, cluster: Cluster, table: Table, writer: TableWriter) -> None:
        self._topic, self._table, self._writer, self._count = cluster.topic, table, writer, 0
        self._position = TopicPosition(writer.committed.marker or {})
        self._reader = TopicReader(
            cluster, self._position, self._starts, stall_seconds=_STALL_SECONDS, client_id=MIRROR_CLIENT_ID
        )

    async def run(self, follow: bool, should_stop: Callable[[], bool]) -> int:
        copy = partial(self._copy, follow, should_stop)
        await self._reader.run(copy, follow=follow, should_stop=should_stop, on_outage=_warn_of)
        return self._count

    def _starts(self, earliest: Mapping[int, int]) -> Mapping[int, int]:
        if stored := self._position.offsets:  # a partition that was added since must be there from its start
            return {partition: stored.get(str(partition), 0) for partition in earliest}
        if removed := sum(earliest.values()):
            _logger.warning(
                f"Kafka has removed the first {removed:,} record(s) of {self._topic!r}; the rest is copied."
            )
        return earliest

    async def _copy(self, follow: bool, should_stop: Callable[[], bool]) -> None:
        reader = self._reader
        ends = {} if follow else await reader.ends()
        while not should_stop():
            behind = [partition for partition, end in ends.items() if reader.next_offsets[partition] < end]
            if not behind and not follow:
                return
            records = [record for found in (await reader.fetch(behind)).values() for record in found]
            offsets = {str(partition): offset for partition, offset in reader.next_offsets.items()}
            if offsets != self._position.offsets:
                if len(offsets) > len(self._position.offsets):
                    await off_loop(self._add_buckets, len(offsets))
                await _committing(self._writer, partial(self._commit, records, offsets))
                self._count += len(records)

    def _add_buckets(self, partitions: int) -> None:
        """A table that had a bucket for each partition grows with the topic, or its keys would change buckets."""
        definition = self._writer.stager.definition
        if is_kafka_shaped(definition) and definition.options.buckets == len(self._position.offsets):
            self._table.rescale(partitions, force=True)  # Kafka did not wait for consumers either
            _logger.warning(
                f"{self._topic!r} has {partitions} partitions now, so {definition.name} has as many buckets."
            )

    def _commit(self, records: Sequence[Any], offsets: dict[str, int], deadline: CommitDeadline) -> None:
        """Store the records. If one does not fit, store those before it, and raise."""
        stager, staged = self._writer.stager, None
        try:
            if records:
                sent = KafkaRecords.of(records)
                rows = pa.concat_tables(row_pieces(stager.definition, sent, partial(_checked, stager)))
                rows = rows if is_kafka_shaped(stager.definition) else with_envelopes(rows, sent)
                staged = stager.stage_table(rows, self._buckets(stager.definition, records))
        except InvalidRecordError as error:
            good, bad = records[: error.row or 0], records[error.row or 0]
            left = {str(record.partition): record.offset for record in reversed(records[len(good) :])}
            self._commit(good, offsets | left, deadline)
            where = f"at offset {bad.offset} of partition {bad.partition}"
            raise InvalidRecordError(error.field, f"{where} {error.problem}") from None
        self._position.advance(records, offsets)
        self._writer.append(staged, deadline, marker={"version": _MARKER_VERSION, **self._position.to_json()})

    def _buckets(self, definition: Definition, records: Sequence[Any]) -> Integers | None:
        """With another number of buckets than partitions, keys go by their hash and the rest stay in order."""
        if not definition.has_route_column:
            return None
        buckets: Integers = np.array([record.partition for record in records]) % definition.options.buckets
        if definition.options.buckets == len(self._reader.next_offsets) or not is_kafka_shaped(definition):
            return buckets
        return np.where([record.key is None for record in records], buckets, ANY_BUCKET)
