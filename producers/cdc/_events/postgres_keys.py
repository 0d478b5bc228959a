"""Noticing a PostgreSQL table whose events do not identify its rows by their primary key.

No event names the table's constraints or its replica identity, so both faults are told by what they cause.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from producers.cdc._apply.target_table import TargetTable
from producers.cdc._events.event import Event
from producers.cdc._model.errors import SourceError
from producers.cdc._model.omitted import Omission, fill_omitted, keys_of
from producers.cdc._model.pending import DELETE, INSERT, PendingChanges
from producers.cdc._model.row_schemas import Row

_EMPTY = (0, "", "AA==", "00000000-0000-0000-0000-000000000000")  # the third is a decimal
_MAX_MOVED_ROWS = 100_000
_NEW_TABLE = "Then have the source send a snapshot to a new topic or file, and apply that to a new table."


class DeferredKeys:
    """A check for a deferrable key, under which a row can move to a key before the row that has it leaves.

    The second row's delete would remove the first. It shows by an old row that is not the one that moved in.
    """

    def __init__(self) -> None:
        self._transaction: Any = None
        self._first_deleted: Row | None = None
        self._moved: dict[str, Event] = {}  # in this transaction, by their new key

    def check(self, events: Sequence[Event], key: Sequence[str]) -> None:
        if not self._moved and all(event.kind != DELETE and not event.other_key for event in events):
            return
        for event in events:
            if (source := event.source) is None or type(source.lsn) is not int:
                continue
            if source.txId != self._transaction:
                self._transaction, self._first_deleted, self._moved = source.txId, None, {}
            if event.kind == DELETE and self._first_deleted is None:
                self._first_deleted = event.row
            is_moved = event.kind == INSERT and event.other_key and len(self._moved) < _MAX_MOVED_ROWS
            if is_moved or self._moved:
                values = ", ".join(repr(event.row.get(name)) for name in key)
                if (moved := self._moved.pop(values, None)) and self._deletes_another(event, moved):
                    raise SourceError(
                        f"Two rows of the source had the key ({values}) at once, so one would be lost. Make its "
                        f"primary key NOT DEFERRABLE. {_NEW_TABLE}"
                    )
                if is_moved:
                    self._moved[values] = event

    def _deletes_another(self, event: Event, moved: Event) -> bool:
        """Only a value that differs between two deletes is known to be the row's own, and no filler."""
        if (
            event.kind != DELETE
            or event.row_schema is not moved.row_schema
            or event.source.lsn <= moved.source.lsn
        ):
            return False
        first = self._first_deleted or {}
        return any(
            value != first.get(name, value) and value != moved.row.get(name, value)
            for name, value in event.row.items()
            if name not in event.omitted and name not in moved.omitted
        )


class KeylessDeletes:
    """A check for a replica identity that lacks a key column.

    Debezium fills that column with zero or empty text in each delete. It shows by such a delete for a row that the
    table does not have, unless the delete is a repeat.
    """

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self._last: list[int] = saved.get("empty_key_delete", [])  # its commit time and LSN
        self._origins: dict[int, object] = {}  # of those that wait for a commit, by their id

    def saved(self) -> dict[str, Any]:
        return {"empty_key_delete": self._last}

    def note(self, events: Sequence[Event], key: Sequence[str], origins: Sequence[object]) -> None:
        """`origins` has one for each message."""
        for event in events:
            if event.kind == DELETE and event.source and any(event.row.get(one) in _EMPTY for one in key):
                place = [event.source.ts_ms, event.source.lsn]
                if set(map(type, place)) == {int} and place > self._last:
                    self._last, self._origins[id(origins[event.index])] = place, origins[event.index]

    def notice(self, rows: pa.Table, pending: PendingChanges, target: TargetTable) -> str | None:
        noted, self._origins = self._origins, {}
        indexes = [at for at, origin in enumerate(pending.origins if noted else ()) if id(origin) in noted]
        omitted = {at: Omission() for at in indexes if pending.kinds[at] == DELETE}
        if not omitted or not (unknown := fill_omitted(rows, target.key, omitted, target.find, None)[1]):
            return None
        (key,) = keys_of(rows.slice(unknown[0], 1), target.key)
        return (
            f"A delete is for the key ({', '.join(map(str, key))}), which {target.name} does not have. Debezium "
            "sends such a key if the source's REPLICA IDENTITY is an index that lacks it, and deleted rows then "
            f"stay. If so, set it to DEFAULT or FULL. {_NEW_TABLE}"
        )
