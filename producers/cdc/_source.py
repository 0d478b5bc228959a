"""What a sync needs from a database."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from producers.cdc._address import Address
from producers.cdc._errors import SourceError
from producers.cdc._gaps import Key
from producers.cdc._pending import Change
from producers.cdc._shapes import Row, Shape

Position = tuple[Any, ...]  # JSON values that compare in the log's order

CONNECT_SECONDS = 15


class StoppedError(Exception):
    """The sync was asked to stop while it waited for the source."""


class SourceTable(NamedTuple):
    """`signature` changes whenever rows may have changed without the log saying so, as with a new column.

    `refusal` says why the table cannot be followed, and what to do. Until it `is_logged`, by `watch`, a
    position that it has stored means nothing. Since any of `earlier_signatures`, the log has missed no row.
    """

    name: str
    key: tuple[str, ...]
    shape: Shape
    signature: int
    refusal: str | None = None
    is_logged: bool = True
    earlier_signatures: Sequence[int] = ()


class Entry(NamedTuple):
    """A step in the log. Reading from `position` gives everything after it, and perhaps some before it.

    `stale` tells the tables that were changed in a way that the log does not spell out. Any `changes` and
    truncations still apply.
    """

    position: Position
    table: str | None = None
    changes: Sequence[Change] = ()
    size_bytes: int = 0
    truncated: Sequence[str] = ()
    stale: Callable[[str], bool] | None = None
    ends_transaction: bool = False


class Source(ABC):
    """Methods raise the driver's errors, which `explain` turns into ours."""

    driver_errors: tuple[type[Exception], ...]
    gaps_are_unchanged = True  # or else only the source knows a value that the log leaves out
    identity: str  # of the server and database, set by `connect`
    position: Position  # of the last entry read, set by `start`

    def __init__(
        self, address: Address, notify: Callable[[str], None], pause: Callable[[float], None]
    ) -> None:
        """`pause` sleeps, or raises StoppedError."""
        self.address, self.notify, self.pause = address, notify, pause

    @abstractmethod
    def connect(self) -> None:
        """Connect, and check that the server keeps the log that is needed."""

    @abstractmethod
    def tables(self) -> dict[str, SourceTable]: ...

    @abstractmethod
    def start(self, position: Position | None) -> None:
        """Open the log at a position, or at its end. Raises PositionLostError."""

    @abstractmethod
    def entries(self, *, to_the_end: bool) -> Iterator[Entry]:
        """Read the log: past everything that a query could have seen so far, or until it is silent a moment.

        The caller may stop after any entry, and call this again.
        """

    @abstractmethod
    def chunk(self, table: SourceTable, after: Any, limit: int) -> tuple[list[Row], Any]:
        """The next rows in key order, and the JSON value that says where they end. `after` is None at first."""

    @abstractmethod
    def fetch(self, table: SourceTable, keys: Sequence[Key]) -> list[Row]:
        """The present rows for keys as our table holds them."""

    @abstractmethod
    def explain(self, error: Exception) -> SourceError: ...

    @abstractmethod
    def close(self) -> None: ...

    def check(self, position: Position) -> None:  # noqa: B027
        """Raise PositionLostError if a table's position, which may be after `start`'s, is from another log."""

    def watch(self, tables: Sequence[SourceTable]) -> bool:
        """See to it that these tables' changes are logged from now on. True if that changed a signature."""
        return False

    def settle(self, tables: Sequence[SourceTable]) -> None:  # noqa: B027
        """Wait until queries see every change to these tables that the log will not deliver any more."""

    def release(self, position: Position) -> None:  # noqa: B027
        """Let the server discard its log before a position."""


def signature_of(*facts: object) -> int:
    return zlib.crc32(repr(facts).encode())
