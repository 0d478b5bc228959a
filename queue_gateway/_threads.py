"""Keeping storage off the event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Any, Generic, TypeVar

from producers._threads import result_within
from queue_tables import DeadlineExceededError
from queue_tables.engine import DEFAULT_TIMEOUT_SECONDS, Runtime

T = TypeVar("T")

_runtime = Runtime()


async def off_loop(function: Callable[..., T], *arguments: Any) -> T:
    def give_up() -> DeadlineExceededError:
        return DeadlineExceededError(
            f"The warehouse did not answer in {DEFAULT_TIMEOUT_SECONDS:g} s. Try again."
        )

    return await result_within(
        _runtime.submit(partial(function, *arguments)), DEFAULT_TIMEOUT_SECONDS, give_up
    )


class SharedCalls(Generic[T]):
    """Callers who ask for the same key at the same time share one call, which none of them can cancel."""

    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Future[T]] = {}

    async def result(self, key: Hashable, call: Callable[[], Awaitable[T]]) -> T:
        running = self._running.get(key)
        if running is None or running.done():
            running = self._running[key] = asyncio.ensure_future(call())
            running.add_done_callback(partial(self._forget, key))
        return await asyncio.shield(running)

    async def later_result(self, key: Hashable, call: Callable[[], Awaitable[T]]) -> T:
        """The result of a call that began after this one."""
        if running := self._running.get(key):
            await asyncio.wait([running])
        return await self.result(key, call)

    def _forget(self, key: Hashable, finished: asyncio.Future[T]) -> None:
        if self._running.get(key) is finished:
            del self._running[key]
        if not finished.cancelled():
            finished.exception()  # all its callers may have left
