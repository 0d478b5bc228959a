"""Maintenance, by several processes at once and far more eagerly than any default."""

from queue_tables.core.commit.cutter import cut_if_due, cut_own_commits
from queue_tables.maintenance.maintainer import MaintenanceReport
from queue_tables.maintenance.retention import apply_retention
from queue_tables.table import maintenance_of, store_of
from tests.simulation.actors.errors import surviving_faults


def maintain(world, process, check, chores):
    table = world.open(process, check)
    while not world.is_calm:
        with surviving_faults():
            process.random.choice(chores)(world, table, process.random)
        world.think(process)
    world.retire(process)


def merge(world, table, random):
    table.compact(full=random.random() < 0.3)


def expire(world, table, random):
    table.expire_snapshots(random.choice((None, 1, 1, 2)))


def retain(world, table, random):
    apply_retention(store_of(table))


def sweep(world, table, random):
    if table.remove_orphans(random.choice((0, 0, 1))):
        world.note("orphans swept")


def step(world, table, random):
    maintenance_of(table).step(MaintenanceReport())


def catch_up(world, table, random):
    table.maintain()


def cut_in_passing(store, random):
    """What a writer's background job does, or the closing of another producer in its process."""
    with surviving_faults():
        if random.random() < 0.05:
            cut_own_commits(store)
        elif random.random() < 0.5:
            cut_if_due(store)


CHORES = (merge, expire, retain, sweep, step, catch_up)
