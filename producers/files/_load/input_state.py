"""What a table remembers of the inputs that it has taken.

Each input has a producer ID, whose marker counts its stored rows and identifies its file.
Invariant: a marker is stored in the same commit as the rows that it counts, and only if no other load has changed
it since it was read. So no row is stored twice, whenever a load dies.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from producers.files._load.versions import FileVersion, Marker
from producers.parsing.errors import Lines
from queue_tables import InvalidArgumentError, UnsupportedFeatureError
from queue_tables.engine import ProducerState, load_markers

MARKER_VERSION = 1
_FORMER_FILES = 16
_LISTED_PARTITIONS = 1000
_NO_INODE = -1
# These keys of a marker stay with its path. The others are about the file, and follow it to a new name.
_OF_THE_PATH = ("former", "inferred")


@dataclass
class InputState:
    """One input, and how far a table has got with it. Without an `id`, nothing is remembered.

    A row's place is its number among all the input's rows, good or bad, so that no flag moves it.
    """

    id: str | None
    file: FileVersion | None = None
    stored: ProducerState | None = None  # what the table has under the ID
    earlier: Marker = field(default_factory=dict)  # the marker, if it is about this same input
    earlier_id: str | None = None  # the producer ID under which `earlier` was found
    found: Marker = field(default_factory=dict)  # like `earlier`, even if all its rows have been removed
    is_again: bool = False  # no earlier marker was looked for
    was_removed: bool = False  # some stored rows were removed, and this load stores them again
    original: Path | None = None  # the file that has all the rows of this copy, and stores them in its place
    copy: FileVersion | None = None  # a copy of this file's start, which rotation may leave behind
    partitions: set[str] | None = None  # of the rows that this load stores, if the table has any
    reached: dict[str, Any] = field(default_factory=dict)  # what this load changes in the marker
    inferred: Iterable[str] = ()  # the columns whose types this input chose
    _passed: int = 0
    _bad_places: list[int] = field(default_factory=list)  # among the rows of the next batch

    @property
    def is_under_another_name(self) -> bool:
        is_own = self.stored is not None and self.stored.marker is self.earlier
        return bool(self.earlier) and not is_own and not self.original

    @property
    def size_bytes(self) -> int:
        return self.file.status["size"] if self.file else 0

    @property
    def rows_before(self) -> int:
        return int(self.earlier.get("rows", 0))

    @property
    def is_complete(self) -> bool:
        if self.original:
            return True
        return bool(self.file and self.earlier and not self.was_removed and self.file.equals(self.earlier))

    def note_bad_row(self, place: int) -> bool:
        """Call it before `new_rows` gets the rest of the row's batch. False if an earlier load dealt with it."""
        self._bad_places.append(place)
        return bool(place > self.earlier.get("place", 0))

    def new_rows(
        self, batches: Iterable[pa.RecordBatch], partition_of_each: Callable[[pa.RecordBatch], list[str]]
    ) -> Iterator[pa.RecordBatch]:
        """The batches without the rows that an earlier load stored, unless those were removed since."""
        stop, good, rows = load_markers.last_place(self.earlier), 0, self.rows_before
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
                if self.was_removed and known:
                    yield self._removed_rows(batch[:known], numbers[:known], partition_of_each)
            rows += len(batch) - known
            if is_found and len(batch) and self.id:
                last = _digest(batch, len(batch) - 1)
                self.reached = {"rows": rows, "place": int(places[-1]), "last": last}
            yield batch.slice(known)
        if not is_found:
            raise self._not_the_same(f"it has only {good:,}")

    def marker(self, stored: ProducerState | None) -> dict[str, Any]:
        """The marker to store, which is never behind the earlier one. `stored` is what this ID has now."""
        replaced = stored.marker if stored else {}
        earlier = {"is_copy": True} if self.original else _of_the_file(self.earlier)
        marker = {"rows": 0, "last": None, **earlier, "version": MARKER_VERSION, **self.reached}
        if self.was_removed:
            marker.pop("removed", None)
        if self.file is None:
            return marker
        marker.pop("text", None)
        if self.partitions is not None:
            listed = load_markers.listed_partitions(self.earlier) if self.rows_before else []
            if listed is not None and len(keys := self.partitions.union(listed)) <= _LISTED_PARTITIONS:
                marker.update(partitions=sorted(keys), partitions_place=load_markers.last_place(marker))
        of_the_path = {
            "former": self._former_files(self.file, replaced),
            "inferred": sorted({*replaced.get("inferred", ()), *self.inferred}),
        }
        return marker | self.file.identity() | {key: value for key, value in of_the_path.items() if value}

    def _former_files(self, file: FileVersion, replaced: Marker) -> list[Marker]:
        """What this path held before. It may have been rotated away, and turn up under a new name."""
        former: list[Marker] = []
        goes_on = bool(self.found) or self.is_again
        for one in files_in(replaced):
            if not file.is_same_file(one):
                former.append(_of_the_file(one))
            elif not (goes_on and file.starts_with(one)):  # it was truncated, so that content is a copy's
                former.append({**_of_the_file(one), "inode": _NO_INODE})
        if self.copy and all(one["sha256"] != self.copy.sha256 for one in former):
            no_rows = {"version": MARKER_VERSION, "rows": 0, "last": None, "is_copy": True}
            former.insert(0, {**no_rows, **self.copy.identity(), "inode": _NO_INODE})
        return former[:_FORMER_FILES]

    def _removed_rows(
        self, batch: pa.RecordBatch, places: Lines, partition_of_each: Callable[[pa.RecordBatch], list[str]]
    ) -> pa.RecordBatch:
        removed = self.earlier["removed"]
        is_gone = places <= removed.get(load_markers.ALL_PARTITIONS, 0)
        if removed.keys() - {load_markers.ALL_PARTITIONS}:
            is_gone |= places <= np.array([removed.get(key, 0) for key in partition_of_each(batch)])
        return batch.filter(is_gone)

    def _places(self, good_rows: int) -> Lines:
        first, bad, self._bad_places = self._passed + 1, self._bad_places, []
        self._passed += good_rows + len(bad)
        return np.delete(np.arange(first, self._passed + 1), np.array(bad, np.int64) - first)

    def _not_the_same(self, difference: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"An earlier load stored the first {self.rows_before:,} row(s) of this input, but now {difference}. "
            "Give the same input and flags to go on from there, or pass --again to store all of it."
        )


def files_in(marker: Marker) -> list[Marker]:
    """The markers of the files that have had a path, the newest first."""
    return [marker, *marker.get("former", ())] if "inode" in marker else []


def _of_the_file(marker: Marker) -> Marker:
    return {key: value for key, value in marker.items() if key not in _OF_THE_PATH}


def checked_marker(name: str, stored: ProducerState) -> Marker:
    if stored.owner or not isinstance(stored.marker, dict) or "version" not in stored.marker:
        raise InvalidArgumentError(
            f"The producer ID {name!r} belongs to another kind of producer. Choose another."
        )
    if stored.marker["version"] != MARKER_VERSION:
        raise UnsupportedFeatureError(f"A newer version of queue_tables loaded {name!r}. Upgrade this one.")
    return stored.marker


def _digest(batch: pa.RecordBatch, row: int) -> str:
    """Of the values alone, so that it outlasts a column's being added or renamed."""
    values = [_shown(column[row]) for column in batch.columns if column[row].is_valid]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _shown(value: pa.Scalar) -> str:
    try:
        return str(value.as_py())
    except (ValueError, OverflowError):  # Parquet may hold what Python cannot; the table will refuse it
        return ""
