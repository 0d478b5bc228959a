from datetime import UTC, date, datetime

import duckdb
import polars as pl
import pyarrow as pa
import pytest

from producers.files import FileLoader, ReadOptions, open_records
from queue_tables import InvalidArgumentError
from tests.producers.files.reading import parquet_bytes, stored

WRITERS = {
    "pandas": lambda rows, folder: rows.to_pandas().to_parquet(folder, partition_cols=["the key"]),
    "polars": lambda rows, folder: pl.from_arrow(rows).write_parquet(folder, partition_by="the key"),
    "duckdb": lambda rows, folder: duckdb.from_arrow(rows).write_parquet(folder, partition_by=["the key"]),
    "duckdb csv": lambda rows, folder: duckdb.from_arrow(rows).write_csv(folder, partition_by=["the key"]),
}
ONE_ROW = {"csv": "id\n1\n", "json": '{"id": 1}', "parquet": parquet_bytes(pa.table({"id": [1]}))}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    "keys",
    [
        ["a/b c+%=é", None, "", "NULL"],
        ["007", "7"],
        ["1", "NA"],
        ["1", " 2"],
        ["1", ""],
        ["3.9", "3.10"],
        [-1, None],
        [1.5, 2.0],
        [True, False],
        [date(2025, 3, 4), None],
        [datetime(2025, 3, 4, 5, 6, 7, 8000)],
        [datetime(2025, 3, 4, 5, 6, 7, tzinfo=UTC)],
    ],
    ids=lambda keys: type(keys[0]).__name__,
)
def test_a_partitioned_export_comes_back_with_its_partition_column(catalog, inbox, writer, keys):
    rows = pa.table({"id": range(len(keys)), "the key": keys})
    WRITERS[writer](rows, str(inbox / "export"))
    catalog.create_table("existing", rows.schema)

    for name in ("new", "existing"):
        table = FileLoader(catalog, name).load(inbox / "export/**/*").table
        assert table.read().sort_by("id").to_pylist() == rows.to_pylist()


@pytest.mark.parametrize("format_", ONE_ROW)
def test_every_format_takes_its_folders_into_new_added_and_required_columns(catalog, save, notices, format_):
    path = save("Year=2025/x/day=a%3Ab/part", ONE_ROW[format_])
    catalog.create_table("narrow", {"id": int})
    required = [pa.field("day", pa.string(), False), ("id", pa.int64()), ("Year", pa.int16())]
    catalog.create_table("required", pa.schema(required), partition_by="day")
    row = {"id": 1, "Year": 2025, "day": "a:b"}

    with open_records(path) as records:
        assert records.read_all().to_pylist() == [row]
    for name in ("new", "narrow"):
        assert FileLoader(catalog, name, add_columns=True).load(path).table.read().to_pylist() == [row]
    loader = FileLoader(catalog, "required", on_notice=notices.append, dead_letter="bad")
    assert (loader.load(path).table.read().to_pylist(), notices) == ([row], [])


@pytest.mark.parametrize("format_", ONE_ROW)
@pytest.mark.parametrize(
    ("folder", "problem"),
    [
        ("day=mon", "'day' .* is not in the table"),
        ("n=many", "'n' .* is not a number"),
        ("id=2", "'id' .* another value in the file: '1'"),
        ("n=1/n=2", "'n' .* another value"),
        ("blob=YQ", "'blob' .* a folder's name cannot give"),
        ("n=%FF", "'n' .* is not UTF-8"),
    ],
)
def test_a_folder_that_cannot_be_stored_is_refused_by_name(catalog, loader, save, format_, folder, problem):
    catalog.create_table("t", {"id": int, "n": int, "blob": bytes})
    path = save(f"{folder}/part", ONE_ROW[format_])

    with pytest.raises(InvalidArgumentError, match=f"{problem}.*--no-hive-partitioning"):
        loader.load(path)
    FileLoader(catalog, "t", read_options=ReadOptions(hive_partitioning=False)).load(path)

    assert (stored(catalog), stored(catalog, "n")) == ([1], [None])


def test_a_relative_path_has_the_folders_above_it(catalog, loader, save, monkeypatch):
    monkeypatch.chdir(save("day=mon/a.csv", "id\n1\n").parent)

    loader.load("*.csv")

    assert stored(catalog, "day") == ["mon"]


@pytest.mark.parametrize("keys", [["10001"], ["10001", "10002"], ["true"], ["2025-03-04"]], ids=str)
def test_text_that_pandas_has_moved_into_folders_stays_text(catalog, loader, inbox, keys):
    WRITERS["pandas"](pa.table({"id": range(len(keys)), "the key": keys}), str(inbox))

    loader.load(inbox / "**/*")

    assert stored(catalog, "the key") == keys


@pytest.mark.parametrize("format_", ONE_ROW)
def test_a_later_folder_that_the_inferred_type_would_change_is_refused(loader, save, format_):
    loader.load(save("zip=10001/part", ONE_ROW[format_]))

    with pytest.raises(InvalidArgumentError, match=r"'zip' .* would be changed"):
        loader.load(save("zip=00501/part", ONE_ROW[format_]))
