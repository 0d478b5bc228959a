"""One consumer's tables as a whole: opening, committing and closing them, and choosing whose rows come next.

Invariant: a task that asks for records has finished its earlier ones in every table.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Self

from consumers._in_hand import Task, acting_task, for_caller, run_for
from consumers._records import Batch, Record
from consumers._subscription import ConsumerSettings, Subscription, wait_until
from queue_async.blocking import require_loop
from queue_tables import InvalidArgumentError, Table
from queue_tables.engine import full_name, store_of, times


class Subscriptions:
    """A subscription for each table. As an iterator, it lets the tables that have rows take turns."""

    # A turn ends with the records that were converted at once, or after this time if the reader is slow.
    turn_seconds = 0.05

    def __init__(self, tables: Sequence[Table], settings: Sequence[ConsumerSettings]) -> None:
        self.changed = asyncio.Event()
        self.parts = [Subscription(*pair, self.changed) for pair in zip(tables, settings, strict=True)]
        self.current = self.parts[0]
        self._turns = deque(self.parts)
        self._monotonic, self._turn_ends_at = self.current.store.runtime.monotonic, 0.0
        self._stack = AsyncExitStack()
        self._loop: asyncio.AbstractEventLoop | None = None  # makes `current_task` many times faster

    async def open(self) -> None:
        """If one table cannot be opened, those before it are closed again."""
        async with AsyncExitStack() as stack:
            for part in self.parts:
                await part.open()
                stack.push_async_exit(partial(_close, part))
            self._stack, self._loop = stack.pop_all(), asyncio.get_running_loop()

    async def close(self, error: BaseException | None) -> None:
        for part in self.parts:
            if part.is_open:
                part.stop()
                if error is None:  # now, as one table's failure to close is an error for those after it
                    part.delivery.finish_for_commit()
        await self._stack.__aexit__(None if error is None else type(error), error, None)

    async def commit(self) -> None:
        """A hook commits only its own table, as the others have not stopped handing out records for it."""
        parts = [part for part in self.parts if part.assigner.is_hook_calling] or self.parts
        await together([part.require_coordinator("`commit`").commit for part in parts])

    def stop(self) -> None:
        for part in self.parts:
            part.stop()

    def rewind(self) -> None:
        for part in self.parts:
            part.delivery.rewind()

    def count_taken(self) -> None:
        for part in self.parts:
            part.delivery.count_taken()

    @property
    def is_finished(self) -> bool:
        self.count_taken()
        return all(part.is_finished for part in self.parts)

    @property
    def late_rows(self) -> int:
        self.count_taken()
        return sum(part.delivery.late_rows for part in self.parts)

    @property
    def watermark_ms(self) -> int | None:
        self.count_taken()
        return lowest_watermark_ms(self.parts)

    async def poll(self, timeout: float | None, max_records: int) -> Batch[Any]:
        has_rows = await self._wait_for_rows(timeout)
        batch = self.current.delivery.take(max_records if has_rows else 0)
        batch.watermark = times.to_datetime(self.watermark_ms)
        return batch

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Coroutine[Any, Any, Record[Any]]:
        reader = self.current.delivery.reader
        if reader is not None and reader is asyncio.current_task(self._loop):
            return self.next_for(reader)
        return self._next_for_caller()

    async def next_for(self, task: Task) -> Record[Any]:
        """It has a fast path for the task that took the last record."""
        part = self.current
        if part.delivery.reader is task and part.is_ready() and self._monotonic() < self._turn_ends_at:
            for record in part.delivery.records:
                return record
        require_loop()
        return await run_for(task, self._next)

    async def _next(self) -> Record[Any]:
        self._ask()
        can_go_on = self.current.is_ready() and self.current.delivery.records_left
        if not can_go_on or self._monotonic() >= self._turn_ends_at:
            if not await self._wait_for_rows(None):
                raise StopAsyncIteration
            self._turn_ends_at = self._monotonic() + self.turn_seconds
        return self.current.delivery.next_record(acting_task())

    _next_for_caller = for_caller(_next)

    def _ask(self) -> None:
        task = acting_task()
        for part in self.parts:
            part.require_not_driven()
        for part in self.parts:
            part.ask(task)

    async def _wait_for_rows(self, timeout: float | None) -> bool:
        """Wait for a table whose rows may be handed out, and make it `current`. False if none came."""
        self._ask()
        return await wait_until(self.changed, self._choose, timeout) == "rows"

    def _choose(self) -> str | None:
        for part in self.parts:
            part.require_not_driven()
            part.finish_returned()
        for part in self._in_turn():
            if part.has_rows():
                self.current = part
                return "rows"
        return "end" if self.is_finished else None

    def _in_turn(self) -> Iterator[Subscription]:
        """The tables whose rows may come next, in that order. One that raises an error has had its turn."""
        return in_turn(self._turns)


def in_turn(turns: deque[Any]) -> Iterator[Any]:
    """Each item once. Those that have been given go to the back."""
    for item in [*turns]:
        turns.remove(item)
        turns.append(item)
        yield item


def lowest_watermark_ms(parts: Sequence[Subscription]) -> int | None:
    """Among the tables of which the consumer reads buckets, or is about to."""
    reached = [part.delivery.tail.watermark_ms for part in parts if not is_left_to_others(part)]
    return None if None in reached else min((ms for ms in reached if ms is not None), default=None)


def is_left_to_others(part: Subscription) -> bool:
    """Whether other members have all of a table's buckets, and none is on its way here."""
    return not part.delivery.tail.buckets and (part.coordinator is None or part.coordinator.is_settled)


async def together(
    functions: Sequence[Callable[[], Coroutine[Any, Any, None]]], *, cancels_on_error: bool = False
) -> None:
    """Await the functions side by side, for the acting task. The first error is raised once all have ended."""
    if len(functions) == 1:
        await functions[0]()
        return
    caller, errors = acting_task(), list[BaseException]()

    async def call(function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        try:
            await run_for(caller, function)
        except BaseException as error:  # noqa: BLE001 - in a task of its own, SystemExit would end the loop
            errors.append(error)
            for task in tasks if cancels_on_error and len(errors) == 1 else ():
                if not task.cancelling():
                    task.cancel()

    tasks = [asyncio.create_task(call(function)) for function in functions]
    await asyncio.gather(*tasks, return_exceptions=True)
    if errors:
        raise errors[0]


def checked_tables(name: str, tables: object) -> list[Table]:
    if not isinstance(tables, Sequence) or isinstance(tables, str) or not tables:
        raise InvalidArgumentError(f"`{name}` must be a list of different tables, not {tables!r:.80}.")
    seen = set[str]()
    for table in tables:
        store_of(table)  # refuses anything else
        if table.location in seen:
            raise InvalidArgumentError(
                f"`{name}` must be a list of different tables, but has {table.name} twice."
            )
        seen.add(table.location)
    return list(tables)


def find_table(tables: Sequence[Table], wanted: object) -> int | None:
    """Where a table is in the list, if it is. It is given as a Table or by its name."""
    for index, table in enumerate(tables):
        if isinstance(wanted, Table) and wanted.location == table.location:
            return index
        if isinstance(wanted, str) and full_name(wanted) == table.name:
            return index
    return None


def index_of(tables: Sequence[Table], wanted: object, argument: str) -> int:
    if (index := find_table(tables, wanted)) is None:
        raise InvalidArgumentError(
            f"`{argument}` names {wanted!r:.200}, which is not among this consumer's tables: "
            f"{', '.join(table.name for table in tables)}."
        )
    return index


def for_each(tables: Sequence[Table], name: str, value: Any, default: Any = None) -> list[Any]:
    """An argument's value for each table. It is one for all, or a dict by table, which may leave some out."""
    if not isinstance(value, Mapping):
        return [list(value) if isinstance(value, Iterator) else value] * len(tables)
    given = {index_of(tables, table, name): one for table, one in value.items()}
    if len(given) < len(value):
        raise InvalidArgumentError(f"`{name}` names one table twice.")
    return [given.get(index, default) for index in range(len(tables))]


async def _close(part: Subscription, kind: object, error: BaseException | None, traceback: object) -> None:
    await part.close(error)
