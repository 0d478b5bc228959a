import copy
import enum
import pickle
import subprocess
import sys
from collections import defaultdict
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal, localcontext
from types import MappingProxyType

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from queue_tables.errors import InvalidRecordError, UnsupportedFeatureError
from queue_tables.rows import RecordChecker, to_dicts

MONEY = pa.decimal128(5, 2)
NAIVE, ZONED = pa.timestamp("us"), pa.timestamp("us", "UTC")
COUNTS = pa.map_(pa.string(), pa.int8())
ADDRESS = pa.struct([pa.field("city", pa.string(), False), ("lines", pa.list_(pa.string()))])
EAST = timezone(timedelta(hours=2))

Colour = enum.Enum("Colour", {"RED": "red"}, type=str)
Level = enum.IntEnum("Level", {"HIGH": 3})


def checker_of(target, limit=1000):
    return RecordChecker(pa.schema([("v", target)]), limit)


def stored(checker, *records):
    return checker.to_arrow([checker.check(record)[0] for record in records])


def refusal(checker, record):
    with pytest.raises(InvalidRecordError) as caught:
        checker.check(record)
    return caught.value


@pytest.mark.parametrize(
    ("target", "given", "expected"),
    [
        (pa.bool_(), np.True_, True),
        (pa.int8(), np.uint64(127), 127),
        (pa.int32(), Level.HIGH, 3),
        (pa.float64(), 2**53, 2.0**53),
        (pa.float64(), np.float32(0.5), 0.5),
        (pa.float32(), 0.1, float(np.float32(0.1))),
        (pa.float32(), -np.inf, -np.inf),
        (MONEY, 999, Decimal("999.00")),
        (MONEY, Decimal("-1.5000"), Decimal("-1.50")),
        (pa.string(), Colour.RED, "red"),
        (pa.string(), np.str_("né"), "né"),
        (pa.binary(), memoryview(b"abcd")[::2], b"ac"),
        (pa.date32(), np.datetime64("2024-02-29"), date(2024, 2, 29)),
        (pa.time32("ms"), time(23, 59, 59, 999_000), time(23, 59, 59, 999_000)),
        (NAIVE, np.datetime64("2024-01-01T01"), datetime(2024, 1, 1, 1)),
        (ZONED, datetime(2024, 1, 1, 2, tzinfo=EAST), datetime(2024, 1, 1, tzinfo=UTC)),
        (ZONED, pd.Timestamp("2024-01-01 01:00", tz="Europe/Paris"), datetime(2024, 1, 1, tzinfo=UTC)),
        (pa.list_(pa.int8()), np.arange(2), [0, 1]),
        (COUNTS, [("b", 1), ["a", None]], {"b": 1, "a": None}),
        (COUNTS, [("a", 1), ("a", 2)], [("a", 1), ("a", 2)]),
        (ADDRESS, {"city": "Oslo"}, {"city": "Oslo", "lines": None}),
    ],
)
def test_an_equivalent_value_is_accepted(target, given, expected):
    [row] = to_dicts(stored(checker_of(target), {"v": given}))
    assert repr(row["v"]) == repr(expected)


@pytest.mark.parametrize(
    ("target", "given"),
    [
        (pa.bool_(), 1),
        (pa.int8(), 128),
        (pa.int64(), -(2**63) - 1),
        pytest.param(pa.int64(), 10**5000, id="too-long-to-print"),
        *[(pa.int64(), value) for value in (True, 1.0, "1", pd.NA, np.timedelta64(1, "s"))],
        *[(pa.float64(), value) for value in (2**53 + 1, 2**1024, True, Decimal(1))],
        *[(pa.float32(), value) for value in (2**24 + 1, 2**200, 2.0**128 - 2.0**103)],
        *[(MONEY, Decimal(text)) for text in ("1.001", "1000", "NaN", "sNaN", "Inf", "1e999999999")],
        *[(MONEY, value) for value in (1.5, 1000, Decimal("1e-999999999"))],
        *[(pa.string(), value) for value in ("\ud800", b"a", 1, b"x" * 900)],
        (pa.binary(), "a"),
        *[(pa.date32(), value) for value in (datetime(2024, 1, 1), pd.NaT, np.datetime64("12000-01-01"))],
        *[(pa.time32("ms"), value) for value in (time(microsecond=1), time(tzinfo=UTC))],
        *[(NAIVE, value) for value in (date.min, datetime(2024, 1, 1, tzinfo=UTC), pd.NaT, pd.Timestamp(1))],
        *[(NAIVE, value) for value in (np.datetime64("NaT", "s"), pd.Timestamp(np.datetime64("12000", "s")))],
        *[(ZONED, value) for value in (datetime(2024, 1, 1), datetime.min.replace(tzinfo=EAST))],
        (pa.timestamp("ms"), datetime(2024, 1, 1, microsecond=1)),
        (pa.timestamp("ns"), datetime(2300, 1, 1)),
        *[(pa.list_(pa.string()), value) for value in ("ab", {"a"}, {"a": 1}, np.array("a"))],
        (ADDRESS, ("Oslo", [])),
    ],
)
def test_a_value_that_would_change_is_refused_in_a_short_message(target, given):
    error = refusal(checker_of(target), {"v": given})
    assert error.field == "v"
    assert len(str(error)) < 250


@pytest.mark.parametrize(
    ("target", "given", "field", "words"),
    [
        (ADDRESS, {"city": "Oslo", "lines": ["a", "b", 7]}, "v.lines[2]", "got 7"),
        (ADDRESS, {}, "v.city", "required"),
        (ADDRESS, {"city": "Oslo", "line": []}, "v.line", "Did you mean 'lines'"),
        (COUNTS, {"a": 1, None: 2}, "v[1].key", "required"),
        (COUNTS, {"a": 300}, "v[0].value", "300"),
        (COUNTS, ["ab"], "v[0]", "pair"),
    ],
)
def test_a_nested_fault_is_named_by_its_path(target, given, field, words):
    error = refusal(checker_of(target), {"v": given})
    assert error.field == field
    assert words in str(error)


def test_a_record_is_any_mapping_of_known_fields():
    checker = RecordChecker(pa.schema([pa.field("id", pa.int64(), False), ("name", pa.string())]), 100)
    records = {"id": 1}, MappingProxyType({"id": 1}), defaultdict(str, id=1)

    assert to_dicts(stored(checker, *records)) == [{"id": 1, "name": None}] * 3
    assert refusal(checker, {"name": "a"}).field == "id"
    assert refusal(checker, {"id": 1, "_kind": "+I"}).field == "_kind"
    assert "Did you mean 'name'" in str(refusal(checker, {"id": 1, "NAME": "a"}))
    assert "strings" in str(refusal(checker, {"id": 1, 2: "a"}))
    assert refusal(checker, [1, "a"]).field is None


def test_changing_a_record_after_the_check_changes_nothing():
    checker = checker_of(pa.map_(pa.string(), pa.list_(pa.binary())))
    blob = bytearray(b"a")
    record = {"v": {"k": [blob]}}
    values, _ = checker.check(record)

    blob[0] = 0
    record["v"]["k"].append(1)
    record["v"].clear()

    assert to_dicts(checker.to_arrow([values])) == [{"v": {"k": [b"a"]}}]


def test_an_oversized_record_names_its_largest_field_and_the_option():
    checker = RecordChecker(pa.schema([("a", pa.string()), ("b", pa.string())]), 100)
    error = refusal(checker, {"a": "x" * 50, "b": "é" * 30})
    assert error.field == "b"
    assert "queue.max-record-size" in str(error)


def test_a_value_of_a_trillion_items_is_refused_without_being_walked():
    checker = checker_of(pa.list_(pa.list_(pa.list_(pa.int8()))), limit=100_000)
    assert "queue.max-record-size" in str(refusal(checker, {"v": [[[0] * 10_000] * 10_000] * 10_000}))


def test_the_callers_decimal_context_has_no_say():
    with localcontext(prec=2):
        assert to_dicts(stored(checker_of(MONEY), {"v": Decimal("123.45")})) == [{"v": Decimal("123.45")}]


def test_column_names_stay_text():
    record = {"'\"]); 1/0 #\n": 1, "{values}": 2, "record": 3}
    checker = pickle.loads(pickle.dumps(RecordChecker(pa.schema([(n, pa.int8()) for n in record]), 100)))
    assert to_dicts(stored(checker, record)) == [record]


def test_nanoseconds_survive_being_read_copied_and_sent_again():
    checker = checker_of(pa.timestamp("ns", "UTC"))
    [row] = copy.deepcopy(to_dicts(stored(checker, {"v": pd.Timestamp(-1, tz="UTC")})))

    assert row["v"].isoformat() == "1969-12-31T23:59:59.999999999+00:00"
    assert stored(checker, row)["v"][0].value == -1


def test_no_rows_make_an_empty_table_and_no_columns_make_empty_dicts():
    checker = checker_of(ADDRESS)
    assert stored(checker).equals(checker.schema.empty_table())
    assert to_dicts(stored(checker)) == []
    assert to_dicts(stored(checker, {}, {}).select([])) == [{}, {}]


def test_a_date_that_python_cannot_represent_is_an_error_when_read():
    with pytest.raises(UnsupportedFeatureError, match="as Arrow"):
        to_dicts(pa.table({"v": pa.array([2**30], pa.date32())}))


def test_no_conversion_imports_pandas():
    program = """
import datetime as d, sys, pyarrow as pa
from queue_tables.rows import RecordChecker, conform, to_dicts
def checker(number):
    member = pa.struct([pa.field("n", number, False)])
    types = [member, pa.map_(pa.string(), number), pa.timestamp("ns", "UTC"), pa.time32("ms"),
             pa.date32(), pa.decimal128(5, 2), pa.binary(), pa.bool_()]
    return RecordChecker(pa.schema(zip("abcdefgh", types)), 1000)
values = [{"n": 1}, {"k": 1}, d.datetime.now(d.UTC), d.time(1), d.date.min, 1, b"", True]
record = dict(zip("abcdefgh", values))
[table] = conform([record, {}], checker(pa.int8()))
[table] = conform(table, checker(pa.int64()))
print(to_dicts(table)[0] == record, "pandas" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["True", "False"]
