"""Claims by hand in several tables."""

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Self

from consumers._claims import Claims, Records, claimed_records
from consumers._records import Batch, Record
from consumers._subscriptions import in_turn, together
from queue_tables.engine import Outcome


class MergedClaims:
    """The `Claims` of several tables, with the verbs of one. The tables take turns at giving a batch."""

    def __init__(self, by_name: Mapping[str, Claims]) -> None:
        self._by_name, self._turns = by_name, deque(by_name.values())

    @property
    def is_finished(self) -> bool:
        return all(claims.is_finished for claims in self._turns)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Record[Any]:
        for record in await self.poll(None, 1):
            return record
        raise StopAsyncIteration

    async def poll(self, timeout: float | None, max_records: int) -> Batch[Any]:
        ends_at = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            for claims in in_turn(self._turns):
                batch: Batch[Any] = await claims.poll(0, max_records)
                if len(batch):
                    return batch
            if (left := ends_at - time.monotonic()) <= 0 or self.is_finished:
                return batch
            waits = [asyncio.create_task(claims.wait_for_news(left)) for claims in self._turns]
            try:
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for wait in waits:
                    wait.cancel()

    async def settle(self, records: Records, outcome: Outcome) -> None:
        await together([partial(claims.settle, own, outcome) for claims, own in self._split(records)])

    async def reject(self, record: Record[Any], reason: str | BaseException) -> None:
        for claims, own in self._split(record):
            for one in own:
                await claims.reject(one, reason)

    async def close(self) -> None:
        await together([claims.close for claims in self._turns])

    def _split(self, records: Records) -> Iterable[tuple[Claims, list[Record[Any]]]]:
        by_claims = defaultdict[Claims, list[Record[Any]]](list)
        for record in claimed_records(records, self._by_name):
            by_claims[self._by_name[record.table]].append(record)
        return by_claims.items()
