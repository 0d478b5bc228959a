"""What every run has. A seed chooses the storage, the actors and the faults; then there are three phases.

In the storm, faults strike. In the calm there are none, and every actor must finish its work. In the end one
process reads and verifies everything.
"""

import itertools
from contextlib import suppress
from functools import partial

from queue_tables.catalog import catalog_on
from queue_tables.engine import TableWriter
from queue_tables.table import store_of
from tests.simulation.actors.errors import surviving_faults
from tests.simulation.checker.violation import require
from tests.simulation.checker.warehouse import WarehouseCheck
from tests.simulation.disk import Drive
from tests.simulation.faults import Faults
from tests.simulation.object_store import Bucket
from tests.simulation.scheduler import Killed, Process

MAX_STEPS_AFTER_STORM = 50_000
SNAPSHOT_INTERVALS = ("50 ms", "500 ms", "2 s", "1 h")
BARRIER_SHARE = 0.3  # of the calls of `write_in_any_way`
_LONGER_THAN_ANY_HOLD_SECONDS = 7 * 3600


class World:
    """A subclass has `cast`, which gives pairs of a name and an actor, and `finish`, with the last checks."""

    def __init__(self, scheduler, *, is_on_disk):
        self._scheduler, self._random, self.note = scheduler, scheduler.random, scheduler.note
        self._check = WarehouseCheck(scheduler)
        self._faults = Faults(scheduler, self._cut_power if is_on_disk else None)
        self.medium = (Drive if is_on_disk else Bucket)(scheduler, self._faults, self._check)
        self._director = Process(scheduler, "director")
        self._at_work = {}  # by role, its process
        self._ids = itertools.count()
        self._skew_seconds = self._random.choice((0, 0.3, 3))
        self._think_seconds = self._random.choice((0.03, 0.1, 0.3))
        self.is_calm = False

    @property
    def has_all_rows(self):
        return self.is_calm and not any("producer" in role for role in self._at_work)

    @property
    def has_had_a_wrong_clock(self):
        return bool(self._scheduler.events["clock set wrong"])

    @property
    def may_have_a_wrong_clock(self):
        return self._faults.is_possible("clock set wrong")

    def catalog(self, process):
        return catalog_on(self.medium.storage_for(process))

    def new_ids(self, count):
        return list(itertools.islice(self._ids, count))

    def think(self, process):
        process.sleep(process.random.expovariate(1 / (0.3 if self.is_calm else self._think_seconds)))

    def timeout(self, process):
        return 30 if self.is_calm else process.random.choice((0.1, 1, 30, 30))

    def retire(self, process):
        del self._at_work[process.name.partition("#")[0]]

    def stop_everyone(self, but=()):
        """`but` has the names of roles."""
        for role, process in self._at_work.items():
            if process is not None and not role.startswith(but):
                process.is_dead = True

    def run(self, storm_steps, roles):
        for index, (name, actor) in enumerate(roles or self.cast()):
            self._at_work[f"{name} {index}"] = None
            self._scheduler.spawn(partial(self._keep_running, f"{name} {index}", actor))
        self._faults.is_on = True
        while len(self._scheduler.trace) < storm_steps:
            self._director.sleep(0.5)
        self.note("calm")
        self._faults.is_on, self.is_calm = False, True
        while self._at_work:
            is_stuck = len(self._scheduler.trace) > storm_steps + MAX_STEPS_AFTER_STORM
            require(not is_stuck, "Without faults everyone makes progress", *self._at_work)
            self._director.sleep(0.5)
        self._director.sleep(_LONGER_THAN_ANY_HOLD_SECONDS)
        self.finish()

    def _keep_running(self, role, actor):
        # Some come late, to a table that has been merged, expired and trimmed.
        self._scheduler.wait(0 if "producer" in role else self._random.choice((0, 3)) * self._random.random())
        for life in itertools.count():
            if role not in self._at_work or self._scheduler.is_halted:
                return
            skew_seconds = self._skew_seconds * self._random.uniform(-1, 1)
            process = self._at_work[role] = Process(self._scheduler, f"{role}#{life}", skew_seconds)
            with suppress(Killed), surviving_faults():
                actor(self, process)
            self._scheduler.wait(self._random.uniform(0, 0.3))

    def _cut_power(self):
        self.stop_everyone()
        self.medium.cut_power()
        self._check.after_power_cut()


def journal_options(random):
    """For an append table, which mostly has a journal."""
    interval = random.choice(SNAPSHOT_INTERVALS)
    return {"queue.journal": random.random() < 0.85, "queue.snapshot-interval": interval}


def write_in_any_way(table, records, random):
    """With `Table.write`, or through the journal as a producer does."""
    if random.random() < BARRIER_SHARE:
        table.write(records)
        return
    writer = TableWriter(store_of(table), uses_journal=True)
    stager, pieces = writer.check(records)
    writer.append(stager.stage(pieces))


def eager_maintenance(random):
    """Table options that make clean-up race with everything else."""
    return {
        "snapshot.num-retained.min": 1,
        "snapshot.num-retained.max": random.choice((1, 3, 100)),
        "snapshot.time-retained": random.choice(("0 ms", "1 s")),
        "snapshot.expire.limit": random.choice((2, 1000, 1000)),
        "queue.max-pinned-snapshots": random.choice((1, 3, 10_000)),
        "queue.orphan-age": random.choice(("2 s", "1 d")),
    }
