"""A commit's larger files are written while the rest are being encoded."""

import errno
import random
from contextlib import suppress

import pyarrow as pa
import pytest

from queue_tables import CommitFailedError
from queue_tables.core.datafiles.early_writes import early_writes
from queue_tables.runtime import Runtime
from queue_tables.storage.local import LocalStorage
from tests.producers.faults import FaultyDisk, catalog_with

LAYOUTS = pytest.mark.parametrize("layout", [{"bucket_key": "n"}, {"primary_key": "n"}], ids=str)
ROWS = pa.table({"n": range(40), "noise": [random.Random(n).randbytes(50_000) for n in range(40)]})


def data_files(tmp_path):
    return len(list(tmp_path.rglob("*.parquet")))


@LAYOUTS
def test_a_file_whose_early_write_fails_is_written_by_the_commit(tmp_path, layout):
    disk = FaultyDisk()
    table = catalog_with(tmp_path, disk).create_table("t", ROWS.schema, buckets=2, **layout)
    with disk.failing("create", ".parquet", times=1) as fault:
        table.write(ROWS)
    assert fault.hits == 1
    assert table.read().sort_by("n").to_pylist() == ROWS.to_pylist()
    assert data_files(tmp_path) == 2


@LAYOUTS
def test_a_commit_that_fails_takes_its_early_files_away(tmp_path, layout):
    disk = FaultyDisk()
    table = catalog_with(tmp_path, disk).create_table("t", ROWS.schema, buckets=2, **layout)
    with disk.failing("create", "manifest", errno.EACCES), pytest.raises(CommitFailedError):
        table.write(ROWS)
    assert sum(path.endswith(".parquet") for path in disk.created) == 2
    assert data_files(tmp_path) == 0


def test_few_files_are_under_way_when_the_disk_is_slow(tmp_path):
    disk = FaultyDisk()
    storage, unwritten = LocalStorage(str(tmp_path), Runtime(), disk), {}
    with early_writes(storage, unwritten) as add, disk.hanging("create"):
        for n in range(20):
            add({f"{n}.parquet": bytes(200_000)})
    assert (data_files(tmp_path), len(unwritten)) == (8, 12)


def test_a_failure_while_encoding_leaves_no_early_file(tmp_path):
    with suppress(MemoryError), early_writes(LocalStorage(str(tmp_path), Runtime(), FaultyDisk()), {}) as add:
        add({"first.parquet": bytes(200_000)})
        raise MemoryError
    assert data_files(tmp_path) == 0
