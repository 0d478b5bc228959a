"""Log rotation: the names that it gives to copies of a file, and the copies that it has left beside a log.

Equal content alone does not make two files one: Monday's export may equal Tuesday's. The name has to say so too.
"""

import bisect
import itertools
import os
import re
from contextlib import suppress
from pathlib import Path

from producers.files._load.versions import FileVersion, Marker, path_in
from queue_tables import InvalidArgumentError

_SECOND_NS = 10**9
_COMPRESSED = re.compile(r"\.(?:gz|gzip|zst|zstd|bz2)$")
_STAMP = re.compile(r"[._-](?=\d[\d._:T-]*+Z?$)")  # the start of a counter, a date or a time
_COUNTER = re.compile(r"\.[1-9]\d{0,2}(?=(?:\.[A-Za-z]\w*)?$)")


def uncompressed(name: str) -> str:
    return _COMPRESSED.sub("", name)


def without_counter(name: str) -> str:
    """`app.log` for `app.log.2`, and for `app.2.log`."""
    return _COUNTER.sub("", name)


def without_last_stamp(name: str) -> list[str]:
    """What a name may have been before a stamp was put at its end: `app.log` for `app.log-20250331`."""
    return [name[: stamp.start()] for stamp in _STAMP.finditer(name, 1)]


def without_inner_stamp(name: str) -> list[str]:
    """The same for a stamp ahead of the extension: `app.log` for `app-2025-03-31.log`."""
    stem, dot, extension = name.rpartition(".")
    return [shorter + dot + extension for shorter in without_last_stamp(stem)]


def is_no_older(copy: Marker, marker: Marker) -> bool:
    """A copy is not older than its content. Some compressors keep only the whole seconds of a file's time."""
    slack_ns = 0 if copy["modified_ns"] % _SECOND_NS else _SECOND_NS
    return bool(copy["modified_ns"] + slack_ns >= marker["modified_ns"])


def may_be_copy_of(copy: Marker, original: FileVersion) -> bool:
    """False for a file that had the original's name before it, and was rotated by renaming."""
    began_ns = min(copy.get("born_ns") or copy["modified_ns"], copy["modified_ns"])
    return bool(began_ns >= min(original.born_ns or 0, original.status["modified_ns"]))


class RotatedFiles:
    """The rotated files beside logs. Each folder is listed once, and an unreadable file counts as absent."""

    def __init__(self) -> None:
        self._listings: dict[Path, list[str]] = {}
        self._names: dict[tuple[Path, str], dict[str, list[str]]] = {}
        self._files: dict[tuple[Path, str], list[FileVersion]] = {}

    def latest_copy_of(self, log: FileVersion) -> FileVersion | None:
        """The copy of a log that has grown since, as it does between a copy and a truncation."""
        path = Path(path_in(log.id))
        copies = (one for one in self._of(path.parent, path.name) if _is_named_as_copy(one.path, path))
        copy = max(copies, key=lambda one: one.status["modified_ns"], default=None)
        if copy and 0 < copy.status["size"] < log.status["size"] and may_be_copy_of(copy.times, log):
            with suppress(InvalidArgumentError):
                if log.head.startswith(copy.head) and copy.text and log.holds(copy.text):
                    return copy
        return None

    def has_successor(self, path: Path, marker: Marker, file: FileVersion) -> bool:
        """Whether a marker of `path` is about a rotated file, and `file` is a later log that only starts alike."""
        own_path, is_same_file = Path(path_in(file.id)), file.is_same_file(marker)
        if "modified_ns" not in marker or (is_same_file and own_path != path):
            return False
        own_name = uncompressed(own_path.name)
        for other in self._of(path.parent, without_counter(uncompressed(path.name))):
            if other.path.name == path.name or uncompressed(other.path.name) == own_name:
                continue
            with suppress(InvalidArgumentError):
                if (_is_cut_from if is_same_file else _comes_before)(other, marker, file):
                    return True
        return False

    def _of(self, folder: Path, name: str) -> list[FileVersion]:
        """The files of a folder that have the names which rotation gives to `name`."""
        if (folder, name) not in self._files:
            files = self._files[folder, name] = []
            for other in self._rotated_names(folder, name.rpartition(".")[0] or name).get(name, ()):
                if os.path.isfile(folder / other):
                    with suppress(InvalidArgumentError):
                        files.append(FileVersion(folder / other))
        return self._files[folder, name]

    def _rotated_names(self, folder: Path, stem: str) -> dict[str, list[str]]:
        """The names that start with `stem`, under each name that they may have had before a rotation."""
        if folder not in self._listings:
            self._listings[folder] = []
            with suppress(OSError):
                self._listings[folder] = sorted(os.listdir(folder))
        if (folder, stem) not in self._names:
            names, found = self._listings[folder], self._names.setdefault((folder, stem), {})
            following = (names[at] for at in range(bisect.bisect_left(names, stem), len(names)))
            for name in itertools.takewhile(lambda one: one.startswith(stem), following):
                plain = uncompressed(name)
                for original in {*without_last_stamp(plain), *without_inner_stamp(plain)}:
                    found.setdefault(original, []).append(name)
        return self._names[folder, stem]


def _is_named_as_copy(path: Path, log: Path) -> bool:
    """`app.log-2` and `app.2.log` are, but `app-2.log` may as well be a file of its own."""
    name = uncompressed(path.name)
    return log.name in (*without_last_stamp(name), without_counter(name))


def _comes_before(other: FileVersion, marker: Marker, file: FileVersion) -> bool:
    """Whether `other` is the marker's own file, or has held its content since before `file` was written."""
    is_earlier = is_no_older(other.status, marker) and not is_no_older(other.status, file.status)
    return (other.is_same_file(marker) or is_earlier) and other.starts_with(marker)


def _is_cut_from(copy: FileVersion, marker: Marker, log: FileVersion) -> bool:
    """Whether the log was copied and truncated after the marker: the copy goes on in another way than it does."""
    if copy.status["modified_ns"] <= marker["modified_ns"] or not may_be_copy_of(copy.times, log):
        return False
    if not _is_named_as_copy(copy.path, Path(path_in(log.id))) or not copy.starts_with(marker):
        return False
    return copy.text is not None and not log.holds(copy.text)
