"""MongoDB's updates, which name only the fields that changed, as whole documents.

Invariant: an update is applied to the version just before it. That comes from an earlier change in the batch, or
from the table, or from the server's history. No document is read as it is by now, so none arrives out of order.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import bson

from producers.cdc._model.pending import DELETE, UPDATE, Change
from producers.cdc._model.row_schemas import Row
from producers.cdc._model.source import Completed, FindStored, LogEntry
from producers.cdc._mongodb.documents import KEY, document_of, json_text, key_text

FindAsOf = Callable[[Sequence[Any], bson.Timestamp], list[Row] | None]  # None once the server has forgotten

ENTRIES_PER_LOOKUP = 500
MAX_BYTES = 64 * 2**20
_REMOVED = object()


class Update(Change, gc=False):
    """An update whose `row` has only the `_id`.

    `description` is the event's `updateDescription`, unless that was too large.
    """

    description: Any = None
    at: Any = None


class Versions:
    """The latest version of each document that a batch of one collection's changes has touched."""

    def __init__(self, in_table: FindStored, in_history: FindAsOf, *, is_in_sync: bool) -> None:
        """Unless the table `is_in_sync` with the source, its rows are a last resort."""
        self._in_table, self._in_history, self._is_level = in_table, in_history, is_in_sync
        self._documents: dict[str, Row | None] = {}
        self._read_at: dict[str, bson.Timestamp] = {}  # these have all changes of that time already
        self._is_exact = True

    def complete(self, entries: Sequence[LogEntry]) -> Completed:
        whole: list[LogEntry] = []
        size_bytes = 0
        for index, entry in enumerate(entries):
            if index % ENTRIES_PER_LOOKUP == 0:
                self._load([one.changes[0] for one in entries[index : index + ENTRIES_PER_LOOKUP]])
            (change,) = entry.changes
            if isinstance(change, Update):
                whole.append(self._applied(entry, change))
            else:
                key = key_text(change.row[KEY])
                self._documents[key] = None if change.kind == DELETE else change.row
                self._read_at.pop(key, None)
                whole.append(entry)
            if (size_bytes := size_bytes + whole[-1].size_bytes) > MAX_BYTES:
                break
        return Completed(whole, self._is_exact)

    def _load(self, changes: Sequence[Change]) -> None:
        """Find the documents whose first change is an update."""
        first: dict[str, Change] = {}
        for change in changes:
            first.setdefault(key_text(change.row[KEY]), change)
        wanted = {
            key: one for key, one in first.items() if isinstance(one, Update) and key not in self._documents
        }
        if wanted and self._is_level:
            self._load_from_table(wanted)
        missing = {key: one for key, one in wanted.items() if key not in self._documents}
        if missing and not self._load_from_history(missing):
            self._is_exact = False
            self._documents |= dict.fromkeys(missing)
            self._load_from_table(missing)

    def _load_from_table(self, updates: dict[str, Update]) -> None:
        for row in self._in_table([(key,) for key in updates]):
            self._documents[row[KEY]] = document_of(row) | updates[row[KEY]].row

    def _load_from_history(self, updates: dict[str, Update]) -> bool:
        """As of the earliest of the updates, which is before any other change to these documents."""
        at = min(one.at for one in updates.values())
        if (found := self._in_history([one.row[KEY] for one in updates.values()], at)) is None:
            return False
        self._documents |= dict.fromkeys(updates) | {key_text(one[KEY]): one for one in found}
        self._read_at |= dict.fromkeys(updates, at)
        return True

    def _applied(self, entry: LogEntry, update: Update) -> LogEntry:
        key = key_text(update.row[KEY])
        document = self._documents[key]
        if document is not None and self._read_at.get(key) != update.at:
            try:
                document = self._documents[key] = _updated(document, update.description)
            except (ValueError, LookupError, TypeError):  # it is not the version that was updated
                if not self._load_from_history({key: update}):
                    self._documents[key] = None
                    return entry._replace(changes=(), stale=lambda _: True)
                document = self._documents[key]
        if document is None:  # a copy will bring it, or the same transaction deletes it
            return entry._replace(changes=())
        return entry._replace(
            changes=[Change(update.row_schema, UPDATE, document)], size_bytes=len(bson.encode(document))
        )


def _updated(document: Row, description: Row | None) -> Row:
    """A field with a change inside it becomes JSON text, as in the table."""
    if description is None:
        raise ValueError("the event does not describe its update")
    spelled_out = description.get("disambiguatedPaths", {})
    steps = [
        *((one["field"], slice(one["newSize"])) for one in description.get("truncatedArrays", ())),
        *((path, _REMOVED) for path in description["removedFields"]),
        *description["updatedFields"].items(),
    ]
    result, opened = dict(document), {}
    for path, value in steps:
        field, *inner = spelled_out.get(path) or path.split(".")
        if inner and path in document and "disambiguatedPaths" not in description:
            raise ValueError("MongoDB 6.0 does not say whether the dots are part of a name")
        if inner or isinstance(value, slice):
            if field not in opened:
                old = result[field]
                opened[field] = json.loads(old if isinstance(old, str) else json_text(old))
            _change_within(opened, [field, *inner], value)
        elif value is _REMOVED:
            result.pop(field, None)
        else:
            result[field] = value
    return result | {field: json_text(value) for field, value in opened.items()}


def _change_within(holder: Any, path: Sequence[str | int], value: Any) -> None:
    """`value` is the new one, the slice of an array that stays, or `_REMOVED`."""
    for step in path[:-1]:
        holder = holder[_place(holder, step)]
    place = _place(holder, path[-1])
    if isinstance(value, slice):
        holder[place] = holder[place][value]
    elif value is _REMOVED:
        del holder[place]
    else:
        if isinstance(place, int):
            holder += [None] * (place + 1 - len(holder))
        holder[place] = json.loads(json_text(value))


def _place(holder: Any, step: str | int) -> str | int:
    return int(step) if isinstance(holder, list) else str(step)
