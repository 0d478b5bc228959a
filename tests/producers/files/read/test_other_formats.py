import gzip
import io
import sqlite3
import tarfile

import pandas as pd
import pytest

from queue_tables import QueueTablesError
from tests.producers.files.reading import read


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ('<?xml version="1.0"?>\n<orders>\n<id>1</id>\n</orders>\n', "XML or HTML"),
        ("\n<!DOCTYPE html>\n<title>Please sign in\n", "XML or HTML"),
        ("<orders>\n<id>1</id>\n</orders>\n", "XML or HTML"),
        ('<row id="1"/>\n<row id="2"/>\n', "XML or HTML"),
        ("- id: 1\n  name: Ann\n", "YAML"),
        ("--\n-- PostgreSQL database dump\n--\n", "SQL script"),
        ("INSERT INTO t VALUES (1);\nINSERT INTO t VALUES (2);\n", "SQL script"),
        ("{'name': 'Ann'}\n{'name': 'Bob'}\n", "single quotes"),
        ("| name | city |\n|---|:-:|\n| Ann | Oslo |\n", "drawn with lines"),
        ("+----+------+\n| id | name |\n+----+------+\n", "drawn with lines"),
        ("name,city\n----,----\nAnn,Oslo\n", "drawn with lines"),
        ("id,name\n--,----\n1,Ann\n", "drawn with lines"),
        ("\0" * 9 + '{"id": 1}\n', "log that was truncated"),
        ('["name","city"]\n["Ann","Oslo"]\n', "JSON array of values"),
        ("```csv\nname\nAnn\n```\n", "Markdown"),
        ("%PDF-1.4\n1 0 obj\n", "PDF"),
    ],
)
def test_text_in_another_format_is_refused_by_its_name(text, name):
    for data in (text, gzip.compress(text.encode())):
        with pytest.raises(QueueTablesError, match=name):
            read(data)


def test_utf_32_is_not_mistaken_for_utf_16():
    with pytest.raises(QueueTablesError, match="is UTF-32"):
        read("\ufeffid\n1\n".encode("utf-32-le"), encoding="utf-32")


@pytest.mark.parametrize("rows", [2, 20_000])
@pytest.mark.parametrize("orient", [None, "index", "split", "table"])
def test_a_data_frame_in_one_json_object_is_not_stored_as_one_row(orient, rows):
    frame = pd.DataFrame({"id": range(rows), "name": "Ann"})

    with pytest.raises(QueueTablesError, match='orient="records"'):
        read(frame.to_json(orient=orient))

    assert len(read(frame.head(2).to_json(orient=orient), format="json")) == 1
    assert len(read(frame.to_json(orient="records"))) == rows


@pytest.mark.parametrize("text", ['{"a":{"0":1},"b":{"0":2}}\n' * 2, '{"counts":{"0":1},"id":2}\n'])
def test_records_whose_objects_have_numbers_for_keys_are_read(text):
    assert len(read(text)) == text.count("\n")


def test_an_archive_and_a_database_are_refused():
    archive, database = io.BytesIO(), sqlite3.connect(":memory:")
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("a.csv"))
    database.execute("create table t (id)")

    with pytest.raises(QueueTablesError, match="is no text"):
        read(archive.getvalue())
    with pytest.raises(QueueTablesError, match="SQLite"):
        read(database.serialize())
    database.close()


@pytest.mark.parametrize(
    ("text", "flags", "first_row"),
    [
        ("<NAME>,<NOTE>\nAnn,<b>x</b>\n", {}, {"<NAME>": "Ann", "<NOTE>": "<b>x</b>"}),
        ("<NAME>\nAnn\n", {}, {"<NAME>": "Ann"}),
        ("page\n<html></html>\n", {}, {"page": "<html></html>"}),
        ("a,b\n-,-\n", {}, {"a": "-", "b": "-"}),
        ("<html>\n<p>x</p>\n", {"format": "csv"}, {"<html>": "<p>x</p>"}),
    ],
)
def test_csv_that_resembles_another_format_is_read(text, flags, first_row):
    assert read(text, **flags).to_pylist() == [first_row]
