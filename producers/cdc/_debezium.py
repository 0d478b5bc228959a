"""Debezium's JSON events, with or without the schema envelope."""

import base64
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import msgspec

from producers.cdc._debezium_types import columns_of
from producers.cdc._decimal_text import DecimalText
from producers.cdc._errors import BadChangeError
from producers.cdc._event import TRUNCATE, Event, Fields, no_row
from producers.cdc._pending import DELETE, INSERT, UPDATE
from producers.cdc._shapes import Row, Shape, TypedShape
from producers.cdc._untyped import UntypedShape
from producers.cdc._values import parse_json, parse_json_from

_KINDS = {"c": INSERT, "r": INSERT, "u": UPDATE, "d": DELETE}
_NOT_ROWS = {"ddl", "tableChanges", "event_count"}  # schema changes and transactions' bounds
_MAX_SCHEMAS = 256
_ENVELOPE_START = re.compile(r'\{\s*"schema"\s*:\s*')
_PAYLOAD_START = re.compile(r'\s*,\s*"payload"\s*:\s*')

# What stands in for an unchanged TOAST value: in text, bytes, arrays of each, integer arrays and maps.
_UNAVAILABLE = "__debezium_unavailable_value"
_UNAVAILABLE_BYTES = base64.b64encode(_UNAVAILABLE.encode()).decode()
_PLACEHOLDERS = (
    *(_UNAVAILABLE, [_UNAVAILABLE], {_UNAVAILABLE: _UNAVAILABLE}, f'{{"{_UNAVAILABLE}":"{_UNAVAILABLE}"}}'),
    *(_UNAVAILABLE_BYTES, [_UNAVAILABLE_BYTES], list(_UNAVAILABLE.encode())),
)
_TEXT_PLACEHOLDERS = frozenset(one for one in _PLACEHOLDERS if isinstance(one, str))


class _Source(msgspec.Struct, gc=False):
    db: Any = None
    schema: Any = None
    table: Any = None
    lsn: Any = None


class _Message(msgspec.Struct, gc=False):
    op: Any
    before: Any = None
    after: Any = None
    source: _Source = msgspec.field(default_factory=_Source)


_FIELDS = Fields(_Message, "debezium-json")


class Debezium:
    def __init__(self, decimal_encoding: str | None = None) -> None:
        self._untyped: Shape = UntypedShape(DecimalText(decimal_encoding))
        self._shapes: dict[str, Shape] = {}
        self._envelope, self.shared_characters = "", 0
        self._enveloped_shape: Shape = self._untyped
        self._deleted_at: Any = None

    def decode(self, texts: Iterable[tuple[int, str]]) -> list[Event]:
        events = []
        for index, shape, message in self._opened(texts):
            source, kind = message.source, _KINDS.get(message.op)
            table = source.db, source.schema, source.table
            if kind is None:
                if message.op == "t":
                    events.append(Event(shape, TRUNCATE, {}, index=index, table=table))
                elif message.op != "m":
                    raise BadChangeError(
                        f"The event's 'op' is {message.op!r:.20}, but must be c, r, u, d, t or m."
                    )
                continue
            row = message.before if kind is DELETE else message.after
            if type(row) is not dict:
                raise no_row(row, "before" if kind is DELETE else "after")
            if (before := message.before if kind is UPDATE else None) and type(before) is not dict:
                raise no_row(before, "before")
            is_moved = self._deleted_at is not None and kind is INSERT and self._deleted_at == source.lsn
            self._deleted_at = source.lsn if kind is DELETE else None
            events.append(Event(shape, kind, row, before, (), is_moved, index, table))
        _take_out_placeholders(events)
        return events

    def decode_key(self, text: str) -> Event | None:
        key, shape = parse_json(text), self._untyped
        if isinstance(key, dict) and key.keys() == {"schema", "payload"}:
            key, shape = key["payload"], TypedShape(columns_of(key["schema"])) if key["schema"] else shape
        return Event(shape, DELETE, key) if isinstance(key, dict) else None

    def _opened(self, texts: Iterable[tuple[int, str]]) -> Iterator[tuple[int, Shape, _Message]]:
        """The schema is most of an event and seldom changes, so it is parsed only when it does."""
        read, shared = _FIELDS.read_strictly, 0
        envelope, start = self._envelope, len(self._envelope)
        for index, text in texts:
            try:
                if start and text.startswith(envelope) and text[-1] == "}":
                    shared += start
                    yield index, self._enveloped_shape, read(text[start:-1])
                else:
                    yield index, self._untyped, read(text)
            except (ValueError, RecursionError):  # a new schema, no row, another layout, or damage
                shape, message = self._parsed(text)
                envelope, start = self._envelope, len(self._envelope)
                if not _is_about_no_row(message):
                    yield index, shape, _message_of(message)
        self.shared_characters = shared

    def _parsed(self, text: str) -> tuple[Shape, Any]:
        if (self._envelope and text.startswith(self._envelope)) or self._learn_envelope(text):
            return self._enveloped_shape, parse_json(text)["payload"]
        message = parse_json(text)
        if not isinstance(message, dict) or "payload" not in message or "op" in message:
            return self._untyped, message
        return self._shape(message.get("schema")), message["payload"]

    def _learn_envelope(self, text: str) -> bool:
        if not (start := _ENVELOPE_START.match(text)):
            return False
        schema, end = parse_json_from(text, start.end())
        if not (payload := _PAYLOAD_START.match(text, end)):
            return False
        self._envelope, self._enveloped_shape = text[: payload.end()], self._shape(schema)
        return True

    def _shape(self, schema: Any) -> Shape:
        """Equal schemas give the same object, so that their rows are converted together."""
        fields = (schema or {}).get("fields", ())
        row = next((field for field in fields if field.get("field") in ("after", "before")), None)
        if row is None or row.get("type") != "struct":
            return self._untyped
        if (name := repr(row["fields"])) not in self._shapes:
            if len(self._shapes) >= _MAX_SCHEMAS:
                self._shapes.clear()
            self._shapes[name] = TypedShape(columns_of(row))
        return self._shapes[name]


def _is_about_no_row(message: Any) -> bool:
    if not isinstance(message, dict) or "op" in message:
        return message is None
    return bool(_NOT_ROWS & message.keys()) or message.keys() == {"ts_ms"}


def _message_of(parsed: Any) -> _Message:
    message = _FIELDS.of(parsed)
    message.source = _Source(*map((parsed.get("source") or {}).get, _Source.__struct_fields__))
    return message


def _may_have_placeholders(rows: list[Row]) -> bool:
    try:
        return not _TEXT_PLACEHOLDERS.isdisjoint(chain.from_iterable(map(dict.values, rows)))
    except TypeError:  # there is a list or an object
        return True


def _take_out_placeholders(events: list[Event]) -> None:
    """Remove them from both images. The columns whose value is in neither become gaps."""
    if not _may_have_placeholders([one.row for one in events] + [one.before for one in events if one.before]):
        return
    for event in events:
        row, before = event.row, event.before or {}
        if _may_have_placeholders([row, before]):
            for name in [name for name, value in before.items() if value in _PLACEHOLDERS]:
                del before[name]
            unavailable = [name for name, value in row.items() if value in _PLACEHOLDERS]
            row.update({name: before.get(name) for name in unavailable})
            event.gaps = [name for name in unavailable if row[name] is None]
