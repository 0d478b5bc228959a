"""The finished files of a folder.

Invariant: only a listing decides; file events just end the wait early. So a lost event delays a file, and
never loses it. Which files a table has taken is not kept here, but in its markers.
"""

import os
import re
import stat
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

from producers._ingest.sources import name_order
from producers.files._load.writers import open_for_writing
from queue_tables import InvalidArgumentError, StorageError
from queue_tables.engine import watch

_POLL_SECONDS = 1.0
_UNFINISHED = re.compile(r"(?is)[._~].*|.*(\.(te?mp|part(ial)?|filepart|(cr)?download|swp)|~)")
_NOT_DATA = re.compile(r"(?i)readme(\.txt|\.rst)?|thumbs\.db|desktop\.ini|.*\.(md|md5|sha\d+|crc)")


class _FileStatus(NamedTuple):
    """What changes when a file is written to."""

    modified_ns: int
    changed_ns: int
    size_bytes: int


class WatchedFolder:
    """A folder whose files are offered one by one, once each version of them is finished."""

    def __init__(
        self, folder: str | os.PathLike[str], settle_seconds: float, should_stop: Callable[[], bool]
    ) -> None:
        if not os.path.isdir(folder):
            raise InvalidArgumentError(
                f"Cannot watch {os.fspath(folder)}: it is not a folder. Check the path."
            )
        self._folder, self._settle_seconds, self._should_stop = Path(folder), settle_seconds, should_stop
        self._changed = threading.Event()
        self._seen: dict[str, tuple[_FileStatus, float]] = {}  # and since when, by our own clock
        self._offered: dict[str, _FileStatus] = {}
        self._ready: deque[str] = deque()

    def __enter__(self) -> Self:
        self._unwatch = watch(os.path.realpath(self._folder), self._on_file)
        return self

    def __exit__(self, *_: object) -> None:
        self._unwatch()

    def _on_file(self, name: str) -> None:
        if not name.startswith("."):
            self._changed.set()

    def next_file(self) -> Path | None:
        """Wait for a file that has not been offered as it is now, the oldest first. None once stopped."""
        while not self._should_stop():
            if not self._ready:
                self._changed.clear()
                wait_seconds = self._look()
                if not self._ready:
                    self._changed.wait(wait_seconds)
            elif _status_of(self._folder / (name := self._ready.popleft())) == self._seen[name][0]:
                self._offered[name] = self._seen[name][0]
                return self._folder / name
        return None

    def offer_again(self, path: Path) -> None:
        self._offered.pop(path.name, None)

    def offer_all_again(self) -> None:
        self._offered.clear()
        self._ready.clear()

    def _look(self) -> float:
        """Queue the finished files, and return the seconds until it is worth looking again."""
        try:
            names = os.listdir(self._folder)
        except OSError as error:
            raise StorageError(f"Cannot list {self._folder}: {error.strerror}. Restore it.") from error
        now, before, self._seen = time.monotonic(), self._seen, {}
        for name in names:
            if _UNFINISHED.fullmatch(name) or _NOT_DATA.fullmatch(name):
                continue
            if status := _status_of(self._folder / name):
                is_unchanged = name in before and before[name][0] == status
                self._seen[name] = before[name] if is_unchanged else (status, now)
        self._offered = {name: status for name, status in self._offered.items() if name in self._seen}
        waits = {
            name: since + self._settle_seconds - now
            for name, (status, since) in self._seen.items()
            if self._offered.get(name) != status
        }
        quiet = {os.path.realpath(self._folder / name): name for name, wait in waits.items() if wait <= 0}
        finished = [quiet[path] for path in quiet.keys() - open_for_writing(quiet)]
        self._ready += sorted(finished, key=lambda name: (self._seen[name][0].modified_ns, name_order(name)))
        return min([_POLL_SECONDS, *(wait for wait in waits.values() if wait > 0)])


def _status_of(path: Path) -> _FileStatus | None:
    """None unless it is a file with something in it."""
    try:
        status = path.stat()
    except OSError:
        return None
    is_filled = stat.S_ISREG(status.st_mode) and status.st_size
    return _FileStatus(status.st_mtime_ns, status.st_ctime_ns, status.st_size) if is_filled else None
