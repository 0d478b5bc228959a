"""Results on stdout, for a person or for a program, and everything else on stderr.

Invariant: when a function here returns, what it printed has left the process.
rich is imported only where a terminal needs it, to keep it off the start-up path of pipelines.
"""

import errno
import io
import select
import sys
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from queue_cli._text import printable, printable_json, printable_lines, without_passwords
from queue_tables import StorageError
from queue_tables.engine import json_text

_PATIENCE_MS = 2000


class OutputStalledError(Exception):
    """The command was asked to stop, and nobody reads what it still has to print."""


def is_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()


def can_show_progress() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def tell(message: str) -> None:
    if sys.stderr is not None:
        print(printable_lines(without_passwords(message)), file=sys.stderr, flush=True)


def tell_note(notice: str) -> None:
    tell(f"Note: {notice}")


def tell_error(error: BaseException, subject: str = "Error") -> None:
    tell(" ".join([f"{subject}: {error}", *getattr(error, "__notes__", ())]))


def print_result(sentence: str, **facts: Any) -> None:
    """What a command did: a sentence on a terminal, and an object in a pipe."""
    write(_for_terminal(printable(sentence) + "\n") if is_terminal() else json_text.json_lines([facts]))


def print_report(rows: Sequence[json_text.Row], if_empty: str, shown: Sequence[str] | None = None) -> None:
    """A short list. A terminal gets only the columns in `shown`."""
    if not is_terminal():
        write(json_text.json_lines(rows))
    elif rows:
        from queue_cli._terminal import print_table

        print_table(rows, shown or list(rows[0]))
    else:
        tell(if_empty)


class RowPrinter:
    """A printer of a table's rows, batch by batch. Once `is_stopping`, it gives up on a stalled reader."""

    def __init__(
        self, schema: pa.Schema, as_json: bool, is_stopping: Callable[[], bool] = lambda: False
    ) -> None:
        self._is_stopping = is_stopping
        self._grid = None
        if is_terminal() and not as_json:
            from queue_cli._terminal import Grid

            self._grid = Grid(schema)

    @property
    def is_table(self) -> bool:
        return self._grid is not None

    def print(self, rows: pa.Table | pa.RecordBatch) -> None:
        plain = json_text.plain_rows(rows)
        if self._grid:
            data = _for_terminal(self._grid.render(plain))
        elif is_terminal():
            data = printable_json(json_text.json_lines(plain).decode()).encode()
        else:
            data = json_text.json_lines(plain)
        write(data, self._is_stopping)


def write(data: bytes, is_stopping: Callable[[], bool] = lambda: False) -> None:
    """Write whole lines, in pieces so small that a pipe with any room takes each at once and entirely."""
    if sys.stdout is None:
        raise BrokenPipeError
    stream, start = sys.stdout.buffer, 0
    try:
        while start < len(data):
            while not _has_event(select.POLLOUT, _PATIENCE_MS, unpollable=True):
                if is_stopping():
                    raise OutputStalledError
            limit = start + select.PIPE_BUF
            start += stream.write(data[start : data.rfind(b"\n", start, limit) + 1 or limit])
            stream.flush()
    except OSError as error:
        if error.errno in (errno.EPIPE, errno.ECONNRESET):
            raise BrokenPipeError from None
        raise StorageError(f"Writing the output failed: {error.strerror}. Check where it goes.") from error


def check_reader() -> None:
    """Raise BrokenPipeError if the reader has gone, without waiting for something to write."""
    if sys.stdout is None or _has_event(select.POLLERR | select.POLLHUP, 0, unpollable=False):
        raise BrokenPipeError


def _has_event(events: int, timeout_ms: int, *, unpollable: bool) -> bool:
    poller = select.poll()
    try:
        poller.register(sys.stdout, events)
    except io.UnsupportedOperation:  # it is in memory
        return unpollable
    # macOS cannot poll a device, and answers POLLNVAL.
    return any(unpollable if found & select.POLLNVAL else True for _, found in poller.poll(timeout_ms))


def _for_terminal(text: str) -> bytes:
    return text.encode(sys.stdout.encoding, "backslashreplace")
