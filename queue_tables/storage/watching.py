"""File events from watchdog, through one observer for the whole process."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

_logger = logging.getLogger("queue_tables")


class _FileEventHandler:
    """A watchdog handler that passes on the names of files."""

    def __init__(self, on_file: Callable[[str], None]) -> None:
        self._on_file = on_file

    def dispatch(self, event: Any) -> None:
        self._on_file(os.path.basename(getattr(event, "dest_path", "") or event.src_path))


class SharedObserver:
    """The process's watchdog observer, which is started on demand and replaced if it dies."""

    def __init__(self) -> None:
        self._forget()
        # A child that is forked in the middle of the imports below would wait for ever to make them itself.
        os.register_at_fork(
            before=lambda: self._lock.acquire(),
            after_in_parent=lambda: self._lock.release(),
            after_in_child=self._forget,
        )

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self.observer: Any = None
        self._listeners: dict[str, int] = {}

    def watch(self, folder: str, on_file: Callable[[str], None]) -> Callable[[], None]:
        """Gives a function that ends the watch. There may be no events at all, so callers also poll."""
        listener = _FileEventHandler(on_file)
        with self._lock:
            # Imported here to keep it off the start-up path of programs that only write.
            from watchdog.events import FileCreatedEvent, FileMovedEvent
            from watchdog.observers import Observer

            try:
                if not self._has_working_observer():
                    self.observer, self._listeners = Observer(), {}
                    self.observer.start()
                events = [FileCreatedEvent, FileMovedEvent]
                handle = self.observer.schedule(listener, folder, event_filter=events)
            except (OSError, RuntimeError) as error:  # the system is short of watches or threads
                _logger.warning("Cannot watch %s (%s); polling it instead.", folder, error)
                return lambda: None
            self._listeners[folder] = self._listeners.get(folder, 0) + 1
            return partial(self._unwatch, self.observer, folder, listener, handle)

    def _has_working_observer(self) -> bool:
        """On Linux an observer outlives its reader thread, which dies if it cannot start a thread of its own.

        watchdog shows that thread only in a private attribute. If an upgrade takes it away, a test fails, and
        the worst that follows is that callers are left to their polling.
        """
        if self.observer is None or not self.observer.is_alive():
            return False
        reader = getattr(self.observer, "_inotify_fd", None)
        if reader is None or reader.is_alive():
            return True
        self.observer.stop()
        return False

    def _unwatch(self, observer: Any, folder: str, listener: _FileEventHandler, handle: Any) -> None:
        # watchdog forgets a watch by itself when its folder is deleted.
        with self._lock, suppress(KeyError):
            if observer is not self.observer:  # it has died, or stayed with the parent process
                return
            self._listeners[folder] -= 1
            if self._listeners[folder]:
                self.observer.remove_handler_for_watch(listener, handle)
            else:
                del self._listeners[folder]
                self.observer.unschedule(handle)


watch = SharedObserver().watch
