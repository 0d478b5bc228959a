"""Doing whatever maintenance is due, in bounded steps."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from queue_tables.core.commit.protocol import commit
from queue_tables.core.metadata.clock import timeline_of
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.metadata.watermarks import table_watermark
from queue_tables.errors import (
    AggregateError,
    CorruptFileError,
    MergeConflictError,
    MissingFileError,
    QueueTablesError,
)
from queue_tables.format.snapshot import Snapshot
from queue_tables.maintenance import merge_jobs
from queue_tables.maintenance.background import BackgroundMaintenance
from queue_tables.maintenance.expire import Expiry, drop_unused_consumer_ids
from queue_tables.maintenance.lease import MaintenanceLease
from queue_tables.maintenance.merge_jobs import MergeTask, MergeTaskResult
from queue_tables.maintenance.orphans import sweep_orphans
from queue_tables.maintenance.pacing import RemovalPacing
from queue_tables.maintenance.retention import apply_retention, removable
from queue_tables.maintenance.tagging import AutomaticTags, delete_outlived_tags
from queue_tables.runtime import CPU_WIDTH
from queue_tables.storage.base import DiskFullError

_STEP_BYTES = 512 * 2**20
_STEP_FILES = 4000
_THREADS_ABOVE_FILE_BYTES = 256 * 2**10
_RELEASE_ABOVE_BYTES = 12 * 2**20
_STEPS_AFTER_WRITE = 4
_HELD_BACK_SECONDS = 10.0
_SWEEP_ON_REQUEST_MS = 3_600_000  # listing every file is too dear for each round of `maintain`

Job = Callable[[], object]  # true if it did something

_logger = logging.getLogger("queue_tables")


@dataclass
class MaintenanceReport:
    """What a run of maintenance did."""

    merged_files: int = 0
    expired_snapshots: int = 0
    removed_rows: int = 0
    removed_orphans: int = 0


class Maintenance:
    """A table's merging, expiry, retention and clean-up. Safe to share between threads, which take turns."""

    def __init__(self, store: TableStore) -> None:
        self.store = store
        # Waiting between steps lets each merge take many files, so that rows are rewritten fewer times.
        self.interval_seconds = 5.0 if store.storage.remote else 1.0
        self._expiry, self._merger = Expiry(store), store.kind.merger()
        self._tags, self._pacing = AutomaticTags(store), RemovalPacing(store)
        self._next_look_at_pins = self._next_look_at_partitions = 0.0
        self._swept_on_request_ms = 0
        self._unreadable: dict[str, QueueTablesError] = {}  # by file name
        self._planned_for = store.definition
        self._process_id = os.getpid()
        self._lease, self._thread_lock = MaintenanceLease(store.storage), threading.Lock()

    @property
    def _lock(self) -> threading.Lock:
        if self._process_id != os.getpid():  # after a fork, the thread that holds it is not here to let go
            self._lease, self._thread_lock = MaintenanceLease(self.store.storage), threading.Lock()
            self._process_id = os.getpid()
        return self._thread_lock

    def step(self, report: MaintenanceReport) -> bool:
        """Do a bounded amount of due work, unless someone else is at it. True if something was done."""
        lock = self._lock
        if not lock.acquire(blocking=False):
            return False
        try:
            jobs = self._due_jobs(self.keep_up(), report)
            if not jobs:
                return False
            with self._lease.held() as is_our_turn:
                return is_our_turn and _run_all(jobs)
        finally:
            lock.release()

    def after_write(self) -> None:
        """For a writer with no background thread, or one that is closing. A failure is only logged."""
        try:
            if self.store.definition.options.write_only:
                self.keep_up()
            else:
                for _ in range(_STEPS_AFTER_WRITE):
                    if not self.step(MaintenanceReport()):
                        break
        except Exception as error:  # noqa: BLE001 - raised, it would make a stored write look failed
            self._log_failure(error)

    def in_background(self) -> BackgroundMaintenance:
        """Start a thread that maintains the table until it is closed."""
        return BackgroundMaintenance(
            self.store.runtime,
            self.interval_seconds,
            self._background_step,
            self.after_write,
            self._log_failure,
        )

    def plan_merge_job(self, *, full: bool) -> list[MergeTask]:
        """What `compact` would merge first, as tasks for other processes."""
        return merge_jobs.plan_job(self.store, self._merger, full=full)

    def run_merge_task(self, task: MergeTask) -> MergeTaskResult:
        """Write a task's merged files, in any process. Files that others have merged meanwhile are left out."""
        return merge_jobs.run_task(self.store, self._merger, task)

    def commit_merge_job(self, results: Sequence[MergeTaskResult]) -> int:
        """Swap the merged files in, with one commit. Returns the number of files merged."""
        return merge_jobs.commit_job(self.store, self._merger, results)

    def _background_step(self) -> None:
        store = self.store
        next_step_ends = store.runtime.monotonic() + self.interval_seconds + 1
        if store.storage.remote and store.schemas.trusted_until < next_step_ends:
            store.schemas.refresh()  # which spares a quiet writer's next record a round trip
        if store.definition.options.write_only:
            self.keep_up()
        else:
            self.step(MaintenanceReport())

    def _log_failure(self, error: BaseException) -> None:
        """With the traceback, unless the error is one of ours and so explains itself."""
        cause = None if isinstance(error, QueueTablesError) else error
        _logger.warning(
            "Maintenance of %s failed and will be tried again: %s", self.store.name, error, exc_info=cause
        )

    def catch_up(self) -> MaintenanceReport:
        """Do all that is due now, whoever else is at it."""
        report = MaintenanceReport()

        def remove_rows() -> None:
            drop_unused_consumer_ids(self.store)
            if removable(self.store, self.store.latest_files()):
                self._retain(report)

        def sweep() -> None:
            age_ms, now_ms = self.store.definition.options.orphan_age_ms, self.store.runtime.now_ms()
            if abs(now_ms - self._swept_on_request_ms) >= min(age_ms, _SWEEP_ON_REQUEST_MS):
                report.removed_orphans = sweep_orphans(self.store, age_ms)
                self._swept_on_request_ms = now_ms

        def follow_clock() -> None:
            head, state = self.store.latest()
            if timeline_of(self.store, head).steps != state.clock_steps:  # until then, the head does not age
                commit(self.store, lambda draft: None)

        with self._lock:
            self.store.snapshots.refresh()
            merge, expire = (
                partial(self._merge_all, report, full=False),
                partial(self._expire_all, None, report),
            )
            _run_all(
                [follow_clock, merge, remove_rows, sweep, self.keep_up, expire, self._expiry.mend_latest_hint]
            )
        return report

    def keep_up(self) -> Snapshot:
        """The chores that even a `write-only` writer does. Returns the head."""
        store = self.store
        head = store.snapshots.poll()
        if self._watermark_can_advance(head):  # a producer has gone idle
            with store.storage.freeing_space():  # or it would stand in the way of expiry
                commit(store, lambda draft: None)
        with suppress(DiskFullError):
            store.snapshots.hint_at_head()
        store.storage.keep_reserve()
        if not store.storage.remote:  # there it would cost two requests a round, so it waits for `catch_up`
            self._expiry.mend_latest_hint()
        return store.snapshots.head

    def compact(self, *, full: bool) -> int:
        """Merge until the rows that are there now need no more of it. Returns the number of files merged."""
        report = MaintenanceReport()
        with self._lock:
            self._merge_all(report, full=full)
        return report.merged_files

    def expire(self, retain: int | None) -> int:
        """Expire to the end. Returns the number of snapshots that went."""
        report = MaintenanceReport()
        with self._lock:
            self._expire_all(retain, report)
        return report.expired_snapshots

    @contextmanager
    def paused(self) -> Iterator[Callable[[], None]]:
        """Ask every process to leave the files alone meanwhile. Gives a function to call during long work."""
        with self._lock, self._lease.held():
            yield self._lease.renew

    def sweep(self, older_than_ms: int) -> int:
        with self._lock:
            return sweep_orphans(self.store, older_than_ms)

    def _merge_all(self, report: MaintenanceReport, *, full: bool) -> None:
        state = self.store.latest()[1]
        self._unreadable.clear()  # they may have been restored

        def due_runs() -> list[Any]:
            return [plan for plan in self._plan(full=full) if self._merger.predates(plan, state)]

        if due_runs():
            with self._lease.held():
                while runs := due_runs():
                    self._merge(runs, report)
                self.store.snapshots.hint_at_head()
        if self._unreadable:
            raise next(iter(self._unreadable.values()))

    def _expire_all(self, retain: int | None, report: MaintenanceReport) -> None:
        with self.store.storage.freeing_space():
            drop_unused_consumer_ids(self.store)
            self._tags.create_due()
            delete_outlived_tags(self.store)
            wanted = self._expiry.wanted_survivor(self.store.snapshots.refresh(), retain)
            while (survivor := self._expiry.next_survivor(wanted)) and self._expire(survivor, report):
                pass

    def _due_jobs(self, head: Snapshot, report: MaintenanceReport) -> list[Job]:
        store, options = self.store, self.store.definition.options
        jobs: list[Job] = []
        if not head.id:
            return jobs
        if self._tags.is_due(head):
            jobs.append(self._tags.create_due)
        if runs := self._plan(full=False, head=head):
            jobs.append(partial(self._merge, runs, report))
        if store.runtime.monotonic() >= self._next_look_at_pins:
            try:
                jobs += self._due_removals(head, report)
            except CorruptFileError as error:  # such as a position: nothing may go, but merging is safe
                jobs.append(partial(_raise, error))
        now_ms, created_ms = store.runtime.now_ms(), store.schemas.get(0).time_ms
        if min(abs(now_ms - self._lease.swept_ms), abs(now_ms - created_ms)) >= options.orphan_age_ms:
            jobs.append(partial(self._sweep, report))
        return jobs

    def _due_removals(self, head: Snapshot, report: MaintenanceReport) -> list[Job]:
        store, options = self.store, self.store.definition.options
        jobs: list[Job] = []
        is_expiry_due = self._expiry.is_due(head)
        may_remove = is_expiry_due or options.has_retention or options.consumer_expiration_ms is not None
        if not may_remove or not self._pacing.take_turn(head):
            return jobs
        drop_unused_consumer_ids(store)
        with_partitions = store.runtime.monotonic() >= self._next_look_at_partitions
        if options.has_retention and removable(
            store, store.files_from(head), with_partitions=with_partitions
        ):
            jobs.append(partial(self._retain, report))
        elif with_partitions and options.partition_lifetime_ms is not None:
            self._next_look_at_partitions = store.runtime.monotonic() + options.partition_check_ms / 1000
        if is_expiry_due and (
            survivor := self._expiry.next_survivor(self._expiry.wanted_survivor(head, None))
        ):
            jobs.append(partial(self._expire, survivor, report))
        if store.storage.remote and not jobs:
            self._next_look_at_pins = (
                store.runtime.monotonic() + _HELD_BACK_SECONDS
            )  # each look costs requests
        return jobs

    def _plan(self, *, full: bool, head: Snapshot | None = None) -> Sequence[Any]:
        live = self.store.latest_files() if head is None else self.store.files_from(head)
        if self._planned_for is not self.store.definition:  # a column may have been widened
            self._planned_for, self._unreadable = self.store.definition, {}
        if plans := self._merger.plan(live, full=full, left_alone=self._unreadable):
            self.store.require_offsets(self.store.latest()[1])
        return plans

    def _merge(self, plans: Sequence[Any], report: MaintenanceReport) -> bool:
        with suppress(MergeConflictError):  # someone else did the work, and the next plan will show it
            results, files = self._rewrite_some(plans)
            if results:
                self._merger.commit(results)
                report.merged_files += files
        return True

    def _rewrite_some(self, plans: Sequence[Any]) -> tuple[list[Any], int]:
        """One step's worth, the most crowded first, and how many files that merges."""
        chosen, size_bytes, files = [], 0, 0
        for plan in sorted(plans, key=lambda plan: -len(self._merger.inputs(plan))):
            if size_bytes < _STEP_BYTES and files < _STEP_FILES:
                chosen.append(plan)
                size_bytes += sum(file.size_bytes for file in self._merger.inputs(plan))
                files += len(self._merger.inputs(plan))
        results: dict[int, Any] = {}

        def rewrite(index: int) -> None:
            if result := self._rewrite(chosen[index]):
                results[index] = result
            if sum(file.size_bytes for file in self._merger.inputs(chosen[index])) > _RELEASE_ABOVE_BYTES:
                pa.default_memory_pool().release_unused()  # Arrow would keep it for this thread

        # Small files are mostly work for Python, so more threads would only take the GIL from the writers.
        width = CPU_WIDTH if size_bytes > files * _THREADS_ABOVE_FILE_BYTES else 1
        try:
            self.store.runtime.map(rewrite, range(len(chosen)), width)
        except BaseException:
            self._merger.discard(list(results.values()))
            raise
        done = sorted(results)
        return [results[index] for index in done], sum(
            len(self._merger.inputs(chosen[index])) for index in done
        )

    def _rewrite(self, plan: Any) -> Any:
        """None if a file cannot be read or merged. Later plans go around it, so that small files do not pile up."""
        try:
            return self._merger.rewrite(plan, self._lease.renew)
        except AggregateError as error:
            self._unreadable.update(dict.fromkeys((file.name for file in self._merger.inputs(plan)), error))
            _logger.warning("Merging in %s goes on without some files: %s", self.store.name, error)
            return None
        except (CorruptFileError, MissingFileError) as error:
            name = next(
                (file.name for file in self._merger.inputs(plan) if error.path.endswith(file.name)), None
            )
            if name is None:
                raise
            self._unreadable[name] = error
            _logger.warning("Merging in %s goes on without one file: %s", self.store.name, error)
            return None

    def _retain(self, report: MaintenanceReport) -> bool:
        with self.store.storage.freeing_space():
            rows = apply_retention(self.store)
        report.removed_rows += rows
        return rows > 0

    def _expire(self, survivor: int, report: MaintenanceReport) -> bool:
        with self.store.storage.freeing_space():
            self._tags.create_due()
            delete_outlived_tags(self.store)
            count = self._expiry.expire_to(survivor)
        if count >= self.store.definition.options.expire_limit:
            self._pacing.allow_another()
        report.expired_snapshots += count
        return count > 0

    def _sweep(self, report: MaintenanceReport) -> bool:
        age_ms, now_ms = self.store.definition.options.orphan_age_ms, self.store.runtime.now_ms()
        if abs(now_ms - self._lease.swept_ms) >= age_ms:  # taking the lease told us of others' sweeps
            self._lease.swept_ms = now_ms
            report.removed_orphans += sweep_orphans(self.store, age_ms)
        return False

    def _watermark_can_advance(self, head: Snapshot) -> bool:
        if head.watermark is None:
            return False
        idle_ms, now_ms = self.store.definition.options.watermark_idle_ms, self.store.runtime.now_ms()
        with suppress(MissingFileError):  # it has expired, so a later commit has had its turn
            return table_watermark(self.store.state(head), head.watermark, now_ms, idle_ms) != head.watermark
        return False


def _raise(error: QueueTablesError) -> None:
    raise error


def _run_all(jobs: Iterable[Job]) -> bool:
    """One failing job does not keep the others from running."""
    did_something, errors = False, []
    for job in jobs:
        try:
            did_something |= bool(job())
        except QueueTablesError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return did_something
