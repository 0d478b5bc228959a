"""What a consumer hands out."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import chain, islice, repeat
from operator import length_hint
from typing import Any, Generic, NamedTuple

import numpy as np
import pyarrow as pa

from queue_tables import InvalidRecordError, NotFoundError
from queue_tables.engine import (
    Definition,
    ModelReader,
    ReadBatch,
    Receipt,
    Value,
    buffers,
    row_kinds,
    times,
    to_dicts,
)

_OBJECTS_AT_ONCE = 1024
_new_record: Any = tuple.__new__  # several times faster than calling the class


class Record(NamedTuple, Generic[Value]):
    """One row and where it is stored. `partition` is empty if the table has none.

    `value` is a dict, or an object of the consumer's `model`. `offset` is None for the rows of a primary-key
    table's initial state.
    """

    value: Value
    bucket: int
    offset: int | None
    kind: str
    partition: dict[str, Any]
    table: str

    @property
    def attempt(self) -> int:
        """1, 2, ...: which attempt this is, for `run` and with `shared=True`. Otherwise it is always 1."""
        return 1

    @property
    def commit_time(self) -> datetime | None:
        """When it was committed. It is None only for a redriven job and a primary-key table's initial state."""
        return None if self.offset is None else self._find_commit_time()

    def _find_commit_time(self) -> datetime | None:
        raise NotFoundError(
            "This copy of a record has no commit time. Take it from the record that the consumer gave."
        )


class TimedRecord(Record[Any]):
    """A record whose commit time was read with it."""

    _time: datetime | None = None

    def _find_commit_time(self) -> datetime | None:
        return self._time or super()._find_commit_time()


class UntimedRecord(Record[Any]):
    """A record that was not read from a commit, as a redriven job is read from its letter."""

    __slots__ = ()

    def _find_commit_time(self) -> None:
        return None


class JobRecord(Record[Any]):
    """A record that knows its claim. As further fields of the tuple, these would slow every other read."""

    attempt = 1
    receipt: Receipt
    origin: Record[Any]

    def _find_commit_time(self) -> datetime | None:
        return self.origin.commit_time


def _record_type(batch: ReadBatch) -> type[Record[Any]]:
    """A class for each consumer, through which its records find their commit times at no cost to the others."""
    if (finder := batch.marks) is None or isinstance(finder, np.ndarray):
        return Record if batch.is_initial_state else UntimedRecord
    if finder.record_type is None:
        time_ms = finder.time_ms

        class AskingRecord(Record[Any]):
            """A record that asks for its commit time."""

            __slots__ = ()

            def _find_commit_time(self) -> datetime | None:
                return times.to_datetime(time_ms(self.partition, self.bucket, self.offset or 0))

            def __reduce__(self) -> tuple[Any, ...]:
                return Record, tuple(self)

        AskingRecord.__name__ = AskingRecord.__qualname__ = Record.__name__
        finder.record_type = AskingRecord
    made: type[Record[Any]] = finder.record_type
    return made


def model_reader(model: object, definition: Definition, columns: Iterable[str] | None) -> ModelReader | None:
    """The reader for a consumer's `model`, which must fit the columns that the consumer reads."""
    if model is None:
        return None
    reader = ModelReader(model)
    reader.check(definition.schema_of(definition.select(columns)))
    return reader


def records_of(
    definition: Definition, batch: ReadBatch, model: ModelReader | None = None
) -> Iterator[Record[Any]]:
    """Raises InvalidRecordError on reaching a row that does not fit the model."""
    if model is None:
        return records_and_values(definition, [batch])[0]
    return _typed_records(definition, batch, model)


def _typed_records(definition: Definition, batch: ReadBatch, model: ModelReader) -> Iterator[Record[Any]]:
    done = 0
    while done < len(batch.rows):  # each part ends before a row that does not fit, which then raises
        records, values = records_and_values(definition, [batch.slice(done, _OBJECTS_AT_ONCE)], model)
        done += length_hint(values)
        yield from records


def as_model(record: Record[Any], batch: ReadBatch, model: ModelReader | None) -> Record[Any]:
    """The record with an object in place of its dict. `batch` has the rows that it came with."""
    if model is None:
        return record
    try:
        try:
            value = model.builder(batch.rows.schema)(record.value)
        except InvalidRecordError:
            if not record.kind.startswith("-"):
                raise
            value = model.partial_object(batch.rows.schema, record.value)
    except InvalidRecordError as error:
        place = f"It is at offset {record.offset} of bucket {record.bucket} in {record.table}."
        raise InvalidRecordError(error.field, f"{error.problem} {place}") from None
    made = record._replace(value=value)
    return _timed(made, record._time) if isinstance(record, TimedRecord) else made


def _timed(fields: Iterable[Any], commit_time: datetime | None) -> TimedRecord:
    record: TimedRecord = _new_record(TimedRecord, fields)
    record._time = commit_time
    return record


def records_and_values(
    definition: Definition, batches: Sequence[ReadBatch], model: ModelReader | None = None
) -> tuple[Iterator[Record[Any]], Iterator[object]]:
    """The records of batches with one schema, and the iterator of their values. Its length hint counts them.

    A record is made only when it is taken. A list of them would live through young garbage collections, and so
    bring on full ones. Dicts of plain values do not, as the collector does not track them.

    With a model they may end early, as before a row that does not fit. If that is the first, it raises.
    """
    rows = batches[0].rows if len(batches) == 1 else buffers.joined([batch.rows for batch in batches])
    if model is not None:
        values = iter(_objects(definition, rows, batches[0], model))
    else:
        values = iter(
            to_dicts(rows.drop_columns(row_kinds.KIND_COLUMN) if definition.has_row_kinds else rows)
        )
    if len(batches) == 1:
        return _records(definition, batches[0], values), values
    parts = (_records(definition, batch, islice(values, len(batch.rows))) for batch in batches)
    return chain.from_iterable(parts), values


def _records(definition: Definition, batch: ReadBatch, values: Iterator[object]) -> Iterator[Record[Any]]:
    kinds = batch.rows.column(row_kinds.KIND_COLUMN).to_pylist() if definition.has_row_kinds else None
    fields = zip(
        values,
        repeat(batch.bucket_id.bucket),
        repeat(None) if batch.is_initial_state else batch.row_offsets(),
        kinds or repeat(row_kinds.DEFAULT_KIND),
        repeat(definition.partition_of(batch.bucket_id)),
        repeat(definition.name),
    )
    if (times_ms := batch.commit_times_ms()) is not None:
        return map(_timed, fields, map(times.to_datetime, times_ms))
    return map(_new_record, repeat(_record_type(batch)), fields)


def _objects(definition: Definition, rows: pa.Table, batch: ReadBatch, model: ModelReader) -> list[Any]:
    """Those of `rows`, or of the first of them. `batch` is the first that they come from."""
    objects = model.leading_objects(rows)
    if len(objects) < len(batch.rows):  # a deletion that has only its key, or a row that does not fit
        rest = batch.slice(len(objects), len(batch.rows) - len(objects))
        try:
            objects.extend(as_model(record, rest, model).value for record in records_of(definition, rest))
        except InvalidRecordError:
            if not objects:
                raise
    return objects


class Batch(Generic[Value]):
    """Records of one table, in order within each bucket. They stay in Arrow until they are iterated.

    - `watermark`: every row committed up to it is in this batch or an earlier one.
    - `late_rows`: how many rows have an event time before a watermark that the consumer had reached.
    """

    def __init__(
        self,
        definition: Definition,
        schema: pa.Schema,
        batches: Sequence[ReadBatch],
        watermark_ms: int | None,
        late_rows: int,
        model: ModelReader | None = None,
    ) -> None:
        self._definition, self._schema, self._batches = definition, schema, batches
        self._model = model
        self.table = definition.name
        self.watermark: datetime | None = times.to_datetime(watermark_ms)
        self.late_rows = late_rows

    def __repr__(self) -> str:
        return f"<Batch of {len(self)} records from {self.table}>"

    def __len__(self) -> int:
        return sum(len(batch.rows) for batch in self._batches)

    def __iter__(self) -> Iterator[Record[Value]]:
        for batch in self._batches:
            yield from records_of(self._definition, batch, self._model)

    def to_arrow(self, *, offsets: bool = False, commit_times: bool = False) -> pa.Table:
        """The rows, with `_kind` if the table has a primary key. `offsets` adds `_bucket` and `_offset`.

        `commit_times` adds `_commit_time`, which is null where a record's `commit_time` is None.
        """
        rows = pa.Table.from_batches(
            [part for batch in self._batches for part in batch.rows.to_batches()], self._schema
        )
        if offsets:
            buckets = [
                buffers.array_of(np.full(len(one.rows), one.bucket_id.bucket), pa.int32())
                for one in self._batches
            ]
            numbers = [batch.offset_column() for batch in self._batches]
            rows = rows.append_column("_bucket", pa.chunked_array(buckets, pa.int32()))
            rows = rows.append_column("_offset", pa.chunked_array(numbers, pa.int64()))
        if commit_times:
            parts = [batch.commit_time_column() for batch in self._batches]
            rows = rows.append_column("_commit_time", pa.chunked_array(parts, pa.timestamp("us", "UTC")))
        return rows

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_arrow().__arrow_c_stream__(requested_schema)
