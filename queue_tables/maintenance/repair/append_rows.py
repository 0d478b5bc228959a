"""Covering an append table's offsets with the files that are left. What none covers is lost, and becomes a gap.

An offset's row never changes, so any file that has it will do: a journal entry that has yet to be trimmed, or a
merged or cut file that no manifest names any more, as its footer tells its offsets.
"""

import posixpath
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from queue_tables.core.commit.cuts import data_files_of
from queue_tables.core.datafiles.commit_times import FOOTER_KEY, marks_of
from queue_tables.core.datafiles.envelopes import ENVELOPE
from queue_tables.core.metadata.journal_entries import JournalEntry
from queue_tables.core.metadata.state import OffsetRange
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format import parquet
from queue_tables.format.file_names import has_holes, written_ms
from queue_tables.format.inline_rows import InlineRows, RowBlock
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.format.statistics import EMPTY_STATS, merge_stats
from queue_tables.maintenance.repair.salvage import Salvage


class Cover(NamedTuple):
    """The files that have a table's rows, of which some may be inline, and the offsets that none has."""

    files: list[DataFile]
    lost: Mapping[BucketId, Sequence[OffsetRange]]


def cover(salvage: Salvage, unnamed: Sequence[str] = ()) -> Cover:
    """`unnamed` are the paths of data files that no manifest mentions.

    Rows past the known ends are taken only if no producer has a marker, which would make it send them again.
    """
    inventory, state = salvage.inventory, salvage.state
    cut = (one for slot, one in inventory.entries.items() if slot.snapshot_id <= salvage.last.id)
    entries = [
        *salvage.entries,
        *(one for one in cut if isinstance(one, JournalEntry) and not state.holes_at),
    ]
    found = [] if state.holes_at else _described(salvage, unnamed)  # or erased rows could come back
    if salvage.has_unknown_end and not state.producers and not state.has_parked:
        for file in sorted(found, key=lambda file: (file.start, -file.end)):
            if file.start <= salvage.state.range_of(file.bucket_id).end:
                salvage.raise_ends({file.bucket_id: file.end})
    state, files = salvage.state, []
    taken = {key: sorted(state.gaps_of(key)) for key in state.offsets}
    inline = (file for entry in entries for file in entry.content.files)
    for file in (*reversed(salvage.files), *inline, *sorted(found, key=lambda file: -file.row_count)):
        (start, end), ranges = state.range_of(file.bucket_id), taken.get(file.bucket_id, [])
        before = bisect_left(ranges, (file.end, 0))
        if start <= file.start < file.end <= end and not (before and ranges[before - 1].end > file.start):
            insort(ranges, OffsetRange(file.start, file.end))
            files.append(file)
    lost = {}
    for key, (start, end) in state.offsets.items():
        edges = pairwise([(start, start), *taken[key], (end, end)])
        if ranges := [OffsetRange(low, high) for (_, low), (high, _) in edges if low < high]:
            lost[key] = ranges
    return Cover(files, lost)


def as_parquet(store: TableStore, files: Sequence[DataFile], unwritten: dict[str, bytes]) -> list[DataFile]:
    """The same rows with none inline. The new files are added to `unwritten`."""
    stored, runs = [file for file in files if file.inline is None], list[list[DataFile]]()
    for file in sorted(files, key=lambda file: (file.bucket_id, file.start)):
        if file.inline is not None:
            last = runs[-1][-1] if runs else file
            if (last.bucket_id, last.end, last.schema_id) != (file.bucket_id, file.start, file.schema_id):
                runs.append([])
            runs[-1].append(replace(file, inline=InlineRows(RowBlock(file.inline.table), 0, file.row_count)))
    for run in runs:
        for file, data in data_files_of(store, store.schemas.definition_of(run[0].schema_id), [run]):
            stored.append(file)
            unwritten[store.definition.path_of(file)] = data
    return stored


def _described(salvage: Salvage, paths: Sequence[str]) -> list[DataFile]:
    by_folder: defaultdict[str, list[str]] = defaultdict(list)
    for path in paths:
        by_folder[posixpath.dirname(path) + "/"].append(path)
    folder = salvage.inventory.store.definition.folder
    buckets = {folder(key): key for key in salvage.state.offsets if folder(key) in by_folder}
    return [
        file
        for name, bucket_id in buckets.items()
        if sum(folder(key) == name for key in salvage.state.offsets) == 1  # partitions can share one
        for path in by_folder[name]
        for file in _description(salvage, bucket_id, path)
    ]


def _description(salvage: Salvage, bucket_id: BucketId, path: str) -> Iterator[DataFile]:
    """Its manifest entry, unless its offsets or its schema are in doubt."""
    inventory, store, name = salvage.inventory, salvage.inventory.store, posixpath.basename(path)
    if written_ms(name) is None or has_holes(name) or not inventory.are_intact([path]):
        return
    with closing(store.storage.open(path, inventory.sizes[path])) as source:
        metadata = parquet.open_reader(source).metadata
    names = [one for one in metadata.schema.to_arrow_schema().names if one != ENVELOPE.name]
    schemas = map(store.schemas.get, range(store.definition.schema.id + 1))
    fitting = [schema for schema in schemas if schema.arrow.names == names]
    if (
        FOOTER_KEY in (metadata.metadata or {})
        and fitting
        and all(one.columns == fitting[0].columns for one in fitting)
    ):
        facts = (
            store.definition.options.buckets,
            name,
            inventory.sizes[path],
            metadata.num_rows,
            fitting[0].id,
        )
        unknown = merge_stats([EMPTY_STATS], [metadata.num_rows], fitting[0].arrow.types)
        file = DataFile(bucket_id, *facts, unknown, source=1, stats_columns=())
        marks = marks_of(file, metadata, store.storage.describe(path))
        yield file.placed_at(marks[0].offset, marks[-1].time_ms)
