"""Choosing the table's column for each value of a change event.

Invariant: a change of type in the source stops nothing and alters no value. What its column cannot be widened to
hold goes beside it, into a column such as `size__string`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from producers.cdc._apply.target_table import Notify
from producers.cdc._events.debezium_types import EnvelopeSchema
from producers.cdc._events.observed_table import SNAPSHOT
from producers.cdc._events.untyped import UntypedSchema
from producers.cdc._model.pending import RowRun
from producers.cdc._model.row_schemas import (
    BadValueError,
    ColumnTypes,
    Row,
    RowSchema,
    column_name,
    folded_name,
)
from producers.cdc._model.values import as_text
from queue_tables.engine import widening

_EXACT_IN_A_DOUBLE = 2**53


class ColumnChooser:
    """The rule for which of the table's columns each value goes to. It holds column names in lower case.

    `beside` maps each extra column to the source's. `unmarked` has the columns whose unchanged large values
    Debezium may send as null.
    """

    def __init__(self, saved: Mapping[str, Any], notify: Notify) -> None:
        self._notify = notify
        self.beside: dict[str, str] = dict(saved.get("beside", {}))
        self.unmarked: set[str] = set(saved.get("unmarked", ()))
        self._inferred: set[str] = set(saved.get("inferred", ()))  # typed by their values, not by the user
        self._key: set[str] = set()
        # Since this run began: the new columns, and those found to have integers that a double would round.
        self._added: set[str] = set()
        self._not_doubles: set[str] = set()

    def saved(self) -> dict[str, Any]:
        return {"beside": self.beside, "unmarked": sorted(self.unmarked), "inferred": sorted(self._inferred)}

    def placed(self, runs: Sequence[RowRun], key: Sequence[str]) -> list[RowRun]:
        """The same rows, with row schemas that convert them into the chosen columns."""
        self._key = {name.lower() for name in key}
        return [RowRun(_ChosenSchema(self, row_schema), rows) for row_schema, rows in runs]

    def arrays(self, row_schema: RowSchema, rows: Sequence[Row], stored: ColumnTypes) -> dict[str, pa.Array]:
        known = stored.by_folded_name()
        if isinstance(row_schema, UntypedSchema):
            arrays = self._untyped_arrays(row_schema, rows, stored)
        else:
            arrays = row_schema.arrays(rows, stored)
        if isinstance(row_schema, EnvelopeSchema):
            self._learn_from(row_schema)
        placed = {}
        for given, array in arrays.items():
            name, folded = given, given.lower()
            if (kind := known.get(folded)) is None or (
                _can_hold(kind, array.type, is_key=folded in self._key)
                and not self._would_round(given, kind, array, row_schema, stored)
            ):
                if kind is None:
                    self._added.add(folded)
                if _is_beyond_doubles(array):
                    self._not_doubles.add(folded)
            elif pa.types.is_string(kind) and (
                pa.types.is_integer(array.type) or pa.types.is_date(array.type)
            ):
                array = array.cast(kind)
            elif array.null_count == len(array):
                array = pa.nulls(len(array), kind)
            elif folded in self._key:
                raise BadValueError(
                    0,
                    f"The key column {given!r} is {kind} in the table and {array.type} in the source, and a key "
                    "cannot change its type. Create a new table in which it is STRING, and apply the events to "
                    "that.",
                )
            elif (name := self._name_beside(given, kind, array.type)) in arrays:
                raise BadValueError(
                    0, f"Column {given!r} has a new type, and {name!r} is taken. Rename that."
                )
            placed[name] = array
        return placed

    def _would_round(
        self, name: str, kind: pa.DataType, array: pa.Array, row_schema: RowSchema, stored: ColumnTypes
    ) -> bool:
        """Whether integers and doubles cannot share the column. A key or a declared type refuses them itself."""
        folded = name.lower()
        if folded in self._key or (isinstance(row_schema, UntypedSchema) and folded not in self._inferred):
            return False
        if pa.types.is_floating(kind):
            return _is_beyond_doubles(array)
        if kind != pa.int64() or not pa.types.is_floating(array.type):
            return False
        if folded not in self._added | self._not_doubles:
            (spelled,) = (one for one in stored if one.lower() == folded)
            if stored.try_doubles(spelled):
                self._notify(f"Widened column {spelled!r} from {kind} to {pa.float64()}.")
            else:
                self._not_doubles.add(folded)
        return folded in self._not_doubles

    def _untyped_arrays(
        self, row_schema: UntypedSchema, rows: Sequence[Row], stored: ColumnTypes
    ) -> dict[str, pa.Array]:
        try:
            arrays = row_schema.arrays(rows, stored)
        except BadValueError:
            rows = self._without_type_errors(row_schema, rows, stored.by_folded_name())
            arrays = row_schema.arrays(rows, stored)
        self._inferred |= set(map(str.lower, arrays)).difference(map(str.lower, stored))
        for name, array in arrays.items():
            if isinstance(rows[array.is_valid().index(True).as_py()].get(name), list | dict):
                self.unmarked.add(name.lower())
        return arrays

    def _without_type_errors(
        self, row_schema: UntypedSchema, rows: Sequence[Row], known: Mapping[str, pa.DataType]
    ) -> list[Row]:
        """Values that contradict an inferred type move beside it, as text. A declared type refuses them."""
        moved = list(map(dict, rows))
        for name in dict.fromkeys(name for row in rows for name in row):
            folded = folded_name(name)
            if folded in known and folded in self._inferred - self._key:
                for index in row_schema.type_errors(name, rows, known[folded]):
                    value = moved[index].pop(name)
                    beside = self._name_beside(column_name(name), known[folded], pa.string())
                    moved[index][beside] = as_text(value)
        return moved

    def _name_beside(self, column: str, stored: pa.DataType, given: pa.DataType) -> str:
        name = f"{column}__{re.sub(r'[^a-z0-9]+', '_', str(given).lower()).strip('_')}"
        if name.lower() not in self.beside:
            self.beside[name.lower()] = column.lower()
            self._notify(
                f"Column {column!r} is {stored}, which cannot hold what the source now sends, so those values go "
                f"to {name!r}. For one column again, stop, drop {column!r} and rename {name!r} to it with `qtab "
                f"alter`, and {SNAPSHOT}."
            )
        return name

    def _learn_from(self, row_schema: EnvelopeSchema) -> None:
        self.unmarked.update(folded_name(name) for name in row_schema.unmarked)
        for name in row_schema.durations:
            self._notify(
                f"Debezium sends the interval {name!r} as hours, and counts a month as 30.4375 days. For the "
                "source's own value, give the connector interval.handling.mode=string."
            )


class _ChosenSchema(NamedTuple):
    """A row schema whose columns pass through a `ColumnChooser`."""

    chooser: ColumnChooser
    row_schema: RowSchema

    def arrays(self, rows: Sequence[Row], stored: ColumnTypes) -> dict[str, pa.Array]:
        return self.chooser.arrays(self.row_schema, rows, stored)


def _can_hold(stored: pa.DataType, given: pa.DataType, *, is_key: bool) -> bool:
    """A key is never widened, so each of its values has to fit."""
    return (wider := widening.common_type(stored, given)) is not None and (
        is_key or widening.is_widening(stored, wider)
    )


def _is_beyond_doubles(array: pa.Array) -> bool:
    if array.type != pa.int64():
        return False
    return any(abs(end or 0) > _EXACT_IN_A_DOUBLE for end in pc.min_max(array).as_py().values())
