"""What a table remembers of the inputs that it has taken.

Invariant: a receipt is stored in the same snapshot as the rows that it counts, as a named producer's marker,
and only if no other load has changed it since it was read. So no row is stored twice, whenever a load dies.
"""

import hashlib
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pyarrow as pa

from producers.files._source import open_path, read_chunks
from queue_tables.errors import InvalidArgumentError, QueueTablesError, UnsupportedFeatureError
from queue_tables.log.state import ProducerMark
from queue_tables.table import Table, log_of

_VERSION = 1
FILE_PREFIX = "file:"
_HASH_AHEAD_ABOVE_BYTES = 64 * 2**20


class FileVersion:
    """A file as it was when this was made."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = FILE_PREFIX + quote(os.fsencode(os.path.realpath(path)))
        self.status = self._status()

    @cached_property
    def sha256(self) -> str:
        return self._hash(self.status["size"])

    def start_hashing(self) -> None:
        """On another core, so that `sha256` is ready by the commit, which meets any error again."""

        def prepare() -> str | None:
            with suppress(QueueTablesError):
                return self.sha256
            return None

        if self.status["size"] > _HASH_AHEAD_ABOVE_BYTES:
            threading.Thread(target=prepare, name="queue_tables-hash", daemon=True).start()

    def is_untouched_since(self, marker: Mapping[str, Any]) -> bool:
        return self.status.items() <= marker.items()

    def starts_with(self, marker: Mapping[str, Any]) -> bool:
        if self.status["size"] == marker["size"]:
            return self.is_untouched_since(marker) or self.sha256 == marker["sha256"]
        return bool(self.status["size"] > marker["size"] and self._hash(marker["size"]) == marker["sha256"])

    def is_renamed(self, marker: Mapping[str, Any]) -> bool:
        same = all(self.status[key] == marker.get(key) for key in ("inode", "size", "modified_ns"))
        return same and self.sha256 == marker["sha256"]

    def check_unchanged(self) -> None:
        now = self._status()
        if any(now[key] != self.status[key] for key in ("inode", "size", "modified_ns")):
            raise InvalidArgumentError(f"{self.path} changed while it was read. Load it once it is finished.")

    def _status(self) -> dict[str, int]:
        with open_path(self.path) as file:
            status = os.fstat(file.fileno())
        return {
            "inode": status.st_ino,
            "size": status.st_size,
            "modified_ns": status.st_mtime_ns,
            "changed_ns": status.st_ctime_ns,
        }

    def _hash(self, size_bytes: int) -> str:
        digest = hashlib.sha256()
        with open_path(self.path) as file:
            for chunk in read_chunks(file):
                digest.update(chunk[:size_bytes])
                if (size_bytes := size_bytes - len(chunk)) <= 0:
                    break
        return digest.hexdigest()


@dataclass
class Receipt:
    """How far a table has got with one input. Without an `id`, nothing is remembered."""

    id: str | None
    file: FileVersion | None = None
    mark: ProducerMark | None = None  # as the table has it
    earlier: Mapping[str, Any] = field(default_factory=dict)  # the marker, if it is about this same input
    rows: int = 0  # that have passed, be they stored now or earlier
    last: str | int | None = None  # tells the last of them from other rows

    @property
    def is_under_another_name(self) -> bool:
        return bool(self.earlier) and (self.mark is None or self.mark.marker is not self.earlier)

    @property
    def rows_before(self) -> int:
        return int(self.earlier.get("rows", 0))

    @property
    def is_complete(self) -> bool:
        return self.file is not None and self.earlier.get("size") == self.file.status["size"]

    def new_rows(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """The batches without the rows that an earlier load stored."""
        for batch in batches:
            known = max(0, self.rows_before - self.rows)
            if 0 < known <= len(batch) and _digest(batch, known - 1) != self.earlier["last"]:
                raise self._not_the_same(f"its row {self.rows_before:,} differs")
            self.rows += len(batch)
            if len(batch) and self.id:
                self.last = _digest(batch, len(batch) - 1)
            yield batch.slice(min(known, len(batch)))
        if self.rows < self.rows_before:
            raise self._not_the_same(f"it has only {self.rows:,}")

    def marker(self) -> dict[str, Any]:
        """Never behind the earlier one."""
        reached = {"rows": self.rows, "last": self.last} if self.rows >= self.rows_before else {}
        identity = self.file.status | {"sha256": self.file.sha256} if self.file else {}
        return {**self.earlier, "version": _VERSION, **reached, **identity}

    def _not_the_same(self, difference: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"An earlier load stored the first {self.rows_before:,} row(s) of this input, but now {difference}. "
            "Give the same input and flags to go on from there, or pass --again to store all of it."
        )


class Receipts:
    """Those of a table, as of now."""

    def __init__(self, table: Table | None) -> None:
        self._marks = {} if table is None else log_of(table).latest()[1].producers
        self._by_inode: dict[int, list[str]] = {}
        for name, mark in self._marks.items():
            if name.startswith(FILE_PREFIX) and isinstance(mark.marker, dict) and "inode" in mark.marker:
                self._by_inode.setdefault(mark.marker["inode"], []).append(name)

    def of(self, name: str | None, file: FileVersion | None, *, again: bool) -> Receipt:
        mark = self._marks.get(name) if name else None
        marker = None if mark is None else _checked_marker(name, mark)
        if again or (file and marker and not file.starts_with(marker)):
            marker = None
        if file and name == file.id and not marker and not again:
            others = self._by_inode.get(file.status["inode"], ())
            markers = (_checked_marker(other, self._marks[other]) for other in others)
            marker = next(filter(file.is_renamed, markers), None)
        return Receipt(name, file, mark, marker or {})


def _checked_marker(name: str | None, mark: ProducerMark) -> dict[str, Any]:
    if mark.owner or not isinstance(mark.marker, dict) or "version" not in mark.marker:
        raise InvalidArgumentError(
            f"The producer ID {name!r} belongs to another kind of producer. Choose another."
        )
    if mark.marker["version"] != _VERSION:
        raise UnsupportedFeatureError(f"A newer version of queue_tables loaded {name!r}. Upgrade this one.")
    return mark.marker


def _digest(batch: pa.RecordBatch, row: int) -> str:
    """Of the values alone, so that it outlasts a column's being added or renamed."""
    values = [_shown(column[row]) for column in batch.columns if column[row].is_valid]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _shown(value: pa.Scalar) -> str:
    try:
        return str(value.as_py())
    except (ValueError, OverflowError):  # Parquet may hold what Python cannot; the table will refuse it
        return ""
