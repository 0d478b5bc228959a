"""Maintaining a table in the background, for as long as a writer is open."""

import math
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial

from queue_tables.core.metadata.snapshots import SNAPSHOT_FOLDER
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import QueueTablesError
from queue_tables.jobs import RecurringJob
from queue_tables.maintenance.releasing import ReleaseJob
from queue_tables.runtime import Deadline, ThreadStartError

_LONGEST_RETRY_SECONDS = 60.0
STEPS_BEFORE_RESTING = 10
_PATIENCE_SECONDS = 5.0
_HEARING_SECONDS = 0.1


class BackgroundMaintenance:
    """A job that calls `step` at intervals, and `last_step` when it is closed.

    `on_close` comes before that, and does not wait for a long step to end.

    `step` returns how long the table may be left alone. Once the table is quiet, the pauses double up to that,
    until this process makes or sees a commit. It also owns a `ReleaseJob`. A table's first delayed record makes a
    snapshot, so while it rests it listens for those.

    A failure goes to `on_failure`, and the step is tried again after a longer pause. It never fails a write.
    Once the table is gone, nothing is tried or reported, unless a commit shows that it is back.
    """

    def __init__(
        self,
        store: TableStore,
        interval_seconds: float,
        step: Callable[[], float],
        on_close: Callable[[], None],
        last_step: Callable[[], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._store, self._runtime, self._interval_seconds = store, store.runtime, interval_seconds
        self._step, self._on_close, self._last_step, self._on_failure = step, on_close, last_step, on_failure
        self._is_stopping = self._is_in_step = False
        self._commit_number = store.known_commit_number
        self._quiet_seconds = self._retry_seconds = 0.0
        self._job = RecurringJob(store.runtime, "maintenance", self._run, _PATIENCE_SECONDS)
        self._unwatch: Callable[[], None] | None = None
        self._releases = ReleaseJob(store)
        try:
            self._job.start(interval_seconds)
        except ThreadStartError:
            self._releases.close()
            raise
        store.commit_listeners.add(self._note_commit)

    def close(self, timeout: float) -> None:
        """Finish with the last step. Past the timeout the job is left to it; stopping anywhere is safe."""
        deadline = Deadline(self._runtime, timeout)
        self._stop()
        with suppress(ThreadStartError):  # then it is left to the job
            if self._is_in_step:
                wait([self._runtime.submit(partial(self._attempt, self._on_close))], timeout)
        self._job.wait(deadline.remaining)
        self._releases.close(deadline.remaining)

    def close_in_thread(self, timeout: float) -> Future[None]:
        """The same, for an event loop. With no thread to wait in, the last step is not waited for."""
        self._stop()
        try:
            return self._runtime.submit(partial(self.close, timeout))
        except ThreadStartError:
            done: Future[None] = Future()
            done.set_result(None)
            return done

    def _stop(self) -> None:
        self._is_stopping = True
        self._releases.close()
        self._store.commit_listeners.discard(self._note_commit)
        self._job.wake()

    def _note_commit(self) -> None:
        if not self._retry_seconds:
            self._job.wake(within=self._interval_seconds)

    def _run(self) -> float | None:
        if self._is_stopping:
            self._listen(is_resting=False)
            self._attempt(self._on_close)
            self._attempt(self._last_step)
            return None
        started, interval = self._runtime.monotonic(), self._interval_seconds
        self._is_in_step = True
        longest, self._is_in_step = self._attempt(self._step), False
        self._releases.look()
        if longest is None and self._store.schemas.is_dropped:
            self._retry_seconds = 0.0  # so that a commit wakes it: the disk may only have been unmounted
            self._attempt(partial(self._listen, is_resting=False))
            return math.inf
        if longest is None:
            self._retry_seconds = min(2 * max(self._retry_seconds, interval), _LONGEST_RETRY_SECONDS)
            return self._retry_seconds
        self._retry_seconds = 0.0
        if not longest or self._commit_number != self._store.known_commit_number:
            self._commit_number, self._quiet_seconds = self._store.known_commit_number, 0.0
        is_resting = self._quiet_seconds >= STEPS_BEFORE_RESTING * interval
        pause = max(interval, min(self._quiet_seconds, longest)) if is_resting else interval
        self._quiet_seconds += pause
        self._attempt(partial(self._listen, is_resting=is_resting))
        return max(0.0, pause - (self._runtime.monotonic() - started))

    def _listen(self, *, is_resting: bool) -> None:
        if is_resting and self._unwatch is None and self._store.definition.may_journal:
            wake = partial(self._job.wake, within=_HEARING_SECONDS)
            self._unwatch = self._store.storage.watch(SNAPSHOT_FOLDER, wake)
        elif not is_resting and (unwatch := self._unwatch) is not None:
            self._unwatch = None
            unwatch()

    def _attempt(self, work: Callable[[], float | None]) -> float | None:
        try:
            return work()
        except BaseException as error:  # noqa: BLE001 - the job must outlive it, a panic in Rust included
            if not self._is_table_gone():
                self._on_failure(error)
            return None

    def _is_table_gone(self) -> bool:
        with suppress(QueueTablesError):
            self._store.schemas.check_identity()
        return self._store.schemas.is_dropped
