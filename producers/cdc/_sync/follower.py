"""One table of a database: its changes, and the copy of its rows that is woven into them.

Invariant: a chunk is stored only after the log has been applied past the moment it was read, and without the keys
that the log touched meanwhile. For those the log is right, and for the others the chunk is. So no lock is needed,
no row goes back in time, and a row that the table already has is not written again.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any

import numpy as np
import pyarrow as pa

from producers.cdc._apply.target_table import Marker, TargetTable, in_columns_of, with_kinds
from producers.cdc._model.activity import Activity
from producers.cdc._model.errors import BadChangeError, ColumnConflictError, SourceUnavailableError
from producers.cdc._model.omitted import Key, fill_omitted, keys_of
from producers.cdc._model.pending import DELETE, INSERT, UPDATE, PendingChanges, RowRun
from producers.cdc._model.row_schemas import Row, TypedSchema, folded_name
from producers.cdc._model.source import LogEntry, Position, Source, SourceTable, TableError
from queue_tables import InvalidArgumentError, Table
from queue_tables.engine import row_kinds, to_dicts

TABLE_ERRORS = (BadChangeError, InvalidArgumentError, TableError)  # which concern no other table

_UNLOGGED = "It may have changed without a trace in the log, as while a session has sql_log_bin=0."
_FIRST_CHUNK_ROWS = 1000
_CHUNK_BYTES = 16 * 2**20
_KEYS_PER_QUERY = 1000
# A transaction is in the log a little before queries see it, so a chunk may predate changes already applied.
_VISIBILITY_SECONDS = 30.0


class TableFollower:
    """One source table's part in a sync.

    `copy` is None, or how far a copy has got: `after` a key, and whether a `sweep` must follow, to delete
    the rows that the source lacks. `signature` is None while only a new copy can make the table equal to the
    source. A table that `is_in_doubt` needs a new copy too, but one under way may finish first.
    """

    def __init__(self, source: Source, table: SourceTable, target: TargetTable, marker: Marker) -> None:
        self._source, self.table, self.target = source, table, target
        self._stored = {name: value for name, value in marker.items() if name != "version"}
        self.position: Position | None = tuple(marker["position"]) if marker and table.is_logged else None
        self.signature: int | None = marker.get("signature")
        self.copy: dict[str, Any] | None = marker.get("copy")
        self.is_in_source = True
        self.is_in_doubt: bool = marker.get("doubt", False)
        self.pending: list[LogEntry] = []
        self._activity = Activity(*marker.get("activity", ()))
        self._causes_told: set[str] = set()
        self.copied_rows = self.changes = 0
        self._touched: deque[tuple[float, set[Key]]] = deque()
        self._chunk_read_at: float | None = None
        self._leftovers: Iterator[pa.Table] | None = None
        self._chunk_rows = _FIRST_CHUNK_ROWS
        self._check_columns()

    @property
    def stored_position(self) -> Position:
        return tuple(self._stored["position"])

    @property
    def needs_copy(self) -> bool:
        return self.position is None or self.signature is None

    @property
    def was_left_behind(self) -> bool:
        """Whether the table says that it has missed changes, and so needs a copy wherever the log is read from."""
        return bool(self._stored) and self._stored["signature"] is None

    @property
    def has_unexplained_times(self) -> bool:
        return self.table.times is not None and not self._activity.explains(self.table.times)

    def see(self, table: SourceTable) -> None:
        """Take in the source's latest description of the table."""
        is_in_sync = self.signature == table.signature or self.signature in table.earlier_signatures
        self.table, self.signature = table, table.signature if is_in_sync else None

    def check_times(self) -> None:
        """Doubt the table if its times show a change that the log lacks. The log must have been read past them."""
        if self.has_unexplained_times:
            is_known = self.is_in_doubt or self.signature is None or not self._activity.defined_at
            if not is_known:
                self._doubt(_UNLOGGED)
            self.is_in_doubt = True
        if self.table.times is not None:
            self._activity.accept(self.table.times)

    def begin_copy(self) -> None:
        """Compare the whole table with the source, from the first key. The log must have been read to its end."""
        self.commit()
        self._restart({"after": None, "sweep": bool(len(self._grown_table().files()))})
        self.position = max(self.position or (), self._source.position)
        self.signature, self.is_in_doubt = self.table.signature, False
        self.commit()

    def take(self, entry: LogEntry) -> None:
        """Take in what an entry says about this table, unless that is stored already."""
        name = self.table.name
        if entry.logged_at:  # also before a first copy, which may have read the table's times before this
            is_redefined = entry.redefined is not None and entry.redefined(name)
            self._activity.note(entry.logged_at, is_write=entry.table == name, is_definition=is_redefined)
        if self.position is None or entry.position <= self.position:
            return
        if entry.stale is not None and entry.stale(name):
            self.signature = None
        if entry.doubt is not None and entry.doubt.concerns(name):
            self._doubt(entry.doubt.cause)
        if name in entry.truncated:
            self.commit()
            self._restart(None)  # every row from here on is in the log
            self.position = entry.position
            self._commit(None, truncates=True)
        elif entry.table == name:
            self.pending.append(entry)
            self.changes += len(entry.changes)
        self.position = entry.position

    def commit(self, position: Position | None = None) -> None:
        """Store the changes taken in. `position` says that the log has no more for this table up to there."""
        if self.position is None:
            return
        end = max(self.position, position or self.position)
        entries, self.pending = self.pending, []
        try:
            while entries:
                is_in_sync = self.signature is not None and not (self.copy and self.copy["sweep"])
                whole, is_exact = self._source.complete(
                    self.table, entries, self._find, is_in_sync=is_in_sync
                )
                entries = entries[len(whole) :]
                self.position = whole[-1].position if entries else end
                self._store(whole, is_exact=is_exact)
        except TABLE_ERRORS as error:  # the log would bring the same changes for ever
            self._source.notify(
                f"Changes to {self.table.name} are passed over, and it is compared with the source again. {error}"
            )
            self.signature = None
        self.position = end
        self._commit(None)

    def rewind(self) -> None:
        """After a step of the copy has failed: the next one reads the same rows again."""
        self.copy, self._leftovers, self._chunk_read_at = self._stored.get("copy"), None, None

    def copy_some(self, max_rows: int, catch_up: Callable[[], None]) -> None:
        """Take one step of the copy. `catch_up` applies the log up to the present."""
        copy, self._chunk_read_at = self.copy, time.monotonic()
        assert copy is not None
        is_sweeping = "after" not in copy
        rows, following = self._read_leftovers(copy) if is_sweeping else self._read_chunk(copy, max_rows)
        catch_up()
        if self.copy is copy and self.signature is not None:  # or else the rows are out of date
            keys = keys_of(rows, self.target.key)
            touched = set[Key]().union(*(some.intersection(keys) for _, some in self._touched))
            rows = rows.filter(np.array([key not in touched for key in keys], bool))
            rows = with_kinds(rows, [DELETE] * len(rows)) if is_sweeping else self._differing(rows)
            self.copy = following
            self._commit(rows if len(rows) else None)
            self.copied_rows += len(rows)
            if following is None:
                self._restart(None)
        self._chunk_read_at = None

    def _grown_table(self) -> Table:
        """Our table, once it exists and has every column that the source declares."""
        self.target.convert([RowRun(self.table.row_schema, [])])
        assert self.target.table is not None
        return self.target.table

    def _check_columns(self) -> None:
        """A column that was dropped from our table comes back empty, and only a copy fills it."""
        if self.target.table is not None and self.table.column_types:
            stored = {name.lower() for name in self.target.table.schema.names}
            if not stored.issuperset(folded_name(name) for name in self.table.column_types):
                self.signature = None

    def _doubt(self, cause: str) -> None:
        self.is_in_doubt = True
        if cause not in self._causes_told:
            self._causes_told.add(cause)
            self._source.notify(f"Table {self.table.name} will be compared with the source again. {cause}")

    def _store(self, entries: Sequence[LogEntry], *, is_exact: bool) -> None:
        is_stale = any(entry.stale and entry.stale(self.table.name) for entry in entries)
        if is_stale or not (is_exact or self.copy):
            self.signature = None
        pending = PendingChanges()
        asks_source = self.copy is not None or self.signature is None or not self._source.omits_only_unchanged
        for entry in entries:
            for change in entry.changes:
                pending.add(change, self.table.key, self.target.name, asks_source=asks_source)
        try:
            rows = self._rows_of(pending)
        except BadChangeError:
            pending = self._without_type_errors(pending)
            rows = self._rows_of(pending)
        if rows is not None and pending.omitted:
            rows = self._filled(rows, pending)
        if self.copy is not None and not is_exact:  # the copy has to bring those rows, from a later read
            self._restart(dict(self.copy))
        elif self.copy is not None and rows is not None:
            self._touched.append((time.monotonic(), set(keys_of(rows, self.target.key))))
        horizon = (self._chunk_read_at or time.monotonic()) - _VISIBILITY_SECONDS
        while self._touched and self._touched[0][0] < horizon:
            self._touched.popleft()
        self._commit(rows)

    def _find(self, keys: Sequence[Key]) -> list[Row]:
        wanted = pa.table(list(zip(*keys, strict=True)), names=list(self.target.key))
        return to_dicts(self.target.find(wanted))

    @contextmanager
    def _reading_source(self) -> Iterator[None]:
        """Wraps a query of this table. If the server refuses it for good, the other tables can still be read."""
        try:
            yield
        except self._source.driver_errors as error:
            explained = self._source.explain(error)
            if isinstance(explained, SourceUnavailableError):
                raise
            raise TableError(f"Table {self.table.name} cannot be read. {explained}") from None

    def _rows_of(self, pending: PendingChanges) -> pa.Table | None:
        return with_kinds(self._convert(pending.runs), pending.kinds) if pending else None

    def _without_type_errors(self, pending: PendingChanges) -> PendingChanges:
        """Leave out changes whose values do not fit, and ask for a copy.

        The log keeps a bad value for ever, but a copy finds the row corrected, or stops until it is.
        """
        type_errors = _type_errors_in(pending.runs)
        if not type_errors:
            return pending
        row, problem = type_errors[min(type_errors)]
        self._source.notify(
            f"At {_row_name(self.target.name, self.table.key, row)}: {problem} Changes with such values "
            f"({len(type_errors)}) are passed over, and the table is compared with the source again."
        )
        self.signature = None
        kept = pending.take([index for index in range(len(pending)) if index not in type_errors])
        kept.omitted = {
            index: omission._replace(asks_source=True) for index, omission in kept.omitted.items()
        }
        return kept

    def _convert(self, runs: Sequence[RowRun]) -> pa.Table:
        self._check_columns()
        try:
            return self.target.convert(runs, range(sum(len(run.rows) for run in runs)))
        except BadChangeError as error:
            raise self._named(error, self.table.key, [row for run in runs for row in run.rows]) from None

    def _named(self, error: BadChangeError, key: Sequence[str], rows: Sequence[Row]) -> BadChangeError:
        """An error whose origin is an index into `rows`, as one that names that row by its key."""
        if not isinstance(error.origin, int):
            return error
        if isinstance(error, ColumnConflictError):
            return BadChangeError(error.problem, self.target.name)
        problem = f"{error.problem} Correct the row in the source, and run the sync again."
        return BadChangeError(problem, _row_name(self.target.name, key, rows[error.origin]))

    def _restart(self, copy: dict[str, Any] | None) -> None:
        self.copy, self._leftovers = copy, None
        self._touched.clear()

    def _read_chunk(self, copy: dict[str, Any], max_rows: int) -> tuple[pa.Table, dict[str, Any] | None]:
        limit = min(self._chunk_rows, max_rows)
        with self._reading_source():
            found, last = self._source.chunk(self.table, copy["after"], limit)
        rows = self._convert([RowRun(self.table.row_schema, found)])
        self._chunk_rows = max(1, _CHUNK_BYTES * len(rows) // max(1, rows.nbytes))
        if len(found) >= limit:
            return rows, copy | {"after": last}
        return rows, {"sweep": True} if copy["sweep"] else None

    def _read_leftovers(self, copy: dict[str, Any]) -> tuple[pa.Table, dict[str, Any] | None]:
        """Some of the table's keys that the source does not have."""
        assert self.target.table is not None
        key = self.target.key
        if self._leftovers is None:
            self._leftovers = (pa.table(batch) for batch in self.target.table.scan(key))
        stored = next(self._leftovers, None)
        if stored is None:
            return self.target.table.schema.empty_table().select(key), None
        present: set[Key] = set()
        for start in range(0, len(stored), _KEYS_PER_QUERY):
            present.update(keys_of(self._in_source(stored.slice(start, _KEYS_PER_QUERY)), key))
        return stored.filter(np.array([one not in present for one in keys_of(stored, key)], bool)), copy

    def _differing(self, rows: pa.Table) -> pa.Table:
        """The rows that the table lacks or has otherwise, with their kinds."""
        key = self.target.key
        stored = self.target.find(rows.select(key))
        if not len(stored):
            return with_kinds(rows, [INSERT] * len(rows))
        rows = in_columns_of(rows, stored.schema)
        # Compared as text, so that NaN equals itself.
        old = dict(zip(keys_of(stored, key), map(repr, to_dicts(stored)), strict=True))
        kinds = [
            INSERT if one not in old else UPDATE if old[one] != repr(row) else None
            for one, row in zip(keys_of(rows, key), to_dicts(rows), strict=True)
        ]
        rows = with_kinds(rows, kinds)
        return rows.filter(rows[row_kinds.KIND_COLUMN].is_valid())

    def _filled(self, rows: pa.Table, pending: PendingChanges) -> pa.Table:
        """Fill in omitted values. A row found nowhere is dropped: the log is about to delete or move it."""
        schema = self._grown_table().schema  # so that the source's rows bring no new column
        rows = with_kinds(in_columns_of(rows, schema), pending.kinds)
        rows, unfilled = fill_omitted(
            rows, self.target.key, pending.omitted, self.target.find, self._in_source
        )
        return rows.filter(~np.isin(np.arange(len(rows)), unfilled))

    def _in_source(self, keys: pa.Table) -> pa.Table:
        spelled = {name.lower(): name for name in keys.column_names}
        wanted = keys_of(keys, [spelled[folded_name(name)] for name in self.table.key])
        wanted = list(dict.fromkeys(wanted)) if self.is_in_source else []
        with self._reading_source():
            found = [
                row
                for start in range(0, len(wanted), _KEYS_PER_QUERY)
                for row in self._source.fetch(self.table, wanted[start : start + _KEYS_PER_QUERY])
            ]
        return self._convert([RowRun(self.table.row_schema, found)])

    def _commit(self, rows: pa.Table | None, *, truncates: bool = False) -> None:
        marker = {
            "source": self._source.identity,
            "table": self.table.name,
            "position": list(self.position or ()),
            "signature": self.signature,
            "copy": self.copy,
        }
        if self.table.times is not None:
            marker |= {"doubt": self.is_in_doubt, "activity": list(astuple(self._activity))}
        if rows is not None or truncates or marker != self._stored:
            try:
                self.target.commit(rows, marker, range(len(rows or ())), truncates=truncates, is_last=False)
            except BadChangeError as error:
                keys = to_dicts(rows.select(self.target.key)) if rows else []
                raise self._named(error, self.target.key, keys) from None
            self._stored = marker


def _type_errors_in(runs: Sequence[RowRun]) -> dict[int, tuple[Row, str]]:
    """By index, each row with a value that its own column's type cannot hold, and the problem."""
    found, start = {}, 0
    for row_schema, rows in runs:
        if isinstance(row_schema, TypedSchema):
            for name, column in row_schema.columns.items():
                for index, problem in column.type_errors(name, [row.get(name) for row in rows]):
                    found[start + index] = rows[index], problem
        start += len(rows)
    return found


def _row_name(table: str, key: Sequence[str], row: Row) -> str:
    return f"{table}, key {', '.join(f'{name}={row.get(name)!s:.60}' for name in key)}"
