import threading
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from queue_tables import (
    AlreadyExistsError,
    CorruptFileError,
    DeadlineExceededError,
    InvalidArgumentError,
    NotFoundError,
)
from queue_tables.core.pins import tags
from queue_tables.runtime import Deadline
from tests.queue_tables.harness import (
    WRITE_ONLY,
    WatchedDisk,
    another_handle,
    data_files,
    live_paths,
    numbers,
    stored,
    write_each,
)
from tests.queue_tables.helpers import both_kinds, squeeze

JANUARY = datetime(2020, 1, 1, tzinfo=UTC)


def tags_of(table):
    return {row["tag"]: row["snapshot_id"] for row in table.tags().to_pylist()}


def events(catalog, **options):
    options = {"tag.automatic-creation": "watermark", **options}
    return catalog.create_table("events", {"n": int, "at": datetime}, event_time="at", options=options)


def write_hours(table, *hours):
    for hour in hours:
        table.write({"n": hour, "at": JANUARY + timedelta(hours=hour)})


@both_kinds
def test_a_tag_keeps_its_rows_through_compaction_expiry_and_clean_up(any_catalog, key):
    table = any_catalog.create_table("t", {"n": int}, **key, options=WRITE_ONLY)
    write_each(table, [1, 2])
    assert table.create_tag("v 1.0") == 2
    write_each(table, [3])

    squeeze(table)
    table.remove_orphans(older_than=0)

    assert numbers(table, tag="v 1.0") == numbers(table, snapshot=2) == [1, 2]
    assert table.scan(tag="v 1.0").read_all().num_rows == 2
    table.verify()


def test_a_tag_keeps_rows_that_retention_removes(catalog, clock):
    table = catalog.create_table("t", {"n": int}, options={"queue.retention-time": "1 h"})
    write_each(table, [1])
    table.create_tag("old")
    clock.advance(hours=2)

    table.maintain()
    squeeze(table)

    assert (numbers(table), numbers(table, tag="old")) == ([], [1])


@both_kinds
def test_deleting_tags_frees_exactly_the_files_that_only_they_kept(catalog, key):
    table = catalog.create_table("t", {"n": int}, **key, options=WRITE_ONLY)
    for number in (1, 2, 3):
        write_each(table, [number])
        table.create_tag(f"v{number}")
    squeeze(table)

    table.delete_tag("v2")
    assert len(data_files(table)) == 4
    table.delete_tag("v3")
    assert (len(data_files(table)), numbers(table, tag="v1")) == (2, [1])
    table.delete_tag("v1")

    assert data_files(table) == live_paths(table)
    assert table.remove_orphans(older_than=0) == 0
    table.verify()


def test_deleting_a_tag_spares_what_snapshots_still_need(catalog):
    table = catalog.create_table("t", {"n": int}, options=WRITE_ONLY)
    write_each(table, [1, 2])
    table.create_tag("first", 1)
    table.compact(full=True)

    table.delete_tag("first")

    assert numbers(table, snapshot=1) == [1]
    with pytest.raises(NotFoundError, match="no tag 'first'"):
        table.read(tag="first")


def test_a_tag_that_is_being_created_survives_an_expiry_that_passes_its_snapshot(catalog):
    table, disk = catalog.create_table("t", {"n": int}, options=WRITE_ONLY), WatchedDisk()
    write_each(table, [1, 2])
    disk.once("before link", "tag-slow", lambda: squeeze(table))

    another_handle(table, disk=disk).create_tag("slow", 1)

    assert numbers(table, tag="slow") == [1]
    table.verify()


def test_an_expired_snapshot_cannot_be_tagged(catalog):
    table = catalog.create_table("t", {"n": int})
    with pytest.raises(NotFoundError, match="no snapshot to tag"):
        table.create_tag("early")
    write_each(table, [1, 2])
    squeeze(table)

    with pytest.raises(NotFoundError, match="no snapshot 1"):
        table.create_tag("late", 1)
    assert stored(table, "tag/*") == stored(table, "queue/holds/*") == []


@pytest.mark.parametrize("name", ["", "../x", "a/b", "12", " a", "a\n", None, "x" * 201])
def test_a_bad_tag_name_is_refused(catalog, name):
    table = catalog.create_table("t", {"n": int})
    write_each(table, [1])

    with pytest.raises(InvalidArgumentError, match="not a valid tag name"):
        table.create_tag(name)
    with pytest.raises(NotFoundError):
        table.delete_tag(name)


def test_a_tag_never_moves(catalog):
    table = catalog.create_table("t", {"n": int})
    write_each(table, [1])
    table.create_tag("v1")
    write_each(table, [2])

    with pytest.raises(AlreadyExistsError, match="has a tag 'v1'"):
        table.create_tag("v1")
    assert tags_of(table) == {"v1": 1}


def test_a_tag_goes_when_its_lifetime_is_over(catalog, clock):
    table = catalog.create_table("t", {"n": int})
    write_each(table, [1])
    table.create_tag("brief", lifetime=timedelta(hours=1))
    table.create_tag("lasting")
    brief = table.tags().to_pylist()[0]
    assert brief["expires_at"] - brief["created_at"] == timedelta(hours=1)

    clock.advance(minutes=59)
    table.maintain()
    assert list(tags_of(table)) == ["brief", "lasting"]
    clock.advance(minutes=2)
    table.maintain()
    assert list(tags_of(table)) == ["lasting"]


def test_a_tag_that_takes_an_outlived_ones_name_during_its_deletion_stays(catalog, clock):
    table, disk = catalog.create_table("t", {"n": int}, options=WRITE_ONLY), WatchedDisk()
    write_each(table, [1])
    table.create_tag("nightly", lifetime=1)
    write_each(table, [2])
    clock.advance(minutes=1)
    slow = another_handle(table, clock, disk)

    def replace_it():
        table.delete_tag("nightly")
        table.create_tag("nightly")

    disk.once("before read", "manifest", replace_it)
    slow.expire_snapshots()

    assert tags_of(table) == {"nightly": 2}


@pytest.fixture
def outlived(catalog, clock):
    """A table whose tag "nightly" is past its lifetime."""
    table = catalog.create_table("t", {"n": int}, options=WRITE_ONLY)
    write_each(table, [1])
    table.create_tag("nightly", lifetime=1)
    write_each(table, [2])
    clock.advance(minutes=1)
    return table


class StalledExpiry(WatchedDisk):
    """Expires a table in another thread, up to the moment before it deletes a tag's file."""

    def __init__(self, table, clock):
        super().__init__()
        self._is_stalled, self._may_go_on = threading.Event(), threading.Event()
        self._work = clock.submit(another_handle(table, clock, self).expire_snapshots)
        assert self._is_stalled.wait(60)

    def unlink(self, path):
        if "/tag/tag-" in path:
            self._is_stalled.set()
            self._may_go_on.wait()
        super().unlink(path)

    def finish(self):
        self._may_go_on.set()
        self._work.result()


def test_a_new_tag_waits_for_a_stalled_deleter_of_its_namesake(outlived, clock, monkeypatch):
    stalled = StalledExpiry(outlived, clock)
    outlived.delete_tag("nightly")
    monkeypatch.setattr(clock, "sleep", lambda _: stalled.finish())

    outlived.create_tag("nightly")
    stalled.finish()

    assert tags_of(outlived) == {"nightly": 2}


def test_a_tag_that_a_late_deleter_takes_is_written_again(catalog, clock, disk, monkeypatch):
    table, deleters = catalog.create_table("t", {"n": int}, options=WRITE_ONLY), []
    write_each(table, [1, 2])

    def come_and_go():
        table.create_tag("nightly", 1, lifetime=1)
        clock.advance(minutes=1)
        deleters.append(StalledExpiry(table, clock))
        table.delete_tag("nightly")

    disk.once("before link", "tag-nightly", come_and_go)
    monkeypatch.setattr(clock, "sleep", lambda _: deleters[0].finish())
    table.create_tag("nightly")
    deleters[0].finish()

    assert tags_of(table) == {"nightly": 2}


def test_a_deleter_that_never_finishes_bars_the_name_for_some_minutes(outlived, clock, monkeypatch):
    stalled = StalledExpiry(outlived, clock)
    outlived.delete_tag("nightly")
    monkeypatch.setattr(tags, "Deadline", partial(Deadline, seconds=0))

    with pytest.raises(DeadlineExceededError, match="still deleting"):
        outlived.create_tag("nightly")
    outlived.create_tag("other")
    clock.advance(minutes=10)
    outlived.create_tag("nightly")

    assert sorted(tags_of(outlived)) == ["nightly", "other"]
    stalled.finish()


def test_a_damaged_tag_stops_expiry_until_it_is_deleted(catalog):
    table = catalog.create_table("t", {"n": int}, options=WRITE_ONLY)
    write_each(table, [1, 2])
    table.create_tag("v1", 1)
    stored(table, "tag/*")[0].write_text("{")

    with pytest.raises(CorruptFileError, match="tag-v1"):
        table.expire_snapshots(retain=1)
    table.delete_tag("v1")
    assert table.expire_snapshots(retain=1) == 1


def test_each_day_is_tagged_by_the_first_snapshot_whose_watermark_is_past_its_end_and_the_delay(catalog):
    table = events(catalog, **{"tag.creation-delay": "2 h", "compaction.min.file-num": 100})

    write_hours(table, 5, 23, 25, 26, 30, 100)

    assert tags_of(table) == {"2019-12-31": 1, "2020-01-01": 4, "2020-01-04": 6}


@pytest.mark.parametrize(
    ("period", "names"),
    [("hourly", ["2020-01-01 02", "2020-01-01 03"]), ("two-hours", ["2020-01-01 00", "2020-01-01 02"])],
)
def test_only_the_newest_automatic_tags_are_kept(catalog, period, names):
    table = events(catalog, **{"tag.creation-period": period, "tag.num-retained-max": 2})
    write_hours(table, 0)
    table.create_tag("mine")

    write_hours(table, 1, 2, 3, 4)

    assert list(tags_of(table)) == ["mine", *names]


def test_expiry_makes_the_tags_that_no_writer_has_made(catalog):
    table = events(catalog, **WRITE_ONLY)
    write_hours(table, 1, 25, 26, 49, 50)
    assert tags_of(table) == {}

    another_handle(table).expire_snapshots(retain=1)

    assert tags_of(table) == {"2019-12-31": 1, "2020-01-01": 2, "2020-01-02": 4}
    assert numbers(table, tag="2020-01-01") == [1, 25]


def test_a_deleted_automatic_tag_does_not_come_back_on_a_later_snapshot(catalog):
    table = events(catalog)
    write_hours(table, 1, 25, 26)
    table.expire_snapshots(retain=1)
    table.delete_tag("2020-01-01")

    write_hours(another_handle(table), 27)

    assert list(tags_of(table)) == ["2019-12-31"]


def test_tags_follow_the_clock(catalog, clock):
    table = catalog.create_table("t", {"n": int}, options={"tag.automatic-creation": "process-time"})
    write_each(table, [1])
    clock.advance(days=1)
    write_each(table, [2])

    tag = table.tags().to_pylist()[-1]
    assert (tag["snapshot_id"], tag["tag"]) == (2, str(tag["committed_at"].date() - timedelta(days=1)))


@pytest.mark.parametrize("option", ["tag.creation-delay", "tag.num-retained-max"])
def test_a_tag_option_without_automatic_creation_is_refused(catalog, option):
    with pytest.raises(InvalidArgumentError, match="no effect without `tag"):
        catalog.create_table("t", {"n": int}, options={option: 1})


def test_a_tag_named_like_a_later_day_does_not_stop_the_automatic_ones(catalog):
    table = events(catalog)
    write_hours(table, 1)
    table.create_tag("2020-12-31")

    write_hours(table, 25)

    assert sorted(tags_of(table)) == ["2019-12-31", "2020-01-01", "2020-12-31"]
