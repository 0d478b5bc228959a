"""Real processes on the real disk."""

import itertools
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from queue_tables import Catalog
from tests.queue_tables.harness import (
    PATIENCE_SECONDS,
    PROCESSES,
    WRITE_ONLY,
    consumed,
    data_files,
    live_paths,
    numbers,
    snapshot_ids,
    wait_until,
    write_each,
)

FORK = multiprocessing.get_context("fork")
forks_with_threads = pytest.mark.filterwarnings(
    "ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning"
)


@contextmanager
def running(processes):
    for process in processes:
        process.start()
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.join()


def run_to_the_end(*processes):
    with running(processes):
        for process in processes:
            process.join(PATIENCE_SECONDS)
        assert [process.exitcode for process in processes] == [0] * len(processes)


def write_on_release(table, barrier, values):
    barrier.wait(PATIENCE_SECONDS)
    write_each(table, values)


def write_until_killed(table, first, acknowledged):
    for count in itertools.count():
        table.write([{"n": first + count}] * 3)
        acknowledged.value = count + 1


async def test_eight_processes_commit_fifty_times_each_with_nothing_lost_or_repeated(tmp_path):
    table = Catalog(tmp_path).create_table("t", {"n": int})
    barrier = PROCESSES.Barrier(8)
    shares = [range(first, 400, 8) for first in range(8)]

    run_to_the_end(
        *(PROCESSES.Process(target=write_on_release, args=(table, barrier, one)) for one in shares)
    )

    records = await consumed(table)
    assert [offset for _, offset, _ in records] == list(range(400))
    assert all([n for *_, n in records if n in share] == list(share) for share in shares)
    assert snapshot_ids(table) == list(range(1, len(snapshot_ids(table)) + 1))
    assert table.snapshots()["kind"].to_pylist().count("APPEND") == 400
    table.verify()


def test_killing_writers_as_they_commit_merge_and_expire_loses_nothing_acknowledged(tmp_path):
    options = {"snapshot.num-retained.max": 2, "compaction.min.file-num": 2}
    table = Catalog(tmp_path).create_table("t", {"n": int}, buckets=3, options=options)
    counts = {first: PROCESSES.RawValue("q", 0) for first in range(0, 8 * 10**6, 10**6)}

    for pair in zip(*[iter(counts)] * 2, strict=True):
        writers = [
            PROCESSES.Process(target=write_until_killed, args=(table, one, counts[one])) for one in pair
        ]
        with running(writers):
            wait_until(lambda pair=pair: all(counts[one].value >= 4 for one in pair))
        table.verify()

    rows = numbers(table)
    for first, count in counts.items():
        own = sorted(n - first for n in rows if first <= n < first + 10**6)
        assert own in [sorted([*range(commits)] * 3) for commits in (count.value, count.value + 1)]
    table.remove_orphans(0)
    table.expire_snapshots(retain=1)
    assert data_files(table) == sorted(live_paths(table))
    assert numbers(table) == rows


def test_threads_share_one_handle(catalog):
    table = catalog.create_table("t", {"n": int}, buckets=2, options={"snapshot.num-retained.max": 3})

    def write_and_read(n):
        table.write([{"n": n}])
        return n in numbers(table)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(60)))
    assert sorted(numbers(table)) == list(range(60))


def test_a_pickled_catalog_and_table_work_on_their_own(tmp_path):
    catalog = Catalog(tmp_path)
    table = catalog.create_table("t", {"n": int})
    table.write([{"n": 0}])

    other_catalog, other_table = pickle.loads(pickle.dumps((catalog, table)))
    for n, handle in enumerate([other_table, table, other_catalog.table("t")], start=1):
        handle.write([{"n": n}])
    assert numbers(table) == [0, 1, 2, 3]


@forks_with_threads
def test_forked_children_and_their_parent_write_through_one_handle(tmp_path):
    table = Catalog(tmp_path).create_table("t", {"n": int}, options=WRITE_ONLY)
    table.write([{"n": 0}])

    run_to_the_end(*(FORK.Process(target=write_each, args=(table, range(n, 31, 3))) for n in (1, 2, 3)))
    table.write([{"n": 31}])

    assert sorted(numbers(table)) == list(range(32))


@forks_with_threads
def test_a_child_forked_during_maintenance_can_maintain_the_table_too(table, disk):
    write_each(table, range(3))
    is_merging, may_go_on = threading.Event(), threading.Event()
    disk.once("before read", "/data-", lambda: (is_merging.set(), may_go_on.wait(PATIENCE_SECONDS)))

    with ThreadPoolExecutor(1) as pool:
        merged_by_parent = pool.submit(table.compact, full=True)
        is_merging.wait(PATIENCE_SECONDS)
        try:
            run_to_the_end(FORK.Process(target=table.compact, args=(True,)))
        finally:
            may_go_on.set()

    assert (merged_by_parent.result(), table.files().num_rows, numbers(table)) == (0, 1, [0, 1, 2])
