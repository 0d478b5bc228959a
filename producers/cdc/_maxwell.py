"""Maxwell's JSON events, which carry no types."""

from collections.abc import Iterable
from typing import Any

import msgspec

from producers.cdc._event import Event, Fields, no_row, unknown_operation
from producers.cdc._pending import DELETE, INSERT, UPDATE
from producers.cdc._untyped import UntypedShape
from producers.cdc._values import parse_json

_KINDS = {"insert": INSERT, "bootstrap-insert": INSERT, "update": UPDATE, "delete": DELETE}
_NOT_ROWS = ("bootstrap-", "table-", "database-", "heartbeat")
_KEY_PREFIX = "pk."


class _Message(msgspec.Struct, gc=False):
    type: Any
    data: Any = None
    old: Any = None
    database: Any = None
    table: Any = None
    primary_key_columns: Any = None


_FIELDS = Fields(_Message, "maxwell-json")


class Maxwell:
    shared_characters = 0

    def __init__(self) -> None:
        self._shape = UntypedShape()

    def decode(self, texts: Iterable[tuple[int, str]]) -> list[Event]:
        events, shape = [], self._shape
        for index, text in texts:
            message = _FIELDS.read(text)
            row, old = message.data, message.old
            if type(row) is list:
                _FIELDS.refuse(parse_json(text))
            if (kind := _KINDS.get(message.type)) is None:
                if message.type.startswith(_NOT_ROWS):
                    continue
                raise unknown_operation(message.type, "type", _KINDS)
            if type(row) is not dict:
                raise no_row(row, "data")
            if old and type(old) is not dict:
                raise no_row(old, "old")
            table = message.database, message.table
            events.append(Event(shape, kind, row, old, (), False, index, table, message.primary_key_columns))
        return events

    def decode_key(self, text: str) -> Event | None:
        key = parse_json(text)
        fields = key.items() if isinstance(key, dict) else ()
        row = {
            name.removeprefix(_KEY_PREFIX): value for name, value in fields if name.startswith(_KEY_PREFIX)
        }
        return Event(self._shape, DELETE, row, table=(key.get("database"), key.get("table"))) if row else None
