"""Maxwell's JSON events, which carry no types."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import msgspec

from producers.cdc._events.event import DDL, DROP, Event, JsonFields, members_of, no_row, unknown_operation
from producers.cdc._events.untyped import UntypedSchema
from producers.cdc._model.pending import DELETE, INSERT, UPDATE
from producers.cdc._model.values import exact_number, parse_json

_KINDS = {"insert": INSERT, "bootstrap-insert": INSERT, "update": UPDATE, "delete": DELETE}
_NOT_ROWS = ("bootstrap-", "table-", "database-", "heartbeat")
_KEY_PREFIX = "pk."


class _MaxwellMessage(msgspec.Struct, gc=False):
    """The fields that we read of a Maxwell message."""

    type: Any
    data: Any = None
    old: Any = None
    database: Any = None
    table: Any = None
    sql: Any = None
    primary_key_columns: Any = None


def _read_fraction(text: str) -> float | Decimal:
    """Maxwell pads a DECIMAL to its scale, and never a DOUBLE, so 12.50 shows which its column is."""
    if text[-1] == "0" and text[-2] != "." and "e" not in text and "E" not in text:
        return Decimal(text)
    return exact_number(text)


_FIELDS = JsonFields(_MaxwellMessage, "maxwell-json", _read_fraction)


class Maxwell:
    """The decoder of `maxwell-json`."""

    shared_characters = 0

    def __init__(self) -> None:
        self._row_schema = UntypedSchema()

    def decode(self, texts: Iterable[tuple[int, str]]) -> list[Event]:
        events, row_schema = [], self._row_schema
        for index, text in texts:
            message = _FIELDS.read(text)
            row, old, table = message.data, message.old, (message.database, message.table)
            if type(row) is list:
                _FIELDS.refuse(parse_json(text))
            if (kind := _KINDS.get(message.type)) is None:
                if not message.type.startswith(_NOT_ROWS):
                    raise unknown_operation(message.type, "type", _KINDS)
                if message.type == "table-drop":
                    events.append(Event(row_schema, DROP, {}, index=index, table=table))
                elif message.sql:
                    events.append(Event(row_schema, DDL, {"sql": str(message.sql)}, index=index))
                continue
            if type(row) is not dict:
                raise no_row(row, "data")
            if old and type(old) is not dict:
                raise no_row(old, "old")
            key = message.primary_key_columns
            events.append(Event(row_schema, kind, row, old, (), False, None, index, table, key))
        return events

    def decode_key(self, text: str) -> Event | None:
        key = parse_json(text)
        if not (row := {name: key[_KEY_PREFIX + name] for name in self.key_columns(text)}):
            return None
        return Event(self._row_schema, DELETE, row, table=(key.get("database"), key.get("table")))

    def key_columns(self, text: str) -> tuple[str, ...]:
        names = members_of(text)
        return tuple(name.removeprefix(_KEY_PREFIX) for name in names if name.startswith(_KEY_PREFIX))
