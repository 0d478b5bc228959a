"""Building columns from JSON within a limit on their values.

A field that a record leaves out takes as much memory as one that it gives, so `{}` can stand for thousands of
values. They are counted before each column is built.
"""

from weakref import WeakKeyDictionary

import pyarrow as pa

from producers.parsing.json_columns import JsonColumns
from producers.parsing.json_rows import Values
from queue_tables.engine import Definition

MAX_VALUES = 10_000_000

_leaf_counts = WeakKeyDictionary[Definition, int]()


class ValueLimitError(Exception):
    """Records that stand for too many values. `problem` continues "The request ..." or "The record ..."."""

    def __init__(self) -> None:
        self.problem = f"has more than {MAX_VALUES:,} values, counting the fields that are left out."
        super().__init__(self.problem)


class CountedColumns(JsonColumns):
    """A builder of columns that raises ValueLimitError once all that it has built would pass MAX_VALUES."""

    _count = 0

    def column(self, values: Values, field: pa.Field, path: str) -> pa.Array:
        # The structs that are there are counted through their fields.
        count = values.items.count(None) if pa.types.is_struct(field.type) else len(values.items)
        self._count += count * _width(field.type)
        if self._count > MAX_VALUES:
            raise ValueLimitError
        return super().column(values, field, path)


def leaf_count(definition: Definition) -> int:
    """A table's fields, at any depth, that hold no others. No JSON object or null stands for more values."""
    if definition not in _leaf_counts:
        _leaf_counts[definition] = _leaves(pa.struct(definition.visible))
    return _leaf_counts[definition]


def _leaves(kind: pa.DataType) -> int:
    return sum(_leaves(kind.field(index).type) for index in range(kind.num_fields)) or 1


def _width(kind: pa.DataType) -> int:
    """The values that one null of this type takes."""
    return sum(_width(field.type) for field in kind) if pa.types.is_struct(kind) else 1
