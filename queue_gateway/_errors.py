"""The errors that only a server has, and what it does with those that no client waits for."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from queue_tables import CorruptFileError, NotFoundError, QueueTablesError

E = TypeVar("E", bound=BaseException)

# What an open table raises once it has been dropped, or restored from an older copy.
MAY_BE_REPLACED = (NotFoundError, CorruptFileError)

_logger = logging.getLogger("queue_tables")


class OverloadedError(QueueTablesError):
    """The server has no room for the request now. Nothing was stored, so it is safe to send it again."""


class TooManyTablesError(OverloadedError):
    """As many tables as a server keeps open are being written or followed, so it opens no other."""


@contextmanager
def logging_failure(what: str) -> Iterator[None]:
    """Log any error of the block and go on. For background work, which must outlive a failure."""
    try:
        yield
    except QueueTablesError as error:
        _logger.warning("%s: %s", what, error)
    except Exception as error:
        _logger.exception("%s: %r", what, error)


def without_frames(error: E) -> E:
    """Drop the tracebacks of a refusal and its causes.

    They hold the request's data in a cycle, which only a rare pass of the garbage collector would free.
    """
    link: BaseException | None = error
    while link is not None and link.__traceback__ is not None:
        link = link.with_traceback(None).__cause__ or link.__context__
    return error
