"""How a gateway keeps a Kafka group to itself: one lease for the group, and under it a hold on each table.

Invariant: no table is held before the lease is, so two gateways cannot each win some of a group's topics.

An idle group costs the same however many tables it has. All are looked at only when the lease has an alert, as
after a forced reset. Besides, each tick looks at one, which in time finds whatever nobody told of.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Set
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from itertools import islice

from kio.schema.errors import ErrorCode

from queue_async.threads import off_loop, wait_at_most
from queue_gateway._errors import logging_failure
from queue_gateway._feed import Feed
from queue_gateway._shared_calls import side_by_side
from queue_gateway.kafka._errors import RefusalError
from queue_gateway.kafka._table_hold import TICK_WHILE_WAITING_SECONDS, TableHold
from queue_tables import Catalog, DeadlineExceededError, QueueTablesError, StorageError
from queue_tables.engine import GroupLease, storage_of

SESSION_SECONDS = 6.0  # how long a gateway that has died keeps its groups
WAIT_SECONDS = 3.0  # in one request
TABLES_PER_TICK = 1
_TICKS_PER_SESSION = 6
_TURNS_PER_GROUP = 4
_KEPT_FOR_RETRY_SECONDS = 10.0


class LeaseKeeper:
    """Takes a group's lease, renews it, and releases it once the group has no members and nobody is joining.

    `subscribed` gives the tables that the members read, or None if there are no members. `on_lost` is called if the
    lease or a table is taken away. Groups share `turns` for their work in tables, to leave threads for beats.
    """

    def __init__(
        self,
        catalog: Catalog,
        name: str,
        turns: asyncio.Semaphore,
        subscribed: Callable[[], Set[str] | None],
        on_lost: Callable[[], None],
    ) -> None:
        self._name, self._turns, self._subscribed, self._on_lost = name, turns, subscribed, on_lost
        self._lease = GroupLease(storage_of(catalog), name)
        self._holder = self._lease.new_holder()
        self.holds: OrderedDict[str, TableHold] = OrderedDict()  # by table; the next to be looked at is first
        self._own_turns = asyncio.Semaphore(_TURNS_PER_GROUP)
        self._is_held, self._alerts = False, 0
        self._error: QueueTablesError | None = None
        self._loop = asyncio.get_running_loop()
        self._joining, self._wanted_until = 0, self._loop.time() + _KEPT_FOR_RETRY_SECONDS
        self._decided, self._ending = asyncio.Event(), asyncio.Event()
        self.task = asyncio.create_task(self._keep())

    @property
    def is_ending(self) -> bool:
        return self._ending.is_set()

    async def hold(self, tables: list[str], feed_of: Callable[[str], Awaitable[Feed | None]]) -> None:
        """Hold the tables that have a feed, or refuse. After a refusal the work goes on, for the next try."""
        with self._wanted():
            await wait_at_most(self._decided.wait(), WAIT_SECONDS)
            self._check_is_held()
            holds = [await self._hold_on(feed) for feed in await side_by_side(feed_of, tables) if feed]
            await wait_at_most(_all_decided(holds), WAIT_SECONDS)
            for hold in holds:
                hold.check_is_held()
            self._check_is_held()
        self._wanted_until = 0.0  # the caller adds its member at once

    async def release_unused(self) -> None:
        """Hand on now what no member needs, so that whoever comes next need not wait."""
        if (tables := self._subscribed()) is None and not self._joining:
            await self.release()
        elif not self._joining:
            await _all_ended(self._end_holds(self.holds.keys() - (tables or ())))

    async def release(self) -> None:
        self._ending.set()
        await asyncio.wait([self.task])

    @contextmanager
    def _wanted(self) -> Iterator[None]:
        self._joining += 1
        try:
            yield
        finally:
            self._joining -= 1
            self._wanted_until = self._loop.time() + _KEPT_FOR_RETRY_SECONDS

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._own_turns, self._turns:  # a wide group does not queue all its tables ahead of others
            yield

    def _check_is_held(self) -> None:
        if not self._is_held or self.is_ending:
            raise self._error or RefusalError(
                ErrorCode.coordinator_load_in_progress,
                f"Group {self._name!r} is held by another gateway. The client will retry.",
            )

    async def _hold_on(self, feed: Feed) -> TableHold:
        table = feed.store.name
        while (hold := self.holds.get(table)) is not None:
            if not hold.is_ending and hold.is_for(feed.reader):
                return hold
            hold.lose()
            await asyncio.wait([hold.task])
        self._check_is_held()
        hold = TableHold(feed.store, self._name, self._holder, self._turn, partial(self._lost, table))
        self.holds[table] = hold
        hold.task.add_done_callback(lambda _: self._forget(table))
        return hold

    def _lost(self, table: str) -> None:
        if table in (self._subscribed() or ()):
            self._wanted_until = self._loop.time() + _KEPT_FOR_RETRY_SECONDS  # its other tables stay held
            self._on_lost()

    def _forget(self, table: str) -> None:
        if self.holds.pop(table).is_in_table:  # others would wait there for as long as we have this lease
            self._ending.set()

    def _end_holds(self, tables: Collection[str]) -> list[TableHold]:
        holds = [self.holds[table] for table in tables]
        for hold in holds:
            hold.end()
        return holds

    async def _keep(self) -> None:
        """After any failure, members join again and take the lease anew."""
        failure = f"The lease of Kafka group {self._name!r} could not be"
        with logging_failure(f"{failure} kept"):
            try:
                await self._take()
                while await self._goes_on_after(SESSION_SECONDS / _TICKS_PER_SESSION) and await self._renew():
                    self._tend_holds()
            except QueueTablesError as error:
                self._error = error
            finally:
                self._ending.set()
                self._decided.set()
                self._on_lost()
        await _all_ended(self._end_holds(self.holds))
        with logging_failure(f"{failure} released"), suppress(QueueTablesError):  # it runs out
            await off_loop(self._lease.release, self._holder)

    async def _take(self) -> None:
        while not await off_loop(self._lease.take, self._holder, SESSION_SECONDS):
            if not await self._goes_on_after(TICK_WHILE_WAITING_SECONDS):
                return
        self._is_held = True
        self._decided.set()

    async def _renew(self) -> bool:
        with suppress(StorageError, DeadlineExceededError):  # a later tick shows whether it was lost
            return await off_loop(self._lease.keep, self._holder)
        return True

    async def _goes_on_after(self, seconds: float) -> bool:
        await wait_at_most(self._ending.wait(), seconds)
        if not self._is_awaited() and self._subscribed() is None:
            self._ending.set()
        return not self.is_ending

    def _is_awaited(self) -> bool:
        return self._joining > 0 or self._loop.time() < self._wanted_until

    def _tend_holds(self) -> None:
        if not self._is_awaited():
            self._end_holds(self.holds.keys() - (self._subscribed() or ()))
        if (alerts := self._lease.holding.alerts) != self._alerts:
            self._alerts = alerts
            for hold in self.holds.values():
                hold.look_soon()
        for table in list(islice(self.holds, TABLES_PER_TICK)):
            self.holds.move_to_end(table)
            self.holds[table].look_soon()


async def _all_decided(holds: list[TableHold]) -> None:
    for hold in holds:
        await hold.decided.wait()


async def _all_ended(holds: list[TableHold]) -> None:
    if holds:
        await asyncio.wait([hold.task for hold in holds])
