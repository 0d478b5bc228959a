"""Writing a commit's larger files while the rest are still being encoded."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

from queue_tables.storage import Storage

_EARLY_ABOVE_BYTES = 128 * 2**10  # smaller files are quicker to sync all at once


@contextmanager
def early_writes(
    storage: Storage, unwritten: dict[str, bytes]
) -> Iterator[Callable[[Mapping[str, bytes]], None]]:
    """Gives a function that adds files to `unwritten`. When the block ends, those that are durable have left it.

    A file that could not be written stays, so the commit tries it again and reports the failure.
    """
    started: list[tuple[Future[None], Mapping[str, bytes]]] = []

    def add(files: Mapping[str, bytes]) -> None:
        unwritten.update(files)
        # On an object store this would add a round trip.
        if not storage.remote and sum(map(len, files.values())) > _EARLY_ABOVE_BYTES:
            started.append((storage.runtime.submit(partial(storage.write_all, files)), files))

    try:
        yield add
    finally:
        for writing, files in started:
            if writing.exception() is None:
                for path in files:
                    del unwritten[path]
