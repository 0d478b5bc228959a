"""Noticing changes that reached no log, by when the server says that a table was last defined and written.

Invariant: each of those times is either the one seen before, or explained by a change in the log. If neither, the
table was changed with logging off. The server keeps whole seconds, and only the latest write, so a logged write
hides an unlogged one. Therefore the log explains no write from a time when some session had logging off.
"""

from dataclasses import dataclass
from typing import NamedTuple

_COMMIT_SECONDS = 0.5  # a transaction is logged first, and committed a moment later


class LoggingSwitches(NamedTuple):
    """A count of how often sessions have set `sql_log_bin`, and whether one has it off, at the time `read_at`."""

    total: int = 0
    is_off: bool = False
    read_at: int = 0


class TableTimes(NamedTuple):
    """When the server says that a table was last defined and written, in seconds since 1970.

    `written_at` is 0 until the first write after a truncation or a restart. `switches` were read first.
    """

    defined_at: int
    written_at: int
    switches: LoggingSwitches


@dataclass
class Activity:
    """The times that the server last gave for a table, and those of the last such changes in the log.

    A table `is_busy` if it was written since the switches were read, so that a later write may have the same time.
    """

    defined_at: int = 0
    written_at: int = 0
    definition_logged_at: float = 0
    write_logged_at: float = 0
    switch_count: int = 0
    was_logging_off: bool = False
    is_busy: bool = False

    def note(self, logged_at: float, *, is_write: bool, is_definition: bool) -> None:
        if is_write:
            self.write_logged_at = logged_at
        if is_definition:
            self.definition_logged_at = logged_at

    def explains(self, times: TableTimes) -> bool:
        defined_at, written_at, switches = times
        may_be_unlogged = self.was_logging_off or switches.total != self.switch_count
        if may_be_unlogged and (self.is_busy or written_at != self.written_at):
            return False
        if defined_at != self.defined_at and not self.defined_at < defined_at <= self.definition_logged_at:
            return False
        if not written_at:
            return self.written_at <= self.definition_logged_at
        return written_at == self.written_at or written_at <= self.write_logged_at + _COMMIT_SECONDS

    def accept(self, times: TableTimes) -> None:
        self.defined_at, self.written_at, switches = times
        self.switch_count, self.was_logging_off = switches.total, switches.is_off
        self.is_busy = self.written_at >= switches.read_at > 0
