"""Read a pipe twice, for inference, without waiting for the end of a slow one.

Invariant: the second pass gives every byte once and in order, wherever the first one stopped.
"""

import itertools
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import BinaryIO, TypeVar

from producers._ingest.chunks import explaining_lack_of_room, is_ready, read_chunks, spool
from producers.parsing.errors import Notify
from producers.parsing.text import count_lines

T = TypeVar("T")


class _TooSlowError(Exception):
    """The end of the wait for a pipe. Unlike the end of the input, it leaves half a record unparsed."""


class Replay:
    """A pipe that can be read twice, as the first pass is copied to a temporary file.

    `chunks` are what `stream` gives. `max_wait` is the seconds to wait in all, once there is a record.
    """

    def __init__(
        self, stream: BinaryIO, chunks: Iterator[bytes], max_wait: float | None, cleanup: ExitStack
    ) -> None:
        self._stream, self._chunks, self._max_wait = stream, chunks, max_wait
        self._copy = spool((), cleanup)
        self._seconds_left: float | None = None
        self._is_too_slow = self.has_ended = False

    def first_pass(self) -> Iterator[bytes]:
        while chunk := self._next_chunk():
            with explaining_lack_of_room():
                self._copy.write(chunk)
                self._copy.flush()
            yield chunk
        self.has_ended = True

    def until_slow(self, batches: Iterator[T], notify: Notify) -> Iterator[T]:
        """The batches that are parsed from the first pass, until the time to wait has run out."""
        try:
            for batch in batches:
                self._start_waiting()
                yield batch
        except _TooSlowError:
            notify("The input is slow, so the columns and their types are chosen from its first rows.")

    def for_header(self, texts: Iterator[str]) -> Iterator[str]:
        """The first pass's text for a header search, which looks ahead. If that is slow, it seems to end."""
        lines = 0
        with suppress(_TooSlowError):
            for text in texts:
                lines += count_lines(text)
                if lines > 1:
                    self._start_waiting()
                yield text

    def below_header(self, texts: Iterator[str]) -> Iterator[str]:
        """What the search has left of `for_header`, where a slow input no longer seems to end."""
        yield from texts
        if self._is_too_slow:
            raise _TooSlowError

    def second_pass(self) -> Iterator[bytes]:
        self._copy.seek(0)
        return itertools.chain(read_chunks(self._copy), self._chunks)

    def _start_waiting(self) -> None:
        if self._seconds_left is None:
            self._seconds_left = self._max_wait

    def _next_chunk(self) -> bytes:
        if self._seconds_left is None:
            return next(self._chunks, b"")
        started = time.monotonic()
        if self._seconds_left <= 0 or is_ready(self._stream, self._seconds_left) is False:
            self._is_too_slow = True
            raise _TooSlowError
        chunk = next(self._chunks, b"")
        self._seconds_left -= time.monotonic() - started
        return chunk
