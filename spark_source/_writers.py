"""Spark's batch and stream writers. Only the tasks' messages connect a write with its commit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql.datasource import DataSourceArrowWriter, DataSourceStreamArrowWriter, WriterCommitMessage

from queue_tables import InvalidArgumentError, NotFoundError
from spark_source._batch_ids import MicroBatch
from spark_source._executors import settle_worker
from spark_source._options import Options
from spark_source._sink import Sink, TaskOutput
from spark_source._spark_internals import batch_of_task

Messages = Sequence[WriterCommitMessage | None]


@dataclass
class _TaskMessage(WriterCommitMessage):
    """A task's report to the driver."""

    output: TaskOutput
    query_id: str = ""


class BatchWriter(DataSourceArrowWriter):
    """The sink of a batch write."""

    def __init__(self, sink: Sink, batch: MicroBatch | None) -> None:
        self._sink, self._batch = sink, batch

    def write(self, iterator: Iterator[pa.RecordBatch]) -> WriterCommitMessage:
        return _TaskMessage(_write(self._sink, iterator))

    def commit(self, messages: Messages) -> None:
        self._sink.commit(_outputs(messages), self._batch)

    def abort(self, messages: Messages) -> None:
        _abort(self._sink, messages)


class StreamWriter(DataSourceStreamArrowWriter):
    """The sink of a streaming query. Spark makes one for each batch, before it says which.

    Only the first batch may create the table. `open_sink` is told whether it may do so.
    """

    def __init__(self, options: Options, open_sink: Callable[[bool], Sink]) -> None:
        self._location, self._fails_on_data_loss = options.location, options.fails_on_data_loss
        self._open_sink = open_sink
        self._sink: Sink | None = None
        with suppress(NotFoundError):
            self._sink = open_sink(False)

    def write(self, iterator: Iterator[pa.RecordBatch]) -> WriterCommitMessage:
        query_id, batch_id = batch_of_task(TaskContext.get())
        sink = self._sink_for(is_first=batch_id == 0)
        if batch_id == 0 and (former := sink.columns.former):
            raise InvalidArgumentError(
                f"Table {sink.handle.store.name} has dropped or renamed {', '.join(map(repr, former))}, and "
                "nothing was written. A new query must use the present columns."
            )
        return _TaskMessage(_write(sink, iterator), query_id)

    def commit(self, messages: Messages, batchId: int) -> None:  # noqa: N803
        query_id = next((one.query_id for one in messages if isinstance(one, _TaskMessage)), None)
        sink = self._sink_for(is_first=batchId == 0)
        batch = None if query_id is None else MicroBatch(query_id, batchId)
        if batch is not None and self._fails_on_data_loss:
            remedy = "set `failOnDataLoss` to false to go on without them"
            batch.check_follows(sink.handle.store, remedy, may_start_late=False)
            row_count = sum(output.input_rows for output in _outputs(messages))
            batch.check_is_new_or_replayed(
                sink.handle.store, row_count, "set `failOnDataLoss` to false to skip it"
            )
        sink.commit(_outputs(messages), batch)

    def abort(self, messages: Messages, batchId: int) -> None:  # noqa: N803
        if self._sink is not None:  # otherwise orphan clean-up takes the files
            _abort(self._sink, messages)

    def _sink_for(self, *, is_first: bool) -> Sink:
        if self._sink is None and not is_first:
            raise NotFoundError(
                f"There is no table at {self._location}, though this query has written batches before. If it was "
                "dropped on purpose, start the query with a new checkpointLocation."
            )
        return self._sink or self._open_sink(True)


def _write(sink: Sink, batches: Iterator[pa.RecordBatch]) -> TaskOutput:
    settle_worker()
    task = TaskContext.get()
    return sink.finish_task(sink.stage(batches), task.partitionId() if task else 0)


def _outputs(messages: Messages) -> list[TaskOutput]:
    return [message.output for message in messages if isinstance(message, _TaskMessage)]


def _abort(sink: Sink, messages: Messages) -> None:
    """Spark also aborts after a commit that raised, and may have landed. Only a failed task rules that out."""
    if None in messages:
        sink.discard(_outputs(messages))
