"""Ctrl-C and SIGTERM, taken where a command can say exactly what it has done."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    """A stop by the signal with this number."""

    def __init__(self, number: int) -> None:
        self.number = number


class StopSignals:
    """Signal handlers for a `with` block. The first signal only asks to stop; a second raises Interrupted."""

    def __init__(self) -> None:
        self._number: int | None = None
        self._is_interruptible = False
        self._previous: list[Any] = []

    def __enter__(self) -> Self:
        self._previous = [signal.signal(number, self._handle) for number in _SIGNALS]
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in zip(_SIGNALS, self._previous, strict=True):
            signal.signal(number, handler)

    @property
    def is_requested(self) -> bool:
        return self._number is not None

    def raise_if_cut_short(self, *, follow: bool) -> None:
        """A signal is how a command that follows ends. Any other must not pass for one that has finished."""
        if self._number is not None and not follow:
            raise Interrupted(self._number)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Here a request to stop, new or earlier, raises Interrupted."""
        self._is_interruptible = True
        try:
            if self._number is not None:
                raise Interrupted(self._number)
            yield
        finally:
            self._is_interruptible = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_second, self._number = self.is_requested, number
        if is_second or self._is_interruptible:
            raise Interrupted(number)
