import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from producers.files import FileLoader, ReadOptions
from queue_tables import Catalog, InvalidArgumentError
from tests.producers.files.reading import stored
from tests.queue_cli.running import wait_until

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def errors():
    return []


@pytest.fixture
def results(catalog, inbox, errors):
    with closing(FileLoader(catalog, "t").watch(inbox, settle=0, on_error=errors.append)) as watching:
        yield watching


def test_files_with_temporary_names_wait_for_their_final_ones(catalog, inbox, save, results):
    for name in (".hidden.csv", "_SUCCESS", "b.csv.part", "folder/c.csv"):
        save(name, "id\n2\n")
    save("empty.csv", "")
    first = save("a.csv", "id\n1\n")

    assert next(results).files == (first,)
    second = (inbox / "b.csv.part").rename(inbox / "b.csv")
    assert next(results).files == (second,)
    assert stored(catalog) == [1, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_file_waits_while_its_writer_has_it_open(catalog, inbox, save, results):
    with open(inbox / "a.csv", "wb", buffering=0) as slow:
        slow.write(b"id\n2")
        save("b.csv", "id\n1\n")
        next(results)
        slow.write(b"2\n")
    next(results)

    assert stored(catalog) == [1, 22]


def test_a_file_waits_until_it_has_rested_and_stop_ends_the_wait(catalog, inbox, save):
    save("a.csv", "id\n1\n")
    stop = threading.Event()
    threading.Timer(0.05, stop.set).start()

    assert list(FileLoader(catalog, "t").watch(inbox, settle=3600, should_stop=stop.is_set)) == []


def test_a_bad_file_is_reported_once_and_taken_when_it_is_mended(catalog, save, results, errors):
    catalog.create_table("t", {"id": int})
    save("a.csv", "id\n3\nx\n")
    for number in (1, 2):
        save(f"b{number}.csv", f"id\n{number}\n")
        next(results)

    save("a.csv", "id\n3\n44\n")
    next(results)

    assert stored(catalog) == [1, 2, 3, 44]
    assert ["a.csv" in error.__notes__[0] for error in errors] == [True]


def test_a_file_that_grows_and_is_rotated_gives_each_row_once(catalog, inbox, save, results):
    for text in ("id\n1\n", "id\n1\n2\n"):
        save("app.csv", text)
        next(results)

    save("app.csv", "id\n1\n2\n3\n").rename(inbox / "app-1.csv")
    save("app.csv", "id\n4\n")

    assert [next(results).rows, next(results).rows] == [1, 1]
    assert sorted(stored(catalog)) == [1, 2, 3, 4]


def test_two_watchers_of_a_folder_store_each_row_once(catalog, inbox, save, errors):
    table, stop = catalog.create_table("t", {"id": int}), threading.Event()
    for number in range(8):
        save(f"{number}.csv", f"id\n{number}\nx{number}\n")

    def watch():
        loader = FileLoader(catalog, "t", dead_letter="bad")
        return list(loader.watch(inbox, settle=0, should_stop=stop.is_set, on_error=errors.append))

    with ThreadPoolExecutor(2) as pool:
        watchers = [pool.submit(watch) for _ in range(2)]
        try:
            wait_until(lambda: len(table.read()) >= 8 or any(one.done() for one in watchers))
        finally:
            stop.set()

    assert (sum(len(one.result()) for one in watchers), errors) == (8, [])
    assert sorted(stored(catalog)) == list(range(8))
    assert sorted(stored(catalog, "_text", "bad")) == [f"x{number}" for number in range(8)]


def test_neither_a_note_nor_a_bare_header_creates_the_table(catalog, save, results, errors):
    save("README.txt", "Drop files here, please\nThanks, Ann\n")
    save("a.csv", "id,day\n")
    save("a.csv.md5", "d41d8cd9  a.csv\n")
    save("about.txt", "Drop files here\nThey are loaded at night\n")
    data = save("b.txt", "id\n1\n")

    assert (next(results).files, stored(catalog)) == ((data,), [1])
    assert ["no rows" in str(errors[0]), "--format csv" in str(errors[1]), len(errors)] == [True, True, 2]


def test_a_value_that_an_inferred_type_would_change_is_refused_also_after_a_restart(
    catalog, loader, notices, save, results, errors
):
    loader.load(first := save("a.csv", "zip\n10001\n"))
    first.unlink()
    refused = save("b.csv", "zip\n00501\n")
    save("c.csv", "zip\n10002\n")

    next(results)

    assert stored(catalog, "zip") == [10001, 10002]
    assert "'00501', which would be changed" in str(errors[0])
    lenient = FileLoader(catalog, "t", read_options=ReadOptions(as_numbers=True), on_notice=notices.append)
    assert (lenient.load(refused).rows, "leading zeros" in notices[0]) == (1, True)


def test_a_declared_integer_column_takes_padded_numbers(catalog, save, results):
    catalog.create_table("t", {"id": int})
    save("a.csv", "id\n007\n")

    assert (next(results).rows, stored(catalog)) == (1, [7])


def test_a_file_whose_columns_cannot_be_added_does_not_end_the_watch(catalog, inbox, save, errors):
    catalog.create_table("t", {"id": int})
    save("a.csv", "id,Note,note\n1,a,b\n")
    save("b.csv", "id\n2\n")

    loader = FileLoader(catalog, "t", add_columns=True)
    with closing(loader.watch(inbox, settle=0, on_error=errors.append)) as results:
        next(results)

    assert (stored(catalog), len(errors)) == ([2], 1)


@pytest.mark.parametrize("removal", ["rollback", "restore"])
def test_a_running_watcher_stores_the_files_that_the_table_has_lost(tmp_path, inbox, save, removal):
    warehouse, backup = tmp_path / "live", tmp_path / "backup"
    with closing(FileLoader(Catalog(warehouse), "t").watch(inbox, settle=0)) as results:
        save("a.csv", "id\n1\n")
        first = next(results)
        shutil.copytree(warehouse, backup)
        lost = save("b.csv", "id\n2\n")
        next(results)
        if removal == "rollback":
            first.table.rollback(first.snapshot)
        else:
            shutil.rmtree(warehouse)
            backup.rename(warehouse)
        new = save("c.csv", "id\n3\n")

        assert [next(results).files for _ in range(2)] == [(lost,), (new,)]

    assert stored(Catalog(warehouse)) == [1, 2, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_line_that_another_process_has_half_written_is_not_stored(catalog, loader, save):
    with open(path := save("a.csv", "id\n1"), "ab") as log:
        writer = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log)

    with writer:
        with pytest.raises(InvalidArgumentError, match="its last line has no end yet"):
            loader.load(path)
        writer.communicate(b"2")
    loader.load(path)

    assert stored(catalog) == [12]
