import json

import pyarrow as pa
import pytest

from producers._ingest import chunks
from queue_tables.errors import InvalidArgumentError
from tests.producers.files.reading import read, read_column


@pytest.mark.parametrize(
    ("cells", "type_"),
    [
        (["1", "NA", "-9223372036854775808"], pa.int64()),
        (["1", "0.30000000000000004", "1.000000000000000056e-01", "1e3", "NaN"], pa.float64()),
        (["TRUE", "false"], pa.bool_()),
        (["2025-03-04", ""], pa.date32()),
        (["2025-03-04 00:00:00"], pa.timestamp("us")),
        (["2013-01-01T10:00:00Z"], pa.timestamp("us", "UTC")),
        (["10:00:00"], pa.time32("ms")),
    ],
)
def test_a_column_gets_the_type_that_all_its_values_have(cells, type_):
    assert read_column(cells).type == type_


@pytest.mark.parametrize(
    "cells",
    [
        ["12", "007"],
        ["+4722334455"],
        ["555 123 456"],
        ["1", "9223372036854775808"],
        ["0.5", "9007199254740993"],
        ["0.12345678901234567890123"],
        ["1.5", "1e-999"],
        ["12E3", "2310009E13"],
        ["1234", "12E3", "5E10"],
        ["2024.1.5", "2023.10.12"],
        ["Nan", "Inf"],
        ["NA", "NO", "N"],
        ["1,2", "3,4"],
        ["192.168.100.200"],
        ["3:15"],
        ["2025-03-04T10:00:00Z", "2025-03-04T10:00:00"],
        ["2025-03-04T10:00:00.123456789"],
        ["25/03/2025", "03/25/2025"],
    ],
    ids=" ".join,
)
def test_values_that_a_type_would_damage_stay_text(cells):
    assert read_column(cells).to_pylist() == cells


def test_versions_stay_text_by_their_name_or_where_numbers_would_make_them_equal():
    notices = []

    table = read("app_version,v\n1.10,1.10\n1.1,1.1\n", notices=notices)

    assert table["app_version"].to_pylist() == table["v"].to_pylist() == ["1.10", "1.1"]
    assert "1.1 and 1.10 apart" in notices[-1]
    assert read("v\n1.10\n1.1\n", as_numbers=True)["v"].to_pylist() == [1.1, 1.1]


def test_json_keys_that_differ_in_case_are_one_column_unless_an_object_has_both():
    assert read('{"Name": 1}\n{"name": 2.5}').to_pydict() == {"Name": [1.0, 2.5]}
    assert read('{"a": 1, "A": 2}').to_pydict() == {"a": [1], "A": [2]}


def test_addresses_stay_text_where_points_group_thousands():
    assert read_column(["192.168.100.200"], delimiter=";").to_pylist() == ["192.168.100.200"]


def test_a_column_without_values_is_text():
    assert read("a,b\n1,\n").schema.types == [pa.int64(), pa.string()]
    assert read('{"a": null, "b": []}').schema.types == [pa.string(), pa.list_(pa.string())]


def test_an_unnamed_column_that_holds_values_is_given_a_name():
    assert read(",a\n0,x\n").to_pylist() == [{"column_1": 0, "a": "x"}]


def test_the_last_row_of_a_pipe_counts_as_much_as_the_first(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1000)
    text = "code,amount,day\n" + "1,2,03/04/2025\n" * 300 + "x,2.5,03/25/2025\n"

    table = read(text, step=1000)

    assert table.schema.types == [pa.string(), pa.float64(), pa.date32()]
    assert (len(table), str(table["day"][0])) == (301, "2025-03-04")


def test_a_timezone_makes_inferred_timestamps_zoned():
    assert read_column(["2025-03-04 10:00"], timezone="Asia/Tokyo")[0].as_py().hour == 1


def test_json_keeps_its_structure_and_its_strings():
    table = read('{"a": {"x": 1}, "s": "12"}\n{"a": {"x": 1.5, "y": [true]}, "s": ""}\n')

    assert table.to_pylist() == [
        {"a": {"x": 1.0, "y": None}, "s": "12"},
        {"a": {"x": 1.5, "y": [True]}, "s": ""},
    ]


def test_json_values_of_mixed_kinds_keep_every_digit_and_load_again_into_the_same_table():
    text = '{"a": 1.10, "b": 9007199254740993}\n{"a": "x", "b": 0.5}\n{"a": [1.10], "b": null}\n'

    table = read(text)

    assert table.to_pydict() == {"a": ["1.10", "x", "[1.10]"], "b": ["9007199254740993", "0.5", None]}
    assert read(text, table.schema) == table


def test_an_object_with_hundreds_of_keys_is_kept_as_json_text():
    counts = {f"user{number}": number for number in range(300)}

    assert json.loads(read(json.dumps({"counts": counts}))["counts"][0].as_py()) == counts


@pytest.mark.parametrize("text", ["", "\n\n", "[]"])
def test_an_empty_input_has_no_rows_and_no_schema_to_infer(text):
    assert len(read(text, {"a": pa.int8()})) == 0
    with pytest.raises(InvalidArgumentError, match="columns"):
        read(text)


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ("12", ["007", "-01", "0x1F", "1-2", "-", "1.5", " 7", "NA", "9007199254740993", "9" * 20]),
        ("1.5", ["00.5", "1.2.3", ".", "5.", "-.5", "0.12345678901234567891", "9007199254740993", "1e999"]),
        ("2025-03-04", ["0000-01-01", "2025-02-30", "2025-03-04 10:00:00", "20250304"]),
        ("2025-03-04 10:00:00", ["2025-03-04 10:00:00Z", "2025-03-04 10:00:00.1234567", "2025-03-04"]),
    ],
)
def test_an_odd_value_after_many_clean_ones_is_read_as_it_would_be_among_the_first(monkeypatch, usual, odd):
    expected = [read_column([usual, value, *[usual] * 20]) for value in odd]
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 64)

    found = [read_column([*[usual] * 21, value]) for value in odd]

    assert [column[-1] for column in found] == [column[1] for column in expected]
