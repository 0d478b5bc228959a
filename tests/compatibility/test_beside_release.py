"""Release 0.1.0, from git, and today's code share a warehouse. Each reads what the other wrote, or refuses."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import pytest

from queue_tables import Catalog, NotFoundError, UnconsumedRowsError, UnsupportedFeatureError
from queue_tables.errors import AggregateError
from tests.compatibility import user
from tests.queue_gateway.kafka.sending import produce_with_envelopes

pytestmark = pytest.mark.xdist_group("release")

RELEASE = "36091d8"
ROOT = Path(__file__).parents[2]
COLUMNS = {"n": int, "v": int}
SUMS = {"merge-engine": "aggregation", "fields.v.aggregate-function": "sum"}
SHAPES = {
    "append": {"buckets": 2},
    "keyed": {"primary_key": "n", "buckets": 2},
    "lookup": {"primary_key": "n", "buckets": -1, "options": SUMS | {"changelog-producer": "lookup"}},
}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


class ReleasedUser:
    """A `User` in a process that has the released code."""

    def __init__(self, process):
        self._process = process

    def __getattr__(self, method):
        return partial(self._call, method)

    def _call(self, method, *arguments, **keywords):
        pickle.dump((method, arguments, keywords), self._process.stdin)
        self._process.stdin.flush()
        reply = pickle.load(self._process.stdout)
        if isinstance(reply, Exception):
            raise reply
        return reply


@pytest.fixture(scope="module")
def release_folder(tmp_path_factory):
    """The package is pure Python, so its files are its installation."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip(f"This needs a clone with commit {RELEASE}: {archive.stderr.decode()}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="module")
def released(release_folder):
    with subprocess.Popen(
        [sys.executable, "-P", user.__file__],
        env=os.environ | {"PYTHONPATH": str(release_folder)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        released = ReleasedUser(process)
        assert released.code_folder() == str(release_folder / "queue_tables")
        yield released


@pytest.fixture
def old(released, tmp_path):
    released.open(tmp_path)
    return released


@pytest.fixture
def new(tmp_path):
    new = user.User()
    new.open(tmp_path)
    yield new
    for name in Catalog(tmp_path).tables():
        new.call(name, "verify")


@pytest.fixture(params=["release first", "release second"])
def both(request, old, new):
    return (old, new) if request.param == "release first" else (new, old)


def rows(start, end):
    return [{"n": n, "v": 1} for n in range(start, end)]


def in_order(found):
    return sorted(found, key=lambda row: row["n"])


def read(reader, **arguments):
    return in_order(reader.call("t", "read", **arguments))


def consumed(reader):
    return in_order(value for _, value in reader.consume("t", "billing"))


def clean_up(cleaner):
    cleaner.call("t", "compact", full=True)
    cleaner.call("t", "expire_snapshots", retain=1)
    cleaner.call("t", "remove_orphans", older_than=0)
    cleaner.call("t", "maintain")


@every_shape
def test_both_write_and_maintain_at_once(both, shape):
    one, other = both
    one.create("t", COLUMNS, **shape)

    with ThreadPoolExecutor() as threads:
        writing = threads.submit(other.write_each, "t", rows(0, 15))
        one.write_each("t", rows(15, 30))
        writing.result()

    for reader in both:
        assert read(reader) == rows(0, 30)
        clean_up(reader)
        reader.call("t", "verify")


@every_shape
def test_a_consumer_id_goes_back_and_forth_while_the_other_cleans_up(both, shape):
    both[0].create("t", COLUMNS, **shape)

    for turn in range(4):
        reader, writer = both[turn % 2], both[1 - turn % 2]
        batch = rows(3 * turn, 3 * turn + 3)
        writer.write_each("t", batch)
        clean_up(writer)
        clean_up(reader)
        assert consumed(reader) == batch
        assert [row["rows_behind"] for row in writer.call("t", "consumers")] == [0]


def test_each_honours_moves_and_deletes_the_others_consumer_id(both):
    one, other = both
    one.create("t", COLUMNS)
    one.call("t", "reset_consumer", "billing", "earliest")
    one.write_each("t", rows(0, 2))

    with pytest.raises(UnconsumedRowsError):
        other.call("t", "write", rows(5, 6), overwrite=True)
    other.call("t", "reset_consumer", "billing", "latest")
    assert consumed(one) == []
    other.call("t", "delete_consumer", "billing")
    assert one.call("t", "consumers") == []


@every_shape
def test_a_producer_id_resumes_under_the_other(both, shape):
    both[0].create("t", COLUMNS, **shape)

    for turn in range(3):
        both[turn % 2].produce("t", "importer", rows(0, 4 * turn + 4))

    assert read(both[0]) == read(both[1]) == rows(0, 12)


@every_shape
def test_a_tag_outlasts_the_others_clean_up_and_serves_its_rollback(both, shape):
    one, other = both
    one.create("t", COLUMNS, **shape)
    one.write_each("t", rows(0, 3))
    one.call("t", "create_tag", "good", lifetime=timedelta(days=1))
    other.write_each("t", rows(2, 5))
    clean_up(other)

    assert read(other, tag="good") == rows(0, 3)
    other.call("t", "rollback", "good")
    other.call("t", "delete_tag", "good")
    clean_up(one)
    assert (one.call("t", "tags"), read(one)) == ([], rows(0, 3))


@pytest.mark.parametrize("shape", ["append", "keyed"])
def test_an_open_table_follows_the_others_changes_of_schema_and_buckets(both, shape):
    one, other = both
    one.create("t", {"n": int, "before": "INT"}, **SHAPES[shape])
    one.call("t", "write", {"n": 0, "before": 1})

    other.call("t", "rename_column", "before", "v")
    other.call("t", "widen_column", "v", "BIGINT")
    other.call("t", "rescale", 3)
    assert read(one) == rows(0, 1)
    one.write_each("t", rows(1, 6))

    assert read(one) == read(other) == rows(0, 6)


def test_both_see_the_same_watermark_and_past(both):
    one, other = both
    noon = datetime(2020, 1, 1, 12, tzinfo=UTC)
    one.create("t", {"n": int, "at": datetime}, event_time="at")
    one.call("t", "write", {"n": 0, "at": noon})
    other.call("t", "write", {"n": 1, "at": noon + timedelta(hours=1)})

    for reader in both:
        assert reader.call("t", "watermark") == noon + timedelta(hours=1)
        assert len(read(reader, watermark=noon)) == 1
        assert len(read(reader, timestamp=datetime.now(UTC))) == 2


def test_an_open_table_stores_nothing_in_the_namesake_that_the_other_created(both):
    one, other = both
    one.create("t", COLUMNS)
    one.write_each("t", rows(0, 2))
    other.drop("t")
    other.create("t", COLUMNS)

    with pytest.raises(NotFoundError):
        one.write_each("t", rows(2, 3))
    other.write_each("t", rows(3, 7))

    assert read(other) == rows(3, 7)


def test_a_sum_that_the_release_lets_overflow_is_an_error_until_it_is_widened(old, new):
    old.create("t", {"n": int, "v": "INT"}, primary_key="n", options=SUMS)
    old.write_each("t", [{"n": 0, "v": 2_000_000_000}] * 2)

    with pytest.raises(AggregateError, match="widen_column"):
        read(new)
    new.call("t", "widen_column", "v", "BIGINT")

    assert read(new) == read(old) == [{"n": 0, "v": 4_000_000_000}]


def test_the_release_refuses_a_decimal_product_by_name(old, new):
    options = SUMS | {"fields.v.aggregate-function": "product"}
    new.create("t", {"n": int, "v": "DECIMAL(38, 0)"}, primary_key="n", options=options)

    with pytest.raises(UnsupportedFeatureError, match="product is not supported for 'v'"):
        read(old)


@every_shape
def test_the_release_reads_and_merges_files_that_have_kafkas_envelopes(old, new, tmp_path, shape):
    old.create("t", COLUMNS, **shape)
    rows = [{"n": number, "v": number} for number in range(4)]
    produce_with_envelopes(Catalog(tmp_path), "t", rows)

    assert sorted(value["n"] for _, value in old.consume("t", "reader")) == [0, 1, 2, 3]
    old.call("t", "verify")
    old.call("t", "compact", full=True)
    for one in (old, new):
        assert sorted(one.call("t", "read"), key=lambda row: row["n"]) == rows


def test_the_release_merges_such_files_that_are_large_enough_to_copy_page_by_page(old, new, tmp_path):
    old.create("t", {"text": str})
    rows = [{"text": os.urandom(2**20).hex()} for _ in range(3)]
    old.call("t", "write", rows[0])
    produce_with_envelopes(Catalog(tmp_path), "t", rows[1:])

    old.call("t", "compact", full=True)

    assert old.call("t", "read") == new.call("t", "read") == rows
