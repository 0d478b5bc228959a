"""A table's queue of requests to store rows.

Invariant: requests are committed whole and in the order they arrived. A failed commit fails only its own requests.
"""

import asyncio
import math
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import accumulate, islice
from typing import Any

import pyarrow as pa

from queue_async.group_commit import GroupCommitQueue, answer
from queue_async.threads import commit_in_thread
from queue_gateway._append_requests import Appended, AppendRequest, CheckedRows, IdempotencyCheck
from queue_gateway._errors import OverloadedError, logging_failure
from queue_gateway._shared_commit import Outcomes, SharedCommits
from queue_tables import QueueTablesError
from queue_tables.engine import (
    DEFAULT_TIMEOUT_SECONDS,
    CommitDeadline,
    Definition,
    Placement,
    TableReader,
    TableStore,
    TableWriter,
)

BUFFER_BYTES = 64 * 2**20
REQUEST_BYTES = 2048  # what a request takes besides its rows
# On a disk, a larger commit is no quicker, and its copies of the rows take much memory.
_COMMIT_BYTES = 8 * 2**20
# A commit with files and a snapshot of its own is dear, so with many senders a pause between such gets more done.
_PAUSE_ABOVE_REQUESTS = 24
_LONGEST_PAUSE_SECONDS = 0.08

# Told the rows stored, the seconds it took, and the errors of the requests that failed.
CommitListener = Callable[[int, float, list[Exception]], None]


class Appender(GroupCommitQueue[AppendRequest]):
    """The gateway's writer for one table, shared by all clients. A full buffer refuses requests."""

    def __init__(
        self,
        store: TableStore,
        on_commit: CommitListener = lambda rows, seconds, errors: None,
        *,
        buffer_bytes: int | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        super().__init__(store, buffer_bytes or BUFFER_BYTES, timeout)
        self._commits, self._on_commit = SharedCommits(TableWriter(store, uses_journal=True)), on_commit
        self._commit_began = self._paused_until = -math.inf

    @property
    def definition(self) -> Definition:
        return self._store.definition

    @property
    def writer(self) -> TableWriter:
        return self._commits.writer

    def check(self, data: Any) -> pa.Table:
        """Check anything that `Table.write` takes, and convert it for `submit`. Blocks; any thread may call it."""
        stager = self.writer.stager
        return pa.concat_tables(list(stager.check_rows(data)) or [stager.to_arrow([])])

    def submit(
        self,
        rows: CheckedRows,
        read_again: Callable[[], CheckedRows],
        idempotency: IdempotencyCheck | None = None,
    ) -> asyncio.Future[Appended]:
        """Queue rows, to be stored all or none. The future ends once they are durable; cancelling undoes nothing.

        If the commit finds a newer schema than theirs, it calls `read_again`, off the event loop.
        """
        request = AppendRequest(rows, read_again, idempotency, rows.table.nbytes + REQUEST_BYTES)
        if len(rows.table):
            return self._enqueue(request)
        request.answer.set_result(Appended(self.writer.known_snapshot_id, Placement.of([], [])))
        return request.answer

    async def refuse_unless_stored(self, idempotency: IdempotencyCheck, refusal: Exception) -> Appended:
        """Raise `refusal`, unless the request is a retry of one that was stored before the schema changed."""
        rows = CheckedRows(self.definition, pa.table({}))
        return await self._enqueue(AppendRequest(rows, lambda: rows, idempotency, REQUEST_BYTES, refusal))

    async def close(self) -> None:
        """Wait for all requests, and stop holding the table's watermark back."""
        await self._wait_until_empty()
        writer, deadline = self.writer, CommitDeadline(self._store, self._timeout)
        if writer.holds_watermark:
            last_commit = partial(writer.append, None, deadline, is_last=True)
            with suppress(QueueTablesError):  # then it is released by going idle
                await commit_in_thread(self._store, last_commit, deadline)

    def _enqueue(self, request: AppendRequest) -> asyncio.Future[Appended]:
        if not self._has_room(request.size_bytes):
            raise OverloadedError(
                f"Records for {self._store.name} arrive faster than they can be stored, and these were not. "
                "Send them again in a moment."
            )
        self._push(request)
        return request.answer

    async def _next_group(self) -> list[AppendRequest]:
        if (pause_seconds := self._paused_until - self._store.runtime.monotonic()) > 0:
            await asyncio.sleep(min(pause_seconds, _LONGEST_PAUSE_SECONDS))
        self._commit_began = self._store.runtime.monotonic()
        if self.buffered_bytes <= _COMMIT_BYTES or TableReader(self._store).is_remote:
            return list(self._queue)
        totals = list(accumulate(request.size_bytes for request in self._queue))
        return list(islice(self._queue, max(1, bisect_right(totals, _COMMIT_BYTES))))

    async def _commit(self, group: list[AppendRequest], deadline: CommitDeadline) -> None:
        commit = partial(self._commits.commit, group, deadline)
        self._settle(await commit_in_thread(self._store, commit, deadline))

    def _fail(self, group: list[AppendRequest], error: QueueTablesError) -> None:
        self._commits = SharedCommits(self.writer.successor())  # its thread may still be running
        self._settle(dict.fromkeys(group, error))

    def _settle(self, outcomes: Outcomes) -> None:
        for _ in outcomes:
            request = self._pop()
            answer(request.answer, outcomes[request])
        now = self._store.runtime.monotonic()
        seconds = now - self._commit_began
        if len(outcomes) > _PAUSE_ABOVE_REQUESTS and not self.definition.has_journal:
            self._paused_until = now + min(seconds, _LONGEST_PAUSE_SECONDS)
        stored = [one for one in outcomes.values() if isinstance(one, Appended) and not one.is_duplicate]
        errors = [one for one in outcomes.values() if isinstance(one, Exception)]
        with logging_failure(f"A commit to {self._store.name} could not be reported"):
            self._on_commit(sum(one.placement.row_count for one in stored), seconds, errors)
