"""The user's functions that hear of buckets gained and given up."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from consumers._failures import outcome_of
from queue_tables import InvalidArgumentError

Hook = Callable[[frozenset[int]], Any]

_enclosing_call: ContextVar[object] = ContextVar("enclosing_call")


class HookCaller:
    """The caller of a consumer's `on_assign` and `on_revoke`. It makes no call for an empty set of buckets."""

    def __init__(
        self, on_assign: Hook | None, on_revoke: Hook | None, before_call: Callable[[], None]
    ) -> None:
        for name, hook in (("on_assign", on_assign), ("on_revoke", on_revoke)):
            if hook is not None and not callable(hook):
                raise InvalidArgumentError(
                    f"`{name}` must be a function of a set of buckets, not {hook!r:.80}."
                )
        self._on_assign, self._on_revoke, self._before_call = on_assign, on_revoke, before_call
        self.has_on_assign = on_assign is not None
        self._running: object = None

    @property
    def is_calling_task(self) -> bool:
        """Whether a hook is running, and the current task is that hook's or one that it started."""
        return self._running is not None and _enclosing_call.get(None) is self._running

    async def assign(self, buckets: frozenset[int]) -> None:
        await self._call(self._on_assign, buckets)

    async def revoke(self, buckets: frozenset[int]) -> None:
        await self._call(self._on_revoke, buckets)

    async def _call(self, hook: Hook | None, buckets: frozenset[int]) -> None:
        if hook is None or not buckets:
            return
        self._before_call()
        self._running = object()
        _enclosing_call.set(self._running)
        try:
            await outcome_of(hook(buckets))
        finally:
            self._running = None
