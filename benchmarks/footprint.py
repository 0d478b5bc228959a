"""What a process or a table takes up."""

import math
import os
import re
import resource
import sys
from pathlib import Path


def peak_memory_bytes(child_pid: int | None = None) -> float:
    """The highest resident size of this process, or of a child. macOS does not tell a child's, which gives NaN."""
    if sys.platform == "darwin":
        return math.nan if child_pid else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux `ru_maxrss` starts at the peak of the parent, even after exec.
    return 1024 * int(
        re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child_pid or 'self'}/status").read_text())[1]
    )


def folder_bytes(folder: str) -> int:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def file_count(folder: str) -> int:
    """Safe while files come and go."""
    return sum(len(names) for _, _, names in os.walk(folder))
