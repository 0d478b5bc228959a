"""A purge, step by step. Each step is safe to repeat, to race and to kill.

1. Delete the rows, and rewrite the live files that still have records of them.
2. Commit a snapshot whose manifests mention no removed file. It and all later ones are clean.
3. Expire every snapshot before it, trim the journal, and drop the kept changes up to the last erased record.
   Iceberg's metadata forgets those snapshots too.
4. Sweep the orphans that may have the values.

Invariant: it returns only if, after step 3, no tag, lease, pin or consumer ID keeps a file with the values. Rows
that are written after step 1 are new rows, and it leaves them alone.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from queue_tables.core.commit.cuts import trim
from queue_tables.core.commit.draft import Draft
from queue_tables.core.commit.protocol import CommitDeadline, commit_plan
from queue_tables.core.groups.consumer_pins import read_consumer_pins
from queue_tables.core.groups.lapsing import lapse_pins
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.pins.snapshot_leases import leased_snapshots
from queue_tables.core.pins.tags import read_tags
from queue_tables.core.read.kept_changes import ChangeIndex
from queue_tables.core.read.search import Offsets, surviving_expiry
from queue_tables.errors import (
    CorruptFileError,
    DeadlineExceededError,
    MergeConflictError,
    MissingFileError,
    PurgeIncompleteError,
)
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.format.snapshot import Snapshot
from queue_tables.format.statistics import EMPTY_STATS
from queue_tables.keyed.compaction import CompactionPlan, Erasure, commit_compactions, compact
from queue_tables.keyed.deletions import KeySet
from queue_tables.keyed.getter import Getter
from queue_tables.keyed.keeping import keep_changes
from queue_tables.maintenance.expire import Expiry, drop_unused_consumer_ids
from queue_tables.maintenance.iceberg_jobs import IcebergJobs
from queue_tables.maintenance.maintainer import Maintenance
from queue_tables.maintenance.orphans import stray_snapshots, sweep_orphans_with
from queue_tables.maintenance.purge.erased_rows import ErasedRows, mentioned_files
from queue_tables.maintenance.purge.holders import Holder, Kept, change_holders, pin_holders, snapshot_holders
from queue_tables.maintenance.purge.notes import PurgeNote, delete_note, note_path, read_notes, write_note
from queue_tables.maintenance.purge.partition_names import PartitionNames
from queue_tables.maintenance.references import metadata_paths
from queue_tables.maintenance.tagging import delete_outlived_tags
from queue_tables.runtime import Deadline

# How long a reader without a consumer ID has to fetch a keyed delete, before its change records go.
_LOCAL_NOTICE_SECONDS, _REMOTE_NOTICE_SECONDS = 0.5, 3.0
_COMPACTION_ATTEMPTS = 20


class Purge:
    """One call of `Table.delete` with `purge=True`. `keys` are those that it is about to delete."""

    def __init__(
        self, store: TableStore, maintenance: Maintenance, filter: pc.Expression | None, keys: KeySet | None
    ) -> None:
        self._store, self._view, self._maintenance = store, store.frozen(), maintenance
        self._filter, self._keys = filter, keys
        self._given = keys.rows if keys is not None and filter is None else None
        self._path = note_path(str(filter if self._given is None else self._given.slice(0, 100).to_pylist()))
        self._rows = ErasedRows(self._view, filter)
        self._clean_from = self._latest_clean = 0
        self._iceberg = IcebergJobs(store)
        self._buckets: set[BucketId] = set()  # of the partitions whose names are among the values
        self._ends: Offsets = {}  # later change records are those of new rows

    def run(self, delete: Callable[[], int], timeout_seconds: float) -> int:
        store = self._store
        self._check_table()
        notes = read_notes(store)
        earlier, is_named = notes.get(self._path), self._partition_test()
        self._buckets = {key for note in notes.values() for key in note.buckets if is_named(key)}
        if self._keys is not None and earlier is not None:
            self._keys = KeySet(self._view, self._keys.rows, earlier.keys)
        if self._keys:
            self._save(earlier.clean_from if earlier else 0)
        deleted = delete()
        noticed_at = store.runtime.monotonic()
        if deleted and self._keys:
            noticed_at += _REMOTE_NOTICE_SECONDS if store.storage.remote else _LOCAL_NOTICE_SECONDS
        paths = [] if store.storage.remote else [PurePosixPath(file.path) for file in store.storage.walk("")]
        self._rewrite(0 if deleted or earlier is None else earlier.clean_from)
        self._iceberg.forget_before(self._latest_clean)
        store.runtime.sleep(max(0.0, noticed_at - store.runtime.monotonic()))
        deadline = Deadline(store.runtime, timeout_seconds)
        holders = self._waited_for(self._clear_history, deadline)
        self._iceberg.forget_deleted_tags()
        holders += self._sweep(deadline)
        names = PartitionNames(store, is_named, self._buckets)
        if not holders and names.buckets:
            self._buckets = names.buckets
            self._save(self._clean_from)
            holders = self._waited_for(lambda: self._clear_names(names, deadline), deadline)
        for folder in sorted({folder for path in paths for folder in path.parents}):
            store.storage.sync(str(folder))  # or a power cut could bring deleted files back
        if holders:
            tags, ids = (
                sorted({one.name for one in holders if one.kind == kind}) for kind in ("tag", "consumer")
            )
            raise PurgeIncompleteError(
                store.name, deleted, list({one.reason: 0 for one in holders}), tags, ids
            )
        delete_note(store, self._path, self._purged_keys(), self._buckets)
        return deleted

    def _check_table(self) -> None:
        definition = self._view.definition
        definition.check_writable()
        definition.require_version_2("A purge")

    def _save(self, clean_from: int) -> None:
        keys = pa.Table.from_batches([], pa.schema([])) if self._keys is None else self._keys.rows
        write_note(self._store, self._path, PurgeNote(keys, clean_from, self._buckets))

    def _rewrite(self, clean_from: int) -> None:
        """Steps 1 and 2. An earlier call's clean snapshot still counts, or a slow pin would never pass ours."""
        store = self._store
        if self._keys is not None:
            self._add_earlier_keys(self._keys)
            self._rows = ErasedRows(self._view, self._filter, self._keys)
            with self._maintenance.paused() as keep_alive:
                self._compact(keep_alive)
        self._latest_clean = self._checkpoint()
        self._ends = store.known_head().ends()
        since = self._kept_snapshots(clean_from) if clean_from else []
        if not clean_from or any(True for _ in self._rows.found_in(mentioned_files(store, since))):
            clean_from = self._latest_clean
        self._clean_from = min(clean_from, self._latest_clean)
        self._save(self._clean_from)

    def _add_earlier_keys(self, keys: KeySet) -> None:
        """Those that once matched the filter and have no row now, such as after a delete without a purge."""
        if self._filter is None:
            return
        store, searched = self._store, set[str]()
        found, index = (
            list(self._rows.found_in(mentioned_files(store, self._kept_snapshots(1)))),
            ChangeIndex(store),
        )
        while files := [file for file in index.read().all_files() if file.name not in searched]:
            searched.update(file.name for file in files)
            found += self._rows.found_in(files)  # one that has gone may have been joined into a new one
        matched = KeySet(self._view, *found).rows
        if len(gone := matched.filter(Getter(self._view).find(matched)[1] < 0)):
            self._keys = KeySet(self._view, keys.rows, gone)
            self._save(0)

    def _kept_snapshots(self, first_id: int) -> list[Snapshot]:
        """Those from this one on that have not expired, or that somebody holds."""
        store, snapshots = self._store, self._store.snapshots
        ids = range(max(first_id, snapshots.earliest_id()), snapshots.refresh().id + 1)
        found = store.runtime.map(snapshots.get, ids, store.storage.read_width)
        found += [*leased_snapshots(store), *(tag.snapshot for tag in read_tags(store))]
        found += [one.snapshot for one in ChangeIndex(store).read().states.values()]
        return [one for one in found if one is not None and one.id >= first_id]

    def _compact(self, keep_alive: Callable[[], None]) -> None:
        """Fully compact each bucket that has a record of the rows, which drops their versions and tombstones."""
        store, done, conflicts = self._store, set[tuple[BucketId, int]](), 0
        while True:
            live = store.latest_files()
            # A rescale moves records between buckets, so a bucket counts as done only for one number of them.
            pending = {(key, files[0].total_buckets): files for key, files in live.by_bucket.items()}
            try:
                for bucket in sorted(pending.keys() - done):
                    if names := {file.name for file in pending[bucket] if self._rows.reach_in(file)}:
                        writes = store.state(live.snapshot).writes
                        plan = CompactionPlan(
                            pending[bucket], reaches_oldest=True, is_full=True, writes=writes
                        )
                        erasure = Erasure(names, self._rows.flags)
                        commit_compactions(store, [compact(self._view, plan, keep_alive, erasure)])
                    done.add(bucket)
                    conflicts = 0
                    keep_alive()
                if store.definition.options.buckets == store.schemas.after(live.snapshot).options.buckets:
                    return
            except (MergeConflictError, MissingFileError) as error:
                if store.snapshots.refresh().id == live.snapshot.id:
                    raise
                if (conflicts := conflicts + 1) > _COMPACTION_ATTEMPTS:
                    raise DeadlineExceededError(
                        f"Other processes keep compacting {store.name}. Run the same delete again."
                    ) from error

    def _checkpoint(self) -> int:
        store = self._store
        return commit_plan(
            store,
            lambda head: (Draft(store, head).finish()._replace(is_fresh=True), None),
            CommitDeadline(store),
            {},
        ).snapshot_id

    def _waited_for(self, attempt: Callable[[], list[Holder]], deadline: Deadline) -> list[Holder]:
        while (holders := attempt()) and all(one.is_moving for one in holders) and deadline.remaining:
            deadline.back_off()
        return holders

    def _clear_history(self) -> list[Holder]:
        """Step 3."""
        store = self._store
        holders = self._expire(self._latest_clean, self._clean_from)
        if self._keys is not None:
            ends = surviving_expiry(store, self._ends_of_erased_changes)
            keep_changes(store, None, ends)
            if ends := surviving_expiry(store, self._ends_of_erased_changes):
                holders += list(change_holders(store, ends)) or [_busy("kept changes")]
        return holders + list(snapshot_holders(store, self._clean_from, self._rows.kept_by))

    def _expire(self, wanted_id: int, needed_id: int) -> list[Holder]:
        store, expiry = self._store, Expiry(self._store)
        with store.storage.freeing_space():
            drop_unused_consumer_ids(store)
            delete_outlived_tags(store)
            lapse_pins(store, read_consumer_pins(store), wanted_id, force=True)
            while (survivor := expiry.next_survivor(wanted_id)) and expiry.expire_to(survivor):
                pass
        if store.definition.may_journal:
            trim(store, at_once=True)
            if any(slot.snapshot_id <= needed_id for slot in store.journal.stored_slots()):
                return [_busy("journal")]
        store.storage.delete(stray_snapshots(store))
        if min(store.snapshots.stored_ids()) < needed_id:  # expiry deletes a snapshot after its files
            return list(pin_holders(store, needed_id)) or [_busy("snapshots")]
        return []

    def _ends_of_erased_changes(self) -> Offsets:
        """In each bucket, the offset after the last erased record among the kept changes."""
        ends = {}
        for file in ChangeIndex(self._store).read().all_files():
            reach = file.row_count
            with suppress(CorruptFileError):
                reach = self._rows.reach_in(file)
            if reach and file.start < self._ends.get(file.bucket_id, 0):
                ends[file.bucket_id] = min(file.start + reach, self._ends[file.bucket_id])
        return ends

    def _sweep(self, deadline: Deadline) -> list[Holder]:
        """Step 4."""
        growing = sweep_orphans_with(self._store, self._rows.may_be_in_orphan, deadline)
        return [
            Holder("other", "", f"{path} is still being written, and cannot be searched yet.")
            for path in growing
        ]

    def _clear_names(self, names: PartitionNames, deadline: Deadline) -> list[Holder]:
        store = self._store
        if ends := names.ends():
            if holders := list(names.readers()):
                return holders
            names.remove_empty_files()
            if holders := self._expire(last_id := store.snapshots.refresh().id, last_id):
                return holders
            if self._keys is not None:
                keep_changes(store, None, ends)
        names.forget()
        pins = self._expire(last_id := self._checkpoint(), last_id)
        holders, paths = self._sweep(deadline), set(names.paths())
        if not paths:
            return holders

        def shows(snapshot: Snapshot) -> Kept:
            is_named = names.are_in(snapshot.to_json()) or not paths.isdisjoint(
                metadata_paths(store, snapshot)
            )
            return "rows" if is_named else None

        holders += [*pins, *snapshot_holders(store, last_id, shows), *change_holders(store, names.ends())]
        return holders or [Holder("other", "", f"{min(paths)} still has the name of an emptied partition.")]

    def _partition_test(self) -> Callable[[BucketId], bool]:
        """Tells the partitions whose name is among the values, by the given keys or by the filter."""
        definition, file_filter = self._view.definition, self._rows.file_filter
        columns = definition.schema.partition_keys
        if self._given is not None and columns:
            rows = self._given.select(columns).group_by(columns).aggregate([]).to_pylist()
            given = {definition.bucket_id(0, row).partition for row in rows}
            return lambda key: key.partition in given
        if file_filter is None or file_filter.columns.isdisjoint(columns):
            return lambda _: False
        blank = DataFile(BucketId(b"", 0), 0, "", 0, 1, definition.schema.id, EMPTY_STATS, stats_columns=())
        return lambda key: file_filter.may_match(replace(blank, bucket_id=key), definition.schema)

    def _purged_keys(self) -> ErasedRows:
        """What tells this purge's keys from the key's columns alone."""
        file_filter, columns = self._rows.file_filter, self._view.definition.schema.primary_keys
        is_on_key = file_filter is not None and file_filter.columns <= set(columns)
        return ErasedRows(self._view, self._filter if is_on_key else None, self._keys)


def _busy(what: str) -> Holder:
    return Holder("other", "", f"Other processes were in the way of clearing the {what}.", is_moving=True)
