"""The user's functions that hear of buckets gained and given up."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from consumers._failures import outcome_of
from queue_tables import InvalidArgumentError

Hook = Callable[[frozenset[int]], Any]

_enclosing_call: ContextVar[object] = ContextVar("enclosing_call")


class Hooks(NamedTuple):
    on_assign: Hook | None
    on_revoke: Hook | None


class HookCaller:
    """Makes one call at a time, and none for no buckets."""

    def __init__(self, hooks: Hooks, before_call: Callable[[], None]) -> None:
        for name, hook in hooks._asdict().items():
            if hook is not None and not callable(hook):
                raise InvalidArgumentError(
                    f"`{name}` must be a function of a set of buckets, not {hook!r:.80}."
                )
        self._hooks, self._before_call = hooks, before_call
        self._running: object = None

    @property
    def is_calling_task(self) -> bool:
        """Whether a hook is running, and the current task is that hook's or one that it started."""
        return self._running is not None and _enclosing_call.get(None) is self._running

    async def assign(self, buckets: frozenset[int]) -> None:
        await self._call(self._hooks.on_assign, buckets)

    async def revoke(self, buckets: frozenset[int]) -> None:
        await self._call(self._hooks.on_revoke, buckets)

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
