"""Waiting on the event loop for a store that may never answer."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from queue_tables import QueueTablesError

T = TypeVar("T")

# Work that gives up by itself at the deadline knows the cause, so it gets a moment to report it.
_GRACE_SECONDS = 0.5


async def result_within(work: Future[T], seconds: float, give_up: Callable[[], QueueTablesError]) -> T:
    try:
        async with asyncio.timeout(seconds + _GRACE_SECONDS):
            return await asyncio.wrap_future(work)
    except TimeoutError:
        if work.done() and not work.cancelled():  # its own error, or in time while the event loop was blocked
            return work.result()
        raise give_up() from None
