"""What a table remembers of the inputs that it has taken.

Invariant: a receipt is stored in the same snapshot as the rows that it counts, as a named producer's marker,
and only if no other load has changed it since it was read. So no row is stored twice, whenever a load dies.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from producers.files._faults import Lines
from producers.files._versions import FILE_PREFIX, FileVersion
from queue_tables.errors import InvalidArgumentError, UnsupportedFeatureError
from queue_tables.forks import cached_property
from queue_tables.log.state import ProducerMark
from queue_tables.table import Table, log_of

Marker = Mapping[str, Any]

_VERSION = 1
_FORMER_FILES = 8
# These keys of a marker stay with its path. The others are about the file, and follow it to a new name.
_OF_THE_PATH = ("former", "inferred")


@dataclass
class Receipt:
    """How far a table has got with one input. Without an `id`, nothing is remembered.

    A row's place is its number among all the input's rows, good or bad, so that no flag moves it.
    """

    id: str | None
    file: FileVersion | None = None
    mark: ProducerMark | None = None  # as the table has it
    earlier: Marker = field(default_factory=dict)  # the marker, if it is about this same input
    earlier_id: str | None = None  # under which that was found
    known_contents: frozenset[str] = frozenset()  # of this file under any name, when the receipt was read
    reached: dict[str, Any] = field(default_factory=dict)  # what this load changes in the marker
    inferred: Iterable[str] = ()  # the columns whose types this input chose
    _passed: int = 0
    _bad_places: list[int] = field(default_factory=list)  # among the rows of the next batch

    @property
    def is_under_another_name(self) -> bool:
        return bool(self.earlier) and (self.mark is None or self.mark.marker is not self.earlier)

    @property
    def rows_before(self) -> int:
        return int(self.earlier.get("rows", 0))

    @property
    def is_complete(self) -> bool:
        return self.file is not None and self.earlier.get("size") == self.file.status["size"]

    def note_bad_row(self, place: int) -> bool:
        """Ahead of the batch that lacks it. False if an earlier load went past it, and so has dealt with it."""
        self._bad_places.append(place)
        return bool(place > self.earlier.get("place", 0))

    def new_rows(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """The batches without the rows up to the last that an earlier load stored."""
        stop, good, rows = self.earlier.get("place", self.rows_before), 0, self.rows_before
        is_found = not stop
        for batch in batches:
            places, known = self._places(len(batch)), 0
            if not is_found:
                # A marker without a place has counted the good rows only.
                numbers = places if "place" in self.earlier else good + 1 + np.arange(len(batch))
                known, good = int(np.searchsorted(numbers, stop, "right")), good + len(batch)
                if len(batch) and numbers[-1] >= stop:
                    if stop not in numbers or _digest(batch, known - 1) != self.earlier["last"]:
                        raise self._not_the_same(f"its row {stop:,} differs")
                    is_found = True
            rows += len(batch) - known
            if is_found and len(batch) and self.id:
                self.reached = {
                    "rows": rows,
                    "place": int(places[-1]),
                    "last": _digest(batch, len(batch) - 1),
                }
            yield batch.slice(known)
        if not is_found:
            raise self._not_the_same(f"it has only {good:,}")

    def marker(self) -> dict[str, Any]:
        """Never behind the earlier one."""
        marker = {"rows": 0, "last": None, **_of_the_file(self.earlier), "version": _VERSION, **self.reached}
        if self.file is None:
            return marker
        replaced = self.mark.marker if self.mark else {}
        # The file that had this path may have been rotated away, and turn up under its new name.
        former = [one for one in _files_in(replaced) if not self.file.is_same_file(one)]
        of_the_path = {
            "former": list(map(_of_the_file, former[:_FORMER_FILES])),
            "inferred": sorted({*replaced.get("inferred", ()), *self.inferred}),
        }
        return marker | self.file.identity() | {key: value for key, value in of_the_path.items() if value}

    def _places(self, good_rows: int) -> Lines:
        first, bad, self._bad_places = self._passed + 1, self._bad_places, []
        self._passed += good_rows + len(bad)
        return np.delete(np.arange(first, self._passed + 1), np.array(bad, np.int64) - first)

    def _not_the_same(self, difference: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"An earlier load stored the first {self.rows_before:,} row(s) of this input, but now {difference}. "
            "Give the same input and flags to go on from there, or pass --again to store all of it."
        )


class Receipts:
    """Those among a table's producers."""

    def __init__(self, marks: Mapping[str, ProducerMark]) -> None:
        self._marks = marks

    @classmethod
    def read(cls, table: Table | None) -> "Receipts":
        return cls({} if table is None else log_of(table).latest()[1].producers)

    @property
    def inferred(self) -> frozenset[str]:
        """The columns whose types a file has chosen."""
        return frozenset(name for _, marker in self._of_files() for name in marker.get("inferred", ()))

    def of(self, name: str | None, file: FileVersion | None, *, again: bool) -> Receipt:
        if name is None:
            return Receipt(None, file)
        mark = self._marks.get(name)
        found = [] if mark is None else [(name, _checked_marker(name, mark))]
        if file is None:
            return Receipt(name, None, mark, found[0][1] if found and not again else {})
        contents = self._contents(name, file)
        others = [one for one in self._about(name, file) if one not in found]
        furthest_first = sorted(found + others, key=lambda one: -one[1]["size"])
        for earlier_id, marker in [] if again else furthest_first:
            if file.starts_with(marker):
                return Receipt(name, file, mark, marker, earlier_id, contents)
        return Receipt(name, file, mark, known_contents=contents)

    def have_overtaken(self, receipt: Receipt) -> bool:
        """Whether another load has stored some of that input since, be it under another name."""
        if receipt.id is None:
            return False
        if receipt.file and not self._contents(receipt.id, receipt.file) <= receipt.known_contents:
            return True
        return self._marks.get(receipt.id) != receipt.mark

    def _of_files(self) -> Iterator[tuple[str, Marker]]:
        for name, mark in self._marks.items():
            if name.startswith(FILE_PREFIX) and isinstance(mark.marker, dict):
                yield name, mark.marker

    @cached_property
    def _by_inode(self) -> dict[int, list[tuple[str, Marker]]]:
        found: dict[int, list[tuple[str, Marker]]] = {}
        for name, latest in self._of_files():
            for marker in _files_in(latest):
                found.setdefault(marker["inode"], []).append((name, marker))
        return found

    def _contents(self, name: str, file: FileVersion) -> frozenset[str]:
        return frozenset(marker["sha256"] for _, marker in self._about(name, file))

    def _about(self, name: str, file: FileVersion) -> Iterator[tuple[str, Marker]]:
        for other, marker in self._by_inode.get(file.status["inode"], ()):
            if other.partition("#")[2] == name.partition("#")[2]:  # a dead letter's origin table
                _checked_marker(other, self._marks[other])
                if file.is_same_file(marker):
                    yield other, marker


def _files_in(marker: Marker) -> list[Marker]:
    """The markers of the files that have had a path, the newest first."""
    return [marker, *marker.get("former", ())] if "inode" in marker else []


def _of_the_file(marker: Marker) -> Marker:
    return {key: value for key, value in marker.items() if key not in _OF_THE_PATH}


def _checked_marker(name: str, mark: ProducerMark) -> Marker:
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
