"""Keeping the large values that PostgreSQL leaves out of an update, and that Debezium therefore cannot send.

Invariant: a stored value is never overwritten by a stand-in. Debezium's placeholder is replaced by the key's last
value, and a null that may be a stand-in is an error unless the user has said what it means.
"""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from producers.cdc._apply.target_table import TargetTable, in_columns_of
from producers.cdc._events.column_chooser import ColumnChooser
from producers.cdc._events.observed_table import SNAPSHOT
from producers.cdc._model.errors import SourceError
from producers.cdc._model.omitted import Find, Omission, fill_omitted, keys_of
from producers.cdc._model.pending import DELETE, PendingChanges
from queue_tables.engine import row_kinds, widening

KEEP, STORE = TOAST_NULLS = ("keep", "store")

_TOAST_ROW_BYTES = 2000  # PostgreSQL moves the largest values out of a row until it is this small
_ARRAY_HEADER_BYTES = 24
_MAX_MOVING_ROWS = 64


class UnchangedValues:
    """The step that fills each commit's rows in with the unchanged values that Debezium left out.

    A changed key is a delete and an insert, and a commit may fall between them. So the deleted row is kept: with
    the position if a header says that an insert follows, and otherwise in memory until the next commit.
    """

    def __init__(
        self, target: TargetTable, chooser: ColumnChooser, saved: Mapping[str, Any], toast_nulls: str | None
    ) -> None:
        self._target, self._chooser, self._toast_nulls = target, chooser, toast_nulls
        self._moving = list(map(_from_text, saved.get("moving", ())))  # one row each
        self._last_deleted: list[pa.Table] = []

    def saved(self) -> dict[str, Any]:
        return {"moving": list(map(_to_text, self._moving))}

    def filled(
        self, rows: pa.Table, pending: PendingChanges, *, truncates: bool, may_end_in_move: bool
    ) -> pa.Table:
        key = self._target.key
        others = self._other_halves(pending)
        old_rows = {index: row for index, row in others.items() if pending.kinds[index] != DELETE}
        if truncates:
            self._moving, self._last_deleted = [], []

        def in_table(keys: pa.Table) -> pa.Table:
            return self._target.find(keys.slice(0, 0) if truncates else keys)

        columns = rows.drop_columns(row_kinds.KIND_COLUMN).schema
        kept = [_with_columns(row, columns) for row in self._last_deleted + self._moving] if old_rows else []

        def fill(rows: pa.Table, omitted: Mapping[int, Omission]) -> tuple[pa.Table, list[int]]:
            old_keys = {index: row.select(key) for index, row in old_rows.items() if index in omitted}
            return fill_omitted(rows, key, omitted, in_table, None, old_keys, kept) if omitted else (rows, [])

        nulls = {} if self._toast_nulls == STORE else self._doubtful_nulls(rows, pending, old_rows)
        omitted = {
            index: omission._replace(columns=self._with_beside(omission.columns))
            for index, omission in pending.omitted.items()
        }
        for name, indexes in nulls.items():
            for index in indexes:
                omission = omitted.get(index, Omission())
                omitted[index] = omission._replace(columns=[*omission.columns, name])
        rows, unfilled = fill(rows, omitted)
        self._report([index for index in unfilled if index in pending.omitted], rows, pending)
        for name, indexes in nulls.items():
            rows = self._with_real_nulls(rows, name, indexes, pending)

        leaving = self._not_yet_arrived(rows, others, old_rows, in_table)
        last = [len(rows) - 1] if may_end_in_move and pending.kinds[-1] == DELETE else []
        whole = Omission([name for name in rows.column_names if name not in (*key, row_kinds.KIND_COLUMN)])
        deleted, unknown = fill(rows, dict.fromkeys(leaving + last, whole))
        arrived = {keys_of(row, key)[0] for row in old_rows.values()}
        self._moving = [row for row in self._moving if keys_of(row, key)[0] not in arrived]
        self._moving += [self._kept(deleted, rows, index) for index in leaving if index not in unknown]
        self._moving = self._moving[-_MAX_MOVING_ROWS:]
        self._last_deleted = [self._kept(deleted, rows, index) for index in last if index not in unknown]
        return rows

    def _kept(self, deleted: pa.Table, rows: pa.Table, index: int) -> pa.Table:
        """The deleted row, without the `unmarked` values that the log had. If the insert lacks one, it is null."""
        row, sent = deleted.take([index]), rows.slice(index, 1)
        for at, field in enumerate(row.schema):
            name = field.name
            is_unmarked = name.lower() in self._chooser.unmarked and name not in self._target.key
            if is_unmarked and row[name].equals(sent[name]):
                row = row.set_column(at, name, pa.nulls(1, field.type))
        return row

    def _other_halves(self, pending: PendingChanges) -> dict[int, pa.Table]:
        if not (runs := pending.other_keys):
            return {}
        merged = PendingChanges()  # so that rows of one row schema are converted together
        for row_schema, rows in runs.values():
            merged.rows_for(row_schema).extend(rows)
        placed = self._chooser.placed(merged.runs, self._target.key)
        others = self._target.convert(placed, [pending.origins[index] for index in runs])
        return {index: others.slice(at, 1) for at, index in enumerate(runs)}

    def _not_yet_arrived(
        self, rows: pa.Table, others: Mapping[int, pa.Table], old_rows: Mapping[int, pa.Table], in_table: Find
    ) -> list[int]:
        """The deletes whose row is on its way to a new key."""
        key = self._target.key
        new_keys = {index: row.select(key) for index, row in others.items() if index not in old_rows}
        if not new_keys:
            return []
        present = {*keys_of(rows, key), *keys_of(in_table(pa.concat_tables(new_keys.values())), key)}
        return [index for index, new in new_keys.items() if keys_of(new, key)[0] not in present]

    def _with_beside(self, columns: Sequence[str]) -> list[str]:
        folded = {name.lower() for name in columns}
        return [*columns, *(name for name, own in self._chooser.beside.items() if own in folded)]

    def _doubtful_nulls(
        self, rows: pa.Table, pending: PendingChanges, old_rows: Mapping[int, pa.Table]
    ) -> dict[str, list[int]]:
        """By column, the rows whose null may stand for an unchanged value."""
        nulls, chooser = {}, self._chooser
        for name in rows.column_names if pending.partial else ():
            own = chooser.beside.get(name.lower(), name.lower())
            if own not in chooser.unmarked:
                continue
            family = [one for one in rows.column_names if chooser.beside.get(one.lower(), one.lower()) == own]
            indexes = set(pending.partial)
            for one in family:
                indexes.intersection_update(pc.indices_nonzero(rows[one].is_null()).to_pylist())
            nulls[name] = [
                index
                for index in sorted(indexes)
                if not (index in pending.omitted and own in map(str.lower, pending.omitted[index].columns))
                and not (index in old_rows and old_rows[index][name][0].is_valid)  # the log had the old row
            ]
        return {name: indexes for name, indexes in nulls.items() if indexes}

    def _with_real_nulls(
        self, rows: pa.Table, name: str, indexes: list[int], pending: PendingChanges
    ) -> pa.Table:
        """A null is real if the value before it was too small ever to be moved out of its row."""
        column, places = rows[name], list[int | None](range(len(rows)))
        smallest_bytes = _smallest_toasted_bytes(rows.schema)
        for at in pc.indices_nonzero(column.take(indexes).is_valid()).to_pylist():
            if _bytes_in_postgres(column, index := indexes[at]) < smallest_bytes:
                places[index] = None
            elif self._toast_nulls != KEEP:
                raise SourceError(
                    f"At {pending.origins[index]}: An update has null for {name!r}, which had a value. Debezium "
                    "also sends null for a large value of this type that did not change. Have it send the value "
                    "with ALTER TABLE ... REPLICA IDENTITY FULL. For the events sent until then, pass "
                    "--toast-nulls keep if updates never set the column to null, or else store."
                )
        column = column.take(pa.array(places, pa.int64()))
        return rows.set_column(rows.schema.get_field_index(name), name, column)

    def _report(self, unfilled: list[int], rows: pa.Table, pending: PendingChanges) -> None:
        if unfilled:
            target, first = self._target, unfilled[0]
            target.notify(
                f"{len(unfilled)} change(s) left out unchanged values of rows that {target.name} does not have, so "
                f"those are null; the first is {', '.join(pending.omitted[first].columns)} of key "
                f"{keys_of(rows.slice(first, 1), target.key)[0]}. To fill them in, {SNAPSHOT}."
            )


def _smallest_toasted_bytes(schema: pa.Schema) -> float:
    """The largest value is moved first, so at worst all those of varying length are equally large."""
    kinds = [field.type for field in schema if field.name != row_kinds.KIND_COLUMN]
    fixed = sum(map(pa.types.is_primitive, kinds))
    return float(_TOAST_ROW_BYTES - 8 * fixed) / max(1, len(kinds) - fixed)


def _bytes_in_postgres(column: pa.ChunkedArray, index: int) -> int:
    """At most. An array that is stored as JSON text may have a digit and a comma for each 8 bytes."""
    value = column[index].as_py()
    items = value.count(",") + 1 if isinstance(value, str) else len(value) if isinstance(value, list) else 0
    return int(
        _ARRAY_HEADER_BYTES + column.take([index]).nbytes + items * (8 if isinstance(value, str) else 1)
    )


def _with_columns(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table may have gained or widened columns since the rows were kept."""
    types = dict(zip(schema.names, schema.types, strict=True))
    kept = [
        one.name
        for one in rows.schema
        if one.name in types and widening.is_widening(one.type, types[one.name])
    ]
    return in_columns_of(rows.select(kept), schema)


def _to_text(rows: pa.Table) -> str:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as stream:
        stream.write_table(rows)
    return base64.b64encode(sink.getvalue()).decode()


def _from_text(text: str) -> pa.Table:
    return pa.ipc.open_stream(base64.b64decode(text)).read_all()
