"""Produce, and the producer IDs that make it idempotent.

Invariant: a request takes its place in each table's order before the connection's next one is read, and is
answered only when its commit is durable. So requests in flight share commits, and keep their order.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from kio.schema.errors import ErrorCode

from producers.kafka import KafkaRecords, is_kafka_shaped
from producers.parsing import leaf_count
from queue_async.threads import off_loop
from queue_gateway._append_requests import Appended, CheckedRows
from queue_gateway._appender import REQUEST_BYTES, Appender
from queue_gateway._errors import OverloadedError, without_frames
from queue_gateway._tables import ServedTables
from queue_gateway.kafka._batches import MAX_BATCH_BYTES, BatchHeader, checked_header, decode_batch, to_rows
from queue_gateway.kafka._errors import NO_TRANSACTIONS, RefusalError, failure
from queue_gateway.kafka._memory import MemoryShare
from queue_gateway.kafka._partitions import check_partition, may_choose
from queue_gateway.kafka._sequences import SequenceCheck
from queue_gateway.kafka._session import Session, Stream
from queue_gateway.kafka._timestamps import append_time, checked_times
from queue_gateway.kafka._wire import Message, naming
from queue_tables import CorruptFileError, InvalidRecordError, QueueTablesError
from queue_tables.engine import Definition, is_oversize, store_of

MAX_REQUEST_BYTES = 128 * 2**20  # decompressed
MAX_ROWS_BYTES = 256 * 2**20  # of one batch, in a typed table's types
_DECODED_IN_THREAD_ABOVE_BYTES = 8192
_DECODED_RECORD_BYTES = 256  # what even an empty record takes while it is converted
_VALUE_BYTES = 8  # what a field takes even if it is left out
_OVERLOAD_PAUSE_SECONDS, _OVERLOAD_PATIENCE_SECONDS = 0.02, 20.0
_MAX_UNSTORED = 10_000

Answer = Callable[[], Awaitable[Message]]


class _PartitionData(NamedTuple):
    """One partition's record batch, as it was sent."""

    header: BatchHeader
    data: bytes
    partition: int
    received_ms: int


async def init_producer_id(session: Session, request: Message) -> Message:
    """Give a producer its ID. IDs are random, so that gateways need not agree on a counter."""
    if request["transactional_id"] is not None:
        return {**NO_TRANSACTIONS, "producer_epoch": -1}
    session.require_write(ErrorCode.cluster_authorization_failed)
    return {"producer_id": secrets.randbits(62), "producer_epoch": 0}


class Produce:
    """One Produce request: `submit` queues its batches in order, and `response` waits for their commits."""

    def __init__(self, tables: ServedTables, session: Session, request: Message) -> None:
        self._tables, self._session, self._request = tables, session, request
        self._room_bytes = MAX_REQUEST_BYTES
        self._answers: list[tuple[Message, list[tuple[int, Answer]]]] = []

    async def submit(self) -> None:
        for topic in self._request["topic_data"]:
            answers: list[tuple[int, Answer]] = []
            self._answers.append((naming(topic), answers))
            for part in topic["partition_data"]:
                try:
                    answer = await self._submit(topic, part["index"], part["records"] or b"")
                except QueueTablesError as error:
                    answer = _at_once(_refusal(error))
                answers.append((part["index"], answer))
        self._request = {}  # its records need not stay in memory while the client is slow to read

    async def response(self) -> Message:
        topics = []
        for topic, answers in self._answers:
            partitions = [{"index": index, **await answer()} for index, answer in answers]
            topics.append({**topic, "partition_responses": partitions})
        return {"responses": topics}

    async def _submit(self, topic: Message, partition: int, data: bytes) -> Answer:
        self._check_request()
        header, unstored = checked_header(data), self._session.unstored
        stream = (
            str(topic.get("topic_id") or topic.get("name")),
            partition,
            header.producer_id,
            header.producer_epoch,
        )
        idempotency = self._sequence_check(stream, header, partition)  # first, as any later step can fail
        name = await self._session.topic_ids.table_of(topic)
        store = store_of(await self._tables.table(name))
        check_partition(store, partition)
        batch = _PartitionData(header, data, partition, time.time_ns() // 1_000_000)

        def forget_batch() -> None:
            if unstored.get(stream) == header.base_sequence:
                del unstored[stream]  # it will not be sent again, so the next need not wait for it

        async with self._tables.appender(name) as appender:
            try:
                stored = await self._append(appender, batch, idempotency)
            except (InvalidRecordError, RefusalError) as refusal:
                if not (is_oversize(refusal) and header.record_count > 1):  # Java sends that again in parts
                    forget_batch()
                if idempotency is None or not isinstance(refusal, InvalidRecordError):
                    raise
                # It may be a retry of a batch that was stored before the table's columns changed.
                appended = await appender.refuse_unless_stored(idempotency, without_frames(refusal))
                return _at_once(_acknowledgement(appended, partition))

        stamped_ms = append_time(store.definition, batch.received_ms)

        async def answer() -> Message:
            try:
                appended = await asyncio.shield(stored)  # its rows keep their room if the client leaves
            except QueueTablesError as error:
                if isinstance(error, InvalidRecordError):
                    forget_batch()
                return _refusal(_retriable_if_restored(appender, error))
            unstored.pop(stream, None)
            return _acknowledgement(appended, partition) | {"log_append_time": stamped_ms}

        return answer

    async def _append(
        self, appender: Appender, batch: _PartitionData, idempotency: SequenceCheck | None
    ) -> asyncio.Future[Appended]:
        share = MemoryShare(self._session.memory.rows)
        try:
            await share.take(_expected_bytes(appender.definition, batch))
            rows = await self._rows(appender, batch)
            share.resize(len(batch.data) + rows.table.get_total_buffer_size() + REQUEST_BYTES)
            read_again = partial(_read_again, appender, batch)
            stored = await _with_room(partial(appender.submit, rows, read_again, idempotency))
        except BaseException:
            share.release()
            raise
        stored.add_done_callback(lambda _: share.release())
        return stored

    def _sequence_check(self, stream: Stream, header: BatchHeader, partition: int) -> SequenceCheck | None:
        if header.producer_id < 0:
            return None
        unstored = self._session.unstored
        if len(unstored) > _MAX_UNSTORED:
            del unstored[next(iter(unstored))]
        first = unstored.setdefault(stream, header.base_sequence)
        return SequenceCheck(header, partition, follows_unstored=first < header.base_sequence)

    def _check_request(self) -> None:
        self._session.require_write()
        if self._request["transactional_id"] is not None:
            raise RefusalError(NO_TRANSACTIONS["error_code"], NO_TRANSACTIONS["error_message"])
        if self._request["acks"] not in (-1, 0, 1):
            raise RefusalError(ErrorCode.invalid_required_acks)

    async def _rows(self, appender: Appender, batch: _PartitionData) -> CheckedRows:
        header, data = batch.header, batch.data
        is_small = len(data) <= _DECODED_IN_THREAD_ABOVE_BYTES and not header.codec
        if is_small and is_kafka_shaped(appender.definition):
            with suppress(InvalidRecordError):  # only a look at the latest schema can refuse it
                return _read(appender, self._records(header, data), batch)
        return await off_loop(lambda: _rows_as_of_now(appender, self._records(header, data), batch))

    def _records(self, header: BatchHeader, data: bytes) -> KafkaRecords:
        room_bytes = self._room_bytes
        if header.codec:  # one that fails may have been of the largest size
            self._room_bytes = max(0, room_bytes - MAX_BATCH_BYTES)
        batch = decode_batch(header, data, room_bytes)
        self._room_bytes = room_bytes - batch.size_bytes
        return batch.records


def _expected_bytes(definition: Definition, batch: _PartitionData) -> int:
    """What a batch will take as it was sent and as rows, going by its header."""
    record_bytes = max(_DECODED_RECORD_BYTES, _VALUE_BYTES * leaf_count(definition))
    size_bytes = MAX_BATCH_BYTES if batch.header.codec else 2 * len(batch.data)
    return max(size_bytes, min(batch.header.record_count * record_bytes, MAX_ROWS_BYTES))


def _read(appender: Appender, records: KafkaRecords, batch: _PartitionData) -> CheckedRows:
    definition, partition = appender.definition, batch.partition
    records = checked_times(definition, records, batch.received_ms)
    table = to_rows(definition, records, appender.check, MAX_ROWS_BYTES)
    buckets = np.full(len(table), partition) if may_choose(definition, partition) else None
    return CheckedRows(definition, table, buckets)


def _read_again(appender: Appender, batch: _PartitionData) -> CheckedRows:
    return _read(appender, decode_batch(batch.header, batch.data, MAX_BATCH_BYTES).records, batch)


def _rows_as_of_now(appender: Appender, records: KafkaRecords, batch: _PartitionData) -> CheckedRows:
    """Read records, and if one is refused try the latest schema, which may have just gained a column."""
    known = appender.definition
    try:
        return _read(appender, records, batch)
    except InvalidRecordError:
        if appender.writer.known_schema.refresh() is known:
            raise
    return _read(appender, records, batch)


async def _with_room(submit: Callable[[], asyncio.Future[Appended]]) -> asyncio.Future[Appended]:
    """Submit once the buffer has room. Meanwhile the connection is not read, which slows the producer down."""
    for _ in range(int(_OVERLOAD_PATIENCE_SECONDS / _OVERLOAD_PAUSE_SECONDS)):
        try:
            return submit()
        except OverloadedError:
            await asyncio.sleep(_OVERLOAD_PAUSE_SECONDS)
    return submit()


def _at_once(response: Message) -> Answer:
    async def answer() -> Message:
        return response

    return answer


def _acknowledgement(appended: Appended, partition: int) -> Message:
    offset = appended.placement.first_offset_in(partition)
    return {"base_offset": -1 if offset is None else offset}


def _retriable_if_restored(appender: Appender, error: QueueTablesError) -> QueueTablesError:
    """A restore looks like damage until the table is opened again, which the client's next try does."""
    if isinstance(error, CorruptFileError) and appender.writer.has_lost_head:
        return RefusalError(ErrorCode.not_leader_or_follower, str(error))
    return error


def _refusal(error: QueueTablesError) -> Message:
    answer = {"base_offset": -1, **failure(error)}
    if isinstance(error, InvalidRecordError) and error.row is not None and not is_oversize(error):
        culprit = {"batch_index": error.row, "batch_index_error_message": answer["error_message"]}
        answer["record_errors"] = [culprit]
    return answer
