"""`upgrade` moves a table of 0.1.0 on, at any kill and beside running clients. That stops 0.1.0's own."""

import asyncio
import itertools
import os
import shutil
import signal
from datetime import UTC, datetime

import pytest

from consumers import Consumer
from producers import Producer
from queue_tables import Catalog, QueueTablesError, UnsupportedFeatureError
from tests.compatibility.test_beside_release import COLUMNS, consumed, every_shape, read, rows
from tests.interop.observing import take
from tests.queue_cli.running import Qtab
from tests.queue_tables.harness import PROCESSES, WatchedDisk, catalog_at, numbers, stored
from tests.queue_tables.journal.helpers import Appender

pytestmark = pytest.mark.xdist_group("release")

CALLS = [
    ("read",),
    ("write", rows(9, 10)),
    ("maintain",),
    ("compact", True),
    ("expire_snapshots", 1),
    ("remove_orphans", 0),
    ("rollback", "early"),
    ("create_tag", "late"),
    ("set_options", {"write-only": True}),
    ("reset_consumer", "billing", "latest"),
    ("verify",),
]


def refused():
    return pytest.raises(UnsupportedFeatureError, match=r"format-version` 2\. Upgrade")


def version_of(table):
    return table.options["queue.format-version"]


def contents(table):
    return {path: path.read_bytes() for path in stored(table)}


@every_shape
def test_a_table_that_we_only_use_stays_one_that_the_release_can(old, new, tmp_path, shape):
    old.create("t", COLUMNS, **shape)

    new.produce("t", "importer", rows(0, 3))
    new.call("t", "set_options", {"snapshot.time-retained": "1 h"})
    new.call("t", "maintain")

    assert consumed(new) == read(old) == rows(0, 3)
    assert not stored(Catalog(tmp_path).table("t"), "queue/journal/**/*")


@every_shape
def test_the_release_cannot_open_a_new_table(old, new, shape):
    new.create("t", COLUMNS, **shape)

    with refused():
        read(old)


@every_shape
def test_the_releases_open_table_changes_nothing_once_it_is_upgraded(old, new, tmp_path, shape):
    old.create("t", COLUMNS, **shape)
    old.write_each("t", rows(0, 2))
    old.call("t", "create_tag", "early")
    assert consumed(old) == rows(0, 2)

    new.call("t", "upgrade")
    new.produce("t", "importer", rows(2, 4))
    before = contents(Catalog(tmp_path).table("t"))

    for call in CALLS:
        with refused():
            old.call("t", *call)
    with refused():
        old.produce("t", "importer", rows(2, 6))
    with refused():
        consumed(old)
    assert contents(Catalog(tmp_path).table("t")) == before
    assert consumed(new) == rows(2, 4)


async def test_the_releases_running_clients_stop_and_ours_go_on_from_there(old, tmp_path):
    old.create("t", COLUMNS)
    old.start_clients("t")
    table = Catalog(tmp_path).table("t")
    try:
        assert (old.send({"n": 0, "v": 1}), old.receive()) == (0, {"n": 0, "v": 1})
        table.upgrade()
        async with Producer(table) as producer:
            await producer.send_and_wait({"n": 1, "v": 1})
            with pytest.raises(QueueTablesError, match="Upgrade queue_tables"):
                old.send({"n": -1, "v": 1})
            with refused():
                old.receive()
    finally:
        old.stop_clients()

    async with Consumer(table, "running", follow=False) as consumer:
        assert [record.value async for record in consumer] == rows(1, 2)
    assert numbers(table) == [0, 1]
    table.verify()


@pytest.mark.parametrize("key", [{}, {"primary_key": "n"}], ids=["append", "keyed"])
async def test_our_running_clients_go_on_through_an_upgrade(old, tmp_path, key):
    old.create("t", COLUMNS, **key)
    producer = Producer(Catalog(tmp_path).table("t"), "importer")
    async with producer, Consumer(Catalog(tmp_path).table("t"), "billing") as consumer:
        acks = [await producer.send_and_wait(row) for row in rows(0, 3)]
        upgrading = asyncio.create_task(asyncio.to_thread(Catalog(tmp_path).table("t").upgrade))
        while not upgrading.done():
            acks.append(await producer.send_and_wait({"n": len(acks), "v": 1}))
        await upgrading
        acks += [await producer.send_and_wait(row) for row in rows(len(acks), len(acks) + 5)]
        records = await take(consumer, len(acks))
        assert bool(stored(Catalog(tmp_path).table("t"), "queue/journal/**/*")) == (not key)

    assert [record.value for record in records] == rows(0, len(acks))
    assert [record.offset for record in records] == [*range(len(acks))]
    assert key or [ack.offset for ack in acks] == [*range(len(acks))]
    Catalog(tmp_path).table("t").verify()


FIRST_USES = {
    "read": lambda table, _: table.read().num_rows,
    "at a time": lambda table, now: table.read(timestamp=now).num_rows,
    "at a snapshot": lambda table, _: table.read(snapshot=3).num_rows,
    "tag": lambda table, _: (table.create_tag("all"), table.read(tag="all").num_rows)[1],
    "changes": lambda table, _: 1 + table.changes(1).num_rows,
    "offsets": lambda table, _: sum(table.offsets()["end_offset"].to_pylist()),
    "compact": lambda table, _: (table.compact(), sum(table.files()["rows"].to_pylist()))[1],
    "rollback": lambda table, now: (table.rollback(now), table.read().num_rows)[1],
}


@pytest.mark.parametrize("use", FIRST_USES)
def test_a_handle_from_before_the_upgrade_sees_the_journal_at_its_first_use(old, tmp_path, use):
    old.create("t", COLUMNS)
    old.write_each("t", rows(0, 1))
    early = Catalog(tmp_path).table("t")
    (table := Catalog(tmp_path).table("t")).upgrade()
    appender = Appender(table)
    for row in rows(1, 3):
        appender.append(row)

    assert FIRST_USES[use](early, datetime.now(UTC)) == 3


async def test_a_journal_that_was_turned_off_before_the_upgrade_stays_off(old, tmp_path):
    old.create("t", COLUMNS)
    table = Catalog(tmp_path).table("t")
    table.set_options({"queue.journal": False})
    old.write_each("t", rows(0, 1))

    table.upgrade()

    async with Producer(table) as producer:
        await producer.send_and_wait({"n": 1, "v": 1})
        assert (version_of(table), table.files().num_rows) == ("2", 2)


class FatalDisk(WatchedDisk):
    """Kills its process before one of the steps that change the folder."""

    def __init__(self, steps):
        super().__init__()
        self._steps_left = steps
        for name in ("create", "link", "unlink"):
            setattr(self, name, self._counted(getattr(self, name)))

    def _counted(self, step):
        def run(*arguments):
            if not self._steps_left:
                os.kill(os.getpid(), signal.SIGKILL)
            self._steps_left -= 1
            return step(*arguments)

        return run


def upgrade_until_killed(warehouse, steps):
    catalog_at(warehouse, disk=FatalDisk(steps)).table("t").upgrade()


def test_a_kill_at_any_step_leaves_the_table_in_one_version_or_the_other(old, new, tmp_path):
    old.create("t", COLUMNS)
    old.produce("t", "importer", rows(0, 2))
    outcomes = set()

    for steps in itertools.count():
        warehouse = tmp_path.with_name(f"{tmp_path.name}-{steps}")
        shutil.copytree(tmp_path / "default.db", warehouse / "default.db")
        process = PROCESSES.Process(target=upgrade_until_killed, args=(warehouse, steps))
        process.start()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            break
        old.open(warehouse)
        new.open(warehouse)
        new.produce("t", "importer", rows(0, 3))
        outcomes.add(version := version_of(Catalog(warehouse).table("t")))
        if version == "1":
            old.produce("t", "importer", rows(0, 4))
        else:
            with refused():
                read(old)
        new.call("t", "upgrade")
        new.produce("t", "importer", rows(0, 5))
        new.call("t", "verify")
        assert (version_of(Catalog(warehouse).table("t")), read(new)) == ("2", rows(0, 5))

    assert (process.exitcode, outcomes) == (0, {"1", "2"})


def test_qtab_upgrade_says_what_it_did_and_changes_nothing_the_second_time(old, tmp_path):
    old.create("t", COLUMNS)
    qtab, result = Qtab(tmp_path), {"table": "default.t", "format_version": 2}

    assert qtab("upgrade", "t") == [result | {"upgraded": True}]
    before = contents(Catalog(tmp_path).table("t"))

    assert qtab("upgrade", "t") == [result | {"upgraded": False}]
    assert contents(Catalog(tmp_path).table("t")) == before
