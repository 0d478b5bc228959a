"""A commit to a table with dynamic buckets writes an index in proportion to its new keys."""

from pathlib import Path

import pytest

from producers import Producer
from queue_tables.keyed.hash_index import MAX_UNFILLED_BUCKETS, SMALL_INDEX_KEYS
from queue_tables.table import store_of
from tests.queue_tables.harness import another_handle, stored
from tests.queue_tables.keyed.helpers import WRITE_ONLY, accounts, upsert, upsert_as_a_stream, values

KEYS = 3 * SMALL_INDEX_KEYS
ONE_BUCKET = {"dynamic-bucket.max-buckets": 1}


def large(catalog, options=None):
    table = accounts(catalog, WRITE_ONLY | (options or {}), buckets=-1)
    upsert(table, range(KEYS), 0)
    return table


def index_bytes(table):
    return sum(path.stat().st_size for path in stored(table, "index/*"))


def parts(table):
    """The bucket and number of each live index file."""
    store = store_of(table)
    return sorted(
        (file.bucket_id.bucket, file.part) for file in store.manifests.index_files(store.latest()[0])
    )


def check_new_keys(table, keys):
    fresh = another_handle(table)
    assert [row["v"] for row in fresh.get_many([{"id": key} for key in keys])] == [1] * len(keys)
    upsert(fresh, [0, *keys], 2)
    assert sum(v == 2 for v in values(fresh).values()) == 1 + len(keys)
    fresh.verify()


def test_a_few_new_keys_go_to_a_bucket_with_a_small_index(catalog):
    table = large(catalog)
    before = index_bytes(table)

    for key in range(1, 21):
        upsert(table, [-key], 1)

    assert index_bytes(table) - before < 1000
    assert parts(table) == [(0, 0), (1, 0)]
    check_new_keys(table, range(-20, 0))


def test_many_new_keys_fill_the_first_bucket(catalog):
    table = large(catalog)
    upsert(table, [-1], 1)

    upsert(table, range(KEYS, 2 * KEYS), 1)

    table.compact(full=True)
    assert table.files().sort_by("bucket")["rows"].to_pylist()[1:] == [1]


def test_only_a_few_buckets_are_begun_early(catalog):
    table = large(catalog)
    for step in range(1, 7):
        upsert(table, [-step], 1)
        for start in range(0, SMALL_INDEX_KEYS + 2048, 1024):
            first = step * 10 * KEYS + start
            upsert_as_a_stream(table, range(first, first + 1000), 1)

    assert {bucket for bucket, _ in parts(table)} == set(range(MAX_UNFILLED_BUCKETS))
    check_new_keys(table, range(-6, 0))


def test_a_large_index_gains_few_and_small_parts(catalog):
    table = large(catalog, ONE_BUCKET)
    before, most_parts = index_bytes(table), 0

    for start in range(0, 12_000, 300):
        upsert_as_a_stream(table, range(-start - 300, -start), 1)
        most_parts = max(most_parts, len(parts(table)))

    assert 2 < most_parts <= 5
    assert index_bytes(table) - before < 10 * 4 * 12_000
    table.expire_snapshots(retain=1)
    assert table.remove_orphans(older_than=0) == 0
    assert len(stored(table, "index/*")) == len(parts(table)) > 1
    table.create_tag("split")
    check_new_keys(table, range(-12_000, 0, 7))


async def test_a_producer_copies_the_index_once_when_it_closes(catalog):
    table = large(catalog, ONE_BUCKET)
    before = index_bytes(table)

    async with Producer(table) as producer:
        for key in range(1, 21):
            await producer.send_and_wait({"id": -key, "v": 1})
        assert index_bytes(table) - before < 1000

    assert index_bytes(table) - before < before + 2000
    assert parts(table) == [(0, 0)]
    check_new_keys(table, range(-20, 0))


@pytest.mark.parametrize("how", ["write", "compact", "maintain"])
def test_the_index_that_a_killed_writer_left_is_joined(catalog, clock, how):
    table = large(catalog, ONE_BUCKET)
    upsert_as_a_stream(table, [-1], 1)
    table.maintain()
    assert parts(table) == [(0, 0), (0, 1)]

    clock.advance(minutes=2)
    upsert(table, [-2], 1) if how == "write" else getattr(table, how)()

    assert parts(table) == [(0, 0)]
    check_new_keys(table, [-1])


def test_a_write_that_loses_its_race_to_a_join_keeps_every_key(catalog, disk):
    table = large(catalog, ONE_BUCKET)
    upsert_as_a_stream(table, [-1], 1)
    other = another_handle(table)

    def join():
        store_of(other).snapshots.refresh()
        store_of(other).kind.join_indexes(0)
        other.expire_snapshots(retain=1)

    disk.once("before link", "snapshot-", join)
    upsert_as_a_stream(table, [-2], 1)

    check_new_keys(table, [-1, -2])


def test_format_version_1_never_has_a_split_index(catalog):
    table = accounts(catalog, ONE_BUCKET, buckets=-1)
    schema = Path(table.location, "schema/schema-0")
    schema.write_text(
        schema.read_text().replace('"queue.format-version": "2"', '"queue.format-version": "1"')
    )
    table = another_handle(table)
    upsert(table, range(KEYS), 0)

    upsert_as_a_stream(table, [-1], 1)

    assert parts(table) == [(0, 0)]
