"""Producers. As with the real one, a commit that fails for good ends the producer."""

import itertools

from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.core.commit.rewrites import Rewrites
from queue_tables.core.write.writer import Writer
from queue_tables.errors import CommitFailedError, CommitUnknownError, FencedError
from queue_tables.maintenance.maintainer import MaintenanceReport
from queue_tables.maintenance.removal import remove_rows
from queue_tables.table import maintenance_of, store_of
from tests.simulation.actors.errors import surviving_faults
from tests.simulation.checker.rows import rows_of
from tests.simulation.checker.writers import Batch


def produce(world, process, name=None):
    """Once the faults are off, it stores one more batch and retires."""
    table = world.open(process, world.source)
    writer, random = Writer(store_of(table), name), process.random
    if name is not None:
        writer.claim(CommitDeadline(writer.store, world.timeout(process)))
    number = writer.mark.marker or 0
    while True:
        number, is_last = number + 1, world.is_calm
        try:
            _send(world, process, writer, number, is_last=is_last or random.random() < 0.05)
        except FencedError:
            world.note("producer fenced")
            process.sleep(random.uniform(0, 2))
            return
        if is_last:
            world.retire(process)
            return
        if random.random() < 0.15:
            with surviving_faults():
                maintenance_of(table).step(MaintenanceReport())
        world.think(process)


def overwrite(world, process):
    """Now and then replaces all rows with one, as `Table.write(overwrite=True, force=True)` does."""
    writer = Writer(store_of(world.open(process, world.source)))
    for number in itertools.count(1):
        process.sleep(process.random.uniform(0, 1.5))
        if world.is_calm:
            break
        _send(world, process, writer, number, is_last=True, overwrites=True)
        world.note("overwritten")
    world.retire(process)


def _send(world, process, writer, number, *, is_last, overwrites=False):
    random, check = process.random, world.producers
    stager = writer.follow_schema() if random.random() < 0.5 else writer.stager
    ids, definition = world.new_ids(1 if overwrites else random.randint(1, 3)), stager.definition
    records = [
        world.kind.record(random, definition.visible, id_, process.now_ms() - random.randrange(500))
        for id_ in ids
    ]
    if overwrites:
        records = [{**record, "_kind": "+I"} if "_kind" in record else record for record in records]
    batch = Batch(
        writer.name or process.name, writer.name is not None, number, rows_of(records, definition.schema)
    )
    batch.overwrites = overwrites
    staged = stager.stage(stager.conform(records))
    if is_written_out := random.random() < 0.2:  # as for a batch that is too large to hold
        stager.write_out(staged)

    def prepare(draft):
        check.attempting(batch, writer.store.writer.id, writer.store.writer.sequence)
        if (schema := draft.definition.schema).id > definition.schema.id:
            batch.is_stale = True
            world.note("rows of an older schema")
            if staged.last is not None and staged.last.schema_id != definition.schema.id:
                held_under = world.source.history.schemas_since(0)[staged.last.schema_id]
                batch.restaged[schema.id] = rows_of(staged.last.rows.to_pylist(), held_under)
                world.note("rows staged again")
        if overwrites:
            remove_rows(writer.store, draft, rewrites, None, force=True)
        return number

    deadline = CommitDeadline(writer.store, world.timeout(process))
    try:
        with Rewrites(writer.store, deadline) as rewrites:
            _, snapshot_id, starts = writer.commit(staged, deadline, prepare=prepare, is_last=is_last)
    except CommitUnknownError:
        world.note("commit unknown")
        raise
    except (CommitFailedError, FencedError):
        world.note("commit failed")
        check.failed(batch)
        raise
    places = {
        ids[row]: (bucket_id, None if start is None else start + index)
        for bucket_id, rows, start in ([] if is_written_out else stager.placements(staged, starts))
        for index, row in enumerate(rows)
    }
    check.acknowledged(batch, snapshot_id, places)
