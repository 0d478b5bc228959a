"""Telling a consumer without a consumer ID of the buckets that a rescale adds.

Invariant: a bucket stays paused until `on_assign` has heard of it. The tail counts it as its own from the
rescale on, so no watermark passes its rows meanwhile.
"""

import asyncio
from collections.abc import Callable

from consumers._delivery import Delivery
from consumers._failures import failure_of
from consumers._hooks import HookCaller
from queue_tables.engine import MAX_BUCKETS

_LOOK_SECONDS = 0.25  # the fetcher is silent about paused buckets


class NewBuckets:
    """While `needs_attention` is set no record may be handed out; `on_change` tells when that has passed."""

    def __init__(self, delivery: Delivery, hooks: HookCaller, on_change: Callable[[], None]) -> None:
        self._delivery, self._hooks, self._on_change = delivery, hooks, on_change
        self.announced = delivery.tail.buckets
        self.needs_attention = False
        self._hook_error: Exception | None = None
        self._is_closing = False
        self._task: asyncio.Task[None] | None = None
        self._hold_the_rest()

    def is_ready(self) -> bool:
        return not self.needs_attention

    def start(self) -> None:
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(lambda _: self._on_change())

    def before_handing_out(self) -> None:
        if not self._is_closing and (error := failure_of(self._task)):
            raise error
        self.raise_hook_error()

    def raise_hook_error(self) -> None:
        if error := self._hook_error:
            self._hook_error = None
            raise error

    async def close(self, *, interrupt_hook: bool) -> None:
        self._is_closing = True
        if self._task is not None:
            if interrupt_hook or not self.needs_attention:
                self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    async def _run(self) -> None:
        while not self._is_closing:
            if new := self._delivery.tail.buckets - self.announced:
                await self._announce(new)
            else:
                await asyncio.sleep(_LOOK_SECONDS)

    async def _announce(self, buckets: frozenset[int]) -> None:
        self.announced, self.needs_attention = self.announced | buckets, True
        try:
            await self._hooks.assign(buckets)
        except Exception as error:  # noqa: BLE001 - from a user's hook; raised when they next ask for records
            self._hook_error = self._hook_error or error
        self._hold_the_rest()
        self.needs_attention = False
        self._on_change()

    def _hold_the_rest(self) -> None:
        self._delivery.hold(leaving=range(len(self.announced), MAX_BUCKETS))
