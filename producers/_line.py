"""The line in which a producer's calls wait for room, and for each other.

Invariant: calls that wait go on in the order in which they began, and no other task's call passes them. A task
whose wait has just ended may send a little more first. Otherwise two tasks would take turns at every record.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from producers._outbox import Outbox
from queue_tables import ClosedError

_TURN_BYTES = 192 * 2**10  # after which a task that never waits lets others run


class Line:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self.is_open = False
        self.lock = asyncio.Lock()  # which is fair
        self._waiting = 0
        self._turn_of: object = None  # a task
        self._turn_bytes = 0

    @property
    def allowance(self) -> int:
        """How many bytes anyone may send from now on without joining the line."""
        return 0 if self._waiting else min(self._room_bytes, _TURN_BYTES)

    def lets_pass(self, size_bytes: int) -> bool:
        """Whether this task may send so much ahead of those who wait. That uses its turn up."""
        if self._turn_of is not asyncio.current_task():
            return False
        self._turn_bytes -= size_bytes
        return self._turn_bytes >= 0 and size_bytes <= self._room_bytes

    @asynccontextmanager
    async def joined(self, *, is_busy: bool = False) -> AsyncIterator[None]:
        """What is put in the outbox right after the block keeps its place. A busy task lets commits run."""
        if not self.is_open:
            self._outbox.require_own()
            raise ClosedError("The producer is not open. Use it inside `async with`.")
        has_kept_others_waiting = is_busy and (not self._waiting or self._turn_of is asyncio.current_task())
        self._waiting += 1
        if self._outbox.open_parcel is not None:
            self._outbox.open_parcel.max_bytes = 0
        try:
            async with self.lock:
                self._turn_of = None
                if has_kept_others_waiting:
                    await self._outbox.let_commits_run()
                yield
                if self._waiting > 1:
                    self._turn_of, self._turn_bytes = asyncio.current_task(), _TURN_BYTES
        finally:
            self._waiting -= 1

    @property
    def _room_bytes(self) -> int:
        return self._outbox.room_bytes if self.is_open and not self._outbox.failure else 0
