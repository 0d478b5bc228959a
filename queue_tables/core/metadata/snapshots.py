"""Finding and reading a table's snapshots.

Invariant: a snapshot handed out here is part of the table's history and is durable. It was read before a
look at the expiry boundary that did not rule it out, and its folder was synced after it appeared.
A snapshot that the writer of a dropped namesake left here is never handed out. Nor is one that does not descend
from the head that we knew, as after a restore: everything cached by id would be wrong.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from operator import call
from typing import Literal

from queue_tables.core.metadata.cache import Cache
from queue_tables.core.metadata.commit_marks import Cut, is_among, is_of_entry
from queue_tables.core.metadata.commit_queue import CommitQueue
from queue_tables.core.metadata.expiry_boundary import GATE_FOLDER, ExpiryBoundary
from queue_tables.core.metadata.fingerprints import ExpiredFingerprints
from queue_tables.core.metadata.schemas import Schemas
from queue_tables.core.metadata.state import STATE_PROPERTY
from queue_tables.errors import CorruptFileError, NotFoundError, StorageError
from queue_tables.forks import Lock
from queue_tables.format.snapshot import NO_SNAPSHOT, Snapshot
from queue_tables.storage import Storage

SNAPSHOT_FOLDER = "snapshot"
TABLE_PROPERTY = "queue.table"
PARENT_PROPERTY = "queue.parent"
Hint = Literal["EARLIEST", "LATEST"]

_TAKEOVER_FOLDER = "queue/takeovers"
_PROBES_WHILE_BUSY = 3
_CHECK_HEAD_SECONDS = 10.0
_FULL_REFRESH_SECONDS = 600.0


def snapshot_path(snapshot_id: int) -> str:
    return f"{SNAPSHOT_FOLDER}/snapshot-{snapshot_id}"


class Snapshots:
    """A table's history of snapshots, and the latest one that this process knows of."""

    def __init__(self, storage: Storage, schemas: Schemas) -> None:
        self._storage, self._schemas = storage, schemas
        self.boundary = ExpiryBoundary(storage, schemas)
        self.commit_queue = CommitQueue(storage, self.boundary)
        self.head = NO_SNAPSHOT  # the latest that we know of
        self.has_lost_head = False  # to a restore, or to damage
        self.expired = ExpiredFingerprints(storage, schemas)
        self.foreign_ids: set[int] = set()  # where we last saw a snapshot of a dropped namesake
        self._cache: Cache[int, Snapshot] = Cache(1024)
        self._confirmed: Cache[tuple[int, int], bool] = Cache(10_000)  # for `has_had`
        self._lock = Lock()
        self._refreshed_at = self._checked_at = float("-inf")
        self._last_parsed: tuple[bytes | None, Snapshot] = None, NO_SNAPSHOT
        self._hinted_id = 0
        self._is_busy = False

    def refresh(self) -> Snapshot:
        """The latest snapshot: it holds every commit that was acknowledged before this call."""
        known = self.head
        found = self._follow(known) if known.id else known
        if found is known and not (known.id and self.is_intact(known)):
            found = self._discover()
        return self._settle(found)

    def poll(self, read_ahead: Callable[[Sequence[Snapshot]], None] | None = None) -> Snapshot:
        """Like `refresh`, but costs one GET while nothing happens, and may be late to notice expiry.

        On an object store, `read_ahead` runs while the snapshots that it is given are being confirmed.
        """
        now, known = self._storage.runtime.monotonic(), self.head
        if now - self._refreshed_at > _FULL_REFRESH_SECONDS:
            return self.refresh()
        newer = self._next_few(known)
        self._is_busy = bool(newer)
        if newer:
            steps: list[Callable[[], None]] = [partial(self._confirm, newer)]
            if read_ahead is not None and self._storage.remote:
                steps.append(partial(read_ahead, newer))
            self._storage.runtime.map(call, steps)
            return self.head
        if not self._storage.remote or now - self._checked_at > _CHECK_HEAD_SECONDS:
            self._checked_at = now
            if not self.is_intact(known):
                return self.refresh()
        return self.head

    def is_intact(self, snapshot: Snapshot) -> bool:
        """False if the snapshot has since expired or the table has gone, so it cannot be the latest."""
        if snapshot.id:
            return self.peek(snapshot.id) == snapshot
        self._schemas.check_identity()
        return self.read_hint("LATEST") is None or not self._discover().id  # the hint may be a namesake's

    def has_had(self, snapshot_id: int, fingerprint: int) -> bool:
        """Whether this commit is in the table's history. True also if it expired too long ago to tell."""
        if not snapshot_id or self._confirmed.get((snapshot_id, fingerprint)):
            return True
        if snapshot_id > self.head.id and snapshot_id > self.refresh().id:
            return False
        snapshot = self.get(snapshot_id)
        if is_of_entry(fingerprint):
            commits = Cut.last_commits_of(snapshot) if snapshot else self.expired.last_commits(snapshot_id)
            is_had = commits is None or is_among(fingerprint, commits)
        else:
            is_had = (snapshot.fingerprint if snapshot else self.expired.get(snapshot_id)) in (
                fingerprint,
                None,
            )
        return is_had and self._confirmed.put((snapshot_id, fingerprint), True)

    def take_over(self, snapshot: Snapshot) -> None:
        """Bid for an id that a dropped namesake's snapshot occupies. The latest snapshot then shows who won.

        Deleting that snapshot would not be safe, as a slow writer could delete the winner's. So the race is
        decided under another name, and everyone copies the same winner over it.
        """
        bid = f"{_TAKEOVER_FOLDER}/v1-{self._schemas.identity}-{snapshot.id}"
        self._storage.create(bid, snapshot.to_json())
        winner = self._storage.require(bid)
        self._schemas.check_identity()
        self._storage.replace(snapshot_path(snapshot.id), winner, durable=True)

    def create_for_another(self, snapshot: Snapshot, parent: Snapshot) -> None:
        """Store a snapshot whose place is decided, unless it is there. It counts only once `refresh` finds it."""
        staged = self._storage.stage(snapshot_path(snapshot.id), snapshot.to_json(), {})
        try:
            if not self.is_intact(parent):
                return
            if snapshot.id in self.foreign_ids:
                self.take_over(snapshot)
            else:
                staged.publish(lambda: None)
        finally:
            staged.discard()

    def adopt(self, snapshot: Snapshot) -> None:
        """Take note of a snapshot that is known to be genuine and durable."""
        self._schemas.follow(snapshot)  # first, so that no head has files that are newer than the definition
        self._cache.put(snapshot.id, snapshot)
        self._checked_at = self._storage.runtime.monotonic()
        with self._lock:
            if snapshot.id > self.head.id:
                self.head = snapshot

    def get(self, snapshot_id: int) -> Snapshot | None:
        """A snapshot up to the head, or None if it has expired. The files that it names may be gone."""
        if not 0 < snapshot_id <= self.head.id:
            return None
        if cached := self._cache.get(snapshot_id):
            return cached
        snapshot = self.peek(snapshot_id) if snapshot_id >= self.boundary.last_seen else None
        if snapshot is None or snapshot_id < self.boundary.look():
            return None
        return self._cache.put(snapshot_id, snapshot)

    def cached(self, snapshot_id: int) -> Snapshot | None:
        return self._cache.get(snapshot_id)

    def all_cached(self, snapshot_ids: range) -> list[Snapshot] | None:
        """These snapshots, if none needs a request."""
        found = list(takewhile(bool, map(self._cache.get, snapshot_ids)))
        return list(filter(None, found)) if len(found) == len(snapshot_ids) else None

    def prefetch(self, snapshot_ids: range) -> None:
        """Read several for `get`, side by side and with one look at the boundary."""
        missing = [
            one for one in snapshot_ids if one >= self.boundary.last_seen and self._cache.get(one) is None
        ]
        if len(missing) > 1 and self._storage.remote:
            found = self._storage.runtime.map(self.peek, missing)
            boundary = self.boundary.look()
            for snapshot in found:
                if snapshot is not None and boundary <= snapshot.id <= self.head.id:
                    self._cache.put(snapshot.id, snapshot)

    def require(self, snapshot_id: int) -> Snapshot:
        head = self.refresh()
        earliest = self.earliest_id()
        snapshot = self.get(snapshot_id) if snapshot_id >= earliest else None
        if snapshot is None:
            kept = f"It has snapshots {earliest} to {head.id}." if head.id else "It has none yet."
            raise NotFoundError(
                f"Table {self._schemas.definition.name} has no snapshot {snapshot_id}. {kept}"
            )
        return snapshot

    def peek(self, snapshot_id: int) -> Snapshot | None:
        """Whatever is stored under an id, which below the boundary may be a stray."""
        path, head = snapshot_path(snapshot_id), self.head
        data = self._storage.read(path)
        if data is None:
            self.foreign_ids.discard(snapshot_id)
            return None
        snapshot = self._parsed(data, path)
        if snapshot.id != snapshot_id:
            raise CorruptFileError(self._storage.describe(path), f"it holds snapshot {snapshot.id}")
        if snapshot.properties.get(TABLE_PROPERTY, self._schemas.identity) != self._schemas.identity:
            self._schemas.check_identity()  # or it is we who belong to the dropped table
            self.foreign_ids.add(snapshot_id)
            return None
        self.foreign_ids.discard(snapshot_id)
        if head.id and snapshot_id == head.id + 1:
            parent = snapshot.properties.get(PARENT_PROPERTY)
            if parent not in (None, str(head.fingerprint)):
                raise self.restored()
            if STATE_PROPERTY not in snapshot.properties:  # Paimon's, which name no parent
                self._check_descends_from(head, snapshot)
        return snapshot

    def _parsed(self, data: bytes, path: str) -> Snapshot:
        """The head is read again and again, to see that it is still there."""
        last_data, snapshot = self._last_parsed
        if data != last_data:
            snapshot = Snapshot.from_json(data, self._storage.describe(path))
            self._last_parsed = data, snapshot
        return snapshot

    def staged(self, path: str) -> Snapshot | None:
        """The next snapshot, if this temporary file has a writer's bid for it. The writer may yet lose."""
        try:
            snapshot = self._parsed(self._storage.require(path), path)
        except (CorruptFileError, StorageError):  # it is another kind of file, or half written, or gone
            return None
        return snapshot if snapshot.id == self.head.id + 1 else None

    def earliest_id(self) -> int:
        """The first snapshot that has not expired, or the head's id if the table has none."""
        earliest = max(self.boundary.look(), 1)
        if earliest < self.head.id and self.peek(earliest) is None:  # Paimon expires without a boundary
            boundary = self.boundary.look()
            earliest = min((id_ for id_ in self.stored_ids() if id_ >= boundary), default=earliest)
        return min(earliest, self.head.id)

    def first(self, is_reached: Callable[[Snapshot], bool], low: int, high: int) -> int:
        """The first id from `low` to `high` that is reached, or `high + 1`. Expired ones are passed over.

        Once a snapshot is reached, all later ones must be.
        """
        while low <= high:
            middle = (low + high) // 2
            snapshot = self.get(middle)
            if snapshot is not None and is_reached(snapshot):
                high = middle - 1
            else:
                low = middle + 1
        return low

    def stored_ids(self) -> list[int]:
        numbers = (name.removeprefix("snapshot-") for name in self._storage.names(SNAPSHOT_FOLDER))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def read_hint(self, hint: Hint) -> int | None:
        text = (self._storage.read(f"{SNAPSHOT_FOLDER}/{hint}") or b"").strip()
        return int(text) if text.isdigit() and len(text) < 20 else None

    def write_hint(self, hint: Hint, snapshot_id: int, *, durable: bool) -> None:
        path = f"{SNAPSHOT_FOLDER}/{hint}"
        self._storage.replace(path, str(snapshot_id).encode(), durable=durable)
        try:
            if self._storage.remote:  # where nothing keeps a put from landing in a later table of this name
                self._schemas.check_identity()
        except NotFoundError:
            self._storage.discard([path])
            raise

    def hint_at_head(self) -> None:
        """Spare new readers a search. A stale hint is harmless, so commits do not wait for this."""
        head = self.head
        while head.id > self._hinted_id:
            self.write_hint("LATEST", head.id, durable=False)
            self._hinted_id = head.id
            # Except one that has expired, which Paimon would believe. That takes a stall, so look only then.
            if self._storage.runtime.monotonic() - self._checked_at > _CHECK_HEAD_SECONDS:
                head = self.refresh()

    def _next_few(self, known: Snapshot) -> list[Snapshot]:
        """The snapshots right after one. From a busy object store, several are asked for in one round trip."""
        if not self._storage.remote:
            return list(filter(None, [self.peek(known.id + 1)]))
        found = [] if self._is_busy else [self.peek(known.id + 1)]
        if all(found):
            wanted = range(known.id + 1 + len(found), known.id + 1 + _PROBES_WHILE_BUSY)
            found += self._storage.runtime.map(self.peek, wanted)
        return list(filter(None, takewhile(bool, found)))

    def _confirm(self, newer: Sequence[Snapshot]) -> None:
        has_more = len(newer) == _PROBES_WHILE_BUSY or not self._storage.remote
        self._settle(self._follow(newer[-1]) if has_more else newer[-1])
        for snapshot in newer:
            if snapshot.id >= self.boundary.last_seen:
                self._cache.put(snapshot.id, snapshot)

    def _settle(self, found: Snapshot) -> Snapshot:
        while found.id < self.boundary.look():
            boundary = self.boundary.last_seen
            found = self._discover()
            if found.id < boundary and self.boundary.look() == boundary:
                problem = f"it is missing (if Paimon rolled back to an older tag, delete {GATE_FOLDER})"
                raise CorruptFileError(self._storage.describe(snapshot_path(boundary)), problem)
        self.boundary.check_identity()  # or the snapshot may be one that we left in a namesake's folder
        if found.id > self.head.id:
            # A name is visible before it is durable, and what we hand out must survive a power cut.
            self._storage.sync(SNAPSHOT_FOLDER)
            self.adopt(found)
        self._refreshed_at = self._checked_at = self._storage.runtime.monotonic()
        return self.head

    def _discover(self) -> Snapshot:
        self._schemas.check_identity()
        known, hint = self.head, self.read_hint("LATEST")
        start = self.peek(max(hint or 1, self.boundary.last_seen, known.id))
        while start is None and (ids := self.stored_ids()):
            start = self._highest(ids)
            if start is None and ids == self.stored_ids():
                break
        found = self._follow(start) if start else NO_SNAPSHOT
        if known.id and found != known:
            self._check_descends_from(known, found)
        if hint == found.id:  # so that maintaining a quiet table writes nothing
            self._hinted_id = max(self._hinted_id, found.id)
        return found

    def _highest(self, ids: Sequence[int]) -> Snapshot | None:
        for snapshot_id in reversed(ids):
            if (snapshot := self.peek(snapshot_id)) or snapshot_id not in self.foreign_ids:
                return snapshot
        return None

    def _check_descends_from(self, known: Snapshot, found: Snapshot) -> None:
        stored = self.peek(known.id)
        if known.id < self.boundary.look():
            stored = None  # it could be a stray
        elif found.id < known.id:
            self._schemas.check_identity()
            self.has_lost_head = True
            problem = "it is missing (if the table was restored from an older copy, open it again)"
            raise CorruptFileError(self._storage.describe(snapshot_path(known.id)), problem)
        if (stored.fingerprint if stored else self.expired.get(known.id)) not in (known.fingerprint, None):
            self._schemas.check_identity()
            raise self.restored()

    def restored(self) -> NotFoundError:
        self.has_lost_head = True
        return NotFoundError(
            f"Table {self._schemas.definition.name} has been replaced by an older copy since it was opened. "
            "Open it again."
        )

    def _follow(self, snapshot: Snapshot) -> Snapshot:
        """The last of the snapshots that follow without a hole, found in doubling and then halving steps."""
        start_id = snapshot.id
        while later := self.peek(absent_id := snapshot.id + max(1, snapshot.id - start_id)):
            snapshot = later
        while absent_id - snapshot.id > 1:
            middle = (snapshot.id + absent_id) // 2
            if later := self.peek(middle):
                snapshot = later
            else:
                absent_id = middle
        return snapshot
