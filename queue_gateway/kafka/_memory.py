"""The memory that all connections together may hold. Whoever finds no room waits, and nobody is refused.

Invariant: waiting never goes round in a circle. A frame may wait for room for its rows; rows are given back by
their commit and a response by its client, and neither waits for anything here while it holds room.
"""

import asyncio
from collections import deque
from typing import NamedTuple

FRAMES_BYTES = 128 * 2**20
ROWS_BYTES = 256 * 2**20
RESPONSES_BYTES = 128 * 2**20


class _Waiter(NamedTuple):
    """A request for room, which is granted in its turn."""

    share: "MemoryShare"
    size_bytes: int
    granted: asyncio.Future[None]


class Pool:
    """A budget of bytes. It is first come, first served, so that small requests cannot starve a large one."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes, self.held_bytes = size_bytes, 0
        self.waiters: deque[_Waiter] = deque()
        self.waits = 0

    def has_room(self, more_bytes: int) -> bool:
        """Whether so many more bytes fit. An empty pool takes any size."""
        return not self.held_bytes or self.held_bytes + more_bytes <= self.size_bytes

    def serve_waiters(self) -> None:
        while self.waiters and (self.waiters[0].granted.done() or self.has_room(self.waiters[0].size_bytes)):
            share, size_bytes, granted = self.waiters.popleft()
            if not granted.done():
                share.size_bytes, self.held_bytes = size_bytes, self.held_bytes + size_bytes
                granted.set_result(None)


class MemoryShare:
    """What one holder has of a pool. It must be released however its work ends, also after a cancelled `take`."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self.size_bytes = pool, 0

    async def take(self, size_bytes: int) -> None:
        """Give up what is held, then wait for room for this size."""
        self.release()
        if self.try_to_hold(size_bytes):
            return
        waiter = _Waiter(self, size_bytes, asyncio.get_running_loop().create_future())
        self._pool.waiters.append(waiter)
        self._pool.waits += 1
        try:
            await waiter.granted
        except asyncio.CancelledError:
            if waiter in self._pool.waiters:
                self._pool.waiters.remove(waiter)
                self._pool.serve_waiters()
            raise

    def try_to_hold(self, size_bytes: int) -> bool:
        """Grow to at least this size, if that needs no waiting."""
        if (more_bytes := size_bytes - self.size_bytes) > 0:
            if self._pool.waiters or not self._pool.has_room(more_bytes):
                return False
            self.resize(size_bytes)
        return True

    def resize(self, size_bytes: int) -> None:
        """Count what is in memory already, whether or not there is room for it."""
        self._pool.held_bytes += size_bytes - self.size_bytes
        self.size_bytes = size_bytes
        if self._pool.waiters:
            self._pool.serve_waiters()

    def release(self) -> None:
        if self.size_bytes:
            self.resize(0)


class Memory:
    """A server's three pools: for requests, for their rows, and for responses."""

    def __init__(self) -> None:
        self.frames, self.rows, self.responses = Pool(FRAMES_BYTES), Pool(ROWS_BYTES), Pool(RESPONSES_BYTES)

    @property
    def waits(self) -> int:
        """How often anybody has had to wait. A fetch waits only briefly, so `has_waiters` can miss it."""
        return self.frames.waits + self.rows.waits + self.responses.waits

    @property
    def has_waiters(self) -> bool:
        return bool(self.frames.waiters or self.rows.waiters or self.responses.waiters)
