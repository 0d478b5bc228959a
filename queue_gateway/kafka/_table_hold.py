"""How a Kafka group keeps others off its consumer ID in one table.

Invariant: while a group has members that read the table, their gateway is one member of the consumer ID, with a
lease on every bucket, and commits through those leases. So Python consumers of the ID stand by, and a gateway that
has lost its leases commits nothing. Its heartbeat is the group's lease, so an idle hold does nothing until asked.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress

from kio.schema.errors import ErrorCode

from queue_async.threads import off_loop, wait_at_most
from queue_gateway._errors import MAY_BE_REPLACED, logging_failure
from queue_gateway.kafka._errors import RefusalError
from queue_gateway.kafka._positions import check_has_offsets, in_use_elsewhere
from queue_tables import (
    DeadlineExceededError,
    FencedError,
    InvalidArgumentError,
    NotFoundError,
    QueueTablesError,
    StorageError,
)
from queue_tables.engine import (
    CommittedOffset,
    Epochs,
    GroupState,
    KafkaConsumerGroup,
    Membership,
    Offsets,
    TableReader,
    TableStore,
)

TICK_WHILE_WAITING_SECONDS = 0.05
_RETRY_SECONDS = 0.5

Turn = Callable[[], AbstractAsyncContextManager[None]]


class TableHold:
    """The buckets of a group's consumer ID in one table, as the holder of the group's lease has them.

    `on_lost` is called if they are taken away. All work but commits is done in a `turn`.
    """

    def __init__(
        self, store: TableStore, name: str, holder: str, turn: Turn, on_lost: Callable[[], None]
    ) -> None:
        self.store, self._name, self._turn, self._on_lost = store, name, turn, on_lost
        self._reader = TableReader(store)
        self._buckets = tuple(range(self._reader.bucket_count()))
        self._group, self._committing = KafkaConsumerGroup(store, name), asyncio.Lock()
        self._member = self._group.holder(holder, self._buckets)
        self._epochs: Epochs | None = None
        self._error: QueueTablesError | None = None
        self._saved: dict[int, CommittedOffset] = {}  # what our commits have stored
        self._saved_offsets: Offsets = {}  # the ID's offsets after the last of them
        self.is_ending = False
        self.is_in_table = False  # once `task` has ended, this says that it could not leave
        self.decided, self._woken = asyncio.Event(), asyncio.Event()
        self.task = asyncio.create_task(self._keep())

    def is_for(self, reader: TableReader) -> bool:
        """False for a table that has been created anew, or has other buckets now."""
        is_same_table = reader.table_identity == self._reader.table_identity
        return is_same_table and reader.bucket_count() == len(self._buckets)

    @property
    def is_held(self) -> bool:
        return self._epochs is not None and not self.is_ending

    @property
    def bucket_count(self) -> int:
        return len(self._buckets)

    def has_all_buckets(self) -> bool:
        """False also once the table is known to have grown."""
        return self.is_held and self.is_for(self._reader)

    def check_is_held(self) -> Epochs:
        if not self.is_in_table and not self.is_ending:
            raise RefusalError(
                ErrorCode.coordinator_load_in_progress,
                f"Group {self._name!r} is still joining its topics. The client will retry.",
            )
        if self._epochs is None or self.is_ending:
            raise self._error or in_use_elsewhere(self.store, self._name)
        return self._epochs

    def has_saved(self, commits: Mapping[int, CommittedOffset]) -> bool:
        """Whether a commit would change nothing. Clients repeat theirs every few seconds."""
        return not self.is_ending and not self._committing.locked() and commits.items() <= self._saved.items()

    async def commit(self, commits: Mapping[int, CommittedOffset]) -> None:
        def save(epochs: Epochs) -> bool:
            try:
                self._reader.head()
            except MAY_BE_REPLACED:  # the members' offsets may count rows that it no longer has
                return False
            return self._group.commit_as_member(self._member, epochs, commits)

        async with self._committing:
            epochs = self.check_is_held()
            before, self._saved = self._saved, {}  # a commit that fails may have been stored
            if not await off_loop(save, epochs) or not commits.keys() <= epochs.keys():
                self.lose()
                raise RefusalError(ErrorCode.unknown_member_id)
            self._saved, self._saved_offsets = {**before, **commits}, self._member.membership.offsets

    async def confirm(self) -> None:
        """Refuse unless the buckets are ours right now. For offsets that a transaction will store."""

        def stored_epochs() -> Epochs | None:
            try:
                self._reader.head()
            except MAY_BE_REPLACED:
                return None
            state = self._group.read()
            return None if state is None else _epochs_in(state)

        async with self._committing:
            epochs, self._saved = self.check_is_held(), {}
            if await off_loop(stored_epochs) != epochs:
                self.lose()
                raise RefusalError(ErrorCode.unknown_member_id)

    def look_soon(self) -> None:
        """Have it find out whether the buckets are still ours."""
        self._woken.set()

    def lose(self) -> None:
        if self.is_held:
            self._on_lost()
        self.end()

    def end(self) -> None:
        """Begin to hand the buckets on. `task` ends when that is done."""
        self.is_ending = True
        self._woken.set()

    async def _keep(self) -> None:
        """Take the buckets, and hand them on. After any failure, members join again and take a new hold."""
        failure = f"Consumer ID {self._name!r} of {self.store.name} could not be"
        with logging_failure(f"{failure} kept for its Kafka group"):
            try:
                await self._look(self._join)
                while await self._is_time_to_look():
                    try:
                        await self._look(self._tick)
                    except (StorageError, DeadlineExceededError):  # a later look shows any lost lease
                        await asyncio.sleep(_RETRY_SECONDS)
                        self.look_soon()
            except QueueTablesError as error:
                self._error = error
            finally:
                self.lose()
                self.decided.set()
        async with self._committing, self._turn():
            with logging_failure(f"{failure} released"), suppress(QueueTablesError):
                with suppress(NotFoundError, FencedError):  # the table or the ID is gone
                    await off_loop(self._leave)
                self.is_in_table = False

    async def _is_time_to_look(self) -> bool:
        woken = self._woken.wait()
        await (woken if self._epochs else wait_at_most(woken, TICK_WHILE_WAITING_SECONDS))
        self._woken.clear()
        return not self.is_ending

    async def _look(self, step: Callable[[], Membership]) -> None:
        async with self._turn():
            if self.is_ending:
                return
            membership = await off_loop(step)
        self.is_in_table = True
        if membership.offsets != self._saved_offsets:
            self._saved = {}
        if self._epochs is None and len(membership.epochs) >= len(self._buckets):
            self._epochs = membership.epochs
            self.decided.set()
        elif self._epochs is not None and membership.epochs != self._epochs:
            self.lose()

    def _join(self) -> Membership:
        state = self._group.create_if_missing()
        check_has_offsets(self.store, self._name, state)
        return self._member.join("latest", state.pin)

    def _tick(self) -> Membership:
        self._reader.poll_head()  # fails if the table has been restored, which brings back old leases too
        membership, state = self._member.tick(), self._member.consumer_id.state
        return self._member.flush() if state and self._group.needs_renewal(state) else membership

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
            with suppress(InvalidArgumentError):  # others are still using it
                self._group.delete(force=False)

    def _is_sole_member_of(self, state: GroupState) -> bool:
        return len(state.members) == 1 and _epochs_in(state) == self._epochs


def _epochs_in(state: GroupState) -> Epochs:
    return {bucket: lease.epoch for bucket, lease in state.leases.items()}
