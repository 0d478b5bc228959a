"""The one way to change a table: publish its next snapshot, or the next entry of its journal.

Invariant: a commit is reported only once a durable snapshot or entry in the table's history holds it, and at most
one does. A name can be created once, so of racing writers one wins and the rest build on its commit. The
exception is a name that clean-up has freed, which is why a put counts only if it is not below a boundary.
Every other attempt is in doubt until the latest head, which carries each writer's last sequence number,
settles it. A put also counts only if the folder still holds the table that the commit was built on.
Files are deleted only when no attempt that names them can have landed.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import itemgetter
from typing import Generic, NamedTuple, TypeVar

from queue_tables.core.commit.cuts import MAX_UNCUT_SNAPSHOTS, finish_cut, is_full, seal, trim
from queue_tables.core.commit.delta import Delta, encode_commit
from queue_tables.core.commit.draft import Draft
from queue_tables.core.commit.prepares import PrepareInTheWayError, check_prepares, patience_seconds
from queue_tables.core.commit.puts import BarrierPut, EntryPut, Put, SnapshotPut
from queue_tables.core.commit.verdicts import (
    UndecidedRowsError,
    abort_oldest,
    is_past_hard_bound,
    wait_for_all_verdicts,
)
from queue_tables.core.metadata.head import Head
from queue_tables.core.metadata.journal_entries import EntryContent
from queue_tables.core.metadata.schemas import schema_id_after
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import (
    CommitFailedError,
    CommitUnknownError,
    MissingFileError,
    QueueTablesError,
    StorageError,
)
from queue_tables.runtime import DEFAULT_TIMEOUT_SECONDS, Deadline

T = TypeVar("T")

_LOSSES_BEFORE_QUEUEING = 2
_SHARED_FOR_SECONDS = 60.0
_KEPT_BY_SNAPSHOT = frozenset(["clock_steps", "watermark_resets"])


class NeedsSnapshotError(QueueTablesError):
    """The commit cannot be an entry of the journal. Nothing was stored."""


class Committed(NamedTuple, Generic[T]):
    """A commit that has landed. `number` orders it among the others; `snapshot_id` is for time travel and pins."""

    number: int
    snapshot_id: int
    result: T


class CommitDeadline(Deadline):
    """A deadline that also lets another thread give up on the commit and learn where it stands."""

    def __init__(self, store: TableStore, seconds: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        super().__init__(store.runtime, seconds)
        self._table = store.name
        self._lock = threading.Lock()
        self._is_abandoned = self._is_in_doubt = False
        self._extensions_left = 3
        self.keep_turn: Callable[[], None] = lambda: (
            None
        )  # renews our ticket, while we are in the commit queue

    @property
    def remaining(self) -> float:
        return 0.0 if self._is_abandoned else super().remaining

    @contextmanager
    def working(self) -> Iterator[None]:
        """A block of work whose time grows with the number of rows. The first few extend the deadline by theirs."""
        started = self._runtime.monotonic()
        yield
        if self._extensions_left:
            self._extensions_left -= 1
            self._ends += self._runtime.monotonic() - started

    def keep_alive(self) -> None:
        """Call this often inside `working`, so that other writers go on waiting for their turns."""
        self.keep_turn()

    def enter_doubt(self) -> bool:
        """Called before a snapshot is put. False if it must not be."""
        with self._lock:
            self._is_in_doubt = self._is_in_doubt or not self._is_abandoned
            return not self._is_abandoned

    def leave_doubt(self) -> None:
        """Called once every attempt so far is known to have lost."""
        self._is_in_doubt = False

    def abandon(self, cause: Exception | None = None) -> CommitFailedError | CommitUnknownError:
        """Forbid further attempts, and return the error that says what became of the commit."""
        with self._lock:
            self._is_abandoned = True
        reason = str(cause or f"It did not finish within {self.seconds:g} s.")
        error: CommitFailedError | CommitUnknownError
        if self._is_in_doubt:
            error = CommitUnknownError(
                f"A commit to {self._table} may or may not have been stored. {reason} Look at the table, or at "
                "a named producer's `last_commit`, before you send the rows again."
            )
        else:
            error = CommitFailedError(f"A commit to {self._table} failed, and stored nothing. {reason}")
        error.__cause__ = cause
        return error


def commit(
    store: TableStore, edit: Callable[[Draft], T], deadline: CommitDeadline | None = None
) -> Committed[T]:
    """Like `commit_plan`, for a change that `edit` makes to a draft."""

    def plan(head: Head) -> tuple[Delta, T]:
        draft = Draft(store, head)
        result = edit(draft)
        return draft.finish(), result

    return commit_plan(store, plan, deadline or CommitDeadline(store), {})


def commit_plan(
    store: TableStore,
    plan: Callable[[Head], tuple[Delta, T]],
    deadline: CommitDeadline,
    unwritten: dict[str, bytes],
    *,
    as_entry: bool = False,
) -> Committed[T]:
    """Commit the delta that `plan` makes for the latest head, and return the result that came with it.

    `plan` runs again for each attempt, and may raise to give up. `unwritten` has files that the commit needs,
    by path: `plan` may add to it, and they leave it once they are durable. Any error of ours but
    CommitUnknownError means that nothing was stored. Unless `as_entry`, the commit has a snapshot of its own.
    """
    writer, patience, has_waited = store.writer, None, False
    while True:
        if not writer.lock.acquire(timeout=deadline.remaining):
            raise deadline.abandon()
        try:
            writer.sequence += 1
            attempts = _Commit(store, plan, deadline, unwritten, as_entry=as_entry)
            attempts.may_abort = patience is not None and not patience.remaining
            attempts.is_awaited = has_waited and not as_entry
            committed = attempts.run()
            break
        except (PrepareInTheWayError, UndecidedRowsError) as error:
            if not deadline.remaining:
                raise deadline.abandon(error) from error
            has_waited = isinstance(error, UndecidedRowsError)
        finally:
            writer.lock.release()
        try:
            if has_waited:
                (abort_oldest if as_entry else wait_for_all_verdicts)(store, deadline)
                if not deadline.remaining:
                    raise UndecidedRowsError
                continue
            patience = patience or Deadline(
                store.runtime, min(patience_seconds(store), deadline.remaining / 2)
            )
            if not store.kind.settle_prepares(deadline.remaining):
                patience.back_off()
        except QueueTablesError as error:  # of another commit than this
            raise deadline.abandon(error) from error
    if attempts.has_tried_barrier:
        trim(store)
    return committed


class _Attempt(NamedTuple, Generic[T]):
    """One try at a commit, and what to report if it is the one that lands."""

    put: Put
    committed: Committed[T]
    parent: Head
    delta: Delta


class _Commit(Generic[T]):
    """One commit's attempts, until one lands, one fails for good, or the deadline passes."""

    def __init__(
        self,
        store: TableStore,
        plan: Callable[[Head], tuple[Delta, T]],
        deadline: CommitDeadline,
        unwritten: dict[str, bytes],
        *,
        as_entry: bool,
    ) -> None:
        self._writer, self._store, self._storage = store.writer, store, store.storage
        self._plan, self._deadline, self._unwritten, self._as_entry = plan, deadline, unwritten, as_entry
        self._in_doubt: list[_Attempt[T]] = []
        self._attempts = self._losses = 0
        self._has_queued = False
        self.has_tried_barrier = self.may_abort = False
        self.is_awaited = False  # by new transactions, which go on as soon as the journal is cut
        self._turn = ExitStack()

    def run(self) -> Committed[T]:
        with self._turn:
            while True:
                cause = None
                try:
                    if committed := self._attempt():
                        return committed
                except StorageError as error:
                    cause = error
                    if not error.retriable:
                        raise self._deadline.abandon(error) from error
                    self._deadline.back_off()
                except QueueTablesError as error:
                    if self._in_doubt and not self._store.schemas.is_dropped:
                        raise self._deadline.abandon(error) from error
                    raise
                if not self._deadline.remaining:
                    return self._give_up(cause)

    def _attempt(self) -> Committed[T] | None:
        store = self._store
        self._storage.check_exclusive_create()
        self._attempts += 1
        self._queue_if_crowded()
        head = store.finish_barrier(store.head() if self._in_doubt else self._likely_parent())
        if self._in_doubt and (committed := self._settle(head)):
            return committed
        parent = self._cut_if_needed(head)
        if parent is None or (self._in_doubt and parent is not head):  # a late put may have landed meanwhile
            return None
        if not parent.entries:
            store.schemas.store_announced(parent.snapshot)
        try:
            delta, result = self._planned_on(parent)
            if parent.state.prepared:
                check_prepares(store, parent, delta, self._deadline, may_abort=self.may_abort)
            put = self._put_of(parent, delta)
        except QueueTablesError as error:
            may_be_outdated = isinstance(error, MissingFileError) or self._attempts == 1
            if may_be_outdated and store.head().commit_number != parent.commit_number:
                return None
            raise
        committed = Committed(delta.commit_number, put.snapshot_id, result)
        return self._publish(_Attempt(put, committed, parent, delta))

    def _planned_on(self, parent: Head) -> tuple[Delta, T]:
        """A plan stands while its attempt may yet land: callers keep only the last one's files."""
        for earlier in self._in_doubt:
            if earlier.parent.commit_number == parent.commit_number:
                return earlier.delta._replace(other_files={}), earlier.committed.result  # those are stored
        return self._plan(parent)

    def _queue_if_crowded(self) -> None:
        queue = self._store.snapshots.commit_queue
        is_crowded = self.is_awaited or queue.has_waiting_writers or self._losses >= _LOSSES_BEFORE_QUEUEING
        if is_crowded and not self._has_queued:
            self._storage.write_all(self._unwritten)  # so that our turn is short
            self._unwritten.clear()
            self._has_queued = True
            self._deadline.keep_turn = self._turn.enter_context(
                queue.turn(self._deadline, self._store.poll_head)
            )
            self._turn.callback(self._forget_turn)

    def _forget_turn(self) -> None:
        self._has_queued, self._deadline.keep_turn = False, lambda: None

    def _likely_parent(self) -> Head:
        """A lone writer saves a look by trusting its own last commit, as the put fails if there is a later one."""
        store, known = self._store, self._store.journal.head
        is_shared = store.runtime.monotonic() - self._writer.lost_a_race_at < _SHARED_FOR_SECONDS
        is_alone = not is_shared and not self._has_queued
        if self._as_entry and (known is None or not known.is_open):
            store.snapshots.poll()  # except that of an entry, if the later one is Paimon's
        if not store.schemas.has_journal(store.snapshots.head):
            is_trusted = self._storage.remote and store.snapshots.head.id > 0
        else:
            known = store.known_head()
            last_writer = known.entries[-1].content.writer if known.entries else known.snapshot.commit_user
            is_cheap = self._as_entry and store.journal.is_busy
            is_trusted = last_writer == self._writer.id and (self._storage.remote or is_cheap)
        return store.known_head() if is_alone and is_trusted else store.poll_head()

    def _cut_if_needed(self, head: Head) -> Head | None:
        """The head to plan on, or None to begin again. A snapshot can follow only a snapshot."""
        store, deadline = self._store, self._deadline
        most_uncut = MAX_UNCUT_SNAPSHOTS if self._as_entry else 0
        if head.transactions.undecided and (not self._as_entry or is_past_hard_bound(head)):
            raise UndecidedRowsError
        if head.is_open and not self._as_entry:
            if not self._has_queued and head.entries[-1].content.writer != self._writer.id:
                self._losses = (
                    _LOSSES_BEFORE_QUEUEING  # or other writers would open the next one during the cut
                )
                return None
            if not seal(store, head):
                self._losses += 1
                return None
            head = store.known_head()
        while head.cuttable_id - head.snapshot.id > most_uncut:
            if not deadline.remaining:
                return None
            with deadline.working():  # A barrier trims afterwards, when other commits no longer wait for it.
                finish_cut(store, deadline, deadline.keep_alive, trims=self._as_entry)
            head = store.known_head()
        return head if self._as_entry or not head.entries else None

    def _put_of(self, parent: Head, delta: Delta) -> Put:
        store = self._store
        if self._as_entry:
            return EntryPut(store, parent, _entry_of(store, parent, delta), delta.other_files)
        encoded = encode_commit(store, parent.snapshot, parent.state, delta)
        if store.schemas.has_journal(parent.snapshot):
            self.has_tried_barrier = True
            return BarrierPut(store, parent, encoded)
        return SnapshotPut(store, parent.snapshot, encoded)

    def _publish(self, attempt: _Attempt[T]) -> Committed[T] | None:
        """None if the attempt lost, or is in doubt."""
        if (staged := attempt.put.stage(self._unwritten)) is None:
            return None
        try:
            if not self._deadline.enter_doubt():
                self._storage.discard(list(attempt.put.files))
                return None
            self._in_doubt.append(attempt)
            if not staged.publish(self._turn.close):
                self._losses += 1
                self._writer.lost_a_race_at = self._store.runtime.monotonic()
                return None
        finally:
            staged.discard()
        return attempt.committed

    def _settle(self, head: Head) -> Committed[T] | None:
        """Find out what became of the attempts in doubt, as of `head`."""
        last = head.state.writers.get(self._writer.id)
        numbers = [one.committed.number for one in self._in_doubt]
        if last is not None and last.sequence == self._writer.sequence:
            return self._in_doubt[numbers.index(last.commit_number)].committed
        if last is None and min(numbers) <= head.state.forgotten_through:
            raise QueueTablesError(
                "It was held up for so long that the table no longer remembers this writer."
            )
        # A put whose number is still free may yet arrive, so it stays in doubt.
        lost = [one.put for one in self._in_doubt if one.committed.number <= head.commit_number]
        self._in_doubt = [one for one in self._in_doubt if one.committed.number > head.commit_number]
        if not self._in_doubt:
            self._deadline.leave_doubt()
        for put in lost:
            put.withdraw()
        return None

    def _give_up(self, cause: StorageError | None) -> Committed[T]:
        """Raise, unless one last look shows that an attempt in doubt has landed."""
        try:
            if self._in_doubt and (committed := self._settle(self._store.head())):
                return committed
        except QueueTablesError as error:
            raise self._deadline.abandon(error) from error
        raise self._deadline.abandon(cause)


def _entry_of(store: TableStore, parent: Head, delta: Delta) -> EntryContent:
    """An entry only adds rows under its snapshot's schema. What is kept by snapshot id needs a snapshot."""
    files, schema_id = [entry.file for entry in delta.data_files], schema_id_after(parent.snapshot)
    if (
        not store.schemas.has_journal(parent.snapshot)
        or delta.definition.schema.id != schema_id
        or [file for file in files if file.inline is None or file.schema_id != schema_id]
        or not _KEPT_BY_SNAPSHOT.isdisjoint(map(itemgetter(0), delta.changes.entries))
        or (delta.parked is not None and delta.parked.schema_id != schema_id)
        or "has_parked" in delta.changes.counters  # a process that rests hears only of snapshots
    ):
        raise NeedsSnapshotError
    is_last = is_full(store, parent)
    return EntryContent(
        delta.writer,
        delta.sequence,
        delta.time_ms,
        delta.watermark_ms,
        is_last,
        delta.changes,
        files,
        parked=delta.parked,
        transactions=delta.transactions,
    )
