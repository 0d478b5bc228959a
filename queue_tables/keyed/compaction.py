"""Compaction: merging neighbouring sorted runs of a bucket into one.

A level tells a run's age: the oldest run has the top level, the next one the level below, and so on, so Paimon
finds newer records on lower levels as it expects. Files whose keys meet no other file's only change their level.
"""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from queue_tables.core.commit.draft import Draft
from queue_tables.core.commit.protocol import commit
from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.state import KeyedBucket, QueueState
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.metadata.tiers import crowded_runs
from queue_tables.errors import (
    AggregateError,
    CommitFailedError,
    CommitUnknownError,
    MergeConflictError,
    MissingFileError,
)
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.keyed.caches import rules_of
from queue_tables.keyed.changelog import changes_between
from queue_tables.keyed.engines import merge_stored
from queue_tables.keyed.record_reader import RecordReader
from queue_tables.keyed.record_writer import RecordWriter
from queue_tables.keyed.records import RecordTest
from queue_tables.keyed.runs import Run, sections, sorted_runs

_RUNS_PER_WRITE = 2  # at most: the retractions that must come first, and then the other records
_MAX_MERGED_RUNS = 64
HELD_BYTES_PER_RUN = 2 * 2**20  # as stored
MAX_HELD_BYTES = 8 * HELD_BYTES_PER_RUN
SMALL_BUCKET_BYTES = 4 * 2**20  # quicker to merge whole than to read in many runs
_WORTH_KEEPING_FRACTION = 0.25  # of the target file size


class CompactionPlan(NamedTuple):
    """The files of one compaction: adjacent runs of one bucket."""

    files: Sequence[DataFile]
    reaches_oldest: bool
    is_full: bool = False  # all the runs; only this emits the changes that are still owed
    writes: int = 0  # how many the table had had when a full compaction was planned


class Erasure(NamedTuple):
    """What a full compaction must leave no trace of, though it would keep it otherwise."""

    file_names: Container[str]  # these are rewritten
    is_erased: RecordTest  # those that are tombstones are dropped


class Compacted(NamedTuple):
    """A compaction's files, before their commit. `earlier` has the retractions that come before `written`."""

    plan: CompactionPlan
    earlier: Sequence[DataFile]
    written: Sequence[DataFile]
    kept: Sequence[DataFile]
    changelog: Sequence[DataFile]


class CrowdedError(CommitFailedError):
    """Some buckets have no room for another run, so the writer must compact them first."""

    def __init__(self, buckets: Sequence[BucketId]) -> None:
        self.buckets = buckets
        super().__init__(
            "Nothing was stored, as compaction cannot keep up with the writes. Try again, or use more buckets."
        )


class KeyedMerger:
    """The `Merger` of a primary-key table, which compacts its sorted runs."""

    def __init__(self, store: TableStore) -> None:
        self._store = store

    def plan(self, live: LiveFiles, *, full: bool, left_alone: Container[str] = ()) -> list[CompactionPlan]:
        """In a bucket with a file that is `left_alone`, only the newer runs are merged."""
        store = self._store
        options, state = store.definition.options, store.state(live.snapshot)
        every = options.full_compaction_writes or (
            1 if options.changelog_producer == "full-compaction" else None
        )
        plans = []
        for bucket_id in sorted(live.by_bucket):
            files = live.by_bucket[bucket_id]
            compacted_writes = state.keyed.get(bucket_id, KeyedBucket()).compacted_writes
            is_due = every is not None and state.writes // every > compacted_writes // every
            is_whole = not any(file.name in left_alone for file in files)
            if (full or is_due) and is_whole and any(file.level < options.top_level for file in files):
                plans.append(CompactionPlan(files, reaches_oldest=True, is_full=True, writes=state.writes))
            elif len(files) >= options.compaction_runs and (
                plan := plan_runs(store, files, partial(_choose_past, left_alone))
            ):
                plans.append(plan)
        return [plan for plan in plans if not any(file.name in left_alone for file in plan.files)]

    def inputs(self, plan: CompactionPlan) -> Sequence[DataFile]:
        return plan.files

    def predates(self, plan: CompactionPlan, state: QueueState) -> bool:
        sequences, top_level = state.next_sequences(), self._store.definition.options.top_level
        return any(
            file.level < top_level and file.max_sequence < sequences.get(file.bucket_id, 0)
            for file in plan.files
        )

    def rewrite(self, plan: CompactionPlan, on_progress: Callable[[], None]) -> Compacted:
        return compact(self._store.frozen(), plan, on_progress)

    def commit(self, results: Sequence[Compacted]) -> None:
        commit_compactions(self._store, results)

    def discard(self, results: Sequence[Compacted]) -> None:
        files = (file for one in results for file in (*one.earlier, *one.written, *one.changelog))
        self._store.storage.discard([self._store.definition.path_of(file) for file in files])


def free_level(store: TableStore, files: Sequence[DataFile]) -> int:
    """The level for a new run."""
    return min((file.level for file in files), default=store.definition.options.top_level + 1) - 1


def is_crowded(store: TableStore, files: Sequence[DataFile]) -> bool:
    options = store.definition.options
    if store.definition.looks_up_on_write:
        return free_level(store, files) < _RUNS_PER_WRITE
    if options.write_only or len(files) < options.stop_runs:
        return False
    return len({file.level or file.name for file in files}) >= options.stop_runs


def make_room(store: TableStore, buckets: Sequence[BucketId]) -> None:
    """Merge the newest, smallest runs, leaving the large ones to a compaction that may be under way."""
    live = store.latest_files().by_bucket
    crowded = [live[bucket_id] for bucket_id in buckets if is_crowded(store, live.get(bucket_id, ()))]
    results = []
    for files in crowded:
        with suppress(MergeConflictError):
            results.append(_compact_for_room(store, files))
    with suppress(MergeConflictError):
        commit_compactions(store, results)


def _compact_for_room(store: TableStore, files: Sequence[DataFile]) -> Compacted:
    """An overflow here is another program's, and most likely in older runs than the last few."""
    for choose in (_choose_for_room, lambda runs, _: range(len(runs))[-3:]):
        try:
            plan = plan_runs(store, files, choose) or CompactionPlan(files, reaches_oldest=True)
            return compact(store, plan)
        except AggregateError as error:
            cause = error
    raise CommitFailedError(f"Nothing was stored, as a full bucket cannot be compacted. {cause}") from cause


def _choose_past(left_alone: Container[str], runs: Sequence[Run], fan_in: int) -> range | None:
    ends = (index + 1 for index, run in enumerate(runs) if any(file.name in left_alone for file in run))
    start = max(ends, default=0)
    chosen = _choose_for_maintenance(runs[start:], fan_in)
    return chosen and range(start + chosen.start, start + chosen.stop)


def _choose_for_maintenance(runs: Sequence[Run], fan_in: int) -> range | None:
    sizes = [sum(file.size_bytes for file in run) for run in runs]
    if len(runs) < fan_in:
        return None
    if sum(sizes) <= SMALL_BUCKET_BYTES:
        return range(len(runs))
    if sum(sizes[1:]) >= 2 * sizes[0]:  # most of the bucket may be outdated versions
        large = (index for index, size in enumerate(sizes) if size >= max(sizes) / fan_in**2 or index < 2)
        return range(1 + max(large))
    rows = [sum(file.row_count for file in run) for run in runs]
    return max(crowded_runs(rows, fan_in), key=len, default=None)


def _choose_for_room(runs: Sequence[Run], fan_in: int) -> range | None:
    crowded = list(crowded_runs([sum(file.row_count for file in run) for run in runs], max(3, fan_in)))
    return crowded[-1] if crowded else range(max(0, min(len(runs) // 2, len(runs) - 3)), len(runs))


def plan_runs(
    store: TableStore, files: Sequence[DataFile], choose: Callable[[Sequence[Run], int], range | None]
) -> CompactionPlan | None:
    """A compaction of the runs that `choose` picks from a bucket's, given those runs and the fan-in."""
    options = store.definition.options
    if store.definition.looks_up_on_write and any(file.level == 0 for file in files):
        return CompactionPlan(files, reaches_oldest=True, is_full=True)  # Paimon left their lookup to us
    runs, levels = sorted_runs(store, files), options.top_level
    if is_top_reserved := options.changelog_producer == "full-compaction":
        runs, levels = [run for run in runs if run[0].level < options.top_level], levels - 1
    chosen = choose(runs, options.compaction_runs)
    if not chosen:
        return None
    # The result needs a level, and so does every older run, which gets one without being rewritten.
    last_start = max(0, levels - _RUNS_PER_WRITE)
    start, stop = _affordable(runs, range(min(chosen.start, last_start), chosen.stop), last_start)
    merged = runs[start : min(stop, start + _MAX_MERGED_RUNS)]
    reaches_oldest = start == 0 and not is_top_reserved
    if len(merged) < (2 if reaches_oldest or not rules_of(store).makes_pairs else 3):
        return None
    return CompactionPlan([file for run in merged for file in run], reaches_oldest)


def _affordable(runs: Sequence[Run], chosen: range, last_start: int) -> tuple[int, int]:
    """A merge holds a row group of every run. If that is too much, the smallest neighbours go first."""
    sizes = [sum(file.size_bytes for file in run) for run in runs]
    held_bytes = sum(min(sizes[index], HELD_BYTES_PER_RUN) for index in chosen)
    count = min(len(chosen), len(chosen) * MAX_HELD_BYTES // max(1, held_bytes))
    starts = range(chosen.start, min(last_start, chosen.stop - count) + 1)
    start = min(starts, key=lambda first: sum(sizes[first : first + count]))
    return start, start + count


def compact(
    store: TableStore,
    plan: CompactionPlan,
    on_progress: Callable[[], None] = lambda: None,
    erasure: Erasure | None = None,
) -> Compacted:
    """Write a plan's result to new files, which nothing refers to yet.

    Part of a key's sum may be out of range though the whole is not. Then the whole bucket is merged instead.
    """
    try:
        return _merge(store.frozen(), plan, on_progress, erasure)
    except AggregateError:
        if plan.is_full:
            raise
    live = store.latest_files()
    if not _is_live(live, plan):
        raise MergeConflictError
    files, writes = live.by_bucket[plan.files[0].bucket_id], store.state(live.snapshot).writes
    whole = CompactionPlan(files, reaches_oldest=True, is_full=True, writes=writes)
    return _merge(store.frozen(store.schemas.definition), whole, on_progress, erasure)


def _merge(
    store: TableStore, plan: CompactionPlan, on_progress: Callable[[], None], erasure: Erasure | None
) -> Compacted:
    rules, options, bucket_id = rules_of(store), store.definition.options, plan.files[0].bucket_id
    drops_tombstones = plan.reaches_oldest and not rules.keeps_tombstones
    reader, kept = RecordReader(store), []
    main, earlier = RecordWriter(store, bucket_id, rolls=True), RecordWriter(store, bucket_id, rolls=True)
    changelog = RecordWriter(store, bucket_id, prefix="changelog")
    tombstone = None
    try:
        for section in sections(store, plan.files):
            first = section[0]
            emits_changes = plan.is_full and any(file.level < options.changelog_level for file in section)
            is_large = first.size_bytes >= _WORTH_KEEPING_FRACTION * options.target_file_bytes
            needs_rewriting = emits_changes or (drops_tombstones and first.delete_row_count != 0)
            needs_rewriting |= erasure is not None and first.name in erasure.file_names
            if len(section) == 1 and is_large and not needs_rewriting:
                main.finish()  # a run's files must not overlap
                kept.append(first)
                continue
            for parts in reader.steps(section):
                after, before_them = merge_stored(parts, rules, is_whole=plan.reaches_oldest)
                if emits_changes:
                    logged = [(level, part) for level, part in parts if level >= options.changelog_level]
                    before = merge_stored(logged, rules).main if logged else None
                    changelog.write(changes_between(before, after, skips_equal_rows=options.row_deduplicate))
                if before_them is not None and not plan.reaches_oldest:
                    earlier.write(before_them.table())
                if erasure is not None:
                    after = after.where(after.is_added() | ~erasure.is_erased(after.table()))
                if drops_tombstones and len(after.keys):
                    tombstone, after = after.rows.slice(0, 1), after.where(after.is_added())
                main.write(after.table())
                on_progress()
        if not main.finish() and tombstone is not None and options.partition_age_from == "update-time":
            main.write(tombstone)  # only a file can tell when the partition was last written
        newest = store.dated(max(plan.files, key=lambda file: file.max_sequence))
        first_run, second_run, changes = (  # the keys stay in their bucket, whatever `bucket` is now
            [replace(file, total_buckets=newest.total_buckets) for file in writer.finish()]
            for writer in (earlier, main, changelog)
        )
        return Compacted(plan, dated_as(newest, first_run), dated_as(newest, second_run), kept, changes)
    except BaseException as error:
        for writer in (main, earlier, changelog):
            writer.abandon()
        if isinstance(error, MissingFileError) and not _is_live(store.latest_files(), plan):
            raise MergeConflictError from error
        raise


def dated_as(newest: DataFile, outputs: Sequence[DataFile]) -> list[DataFile]:
    """Rewritten files get the time of the newest input, so that merging does not count as a write."""
    return [replace(file, creation_ms=newest.creation_ms or file.creation_ms) for file in outputs]


def commit_compactions(store: TableStore, results: Sequence[Compacted]) -> None:
    """Swap in each result whose inputs are still live, and delete the others. Raises if there is none."""

    def swap(draft: Draft) -> list[Compacted]:
        live = store.files(draft.parent)
        current = [result for result in results if _is_live(live, result.plan)]
        if not current:
            raise MergeConflictError
        draft.kind = "COMPACT"
        for result in current:
            _swap(store, draft, live.by_bucket[result.plan.files[0].bucket_id], result)
        return current

    committed: list[Compacted] = []
    try:
        committed = commit(store, swap).result
    except CommitUnknownError:
        committed = list(results)  # their files may be in use
        raise
    finally:
        KeyedMerger(store).discard(
            [result for result in results if not any(result is one for one in committed)]
        )


def _is_live(live: LiveFiles, plan: CompactionPlan) -> bool:
    """By name, as other compactions move files between levels. A run must be there with no other file added."""
    files, names = live.by_bucket.get(plan.files[0].bucket_id, ()), {file.name for file in plan.files}
    levels = {file.level for file in files if file.name in names} - {0}
    return {file.name for file in files if file.name in names or file.level in levels} == names


def _swap(store: TableStore, draft: Draft, files: Sequence[DataFile], result: Compacted) -> None:
    options, inputs = store.definition.options, {file.name for file in result.plan.files}
    now = {file.name: file for file in files}
    runs = sorted_runs(store, files)
    place = next(index for index, run in enumerate(runs) if run[0].name in inputs)
    earlier, written = ([replace(file, source=1) for file in run] for run in (result.earlier, result.written))
    outputs = [run for run in (earlier, written + [now[file.name] for file in result.kept]) if run]
    newer = [run for run in runs[place:] if run[0].name not in inputs and run[0].level > 0]
    line = [*runs[:place], *outputs, *newer]
    level = options.top_level
    has_top = (result.plan.is_full and bool(outputs)) or (place > 0 and runs[0][0].level == level)
    if options.changelog_producer == "full-compaction" and not has_top:
        level -= 1
    if len(line) > level:
        raise MergeConflictError
    draft.remove(*(now[name] for name in sorted(inputs - {file.name for file in result.kept})))
    for run, run_level in zip(line, range(level, 0, -1), strict=False):
        for file in run:
            if file.name in now:
                draft.move(file, run_level)
            else:
                draft.add(replace(file, level=run_level))
    bucket_id = files[0].bucket_id
    if result.changelog:
        draft.add_changes(bucket_id, result.changelog)
    if result.plan.is_full:
        bucket = draft.state.keyed[bucket_id]._replace(compacted_writes=result.plan.writes)
        draft.editor.put("keyed", bucket_id, bucket)
