"""What a sync needs from a database."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import pyarrow as pa

from producers._address import Address
from producers.cdc._model.activity import TableTimes
from producers.cdc._model.errors import SourceError, SourceUnavailableError
from producers.cdc._model.omitted import Key
from producers.cdc._model.pending import Change
from producers.cdc._model.row_schemas import Row, RowSchema, TypedSchema, folded_name

Position = tuple[Any, ...]  # JSON values that compare in the log's order
FindStored = Callable[[Sequence[Key]], list[Row]]

CONNECT_SECONDS = 15


class StoppedError(Exception):
    """A request to stop, which came while the sync waited for the source."""


class TableError(SourceError):
    """A fault that keeps one table from being synced. The others can go on."""


class SourceTable(NamedTuple):
    """A table as its database describes it.

    `signature` changes whenever rows may have changed without the log saying so, as with a new column. `refusal`
    says why the table cannot be followed, and what to do. Until it `is_logged`, by `watch`, a position that it has
    stored means nothing. Since any of `earlier_signatures`, the log has missed no row. `times` come from a server
    whose sessions can turn logging off.
    """

    name: str
    key: tuple[str, ...]
    row_schema: RowSchema
    signature: int
    refusal: str | None = None
    is_logged: bool = True
    earlier_signatures: Sequence[int] = ()
    times: TableTimes | None = None

    @property
    def column_types(self) -> dict[str, pa.DataType]:
        """Those that the source declares."""
        columns = self.row_schema.columns if isinstance(self.row_schema, TypedSchema) else {}
        return {name: column.type for name, column in columns.items()}


class Doubt(NamedTuple):
    """A reason to think that rows of the tables that it `concerns` changed unlogged.

    `cause` is a sentence for the user.
    """

    cause: str
    concerns: Callable[[str], bool]


class LogEntry(NamedTuple):
    """A step in the log. Reading from `position` gives everything after it, and perhaps some before it.

    `stale` is true for the names of the tables that were changed in a way that the log does not spell out. Any
    `changes` and truncations still apply. A `doubt` says the same of routine writes, which must not restart a copy
    each time. `redefined` is true for the tables that were altered at `logged_at`, if only in their indexes.
    """

    position: Position
    table: str | None = None
    changes: Sequence[Change] = ()
    size_bytes: int = 0
    truncated: Sequence[str] = ()
    stale: Callable[[str], bool] | None = None
    ends_transaction: bool = False
    doubt: Doubt | None = None
    redefined: Callable[[str], bool] | None = None
    logged_at: float = 0


class Completed(NamedTuple):
    """Entries whose updates have whole rows. Unless it `is_exact`, some row's previous version was unknown."""

    entries: Sequence[LogEntry]
    is_exact: bool = True


class Source(ABC):
    """A database's tables and log. Its methods raise the driver's errors, which `explain` turns into ours."""

    driver_errors: tuple[type[Exception], ...]
    omits_only_unchanged = True  # or else only the source knows a value that the log leaves out
    identity: str  # of the server and database, set by `connect`
    position: Position  # of the last entry read, set by `start`

    def __init__(
        self, address: Address, notify: Callable[[str], None], pause: Callable[[float], None]
    ) -> None:
        """`pause` sleeps, or raises StoppedError."""
        self.address, self.notify, self.pause = address, notify, pause
        self._closers = ExitStack()

    @abstractmethod
    def connect(self) -> None:
        """Connect, and check that the server keeps the log that is needed."""

    @abstractmethod
    def tables(self) -> dict[str, SourceTable]: ...

    @abstractmethod
    def start(self, position: Position | None) -> None:
        """Open the log at a position, or at its end. Raises PositionLostError."""

    @abstractmethod
    def entries(self, *, to_the_end: bool) -> Iterator[LogEntry]:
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

    def close(self) -> None:
        with suppress(*self.driver_errors):  # a lost connection counts as closed already
            self._closers.close()

    def check(self, position: Position) -> None:  # noqa: B027
        """Raise PositionLostError if a table's position, which may be after `start`'s, is from another log."""

    def watch(self, tables: Sequence[SourceTable]) -> bool:
        """See to it that these tables' changes are logged from now on. True if that changed a signature."""
        return False

    def settle(self, tables: Sequence[SourceTable]) -> None:  # noqa: B027
        """Wait until queries see every change to these tables that the log will not deliver any more."""

    def complete(
        self, table: SourceTable, entries: Sequence[LogEntry], find: FindStored, *, is_in_sync: bool
    ) -> Completed:
        """The first of a table's entries, as many as fit in memory, where the log gives updates as differences.

        `find` gives the table's rows from before those entries. They are the source's only if it `is_in_sync`.
        """
        return Completed(entries)

    def release(self, position: Position) -> None:  # noqa: B027
        """Let the server discard its log before a position."""


def other_failure(said: str, *, may_pass: bool) -> SourceError:
    """The error for what a server `said`, where no better remedy is known."""
    if may_pass:
        return SourceUnavailableError(f"{said} Check the URL, and that the server is running.")
    return SourceError(f"{said} Correct that, and run the sync again.")


def name_clash(columns: Iterable[str]) -> str | None:
    """The refusal of a table with two columns that would be one in ours, as `code` and `Code` would."""
    spelled: dict[str, str] = {}
    for name in columns:
        if (other := spelled.setdefault(folded_name(name), name)) != name:
            return (
                f"Its columns {other!r} and {name!r} would be one, as tables ignore case. Rename one of them."
            )
    return None


def signature_of(*facts: object) -> int:
    return zlib.crc32(repr(facts).encode())
