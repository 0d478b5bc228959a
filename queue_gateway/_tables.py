"""The tables that a server has open, for every protocol that it speaks.

All of it is a cache: a table that is dropped from here stays usable by whoever holds it, and is opened again
for whoever asks next. Invariant: a table has one appender at a time, since a second could overtake the first.
So a table stays open while anybody holds its appender, or a request waits in it.
"""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import islice
from typing import TypeVar

from queue_async.threads import off_loop
from queue_gateway._appender import Appender
from queue_gateway._errors import MAY_BE_REPLACED, logging_failure
from queue_gateway._feed import CacheBudget, Feed
from queue_gateway._shared_calls import SharedCalls
from queue_tables import Catalog, NotFoundError, QueueTablesError, Table
from queue_tables.engine import BackgroundMaintenance, Head, TableReader, maintenance_of, store_of

T = TypeVar("T")

MAX_OPEN_TABLES = 256
_TABLES_AT_ONCE = 8
TRUSTED_SECONDS = 1.0
_LAST_MAINTENANCE_SECONDS = 5.0


class _ServedTable:
    """One open table, with the feed, appender and maintenance thread that serve it."""

    def __init__(self, table: Table, budget: CacheBudget) -> None:
        self.table, self.store = table, store_of(table)
        self.feed = Feed(self.store, budget)
        self.appender: Appender | None = None
        self.maintenance: BackgroundMaintenance | None = None
        self.checked_at = time.monotonic()

    def maintain_if_ours(self) -> None:
        """Start maintenance, unless Paimon writes the table. If that fails, a later request tries again."""
        if self.maintenance is None and maintenance_of(self.table).is_written_by_us:
            with logging_failure(f"Maintenance of {self.store.name} could not start"):
                self.maintenance = maintenance_of(self.table).in_background()

    def is_current(self) -> bool:
        """False if the table has been dropped, restored or rewritten by Paimon since it was opened."""
        try:
            self.feed.reader.check_is_current()
        except MAY_BE_REPLACED:
            return False
        self.feed.reader.latest_definition()
        return not self.feed.is_outdated

    async def close(self) -> None:
        if self.appender is not None:
            with logging_failure(f"{self.store.name} could not be closed"):
                await self.appender.close()
        await self.feed.close()
        if self.maintenance is not None:
            await asyncio.wrap_future(self.maintenance.close_in_thread(_LAST_MAINTENANCE_SECONDS))


class ServedTables:
    """The open tables, of which the least recently used are closed.

    `on_commit` is told a table's name, the rows that a commit stored, and the seconds that it took.
    """

    def __init__(self, catalog: Catalog, *, max_open: int = MAX_OPEN_TABLES) -> None:
        self.catalog, self._max_open = catalog, max_open
        self.on_commit: Callable[[str, int, float], None] = lambda name, rows, seconds: None
        self._open: OrderedDict[str, _ServedTable] = OrderedDict()
        self._opening = SharedCalls[_ServedTable]()
        self._closing: set[asyncio.Task[None]] = set()
        self._budget = CacheBudget()
        self._appending = Counter[str]()  # how many hold each table's appender

    async def table(self, name: str, *, fresh: bool = False) -> Table:
        """The open table, or NotFoundError. Unless `fresh`, another process's change may show a second late."""
        return (await self._served(name, fresh)).table

    async def feed(self, name: str) -> Feed:
        return (await self._served(name, fresh=False)).feed

    async def latest(self, name: str, *, fresh: bool = False) -> tuple[Feed, Head]:
        """A table's feed and its latest commit. A table that turns out to have been replaced is opened again."""
        with suppress(*MAY_BE_REPLACED):
            feed = (await self._served(name, fresh)).feed
            return feed, await feed.latest()
        feed = (await self._served(name, fresh=True)).feed
        return feed, await feed.latest()

    @asynccontextmanager
    async def appender(self, name: str) -> AsyncIterator[Appender]:
        """The table's appender. Submit inside the block; the answer may be awaited after it."""
        name = _full_name(name)
        self._appending[name] += 1
        try:
            served = await self._served(name, fresh=False)
            if not served.feed.reader.is_definition_trusted:
                served = await self._served(name, fresh=True)
            if served.appender is None:
                served.appender = Appender(served.store, partial(self._committed, served))
            yield served.appender
        finally:
            self._appending[name] -= 1
            if not self._appending[name]:
                del self._appending[name]

    @property
    def open_names(self) -> Collection[str]:
        """The names of the open tables, as `database.table`."""
        return self._open.keys()

    async def for_each(self, read: Callable[[Table], T]) -> tuple[dict[str, T], dict[str, QueueTablesError]]:
        """Call `read` in a thread for each table, keeping none open. Gives the results and the errors by name."""
        names, turns = await off_loop(self.catalog.tables), asyncio.Semaphore(_TABLES_AT_ONCE)
        found: dict[str, T] = {}
        failed: dict[str, QueueTablesError] = {}

        async def visit(name: str) -> None:
            async with turns:
                try:
                    table = await self.table(name, fresh=True) if name in self._open else None
                    found[name] = await off_loop(lambda: read(table or self.catalog.table(name)))
                except NotFoundError:
                    return  # dropped meanwhile
                except QueueTablesError as error:
                    failed[name] = error

        await asyncio.gather(*map(visit, names))
        return {name: found[name] for name in names if name in found}, failed

    async def drop(self, name: str) -> None:
        """Drop a table, once our own commits and maintenance, which could bring its folder back, have ended."""
        if served := self._open.pop(_full_name(name), None):
            await served.close()
        await off_loop(self.catalog.drop_table, name)
        await self.close_if_dropped(name)

    async def close_if_dropped(self, name: str) -> None:
        if _full_name(name) in self._open:
            with suppress(NotFoundError):
                await self.table(name, fresh=True)

    def release_waiters(self) -> None:
        for served in self._open.values():
            served.feed.release_waiters()

    async def close(self) -> None:
        """Close all tables, and wait until every queued request has its answer."""
        for name in list(self._open):
            self._forget(name)
        await asyncio.gather(*self._closing)

    async def _served(self, name: str, fresh: bool) -> _ServedTable:
        name = _full_name(name)
        served = self._open.get(name)
        if fresh:
            return await self._opening.later_result(name, partial(self._check_or_open, name))
        if served is None or time.monotonic() - served.checked_at > TRUSTED_SECONDS:
            return await self._opening.result(name, partial(self._check_or_open, name))
        self._open.move_to_end(name)
        return served

    async def _check_or_open(self, name: str) -> _ServedTable:
        served = self._open.get(name)
        if served is None or not await off_loop(served.is_current) or self._open.get(name) is not served:
            self._forget(name)
            served = self._open[name] = _ServedTable(await off_loop(self._opened, name), self._budget)
        served.checked_at = time.monotonic()
        served.maintain_if_ours()
        self._open.move_to_end(name)
        idle = (other for other in self._open if other != name and not self._is_appended_to(other))
        for other in list(islice(idle, max(0, len(self._open) - self._max_open))):
            self._forget(other)
        return served

    def _is_appended_to(self, name: str) -> bool:
        appender = self._open[name].appender
        return name in self._appending or (appender is not None and appender.queued_writes > 0)

    def _forget(self, name: str) -> None:
        if served := self._open.pop(name, None):
            task = asyncio.create_task(served.close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)

    def _opened(self, name: str) -> Table:
        table = self.catalog.table(name)
        TableReader(store_of(table)).latest_snapshot_id()  # so that `is_written_by_us` knows the head
        return table

    def _committed(self, served: _ServedTable, rows: int, seconds: float, errors: list[Exception]) -> None:
        if served.feed.reader.has_lost_head or any(isinstance(error, MAY_BE_REPLACED) for error in errors):
            served.checked_at = float("-inf")
        if rows:
            served.feed.wake()
            self.on_commit(served.table.name, rows, seconds)
            if self._open.get(served.table.name) is served:
                served.maintain_if_ours()


def _full_name(name: str) -> str:
    return name if "." in name else f"default.{name}"
