"""The thread that keeps a consumer's buffer filled."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from consumers._failures import as_exception
from queue_tables import StorageError
from queue_tables.core.metadata.snapshots import SNAPSHOT_FOLDER, snapshot_path
from queue_tables.core.read.tail import Tail
from queue_tables.engine import Lock, TableStore, start_thread

_LOCAL_POLL_SECONDS = 0.25  # behind file events, which can be lost, and which network file systems never send
_REMOTE_POLL_SECONDS = (0.025, 1.0)  # a tenth of the time since the last commit, within these bounds
_MEETING_SECONDS = 0.003
_MEETING_POLL_SECONDS = 0.0001

_meeting = Lock()  # many threads at it would only take the GIL from each other


class Failure(NamedTuple):
    """An error, with the time on the monotonic clock and the tail's course at which it arose."""

    error: Exception
    at: float
    course: int


class Fetcher:
    """After an error it rests until `retry`. A store that fails for less than `timeout` is not an error."""

    def __init__(self, store: TableStore, tail: Tail, timeout: float, notify: Callable[[], None]) -> None:
        self._store, self._tail, self._timeout, self._notify = store, tail, timeout, notify
        self._woken = threading.Event()
        self._is_closed = False
        self._staged_path: str | None = None
        self._failing_since: float | None = None
        self._head_id, self._head_changed_at = 0, store.runtime.monotonic()
        self._stop_watching: Callable[[], None] | None = None
        self._failure: Failure | None = None
        self.wake = self._woken.set
        self.thread = start_thread("fetcher", self._run)

    @property
    def failure(self) -> Failure | None:
        """None also if the buckets or the position have changed since."""
        failure = self._failure
        return failure if failure is not None and failure.course == self._tail.course else None

    def retry(self) -> None:
        self._failure = self._failing_since = None
        self.wake()

    def close(self) -> None:
        self._is_closed = True
        self.wake()

    def _run(self) -> None:
        while not self._is_closed:
            if self.failure is not None or not self._step():
                self._woken.wait(self._pause_seconds())
                self._woken.clear()
        if self._stop_watching is not None:
            self._stop_watching()

    def _expect(self, staged_path: str) -> None:
        self._staged_path = staged_path
        self.wake()

    def _meet_staged_commit(self) -> None:
        """Read a commit's files while its writer syncs them, and then look for it sooner than an event can tell."""
        store, path, self._staged_path = self._store, self._staged_path, None
        if path is None or not self._tail.can_read_ahead or not _meeting.acquire(blocking=False):
            return
        try:
            if coming := store.snapshots.staged(path):
                self._tail.read_ahead([coming])
                ends = store.runtime.monotonic() + _MEETING_SECONDS
                while (
                    store.storage.read(snapshot_path(coming.id)) is None and store.runtime.monotonic() < ends
                ):
                    store.runtime.sleep(_MEETING_POLL_SECONDS)
        finally:
            _meeting.release()

    def _step(self) -> bool:
        course = self._tail.course
        try:
            if self._stop_watching is None:
                self._stop_watching = self._store.storage.watch(SNAPSHOT_FOLDER, self.wake, self._expect)
            self._meet_staged_commit()
            self._store.snapshots.poll(self._tail.read_ahead)
            fetched = self._tail.fetch()
        except BaseException as error:  # noqa: BLE001 - raised to whoever asks for records
            now = self._store.runtime.monotonic()
            self._failing_since = self._failing_since or now
            may_pass = (
                isinstance(error, StorageError)
                and error.retriable
                and now - self._failing_since < self._timeout
            )
            if not may_pass:
                self._failure = Failure(as_exception(error), now, course)
                self._notify()
            return False
        self._failing_since = None
        if fetched:
            self._notify()
        return fetched

    def _pause_seconds(self) -> float:
        if not self._store.storage.remote:
            return _LOCAL_POLL_SECONDS
        now = self._store.runtime.monotonic()
        if self._head_id != self._store.snapshots.head.id:
            self._head_id, self._head_changed_at = self._store.snapshots.head.id, now
        shortest, longest = _REMOTE_POLL_SECONDS
        return min(max((now - self._head_changed_at) / 10, shortest), longest)
