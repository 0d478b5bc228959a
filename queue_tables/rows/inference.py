"""Choose the type of a column that a table does not have yet, from the values that come for it."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from queue_tables.errors import InvalidArgumentError, InvalidRecordError
from queue_tables.format.declare import declare_schema
from queue_tables.format.types import MAX_NESTING
from queue_tables.rows.buffers import with_leaf_types
from queue_tables.rows.frames import python_values, typed_array
from queue_tables.rows.problems import InvalidValueError, OversizeError, shown
from queue_tables.rows.values import field_converter


def type_of_values(name: str, values: Sequence[Any], limit_bytes: int) -> pa.DataType | None:
    """A type that holds all these Python values. None if they are all None, `[]` or `{}`, which tell none."""
    if all(value is None or (_is_container(value) and not len(value)) for value in values):
        return None
    try:
        kind = _stored(name, _declared(values, 0))
    except InvalidValueError as error:
        raise error.within(f".{name}").for_caller() from None
    convert = field_converter(pa.field(name, kind), limit_bytes)
    for row, value in enumerate(values):
        try:
            convert(value)
        except InvalidValueError as error:
            if not isinstance(error, OversizeError):
                error.problem = f"is new, and by its first values it {error.problem}"
            raise error.within(f".{name}").for_caller(row) from None
    return kind


def type_of_series(name: str, series: Any, limit_bytes: int) -> pa.DataType | None:
    """The same for a pandas column. pandas makes one of only NaN or NaT floats or naive times, so it tells none."""
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "fM" and series.isna().all():
        return None
    array = typed_array(series, name)
    return (
        type_of_values(name, python_values(series), limit_bytes)
        if array is None
        else type_of_arrow(name, array.type)
    )


def type_of_arrow(name: str, kind: pa.DataType) -> pa.DataType | None:
    """The same for an Arrow column."""
    if pa.types.is_null(kind) or kind == pa.struct([]):
        return None
    return _stored(name, with_text_for_null(kind))


def with_text_for_null(kind: pa.DataType) -> pa.DataType:
    """A member or an item that has no values has no type of its own. It becomes text."""
    return with_leaf_types(kind, lambda leaf: pa.string() if pa.types.is_null(leaf) else leaf)


def _stored(name: str, declared: Any) -> pa.DataType:
    try:
        return declare_schema({name: declared}).field(0).type
    except InvalidArgumentError as error:
        raise InvalidRecordError(name, f"is new, and cannot be added. {error}") from None


def _is_container(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _declared(values: Sequence[Any], depth: int) -> Any:
    """A type as `declare_schema` takes it. The first value decides, but a float or a Decimal outranks an int."""
    if depth > MAX_NESTING:
        raise InvalidValueError(f"is nested more than {MAX_NESTING} levels deep. Flatten it.")
    # Each object once, or a list that holds itself twice would double the work at every level.
    present = list({id(value): value for value in values if value is not None}.values())
    if not present:
        return str
    if isinstance(present[0], Mapping):
        return _declared_mapping([value for value in present if isinstance(value, Mapping)], depth)
    if _is_container(present[0]):
        items = list(chain.from_iterable(filter(_is_container, present)))
        return list[_declared(items, depth + 1)]  # type: ignore[misc]
    first = present[0]
    if isinstance(first, np.integer | np.floating) and first.dtype.kind != "m":
        if first.dtype.itemsize <= 8 and all(type(value) is type(first) for value in present):
            return pa.from_numpy_dtype(first.dtype)
        first = int(first) if isinstance(first, np.integer) else float(first)
    if type(first) is int:
        first = next((one for one in present if isinstance(one, float | np.floating | Decimal)), first)
    return _declared_scalar(first)


def _declared_mapping(mappings: list[Mapping[Any, Any]], depth: int) -> Any:
    """A struct if the keys can name its members, and otherwise a map."""
    members: dict[Any, list[Any]] = {}
    for mapping in mappings:
        for key, value in mapping.items():
            members.setdefault(key, []).append(value)
    if not members or not all(isinstance(key, str) for key in members):
        values = list(chain.from_iterable(members.values()))
        return dict[_declared(list(members), depth + 1), _declared(values, depth + 1)]  # type: ignore[misc]
    declared = {}
    for key, values in members.items():
        try:
            declared[key] = _declared(values, depth + 1)
        except InvalidValueError as error:
            raise error.within(f".{key}") from None
    return declared


def _declared_scalar(value: Any) -> Any:
    if isinstance(value, datetime):
        is_naive = value.tzinfo is None or value.utcoffset() is None  # pandas' NaT raises in `utcoffset`
        return pa.timestamp("us", None if is_naive else "UTC")
    if isinstance(value, np.datetime64):
        return date if np.datetime_data(value.dtype)[0] == "D" else pa.timestamp("us")
    if isinstance(value, np.bool_ | np.floating):
        return bool if isinstance(value, np.bool_) else float
    if isinstance(value, bytearray | memoryview):
        return bytes
    for kind in (bool, int, float, str, bytes, Decimal, date, time):  # a bool is an int too
        if isinstance(value, kind):
            return kind
    raise InvalidValueError(
        f"is new, and no column can hold {shown(value)} ({type(value).__name__}). Convert it first."
    )
