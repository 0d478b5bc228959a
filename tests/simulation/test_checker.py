"""With a safeguard taken out of the engine, the checker finds a broken promise."""

import errno
from contextlib import suppress
from unittest import mock

import pytest

from queue_tables.core.commit import draft
from queue_tables.core.groups import pinning
from queue_tables.core.metadata import clock, sweep_fence
from queue_tables.core.metadata.expiry_boundary import ExpiryBoundary
from queue_tables.core.metadata.snapshots import SNAPSHOT_FOLDER, Snapshots, snapshot_path
from queue_tables.core.pins import tags
from queue_tables.format.snapshot import Snapshot
from queue_tables.keyed.placer import KeyedPlacer
from queue_tables.maintenance import expire, retention
from queue_tables.storage.local import LocalStorage
from queue_tables.writer import planning, transforms
from queue_tables.writer.planning import WritePlanner
from tests.simulation import faults
from tests.simulation.disk import SimulatedDisk
from tests.simulation.kinds import SUMS, KeyedKind
from tests.simulation.object_store import SimulatedStore
from tests.simulation.searching import (
    ALTERER,
    EVERYWHERE,
    EXPIRER,
    MEMBER,
    NAMED,
    ON_BOTH,
    ON_DISK,
    ON_OBJECT_STORE,
    OVERWRITER,
    PRODUCER,
    RESCALER,
    SLEEPER,
    SWEEPER,
    TAGGER,
    TAIL,
    assert_some_seed_breaks,
    table_with,
)
from tests.simulation.worlds import base
from tests.simulation.worlds.namesakes import Namesakes
from tests.simulation.worlds.restores import Restores

LOOKED_UP_SUMS = KeyedKind({**SUMS, "changelog-producer": "lookup"}, ["+I"])
WITHOUT_JOURNAL = table_with({"queue.journal": False})


@pytest.fixture
def many_power_cuts(monkeypatch):
    monkeypatch.setitem(faults.RATES, "power cut before a sync", 0.2)


@pytest.fixture
def many_wrong_clocks(monkeypatch):
    monkeypatch.setitem(faults.RATES, "clock set wrong", 0.002)


def test_without_the_sync_of_files_a_power_cut_damages_a_snapshot(monkeypatch, many_power_cuts):
    monkeypatch.setattr(SimulatedDisk, "sync_file", lambda self, descriptor: None)

    assert_some_seed_breaks("A snapshot's files are durable", ON_DISK)


def test_without_the_sync_of_folders_a_power_cut_loses_a_commit(monkeypatch, many_power_cuts):
    monkeypatch.setattr(SimulatedDisk, "sync_folder", lambda self, path: None)

    assert_some_seed_breaks("What a user was given is durable", ON_DISK)


def test_without_the_readers_sync_a_power_cut_takes_back_what_was_read(monkeypatch, many_power_cuts):
    sync = LocalStorage.sync
    monkeypatch.setattr(
        LocalStorage, "sync", lambda self, folder: folder == SNAPSHOT_FOLDER or sync(self, folder)
    )

    assert_some_seed_breaks(
        "What a user was given is durable", ON_DISK, roles=[PRODUCER, TAIL], world=WITHOUT_JOURNAL
    )


def test_without_exclusive_links_an_acknowledged_commit_is_lost(monkeypatch):
    monkeypatch.setattr(SimulatedDisk, "link", SimulatedDisk.rename)

    assert_some_seed_breaks("Acknowledged rows are stored", ON_DISK, roles=[PRODUCER] * 2)


def test_without_conditional_puts_an_acknowledged_commit_is_lost(monkeypatch):
    put = SimulatedStore.put
    monkeypatch.setattr(
        SimulatedStore,
        "put",
        lambda self, path, data, is_exclusive: put(self, path, data, is_exclusive=False),
    )

    assert_some_seed_breaks("Acknowledged rows are stored", ON_OBJECT_STORE, roles=[PRODUCER] * 2)


@ON_BOTH
def test_without_the_expiry_boundary_a_writer_that_slept_loses_its_rows(monkeypatch, seeds):
    monkeypatch.setattr(ExpiryBoundary, "publish_boundary", lambda self, snapshot_id: None)

    assert_some_seed_breaks(
        "Acknowledged rows are stored", seeds, roles=[PRODUCER, SLEEPER, EXPIRER], world=WITHOUT_JOURNAL
    )


def test_when_expiry_ignores_pins_a_pinned_snapshot_is_deleted(monkeypatch):
    monkeypatch.setattr(expire, "read_consumer_pins", lambda store: [])

    assert_some_seed_breaks("A kept snapshot keeps its files", EVERYWHERE, roles=[PRODUCER, MEMBER, EXPIRER])


def test_when_retention_ignores_consumer_ids_their_rows_are_removed(monkeypatch):
    monkeypatch.setattr(retention, "read_consumer_pins", lambda store: [])

    assert_some_seed_breaks("An ID protects its rows", EVERYWHERE, roles=[PRODUCER, MEMBER])


def test_without_fencing_a_named_producer_stores_a_batch_twice(monkeypatch):
    monkeypatch.setattr(WritePlanner, "check_owner", lambda self, draft: None)

    assert_some_seed_breaks("Batches are stored once", EVERYWHERE, roles=[NAMED] * 2)


def test_without_the_stored_position_a_transform_repeats_a_result(monkeypatch):
    monkeypatch.setattr(transforms, "offsets_from_json", lambda document: {})

    assert_some_seed_breaks("A transform yields each result once", EVERYWHERE)


def test_without_the_lease_before_a_tag_expiry_takes_its_files(monkeypatch):
    monkeypatch.setattr(tags, "SnapshotLease", lambda *_, **__: mock.Mock(has_lapsed=lambda: False))

    assert_some_seed_breaks("A tag has its files", EVERYWHERE, roles=[PRODUCER, TAGGER, TAGGER, EXPIRER])


def test_without_restaging_a_stale_writer_erases_the_values_of_a_new_column(monkeypatch):
    monkeypatch.setattr(WritePlanner, "check_schema", lambda self, draft: None)

    assert_some_seed_breaks("A table equals its model", EVERYWHERE, LOOKED_UP_SUMS, [ALTERER, SLEEPER] * 2)


def test_without_restaging_a_stale_writer_ignores_a_rescale(monkeypatch):
    monkeypatch.setattr(planning, "needs_restaging", lambda store, staged, definition: False)

    assert_some_seed_breaks("New rows are routed", EVERYWHERE, roles=[PRODUCER, RESCALER])


def test_when_the_loser_of_a_race_keeps_its_lookups_a_sum_is_wrong(monkeypatch):
    monkeypatch.setattr(KeyedPlacer, "still_holds", lambda self, target, sequences: target in self._attempts)

    assert_some_seed_breaks("A table equals its model", EVERYWHERE, LOOKED_UP_SUMS, [PRODUCER] * 3)


def test_when_a_pin_follows_the_head_it_passes_unconsumed_snapshots(monkeypatch):
    monkeypatch.setattr(pinning, "first_unconsumed", lambda store, offsets, low, head: head.id)

    assert_some_seed_breaks(
        "An established pin passes only consumed snapshots", EVERYWHERE, roles=[PRODUCER, MEMBER]
    )


def test_when_a_folders_failed_sync_is_passed_over_a_commit_is_lost(monkeypatch):
    sync_folder = SimulatedDisk.sync_folder

    def pass_over_read_only(disk, path):
        try:
            sync_folder(disk, path)
        except OSError as error:
            if error.errno != errno.EROFS:
                raise

    monkeypatch.setitem(faults.RATES, "journal aborted", 0.005)
    monkeypatch.setattr(SimulatedDisk, "sync_folder", pass_over_read_only)

    assert_some_seed_breaks("What a user was given is durable", ON_DISK, roles=[PRODUCER])


def test_when_a_files_failed_sync_is_tried_again_a_power_cut_damages_a_snapshot(monkeypatch, many_power_cuts):
    sync_file = SimulatedDisk.sync_file

    def try_twice(disk, descriptor):
        with suppress(OSError):
            sync_file(disk, descriptor)
        sync_file(disk, descriptor)

    monkeypatch.setattr(SimulatedDisk, "sync_file", try_twice)
    monkeypatch.setitem(faults.RATES, "failed file sync", 0.05)

    assert_some_seed_breaks(
        "A snapshot's files are durable", ON_DISK, roles=[PRODUCER], world=WITHOUT_JOURNAL
    )


def test_when_an_overwrite_leaves_rows_the_table_differs_from_its_model(monkeypatch):
    monkeypatch.setattr("queue_tables.kinds.keyed.replace_records", lambda *arguments: None)

    assert_some_seed_breaks("A table equals its model", EVERYWHERE, LOOKED_UP_SUMS, [PRODUCER, OVERWRITER])


@ON_BOTH
def test_without_a_check_of_the_tables_identity_a_dropped_table_takes_writes(monkeypatch, seeds):
    def peek_at_anything(self, snapshot_id):
        data = self._storage.read(path := snapshot_path(snapshot_id))
        return data and Snapshot.from_json(data, path)

    monkeypatch.setattr(LocalStorage, "guard", lambda self, check: None)
    monkeypatch.setattr(ExpiryBoundary, "check_identity", lambda self: None)
    monkeypatch.setattr(Snapshots, "peek", peek_at_anything)
    if seeds is ON_DISK:  # as when the check came before the files were staged
        monkeypatch.setattr(Snapshots, "is_intact", lambda self, snapshot: True)

    assert_some_seed_breaks("A dropped table acknowledges nothing", seeds, world=Namesakes)


def test_without_anchors_a_restore_makes_a_transform_skip_rows(monkeypatch):
    monkeypatch.setattr(Snapshots, "has_had", lambda self, snapshot_id, fingerprint: True)

    assert_some_seed_breaks("After a restore no row is skipped in silence", EVERYWHERE, world=Restores)


def test_when_commit_times_only_rise_a_fast_clock_dates_all_later_commits(monkeypatch, many_wrong_clocks):
    def only_rising(steps, parent, now_ms):
        return max(now_ms, parent.time_ms), steps

    monkeypatch.setattr(draft, "next_commit_time", only_rising)
    monkeypatch.setattr(clock, "next_commit_time", only_rising)

    assert_some_seed_breaks("Commit times are in order and past", ON_DISK, roles=[PRODUCER])


def test_when_watermarks_only_rise_a_fast_clock_makes_all_later_rows_late(monkeypatch, many_wrong_clocks):
    monkeypatch.setattr(draft.Draft, "reset_watermark_if_ahead", lambda self: None)

    assert_some_seed_breaks("A watermark is not far beyond the clock", ON_DISK, roles=[PRODUCER])


def test_when_the_orphan_fence_only_rises_a_fast_clock_stops_all_commits(monkeypatch, many_wrong_clocks):
    monkeypatch.setattr(base, "MAX_STEPS_AFTER_STORM", 3000)
    monkeypatch.setattr(sweep_fence, "SHORTEST_SPAN_MS", 2**63)

    assert_some_seed_breaks(
        "Without faults everyone makes progress",
        ON_DISK,
        roles=[PRODUCER, PRODUCER, SWEEPER],
        world=WITHOUT_JOURNAL,
    )
