"""The error for when another package changes a part that we use and that it does not document.

Each such use has one small module, because the package has no public way, and a test that an upgrade would fail.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from queue_tables.errors import MissingDependencyError

_TESTED_VERSIONS = {"aiokafka": "0.15.0", "pymysql": "1.2.4"}


@contextmanager
def undocumented_part_of(package: str) -> Iterator[None]:
    """Inside the block, a missing name or a changed signature raises an error that says what to install."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise MissingDependencyError(
            f"{package} {version(package)} has changed a part that queue_tables relies on ({error}). Upgrade "
            f"queue-tables, or run: pip install {package}=={_TESTED_VERSIONS[package]}"
        ) from error
