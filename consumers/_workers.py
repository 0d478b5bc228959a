"""A work queue: many handler calls at once, one at a time for each key.

Invariant: a record's offset stays among the delivery's unfinished ones, which no commit passes, until its
handler has returned or its dead letter is durable.
"""

import asyncio
import inspect
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from consumers._dead_letters import DeadLetters
from consumers._failures import call_user
from consumers._in_hand import acting_task
from consumers._records import Batch, Record, records_of
from consumers._subscription import Subscription, wait_until
from queue_async.threads import in_thread
from queue_tables import InvalidArgumentError, Table
from queue_tables.engine import ReadBatch, ThreadStartError, arguments, read_batches_of

Key = str | Iterable[str] | Callable[[Record], Hashable]

# Records are taken ahead to find other keys behind a busy one. Stopping waits for all that were taken.
_TAKEN_PER_WORKER = 8
_LONGEST_BACKOFF_SECONDS = 30.0


class _Job(NamedTuple):
    """One record that waits for its handler."""

    record: Record
    position: int  # its offset, or its place in a primary-key table's initial state
    part: ReadBatch  # the rows that it came with
    unfinished: dict[int, None]  # its bucket's, as of when it was taken

    @property
    def row(self) -> ReadBatch:
        return self.part.slice(self.part.rows_before(self.position), 1)


class WorkerPool:
    """One call of `Consumer.run`: a queue and a task for each key that has records waiting."""

    def __init__(
        self,
        subscription: Subscription,
        handler: Callable[[Record], Any],
        concurrency: int,
        key: Key | None,
        retries: int,
        backoff: float,
        dead_letter: Table | None,
    ) -> None:
        self._retries = arguments.checked_integer("retries", retries, 0)
        self._backoff_seconds = arguments.checked_seconds("backoff", backoff, allow_zero=True)
        concurrency = arguments.checked_integer("concurrency", concurrency, 1)
        if (
            not callable(handler)
            or inspect.isgeneratorfunction(handler)
            or inspect.isasyncgenfunction(handler)
        ):
            # Calling a generator function runs none of it, so its records would pass as done.
            raise InvalidArgumentError(
                f"`handler` must be a function of a record without `yield`, not {handler!r:.80}."
            )
        self._subscription, self._store = subscription, subscription.store
        self._delivery = subscription.delivery
        self._handler, self._key_of = handler, _key_function(subscription, key)
        self._dead_letters = (
            None
            if dead_letter is None
            else DeadLetters(subscription.table, dead_letter, subscription.settings.consumer_id)
        )
        self._workers = asyncio.Semaphore(concurrency)
        self._room = concurrency * _TAKEN_PER_WORKER
        self._queues: dict[Hashable, deque[_Job]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._has_failed = asyncio.Event()

    async def run(self) -> None:
        async with self._subscription.driven():
            try:
                while await wait_until(self._subscription.changed, self._next_step, None) == "take":
                    for job in self._jobs(self._delivery.take(self._room)):
                        self._enqueue(job)
            except Exception as error:  # noqa: BLE001 - raised below, once the running calls have ended
                self._fail(error)
            except BaseException as error:
                self._fail(error)
                for task in self._tasks:
                    task.cancel()
                raise
            finally:
                await asyncio.gather(*self._tasks, return_exceptions=True)
            if self._failure is not None:
                raise self._failure

    def _next_step(self) -> str | None:
        if self._failure is None and self._room and self._subscription.has_rows():
            return "take"
        return "end" if self._failure is not None or self._subscription.is_finished else None

    def _jobs(self, batch: Batch) -> list[_Job]:
        jobs = []
        for part in read_batches_of(batch):
            unfinished = self._delivery.unfinished.setdefault(part.bucket_id, {})
            unfinished.update(dict.fromkeys(part.row_offsets()))
            records = zip(part.row_offsets(), records_of(self._store.definition, part), strict=True)
            jobs += [_Job(record, position, part, unfinished) for position, record in records]
        self._delivery.finish(acting_task())  # from here on, `unfinished` decides
        return jobs

    def _enqueue(self, job: _Job) -> None:
        key = self._key_of(job.record)
        key = object() if key is None else key
        self._room -= 1
        if key not in self._queues:
            self._queues[key] = deque()
            task = asyncio.create_task(self._work_through(key))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._queues[key].append(job)

    async def _work_through(self, key: Hashable) -> None:
        queue = self._queues[key]
        try:
            while queue and self._failure is None:
                job = queue.popleft()
                if await self._process(job):
                    del job.unfinished[job.position]
                self._room += 1
                if not job.unfinished:
                    self._subscription.assigner.release_if_waiting()
                self._subscription.changed.set()
        except BaseException as error:  # noqa: BLE001 - raised by `run`; the key's later records must not run
            self._fail(error)
        finally:
            del self._queues[key]

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._has_failed.set()
        self._subscription.changed.set()

    async def _process(self, job: _Job) -> bool:
        """False if the record was left for later: the pool is failing, or its bucket has gone elsewhere."""
        for attempt, pause in enumerate(self._pauses(), 1):
            try:
                return await self._attempt(job, job.record if attempt == 1 else self._fresh_record(job))
            except Exception as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise  # from the handler's clean-up, which says nothing of the record
                if isinstance(error, ThreadStartError):
                    raise  # which says nothing of it either
                if pause is None:
                    await self._give_up(job, error, attempt)
                else:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._has_failed.wait(), pause)
        return True

    async def _attempt(self, job: _Job, record: Record) -> bool:
        async with self._workers:
            is_ours = self._delivery.unfinished.get(job.part.bucket_id) is job.unfinished
            if self._failure is not None or not is_ours:
                return False
            await call_user(self._store, self._handler, record)
        return True

    def _fresh_record(self, job: _Job) -> Record:
        """The attempt before may have changed the value."""
        return next(records_of(self._store.definition, job.row))

    async def _give_up(self, job: _Job, error: Exception, attempts: int) -> None:
        if self._dead_letters is None:
            error.add_note(f"While handling offset {job.record.offset} of bucket {job.record.bucket}.")
            raise error
        write = partial(self._dead_letters.store, job.row, error, attempts)
        await in_thread(self._store, write, self._subscription.timeout, self._dead_letters.unknown_outcome)

    def _pauses(self) -> Iterator[float | None]:
        """The wait after each failed attempt; None after the last."""
        pause = self._backoff_seconds
        for _ in range(self._retries):
            yield self._store.runtime.jitter(pause)
            pause = max(pause, min(2 * pause, _LONGEST_BACKOFF_SECONDS))
        yield None


def _key_function(subscription: Subscription, key: Key | None) -> Callable[[Record], Hashable]:
    """The function gives None for a record that need not wait for any other."""
    if callable(key):
        return key
    read = subscription.store.definition.visible.names
    if subscription.settings.columns is not None:
        read = subscription.delivery.names
    if key is None and not set(subscription.table.bucket_key) <= set(read):
        return lambda record: record.bucket  # the key is not read, but it decides the bucket
    names = subscription.table.bucket_key if key is None else arguments.checked_columns("key", key, read)
    has_optional_key = key is None and subscription.store.definition.has_route_column
    store = subscription.store
    ids = store.definition.schema.field_ids

    def after_renaming(record: Record, name: str) -> Any:
        column = store.definition.schema.columns_by_id.get(ids.get(name, -1))
        return column and record.value.get(column.name)

    def key_of(record: Record) -> Hashable:
        row = record.value
        values = [row[name] if name in row else after_renaming(record, name) for name in names]
        # repr, because lists and dicts cannot be hashed, and NaN does not equal itself.
        return None if has_optional_key and values in ([], [None]) else repr(values)

    return key_of
