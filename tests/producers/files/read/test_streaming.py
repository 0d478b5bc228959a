import gzip
import io
import os

import pyarrow as pa
import pytest

from producers._ingest import chunks
from producers.files import ReadOptions, open_records
from producers.parsing.options import MAX_COLUMNS, MAX_NESTING, MAX_RECORD_CHARS
from producers.parsing.text import COUNTED_AT_ONCE_BYTES, count_lines
from queue_tables.errors import InvalidArgumentError, InvalidRecordError
from tests.producers.files.reading import parquet_bytes, read

SCHEMA = pa.schema({"n": pa.int64()})


class Endless(io.RawIOBase):
    """A start, and then a line that never ends."""

    def __init__(self, start):
        self._start = io.BytesIO(start)

    def read(self, size=-1):
        return self._start.read(size) or b"x" * size


@pytest.mark.timeout(30)
@pytest.mark.parametrize(("start", "line"), [(b"n\n", b"%d\n"), (b"n\r\n", b"%d\r\n"), (b"", b'{"n":%d}\n')])
def test_each_line_of_a_pipe_comes_out_before_the_next_is_written(start, line):
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, open(writing, "wb", buffering=0) as writer:
        writer.write(start + line % 0)
        with open_records(pipe, schema=SCHEMA) as records:
            for number in range(3):
                assert next(records).to_pylist() == [{"n": number}]
                writer.write(line % (number + 1))


@pytest.mark.parametrize("schema", [None, SCHEMA])
def test_a_file_comes_in_ordered_batches_while_progress_rises_to_its_size(tmp_path, monkeypatch, schema):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1000)
    path = tmp_path / "numbers.CSV"
    size = path.write_text("n\n" + "".join(f"{number}\n" for number in range(2000)))
    progress = []

    with open_records(path, schema=schema, on_progress=lambda *report: progress.append(report)) as records:
        batches = list(records)

    assert max(map(len, batches)) < 500
    assert pa.Table.from_batches(batches)["n"].to_pylist() == list(range(2000))
    assert progress == sorted(progress)
    assert progress[0][0] < size / 4
    assert progress[-1] == (size, size)


@pytest.mark.parametrize(("pack", "step"), [(bytes, None), (bytes, 100), (gzip.compress, None)])
def test_parquet_passes_through_with_its_own_schema(pack, step):
    table = pa.table({"Other": pa.array([1, None], pa.uint8())})

    assert read(pack(parquet_bytes(table)), SCHEMA, step=step) == table


def test_a_parquet_file_that_is_cut_short_is_refused():
    with pytest.raises(InvalidArgumentError, match="not a readable Parquet file"):
        read(parquet_bytes(pa.table({"n": [1]}))[:-20])


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_are_counted_rightly_far_down_a_file(end):
    text = end.join(["n", *["1"] * 100_000, "x", ""])

    with pytest.raises(InvalidRecordError, match="line 100002 "):
        read(text, SCHEMA)


def test_the_format_option_overrules_the_content():
    assert read("{},b\nx,y\n", format="csv").to_pylist() == [{"{}": "x", "b": "y"}]
    assert read("a,b\nx,y\n", format="tsv").to_pylist() == [{"a,b": "x,y"}]


@pytest.mark.parametrize("start", [b"", b"n\n", b'n\n"', b'{"n": "'])
def test_a_line_that_never_ends_is_refused_at_the_limit(start):
    with (
        pytest.raises(InvalidRecordError, match=f"limit of {MAX_RECORD_CHARS:,} characters"),
        open_records(Endless(start), schema=SCHEMA) as records,
    ):
        records.read_all()


def test_json_may_nest_to_the_limit_and_no_deeper():
    def nested(levels):
        return '{"a":' * levels + "1" + "}" * levels

    assert len(read(nested(MAX_NESTING))) == 1
    for levels in (MAX_NESTING + 1, 100_000):
        with pytest.raises(InvalidRecordError, match=f"limit of {MAX_NESTING} levels"):
            read(nested(levels))


def test_too_many_columns_are_refused():
    names = [f"c{number}" for number in range(MAX_COLUMNS + 1)]

    for text in (",".join(names), "".join(f'{{"{name}": 1}}\n' for name in names)):
        with pytest.raises(InvalidRecordError, match=f"limit of {MAX_COLUMNS:,}"):
            read(text)


def test_a_missing_file_is_named(tmp_path):
    with (
        pytest.raises(InvalidArgumentError, match=r"gone\.csv"),
        open_records(tmp_path / "gone.csv", schema=None),
    ):
        pass


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("format", "xlsx"),
        ("delimiter", "::"),
        ("encoding", "hex"),
        ("date_order", "ydm"),
        ("timezone", "Mars/Olympus"),
        ("skip_rows", -1),
    ],
)
def test_a_bad_option_is_refused_by_the_name_of_its_flag(name, value):
    with pytest.raises(InvalidArgumentError, match="--" + name.replace("_", "-")):
        ReadOptions(**{name: value})


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("first", "rest"),
    [(b'n,text\n1,a\n2,"b\n', b'c"\n'), (b'{"n":1,"text":"a"}\n{"n":2,\n', b'"text":"b\\nc"}\n')],
)
def test_inference_stops_waiting_for_a_slow_pipe_and_keeps_the_half_record(first, rest):
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, open(writing, "wb", buffering=0) as writer:
        writer.write(first)
        with open_records(pipe, schema=None, infer_within=0.01) as records:
            assert records.is_live
            writer.write(rest)
            writer.close()
            assert records.read_all().to_pylist() == [{"n": 1, "text": "a"}, {"n": 2, "text": "b\nc"}]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_line_ends_are_counted_once_wherever_a_long_text_is_cut(end):
    for length in range(COUNTED_AT_ONCE_BYTES - 5, COUNTED_AT_ONCE_BYTES + 2):
        assert count_lines(f"é{'x' * length}{end}") == 1
        assert count_lines(f"{end}{'x' * length}{end}{end}x") == 3
