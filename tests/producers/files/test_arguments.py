import gzip
import io

import pytest

from producers.files import FileLoader, ReadOptions, open_records
from queue_tables import InvalidArgumentError, StorageError


@pytest.mark.parametrize(
    "given",
    [
        {"delimiter": 9},
        {"encoding": b"utf-8"},
        {"timezone": 1},
        {"null": None},
        {"null": [0]},
        {"null": "\udcff"},
        {"decimal_comma": "no"},
        {"quoting": "no"},
        {"hive_partitioning": "no"},
    ],
    ids=ascii,
)
def test_a_read_option_of_the_wrong_kind_is_refused_by_name(given):
    with pytest.raises(InvalidArgumentError, match=next(iter(given))):
        ReadOptions(**given)


@pytest.mark.parametrize("given", [{"read_options": {}}, {"schema": {"id": int}}, {"on_notice": []}], ids=str)
def test_an_argument_of_the_wrong_kind_is_refused_by_name(catalog, save, given):
    with pytest.raises(InvalidArgumentError, match=next(iter(given))):
        FileLoader(catalog, "t", **given)
    with (
        pytest.raises(InvalidArgumentError, match=next(iter(given))),
        open_records(save("a.csv", "id\n1\n"), **given),
    ):
        pass


def test_what_is_no_path_or_readable_stream_is_refused(loader, inbox):
    (closed := io.BytesIO()).close()
    with (inbox / "out").open("wb") as write_only:
        for source in (
            5,
            ["a.csv"],
            b"a.csv",
            "a\0.csv",
            "*\ud800",
            io.StringIO("id\n1\n"),
            closed,
            write_only,
        ):
            with pytest.raises(InvalidArgumentError, match=r"Cannot load|cannot be a file's name"):
                loader.load(source)
            with pytest.raises(InvalidArgumentError), open_records(source):
                pass
    with pytest.raises(InvalidArgumentError, match="folder"):
        loader.watch(None)
    with pytest.raises(InvalidArgumentError, match="again"):
        loader.load(io.BytesIO(b"id\n1\n"), again="no")


def test_a_stream_needs_only_a_read_method(loader):
    class Body:
        read = io.BytesIO(b"id\n1\n").read

    assert loader.load(Body()).rows == 1


def test_a_stream_that_fails_gives_our_error(loader):
    with pytest.raises(StorageError, match="Reading the input failed"):
        loader.load(gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(b"id\n1\n")[:-9])))
