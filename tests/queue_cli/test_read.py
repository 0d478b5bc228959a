import csv
import io
import math
import os
import signal
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.interop.samples import EVERY_TYPE, NAN, PLAIN, POINT
from tests.queue_cli.running import finish, objects_in

AWKWARD = {
    **{
        f"keyed_by_{name}": (pa.map_(kind, kind), [[(one, one)] for one in values])
        for name, (kind, values) in PLAIN.items()
    },
    "keyed_by_struct": (pa.map_(POINT, pa.int8()), [[({"x": 1, "label": None}, 2)], []]),
    "repeated_keys": (pa.map_(pa.string(), pa.int8()), [[("a", 1), ("a", 2)]]),
    "nested_nan": (pa.list_(pa.float32()), [[NAN, 0.1, None]]),
    "lookalikes": (pa.string(), ["NaN", "null", "007", " ", "\x1b[2J\x9b\u2028\r\n", "\ufeff"]),
}


def test_what_read_prints_produce_loads_back_unchanged(qtab, catalog):
    columns = EVERY_TYPE | AWKWARD
    rows = pa.table(
        {
            name: pa.array([*values, *[None] * (8 - len(values))], kind)
            for name, (kind, values) in columns.items()
        }
    )
    table = catalog.create_table("t", rows.schema)
    table.write(rows)

    printed = qtab.run("read", "t").stdout
    qtab("produce", "t", input=printed)

    assert len(objects_in(printed)) == 8
    original, copy = (table.read().slice(start, 8).to_pylist() for start in (0, 8))
    assert repr(copy) == repr(original)  # which tells -0.0 from 0.0, and takes NaN for NaN


def test_values_that_json_lacks_have_a_plain_form(qtab, catalog):
    types = {"f": "FLOAT", "n": float, "d": "DECIMAL(20,10)", "b": bytes, "at": datetime, "m": dict[int, str]}
    at = datetime(2025, 3, 31, 14, 30, tzinfo=UTC)
    row = {"f": 0.1, "n": NAN, "d": Decimal(0), "b": b"\xff", "at": at, "m": {1: "é\x9b"}}
    catalog.create_table("t", types).write(row)

    assert qtab.run("read", "t").stdout == (
        '{"f":0.1,"n":"NaN","d":"0.0000000000","b":"/w==","at":"2025-03-31T14:30:00Z","m":{"1":"é\\u009b"}}\n'
    )


def test_read_takes_columns_a_limit_a_snapshot_and_a_time(qtab, orders):
    last_commit = orders.snapshots()["committed_at"][-1].as_py()

    assert qtab("read", "orders", "-c", "user,id", "-n", 2) == [
        {"user": "user-0", "id": 0},
        {"user": "user-1", "id": 1},
    ]
    assert qtab("read", "orders", "--limit", 0) == []
    assert len(qtab("read", "orders", "--snapshot", 1)) == 5
    orders.write({"id": 10})
    assert orders.snapshots()["committed_at"][-1].as_py() >= last_commit + timedelta(milliseconds=1)
    assert len(qtab("read", "orders", "--timestamp", last_commit.isoformat())) == 10
    assert len(qtab("read", "orders", "--timestamp", "0 s ago")) == 11


def test_read_goes_back_to_a_tag_or_a_watermark(qtab, catalog):
    table = catalog.create_table("t", {"at": datetime}, event_time="at")
    for day in (1, 2, 3):
        table.write({"at": datetime(2025, 3, day, tzinfo=UTC)})
        table.create_tag(f"day-{day}")

    assert len(qtab("read", "t", "--tag", "day-1")) == 1
    assert len(qtab("read", "t", "--watermark", "2025-03-02T00:00Z")) == 2
    assert "not both" in qtab.error("read", "t", "--tag", "day-1", "--snapshot", 1)


def test_a_closed_pipe_ends_read_quietly(qtab, orders):
    orders.write(pa.table({"id": range(50_000)}))
    process = qtab.start("read", "orders")

    process.stdout.readline()
    process.stdout.close()

    assert finish(process) == (128 + signal.SIGPIPE, "", "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_under_the_output_is_one_message(qtab, orders):
    with open("/dev/full", "w") as full:
        status, _, errors = finish(qtab.start("read", "orders", stdout=full))

    assert (status, errors.count("\n")) == (1, 1)
    assert "No space left" in errors


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl.gz", "rows.parquet"])
def test_an_exported_file_loads_back_unchanged(qtab, catalog, tmp_path, name):
    columns = {
        "n": [-1, None],
        "x": [-0.1, 1e300],
        "text": ['a,"b"\r\né', None],
        "yes": [True, False],
        "price": [Decimal("-12.50"), None],
        "raw": [b"\x00", None],
        "at": [datetime(2025, 3, 31, 14, 30, tzinfo=UTC), None],
        "day": [date(2025, 3, 4), None],
        "tags": [["a", None], []],
    }
    rows = pa.table(columns)
    table = catalog.create_table("t", rows.schema)
    table.write(rows)

    assert qtab("read", "t", "--output", tmp_path / name) == []
    qtab("produce", "t", tmp_path / name)

    assert table.read().to_pylist() == rows.to_pylist() * 2


def test_exports_go_to_standard_output_and_an_empty_one_has_its_columns(qtab, orders):
    parquet = qtab.run("read", "orders", "--format", "parquet").stdout_bytes

    assert pq.read_table(pa.BufferReader(parquet)).to_pylist() == orders.read().to_pylist()
    assert qtab.run("read", "orders", "--format", "csv", "-n", 1).stdout == '"id","user"\n0,"user-0"\n'
    assert qtab.run("read", "orders", "--format", "csv", "-n", 0).stdout == '"id","user"\n'


def test_no_csv_cell_can_become_a_formula(qtab, catalog):
    formulas = ["=1+1", "+1", "-1+A1", "@SUM(A1)", "\t1", "\rx", "  =1", "\ufeff=1", "\uff1d1"]
    table = catalog.create_table("t", {"=name": str, "n": int, "x": float, "raw": bytes})
    table.write({"=name": text, "n": -1, "x": -math.inf, "raw": b"\xf8"} for text in [*formulas, 'a",=1'])

    text = qtab.run("read", "t", "--format", "csv").stdout_bytes.decode()

    header, *rows = csv.reader(io.StringIO(text, newline=""))
    assert header[0] == "'=name"
    assert [row[0] for row in rows] == [*("'" + formula for formula in formulas), 'a",=1']
    assert rows[0][1:] == ["-1", "'-Infinity", "'+A=="]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_no_csv_cell_becomes_a_formula_where_a_spreadsheet_splits_lines_otherwise(qtab, catalog, separator):
    texts = ["x;=1+1;y", "x; +1", 'x;"@A1', "x\t=1", "\t=1", "\n=1", "x\n\n-1", "x;;=1;=2", "a;b-c"]
    catalog.create_table("t", {"n": int, "a;=b": str}).write({"n": 1, "a;=b": text} for text in texts)

    text = qtab.run("read", "t", "--format", "csv").stdout_bytes.decode()

    cells = [cell for row in csv.reader(io.StringIO(text, newline=""), delimiter=separator) for cell in row]
    assert [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))] == []
    assert '"a;b-c"' in text


def test_a_failed_export_leaves_the_earlier_file(qtab, orders, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (folder / "rows.csv").write_text("earlier")
    for file in Path(orders.location).rglob("*.parquet"):
        file.write_bytes(b"damaged")

    assert "damaged" in qtab.error("read", "orders", "--output", folder / "rows.csv")
    assert "--format" in qtab.error("read", "orders", "--output", folder / "rows.xlsx")
    assert "No such file" in qtab.error("read", "orders", "--output", folder / "gone/rows.csv")
    assert [file.read_text() for file in folder.iterdir()] == ["earlier"]
