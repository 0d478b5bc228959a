import csv
import io
import random

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from queue_tables import InvalidRecordError
from tests.producers.files.reading import read

SCHEMA = {"id": pa.int64(), "title": pa.string()}


def unquoted(titles, mark="\t"):
    return f"id{mark}title\n" + "".join(f"{number}{mark}{title}\n" for number, title in enumerate(titles))


@pytest.mark.parametrize("step", [None, 1])
@pytest.mark.parametrize("schema", [None, SCHEMA], ids=["inferred", "given"])
@pytest.mark.parametrize(
    "titles",
    [
        ['"Heroes (live', "Low", 'Single 12"', "Lodger"],
        ['"Heroes (live', 'Single 12"'],
        ['"Heroes" (live)', "Low"],
        ['"Heroes"', "Low"],
        ["Low", '"Heroes'],
        ['"', "a", "b", "c", "d"],
    ],
)
def test_quotes_in_a_tsv_file_that_shows_no_quoting_are_part_of_the_values(titles, schema, step):
    notices = []

    assert read(unquoted(titles), schema, notices, step)["title"].to_pylist() == titles
    assert ["--quoting" in notice for notice in notices] == [True]


def test_a_quote_between_bars_swallows_no_rows():
    titles = ['"Heroes (live', "Low", 'Single 12"']

    assert read(unquoted(titles, "|"))["title"].to_pylist() == titles
    assert read(unquoted(['"Heroes"', "Low"], "|"))["title"].to_pylist() == ["Heroes", "Low"]


@pytest.mark.parametrize("title", ['say "hi"', '"Heroes"', "a\tb", "two\nlines", "a\n\nb\nc\nd"])
def test_tsv_files_of_dataframe_libraries_keep_their_values(tmp_path, title):
    rows = pa.table({"id": [1, 2], "title": ["Low", title]})
    duckdb.from_arrow(rows).write_csv(str(tmp_path / "a.tsv"), sep="\t")
    texts = (
        pd.DataFrame(rows.to_pydict()).to_csv(sep="\t", index=False),
        pl.from_arrow(rows).write_csv(separator="\t"),
        (tmp_path / "a.tsv").read_text(),
    )

    assert [read(text) for text in texts] == [rows] * 3


@pytest.mark.parametrize(
    ("text", "titles"),
    [
        ('"id"\t"title"\n1\t"Low"\n', ["Low"]),
        (unquoted(['"Low"', '"Lodger"']), ["Low", "Lodger"]),
        (unquoted(['"Bowie, David"', "Low"]), ["Bowie, David", "Low"]),
    ],
)
def test_quotes_that_follow_a_rule_enclose_their_cells(text, titles):
    assert read(text)["title"].to_pylist() == titles


def test_a_flag_overrules_what_the_file_shows():
    assert read(unquoted(['"Heroes"', "Low"]), quoting=True)["title"].to_pylist() == ["Heroes", "Low"]
    assert read(unquoted(['"a', 'b"'], ","), quoting=False)["title"].to_pylist() == ['"a', 'b"']


def test_a_file_that_shows_both_ways_is_refused_with_the_flag():
    with pytest.raises(InvalidRecordError, match=r"line 3 .*--no-quoting"):
        read(unquoted(['"say ""hi"""', '"Heroes" (live)']))


@pytest.mark.parametrize("seed", range(20))
def test_a_quoted_file_of_odd_values_is_read_as_it_was_written(seed):
    choose, text = random.Random(seed), io.StringIO()
    rows = [["a" + "".join(choose.choices('ab"\t\n,', k=3)) + "b" for _ in "xyz"] for _ in range(5)]
    csv.writer(text, delimiter="\t").writerows(["xyz", *rows])

    assert [list(row.values()) for row in read(text.getvalue(), skip_rows=0).to_pylist()] == rows
