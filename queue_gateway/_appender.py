"""A table's queue of requests to store rows, and the task that empties it.

Invariant: requests are committed whole and in the order they arrived, one commit at a time. The next commit
starts when the last one ends, or soon after, with whatever has arrived. A failed commit fails only its own
requests.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa

from queue_async.threads import result_within
from queue_gateway._appended import Appended, Once
from queue_gateway._errors import OverloadedError, logging_failure
from queue_gateway._shared_commit import Outcome, Request, Rows, SharedCommits
from queue_tables import QueueTablesError
from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.engine import DEFAULT_TIMEOUT_SECONDS, Definition, TableStore

BUFFER_BYTES = 64 * 2**20
# Each commit wakes every follower, so with many senders a pause between commits gets more done.
_CROWD_REQUESTS = 24
_LONGEST_PAUSE_SECONDS = 0.08
REQUEST_BYTES = 2048  # what a request takes besides its rows

# Told the rows stored, the seconds it took, and the errors of the requests that failed.
CommitListener = Callable[[int, float, list[Exception]], None]


class Appender:
    def __init__(
        self,
        store: TableStore,
        on_commit: CommitListener = lambda rows, seconds, errors: None,
        *,
        buffer_bytes: int = BUFFER_BYTES,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        self._store, self._commits, self._on_commit = store, SharedCommits(store), on_commit
        self._buffer_bytes, self._timeout = buffer_bytes, timeout
        self._waiting: deque[Request] = deque()
        self._task: asyncio.Task[None] | None = None
        self.buffered_bytes = 0

    @property
    def definition(self) -> Definition:
        return self._store.definition

    def conform(self, data: Any) -> pa.Table:
        """Check anything that `Table.write` takes, and convert it for `submit`. Blocks; any thread may call it."""
        return pa.concat_tables(list(self.conform_in_pieces(data)) or [self._commits.stager.to_arrow([])])

    def conform_in_pieces(self, data: Any) -> Iterator[pa.Table]:
        return self._commits.stager.conform(data)

    def submit(
        self, rows: Rows, read_again: Callable[[], Rows], *, once: Once | None = None
    ) -> asyncio.Future[Appended]:
        """Queue rows, to be stored all or none. The future ends once they are durable; cancelling undoes nothing.

        If the commit finds a newer schema than theirs, it calls `read_again`, off the event loop.
        """
        answer: asyncio.Future[Appended] = asyncio.get_running_loop().create_future()
        if not rows.table.num_rows:
            answer.set_result(Appended(self._store.snapshots.head.id, []))
            return answer
        return self._enqueue(Request(rows, read_again, once, rows.table.nbytes + REQUEST_BYTES, answer))

    async def refuse_unless_stored(self, once: Once, refusal: Exception) -> Appended:
        """For rows that do not fit the table now, but may have been stored under this key when they did."""
        answer: asyncio.Future[Appended] = asyncio.get_running_loop().create_future()
        rows = Rows(self.definition, pa.table({}))
        return await self._enqueue(Request(rows, lambda: rows, once, REQUEST_BYTES, answer, refusal))

    def _enqueue(self, request: Request) -> asyncio.Future[Appended]:
        size_bytes = request.size_bytes
        if self.buffered_bytes and self.buffered_bytes + size_bytes > self._buffer_bytes:
            raise OverloadedError(
                f"Records for {self._store.name} arrive faster than they can be stored, and these were not. "
                "Send them again in a moment."
            )
        self.buffered_bytes += size_bytes
        self._waiting.append(request)
        if self._task is None:
            self._task = asyncio.create_task(self._drain())
        return request.answer

    async def close(self) -> None:
        """Wait for all requests, and stop holding the table's watermark back."""
        while self._task is not None:
            await asyncio.shield(self._task)
        deadline = CommitDeadline(self._store, self._timeout)
        with suppress(QueueTablesError):  # then it is released by going idle
            await self._in_thread(partial(self._commits.release_watermark, deadline), deadline)

    async def _drain(self) -> None:
        try:
            while self._waiting:
                started = self._store.runtime.monotonic()
                outcomes = await self._commit(list(self._waiting))
                for _ in outcomes:
                    request = self._waiting.popleft()
                    self.buffered_bytes -= request.size_bytes
                    _answer(request, outcomes[request])
                stored = [
                    one for one in outcomes.values() if isinstance(one, Appended) and not one.is_duplicate
                ]
                with logging_failure(f"A commit to {self._store.name} could not be reported"):
                    self._on_commit(
                        sum(one.row_count for one in stored),
                        self._store.runtime.monotonic() - started,
                        [one for one in outcomes.values() if isinstance(one, Exception)],
                    )
                if len(outcomes) > _CROWD_REQUESTS:
                    await asyncio.sleep(
                        min(self._store.runtime.monotonic() - started, _LONGEST_PAUSE_SECONDS)
                    )
        finally:
            self._task = None

    async def _commit(self, requests: list[Request]) -> dict[Request, Outcome]:
        deadline, commits = CommitDeadline(self._store, self._timeout), self._commits

        def work() -> dict[Request, Outcome]:
            commits.tidy()
            return commits.commit(requests, deadline)

        try:
            outcomes: dict[Request, Outcome] = await self._in_thread(work, deadline)
        except Exception as error:  # noqa: BLE001 - handed to all who wait, who would otherwise hang
            self._commits = commits.successor()  # its thread may still be running
            failure = error if isinstance(error, QueueTablesError) else deadline.abandon(error)
            return dict.fromkeys(requests, failure)
        return outcomes

    async def _in_thread(self, work: Callable[[], Any], deadline: CommitDeadline) -> Any:
        return await result_within(self._store.runtime.submit(work), self._timeout, deadline.abandon)


def _answer(request: Request, outcome: Outcome) -> None:
    if request.answer.done():
        return
    if isinstance(outcome, Appended):
        request.answer.set_result(outcome)
    else:
        request.answer.set_exception(outcome)
        request.answer.exception()  # its client may have left, which asyncio need not log
