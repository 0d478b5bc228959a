"""Values as people read them.

Invariant: no character that a terminal would obey, rather than show, gets through `printable`.
"""

import re
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from queue_tables.engine import json_text

# Controls, line separators, overrides of the writing direction, and bytes of a path that are not UTF-8.
_OBEYED = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# In a URL, also one that a message has cut short, and among its parameters.
_PASSWORD = re.compile(r"(?i)(://[^\s:/@\[]*:)(?:\S*(?=@)|(?!\d+[,/])\S{20,})|([&;?]\w*password=)\S+")
_TIME_UNITS = (("d", 86_400), ("h", 3600), ("min", 60))


def printable(text: str) -> str:
    return _OBEYED.sub(lambda match: repr(match[0])[1:-1], text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def printable_json(text: str) -> str:
    """The same JSON Lines, with JSON's own escapes."""
    return _OBEYED.sub(lambda match: match[0] if match[0] == "\n" else f"\\u{ord(match[0]):04x}", text)


def without_passwords(text: str) -> str:
    """For a message that may repeat a URL, as when one is typed in the wrong place."""
    return _PASSWORD.sub(r"\1\2***", text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def stored_text(value: Any) -> str:
    """A cell of a table's own rows, given in its JSON form."""
    return printable(value if isinstance(value, str) else json_text.to_json(value))


def reported_text(name: str, value: Any) -> str:
    """A cell of a report, rounded for reading."""
    match value:
        case None | "" | [] | ():
            return "-"
        case bool():
            return "yes" if value else "no"
        case int() if name.endswith("_bytes"):
            return _size(value)
        case int() | Decimal():
            return f"{value:,}"
        case timedelta():
            return _duration(value.total_seconds())
        case datetime():
            return value.isoformat(" ", "seconds").replace("+00:00", "Z")
        case list() | tuple():
            return printable(", ".join(value))
    return printable(str(value))


def _size(size: float) -> str:
    if size < 1024:
        return f"{size} B"
    for unit in ("KiB", "MiB", "GiB"):
        size /= 1024
        if size < 1024:
            return f"{size:.1f} {unit}"
    return f"{size / 1024:,.1f} TiB"


def _duration(seconds: float) -> str:
    unit, length = next((one for one in _TIME_UNITS if seconds >= one[1]), ("s", 1))
    return f"{seconds / length:.1f} {unit}"
