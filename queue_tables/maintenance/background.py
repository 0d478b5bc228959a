"""A thread that maintains a table for as long as a writer is open."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial

from queue_tables.runtime import Deadline, Runtime, ThreadStartError, start_thread

_LONGEST_PAUSE_SECONDS = 60.0


class BackgroundMaintenance:
    """A thread that calls `step` at intervals, and `last_step` when it is closed.

    `on_close` comes before that, and does not wait for a long step to end.

    A failure goes to `on_failure`, and the step is tried again after a longer pause. It never fails a write.
    """

    def __init__(
        self,
        runtime: Runtime,
        interval_seconds: float,
        step: Callable[[], None],
        on_close: Callable[[], None],
        last_step: Callable[[], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._runtime, self._interval_seconds, self._on_failure = runtime, interval_seconds, on_failure
        self._stopping, self._on_close = threading.Event(), on_close
        self._is_in_step = False
        self._thread = start_thread("maintenance", partial(self._run, step, last_step))

    def close(self, timeout: float) -> None:
        """Finish with the last step. Past the timeout the thread is left to it; stopping anywhere is safe."""
        deadline = Deadline(self._runtime, timeout)
        self._stopping.set()
        with suppress(ThreadStartError):  # then it is left to our own thread
            if self._is_in_step:
                wait([self._runtime.submit(partial(self._succeeds, self._on_close))], timeout)
        self._thread.join(deadline.remaining)

    def close_in_thread(self, timeout: float) -> Future[None]:
        """The same, for an event loop. With no thread to wait in, the last step is not waited for."""
        self._stopping.set()
        try:
            return self._runtime.submit(partial(self.close, timeout))
        except ThreadStartError:
            done: Future[None] = Future()
            done.set_result(None)
            return done

    def _run(self, step: Callable[[], None], last_step: Callable[[], None]) -> None:
        pause = self._interval_seconds
        while not self._stopping.wait(pause):
            started = self._runtime.monotonic()
            self._is_in_step = True
            has_succeeded, self._is_in_step = self._succeeds(step), False
            if has_succeeded:
                pause = max(0.0, self._interval_seconds - (self._runtime.monotonic() - started))
            else:
                pause = min(2 * max(pause, self._interval_seconds), _LONGEST_PAUSE_SECONDS)
        self._succeeds(self._on_close)
        self._succeeds(last_step)

    def _succeeds(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except BaseException as error:  # noqa: BLE001 - the thread must outlive it, a panic in Rust included
            self._on_failure(error)
            return False
        return True
