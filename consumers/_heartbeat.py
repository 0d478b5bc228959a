"""The thread that keeps a consumer in its group, however long the event loop is blocked."""

import logging
import threading
from collections.abc import Callable

from queue_tables.errors import DeadlineExceededError, StorageError
from queue_tables.log.group import GroupMember
from queue_tables.log.log import Log

_LOCAL_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.25, 0.75

_logger = logging.getLogger("queue_tables")


class Heartbeat:
    """Calls `notify` when the group has changed, on an error, and every `commit_interval`."""

    def __init__(
        self, log: Log, member: GroupMember, commit_interval: float, notify: Callable[[], None]
    ) -> None:
        self._log, self._member, self._commit_interval, self._notify = log, member, commit_interval, notify
        poll_seconds = _REMOTE_POLL_SECONDS if log.storage.remote else _LOCAL_POLL_SECONDS
        self._pause_seconds = min(poll_seconds, member.beat_seconds / 2)
        self._woken = threading.Event()
        self._is_closed = False
        self.error: Exception | None = None
        self.wake = self._woken.set
        self.thread = threading.Thread(target=self._run, name="queue_tables heartbeat", daemon=True)
        self.thread.start()

    def close(self) -> None:
        self._is_closed = True
        self.wake()

    def _run(self) -> None:
        runtime = self._log.runtime
        stop_watching = self._member.consumer_id.register.watch(self.wake)
        told, told_at = None, runtime.monotonic()
        while not self._is_closed and self.error is None:
            self._tick()
            now = self._member.membership
            news = now.epochs, now.planned, now.is_settled, now.shared_buckets
            if news != told or self.error or runtime.monotonic() - told_at >= self._commit_interval:
                told, told_at = news, runtime.monotonic()
                self._notify()
            self._woken.wait(min(self._pause_seconds, told_at + self._commit_interval - runtime.monotonic()))
            self._woken.clear()
        stop_watching()

    def _tick(self) -> None:
        try:
            self._member.tick()
        except Exception as error:  # noqa: BLE001 - raised to whoever asks for records
            if isinstance(error, DeadlineExceededError) or (
                isinstance(error, StorageError) and error.retriable
            ):
                _logger.warning(
                    "A consumer of %s could not store its position, and will try again: %s",
                    self._log.name,
                    error,
                )
            else:
                self.error = error
