"""The one way to change a table: publish its next snapshot.

Invariant: a commit is reported only once a durable snapshot in the table's history holds it, and at most one
does. An id can be created once, so of racing writers one wins and the rest build on its snapshot. The
exception is an id that has expired, which is why a put counts only if it is not below the expiry boundary.
Every other attempt is in doubt until the latest head, which carries each writer's last sequence number,
settles it. A put also counts only if the folder still holds the table that the commit was built on.
Files are deleted only when no attempt that names them can have landed.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import call
from typing import Any, Generic, NamedTuple, TypeVar, cast

from queue_tables.core.commit.delta import Delta, EncodedCommit, encode_commit
from queue_tables.core.commit.draft import Draft
from queue_tables.core.metadata.head import Head
from queue_tables.core.metadata.snapshots import snapshot_path
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import (
    CommitFailedError,
    CommitUnknownError,
    MissingFileError,
    QueueTablesError,
    StorageError,
)
from queue_tables.format.snapshot import Snapshot
from queue_tables.runtime import DEFAULT_TIMEOUT_SECONDS, Deadline
from queue_tables.storage.base import StagedFile

T = TypeVar("T")

_LOSSES_BEFORE_QUEUEING = 2
_SHARED_FOR_SECONDS = 60.0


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
) -> Committed[T]:
    """Commit the delta that `plan` makes for the latest head, and return the result that came with it.

    `plan` runs again for each attempt, and may raise to give up. `unwritten` has files that the commit needs,
    by path: `plan` may add to it, and they leave it once they are durable. Any error of ours but
    CommitUnknownError means that nothing was stored.
    """
    writer = store.writer
    if not writer.lock.acquire(timeout=deadline.remaining):
        raise deadline.abandon()
    try:
        writer.sequence += 1
        return _Commit(store, plan, deadline, unwritten).run()
    finally:
        writer.lock.release()


class _Attempt(NamedTuple, Generic[T]):
    """One try at a commit, and what to report if it is the one that lands."""

    encoded: EncodedCommit
    committed: Committed[T]


class _Commit(Generic[T]):
    """One commit's attempts, until one lands, one fails for good, or the deadline passes."""

    def __init__(
        self,
        store: TableStore,
        plan: Callable[[Head], tuple[Delta, T]],
        deadline: CommitDeadline,
        unwritten: dict[str, bytes],
    ) -> None:
        self._writer, self._store, self._storage = store.writer, store, store.storage
        self._plan, self._deadline, self._unwritten = plan, deadline, unwritten
        self._in_doubt: list[_Attempt[T]] = []
        self._attempts = self._losses = 0
        self._has_queued = False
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
        self._storage.check_exclusive_create()
        self._attempts += 1
        self._queue_if_crowded()
        if self._in_doubt:
            head = self._store.head()
            if committed := self._settle(head):
                return committed
            parent = head.snapshot
        else:
            parent = self._likely_parent()
        self._store.schemas.store_announced(parent)
        try:
            head = Head(parent, self._store.state(parent))  # never a later one: the snapshot follows `parent`
            delta, result = self._plan(head)
            encoded = encode_commit(self._store, parent, head.state, delta)
        except QueueTablesError as error:
            may_be_outdated = isinstance(error, MissingFileError) or self._attempts == 1
            if may_be_outdated and self._store.snapshots.refresh().id != parent.id:
                return None
            raise
        committed = Committed(delta.commit_number, encoded.snapshot.id, result)
        return self._publish(parent, _Attempt(encoded, committed))

    def _queue_if_crowded(self) -> None:
        queue = self._store.snapshots.commit_queue
        if not self._has_queued and (queue.has_waiting_writers or self._losses >= _LOSSES_BEFORE_QUEUEING):
            self._storage.write_all(self._unwritten)  # so that our turn is short
            self._unwritten.clear()
            self._has_queued = True
            self._deadline.keep_turn = self._turn.enter_context(queue.turn(self._deadline))
            self._turn.callback(self._forget_turn)

    def _forget_turn(self) -> None:
        self._has_queued, self._deadline.keep_turn = False, lambda: None

    def _likely_parent(self) -> Snapshot:
        snapshots = self._store.snapshots
        is_shared = self._store.runtime.monotonic() - self._writer.lost_a_race_at < _SHARED_FOR_SECONDS
        # On an object store a lone writer saves a round trip by trusting its own last snapshot.
        if self._storage.remote and snapshots.head.id and not is_shared and not self._has_queued:
            return snapshots.head
        return snapshots.poll()

    def _publish(self, parent: Snapshot, attempt: _Attempt[T]) -> Committed[T] | None:
        """None if the attempt lost, or is in doubt."""
        snapshots, encoded, snapshot = self._store.snapshots, attempt.encoded, attempt.encoded.snapshot
        staged = self._stage(parent, encoded)
        if staged is None:
            return None
        try:
            if not self._deadline.enter_doubt():
                self._storage.discard(list(encoded.files))
                return None
            self._in_doubt.append(attempt)
            if snapshot.id in snapshots.foreign_ids:
                snapshots.take_over(snapshot)
                return None
            if not staged.publish(self._turn.close) or not self._is_in_history(parent):
                self._losses += 1
                self._writer.lost_a_race_at = self._store.runtime.monotonic()
                return None
        finally:
            staged.discard()
        self._store.remember_state(snapshot, encoded.state)
        snapshots.adopt(snapshot)
        return attempt.committed

    def _is_in_history(self, parent: Snapshot) -> bool:
        """Whether the snapshot just put after `parent` is in the table's history."""
        boundary = self._store.snapshots.boundary.look()
        self._store.snapshots.boundary.check_identity()
        return parent.id + 1 >= boundary

    def _stage(self, parent: Snapshot, encoded: EncodedCommit) -> StagedFile | None:
        """Write all that the snapshot names. None if its parent has expired or the table has gone."""
        snapshots, snapshot = self._store.snapshots, encoded.snapshot
        files = {**self._unwritten, **encoded.files}

        def stage() -> StagedFile:
            staged = self._storage.stage(snapshot_path(snapshot.id), snapshot.to_json(), files)
            undo.callback(staged.discard)
            return staged

        steps: list[Callable[[], Any]] = [stage, lambda: snapshots.is_intact(parent)]
        with ExitStack() as undo:
            undo.callback(self._storage.discard, list(encoded.files))
            # On a disk the check comes second, so that it vouches for the folder that holds the staged file.
            staged, is_intact = self._store.runtime.map(call, steps, width=2 if self._storage.remote else 1)
            self._unwritten.clear()
            if is_intact:
                undo.pop_all()
                return cast(StagedFile, staged)
        snapshots.refresh()
        return None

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
        lost = [one.encoded for one in self._in_doubt if one.committed.number <= head.commit_number]
        self._in_doubt = [one for one in self._in_doubt if one.committed.number > head.commit_number]
        if not self._in_doubt:
            self._deadline.leave_doubt()
        for encoded in lost:
            self._withdraw(encoded)
        return None

    def _withdraw(self, encoded: EncodedCommit) -> None:
        """Delete a lost attempt's files, and its snapshot if that took an expired id."""
        snapshots, snapshot = self._store.snapshots, encoded.snapshot
        if snapshot.id < snapshots.boundary.last_seen and snapshots.peek(snapshot.id) == snapshot:
            self._storage.discard([snapshot_path(snapshot.id)])
        self._storage.discard(list(encoded.files))

    def _give_up(self, cause: StorageError | None) -> Committed[T]:
        """Raise, unless one last look shows that an attempt in doubt has landed."""
        try:
            if self._in_doubt and (committed := self._settle(self._store.head())):
                return committed
        except QueueTablesError as error:
            raise self._deadline.abandon(error) from error
        raise self._deadline.abandon(cause)
