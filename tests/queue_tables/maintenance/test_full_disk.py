"""Freeing space on a disk that has none left."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from queue_tables import Catalog, StorageError
from queue_tables.engine import TableWriter
from queue_tables.maintenance.maintainer import MaintenanceReport
from queue_tables.runtime import Deadline
from queue_tables.table import maintenance_of, store_of
from tests.queue_tables.harness import numbers, snapshot_ids, write_each
from tests.queue_tables.journal.helpers import NEVER_DUE

BLOCK_BYTES = 4096


class Quota:
    """Once `fill` is called, the warehouse can hold no more blocks than it does then."""

    def __init__(self, folder, monkeypatch):
        self._folder, self._monkeypatch, self.limit = folder, monkeypatch, None
        for name in ("write", "mkdir"):
            monkeypatch.setattr(os, name, self._limited(getattr(os, name)))
        monkeypatch.setattr(Path, "write_bytes", self._limited(Path.write_bytes))

    def used(self):
        return sum(-(-path.stat().st_size // BLOCK_BYTES) for path in self._folder.rglob("*"))

    def fill(self):
        self.limit = self.used()
        self._monkeypatch.setattr(Deadline, "remaining", 0.0)  # nothing is gained by waiting for room

    def _limited(self, call):
        def limited(target, *values, **keywords):
            size = len(values[0]) if values and not isinstance(values[0], int) else BLOCK_BYTES
            is_new = not os.path.isdir(str(target))
            if self.limit and is_new and self.used() + size / BLOCK_BYTES > self.limit:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return call(target, *values, **keywords)

        return limited


@pytest.fixture
def quota(tmp_path, monkeypatch):
    return Quota(tmp_path, monkeypatch)


@pytest.fixture
def table(tmp_path):
    table = Catalog(tmp_path).create_table("t", {"n": int}, partition_by="n", options={"write-only": True})
    table.reset_consumer("stopped", "earliest", create=True)
    write_each(table, range(8))
    return table


def reserved_bytes(warehouse):
    return sum(path.stat().st_size for path in (warehouse / ".queue-reserve-v1").iterdir())


def test_deleting_a_consumer_id_and_expiring_give_the_space_back(table, quota):
    quota.fill()
    with pytest.raises(StorageError, match="No space"):
        store_of(table).storage.write_all({"probe": b"1"})

    table.delete_consumer("stopped")
    quota.fill()
    assert table.expire_snapshots(retain=1) == 7

    table.write({"n": 8})
    assert numbers(table) == list(range(9))
    table.verify()


REMEDIES = {
    "reset_consumer": lambda table: table.reset_consumer("stopped", "latest") is False,
    "remove_orphans": lambda table: table.remove_orphans(0) == 1,
    "set_options": lambda table: table.set_options({"queue.retention-time": "1 h"}) is None,
    "drop_partition": lambda table: table.drop_partition({"n": 0}, force=True) == 9,
    "delete_tag": lambda table: table.delete_tag("old") is None,
}


@pytest.mark.parametrize("remedy", REMEDIES)
def test_each_step_towards_free_space_works(table, quota, remedy):
    table.create_tag("old", 1)
    Path(table.location, "n=0/bucket-0/data-left-behind.parquet").write_bytes(b"1")
    quota.fill()
    assert REMEDIES[remedy](table)
    assert numbers(table)[-7:] == list(range(1, 8))


def test_a_partition_can_be_dropped_beside_many_uncut_rows(tmp_path, quota):
    columns = {"n": int, "noise": bytes}
    table = Catalog(tmp_path).create_table("t", columns, partition_by="n", options=NEVER_DUE)
    table.write({"n": 0})
    writer = TableWriter(store_of(table), None, follows_renames=True, uses_journal=True)
    for _ in range(8):
        stager, pieces = writer.check({"n": 1, "noise": os.urandom(200_000)})
        writer.append(stager.stage(pieces))
    assert table.files().num_rows == 1
    before = reserved_bytes(tmp_path)
    quota.limit = quota.used()  # `fill` would leave no time for the cut

    (other := Catalog(tmp_path).table("t")).drop_partition({"n": 0})

    assert numbers(table) == [1] * 8
    quota.limit = None
    other.expire_snapshots(retain=1)
    assert reserved_bytes(tmp_path) == before


def test_a_writers_own_maintenance_goes_on_expiring(table, quota):
    table.delete_consumer("stopped")
    table.set_options({"snapshot.time-retained": "0 ms"})
    quota.fill()
    assert maintenance_of(table).step(MaintenanceReport())
    assert len(snapshot_ids(table)) == 1


def test_the_reserve_is_filled_again_once_there_is_room(table, tmp_path, quota):
    quota.fill()
    table.delete_consumer("stopped")
    table.expire_snapshots(retain=1)
    assert reserved_bytes(tmp_path) == 512 * 2**10

    quota.limit = None
    shutil.rmtree(tmp_path / ".queue-reserve-v1")
    Catalog(tmp_path).table("t").write({"n": 8})
    assert reserved_bytes(tmp_path) == 512 * 2**10
