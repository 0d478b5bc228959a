import itertools
from datetime import UTC, date, datetime, time
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from queue_tables.errors import InvalidArgumentError, InvalidRecordError
from queue_tables.rows import RecordChecker, batches, conform, to_dicts

EVENTS = RecordChecker(pa.schema([pa.field("id", pa.int32(), False), ("name", pa.string())]), 1000)
MONEY = pa.decimal128(5, 2)
POINT = pa.struct([pa.field("x", pa.int8(), False), ("y", pa.int8())])
COUNTS = pa.map_(pa.string(), pa.int8())
NAIVE, ZONED = pa.timestamp("ms"), pa.timestamp("ms", "UTC")


def checker_of(target):
    return RecordChecker(pa.schema([("v", target)]), 1000)


def rows_of(data, checker=EVENTS):
    pieces = list(conform(data, checker))
    for piece in pieces:
        piece.validate(full=True)
        assert piece.schema == checker.schema
    return [row for piece in pieces for row in to_dicts(piece)]


def values_of(data, target):
    return [row["v"] for row in rows_of(data, checker_of(target))]


def refusal(data, checker=EVENTS):
    with pytest.raises(InvalidRecordError) as caught:
        rows_of(data, checker)
    return caught.value


@pytest.mark.parametrize(
    "form",
    [
        list,
        iter,
        pa.Table.from_pylist,
        pa.RecordBatch.from_pylist,
        pa.array,
        lambda rows: pa.Table.from_pylist(rows).to_reader(1),
        lambda rows: pd.DataFrame(rows, index=[7, 3]),
        lambda rows: pd.DataFrame(rows, dtype=object),
        lambda rows: pd.DataFrame(rows).convert_dtypes(),
        lambda rows: pd.DataFrame(rows).astype("category"),
        pl.DataFrame,
        lambda rows: pl.DataFrame(rows).cast({"name": pl.Categorical}),
        lambda rows: duckdb.from_arrow(pa.Table.from_pylist(rows)),
    ],
)
def test_every_form_of_batch_meets_the_same_rules(form):
    first = {"name": "a", "_kind": "+I", "id": 1}

    assert rows_of(form([first, {**first, "name": None}])) == [
        {"id": 1, "name": "a"},
        {"id": 1, "name": None},
    ]
    for field, value, words in [
        ("id", 2**40, "1099511627776"),
        ("id", None, "required"),
        ("name", "x" * 1000, "queue.max-record-size"),
        ("_kind", "-D", "only inserts"),
        ("_kind", None, "only inserts"),
    ]:
        error = refusal(form([first, {**first, field: value}]))
        assert (error.field, error.row) == (field, 1)
        assert words in str(error)


@pytest.mark.parametrize("form", [list, pa.array, lambda rows: pa.chunked_array([rows]), pl.Series])
def test_a_null_in_place_of_a_record_is_refused(form):
    error = refusal(form([{"id": 1}, None]))

    assert (error.field, error.row) == (None, 1)


def test_one_mapping_is_one_record():
    assert rows_of({"id": 1}) == [{"id": 1, "name": None}]


def test_columns_are_matched_by_name():
    assert rows_of(pa.table({"id": [1]})) == [{"id": 1, "name": None}]
    assert refusal(pa.table({"name": ["a"]})).field == "id"
    assert refusal(pd.DataFrame(index=[1])).field == "id"
    assert "Did you mean 'name'" in str(refusal(pa.table({"id": [1], "nmae": ["a"]})))
    assert "more than once" in str(refusal(pa.table([[1], [2]], names=["id", "id"])))


@pytest.mark.parametrize(
    "data", ["text", b"bytes", 5, None, np.array(1), pa.array([1]), pa.chunked_array([[1]])]
)
def test_something_that_holds_no_rows_is_refused(data):
    with pytest.raises(InvalidArgumentError, match="list of dicts"):
        rows_of(data)


@pytest.mark.parametrize(
    ("given", "target", "expected"),
    [
        (pa.array([127, None], pa.uint64()), pa.int8(), [127, None]),
        (pa.array([2**60, -(2**63)]), pa.float32(), [2.0**60, -(2.0**63)]),
        (pa.array([999, None]), MONEY, [Decimal(999), None]),
        (pa.array([Decimal("1.500")], pa.decimal256(50, 3)), MONEY, [Decimal("1.5")]),
        (pa.array([Decimal("0.5")], pa.decimal128(38, 37)), pa.decimal128(38, 38), [Decimal("0.5")]),
        (pa.array([0.5, np.inf]), pa.float32(), [0.5, np.inf]),
        (pa.array(["a", None, "é" * 20], pa.string_view())[1:], pa.string(), [None, "é" * 20]),
        (pa.array(["a", "b"], pa.large_string())[1:], pa.string(), ["b"]),
        (pa.array(["a", None, "a"]).dictionary_encode(), pa.string(), ["a", None, "a"]),
        (pc.run_end_encode(pa.array(["a", "a", None]))[1:], pa.string(), ["a", None]),
        (pa.array([b"x" * 16], pa.uuid()), pa.binary(), [b"x" * 16]),
        (
            pa.DictionaryArray.from_arrays([0], pa.array([["a"]], pa.list_(pa.string_view()))),
            pa.list_(pa.string()),
            [["a"]],
        ),
        (pa.nulls(1), POINT, [None]),
        (pa.array([86_400_000], pa.date64()), pa.date32(), [date(1970, 1, 2)]),
        (pa.array([10**9], pa.time64("ns")), pa.time32("ms"), [time(0, 0, 1)]),
        (pa.array([0], pa.timestamp("s", "Asia/Tokyo")), ZONED, [datetime(1970, 1, 1, tzinfo=UTC)]),
        (pa.array([[1], None, [2]], pa.list_(pa.int64(), 1))[1:], pa.list_(pa.int8()), [None, [2]]),
        (pa.array([[1], None, [2]], pa.large_list_view(pa.int64())), pa.list_(pa.int8()), [[1], None, [2]]),
        (pa.array([[{"key": "a", "value": 1}]]), COUNTS, [{"a": 1}]),
        (pa.array([{"y": 2, "x": 1}, None, {"x": 3}]), POINT, [{"x": 1, "y": 2}, None, {"x": 3, "y": None}]),
        (
            pa.StructArray.from_arrays([[999, 1]], ["x"], mask=pa.array([True, False])),
            POINT,
            [None, {"x": 1, "y": None}],
        ),
    ],
)
def test_a_lossless_cast_is_made(given, target, expected):
    assert values_of(pa.table({"v": given}), target) == expected


@pytest.mark.parametrize(
    ("given", "target", "field"),
    [
        (pa.array([None, "1"]), pa.int64(), "v"),
        (pa.array([None, 1]), pa.string(), "v"),
        (pa.array([None, 1.0]), pa.int64(), "v"),
        (pa.array([None, 1.0]), MONEY, "v"),
        (pa.array([None, True]), pa.int8(), "v"),
        (pa.array([None, 1]), pa.bool_(), "v"),
        (pa.array([None, 1]), NAIVE, "v"),
        (pa.array([None, "a"]), pa.binary(), "v"),
        (pa.array([0, 2**63], pa.uint64()), pa.int64(), "v"),
        (pa.array([0, 2**63 - 1]), pa.float64(), "v"),
        (pa.array([0, 2**24 + 1]), pa.float32(), "v"),
        (pa.array([0, 1e39]), pa.float32(), "v"),
        (pa.array([0, 1000, 0]), MONEY, "v"),
        (pa.array([Decimal(0), Decimal("0.001")]), MONEY, "v"),
        (pa.array([Decimal(0), Decimal(2**120)]), pa.decimal128(38, 30), "v"),
        (pa.array([b"a", b"\xff", b"b"]).view(pa.string()), pa.string(), "v"),
        (pa.array([0, 2**30], pa.date32()), pa.date32(), "v"),
        (pa.array([0, 86_400_000], pa.time32("ms")), pa.time32("ms"), "v"),
        (pa.array([0, 2**62], NAIVE), NAIVE, "v"),
        (pa.array([0, 2**44], NAIVE), pa.timestamp("ns"), "v"),
        (pa.array([0, 1], pa.timestamp("us")), NAIVE, "v"),
        (pa.array([None, 1], NAIVE), ZONED, "v"),
        (pa.array([None, 1], ZONED), NAIVE, "v"),
        (pa.array([[], [1, None]]), pa.list_(pa.field("item", pa.int8(), False)), "v[1]"),
        (pa.array([[{"x": 1}, None], [{"x": None}]]), pa.list_(POINT), "v[0].x"),
        (pa.array([None, {"x": 1, "z": 1}]), POINT, "v.z"),
        (pa.array([{"a": 1}, {"b": 300}], pa.map_(pa.string(), pa.int64())), COUNTS, "v[0].value"),
    ],
)
def test_a_cast_that_would_change_a_value_is_refused_with_its_row(given, target, field):
    error = refusal(pa.table({"v": pa.chunked_array([given[:1], given])}), checker_of(target))
    assert (error.field, error.row) == (field, 2)


def test_pandas_decides_what_is_missing():
    assert values_of(pd.DataFrame({"v": [1, None]}), pa.int8()) == [1, None]
    assert values_of(pd.DataFrame({"v": [0.5, np.nan]}), pa.float64()) == [0.5, None]
    assert values_of(pd.DataFrame({"v": [np.nan]}), pa.string()) == [None]
    assert values_of(pd.DataFrame({"v": [datetime(2024, 1, 1), pd.NaT]}), NAIVE) == [
        datetime(2024, 1, 1),
        None,
    ]
    assert values_of(pd.DataFrame({"v": [{"a": 1}, np.nan]}), COUNTS) == [{"a": 1}, None]
    assert np.isnan(values_of(pd.DataFrame({"v": [[np.nan]]}), pa.list_(pa.float64()))[0][0])


@pytest.mark.parametrize(
    ("values", "target"),
    [
        ([1.0, 1.5], pa.int64()),
        ([1.0, np.inf], pa.int64()),
        ([None, 2**53 + 1], pa.int64()),
        ([b"a", "b"], pa.binary()),
        ([date(2024, 1, 1), datetime(2024, 1, 1, 12)], pa.date32()),
    ],
)
def test_a_pandas_column_is_not_coerced(values, target):
    assert refusal(pd.DataFrame({"v": values}), checker_of(target)).row == 1


def test_rows_are_counted_from_the_start_of_a_long_input():
    ids = [0] * 70_000 + [2**40]
    assert refusal(pd.DataFrame({"id": ids}, dtype=object)).row == 70_000
    assert refusal({"id": value} for value in ids).row == 70_000


def test_a_table_that_fits_comes_out_whole_and_uncopied():
    table = pa.concat_tables([pa.table({"id": [1], "name": ["a"]}, EVENTS.schema)] * 3)
    [piece] = conform(table, EVENTS)

    assert piece.equals(table)
    for name in ("id", "name"):
        assert piece[name].chunk(2).buffers()[-1].address == table[name].chunk(2).buffers()[-1].address


def test_pieces_are_bounded_by_their_decoded_size_and_endless_input_streams(monkeypatch):
    monkeypatch.setattr(batches, "PIECE_BYTES", 1000)
    record = {"id": 1, "name": "x" * 92}
    batch = pa.record_batch({"id": [1] * 30, "name": pa.array([record["name"]] * 30).dictionary_encode()})

    for endless in (
        itertools.repeat(record),
        pa.RecordBatchReader.from_batches(batch.schema, itertools.repeat(batch)),
    ):
        assert [len(piece) for piece in itertools.islice(conform(endless, EVENTS), 5)] == [10] * 5
