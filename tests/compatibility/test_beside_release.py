"""Release 0.1.0, from git, and today's code share its tables. Each reads what the other wrote, or refuses."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from queue_tables import (
    Catalog,
    InvalidArgumentError,
    NotFoundError,
    UnconsumedRowsError,
    UnsupportedFeatureError,
)
from queue_tables.errors import AggregateError
from tests.compatibility.gateway_scenario import kafka_client
from tests.queue_gateway.kafka.sending import produce_with_envelopes

pytestmark = pytest.mark.xdist_group("release")

COLUMNS = {"n": int, "v": int}
SUMS = {"merge-engine": "aggregation", "fields.v.aggregate-function": "sum"}
SHAPES = {
    "append": {"buckets": 2},
    "keyed": {"primary_key": "n", "buckets": 2},
    "lookup": {"primary_key": "n", "buckets": -1, "options": SUMS | {"changelog-producer": "lookup"}},
}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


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
def test_both_write_and_maintain_at_once(old, both, shape):
    one, other = both
    old.create("t", COLUMNS, **shape)

    with ThreadPoolExecutor() as threads:
        writing = threads.submit(other.write_each, "t", rows(0, 15))
        one.write_each("t", rows(15, 30))
        writing.result()

    for reader in both:
        assert read(reader) == rows(0, 30)
        clean_up(reader)
        reader.call("t", "verify")


@every_shape
def test_a_consumer_id_goes_back_and_forth_while_the_other_cleans_up(old, both, shape):
    old.create("t", COLUMNS, **shape)

    for turn in range(4):
        reader, writer = both[turn % 2], both[1 - turn % 2]
        batch = rows(3 * turn, 3 * turn + 3)
        writer.write_each("t", batch)
        clean_up(writer)
        clean_up(reader)
        assert consumed(reader) == batch
        assert [row["rows_behind"] for row in writer.call("t", "consumers")] == [0]


def test_each_honours_moves_and_deletes_the_others_consumer_id(old, both):
    one, other = both
    old.create("t", COLUMNS)
    one.call("t", "reset_consumer", "billing", "earliest")
    one.write_each("t", rows(0, 2))

    with pytest.raises(UnconsumedRowsError):
        other.call("t", "write", rows(5, 6), overwrite=True)
    other.call("t", "reset_consumer", "billing", "latest")
    assert consumed(one) == []
    other.call("t", "delete_consumer", "billing")
    assert one.call("t", "consumers") == []


@every_shape
def test_a_producer_id_resumes_under_the_other(old, both, shape):
    old.create("t", COLUMNS, **shape)

    for turn in range(3):
        both[turn % 2].produce("t", "importer", rows(0, 4 * turn + 4))

    assert read(both[0]) == read(both[1]) == rows(0, 12)


@every_shape
def test_a_tag_outlasts_the_others_clean_up_and_serves_its_rollback(old, both, shape):
    one, other = both
    old.create("t", COLUMNS, **shape)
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
def test_an_open_table_follows_the_others_changes_of_schema_and_buckets(old, both, shape):
    one, other = both
    old.create("t", {"n": int, "before": "INT"}, **SHAPES[shape])
    one.call("t", "write", {"n": 0, "before": 1})

    other.call("t", "rename_column", "before", "v")
    other.call("t", "widen_column", "v", "BIGINT")
    other.call("t", "rescale", 3)
    assert read(one) == rows(0, 1)
    one.write_each("t", rows(1, 6))

    assert read(one) == read(other) == rows(0, 6)


def test_both_see_the_same_watermark_and_past(old, both):
    one, other = both
    noon = datetime(2020, 1, 1, 12, tzinfo=UTC)
    old.create("t", {"n": int, "at": datetime}, event_time="at")
    one.call("t", "write", {"n": 0, "at": noon})
    other.call("t", "write", {"n": 1, "at": noon + timedelta(hours=1)})

    for reader in both:
        assert reader.call("t", "watermark") == noon + timedelta(hours=1)
        assert len(read(reader, watermark=noon)) == 1
        assert len(read(reader, timestamp=datetime.now(UTC))) == 2


def test_an_open_table_stores_nothing_in_the_namesake_that_the_other_created(old, both):
    one, other = both
    old.create("t", COLUMNS)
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
    old.create("t", COLUMNS, primary_key="n", options=SUMS)
    new.call("t", "add_column", "p", "DECIMAL(38, 0)", options={"fields.p.aggregate-function": "product"})

    with pytest.raises(UnsupportedFeatureError, match="product is not supported for 'p'"):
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


def test_the_release_leaves_a_kafka_groups_id_alone_and_goes_on_from_its_commit(old, tmp_path):
    old.create("t", COLUMNS)
    old.write_each("t", rows(0, 3))

    with kafka_client(Catalog(tmp_path)) as wire:
        assert wire.commit("t", 2, **wire.become_sole_member("billing", "t")) == 0
        assert [row["members"] for row in old.call("t", "consumers")] == [1]
        with pytest.raises(InvalidArgumentError, match="in use"):
            old.call("t", "reset_consumer", "billing", "earliest")

    assert consumed(old) == rows(2, 3)
