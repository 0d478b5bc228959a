"""Reading with `shared=True`, where each record is claimed for a time and acknowledged by hand."""

import asyncio
import logging
import math
from collections.abc import Container, Iterable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any

from consumers._job_feed import JobFeed, with_attempt
from consumers._records import Batch, JobRecord, Record, as_model
from consumers._subscription import Subscription
from consumers._workers import dead_letters_of, keys_of
from queue_async.job_outcomes import duration_ms, log_retries, rejecting
from queue_tables import FencedError, InvalidArgumentError, InvalidRecordError, Table
from queue_tables.engine import (
    DEAD,
    MAX_UNFINISHED,
    BucketId,
    Demand,
    Job,
    Outcome,
    Receipt,
    arguments,
    by_claim,
    job_place,
    rows_of,
)

Records = Record[Any] | Iterable[Record[Any]]

_logger = logging.getLogger("queue_tables")


class Claims:
    """One consumer's claims by hand. Calls that wait for one swap share the next."""

    def __init__(
        self, subscription: Subscription, visibility_timeout: float, dead_letter: Table | None
    ) -> None:
        self._subscription, self._store, self._delivery = (
            subscription,
            subscription.store,
            subscription.delivery,
        )
        self._visibility_seconds = arguments.checked_seconds("visibility_timeout", visibility_timeout)
        self._dead_letters = dead_letters_of(subscription, dead_letter)
        self._made_feed: JobFeed | None = None
        self._turn = asyncio.Lock()
        self._claiming: asyncio.Task[None] | None = None
        self._unread: list[tuple[Job, Record[Any], float]] = []  # claimed for a call that was cancelled
        self._held: dict[tuple[BucketId, int], Job] = {}  # handed out
        self._outcomes: dict[Receipt, Outcome] = {}
        self._storing: asyncio.Task[set[Receipt]] | None = None  # the one that will take `_outcomes`

    @property
    def is_finished(self) -> bool:
        if self._made_feed is None or self._subscription.is_stopped:
            return self._subscription.is_finished
        return not self._unread and self._made_feed.is_finished

    def __aiter__(self) -> "Claims":
        return self

    async def __anext__(self) -> Record[Any]:
        for _, record in await self._take(1, None):
            return record
        raise StopAsyncIteration

    async def poll(self, timeout: float | None, max_records: int) -> Batch[Any]:
        taken = await self._take(max_records, timeout)
        parts = [self._delivery.visible(rows) for rows in rows_of([job for job, _ in taken])]
        schema = self._delivery.visible_schema(parts[0].rows.schema if parts else None)
        batch = _ClaimedBatch(self._store.definition, schema, parts, None, 0)
        batch.records = [record for _, record in taken]
        return batch

    async def wait_for_news(self, longest_seconds: float) -> None:
        """Until `poll` may give more than it did, or for a second at most."""
        if self._subscription.is_open and not self._feed.has_news:
            await self._feed.wait(min(longest_seconds, 1.0))

    async def settle(self, records: Records, outcome: Outcome) -> None:
        """Store an outcome. Raises FencedError if it came too late for some of the records."""
        receipts = self._receipts(records)
        if any(self._outcomes.get(receipt, outcome) != outcome for receipt in receipts) and self._storing:
            await asyncio.wait([self._storing])
        self._outcomes.update(dict.fromkeys(receipts, outcome))
        self._storing = self._storing or asyncio.create_task(self._store_outcomes())
        lost = (await asyncio.shield(self._storing)).intersection(receipts)
        for receipt in receipts:
            if outcome.kind != "extend" or receipt in lost:
                self._forget(receipt)
        log_retries(self._store, set(receipts) - lost, outcome)
        if lost:
            raise FencedError(
                f"This consumer no longer holds {job_place(self._store, *min(lost)[1:])}"
                f"{f' and {len(lost) - 1} more' if len(lost) > 1 else ''}: it was finished or given back already, "
                "its visibility timeout ran out, or the ID was reset. For a slow job, call `extend` in time."
            )

    async def reject(self, record: Record[Any], reason: str | BaseException) -> None:
        seconds = self._visibility_seconds + self._subscription.timeout
        async with rejecting(partial(self.settle, record), seconds):
            for _, bucket_id, offset in self._receipts(record):
                if self._dead_letters is None:
                    _logger.error("Gave up on %s: %r", job_place(self._store, bucket_id, offset), reason)
                elif job := self._held.get((bucket_id, offset)):
                    await self._dead_letters.add(job, reason, job.attempt)
                else:
                    raise InvalidArgumentError("Only the consumer that got a record can `reject` it.")

    async def close(self) -> None:
        """Wait for what cancelled calls have left running."""
        await asyncio.gather(*filter(None, (self._claiming, self._storing)), return_exceptions=True)

    @property
    def _feed(self) -> JobFeed:
        self._subscription.require_open()
        self._made_feed = self._made_feed or JobFeed(self._subscription, keys_of(self._subscription, None))
        return self._made_feed

    async def _take(self, count: int, timeout: float | None) -> list[tuple[Job, Record[Any]]]:
        subscription, feed, monotonic = self._subscription, self._feed, self._store.runtime.monotonic
        ends_at = monotonic() + (math.inf if timeout is None else timeout)
        while not subscription.is_stopped:
            subscription.require_not_driven()
            subscription.changed.clear()
            feed.raise_failure()
            if self._claiming is None and not self._unread and feed.has_news:
                self._claiming = asyncio.create_task(self._claim(count))
            if has_claimed := (claiming := self._claiming) is not None:
                await asyncio.wait([claiming])
                if self._claiming is claiming:
                    self._claiming = None
                    claiming.result()
            if taken := self._take_unread(count):
                return taken
            if (left := ends_at - monotonic()) <= 0 or feed.is_finished:
                break
            if not has_claimed:
                await feed.wait(min(left, 1.0))
        return []

    def _take_unread(self, count: int) -> list[tuple[Job, Record[Any]]]:
        """Those with one schema, as a batch must have."""
        now = self._store.runtime.monotonic()
        unread = [entry for entry in self._unread if now < entry[2] and self._feed.is_held(entry[0])]
        same = takewhile(
            lambda entry: entry[0].batch.rows.schema == unread[0][0].batch.rows.schema, unread[:count]
        )
        taken = [(job, record) for job, record, _ in same]
        self._unread = unread[len(taken) :]
        self._held.update({(job.bucket_id, job.offset): job for job, _ in taken})
        while len(self._held) > MAX_UNFINISHED:  # others have finished these
            del self._held[next(iter(self._held))]
        return taken

    async def _claim(self, count: int) -> None:
        async with self._turn:
            demand = Demand(count, visibility_ms=duration_ms(self._visibility_seconds))
            reply, records = await self._feed.exchange({}, demand)
        ends_at = self._store.runtime.monotonic() + self._visibility_seconds
        invalid = []
        for job, record in zip(reply.jobs, records, strict=True):
            try:
                typed = as_model(record, job.batch, self._delivery.model)
                self._unread.append((job, with_attempt(typed, job), ends_at))
            except InvalidRecordError as error:
                invalid.append((job, with_attempt(record, job), error))
        for job, record, problem in invalid:  # the user never gets these, and so cannot reject them
            if self._dead_letters is None:
                raise problem
            await self._dead_letters.add(job, problem, job.attempt)
            await self.settle(record, DEAD)

    async def _store_outcomes(self) -> set[Receipt]:
        async with self._turn:
            outcomes = by_claim(self._outcomes)
            self._outcomes, self._storing = {}, None
            reply, _ = await self._feed.exchange(outcomes, Demand())
        self._subscription.changed.set()
        return reply.lost

    def _forget(self, receipt: Receipt) -> None:
        if (job := self._held.get(receipt[1:])) and job.token == receipt[0]:
            del self._held[receipt[1:]]

    def _receipts(self, records: Records) -> list[Receipt]:
        self._subscription.require_open()
        self._subscription.require_not_driven()
        return [one.receipt for one in claimed_records(records, [self._store.name])]


def claimed_records(records: Records, table_names: Container[str]) -> list[JobRecord]:
    """One record or many, as a list. Refuses any that was not claimed from one of these tables."""
    is_one = isinstance(records, Record) or not isinstance(records, Iterable)
    given: list[Any] = [records] if is_one else list(records)
    if not all(isinstance(one, JobRecord) and one.table in table_names for one in given):
        raise InvalidArgumentError("Pass a record just as this consumer gave it, or a batch or list of them.")
    return given


class _ClaimedBatch(Batch[Any]):
    """A batch whose records can be acknowledged."""

    records: list[Record[Any]]

    def __iter__(self) -> Iterator[Record[Any]]:
        return iter(self.records)
