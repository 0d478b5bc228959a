"""The names that log rotation gives to copies of a file.

Equal content alone does not make two files one: Monday's export may equal Tuesday's. The name has to say so too.
"""

import re

_COMPRESSED = re.compile(r"\.(?:gz|gzip|zst|zstd|bz2)$")
_STAMP = re.compile(r"[._-](?=\d[\d._:T-]*+Z?$)")  # the start of a counter, a date or a time
_COUNTER = re.compile(r"\.[1-9]\d{0,2}(?=(?:\.[A-Za-z]\w*)?$)")


def uncompressed(name: str) -> str:
    return _COMPRESSED.sub("", name)


def without_counter(name: str) -> str:
    """`app.log` for `app.log.2`, and for `app.2.log`."""
    return _COUNTER.sub("", name)


def without_last_stamp(name: str) -> list[str]:
    """What a name may have been before a stamp was put at its end: `app.log` for `app.log-20250331`."""
    return [name[: stamp.start()] for stamp in _STAMP.finditer(name, 1)]


def without_inner_stamp(name: str) -> list[str]:
    """The same for a stamp ahead of the extension: `app.log` for `app-2025-03-31.log`."""
    stem, dot, extension = name.rpartition(".")
    return [shorter + dot + extension for shorter in without_last_stamp(stem)]
