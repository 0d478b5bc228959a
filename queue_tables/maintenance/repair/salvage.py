"""The newest table that can be put together from an inventory: its state, its files and its journal's commits.

A lost file costs its own rows and no others. If a merge made it, the merge's inputs stand in while they last.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from queue_tables.core.commit.verdicts import without_uncommitted_rows
from queue_tables.core.metadata.commit_marks import Cut
from queue_tables.core.metadata.head import commit_number_after
from queue_tables.core.metadata.journal_entries import JournalEntry, Slot, changes_of
from queue_tables.core.metadata.schemas import NEXT_SCHEMA_PROPERTY
from queue_tables.core.metadata.snapshots import snapshot_path
from queue_tables.core.metadata.state import OffsetRange, QueueState
from queue_tables.errors import CorruptFileError
from queue_tables.format.file_names import written_ms
from queue_tables.format.manifest import BucketId, DataFile, ManifestEntry
from queue_tables.format.snapshot import NO_SNAPSHOT, Snapshot
from queue_tables.maintenance.repair.inventory import Inventory

Files = dict[tuple[BucketId, str], DataFile]  # by bucket and name, the newest last


class Salvage:
    """A table as of the snapshots up to one, and of the entries after that."""

    def __init__(self, inventory: Inventory, last_id: int) -> None:
        self.inventory, self._store = inventory, inventory.store
        self.snapshots = [one for one in inventory.snapshots.values() if one.id <= last_id]
        self.last = self.snapshots[-1] if self.snapshots else NO_SNAPSHOT
        self.has_all_state = self.knows_ends = self.knows_files = self.has_whole_journal = True
        self.may_miss_removals = False  # whether it may have files that a lost commit had removed
        self.left_out: list[DataFile] = []  # whole files that do not go with the others
        self.state = self._newest_state()
        live = self._newest_files()
        inventory.are_intact(map(self._store.definition.path_of, _ours(live.values())))
        self._check_count(live)
        self.is_changed = not all(map(inventory.has_rows, live.values()))
        self._undo_merges(live)
        self.files = [file for file in live.values() if inventory.has_rows(file)]
        self.lost_files = [file for file in live.values() if not inventory.has_rows(file)]
        if self._store.kind.offsets_in_files and not self.knows_ends:
            self._take_offsets_from(list(live.values()))
        self.entries: list[JournalEntry] = []
        self.has_unknown_end = self._follow_journal()
        self.entries = without_uncommitted_rows(self._store, self.entries)
        if not all(file.row_count for entry in self.entries for file in entry.content.files):
            self.state = self.state._replace(holes_at=self.state.holes_at or self.last.id + 1)
        has_lost_snapshots = inventory.note.reached_id > self.last.id
        self.may_miss_removals |= has_lost_snapshots and (self.has_unknown_end or not self.has_whole_journal)
        self.is_changed |= not (self.has_all_state and self.knows_files and self.has_whole_journal)

    def raise_ends(self, ends: Mapping[BucketId, int]) -> None:
        """Keep offsets that are known to have been given from being given again."""
        state = self.state
        raised = {
            key: state.range_of(key)._replace(end=end)
            for key, end in ends.items()
            if end > state.range_of(key).end and not self.inventory.tried(partial(self._is_forgotten, key))
        }
        self.state = state._replace(offsets={**state.offsets, **raised})

    def last_commits(self) -> dict[int, dict[int, int]]:
        """For each snapshot that the entries were to make, each writer's last commit in it."""
        commits: dict[int, dict[int, int]] = {}
        for entry in self.entries:
            commits.setdefault(entry.slot.snapshot_id, {})[entry.mark.writer] = entry.mark.number
        return commits

    def _is_forgotten(self, bucket_id: BucketId) -> bool:
        return self._store.forgotten.find(self.state, bucket_id) is not None

    def _newest_state(self) -> QueueState:
        """Where a state is lost, the offsets follow from the files, as they do for Paimon's snapshots."""
        inventory, state, state_id, later = self.inventory, QueueState(), 0, list[Snapshot]()
        for snapshot in reversed(self.snapshots):
            if (found := inventory.state(snapshot)) is not None:
                state, state_id = found, snapshot.id
                break
            later.insert(0, snapshot)
        for snapshot in later:
            self.has_all_state, derived = False, None
            if self.knows_ends and snapshot.id == state_id + 1:
                derived = inventory.tried(
                    partial(self._store.kind.state_after, state, snapshot, is_next=True)
                )
            state, state_id, self.knows_ends = derived or state, snapshot.id, derived is not None
            if (recent := inventory.recent_state(snapshot)) is not None:
                state = state.overlaid(recent)
        return state

    def _newest_files(self) -> Files:
        """Those of the last snapshot whose base can be read, changed by all that can be read of the later ones."""
        inventory, live, is_keyed = self.inventory, Files(), self._store.definition.is_keyed
        whole = (one for one in reversed(self.snapshots) if inventory.listed(one.base_manifest_list).is_whole)
        first = next(whole, self.snapshots[0] if self.snapshots else NO_SNAPSHOT)
        removed, frozen, may_be_stale, previous_id = set[object](), set[BucketId](), False, first.id - 1
        for snapshot in (one for one in self.snapshots if one.id >= first.id):
            base, delta = map(inventory.listed, snapshot.manifest_lists)
            may_be_stale |= snapshot.id > previous_id + 1
            if snapshot is first or not (is_keyed or (self.knows_files and not may_be_stale)):
                _apply(live, removed, base.entries)
                self.knows_files &= base.is_whole
            if is_keyed and may_be_stale:
                frozen |= _clashing_buckets(live, delta.entries)
                self.left_out += [one.file for one in delta.entries if one.file.bucket_id in frozen]
            _apply(live, removed, (one for one in delta.entries if one.file.bucket_id not in frozen))
            self.knows_files &= delta.is_whole and not may_be_stale
            may_be_stale |= not delta.is_whole and snapshot.commit_kind != "APPEND"
            previous_id = snapshot.id
        self.may_miss_removals = may_be_stale
        return live

    def _check_count(self, live: Files) -> None:
        if self.knows_files and sum(file.row_count for file in live.values()) != self.last.total_record_count:
            self.inventory.damage[snapshot_path(self.last.id)] = "is damaged: its count of rows is wrong"

    def _undo_merges(self, live: Files) -> None:
        has_rows, before = self.inventory.has_rows, dict(live)
        damaged = {file.bucket_id for file in live.values() if not has_rows(file)}
        for snapshot in reversed(self.snapshots) if damaged else ():
            delta = self.inventory.listed(snapshot.delta_manifest_list)
            if snapshot.commit_kind != "COMPACT" or snapshot.changelog_manifest_list or not delta.is_whole:
                continue
            for outputs, inputs in self._merges(
                [one for one in delta.entries if one.file.bucket_id in damaged]
            ):
                if inputs and not all(map(has_rows, outputs)):
                    self._undo(live, outputs, inputs)
        for bucket_id in damaged if self._store.definition.is_keyed else ():  # all of its inputs, or none
            if not all(has_rows(file) for file in live.values() if file.bucket_id == bucket_id):
                for key in [key for key in live if key[0] == bucket_id]:
                    del live[key]
                live.update({key: file for key, file in before.items() if key[0] == bucket_id})

    def _merges(self, entries: Sequence[ManifestEntry]) -> Iterable[tuple[list[DataFile], list[DataFile]]]:
        """The outputs and the inputs of each merge in a commit."""
        for bucket_id in {entry.file.bucket_id for entry in entries}:
            added, removed = (
                [one.file for one in entries if (one.file.bucket_id, one.is_delete) == (bucket_id, is_delete)]
                for is_delete in (False, True)
            )
            if self._store.definition.is_keyed:
                yield added, removed
            else:
                yield from (
                    ([file], [one for one in removed if file.start <= one.start < file.end]) for file in added
                )

    def _undo(self, live: Files, outputs: list[DataFile], inputs: list[DataFile]) -> None:
        """Put a merge's inputs back, unless it has removed rows or changed the buckets, or been merged again."""
        if any(live.get((file.bucket_id, file.name)) != file for file in outputs):
            return
        if self._store.definition.is_keyed:
            # Levels follow age, and newer records may have taken those that the merge had freed.
            top, lowest = max(file.max_sequence for file in inputs), min(file.level for file in inputs)
            newer = [
                one
                for one in live.values()
                if one.bucket_id == inputs[0].bucket_id and one.max_sequence > top
            ]
            levels = sorted({file.level for file in newer} - {0}, reverse=True)
            if inputs[0].total_buckets != outputs[0].total_buckets or len(levels) >= max(1, lowest):
                return
            for file in (one for one in newer if one.level):
                live[file.bucket_id, file.name] = replace(file, level=lowest - 1 - levels.index(file.level))
        elif sum(file.row_count for file in inputs) != outputs[0].row_count:
            return
        _apply(live, set(), [ManifestEntry(file, is_delete=True) for file in outputs])
        _apply(live, set(), map(ManifestEntry, inputs))

    def _take_offsets_from(self, files: Sequence[DataFile]) -> None:
        starts = {file.bucket_id: file.start for file in sorted(files, key=lambda file: -file.start)}
        unknown = {key: OffsetRange(start, start) for key, start in starts.items()}
        self.state = self.state._replace(offsets={**unknown, **self.state.offsets})
        self.raise_ends({file.bucket_id: file.end for file in sorted(files, key=lambda file: file.end)})

    def _follow_journal(self) -> bool:
        """Take the entries after the last snapshot, also past a break. True if commits at the end are lost."""
        inventory, journal, expected = self.inventory, self._store.journal, Slot(self.last.id + 1, 1)
        checksum, is_last_lost = (inventory.tried(self._first_checksum)), False
        for slot, entry in inventory.entries.items():
            if slot < expected or (isinstance(entry, JournalEntry) and entry.content.barrier is not None):
                continue
            is_last_lost = True
            if isinstance(entry, CorruptFileError):
                inventory.note_error(entry)
            elif slot != expected and expected.snapshot_id > inventory.note.reached_id:
                inventory.damage.setdefault(journal.path_of(expected), "is missing")
            elif slot == expected and entry.previous != checksum:
                inventory.damage[journal.path_of(slot)] = (
                    "is damaged: it does not follow the commit before it"
                )
            if isinstance(entry, CorruptFileError) or (slot, entry.previous) != (expected, checksum):
                self.has_whole_journal = False
            if isinstance(entry, JournalEntry) and all(
                file.start >= self.state.range_of(file.bucket_id).end
                or file.bucket_id not in self.state.offsets
                for file in entry.content.files
            ):
                self.entries.append(entry)
                self.state, checksum, is_last_lost = (
                    self.state.changed(changes_of([entry])),
                    entry.checksum,
                    False,
                )
                expected = Slot.after(commit_number_after(slot, is_last=entry.content.is_last))
        return is_last_lost or expected.snapshot_id <= inventory.note.reached_id

    def _first_checksum(self) -> int:
        return cut.checksum if (cut := Cut.of(self.last)) else self.last.fingerprint


def last_snapshot_with_all_its_rows(inventory: Inventory) -> int:
    """Its id. Those after it are merges, or appends that have lost some of their files."""
    for snapshot in reversed(inventory.snapshots.values()):
        delta = inventory.listed(snapshot.delta_manifest_list)
        added = [one.file for one in delta.entries if not one.is_delete]
        is_merge = snapshot.commit_kind == "COMPACT" and snapshot.changelog_manifest_list is None
        is_whole = delta.is_whole and all(map(inventory.has_rows, added))
        if snapshot.commit_kind == "OVERWRITE" or NEXT_SCHEMA_PROPERTY in snapshot.properties:
            return snapshot.id
        if is_whole and not is_merge:
            return snapshot.id
    return min(inventory.snapshots, default=1) - 1


def _clashing_buckets(live: Files, entries: Iterable[ManifestEntry]) -> set[BucketId]:
    """Those where a commit could store records twice, beside files that a lost compaction or rescale replaced."""
    counts = {file.bucket_id.partition: file.total_buckets for file in live.values()}
    return {
        file.bucket_id
        for file, is_delete in ((entry.file, entry.is_delete) for entry in entries)
        if is_delete or file.level or counts.get(file.bucket_id.partition) not in (None, file.total_buckets)
    }


def _ours(files: Iterable[DataFile]) -> Iterable[DataFile]:
    return (file for file in files if written_ms(file.name) is not None)


def _apply(live: Files, removed: set[object], entries: Iterable[ManifestEntry]) -> None:
    for entry in entries:
        file, key = entry.file, (entry.file.bucket_id, entry.file.name)
        if not entry.is_delete and file.identity not in removed:
            live[key] = file
        elif entry.is_delete:
            removed.add(file.identity)
            if key in live and live[key].identity == file.identity:
                del live[key]
