"""Canal's flat JSON messages, in which every value is text and `mysqlType` says how to read it."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Any

import msgspec
import pyarrow as pa

from producers.cdc._events.event import DDL, DROP, TRUNCATE, Event, JsonFields, no_row, unknown_operation
from producers.cdc._events.untyped import UntypedSchema
from producers.cdc._model.errors import BadChangeError
from producers.cdc._model.pending import DELETE, INSERT, UPDATE
from producers.cdc._model.row_schemas import RowSchema, SourceColumn, TypedSchema
from producers.cdc._model.values import LOCAL_TIME, parse_date, parse_json, parse_local_time, to_decimal
from producers.cdc._mysql.types import arrow_type, base_name

_KINDS = {"INSERT": INSERT, "INIT": INSERT, "UPDATE": UPDATE, "DELETE": DELETE}
_DDL_TYPES = ("ALTER", "RENAME", "QUERY")
_DROPS_TEMPORARY = re.compile(r"\bDROP\s+(?:/\*!\d*\s*)?TEMPORARY\b", re.IGNORECASE)
_MEMBER = re.compile(r"'((?:[^']|'')*)'")


class _CanalMessage(msgspec.Struct, gc=False):
    """The fields that we read of a Canal message."""

    type: Any
    data: Any = None
    old: Any = None
    database: Any = None
    table: Any = None
    sql: Any = None
    mysqlType: msgspec.Raw = msgspec.Raw(b"null")  # noqa: N815
    pkNames: Any = None  # noqa: N815


_FIELDS = JsonFields(_CanalMessage, "canal-json")


class Canal:
    """The decoder of `canal-json`."""

    shared_characters = 0

    def __init__(self) -> None:
        self._types: Any = None
        self._types_as_sent: Any = None
        self._row_schema: RowSchema = UntypedSchema()

    def decode(self, texts: Iterable[tuple[int, str]]) -> list[Event]:
        events: list[Event] = []
        for index, text in texts:
            message = _FIELDS.read(text)
            if type(message.data) is dict:
                _FIELDS.refuse(parse_json(text))
            table = message.database, message.table
            if kind := _KINDS.get(message.type):
                self._add_rows(events, message, kind, index)
            elif message.type == "TRUNCATE":
                events.append(Event(self._row_schema, TRUNCATE, {}, index=index, table=table))
            elif message.data:  # DDL has none
                raise unknown_operation(message.type, "type", _KINDS)
            elif message.type == "ERASE" and not _DROPS_TEMPORARY.search(str(message.sql)):
                events.append(Event(self._row_schema, DROP, {}, index=index, table=table))
            elif message.sql and message.type in _DDL_TYPES:
                events.append(Event(self._row_schema, DDL, {"sql": str(message.sql)}, index=index))
        return events

    def decode_key(self, text: str) -> Event | None:
        return None

    def key_columns(self, text: str) -> tuple[str, ...]:
        return ()

    def _add_rows(self, events: list[Event], message: _CanalMessage, kind: str, index: int) -> None:
        if message.mysqlType != self._types_as_sent:
            self._learn_types(message.mysqlType)
        rows, befores = message.data or message.old, message.old if kind == UPDATE else None
        if not rows or type(rows) is not list:
            raise BadChangeError(f"The event's 'data' is {message.data!r:.40}, but must be a list of rows.")
        if befores and len(befores) != len(rows):
            raise BadChangeError(f"The event has {len(rows)} row(s) in 'data', but {len(befores)} in 'old'.")
        table = message.database, message.table
        for at, row in enumerate(rows):
            if type(row) is not dict:
                raise no_row(row, "data")
            if (before := befores[at] if befores else None) and type(before) is not dict:
                raise no_row(before, "old")
            if self._types and not row.keys() <= self._types.keys():  # Canal's own schema is behind
                self._use_types(self._types | {name: "text" for name in row if name not in self._types})
            events.append(
                Event(self._row_schema, kind, row, before, (), False, None, index, table, message.pkNames)
            )

    def _learn_types(self, sent: msgspec.Raw) -> None:
        """They seldom change, so they are parsed only when they do."""
        if (types := parse_json(bytes(sent).decode())) != self._types:
            self._use_types(types)
        self._types_as_sent = sent

    def _use_types(self, types: Any) -> None:
        columns = {name: _column(sql_type) for name, sql_type in (types or {}).items()}
        self._types, self._row_schema = types, TypedSchema(columns) if columns else UntypedSchema()


def _column(sql_type: str) -> SourceColumn:
    kind, name, types = arrow_type(sql_type), base_name(sql_type), pa.types
    if name in ("enum", "set") and (members := [one.replace("''", "'") for one in _MEMBER.findall(sql_type)]):
        return SourceColumn(kind, partial(_enum_label if name == "enum" else _set_labels, members))
    if types.is_timestamp(kind):
        # Even a TIMESTAMP is in Canal's own zone, which it does not name.
        return SourceColumn(LOCAL_TIME, parse_local_time)
    if types.is_integer(kind):
        return SourceColumn(kind, lambda value: int(value) if isinstance(value, str) else value)
    if types.is_floating(kind):
        return SourceColumn(kind, float)
    if types.is_decimal(kind):
        return SourceColumn(kind, to_decimal)
    if types.is_binary(kind):
        return SourceColumn(kind, lambda text: text.encode("latin-1"))
    return SourceColumn(kind, parse_date if types.is_date(kind) else None)


def _enum_label(members: list[str], value: str) -> str:
    """Canal sends the member's place in the list, from 1."""
    return ["", *members][int(value)] if value.isdecimal() else value


def _set_labels(members: list[str], value: str) -> str:
    if not value.isdecimal():
        return value
    if int(value) >> len(members):
        raise ValueError
    return ",".join(member for place, member in enumerate(members) if int(value) >> place & 1)
