"""We go by the buckets that Paimon's files were written for, and keep the changelogs that it keeps."""

import pytest
from msgspec.structs import replace

from consumers import Consumer
from queue_tables.core.commit.protocol import commit
from queue_tables.errors import UnsupportedFeatureError, VerificationError
from queue_tables.table import store_of
from tests.interop.observing import snapshot_ids

pytestmark = pytest.mark.xdist_group("java")

KEYS = range(12)


def rows(value, day="mon"):
    return [{"day": day, "id": key, "v": value} for key in KEYS]


def by_key(found):
    return sorted(found, key=lambda row: (row["day"], row["id"]))


def stored(table, day="mon"):
    return [table.get({"day": day, "id": key}) for key in KEYS]


async def consumed(table, consumer_id):
    async with Consumer(table, consumer_id=consumer_id, follow=False) as consumer:
        return by_key([record.value async for record in consumer])


@pytest.fixture
def table(catalog):
    columns = {"day": str, "id": int, "v": int}
    table = catalog.create_table("t", columns, primary_key=["day", "id"], partition_by="day", buckets=3)
    table.write(rows(0))
    table.write(rows(1))
    return table


@pytest.mark.parametrize("buckets", [2, 5])
async def test_after_paimon_changes_the_option_no_key_is_missed_or_stored_twice(
    java, catalog, table, buckets
):
    java.set_option(table.location, "bucket", str(buckets))
    table = catalog.table("t")
    table.write(rows(1, "tue"))
    table.compact(full=True)

    assert stored(table) + stored(table, "tue") == await consumed(table, None) == rows(1) + rows(1, "tue")
    with pytest.raises(UnsupportedFeatureError, match=rf"day=mon are in 3 buckets.*`rescale\({buckets}\)`"):
        table.write(rows(2))
    table.verify()

    table.rescale(buckets)
    table.write(rows(2))

    assert stored(table) == rows(2)
    assert by_key(java.read(table.location)) == rows(2) + rows(1, "tue")
    table.verify()


@pytest.mark.parametrize("consumer_id", [None, "c"])
async def test_a_partition_that_paimon_rescaled_is_looked_up_and_consumed_whole(
    current_java, catalog, table, consumer_id
):
    table.write(rows(1, "tue"))
    current_java.overwrite(table.location, rows(1), options={"bucket": "8"})

    assert await consumed(catalog.table("t"), consumer_id) == rows(1) + rows(1, "tue")
    assert stored(table) == rows(1)
    table.write(rows(2, "tue"))
    with pytest.raises(UnsupportedFeatureError, match="8 buckets"):
        table.write(rows(2))
    assert await consumed(catalog.table("t"), None) == rows(1) + rows(2, "tue")


def test_verify_finds_a_partition_with_two_numbers_of_buckets(table):
    """Release 0.1.0 left such partitions, by writing on after Paimon had changed `bucket`."""
    store = store_of(table)
    file = next(iter(store.latest_files()))

    def relabel(draft):
        draft.remove(file)
        draft.add(replace(file, total_buckets=64, level=1))

    commit(store, relabel)

    with pytest.raises(VerificationError, match="a key can have two rows"):
        table.verify()


LONG_LIVED = {"bucket": "1", "changelog.time-retained": "7 d", "changelog.num-retained.max": "1000"}
ONE_SNAPSHOT = {"snapshot.num-retained.min": "1", "snapshot.num-retained.max": "1"}


@pytest.mark.parametrize("producer", ["none", "input"])
def test_our_expiry_and_clean_up_spare_a_long_lived_changelog(java, catalog, foreign_location, producer):
    options = LONG_LIVED | ONE_SNAPSHOT | {"changelog-producer": producer}
    java.create_table(foreign_location, {"id": "INT", "v": "INT"}, primary_key=["id"], options=options)
    for value in range(3):
        java.write(foreign_location, [{"id": 1, "v": value}])
    java.compact(foreign_location)
    table = catalog.table("foreign")
    assert len(snapshot_ids(table)) == 1

    table.write({"id": 1, "v": 3})
    table.write({"id": 1, "v": 4})
    table.compact(full=True)
    table.expire_snapshots(retain=1)
    table.remove_orphans(0)

    assert [row["v"] for row in java.changes(foreign_location, from_snapshot=1)] == [0, 1, 2, 3, 4]
