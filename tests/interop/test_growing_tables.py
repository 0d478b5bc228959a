"""Paimon takes its turn with a table that has forgotten partitions, or whose hash index we keep small."""

import pytest

from queue_tables import HistoryMismatchError
from queue_tables.format.index_manifest import SPLIT_INDEX_NOTICE
from queue_tables.keyed.hash_index import SMALL_INDEX_KEYS
from tests.queue_tables.harness import stored
from tests.queue_tables.helpers import records_of
from tests.queue_tables.keyed.helpers import WRITE_ONLY, accounts, upsert, upsert_as_a_stream, values
from tests.queue_tables.maintenance.forgetting import daily, forget, remembered, write
from tests.support.reference_process import PaimonError

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("java")]

KEYS = SMALL_INDEX_KEYS + 100


@pytest.fixture
def split(catalog):
    """A table whose writer was killed while the index of partition "a" was split."""
    options = WRITE_ONLY | {"dynamic-bucket.max-buckets": 1}
    table = catalog.create_table(
        "t",
        {"p": str, "id": int, "v": int},
        partition_by="p",
        primary_key=["p", "id"],
        buckets=-1,
        options=options,
    )
    table.write([{"p": "a", "id": key, "v": 0} for key in range(KEYS)])
    for key in (-1, -2):
        upsert_as_a_stream(table, [{"p": "a", "id": key, "v": 1}], None)
    return table


def test_java_finds_the_keys_in_buckets_that_we_began_early(java, catalog):
    table = accounts(catalog, WRITE_ONLY, buckets=-1)
    upsert(table, range(KEYS), 0)
    upsert_as_a_stream(table, [-1, -2], 1)
    assert table.offsets()["bucket"].to_pylist() == [0, 1]

    java.write(table.location, [{"id": key, "v": 2} for key in (-3, -1, 0)])
    upsert(table, [-3], 3)

    assert {key: v for key, v in values(table).items() if v} == {-3: 3, -2: 1, -1: 2, 0: 2}
    assert java.read(table.location, where={"id": -1}) == [{"id": -1, "v": 2}]
    table.verify()


def test_paimon_reads_a_table_whose_index_is_split(paimon_read, split):
    assert sorted(row["id"] for row in paimon_read(split)) == list(range(-2, KEYS))


def test_java_writes_to_a_split_index_only_once_it_is_joined(java, split):
    rows = [{"p": "a", "id": key, "v": 2} for key in (-3, -1, 0)]
    with pytest.raises(PaimonError, match=SPLIT_INDEX_NOTICE):
        java.write(split.location, rows)

    split.compact()
    java.write(split.location, rows)
    java.expire_snapshots(split.location)

    assert {key: v for key, v in values(split).items() if v} == {-3: 2, -2: 1, -1: 2, 0: 2}
    assert len(stored(split, "index/*")) == 1
    split.verify()


def test_javas_compaction_is_refused_by_a_split_index_and_its_truncation_clears_it(java, split):
    java.set_option(split.location, "write-only", "false")
    with pytest.raises(PaimonError, match=SPLIT_INDEX_NOTICE):
        java.compact(split.location)

    java.truncate(split.location)
    java.write(split.location, [{"p": "a", "id": -1, "v": 2}])
    split.write([{"p": "a", "id": -2, "v": 3}])

    assert values(split) == {-1: 2, -2: 3}
    split.verify()


def test_a_split_index_outlasts_javas_other_work(java, split):
    java.write(split.location, [{"p": "b", "id": -9, "v": 5}])
    assert java.remove_orphans(split.location) == []
    assert split.get({"p": "a", "id": -1})["v"] == 1
    java.expire_snapshots(split.location)

    with pytest.raises(
        PaimonError, match=f"{SPLIT_INDEX_NOTICE}|bucket id must be"
    ):  # it reorders the entries
        java.write(split.location, [{"p": "a", "id": -1, "v": 2}])
    split.write([{"p": "a", "id": key, "v": 3} for key in (-1, 0)])

    assert {key: v for key, v in values(split).items() if v} == {-9: 5, -2: 1, -1: 3, 0: 3}
    split.verify()


@pytest.mark.parametrize("kind", ["append", "keyed"])
async def test_java_writes_to_a_forgotten_partition_as_to_an_empty_one(java, catalog, kind):
    arguments = {"bucket_key": "n"} if kind == "append" else {"primary_key": ["day", "n"]}
    options = WRITE_ONLY if kind == "append" else {**WRITE_ONLY, "queue.change-retention-time": "0 ms"}
    table = catalog.create_table(
        "t", {"day": str, "n": int}, partition_by="day", **arguments, options=options
    )
    write(table, "mon", 0, 1)
    table.drop_partition({"day": "mon"})
    forget(table)
    assert remembered(table) == []
    table.reset_consumer("g", "latest")

    java.write(table.location, [{"day": "mon", "n": 2}])

    if kind == "append":  # it numbers the row 0
        with pytest.raises(HistoryMismatchError):
            await records_of(table, "g")
        table.reset_consumer("g", "earliest")
    [record] = await records_of(table, "g")
    assert (record.offset, record.value["n"]) == (0 if kind == "append" else 4, 2)
    table.verify()


async def test_forgotten_offsets_outlast_javas_commits_and_clean_up(java, catalog):
    table = daily(catalog, "keyed")
    write(table, "mon", 0, 1)
    table.drop_partition({"day": "mon"})
    forget(table)
    java.write(table.location, [{"day": "tue", "n": 0}])
    assert java.remove_orphans(table.location) == []
    table.expire_snapshots(retain=1)
    table.remove_orphans(older_than=0)

    snapshot = write(table, "mon", 2)

    assert [record.offset for record in await records_of(table, start=snapshot)] == [4]
    assert sorted(row["n"] for row in java.read(table.location)) == [0, 2]
