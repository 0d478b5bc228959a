"""File events, through one watcher for the whole process: inotify on Linux, and watchdog elsewhere."""

import logging
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from queue_tables.runtime import ThreadStartError
from queue_tables.storage.inotify import FolderWatch, Inotify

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
        """Raises OSError or RuntimeError if the system is short of watches or threads."""
        listener = _FileEventHandler(on_file)
        with self._lock:
            # Imported here to keep it off the start-up path of programs that only write.
            from watchdog.events import FileCreatedEvent, FileMovedEvent
            from watchdog.observers import Observer

            if self.observer is None or not self.observer.is_alive():
                self.observer, self._listeners = Observer(), {}
                self.observer.start()
            handle = self.observer.schedule(listener, folder, event_filter=[FileCreatedEvent, FileMovedEvent])
            self._listeners[folder] = self._listeners.get(folder, 0) + 1
            return partial(self._unwatch, self.observer, folder, listener, handle)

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


watcher = Inotify() if sys.platform == "linux" else SharedObserver()


def watch(folder: str, on_file: Callable[[str], None]) -> Callable[[], None]:
    """Pass on the names of new files, or an empty name once some were lost or the folder has gone.

    Gives a function that ends this. There may be no events at all, so callers also poll.
    """
    try:
        return watcher.watch(folder, on_file)
    except (OSError, RuntimeError, ThreadStartError) as error:
        _logger.warning("Cannot watch %s (%s); polling it instead.", folder, error)
        return lambda: None


def is_dependable(unwatch: Callable[[], None]) -> bool:
    """Whether the watch that this function ends is known to report new files, whoever writes them."""
    return isinstance(unwatch, FolderWatch) and unwatch.is_dependable()
