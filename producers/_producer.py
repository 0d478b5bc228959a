"""The asyncio producer."""

import asyncio
import json
import logging
from datetime import datetime, timedelta
from functools import partial
from types import TracebackType
from typing import Any, Self

from producers._accumulator import RecordAccumulator
from producers._acks import Ack, BatchAck, LastCommit, PendingAck
from producers._batch import ProducerBatch
from producers._batch_input import read_batch
from queue_async.blocking import require_loop
from queue_async.threads import commit_in_thread, result_within
from queue_tables import (
    ClosedError,
    DeadlineExceededError,
    InvalidArgumentError,
    InvalidRecordError,
    QueueTablesError,
    StorageError,
    Table,
)
from queue_tables.engine import (
    DEFAULT_TIMEOUT_SECONDS,
    AnyRecord,
    BackgroundMaintenance,
    CommitDeadline,
    Deadline,
    Stager,
    TableWriter,
    arguments,
    due_time_ms,
    forks,
    maintenance_of,
    row_kinds,
    store_of,
    times,
)

_RECORD_BYTES = 256  # for a buffered record's Python objects
_NO_ROOM = 2**62  # a size that fits no batch, and so sends a record down the slow path
_MAX_MARKER_BYTES = 4096

Checked = tuple[tuple[Any, ...], int]  # a record's values and size

_logger = logging.getLogger("queue_tables")


class Producer:
    """Sends records to a table in order, sharing commits among them, and maintains the table meanwhile.

    Use it with `async with`, from one event loop. Leaving the block waits until all is durable, and raises
    if it is not. After a commit has failed for good, every later send fails too, until `recover`.

    - `producer_id` fences any earlier producer with the same ID, and makes `last_commit` available.
    - `timeout` bounds, in seconds, each commit with its retries, and each wait for room in the buffer.
    - `buffer_bytes` is how much may wait for a commit before `send` waits too.
    - `linger` is how many seconds a commit waits for more records, unless flushed or out of room.
    - `auto_watermark=False` leaves the watermark to `advance_watermark`, even if the table has an event time.
    - `add_columns` adds a column for each field that the table lacks, instead of refusing the record.
    - `auto_recover` lets later sends go on after a failed commit, as the independent requests of a service should.
    """

    def __init__(
        self,
        table: Table,
        producer_id: str | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        buffer_bytes: int = 64 * 2**20,
        linger: float = 0.0,
        auto_watermark: bool = True,
        add_columns: bool = False,
        auto_recover: bool = False,
    ) -> None:
        arguments.check_flags(
            auto_watermark=auto_watermark, add_columns=add_columns, auto_recover=auto_recover
        )
        name = None if producer_id is None else arguments.checked_name("producer ID", producer_id)
        self._writer = TableWriter(
            store_of(table),
            name,
            follows_event_time=auto_watermark,
            follows_renames=True,
            adds_columns=add_columns,
            uses_journal=True,
        )
        self._maintenance = maintenance_of(table)
        self._timeout = arguments.checked_seconds("timeout", timeout)
        self._buffer_bytes = arguments.checked_integer("buffer_bytes", buffer_bytes, 1)
        linger = arguments.checked_seconds("linger", linger, allow_zero=True)
        self._accumulator = RecordAccumulator(
            self._writer, self._buffer_bytes, self._timeout, linger, auto_recover=auto_recover
        )
        self._schema, self._monotonic = self._writer.known_schema, self._writer.store.runtime.monotonic
        self._use(self._writer.stager)
        self._background: BackgroundMaintenance | None = None
        self._has_flushed_last = False  # whether the flush that `close` makes has ended

    @property
    def last_commit(self) -> LastCommit | None:
        """What has been committed under this `producer_id`, by this producer or an earlier one."""
        if self._writer.producer_id is None or self._background is None:
            raise InvalidArgumentError("`last_commit` needs a producer that was opened with a `producer_id`.")
        last = self._accumulator.writer.committed
        is_empty = not last.rows and last.marker is None
        return None if is_empty else LastCommit(last.snapshot_id, last.rows, last.marker)

    @property
    def failure(self) -> QueueTablesError | None:
        """The error of the commit that failed, until another succeeds. None while the producer is healthy."""
        return self._accumulator.failure

    async def __aenter__(self) -> Self:
        return await self.start()

    async def start(self) -> Self:
        """Open the producer, as entering the block does. It is for a framework's start-up hook; `close` ends it."""
        if self._background is not None:
            raise ClosedError("A producer can be opened only once. Create a new one.")
        if self._writer.producer_id is not None:
            await self._claim_the_id()
        self._background = self._maintenance.in_background()
        self._accumulator.is_open = True
        forks.after_fork(self._leave_to_parent)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            await self.close()
        except QueueTablesError as failure:
            if error is None:
                raise
            if failure not in (error, error.__cause__):
                error.add_note(f"Closing the producer failed too: {failure}")

    async def send(
        self,
        record: AnyRecord,
        *,
        kind: str = row_kinds.DEFAULT_KIND,
        bucket: int | None = None,
        marker: Any = None,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
    ) -> PendingAck:
        """Buffer a dict or a model's object, once there is room. Awaiting the result gives its Ack, once durable.

        A record that does not fit the table raises InvalidRecordError here, and affects no other. If this
        call is cancelled the record is not sent.

        `bucket` routes a record of a table without a bucket key. `marker` is any JSON value, stored with the
        record for `last_commit`, such as how far the source has been read.

        With `delay`, in seconds, or the time `at`, the record is durable at once and delivered only then.
        """
        # The fast path: a plain insert joins the open batch, while the schema that checks it is still trusted.
        batch, size_bytes, schema = self._accumulator.open_batch, _NO_ROOM, self._schema
        monotonic, check = self._monotonic, self._check_insert  # called as methods, they take a tenth longer
        if (
            batch is not None
            and kind is row_kinds.DEFAULT_KIND
            and bucket is None
            and marker is None
            and delay is None
            and at is None
            and monotonic() < schema.trusted_until
            and batch.definition is schema.definition
        ):
            try:
                values, size_bytes = check(record)
            except (InvalidRecordError, InvalidArgumentError):
                batch = None
        if batch is None or (size_bytes := batch.size_bytes + size_bytes + _RECORD_BYTES) > batch.max_bytes:
            due_ms = due_time_ms(self._writer.store, delay, at)
            batch, values, size_bytes, pending = await self._admit(record, kind, bucket, marker, due_ms)
        else:
            pending = PendingAck(batch.acks, batch.record_count)
        # No call may follow: Ctrl-C can strike at one, and would leave a blocking send's record half added.
        batch.record_count += 1
        batch.values += values
        batch.size_bytes = size_bytes
        return pending

    async def send_and_wait(
        self,
        record: AnyRecord,
        *,
        kind: str = row_kinds.DEFAULT_KIND,
        bucket: int | None = None,
        marker: Any = None,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
    ) -> Ack:
        """Send a record and wait until it is durable. If cancelled, it is stored once or not at all."""
        return await (await self.send(record, kind=kind, bucket=bucket, marker=marker, delay=delay, at=at))

    async def send_batch(
        self,
        data: Any,
        *,
        kind: str = row_kinds.DEFAULT_KIND,
        bucket: int | None = None,
        marker: Any = None,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
    ) -> BatchAck:
        """Send any Arrow table or stream, DataFrame or list of records, and wait until it is durable.

        The batch lands in one commit, however large. If a row is bad, or the call is cancelled, it is stored
        whole or not at all. Later sends wait while it is being read. However the call ends, `data` is then
        yours to change. `delay` and `at` are as for `send`.
        """
        marker, due_ms = self._checked_marker(marker), due_time_ms(self._writer.store, delay, at)
        async with self._accumulator.turn():
            await self._accumulator.wait_for_room(0)  # a failed producer must not use up the caller's stream
            batch, rows = await read_batch(
                self._writer, data, kind, bucket, due_ms, self._buffer_bytes // 2, self._timeout
            )
            batch.marker = marker
            try:
                await self._accumulator.wait_for_room(batch.size_bytes)
            except BaseException:
                self._accumulator.discard(batch)
                raise
        snapshot_id = await self._accumulator.deliver(batch)
        return BatchAck(rows, snapshot_id if batch.changes_the_table else None)

    async def advance_watermark(self, watermark: datetime) -> None:
        """Declare that this producer has sent everything before a time. An earlier time changes nothing."""
        batch = ProducerBatch(watermark_ms=times.to_ms("watermark", watermark))
        async with self._accumulator.turn():
            await self._accumulator.wait_for_room(0)
        await self._accumulator.deliver(batch)

    async def flush(self) -> None:
        """Wait until everything sent so far is durable. Raises if any of it is not."""
        await self._accumulator.flush()

    async def recover(self) -> None:
        """Go on after a failed commit, or raise if the table still takes none. Does nothing while healthy.

        The sends that failed are not repeated. One that was in doubt is now stored or never will be, and
        `last_commit` tells which. A producer that has been fenced cannot recover.
        """
        await self._accumulator.recover()

    async def close(self) -> None:
        """Flush and stop. Leaving the `async with` block does this."""
        if self._background is None or self._has_flushed_last:
            return
        if not self._accumulator.is_open:  # another call is still waiting, or was cancelled
            await self._flush_last()
            return
        self._accumulator.is_open = False
        maintenance_seconds = 0.0
        try:
            await self._flush_last()
            await self._stop_holding_the_watermark()
            maintenance_seconds = self._timeout if self._accumulator.failure is None else 0.0
        finally:
            closing = self._background.close_in_thread(maintenance_seconds)
        await asyncio.shield(asyncio.wrap_future(closing))

    def _leave_to_parent(self) -> None:
        """In a forked child, sending raises and closing does nothing."""
        self._has_flushed_last = True
        self._accumulator.leave_to_parent()

    async def _flush_last(self) -> None:
        try:
            await self.flush()
        except QueueTablesError:
            self._has_flushed_last = True
            raise
        self._has_flushed_last = True

    async def _admit(
        self, record: AnyRecord, kind: str, bucket: int | None, marker: Any, due_ms: int
    ) -> tuple[ProducerBatch, tuple[Any, ...], int, PendingAck]:
        """The slow path of `send`. Returns the batch to join, the values, the batch's new size, and the result."""
        accumulator, stager, batch = self._accumulator, self._stager, self._accumulator.open_batch
        try:
            values, size_bytes = stager.check_record(record, kind, bucket)
            fits = self._schema.is_trusted and stager.definition is self._schema.definition
        except (InvalidRecordError, InvalidArgumentError):
            size_bytes, fits = _NO_ROOM, False
        marker = self._checked_marker(marker)
        room_bytes = accumulator.allowance_bytes if batch is None else batch.max_bytes - batch.size_bytes
        needed_bytes = size_bytes + _RECORD_BYTES
        if not fits or needed_bytes > room_bytes or batch is None or batch.stager is not stager:
            require_loop()
        if has_waited := not fits or (needed_bytes > room_bytes and not accumulator.lets_pass(needed_bytes)):
            async with accumulator.turn(is_busy=True):
                if not fits:
                    values, size_bytes = await self._check_afresh(record, kind, bucket)
                    stager, needed_bytes = self._stager, size_bytes + _RECORD_BYTES
                await accumulator.wait_for_room(needed_bytes)
        batch = accumulator.open_batch
        if batch is None or batch.stager is not stager:
            batch = accumulator.start_batch(ProducerBatch(stager, stager.definition))
        if has_waited or not batch.record_count:
            batch.max_bytes = batch.size_bytes + accumulator.allowance_bytes
        pending = PendingAck(batch.acks, batch.record_count)  # the last call, as in `send`
        if bucket is not None:
            batch.buckets[batch.record_count] = bucket
        if due_ms:
            batch.due_times[batch.record_count] = due_ms
        if marker is not None:
            batch.marker = marker
        return batch, values, batch.size_bytes + needed_bytes, pending

    async def _claim_the_id(self) -> None:
        store = self._writer.store
        deadline = CommitDeadline(store, self._timeout)
        try:
            await commit_in_thread(store, partial(self._writer.claim, deadline), deadline)
        except asyncio.CancelledError:
            deadline.abandon()  # or it could fence a producer that is opened later
            raise

    async def _stop_holding_the_watermark(self) -> None:
        """A named producer is expected back, so it holds the watermark until it counts as idle."""
        if self._writer.producer_id is None and self._accumulator.writer.holds_watermark:
            try:
                await self._accumulator.deliver(ProducerBatch(is_last=True, is_urgent=True))
            except QueueTablesError as error:
                _logger.warning(
                    "The watermark will wait until this closed producer counts as idle: %s", error
                )

    async def _check_afresh(self, record: AnyRecord, kind: str, bucket: int | None) -> Checked:
        """Check a record against the latest schema: it may name a column that was just renamed or added."""
        if not self._schema.is_trusted and self._accumulator.failure is None:
            await self._look_at_the_schema()
        try:
            return self._use(self._writer.stager).check_record(self._writer.renamed(record), kind, bucket)
        except (InvalidRecordError, InvalidArgumentError) as error:
            refusal = error
        looking = self._writer.store.runtime.submit(partial(self._writer.adapt, [record], looks_afresh=True))
        try:
            stager, [record] = await result_within(looking, self._timeout, lambda: refusal)
        except StorageError:
            raise refusal from None
        return self._use(stager).check_record(record, kind, bucket)

    async def _look_at_the_schema(self) -> None:
        store = self._writer.store

        def too_slow() -> DeadlineExceededError:
            return DeadlineExceededError(
                f"The store of {store.name} did not answer within {self._timeout:g} s, so this was not sent. "
                "Send it again."
            )

        look = partial(self._schema.refresh_within, Deadline(store.runtime, self._timeout))
        await result_within(store.runtime.submit(look), self._timeout, too_slow)

    def _use(self, stager: Stager) -> Stager:
        """Check later records with this stager."""
        self._stager, self._check_insert = stager, stager.check_insert
        return stager

    def _checked_marker(self, marker: Any) -> Any:
        if marker is not None and self._writer.producer_id is None:
            raise InvalidArgumentError("A `marker` is stored under a producer ID. Pass `producer_id`.")
        if marker is not None and self._accumulator.auto_recover:
            raise InvalidArgumentError(
                "With `auto_recover`, a `marker` could pass over records that failed. Leave it out, and after a "
                "failure call `recover` and go on from `last_commit`."
            )
        return None if marker is None else _copy_of_marker(marker)


def _copy_of_marker(marker: Any) -> Any:
    try:
        text = json.dumps(marker, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"A `marker` must be a JSON value: {error}") from None
    if len(text) > _MAX_MARKER_BYTES or text.count("[") + text.count("{") > 256:
        raise InvalidArgumentError(
            f"A `marker` takes at most {_MAX_MARKER_BYTES} bytes, and 256 lists and dicts."
        )
    return json.loads(text)
