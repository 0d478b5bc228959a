"""A producer's queue and the task that empties it.

Invariant: parcels are committed in the order they were put in, one commit at a time. The next commit starts
as soon as the last one ends, with whatever has arrived. Once a commit fails for good nothing later is
committed, so what a producer has stored is always a prefix of what it was given, less what it has refused
as invalid.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from producers._parcels import Parcel, commit_parcels
from producers._pending import Places
from queue_async.threads import result_within
from queue_tables import CommitFailedError, DeadlineExceededError, FencedError, QueueTablesError
from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.core.write.writer import Writer
from queue_tables.engine import ThreadStartError, opened_by_parent

_HANDOVER_SECONDS = 0.0002
_THREAD_RETRY_SECONDS = 0.05

_logger = logging.getLogger("queue_tables")


class Outbox:
    def __init__(self, writer: Writer, timeout: float, linger: float, buffer_bytes: int) -> None:
        self._buffer_bytes = buffer_bytes
        self._writer, self._timeout, self._linger = writer, timeout, linger
        self._hurry = asyncio.Event()  # ends the lingering
        self._parcels: deque[Parcel] = deque()
        self._taken: list[Parcel] = []  # those of the commit under way
        self._task: asyncio.Task[None] | None = None
        self.open_parcel: Parcel | None = None  # the last one, while records can still join it
        self._closed_bytes = 0  # in all the other parcels
        self._is_committing = False
        self._room_changed = asyncio.Event()
        self.failure: QueueTablesError | None = None
        self._unheard: QueueTablesError | None = None  # a refusal that no sender was waiting for
        self._is_parents = False

    def leave_to_parent(self) -> None:
        """In a forked child. The parent commits what waits, so the child must neither store nor delete it."""
        self._is_parents, self.open_parcel = True, None
        for parcel in (*self._taken, *self._parcels):
            parcel.outcome.leave_to_parent(opened_by_parent("producer"))
        self._parcels.clear()

    def require_own(self) -> None:
        if self._is_parents:
            raise opened_by_parent("producer")

    @property
    def _buffered_bytes(self) -> int:
        return self._closed_bytes + (0 if self.open_parcel is None else self.open_parcel.size_bytes)

    @property
    def room_bytes(self) -> int:
        return self._buffer_bytes - self._buffered_bytes

    async def wait_for_room(self, size_bytes: int) -> None:
        """An empty buffer takes anything. Raises if a commit has failed."""
        try:
            if self._buffered_bytes and size_bytes > self.room_bytes:
                async with asyncio.timeout(self._timeout):
                    while self._buffered_bytes and size_bytes > self.room_bytes:
                        self._hurry.set()
                        self._room_changed.clear()
                        await self._room_changed.wait()
        except TimeoutError:
            if self.failure is None:
                raise DeadlineExceededError(
                    f"The producer's buffer stayed full for {self._timeout:g} s, so this was not sent. Send it "
                    "again, or raise `timeout` or `buffer_bytes`."
                ) from None
        if self.failure is not None:
            raise self._refusal()

    def put(self, parcel: Parcel) -> Parcel:
        self._close_open_parcel()
        self._parcels.append(parcel)
        self.open_parcel = parcel
        if parcel.done is not None:
            self._close_open_parcel()
        if parcel.is_urgent:
            self._hurry.set()
        if self._task is None:
            self._start_draining()
        return parcel

    async def deliver(self, parcel: Parcel) -> int | None:
        """Put a parcel in and wait for its snapshot id. Cancelling the wait does not take it out."""
        parcel.done = asyncio.get_running_loop().create_future()
        self.put(parcel)
        return await parcel.done

    async def let_commits_run(self) -> None:
        """A tight loop of sends would keep commits from starting, and keep the GIL from one that has."""
        if self._is_committing:
            self._writer.store.runtime.sleep(_HANDOVER_SECONDS)
        await asyncio.sleep(0)

    def discard(self, parcel: Parcel) -> None:
        """Delete the files of a parcel that will never be committed."""
        if parcel.staged is not None and not self._is_parents:
            with suppress(ThreadStartError):  # orphan clean-up takes them
                self._writer.store.runtime.submit(partial(self._writer.stager.discard, parcel.staged))

    def take_unheard_refusal(self) -> QueueTablesError | None:
        unheard, self._unheard = self._unheard, None
        return unheard

    def _refusal(self) -> QueueTablesError:
        """The error for whatever comes after the failure."""
        if isinstance(self.failure, FencedError):
            return FencedError(str(self.failure))
        error = CommitFailedError(
            "Not stored, because an earlier commit of this producer failed and its records must keep their "
            f"order. Open a new producer. The earlier failure: {self.failure}"
        )
        error.__cause__ = self.failure
        return error

    def _close_open_parcel(self) -> None:
        self._closed_bytes, self.open_parcel = self._buffered_bytes, None

    def _start_draining(self) -> None:
        self._task = asyncio.create_task(self._drain())
        self._task.add_done_callback(self._drained)

    def _drained(self, task: asyncio.Task[None]) -> None:
        """Parcels are left if they came as the task ended, or if it was cancelled before it began."""
        self._task = None
        if self._parcels:
            self._start_draining()

    async def _drain(self) -> None:
        while self._parcels:
            if self._linger and not any(parcel.is_urgent for parcel in self._parcels):
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._hurry.wait(), self._linger)
            self._hurry.clear()
            parcels = self._taken = self._take()
            deadline = CommitDeadline(self._writer.store, self._timeout)
            try:
                self._acknowledge(parcels, *await self._commit(parcels, deadline))
            except QueueTablesError as error:
                self._fail(parcels, error)
            except Exception as error:  # noqa: BLE001 - handed to all who wait, who would otherwise hang
                self._fail(parcels, deadline.abandon(error))
            except GeneratorExit:  # the event loop has gone, and nobody waits
                raise
            except BaseException as error:
                fate = "was cancelled" if isinstance(error, asyncio.CancelledError) else f"met {error!r}"
                self._fail(parcels, deadline.abandon(RuntimeError(f"The producer's task {fate}.")))
                raise
            finally:
                self._taken = []

    def _take(self) -> list[Parcel]:
        taken = [self._parcels.popleft()]
        stager = taken[0].stager
        while self._parcels and taken[0].staged is None and self._parcels[0].staged is None:
            stager = stager or self._parcels[0].stager
            if self._parcels[0].stager not in (None, stager):  # the schema changed between them
                break
            taken.append(self._parcels.popleft())
        if not self._parcels:
            self._close_open_parcel()
        return taken

    async def _commit(
        self, parcels: list[Parcel], deadline: CommitDeadline
    ) -> tuple[int | None, list[Places]]:
        if not any(parcel.changes_the_table for parcel in parcels):
            return None, []
        work = await self._begin_commit(parcels, deadline)
        self._is_committing = True
        try:
            committed = await result_within(work, self._timeout, deadline.abandon)
        finally:
            self._is_committing = False
        self._closed_bytes -= sum(parcel.size_bytes for parcel in parcels)
        self._room_changed.set()
        return committed

    async def _begin_commit(
        self, parcels: list[Parcel], deadline: CommitDeadline
    ) -> Future[tuple[int, list[Places]]]:
        """Waits for a thread, if they are short."""
        while True:
            try:
                return self._writer.store.runtime.submit(
                    partial(commit_parcels, self._writer, parcels, deadline)
                )
            except ThreadStartError as error:
                if not deadline.remaining:
                    raise deadline.abandon(error) from error
                await asyncio.sleep(_THREAD_RETRY_SECONDS)

    def _fail(self, parcels: Sequence[Parcel], error: QueueTablesError) -> None:
        self.failure = error
        _reject(parcels, error)
        _reject(self._parcels, self._refusal())
        while self._parcels:
            self.discard(self._parcels.popleft())
        self.open_parcel, self._closed_bytes = None, 0
        self._room_changed.set()

    def _acknowledge(self, parcels: Sequence[Parcel], snapshot_id: int | None, places: list[Places]) -> None:
        remaining = iter(places)
        for parcel in parcels:
            is_awaited = parcel.done is not None and not parcel.done.done()
            unheard = [
                error
                for index, error in parcel.refused.items()
                if not (parcel.outcome.refuse(index, error) if parcel.records else is_awaited)
            ]
            if unheard:
                _logger.error("Records for %s were not stored: %s", self._writer.store.name, unheard[0])
                self._unheard = self._unheard or unheard[0]
            if parcel.records:
                parcel.outcome.settle(next(remaining))
            elif parcel.refused:
                _reject([parcel], parcel.refused[0])
            if parcel.done is not None and not parcel.done.done():
                parcel.done.set_result(snapshot_id)


def _reject(parcels: Sequence[Parcel], error: QueueTablesError) -> None:
    for parcel in parcels:
        parcel.outcome.settle(error)
        if parcel.done is not None and not parcel.done.done():
            parcel.done.set_exception(error)
            parcel.done.exception()  # its caller may have been cancelled, and `flush` reports it anyway
