"""Tell whether a file is one that was seen before, even if it has grown or has another name."""

import ctypes
import hashlib
import os
import struct
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from producers.files._source import open_path, read_chunks
from queue_tables.errors import InvalidArgumentError, QueueTablesError
from queue_tables.forks import cached_property
from queue_tables.runtime import ThreadStartError, start_thread

FILE_PREFIX = "file:"
_HASH_AHEAD_ABOVE_BYTES = 64 * 2**20
# From statx(2), which Python does not offer.
_STATX = getattr(ctypes.CDLL(None), "statx", None) if sys.platform == "linux" else None
_AT_EMPTY_PATH, _STATX_BTIME, _STATX_BYTES = 0x1000, 0x800, 256
_MASK_AND_BIRTH = struct.Struct("=I76xqI")


def path_in(receipt_id: str) -> str:
    return unquote(receipt_id.removeprefix(FILE_PREFIX).partition("#")[0], errors="surrogateescape")


class FileVersion:
    """A file as it was when this was made."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = FILE_PREFIX + quote(os.fsencode(os.path.realpath(path)))
        with open_path(path) as file:
            self.status, self._born_ns = _status(file.fileno()), _born_ns(file.fileno())

    @cached_property
    def sha256(self) -> str:
        return self._hash(self.status["size"])

    def identity(self) -> dict[str, Any]:
        """What a marker keeps, for the methods below."""
        return {**self.status, "born_ns": self._born_ns, "sha256": self.sha256}

    def start_hashing(self) -> None:
        """On another core, so that `sha256` is ready by the commit, which meets any error again."""

        def prepare() -> str | None:
            with suppress(QueueTablesError):
                return self.sha256
            return None

        if self.status["size"] > _HASH_AHEAD_ABOVE_BYTES:
            with suppress(ThreadStartError):  # then the commit does the hashing
                start_thread("hash", prepare)

    def starts_with(self, marker: Mapping[str, Any]) -> bool:
        if self.status["size"] == marker["size"]:
            return self.status.items() <= marker.items() or self.sha256 == marker["sha256"]
        return bool(self.status["size"] > marker["size"] and self._hash(marker["size"]) == marker["sha256"])

    def is_same_file(self, marker: Mapping[str, Any]) -> bool:
        """Whatever its name. A deleted file's inode is soon given to another, so that alone does not tell."""
        if self.status["inode"] != marker.get("inode"):
            return False
        if self._born_ns and marker.get("born_ns"):
            return bool(self._born_ns == marker["born_ns"])
        return bool(
            self.status["size"] > marker["size"] or self.status["modified_ns"] == marker["modified_ns"]
        )

    def check_unchanged(self) -> None:
        with open_path(self.path) as file:
            self._check(file.fileno(), "inode", "size", "modified_ns")

    def _check(self, descriptor: int, *keys: str) -> None:
        now = _status(descriptor)
        if any(now[key] != self.status[key] for key in keys):
            raise InvalidArgumentError(f"{self.path} changed while it was read. Load it once it is finished.")

    def _hash(self, size_bytes: int) -> str:
        digest = hashlib.sha256()
        with open_path(self.path) as file:
            self._check(file.fileno(), "inode")
            for chunk in read_chunks(file):
                digest.update(chunk[:size_bytes])
                if (size_bytes := size_bytes - len(chunk)) <= 0:
                    break
        return digest.hexdigest()


def _status(descriptor: int) -> dict[str, int]:
    status = os.fstat(descriptor)
    return {
        "inode": status.st_ino,
        "size": status.st_size,
        "modified_ns": status.st_mtime_ns,
        "changed_ns": status.st_ctime_ns,
    }


def _born_ns(descriptor: int) -> int | None:
    """When the file was created, if its file system says."""
    if _STATX is None:
        return int(getattr(os.fstat(descriptor), "st_birthtime", 0) * 10**9) or None
    answer = ctypes.create_string_buffer(_STATX_BYTES)
    if _STATX(descriptor, b"", _AT_EMPTY_PATH, _STATX_BTIME, answer):
        return None
    mask, seconds, nanoseconds = _MASK_AND_BIRTH.unpack_from(answer)
    return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else None
