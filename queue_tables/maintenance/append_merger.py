"""The `Merger` of append tables.

Only adjacent files are merged, in order, so every row keeps its offset. The commit goes through only while
all the inputs are live, so of two processes that merge the same files, one wins and the other plans again.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from queue_tables.core.commit.draft import Draft
from queue_tables.core.commit.protocol import commit
from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.state import QueueState
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.metadata.tiers import crowded_runs
from queue_tables.errors import CommitUnknownError, MergeConflictError, MissingFileError, QueueTablesError
from queue_tables.format.manifest import DataFile
from queue_tables.maintenance.joining import join_files
from queue_tables.options import TableOptions

Run = Sequence[DataFile]

_MAX_RUN_FILES = 2000
_FULL_FRACTION = 0.7
# Files of this size slow no reader down, so their rows are rewritten about once more, not at every tier.
_SIZEABLE_BYTES = 2 * 2**20
_SIZEABLE_FAN_IN = 64
# Retention removes whole files, so one file must be a small part of what is retained.
_RETENTION_PARTS = 4


class Merge(NamedTuple):
    """A run of adjacent files, and the new file that has their rows."""

    inputs: Run
    output: DataFile


class AppendMerger:
    """Merges runs of adjacent files. `Merger` explains the methods."""

    def __init__(self, store: TableStore) -> None:
        self._store = store

    def plan(self, live: LiveFiles, *, full: bool, left_alone: Container[str] = ()) -> list[Run]:
        """Crowded size tiers, or with `full` all that fit together. No run includes or crosses `left_alone`."""
        options, runs = self._store.definition.options, []
        for _, files in sorted(live.by_bucket.items()):
            if len(files) >= (2 if full else options.merge_fan_in):
                for pack, is_closed in _packs(files, options, left_alone):
                    runs += [pack] if full or is_closed else _crowded_in(pack, options.merge_fan_in)
        return [run for run in runs if len(run) > 1]

    def inputs(self, plan: Run) -> Run:
        return plan

    def predates(self, plan: Run, state: QueueState) -> bool:
        return plan[1].start < state.range_of(plan[1].bucket_id).end

    def rewrite(self, plan: Run, on_progress: Callable[[], None]) -> Merge:
        dated = [self._store.dated(file) for file in plan]
        try:
            output = join_files(self._store, dated, on_progress)
        except MissingFileError:
            _check_live(self._store.latest_snapshot_files(), plan)
            raise
        output = replace(output, total_buckets=plan[0].total_buckets)
        # The time of the newest row, so that merging does not put retention off.
        return Merge(plan, output.placed_at(plan[0].start, dated[-1].creation_ms or 0, plan[-1].end))

    def commit(self, results: Sequence[Merge]) -> None:
        def swap(draft: Draft) -> None:
            live = self._store.files(draft.parent)
            for merge in results:
                _check_live(live, merge.inputs)
                draft.replace(merge.inputs, merge.output)

        try:
            commit(self._store, swap)
        except CommitUnknownError:
            raise
        except QueueTablesError:
            self.discard(results)
            raise

    def discard(self, results: Sequence[Merge]) -> None:
        self._store.storage.discard([self._store.definition.path_of(merge.output) for merge in results])


def _crowded_in(pack: Run, fan_in: int) -> list[Run]:
    """The crowded tiers of a pack. Up to its last sizeable file, it takes more files to make a crowd."""
    cut = max((at + 1 for at, file in enumerate(pack) if file.size_bytes >= _SIZEABLE_BYTES), default=0)
    return _crowded(pack[:cut], max(fan_in, _SIZEABLE_FAN_IN)) + _crowded(pack[cut:], fan_in)


def _crowded(files: Run, fan_in: int) -> list[Run]:
    return [
        files[tier.start : tier.stop] for tier in crowded_runs([file.row_count for file in files], fan_in)
    ]


def _packs(
    files: Sequence[DataFile], options: TableOptions, left_alone: Container[str]
) -> Iterator[tuple[Run, bool]]:
    """Cut a bucket into packs: the stretches that could become one file. A closed pack will grow no further."""
    max_bytes = min(options.target_file_bytes, (options.retention_bytes or 2**63) // _RETENTION_PARTS)
    max_span_ms = 2**63 if options.retention_ms is None else options.retention_ms // _RETENTION_PARTS
    pack: list[DataFile] = []
    pack_bytes = 0
    for file in files:
        stays = file.size_bytes >= _FULL_FRACTION * max_bytes or file.name in left_alone
        if pack and (
            stays
            or pack_bytes >= max_bytes
            or len(pack) >= _MAX_RUN_FILES
            or file.start != pack[-1].end
            or file.total_buckets != pack[-1].total_buckets  # filters skip buckets by this number
            or _period(file, max_span_ms) != _period(pack[-1], max_span_ms)
        ):
            yield pack, True
            pack, pack_bytes = [], 0
        if not stays:
            pack.append(file)
            pack_bytes += file.size_bytes
    yield pack, False


def _period(file: DataFile, span_ms: int) -> int:
    return (file.creation_ms or 0) // max(1, span_ms)


def _check_live(live: LiveFiles, run: Run) -> None:
    now = live.holding(run[0].bucket_id, run[0].start, run[-1].end)
    if [file.identity for file in now] != [file.identity for file in run]:
        raise MergeConflictError
