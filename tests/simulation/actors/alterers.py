"""People who change the table while it is in use. An unknown outcome ends the process, as its put may yet land."""

import pyarrow as pa

from queue_tables.errors import AlreadyExistsError, InvalidArgumentError, NotFoundError
from queue_tables.table import store_of
from queue_tables.times import to_datetime
from tests.simulation.checker.rows import FIXED_COLUMNS
from tests.simulation.checker.schemas import Change
from tests.simulation.checker.violation import require
from tests.simulation.kinds import MAX_BUCKETS

_NAMES = ("a", "b", "c")  # few, so that they are used again
_WIDER = {pa.int32(): pa.int64(), pa.int64(): pa.float64()}


def alter(world, process):
    table, random = world.open(process, world.source), process.random
    while not world.is_calm:
        types = {field.name: field.type for field in table.schema if field.name not in FIXED_COLUMNS}
        name, free = random.choice(_NAMES), [name for name in _NAMES if name not in types]
        if name not in types:
            kind = random.choice(list(_WIDER))
            _ask(world, process, Change("add", name, kind), table.add_column, name, kind)
        elif types[name] in _WIDER and random.random() < 0.4:
            kind = _WIDER[types[name]]
            _ask(world, process, Change("widen", name, kind), table.widen_column, name, kind)
        elif free and random.random() < 0.5:
            _ask(world, process, Change("rename", name, free[0]), table.rename_column, name, free[0])
        else:
            _ask(world, process, Change("drop", name), table.drop_column, name)
        since_id = world.source.schemas.acknowledged_id
        world.source.schemas.check_reported(world.open(process, world.source).schema, since_id)
        world.think(process)
    world.retire(process)


def rescale(world, process):
    table = world.open(process, world.source)
    while not world.is_calm:
        buckets = process.random.randint(1, MAX_BUCKETS)
        change = Change("rescale", value=buckets)
        _ask(world, process, change, lambda buckets: table.rescale(buckets, force=True), buckets)
        process.sleep(process.random.uniform(0, 1.5))
    world.retire(process)


def switch_journal(world, process):
    """Upgrades the table if it is of format version 1, and then turns its journal off and on."""
    table = world.open(process, world.source)
    while not world.is_calm:
        process.sleep(process.random.uniform(0, 1.5))
        definition = store_of(table).definition
        if definition.may_journal:
            is_on = not definition.has_journal
            _ask(world, process, Change("journal", value=is_on), table.set_options, {"queue.journal": is_on})
        else:
            _ask(world, process, Change("upgrade"), table.upgrade)
    world.retire(process)


def roll_back(world, process):
    check = world.source
    table = world.open(process, check)
    while not world.is_calm:
        process.sleep(process.random.uniform(0, 1.5))
        if not check.history.revealed_id:
            continue
        tagged = [tag.snapshot_id for tag in check.tags.stored.values()]
        target_id = process.random.choice(
            [*tagged, max(1, check.history.revealed_id - process.random.randrange(4))]
        )
        check.history.rollbacks[process] = point = target_id
        is_timed = not (check.history.definition.is_keyed or world.may_have_a_wrong_clock)
        is_timed = is_timed and process.random.random() < 0.5
        if is_timed and (commit := check.history.last_of_its_time(process.random)):
            check.history.rollbacks[process], point = commit, to_datetime(commit.time_ms)
            target_id = commit.snapshot_id
        try:
            snapshot_id = table.rollback(point, force=True)
        except NotFoundError:
            require(target_id < check.expiry_marks["boundary"], "A kept snapshot can be restored", target_id)
        else:
            check.history.reveal(snapshot_id)
            is_stored = check.history.versions[snapshot_id].process is process
            require(is_stored, "An acknowledged rollback is stored", snapshot_id)
            world.note("rolled back")
    world.retire(process)


def _ask(world, process, change, method, *arguments):
    check, since_id = world.source.schemas, world.source.history.revealed_id
    check.asking(process, change)
    try:
        method(*arguments)
    except (AlreadyExistsError, InvalidArgumentError):  # another change came first
        check.refused(change)
    else:
        check.acknowledged(change, since_id)
