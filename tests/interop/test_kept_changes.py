"""Kept changes beside Java Paimon's writers and clean-up."""

import pytest

from queue_tables import HistoryMismatchError, OffsetGoneError
from tests.queue_tables.harness import another_handle
from tests.queue_tables.keyed.helpers import WRITE_ONLY, accounts, upsert
from tests.queue_tables.keyed.keeping import BOUND, kept_files, records

pytestmark = pytest.mark.xdist_group("java")


@pytest.fixture
def table(catalog):
    """Its ID has lapsed, with five changes to read."""
    table = accounts(catalog, {**WRITE_ONLY, **BOUND})
    upsert(table, [1], 0)
    table.reset_consumer("slow", "latest")
    for v in range(1, 6):
        upsert(table, [1], v)
    assert table.expire_snapshots(retain=1) == 5
    return table


async def values_read(table):
    return [row["v"] for *_, row in await records(another_handle(table), "slow")]


async def test_javas_changes_are_kept_too_and_its_orphan_clean_up_spares_them(java, table):
    for v in (6, 7):
        java.write(table.location, [{"id": 1, "v": v}])
    upsert(table, [1], 8)
    assert table.expire_snapshots(retain=1) >= 3

    java.remove_orphans(table.location)

    table.verify()
    assert java.read(table.location) == [{"id": 1, "v": 8}]
    assert await values_read(table) == list(range(1, 9))


async def test_changes_that_javas_expiry_took_are_an_error_and_are_not_skipped(java, table):
    for v in (6, 7):
        upsert(table, [1], v)
    java.expire_snapshots(table.location)

    with pytest.raises(OffsetGoneError):
        await values_read(table)


async def test_javas_truncation_voids_them(java, table):
    java.truncate(table.location)
    upsert(table := another_handle(table), [2], 9)

    with pytest.raises(HistoryMismatchError):
        await values_read(table)
    assert table.offsets()["start_offset"][0].as_py() >= 6
    table.maintain()
    assert kept_files(table) == []
