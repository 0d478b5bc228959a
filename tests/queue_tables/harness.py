"""A real folder behind a clock that can jump and a disk that counts, pauses and fails on request."""

import multiprocessing
import time
from pathlib import Path

from consumers import Consumer
from queue_tables.catalog import catalog_on
from queue_tables.engine import store_of
from queue_tables.runtime import Runtime
from queue_tables.storage.disk import Disk
from queue_tables.storage.local import LocalStorage

PATIENCE_SECONDS = 120
WRITE_ONLY = {"write-only": True}  # so that commit n is snapshot n

# Children start from a process that has done the imports and has no threads.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["queue_tables", "producers", "consumers", "pytest"])


class Clock(Runtime):
    """Real time plus the jumps so far."""

    def __init__(self):
        self._ahead_ms = 0

    def now_ms(self):
        return super().now_ms() + self._ahead_ms

    def advance(self, **duration):
        unit_ms = {"seconds": 1000, "minutes": 60_000, "hours": 3_600_000, "days": 86_400_000}
        self._ahead_ms += sum(unit_ms[unit] * count for unit, count in duration.items())


class WatchedDisk(Disk):
    """Lists what it does in `calls`. It does not flush, which only a power cut could reveal."""

    def __init__(self):
        self.calls = []
        self.after_unlink = lambda path: None
        self._hooks = []

    def once(self, moment, text, action):
        """Run `action` at the next "before link", "after link" or "before read" of a path that has `text`.

        `text` may give alternatives, with | between them.
        """
        self._hooks.append((moment, text, action))

    def before_commit(self, action):
        """Run `action` when the next commit is about to be decided, by an entry or by a snapshot."""
        self.once("before link", "/queue/journal/|/snapshot/snapshot-", action)

    def paths(self, call, text=""):
        return [path for name, path in self.calls if name == call and text in path]

    def read(self, path):
        self._reach("before read", path)
        self.calls.append(("read", path))
        return super().read(path)

    def open(self, path):
        self.calls.append(("read", path))
        return super().open(path)

    def create(self, path):
        self.calls.append(("create", path))
        return super().create(path)

    def link(self, source, target):
        self._reach("before link", target)
        super().link(source, target)
        self.calls.append(("link", target))
        self._reach("after link", target)

    def unlink(self, path):
        super().unlink(path)
        self.calls.append(("unlink", path))
        self.after_unlink(path)

    def sync_file(self, descriptor):
        pass

    def sync_folder(self, path):
        self.calls.append(("sync", path))

    def _reach(self, moment, path):
        for hook in self._hooks:
            if hook[0] == moment and any(text in path for text in hook[1].split("|")):
                self._hooks.remove(hook)
                hook[2]()
                return


def catalog_at(folder, clock=None, disk=None):
    return catalog_on(LocalStorage(str(folder), clock or Clock(), disk or WatchedDisk()))


def another_handle(table, clock=None, disk=None):
    """The table as another process would open it, with nothing cached."""
    return catalog_at(Path(table.location).parents[1], clock, disk).table(table.name)


def deciding_file(table, snapshot_id):
    """The end of the path whose creation decides who has that snapshot, if it is a single commit's."""
    store = store_of(table)
    if store.definition.has_journal:
        return f"{store.journal.folder}/{snapshot_id}-1"
    return f"snapshot/snapshot-{snapshot_id}"


def write_each(table, numbers, **arguments):
    for number in numbers:
        table.write([{"n": number}], **arguments)


def numbers(table, **arguments):
    return table.read(["n"], **arguments)["n"].to_pylist()


def snapshot_ids(table):
    return table.snapshots()["snapshot_id"].to_pylist()


def file_ranges(table):
    return [(file["start_offset"], file["end_offset"]) for file in table.files().to_pylist()]


def stored(table, pattern="**/*"):
    return sorted(path for path in Path(table.location).glob(pattern) if path.is_file())


def room_on_disk(table):
    return sum(path.stat().st_blocks * 512 for path in stored(table))


def data_files(table):
    return stored(table, "**/data-*")


def live_paths(table):
    return [Path(table.location, path) for path in table.files()["path"].to_pylist()]


def flip(path, index, mask=0x01):
    """Flipping the same bits again repairs the file."""
    with path.open("r+b") as file:
        file.seek(index)
        byte = file.read(1)[0]
        file.seek(index)
        file.write(bytes([byte ^ mask]))


async def consumed(table, consumer_id=None, **arguments):
    """The bucket, offset and number of each record up to the present end."""
    async with Consumer(table, consumer_id, follow=False, **arguments) as consumer:
        return [(record.bucket, record.offset, record.value["n"]) async for record in consumer]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("The condition never came true.")
        time.sleep(0.02)


def fail_with(code):
    def fail():
        raise OSError(code, "injected")

    return fail
