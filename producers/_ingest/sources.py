"""Turn what a user names into the sources of a load."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from queue_tables import InvalidArgumentError

Source = str | os.PathLike[str] | BinaryIO

# What Spark, Hadoop and pyarrow keep beside the parts of an export. `_temporary` has parts that never counted.
_BOOKKEEPING = re.compile(r"_(SUCCESS|temporary|(common_|spark_)?metadata|(started|committed)_\w+)")
# A number, unless it belongs to a UUID, a long ID or a padded counter, which already sort as text.
_NUMBER = re.compile(r"[0-9a-f]{8}-[0-9a-f-]{27}|[0-9][0-9A-Za-z]{15,}|0[0-9A-Za-z]*|(?P<digits>[0-9]+)")


def expand(sources: Iterable[Source]) -> list[Path | BinaryIO]:
    """The sources in the order given, each pattern's files by `name_order`, and no file twice."""
    found: dict[object, Path | BinaryIO] = {}
    for source in sources:
        if isinstance(source, str | os.PathLike):
            for path in _matches(_checked_path(source)):
                found.setdefault(os.path.realpath(path), path)
        else:
            found[id(source)] = checked_source(source)
    if not found:
        raise InvalidArgumentError("There is nothing to load. Name a file, a pattern or a stream.")
    if len(found) > 1 and not all(map(is_file, found.values())):
        raise InvalidArgumentError(
            "A pipe or stream cannot be loaded along with other inputs. Load it alone."
        )
    return list(found.values())


def name_order(name: str) -> str:
    """A key that sorts names as text, but their numbers by value: `part-9` comes before `part-10`."""
    return _NUMBER.sub(lambda found: f"1{len(found[0]):02}{found[0]}" if found["digits"] else found[0], name)


def checked_source(source: Source) -> Path | BinaryIO:
    """A path, which is no pattern, or a binary stream that can be read."""
    if isinstance(source, str | os.PathLike):
        return Path(_checked_path(source))
    if not hasattr(source, "read") or hasattr(source, "encoding"):
        raise InvalidArgumentError(
            f"Cannot load {source!r:.60}. Pass paths, patterns or a stream opened in binary mode."
        )
    if getattr(source, "closed", False) or getattr(source, "mode", None) in ("wb", "ab", "xb"):
        raise InvalidArgumentError(f"Cannot load {source!r:.60}, as it is not open for reading.")
    return source


def _checked_path(path: str | os.PathLike[str]) -> str:
    text = os.fsdecode(path)
    try:
        is_valid = b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        is_valid = False
    if not is_valid:
        raise InvalidArgumentError(f"{text!r:.80} cannot be a file's name. Check the path.")
    return text


def is_file(source: Path | BinaryIO) -> bool:
    """False for what may not be there to read again, such as a named pipe or `/dev/stdin`."""
    return (
        isinstance(source, Path)
        and source.is_file()
        and not str(source).startswith(("/dev/stdin", "/dev/fd/", "/proc/"))
    )


def _matches(text: str) -> list[Path]:
    if os.path.isdir(text):
        raise InvalidArgumentError(
            f"{text} is a folder. Name its files with a pattern such as '{os.path.join(text, '**', '*')}', "
            "or pass it to --watch."
        )
    if os.path.exists(text):  # a file's own name wins over its reading as a pattern
        return [Path(text)]
    if url := re.match(r"[\w+]+://", text):  # the rest may hold a password
        raise InvalidArgumentError(
            f"A {url[0]} URL is not a file. Pipe its content in. Only change events, such as "
            "--format debezium-json, are read from topic:// and kafka://."
        )
    if glob.escape(text) == text:
        raise InvalidArgumentError(f"Cannot read {text}: No such file or directory. Check the path.")
    found = filter(os.path.isfile, glob.glob(os.path.expanduser(text), recursive=True))
    named = set(Path(text).parts)
    if paths := [one for one in found if not any(map(_BOOKKEEPING.fullmatch, set(Path(one).parts) - named))]:
        return list(map(Path, sorted(paths, key=name_order)))
    raise InvalidArgumentError(f"No file matches {text}. Check the pattern.")
