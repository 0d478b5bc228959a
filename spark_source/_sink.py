"""Writing from Spark: tasks stage data files, and the driver publishes them all in one commit.

Invariant: a query's batch is stored at most once. The snapshot that holds its rows also records its id under
the query's name, and every attempt to commit checks that record in the snapshot that it builds on.
Of two rows with one primary key, the later is that of the later commit, then task, then place in the task.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple

import pyarrow as pa

from queue_tables import InvalidArgumentError, QueueTablesError
from queue_tables.core.commit.draft import Draft
from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.core.commit.rewrites import Rewrites
from queue_tables.core.read.search import surviving_expiry
from queue_tables.core.write.staging import Staged
from queue_tables.core.write.writer import Writer
from queue_tables.engine import BucketId, maintenance_of
from queue_tables.format.manifest import DataFile
from queue_tables.keyed.ahead import Attempt, by_target, needs_whole_buckets, number_ahead
from queue_tables.keyed.staging import KeyedStager
from queue_tables.maintenance.removal import remove_rows
from spark_source._batch_ids import MicroBatch
from spark_source._columns import ColumnMap
from spark_source._handle import TableHandle

Overwrite = bool | Literal["partitions"]  # the latter: only those that get rows

_COMMIT_SECONDS = 120.0  # giving up throws a whole job's work away


class Plan(NamedTuple):
    """How a write treats what the table has."""

    overwrite: Overwrite
    force: bool
    adds_columns: bool

    @classmethod
    def checked(cls, overwrite: Overwrite, force: bool, adds_columns: bool) -> "Plan":
        if not isinstance(overwrite, bool) and overwrite != "partitions":
            raise InvalidArgumentError(
                f'`overwrite` must be True, False or "partitions", not {overwrite!r:.80}.'
            )
        if force and not overwrite:
            raise InvalidArgumentError("`force` applies only to overwriting and complete mode. Leave it out.")
        return cls(overwrite, force, adds_columns)


class TaskOutput(NamedTuple):
    table_identity: str
    staged: Staged
    numbered: Sequence[Attempt] = ()
    input_rows: int = 0  # before a key's records are merged, so however the tasks were cut


class _AlreadyCommittedError(QueueTablesError):
    pass


@dataclass(frozen=True)
class Sink:
    handle: TableHandle
    schema_id: int  # all tasks stage under it, and the commit brings their files up to date if need be
    columns: ColumnMap
    plan: Plan

    def stage(self, batches: Iterable[pa.RecordBatch]) -> TaskOutput:
        """Write one task's rows to durable files that nothing refers to yet."""
        rest = iter(batches)
        first = next(rest, None)
        if first is None:
            return TaskOutput(self.handle.identity, Staged())
        stager, columns = self.handle.log_under(self.schema_id).kind.stager(), self.columns
        row_counts = []

        def counted() -> Iterator[pa.RecordBatch]:
            for batch in chain([first], rest):
                row_counts.append(batch.num_rows)
                yield columns.batch(batch)

        rows = pa.RecordBatchReader.from_batches(columns.schema(first.schema), counted())
        staged = stager.stage(stager.conform(rows))
        stager.write_out(staged)
        return TaskOutput(self.handle.identity, staged, input_rows=sum(row_counts))

    def finish_task(self, output: TaskOutput, task_index: int) -> TaskOutput:
        """Number a task's keyed records at once, if that needs no other task's."""
        store = self.handle.store
        if not store.definition.is_keyed or needs_whole_buckets(store):
            return output
        numbered = [self.number(files, task_index) for files in by_target(output.staged.files)]
        return output._replace(numbered=numbered)

    def can_number_ahead(self) -> bool:
        """Not a lookup against rows that the same commit removes, nor under a schema that is out of date."""
        store = self.handle.store
        if not store.definition.is_keyed or (self.plan.overwrite and needs_whole_buckets(store)):
            return False
        return self.handle.latest_schema_id() == self.schema_id

    def number(self, files: Sequence[DataFile], place: int = 0) -> Attempt:
        """The heavy part of a keyed table's commit, for one bucket's staged files."""
        store = self.handle.log_under(self.schema_id)
        return surviving_expiry(store, lambda: number_ahead(store, files, place))

    def commit(self, outputs: Sequence[TaskOutput], batch: MicroBatch | None) -> None:
        """Publish the tasks' files in the tasks' order, unless the batch is a replay."""
        store = self.handle.store
        if any(output.table_identity != self.handle.identity for output in outputs):
            raise store.schemas.dropped()
        store.schemas.refresh()
        whole = together(self.handle, outputs)
        if whole.staged.files or (self.plan.overwrite is True and store.latest_files().by_bucket):
            with suppress(_AlreadyCommittedError):  # the writer has deleted this attempt's files
                self._publish(whole, batch)
        elif batch is not None:
            batch.record_as_empty(store)
        maintenance_of(self.handle.table).after_write()

    def discard(self, outputs: Sequence[TaskOutput]) -> None:
        """Only for files that no commit has been attempted with."""
        store, whole = self.handle.store, together(self.handle, outputs)
        store.kind.stager().discard(whole.staged)
        if store.definition.is_keyed:
            store.storage.discard([path for one in whole.numbered for path in one.numbered.paths(store)])

    def _publish(self, whole: TaskOutput, batch: MicroBatch | None) -> None:
        store, staged = self.handle.store, whole.staged
        writer = Writer(store, None if batch is None else batch.producer_id)
        if store.definition.is_keyed:
            writer.stager = KeyedStager(
                store.frozen(store.schemas.definition_of(self.schema_id)), whole.numbered
            )
        deadline, partitions = (
            CommitDeadline(store, _COMMIT_SECONDS),
            {key.partition for key in staged.buckets},
        )

        def is_replaced(bucket_id: BucketId) -> bool:
            return self.plan.overwrite is True or bucket_id.partition in partitions

        def prepare(draft: Draft) -> dict[str, int] | None:
            if batch is not None and batch.last_stored_id(draft.state) >= batch.id:
                raise _AlreadyCommittedError
            if self.plan.overwrite:
                remove_rows(store, draft, rewrites, is_replaced, force=self.plan.force)
            return None if batch is None else batch.marker(whole.input_rows)

        with Rewrites(store, deadline) as rewrites:
            writer.commit(staged, deadline, prepare=prepare, is_last=batch is None)


def together(handle: TableHandle, outputs: Sequence[TaskOutput]) -> TaskOutput:
    parts = [output.staged for output in outputs]
    staged = Staged(
        files=[file for part in parts for file in part.files],
        max_event_ms=max(
            (part.max_event_ms for part in parts if part.max_event_ms is not None), default=None
        ),
        late_rows=sum(part.late_rows for part in parts),
    )
    numbered = [one for output in outputs for one in output.numbered]
    return TaskOutput(handle.identity, staged, numbered, sum(output.input_rows for output in outputs))
