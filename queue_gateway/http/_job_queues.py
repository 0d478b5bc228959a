"""The job queues that HTTP workers use through this server.

Invariant: nothing here is needed to acknowledge a job. A claim is stored with its visibility timeout, and belongs
to no server. While workers ask for an ID's jobs the server is also a member of that ID, without buckets, because
only a member notices that another has died, and frees its jobs.
"""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from queue_async.threads import off_loop, wait_at_most
from queue_gateway._errors import OverloadedError, logging_failure
from queue_tables import FencedError, HistoryMismatchError, NotFoundError
from queue_tables.engine import (
    DEFAULT_TIMEOUT_SECONDS,
    ConsumerGroup,
    Demand,
    GroupMember,
    GroupState,
    Job,
    JobReply,
    JobRequest,
    Outcomes,
    Receipt,
    Start,
    TableReader,
    TableStore,
    forks,
)

T = TypeVar("T")

MAX_QUEUES = 1000
IDLE_SECONDS = 30.0  # without a request, after which the server leaves a consumer ID
_SESSION_SECONDS = 10.0
_PAUSE_SECONDS = 1.0
_ID_IS_VOID = FencedError, NotFoundError, HistoryMismatchError  # it or its table was deleted or restored


class ServedQueue:
    """One consumer ID's jobs. Its requests take turns."""

    def __init__(self, store: TableStore, consumer_id: str) -> None:
        self.store, self.consumer_id = store, consumer_id
        self.table_identity = TableReader(store).table_identity
        self._group = ConsumerGroup(store, consumer_id)
        self._queue = self._group.job_queue()
        self._member: GroupMember | None = None
        # The second is held by the thread, which may outlast its request.
        self._turn, self._thread_turn = asyncio.Lock(), forks.Lock()
        self._jobs: object = None  # as last seen, with all else that decides a claim
        # The commit number and `changed` of the last empty claim.
        self._empty_at: tuple[int, object] = (-1, None)
        self._due_at = math.inf
        self.changed = asyncio.Event()  # set, and then replaced, when the stored jobs change
        self.used_at = time.monotonic()

    @property
    def seconds_until_due(self) -> float:
        """Until a retry is due, or a visibility timeout ends."""
        return max(0.0, self._due_at - time.monotonic())

    async def claim(self, demand: Demand, start: Start, commit_number: int | None) -> JobReply | None:
        """With a `commit_number`, it does not look if another request has found nothing as things stand."""
        async with self._turn:
            if self._empty_at == (commit_number, self.changed) and self.seconds_until_due:
                return None
            known = self.store.known_commit_number
            reply = await self._in_thread(partial(self._claim, demand, start))
            self._empty_at = (-1 if reply.jobs or reply.has_more else known), self.changed
            self._due_at = time.monotonic() + (reply.wait_seconds or math.inf)
            return reply

    async def settle(self, outcomes: Outcomes) -> set[Receipt]:
        """Store outcomes. Returns the receipts that came too late."""
        async with self._turn:
            return (await self._in_thread(lambda: self._queue.exchange(JobRequest(outcomes)))).lost

    async def held_job(self, receipt: Receipt) -> Job | None:
        async with self._turn:
            return await self._in_thread(
                lambda: self._queue.held_job(self._group.read() or GroupState(), receipt)
            )

    async def keep_membership(self, closing: asyncio.Event) -> None:
        """Beat, and watch the other members, until it has been idle for long."""
        while not closing.is_set() and time.monotonic() - self.used_at < IDLE_SECONDS:
            pause = _PAUSE_SECONDS
            with logging_failure(f"The heartbeat of consumer ID {self.consumer_id!r} failed"):
                if member := self._member:
                    async with self._turn:
                        await self._in_thread(self._tick)
                pause = member.tick_seconds if member else _PAUSE_SECONDS / 4
            await wait_at_most(closing.wait(), pause)

    async def leave(self) -> None:
        async with self._turn:
            with logging_failure(f"Leaving consumer ID {self.consumer_id!r} failed"), suppress(*_ID_IS_VOID):
                await self._in_thread(lambda: self._member and self._member.leave())

    async def _in_thread(self, function: Callable[[], T]) -> T:
        def call() -> tuple[T, object]:
            with self._thread_turn:
                result, state = function(), self._member and self._member.consumer_id.state
                return result, state and (state.jobs, state.offsets, state.leases)

        result, jobs = await off_loop(call)
        if jobs != self._jobs:
            self.changed.set()
            self._jobs, self.changed = jobs, asyncio.Event()
        return result

    def _claim(self, demand: Demand, start: Start) -> JobReply:
        if self._member is None or self._member.consumer_id.read() is None:
            member = self._group.member(_SESSION_SECONDS, (), DEFAULT_TIMEOUT_SECONDS)
            member.join(start, self._group.open_if_needed(start).pin)
            self._member, self._queue = member, self._group.job_queue(member)
        self._member.tick()
        return self._queue.exchange(JobRequest(demand=demand))

    def _tick(self) -> None:
        try:
            if self._member is not None:
                self._member.tick()
        except _ID_IS_VOID:  # the next request is told, or starts anew
            self._member, self._queue = None, self._group.job_queue()


class ServedQueues:
    """The consumer IDs that have had a request lately."""

    def __init__(self) -> None:
        self._queues: dict[tuple[TableStore, str], ServedQueue] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing = asyncio.Event()

    async def get(self, store: TableStore, consumer_id: str) -> ServedQueue:
        key = store, consumer_id
        if (queue := self._queues.get(key)) is None:
            made = await off_loop(ServedQueue, store, consumer_id)
            if len(self._queues) >= MAX_QUEUES:
                raise OverloadedError(
                    f"Workers are using {MAX_QUEUES:,} consumer IDs through this gateway, which is its limit. "
                    "Use a second gateway for the others."
                )
            if (queue := self._queues.setdefault(key, made)) is made:
                self._tasks.add(task := asyncio.create_task(self._serve(queue)))
                task.add_done_callback(self._tasks.discard)
        queue.used_at = time.monotonic()
        return queue

    async def close(self) -> None:
        self._closing.set()
        await asyncio.gather(*self._tasks)

    async def _serve(self, queue: ServedQueue) -> None:
        await queue.keep_membership(self._closing)
        del self._queues[queue.store, queue.consumer_id]
        await queue.leave()
