"""A disk that keeps only what was synced, under the real LocalStorage.

A file's content and each of a folder's entries become durable separately. A power cut leaves every unsynced
entry in any of the states that it has had since its folder was synced, and cuts unsynced content anywhere.
A file's failed sync is reported once, and its content then never becomes durable. A folder's makes the disk
read-only.
"""

import errno
import os
from dataclasses import dataclass, field

import pyarrow as pa

from queue_tables.storage.disk import Disk
from queue_tables.storage.local import LocalStorage

_ROOT = "/warehouse"


@dataclass
class _File:
    modified_ms: int
    data: bytes = b""
    synced_size: int = 0
    has_failed_sync: bool = False

    def synced_copy(self):
        return _File(self.modified_ms, self.data, len(self.data))


@dataclass
class _Folder:
    entries: dict = field(default_factory=dict)
    earlier: dict = field(default_factory=dict)  # by name, what it has been since the last sync

    def set(self, name, node):
        self.earlier.setdefault(name, []).append(self.entries.pop(name, None))
        if node is not None:
            self.entries[name] = node

    def synced_copy(self):
        return _Folder({name: node.synced_copy() for name, node in self.entries.items()})

    def files(self, prefix):
        for name, node in self.entries.items():
            if isinstance(node, _Folder):
                yield from node.files(f"{prefix}{name}/")
            else:
                yield prefix + name

    def cut_power(self, random):
        for name, states in self.earlier.items():
            node = random.choice([*states, self.entries.pop(name, None)])
            if node is not None:
                self.entries[name] = node
        self.earlier = {}
        for node in self.entries.values():
            if isinstance(node, _Folder):
                node.cut_power(random)
            elif node.synced_size < len(node.data):
                size = random.randint(node.synced_size, len(node.data))
                node.synced_size = random.choice((node.synced_size, size, len(node.data)))
                node.data = node.data[: node.synced_size]


class Drive:
    """What all processes share. `observer` is told of each name that is published or removed."""

    def __init__(self, scheduler, faults, observer):
        self.scheduler, self.faults, self.observer = scheduler, faults, observer
        self._warehouse = _Folder()
        self._top = _Folder({_ROOT[1:]: self._warehouse})

    def storage_for(self, process):
        return LocalStorage(_ROOT, process, SimulatedDisk(self, process))

    def peek(self, path):
        node = self.find(f"{_ROOT}/{path}")
        return None if node is None else node.data

    def is_durable(self, path):
        """Whether the name is there, and no power cut can take it."""
        folder, _, name = f"{_ROOT}/{path}".rpartition("/")
        return self.peek(path) is not None and name not in self.find(folder).earlier

    def paths(self):
        return list(self._warehouse.files(""))

    def cut_power(self):
        self._top.cut_power(self.scheduler.random)

    def back_up(self, folder):
        """A durable copy of a table's folder, as a snapshot of the file system would take it."""
        return self.find(f"{_ROOT}/{folder}").synced_copy()

    def restore(self, folder, backup):
        parent, _, name = f"{_ROOT}/{folder}".rstrip("/").rpartition("/")
        self.find(parent).entries[name] = backup.synced_copy()

    def find(self, path):
        node = self._top
        for name in path.split("/"):
            if name and node is not None:
                node = node.entries.get(name)
        return node


class SimulatedDisk(Disk):
    """One process's system calls. A descriptor is the file itself."""

    def __init__(self, drive, process):
        self._drive, self._process = drive, process
        self._has_linked = False

    def read(self, path):
        self._begin("read", path)
        return self._existing(path).data

    def open(self, path):
        return pa.BufferReader(self.read(path))

    def create(self, path):
        self._begin("create", path, needs_space=True)
        file = _File(self._drive.scheduler.wall_ms)
        self._set(path, file)
        return file

    def write(self, descriptor, data):
        self._begin("write", "")
        if self._drive.faults.is_full:
            descriptor.data += data[: len(data) // 2]
            raise _error(errno.ENOSPC)
        descriptor.data += data

    def sync_file(self, descriptor):
        self._begin("sync file", "")
        if self._drive.faults.happens("failed file sync"):
            descriptor.has_failed_sync = True
            raise _error(errno.EIO)
        if not descriptor.has_failed_sync:
            descriptor.synced_size = len(descriptor.data)

    def close(self, descriptor):
        pass

    def sync_folder(self, path):
        is_after_link, self._has_linked = self._has_linked, False
        if is_after_link:
            self._drive.faults.before_name_is_synced(self._process)
        self._begin("sync folder", path, is_decisive=is_after_link)
        if self._drive.faults.happens("journal aborted", is_decisive=is_after_link):
            self._drive.faults.abort_journal()
            raise _error(errno.EROFS)
        self._existing(path).earlier.clear()

    def link(self, source, target):
        self._begin("link", target, needs_space=True, is_decisive=True)
        file = self._existing(source)
        if self._drive.find(target) is not None:
            raise _error(errno.EEXIST)
        self._has_linked = True
        self._publish(target, file)

    def rename(self, source, target):
        self._begin("rename", target, needs_space=True)
        node = self._existing(source)
        self._set(source, None)
        self._publish(target, node)

    def unlink(self, path):
        self._begin("unlink", path)
        self._existing(path)
        self._set(path, None)
        self._drive.observer.deleted(_relative(path))

    def make_folder(self, path):
        self._begin("make folder", path, needs_space=True)
        if self._drive.find(path) is not None:
            raise _error(errno.EEXIST)
        self._set(path, _Folder())

    def remove_folder(self, path):
        self._begin("remove folder", path)
        if self._existing(path).entries:
            raise _error(errno.ENOTEMPTY)
        self._set(path, None)

    def is_folder(self, path):
        self._process.require_life()
        return isinstance(self._drive.find(path), _Folder)

    def names(self, path):
        self._begin("list", path)
        return list(self._existing(path).entries)

    def folders(self, path):
        return [name for name in self.names(path) if self.is_folder(f"{path}/{name}")]

    def other_spelling(self, path):
        return None

    def walk(self, path):
        self._begin("walk", path)
        folder = self._drive.find(path)
        for name, node in list(folder.entries.items()) if folder else ():
            if isinstance(node, _Folder):
                yield from self.walk(f"{path}/{name}")
            elif name in folder.entries:
                yield f"{path}/{name}", len(node.data), node.modified_ms

    def remove_tree(self, path):
        self._begin("remove tree", path)
        self._set(path, None)

    def watch(self, path, on_change):
        return lambda: None

    def _begin(self, operation, path, *, needs_space=False, is_decisive=False):
        faults = self._drive.faults
        if faults.before(self._process, operation, _relative(path), is_decisive=is_decisive):
            raise _error(errno.EIO)
        if faults.is_read_only and operation not in ("read", "list", "walk"):
            raise _error(errno.EROFS)
        if needs_space and faults.is_full:
            raise _error(errno.ENOSPC)

    def _existing(self, path):
        if (node := self._drive.find(path)) is None:
            raise _error(errno.ENOENT)
        return node

    def _set(self, path, node):
        folder, _, name = path.rpartition("/")
        self._existing(folder).set(name, node)

    def _publish(self, path, file):
        self._set(path, file)
        if isinstance(file, _File):
            self._drive.observer.published(_relative(path), file.data, self._process)


def _relative(path):
    return path[len(_ROOT) + 1 :]


def _error(code):
    return OSError(code, os.strerror(code))
