"""Virtual time, and threads that pass a baton.

Invariant: exactly one thread runs, and which one follows from the seed alone. A thread gives up the baton only
in `wait`, and the one that is due first takes it.
"""

import heapq
import itertools
import random
import threading
from collections import Counter

from queue_tables.runtime import Runtime, ThreadStartError

EPOCH_MS = 1_800_000_000_000


class Killed(BaseException):
    """Unwinds a process that has died. Nothing that it does on the way out reaches storage."""


class Scheduler:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.clock_error_seconds = 0  # of the machine that all processes run on
        self.trace = []
        self.events = Counter()
        self.failure = None
        self.is_halted = False
        self._due = []  # by time: a thread's baton to release, or a function to call
        self._order = itertools.count()
        self._baton = _held_lock()
        self._threads = []
        self._running = 0

    @property
    def wall_ms(self):
        return EPOCH_MS + int(1000 * (self.now + self.clock_error_seconds))

    def record(self, *what):
        if not self.is_halted:
            self.trace.append((self.now, *what))

    def note(self, event, *details):
        """Count something that makes a run worth having."""
        self.events[event] += 1
        self.record("*", event, *details)

    def fail(self, error):
        self.failure = self.failure or error
        self.is_halted = True

    def spawn(self, function):
        baton = _held_lock()

        def run():
            baton.acquire()
            try:
                function()
            except Exception as error:  # noqa: BLE001 - reported as the run's failure
                self.fail(error)
            finally:
                self._running -= 1
                self._next_baton().release()

        self._running += 1
        self._push(0, baton)
        self._threads.append(threading.Thread(target=run, daemon=True))
        self._threads[-1].start()

    def call_later(self, seconds, function):
        self._push(seconds, function)

    def wait(self, seconds):
        mine = self._baton
        self._push(seconds, mine)
        if (baton := self._next_baton()) is not mine:
            baton.release()
            mine.acquire()

    def halt(self):
        """Kill every process, and return once their threads have ended."""
        self.is_halted = True
        while self._running:
            self.wait(60)
        for thread in self._threads:
            thread.join()

    def _push(self, seconds, item):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), item))

    def _next_baton(self):
        while True:
            time, _, item = heapq.heappop(self._due)
            self.now = max(self.now, time)
            if not callable(item):
                self._baton = item
                return item
            item()


class Process(Runtime):
    """One life of a program. The engine sees it as its clock, randomness and threads."""

    def __init__(self, scheduler, name, skew_seconds=0.0):
        self.name, self.is_dead = name, False
        self.hesitates = False  # often stalls just before it publishes something
        self.random = random.Random(scheduler.random.getrandbits(64))
        self._scheduler, self._skew_seconds = scheduler, skew_seconds

    def now_ms(self):
        return self._scheduler.wall_ms + int(1000 * self._skew_seconds)

    def monotonic(self):
        return 1000 + self._scheduler.now + self._skew_seconds

    def sleep(self, seconds):
        self.require_life()
        self._scheduler.wait(seconds)
        self.require_life()

    def require_life(self):
        if self.is_dead or self._scheduler.is_halted:
            raise Killed

    def random_bytes(self, count):
        return self.random.randbytes(count)

    def jitter(self, seconds):
        return seconds * self.random.uniform(0.5, 1.0)

    def submit(self, function):
        raise ThreadStartError("A simulated process has one thread.")

    def map(self, function, items, width=2):
        """One call after another, in any order, as threads would finish them."""
        order = list(range(len(items)))
        if width > 1:
            self.random.shuffle(order)
        results = {index: function(items[index]) for index in order}
        return [results[index] for index in range(len(items))]


def _held_lock():
    lock = threading.Lock()
    lock.acquire()
    return lock
