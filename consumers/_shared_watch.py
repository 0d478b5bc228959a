"""One watcher for all of a process's consumers of a table, however each has opened it.

It only saves work. Each consumer still polls now and then, and meets any error itself.
"""

import logging
from collections.abc import Callable, Hashable
from typing import NamedTuple

from queue_tables import StorageError
from queue_tables.engine import TableReader, TableStore, ThreadStartError, forks, start_thread

_logger = logging.getLogger("queue_tables")


class Follower(NamedTuple):
    """A consumer as the shared watcher knows it."""

    offer: Callable[[TableReader], None]  # is given the reader that has found a new head
    wake: Callable[[], None]


class SharedWatch:
    """The consumers of one table. While there are several, a thread of its own waits for commits."""

    def __init__(self) -> None:
        self.followers: tuple[Follower, ...] = ()
        self._reader: TableReader | None = None

    @property
    def is_running(self) -> bool:
        return self._reader is not None

    def add(self, follower: Follower, store: TableStore) -> None:
        self.followers = (*self.followers, follower)
        if len(self.followers) > 1 and self._reader is None:
            reader = self._reader = TableReader(store)
            try:
                start_thread("watcher", lambda: self._run(reader))
            except ThreadStartError:
                self._reader = None
            self._wake_all()

    def remove(self, follower: Follower) -> None:
        self.followers = tuple(one for one in self.followers if one is not follower)
        if len(self.followers) < 2 and (reader := self._reader) is not None:
            self._reader = None
            reader.interrupt()
            self._wake_all()

    def _run(self, reader: TableReader) -> None:
        seen = 0, 0
        try:
            reader.watch(reads_ahead=True)
            while self._reader is reader:
                seen = self._step(reader, seen)
        except BaseException as error:  # noqa: BLE001 - each consumer goes back to watching by itself
            _logger.debug("The shared watcher of %s has stopped: %r", reader.store.name, error)
        finally:
            if self._reader is reader:
                self._reader = None
                self._wake_all()
            reader.stop_watching()

    def _step(self, reader: TableReader, seen: tuple[int, int]) -> tuple[int, int]:
        """Wait once. Takes and gives the last commit and the last snapshot that have been offered."""
        try:
            head = reader.wait_for_head(seen[0])
        except StorageError as error:
            if not error.retriable:
                raise
            self._wake_all()
            return reader.known_commit_number, -1
        if (found := (head.commit_number, head.last_snapshot_id)) != seen:
            for follower in self.followers:
                follower.offer(reader)
        return found

    def _wake_all(self) -> None:
        for follower in self.followers:
            follower.wake()


class SharedWatches:
    """A process's shared watches, by table."""

    def __init__(self) -> None:
        self._forget()
        self._lock = forks.Lock()
        forks.after_fork(self._forget)

    def _forget(self) -> None:
        self._by_table: dict[Hashable, SharedWatch] = {}

    def join(self, store: TableStore, follower: Follower) -> SharedWatch:
        with self._lock:
            watch = self._by_table.setdefault(TableReader(store).sharing_key, SharedWatch())
            watch.add(follower, store)
            return watch

    def leave(self, watch: SharedWatch, follower: Follower) -> None:
        with self._lock:
            watch.remove(follower)
            if not watch.followers:
                self._by_table = {key: one for key, one in self._by_table.items() if one is not watch}


shared_watches = SharedWatches()
