"""One connection's worth of a sync: a single reader of the log, which feeds every table.

Invariant: the log is read from the oldest position that a table has stored, each table passes over what it has
already, and the server may discard only what all tables have stored.
"""

import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from producers.cdc._errors import PositionLostError, SourceError
from producers.cdc._follower import TABLE_ERRORS, Follower
from producers.cdc._mirror import Marker, Mirror, Notify
from producers.cdc._shapes import column_name
from producers.cdc._source import Source, SourceTable, StoppedError, TableError
from producers.files._target import Create
from queue_tables import Catalog, InvalidArgumentError, QueueTablesError

PRODUCER_ID = "sync"

_MAX_PENDING_ROWS = 50_000
_MAX_PENDING_BYTES = 32 * 2**20
_COMMIT_SECONDS = 0.5
_LOOK_SECONDS = 2.0  # for new tables and columns, which not every log announces
_CHECKPOINT_SECONDS = 60.0  # tables without changes store their position too, or the log would outrun them
_RETRY_SECONDS = 60.0  # for a table that has failed
_REST_FACTOR = 10  # tables that are always in doubt are compared a tenth of the time

_logger = logging.getLogger("queue_tables")


@dataclass
class Plan:
    """What lasts from one connection to the next. `recopied` names the tables that `recopy` is done with."""

    catalog: Catalog
    database: str
    patterns: Sequence[str]
    create: Create | None
    chunk_rows: int
    recopy: bool
    notify: Notify
    should_stop: Callable[[], bool]
    recopied: set[str] = field(default_factory=set)
    mirrors: dict[str, Mirror] = field(default_factory=dict)
    has_started: bool = False


class _Failure(NamedTuple):
    """Why a table cannot be synced for now."""

    error: Exception
    retry_at: float


class Session:
    def __init__(self, source: Source, plan: Plan) -> None:
        self._source, self._plan = source, plan
        self.followers: dict[str, Follower] = {}
        self._refused: set[str] = set()
        self._failures: dict[str, _Failure] = {}
        self._doubted: set[str] = set()  # the tables that have been compared for a doubt
        self._rests_until = 0.0
        self._pending_rows = self._pending_bytes = 0
        self._looked_at = self._checkpoint_at = time.monotonic()

    def run(self, *, follow: bool) -> None:
        """A table that fails is left behind. Its error is raised once no other table has anything to do."""
        self._start()
        while not self._plan.should_stop():
            copying = [one for one in self._workable() if one.copy is not None]
            if self._is_time_to_look():
                self._look()
            elif copying:
                self._copy_some(copying[0])
            elif follow and self._has_table_to_follow():
                self._read(to_the_end=False)
            else:
                self._checkpoint()
                return self._raise_any_failure()
        return self._checkpoint()

    def _start(self) -> None:
        self._connect()
        tables = self._source.tables()
        if not self._plan.has_started:
            self._check_named_tables(tables)
        self._enrol(tables)
        if not self._has_table_to_follow():
            self._raise_any_failure()
        try:
            self._open_log()
        except PositionLostError:
            if not (behind := [one for one in self.followers.values() if one.was_left_behind]):
                raise
            for one in behind:
                one.position = None
            self._open_log()
        self._plan.has_started = True
        self._look()
        self._catch_up()

    def _connect(self) -> None:
        """Drivers raise built-in errors for what they cannot use in a URL, such as a missing certificate."""
        try:
            return self._source.connect()
        except (QueueTablesError, *self._source.driver_errors):
            raise
        except (OSError, ValueError) as error:
            reason = self._source.address.without_secrets(error)
        raise InvalidArgumentError(f"The URL of {self._source.address} cannot be used: {reason}. Correct it.")

    def _open_log(self) -> None:
        positions = [one.position for one in self.followers.values() if one.position is not None]
        for position in set(positions):
            self._source.check(position)
        self._source.start(min(positions, default=None))

    def _check_named_tables(self, tables: Mapping[str, SourceTable]) -> None:
        for pattern in self._plan.patterns:
            named = next((table for name, table in tables.items() if pattern in _spellings(name)), None)
            if named is not None and named.refusal:
                raise SourceError(f"Table {named.name} cannot be synced. {named.refusal}")
            if named is None and not re.search(r"[*?\[]", pattern):
                raise SourceError(
                    f"{self._source.address} has no table {pattern!r} that this user can read. "
                    f"It has: {', '.join(sorted(tables)[:50]) or 'none'}."
                )

    def _workable(self) -> list[Follower]:
        return [one for name, one in self.followers.items() if one.is_in_source and not self._waits(name)]

    def _waits(self, name: str) -> bool:
        return name in self._failures and time.monotonic() < self._failures[name].retry_at

    def _has_table_to_follow(self) -> bool:
        """Or else all have failed. With no table at all, one may yet be created."""
        return not self._failures or any(
            one.is_in_source and name not in self._failures for name, one in self.followers.items()
        )

    def _fail(self, name: str, error: Exception) -> None:
        if name not in self._failures or str(self._failures[name].error) != str(error):
            _logger.warning("Table %s is left behind, and the others go on. %s", name, error)
        self._failures[name] = _Failure(error, time.monotonic() + _RETRY_SECONDS)

    def _raise_any_failure(self) -> None:
        for failure in self._failures.values():
            raise failure.error

    def _copy_some(self, one: Follower) -> None:
        name, began_at = one.table.name, time.monotonic()
        try:
            one.copy_some(self._plan.chunk_rows, self._catch_up)
        except TABLE_ERRORS as error:
            one.rewind()
            return self._fail(name, error)
        self._failures.pop(name, None)
        if name in self._doubted:
            self._rests_until = max(self._rests_until, began_at) + _REST_FACTOR * (
                time.monotonic() - began_at
            )
        if one.copy is None:
            self._plan.notify(f"Copied {name} to {one.mirror.name}.")
        return None

    def _due_for_a_copy(self) -> list[Follower]:
        """Doubts can come with every write, so their comparisons take only a share of the time."""
        resting = self._doubted if time.monotonic() < self._rests_until else ()
        return [
            one
            for one in self._workable()
            if one.needs_copy or (one.is_in_doubt and one.copy is None and one.table.name not in resting)
        ]

    def _is_time_to_look(self) -> bool:
        return time.monotonic() - self._looked_at > _LOOK_SECONDS or bool(self._due_for_a_copy())

    def _look(self) -> None:
        """Begin a copy of each table that is new, or whose rows may have changed behind the log's back."""
        while True:
            for joined in self._enrol(self._source.tables()):
                joined.position = None  # the log has been read past whatever it stored
            present = [one for one in self.followers.values() if one.is_in_source]
            if not self._source.watch([one.table for one in present]):
                break
        due = self._due_for_a_copy()
        if due or any(one.has_unexplained_times for one in present):
            self._catch_up()
        for one in present:
            one.check_times()
        if due:
            self._source.settle([one.table for one in due])
        for one in due:
            self._begin_copy(one)
        self._looked_at = time.monotonic()

    def _begin_copy(self, one: Follower) -> None:
        name = one.table.name
        if not one.needs_copy:
            self._doubted.add(name)
            self._rests_until = max(self._rests_until, time.monotonic() + _LOOK_SECONDS)
        try:
            one.begin_copy()
        except TABLE_ERRORS as error:
            self._fail(name, error)
        else:
            self._plan.recopied.add(name)

    def _enrol(self, tables: Mapping[str, SourceTable]) -> list[Follower]:
        """Bring the followers up to date with the source's tables, and return the new ones."""
        chosen = {name: table for name, table in tables.items() if self._is_chosen(name)}
        for name, table in chosen.items():
            if table.refusal and name not in self._refused:
                self._refused.add(name)
                self._plan.notify(f"Table {name} is left out. {table.refusal}")
                self._mark_as_behind(table)
        usable = {name: table for name, table in chosen.items() if not table.refusal}
        self._refused.difference_update(usable)
        level = {name for name, one in self.followers.items() if not one.needs_copy and one.copy is None}
        self._failures = {
            name: one for name, one in self._failures.items() if name in usable and name not in level
        }
        for name, one in self.followers.items():
            if one.is_in_source and name not in usable:
                one.signature = None
                state = "no longer followed" if name in chosen else "gone from the source"
                self._plan.notify(f"Table {name} is {state}. {one.mirror.name} keeps its rows.")
            one.is_in_source = name in usable
        joined = []
        for name, table in usable.items():
            try:
                if name in self.followers:
                    _check_key(self.followers[name].mirror, table)
                elif self._waits(name):
                    continue
                else:
                    joined.append(self.followers.setdefault(name, self._follower(table)))
                    self._failures.pop(name, None)
                self.followers[name].see(table)
            except TABLE_ERRORS as error:
                self.followers.pop(name, None)
                self._plan.mirrors.pop(name, None)
                self._fail(name, error)
                self._mark_as_behind(table)
        return joined

    def _mark_as_behind(self, table: SourceTable) -> None:
        """Store that a table which is left out needs a copy, so that it can return after the log has moved on."""
        if table.name in self.followers:
            return
        with suppress(*TABLE_ERRORS):
            mirror = self._new_mirror(table)
            marker = mirror.stored_marker()
            if self._is_ours(marker, table) and marker["signature"] is not None:
                mirror.commit(None, mirror.claim() | {"signature": None})

    def _is_chosen(self, name: str) -> bool:
        return not self._plan.patterns or any(
            spelling == pattern or fnmatchcase(spelling, pattern)
            for pattern in self._plan.patterns
            for spelling in _spellings(name)
        )

    def _new_mirror(self, table: SourceTable) -> Mirror:
        plan, name = self._plan, f"{self._plan.database}.{storable_name(table.name)}"
        for other, mirror in plan.mirrors.items():
            if mirror.name == name and other != table.name:
                raise InvalidArgumentError(
                    f"The tables {other!r} and {table.name!r} would both be {name}. Choose tables with --table, "
                    "and sync one of these into another --database."
                )
        return plan.mirrors.get(table.name) or Mirror(
            plan.catalog, name, PRODUCER_ID, plan.create, plan.notify
        )

    def _follower(self, table: SourceTable) -> Follower:
        mirror, starts_over = (
            self._new_mirror(table),
            self._plan.recopy and table.name not in self._plan.recopied,
        )
        if not starts_over:
            self._check_is_ours(mirror, table)
        _check_key(mirror, table)
        marker = mirror.claim()
        self._plan.mirrors[table.name] = mirror
        return Follower(self._source, table, mirror, {} if starts_over else marker)

    def _is_ours(self, marker: Marker, table: SourceTable) -> bool:
        return (marker.get("source"), marker.get("table")) == (self._source.identity, table.name)

    def _check_is_ours(self, mirror: Mirror, table: SourceTable) -> None:
        """Rows from another server stop the whole sync, as its URL is likely to be wrong."""
        marker = mirror.stored_marker()
        if self._is_ours(marker, table) if marker else mirror.table is None or not len(mirror.table.files()):
            return
        is_from_elsewhere = marker.get("source", self._source.identity) != self._source.identity
        raise (SourceError if is_from_elsewhere else TableError)(
            f"Table {mirror.name} holds rows that did not come from this server's {table.name}. Sync into "
            "another --database, or pass --recopy (recopy=True) to replace them."
        )

    def _catch_up(self) -> None:
        self._read(to_the_end=True)

    def _read(self, *, to_the_end: bool) -> None:
        """Commits fall between transactions, unless one is too large to hold."""
        due_at = time.monotonic() + _COMMIT_SECONDS
        for entry in self._source.entries(to_the_end=to_the_end):
            if entry.truncated or entry.stale or entry.doubt or entry.redefined:
                for one in self.followers.values():
                    one.take(entry)
            elif entry.table in self.followers:
                self.followers[entry.table].take(entry)
            if entry.table in self.followers:
                self._pending_rows += len(entry.changes)
                self._pending_bytes += entry.size_bytes
            fullness = max(self._pending_rows / _MAX_PENDING_ROWS, self._pending_bytes / _MAX_PENDING_BYTES)
            if fullness >= (0.5 if entry.ends_transaction else 1):
                self._commit()
            if entry.ends_transaction and self._plan.should_stop():
                self._checkpoint()
                raise StoppedError
            if entry.ends_transaction and not to_the_end and time.monotonic() > due_at:
                break
        self._commit()

    def _commit(self) -> None:
        if time.monotonic() - self._checkpoint_at > _CHECKPOINT_SECONDS:
            return self._checkpoint()
        for one in self.followers.values():
            if one.pending:
                one.commit(self._source.position)
        return self._release()

    def _checkpoint(self) -> None:
        for one in self.followers.values():
            one.commit(self._source.position)
        self._checkpoint_at = time.monotonic()
        self._release()

    def _release(self) -> None:
        self._pending_rows = self._pending_bytes = 0
        stored = [one.stored_position for one in self.followers.values() if one.position is not None]
        self._source.release(min(stored, default=self._source.position))


def _check_key(mirror: Mirror, table: SourceTable) -> None:
    """A table that is yet to be created takes the source's key."""
    key = tuple(map(column_name, table.key))
    if mirror.table is None:
        mirror.key = key
    elif {name.lower() for name in key} != {name.lower() for name in mirror.key}:
        raise TableError(
            f"The primary key of {table.name} is ({', '.join(key)}) in the source, but "
            f"({', '.join(mirror.key)}) in {mirror.name}. Drop that table, and it is copied anew."
        )


def storable_name(name: str) -> str:
    return re.sub(r"^-|[^\w-]", "_", name)


def _spellings(name: str) -> tuple[str, ...]:
    """PostgreSQL's tables in `public` go by their bare names."""
    return (name,) if "." in name else (name, f"public.{name}")
