"""The clock, randomness and threads, behind one object so that a test can replay a run from a seed."""

import os
import queue
import random
import threading
import time
from bisect import insort
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import TypeVar

from queue_tables.errors import StorageError
from queue_tables.forks import after_fork

T = TypeVar("T")
R = TypeVar("R")

DEFAULT_TIMEOUT_SECONDS = 30.0
KAFKA_TRANSACTION_SECONDS = 60.0  # the default of `transaction.timeout.ms` in Kafka's clients
_CORES = os.cpu_count() or 1
CPU_WIDTH = min(_CORES, 8)
_IO_WIDTH = 16

_Inbox = queue.SimpleQueue[Callable[[], None]]
_fills_cores = ContextVar("fills_cores", default=False)


def has_spare_cores() -> bool:
    """False within a `map` that has a thread for each core, where further threads cost more than they gain."""
    return not _fills_cores.get()


class ThreadStartError(StorageError):
    """The system refused another thread, so the work was not begun. Like a busy store, that usually passes."""


def start_thread(name: str, function: Callable[[], object]) -> threading.Thread:
    """Run a function in a daemon thread of its own. Raises ThreadStartError."""
    thread = threading.Thread(target=function, name=f"queue_tables {name}", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise ThreadStartError(
            f"Cannot start a thread ({error}). Try again, or raise the limit on processes and threads."
        ) from error
    return thread


class WorkerThreads:
    """A pool of daemon threads that grows on demand.

    A fixed pool would let one hung store starve every other table, and would keep the process from exiting. A job
    goes to the oldest idle thread, because allocators keep memory for each thread that has done large work.
    """

    def __init__(self, idle_seconds: float = 10.0) -> None:
        self._idle_seconds = idle_seconds  # after which a thread ends
        self._forget()
        after_fork(self._forget)

    @property
    def idle_count(self) -> int:
        return len(self._idle)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[tuple[int, _Inbox]] = []  # by age
        self._ages = count()

    def run(self, job: Callable[[], None]) -> None:
        with self._lock:
            if self._idle:
                self._idle.pop(0)[1].put(job)
                return
        inbox = _Inbox()
        inbox.put(job)
        start_thread("worker", partial(self._work, next(self._ages), inbox))

    def _work(self, age: int, inbox: _Inbox) -> None:
        while True:
            with suppress(queue.Empty):
                inbox.get(timeout=self._idle_seconds)()
                with self._lock:
                    insort(self._idle, (age, inbox))
                continue
            with self._lock:
                if inbox.empty():
                    self._idle.remove((age, inbox))
                    return


worker_threads = WorkerThreads()


class Runtime:
    """The real clock, randomness and threads."""

    def now_ms(self) -> int:
        """Wall-clock time. It decides when things are due, never whether they are safe."""
        return time.time_ns() // 1_000_000

    monotonic = staticmethod(time.monotonic)  # with no call in between, as each record reads it

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def random_bytes(self, count: int) -> bytes:
        return os.urandom(count)

    def jitter(self, seconds: float) -> float:
        return seconds * random.uniform(0.5, 1.0)

    def token(self) -> str:
        return self.random_bytes(8).hex()

    def submit(self, function: Callable[[], R]) -> Future[R]:
        """Run a function in another thread. Raises ThreadStartError."""
        future: Future[R] = Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:  # noqa: BLE001 - handed to whoever waits
                    future.set_exception(error)

        worker_threads.run(job)
        return future

    def map(self, function: Callable[[T], R], items: Sequence[T], width: int = _IO_WIDTH) -> list[R]:
        """Apply a function to the items side by side. No call is still running when this returns."""
        if len(items) < 2 or width < 2:
            return [function(item) for item in items]
        results: dict[int, R] = {}
        errors: list[BaseException] = []
        waiting = enumerate(items)
        finished: queue.SimpleQueue[None] = queue.SimpleQueue()
        workers = min(width, len(items))

        def work() -> None:
            before = _fills_cores.set(workers >= _CORES or _fills_cores.get())
            try:
                for index, item in waiting:
                    if not errors:
                        results[index] = function(item)
            except BaseException as error:  # noqa: BLE001 - raised again below
                errors.append(error)
            _fills_cores.reset(before)
            finished.put(None)

        started = 1
        with suppress(ThreadStartError):  # those that did start do it all
            while started < workers:
                worker_threads.run(work)
                started += 1
        work()
        for _ in range(started):
            finished.get()
        if errors:
            raise errors[0]
        return [results[index] for index in range(len(items))]


class Deadline:
    """A time limit for a call and all its retries."""

    def __init__(self, runtime: Runtime, seconds: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        self.seconds = seconds
        self.extra_seconds = 0.0  # granted by `outlast_kafka_transaction`
        self._runtime = runtime
        self._ends = runtime.monotonic() + seconds
        self._pause = 0.002

    @property
    def remaining(self) -> float:
        return max(0.0, self._ends - self._runtime.monotonic())

    def outlast_kafka_transaction(self) -> None:
        """Add, once, the time in which a crashed producer's transaction times out. A short limit stays as it is."""
        if self.seconds >= DEFAULT_TIMEOUT_SECONDS and not self.extra_seconds:
            self.extra_seconds = KAFKA_TRANSACTION_SECONDS
            self._ends += self.extra_seconds

    def back_off(self) -> None:
        """Wait before a retry, longer each time."""
        self._runtime.sleep(min(self._runtime.jitter(self._pause), self.remaining))
        self._pause = min(2 * self._pause, 0.5)

    def retrying(self, work: Callable[[], T]) -> T:
        """The result of `work`, which is tried again after each passing fault of the store, while time remains."""
        while True:
            try:
                return work()
            except StorageError as error:
                if not (error.retriable and self.remaining):
                    raise
                self.back_off()
