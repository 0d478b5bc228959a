"""One commit for many requests. Everything here blocks.

Invariant: a request with a key is stored only by a snapshot on whose parent its check passed, and is called a
duplicate, or refused, only by receipts that are durable and were the latest after it arrived. Its rows are
stored only under the schema that they were read under: after a change, they are read again from what was sent.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from queue_gateway._appended import Appended, Once, split_by_request
from queue_gateway._receipts import Receipts
from queue_tables import (
    AggregateError,
    CommitFailedError,
    InvalidRecordError,
    MissingFileError,
    QueueTablesError,
)
from queue_tables.core.commit.draft import Draft
from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.core.metadata.state import QueueState
from queue_tables.core.write.routing import ANY_BUCKET, Integers
from queue_tables.core.write.staging import Staged, Stager
from queue_tables.core.write.writer import Writer
from queue_tables.engine import Definition, TableStore
from queue_tables.keyed.aggregate_errors import rows_concerned

Outcome = Appended | Exception


class Rows(NamedTuple):
    """A request's records, conformed to the table."""

    definition: Definition  # the table's when the reading began
    table: pa.Table
    buckets: Integers | None = None  # a bucket or ANY_BUCKET for each row, if there is no bucket key


@dataclass(eq=False)
class Request:
    rows: Rows
    read_again: Callable[[], Rows]
    once: Once | None
    size_bytes: int
    answer: asyncio.Future[Appended]
    refusal: Exception | None = None  # its outcome, unless it turns out to be a duplicate


class _OvertakenError(QueueTablesError):
    """Since the requests were checked, the schema has changed, or another server has used one of their keys."""


class SharedCommits:
    def __init__(self, store: TableStore) -> None:
        self._store, self._writer, self._receipts = store, Writer(store), Receipts(store)
        self._stager = self._writer.stager

    @property
    def stager(self) -> Stager:
        """For the table's latest known schema."""
        if self._stager.definition is not self._store.definition:
            self._stager = self._store.frozen().kind.stager()
        return self._stager

    def commit(self, requests: Sequence[Request], deadline: CommitDeadline) -> dict[Request, Outcome]:
        """The outcomes of the first requests, at least one. The others must wait for the next commit."""
        while True:
            self._writer.stager = self.stager
            outcomes, new = self._screen(requests)
            try:
                self._check_schema(self._store.definition)
                return outcomes | dict(zip(new, self._commit(new, deadline) if new else (), strict=True))
            except _OvertakenError:
                if not deadline.remaining:
                    raise deadline.abandon() from None
            except AggregateError as error:  # the requests without its keys are tried again
                for request in new:
                    if rows_concerned(error, request.rows.table).any():
                        request.refusal = error
            except QueueTablesError as error:
                if not (deadline.remaining and self._is_overtaken_by_a_change(error)):
                    return outcomes | dict.fromkeys(new, error)

    def successor(self) -> "SharedCommits":
        """The same source of the watermark, sharing nothing that a commit under way could change."""
        successor = copy(self)
        successor._writer, successor._receipts = copy(self._writer), Receipts(self._store)
        return successor

    def tidy(self) -> None:
        if self._receipts.has_garbage:
            with suppress(QueueTablesError):  # the next round takes what stays
                self._receipts.delete_garbage()

    def release_watermark(self, deadline: CommitDeadline) -> None:
        if self._writer.watermark_ms is not None:
            self._writer.commit(Staged(), deadline, is_last=True)

    def _check_schema(self, definition: Definition) -> None:
        if definition is not self._writer.stager.definition:
            raise _OvertakenError

    def _is_overtaken_by_a_change(self, error: QueueTablesError) -> bool:
        """Nothing was stored, as some rows no longer fit. Screening again tells whose they are."""
        is_misfit = isinstance(error, CommitFailedError) and isinstance(error.__cause__, InvalidRecordError)
        return is_misfit and self._writer.stager.definition is not self._store.definition

    def _screen(self, requests: Sequence[Request]) -> tuple[dict[Request, Outcome], list[Request]]:
        """The requests that are settled without a commit, and those to store."""
        with suppress(MissingFileError):  # that all are new needs no fresh look, as the commit checks it
            outcomes, new = self._screen_at(self._store.state(self._store.snapshots.head), requests)
            if not outcomes:
                return outcomes, new
        while True:
            head, state = self._store.latest()
            try:
                return self._screen_at(state, requests)
            except MissingFileError:
                if self._store.snapshots.refresh().id == head.id:
                    raise

    def _screen_at(
        self, state: QueueState, requests: Sequence[Request]
    ) -> tuple[dict[Request, Outcome], list[Request]]:
        stored, expected = self._stored(state, requests), dict[str, Any]()
        outcomes: dict[Request, Outcome] = {}
        new = []
        for request in requests:
            once = request.once
            value = None if once is None else expected.get(once.key, stored.get(once.key))
            outcome = _checked(once, value) or request.refusal or self._refit(request)
            if outcome is None:
                new.append(request)
                if once is not None:
                    stand_in = Appended.in_one_bucket(0, 0, 0, len(request.rows.table))
                    expected[once.key] = once.record(value, stand_in)
            elif once is not None and once.key in expected:
                break  # its fate hangs on this commit's
            else:
                outcomes[request] = outcome
        return outcomes, new

    def _refit(self, request: Request) -> QueueTablesError | None:
        """Bring a request's rows to the table's schema and buckets, or say why they do not fit."""
        stager = self._writer.stager
        try:
            if request.rows.definition is not stager.definition:
                request.rows = request.read_again()
            _check_buckets(stager, request.rows.buckets)
        except QueueTablesError as error:
            return error
        return None

    def _stored(self, state: QueueState, requests: Sequence[Request]) -> dict[str, Any]:
        keys = {request.once.key for request in requests if request.once is not None}
        return self._receipts.find(state, keys) if keys else {}

    def _commit(self, requests: Sequence[Request], deadline: CommitDeadline) -> list[Appended]:
        stager, staged = self._writer.stager, Staged()
        row_counts = [len(request.rows.table) for request in requests]
        rows = [request.rows for request in requests]
        stager.add(staged, pa.concat_tables(one.table for one in rows), _chosen_buckets(rows))
        foreseen: dict[int, list[Appended]] = {}

        def prepare(draft: Draft) -> None:
            self._check_schema(draft.definition)
            if not any(request.once for request in requests):
                return
            placements = stager.placements(staged, _next_offsets(draft.state, staged))
            foreseen[draft.id] = split_by_request(draft.id, placements, row_counts)
            values = self._stored(draft.state, requests)
            for request, appended in zip(requests, foreseen[draft.id], strict=True):
                if (once := request.once) is not None:
                    if _checked(once, values.get(once.key)) is not None:
                        raise _OvertakenError
                    values[once.key] = once.record(values.get(once.key), appended)
            self._receipts.store(draft, values, staged.unwritten)

        snapshot_id, starts = self._writer.commit(staged, deadline, prepare=prepare)
        if foreseen and not stager.definition.is_dynamic:
            return foreseen[snapshot_id]
        return split_by_request(snapshot_id, stager.placements(staged, starts), row_counts)


def _check_buckets(stager: Stager, buckets: Integers | None) -> None:
    if buckets is not None:
        for bucket in {int(buckets.min()), int(buckets.max())} - {ANY_BUCKET}:
            stager.router.checked_bucket(bucket)


def _checked(once: Once | None, stored: Any) -> Outcome | None:
    try:
        earlier = None if once is None else once.check(stored)
    except Exception as error:  # noqa: BLE001 - raised to the one request that it is about
        return error
    return None if earlier is None else replace(earlier, is_duplicate=True)


def _next_offsets(state: QueueState, staged: Staged) -> list[int]:
    """The first offset that each staged file gets in a commit on this state."""
    ends, starts = state.ends(), []
    for file in staged.files:
        starts.append(ends.get(file.bucket_id, 0))
        ends[file.bucket_id] = starts[-1] + file.row_count
    return starts


def _chosen_buckets(rows: Sequence[Rows]) -> Integers | None:
    if all(one.buckets is None for one in rows):
        return None
    return np.concatenate(
        [np.full(len(one.table), ANY_BUCKET) if one.buckets is None else one.buckets for one in rows]
    )
