"""The errors that only a server has, and what it does with those that no client waits for."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from queue_tables.errors import QueueTablesError

_logger = logging.getLogger("queue_tables")


class OverloadedError(QueueTablesError):
    """The server has no room for the request now. Nothing was stored, so it is safe to send it again."""


@contextmanager
def logging_failure(what: str) -> Iterator[None]:
    """Log any error of the block and go on. For background work, which must outlive a failure."""
    try:
        yield
    except QueueTablesError as error:
        _logger.warning("%s: %s", what, error)
    except Exception as error:
        _logger.exception("%s: %r", what, error)
