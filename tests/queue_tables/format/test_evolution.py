from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from queue_tables.errors import UnsupportedFeatureError
from queue_tables.format.evolution import project, stored_names
from tests.queue_tables.format.samples import evolved, schema_of


def read(rows, written, current, names, skip=0, file_schema=None):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows, file_schema or written.arrow), sink)
    stored = pq.ParquetFile(sink.getvalue()).read(stored_names(written, current, names))
    result = project(stored.slice(skip) if skip else stored, written, current, names)
    result.validate(full=True)
    assert result.schema.equals(pa.schema(map(current.arrow.field, names)), check_metadata=True)
    return result


def test_a_batch_that_already_fits_is_returned_as_it_is():
    schema = schema_of({"a": int})
    batch = pa.table({"a": [1]})

    assert project(batch, schema, schema, ["a"]) is batch


def test_columns_come_in_the_order_asked_for_with_the_fields_of_the_schema():
    schema = schema_of({"a": "INT NOT NULL", "b": list[str], "c": dict[str, int]})

    result = read([{"a": 1, "b": ["x"], "c": {"k": 2}}], schema, schema, ["c", "b", "a"])

    assert result.to_pylist() == [{"c": [("k", 2)], "b": ["x"], "a": 1}]


def test_columns_follow_their_ids_through_swapped_names_widening_and_adding_again():
    def change(fields):
        fields[0] |= {"name": "b", "type": "BIGINT"}
        fields[1] |= {"name": "a"}
        fields[2] |= {"id": 3}

    written = schema_of({"a": "INT", "b": str, "c": int})
    current = evolved(written, change)

    result = read([{"a": 1, "b": "x", "c": 9}], written, current, ["a", "b", "c"])

    assert result.to_pylist() == [{"a": "x", "b": 1, "c": None}]
    assert stored_names(written, current, ["c", "a"]) == ["b"]


@pytest.mark.parametrize("names", [[], ["new"]])
def test_the_row_count_survives_when_no_stored_column_is_read(names):
    written = schema_of({"a": int})
    current = evolved(written, lambda fields: fields.append({"id": 1, "name": "new", "type": "INT"}))

    assert read([{"a": 1}] * 3, written, current, names).num_rows == 3


@pytest.mark.parametrize("list_type", [pa.list_, pa.large_list])
def test_row_members_follow_their_ids_inside_lists_and_maps(list_type):
    def change(fields):
        members = fields[0]["type"]["element"]["value"]["fields"]
        members[0] |= {"name": "y", "type": "BIGINT NOT NULL"}
        members[1] |= {"id": 9, "name": "x"}

    written = schema_of({"c": "ARRAY<MAP<STRING, ROW<x INT NOT NULL, y INT>>>"})
    file_schema = pa.schema({"c": list_type(written.arrow[0].type.value_type)})
    values = [[{"skipped": {"x": 0, "y": 0}}], None, [None, {"k": {"x": 1, "y": 2}, "n": None}], []]

    result = read(
        [{"c": value} for value in values], written, evolved(written, change), ["c"], 1, file_schema
    )

    assert result["c"].to_pylist() == [None, [None, [("k", {"y": 1, "x": None}), ("n", None)]], []]


def test_a_change_of_type_that_would_lose_data_is_refused():
    written = schema_of({"a": int})
    current = evolved(written, lambda fields: fields[0].update(type="INT"))

    with pytest.raises(UnsupportedFeatureError, match="Column 'a'"):
        read([{"a": 2**40}], written, current, ["a"])


@pytest.mark.parametrize(
    ("old", "new", "values", "expected"),
    [
        (
            "DOUBLE",
            "STRING",
            [1.0, -0.0, 0.001, 1e-4, 1e7, None],
            ["1.0", "-0.0", "0.001", "1.0E-4", "1.0E7", None],
        ),
        (
            "FLOAT",
            "STRING",
            [0.1, 1.5e10, float("-inf"), float("nan")],
            ["0.1", "1.5E10", "-Infinity", "NaN"],
        ),
        ("DECIMAL(12, 9)", "STRING", [Decimal("1E-8")], ["0.000000010"]),
        ("TIMESTAMP(0)", "STRING", [datetime(2024, 2, 29, 1)], ["2024-02-29 01:00:00"]),
        ("TIMESTAMP(4)", "STRING", [datetime(2024, 2, 29, 1)], ["2024-02-29 01:00:00.0000"]),
        ("DOUBLE", "DECIMAL(30, 20)", [0.1], [Decimal("0.1")]),
        ("INT", "VARCHAR(2)", [12], ["12"]),
    ],
)
def test_a_value_of_a_type_that_paimon_changed_reads_as_in_java(old, new, values, expected):
    written = paimon_schema_of(old)

    assert (
        read([{"a": one} for one in values], written, paimon_schema_of(new), ["a"])["a"].to_pylist()
        == expected
    )


@pytest.mark.parametrize(
    ("old", "new", "value"),
    [
        ("BIGINT", "TIMESTAMP(3)", 1),
        ("TIMESTAMP(6)", "BIGINT", datetime(2024, 2, 29)),
        ("TIMESTAMP(6) WITH LOCAL TIME ZONE", "STRING", datetime(2024, 2, 29)),
        ("STRING", "VARCHAR(2)", "abc"),
        ("STRING", "CHAR(4)", "abc"),
    ],
)
def test_a_change_of_type_that_java_makes_in_its_own_way_is_refused(old, new, value):
    with pytest.raises(UnsupportedFeatureError, match="Column 'a'"):
        read([{"a": value}], paimon_schema_of(old), paimon_schema_of(new), ["a"])


def paimon_schema_of(type_name):
    return evolved(schema_of({"a": int}), lambda fields: fields[0].update(type=type_name))
