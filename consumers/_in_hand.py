"""Which task has which records in hand: handed out to it, and not yet done.

Invariant: a task's records stay here, where no commit passes them, until that task reads again, commits, closes the
consumer or ends, without an error.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar, cast

from queue_tables.engine import BucketId

P = ParamSpec("P")
T = TypeVar("T")
Task = asyncio.Task[Any]
Starts = dict[BucketId, int]  # the first offset in hand, for each bucket

_callers: dict[Task, Task] = {}  # by the task that runs their call

_logger = logging.getLogger("queue_tables")


def for_caller(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Make an async method act for the task that calls it, even if another task runs it.

    `shield`, `gather` and Python 3.11's `wait_for` run it in a task that ends as soon as it has the records.
    """

    @wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        coroutine: Any = run_for(calling_task(), partial(method, *args, **kwargs))
        coroutine.__qualname__ = method.__qualname__  # for Python's warning, if it is never awaited
        return cast(Coroutine[Any, Any, T], coroutine)

    return call


async def run_for(caller: Task | None, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Await `function()`, with `caller` as its `acting_task`."""
    runner = cast(Task, asyncio.current_task())
    if caller is None or caller is runner or caller.get_loop() is not runner.get_loop():
        return await function()
    _callers[runner] = caller
    try:
        return await function()
    finally:
        del _callers[runner]


def calling_task() -> Task | None:
    """None outside a task, as in a thread that passes a call to `run_coroutine_threadsafe`."""
    try:
        return asyncio.current_task()
    except RuntimeError:  # no event loop runs in this thread
        return None


def acting_task() -> Task:
    """The task that the running code reads or commits for."""
    runner = cast(Task, asyncio.current_task())
    caller = _callers.get(runner, runner)
    return runner if caller.done() else caller


class InHand:
    """The records that were handed out and are not done. `on_task_end` is called when a task that has some ends."""

    def __init__(self, table_name: str, on_task_end: Callable[[Task], None]) -> None:
        self._table_name, self._on_task_end = table_name, on_task_end
        self.by_task: dict[Task, Starts] = {}
        # Of tasks that ended with a result. That may be the records, for the task that awaits it.
        self._returned: Starts = {}
        self._abandoned: Starts = {}  # of tasks that failed or were cancelled

    def watch(self, task: Task) -> Starts:
        """Follow a task until it ends. Returns what it has in hand, for the caller to add to."""
        if task not in self.by_task:
            self.by_task[task] = {}
            task.add_done_callback(self._on_task_end)
        return self.by_task[task]

    def starts(self) -> Starts:
        lowest: Starts = {}
        for starts in self._all():
            _lower(lowest, starts)
        return lowest

    def busy_buckets(self) -> set[int]:
        """Those with records that someone may be working on. Nobody works on a failed task's."""
        return {key.bucket for starts in (*self.by_task.values(), self._returned) for key in starts}

    def finish(self, task: Task) -> None:
        """Mark a task's records as done. Its entry stays until it ends, as it will probably read again."""
        if starts := self.by_task.get(task):
            starts.clear()

    def finish_returned(self) -> bool:
        """Mark as done the records of tasks that ended with a result. False if there were none."""
        returned, self._returned = self._returned, {}
        return bool(returned)

    def forget(self, is_affected: Callable[[BucketId], bool]) -> None:
        for starts in self._all():
            for key in list(filter(is_affected, starts)):
                del starts[key]

    def ended_tasks(self) -> list[Task]:
        """Those whose `on_task_end` is still to come."""
        return [task for task in self.by_task if task.done()]

    def remove(self, task: Task) -> None:
        """Forget a task that has ended. Its records are done only if it returned None."""
        if not (starts := self.by_task.pop(task, None)):
            return
        if task.cancelled() or task.exception() is not None:
            self._abandon(task, starts)
        elif task.result() is not None:
            _lower(self._returned, starts)

    def close(self) -> None:
        """Stop watching the tasks, which would keep the consumer alive for as long as they live."""
        for task in self.by_task:
            task.remove_done_callback(self._on_task_end)

    def _abandon(self, task: Task, starts: Starts) -> None:
        error = None if task.cancelled() else task.exception()
        # Once asked for its error, a task no longer logs it as never retrieved, so we do.
        if error is not None or not starts.keys() <= self._abandoned.keys():
            _logger.warning(
                "Task %r %s with records of %s in hand. The position in buckets %s waits for them, so the "
                "next consumer gets them again. To skip a record, catch the error in the task that reads.",
                task.get_name(),
                "was cancelled" if error is None else "failed",
                self._table_name,
                sorted({key.bucket for key in starts}),
                exc_info=error,
            )
        _lower(self._abandoned, starts)

    def _all(self) -> tuple[Starts, ...]:
        return (*self.by_task.values(), self._returned, self._abandoned)


def _lower(lowest: Starts, starts: Starts) -> None:
    for key, offset in starts.items():
        lowest[key] = min(offset, lowest.get(key, offset))
