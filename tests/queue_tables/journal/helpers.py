"""Making a journal that stays uncut, and looking at it."""

import errno
import os
from pathlib import Path

from queue_tables.engine import TableWriter, store_of
from queue_tables.runtime import Runtime, ThreadStartError
from tests.queue_tables.harness import WRITE_ONLY, WatchedDisk, another_handle

NEVER_DUE = {**WRITE_ONLY, "queue.snapshot-interval": "1000 d"}


class Threadless(Runtime):
    """A process that starts no job in the background, so each commit leaves what a kill right after it would."""

    def __init__(self, clock):
        self.now_ms, self.monotonic = clock.now_ms, clock.monotonic

    def submit(self, function):
        raise ThreadStartError("injected")


class RefusingDisk(WatchedDisk):
    """It creates no file or folder whose path has `text`. When read-only, it deletes none either."""

    def __init__(self, code=errno.EROFS, text=""):
        super().__init__()
        self.code, self.text = code, text

    def create(self, path):
        self._refuse(path)
        return super().create(path)

    def make_folder(self, path):
        if not self.is_folder(path):
            self._refuse(path)
        super().make_folder(path)

    def unlink(self, path):
        if self.code == errno.EROFS:
            self._refuse(path)
        super().unlink(path)

    def _refuse(self, path):
        if self.code and self.text in path:
            raise OSError(self.code, os.strerror(self.code))


class Appender:
    """A writer in a process of its own, which commits as a producer does but neither cuts in time nor closes."""

    def __init__(self, table, producer_id=None, *, disk=None):
        self.table = another_handle(table, Threadless(store_of(table).runtime), disk)
        self.writer = TableWriter(store_of(self.table), producer_id, follows_renames=True, uses_journal=True)

    def append(self, rows, **arguments):
        """Returns the id of the snapshot that will hold the rows."""
        stager, pieces = self.writer.check(rows)
        return self.writer.append(stager.stage(pieces), **arguments).snapshot_id

    def append_each(self, numbers):
        return [self.append({"n": number}) for number in numbers]


def reopened(table, disk=None):
    """Another process's handle, with the same clock."""
    return another_handle(table, store_of(table).runtime, disk)


def journal_folder(table):
    return Path(table.location, store_of(table).journal.folder)


def entries(table):
    """Their names in order, with any stray that a writer put into a trimmed slot."""
    names = (path.name for path in journal_folder(table).glob("[0-9]*"))
    return sorted(names, key=lambda name: [int(part) for part in name.split("-")])


def added_rows(table):
    return table.snapshots()["added_rows"].to_pylist()


def in_order(numbers):
    """What `consumed` gives for one bucket without gaps."""
    return [(0, offset, number) for offset, number in enumerate(numbers)]
