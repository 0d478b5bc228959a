"""Match the names in a file to a table's columns. An exact match wins over one that ignores spelling."""

import difflib
import re
import unicodedata
from collections.abc import Iterable

from producers.parsing.errors import LineError, shown
from queue_tables import InvalidRecordError

_SPACING = re.compile(r"[\s_-]+")
_LISTED_NAMES = 20


def _fold(name: str) -> str:
    return _SPACING.sub("", unicodedata.normalize("NFKC", name).casefold())


def join_path(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


class Names:
    """The columns of a table or the fields of a struct, found regardless of case and spacing."""

    def __init__(self, names: Iterable[str], parent: str = "") -> None:
        self._parent = parent
        self._exact = dict.fromkeys(names)
        self._folded: dict[str, list[str]] = {}
        for name in self._exact:
            self._folded.setdefault(_fold(name), []).append(name)

    def find(self, written: str) -> str | None:
        if written in self._exact:
            return written
        matches = self._folded.get(_fold(written), [])
        return matches[0] if len(matches) == 1 else None

    def unknown(self, written: str, line: int) -> InvalidRecordError:
        nearest = difflib.get_close_matches(_fold(written)[:200], self._folded, n=1)
        if nearest:
            advice = f"Did you mean {' or '.join(map(repr, self._folded[nearest[0]]))}?"
        else:
            listed = ", ".join(map(repr, list(self._exact)[:_LISTED_NAMES]))
            advice = f"Remove it, or use one of {listed}{', ...' * (len(self._exact) > _LISTED_NAMES)}."
        return LineError(join_path(self._parent, written[:200]), line, f"is not in the table. {advice}")

    def given_twice(self, name: str, spellings: Iterable[str], line: int) -> InvalidRecordError:
        return LineError(
            join_path(self._parent, name),
            line,
            f"is given twice, as {' and '.join(map(shown, spellings))}. Rename or remove one.",
        )
