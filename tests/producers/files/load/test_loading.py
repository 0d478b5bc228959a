import gzip
import io
import threading
from datetime import date

import pyarrow as pa
import pytest

from producers._ingest import chunks
from producers.cdc import ChangeWriter
from producers.files import FileLoader
from producers.files._load import commit
from producers.files._read import reader
from queue_tables import FencedError, InvalidArgumentError, InvalidRecordError, UnsupportedFeatureError
from tests.producers.files.reading import Trickle, parquet_bytes, stored


def test_a_pattern_loads_its_files_by_name_in_one_commit_whatever_their_formats(catalog, inbox, save):
    files = (
        save("a.csv", "id\n1\n"),
        save("b.csv.gz", gzip.compress(b"ID\n2\n")),
        save("c/d.jsonl", '{"id": 3}'),
        save("e.parquet", parquet_bytes(pa.table({"id": [4]}))),
    )
    progress = []

    result = FileLoader(catalog, "t", on_progress=lambda *one: progress.append(one)).load(
        inbox / "**/*", files[0]
    )

    assert (result.rows, result.snapshot, result.created, result.files) == (4, 1, True, files)
    assert stored(catalog) == [1, 2, 3, 4]
    assert progress == sorted(progress)
    assert progress[-1] == (sum(file.stat().st_size for file in files),) * 2


def test_types_are_inferred_from_all_the_files(loader, inbox, save):
    save("a.csv", "zip,price,day,note\n10001,1,03/04/2025,\n")
    save("b.csv", "zip,price,day,note,more\n00501,1.5,25/04/2025,7,x\n")

    assert loader.load(inbox / "*.csv").table.read().to_pylist() == [
        {"zip": "10001", "price": 1.0, "day": date(2025, 4, 3), "note": None, "more": None},
        {"zip": "00501", "price": 1.5, "day": date(2025, 4, 25), "note": 7, "more": "x"},
    ]


def test_a_bad_row_in_the_last_file_stores_nothing_and_is_named(catalog, loader, inbox, save):
    table = catalog.create_table("t", {"id": int})
    save("a.csv", "id\n1\n")
    bad = save("b.csv", "id\n2\nthree\n")

    with pytest.raises(InvalidRecordError, match="'id' on line 3") as raised:
        loader.load(inbox / "*.csv")

    assert raised.value.__notes__ == [f"The file is {bad}.", "Nothing was stored."]
    assert len(table.snapshots()) == 0


@pytest.mark.parametrize(
    ("name", "cause"), [("*.tsv", "No file matches"), ("gone.csv", "No such file"), ("", "is a folder")]
)
def test_a_source_that_names_no_file_is_refused(loader, inbox, name, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        loader.load(inbox / name)


def test_a_name_that_looks_like_a_pattern_is_that_file(catalog, loader, save):
    save("a1.csv", "id\n1\n")

    loader.load(save("a[1].csv", "id\n2\n"))

    assert stored(catalog) == [2]


def test_a_file_is_stored_once_unless_it_is_asked_for_again(catalog, loader, notices, save):
    path = save("a.csv", "id\n1\n")
    loader.load(path)
    save("a.csv", "id\n1\n")

    result = loader.load(path)

    assert (result.rows, result.snapshot, result.skipped_files) == (0, None, (path,))
    assert "--again" in notices[0]
    assert loader.load(path, again=True).rows == 1
    assert loader.load(path).rows == 0
    assert stored(catalog) == [1, 1]


def test_a_renamed_file_is_the_same_one_but_a_copy_or_new_content_is_not(catalog, loader, inbox, save):
    loader.load(save("a.csv", "id\n1\n"))

    loader.load((inbox / "a.csv").rename(inbox / "b.csv"))
    loader.load(save("copy.csv", "id\n1\n"))
    loader.load(save("b.csv", "id\n2\n"))

    assert stored(catalog) == [1, 1, 2]


def test_files_that_are_rotated_are_stored_once(catalog, loader, inbox, save):
    for number in range(4):
        path = save("new.csv", f"id\n{number}\n")
        loader.load(inbox / "*")
        path.replace(inbox / "old.csv")
        loader.load(inbox / "*")

    assert stored(catalog) == [0, 1, 2, 3]


def test_a_keyed_table_keeps_the_row_of_the_last_file(catalog, loader, inbox, save):
    table = catalog.create_table("t", {"id": int, "user": str}, primary_key="id", buckets=2)
    save("a.csv", "id,user\n1,ada\n2,bob\n")
    save("b.csv", "id,user\n1,eve\n")

    loader.load(inbox / "*")

    assert table.read().sort_by("id")["user"].to_pylist() == ["eve", "bob"]


def test_a_file_that_has_grown_adds_only_its_new_rows(catalog, loader, save):
    for text in ("id\n1\n", "id\n1\n2\n", "id\n1\n2\n3"):
        loader.load(save("a.csv", text))

    with pytest.raises(InvalidArgumentError, match="its row 3 differs"):
        loader.load(save("a.csv", "id\n1\n2\n33\n"))
    assert stored(catalog) == [1, 2, 3]


def test_a_file_that_changes_while_it_is_read_is_not_stored(catalog, save):
    table, path = catalog.create_table("t", {"id": int}), save("a.csv", "id\n1\n")

    with pytest.raises(InvalidArgumentError, match="changed while it was read"):
        FileLoader(catalog, "t", on_progress=lambda *_: save("a.csv", "id\n1\n2\n")).load(path)

    assert len(table.snapshots()) == 0


def test_of_two_loads_of_one_file_only_one_stores_it(catalog, loader, save):
    catalog.create_table("t", {"id": int})
    path = save("a.csv", "id\n1\n")

    with pytest.raises(FencedError, match="Another load"):
        FileLoader(catalog, "t", on_progress=lambda *_: loader.load(path)).load(path)

    assert stored(catalog) == [1]


def test_a_replayed_pipe_goes_on_where_it_stopped_and_another_is_refused(catalog, loader):
    catalog.create_table("t", {"id": int})
    with pytest.raises(InvalidRecordError):
        loader.load(Trickle(b"id\n1\n2\nx\n4\n", 1), producer_id="export")

    assert loader.load(Trickle(b"id\n1\n2\n3\n4\n", 9), producer_id="export").rows == 2
    for other in (b"id\n5\n6\n7\n8\n9\n", b"id\n1\n"):
        with pytest.raises(InvalidArgumentError, match="stored the first 4 row"):
            loader.load(io.BytesIO(other), producer_id="export")
    assert stored(catalog) == [1, 2, 3, 4]


def test_old_files_are_forgotten_only_once_they_are_gone(catalog, loader, save, monkeypatch):
    monkeypatch.setattr(commit, "REMEMBERED_FILES", 1)
    monkeypatch.setattr(commit, "COMMITS_BETWEEN_FORGETTING", 1)
    for name in ("gone", "still here", "newest"):
        path = save(name, f"id\n{name}\n")
        loader.load(path)
        if name != "still here":
            path.unlink()

    table = loader.load(save("next", "id\nx\n")).table

    names = [name.rpartition("/")[2] for name in table.producers()["producer_id"].to_pylist()]
    assert names == ["newest", "next", "still%20here"]


@pytest.mark.parametrize(
    "data",
    ["id,price\n2,1.5\n", '{"id": 2, "price": 1.5}', parquet_bytes(pa.table({"id": [2], "price": [1.5]}))],
    ids=["csv", "json", "parquet"],
)
@pytest.mark.parametrize("is_piped", [False, True])
def test_new_columns_are_added_only_on_request(catalog, loader, save, data, is_piped):
    catalog.create_table("t", {"id": int}).write({"id": 1})
    path = save("data", data)
    with pytest.raises(InvalidRecordError, match="price"):
        loader.load(path)

    result = FileLoader(catalog, "t", add_columns=True).load(
        Trickle(path.read_bytes(), 99) if is_piped else path
    )

    assert result.table.read().to_pylist() == [{"id": 1, "price": None}, {"id": 2, "price": 1.5}]


def test_a_bad_row_leaves_no_new_column_behind(catalog, save):
    catalog.create_table("t", {"id": int})

    with pytest.raises(InvalidRecordError, match="line 3"):
        FileLoader(catalog, "t", add_columns=True).load(save("a.csv", "id,price\n1,2\nx,3\n"))

    assert catalog.table("t").schema.names == ["id"]


def test_a_large_file_is_read_ahead_in_order_and_leaves_no_thread(catalog, loader, save, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 200)
    monkeypatch.setattr(reader, "READ_AHEAD_ABOVE_BYTES", 0)
    text = "id\n" + "".join(f"{number}\n" for number in range(2000))
    loader.load(save("a.csv", text))

    with pytest.raises(InvalidRecordError, match="line 2002"):
        loader.load(save("b.csv", text + "x\n"))
    with reader.open_records(save("c.csv", text), schema=None) as records:
        next(records)

    assert stored(catalog) == list(range(2000))
    assert not any("read-ahead" in thread.name for thread in threading.enumerate())


@pytest.mark.parametrize("name", ["a.csv", "renamed.csv"])
def test_a_marker_from_a_newer_version_is_refused(catalog, tmp_path, monkeypatch, name):
    (file := tmp_path / "a.csv").write_text("id\n1\n")
    with monkeypatch.context() as newer:
        newer.setattr("producers.files._load.input_state.MARKER_VERSION", 2)
        FileLoader(catalog, "items").load(file)

    with pytest.raises(UnsupportedFeatureError, match="newer version"):
        FileLoader(catalog, "items").load(file.rename(tmp_path / name))


def test_records_are_opened_by_a_path_in_text(tmp_path):
    (file := tmp_path / "a.csv").write_text("id\n1\n")

    with reader.open_records(str(file)) as records:
        assert records.read_all().to_pylist() == [{"id": 1}]


def test_one_function_creates_the_tables_of_files_and_of_change_events(catalog, save):
    def create(name, schema, key):
        return catalog.create_table(name, schema, primary_key=key, buckets=3)

    FileLoader(catalog, "t", create=create).load(save("a.csv", "id\n1\n"))
    writer = ChangeWriter(catalog, "keyed", "maxwell-json", primary_key="id", create=create)
    writer.add('{"database": "shop", "table": "keyed", "type": "insert", "data": {"id": 1}}')
    writer.commit()

    made = [catalog.table(name) for name in ("t", "keyed")]
    assert [(table.buckets, table.primary_key) for table in made] == [(3, ()), (3, ("id",))]
