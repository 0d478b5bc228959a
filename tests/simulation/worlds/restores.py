"""A transform's input or output is restored from an older copy, time after time, while the other goes on.

Whoever gets an error applies its remedy. In the end the output must have the result of every row of the input.
Every client is stopped for a restore, except for readers of the input, which are forgotten.
"""

from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.core.groups.member import GroupMember
from queue_tables.core.read.tail import Tail
from queue_tables.errors import FencedError, HistoryMismatchError, QueueTablesError
from queue_tables.table import store_of
from queue_tables.writer.transforms import AlreadyTransformedError, TransformStep, TransformWriter
from tests.simulation.actors import maintainers
from tests.simulation.actors.errors import surviving_faults
from tests.simulation.checker.violation import require
from tests.simulation.checker.warehouse import folder_of
from tests.simulation.object_store import MAX_PUT_DELAY_SECONDS
from tests.simulation.worlds.base import World, eager_maintenance, journal_options, write_in_any_way

_INPUT, _OUTPUT, _CONSUMER_ID = "default.input", "default.output", "copy"
_NO_SKIP = "After a restore no row is skipped in silence"


class Restores(World):
    def __init__(self, scheduler, *, is_on_disk):
        super().__init__(scheduler, is_on_disk=is_on_disk)
        self._settling_seconds = 0 if is_on_disk else MAX_PUT_DELAY_SECONDS
        self._is_stopped = self._needs_reset = False
        self._restored_at = []  # for each restore of the input, an id between those sent before and after it
        self._readings = []  # for each life of a reader, the ids that it went on from or was given
        self._copied = {}  # by bucket and offset, the last id that the transform was given
        for name in (_INPUT, _OUTPUT):
            options = eager_maintenance(self._random) | journal_options(self._random)
            self.catalog(self._director).create_table(name, {"id": int}, buckets=2, options=options)

    def cast(self):
        roles = [("producer", Restores._produce)] * self._random.randint(1, 2)
        roles += [("maintainer", Restores._maintain)] * self._random.randint(0, 1)
        roles.append(("forgotten reader", Restores._read))
        return [*roles, ("transformer", Restores._transform), ("restoring producer", Restores._restore)]

    def finish(self):
        tables = [self.catalog(self._director).table(name) for name in (_INPUT, _OUTPUT)]
        given, results = (table.read()["id"].to_pylist() for table in tables)
        require(set(given) <= set(results), _NO_SKIP, given, results)
        is_once = self._scheduler.events["position reset"] or len(results) == len(set(results))
        require(is_once, "Only a reset repeats a result", results)
        for ids in self._readings:
            if lost := set(ids) - set(given):
                restored_at = next((id_ for id_ in self._restored_at if id_ > min(lost)), 0)
                require(max(ids) < restored_at, _NO_SKIP, ids, lost)
        for table in tables:
            table.verify()

    def _open(self, process, name):
        while self._is_stopped:
            process.sleep(0.5)
        return self.catalog(process).table(name)

    def _produce(self, process):
        table = self._open(process, _INPUT)
        while not self.is_calm:
            self._write(table, process.random)
            maintainers.cut_in_passing(store_of(table), process.random)
            self.think(process)
        self.retire(process)

    def _write(self, table, random):
        write_in_any_way(table, [{"id": id_} for id_ in self.new_ids(random.randint(1, 3))], random)

    def _maintain(self, process):
        table = self._open(process, process.random.choice((_INPUT, _OUTPUT)))
        while not self.is_calm:
            with surviving_faults():
                process.random.choice(maintainers.CHORES)(self, table, process.random)
            self.think(process)
        self.retire(process)

    def _read(self, process):
        restores, ids = len(self._restored_at), []
        self._readings.append(ids)
        try:
            store = store_of(self._open(process, _INPUT))
            tail = Tail(store, None, 2**20)
            tail.assign(range(store.bucket_count()), {})
            while not self.is_calm:
                store.poll_head(tail.read_ahead)
                tail.fetch()
                while batch := tail.peek():
                    ids += batch.rows["id"].to_pylist()
                    tail.advance(len(batch.rows))
                process.sleep(process.random.expovariate(2))
        except QueueTablesError:
            if len(self._restored_at) == restores:
                raise
            self.note("restored under a reader")
        else:
            self.retire(process)

    def _restore(self, process):
        """It counts among the producers, as the transform cannot finish before it."""
        try:
            while not self.is_calm:
                process.sleep(process.random.uniform(0, 1))
                folder = folder_of(process.random.choice((_INPUT, _OUTPUT)))
                backup = self.medium.back_up(folder)
                process.sleep(process.random.uniform(0, 2))
                self._is_stopped = True
                self.stop_everyone(but=("restoring producer", "forgotten reader"))
                process.sleep(self._settling_seconds)
                self.medium.restore(folder, backup)
                self._restored_at += self.new_ids(folder == folder_of(_INPUT))
                self.note("table restored")
                table = self.catalog(process).table(_INPUT)
                for _ in range(process.random.choice((0, 10))):  # it has grown again when the others are back
                    self._write(table, process.random)
                self._is_stopped = False
        finally:
            self._is_stopped = False
        self.retire(process)

    def _transform(self, process):
        table, output = (self._open(process, name) for name in (_INPUT, _OUTPUT))
        if self._needs_reset:
            self.note("position reset")
            table.reset_consumer(_CONSUMER_ID, "earliest", force=True)
            self._needs_reset = False
        try:
            self._copy_rows(process, store_of(table), store_of(output))
        except HistoryMismatchError:
            require(self._scheduler.events["table restored"], "Only a restore voids a position")
            self._needs_reset = True
        except (AlreadyTransformedError, FencedError):  # a late put of an earlier life has landed
            return

    def _copy_rows(self, process, store, output):
        member, tail = (
            GroupMember(store, _CONSUMER_ID, 0.4, None, self.timeout(process)),
            Tail(store, None, 2**20),
        )
        membership = member.join("earliest", process.random.choice(("snapshot", "rows")))
        while len(membership.epochs) < store.bucket_count():
            self.think(process)
            membership = member.tick()
        writer = TransformWriter(store, member.consumer_id, membership.generation, output)
        stored, offsets = writer.stored_offsets(), membership.offsets
        tail.assign(
            membership.epochs,
            {key: max(stored.get(key, 0), offsets.get(key, 0)) for key in sorted({*stored, *offsets})},
        )
        ids = [self._copied[key, offset - 1] for key, offset in tail.delivered.items() if offset]
        self._readings.append(ids)
        while True:
            is_last = self.has_all_rows
            store.head()
            tail.fetch()
            while batch := tail.peek():
                for offset, id_ in enumerate(batch.rows["id"].to_pylist(), batch.start):
                    self._copied[batch.bucket_id, offset] = id_
                    ids.append(id_)
                step = TransformStep(
                    {batch.bucket_id: batch.start}, {batch.bucket_id: batch.next_offset}, tail.buckets, None
                )
                staged = writer.stager.stage([batch.rows])
                writer.commit_step(staged, step, CommitDeadline(output, self.timeout(process)))
                tail.advance(len(batch.rows))
            maintainers.cut_in_passing(output, process.random)
            member.offer(tail.delivered, membership.epochs)
            member.flush()
            if is_last and tail.is_caught_up:
                self.retire(process)
                return
            self.think(process)
