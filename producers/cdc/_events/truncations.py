"""Deciding what a truncation, or other DDL that removes rows, does to the table.

Invariant: a truncation deletes only rows that the source's did. So it spares the rows of other tables that a
pattern has merged, and it takes effect at its place in the source's log, even if it arrives too early or too late.
"""

import re
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import msgspec

from producers.cdc._apply.target_table import Marker, Notify
from producers.cdc._events.event import DDL, DROP, TRUNCATE, Event, table_name
from producers.cdc._events.replays import EventStamp, stamp_of

_WITHOUT_EVENTS = re.compile(
    r"\b(?:(?:TRUNCATE|DROP|EXCHANGE)\s+PARTITION|(?:DISCARD|IMPORT)\s+TABLESPACE|RENAME\s+(?:TABLES?|TO|AS)"
    r"|DROP\s+(?P<database>DATABASE|SCHEMA))\b",
    re.IGNORECASE,
)
_REMEDY = "To mend it, have the source send a snapshot to a new topic or file, and apply that to a new table."
_MAX_TABLES = 256
_UNKNOWN = "*"  # stands for the tables that a pattern matched before they were recorded


class TruncationState(msgspec.Struct, omit_defaults=True):
    """What is stored about truncations.

    `tables` are those whose rows were taken, and `dropped` is one that the source has dropped since. `latest` is
    the event that was sent last, and `truncation` the last one that was applied. `reread_ms` is when that was
    sent, if it has deleted rows that came after it in the log.
    """

    tables: tuple[str, ...] = ()
    dropped: str | None = None
    latest: EventStamp | None = None
    truncation: EventStamp | None = None
    reread_ms: int | None = None


class Truncations:
    """A filter that turns truncations and DDL into what they mean for the table.

    `markers` gives the latest marker of each of the table's producers, as others may merge tables into it too. A
    reader that sets `can_reread` goes back to the state's `reread_ms` whenever there is one, and then clears it.
    """

    def __init__(self, marker: Marker, markers: Callable[[], Mapping[str, Any]], notify: Notify) -> None:
        self.state, self._markers, self._notify = _state_in(marker), markers, notify
        self.can_reread = False

    def saved(self) -> dict[str, Any]:
        return {"truncations": msgspec.to_builtins(self.state)}

    def resolved(self, events: list[Event]) -> list[Event]:
        """The changes to apply. Each truncation among them deletes every row."""
        state = self.state
        if state.dropped or state.truncation or not {DDL, DROP, TRUNCATE}.isdisjoint(map(_kind_of, events)):
            kept: list[Event] = []
            noted = 0
            for event in events:
                if event.kind in (DDL, DROP, TRUNCATE) or state.dropped:
                    self._note(kept[noted:])
                    kept += self._in_place_of(event)
                    noted = len(kept)
                elif not self._is_truncated(event):
                    kept.append(event)
            events = kept
        self._note(events)
        return events

    def _note(self, events: list[Event]) -> None:
        state = self.state
        for table in map(table_name, dict.fromkeys([event.table for event in events if event.row])):
            if table and table not in state.tables and len(state.tables) < _MAX_TABLES:
                state.tables += (table,)
        sent = [event for event in reversed(events) if type(event.sent_ms) is int]
        if sent and (stamp := stamp_of(max(sent, key=_sent_ms_of))):
            state.latest = max(stamp, state.latest or stamp, key=attrgetter("sent_ms", "place"))

    def _in_place_of(self, event: Event) -> list[Event]:
        state, table = self.state, table_name(event.table)
        if event.kind == DDL:
            self._read_statement(event.row["sql"])
        elif event.kind == TRUNCATE:
            if not self._is_truncated(event) and self._has_every_row(table, "truncated"):
                self._note_truncation(event)
                return [event]
        elif event.kind == DROP:
            if table in state.tables and self._has_every_row(table, "dropped"):
                state.dropped = table
                self._notify(
                    f"The source has dropped {table}. Its rows stay until a table of that name has one."
                )
        else:
            if table == state.dropped:  # it has been created again
                state.dropped = None
                if self._has_every_row(table, "dropped"):
                    return [Event(event.row_schema, TRUNCATE, {}, index=event.index), event]
            return [event]
        return []

    def _has_every_row(self, table: str, verb: str) -> bool:
        tables = set(self.state.tables).union(
            *(_state_in(marker).tables for marker in self._markers().values())
        )
        if not table or tables <= {table}:
            return True
        if table in tables or _UNKNOWN in tables or len(tables) >= _MAX_TABLES:
            self._notify(
                f"The source has {verb} {table}. Its rows cannot be told from those of the tables that are merged "
                f"with it, so they stay. {_REMEDY}"
            )
        return False

    def _is_truncated(self, event: Event) -> bool:
        """Whether the last truncation has already deleted its row, or is this very event."""
        last = self.state.truncation
        if last is None or type(event.sent_ms) is not int or event.sent_ms > last.sent_ms:
            return False
        stamp = stamp_of(event)
        return stamp is not None and (_follows(last, stamp) or (event.kind == TRUNCATE and stamp == last))

    def _note_truncation(self, event: Event) -> None:
        state = self.state
        state.truncation = stamp = stamp_of(event)
        if stamp is None or state.latest is None or not _follows(state.latest, stamp):
            return
        if self.can_reread:
            state.reread_ms = min(stamp.sent_ms, state.reread_ms or stamp.sent_ms)
        else:
            self._notify(
                "A truncation has come after rows that the source wrote later, and has deleted them too. To get "
                "them back, apply the events again: a topic with a new --producer-id, or files with --again."
            )

    def _read_statement(self, sql: str) -> None:
        if match := _WITHOUT_EVENTS.search(sql):
            words = set(re.findall(r"[\w$-]+", sql.lower()))
            part = 0 if match["database"] else -1
            if any(table.lower().split(".")[part] in words for table in self.state.tables):
                self._notify(
                    f"The source ran {sql!r:.200}, which can remove or replace rows without an event. {_REMEDY}"
                )


_kind_of, _sent_ms_of = attrgetter("kind"), attrgetter("sent_ms")


def _state_in(marker: Any) -> TruncationState:
    if not isinstance(marker, dict) or "source_table" not in marker:  # new, or another kind of producer's
        return TruncationState()
    if saved := marker.get("learnt", {}).get("truncations"):
        return msgspec.convert(saved, TruncationState)
    if marker.get("table"):
        return TruncationState((marker["table"],))
    return TruncationState((_UNKNOWN,) if re.search(r"[*?[]", marker["source_table"] or "") else ())


def _follows(later: EventStamp, earlier: EventStamp) -> bool:
    """Whether it is later in the log, in its commit and in its sending.

    No one of them is enough: a repeat after a crash is sent later, and a restored database commits later.
    """
    return (
        later.log == earlier.log
        and later.place > earlier.place
        and later.committed_ms >= earlier.committed_ms
        and later.sent_ms >= earlier.sent_ms
    )
