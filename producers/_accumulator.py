"""A producer's buffer: the batches that wait for a commit, and the calls that wait for room.

Invariants:
- Once a commit fails for good, nothing that waits behind it is committed, nor is anything later until the producer
  recovers. So until then, what it has stored is a prefix of what it was given, less what it has refused as invalid.
- A commit in doubt cannot land after a later one, which takes or follows its number. So recovery keeps the order.
- Calls that wait go on in the order in which they began, and no other task's call passes them. A task whose wait
  has just ended may send a little more first. Otherwise two tasks would take turns at every record.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from producers._batch import ProducerBatch, commit_batches
from queue_async.group_commit import GroupCommitQueue, answer
from queue_async.threads import commit_in_thread
from queue_tables import ClosedError, CommitFailedError, DeadlineExceededError, FencedError, QueueTablesError
from queue_tables.engine import CommitDeadline, Placement, TableWriter, ThreadStartError, forks

_HANDOVER_SECONDS = 0.0003  # how long a busy sender sleeps, so that the committing thread gets the GIL
_TURN_BYTES = 384 * 2**10  # after which a task that never waits lets others run

_logger = logging.getLogger("queue_tables")


class RecordAccumulator(GroupCommitQueue[ProducerBatch]):
    """A producer's queue of batches, which makes senders wait in turn while it is full."""

    def __init__(
        self, writer: TableWriter, buffer_bytes: int, timeout: float, linger: float, *, auto_recover: bool
    ) -> None:
        super().__init__(writer.store, buffer_bytes, timeout)
        self.writer, self._linger, self.auto_recover = writer, linger, auto_recover
        self.is_open = False
        self.open_batch: ProducerBatch | None = None  # the last one, while records can still join it
        self.failure: QueueTablesError | None = None  # until a commit succeeds again
        self._stopped_by: QueueTablesError | None = None  # the same, if sends are refused meanwhile
        self._unreported: QueueTablesError | None = None  # an error that no sender was waiting for
        self._is_committing = self._belongs_to_parent = False
        self._stop_lingering, self._room_changed = asyncio.Event(), asyncio.Event()
        self._turns = asyncio.Lock()  # which is fair
        self._waiting_calls = 0
        self._turn_of: object = None  # the task whose wait ended last
        self._turn_bytes = 0  # what that task may still send ahead of the others

    @property
    def allowance_bytes(self) -> int:
        """How much anyone may send from now on without waiting for a turn."""
        return 0 if self._waiting_calls else min(self._room_bytes, _TURN_BYTES)

    def lets_pass(self, size_bytes: int) -> bool:
        """Whether this task may send so much ahead of those who wait. The bytes are taken off its turn."""
        if self._turn_of is not asyncio.current_task():
            return False
        self._turn_bytes -= size_bytes
        return self._turn_bytes >= 0 and size_bytes <= self._room_bytes

    @asynccontextmanager
    async def turn(self, *, is_busy: bool = False) -> AsyncIterator[None]:
        """Wait behind all earlier calls. What is put in right after the block keeps its place in the order.

        A task that `is_busy` may be in a tight loop of sends, so it first lets commits run.
        """
        if not self.is_open:
            self._require_own_process()
            raise ClosedError("The producer is not open. Use it as a context manager, or call `start`.")
        must_yield = is_busy and (not self._waiting_calls or self._turn_of is asyncio.current_task())
        self._waiting_calls += 1
        if self.open_batch is not None:
            self.open_batch.max_bytes = 0
        try:
            async with self._turns:
                self._turn_of = None
                if must_yield:
                    if self._is_committing:  # its thread needs the GIL
                        self._store.runtime.sleep(_HANDOVER_SECONDS)
                    await asyncio.sleep(0)
                yield
                if self._waiting_calls > 1:
                    self._turn_of, self._turn_bytes = asyncio.current_task(), _TURN_BYTES
        finally:
            self._waiting_calls -= 1

    async def wait_for_room(self, size_bytes: int) -> None:
        """Wait until the buffer can take this much more. Raises if a commit has failed."""
        try:
            if not self._has_room(size_bytes):
                async with asyncio.timeout(self._timeout):
                    while not self._has_room(size_bytes):
                        self._stop_lingering.set()
                        self._room_changed.clear()
                        await self._room_changed.wait()
        except TimeoutError:
            if self._stopped_by is None:
                raise DeadlineExceededError(
                    f"The producer's buffer stayed full for {self._timeout:g} s, so this was not sent. Send it "
                    "again, or raise `timeout` or `buffer_bytes`."
                ) from None
        if self._stopped_by is not None:
            raise self._error_after(self._stopped_by)

    def start_batch(self, batch: ProducerBatch) -> ProducerBatch:
        """Queue a batch for single records to join."""
        self._push(batch)
        self.open_batch = batch
        return batch

    async def deliver(self, batch: ProducerBatch) -> int | None:
        """Queue a finished batch and wait for its snapshot id. Cancelling the wait does not take it out."""
        batch.done, self.open_batch = asyncio.get_running_loop().create_future(), None
        if batch.is_urgent:
            self._stop_lingering.set()
        self._push(batch)
        return await batch.done

    async def flush(self) -> None:
        """Wait for all that has been sent, also by calls that still wait. Raises if any of it is not stored."""
        self._require_own_process()
        async with self._turns:
            failure = self._stopped_by
        try:
            if failure is None:
                await self.deliver(ProducerBatch(is_urgent=True))
        except QueueTablesError as error:
            failure = self.failure or error
        if self._stopped_by is None:
            failure, self._unreported = self._unreported or failure, None
        if failure is not None:
            raise failure

    async def recover(self) -> None:
        """Wait until a commit has succeeded, if the last one failed. Calls that began earlier fail first."""
        if self.is_open and self.failure is None:
            return
        async with self.turn():
            if isinstance(self.failure, FencedError):
                raise self._error_after(self.failure)
        await self.deliver(ProducerBatch(is_urgent=True, is_probe=True))

    def discard(self, batch: ProducerBatch) -> None:
        """Delete the files of a batch that will never be committed."""
        if batch.staged is not None and not self._belongs_to_parent:
            with suppress(ThreadStartError):  # orphan clean-up takes them
                self._store.runtime.submit(partial(self.writer.stager.discard, batch.staged))

    def leave_to_parent(self) -> None:
        """In a forked child. The parent commits what waits, so the child must neither store nor delete it."""
        self._belongs_to_parent, self.is_open, self.open_batch = True, False, None
        for batch in self._queue:
            batch.acks.leave_to_parent(forks.opened_by_parent("producer"))
        self._queue.clear()

    async def _next_group(self) -> list[ProducerBatch]:
        """Batches share a commit if one schema checked them. One that is already in files goes alone."""
        if self._linger and not any(batch.is_urgent for batch in self._queue):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop_lingering.wait(), self._linger)
        self._stop_lingering.clear()
        group: list[ProducerBatch] = []
        stager = None
        for batch in self._queue:
            stager = stager or batch.stager
            if group and (group[0].staged or batch.staged or batch.stager not in (None, stager)):
                return group
            group.append(batch)
        self.open_batch = None
        return group

    async def _commit(self, group: list[ProducerBatch], deadline: CommitDeadline) -> None:
        snapshot_id = None
        if any(batch.changes_the_table or batch.is_probe for batch in group):
            commit, self._is_committing = partial(commit_batches, self.writer, group, deadline), True
            try:
                snapshot_id, placement = await commit_in_thread(self._store, commit, deadline)
            finally:
                self._is_committing = False
            self.failure = self._stopped_by = None
            self._room_changed.set()
            for batch in group:
                if batch.refused:
                    self._report_refusals(batch)
            if placement is not None:
                self._acknowledge_records(group, snapshot_id, placement)
        for batch in group:
            self._pop()
            if batch.done is not None:
                answer(batch.done, snapshot_id)

    def _fail(self, group: list[ProducerBatch], error: QueueTablesError) -> None:
        self.writer = self.writer.successor()  # the commit's thread may still be running
        if isinstance(error, FencedError) or not (self.auto_recover or self._stopped_by):
            self._stopped_by = error
        self.failure, later_error = self._stopped_by or error, self._error_after(error)
        if not all(batch.is_awaited for batch in self._queue):
            _logger.error("A producer for %s has failed: %s", self._store.name, error)
            if self._stopped_by is None:
                self._unreported = self._unreported or error
        for index, batch in enumerate(self._queue):
            batch.fail(error if index < len(group) else later_error)
            if index >= len(group):  # a commit cleans up after itself
                self.discard(batch)
        self._queue.clear()
        self.open_batch = None
        self._room_changed.set()

    def _acknowledge_records(
        self, group: list[ProducerBatch], snapshot_id: int, placement: Placement
    ) -> None:
        partition_of = self._store.definition.partition_of
        buckets = [(partition_of(bucket_id), bucket_id.bucket) for bucket_id in placement.bucket_ids]
        for batch, part in zip(group, placement.split([one.buffered_rows for one in group]), strict=True):
            batch.acks.succeed(snapshot_id, part, buckets, has_delays=bool(batch.due_times))

    def _report_refusals(self, batch: ProducerBatch) -> None:
        """A refusal that nobody is waiting for is logged, and kept for the next flush."""
        if unreported := [error for index, error in batch.refused.items() if not batch.refuse(index, error)]:
            _logger.error("Records for %s were not stored: %s", self._store.name, unreported[0])
            self._unreported = self._unreported or unreported[0]

    def _error_after(self, failure: QueueTablesError) -> QueueTablesError:
        if isinstance(failure, FencedError):
            return FencedError(str(failure))
        remedy = "Send it again" if self.auto_recover else "Call `recover`, or pass `auto_recover=True`"
        error = CommitFailedError(
            "Not stored, because an earlier commit of this producer failed and its records must keep their "
            f"order. {remedy}. The earlier failure: {failure}"
        )
        error.__cause__ = failure
        return error

    def _require_own_process(self) -> None:
        if self._belongs_to_parent:
            raise forks.opened_by_parent("producer")

    @property
    def _room_bytes(self) -> int:
        return self._buffer_bytes - self.buffered_bytes if self.is_open and not self._stopped_by else 0
