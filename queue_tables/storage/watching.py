"""File events from watchdog, through one observer for the whole process."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

# File systems that only this machine's kernel writes to, so that it can report every change.
_LOCAL_FILE_SYSTEMS = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
_MOUNTS = Path("/proc/self/mounts")

_logger = logging.getLogger("queue_tables")


@dataclass(eq=False)
class _Watch:
    """The function that ends a watch, with what tells whether that still works."""

    end: Callable[[], None]
    is_observed: Callable[[], bool]
    folder: str
    status: os.stat_result
    is_local: bool | None = None

    def __call__(self) -> None:
        self.end()


def is_dependable(watch: Callable[[], None]) -> bool:
    """Whether a watch is known to report new files, whoever writes them. Takes what `watch` gave."""
    if isinstance(watch, _Watch) and watch.is_observed():
        with suppress(OSError):
            if watch.is_local is None:
                watch.is_local = _file_system_of(watch.folder) in _LOCAL_FILE_SYSTEMS
            return watch.is_local and os.path.samestat(watch.status, os.stat(watch.folder))
    return False


def _file_system_of(folder: str) -> str:
    """Its type. Raises OSError except on Linux."""
    path, types = Path(folder).resolve(), {}
    for line in _MOUNTS.read_bytes().splitlines():
        _, place, kind, *_ = line.split(b" ")
        types[os.fsdecode(place.decode("unicode_escape").encode("latin-1"))] = os.fsdecode(kind)
    return next((types[str(one)] for one in (path, *path.parents) if str(one) in types), "")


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
                if not self._works(self.observer):
                    if self.observer is not None and self.observer.is_alive():
                        self.observer.stop()
                    self.observer, self._listeners = Observer(), {}
                    self.observer.start()
                events = [FileCreatedEvent, FileMovedEvent]
                status = os.stat(folder)
                handle = self.observer.schedule(listener, folder, event_filter=events)
            except (OSError, RuntimeError) as error:  # the system is short of watches or threads
                _logger.warning("Cannot watch %s (%s); polling it instead.", folder, error)
                return lambda: None
            self._listeners[folder] = self._listeners.get(folder, 0) + 1
            end = partial(self._unwatch, self.observer, folder, listener, handle)
            return _Watch(end, partial(self._works, self.observer), folder, status)

    def _works(self, observer: Any) -> bool:
        """On Linux an observer outlives its reader thread, which dies if it cannot start a thread of its own.

        watchdog shows that thread only in a private attribute. If an upgrade takes it away, a test fails, and
        the worst that follows is that callers are left to their polling.
        """
        if observer is None or observer is not self.observer or not observer.is_alive():
            return False
        reader = getattr(observer, "_inotify_fd", None)
        return reader is None or bool(reader.is_alive())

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
