"""Kept changes under races, failures and damage."""

import errno
import shutil
from datetime import timedelta
from pathlib import Path

import pytest

from queue_tables import CorruptFileError, NotFoundError, OffsetGoneError, StorageError, VerificationError
from queue_tables.engine import TableReader, store_of
from queue_tables.errors import MissingFileError
from queue_tables.times import to_datetime
from tests.queue_tables.harness import another_handle, flip, snapshot_ids, stored
from tests.queue_tables.keyed.helpers import WRITE_ONLY, accounts, upsert
from tests.queue_tables.keyed.keeping import BOUND, NO_RETENTION, earliest, kept_files, records

INDEX = "/index/"
ALL = list(range(8))


@pytest.fixture
def table(catalog):
    table = accounts(catalog, {**WRITE_ONLY, **BOUND, "changelog-producer": "input"})
    for v in ALL:
        upsert(table, [1], v)
    return table


async def values_read(table, consumer_id=None):
    given = await records(another_handle(table), consumer_id, offset=None if consumer_id else 0)
    return [row["v"] for *_, row in given]


def changelog_of(table, snapshot_id):
    return sorted(stored(table, "bucket-0/changelog-*"), key=lambda path: path.stat().st_mtime_ns)[
        snapshot_id - 1
    ]


@pytest.mark.parametrize("moment", ["before link", "after link"])
async def test_an_expiry_that_is_cut_short_loses_nothing_and_its_leftovers_are_swept(table, disk, moment):
    def die():
        raise KeyboardInterrupt

    disk.once(moment, INDEX, die)
    with pytest.raises(KeyboardInterrupt):
        table.expire_snapshots(retain=1)
    assert (len(snapshot_ids(table)), await values_read(table)) == (8, ALL)

    other = another_handle(table)
    other.expire_snapshots(retain=1)
    other.remove_orphans(timedelta(0))
    assert (len(kept_files(table)), await values_read(table)) == (1, ALL)


@pytest.mark.parametrize(
    "rival",
    [
        lambda other: other.expire_snapshots(retain=4),
        lambda other: other.expire_snapshots(retain=1),
        lambda other: other.remove_orphans(timedelta(0)),
    ],
    ids=["shorter expiry", "longer expiry", "sweep"],
)
@pytest.mark.parametrize(("moment", "text"), [("before link", INDEX), ("before read", "/changelog-")])
async def test_clean_up_that_overtakes_an_expiry_leaves_each_record_once(table, disk, rival, moment, text):
    disk.once(moment, text, lambda: rival(another_handle(table)))
    table.expire_snapshots(retain=2)

    table.verify()
    assert (snapshot_ids(table)[0] >= 7, await values_read(table)) == (True, ALL)


async def test_an_id_that_moves_back_while_they_are_being_dropped_keeps_them(table, disk, clock):
    table.expire_snapshots(retain=1)
    other = another_handle(table)
    clock.advance(days=2)
    disk.once("before link", INDEX, lambda: other.reset_consumer("back", to_datetime(1000)))
    table.expire_snapshots(retain=1)

    assert await values_read(table, "back") == ALL


async def test_a_read_goes_on_when_its_kept_file_is_joined_with_others(table, disk):
    def join():
        other = another_handle(table)
        for retain in range(6, 0, -1):
            other.expire_snapshots(retain=retain)

    table.expire_snapshots(retain=7)
    (first,) = kept_files(table)
    disk.once("before read", first.name, join)

    assert [row["v"] for *_, row in await records(table, offset=0)] == ALL
    assert not first.exists()


async def test_a_damaged_kept_file_is_named_and_does_not_stop_expiry(table):
    table.expire_snapshots(retain=7)
    (first,) = kept_files(table)
    flip(first, 20)
    for retain in range(6, 0, -1):
        assert table.expire_snapshots(retain=retain) == 1

    with pytest.raises(VerificationError, match=first.name):
        table.verify()
    with pytest.raises(CorruptFileError, match=first.name):
        await values_read(table)
    assert [row["v"] for *_, row in await records(table, offset=1)] == ALL[1:]


async def test_a_missing_kept_file_is_named(table):
    table.expire_snapshots(retain=1)
    (only,) = kept_files(table)
    only.unlink()

    with pytest.raises(VerificationError, match=only.name):
        table.verify()
    with pytest.raises(MissingFileError, match=only.name):
        await values_read(table)


async def test_an_id_whose_kept_changes_were_deleted_by_hand_gets_an_error_and_verify_names_it(table):
    table.reset_consumer("slow", 1)
    table.expire_snapshots(retain=1)
    shutil.rmtree(Path(table.location, "queue/changes"))

    with pytest.raises(OffsetGoneError):
        await values_read(table, "slow")
    with pytest.raises(VerificationError, match="'slow' is at offset 0"):
        another_handle(table).verify()


async def test_a_damaged_change_file_is_given_up_only_if_no_id_needs_it(table):
    table.reset_consumer("slow", 1)
    flip(damaged := changelog_of(table, 3), 20)
    with pytest.raises(CorruptFileError, match=damaged.name):
        table.expire_snapshots(retain=1)

    table.reset_consumer("slow", 4)
    assert (table.expire_snapshots(retain=1), earliest(table)) == (7, 3)
    table.verify()
    assert await values_read(table, "slow") == ALL[3:]


def test_a_damaged_snapshot_that_every_id_has_finished_still_expires(table):
    table.reset_consumer("quick", 8)
    stored(table, "snapshot/snapshot-3")[0].write_text("damaged")

    assert another_handle(table).expire_snapshots(retain=1) == 7


async def test_on_a_full_disk_only_changes_that_an_id_needs_stand_in_expirys_way(table, disk, monkeypatch):
    def create(path, real=disk.create):
        if "/files/" in path:
            raise OSError(errno.ENOSPC, "injected")
        return real(path)

    table.reset_consumer("slow", 3)
    monkeypatch.setattr(disk, "create", create)
    with pytest.raises(StorageError):
        table.expire_snapshots(retain=1)
    assert await values_read(table, "slow") == ALL[2:]

    assert (table.expire_snapshots(retain=1), earliest(table)) == (7, 7)


def test_with_no_retention_and_no_id_nothing_is_copied(table, disk):
    table.set_options(NO_RETENTION)
    table.expire_snapshots(retain=1)

    assert disk.paths("create", "/files/") == []


def test_a_reader_that_has_seen_no_later_snapshot_is_told_that_its_initial_rows_have_expired(table):
    reader = TableReader(store_of(another_handle(table)))
    ((bucket_id, start),) = reader.offsets_at("earliest").items()
    head = reader.head()
    upsert(table, [1], 8)
    table.compact(full=True)
    table.expire_snapshots(retain=1)

    with pytest.raises(NotFoundError, match="expired while its rows were being read"):
        reader.read(head, bucket_id, start + 1)
