"""The changes that wait for a commit, still in the source's own spelling."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import msgspec

from producers.cdc._model.omitted import Omission
from producers.cdc._model.row_schemas import Row, RowSchema, column_name, folded_name

INSERT, UPDATE, DELETE = "+I", "+U", "-D"


class Change(msgspec.Struct, gc=False):
    """An insert, update or delete of one row.

    `before` need only hold the key columns that changed. `omitted` names the columns that the log left out. If it
    `is_partial`, the log had no old row, so a null may also be a value that was left out. If it is one half of a
    changed key, which comes as a delete and an insert, `other_key` is the other half's.
    """

    row_schema: RowSchema
    kind: str
    row: Row
    before: Row | None = None
    omitted: Sequence[str] = ()
    is_partial: bool = False
    other_key: Row | None = None


class RowRun(NamedTuple):
    """Neighbouring rows that have one row schema."""

    row_schema: RowSchema
    rows: list[Row]


class PendingChanges:
    """The changes of the next commit, in order. Its lists and dicts go by a row's index among all the runs."""

    def __init__(self) -> None:
        self.runs: list[RowRun] = []
        self.kinds: list[str] = []
        self.origins: list[object] = []
        self.omitted: dict[int, Omission] = {}
        self.partial: set[int] = set()
        self.other_keys: dict[int, RowRun] = {}  # each change's row, under the key of its other half

    def __len__(self) -> int:
        return len(self.kinds)

    def extend(self, changes: Sequence[Change], key: Sequence[str], origins: Sequence[object]) -> None:
        """The same as `add` for each. Only those that omit values or may change their key need it."""
        special = {at for at, change in enumerate(changes) if change.omitted or change.other_key}
        for name in key:
            special.update(
                at
                for at, change in enumerate(changes)
                if (before := change.before)
                and (
                    name not in change.row
                    or ((old := before.get(name)) is not None and old != change.row[name])
                )
            )
        start = 0
        for stop in [*sorted(special), len(changes)]:
            plain = changes[start:stop]
            for row_schema, alike in groupby(plain, attrgetter("row_schema")):
                self.rows_for(row_schema).extend([change.row for change in alike])
            self.partial.update([at for at, one in enumerate(plain, len(self.kinds)) if one.is_partial])
            self.kinds += [change.kind for change in plain]
            self.origins += origins[start:stop]
            if stop < len(changes):
                self.add(changes[stop], key, origins[stop])
            start = stop + 1

    def add(self, change: Change, key: Sequence[str], origin: object, *, asks_source: bool = False) -> None:
        """A changed key becomes a delete and an insert."""
        kind, row, before = change.kind, change.row, change.before
        rows, is_moved = self.rows_for(change.row_schema), False
        if before:
            for name in key:
                if name not in row:
                    key = _as_spelled_in(row, key)
                    break
            for name in key:
                if (old := before.get(name)) is not None and old != row.get(name):
                    is_moved = True
            if is_moved:
                rows.append(
                    row | {name: old for name, old in before.items() if old is not None or name not in key}
                )
                self.kinds.append(DELETE)
                self.origins.append(origin)
                kind = INSERT
        if change.omitted and kind != DELETE:
            # The old key may have had another row by the time it was copied, so a moved row asks the source.
            names = [column_name(name) for name in change.omitted]
            self.omitted[len(self.kinds)] = Omission(names, is_moved, asks_source or is_moved)
        if change.is_partial:
            self.partial.add(len(self.kinds))
        if change.other_key:
            self.other_keys[len(self.kinds)] = RowRun(change.row_schema, [row | change.other_key])
        rows.append(row)
        self.kinds.append(kind)
        self.origins.append(origin)

    def take(self, indexes: Sequence[int]) -> "PendingChanges":
        rows, taken = [(run.row_schema, row) for run in self.runs for row in run.rows], PendingChanges()
        for index in indexes:
            if omission := self.omitted.get(index):
                has_its_delete = len(taken) > 0 and indexes[len(taken) - 1] == index - 1
                taken.omitted[len(taken)] = omission._replace(is_moved=omission.is_moved and has_its_delete)
            if index in self.other_keys:
                taken.other_keys[len(taken)] = self.other_keys[index]
            row_schema, row = rows[index]
            change = Change(row_schema, self.kinds[index], row, is_partial=index in self.partial)
            taken.add(change, (), self.origins[index])
        return taken

    def rows_for(self, row_schema: RowSchema) -> list[Row]:
        if not self.runs or self.runs[-1].row_schema is not row_schema:
            self.runs.append(RowRun(row_schema, []))
        return self.runs[-1].rows


def _as_spelled_in(row: Row, key: Sequence[str]) -> list[str]:
    """A table's name for a column may differ from the source's, in case or by a prefix."""
    spelled = {folded_name(name): name for name in row}
    return [spelled.get(folded_name(name), name) for name in key]
