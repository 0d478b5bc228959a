"""Split JSON text that arrives in chunks into its records.

Invariant: where the chunks end changes neither the records nor their lines.
"""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from producers.parsing.text import with_line_feeds

INCOMPLETE, NO_RECORD = object(), object()


class JsonSplitter(ABC):
    """The text that has yet to be split, and a place in it. A subclass says what counts as a record."""

    next_token: ClassVar[re.Pattern[str]]
    """Finds the first character that is not simply passed over."""

    def __init__(self, line: int) -> None:
        self.text, self.position, self.line = "", 0, line

    @property
    def pending_chars(self) -> int:
        return len(self.text) - self.position

    def add(self, chunk: str) -> None:
        # JSON strings hold no raw line ends, so this changes no value.
        self.text, self.position = self.text[self.position :] + with_line_feeds(chunk), 0

    def take(self, max_records: float) -> tuple[list[Any], list[int]]:
        """The next records whose ends have arrived, and the line on which each starts."""
        records: list[Any] = []
        lines = []
        while len(records) < max_records:
            token = self.next_token.search(self.text, self.position)
            self.advance(token.start() if token else len(self.text))
            line = self.line
            if not token or (record := self.read(token[0])) is INCOMPLETE:
                break
            if record is not NO_RECORD:
                records.append(record)
                lines.append(line)
        return records, lines

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    @abstractmethod
    def read(self, first: str) -> Any:
        """Advance past what starts with `first`, and return it or NO_RECORD. Or stay, and return INCOMPLETE."""
