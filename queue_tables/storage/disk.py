"""The system calls that LocalStorage makes, kept apart so that a simulation can stand in for the disk."""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from queue_tables.storage import watching

_WRITE_BYTES = 128 * 2**10  # for more, Linux finds huge pages, at several times the cost


class Disk:
    """Paths are absolute, and failures are OSErrors."""

    def read(self, path: str) -> bytes:
        with open(path, "rb", buffering=0) as file:
            return file.readall()

    def open(self, path: str) -> Any:
        return pa.OSFile(path)

    def create(self, path: str) -> int:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)

    def write(self, descriptor: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(descriptor, rest[:_WRITE_BYTES]) :]

    def sync_file(self, descriptor: int) -> None:
        _flush_to_medium(descriptor)

    def close(self, descriptor: int) -> None:
        os.close(descriptor)

    def sync_folder(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _flush_to_medium(descriptor)
        except OSError as error:
            # Read-only mounts, and file systems whose folders need no sync.
            if error.errno not in (errno.EINVAL, errno.EROFS):
                raise
        finally:
            os.close(descriptor)

    def link(self, source: str, target: str) -> None:
        os.link(source, target)

    def rename(self, source: str, target: str) -> None:
        os.replace(source, target)

    def unlink(self, path: str) -> None:
        os.unlink(path)

    def make_folder(self, path: str) -> None:
        os.mkdir(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def names(self, path: str) -> list[str]:
        return os.listdir(path)

    def walk(self, path: str) -> Iterator[tuple[str, int, int]]:
        """The path, size and modification time in milliseconds of each file below a folder."""
        for folder, _, names in os.walk(path, onerror=_raise_unless_missing):
            for name in names:
                with suppress(FileNotFoundError):
                    status = os.stat(f"{folder}/{name}")
                    yield f"{folder}/{name}", status.st_size, status.st_mtime_ns // 1_000_000

    def remove_tree(self, path: str) -> None:
        shutil.rmtree(path)

    def watch(self, path: str, on_file: Callable[[str], None]) -> Callable[[], None]:
        return watching.watch(path, on_file)


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _flush_to_medium(descriptor: int) -> None:
    # On macOS fsync stops at the drive's cache.
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)
