import json
import shutil
from pathlib import Path

import pytest

from queue_tables import VerificationError
from queue_tables.core.commit.protocol import commit
from queue_tables.core.metadata.state import OffsetRange
from queue_tables.table import store_of
from tests.queue_tables.harness import another_handle, flip, live_paths, stored, write_each


@pytest.fixture
def table(table):
    write_each(table, range(4))
    table.verify()
    return table


def faults_of(table):
    with pytest.raises(VerificationError) as caught:
        table.verify()
    assert all(fault in str(caught.value) for fault in caught.value.faults)
    return caught.value.faults


def test_an_empty_table_is_whole(catalog):
    assert catalog.create_table("empty", {"n": int}).verify() is None


def test_each_missing_or_damaged_data_file_is_named(table):
    missing, _, damaged, _ = live_paths(table)
    missing.unlink()
    flip(damaged, 20)

    first, second = faults_of(table)
    assert f"{missing} is missing" in first
    assert f"{damaged} is damaged" in second


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: flip(path, 0)], ids=["missing", "damaged"])
def test_any_snapshot_manifest_or_list_is_named(table, harm):
    for path in stored(table, "manifest/*") + stored(table, "snapshot/snapshot-*"):
        content = path.read_bytes()
        harm(path)
        assert [fault for fault in faults_of(table) if str(path) in fault], path
        path.write_bytes(content)


def test_a_hole_that_hides_later_snapshots_is_named(table):
    for name in ("LATEST", "snapshot-2"):
        Path(table.location, "snapshot", name).unlink()

    assert "snapshot-2 is missing, though the table had reached snapshot 4" in faults_of(table)[0]


def test_a_file_that_only_an_earlier_snapshot_or_a_tag_needs_is_named(table):
    path = live_paths(table)[0]
    Path(table.location, "tag").mkdir()
    shutil.copy(f"{table.location}/snapshot/snapshot-2", f"{table.location}/tag/tag-old")
    table.compact(full=True)
    path.unlink()

    assert faults_of(table) == [
        f"{path} is missing, and snapshot 4 needs it.",
        f"{path} is missing, and tag 'old' needs it.",
    ]


def test_a_wrong_count_is_named(table):
    path = Path(table.location, "snapshot/snapshot-4")
    path.write_text(json.dumps({**json.loads(path.read_text()), "totalRecordCount": 5}))

    assert faults_of(table) == ["Snapshot 4 counts 5 rows, but its files have 4."]


@pytest.mark.parametrize(
    ("end", "fault"),
    [
        (6, "No file has offsets 4 to 5 of bucket-0."),
        (3, "There is an overlap at offsets 3 to 3 of bucket-0."),
    ],
)
def test_a_gap_or_an_overlap_in_the_offsets_is_named(table, end, fault):
    def move_the_end(draft):
        draft.editor.put("offsets", *draft.state.offsets, OffsetRange(0, end))

    commit(store_of(table), move_the_end)
    table.write([{"n": 4}])

    assert faults_of(table) == [fault]


def test_positions_that_are_damaged_or_gone_are_named(table):
    for name in ("overtaken", "pin", "position"):
        table.reset_consumer(name, "earliest")
    table.write([], overwrite=True, force=True)
    paths = [*stored(table, "consumer/consumer-pin"), stored(table, "queue/consumers/position/*")[-1]]
    for path in paths:
        path.write_bytes(b"")

    gone, *damaged = faults_of(table)
    assert "'overtaken' is at offset 0 of bucket-0, which has 4 to 4" in gone
    assert all(str(path) in fault for path, fault in zip(paths, damaged, strict=True))


@pytest.mark.parametrize("moment", ["/manifest-list", "/data-", "/snapshot-2"])
def test_merging_and_expiry_meanwhile_are_no_fault(table, disk, moment):
    def merge_and_expire():
        other = another_handle(table)
        other.compact(full=True)
        other.expire_snapshots(retain=1)

    disk.once("before read", moment, merge_and_expire)
    table.verify()

    assert table.snapshots().num_rows == 1
