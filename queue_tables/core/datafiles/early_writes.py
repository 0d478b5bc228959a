"""Writing a commit's larger files while the rest are still being encoded."""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial

from queue_tables.storage import Storage

_EARLY_ABOVE_BYTES = 128 * 2**10  # smaller files are quicker to sync all at once
_WRITES_AT_ONCE = 8


@contextmanager
def early_writes(
    storage: Storage, unwritten: dict[str, bytes]
) -> Iterator[Callable[[Mapping[str, bytes]], None]]:
    """Gives a function that adds files to `unwritten`. When the block ends, those that are durable have left it.

    The rest stay for the commit to write: those that failed, those that came while the disk was behind, and all
    of them if the block fails.
    """
    started: list[tuple[Future[None], Mapping[str, bytes]]] = []
    places = threading.Semaphore(_WRITES_AT_ONCE)

    def add(files: Mapping[str, bytes]) -> None:
        unwritten.update(files)
        if storage.remote or sum(map(len, files.values())) <= _EARLY_ABOVE_BYTES:
            return  # on an object store this would add a round trip
        if places.acquire(blocking=False):
            writing = storage.runtime.submit(partial(storage.write_all, files))
            started.append((writing, files))
            writing.add_done_callback(lambda _: places.release())

    try:
        yield add
    except BaseException:
        wait([writing for writing, _ in started])
        storage.discard([path for _, files in started for path in files])
        raise
    for writing, files in started:
        if writing.exception() is None:
            for path in files:
                del unwritten[path]
