"""Every type of column goes through every step of merging that accepts it."""

import pyarrow as pa
import pytest

from tests.interop.samples import EVERY_TYPE
from tests.queue_tables.keyed.helpers import LOOKUP, dicts

AGGREGATION = {"merge-engine": "aggregation"}
FLAT = [name for name, (kind, _) in EVERY_TYPE.items() if not pa.types.is_nested(kind)]


def samples(type_name):
    kind, values = EVERY_TYPE[type_name]
    return kind, [value for value in values if value is not None and value == value]


@pytest.mark.parametrize("type_name", EVERY_TYPE)
def test_a_value_is_picked_collected_and_compared(catalog, type_name):
    kind, values = samples(type_name)
    values *= 2
    options = AGGREGATION | LOOKUP | {"changelog-producer.row-deduplicate": True}
    options |= {"fields.first.aggregate-function": "first_value", "fields.all.aggregate-function": "collect"}
    columns = {"id": int, "first": kind, "last": kind, "all": pa.list_(kind)}
    table = catalog.create_table("t", columns, primary_key="id", options=options)
    rows = [{"id": 1, "first": value, "last": value, "all": [value]} for value in values]

    table.write(rows[:1])
    snapshot = table.write(rows[1:])
    table.write({"id": 1, "last": values[-1]})

    assert table.get({"id": 1}) == {"id": 1, "first": values[0], "last": values[-1], "all": values}
    assert len(table.changes(snapshot)) == 0


@pytest.mark.parametrize("type_name", FLAT)
def test_a_flat_value_orders_a_group_and_is_taken_back_from_a_list(catalog, type_name):
    kind, values = samples(type_name)
    values = list(dict.fromkeys(values))
    grouped = {"merge-engine": "partial-update", "fields.at.sequence-group": "v"}
    ordered = catalog.create_table("a", {"id": int, "at": kind, "v": int}, primary_key="id", options=grouped)
    collecting = AGGREGATION | {"fields.all.aggregate-function": "collect"}
    lists = catalog.create_table(
        "b", {"id": int, "all": pa.list_(kind)}, primary_key="id", options=collecting
    )

    ordered.write([{"id": 1, "at": value, "v": index} for index, value in enumerate(values)])
    lists.write({"id": 1, "all": [None, *values]})
    lists.write([{"id": 1, "all": [None, values[0]]}, {"id": 1}], kind="-U")

    assert dicts(ordered.read()) == [{"id": 1, "at": max(values), "v": values.index(max(values))}]
    assert dicts(lists.read()) == [{"id": 1, "all": values[1:]}]
