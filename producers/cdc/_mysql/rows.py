"""The binary log's row events as changes."""

from collections.abc import Sequence
from functools import lru_cache

from producers.cdc._model.pending import DELETE, INSERT, UPDATE, Change
from producers.cdc._model.row_schemas import Row, TypedSchema
from producers.cdc._mysql.binlog_events import BinlogEvent, Cursor
from producers.cdc._mysql.charsets import Charsets
from producers.cdc._mysql.table_map import LoggedColumn, columns_of
from producers.cdc._mysql.types import column_for

_PARTIAL_UPDATE, _FIRST_WITH_EXTRA_DATA = 39, 30
ROW_KINDS = {23: INSERT, 24: UPDATE, 25: DELETE, 30: INSERT, 31: UPDATE, 32: DELETE, _PARTIAL_UPDATE: UPDATE}
_CACHED_TABLES = 1024


class RowReader:
    """A reader of row events, which caches each table's layout."""

    def __init__(self, charsets: Charsets) -> None:
        self._charsets = charsets
        self._layout = lru_cache(_CACHED_TABLES)(self._read_layout)

    def changes(self, event: BinlogEvent, table_map: bytes) -> list[Change]:
        """Columns that a session left out of the log, or logged as a JSON patch, count as omitted."""
        (columns, row_schema), kind = self._layout(table_map), ROW_KINDS[event.type]
        cursor = Cursor(event.body, 8)
        if event.type >= _FIRST_WITH_EXTRA_DATA:
            cursor.take(cursor.integer(2) - 2)
        bitmap_bytes = (cursor.packed_integer() + 7) // 8
        first = _chosen(columns, cursor.integer(bitmap_bytes))
        second = _chosen(columns, cursor.integer(bitmap_bytes)) if kind == UPDATE else []
        changes = []
        while cursor:
            before, row = None, _read_row(cursor, event.body, first)
            if kind == UPDATE:
                patched = _patched(cursor, columns) if event.type == _PARTIAL_UPDATE else ()
                before, row = row, _read_row(cursor, event.body, second, patched)
            omitted = (
                [name for name in row_schema.columns if name not in row] if len(row) < len(columns) else ()
            )
            if before and omitted:
                row |= {name: before[name] for name in omitted if name in before}  # at least the key
            changes.append(Change(row_schema, kind, row, before, omitted))
        return changes

    def _read_layout(self, table_map: bytes) -> tuple[list[LoggedColumn], TypedSchema]:
        columns = columns_of(table_map, self._charsets)
        return columns, TypedSchema({one.name: column_for(one.sql_type) for one in columns})


def _chosen(columns: Sequence[LoggedColumn], bits: int) -> list[LoggedColumn]:
    return [one for bit, one in enumerate(columns) if bits >> bit & 1]


def _patched(cursor: Cursor, columns: Sequence[LoggedColumn]) -> Sequence[str]:
    """The JSON columns for which the next row has a patch instead of a value."""
    if not cursor.packed_integer():
        return ()
    documents = [one for one in columns if one.sql_type == "json"]
    return [one.name for one in _chosen(documents, cursor.integer((len(documents) + 7) // 8))]


def _read_row(
    cursor: Cursor, data: bytes, columns: Sequence[LoggedColumn], skipped: Sequence[str] = ()
) -> Row:
    nulls, at = cursor.integer((len(columns) + 7) // 8), cursor.at
    row: Row = {}
    for name, _, read, size, is_counted in columns:
        if nulls & 1:
            row[name] = None
        else:
            start, at = at, at + size
            if is_counted:
                start, at = at, at + int.from_bytes(data[start:at], "little")
            if name not in skipped:
                row[name] = read(data[start:at])
        nulls >>= 1
    if at > len(data):
        raise ValueError("the row does not have its table's columns")
    cursor.at = at
    return row
