"""Planning a commit step by step, which ends in its delta. Nothing here writes to storage."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from queue_tables.core.commit.delta import Delta
from queue_tables.core.metadata.clock import next_commit_time
from queue_tables.core.metadata.head import Head
from queue_tables.core.metadata.journal_entries import ParkedBlock
from queue_tables.core.metadata.state import (
    OffsetRange,
    ParkedFile,
    ParkedRun,
    QueueState,
    StateChanges,
    StateEditor,
    WatermarkReset,
    WatermarkSource,
    WriterState,
)
from queue_tables.core.metadata.sweep_fence import is_behind_fence
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.metadata.watermarks import highest, is_idle, last_watermark_up_to, table_watermark
from queue_tables.errors import CommitFailedError, NotFoundError
from queue_tables.format.file_names import written_ms
from queue_tables.format.index_manifest import IndexFile
from queue_tables.format.manifest import BucketId, DataFile, ManifestEntry
from queue_tables.format.schema import TableSchema
from queue_tables.format.snapshot import CommitKind

_REMEMBER_WRITERS_MS = 15 * 60_000
MAX_WRITERS = 1000
_MAX_WATERMARK_RESETS = 16
_WATERMARK_SKEW_MS = 15 * 60_000  # machines whose clocks differ by less must not make the watermark go back
_CLOSED_SOURCES = ""  # one watermark stands for all the writers that have closed


class Draft:
    """The next commit while it is being planned on `head`. Later steps see the changes of earlier ones."""

    def __init__(self, store: TableStore, head: Head) -> None:
        self._store, self.parent = store, head.snapshot
        self.commit_number, self.snapshot_id = head.commit_number + 1, head.sealed_id + 1
        self._last = head.last_commit
        self._now_ms = store.runtime.now_ms()
        self.watermark = self._last.watermark  # before this commit's rows
        self.kind: CommitKind = "APPEND"
        self.editor = StateEditor(head.written_state)
        self.index_files: Sequence[IndexFile] | None = None  # None keeps the parent's
        self.definition = store.schemas.definition  # a frozen store may have an older one
        self.next_schema: TableSchema | None = None
        self.other_files: Mapping[str, bytes] = {}
        self.parked: ParkedBlock | None = None
        self._entries: list[ManifestEntry] = []
        self._changelog: list[ManifestEntry] = []
        self.definition.check_writable()
        store.require_offsets(self.state)
        if self.state.dropped_at:
            raise NotFoundError(f"Table {store.name} is being dropped. If that was cut short, drop it again.")
        self.time_ms = self._follow_clock()

    @property
    def state(self) -> QueueState:
        return self.editor.state

    def bring_back(self, bucket_ids: Iterable[BucketId]) -> None:
        """Call it before adding to buckets, as the table may have forgotten their partitions."""
        self._store.forgotten.bring_back(self.editor, bucket_ids)

    def next_offsets(self, files: Sequence[DataFile]) -> list[int]:
        """The first offset that `append` would give each of these files."""
        return [file.start for file in self._placed(files)[0]]

    def append(self, files: Sequence[DataFile]) -> None:
        """Put files at the ends of their buckets. One with holes keeps its offsets, and covers those skipped."""
        placed, ranges = self._placed(files)
        for file, at in zip(files, placed, strict=True):
            if file.inline is None:
                if file.has_holes:
                    if file.start < at.start:
                        raise CommitFailedError(
                            f"Nothing was stored in {self._store.name}: offset {file.start} of bucket "
                            f"{file.bucket_id.bucket} has been used. The next is {at.start}."
                        )
                    self.editor.raise_counter("holes_at", self.state.holes_at or self.snapshot_id)
                self.check_not_swept(file.name)
        self._entries += map(ManifestEntry, placed)
        for bucket_id, offsets in ranges.items():
            self.editor.put("offsets", bucket_id, offsets)

    def note_holes(self) -> None:
        """Call it if the commit turns rows into holes, or back."""
        self.editor.raise_counter("holes_at", self.snapshot_id)

    def replace(self, files: Sequence[DataFile], merged: DataFile) -> None:
        """Swap adjacent live files for one that has the same rows at the same offsets."""
        self.kind = "COMPACT"
        self.remove(*files)
        self.add(merged)

    def trim(self, bucket_id: BucketId, files: Sequence[DataFile]) -> None:
        """Remove a bucket's first files. Its offsets go on from where they were."""
        self.move_start(bucket_id, files[-1].end, files)

    def move_start(self, bucket_id: BucketId, start: int, files: Sequence[DataFile]) -> None:
        """Give a bucket a later first offset, and remove the files that have rows before it."""
        self.kind = "OVERWRITE"  # which Paimon's streams pass over
        self.remove(*files)
        end = self.state.range_of(bucket_id).end
        if (
            files
            and self.state.past_gaps(bucket_id, start) >= end
            and self.definition.options.format_version >= 2
        ):
            self.editor.raise_counter("emptied_until_ms", self._store.dated(files[-1]).creation_ms or 0)
        self.editor.put("offsets", bucket_id, OffsetRange(start, end))
        self.set_gaps(bucket_id, [gap for gap in self.state.gaps_of(bucket_id) if gap.end > start])

    def set_gaps(self, bucket_id: BucketId, gaps: Sequence[OffsetRange]) -> None:
        if gaps or bucket_id in self.state.gaps:
            self.editor.put("gaps", bucket_id, tuple(gaps) or None)

    def add(self, file: DataFile) -> None:
        if file.inline is None:
            self.check_not_swept(file.name)
        self._entries.append(ManifestEntry(file))

    def remove(self, *files: DataFile) -> None:
        self._entries += [ManifestEntry(file, is_delete=True) for file in files]

    def put_index_files(self, files: Iterable[IndexFile]) -> None:
        """Give dynamic buckets new index files, in the place of their parts from the same number on."""
        if new := {file.bucket_id: file for file in files}:
            for file in new.values():
                self.check_not_swept(file.name)
            old = (
                self._store.manifests.index_files(self.parent)
                if self.index_files is None
                else self.index_files
            )
            kept = (file for file in old if file.bucket_id not in new or file.part < new[file.bucket_id].part)
            self.index_files = [*kept, *new.values()]

    def move(self, file: DataFile, level: int) -> None:
        """Put a file of a primary-key table on another level, without rewriting it."""
        if file.level != level:
            self._entries += [ManifestEntry(file, is_delete=True), ManifestEntry(replace(file, level=level))]

    def add_changes(self, bucket_id: BucketId, files: Sequence[DataFile]) -> None:
        """Give the next offsets of a keyed bucket to the records in these files."""
        start, end = self.state.range_of(bucket_id)
        self.editor.put("offsets", bucket_id, OffsetRange(start, end + sum(file.row_count for file in files)))
        for file in files:
            if file.name.startswith("changelog-"):  # or it is a data file, and among the entries
                self.check_not_swept(file.name)
                self._changelog.append(ManifestEntry(file))

    def park(self, run: ParkedRun, file: ParkedFile | None, after: str | None = None) -> str:
        """Add a run of parked rows, and return its key. `after` is that of a run whose rows it takes over."""
        age = f"{self.commit_number:016x}" if after is None else after.partition("-")[0]
        key = f"{age}-{self.commit_number:x}-{len(self.editor.entries):06x}"
        self.editor.put("parked", key, run)
        if file is not None:
            self.check_not_swept(file.name)
            self.editor.put("parked_files", key, file)
        self.editor.raise_counter("has_parked", 1)
        return key

    def forget_parked(self, key: str) -> None:
        """Its file goes too, also one that a cut which is under way has yet to give it."""
        self.editor.put("parked", key, None)
        self.editor.put("parked_files", key, None)

    def report_watermark(self, source: str, watermark_ms: int, *, is_closing: bool) -> None:
        """Raise a source's watermark. One that is closing no longer holds the table's back."""
        if earlier := self.state.watermarks.get(source):
            watermark_ms = max(watermark_ms, earlier.watermark_ms)
        if is_closing and source != _CLOSED_SOURCES:
            if earlier:
                self.editor.put("watermarks", source, None)
            self.report_watermark(_CLOSED_SOURCES, watermark_ms, is_closing=True)
        else:
            self.editor.put(
                "watermarks", source, WatermarkSource(watermark_ms, 0 if is_closing else self._now_ms)
            )

    def reset_watermark(self, watermark_ms: int | None) -> None:
        """Set the table's watermark, and take back what its sources have reported beyond that."""
        self.watermark = watermark_ms
        resets = sorted(self.state.watermark_resets.items())[1 - _MAX_WATERMARK_RESETS :]
        self.editor.put_all(
            "watermark_resets", {**dict(resets), self.snapshot_id: WatermarkReset(watermark_ms)}
        )
        lowered = {
            name: source._replace(watermark_ms=min(source.watermark_ms, watermark_ms))
            for name, source in self.state.watermarks.items()
            if watermark_ms is not None
        }
        self.editor.put_all("watermarks", lowered)

    @property
    def most_event_ms(self) -> int:
        """A later event time is taken for a mistake, and moves no watermark."""
        return self._now_ms + self.definition.options.watermark_lead_ms

    def reset_watermark_if_ahead(self) -> None:
        """Take a watermark that is far beyond the clock back to its last value that is not.

        If the clock has just gone back, a smaller lead is taken back too, as far as that step explains it.
        """
        step_ms = self._last.time_ms - self._now_ms
        reported = [self.watermark or 0, *(source.watermark_ms for source in self.state.watermarks.values())]
        most_ms = min(self.most_event_ms, max(self._now_ms, max(reported) - step_ms) + _WATERMARK_SKEW_MS)
        if max(reported) > most_ms:
            self.reset_watermark(last_watermark_up_to(self._store, self.parent, most_ms))

    def finish(self) -> Delta:
        """Add what every commit records: its writer's sequence number, and the table's new watermark."""
        writer = self._store.writer
        self._forget_old_writers()
        self.editor.put("writers", writer.id, WriterState(writer.sequence, self.commit_number, self._now_ms))
        return Delta(
            commit_number=self.commit_number,
            writer=writer.id,
            sequence=writer.sequence,
            kind=self.kind,
            time_ms=self.time_ms,
            watermark_ms=self._settle_watermark(),
            definition=self.definition,
            next_schema=self.next_schema,
            data_files=self._entries,
            changelog_files=self._changelog,
            index_files=self.index_files,
            other_files=self.other_files,
            changes=StateChanges(self.editor.entries, self.editor.counters),
            parked=self.parked,
        )

    def check_not_swept(self, name: str) -> None:
        """Refuse a file so old that orphan clean-up may have deleted it."""
        if is_behind_fence(self.state, written_ms(name) or 0):
            raise CommitFailedError(
                f"Nothing was stored in {self._store.name}: the data files waited so long for their commit that "
                "orphan clean-up may have taken them. Write the rows again, and check this machine's clock."
            )

    def _placed(self, files: Sequence[DataFile]) -> tuple[list[DataFile], dict[BucketId, OffsetRange]]:
        """The files as they would follow their buckets' ends, and those buckets' offsets then."""
        self.bring_back(file.bucket_id for file in files)
        range_of, placed = self.editor.state.range_of, []
        ranges: dict[BucketId, OffsetRange] = {}
        for file in files:
            start, end = ranges.get(file.bucket_id) or range_of(file.bucket_id)
            placed.append(at := file.placed_at(end, self.time_ms, file.end))
            ranges[file.bucket_id] = OffsetRange(start, at.max_sequence + 1)
        return placed, ranges

    def _follow_clock(self) -> int:
        """This commit's time. The watermark goes back with the clock, and returns if the step is undone."""
        time_ms, steps = next_commit_time(self.state.clock_steps, self._last, self._now_ms)
        if not steps:
            return time_ms
        if self.snapshot_id in steps:
            self.reset_watermark_if_ahead()
        for step_id, step in steps.items():
            if step.last_id == self._last.id and step_id in self.state.watermark_resets:
                self.editor.put("watermark_resets", step_id, None)
                self.watermark = highest(self.watermark, step.watermark_ms)
        self.editor.put_all("clock_steps", steps)
        return time_ms

    def _forget_old_writers(self) -> None:
        """Done in batches. A writer that is forgotten with an attempt in doubt reports an unknown outcome."""
        cutoff_ms, writers = self._now_ms - _REMEMBER_WRITERS_MS, self.state.writers
        if self.commit_number % 64 and len(writers) < 1.1 * MAX_WRITERS:
            return
        newest_first = sorted(writers.items(), key=lambda item: -item[1].commit_number)
        for rank, (writer, last) in enumerate(newest_first):
            if last.time_ms < cutoff_ms or rank >= MAX_WRITERS:
                self.editor.put("writers", writer, None)
                self.editor.raise_counter("forgotten_through", last.commit_number)

    def _settle_watermark(self) -> int | None:
        if not self.editor.state.watermarks:
            return self.watermark
        idle_ms = self.definition.options.watermark_idle_ms
        watermark = table_watermark(self.state, self.watermark, self._now_ms, idle_ms)
        for name, source in list(self.state.watermarks.items()):
            is_passed = watermark is not None and source.watermark_ms <= watermark
            if is_passed and is_idle(source, self._now_ms, idle_ms):
                self.editor.put("watermarks", name, None)
        return watermark
