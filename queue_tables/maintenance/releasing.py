"""Releasing parked rows when they are due.

Invariant: the commit that gives rows their offsets also takes them out of their runs, and both are planned on the
head that it follows. So any number of processes may try, and each row is released once. The clock only says when.
"""

import logging
import math
import os
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from queue_tables.core.commit.cutter import Cutter, cut_own_commits
from queue_tables.core.commit.delta import Delta
from queue_tables.core.commit.draft import Draft
from queue_tables.core.commit.prepares import patience_seconds
from queue_tables.core.commit.protocol import CommitDeadline, commit_plan
from queue_tables.core.commit.retrying import commit_with_repairs
from queue_tables.core.commit.rewrites import Rewrites
from queue_tables.core.datafiles import parked_files
from queue_tables.core.datafiles.parked_files import due_times, in_columns_of, last_rows
from queue_tables.core.metadata.cache import Cache
from queue_tables.core.metadata.head import Head
from queue_tables.core.metadata.schemas import schema_id_after
from queue_tables.core.metadata.state import NEVER_DUE, ParkedRun, QueueState
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.head_watcher import HeadWatcher
from queue_tables.core.write.staged import Staged
from queue_tables.errors import CorruptFileError, MissingFileError, NotFoundError, QueueTablesError
from queue_tables.forks import Lock
from queue_tables.jobs import RecurringJob
from queue_tables.maintenance.prepared import settle, settle_if_seen
from queue_tables.runtime import Deadline, ThreadStartError

RELEASE_BYTES = 2 * 2**20  # in one commit, so that it fits an entry and other writers get their turns

_RUNS_AT_ONCE = 64
_CACHED_BYTES = 64 * 2**20
# The least time between releases that are not behind, so that rows which are due one by one share commits.
_ENTRY_SECONDS, _SNAPSHOT_SECONDS, _REMOTE_SECONDS = 0.1, 0.4, 1.0
_REMOTE_POLL_SECONDS = (1.0, 10.0)
_PATIENCE_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 60.0
_WARN_EVERY_SECONDS = 600.0

_logger = logging.getLogger("queue_tables")


class _NothingDueError(QueueTablesError):
    """Another process has released the rows."""


class Releaser:
    """Moves due rows from their runs to their buckets. For one thread at a time."""

    def __init__(self, store: TableStore) -> None:
        self._store = store
        self._files: Cache[str, pa.Table] = Cache(_CACHED_BYTES)
        # By key, the runs whose files cannot be read. They wait, and hold up no others.
        self.unreadable: dict[str, QueueTablesError] = {}

    def next_due_ms(self, state: QueueState) -> float:
        times = (run.first_due_ms for key, run in state.parked.items() if key not in self.unreadable)
        return min((time_ms for time_ms in times if time_ms != NEVER_DUE), default=math.inf)

    def release_all(self, seconds: float = math.inf) -> int:
        """Release all that is due now, or as much as the time allows. Returns how many rows that was."""
        if not self._store.may_journal():
            return 0
        runtime = self._store.runtime
        now_ms, deadline, count = runtime.now_ms(), Deadline(runtime, seconds), 0
        while deadline.remaining and self.next_due_ms(self._store.head().state) <= min(
            now_ms, runtime.now_ms()
        ):
            count += self.release()
        if self.unreadable:
            raise next(iter(self.unreadable.values()))
        return count

    def release(self) -> int:
        """One commit of the rows that have been due for longest. Returns how many."""
        store, deadline = self._store, CommitDeadline(self._store)
        with Rewrites(store, deadline) as rewrites:

            def attempt(as_entry: bool) -> int:
                plan = partial(self._plan, rewrites, as_entry)
                return commit_plan(store, plan, deadline, {}, as_entry=as_entry).result

            try:
                count = commit_with_repairs(attempt, may_be_entry=store.definition.has_journal)
            except _NothingDueError:
                rewrites.attempt()  # so that no earlier attempt's files count as used
                return 0
        if not store.known_state().parked:
            self._files = Cache(_CACHED_BYTES)
        return count

    def _plan(self, rewrites: Rewrites, as_entry: bool, head: Head) -> tuple[Delta, int]:
        draft = Draft(self._store, head)
        with rewrites.attempt():
            if not (due := list(self._due_rows(draft, head))):
                raise _NothingDueError
            rows = self._take_first(draft, due)
            self._append(draft, rows, rewrites, as_entry=as_entry)
        return draft.finish(), len(rows)

    def _due_rows(self, draft: Draft, head: Head) -> Iterator[tuple[str, pa.Table, pa.Table]]:
        """For each run that is due, oldest first: its key, its waiting rows, and those that may go now."""
        store, now_ms, runs = self._store, self._store.runtime.now_ms(), head.state.parked
        keys = [key for key, run in runs.items() if run.first_due_ms <= now_ms and key not in self.unreadable]
        keys.sort(key=lambda key: (runs[key].first_due_ms, key))
        sizes = np.cumsum([runs[key].size_bytes for key in keys[:_RUNS_AT_ONCE]])
        for key in sorted(keys[: max(1, int(np.searchsorted(sizes, _CACHED_BYTES // 2)))]):
            if (found := self._read(head, key)) is not None:
                waiting = last_rows(found[0], runs[key])
                count = int(np.searchsorted(due_times(waiting), now_ms, "right"))
                yield key, waiting, in_columns_of(store, draft.definition, waiting.slice(0, count), found[1])

    def _read(self, head: Head, key: str) -> tuple[pa.Table, int] | None:
        """A run's rows and their schema's id."""
        store, file = self._store, head.state.parked_files.get(key)
        if file is None:
            schema_id = schema_id_after(head.snapshot)
            return parked_files.inline_rows(head.entries, key), schema_id
        try:
            if (rows := self._files.get(file.name)) is None:
                rows = parked_files.read_parked(store, file, head.state.parked[key].row_count)
                self._files.put(file.name, rows, rows.nbytes)
        except (CorruptFileError, MissingFileError) as error:
            if store.head().state.parked_files.get(key) != file:  # it was merged or released, and has expired
                raise
            self.unreadable[key] = error
            _logger.error("Some delayed records of %s cannot be delivered: %s", store.name, error)
            return None
        return rows, file.schema_id

    def _take_first(self, draft: Draft, due: list[tuple[str, pa.Table, pa.Table]]) -> pa.Table:
        """Take as many of the earliest rows out of their runs as one commit should have."""
        counts = [len(rows) for _, _, rows in due]
        row_bytes = np.repeat([rows.nbytes / len(rows) for _, _, rows in due], counts)
        order = np.argsort(np.concatenate([due_times(rows) for _, _, rows in due]), kind="stable")
        order = order[: max(1, int(np.searchsorted(row_bytes[order].cumsum(), RELEASE_BYTES)))]
        taken = np.bincount(np.repeat(np.arange(len(due)), counts)[order], minlength=len(due)).tolist()
        for (key, waiting, _), count in zip(due, taken, strict=True):
            if count == len(waiting):
                draft.forget_parked(key)
            elif count:
                draft.editor.put("parked", key, _without_first(draft.state.parked[key], waiting, count))
        parts = [rows.slice(0, count) for (_, _, rows), count in zip(due, taken, strict=True)]
        return parked_files.in_due_order(parts)

    def _append(self, draft: Draft, rows: pa.Table, rewrites: Rewrites, *, as_entry: bool) -> None:
        """Give parked rows their offsets. They are routed now, so that a key's rows stay together."""
        stager, staged = self._store.frozen(draft.definition).kind.stager(), Staged()

        def stage() -> None:
            stager.add_parked(staged, rows)
            if not as_entry:
                stager.encode_inline(staged)
            paths = (draft.definition.path_of(file) for file in staged.files if not file.inline)
            rewrites.wrote(path for path in paths if path not in staged.unwritten)

        rewrites.once(staged, stage)
        draft.other_files = staged.unwritten
        draft.append(staged.files)
        if late := staged.rows_behind(draft.watermark):
            draft.editor.raise_counter("late_rows", draft.state.late_rows + late)


def head_with_due_rows(store: TableStore, seconds: float) -> Head:
    """The latest head, for a reader that ends there. It may be the only process that ever runs."""
    head, releaser = store.head(), Releaser(store)
    if head.has_undecided_rows:  # a poll aborts expired Kafka transactions, which frees the rows behind them
        head = HeadWatcher(store, _REMOTE_POLL_SECONDS).poll_head()
    if settle_if_seen(store):
        head = store.head()
    if releaser.next_due_ms(head.state) > store.runtime.now_ms():
        return head
    try:
        releaser.release_all(seconds)
        cut_own_commits(store)
    except QueueTablesError as error:
        _warn(store, error)
    return store.head()


def _warn(store: TableStore, error: QueueTablesError) -> None:
    _logger.warning(
        "This process could not deliver the delayed records or transactions of %s. They wait for one that can: %s",
        store.name,
        error,
    )


def _without_first(run: ParkedRun, waiting: pa.Table, count: int) -> ParkedRun:
    times, left = due_times(waiting), run.row_count - count
    return run._replace(
        row_count=left,
        size_bytes=run.size_bytes * left // run.row_count,
        first_due_ms=int(times[count]),
        released_ms=int(times[count - 1]),
    )


class ReleaseJob:
    """Releases a table's parked rows in the background, until it is closed. It also ends abandoned transactions.

    It does nothing until its store has seen that the table has parked rows, now or ever. From then on it watches
    the table by itself. A process that may not write logs a warning now and then, and leaves the rows to others.
    """

    def __init__(self, store: TableStore) -> None:
        self._store, self._lock, self._process_id = store, Lock(), os.getpid()
        self._job: RecurringJob | None = None
        self._is_closed = self._has_released = False
        self._retry_seconds = self._retry_files_at = self._quiet_until = 0.0
        self._tokens: set[str] = set()  # of the prepares that were there at the last look at them
        self._next_look_at_prepares = 0.0
        store.commit_listeners.add(self.look)
        self.look()

    @property
    def is_running(self) -> bool:
        return self._job is not None and not self._job.ended.done()

    def look(self) -> None:
        """Go by the last head that the store has seen. It does not block."""
        head = self._store.journal.head
        if head is None or not head.state.has_parked or self._retry_seconds:
            return
        with self._lock:
            if self._job is None and not self._is_closed and self._process_id == os.getpid():
                self._start()
        if self._job is not None:
            self._job.wake(within=self._least_pause_seconds)

    def close(self, timeout: float = 0.0) -> None:
        """Stop, and cut what it has released. It waits for that only as long as it is told to."""
        self._store.commit_listeners.discard(self.look)
        with self._lock:
            self._is_closed = True
        if self._job is not None:
            self._job.wake()
            self._job.wait(timeout)

    @property
    def _least_pause_seconds(self) -> float:
        if self._store.storage.remote:
            return _REMOTE_SECONDS
        return _ENTRY_SECONDS if self._store.definition.has_journal else _SNAPSHOT_SECONDS

    def _start(self) -> None:
        store = self._store
        step = partial(self._step, Releaser(store), HeadWatcher(store, _REMOTE_POLL_SECONDS), Cutter(store))
        job = RecurringJob(store.runtime, "releaser", step, _PATIENCE_SECONDS)
        try:
            job.start(_PATIENCE_SECONDS)
            self._job = job
        except ThreadStartError:
            _logger.debug("The releaser of %s starts with the next commit.", store.name)

    def _step(self, releaser: Releaser, watcher: HeadWatcher, cutter: Cutter) -> float | None:
        store, is_last = self._store, self._is_closed
        try:
            if is_last:
                watcher.stop_watching()
                if self._has_released:
                    cut_own_commits(store)
                return None
            pause = self._release_if_due(releaser, watcher, cutter)
        except NotFoundError:  # the table has gone
            watcher.stop_watching()
            return None
        except QueueTablesError as error:
            if (now := store.runtime.monotonic()) >= self._quiet_until:
                self._quiet_until = now + _WARN_EVERY_SECONDS
                _warn(store, error)
            self._retry_seconds = min(2 * self._retry_seconds or _SNAPSHOT_SECONDS, _LONGEST_RETRY_SECONDS)
            return None if is_last else self._retry_seconds
        self._retry_seconds = 0.0
        return pause

    def _release_if_due(self, releaser: Releaser, watcher: HeadWatcher, cutter: Cutter) -> float:
        """Returns the pause before the next step."""
        store, runtime = self._store, self._store.runtime
        if runtime.monotonic() >= self._retry_files_at:
            releaser.unreadable.clear()
            self._retry_files_at = runtime.monotonic() + _LONGEST_RETRY_SECONDS
        watcher.watch(wake=self.look)
        started_ms = runtime.now_ms()
        if releaser.next_due_ms(watcher.poll_head().state) <= started_ms and releaser.release():
            self._has_released = True
            if store.journal.has_entries:
                cutter.note_commit()
            store.note_commit()
        due_ms = min(releaser.next_due_ms(store.known_state()), self._settle_if_due())
        if due_ms <= started_ms:
            return 0.0
        if due_ms == math.inf and store.storage.remote:  # each poll costs money, so its owner's must do
            return math.inf
        pause = min((due_ms - runtime.now_ms()) / 1000, watcher.pause_seconds(store.known_commit_number))
        return max(pause, self._least_pause_seconds)

    def _settle_if_due(self) -> float:
        """A prepare is left to its own writer until it is seen a second time. Returns when to look again."""
        store, runtime = self._store, self._store.runtime
        if not (tokens := set(store.known_state().prepared)):
            return math.inf
        if runtime.monotonic() >= self._next_look_at_prepares:
            if not tokens.isdisjoint(self._tokens):
                settle(store)
            self._tokens = tokens
            self._next_look_at_prepares = runtime.monotonic() + patience_seconds(store) / 2
        return runtime.now_ms() + 1 + 1000 * max(0.0, self._next_look_at_prepares - runtime.monotonic())
