"""How a Kafka group keeps others off its consumer ID.

Invariant: while a group has members here, the gateway is one member of the consumer ID, with a lease on every
bucket, and commits through those leases. So Python consumers of the ID stand by, a second gateway waits, and a
gateway that has lost its leases commits nothing and sends its members back to the stored offsets.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress

from kio.schema.errors import ErrorCode

from queue_async.threads import off_loop, wait_at_most
from queue_gateway._errors import MAY_BE_REPLACED, logging_failure
from queue_gateway.kafka._errors import RefusalError
from queue_gateway.kafka._positions import check_has_offsets, in_use_elsewhere
from queue_tables import DeadlineExceededError, QueueTablesError, StorageError
from queue_tables.engine import (
    DEFAULT_TIMEOUT_SECONDS,
    CommittedOffset,
    Epochs,
    GroupState,
    KafkaConsumerGroup,
    Member,
    Membership,
    TableReader,
    TableStore,
)

SESSION_SECONDS = 6.0  # how long a gateway that has died keeps its groups
_TICK_SECONDS, _TICK_WHILE_WAITING_SECONDS = 0.5, 0.05
WAIT_SECONDS = 3.0  # in one request
_KEPT_FOR_RETRY_SECONDS = 10.0


def is_gateway(member: Member) -> bool:
    """Whether a member of a consumer ID asks for what a gateway does: its lease time, and all the buckets."""
    buckets = member.fixed_buckets or ()
    return member.timeout_ms == SESSION_SECONDS * 1000 and buckets == tuple(range(len(buckets) or 1))


class GroupLease:
    """A gateway's lease on a Kafka group's consumer ID in one table.

    It is released once `has_members` is false. `on_lost` is called if it is taken away.
    """

    def __init__(
        self, store: TableStore, name: str, has_members: Callable[[], bool], on_lost: Callable[[], None]
    ) -> None:
        self._store, self._name, self._has_members, self._on_lost = store, name, has_members, on_lost
        self._reader = TableReader(store)
        self._buckets = tuple(range(self._reader.bucket_count()))
        self._group, self._committing = KafkaConsumerGroup(store, name), asyncio.Lock()
        self._member = self._group.member(SESSION_SECONDS, self._buckets, DEFAULT_TIMEOUT_SECONDS)
        self._epochs: Epochs | None = None
        self._error: QueueTablesError | None = None
        self._loop = asyncio.get_running_loop()
        self._wanted_until = self._loop.time() + _KEPT_FOR_RETRY_SECONDS
        self._decided, self._ending = asyncio.Event(), asyncio.Event()
        self.task = asyncio.create_task(self._keep())

    @property
    def is_ending(self) -> bool:
        return self._ending.is_set()

    def is_for(self, reader: TableReader) -> bool:
        """False for a table that has been created anew, or has other buckets now."""
        is_same_table = reader.table_identity == self._reader.table_identity
        return is_same_table and reader.bucket_count() == len(self._buckets)

    async def wait_until_held(self) -> None:
        self._wanted_until = self._loop.time() + _KEPT_FOR_RETRY_SECONDS
        await wait_at_most(self._decided.wait(), WAIT_SECONDS)
        self.check_is_held()

    def check_is_held(self) -> Epochs:
        if self._epochs is None or self.is_ending:
            raise self._error or in_use_elsewhere(self._store, self._name)
        return self._epochs

    async def commit(self, commits: Mapping[int, CommittedOffset]) -> None:
        def save(epochs: Epochs) -> bool:
            try:
                self._reader.head()
            except MAY_BE_REPLACED:  # the members' offsets may count rows that it no longer has
                return False
            return self._group.commit_as_member(self._member, epochs, commits)

        async with self._committing:
            epochs = self.check_is_held()
            if not await off_loop(save, epochs) or not commits.keys() <= epochs.keys():
                self.lose()
                raise RefusalError(ErrorCode.unknown_member_id)

    def lose(self) -> None:
        if self._epochs is not None and not self.is_ending:
            self._on_lost()
        self._ending.set()

    async def release(self) -> None:
        self._ending.set()
        await asyncio.wait([self.task])

    async def _keep(self) -> None:
        """Take the lease, renew it, and release it. After any failure, members join again and take a new one."""
        failure = f"Consumer ID {self._name!r} of {self._store.name} could not be"
        with logging_failure(f"{failure} kept for its Kafka group"):
            try:
                self._observe(await off_loop(self._join))
                while not await self._ends_before_next_tick():
                    with suppress(StorageError, DeadlineExceededError):  # a later tick shows any lost lease
                        self._observe(await off_loop(self._tick))
            except QueueTablesError as error:
                self._error = error
            finally:
                if self._has_members():
                    self.lose()
                self._ending.set()
                self._decided.set()
        async with self._committing:
            with logging_failure(f"{failure} released"), suppress(QueueTablesError):  # the leases run out
                await off_loop(self._leave)

    async def _ends_before_next_tick(self) -> bool:
        tick_seconds = _TICK_SECONDS if self._epochs else _TICK_WHILE_WAITING_SECONDS
        await wait_at_most(self._ending.wait(), tick_seconds)
        if self._has_members():
            self._wanted_until = 0.0
        return self.is_ending or not (self._has_members() or self._loop.time() < self._wanted_until)

    def _observe(self, membership: Membership) -> None:
        if self._epochs is None and len(membership.epochs) >= len(self._buckets):
            self._epochs = membership.epochs
            self._decided.set()
        elif self._epochs is not None and membership.epochs != self._epochs:
            self.lose()

    def _join(self) -> Membership:
        state = self._group.create_if_missing()
        check_has_offsets(self._store, self._name, state)
        return self._member.join("latest", state.pin)

    def _tick(self) -> Membership:
        self._reader.poll_head()  # fails if the table has been restored, which brings back old leases too
        return self._member.tick()

    def _leave(self) -> None:
        """As in Kafka, a group that never committed leaves nothing behind.

        Its ID is deleted with our lease still on it, which after a kill shows that it is abandoned.
        """
        state = self._group.if_never_committed()
        if state is not None and self._is_sole_member_of(state):
            self._group.delete_if_still(state)
            if self._group.read() is None:
                return
        self._member.consumer_id.read()  # after a restore, what it last saw has offsets that are lost
        self._member.leave()
        if self._group.if_never_committed() is not None:
            self._group.delete(force=False)  # the others may have left meanwhile

    def _is_sole_member_of(self, state: GroupState) -> bool:
        epochs = {bucket: lease.epoch for bucket, lease in state.leases.items()}
        return len(state.members) == 1 and epochs == self._epochs
