"""An object store that is consistent and durable, behind a network that is neither."""

from bisect import bisect_left, insort
from contextlib import contextmanager
from functools import partial

import pyarrow as pa

from queue_tables.errors import StorageError
from queue_tables.storage.base import FileInfo, StagedFile, Storage
from tests.simulation.scheduler import EPOCH_MS

MAX_PUT_DELAY_SECONDS = 5.0
_LAST_CHARACTER = "\U0010ffff"


class Bucket:
    """What all processes share. `observer` is told of each key that is published or removed."""

    def __init__(self, scheduler, faults, observer):
        self.scheduler, self.faults, self._observer = scheduler, faults, observer
        self.objects = {}  # by key: the content, and when it was put
        self._keys = []  # in order

    def storage_for(self, process):
        return SimulatedStore(self, process, "")

    def peek(self, path):
        return self.objects.get(path, (None,))[0]

    def is_durable(self, path):
        return path in self.objects

    def paths(self):
        return list(self.objects)

    def back_up(self, folder):
        return {key: value for key, value in self.objects.items() if key.startswith(folder)}

    def restore(self, folder, backup):
        self.objects = {
            key: value for key, value in self.objects.items() if not key.startswith(folder)
        } | backup
        self._keys = sorted(self.objects)

    def keys_under(self, prefix):
        return self._keys[bisect_left(self._keys, prefix) : bisect_left(self._keys, prefix + _LAST_CHARACTER)]

    def put(self, key, data, process, *, is_exclusive):
        if is_exclusive and key in self.objects:
            return False
        if key not in self.objects:
            insort(self._keys, key)
        self.objects[key] = data, EPOCH_MS + 1000 * int(self.scheduler.now)
        self._observer.published(key, data, process)
        return True

    def delete(self, key):
        if self.objects.pop(key, None):
            del self._keys[bisect_left(self._keys, key)]
            self._observer.deleted(key)


class SimulatedStore(Storage):
    remote = True

    def __init__(self, bucket, process, prefix):
        self.location, self.runtime = f"s3://simulated/{prefix}".rstrip("/"), process
        self._bucket, self._faults, self._prefix = bucket, bucket.faults, prefix

    def child(self, folder):
        return SimulatedStore(self._bucket, self.runtime, f"{self._prefix}{folder}/")

    def parent(self):
        above = "".join(f"{name}/" for name in self._prefix.split("/")[:-2])
        return SimulatedStore(self._bucket, self.runtime, above)

    def read(self, path):
        self._begin("get", path)
        return self._bucket.peek(self._prefix + path)

    def open(self, path, size_bytes):
        return pa.BufferReader(self.require(path))

    def write_all(self, files):
        self.runtime.map(lambda path: self.put(path, files[path], is_exclusive=False), list(files))

    @contextmanager
    def write_stream(self, path):
        pieces = []
        yield pieces.append
        self.put(path, b"".join(pieces), is_exclusive=False)

    def stage(self, path, data, alongside):
        self.write_all(alongside)
        return StagedFile(lambda while_syncing=None: self.put(path, data, is_exclusive=True), lambda: None)

    def replace(self, path, data, *, durable):
        self.put(path, data, is_exclusive=False)

    def put(self, path, data, *, is_exclusive):
        self._begin("put if absent" if is_exclusive else "put", path, is_decisive=is_exclusive)
        if self._faults.is_full:
            raise StorageError(f"Cannot write {self.describe(path)}: the store is full.")
        apply = partial(self._bucket.put, self._prefix + path, data, self.runtime, is_exclusive=is_exclusive)
        if self._faults.happens("late put", is_decisive=is_exclusive):
            delay_seconds = MAX_PUT_DELAY_SECONDS * self.runtime.random.random() ** 4
            self._bucket.scheduler.call_later(delay_seconds, apply)
            raise StorageError(f"Cannot write {self.describe(path)}: the request timed out.")
        is_stored = apply()
        if is_exclusive:
            self._begin("reply", path, is_decisive=True)
        self._maybe_lose_reply(path, is_decisive=is_exclusive)
        return is_stored and not (
            is_exclusive and self._faults.happens("exists against own write", is_decisive=True)
        )

    def delete(self, paths):
        self.runtime.map(self._delete, paths)

    def names(self, folder):
        return [rest for rest in self._list(folder) if "/" not in rest]

    def folders(self, folder):
        return sorted({rest.partition("/")[0] for rest in self._list(folder) if "/" in rest})

    def walk(self, folder):
        paths = [f"{folder}/{rest}".lstrip("/") for rest in self._list(folder)]
        objects = [self._bucket.objects[self._prefix + path] for path in paths]
        return [FileInfo(path, len(data), ms) for path, (data, ms) in zip(paths, objects, strict=True)]

    def sync(self, folder):
        pass

    def remove_tree(self, folder, *, last):
        paths = [file.path for file in self.walk(folder)]
        self.delete([path for path in paths if not path.startswith(f"{folder}/{last}")])
        self.delete(paths)

    def _delete(self, path):
        self._begin("delete", path)
        self._bucket.delete(self._prefix + path)
        self._maybe_lose_reply(path)

    def _list(self, folder):
        self._begin("list", folder)
        prefix = f"{self._prefix}{folder}/" if folder else self._prefix
        return [key[len(prefix) :] for key in self._bucket.keys_under(prefix)]

    def _begin(self, operation, path, *, is_decisive=False):
        if self._faults.before(self.runtime, operation, self._prefix + path, is_decisive=is_decisive):
            raise StorageError(f"Cannot {operation} {self.describe(path)}: the store is unavailable.")

    def _maybe_lose_reply(self, path, *, is_decisive=False):
        if self._faults.happens("lost reply", is_decisive=is_decisive):
            raise StorageError(f"Cannot write {self.describe(path)}: the connection was reset.")
