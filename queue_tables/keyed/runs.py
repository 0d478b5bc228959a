"""A bucket's files as sorted runs, and as sections that can be merged apart from each other."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format.manifest import DataFile
from queue_tables.keyed.caches import key_range

Run = Sequence[DataFile]  # in key order, with no key twice


def sorted_runs(store: TableStore, files: Iterable[DataFile]) -> list[Run]:
    """Oldest first: each level from the top down, then each file of level 0."""
    levels: defaultdict[int, list[DataFile]] = defaultdict(list)
    for file in files:
        levels[file.level].append(file)
    newest = sorted(levels.pop(0, ()), key=lambda file: file.max_sequence)
    older = (sorted(levels[level], key=partial(key_range, store)) for level in sorted(levels, reverse=True))
    return [*older, *([file] for file in newest)]


def sections(store: TableStore, files: Iterable[DataFile]) -> list[list[DataFile]]:
    """In key order: groups of files whose key ranges do not touch another group's."""
    groups: list[list[DataFile]] = []
    reach: Any = None
    for file in sorted(files, key=partial(key_range, store)):
        low, high = key_range(store, file)
        if groups and low <= reach:
            groups[-1].append(file)
            reach = max(reach, high)
        else:
            groups.append([file])
            reach = high
    return groups
