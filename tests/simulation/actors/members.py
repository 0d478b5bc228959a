"""Members of a consumer group, which hand buckets over as the real consumer's coordinator does."""

from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.core.groups.member import GroupMember
from queue_tables.errors import NotFoundError, OffsetGoneError
from queue_tables.table import store_of
from queue_tables.writer.transforms import AlreadyTransformedError, TransformStep, TransformWriter
from tests.simulation.actors.errors import surviving_faults
from tests.simulation.actors.maintainers import cut_in_passing
from tests.simulation.actors.readers import CheckedTail
from tests.simulation.checker.readers import ReaderCheck
from tests.simulation.kinds import COLUMNS

_SESSION_SECONDS = (0.4, 1.5)  # with the short one, living members are often taken for dead


class Member:
    names = None  # of the columns that it reads

    def __init__(self, world, process, consumer_id, pin):
        self.world, self.process, self._pin = world, process, pin
        self.store = store_of(world.open(process, world.source))
        self._check = world.source.group(consumer_id)
        session_seconds = process.random.choice(_SESSION_SECONDS)
        self.member = GroupMember(self.store, consumer_id, session_seconds, None, world.timeout(process))
        self.reader = CheckedTail(self.store, ReaderCheck(world.source, self._check, self.names), self.names)
        self._held, self._released = {}, {}  # epochs by bucket

    def run(self):
        """Retires once the group has caught up with producers that have retired."""
        world, random = self.world, self.process.random
        self.member.join("earliest", self._pin)
        self._check.joined()
        while not (world.has_all_rows and self._check.is_caught_up):
            self._reconcile()
            self._consume()
            world.think(self.process)
            is_within_a_state = any(offset < 0 for offset in self.reader.tail.delivered.values())
            if not world.is_calm and random.random() < (0.5 if is_within_a_state else 0.03):
                self.member.leave()
                return
            with surviving_faults():
                self.member.flush() if random.random() < 0.1 else self.member.tick()
        world.retire(self.process)

    def handle(self):
        self.reader.take()

    def _consume(self):
        try:
            self.reader.fetch()
        except OffsetGoneError as error:
            self.reader.check.gone(error)
        except NotFoundError:
            self.reader.check.state_gone()
        self.handle()
        self._check.offered(self.reader.tail.delivered, self._held)
        self.member.offer(self.reader.tail.delivered, self._held)

    def _reconcile(self):
        membership = self.member.membership
        epochs, planned = membership.epochs, membership.planned
        self._check.saw(self.process, membership)
        if lost := [bucket for bucket, epoch in self._held.items() if epochs.get(bucket) != epoch]:
            self.world.note("lease lost")
            self._drop(lost)
        usable = {bucket: epoch for bucket, epoch in epochs.items() if self._released.get(bucket) != epoch}
        if leaving := {bucket: epoch for bucket, epoch in usable.items() if bucket not in planned}:
            self.world.note("bucket handed over")
            self.member.offer({}, leaving, release=leaving)
            self._released.update(leaving)
            self._drop(leaving)
        if gained := {
            bucket: usable[bucket] for bucket in sorted(planned & usable.keys() - self._held.keys())
        }:
            self._held.update(gained)
            self.reader.assign(gained, membership.offsets)

    def _drop(self, buckets):
        self._held = {bucket: epoch for bucket, epoch in self._held.items() if bucket not in buckets}
        self.reader.revoke(buckets)


class Transformer(Member):
    """Copies rows to the output table, as `Consumer.transform` does."""

    names = tuple(COLUMNS)

    def __init__(self, world, process, consumer_id, pin):
        super().__init__(world, process, consumer_id, pin)
        self._output = store_of(world.open(process, world.output))
        self._writer = TransformWriter(
            self.store, self.member.consumer_id, self.member.membership.generation, self._output
        )
        self._checked_epoch, self._passed_watermark_ms = -1, None

    def handle(self):
        tail = self.reader.tail
        if tail.fetch_epoch != self._checked_epoch:
            self._skip_what_is_stored()
        batches = self.reader.take()
        if not batches and tail.watermark_ms in (None, self._passed_watermark_ms):
            return
        if not self.world.is_calm and self.process.random.random() < 0.15:
            self.process.sleep(2)  # so that another member takes over, and transforms the same rows
        starts = {batch.bucket_id: batch.start for batch in reversed(batches)}
        ends = {batch.bucket_id: batch.next_offset for batch in batches}
        staged = self._writer.stager.stage(batch.rows for batch in batches)
        deadline = CommitDeadline(self._output, self.world.timeout(self.process))
        try:
            self._writer.commit_step(
                staged, TransformStep(starts, ends, tail.buckets, tail.watermark_ms), deadline
            )
        except AlreadyTransformedError:
            self.world.note("transformed twice, stored once")
            self.reader.seek(starts)
        else:
            self._passed_watermark_ms = tail.watermark_ms
            cut_in_passing(self._output, self.process.random)

    def _skip_what_is_stored(self):
        tail = self.reader.tail
        stored = self._writer.stored_offsets()
        if ahead := {
            key: offset
            for key, offset in stored.items()
            if key.bucket in tail.buckets and offset > tail.delivered.get(key, 0)
        }:
            self.reader.seek(ahead)
        self._checked_epoch, self._passed_watermark_ms = tail.fetch_epoch, None


def consume(world, process, consumer_id, pin, after_snapshots=0):
    while world.source.history.head.id < after_snapshots and not world.is_calm:
        process.sleep(0.2)
    Member(world, process, consumer_id, pin).run()


def transform(world, process, consumer_id, pin):
    Transformer(world, process, consumer_id, pin).run()
