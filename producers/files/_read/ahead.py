"""Read a large file on one core while its rows are used on another."""

import queue
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from queue_tables.engine import start_thread

T = TypeVar("T")

_END = object()


def read_ahead(items: Iterator[T], depth: int, cleanup: ExitStack) -> Iterator[T]:
    """The same items and errors, in order. The thread starts on demand, and `cleanup` waits for its end."""
    ready: queue.Queue[Any] = queue.Queue(depth)
    is_unwanted = threading.Event()

    def fill() -> None:
        try:
            for item in items:
                ready.put(item)
                if is_unwanted.is_set():
                    return
            ready.put(_END)
        except BaseException as error:  # noqa: BLE001 - raised again by the reader
            ready.put(error)

    def stop() -> None:
        is_unwanted.set()
        with suppress(queue.Empty):
            for _ in range(depth):  # room for whatever the thread still puts
                ready.get_nowait()
        thread.join()

    thread = start_thread("read-ahead", fill)
    cleanup.callback(stop)
    while (item := ready.get()) is not _END:
        if isinstance(item, BaseException):
            raise item
        yield item
