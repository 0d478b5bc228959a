"""Finding a table's head: its latest snapshot, and the journal's entries after that.

Invariant: an entry handed out here is part of the table's history and is durable. It names the one before it, its
folder was synced after it appeared, and it was read before a look at the trim boundary that did not rule it out.
A trimmed slot can be filled again by a writer that slept, and only that look tells such a stray from the real one.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import call
from typing import Any

from msgspec import structs

from queue_tables.core.metadata.expiry_boundary import GATE_FOLDER
from queue_tables.core.metadata.head import Head, commit_number_after
from queue_tables.core.metadata.journal_entries import JOURNAL_FOLDER, JournalEntry, Slot, decode_entry
from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.schemas import Schemas
from queue_tables.core.metadata.snapshots import Snapshots, snapshot_path
from queue_tables.core.metadata.state import STATE_PROPERTY
from queue_tables.errors import CorruptFileError, HistoryMismatchError, MissingFileError, QueueTablesError
from queue_tables.forks import Lock
from queue_tables.format.snapshot import Snapshot
from queue_tables.storage import Storage

# On an object store a poll asks only for the next entry. So it looks at the snapshots this often, and trimming
# leaves an entry for longer.
SNAPSHOT_POLL_SECONDS = 10.0

_LOCAL_LISTING_SECONDS, _REMOTE_LISTING_SECONDS = 10.0, 600.0
_BUSY_SECONDS = 0.1
_READ_WHOLE_BYTES = 32 * 2**10  # which is quicker than opening a file to read a part

HeadAt = Callable[[Snapshot], Head]


class Journal:
    """A table's journal, and the latest head that this process knows of, which may have no entries."""

    def __init__(self, storage: Storage, schemas: Schemas, snapshots: Snapshots) -> None:
        self._storage, self._schemas, self._snapshots = storage, schemas, snapshots
        self.folder = f"{JOURNAL_FOLDER}/{schemas.identity}"  # so a dropped namesake's writer takes no slot
        self.head: Head | None = None  # its snapshot may be behind; see `known_head`
        self.files: LiveFiles | None = None  # the last that were worked out for a head with entries
        self._barrier: Snapshot | None = None  # the last that was seen in an entry and had no file yet
        self.cutting = Lock()  # spares the threads of one process the same work
        self.deleted_at = self._listed_at = self._polled_at = self._moved_at = float("-inf")
        self._ahead: tuple[bytes, JournalEntry] | None = None
        self._expected = 1  # how many slots to ask an object store for at first, going by the last look
        self._lock = Lock()

    @property
    def commit_number(self) -> int:
        """That of the last commit seen. Makes no request."""
        head, snapshot = self.head, self._snapshots.head
        if head is not None and head.snapshot is snapshot:
            return head.commit_number
        return max(0 if head is None else head.commit_number, self._schemas.commit_number_of(snapshot))

    @property
    def has_entries(self) -> bool:
        """As last seen. Makes no request."""
        return self.head is not None and self.head.snapshot_id > self._snapshots.head.id

    @property
    def is_busy(self) -> bool:
        """Whether the head moved a moment ago. Then a look for missing entries waits for the next pause."""
        return self._storage.runtime.monotonic() - self._moved_at < _BUSY_SECONDS

    def barrier_after(self, head: Head) -> Snapshot | None:
        """The next snapshot, if a barrier has decided it and its file was missing. Makes no request."""
        barrier = self._barrier
        return barrier if barrier is not None and barrier.id == head.snapshot.id + 1 else None

    def path_of(self, slot: Slot) -> str:
        return f"{self.folder}/{slot.name}"

    def stored_slots(self) -> list[Slot]:
        return sorted(filter(None, map(Slot.from_name, self._storage.names(self.folder))))

    def known_head(self, head_at: HeadAt) -> Head:
        """The last head seen, on the last snapshot seen."""
        known, snapshot = self.head, self._snapshots.head
        if known is not None and known.snapshot.id >= snapshot.id:
            return known
        head, entries = head_at(snapshot), known.entries if known else ()
        self._check_none_is_passed_over(head.snapshot)
        count = sum(entry.slot.snapshot_id <= head.snapshot.id for entry in entries)
        if count and not self._snapshots.has_had(
            (last := entries[count - 1].mark).snapshot_id, last.fingerprint
        ):
            raise self._snapshots.restored()
        self.files = None
        return self._adopt(head.extended(entries[count:]))

    def refresh(self, head_at: HeadAt) -> Head:
        """The latest head. It holds every commit that was acknowledged before this call."""
        self._snapshots.refresh()
        return self._follow(head_at, is_thorough=True)

    def poll(self, head_at: HeadAt, read_ahead: Callable[[Sequence[Snapshot]], None] | None) -> Head:
        """Like `refresh`, but costs one GET while nothing happens, and may be late to notice clean-up."""
        now, head = self._storage.runtime.monotonic(), self.head
        is_fresh = not self._storage.remote and now - self._polled_at < _BUSY_SECONDS
        if is_fresh and head is not None and head.is_open and self._is_next_an_entry(head):
            found = self._follow(head_at, is_thorough=False, checks_head=False)
            if found.commit_number > head.commit_number:  # then the snapshots can wait for a moment
                return found
        is_due = not self._storage.remote or now - self._polled_at > SNAPSHOT_POLL_SECONDS
        if is_due or head is None or not self._is_next_an_entry(head):
            self._snapshots.poll(read_ahead)
            self._polled_at = now
        return self._follow(head_at, is_thorough=False, checks_head=is_due)

    def confirm(self, parent: Head, entry: JournalEntry) -> bool:
        """Take note of an entry that we have just created. False if it may be a stray."""
        boundary = self._snapshots.boundary
        steps: list[Callable[[], Any]] = [partial(self._is_intact, parent), boundary.look]
        is_intact, _ = self._storage.runtime.map(call, steps, width=2 if self._storage.remote else 1)
        boundary.check_identity()
        if not is_intact:
            try:
                if self._snapshots.refresh().id < parent.snapshot_id:
                    raise self._lost(parent)
            finally:
                if self._snapshots.has_lost_head:  # our entry would look like damage to those who come later
                    self._storage.discard([self.path_of(entry.slot)])
            return False
        if entry.slot.snapshot_id < boundary.trimmed_to:
            return False
        self._adopt(parent.extended([entry]))
        return True

    def _is_followed(self, slot: Slot) -> bool:
        """Whether there is an entry right after this slot."""
        after = [Slot(slot.snapshot_id, slot.number + 1), Slot(slot.snapshot_id + 1, 1)]
        return any(data is not None for data in self._read(after).values())

    def go_on_to(self, live: LiveFiles) -> bool:
        """Adopt the head of some files that another store has confirmed, if it only adds entries to ours."""
        known, head = self.head, live.head
        if known is None or head is None or head.snapshot.fingerprint != self._snapshots.head.fingerprint:
            return False
        shared = head.entries[: len(known.entries)]
        if known.snapshot.id != head.snapshot.id or (shared and shared[-1].checksum != known.checksum):
            return False
        self.files = live
        return self._adopt(replace(head, snapshot=known.snapshot)).commit_number == head.commit_number

    def read_ahead(self, path: str) -> str | None:
        """Decode a temporary file if it is a writer's bid for the next slot, and return that slot's path."""
        if (head := self.head) is None or not (data := self._storage.read(path)):
            return None
        with suppress(QueueTablesError):  # it is half written, or for another slot
            entry = decode_entry(head.next_slot, data, path)
            self._ahead = data, entry
            if entry.content.files and (inline := entry.content.files[0].inline):
                inline.block.decode()
            return self.path_of(entry.slot)
        return None

    def passed_over(self, latest: Snapshot) -> list[JournalEntry]:
        """The entries that cannot be cut, because Paimon has committed in their place."""
        if (first := self._first_passed_over(latest)) is None:
            return []
        start = first.slot._replace(number=1)
        listed = [slot for slot in self.stored_slots() if slot >= start]
        entries, slot, stop = self._entries_from(start, first.previous, listed)
        if (stop is not None and stop.content.barrier is None) or (listed and listed[-1] > slot):
            raise self._broken_chain(slot, stop)
        return entries

    def _is_next_an_entry(self, head: Head) -> bool:
        """Whether the next thing to happen must be an entry, rather than a snapshot."""
        snapshot = head.snapshot
        is_ours = not snapshot.id or STATE_PROPERTY in snapshot.properties
        return is_ours and head.sealed_id == snapshot.id and self._schemas.has_journal(snapshot)

    def _follow(self, head_at: HeadAt, *, is_thorough: bool, checks_head: bool = True) -> Head:
        while self._schemas.has_journal((head := self.known_head(head_at)).snapshot):
            if found := self._read_on(head, is_thorough=is_thorough, checks_head=checks_head):
                return found
        return head

    def _read_on(self, head: Head, *, is_thorough: bool, checks_head: bool) -> Head | None:
        """The head with the entries that follow it. None if there is a later snapshot to go on from."""
        storage, boundary, now = self._storage, self._snapshots.boundary, self._storage.runtime.monotonic()
        lists = now - self._listed_at > (
            _REMOTE_LISTING_SECONDS if storage.remote else _LOCAL_LISTING_SECONDS
        )
        listed = [slot for slot in self.stored_slots() if slot >= head.next_slot] if lists else []
        entries, slot, stop = self._entries_from(head.next_slot, head.checksum, listed)
        is_intact = bool(entries) or not (checks_head and head.entries) or self._is_intact(head)
        is_whole = stop is None and is_intact and not (listed and listed[-1] > slot)
        steps: list[Callable[[], Any]] = []
        if stop is None and not lists and (is_thorough or not (storage.remote or self.is_busy)):
            steps.append(partial(self._is_followed, slot))
        if entries or is_thorough or lists or not is_whole:
            steps.append(partial(self._look_at_the_gate, syncs=bool(entries)))
        if any(storage.runtime.map(call, steps, width=2 if storage.remote else 1)):
            self._listed_at = float(
                "-inf"
            )  # only a listing tells a missing entry from one that has just come
            return None
        trimmed_to = boundary.trimmed_to
        if trimmed_to > head.next_slot.snapshot_id or not is_whole:
            if self._snapshots.refresh().id > head.snapshot.id:
                return None
            if trimmed_to > head.snapshot.id + 1 or stop is None or stop.content.barrier is None:
                raise self._fault(head, slot, stop, trimmed_to)
            self._barrier = stop.content.barrier  # it counts once its snapshot is there
        if lists:
            self._listed_at = now
        return self._adopt(head.extended(entries))

    def _look_at_the_gate(self, *, syncs: bool) -> None:
        if syncs:
            self._storage.sync(self.folder)  # a name is visible before it is durable
        self._snapshots.boundary.look()
        self._snapshots.boundary.check_identity()

    def _entries_from(
        self, slot: Slot, previous: int, listed: Sequence[Slot]
    ) -> tuple[list[JournalEntry], Slot, JournalEntry | None]:
        """Those that follow in a chain, the slot after them, and what is in it: a barrier, or a broken link."""
        storage, entries = self._storage, list[JournalEntry]()
        ahead = self._read(listed)
        while True:
            if slot not in ahead and storage.remote:  # twice as many each time, to save round trips
                count = min(len(entries) or self._expected, storage.read_width)
                ahead = self._read([slot._replace(number=slot.number + step) for step in range(count)])
            if (data := ahead.pop(slot) if slot in ahead else storage.read(self.path_of(slot))) is None:
                self._expected = len(entries) + 1 if len(entries) > 1 else 1
                return entries, slot, None
            bid, self._ahead = self._ahead, None
            is_known = bid is not None and bid[1].slot == slot and bid[0] == data
            entry = (
                bid[1] if bid and is_known else decode_entry(slot, data, storage.describe(self.path_of(slot)))
            )
            if entry.previous != previous:
                return (
                    entries,
                    slot,
                    structs.replace(entry, content=structs.replace(entry.content, barrier=None)),
                )
            if entry.content.barrier is not None:
                return entries, slot, entry
            entries.append(entry)
            slot, previous = (
                Slot.after(commit_number_after(slot, is_last=entry.content.is_last)),
                entry.checksum,
            )

    def _read(self, slots: Sequence[Slot]) -> dict[Slot, bytes | None]:
        storage, paths = self._storage, list(map(self.path_of, slots))
        return dict(zip(slots, storage.runtime.map(storage.read, paths, storage.read_width), strict=True))

    def _is_intact(self, head: Head) -> bool:
        """False if the head's last commit has since been trimmed or has expired, or the table has gone."""
        if not head.entries:
            return self._snapshots.is_intact(head.snapshot)
        path = self.path_of((entry := head.entries[-1]).slot)
        if entry.size_bytes <= _READ_WHOLE_BYTES and not self._storage.remote:
            return (self._storage.read(path) or b"").startswith(entry.opening)
        try:
            file = self._storage.open(path, entry.size_bytes)
            try:
                return bool(file.read(len(entry.opening)) == entry.opening)
            finally:
                file.close()
        except MissingFileError:
            return False

    def _adopt(self, head: Head) -> Head:
        with self._lock:
            known = self.head
            if known is None or (head.commit_number, head.snapshot.id) > (
                known.commit_number,
                known.snapshot.id,
            ):
                known = self.head = head
                self._moved_at = self._storage.runtime.monotonic()
            return known

    def _fault(self, head: Head, slot: Slot, stop: JournalEntry | None, trimmed_to: int) -> QueueTablesError:
        """Why the journal does not go on from `head` at `slot`, though no snapshot has taken its place."""
        describe = self._storage.describe
        if trimmed_to > head.snapshot.id + 1:
            problem = (
                f"it is missing (if Paimon rolled the table back, delete {GATE_FOLDER} and {JOURNAL_FOLDER})"
            )
            return CorruptFileError(describe(snapshot_path(trimmed_to - 1)), problem)
        if head.entries and not self._is_intact(head):
            return self._lost(head)
        return self._broken_chain(slot, stop)

    def _broken_chain(self, slot: Slot, stop: JournalEntry | None) -> CorruptFileError:
        path = self._storage.describe(self.path_of(slot))
        if stop is None:
            return CorruptFileError(path, "it is missing, though later entries are there")
        return CorruptFileError(path, "it does not follow the commit before it")

    def _lost(self, head: Head) -> CorruptFileError:
        self._schemas.check_identity()
        self._snapshots.has_lost_head = True
        problem = "it is missing (if the table was restored from an older copy, open it again)"
        return CorruptFileError(self._storage.describe(self.path_of(head.entries[-1].slot)), problem)

    def _check_none_is_passed_over(self, snapshot: Snapshot) -> None:
        if (first := self._first_passed_over(snapshot)) is not None:
            name = self._schemas.definition.name
            raise HistoryMismatchError(
                f"Paimon wrote snapshot {first.slot.snapshot_id} of {name} while its journal had commits that "
                f"were in no snapshot yet. They are safe. Stop all writers and run `qtab repair {name}`, which "
                "adds their rows after Paimon's."
            )

    def _first_passed_over(self, latest: Snapshot) -> JournalEntry | None:
        """The first entry whose snapshot id a commit of Paimon's has taken, with none of ours since."""
        if not latest.id or STATE_PROPERTY in latest.properties or not self._schemas.definition.may_journal:
            return None
        snapshots, boundary = self._snapshots, self._snapshots.boundary
        for slot in (one for one in self.stored_slots() if one.snapshot_id <= latest.id):
            if slot.snapshot_id < boundary.trimmed_to:
                continue
            data = self._storage.read(path := self.path_of(slot))
            if data is None or slot.snapshot_id < max(boundary.look(), boundary.trimmed_to):
                continue
            since = filter(None, map(snapshots.get, range(slot.snapshot_id, latest.id)))
            if not any(STATE_PROPERTY in one.properties for one in since):
                entry = decode_entry(slot, data, self._storage.describe(path))
                if entry.content.barrier is None:
                    return entry
        return None
