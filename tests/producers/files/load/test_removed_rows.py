"""Loading an input again after its rows were rolled back, overwritten or lost to a restore."""

import io
import shutil
from contextlib import closing

import pyarrow as pa
import pytest

from producers.files import FileLoader
from queue_tables import Catalog, FencedError, InvalidRecordError
from tests.producers.files.reading import parquet_bytes, stored

DAYS = {"id": int, "day": str}


@pytest.fixture(params=[None, "id"], ids=["append", "keyed"])
def table(request, catalog):
    return catalog.create_table("t", {"id": int}, primary_key=request.param or ())


def ids(catalog):
    return sorted(stored(catalog))


def test_a_rollback_takes_the_markers_back_with_the_rows(catalog, table, loader, inbox, save):
    start = loader.load(save("a.csv", "id\n1\n")).snapshot
    save("a.csv", "id\n1\n2\n")
    save("b.csv", "id\n3\n")
    loader.load(inbox / "*")
    table.rollback(start)

    assert [loader.load(inbox / "*").rows for _ in range(2)] == [2, 0]
    assert ids(catalog) == [1, 2, 3]


@pytest.mark.parametrize("removal", ["rollback", "overwrite"])
def test_rows_that_a_rollback_brings_back_are_not_stored_again(table, loader, save, removal):
    start = table.write({"id": 0})
    loaded = loader.load(path := save("a.csv", "id\n1\n")).snapshot
    table.rollback(start) if removal == "rollback" else table.write({"id": 9}, overwrite=True)

    table.rollback(loaded)

    assert loader.load(path).rows == 0


def test_a_file_whose_rows_were_overwritten_is_stored_again_once(
    catalog, table, loader, notices, inbox, save
):
    loader.load(path := save("a.csv", "id\n1\n"))
    loader.load(save("b.csv", "id\n2\n"), overwrite=True)

    assert loader.load(inbox / "*").files == (path,)
    assert "stored again" in notices[0]
    for name in ("c.csv", "d.csv"):
        loader.load(path := path.rename(inbox / name))
    assert ids(catalog) == [1, 2]


def test_an_overwrite_by_a_log_also_releases_what_it_held_before_its_rotation(
    catalog, table, loader, inbox, save
):
    loader.load(save("app.csv", "id\n1\n"))
    (inbox / "app.csv").rename(inbox / "app.csv.1")
    loader.load(save("app.csv", "id\n2\n"), overwrite=True)

    loader.load(inbox / "*")

    assert ids(catalog) == [1, 2]


@pytest.mark.parametrize("removal", ["rollback", "overwrite"])
def test_a_replayed_pipe_stores_the_rows_that_were_removed(catalog, table, loader, removal):
    start = table.write({"id": 0})
    loader.load(io.BytesIO(b"id\n1\n"), producer_id="export")
    table.rollback(start) if removal == "rollback" else table.write({"id": 0}, overwrite=True)

    loader.load(io.BytesIO(b"id\n1\n2\n"), producer_id="export")

    assert ids(catalog) == [0, 1, 2]


@pytest.mark.parametrize("key", [(), ("id", "day")], ids=["append", "keyed"])
@pytest.mark.parametrize("removal", ["drop", "overwrite"])
def test_only_the_rows_of_a_removed_partition_are_stored_again(catalog, loader, inbox, save, key, removal):
    table = catalog.create_table("t", DAYS, partition_by="day", primary_key=key)
    save("both.csv", "id,day\n1,mon\n2,tue\n3,mon\n")
    save(
        "both.parquet",
        parquet_bytes(pa.table({"day": pa.array(["tue", "mon"]).dictionary_encode(), "id": [4, 5]})),
    )
    save("mon.csv", "id,day\n6,mon\n")
    untouched = save("tue.csv", "id,day\n7,tue\n")
    loader.load(inbox / "*")
    if removal == "drop":
        table.drop_partition({"day": "mon"})
    else:
        table.write({"id": 0, "day": "mon"}, overwrite=True, partition={"day": "mon"})

    result = loader.load(inbox / "*")

    assert (result.rows, result.skipped_files, loader.load(inbox / "*").rows) == (4, (untouched,), 0)
    assert ids(catalog) == list(range(removal == "drop", 8))


def test_a_watcher_brings_no_overwritten_rows_back_but_a_load_does(catalog, table, loader, inbox, save):
    loader.load(save("a.csv", "id\n1\n"))
    table.write({"id": 0}, overwrite=True)
    path = save("a.csv", "id\n1\n2\n")

    with closing(loader.watch(inbox, settle=0)) as results:
        next(results)

    assert ids(catalog) == [0, 2]
    assert (loader.load(path).rows, ids(catalog)) == (1, [0, 1, 2])


def test_a_rollback_during_a_load_is_noticed(catalog, table, loader, inbox, save):
    start = table.write({"id": 0})
    loader.load(save("a.csv", "id\n1\n"))
    path = save("a.csv", "id\n1\n2\n").rename(inbox / "b.csv")

    with pytest.raises(FencedError):
        FileLoader(catalog, "t", on_progress=lambda *_: table.rollback(start)).load(path)
    loader.load(path)

    assert ids(catalog) == [0, 1, 2]


def test_a_rollback_repeats_no_dead_letter_and_keeps_an_inferred_column_guarded(catalog, loader, save):
    start = catalog.create_table("t", {"id": int}).write({"id": 0})
    lenient, path = (
        FileLoader(catalog, "t", add_columns=True, dead_letter="bad"),
        save("a.csv", "id,zip\n1,7\nx,8\n"),
    )
    lenient.load(path).table.rollback(start)

    with pytest.raises(InvalidRecordError, match="would be changed"):
        loader.load(save("b.csv", "id,zip\n2,007\n"))
    lenient.load(path)

    assert (ids(catalog), stored(catalog, "_text", "bad")) == ([0, 1], ["x,8"])


def test_a_table_restored_from_a_backup_takes_the_files_that_the_backup_lacks(tmp_path, inbox, save):
    warehouse, backup = tmp_path / "live", tmp_path / "backup"
    loader = FileLoader(Catalog(warehouse), "t")
    loader.load(save("a.csv", "id\n1\n"))
    shutil.copytree(warehouse, backup)
    loader.load(save("b.csv", "id\n2\n"))
    shutil.rmtree(warehouse)
    backup.rename(warehouse)

    loader.load(inbox / "*")

    assert ids(Catalog(warehouse)) == [1, 2]
