"""One connection's worth of a sync: a single reader of the log, which feeds every table.

Invariant: the log is read from the oldest position that a table has stored, each table passes over what it has
already, and the server may discard only what all tables have stored.
"""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from producers.cdc._errors import SourceError
from producers.cdc._follower import Follower
from producers.cdc._mirror import Marker, Mirror, Notify
from producers.cdc._source import Source, SourceTable, StoppedError
from producers.files._target import Create
from queue_tables import Catalog, InvalidArgumentError

PRODUCER_ID = "sync"

_MAX_PENDING_ROWS = 50_000
_MAX_PENDING_BYTES = 32 * 2**20
_COMMIT_SECONDS = 0.5
_LOOK_SECONDS = 2.0  # for new tables and columns, which not every log announces
_CHECKPOINT_SECONDS = 60.0  # tables without changes store their position too, or the log would outrun them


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


class Session:
    def __init__(self, source: Source, plan: Plan) -> None:
        self._source, self._plan = source, plan
        self.followers: dict[str, Follower] = {}
        self._refused: set[str] = set()
        self._pending_rows = self._pending_bytes = 0
        self._looked_at = self._checkpoint_at = time.monotonic()

    def run(self, *, follow: bool) -> None:
        self._start()
        while not self._plan.should_stop():
            copying = [one for one in self.followers.values() if one.copy is not None and one.is_in_source]
            if self._is_time_to_look():
                self._look()
            elif copying:
                copying[0].copy_some(self._plan.chunk_rows, self._catch_up)
                if copying[0].copy is None:
                    self._plan.notify(f"Copied {copying[0].table.name} to {copying[0].mirror.name}.")
            elif follow:
                self._read(to_the_end=False)
            else:
                break
        self._checkpoint()

    def _start(self) -> None:
        self._source.connect()
        tables = self._source.tables()
        if not self._plan.has_started:
            self._check_named_tables(tables)
        self._enrol(tables)
        positions = [one.position for one in self.followers.values() if one.position is not None]
        for position in set(positions):
            self._source.check(position)
        self._source.start(min(positions, default=None))
        self._plan.has_started = True
        self._look()
        self._catch_up()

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

    def _is_time_to_look(self) -> bool:
        is_stale = any(one.signature is None and one.is_in_source for one in self.followers.values())
        return is_stale or time.monotonic() - self._looked_at > _LOOK_SECONDS

    def _look(self) -> None:
        """Begin a copy of each table that is new, or whose rows may have changed behind the log's back."""
        while True:
            for joined in self._enrol(self._source.tables()):
                joined.position = None  # the log has been read past whatever it stored
            present = [one for one in self.followers.values() if one.is_in_source]
            if not self._source.watch([one.table for one in present]):
                break
        if due := [one for one in present if one.position is None or one.signature is None]:
            self._catch_up()
            self._source.settle([one.table for one in due])
            for one in due:
                one.begin_copy()
                one.position, one.signature = (
                    max(one.position or (), self._source.position),
                    one.table.signature,
                )
                one.commit()
                self._plan.recopied.add(one.table.name)
        self._looked_at = time.monotonic()

    def _enrol(self, tables: Mapping[str, SourceTable]) -> list[Follower]:
        """Bring the followers up to date with the source's tables, and return the new ones."""
        chosen = {name: table for name, table in tables.items() if self._is_chosen(name)}
        for name, table in chosen.items():
            if table.refusal and name not in self._refused:
                self._refused.add(name)
                self._plan.notify(f"Table {name} is left out. {table.refusal}")
        usable = {name: table for name, table in chosen.items() if not table.refusal}
        self._refused.difference_update(usable)
        for name, one in self.followers.items():
            if one.is_in_source and name not in usable:
                one.signature = None
                state = "no longer followed" if name in chosen else "gone from the source"
                self._plan.notify(f"Table {name} is {state}. {one.mirror.name} keeps its rows.")
            one.is_in_source = name in usable
        joined = {name: self._follower(table) for name, table in usable.items() if name not in self.followers}
        self.followers |= joined
        for name, table in usable.items():
            self.followers[name].see(table)
        return list(joined.values())

    def _is_chosen(self, name: str) -> bool:
        return not self._plan.patterns or any(
            spelling == pattern or fnmatchcase(spelling, pattern)
            for pattern in self._plan.patterns
            for spelling in _spellings(name)
        )

    def _follower(self, table: SourceTable) -> Follower:
        plan, name = self._plan, f"{self._plan.database}.{storable_name(table.name)}"
        for other, mirror in plan.mirrors.items():
            if mirror.name == name and other != table.name:
                raise InvalidArgumentError(
                    f"The tables {other!r} and {table.name!r} would both be {name}. Choose tables with --table, "
                    "and sync one of these into another --database."
                )
        if table.name not in plan.mirrors:
            plan.mirrors[table.name] = Mirror(plan.catalog, name, PRODUCER_ID, plan.create, plan.notify)
        mirror = plan.mirrors[table.name]
        if plan.recopy and table.name not in plan.recopied:
            mirror.claim()
            return Follower(self._source, table, mirror, {})
        self._check_is_ours(mirror, table, mirror.stored_marker())
        return Follower(self._source, table, mirror, mirror.claim())

    def _check_is_ours(self, mirror: Mirror, table: SourceTable, marker: Marker) -> None:
        if marker:
            is_ours = (marker.get("source"), marker.get("table")) == (self._source.identity, table.name)
        else:
            is_ours = mirror.table is None or not len(mirror.table.files())
        if not is_ours:
            raise SourceError(
                f"Table {mirror.name} holds rows that did not come from this server's {table.name}. Sync into "
                "another --database, or pass --recopy (recopy=True) to replace them."
            )

    def _catch_up(self) -> None:
        self._read(to_the_end=True)

    def _read(self, *, to_the_end: bool) -> None:
        """Commits fall between transactions, unless one is too large to hold."""
        due_at = time.monotonic() + _COMMIT_SECONDS
        for entry in self._source.entries(to_the_end=to_the_end):
            if entry.truncated or entry.stale:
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


def storable_name(name: str) -> str:
    return re.sub(r"^-|[^\w-]", "_", name)


def _spellings(name: str) -> tuple[str, ...]:
    """PostgreSQL's tables in `public` go by their bare names."""
    return (name,) if "." in name else (name, f"public.{name}")
