"""Storing a topic's records in its table. Everything here blocks.

Invariant: each commit stores rows together with the topic's offsets after them, under a producer ID that fences
an earlier mirror. So however a run ends, the next one stores each record exactly once. A mirror that keeps offsets
commits only while each bucket ends where its last commit left it.
"""

import logging
from collections.abc import Mapping
from copy import copy
from functools import partial
from itertools import compress

import numpy as np
import pyarrow as pa

from producers.kafka import (
    ClusterError,
    ConsumedRecord,
    KafkaRecords,
    PartitionRecords,
    TopicPosition,
    is_kafka_shaped,
    row_pieces,
    with_envelopes,
)
from queue_gateway.kafka import DeadRecords
from queue_gateway.mirror._dead_letters import store_dead_letters
from queue_gateway.mirror._target import MARKER_VERSION, check_can_begin
from queue_tables import FencedError, InvalidRecordError, Table
from queue_tables.engine import (
    ANY_BUCKET,
    EMPTY_ROW,
    BucketId,
    CommitDeadline,
    Definition,
    Integers,
    MarkerRule,
    Markers,
    Piece,
    Staged,
    Stager,
    TableReader,
    TableWriter,
    move_start,
    store_of,
)

_Refused = list[tuple[ConsumedRecord, InvalidRecordError]]

_JOURNAL_BYTES = 2**20  # entries stay in memory until they are cut, so more than this goes straight to files

_logger = logging.getLogger("queue_tables")


class _EndsUnmoved(MarkerRule):
    """The rule that only the mirror has written to the table."""

    def __init__(self, table: str, topic: str, ends: Mapping[int, int]) -> None:
        self._table, self._topic, self._ends = table, topic, ends

    def check(self, stored: Markers) -> None:
        for partition, end in self._ends.items():
            if stored.end_of(BucketId(EMPTY_ROW, partition)) != end:
                raise ClusterError(
                    f"Both {self._topic!r} and table {self._table} have new records, and offset {end} of bucket "
                    f"{partition} is taken. Move the topic's remaining producers, and then add their records with "
                    f"`qtab mirror URL {self._table} --renumber`. Or drop the table, to copy it anew."
                )


class MirrorWriter:
    """The only writer of one topic's records to a table. `position` is always that of its last commit."""

    def __init__(
        self,
        table: Table,
        topic: str,
        producer_id: str,
        partitions: int,
        letters: DeadRecords | None,
        *,
        renumbers: bool,
        former_owner: str | None,
    ) -> None:
        self.table, self._topic, self._letters = table, topic, letters
        self._writer = writer = TableWriter(store_of(table), producer_id, uses_journal=True)
        # Reading the marker also refuses a newer version's, before that is fenced.
        if not writer.read_marker(MARKER_VERSION):
            check_can_begin(table, producer_id, topic, partitions, renumbers=renumbers)
        elif former_owner not in (None, Markers.latest(writer.store)[producer_id].owner):
            # A run that tries a topic again must not take it back, as from one that was given --dead-letter.
            raise FencedError(f"A newer mirror has taken {topic!r} over.")
        writer.claim()
        self.owner = writer.committed.owner
        marker = writer.committed.marker or {"keeps_offsets": True}
        self.keeps_offsets = bool(marker.get("keeps_offsets")) and not renumbers
        self.position = TopicPosition(marker)
        # Where Kafka's partitions began, if not at 0.
        self.starts: dict[str, int] = dict(marker.get("starts", {}))
        self.rows = self.dead_letters = 0

    def move_starts(self) -> None:
        """Let each bucket begin where its partition did, so that clients see the same earliest offset."""
        head = TableReader(self._writer.store).head()
        for name, start in self.starts.items():
            if (
                self.keeps_offsets
                and head.range_of(bucket_id := BucketId(EMPTY_ROW, int(name))).start < start
            ):
                move_start(self._writer.store, bucket_id, start)

    def store(
        self,
        taken: Mapping[int, PartitionRecords],
        offsets: Mapping[int, int],
        deadline: CommitDeadline,
        *,
        is_backlog: bool = False,
    ) -> None:
        """Commit records, and move to `offsets`. Without dead letters, it stops before a bad record and raises."""
        with deadline.working():
            self._add_buckets(len(offsets))
            stager, offsets, refused = self._writer.stager, dict(offsets), _Refused()
            kept = {one: self._converted(stager, one, found, refused) for one, found in taken.items()}
            if refused and self._letters:
                self._set_aside(self._letters, refused)
            elif refused:
                offsets |= {record.partition: record.offset for record, _ in refused}
            ends = {partition: self.position.offsets.get(str(partition), 0) for partition in offsets}
            staged = self._staged(stager, {one: both for one, both in kept.items() if both}, ends, offsets)
            if is_backlog or sum(found.size_bytes for found in taken.values()) > _JOURNAL_BYTES:
                stager.encode_inline(staged)
        position = copy(self.position)
        last = [both[0].part(-1, len(both[0].offsets)).each(one)[0] for one, both in kept.items() if both]
        position.advance(last, {str(partition): offset for partition, offset in offsets.items()})
        marker = {"version": MARKER_VERSION, **position.to_json()}
        if self.keeps_offsets:
            marker |= {"keeps_offsets": True, "starts": dict(self.starts)}
        rule = _EndsUnmoved(self.table.name, self._topic, ends) if self.keeps_offsets else None
        self._writer.append(staged, deadline, marker=marker, rule=rule)
        self.position.advance(last, position.offsets)
        self.rows += sum(len(both[1]) for both in kept.values() if both)
        if refused and not self._letters:
            record, error = refused[0]
            remedy = "To set such records aside and go on, pass --dead-letter TABLE."
            raise InvalidRecordError(error.field, f"{_place(record)} {error.problem} {remedy}")

    def _add_buckets(self, partitions: int) -> None:
        """A table that had a bucket for each partition grows with the topic, or its keys would change buckets."""
        definition, before = self._writer.stager.definition, len(self.position.offsets)
        buckets = definition.options.buckets
        if buckets < partitions and (
            self.keeps_offsets or (is_kafka_shaped(definition) and buckets == before)
        ):
            self.table.rescale(partitions, force=True)  # Kafka did not wait for consumers either
            _logger.warning(
                f"{self._topic!r} has {partitions} partitions, so {definition.name} has as many buckets now."
            )

    def _converted(
        self, stager: Stager, partition: int, found: PartitionRecords, refused: _Refused
    ) -> tuple[PartitionRecords, pa.Table] | None:
        """The good records with their rows, if there are any. The others are added to `refused`."""
        count, pieces, check = len(found.offsets), list[pa.Table](), partial(_checked, stager)
        is_good, start, step = np.zeros(count, np.bool_), 0, count
        # The steps shrink near a bad record, or many of those would take quadratic time.
        while start < count:
            end = min(start + step, count)
            part = found if end - start == count else found.part(start, end)
            try:
                pieces += list(row_pieces(stager.definition, part.records, check))
                is_good[start:end], start, step = True, end, 2 * step
            except InvalidRecordError as error:
                if error.row:
                    step = error.row
                    continue
                refused.append((part.part(0, 1).each(partition)[0], error.with_traceback(None)))
                start, step = (start + 1 if self._letters else count), 1
        if not pieces:
            return None
        if not is_good.all():
            records = KafkaRecords._make(list(compress(column, is_good)) for column in found.records)
            found = found._replace(offsets=list(compress(found.offsets, is_good)), records=records)
        rows = pa.concat_tables(pieces)
        return found, rows if is_kafka_shaped(stager.definition) else with_envelopes(rows, found.records)

    def _set_aside(self, letters: DeadRecords, refused: _Refused) -> None:
        described = [
            (record, str(InvalidRecordError(error.field, error.problem))) for record, error in refused
        ]
        store_dead_letters(letters, self.table, self._topic, self.position.topic_id, described)
        if not self.dead_letters:
            record, problem = described[0]
            _logger.warning(
                f"The record of {self._topic!r} {_place(record)} is in {letters.name}, as any more such will be. "
                f"{problem}"
            )
        self.dead_letters += len(refused)

    def _staged(
        self,
        stager: Stager,
        kept: Mapping[int, tuple[PartitionRecords, pa.Table]],
        ends: Mapping[int, int],
        offsets: Mapping[int, int],
    ) -> Staged:
        """A plain append wherever that gives the right offsets, as only such a one can go into the journal."""
        counts = {one: len(kept[one][1]) if one in kept else 0 for one in offsets}
        if self.keeps_offsets and any(ends[one] + count != offsets[one] for one, count in counts.items()):
            empty, pieces = stager.definition.visible.empty_table(), {}
            for one in (one for one in offsets if offsets[one] > ends[one]):
                chosen, rows = (kept[one][0].offsets, kept[one][1]) if one in kept else ([], empty)
                pieces[BucketId(EMPTY_ROW, one)] = Piece(
                    ends[one], rows, offsets[one], np.array(chosen, np.int64)
                )
            return stager.stage_at(pieces)
        if not kept:
            return Staged()
        rows = pa.concat_tables([rows for _, rows in kept.values()], promote_options="default")
        return stager.stage_table(rows, self._buckets(stager.definition, kept, len(offsets)))

    def _buckets(
        self, definition: Definition, kept: Mapping[int, tuple[PartitionRecords, pa.Table]], partitions: int
    ) -> Integers | None:
        """With another number of buckets than partitions, keys go by their hash and the rest stay in order."""
        if not definition.has_route_column:
            return None
        count = definition.options.buckets
        buckets: Integers = np.repeat(list(kept), [len(rows) for _, rows in kept.values()]) % count
        if self.keeps_offsets or count == partitions or not is_kafka_shaped(definition):
            return buckets
        keys = (key for found, _ in kept.values() for key in found.records.keys)
        return np.where([key is None for key in keys], buckets, ANY_BUCKET)


def _checked(stager: Stager, rows: pa.Table) -> pa.Table:
    return pa.concat_tables(stager.check_rows(rows))


def _place(record: ConsumedRecord) -> str:
    return f"at offset {record.offset} of partition {record.partition}"
