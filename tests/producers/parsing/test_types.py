import csv
import io
import json
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from queue_tables.errors import InvalidRecordError
from tests.producers.files.reading import read, read_column

ZONED, ZONELESS, MONEY = pa.timestamp("us", "UTC"), pa.timestamp("ms"), pa.decimal128(5, 2)
ADDRESS = pa.struct([pa.field("zip", pa.int32(), nullable=False), ("since", pa.date32())])
NESTED = {"homes": pa.list_(ADDRESS), "prices": pa.map_(pa.int32(), MONEY), "raw": pa.binary()}


@pytest.mark.parametrize(
    ("cell", "type_", "value"),
    [
        ("Yes", pa.bool_(), True),
        (" +12.0 ", pa.int8(), 12),
        ("1,234,567", pa.int32(), 1_234_567),
        ("9223372036854775807", pa.int64(), 2**63 - 1),
        ("\u22121,5", pa.float32(), -1.5),
        ("-inf", pa.float64(), float("-inf")),
        ("123.450", MONEY, Decimal("123.45")),
        ("1.5e2", MONEY, Decimal(150)),
        ("9" * 38, pa.decimal128(38, 0), Decimal("9" * 38)),
        ("AP8=", pa.binary(), b"\0\xff"),
        ("NA", pa.date32(), None),
        ("NA", pa.string(), "NA"),
        ("", pa.string(), None),
        ("2025-03-04 00:00:00", pa.date32(), date(2025, 3, 4)),
        ("04-Mar-2025", pa.date32(), date(2025, 3, 4)),
        ("12:05:06.250 AM", pa.time32("ms"), time(0, 5, 6, 250_000)),
        ("3/25/2025 2:30 PM", ZONELESS, datetime(2025, 3, 25, 14, 30)),
        ("2025-03-04T10:00:00.123000", ZONELESS, datetime(2025, 3, 4, 10, 0, 0, 123_000)),
        ("2025-03-04T10:00:00+01:00", ZONED, datetime(2025, 3, 4, 9, tzinfo=UTC)),
        ("25.03.2025 10:00 -0330", ZONED, datetime(2025, 3, 25, 13, 30, tzinfo=UTC)),
    ],
)
def test_a_cell_is_parsed_into_its_columns_type(cell, type_, value):
    assert read_column([cell, ""], type_).to_pylist() == [value, None]


@pytest.mark.parametrize(
    ("good", "bad", "type_", "cause"),
    [
        ("true", "maybe", pa.bool_(), "not true or false"),
        ("1", "1.5", pa.int64(), "not a whole number"),
        ("1", "0x1F", pa.int64(), "not a number"),
        ("1", "1.23457E+15", pa.int64(), "not a whole number"),
        ("1", "128", pa.int8(), "does not fit in int8"),
        ("1", "1e40", pa.float32(), "does not fit"),
        ("1.5", "1.234", MONEY, "without losing digits"),
        ("1", str(2**128 + 1), MONEY, "does not fit"),
        ("AA==", "not base64", pa.binary(), "not base64"),
        ("2025-02-28", "2025-02-30", pa.date32(), "not on the calendar"),
        ("2025-02-28", "0000-01-01", pa.date32(), "before 0001"),
        ("2025-02-28", "2025-02-28 10:00", pa.date32(), "has a time of day"),
        ("2025-02-28", "28/02/25", pa.date32(), "--date-order"),
        ("10:00", "24:00", pa.time32("ms"), "no valid time"),
        ("2025-03-04", "2025-03-04T10:00:00.1234", ZONELESS, "finer than"),
        ("2025-03-04", "2025-03-04T10:00:00Z", ZONELESS, "has a time zone"),
        ("2025-03-04T10:00Z", "2025-03-04T10:00:00", ZONED, "--timezone"),
        ("[]", "[1,", pa.list_(pa.int8()), "not JSON"),
    ],
)
def test_a_bad_cell_is_refused_with_its_line_column_and_value(good, bad, type_, cause):
    with pytest.raises(InvalidRecordError, match=cause) as refusal:
        read_column([good, good, bad, good], type_)

    assert f"Field 'v' on line 4 has {bad!r}" in str(refusal.value)


@pytest.mark.parametrize("step", [None, 5])
def test_line_numbers_count_titles_blank_lines_and_line_breaks_in_cells(step):
    text = 'Title\r\n\r\nnote,n\r\n"two\r\nlines",1\r\n\r\nfine,2\r\nbad,x\r\n'

    with pytest.raises(InvalidRecordError, match="'n' on line 8 has 'x'"):
        read(text, {"note": pa.string(), "n": pa.int8()}, step=step)


def test_a_column_cannot_change_its_date_order_in_a_later_batch():
    with pytest.raises(InvalidRecordError, match="line 3 has '03/25/2025'"):
        read_column(["25/03/2025", "03/25/2025"], pa.date32(), step=3)


def test_two_digit_years_are_read_once_the_order_is_given():
    dates = read_column(["3/4/25", "3/4/69"], pa.date32(), date_order="mdy")

    assert dates.to_pylist() == [date(2025, 3, 4), date(1969, 3, 4)]


def test_the_timezone_applies_only_to_times_without_one():
    times = read_column(
        ["2025-07-01 12:00", "2025-07-01 12:00Z", "2050-07-01 12:00"], ZONED, timezone="Europe/Oslo"
    )

    assert [moment.hour for moment in times.to_pylist()] == [10, 12, 10]


def test_a_local_time_that_happens_twice_is_refused():
    with pytest.raises(InvalidRecordError, match="when clocks change in Europe/Oslo"):
        read_column(["2025-10-26 02:30"], ZONED, timezone="Europe/Oslo")


def test_named_null_markers_take_the_place_of_the_empty_cell_in_text():
    assert read_column(["-", "", "NA"], pa.string(), null=("-",)).to_pylist() == [None, "", "NA"]
    assert read_column(["-", "", "NA"], pa.int8(), null=("-",)).to_pylist() == [None, None, None]


def test_nested_values_are_read_alike_from_json_and_from_csv_cells():
    homes, prices = '[{"ZIP": 7, "since": "2025-03-04"}, null]', '{"1": 0.10, "2": "3.50", "3": null}'
    cells = io.StringIO()
    csv.writer(cells).writerows([NESTED, ["", "", "AA=="], [homes, prices, ""]])
    lines = f'{{"raw": "AA=="}}\n{{"homes": {homes}, "prices": {prices}}}'

    for text in (lines, cells.getvalue()):
        assert read(text, NESTED).to_pylist() == [
            {"homes": None, "prices": None, "raw": b"\0"},
            {
                "homes": [{"zip": 7, "since": date(2025, 3, 4)}, None],
                "prices": [(1, Decimal("0.10")), (2, Decimal("3.50")), (3, None)],
                "raw": None,
            },
        ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"homes": [{"zip": 1.5}]}, r"'homes\[\].zip' on line 2 has '1.5'"),
        ({"homes": [{"zip": True}]}, "has 'true', which is not a number"),
        ({"homes": [{"zip": "1"}]}, "not a number without quotes"),
        ({"homes": [{"zip": 2**70}]}, "does not fit in int32"),
        ({"homes": [{}]}, r"'homes\[\].zip' on line 2 has no value"),
        ({"homes": [{"zip": 1, "Zip": 2}]}, "given twice"),
        ({"homes": {"zip": 1}}, "not a JSON array"),
        ({"prices": {"x": 1}}, "'prices.key' on line 2 has 'x'"),
        ({"home": []}, "'home' on line 2 is not in the table. Did you mean 'homes'"),
    ],
)
def test_a_bad_json_value_is_refused_with_its_path_and_line(record, message):
    with pytest.raises(InvalidRecordError, match=message):
        read('{"homes": [{"zip": 1}, {"zip": 2}]}\n' + json.dumps(record), NESTED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,nmae\n1,x\n", "'nmae' on line 1 is not in the table. Did you mean 'name'"),
        ("name\nx\n", "'id' is required"),
        ("id,name\n,x\n", "'id' on line 2 has no value"),
        ("id,name,\n1,x,y\n", "'y', which is under no name"),
    ],
)
def test_a_file_whose_columns_do_not_fit_the_table_is_refused(text, message):
    with pytest.raises(InvalidRecordError, match=message):
        read(text, [pa.field("id", pa.int64(), nullable=False), ("name", pa.string())])


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.lists(
        st.tuples(st.integers(-(2**63), 2**63 - 1), st.text(' a,;"\r\n\\é\0\ufeff', min_size=1)), max_size=6
    ),
    st.sampled_from([None, 1, 7]),
)
def test_what_pythons_writers_write_is_read_back_unchanged(pairs, step):
    rows = [{"text": text, "n": n} for n, text in pairs]
    cells = io.StringIO()
    csv.writer(cells).writerows([["text", "n"], *(row.values() for row in rows)])

    for text in (cells.getvalue(), json.dumps(rows), json.dumps(rows, indent=1, ensure_ascii=False)):
        assert read(text, {"text": pa.string(), "n": pa.int64()}, step=step).to_pylist() == rows


@pytest.mark.parametrize(
    ("written", "cause"), [("[1]", "pairs"), ("[[1,2,3]]", "pairs"), ("[[null,1]]", "no value")]
)
def test_a_map_written_as_an_array_must_hold_pairs_with_keys(written, cause):
    with pytest.raises(InvalidRecordError, match=f"line 2 .*{cause}"):
        read(f'{{"m":[[1,2]]}}\n{{"m":{written}}}', {"m": pa.map_(pa.int8(), pa.int8())})
