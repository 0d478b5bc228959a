"""Files that are still being written, as far as Linux lets this user see. Elsewhere, none are known."""

import os
import stat
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from producers._ingest.chunks import codec_of, open_path
from producers.files._load.versions import FileVersion, path_in
from producers.files._parquet.rows import MAGIC
from queue_tables import InvalidArgumentError

_WHOLE_ENDS = (b"\n", b"\r", b"\n\0", b"}", b"]", MAGIC)


def open_for_writing(paths: Collection[str], *, except_by: int | None = None) -> set[str]:
    """Those of the real paths that a process other than `except_by` has open for writing."""
    found = set()
    for process in Path("/proc").glob("[0-9]*") if paths else ():
        with suppress(OSError):
            for link in (process / "fd").iterdir() if int(process.name) != except_by else ():
                with suppress(OSError):
                    if (path := os.readlink(link)) in paths and link.lstat().st_mode & stat.S_IWUSR:
                        found.add(path)
    return found


def refuse_half_written_lines(files: Iterable[FileVersion]) -> None:
    """A buffered writer stops in the middle of a line, whose last cell would be stored cut short."""
    unended = {path_in(file.id): file.path for file in files if _may_end_inside_a_line(file)}
    if unfinished := open_for_writing(unended, except_by=os.getpid()):
        raise InvalidArgumentError(
            f"{unended[min(unfinished)]} is open for writing, and its last line has no end yet. "
            "Load it once that line is finished."
        )


def _may_end_inside_a_line(file: FileVersion) -> bool:
    if not file.head or codec_of(file.head):  # decompressing finds a missing end
        return False
    with open_path(file.path) as stream:
        stream.seek(start := max(0, file.status["size"] - len(MAGIC)))
        return not stream.read(file.status["size"] - start).endswith(_WHOLE_ENDS)
