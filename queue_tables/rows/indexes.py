"""A pandas index: in a DataFrame, and in the metadata that pandas gives Arrow tables and Parquet files.

An index level with a name is a column of that name. A last level of integers without a name only numbers the rows,
as after a filter or a sort, and is not data. An outer one, such as the `keys` of `concat`, tells groups apart.
"""

import json
from typing import Any, NamedTuple

import pyarrow as pa

from queue_tables.errors import InvalidRecordError
from queue_tables.rows.problems import shown


class RangeIndex(NamedTuple):
    """An index that pandas saves as its start, stop and step, with no column."""

    name: str
    values: range


def with_index_as_columns(frame: Any) -> Any:
    """The DataFrame with its named index levels as columns. Refuses an unnamed level that holds data."""
    index, levels = frame.index, []
    for level, name in enumerate(index.names):
        values = index.get_level_values(level)
        if name is None:
            numbers_rows = values.dtype.kind in "iu" and level == index.nlevels - 1
            if len(values) and not numbers_rows:
                raise InvalidRecordError(
                    "index" if index.nlevels == 1 else f"index level {level}",
                    f"holds values such as {shown(values[0])}, but has no name. Name it with `rename_axis` "
                    "to store it, or remove it with `reset_index(drop=True)`.",
                )
        elif not _repeats_a_column(frame, name, values):
            levels.append((name, values))
    if all(name is None for name in index.names):
        return frame
    frame = frame.reset_index(drop=True).set_axis(frame.columns.to_flat_index(), axis=1)
    for at, (name, values) in enumerate(levels):
        frame.insert(at, name, values.to_series(index=frame.index), allow_duplicates=True)
    return frame


def _repeats_a_column(frame: Any, name: Any, values: Any) -> bool:
    """As after `set_index(name, drop=False)`."""
    places = [at for at, column in enumerate(frame.columns) if isinstance(column, str) and column == name]
    if places and not frame.iloc[:, places[0]].equals(values.to_series(index=frame.index)):
        raise index_differs_from_column(str(name))
    return bool(places)


def index_differs_from_column(name: str) -> InvalidRecordError:
    return InvalidRecordError(name, "is both the index and a column, with other values. Rename or drop one.")


def named_range_index(schema: pa.Schema) -> RangeIndex | None:
    match _described(schema).get("index_columns"):
        case [{"kind": "range", "name": name, "start": int(start), "stop": int(stop), "step": int(step)}]:
            if name is not None and step and max(map(abs, (start, stop, step))) < 2**63:
                return RangeIndex(str(name), range(start, stop, step))
    return None


def row_number_columns(schema: pa.Schema) -> list[str]:
    """The column, such as `__index_level_0__`, in which pandas has saved row numbers, if there is one."""
    match _described(schema):
        case {"index_columns": list(levels), "columns": list(columns)}:
            unnamed = [
                one.get("field_name") for one in columns if isinstance(one, dict) and not one.get("name")
            ]
            integers = (field.name for field in schema if pa.types.is_integer(field.type))
            return [name for name in integers if name in levels[-1:] and name in unnamed]
    return []


def pandas_text_columns(schema: pa.Schema) -> set[str]:
    """The frame's columns of text, whether or not the schema still has them."""
    columns = _described(schema).get("columns")
    return {
        str(one.get("name"))
        for one in (columns if isinstance(columns, list) else ())
        if isinstance(one, dict)
        and (one.get("pandas_type") == "unicode" or one.get("numpy_type") in ("str", "string"))
    }


def _described(schema: pa.Schema) -> dict[str, Any]:
    """What pandas says of the frame. Metadata that pandas could not read either describes no index."""
    try:
        described = json.loads((schema.metadata or {}).get(b"pandas", b"{}"))
    except (ValueError, RecursionError):
        return {}
    return described if isinstance(described, dict) else {}
