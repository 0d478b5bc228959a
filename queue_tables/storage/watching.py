"""File events from watchdog, through one observer for the whole process."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_logger = logging.getLogger("queue_tables")


class _Listener:
    def __init__(self, on_file: Callable[[str], None]) -> None:
        self._on_file = on_file

    def dispatch(self, event: Any) -> None:
        self._on_file(os.path.basename(getattr(event, "dest_path", "") or event.src_path))


class _SharedObserver:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._observer: Any = None
        self._listeners: dict[str, int] = {}

    def watch(self, folder: str, on_file: Callable[[str], None]) -> Callable[[], None]:
        # Imported here to keep it off the start-up path of programs that only write.
        from watchdog.events import FileCreatedEvent, FileMovedEvent
        from watchdog.observers import Observer

        listener = _Listener(on_file)
        with self._lock:
            if self._observer is None:
                self._observer = Observer()
                self._observer.start()
            try:
                events = [FileCreatedEvent, FileMovedEvent]
                handle = self._observer.schedule(listener, folder, event_filter=events)
            except OSError as error:
                _logger.warning("Cannot watch %s (%s); polling it instead.", folder, error)
                return lambda: None
            self._listeners[folder] = self._listeners.get(folder, 0) + 1
        return lambda: self._unwatch(folder, listener, handle)

    def _unwatch(self, folder: str, listener: _Listener, handle: Any) -> None:
        # watchdog forgets a watch by itself when its folder is deleted.
        with self._lock, suppress(KeyError):
            self._listeners[folder] -= 1
            if self._listeners[folder]:
                self._observer.remove_handler_for_watch(listener, handle)
            else:
                del self._listeners[folder]
                self._observer.unschedule(handle)


_shared = _SharedObserver()
os.register_at_fork(after_in_child=_shared.forget)
watch = _shared.watch
