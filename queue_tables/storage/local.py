"""Storage in a folder.

A file is durable once its content, its folder and every folder above it have been synced. A hard link
from a synced temporary file makes a name appear whole, and fails if the name exists.
"""

import errno
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from operator import call
from typing import Any

from queue_tables.errors import AccessDeniedError, MissingFileError, StorageError
from queue_tables.runtime import Runtime
from queue_tables.storage.base import FileInfo, StagedFile, Storage
from queue_tables.storage.disk import Disk

_OPEN_FILES_AT_ONCE = 64
_SYNC_AHEAD_BYTES = 2 * 2**20
_REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EOPNOTSUPP)


class LocalStorage(Storage):
    remote = False

    def __init__(self, root: str, runtime: Runtime, disk: Disk, *, creates_root: bool = True) -> None:
        self.location, self.runtime = root, runtime
        self._disk = disk
        self._creates_root = creates_root
        self._durable_folders: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(LocalStorage, creates_root=self._creates_root), (
            self.location,
            self.runtime,
            self._disk,
        )

    def child(self, folder: str) -> Storage:
        # A writer that outlives its table must not bring the table's folder back.
        return LocalStorage(self._full(folder), self.runtime, self._disk, creates_root=False)

    def read(self, path: str) -> bytes | None:
        try:
            return self._disk.read(self._full(path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise self._translate(error, "read", path) from error

    def open(self, path: str, size_bytes: int) -> Any:
        with self._doing("read", path):
            try:
                return self._disk.open(self._full(path))
            except FileNotFoundError:
                raise MissingFileError(self.describe(path)) from None

    def write_all(self, files: Mapping[str, bytes]) -> None:
        self._write_durably(files, unlisted=None)

    @contextmanager
    def write_stream(self, path: str) -> Iterator[Callable[[bytes], None]]:
        unsynced_bytes = 0
        syncs: list[Future[None]] = []  # they run meanwhile, so that the last has little to wait for

        def write(data: bytes) -> None:
            nonlocal unsynced_bytes
            with self._doing("write", path):
                self._disk.write(descriptor, data)
            unsynced_bytes += len(data)
            if unsynced_bytes >= _SYNC_AHEAD_BYTES and (not syncs or syncs[-1].done()):
                unsynced_bytes = 0
                syncs.append(self.runtime.submit(partial(self._disk.sync_file, descriptor)))

        try:
            with ExitStack() as stack:
                with self._doing("write", path):
                    descriptor = self._create(path, stack)
                stack.callback(wait, syncs)  # before the descriptor is closed
                yield write
                with self._doing("write", path), stack.pop_all():
                    for sync in syncs:
                        sync.result()  # Linux reports a failed write to only one sync
                    self._disk.sync_file(descriptor)
                    self._disk.sync_folder(posixpath.dirname(self._full(path)))
        except Exception:
            self.discard([path])
            raise

    def stage(self, path: str, data: bytes, alongside: Mapping[str, bytes]) -> StagedFile:
        staged = _StagedLink(self, self._temporary(path), path)
        try:
            self._write_durably({**alongside, staged.temporary: data}, unlisted=staged.temporary)
        except StorageError:
            staged.discard()
            raise
        return staged

    def link(self, source: str, target: str, while_syncing: Callable[[], None]) -> bool:
        with self._doing("create", target):
            try:
                self._disk.link(self._full(source), self._full(target))
            except FileExistsError:
                return False
            while_syncing()
            self._disk.sync_folder(posixpath.dirname(self._full(target)))
        return True

    def replace(self, path: str, data: bytes, *, durable: bool) -> None:
        temporary = self._temporary(path)
        with self._doing("write", path), ExitStack() as stack:
            descriptor = self._create(temporary, stack)
            try:
                self._disk.write(descriptor, data)
                if durable:
                    self._disk.sync_file(descriptor)
                self._disk.rename(self._full(temporary), self._full(path))
            except OSError:
                self.discard([temporary])
                raise
        if durable:
            self.sync(posixpath.dirname(path))

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            try:
                self._disk.unlink(self._full(path))
            except FileNotFoundError:
                continue
            except OSError as error:
                raise self._translate(error, "delete", path) from error

    def names(self, folder: str) -> list[str]:
        try:
            return self._disk.names(self._full(folder))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise self._translate(error, "list", folder) from error

    def folders(self, folder: str) -> list[str]:
        return [name for name in self.names(folder) if self._disk.is_folder(f"{self._full(folder)}/{name}")]

    def walk(self, folder: str) -> list[FileInfo]:
        root_length = len(self.location) + 1
        with self._doing("list", folder):
            return [
                FileInfo(path[root_length:], *rest) for path, *rest in self._disk.walk(self._full(folder))
            ]

    def sync(self, folder: str) -> None:
        with self._doing("sync", folder), suppress(FileNotFoundError):
            self._disk.sync_folder(self._full(folder))

    def remove_tree(self, folder: str, *, last: str) -> None:
        parent = posixpath.dirname(folder)
        hidden = self._full(posixpath.join(parent, f".dropped-{self.runtime.token()}"))
        with self._doing("remove", folder), suppress(FileNotFoundError):
            self._disk.rename(self._full(folder), hidden)
            self.sync(parent)
            self._disk.remove_tree(hidden)
        self._durable_folders.clear()

    def watch(
        self, folder: str, on_change: Callable[[], None], on_staged: Callable[[str], None] | None = None
    ) -> Callable[[], None]:
        def on_file(name: str) -> None:
            if not name.startswith("."):
                on_change()
            elif on_staged is not None:
                on_staged(f"{folder}/{name}")

        with suppress(OSError):  # a read-only reader can still watch a folder that exists
            self._make_durable_folder(self._full(folder))
        return self._disk.watch(self._full(folder), on_file)

    def _write_durably(self, files: Mapping[str, bytes], unlisted: str | None) -> None:
        """Write everything and then sync side by side, so that the syncs share one journal commit."""
        remaining = iter(files.items())
        while group := dict(islice(remaining, _OPEN_FILES_AT_ONCE)):
            with self._doing("write", next(iter(group))), ExitStack() as stack:
                syncs = []
                for path, data in group.items():
                    descriptor = self._create(path, stack)
                    self._disk.write(descriptor, data)
                    syncs.append(partial(self._disk.sync_file, descriptor))
                folders = {posixpath.dirname(self._full(path)) for path in group if path != unlisted}
                syncs += [partial(self._disk.sync_folder, folder) for folder in sorted(folders)]
                self.runtime.map(call, syncs)

    def _create(self, path: str, stack: ExitStack) -> int:
        full = self._full(path)
        self._make_durable_folder(posixpath.dirname(full))
        try:
            descriptor = self._disk.create(full)
        except FileNotFoundError:  # someone has removed a folder that we had seen
            self._durable_folders.clear()
            self._make_durable_folder(posixpath.dirname(full))
            descriptor = self._disk.create(full)
        stack.callback(self._disk.close, descriptor)
        return descriptor

    def _make_durable_folder(self, folder: str) -> None:
        if folder in self._durable_folders:
            return
        is_inside = len(folder) > len(self.location)
        if is_inside or (self._creates_root and not self._disk.is_folder(folder)):
            parent = posixpath.dirname(folder)
            self._make_durable_folder(parent)
            with suppress(FileExistsError):
                self._disk.make_folder(folder)
            # Also if it existed: the process that made it may not have synced it yet.
            self._disk.sync_folder(parent)
        self._durable_folders.add(folder)

    def _temporary(self, path: str) -> str:
        # Paimon lists `snapshot/` by prefix, and fails on a stray name unless it starts with a dot.
        return posixpath.join(posixpath.dirname(path), f".{self.runtime.token()}.tmp")

    def _full(self, path: str) -> str:
        return f"{self.location}/{path}" if path else self.location

    @contextmanager
    def _doing(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._translate(error, action, path) from error

    def _translate(self, error: OSError, action: str, path: str) -> StorageError:
        kind = AccessDeniedError if error.errno in _REFUSALS else StorageError
        return kind(f"Cannot {action} {self._full(path)}: {error.strerror or error}.")


class _StagedLink:
    def __init__(self, storage: LocalStorage, temporary: str, path: str) -> None:
        self._storage, self.temporary, self._path = storage, temporary, path

    def publish(self, while_syncing: Callable[[], None] = lambda: None) -> bool:
        return self._storage.link(self.temporary, self._path, while_syncing)

    def discard(self) -> None:
        self._storage.discard([self.temporary])
