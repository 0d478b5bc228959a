"""A thread that maintains a table for as long as a writer is open."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from queue_tables.maintenance.maintainer import Maintainer, MaintenanceReport
from queue_tables.runtime import ThreadStartError, start_thread

_LONGEST_PAUSE_SECONDS = 60.0


class BackgroundMaintenance:
    """A failure here is logged and tried again. It never fails a write."""

    def __init__(self, maintainer: Maintainer) -> None:
        self._maintainer, self._store = maintainer, maintainer.store
        # Waiting lets each merge take many files, so that rows are rewritten fewer times.
        self._interval_seconds = 5.0 if self._store.storage.remote else 1.0
        self._stopping = threading.Event()
        self._thread = start_thread("maintenance", self._run)

    def close(self, timeout: float) -> None:
        """Finish with a last round. Past the timeout the thread is left to it; stopping anywhere is safe."""
        self._stopping.set()
        self._thread.join(timeout)

    def close_in_thread(self, timeout: float) -> Future[None]:
        """The same, for an event loop. With no thread to wait in, the last round is not waited for."""
        self._stopping.set()
        try:
            return self._store.runtime.submit(partial(self.close, timeout))
        except ThreadStartError:
            done: Future[None] = Future()
            done.set_result(None)
            return done

    def _run(self) -> None:
        runtime, pause = self._store.runtime, self._interval_seconds
        while not self._stopping.wait(pause):
            started = runtime.monotonic()
            if self._succeeds(self._step):
                pause = max(0.0, self._interval_seconds - (runtime.monotonic() - started))
            else:
                pause = min(2 * max(pause, self._interval_seconds), _LONGEST_PAUSE_SECONDS)
        self._succeeds(self._maintainer.after_write)

    def _step(self) -> None:
        self._keep_the_schema_trusted()
        if self._store.definition.options.write_only:
            self._maintainer.keep_up()
        else:
            self._maintainer.step(MaintenanceReport())

    def _keep_the_schema_trusted(self) -> None:
        """Spare a quiet writer's next record a round trip to an object store."""
        next_round_ends = self._store.runtime.monotonic() + self._interval_seconds + 1
        if self._store.storage.remote and self._store.schemas.trusted_until < next_round_ends:
            self._store.schemas.refresh()

    def _succeeds(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except BaseException as error:  # noqa: BLE001 - the thread must outlive it, a panic in Rust included
            self._maintainer.log_failure(error)
            return False
        return True
