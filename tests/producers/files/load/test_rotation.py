import bz2
import gzip
import os
import shutil

import pytest

from producers.files import FileLoader
from producers.files._load import input_state, versions
from queue_tables import FencedError
from tests.producers.files.reading import stored


@pytest.fixture(params=["with birth times", "without"])
def file_system(request, monkeypatch):
    if request.param == "without":
        monkeypatch.setattr(versions, "birth_time_ns", lambda _: None)


@pytest.mark.usefixtures("file_system")
@pytest.mark.parametrize("order", [("app.csv", "app-1.csv"), ("app-1.csv", "app.csv"), ("*",)])
@pytest.mark.parametrize("has_grown", [False, True])
def test_a_rotated_file_is_stored_once_whichever_comes_first(catalog, loader, inbox, save, order, has_grown):
    loader.load(path := save("app.csv", "id\n1\n"))
    (save("app.csv", "id\n1\n2\n") if has_grown else path).rename(inbox / "app-1.csv")
    save("app.csv", "id\n3\n")

    for name in (*order, "*"):
        loader.load(inbox / name)

    assert sorted(stored(catalog)) == ([1, 2, 3] if has_grown else [1, 3])


def test_a_file_that_gets_its_old_name_back_goes_on_from_its_furthest_marker(catalog, loader, inbox, save):
    loader.load(save("a.csv", "id\n1\n"))
    (inbox / "a.csv").rename(inbox / "b.csv")
    loader.load(save("b.csv", "id\n1\n2\n"))

    loader.load((inbox / "b.csv").rename(inbox / "a.csv"))

    assert stored(catalog) == [1, 2]


def test_a_new_file_that_is_given_a_deleted_ones_inode_is_stored_whole(
    catalog, loader, inbox, save, monkeypatch
):
    monkeypatch.setattr(versions, "birth_time_ns", lambda _: 1)
    loader.load(save("a.csv", "id\n1\n"))
    (inbox / "a.csv").rename(inbox / "b.csv")
    monkeypatch.setattr(versions, "birth_time_ns", lambda _: 2)

    loader.load(save("b.csv", "id\n1\n2\n"))

    assert stored(catalog) == [1, 1, 2]


def test_of_two_loads_of_one_file_under_two_names_only_one_stores_it(catalog, loader, inbox, save):
    catalog.create_table("t", {"id": int})
    (other := inbox / "b.csv").hardlink_to(path := save("a.csv", "id\n1\n"))

    with pytest.raises(FencedError):
        FileLoader(catalog, "t", on_progress=lambda *_: loader.load(other)).load(path)

    assert stored(catalog) == [1]


def test_markers_that_count_only_good_rows_are_honoured(catalog, save, monkeypatch):
    catalog.create_table("t", {"id": int})
    loader, marker = FileLoader(catalog, "t", dead_letter="bad"), input_state.InputState.marker
    keys = "version", "rows", "last", "inode", "size", "modified_ns", "changed_ns", "sha256"
    with monkeypatch.context() as older:
        older.setattr(
            input_state.InputState, "marker", lambda *given: {key: marker(*given)[key] for key in keys}
        )
        loader.load(save("a.csv", "id\nx\n5\n5\n"))

    loader.load(save("a.csv", "id\nx\n5\n5\ny\n5\n"))
    loader.load(save("a.csv", "id\nx\n5\n5\ny\n5\n6\n"))

    assert (stored(catalog), stored(catalog, "_text", "bad")) == ([5, 5, 5, 6], ["x", "y"])


def numbered(*ids):
    return "".join(f'{{"id": {one}}}\n' for one in ids).encode()


def packed(name, data):
    return {".gz": gzip.compress, ".bz2": bz2.compress}.get(os.path.splitext(name)[1], bytes)(data)


@pytest.mark.usefixtures("file_system")
@pytest.mark.parametrize(
    "name",
    ["app.log.1", "app.log.1.gz", "app.log-20250331.bz2", "app-2025-03-31T10:00.log.gz", "old/app.log.1"],
)
@pytest.mark.parametrize("order", ["copy first", "log first", "together"])
@pytest.mark.parametrize("ids", [(1, 2), (1, 2, 3)], ids=["as loaded", "grown"])
def test_a_log_that_is_copied_and_truncated_is_stored_once(catalog, loader, inbox, save, name, order, ids):
    loader.load(log := save("app.log", numbered(1, 2)))
    copy = save(name, packed(name, numbered(*ids)))
    save("app.log", numbered(9))

    for source in {"copy first": (copy, log), "log first": (log, copy), "together": ()}[order]:
        loader.load(source)
    loader.load(inbox / "**/*")

    assert loader.load(inbox / "**/*").snapshot is None
    assert sorted(stored(catalog)) == [*ids, 9]


@pytest.mark.parametrize("dead_letter", [None, "bad"])
@pytest.mark.parametrize("copies", [False, True], ids=["create", "copytruncate"])
def test_every_step_of_rotations_with_delayed_compression_stores_each_row_once(
    catalog, inbox, save, copies, dead_letter
):
    loader, log = FileLoader(catalog, "t", dead_letter=dead_letter), inbox / "app.log"
    for day in range(4):
        save("app.log", numbered(2 * day) + b"broken\n" * bool(dead_letter))
        loader.load(inbox / "*")
        with log.open("ab") as file:
            file.write(numbered(2 * day + 1))
        for number in range(day, 1, -1):
            (inbox / f"app.log.{number}.gz").rename(inbox / f"app.log.{number + 1}.gz")
        if day:
            save("app.log.1.gz", gzip.compress((inbox / "app.log.1").read_bytes()))
            loader.load(inbox / "*")
            (inbox / "app.log.1").unlink()
            (inbox / "app.log.1.gz").rename(inbox / "app.log.2.gz")
        (shutil.copy if copies else os.rename)(log, inbox / "app.log.1")
        loader.load(inbox / "*")

    assert sorted(stored(catalog)) == list(range(8))
    assert not dead_letter or len(stored(catalog, "_line", "bad")) == 4


@pytest.mark.usefixtures("file_system")
@pytest.mark.parametrize("dead_letter", [None, "bad"])
@pytest.mark.parametrize("order", [("app.log", "app.log.1"), ("app.log.1", "app.log"), ("*",)])
def test_a_copy_of_a_log_that_goes_on_growing_adds_nothing(catalog, inbox, save, order, dead_letter):
    loader = FileLoader(catalog, "t", dead_letter=dead_letter)
    shutil.copy(save("app.log", numbered(1)), inbox / "app.log.1")
    save("app.log", numbered(1, 2))

    for name in order:
        loader.load(inbox / name)
    save("app.log", numbered(3))
    loader.load(inbox / "*")

    assert sorted(stored(catalog)) == [1, 2, 3]


@pytest.mark.parametrize(
    ("first", "second"), [("a.csv", "a.csv.gz"), ("a.csv.gz", "a.csv"), ("a.1", "a.2.gz")]
)
def test_a_file_that_is_compressed_or_unpacked_is_the_same_one(loader, notices, save, first, second):
    loader.load(path := save(first, packed(first, numbered(1))))
    converted = save(second, packed(second, numbered(1)))
    path.unlink()

    assert loader.load(converted).rows == 0
    assert f"loaded before as {path}" in notices[-1]


def test_a_file_that_is_moved_to_another_disk_is_the_same_one(loader, save):
    loader.load(path := save("a.csv", "id\n1\n"))
    moved = shutil.copy2(path, save("archive/a.csv", ""))
    path.unlink()

    assert loader.load(moved).rows == 0


@pytest.mark.parametrize("is_first_deleted", [False, True])
@pytest.mark.parametrize(
    "names",
    [
        ("2025-03-30.csv", "2025-03-31.csv"),
        ("part-1.csv.gz", "part-2.csv.gz"),
        ("app.log.1", "app.log.2"),
        ("mon/a.csv", "tue/a.csv"),
        ("day=mon/a.csv", "day=tue/a.csv.1"),
    ],
)
def test_equal_files_that_are_no_rotation_are_both_stored(catalog, loader, save, names, is_first_deleted):
    for time, name in enumerate(names, 1):
        os.utime(path := save(name, packed(name, numbered(1))), (time, time))
        loader.load(path)
        if is_first_deleted:
            path.unlink()

    assert stored(catalog) == [1, 1]


def test_an_older_log_that_starts_like_the_current_one_is_stored_whole(catalog, loader, save):
    os.utime(older := save("app.log.1", numbered(0, 1)), (1, 1))
    loader.load(save("app.log", numbered(0)))

    loader.load(older)

    assert stored(catalog) == [0, 0, 1]


def test_a_file_that_is_rewritten_with_earlier_content_is_stored_again(catalog, loader, save):
    for one in (1, 22, 1):
        loader.load(save("state.json", numbered(one)))

    assert stored(catalog) == [1, 22, 1]


def test_of_two_loads_of_a_file_and_its_compressed_copy_only_one_stores_it(catalog, loader, save):
    catalog.create_table("t", {"id": int})
    path, copy = save("a.json", numbered(1)), save("a.json.gz", gzip.compress(numbered(1)))

    with pytest.raises(FencedError):
        FileLoader(catalog, "t", on_progress=lambda *_: loader.load(copy)).load(path)

    assert stored(catalog) == [1]


def date_back(*paths):
    """Give the files the times of successive days, as one tick of the clock may pass for a whole test."""
    for day, path in enumerate(paths, 1):
        os.utime(path, (day * 86_400.5 + 0.25,) * 2)


@pytest.mark.usefixtures("file_system")
@pytest.mark.parametrize("name", ["app.log.1", "app.log.1.gz", "app.log.2.gz"])
@pytest.mark.parametrize("was_loaded", [False, True])
def test_lines_between_the_copy_and_the_truncation_do_not_repeat_the_copy(
    catalog, loader, inbox, save, name, was_loaded
):
    log = save("app.log", numbered(1))
    if was_loaded:
        loader.load(log)
    copy = save("app.log.1", numbered(1, 2))
    loader.load(save("app.log", numbered(1, 2, 3)))
    save("app.log", numbered(4))
    copy.unlink()
    save(name, packed(name, numbered(1, 2)))

    loader.load(inbox / "*")

    assert loader.load(inbox / "*").snapshot is None
    assert stored(catalog) == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["app.log.1", "app.log-20250331.gz", "app.1.log"])
@pytest.mark.parametrize("order", ["rotated first", "log first", "together"])
@pytest.mark.parametrize("ids", [(0,), (0, 1)], ids=["equal", "longer"])
def test_a_new_log_that_starts_with_all_of_the_rotated_one_is_stored_whole(
    catalog, loader, inbox, save, name, order, ids
):
    date_back(log := save("app.log", numbered(0)))
    loader.load(log)
    old = log.rename(inbox / name)
    save("app.log", numbered(*ids))
    if name.endswith(".gz"):
        old.unlink()
        date_back(save(name, packed(name, numbered(0))))

    for source in {"rotated first": (old, log), "log first": (log, old), "together": ()}[order]:
        loader.load(source)
    loader.load(inbox / "*")

    assert loader.load(inbox / "*").snapshot is None
    assert stored(catalog) == [0, *ids]


def test_of_two_rotated_logs_that_start_alike_only_the_older_has_the_marker(catalog, loader, inbox, save):
    date_back(log := save("app.log", numbered(0)))
    loader.load(log)
    date_back(save("app.log.2", numbered(0)), save("app.log.1", numbered(0, 1)))
    save("app.log", numbered(2))

    loader.load(inbox / "*")

    assert sorted(stored(catalog)) == [0, 0, 1, 2]


@pytest.mark.parametrize("order", [("app.log", "app.log.1"), ("app.log.1", "app.log"), ("*",)])
def test_a_truncated_log_that_starts_as_before_is_told_by_its_copy(catalog, loader, inbox, save, order):
    date_back(log := save("app.log", numbered(0)))
    loader.load(log)
    save("app.log.1", numbered(0, 1))
    save("app.log", numbered(0, 2))

    for name in (*order, "*"):
        loader.load(inbox / name)

    assert sorted(stored(catalog)) == [0, 0, 1, 2]


@pytest.mark.parametrize("backup", [None, "a.json~", "a.json.bak"])
def test_a_file_that_is_replaced_by_a_longer_version_goes_on(catalog, loader, inbox, save, backup):
    loader.load(path := save("a.json", numbered(1)))
    longer = save("new", numbered(1, 2))
    if backup:
        path.rename(inbox / backup)

    loader.load(longer.rename(path))

    assert stored(catalog) == [1, 2]


def test_a_compressed_log_keeps_its_marker_when_an_equal_one_takes_its_number(catalog, loader, inbox, save):
    date_back(first := save("app.log.1", numbered(0)))
    loader.load(first)
    first.rename(inbox / ".first")  # which keeps its inode from being used again
    date_back(save("app.log.2.gz", gzip.compress(numbered(0))), save("app.log.1", numbered(0)))

    loader.load(inbox / "*")

    assert stored(catalog) == [0, 0]
