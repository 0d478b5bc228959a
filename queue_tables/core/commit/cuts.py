"""Turning the journal's entries into snapshots, and trimming them.

A seal fixes which entries a snapshot holds, and writers go on at once with those of the next. Anyone can then cut
the snapshot: each who tries writes the same rows at the same offsets, and the first to create it wins. Entries are
trimmed only below a durable snapshot, and the trim boundary is published first. A cut waits for the verdicts on
the rows of Kafka's transactions, which later entries bring, and leaves the aborted ones out.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat, takewhile
from operator import sub
from typing import Any

import numpy as np
import pyarrow as pa

from queue_tables.core.commit.delta import Delta, encode_commit
from queue_tables.core.commit.prepares import patience_seconds
from queue_tables.core.commit.puts import EntryPut, SnapshotPut
from queue_tables.core.commit.verdicts import STILL_OPEN, heads_while_waiting
from queue_tables.core.datafiles.commit_times import marks_between
from queue_tables.core.datafiles.file_writer import encode_file
from queue_tables.core.datafiles.holes import OffsetArray
from queue_tables.core.datafiles.parked_files import with_parked_files
from queue_tables.core.metadata.commit_marks import CUT_PROPERTY, Cut, encode_commit_marks
from queue_tables.core.metadata.definition import Definition
from queue_tables.core.metadata.head import Head
from queue_tables.core.metadata.journal import SNAPSHOT_POLL_SECONDS
from queue_tables.core.metadata.journal_entries import (
    EntryContent,
    EntryFiles,
    JournalEntry,
    Slot,
    changes_of,
)
from queue_tables.core.metadata.schemas import schema_id_after
from queue_tables.core.metadata.state import STATE_FOLDER
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import MissingFileError, QueueTablesError, StorageError
from queue_tables.format.file_names import new_name
from queue_tables.format.inline_rows import RowBlock
from queue_tables.format.manifest import BucketId, DataFile, ManifestEntry
from queue_tables.rows.buffers import array_of, running_total
from queue_tables.runtime import Deadline

# A snapshot takes no further entry past one of these. Whoever opens the table reads all that is not cut.
MAX_ENTRIES, MAX_REMOTE_ENTRIES, MAX_BYTES = 1000, 200, 32 * 2**20
MAX_UNCUT_SNAPSHOTS = 2  # with so many sealed, a writer cuts before it appends
REMOTE_LINGER_SECONDS = 1.5 * SNAPSHOT_POLL_SECONDS

_Part = tuple[int, int, int, int, int]  # an inline file's start, end, row count, time and first row among all


class CutNotFinishedError(StorageError):
    """Others kept a cut from being made in time. Trying again is safe."""


class CutHeldUpError(CutNotFinishedError):
    """An open transaction kept a cut from being made, for as long as its caller would wait."""

    retriable = False


def cut(store: TableStore, deadline: Deadline | None = None, *, is_needed: bool = True) -> Head:
    """Put every commit that has been acknowledged into a snapshot. Returns a head that has them all.

    Unless it `is_needed`, it waits only a moment for open transactions.
    """
    deadline = deadline or Deadline(store.runtime)
    wanted_id = deadline.retrying(store.head).snapshot_id

    def attempt() -> Head:
        while (head := store.known_head()).snapshot.id < wanted_id:
            if head.sealed_id < wanted_id:
                seal_in_turn(store, deadline)
            elif head.cuttable_id == head.snapshot.id:
                patience = deadline if is_needed else Deadline(store.runtime, patience_seconds(store))
                if not any(
                    one.cuttable_id > head.snapshot.id for one in heads_while_waiting(store, patience)
                ):
                    raise CutHeldUpError(
                        f"The journal of {store.name} was not cut into a snapshot. {STILL_OPEN}"
                    )
            else:
                finish_cut(store, deadline)
            if store.known_head().snapshot.id < wanted_id and not deadline.remaining:
                raise _too_slow(store)
        return head

    return deadline.retrying(attempt)


def cut_if_pending(store: TableStore, snapshot_id: int | None = None, *, is_needed: bool = True) -> None:
    """Make sure that a snapshot which has been promised exists, by default the latest."""
    if (snapshot_id is None or snapshot_id > store.snapshots.head.id) and store.may_journal():
        head = store.head()
        if head.snapshot.id < (snapshot_id or head.snapshot_id) <= head.snapshot_id:
            cut(store, is_needed=is_needed)


def seal_in_turn(store: TableStore, deadline: Deadline) -> None:
    """As `seal`, between the commits of this process."""
    lock = store.writer.lock
    if not lock.acquire(timeout=deadline.remaining):
        raise _too_slow(store)
    try:
        seal(store, store.known_head())
    finally:
        lock.release()


def seal(store: TableStore, head: Head) -> bool:
    """One attempt to end the open snapshot after `head`. If it fails, the known head is brought up to date."""
    content = EntryContent(store.writer.id, store.writer.sequence, head.time_ms, head.last_commit.watermark)
    if not head.is_open or EntryPut(store, head, content, {}).attempt():
        return True
    store.head()
    return False


def is_full(store: TableStore, head: Head) -> bool:
    """Whether the entry after `head` must be its snapshot's last."""
    count = head.next_slot.number
    return (
        count >= (MAX_REMOTE_ENTRIES if store.storage.remote else MAX_ENTRIES) or head.open_bytes >= MAX_BYTES
    )


def finish_cut(
    store: TableStore,
    deadline: Deadline,
    keep_alive: Callable[[], None] = lambda: None,
    *,
    trims: bool = True,
) -> None:
    """One attempt to make the first snapshot that is sealed, if there is one."""
    lock = store.journal.cutting
    if not lock.acquire(timeout=deadline.remaining):
        raise _too_slow(store)
    try:
        head = store.known_head()
        if head.cuttable_id > head.snapshot.id:
            _make_snapshot(store, head, keep_alive)
            if trims:
                trim(store)
    finally:
        lock.release()


def trim(store: TableStore, *, at_once: bool = False) -> None:
    """Delete the entries that snapshots hold. After a failure, the next trim takes them.

    On an object store the youngest stay unless `at_once`, so that whoever polls for one finds it.
    """
    storage, journal, boundary = store.storage, store.journal, store.snapshots.boundary
    with suppress(QueueTablesError):
        first_kept, now = store.known_head().snapshot.id + 1, store.runtime.monotonic()
        boundary.publish_trimmed_to(first_kept)
        if storage.remote and not at_once:
            if now - journal.deleted_at < REMOTE_LINGER_SECONDS:
                return
            now_ms, files = store.runtime.now_ms(), storage.walk(journal.folder)
            old = (file for file in files if abs(now_ms - file.modified_ms) > 1000 * REMOTE_LINGER_SECONDS)
            slots = [slot for file in old if (slot := Slot.from_name(file.path.rpartition("/")[2]))]
        else:
            slots = journal.stored_slots()
        paths = [journal.path_of(slot) for slot in slots if slot.snapshot_id < first_kept]
        storage.delete([*paths, *boundary.earlier_trim_marks()])
        journal.deleted_at = now


def _make_snapshot(store: TableStore, head: Head, keep_alive: Callable[[], None]) -> None:
    parent, snapshots = head.snapshot, store.snapshots
    entries = list(takewhile(lambda entry: entry.slot.snapshot_id == parent.id + 1, head.entries))
    try:
        delta = _delta_of(store, head, entries, keep_alive)
        encoded = encode_commit(store, parent, store.state(parent), delta)
    except MissingFileError:
        if snapshots.refresh().id == parent.id:
            raise
        return
    put = SnapshotPut(store, parent, encoded)
    # Only a snapshot that is seen to be another's lets ours go. In any doubt, its files are left to the sweep.
    if not put.attempt() and snapshots.refresh().id > parent.id:
        winner = snapshots.get(parent.id + 1)
        if winner is not None and winner.fingerprint != encoded.snapshot.fingerprint:
            put.withdraw()


def _delta_of(
    store: TableStore, head: Head, entries: Sequence[JournalEntry], keep_alive: Callable[[], None]
) -> Delta:
    definition, last = store.schemas.definition_of(schema_id_after(head.snapshot)), entries[-1]
    added, unwritten = [], {}
    inline = list(map(head.transactions.files_of, entries))
    for file, data in data_files_of(store, definition, inline):
        added.append(ManifestEntry(file))
        unwritten[definition.path_of(file)] = data
        keep_alive()
    changes = changes_of(entries)
    has_holes = any(entry.slot in head.transactions.aborted and entry.content.files for entry in entries)
    if has_holes and not store.state(head.snapshot).holes_at:
        changes = changes._replace(counters={**changes.counters, "holes_at": head.snapshot.id + 1})
    marks, marks_file = [entry.mark for entry in entries], None
    if any(entry.content.changes.entries for entry in entries[1:]):
        data = encode_commit_marks(marks)
        marks_file = f"{STATE_FOLDER}/{new_name('commits', data, store.runtime)}"
        unwritten[marks_file] = data
    return Delta(
        commit_number=head.commit_number,
        writer=last.content.writer,
        sequence=last.content.sequence,
        kind="APPEND",
        time_ms=last.content.time_ms,
        watermark_ms=last.content.watermark_ms,
        definition=definition,
        next_schema=None,
        data_files=added,
        changelog_files=(),
        index_files=None,
        other_files=unwritten,
        changes=with_parked_files(store, changes, entries, unwritten),
        properties={
            CUT_PROPERTY: Cut(
                {mark.writer: mark.number for mark in marks}, last.checksum, marks_file
            ).to_text()
        },
    )


def data_files_of(
    store: TableStore, definition: Definition, inline: Sequence[Sequence[DataFile]]
) -> Iterator[tuple[DataFile, bytes]]:
    """Parquet files with the rows of these inline files. Each knows when its rows were committed."""
    tables, parts, first_row = list[pa.Table](), defaultdict[BucketId, list[_Part]](list), 0
    for blocks, own_parts in map(_blocks_and_parts, inline):
        tables += [block.table for block in blocks]
        for bucket_id, start, end, count, time_ms in own_parts:
            parts[bucket_id].append((start, end, count, time_ms, first_row))
            first_row += count
    if not parts:
        return
    tables = tables or [definition.schema.arrow.empty_table()]
    rows = pa.concat_tables(tables, promote_options="default").combine_chunks()  # only some have envelopes
    max_rows = max(1, max(1, len(rows)) * definition.options.target_file_bytes // max(1, rows.nbytes))
    for bucket_id, own in parts.items():
        starts, ends, counts, times_ms, first_rows = np.array(own, np.int64).T
        marks = np.column_stack([starts, times_ms])
        offsets, indexes = _counted_from(starts, counts), _counted_from(first_rows, counts)
        for start in range(starts[0], ends[-1], max_rows):
            end = min(start + max_rows, int(ends[-1]))
            (low, high), times = offsets.searchsorted([start, end]), marks_between(marks, start, end)
            part = rows.take(array_of(indexes[low:high], pa.int64()))
            with_holes = None if len(part) == end - start else offsets[low:high]
            file, data = encode_file(definition, store.runtime, bucket_id, part, times, with_holes)
            yield file.placed_at(start, int(times[-1, 1]), end), data


def _blocks_and_parts(files: Sequence[DataFile]) -> tuple[Iterable[RowBlock], Iterable[tuple[Any, ...]]]:
    """Each file's bucket, start, end, row count and time. A cut is spared making thousands of files for that."""
    if isinstance(files, EntryFiles):
        mark = files.mark
        counts = map(sub, mark.ends, mark.starts)
        return [files.block], zip(mark.bucket_ids, mark.starts, mark.ends, counts, repeat(mark.time_ms))
    blocks = dict.fromkeys(file.inline.block for file in files if file.inline and file.row_count)
    return blocks, [(one.bucket_id, one.start, one.end, one.row_count, one.creation_ms or 0) for one in files]


def _counted_from(firsts: OffsetArray, counts: OffsetArray) -> OffsetArray:
    """So many consecutive numbers from each of the first ones, end to end."""
    return np.repeat(firsts - running_total(counts)[:-1], counts) + np.arange(counts.sum())


def _too_slow(store: TableStore) -> CutNotFinishedError:
    return CutNotFinishedError(
        f"The journal of {store.name} could not be cut into a snapshot in time. Try again."
    )
