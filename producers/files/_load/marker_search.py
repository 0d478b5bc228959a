"""Find the marker that says how much of an input a table has.

Invariant: a marker counts for a file only if the file starts with the marker's very content, and is the same
file by its path or its inode, or a rotated copy by its name. A later log that starts alike does not take the
marker of one that lies rotated beside it.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from producers.files._load import rotation
from producers.files._load.input_state import InputState, checked_marker, files_in
from producers.files._load.rotation import may_be_copy_of
from producers.files._load.versions import FILE_PREFIX, FileVersion, Marker, path_in, text_in
from queue_tables import Table
from queue_tables.engine import Markers, ProducerState, forks, load_markers, store_of


class _Candidate(NamedTuple):
    """A marker that may be about a file."""

    id: str
    marker: Marker
    must_have_left: bool = False  # it counts only if its content is no longer at its own path


class _Name(NamedTuple):
    """A file's path, taken apart."""

    folder: str
    hive_folders: tuple[str, ...]  # equal files in `day=mon/` and `day=tue/` hold different rows
    plain: str  # without the ending of a compressed file
    is_compressed: bool
    originals: list[str]  # the plain name without a stamp at its end
    uncounted: str  # the plain name without a rotation's number


class MarkerSearch:
    """A search among a table's markers for those of an input, under whatever name it had."""

    def __init__(self, stored: Mapping[str, ProducerState]) -> None:
        self._stored = stored
        self.rotated_files = rotation.RotatedFiles()

    @classmethod
    def read(cls, table: Table | None) -> "MarkerSearch":
        return cls({} if table is None else Markers.latest(store_of(table)))

    @property
    def inferred(self) -> frozenset[str]:
        """The columns whose types a file has chosen."""
        return frozenset(name for _, marker in self._of_files() for name in marker.get("inferred", ()))

    def state_of(
        self, name: str | None, file: FileVersion | None, *, again: bool, restores: bool = True
    ) -> InputState:
        """`restores` says whether rows that were removed since they were stored are to be stored again."""
        if name is None:
            return InputState(None, file)
        stored = self._stored.get(name)
        own = None if stored is None else _Candidate(name, checked_marker(name, stored))
        state = InputState(name, file, stored, is_again=again)
        if not again and (found := self._furthest(name, file, own) if file else own):
            state.found = found.marker
            state.was_removed = restores and "removed" in found.marker
            if not (restores and load_markers.is_all_removed(found.marker)):
                state.earlier, state.earlier_id = found.marker, found.id
        return state

    def original_of(self, state: InputState, loaded_with: Collection[str]) -> Path | None:
        """The file beside this copy that holds all its rows, if those are stored or are about to be.

        `loaded_with` are the IDs of all the files of the load.
        """
        if (copy := state.file) is None:
            return None
        own = _name_in(copy.id)
        for name in [own.plain] * own.is_compressed + own.originals:
            if not os.path.isfile(beside := Path(own.folder, name)) or not os.access(beside, os.R_OK):
                continue
            original = FileVersion(beside)
            if original.id == copy.id or (name != own.plain and not may_be_copy_of(copy.times, original)):
                continue
            if (text := copy.text) is None or not original.holds(text):
                continue
            if original.id in loaded_with:
                return beside
            stored = self.state_of(original.id, original, again=state.is_again)
            if stored.earlier and not stored.was_removed and text_in(stored.earlier).size >= text.size:
                return beside
        return None

    def still_has(self, state: InputState) -> bool:
        """Whether a stored marker is as it was. A note of an overwrite does not count as a change."""
        now, then = self._stored.get(state.id or ""), state.stored
        return bool(now and then and (now.snapshot_id, now.rows) == (then.snapshot_id, then.rows))

    def has_overtaken(self, state: InputState) -> bool:
        """Whether what the table has of that input has changed since, be it under another name."""
        if state.id is None:
            return False
        if self._stored.get(state.id) != state.stored:
            return True
        if state.file is None or state.is_again or state.original:
            return False
        now = self.state_of(state.id, state.file, again=False).found
        # A marker of no rows, such as a bare header's, changes nothing.
        return any(one.get("rows") for one in (now, state.found)) and _rank(now) != _rank(state.found)

    def _furthest(self, name: str, file: FileVersion, own: _Candidate | None) -> _Candidate | None:
        """Of the markers that are about this file, the one that covers most of it."""
        if own and "removed" not in own.marker and file.is_unchanged_since(own.marker):
            return own
        origin_table = name.partition("#")[2]  # of a dead letter
        candidates = [own] if own else []
        same = [one for one in self._by_inode.get(file.status["inode"], ()) if file.is_same_file(one.marker)]
        for other in (*same, *self._rotated_into(name, file)):
            if other.id.partition("#")[2] == origin_table:
                checked_marker(other.id, self._stored[other.id])
                candidates.append(other)
        file.hash_starts([one.marker for one in candidates])
        for one in sorted(candidates, key=lambda one: _rank(one.marker), reverse=True):
            if not file.starts_with(one.marker) or ("is_copy" in one.marker and not file.equals(one.marker)):
                continue
            if one.must_have_left and self._is_still_there(one):
                continue
            if not self.rotated_files.has_successor(Path(path_in(one.id)), one.marker, file):
                return one
        return None

    def _is_still_there(self, candidate: _Candidate) -> bool:
        if not os.path.isfile(path := Path(path_in(candidate.id))):
            return False
        if not os.access(path, os.R_OK):
            return True
        file, marker = FileVersion(path), candidate.marker
        return file.starts_with(marker) and not self.rotated_files.has_successor(path, marker, file)

    def _rotated_into(self, own_id: str, file: FileVersion) -> Iterator[_Candidate]:
        """The markers of the files that rotation may have made this one from, or from this one."""
        name = _name_in(own_id)

        def under(*key: object, must_have_left: bool = False) -> Iterator[_Candidate]:
            for other in self._by_name.get(key, ()):
                for marker in files_in(self._stored[other].marker) if other != own_id else ():
                    yield _Candidate(other, marker, must_have_left)

        def older(candidates: Iterator[_Candidate]) -> Iterator[_Candidate]:
            return (one for one in candidates if rotation.is_no_older(file.status, one.marker))

        for one in under("path", name.folder, name.plain):  # compressed or unpacked where it was
            if name.is_compressed or "is_copy" not in one.marker:
                yield one
        for original in name.originals:
            yield from older(under("path", name.folder, original))
        for original in name.originals + rotation.without_inner_stamp(name.plain):
            yield from older(under("name", name.hive_folders, original, must_have_left=True))
        if name.is_compressed and name.uncounted != name.plain:  # and given the next number
            yield from older(under("counted", name.hive_folders, name.uncounted, must_have_left=True))
        size, time = file.status["size"], file.status["modified_ns"]  # a move to another disk keeps both
        yield from under("status", name.hive_folders, name.plain, size, time, must_have_left=True)
        for copy in under("copy of", name.folder, name.plain):  # which was loaded ahead of its original
            if not name.is_compressed and "is_copy" not in copy.marker and may_be_copy_of(copy.marker, file):
                yield copy

    def _of_files(self) -> Iterator[tuple[str, Marker]]:
        for name, stored in self._stored.items():
            if name.startswith(FILE_PREFIX) and isinstance(stored.marker, dict):
                yield name, stored.marker

    @forks.cached_property
    def _by_inode(self) -> dict[int, list[_Candidate]]:
        found = defaultdict(list)
        for name, latest in self._of_files():
            for marker in files_in(latest):
                found[marker["inode"]].append(_Candidate(name, marker))
        return found

    @forks.cached_property
    def _by_name(self) -> dict[tuple[object, ...], list[str]]:
        """The IDs of files' markers, under each key by which `_rotated_into` looks for them."""
        found: dict[tuple[object, ...], list[str]] = defaultdict(list)
        for id_, marker in self._of_files():
            name = _name_in(id_)
            found["path", name.folder, name.plain].append(id_)
            found["name", name.hive_folders, name.plain].append(id_)
            size, time = marker.get("size"), marker.get("modified_ns")
            found["status", name.hive_folders, name.plain, size, time].append(id_)
            if not name.is_compressed and name.uncounted != name.plain:
                found["counted", name.hive_folders, name.uncounted].append(id_)
            for original in name.originals:
                found["copy of", name.folder, original].append(id_)
        return found


@lru_cache(2**14)  # every commit looks through all the markers
def _name_in(producer_id: str) -> _Name:
    folder, name = os.path.split(path_in(producer_id))
    hive_folders = tuple(part for part in folder.split(os.sep) if "=" in part)
    plain = rotation.uncompressed(name)
    originals, uncounted = rotation.without_last_stamp(plain), rotation.without_counter(plain)
    return _Name(folder, hive_folders, plain, plain != name, originals, uncounted)


def _rank(marker: Marker) -> tuple[int, int, int]:
    """Highest for the marker that has got furthest. Of two equal ones, only the newer knows of restored rows."""
    removed = marker.get("removed", {})
    size = text_in(marker).size if marker else -1
    return size, -removed.get(load_markers.ALL_PARTITIONS, -1), -len(removed)
