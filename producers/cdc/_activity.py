"""Noticing changes that reached no log, by when the server says that a table was last defined and written.

Invariant: each of those times is either the one seen before, or explained by a change in the log. If neither, the
table was changed with logging off. The server keeps whole seconds, and only the latest write.
"""

from dataclasses import dataclass
from typing import NamedTuple

_COMMIT_SECONDS = 0.5  # a transaction is logged first, and committed a moment later


class Times(NamedTuple):
    """In seconds since 1970. `written_at` is 0 until the first write after a truncation or a restart."""

    defined_at: int
    written_at: int


@dataclass
class Activity:
    """The times that the server last gave for a table, and those of the last such changes in the log."""

    defined_at: int = 0
    written_at: int = 0
    definition_logged_at: float = 0
    write_logged_at: float = 0

    def note(self, logged_at: float, *, is_write: bool, is_definition: bool) -> None:
        if is_write:
            self.write_logged_at = logged_at
        if is_definition:
            self.definition_logged_at = logged_at

    def explains(self, times: Times) -> bool:
        defined_at, written_at = times
        if defined_at != self.defined_at and not self.defined_at < defined_at <= self.definition_logged_at:
            return False
        if not written_at:
            return self.written_at <= self.definition_logged_at
        return written_at == self.written_at or written_at <= self.write_logged_at + _COMMIT_SECONDS

    def accept(self, times: Times) -> None:
        self.defined_at, self.written_at = times
