"""One small interface over a local disk and an object store."""

import os
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

from queue_tables.errors import InvalidArgumentError, MissingDependencyError
from queue_tables.forks import import_lock
from queue_tables.runtime import Runtime
from queue_tables.storage.base import FileInfo, Storage
from queue_tables.storage.disk import Disk
from queue_tables.storage.local import LocalStorage
from queue_tables.storage.reserve import Reserve

__all__ = ["FileInfo", "Storage", "open_storage"]

_DISK = Disk()


def open_storage(location: str | os.PathLike[str], options: Mapping[str, str], runtime: Runtime) -> Storage:
    """Open a folder, a `file:` URL or an `s3://bucket/prefix`."""
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise InvalidArgumentError(f"{location!r} is not a location. Give a folder or s3://bucket/prefix.")
    if text.startswith(("s3://", "s3a://")):
        try:
            with import_lock:
                from queue_tables.storage.s3 import open_s3  # obstore is optional
        except ImportError as error:
            raise MissingDependencyError.for_extra("S3", "s3", error) from error
        return open_s3(text, options, runtime)
    if text.startswith("file:/"):
        text = unquote(urlsplit(text).path)
    elif "://" in text:
        raise InvalidArgumentError(f"Cannot open {text!r}. Give a folder or s3://bucket/prefix.")
    if options:
        raise InvalidArgumentError(f"Storage options apply to S3 only, and {text!r} is a folder.")
    root = os.path.abspath(os.path.expanduser(text))
    return LocalStorage(root, runtime, _DISK, reserve=Reserve(root))
