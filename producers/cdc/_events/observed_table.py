"""Following the source table's key and columns, which events show only by what they contain.

Invariant: no event is applied under a key that would merge or miss rows. Each event's own key is compared with the
table's, and a difference is either a renamed column or an error.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from itertools import groupby
from typing import Any

from producers.cdc._events.event import Event
from producers.cdc._model.errors import SourceError
from producers.cdc._model.pending import DELETE
from producers.cdc._model.row_schemas import Row, RowSchema, TypedSchema, folded_name

Names = tuple[str, ...]

SNAPSHOT = "have the source send a snapshot"


class ObservedTable:
    """What earlier events have shown of the source's table.

    A shallow copy goes on from the same point, and leaves the original where it was. With `is_key_chosen`, the
    user has named the table's key, so the first messages may be keyed by other columns.
    """

    def __init__(self, saved: Mapping[str, Any], *, is_key_chosen: bool) -> None:
        self._is_key_chosen = is_key_chosen
        self._columns: Names = tuple(saved.get("columns", ()))
        self._message_keys: list[list[str]] = saved.get("message_keys", [])  # those that were accepted
        self._renamed: dict[str, str] = saved.get("renamed_keys", {})  # from the source's name to the table's
        self._renamed_schemas: dict[tuple[RowSchema, Names], RowSchema] = {}
        self.notices: tuple[str, ...] = ()

    def saved(self) -> dict[str, Any]:
        return {"columns": self._columns, "message_keys": self._message_keys, "renamed_keys": self._renamed}

    def follow(self, events: Sequence[Event], event_keys: Sequence[Names], key: Names) -> None:
        """Check the events, and give their key columns the table's names. `event_keys` are the keys they name."""
        start = 0
        layouts = zip([tuple(event.row) for event in events], event_keys, strict=True)
        for (columns, named), alike in groupby(layouts):
            group, start = events[start : (stop := start + len(list(alike)))], stop
            named = tuple(name for name in named if name in columns)  # a router adds fields of its own
            if columns != self._columns:
                self._find_renamed_key(columns, named, key, group[0].row_schema)
                if any(event.kind != DELETE for event in group):  # a delete may have only its key
                    self._note_columns(columns)
            if named:
                self._check_key(group, named, key)
            if self._renamed:
                self._rename(group, columns)

    def _name_in_table(self, name: str) -> str:
        return folded_name(self._renamed.get(name, name))

    def _find_renamed_key(self, columns: Names, named: Names, key: Names, row_schema: RowSchema) -> None:
        """A key column was renamed if a new name stands in its place, and the message key or the schema agrees."""
        if not named and not isinstance(row_schema, TypedSchema):
            return
        old, new = list(map(self._name_in_table, self._columns)), list(map(self._name_in_table, columns))
        old_places, new_places = _places(old, set(new)), _places(new, set(old))
        for name in key:
            if (place := old_places.get(folded_name(name))) is None:
                continue
            for column, folded in zip(columns, new, strict=True):
                if new_places.get(folded) == place and (not named or column in named):
                    self._renamed = self._renamed | {column: name}
                    self._say(
                        f"The source has renamed the key column {name!r} to {column!r}. A table's key cannot be "
                        "renamed, so it keeps the old name."
                    )

    def _note_columns(self, columns: Names) -> None:
        old = {self._name_in_table(name): name for name in self._columns}
        new = {self._name_in_table(name): name for name in columns}
        added = ", ".join(repr(name) for folded, name in new.items() if folded not in old)
        gone = ", ".join(repr(name) for folded, name in old.items() if folded not in new)
        self._columns = columns
        if old and added:
            self._say(
                f"The source now sends {added}, which is null in the rows that have had no event since. If it "
                f"has a default or was renamed, {SNAPSHOT}."
            )
        if gone:
            self._say(
                f"The source no longer sends {gone}, which stays in the rows that have had no event since. If it "
                f"was dropped, run `qtab alter drop-column`; if it was renamed, first {SNAPSHOT}."
            )

    def _check_key(self, events: Sequence[Event], named: Names, key: Names) -> None:
        theirs, ours = set(map(self._name_in_table, named)), set(map(folded_name, key))
        if sorted(theirs) not in self._message_keys:
            may_differ = theirs < ours or (self._is_key_chosen and not theirs > ours)
            if theirs != ours and (self._message_keys or not may_differ):
                raise _other_key(named, key, is_first=not self._message_keys and not theirs > ours)
            self._message_keys = [*self._message_keys, sorted(theirs)]
        if theirs < ours and any(_has_only(event, named) for event in events):
            raise SourceError(
                f"A delete has only the source's key ({', '.join(named)}), but the table's is ({', '.join(key)}). "
                "Use a table with the source's key, or set REPLICA IDENTITY FULL and start from a new snapshot."
            )

    def _rename(self, events: Sequence[Event], columns: Names) -> None:
        names = {name: self._renamed[name] for name in columns if name in self._renamed}
        taken = set(map(folded_name, names.values()))  # by a later column that has the key's old name
        names |= {name: f"source_{name}" for name in columns if folded_name(name) in taken}

        def renamed(row: Row) -> Row:
            return {names.get(name, name): value for name, value in row.items()}

        for event in events if names else ():
            if isinstance(row_schema := event.row_schema, TypedSchema):
                if (row_schema, columns) not in self._renamed_schemas:
                    self._renamed_schemas[row_schema, columns] = twin = copy(row_schema)
                    twin.columns = renamed(dict(row_schema.columns))
                event.row_schema = self._renamed_schemas[row_schema, columns]
            event.row, event.before = renamed(event.row), event.before and renamed(event.before)
            event.other_key = event.other_key and renamed(event.other_key)
            event.omitted = [names.get(name, name) for name in event.omitted]

    def _say(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices += (notice,)


def _places(names: Sequence[str], shared: set[str]) -> dict[str, tuple[int, int]]:
    """For each name that is not shared: how many shared ones precede it, and how many others follow those."""
    places, anchors, since = {}, 0, 0
    for name in names:
        if name in shared:
            anchors, since = anchors + 1, 0
        else:
            places[name], since = (anchors, since), since + 1
    return places


def _has_only(event: Event, columns: Names) -> bool:
    """PostgreSQL's connector fills the rest of a deleted row with nulls, zeros and empty text."""
    is_postgres_delete = event.kind == DELETE and event.source is not None and event.source.lsn is not None
    return is_postgres_delete and not any(value for name, value in event.row.items() if name not in columns)


def _other_key(named: Names, key: Names, *, is_first: bool) -> SourceError:
    advice = " If messages are keyed by other columns on purpose, name the table's key with --primary-key."
    return SourceError(
        f"An event's key is ({', '.join(named)}), but the table's is ({', '.join(key)}), so rows would be merged "
        f"or missed. If the source's primary key has changed, {SNAPSHOT} to a new topic or file, and apply "
        f"that to a new table.{advice if is_first else ''}"
    )
