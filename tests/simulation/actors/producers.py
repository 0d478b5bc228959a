"""Producers. As with the real one, a commit that fails for good ends the producer."""

import itertools

from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.engine import MarkerChanges, MarkerRule, Overwrite, TableWriter
from queue_tables.errors import CommitFailedError, CommitUnknownError, FencedError
from queue_tables.maintenance.maintainer import MaintenanceReport
from queue_tables.table import maintenance_of, store_of
from tests.simulation.actors.errors import surviving_faults
from tests.simulation.checker.rows import rows_of
from tests.simulation.checker.writers import Batch


def produce(world, process, name=None):
    """Once the faults are off, it stores one more batch and retires."""
    table = world.open(process, world.source)
    writer, random = TableWriter(store_of(table), name), process.random
    if name is not None:
        writer.claim(CommitDeadline(writer.store, world.timeout(process)))
    number, stager = writer.committed.marker or 0, writer.stager
    while True:
        number, is_last = number + 1, world.is_calm
        stager = writer.stager if random.random() < 0.5 else stager  # rows may wait while the schema changes
        try:
            _send(world, process, writer, stager, number, is_last=is_last or random.random() < 0.05)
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
    writer = TableWriter(store_of(world.open(process, world.source)))
    stager = writer.stager
    for number in itertools.count(1):
        process.sleep(process.random.uniform(0, 1.5))
        if world.is_calm:
            break
        stager = writer.stager if process.random.random() < 0.5 else stager
        _send(world, process, writer, stager, number, is_last=True, overwrites=True)
        world.note("overwritten")
    world.retire(process)


def _send(world, process, writer, stager, number, *, is_last, overwrites=False):
    random, check = process.random, world.producers
    ids, definition = world.new_ids(1 if overwrites else random.randint(1, 3)), stager.definition
    records = [
        world.kind.record(random, definition.visible, id_, process.now_ms() - random.randrange(500))
        for id_ in ids
    ]
    if overwrites:
        records = [{**record, "_kind": "+I"} if "_kind" in record else record for record in records]
    batch = Batch(
        writer.producer_id or process.name,
        writer.producer_id is not None,
        number,
        rows_of(records, definition.schema),
    )
    batch.overwrites = overwrites
    staged = stager.stage(stager.check_rows(records))
    if random.random() < 0.2:  # as for a batch that is too large to hold
        stager.write_out(staged)

    deadline = CommitDeadline(writer.store, world.timeout(process))
    rule = _Witness(world, writer.store, batch, definition)
    replacing = Overwrite(force=True) if overwrites else None
    try:
        written = writer.append(
            staged, deadline, replacing=replacing, marker=number, rule=rule, is_last=is_last
        )
    except CommitUnknownError:
        world.note("commit unknown")
        raise
    except (CommitFailedError, FencedError):
        world.note("commit failed")
        check.failed(batch)
        raise
    bucket_ids, bucket_of_row, offsets = written.placement  # of no rows, if they were written out
    places = {
        ids[row]: (bucket_ids[index], None if offsets is None else offsets[row])
        for row, index in enumerate(bucket_of_row)
    }
    check.acknowledged(batch, written.snapshot_id, places)


class _Witness(MarkerRule):
    """A rule that changes nothing, but tells the checker what each attempt is about to commit."""

    def __init__(self, world, store, batch, definition):
        self._world, self._store, self._batch, self._schema_id = world, store, batch, definition.schema.id

    def changes(self, commit):
        world, batch, last = self._world, self._batch, commit.rows.last
        world.producers.attempting(batch, self._store.writer.id, self._store.writer.sequence)
        if (schema := commit.definition.schema).id > self._schema_id:
            batch.is_stale = True
            world.note("rows of an older schema")
            if last is not None and last.schema_id != self._schema_id:
                held_under = world.source.history.schemas_since(0)[last.schema_id]
                batch.restaged[schema.id] = rows_of(last.rows.to_pylist(), held_under)
                world.note("rows staged again")
        return MarkerChanges()
