"""Spark's batch and stream readers.

Spark builds a reader once to plan and once more, in another process, for the tasks. So a constructor changes
nothing in the table, and a task learns what to read only from its partition.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql.datasource import DataSourceReader, DataSourceStreamReader, InputPartition
from pyspark.sql.streaming.datasource import (
    ReadAllAvailable,
    ReadLimit,
    ReadMaxRows,
    SupportsTriggerAvailableNow,
)
from pyspark.sql.types import StructType

from queue_tables import InvalidArgumentError, MissingFileError, NotFoundError
from queue_tables.core.read.rescales import Rescales
from queue_tables.core.read.search import Offsets, offsets_at, surviving_expiry
from queue_tables.engine import INSERT, KIND_COLUMN
from queue_tables.query.as_of import Point
from queue_tables.query.increments import Rows, plan_changes
from spark_source._changes import keyed_batch_end, keyed_spans
from spark_source._checkpoint import INITIAL, Checkpoint, Document, batch_range
from spark_source._executors import settle_worker
from spark_source._handle import TableHandle
from spark_source._holding import Held, hold
from spark_source._limits import Limits
from spark_source._options import Options
from spark_source._packing import Work, pack
from spark_source._planning import batch_end, latest_offsets, stream_spans
from spark_source._progress import Progress
from spark_source._selection import Selection
from spark_source._spark_internals import arrow_schema
from spark_source._types import check_same_types, spark_batches

_REMOTE_POLL_SECONDS = 0.25


class _Task(NamedTuple):
    work: Sequence[Work]
    held: Held | None


class _Reader:
    def __init__(self, handle: TableHandle, schema_id: int, options: Options, schema: StructType) -> None:
        self._handle, self._task_bytes, self._changes = handle, options.task_bytes, options.changes
        self._selection = Selection(handle, schema_id, options, schema.names)
        check_same_types(schema, self._selection.schema)
        self._schema = arrow_schema(schema)

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        settle_worker()
        store, (work, held) = self._handle.store, partition.value
        if held is not None:
            held.renew(store)
        try:
            yield from spark_batches(self._selection.read(work), self._schema)
        except MissingFileError as error:
            if held is None or not self._has_lost_snapshots(held):
                raise
            raise NotFoundError(
                f"Snapshots of {store.name} that this DataFrame reads have expired. Call `load` again, or use tags."
            ) from error

    def _has_lost_snapshots(self, held: Held) -> bool:
        """Changes are read from the snapshots before the held one too."""
        return self._handle.store.snapshots.gate.look() > (1 if self._changes else held.snapshot.id)

    def _tasks(self, work: Sequence[Work], held: Held | None = None) -> list[InputPartition]:
        return [InputPartition(_Task(task, held)) for task in pack(work, self._task_bytes)]


class BatchReader(_Reader, DataSourceReader):
    """There is no `pushFilters`: Spark would apply one scan's filter to every scan from the same `load`."""

    def __init__(self, handle: TableHandle, schema_id: int, options: Options, schema: StructType) -> None:
        super().__init__(handle, schema_id, options, schema)
        self._moment = options.moment

    def partitions(self) -> list[InputPartition]:
        plan = self._plan_rows if self._changes is None else partial(self._plan_changes, *self._changes)
        return surviving_expiry(self._handle.store, plan) or [InputPartition(_Task([], None))]

    def _plan_rows(self) -> list[InputPartition]:
        store, moment, held = self._handle.store, self._moment, None
        live = store.files(moment.find(store))
        if live.by_bucket and (self._selection.is_keyed or not moment.is_now):
            live, held = hold(store, live, may_move_on=moment.is_now)
        return self._tasks(self._selection.scan().plan(live), held)

    def _plan_changes(self, start: Point, end: Point | None) -> list[InputPartition]:
        store, held = self._handle.store, None
        if self._selection.is_keyed and (live := store.latest_files()).snapshot.id:
            live, held = hold(store, live, may_move_on=True)
            end = live.snapshot.id if end is None else end
        parts = plan_changes(store, start, end)
        # Plain spans can be cut.
        return self._tasks(
            [one.span if isinstance(one, Rows) and one.kind == INSERT else one for one in parts], held
        )


class StreamReader(_Reader, DataSourceStreamReader, SupportsTriggerAvailableNow):
    def __init__(self, handle: TableHandle, schema_id: int, options: Options, schema: StructType) -> None:
        super().__init__(handle, schema_id, options, schema)
        if self._selection.is_keyed and KIND_COLUMN not in schema.names:
            raise InvalidArgumentError(
                f"A stream of {handle.store.name} has updates and deletes, which only `_kind` tells from inserts. "
                "Name it in `columns`, and `drop` it afterwards if you do not need it."
            )
        self._start, self._limits = options.start, options.limits
        self._consumer_id, self._commit_only = options.consumer_id, options.commit_only
        self._target: Offsets | None = None  # where an availableNow run ends
        self._idle_at: tuple[Document, int] | None = None  # an offset, and a snapshot with nothing after it

    def initialOffset(self) -> Document:  # noqa: N802
        return dict(INITIAL)

    def getDefaultReadLimit(self) -> ReadLimit:  # noqa: N802
        """Spark has no limit that combines several. This one only tells its usual triggers from `once`."""
        return ReadMaxRows(self._limits.rows or 2**63 - 1) if any(self._limits) else ReadAllAvailable()

    def prepareForTriggerAvailableNow(self) -> None:  # noqa: N802
        self._target = latest_offsets(self._handle.store)

    def latestOffset(self, start: Document, limit: ReadLimit) -> Document:  # noqa: N802
        store = self._handle.store
        limits = Limits() if isinstance(limit, ReadAllAvailable) else self._limits
        if start == INITIAL:
            first = self._progress.open(self._start) if self._progress else offsets_at(store, self._start)
            return Checkpoint(self._batch_end(first, limits), began_at=first).encode(store)
        finished, _, anchor = Checkpoint.decode(store, start)
        if self._progress:
            self._progress.resume(finished)
            if not self._commit_only:
                # Spark never calls `commit` for its last batch, but it does ask what comes after that.
                self._progress.advance(finished)
            self._progress.renew()
        head_id = self._poll(start)
        end = finished if self._idle_at == (start, head_id) else self._batch_end(finished, limits)
        if any(offset > finished.get(key, 0) for key, offset in end.items()):
            return Checkpoint(end, anchor=anchor).encode(store)
        self._idle_at = start, head_id
        return start

    def partitions(self, start: Document, end: Document) -> list[InputPartition]:
        store = self._handle.store
        first, last = batch_range(store, start, end)
        if self._progress:
            self._progress.resume(first)  # a replay comes before any other call, and needs the pin too
        if self._selection.is_keyed:
            return self._tasks(keyed_spans(store, first, last))
        return self._tasks(stream_spans(store, self._selection.scan(), first, last))

    def commit(self, end: Document) -> None:
        if self._progress:
            finished = Checkpoint.decode(self._handle.store, end).offsets
            self._progress.resume(finished)
            self._progress.advance(finished)

    @cached_property
    def _progress(self) -> Progress | None:
        return None if self._consumer_id is None else Progress(self._handle.store, self._consumer_id)

    def _batch_end(self, start: Offsets, limits: Limits) -> Offsets:
        store = self._handle.store
        target = latest_offsets(store) if self._target is None else self._target
        unread = {key: end for key, end in target.items() if end > start.get(key, 0)}
        if (in_order := Rescales(store).limited(start, unread, store.snapshots.head)) != unread:
            target = in_order
        return (keyed_batch_end if self._selection.is_keyed else batch_end)(store, start, target, limits)

    def _poll(self, start: Document) -> int:
        """An idle query asks a hundred times a second, and an object store charges for each request."""
        store = self._handle.store
        if store.storage.remote and self._idle_at is not None and self._idle_at[0] == start:
            store.runtime.sleep(_REMOTE_POLL_SECONDS)
        return store.snapshots.poll().id
