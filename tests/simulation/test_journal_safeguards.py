"""With a safeguard taken out of the journal, the checker finds a broken promise."""

import threading
from functools import partial
from unittest import mock

import pytest

from queue_tables.core.commit import cuts, protocol
from queue_tables.core.commit.puts import BarrierPut, SnapshotPut
from queue_tables.core.metadata import journal_entries
from queue_tables.core.metadata.expiry_boundary import ExpiryBoundary
from queue_tables.core.metadata.head import Head
from queue_tables.core.metadata.journal import Journal
from queue_tables.core.metadata.journal_entries import JOURNAL_FOLDER
from queue_tables.core.metadata.snapshots import SNAPSHOT_FOLDER
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.commits import CommitRun
from queue_tables.core.write.idempotency_keys import IdempotencyKeys
from queue_tables.storage.local import LocalStorage
from queue_tables.table import store_of
from tests.simulation import faults, world
from tests.simulation.actors import gateways, maintainers, producers, readers
from tests.simulation.object_store import SimulatedStore
from tests.simulation.searching import (
    EVERYWHERE,
    ON_BOTH,
    ON_DISK,
    ON_OBJECT_STORE,
    PRODUCER,
    SLEEPER,
    TAIL,
    assert_some_seed_breaks,
    table_with,
)
from tests.simulation.worlds import base
from tests.simulation.worlds.namesakes import Namesakes
from tests.simulation.worlds.restores import Restores

CUT_OFTEN = table_with({"queue.journal": True, "queue.snapshot-interval": "50 ms"})
CUT_RARELY = table_with({"queue.journal": True, "queue.snapshot-interval": "1 h"})
SCAN = "scan", readers.scan


def set_limit(monkeypatch, name, value):
    (path,) = (path for path in world.LIMITS if path.endswith(f".{name}"))
    monkeypatch.setitem(world.LIMITS, path, [value])


@pytest.fixture
def prompt_trims(monkeypatch):
    set_limit(monkeypatch, "REMOTE_LINGER_SECONDS", 0)


@pytest.fixture
def long_journals(monkeypatch):
    set_limit(monkeypatch, "MAX_ENTRIES", 1000)
    set_limit(monkeypatch, "MAX_REMOTE_ENTRIES", 200)
    set_limit(monkeypatch, "BARRIER_SHARE", 0)
    monkeypatch.setattr(base, "SNAPSHOT_INTERVALS", ["1 h"])


def skip_the_gate_within(monkeypatch, name):
    """Inside this method of the journal, a look at the gate shows what was last seen."""
    method, look, inside = getattr(Journal, name), ExpiryBoundary.look, threading.local()

    def blindly(*arguments):
        with mock.patch.object(inside, "is_blind", True, create=True):
            return method(*arguments)

    monkeypatch.setattr(Journal, name, blindly)
    monkeypatch.setattr(
        ExpiryBoundary, "look", lambda self: self.last_seen if hasattr(inside, "is_blind") else look(self)
    )


def skip_the_readers_sync_of(monkeypatch, folder):
    sync = LocalStorage.sync
    monkeypatch.setattr(LocalStorage, "sync", lambda self, path: path.startswith(folder) or sync(self, path))


@ON_BOTH
def test_without_the_look_after_a_create_a_writer_that_slept_loses_its_rows(monkeypatch, prompt_trims, seeds):
    skip_the_gate_within(monkeypatch, "confirm")

    assert_some_seed_breaks("Acknowledged rows are stored", seeds, roles=[PRODUCER, SLEEPER], world=CUT_OFTEN)


def test_without_the_look_after_a_read_a_stray_entry_is_delivered(monkeypatch, prompt_trims):
    put, worlds = SimulatedStore.put, {}

    def produce_beside_a_reader(world, process):
        worlds[process] = world
        producers.produce(world, process)

    def put_between_two_polls(storage, path, data, *, is_exclusive):
        world = worlds.get(process := storage.runtime)
        if world is None or not path.startswith(JOURNAL_FOLDER):
            return put(storage, path, data, is_exclusive=is_exclusive)
        store = store_of(world.open(process, world.source))
        reader = readers.reading_all(world, store, store.poll_head().ends())
        process.sleep(1)
        is_stored = put(storage, path, data, is_exclusive=is_exclusive)
        reader.fetch()
        reader.take()
        return is_stored

    monkeypatch.setattr(SimulatedStore, "put", put_between_two_polls)
    skip_the_gate_within(monkeypatch, "poll")
    set_limit(monkeypatch, "SNAPSHOT_POLL_SECONDS", 10)

    assert_some_seed_breaks(
        "Delivered rows are the stored ones",
        ON_OBJECT_STORE,
        roles=[PRODUCER, ("producer", produce_beside_a_reader)],
        world=CUT_OFTEN,
    )


@ON_BOTH
@pytest.mark.full
def test_when_the_boundary_follows_the_trim_a_writer_that_slept_loses_its_rows(
    monkeypatch, prompt_trims, seeds
):
    publish, trim = ExpiryBoundary.publish_trimmed_to, cuts.trim

    def delete_first(store):
        first_kept = store.known_head().snapshot.id + 1
        trim(store)
        store.runtime.sleep(3)
        publish(store.snapshots.boundary, first_kept)

    monkeypatch.setattr(ExpiryBoundary, "publish_trimmed_to", lambda self, snapshot_id: None)
    monkeypatch.setattr(cuts, "trim", delete_first)
    monkeypatch.setattr(protocol, "trim", delete_first)

    assert_some_seed_breaks("Acknowledged rows are stored", seeds, roles=[PRODUCER, SLEEPER], world=CUT_OFTEN)


def test_without_the_readers_sync_an_entry_is_delivered_before_it_is_durable(monkeypatch):
    skip_the_readers_sync_of(monkeypatch, JOURNAL_FOLDER)
    monkeypatch.setitem(faults.RATES, "power cut before a sync", 0.2)

    assert_some_seed_breaks(
        "What a user was given is durable", ON_DISK, roles=[PRODUCER, TAIL], world=CUT_RARELY
    )


@pytest.mark.full
def test_without_the_sync_of_anothers_cut_its_entries_are_trimmed_too_soon(monkeypatch):
    skip_the_readers_sync_of(monkeypatch, SNAPSHOT_FOLDER)
    monkeypatch.setitem(faults.RATES, "power cut before a sync", 0.2)

    assert_some_seed_breaks(
        "An entry stays until its snapshot is durable", ON_DISK, roles=[PRODUCER] * 3, world=CUT_OFTEN
    )


def test_when_a_seal_is_enough_for_a_trim_entries_go_before_their_snapshot(monkeypatch):
    def trim_sealed(store):
        sealed = [slot for slot in store.journal.stored_slots() if slot[0] <= store.known_head().sealed_id]
        store.storage.delete(list(map(store.journal.path_of, sealed)))

    monkeypatch.setattr(cuts, "trim", trim_sealed)
    set_limit(monkeypatch, "MAX_ENTRIES", 1)

    assert_some_seed_breaks(
        "An entry stays until its snapshot is durable", ON_DISK, roles=[PRODUCER], world=CUT_RARELY
    )


def test_without_the_previous_entrys_checksum_a_reader_goes_on_through_a_restore(monkeypatch, long_journals):
    monkeypatch.setattr(Head, "checksum", 0)
    monkeypatch.setattr(journal_entries.JournalEntry, "checksum", 0)
    set_limit(monkeypatch, "SNAPSHOT_POLL_SECONDS", 10)
    monkeypatch.setattr(maintainers, "cut_in_passing", mock.Mock())
    monkeypatch.setattr(maintainers, "CHORES", [maintainers.expire])

    assert_some_seed_breaks("After a restore no row is skipped in silence", ON_OBJECT_STORE, world=Restores)


@pytest.mark.full
def test_without_the_writer_in_an_anchor_a_restore_makes_a_transform_skip_rows(monkeypatch, long_journals):
    monkeypatch.setattr(journal_entries, "writer_hash", lambda writer: 0)

    assert_some_seed_breaks("After a restore no row is skipped in silence", EVERYWHERE, world=Restores)


def test_without_the_identity_in_the_folders_name_a_dropped_tables_writer_takes_a_slot(monkeypatch):
    monkeypatch.setattr(
        Journal, "folder", property(lambda self: f"{JOURNAL_FOLDER}/all", mock.Mock()), raising=False
    )

    assert_some_seed_breaks("A namesake does a table no damage", ON_OBJECT_STORE, world=Namesakes)


@ON_BOTH
def test_when_a_barrier_takes_no_slot_its_snapshot_passes_over_entries(monkeypatch, seeds):
    monkeypatch.setattr(BarrierPut, "stage", SnapshotPut.stage)

    assert_some_seed_breaks(
        "A cut holds exactly its entries' rows", seeds, roles=[PRODUCER] * 3, world=CUT_OFTEN
    )


def test_when_nobody_finishes_a_dead_writers_barrier_all_commits_stop(monkeypatch):
    monkeypatch.setattr(TableStore, "finish_barrier", lambda store, head: head)
    monkeypatch.setattr(base, "MAX_STEPS_AFTER_STORM", 2000)

    assert_some_seed_breaks(
        "Without faults everyone makes progress", ON_OBJECT_STORE, roles=[PRODUCER] * 2, world=CUT_OFTEN
    )


def test_without_a_seal_a_snapshot_is_cut_while_others_may_add_to_it(monkeypatch, long_journals):
    monkeypatch.setattr(Head, "sealed_id", Head.snapshot_id)
    monkeypatch.setattr(maintainers, "cut_if_due", cuts.cut)

    assert_some_seed_breaks("A cut follows a seal", EVERYWHERE, roles=[PRODUCER], world=CUT_OFTEN)


def test_when_a_cut_in_doubt_is_withdrawn_its_snapshot_loses_files(monkeypatch):
    attempt = SnapshotPut.attempt
    monkeypatch.setattr(SnapshotPut, "attempt", lambda self: attempt(self) or bool(self.withdraw()))

    assert_some_seed_breaks(
        "A kept snapshot keeps its files", ON_OBJECT_STORE, roles=[PRODUCER], world=CUT_OFTEN
    )


def test_when_writers_never_wait_for_a_cut_the_journal_grows(monkeypatch):
    monkeypatch.setattr(protocol, "MAX_UNCUT_SNAPSHOTS", 1000)
    set_limit(monkeypatch, "MAX_ENTRIES", 1)

    assert_some_seed_breaks("The journal is bounded", ON_DISK, roles=[PRODUCER], world=CUT_RARELY)


def test_without_the_marks_of_a_cuts_commits_time_travel_goes_by_snapshots(monkeypatch, long_journals):
    monkeypatch.setattr(CommitRun, "in_snapshot", lambda store, snapshot: None)

    assert_some_seed_breaks(
        "Time travel goes by single commits", EVERYWHERE, roles=[PRODUCER, SCAN], world=CUT_RARELY
    )


def test_without_its_stored_keys_a_gateway_stores_a_request_twice(monkeypatch):
    find = IdempotencyKeys.find
    monkeypatch.setattr(IdempotencyKeys, "find", lambda self, markers, keys: find(self, markers, keys) and {})
    gateway = "gateway producer", partial(gateways.serve, requests=[])

    assert_some_seed_breaks(
        "A request that is repeated is stored once", [0], roles=[gateway], world=CUT_RARELY
    )
