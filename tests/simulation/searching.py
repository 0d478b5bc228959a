"""Searching for a seed that breaks a promise, once a safeguard has been removed."""

from functools import partial

import pytest

from queue_tables.errors import QueueTablesError
from tests.simulation.actors import alterers, maintainers, members, producers, readers, taggers
from tests.simulation.checker.violation import BrokenPromiseError
from tests.simulation.kinds import APPEND
from tests.simulation.world import simulate
from tests.simulation.worlds.one_table import OneTable

ON_DISK, ON_OBJECT_STORE = range(0, 1000, 2), range(1, 1000, 2)
EVERYWHERE = range(1000)
PRODUCER, TAGGER = ("producer", producers.produce), ("tagger", taggers.tag)
ALTERER, RESCALER = ("alterer", alterers.alter), ("rescaler", alterers.rescale)
OVERWRITER = "overwriting producer", producers.overwrite
SWEEPER = (
    "maintainer",
    lambda world, process: maintainers.maintain(world, process, world.source, [maintainers.sweep]),
)
TAIL = "tail", readers.follow
NAMED = "named producer", partial(producers.produce, name="named")
MEMBER = "member", partial(members.consume, consumer_id="group", pin="snapshot")
EXPIRER = (
    "maintainer",
    lambda world, process: maintainers.maintain(world, process, world.source, [maintainers.expire]),
)
ON_BOTH = pytest.mark.parametrize("seeds", [ON_DISK, ON_OBJECT_STORE], ids=["disk", "object store"])


def produce_hesitantly(world, process):
    process.hesitates = True
    producers.produce(world, process)


SLEEPER = "producer", produce_hesitantly


def table_with(options):
    """The world of a new append table."""
    return partial(OneTable, kinds=[APPEND], options=options, is_old=False)


def assert_some_seed_breaks(promise, seeds, kind=APPEND, roles=None, world=None):
    """A seed may first trip over another consequence of the same damage, so the search goes on."""
    for seed in seeds:
        failure = simulate(seed, kinds=[kind], roles=roles, world=world).failure
        if isinstance(failure, BrokenPromiseError) and str(failure).startswith(promise):
            return
        if not isinstance(failure, BrokenPromiseError | QueueTablesError | None):
            raise failure
    pytest.fail(f"No seed broke the promise {promise!r}.")
