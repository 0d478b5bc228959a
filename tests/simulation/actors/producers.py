"""Producers. As with the real one, a commit that fails for good ends the producer."""

import itertools

import pyarrow as pa

from producers._batch import ProducerBatch, commit_batches
from queue_tables.core.commit.cutter import cut_own_commits
from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.engine import MarkerRule, Overwrite, TableWriter
from queue_tables.errors import CommitUnknownError, FencedError, QueueTablesError
from queue_tables.maintenance.maintainer import MaintenanceReport
from queue_tables.table import maintenance_of, store_of
from tests.simulation.actors.errors import surviving_faults
from tests.simulation.actors.maintainers import cut_in_passing
from tests.simulation.checker.rows import rows_of
from tests.simulation.checker.writers import Batch


def produce(world, process, name=None):
    """Once the faults are off, it stores one more batch and retires."""
    table = world.open(process, world.source)
    random = process.random
    uses_journal = random.random() < 0.85
    writer = CheckedWriter(world, store_of(table), name, uses_journal=uses_journal)
    if name is not None:
        writer.claim(CommitDeadline(writer.store, world.timeout(process)))
    number, stager = writer.committed.marker or 0, writer.stager
    is_hasty = uses_journal and random.random() < 0.6  # so that many commits share a snapshot
    while True:
        number, is_last = number + 1, world.is_calm
        stager = writer.stager if random.random() < 0.5 else stager  # rows may wait while the schema changes
        try:
            _send(world, process, writer, stager, number, is_last=is_last or random.random() < 0.05)
        except FencedError:
            world.note("producer fenced")
            process.sleep(random.uniform(0, 2))
            return
        if is_hasty and not is_last and writer.store.definition.has_journal and random.random() < 0.8:
            continue
        cut_in_passing(writer.store, random)
        if is_last:
            if random.random() < 0.5:
                cut_own_commits(writer.store)
                world.source.journal.check_closed(writer.store.writer.id)
            world.retire(process)
            return
        if random.random() < 0.15:
            with surviving_faults():
                maintenance_of(table).step(MaintenanceReport())
        world.think(process)


def overwrite(world, process):
    """Now and then replaces all rows with one, as `Table.write(overwrite=True, force=True)` does."""
    writer = CheckedWriter(world, store_of(world.open(process, world.source)))
    stager = writer.stager
    for number in itertools.count(1):
        process.sleep(process.random.uniform(0, 1.5))
        if world.is_calm:
            break
        stager = writer.stager if process.random.random() < 0.5 else stager
        _send(world, process, writer, stager, number, is_last=True, overwrites=True)
        world.note("overwritten")
    world.retire(process)


def new_records(world, process, schema, count):
    random = process.random
    return [
        world.kind.record(random, schema, id_, process.now_ms() - random.randrange(500))
        for id_ in world.new_ids(count)
    ]


def _send(world, process, writer, stager, number, *, is_last, overwrites=False):
    random, definition = process.random, stager.definition
    records = new_records(world, process, definition.visible, 1 if overwrites else random.randint(1, 3))
    if overwrites:
        records = [{**record, "_kind": "+I"} if "_kind" in record else record for record in records]
    rows, is_named = rows_of(records, definition.schema), writer.producer_id is not None
    batch = Batch(writer.producer_id or process.name, is_named, number, rows, overwrites)
    writer.describe = lambda staged: (batch, definition)
    deadline = CommitDeadline(writer.store, world.timeout(process))
    if not overwrites and random.random() < 0.4:
        buffered = [_buffered(stager, record, random) for record in records]
        buffered[-1].marker, buffered[-1].is_last = number, is_last
        snapshot_id, placement = commit_batches(writer, buffered, deadline)
        world.note("batches shared a commit")
    else:
        staged = stager.stage(stager.check_rows(records))
        if random.random() < (
            0.05 if definition.has_journal else 0.2
        ):  # as for a batch that is too large to hold
            stager.write_out(staged)
        replacing = Overwrite(force=True) if overwrites else None
        written = writer.append(staged, deadline, replacing=replacing, marker=number, is_last=is_last)
        snapshot_id, placement = written.snapshot_id, written.placement
    world.producers.acknowledged([record["id"] for record in records], snapshot_id, placement)


def _buffered(stager, record, random):
    """As `send` or `send_batch` leaves it in a producer's buffer."""
    if random.random() < 0.5:
        return ProducerBatch(stager, acks=None, table=pa.concat_tables(stager.check_rows([record])))
    fields = {name: value for name, value in record.items() if name != "_kind"}
    values = stager.check_record(fields, record.get("_kind", "+I"))[0]
    return ProducerBatch(stager, acks=None, values=list(values), record_count=1)


class CheckedWriter(TableWriter):
    """Tells the checker of each attempt and each failure.

    `describe` is given staged rows, and returns their batch and the definition that they were checked under.
    """

    describe = None

    def __init__(self, world, store, producer_id=None, *, uses_journal=False):
        super().__init__(store, producer_id, uses_journal=uses_journal)
        self._world = world

    def append(self, staged, deadline, *, rule=None, **options):
        world, (batch, definition) = self._world, self.describe(staged)
        witness = _Witness(world, self.store, batch, definition, rule or MarkerRule())
        try:
            return super().append(staged, deadline, rule=witness, **options)
        except CommitUnknownError:
            world.note("commit unknown")
            raise
        except QueueTablesError:
            world.note("commit failed")
            world.producers.failed(batch)
            raise


class _Witness(MarkerRule):
    """Follows another rule, and tells the checker what each attempt is about to commit."""

    def __init__(self, world, store, batch, definition, rule):
        self._world, self._store, self._batch, self._schema_id = world, store, batch, definition.schema.id
        self._rule = rule

    def check(self, stored):
        self._rule.check(stored)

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
        return self._rule.changes(commit)
