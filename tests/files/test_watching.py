import sys
import threading
from contextlib import closing

import pytest

from producers.files import FileLoader
from tests.files.reading import stored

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
