import errno
import json
from pathlib import Path

import pytest

from queue_tables import CommitFailedError, CommitUnknownError
from tests.queue_tables.harness import (
    WRITE_ONLY,
    WatchedDisk,
    another_handle,
    consumed,
    data_files,
    deciding_file,
    fail_with,
    live_paths,
    numbers,
    snapshot_ids,
    stored,
    write_each,
)


@pytest.fixture
def table(any_table):
    return any_table


@pytest.mark.parametrize("moment", ["before link", "after link"])
def test_a_commit_whose_request_or_reply_is_lost_is_stored_once(table, disk, moment):
    disk.once(moment, "snapshot-1", fail_with(errno.EIO))

    assert table.write([{"n": 1}]) == 1
    assert (numbers(table), snapshot_ids(table)) == ([1], [1])
    table.verify()


def test_a_commit_reported_as_taken_by_its_own_write_is_stored_once(table, disk):
    disk.once("after link", "snapshot-1", fail_with(errno.EEXIST))

    assert table.write([{"n": 1}]) == 1
    assert numbers(table) == [1]


def test_an_unknown_outcome_is_reported_as_such_and_deletes_nothing(table, disk):
    def lose_the_reply_and_access():
        disk.once("before read", "snapshot/", fail_with(errno.EACCES))
        raise OSError(errno.EIO, "injected")

    disk.once("after link", "snapshot-1", lose_the_reply_and_access)

    with pytest.raises(CommitUnknownError):
        table.write([{"n": 1}])
    assert numbers(another_handle(table)) == [1]
    table.verify()


def test_a_certain_failure_is_reported_as_such_and_leaves_nothing(table, disk):
    disk.once("before read", "snapshot/", fail_with(errno.EACCES))

    with pytest.raises(CommitFailedError):
        table.write([{"n": 1}])
    assert data_files(table) == snapshot_ids(table) == []


def overtake(table, up_to):
    other = another_handle(table)
    write_each(other, range(snapshot_ids(other)[-1] + 1, up_to + 1))
    other.expire_snapshots(retain=6)


async def test_a_writer_frozen_before_an_id_that_then_expires_commits_at_the_head(table, disk):
    write_each(table, range(1, 5))
    disk.once("before link", deciding_file(table, 5), lambda: overtake(table, up_to=20))

    assert table.write([{"n": 99}]) == 21

    assert [n for *_, n in await consumed(another_handle(table))] == [*range(1, 21), 99]
    assert snapshot_ids(table) == list(range(15, 22))
    assert stored(table, "snapshot/snapshot-5") == []
    table.verify()


def test_a_writer_frozen_after_its_commit_does_not_repeat_it_once_that_has_expired(table, disk):
    write_each(table, range(1, 5))
    disk.once("after link", "snapshot-5", lambda: overtake(table, up_to=20))

    assert table.write([{"n": 5}]) == 5
    assert numbers(table) == list(range(1, 21))
    assert Path(table.location, "snapshot/LATEST").read_text() == "20"


@pytest.mark.parametrize("any_table", [True], indirect=True)
def test_a_writer_frozen_after_its_slot_does_not_repeat_what_another_finished_once_that_has_expired(
    table, disk
):
    write_each(table, range(1, 5))
    disk.once("before link", "snapshot-5", lambda: overtake(table, up_to=20))

    assert table.write([{"n": 99}]) == 5
    assert numbers(another_handle(table)) == [1, 2, 3, 4, 99, *range(6, 21)]
    table.verify()


def test_a_reader_ignores_an_expired_id_that_was_created_again(table, disk):
    write_each(table, range(1, 5))
    reader, seen = another_handle(table), []
    reader.read()
    disk.once("before link", deciding_file(table, 5), lambda: overtake(table, up_to=20))
    disk.once("after link", "snapshot-5", lambda: seen.extend(numbers(reader)))

    table.write([{"n": 99}])
    assert seen == list(range(1, 21))


def test_a_reader_makes_a_snapshot_durable_before_it_reads_the_rows(table, disk):
    readers_disk = WatchedDisk()
    disk.once("after link", "snapshot-1", another_handle(table, disk=readers_disk).read)

    table.write([{"n": 1}])

    calls = readers_disk.calls
    assert calls.index(("sync", f"{table.location}/snapshot")) < calls.index(
        ("read", str(*live_paths(table)))
    )


@pytest.mark.parametrize("hint", ["", "junk", "2", "999"])
def test_a_wrong_hint_misleads_nobody(table, hint):
    write_each(table, range(8))
    table.expire_snapshots(retain=3)
    for name in ("LATEST", "EARLIEST"):
        Path(table.location, "snapshot", name).write_text(hint)

    other = another_handle(table)
    assert other.write([{"n": 8}]) == 9
    assert other.expire_snapshots(retain=1) == 3
    assert numbers(other) == list(range(9))


def test_a_commit_costs_no_more_when_the_table_is_old(catalog, disk):
    table = catalog.create_table("t", {"n": int}, buckets=4, options={"snapshot.num-retained.max": 20})

    def written_bytes(commits):
        disk.calls.clear()
        total = 0
        for n in commits:
            snapshot = Path(table.location, f"snapshot/snapshot-{table.write([{'n': n}])}")
            base = Path(table.location, "manifest", json.loads(snapshot.read_bytes())["baseManifestList"])
            total += snapshot.stat().st_size + base.stat().st_size
        return total, len(disk.calls)

    young = written_bytes(range(100))
    write_each(table, range(250))
    old = written_bytes(range(100))

    assert old[0] < 1.3 * young[0]
    assert old[1] < 1.3 * young[1]
    assert len(stored(table, "manifest/*")) < 120


def test_manifests_stay_few_when_no_data_file_is_merged(table, disk):
    write_each(table, range(300))
    disk.calls.clear()

    assert numbers(another_handle(table, disk=disk)) == list(range(300))
    assert len(disk.paths("read", "/manifest/")) < 25


def test_snapshots_stay_small_with_many_partitions_and_writers(catalog):
    table = catalog.create_table("t", {"n": int, "p": int}, partition_by="p", options=WRITE_ONLY)
    table.write({"n": 0, "p": p} for p in range(300))
    for p in range(100):
        another_handle(table).write([{"n": 1, "p": p}])

    sizes = {path.name: path.stat().st_size for path in stored(table, "snapshot/snapshot-*")}
    assert max(size for name, size in sizes.items() if name != "snapshot-1") < 5000 < sizes["snapshot-1"]
    assert len(stored(table, "queue/state/*")) > 1
    table.expire_snapshots(retain=1)
    assert len(stored(table, "queue/state/*")) == 1
    assert sorted(another_handle(table).offsets()["end_offset"].to_pylist()) == [1] * 200 + [2] * 100
    table.verify()
