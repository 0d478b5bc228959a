"""State that a forked child must not share with its parent.

A child has a copy of every object, but only the thread that forked. So a lock that another thread held stays
locked for ever, and a random token names two processes.
"""

import functools
import logging  # noqa: F401 - see `import_lock`
import os
import sys
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast
from weakref import ref

import pyarrow as pa

from queue_tables.errors import ClosedError

T = TypeVar("T")

# An object and its method's function, by the id of the reference. A WeakMethod can print an error as Python exits.
_renewals: dict[int, tuple[ref[Any], Callable[[Any], None]]] = {}


def after_fork(method: Callable[[], None]) -> None:
    """Call a bound method in each forked child, for as long as its object lives. It must not block or do I/O."""
    renewals = _renewals  # a module's names may be gone when its last objects die
    bound = cast(MethodType, method)
    reference = ref(bound.__self__, lambda dead: renewals.pop(id(dead), None))
    renewals[id(reference)] = reference, bound.__func__


def _renew_all() -> None:
    for reference, renew in list(_renewals.values()):
        if (owner := reference()) is not None:
            renew(owner)


os.register_at_fork(after_in_child=_renew_all)

# Held around an import that is put off until first use, to keep start-up short. A fork waits for it, because a
# child would wait for ever for a module that another thread had half imported. Hooks run last to first before a
# fork, so this one comes before that of `logging`, whose lock the import may need.
import_lock = threading.RLock()
os.register_at_fork(
    before=import_lock.acquire, after_in_parent=import_lock.release, after_in_child=import_lock.release
)


def _wait_for_pandas() -> None:
    """Arrow loads pandas by itself, in the thread that first converts a value. Another conversion waits for it."""
    if "pandas" in sys.modules:
        pa.array([0])


os.register_at_fork(before=_wait_for_pandas)


def opened_by_parent(client: str) -> ClosedError:
    """The error for a producer or consumer that was open when this process was forked."""
    return ClosedError(
        f"This {client} was opened before a fork, and belongs to the parent process. Open a new one in the child."
    )


class Lock:
    """A `threading.Lock` that is free in a forked child. The thread that holds it must not fork."""

    def __init__(self) -> None:
        self._renew()
        after_fork(self._renew)

    def _renew(self) -> None:
        self._lock = threading.Lock()

    def acquire(self, *, blocking: bool = True, timeout: float = -1) -> bool:
        return self._lock.acquire(blocking, timeout)

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class cached_property(functools.cached_property[T]):  # noqa: N801 - it stands in for its namesake
    """A `functools.cached_property` that works in a forked child.

    Python 3.11's holds one lock for all instances while it computes, which a fork could leave locked.
    """

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        after_fork(self._renew)

    def _renew(self) -> None:
        name = self.attrname
        super().__init__(self.func)
        self.attrname = name
