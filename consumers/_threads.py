"""Crossing between the event loop and the threads that do a consumer's I/O."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from queue_tables import DeadlineExceededError, QueueTablesError
from queue_tables.engine import DEFAULT_TIMEOUT_SECONDS, Deadline, TableStore, ThreadStartError

T = TypeVar("T")

_THREAD_END_SECONDS = 2.0
_THREAD_RETRY_SECONDS = 0.05


async def in_thread(
    store: TableStore,
    function: Callable[[], T],
    timeout: float | None,
    on_timeout: Callable[[], QueueTablesError] | None = None,
) -> T:
    work = await _submitted(store, function, DEFAULT_TIMEOUT_SECONDS if timeout is None else timeout)
    try:
        async with asyncio.timeout(timeout) as limit:
            return await asyncio.wrap_future(work)
    except TimeoutError:
        if not limit.expired():
            raise
        if work.done() and not work.cancelled():  # in time, but the event loop was blocked
            return work.result()
        problem = (
            f"The store of {store.name} did not answer within {timeout:g} s. Try again, or raise `timeout`."
        )
        raise (on_timeout() if on_timeout else DeadlineExceededError(problem)) from None


async def _submitted(store: TableStore, function: Callable[[], T], seconds: float) -> Future[T]:
    """Waits that long for a thread, if they are short."""
    deadline = Deadline(store.runtime, seconds)
    while True:
        try:
            return store.runtime.submit(function)
        except ThreadStartError:
            if not deadline.remaining:
                raise
            await asyncio.sleep(_THREAD_RETRY_SECONDS)


def as_exception(error: BaseException) -> Exception:
    """What ended a thread or task of ours, in a form that can be raised to the user, who must hear of it."""
    if isinstance(error, Exception):
        return error
    failure = RuntimeError(f"The consumer's background work ended with {error!r}. Open a new consumer.")
    failure.__cause__ = error
    return failure


def failure_of(task: asyncio.Task[None] | None) -> Exception | None:
    """Why a task that should run until closing has ended, if it has."""
    if task is None or not task.done():
        return None
    error = asyncio.CancelledError() if task.cancelled() else task.exception()
    return None if error is None else as_exception(error)


async def ended(store: TableStore, thread: threading.Thread) -> None:
    """Wait for a thread that was told to end, unless its store hangs.

    A process that exits while a thread is inside Arrow can abort.
    """
    if thread.is_alive():
        await in_thread(store, partial(thread.join, _THREAD_END_SECONDS), timeout=None)


async def call_user(store: TableStore, function: Callable[[Any], Any], argument: Any) -> Any:
    """A plain function runs in a thread, so that it may block."""
    if inspect.iscoroutinefunction(function):
        return await outcome_of(function(argument))
    return await outcome_of(await in_thread(store, partial(_called, function, argument), timeout=None))


async def outcome_of(result: Any) -> Any:
    """What a user's function returned, awaited if need be.

    A function that awaits a cancelled task has failed. Left as a cancellation, that would end our task in silence.
    """
    try:
        return await result if inspect.isawaitable(result) else result
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) is None or task.cancelling():
            raise
        raise RuntimeError("The function awaited something that was cancelled.") from error


def _called(function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return function(argument)
    except StopIteration as error:  # an asyncio future refuses it, and would never be done
        raise RuntimeError("The function raised StopIteration.") from error


def notifier(callback: Callable[[], object]) -> Callable[[], None]:
    """A function that any thread can call to have `callback` run on the current event loop."""
    loop = asyncio.get_running_loop()

    def notify() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(callback)

    return notify
