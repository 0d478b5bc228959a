"""The thread that keeps a consumer's buffer filled."""

import math
import threading
from collections.abc import Callable
from typing import NamedTuple

from consumers._failures import as_exception
from consumers._shared_watch import Follower, shared_watches
from queue_tables import StorageError
from queue_tables.engine import TableReader, TableStore, Tail, start_thread

_SHARED_REMOTE_POLL_SECONDS = 10.0  # behind a shared watcher, as each poll costs money


class FetchFailure(NamedTuple):
    """An error that stopped fetching, and when it arose."""

    error: Exception
    at: float  # on the monotonic clock
    fetch_epoch: (
        int  # the tail's count of seeks and changes of buckets, any of which makes the error obsolete
    )


class Fetcher:
    """A thread that waits for commits and fetches their rows into a tail.

    After an error it rests until `retry`. A store that fails for less than `timeout` is not an error.
    Beside other consumers of the table, a shared watcher waits for it, and fetches rows that are already in memory.
    """

    def __init__(self, store: TableStore, tail: Tail, timeout: float, notify: Callable[[], None]) -> None:
        self._reader, self._tail, self._timeout, self._notify = TableReader(store), tail, timeout, notify
        self._monotonic = store.runtime.monotonic
        self._retried = threading.Event()
        self._is_closed = self._has_fetched = False
        self._seen = 0  # the last commit number
        self._failing_since: float | None = None
        self._failure: FetchFailure | None = None
        self.wake = self._reader.wake
        self._fetching = threading.Lock()
        self._follower = Follower(self._offer, self.wake)
        self._shared = shared_watches.join(store, self._follower)
        try:
            self.thread = start_thread("fetcher", self._run)
        except BaseException:
            shared_watches.leave(self._shared, self._follower)
            raise

    @property
    def failure(self) -> FetchFailure | None:
        """The error that stopped fetching, unless the buckets or the position have changed since."""
        failure = self._failure
        return failure if failure is not None and failure.fetch_epoch == self._tail.fetch_epoch else None

    def retry(self) -> None:
        self._failure = self._failing_since = None
        self._retried.set()
        self.wake()

    def close(self) -> None:
        self._is_closed = True
        shared_watches.leave(self._shared, self._follower)
        self._retried.set()
        self._reader.interrupt()

    def _run(self) -> None:
        while not self._is_closed:
            if self.failure is not None:
                self._retried.wait()
                self._retried.clear()
            else:
                self._step()
        self._reader.stop_watching()

    def _step(self) -> None:
        """Wait, unless the last step fetched something, and then fetch."""
        reader, tail, epoch = self._reader, self._tail, self._tail.fetch_epoch
        timeout, self._has_fetched = 0 if self._has_fetched else math.inf, False
        try:
            if self._shared.is_running:
                reader.stop_watching()
                reader.least_pause_seconds = _SHARED_REMOTE_POLL_SECONDS if reader.is_remote else 0.0
            else:
                reader.watch(tail, reads_ahead=True)
                reader.least_pause_seconds = 0.0
            self._seen = reader.wait_for_head(self._seen, timeout).commit_number
            with self._fetching:
                epoch = tail.fetch_epoch  # it may have changed during the wait
                self._has_fetched = not self._is_closed and tail.fetch()
        except BaseException as error:  # noqa: BLE001 - raised to whoever asks for records
            self._seen = reader.known_commit_number
            self._note(error, epoch)
        else:
            self._failing_since = None
        if self._has_fetched:
            self._notify()

    def _offer(self, other: TableReader) -> None:
        """In the shared watcher's thread, which must not wait for storage on one consumer's behalf."""
        is_done = False
        if self._fetching.acquire(blocking=False):
            try:
                if (
                    self._tail.has_fetched_all
                    and self.failure is None
                    and self._reader.take_entries_of(other)
                ):
                    self._seen = self._reader.known_commit_number
                    if self._tail.fetch():
                        self._notify()
                    is_done = self._tail.has_fetched_all
            finally:
                self._fetching.release()
        if not is_done:
            self.wake()

    def _note(self, error: BaseException, fetch_epoch: int) -> None:
        now = self._monotonic()
        self._failing_since = since = self._failing_since or now
        if not (isinstance(error, StorageError) and error.retriable and now - since < self._timeout):
            self._failure = FetchFailure(as_exception(error), now, fetch_epoch)
            self._notify()
