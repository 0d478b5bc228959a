"""The maintenance that follows a write. A large compaction can go on in a thread, after the write has returned.

Invariant: compaction keeps up with the writes. Python waits for the thread before it exits, and a write that finds
twice the usual number of new runs in a bucket, as after a process was killed, compacts before it returns.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

from queue_tables.core.metadata.table_store import TableStore
from queue_tables.forks import import_lock
from queue_tables.maintenance.prepared import settle_if_seen

LARGE_COMPACTION_BYTES = 32 * 2**20  # a smaller one is over in about a tenth of a second
_STEPS = 4

PlanTest = Callable[[Sequence[Any]], bool]


class _Compaction(threading.Thread):
    """A thread that compacts a table. Python's own list of threads is the only record, as a fork empties that."""

    def __init__(self, store: TableStore, compact: Callable[[], None]) -> None:
        super().__init__(target=compact, name=f"queue_tables compaction of {store.name}", daemon=False)
        self.table_identity = store.schemas.identity


def wait_for_compaction(store: TableStore) -> None:
    """Wait for what this process's writes, through any handle, have left to a thread."""
    for thread in _threads(store):
        thread.join()


def _threads(store: TableStore) -> list[_Compaction]:
    running = (one for one in threading.enumerate() if isinstance(one, _Compaction) and one.is_alive())
    return [one for one in running if one.table_identity == store.schemas.identity]


class AfterWrite(NamedTuple):
    """The steps after one write. `step` leaves out the merges whose plans pass the test that it is given."""

    store: TableStore
    step: Callable[[PlanTest | None], bool]
    do_chores: Callable[[], object]
    on_failure: Callable[[Exception], None]

    def run(self, *, is_last: bool = False, returns_early: bool = False) -> None:
        store = self.store
        try:
            if is_last:
                settle_if_seen(store, drops=True)
                store.kind.join_indexes(0)
            returns_early = returns_early and self._may_put_off()
            if store.definition.options.write_only or (returns_early and self._is_left_to_thread()):
                self.do_chores()
            elif returns_early:
                self._take_quick_steps()
            else:
                self._take_steps(None)
        except Exception as error:  # noqa: BLE001 - raised, it would make a stored write look failed
            if not store.schemas.is_dropped:
                self.on_failure(error)

    def _take_steps(self, puts_off: PlanTest | None) -> None:
        for _ in range(_STEPS):
            if not self.step(puts_off):
                break

    def _take_quick_steps(self) -> None:
        is_put_off = False

        def puts_off(plans: Sequence[Any]) -> bool:
            nonlocal is_put_off
            size_bytes = sum(file.size_bytes for plan in plans for file in plan.files)
            return (is_put_off := size_bytes >= LARGE_COMPACTION_BYTES and not self._is_behind())

        try:
            self._take_steps(puts_off)
        finally:  # another job's failure must not hold up compaction
            if is_put_off:
                self._start_thread()

    def _start_thread(self) -> None:
        if threading.main_thread().is_alive():  # or Python may be past waiting for threads
            # Arrow may load pandas in the thread. That needs this module, which cannot be loaded during the exit.
            with import_lock:
                import_module("concurrent.futures.thread")
            with suppress(RuntimeError):  # the system refuses another thread
                _Compaction(self.store, self.run).start()
                return
        self.run()

    def _may_put_off(self) -> bool:
        """Not where the options ask for full compactions, as readers count on those."""
        options = self.store.definition.options
        asks_for_full = options.full_compaction_writes or options.changelog_producer == "full-compaction"
        return self.store.definition.is_keyed and not asks_for_full

    def _is_left_to_thread(self) -> bool:
        """Whether an earlier write's thread, from any handle, is at work. If this write needs a step, it waits."""
        options = self.store.definition.options
        for thread in _threads(self.store):
            if not (options.publishes_iceberg or options.tag_clock != "none" or self._is_behind()):
                return True
            thread.join()
        return False

    def _is_behind(self) -> bool:
        most = 2 * self.store.definition.options.compaction_runs
        return any(
            len({file.level or file.name for file in files if not file.source}) >= most
            for files in self.store.latest_files().by_bucket.values()
        )
