"""Background work that holds a thread only while it runs, with one timer for the whole process.

Jobs that fall due together share a few threads. None waits for longer than its patience, so a store that hangs
holds up only its own jobs.
"""

import logging
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from heapq import heappop, heappush
from itertools import count
from time import monotonic

from queue_tables.forks import after_fork
from queue_tables.runtime import Runtime, ThreadStartError

_WIDTH = 2  # how many steps run before further jobs wait for their turn
_SLOW_STEP_SECONDS = 0.1  # after which a step no longer counts among those
_RETRY_SECONDS = 0.05
_LONG_PAUSE_SECONDS, _GRID_SECONDS = 2.0, 0.5  # long pauses end together, which saves waking up for each

_logger = logging.getLogger("queue_tables")


class RecurringJob:
    """A function that is called again and again in the pool's threads, one call at a time.

    `step` returns the seconds until its next call, which may be infinite, or None to end the job. A call that is
    due by the clock may wait `patience` seconds for its turn. In a forked child, the parent's jobs do nothing.
    """

    def __init__(
        self, runtime: Runtime, name: str, step: Callable[[], float | None], patience: float
    ) -> None:
        self.runtime, self.name, self.step, self.patience = runtime, f"queue_tables {name}", step, patience
        self.ended: Future[None] = Future()
        self.ended.set_running_or_notify_cancel()  # so that no waiter can cancel it

    def start(self, pause: float = 0.0) -> None:
        """Make the first call after a pause. Raises ThreadStartError."""
        _timer.add(self, pause)

    def wake(self, within: float = 0.0) -> None:
        """Have a call begin at once, or within some seconds. Any thread may ask, and it does not wait for it."""
        _timer.hasten(self, within)

    def wait(self, timeout: float) -> None:
        """Wait until the job has ended, or the time is up."""
        if _timer.has(self):
            wait([self.ended], min(timeout, threading.TIMEOUT_MAX))


class _Queue:
    """Jobs by time, each at most once."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int]] = []  # some of which have been removed
        self._jobs: dict[int, RecurringJob] = {}
        self._tickets: dict[RecurringJob, int] = {}
        self._count = count()

    @property
    def first_time(self) -> float:
        while self._heap and self._heap[0][1] not in self._jobs:
            heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def first(self, until: float = math.inf) -> RecurringJob | None:
        return self._jobs[self._heap[0][1]] if self.first_time <= until and self._heap else None

    def put(self, job: RecurringJob, time: float) -> None:
        self.remove(job)
        ticket = self._tickets[job] = next(self._count)
        self._jobs[ticket] = job
        heappush(self._heap, (time, ticket))

    def remove(self, job: RecurringJob) -> None:
        self._jobs.pop(self._tickets.pop(job, -1), None)


class _Timer:
    """The process's jobs. While there are any, one thread hands those that are due to others."""

    def __init__(self) -> None:
        self._forget()
        after_fork(self._forget)

    def _forget(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[RecurringJob, float] = {}  # when each job's next step is to begin
        self._resting, self._ready = _Queue(), _Queue()  # by that time, and by the end of their patience
        self._running: dict[RecurringJob, float] = {}  # since when
        self._looks_at: float | None = None  # None while it has no thread

    def has(self, job: RecurringJob) -> bool:
        return job in self._due

    def add(self, job: RecurringJob, pause: float) -> None:
        with self._changed:
            if self._looks_at is None:
                job.runtime.submit(self._keep_time)
                self._looks_at = -math.inf
            if pause > 0:
                self._rest(job, monotonic() + pause)
            else:
                self._start(job)

    def hasten(self, job: RecurringJob, within: float) -> None:
        with self._changed:
            due = monotonic() + within
            if job not in self._due or (within > 0 and due >= self._due[job]):
                return
            if job in self._running:
                self._due[job] = due
                return
            if within <= 0:
                with suppress(ThreadStartError):  # then the timer keeps trying
                    self._start(job)
                    return
            self._rest(job, due)

    def _rest(self, job: RecurringJob, due: float) -> None:
        self._due[job] = due
        self._ready.remove(job)
        if due < math.inf:
            self._resting.put(job, due)
        if self._looks_at is not None and due < self._looks_at:
            self._changed.notify()

    def _start(self, job: RecurringJob) -> None:
        job.runtime.submit(partial(self._work, job))
        self._note_running(job)

    def _note_running(self, job: RecurringJob) -> None:
        self._resting.remove(job)
        self._ready.remove(job)
        self._due[job], self._running[job] = math.inf, monotonic()

    def _keep_time(self) -> None:
        with self._changed:
            while self._due:
                try:
                    self._looks_at = self._hand_out()
                except (ThreadStartError, MemoryError):
                    self._looks_at = monotonic() + _RETRY_SECONDS
                self._changed.wait(min(self._looks_at - monotonic(), threading.TIMEOUT_MAX))
            self._looks_at = None

    def _hand_out(self) -> float:
        """Start what is due and need not wait. Returns when to look again."""
        now = monotonic()
        while job := self._resting.first(until=now):
            self._ready.put(job, self._due[job] + job.patience)
            self._resting.remove(job)
        room = _WIDTH - sum(now - since < _SLOW_STEP_SECONDS for since in self._running.values())
        while job := self._ready.first(until=math.inf if room > 0 else now):
            self._start(job)
            room -= 1
        next_turn = min(self._ready.first_time, now + _SLOW_STEP_SECONDS) if self._ready.first() else math.inf
        return min(self._resting.first_time, next_turn)

    def _work(self, job: RecurringJob | None) -> None:
        """Run a job's step, and then those that wait for their turn."""
        thread = threading.current_thread()
        name = thread.name
        while job is not None:
            thread.name = job.name
            try:
                pause = job.step()
            except BaseException:
                _logger.exception("The job %r has ended with an error.", job.name)
                pause = None
            thread.name = name
            following = self._after_step(job, pause)
            if pause is None:
                del job.step  # whose owner, and its table, can then be freed at once
                job.ended.set_result(None)
            job = following

    def _after_step(self, job: RecurringJob, pause: float | None) -> RecurringJob | None:
        """Returns the job that this thread runs next."""
        with self._changed:
            del self._running[job]
            now, following = monotonic(), self._ready.first()
            if pause is None:
                del self._due[job]
                if not self._due:
                    self._changed.notify()
            elif (due := min(self._due[job], _end_of(pause, now))) > now:
                self._rest(job, due)
            else:
                following = job
            if following is not None:
                self._note_running(following)
            return following


def _end_of(pause: float, now: float) -> float:
    end = now + pause
    return end - end % _GRID_SECONDS if _LONG_PAUSE_SECONDS <= pause < math.inf else end


_timer = _Timer()
