"""One connection's worth of a sync: a single reader of the log, which feeds every table.

Invariant: the log is read from the oldest position that a table has stored, each table passes over what it has
already, and the server may discard only what all tables have stored.
"""

import time

from producers.cdc._model.errors import PositionLostError
from producers.cdc._model.source import Source, StoppedError
from producers.cdc._sync.followed_tables import FollowedTables, SyncPlan
from producers.cdc._sync.follower import TABLE_ERRORS, TableFollower
from queue_tables import InvalidArgumentError, QueueTablesError

MAX_PENDING_ROWS = 50_000
_MAX_PENDING_BYTES = 32 * 2**20
_COMMIT_SECONDS = 0.5
LOOK_SECONDS = 2.0  # for new tables and columns, which not every log announces
CHECKPOINT_SECONDS = 60.0  # tables without changes store their position too, or the log would outrun them
REST_FACTOR = 10  # tables that are always in doubt are compared a tenth of the time


class SyncSession:
    """One connection's sync. It reads the log, and between reads takes the steps of the copies that are due."""

    def __init__(self, source: Source, plan: SyncPlan) -> None:
        self._source, self._plan = source, plan
        self._tables = FollowedTables(source, plan)
        self.followers = self._tables.followers
        self.has_progressed = False  # by a step of a copy, a read of the live log, or a part of a backlog
        self._doubted: set[str] = set()  # the tables that have been compared for a doubt
        self._rests_until = 0.0
        self._pending_rows = self._pending_bytes = 0
        self._looked_at = self._checkpoint_at = time.monotonic()

    def run(self, *, follow: bool) -> None:
        """A table that fails is left behind. Its error is raised once no other table has anything to do."""
        self._start()
        while not self._plan.should_stop():
            copying = [one for one in self._tables.workable() if one.copy is not None]
            if self._is_time_to_look():
                self._look()
            elif copying:
                self._copy_some(copying[0])
                self.has_progressed = True
            elif follow and self._tables.has_table_to_follow():
                self._read(to_the_end=False)
                self.has_progressed = True
            else:
                self._checkpoint()
                return self._tables.raise_any_failure()
        return self._checkpoint()

    def _start(self) -> None:
        self._connect()
        tables = self._source.tables()
        if not self._plan.has_started:
            self._tables.check_named(tables)
        self._tables.update(tables)
        if not self._tables.has_table_to_follow():
            self._tables.raise_any_failure()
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
        except (OSError, ValueError) as error:
            if isinstance(error, (QueueTablesError, *self._source.driver_errors)):
                raise
            reason = self._source.address.without_secrets(error)
        raise InvalidArgumentError(f"The URL of {self._source.address} cannot be used: {reason}. Correct it.")

    def _open_log(self) -> None:
        positions = [one.position for one in self.followers.values() if one.position is not None]
        for position in set(positions):
            self._source.check(position)
        self._source.start(min(positions, default=None))

    def _copy_some(self, one: TableFollower) -> None:
        name, began_at = one.table.name, time.monotonic()
        try:
            one.copy_some(self._plan.chunk_rows, self._catch_up)
        except TABLE_ERRORS as error:
            one.rewind()
            return self._tables.fail(name, error)
        self._tables.recover(name)
        if name in self._doubted:
            spent_seconds = time.monotonic() - began_at
            self._rests_until = max(self._rests_until, began_at) + REST_FACTOR * spent_seconds
        if one.copy is None:
            self._plan.notify(f"Copied {name} to {one.target.name}.")
        return None

    def _due_for_a_copy(self) -> list[TableFollower]:
        """Doubts can come with every write, so their comparisons take only a share of the time."""
        resting = self._doubted if time.monotonic() < self._rests_until else ()
        return [
            one
            for one in self._tables.workable()
            if one.needs_copy or (one.is_in_doubt and one.copy is None and one.table.name not in resting)
        ]

    def _is_time_to_look(self) -> bool:
        return time.monotonic() - self._looked_at > LOOK_SECONDS or bool(self._due_for_a_copy())

    def _look(self) -> None:
        """Begin a copy of each table that is new, or whose rows may have changed behind the log's back."""
        while True:
            for joined in self._tables.update(self._source.tables()):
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

    def _begin_copy(self, one: TableFollower) -> None:
        name = one.table.name
        if not one.needs_copy:
            self._doubted.add(name)
            self._rests_until = max(self._rests_until, time.monotonic() + LOOK_SECONDS)
        try:
            one.begin_copy()
        except TABLE_ERRORS as error:
            self._tables.fail(name, error)
        else:
            self._plan.recopied.add(name)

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
            fullness = max(self._pending_rows / MAX_PENDING_ROWS, self._pending_bytes / _MAX_PENDING_BYTES)
            if fullness >= (0.5 if entry.ends_transaction else 1):
                self.has_progressed |= any(one.pending for one in self.followers.values())
                self._commit()
            if entry.ends_transaction and self._plan.should_stop():
                self._checkpoint()
                raise StoppedError
            if entry.ends_transaction and not to_the_end and time.monotonic() > due_at:
                break
        self._commit()

    def _commit(self) -> None:
        if time.monotonic() - self._checkpoint_at > CHECKPOINT_SECONDS:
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
