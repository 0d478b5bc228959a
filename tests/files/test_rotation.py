import pytest

from producers.files import FileLoader, _receipts, _versions
from queue_tables import FencedError
from tests.files.reading import stored


@pytest.fixture(params=["with birth times", "without"])
def file_system(request, monkeypatch):
    if request.param == "without":
        monkeypatch.setattr(_versions, "_born_ns", lambda _: None)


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


def test_a_file_that_gets_its_old_name_back_goes_on_from_its_furthest_receipt(catalog, loader, inbox, save):
    loader.load(save("a.csv", "id\n1\n"))
    (inbox / "a.csv").rename(inbox / "b.csv")
    loader.load(save("b.csv", "id\n1\n2\n"))

    loader.load((inbox / "b.csv").rename(inbox / "a.csv"))

    assert stored(catalog) == [1, 2]


def test_a_new_file_that_is_given_a_deleted_ones_inode_is_stored_whole(
    catalog, loader, inbox, save, monkeypatch
):
    monkeypatch.setattr(_versions, "_born_ns", lambda _: 1)
    loader.load(save("a.csv", "id\n1\n"))
    (inbox / "a.csv").rename(inbox / "b.csv")
    monkeypatch.setattr(_versions, "_born_ns", lambda _: 2)

    loader.load(save("b.csv", "id\n1\n2\n"))

    assert stored(catalog) == [1, 1, 2]


def test_of_two_loads_of_one_file_under_two_names_only_one_stores_it(catalog, loader, inbox, save):
    catalog.create_table("t", {"id": int})
    (other := inbox / "b.csv").hardlink_to(path := save("a.csv", "id\n1\n"))

    with pytest.raises(FencedError):
        FileLoader(catalog, "t", on_progress=lambda *_: loader.load(other)).load(path)

    assert stored(catalog) == [1]


def test_receipts_that_count_only_good_rows_are_honoured(catalog, save, monkeypatch):
    catalog.create_table("t", {"id": int})
    loader, marker = FileLoader(catalog, "t", dead_letter="bad"), _receipts.Receipt.marker
    keys = "version", "rows", "last", "inode", "size", "modified_ns", "changed_ns", "sha256"
    with monkeypatch.context() as older:
        older.setattr(
            _receipts.Receipt, "marker", lambda receipt: {key: marker(receipt)[key] for key in keys}
        )
        loader.load(save("a.csv", "id\nx\n5\n5\n"))

    loader.load(save("a.csv", "id\nx\n5\n5\ny\n5\n"))
    loader.load(save("a.csv", "id\nx\n5\n5\ny\n5\n6\n"))

    assert (stored(catalog), stored(catalog, "_text", "bad")) == ([5, 5, 5, 6], ["x", "y"])


def test_a_skipped_file_is_not_said_to_be_in_the_table(loader, notices, save):
    loader.load(path := save("a.csv", "id\n1\n"))
    loader.load(save("b.csv", "id\n2\n"), overwrite=True)

    loader.load(path)

    assert "was loaded before" in notices[0]
