"""The binary log's row events as changes, with the values that its driver misreads put right."""

from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from typing import Any

from pymysqlreplication import row_event
from pymysqlreplication.constants import FIELD_TYPE, NONE_SOURCE

from producers.cdc._errors import PositionLostError
from producers.cdc._mysql_json import parse_binary_json
from producers.cdc._mysql_types import JsonValue, column_for
from producers.cdc._pending import DELETE, INSERT, UPDATE, Change
from producers.cdc._shapes import Row, TypedShape

_LEFT_OUT = (NONE_SOURCE.COLS_BITMAP, NONE_SOURCE.JSON_PARTIAL_UPDATE)
_TYPE_NAMES = {
    FIELD_TYPE.TINY: "tinyint",
    FIELD_TYPE.SHORT: "smallint",
    FIELD_TYPE.INT24: "mediumint",
    FIELD_TYPE.LONG: "int",
    FIELD_TYPE.LONGLONG: "bigint",
    FIELD_TYPE.FLOAT: "float",
    FIELD_TYPE.DOUBLE: "double",
    FIELD_TYPE.YEAR: "year",
    FIELD_TYPE.DATE: "date",
    FIELD_TYPE.DATETIME2: "datetime",
    FIELD_TYPE.TIMESTAMP2: "timestamp",
    FIELD_TYPE.TIME2: "time",
    FIELD_TYPE.JSON: "json",
    FIELD_TYPE.GEOMETRY: "geometry",
    FIELD_TYPE.ENUM: "enum",
    FIELD_TYPE.SET: "set",
}
_CODECS = {
    **dict.fromkeys(("utf8", "utf8mb3", "utf8mb4"), "utf-8"),
    **dict.fromkeys(("ucs2", "utf16"), "utf-16-be"),
    **{name: name for name in ("ascii", "cp1250", "cp1251", "gb18030", "gbk", "latin2")},
    "latin1": "cp1252",
    "utf16le": "utf-16-le",
    "utf32": "utf-32-be",
}


class RowReader:
    def __init__(self) -> None:
        self._shapes: dict[tuple[tuple[str, str], ...], TypedShape] = {}

    def changes(self, found: Any) -> list[Change]:
        if not all(column.name for column in found.columns):
            cause = "Part of the binary log was written without column names."
            raise PositionLostError(cause, "Keep binlog_row_metadata FULL.")
        types = tuple((column.name, _sql_type(column)) for column in found.columns)
        if types not in self._shapes:
            self._shapes[types] = TypedShape({name: column_for(sql_type) for name, sql_type in types})
        shape = self._shapes[types]
        for column in found.columns:
            # Or the driver decodes text, and takes UTF-16 for little-endian.
            column.character_set_name = "binary"
        found.packet.read_binary_json = partial(_read_json, found.packet)
        if not isinstance(found, row_event.UpdateRowsEvent):
            kind = INSERT if isinstance(found, row_event.WriteRowsEvent) else DELETE
            images = (_image(one["values"], one["none_sources"], found.columns) for one in found.rows)
            return [Change(shape, kind, row, None, gaps) for row, gaps in images]
        changes = []
        for one in found.rows:
            before, _ = _image(one["before_values"], one["before_none_sources"], found.columns)
            row, gaps = _image(one["after_values"], one["after_none_sources"], found.columns)
            row |= {name: before[name] for name in gaps if name in before}  # at least the key
            changes.append(Change(shape, UPDATE, row, before, gaps))
        return changes


def _read_json(packet: Any, length_bytes: int, is_partial: bool = False) -> JsonValue | None:
    """Stands in for the driver's reader. None makes a partial update a gap."""
    data = packet.read_length_coded_pascal_string(length_bytes)
    return None if is_partial else JsonValue(parse_binary_json(data))


def _image(row: Row, nulls: Mapping[str, str], columns: list[Any]) -> tuple[Row, list[str]]:
    """A row, and the columns that only a query can supply: left out of the log, or misread by its driver."""
    gaps = [name for name, reason in nulls.items() if reason in _LEFT_OUT]
    for column in columns:
        name = column.name
        if nulls.get(name) == NONE_SOURCE.EMPTY_SET:
            row[name] = ""
        elif row[name] is not None:
            row[name] = _mended(row[name], column)
            if row[name] is None:
                gaps.append(name)
    return {name: value for name, value in row.items() if name not in gaps} if gaps else row, gaps


def _mended(value: Any, column: Any) -> Any:
    """None for a value that cannot be trusted."""
    if column.type in (FIELD_TYPE.ENUM, FIELD_TYPE.SET):  # a label that is not UTF-8 comes as empty
        labels = [value] if isinstance(value, str) else [one for one in column.set_values if one in value]
        text = ",".join(labels)
        is_plain = column.collation_name.startswith("utf8") or (text.isascii() and "\0" not in text)
        return text if is_plain and all(labels) else None
    if value == "" and column.collation_name == "binary":  # no bytes decode to text under any codec's name
        return b""
    if isinstance(value, bytes) and column.collation_name not in (None, "binary"):
        try:
            return value.decode(_CODECS[column.collation_name.partition("_")[0]])
        except (KeyError, UnicodeDecodeError):
            return None
    return None if isinstance(value, timedelta) and column.fsp and value < timedelta(0) else value


def _sql_type(column: Any) -> str:
    if column.type == FIELD_TYPE.NEWDECIMAL:
        return f"decimal({column.precision},{column.decimals})"
    if column.type == FIELD_TYPE.BIT:
        return f"bit({column.bits})"
    if column.type in _TYPE_NAMES:
        return _TYPE_NAMES[column.type] + (" unsigned" if column.unsigned else "")
    if column.collation_name != "binary":
        return "text"
    return f"binary({column.max_length})" if column.type == FIELD_TYPE.STRING else "blob"
