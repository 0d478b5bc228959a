"""Sorted runs and levels: what is read, what is rewritten, and how much memory that takes."""

import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from msgspec.structs import replace

from queue_tables.core.commit.protocol import commit
from queue_tables.core.write import staging
from queue_tables.errors import StorageError, VerificationError
from queue_tables.format.manifest import BucketId
from queue_tables.keyed import compaction, record_reader, record_writer, spills
from queue_tables.keyed.record_reader import RecordReader
from queue_tables.query import reads
from queue_tables.table import store_of
from tests.queue_tables.harness import WatchedDisk, another_handle, data_files, flip, live_paths, stored
from tests.queue_tables.keyed.helpers import LOOKUP, SUM, WRITE_ONLY, accounts, changes, upsert, values


@pytest.fixture
def decoded(monkeypatch):
    """For each row group that is decoded: its rows, and the memory that Arrow has in use afterwards."""
    seen, row_group = [], RecordReader.row_group

    def watched(*arguments):
        rows = row_group(*arguments)
        seen.append((len(rows), pa.total_allocated_bytes()))
        return rows

    monkeypatch.setattr(RecordReader, "row_group", watched)
    return seen


@pytest.mark.parametrize("options", [{}, LOOKUP, {"changelog-producer": "full-compaction"}], ids=str)
def test_writers_keep_the_number_of_runs_small(catalog, options):
    table = accounts(catalog, SUM | options)

    for _ in range(20):
        upsert(table, [1, 2], 1)
        assert len(table.files()) <= 5

    assert values(table) == {1: 20, 2: 20}


@pytest.mark.parametrize("options", [LOOKUP, {"merge-engine": "first-row"}], ids=str)
def test_a_write_only_writer_that_runs_out_of_levels_makes_room(catalog, options):
    table = accounts(catalog, options | WRITE_ONLY | {"num-levels": 6})

    for key in range(15):
        upsert(table, [key], key)

    assert values(table) == {key: key for key in range(15)}
    assert min(table.files()["level"].to_pylist()) > 0


def test_compaction_leaves_the_files_that_no_new_key_touches_in_place(catalog, monkeypatch):
    monkeypatch.setattr(record_writer, "MAX_ROW_GROUP_ROWS", 1000)
    table = accounts(catalog, WRITE_ONLY | {"target-file-size": "16 kb"})
    upsert(table, range(20_000), 1)
    upsert(table, range(20_000), 2)
    table.compact(full=True)
    before = set(live_paths(table))

    upsert(table, [10_000], 3)
    table.compact(full=True)

    assert len(before) > 4
    assert 1 <= len(before - set(live_paths(table))) <= 2  # and the last, if it is small
    assert set(table.files()["level"].to_pylist()) == {63}
    assert Counter(values(table).values()) == {2: 19_999, 3: 1}
    table.verify()


def test_full_compaction_drops_old_versions_and_deleted_rows(catalog):
    table = accounts(catalog, WRITE_ONLY)
    upsert(table, range(10), 1)
    upsert(table, range(10), 2)
    table.delete(filter=pc.field("id") >= 4)

    assert table.compact(full=True) == 3
    assert table.files()["rows"].to_pylist() == [4]
    assert table.compact(full=True) == 0
    assert values(table, snapshot=1) == dict.fromkeys(range(10), 1)


@pytest.mark.parametrize(
    ("condition", "files", "rows"),
    [(pc.field("id") == 150, 1, 1), (pc.field("id") >= 200, 4, 100), (pc.field("v") == 0, 4, 100)],
    ids=["one key", "a range of keys", "values where files do not overlap"],
)
def test_a_filter_skips_buckets_and_files(catalog, condition, files, rows):
    table = accounts(catalog, WRITE_ONLY, buckets=4)
    for start in (0, 100, 200):
        upsert(table, range(start, start + 100), start)
    disk = WatchedDisk()

    assert len(another_handle(table, disk=disk).read(filter=condition)) == rows
    assert len(disk.paths("read", "/data-")) == files


def test_a_bucket_is_written_read_and_compacted_in_a_fraction_of_its_size(catalog, monkeypatch, decoded):
    monkeypatch.setattr(record_writer, "ROW_GROUP_BYTES", 2**18)
    monkeypatch.setattr(reads, "READ_AT_ONCE_BYTES", 0)
    monkeypatch.setattr(staging, "HELD_BYTES", 2**23)
    table = catalog.create_table(
        "t", {"id": int, "v": int, "text": str}, primary_key="id", options=WRITE_ONLY
    )
    count, size_bytes = 64_000, 64_000 * 1000

    def batches(v):
        for ids in np.split(np.random.default_rng(v).permutation(count), 64):
            yield pa.record_batch([ids, [v] * len(ids), ["x" * 1000] * len(ids)], schema=table.schema)

    before = pa.total_allocated_bytes()
    for v in (1, 2):
        table.write(pa.RecordBatchReader.from_batches(table.schema, batches(v)))
    assert sum(pc.sum(batch["v"]).as_py() for batch in table.scan()) == 2 * count
    table.compact(full=True)

    assert max(in_use for _, in_use in decoded) - before < size_bytes / 3
    assert table.files()["rows"].to_pylist() == [count]
    assert len(data_files(table)) == 3


@pytest.mark.parametrize("fan_in", [2, 32], ids=["merged in tiers", "merged at once"])
def test_a_write_that_spills_keeps_the_order_of_each_keys_records(
    catalog, monkeypatch, small_row_groups, fan_in
):
    monkeypatch.setattr(spills, "FAN_IN", fan_in)
    monkeypatch.setattr(staging, "HELD_BYTES", 1)
    monkeypatch.setattr("queue_tables.keyed.intake.conform", in_pieces)
    table = accounts(catalog, {"changelog-producer": "input"})

    table.write(pa.table({"id": [n % 7 for n in range(70)], "v": range(70)}))

    assert [v for _, _, v in changes(table)] == sorted(range(70), key=lambda n: n % 7)
    assert values(table) == {n % 7: n for n in range(70)}
    assert data_files(table) == live_paths(table)


def test_a_write_of_any_size_leaves_its_commit_few_files_to_merge(catalog, monkeypatch):
    monkeypatch.setattr(spills, "FAN_IN", 3)
    monkeypatch.setattr(staging, "HELD_BYTES", 1)
    table = accounts(catalog, buckets=2)
    stager = store_of(table).kind.stager()

    staged = stager.stage(list(stager.check_rows(pa.table({"id": range(20)}))) * 40)

    assert staged.row_count == 800
    assert len(data_files(table)) == len(staged.files) <= 2 * 8


def test_a_spill_that_is_retried_after_a_failed_merge_holds_its_rows_once(catalog, disk, monkeypatch):
    monkeypatch.setattr(spills, "FAN_IN", 2)
    monkeypatch.setattr(staging, "HELD_BYTES", 1)
    stager = store_of(accounts(catalog, SUM)).kind.stager()
    staged = stager.stage(list(stager.check_rows({"id": 1, "v": 1})) * 2)

    def fail():
        raise StorageError("The store is busy.")

    disk.once("before read", "/data-", fail)
    with pytest.raises(StorageError):
        stager.write_out(staged)
    stager.write_out(staged)

    assert staged.row_count == 2


def in_pieces(data, checker):
    for rows in staging.conform(data, checker):
        yield from (rows.slice(start, 16) for start in range(0, len(rows), 16))


@pytest.mark.parametrize("size", [10_000, 100_000])
def test_a_lookup_changelog_decodes_one_row_group_per_key_whatever_the_size(
    catalog, monkeypatch, decoded, size
):
    monkeypatch.setattr(record_writer, "MAX_ROW_GROUP_ROWS", 1000)
    table = accounts(catalog, LOOKUP)
    upsert(table, range(size), 1)

    upsert(another_handle(table), [5, 5000], 2)

    assert [rows for rows, _ in decoded] == [1000, 1000]
    assert len(changes(table, 1)) == 4


def test_a_scan_outlives_compaction_and_expiry(catalog, monkeypatch):
    monkeypatch.setattr(reads, "READ_AT_ONCE_BYTES", 0)
    table = accounts(catalog, WRITE_ONLY, buckets=3)
    upsert(table, range(30), 1)
    scan = table.scan()

    upsert(table, range(30), 2)
    table.compact(full=True)
    table.expire_snapshots(retain=1)
    table.remove_orphans(older_than=0)

    assert scan.read_all()["v"].to_pylist() == [1] * 30


def test_dynamic_buckets_fill_in_turn_and_a_key_keeps_its_own(catalog):
    table = accounts(
        catalog, {"dynamic-bucket.target-row-num": 10, "dynamic-bucket.max-buckets": 3}, buckets=-1
    )

    def rows_by_bucket():
        table.compact(full=True)
        return table.files().sort_by("bucket")["rows"].to_pylist()

    upsert(table, range(15), 1)
    assert rows_by_bucket() == [10, 5]
    upsert(another_handle(table), range(25), 2)
    assert rows_by_bucket() == [10, 10, 5]
    upsert(table, range(36), 3)
    assert rows_by_bucket() == [12, 12, 12]


def test_clean_up_leaves_only_what_the_last_snapshot_needs(catalog):
    table = accounts(catalog, LOOKUP, buckets=-1)
    for key in range(8):
        upsert(table, [0, key], key)
    table.compact(full=True)

    table.expire_snapshots(retain=1)

    assert table.remove_orphans(older_than=0) == 0
    assert stored(table, "bucket-*/*") == live_paths(table)
    assert len(stored(table, "index/*")) == 1
    table.verify()


@pytest.mark.parametrize("pattern", ["bucket-0/data-*", "bucket-0/changelog-*", "index/*"])
def test_verify_names_a_damaged_file(catalog, pattern):
    table = accounts(catalog, LOOKUP, buckets=-1)
    upsert(table, range(10), 1)
    (path,) = stored(table, pattern)

    flip(path, 10)

    with pytest.raises(VerificationError, match=path.name):
        table.verify()


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"level": 63}, "overlap on level 63"),
        ({"max_sequence": 10**6}, "would use again"),
        ({"max_sequence": 0}, "outside the bounds"),
        ({"bucket": 1}, "another bucket"),
    ],
)
def test_verify_finds_a_file_that_breaks_the_order(catalog, change, fault):
    table = accounts(catalog, WRITE_ONLY, buckets=2)
    upsert(table, range(10), 1)
    table.compact(full=True)
    upsert(table, range(10), 2)
    store, fields = store_of(table), dict(change)
    file = next(file for file in store.latest_files() if file.level == 0 == file.bucket_id.bucket)
    wrong = replace(file, bucket_id=BucketId(file.bucket_id.partition, fields.pop("bucket", 0)), **fields)
    if wrong.bucket_id != file.bucket_id:
        shutil.copy(*(f"{table.location}/{store.definition.path_of(one)}" for one in (file, wrong)))
    commit(store, lambda draft: draft.remove(file))
    commit(store, lambda draft: draft.add(wrong))

    with pytest.raises(VerificationError, match=fault):
        table.verify()


def test_small_runs_are_merged_without_rewriting_a_large_first_load(catalog):
    table = catalog.create_table("loaded", {"id": int, "v": bytes}, primary_key="id")
    values = np.random.default_rng(0).bytes(5 * 2**20)
    table.write([{"id": n, "v": values[1024 * n : 1024 * (n + 1)]} for n in range(5 * 1024)])
    [first_load] = table.files()["path"].to_pylist()

    for day in range(6):
        table.write([{"id": n, "v": bytes([day])} for n in (0, 5000)])

    assert first_load in table.files()["path"].to_pylist()
    assert len(table.files()) < 5
    assert table.get({"id": 5000})["v"] == bytes([5])


@pytest.mark.parametrize("options", [{}, LOOKUP, {"changelog-producer": "full-compaction"}], ids=str)
def test_a_backlog_is_merged_a_few_runs_and_a_few_keys_at_a_time(catalog, monkeypatch, options):
    table, noise, expected = (
        accounts(catalog, SUM | options | WRITE_ONLY),
        np.random.default_rng(1),
        Counter(),
    )
    for _ in range(16):
        upsert(table, keys := noise.choice(300, 100, replace=False).tolist(), 1)
        expected.update(keys)
    monkeypatch.setattr(compaction, "HELD_BYTES_PER_RUN", 1)
    monkeypatch.setattr(compaction, "MAX_HELD_BYTES", 4)
    monkeypatch.setattr(record_reader, "STEP_BYTES", 0)
    monkeypatch.setattr(record_reader, "LEAST_SHARE_BYTES", 400)
    steps, merge = [], compaction.merge_stored
    monkeypatch.setattr(
        compaction,
        "merge_stored",
        lambda parts, rules, **how: merge(steps.append(parts) or parts, rules, **how),
    )

    table.compact()

    assert max(len(part.keys) for parts in steps for _, part in parts) < 50
    if options.get("changelog-producer") != "full-compaction":  # which has to see every run at once
        assert max(map(len, steps)) <= 4
    assert values(table) == expected
    assert len(table.files()) < 5
    table.verify()
