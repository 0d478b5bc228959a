"""Making one call for all who need its result at the same time, and many calls a few at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import partial
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE = 8


async def side_by_side(call: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
    """The result for each item, with a few calls at a time. A failure cancels the others."""
    if len(items) < 2:  # the usual case, which a task would delay
        return [await call(item) for item in items]
    results: dict[int, R] = {}
    waiting = enumerate(items)

    async def work() -> None:
        for index, item in waiting:
            results[index] = await call(item)

    workers = [asyncio.create_task(work()) for _ in items[:_AT_ONCE]]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [results[index] for index in range(len(items))]


class SharedCalls(Generic[T]):
    """The calls under way, by key. Callers with the same key share one, which none of them can cancel."""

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
