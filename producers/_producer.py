"""The asyncio producer."""

import asyncio
import json
import logging
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from types import TracebackType
from typing import Any, Self

from producers._acks import Ack, BatchAck, LastCommit
from producers._batches import pack_batch
from producers._line import Line
from producers._outbox import Outbox
from producers._parcels import Parcel
from producers._pending import PendingAck
from queue_async.threads import result_within
from queue_tables import (
    ClosedError,
    DeadlineExceededError,
    InvalidArgumentError,
    InvalidRecordError,
    QueueTablesError,
    StorageError,
    Table,
)
from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.core.write.staging import Stager
from queue_tables.core.write.writer import Writer
from queue_tables.engine import (
    DEFAULT_KIND,
    DEFAULT_TIMEOUT_SECONDS,
    BackgroundMaintenance,
    Deadline,
    after_fork,
    check_flags,
    checked_integer,
    checked_name,
    checked_seconds,
    maintenance_of,
    store_of,
    to_ms,
)
from queue_tables.schema.adapting import Adapter

_RECORD_BYTES = 256  # for a buffered record's Python objects
_NO_ROOM = 2**62
_MAX_MARKER_BYTES = 4096

Checked = tuple[tuple[Any, ...], int]  # a record's values and size

_logger = logging.getLogger("queue_tables")


class Producer:
    """Sends records to a table in order, sharing commits among them, and maintains the table meanwhile.

    Use it with `async with`, from one event loop. Leaving the block waits until all is durable, and raises
    if it is not. After a commit has failed for good, every later send fails too.

    - `producer_id` fences any earlier producer with the same ID, and makes `last_commit` available.
    - `timeout` bounds, in seconds, each commit with its retries, and each wait for room in the buffer.
    - `buffer_bytes` is how much may wait for a commit before `send` waits too.
    - `linger` is how many seconds a commit waits for more records, unless flushed or out of room.
    - `auto_watermark=False` leaves the watermark to `advance_watermark`, even if the table has an event time.
    - `add_columns` adds a column for each field that the table lacks, instead of refusing the record.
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
    ) -> None:
        check_flags(auto_watermark=auto_watermark, add_columns=add_columns)
        name = None if producer_id is None else checked_name("producer ID", producer_id)
        self._writer = Writer(store_of(table), name, follows_event_time=auto_watermark)
        self._maintainer = maintenance_of(table)
        self._timeout = checked_seconds("timeout", timeout)
        self._buffer_bytes = checked_integer("buffer_bytes", buffer_bytes, 1)
        self._adapter = Adapter(self._writer, keeps_names=True, adds_columns=add_columns)
        self._schemas, self._monotonic = self._writer.store.schemas, self._writer.store.runtime.monotonic
        self._use(self._writer.stager)
        self._outbox = Outbox(
            self._writer,
            self._timeout,
            checked_seconds("linger", linger, allow_zero=True),
            self._buffer_bytes,
        )
        self._line = Line(self._outbox)
        self._maintenance: BackgroundMaintenance | None = None
        self._has_flushed_last = False

    @property
    def last_commit(self) -> LastCommit | None:
        """What has been committed under this `producer_id`, by this producer or an earlier one."""
        if self._writer.name is None or self._maintenance is None:
            raise InvalidArgumentError("`last_commit` needs a producer that was opened with a `producer_id`.")
        mark = self._writer.mark
        return LastCommit(mark.snapshot_id, mark.rows, mark.marker) if mark.snapshot_id else None

    async def __aenter__(self) -> Self:
        if self._maintenance is not None:
            raise ClosedError("A producer can be opened only once. Create a new one.")
        if self._writer.name is not None:
            await self._claim_the_id()
        self._maintenance = self._maintainer.in_background()
        self._line.is_open = True
        after_fork(self._leave_to_parent)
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
        record: Mapping[str, Any],
        *,
        kind: str = DEFAULT_KIND,
        bucket: int | None = None,
        marker: Any = None,
    ) -> PendingAck:
        """Buffer a record, once there is room. Awaiting the result gives its Ack, once it is durable.

        A record that does not fit the table raises InvalidRecordError here, and affects no other. If this
        call is cancelled the record is not sent.

        `bucket` routes a record of a table without a bucket key. `marker` is any JSON value, stored with the
        record for `last_commit`, such as how far the source has been read.
        """
        parcel, size_bytes, schemas = self._outbox.open_parcel, _NO_ROOM, self._schemas
        if (
            parcel is not None
            and kind is DEFAULT_KIND
            and bucket is None
            and marker is None
            and self._monotonic() < schemas.trusted_until
            and parcel.definition is schemas.definition
        ):
            try:
                values, size_bytes = self._check_insert(record)
            except (InvalidRecordError, InvalidArgumentError):
                parcel = None
        if (
            parcel is None
            or (size_bytes := parcel.size_bytes + size_bytes + _RECORD_BYTES) > parcel.max_bytes
        ):
            parcel, values, size_bytes = await self._admit(record, kind, bucket, marker)
        pending = PendingAck()  # an `__init__` would be a tenth of a send
        pending._outcome, pending._index = parcel.outcome, parcel.records
        parcel.records += 1
        parcel.values += values
        parcel.size_bytes = size_bytes
        return pending

    async def send_and_wait(
        self,
        record: Mapping[str, Any],
        *,
        kind: str = DEFAULT_KIND,
        bucket: int | None = None,
        marker: Any = None,
    ) -> Ack:
        """Send a record and wait until it is durable. If cancelled, it is stored once or not at all."""
        return await (await self.send(record, kind=kind, bucket=bucket, marker=marker))

    async def send_batch(
        self, data: Any, *, kind: str = DEFAULT_KIND, bucket: int | None = None, marker: Any = None
    ) -> BatchAck:
        """Send any Arrow table or stream, DataFrame or list of dicts, and wait until it is durable.

        The batch lands in one commit, however large. If a row is bad, or the call is cancelled, it is stored
        whole or not at all. Later sends wait while it is being read. However the call ends, `data` is then
        yours to change.
        """
        marker = self._checked_marker(marker)
        async with self._line.joined():
            await self._outbox.wait_for_room(0)  # a failed producer must not use up the caller's stream
            parcel, rows = await pack_batch(
                self._writer.store, self._adapter, data, kind, bucket, self._buffer_bytes // 2, self._timeout
            )
            parcel.marker = marker
            try:
                await self._outbox.wait_for_room(parcel.size_bytes)
            except BaseException:
                self._outbox.discard(parcel)
                raise
        snapshot_id = await self._outbox.deliver(parcel)
        return BatchAck(rows, snapshot_id if parcel.changes_the_table else None)

    async def advance_watermark(self, watermark: datetime) -> None:
        """Declare that this producer has sent everything before a time. An earlier time changes nothing."""
        parcel = Parcel(watermark_ms=to_ms("watermark", watermark))
        async with self._line.joined():
            await self._outbox.wait_for_room(0)
        await self._outbox.deliver(parcel)

    async def flush(self) -> None:
        """Wait until everything sent so far is durable. Raises if any of it is not."""
        self._outbox.require_own()
        async with self._line.lock:
            failure = self._outbox.failure
        try:
            if failure is None:
                await self._outbox.deliver(Parcel(is_urgent=True))
        except QueueTablesError:
            failure = self._outbox.failure
        if (failure := failure or self._outbox.take_unheard_refusal()) is not None:
            raise failure

    async def close(self) -> None:
        """Flush and stop. Leaving the `async with` block does this."""
        if self._maintenance is None or self._has_flushed_last:
            return
        if not self._line.is_open:  # another call is still waiting, or was cancelled
            await self._flush_last()
            return
        self._line.is_open = False
        maintenance_seconds = 0.0
        try:
            await self._flush_last()
            await self._stop_holding_the_watermark()
            maintenance_seconds = self._timeout if self._outbox.failure is None else 0.0
        finally:
            closing = self._maintenance.close_in_thread(maintenance_seconds)
        await asyncio.shield(asyncio.wrap_future(closing))

    def _leave_to_parent(self) -> None:
        """In a forked child, sending raises and closing does nothing."""
        self._line.is_open, self._has_flushed_last = False, True
        self._outbox.leave_to_parent()

    async def _flush_last(self) -> None:
        try:
            await self.flush()
        except QueueTablesError:
            self._has_flushed_last = True
            raise
        self._has_flushed_last = True

    async def _admit(
        self, record: Mapping[str, Any], kind: str, bucket: int | None, marker: Any
    ) -> tuple[Parcel, tuple[Any, ...], int]:
        """For a record that cannot simply join the open parcel. Gives its parcel, its values and the new size."""
        outbox, line, stager, parcel = self._outbox, self._line, self._stager, self._outbox.open_parcel
        try:
            values, size_bytes = _checked(stager, record, kind, bucket)
            fits = self._schemas.is_trusted and stager.definition is self._schemas.definition
        except (InvalidRecordError, InvalidArgumentError):
            size_bytes, fits = _NO_ROOM, False
        marker = None if marker is None else self._checked_marker(marker)
        room_bytes = line.allowance if parcel is None else parcel.max_bytes - parcel.size_bytes
        needed_bytes = size_bytes + _RECORD_BYTES
        if has_waited := not fits or (needed_bytes > room_bytes and not line.lets_pass(needed_bytes)):
            async with line.joined(is_busy=True):
                if not fits:
                    values, size_bytes = await self._check_afresh(record, kind, bucket)
                    stager, needed_bytes = self._stager, size_bytes + _RECORD_BYTES
                await outbox.wait_for_room(needed_bytes)
        parcel = outbox.open_parcel
        if parcel is None or parcel.stager is not stager:
            parcel = outbox.put(Parcel(stager, stager.definition))
        if has_waited or not parcel.records:
            parcel.max_bytes = parcel.size_bytes + line.allowance
        if bucket is not None:
            parcel.buckets[parcel.records] = bucket
        if marker is not None:
            parcel.marker = marker
        return parcel, values, parcel.size_bytes + needed_bytes

    async def _claim_the_id(self) -> None:
        store = self._writer.store
        deadline = CommitDeadline(store, self._timeout)
        work = store.runtime.submit(partial(self._writer.claim, deadline))
        try:
            await result_within(work, self._timeout, deadline.abandon)
        except asyncio.CancelledError:
            deadline.abandon()  # or it could fence a producer that is opened later
            raise

    async def _stop_holding_the_watermark(self) -> None:
        """A named producer is expected back, so it holds the watermark until it counts as idle."""
        if self._writer.name is None and self._writer.watermark_ms is not None:
            try:
                await self._outbox.deliver(Parcel(is_last=True, is_urgent=True))
            except QueueTablesError as error:
                _logger.warning(
                    "The watermark will wait until this closed producer counts as idle: %s", error
                )

    async def _check_afresh(self, record: Mapping[str, Any], kind: str, bucket: int | None) -> Checked:
        """For a record that does not fit: it may have a column's former name, or one that is yet to be heard of."""
        if not self._schemas.is_trusted and self._outbox.failure is None:
            await self._look_at_the_schema()
        try:
            return _checked(self._use(self._adapter.follow()), self._adapter.renamed(record), kind, bucket)
        except (InvalidRecordError, InvalidArgumentError) as error:
            refusal = error
        looking = self._writer.store.runtime.submit(partial(self._adapter.fit, [record], looks_afresh=True))
        try:
            stager, [record] = await result_within(looking, self._timeout, lambda: refusal)
        except StorageError:
            raise refusal from None
        return _checked(self._use(stager), record, kind, bucket)

    async def _look_at_the_schema(self) -> None:
        store = self._writer.store

        def too_slow() -> DeadlineExceededError:
            return DeadlineExceededError(
                f"The store of {store.name} did not answer within {self._timeout:g} s, so this was not sent. "
                "Send it again."
            )

        look = partial(self._schemas.refresh_within, Deadline(store.runtime, self._timeout))
        await result_within(store.runtime.submit(look), self._timeout, too_slow)

    def _use(self, stager: Stager) -> Stager:
        needs_more = stager.definition.is_keyed or stager.router.text_partitions
        self._stager = stager
        self._check_insert = partial(_checked, stager) if needs_more else stager.definition.checker.check
        return stager

    def _checked_marker(self, marker: Any) -> Any:
        if marker is not None and self._writer.name is None:
            raise InvalidArgumentError("A `marker` is stored under a producer ID. Pass `producer_id`.")
        return _copy_of_marker(marker)


def _checked(
    stager: Stager, record: Mapping[str, Any], kind: str = DEFAULT_KIND, bucket: int | None = None
) -> Checked:
    checked = stager.check_record(record, kind)
    if bucket is not None:
        stager.router.checked_bucket(bucket)
    if stager.router.text_partitions:
        stager.router.check_record(checked[0])
    return checked


def _copy_of_marker(marker: Any) -> Any:
    if marker is None:
        return None
    try:
        text = json.dumps(marker, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"A `marker` must be a JSON value: {error}") from None
    if len(text) > _MAX_MARKER_BYTES or text.count("[") + text.count("{") > 256:
        raise InvalidArgumentError(
            f"A `marker` takes at most {_MAX_MARKER_BYTES} bytes, and 256 lists and dicts."
        )
    return json.loads(text)
