"""What a consumer hands out."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from queue_tables.engine import Definition, ReadBatch, buffers, row_kinds, times, to_dicts

_new_record: Any = tuple.__new__  # several times faster than calling the class


class Record(NamedTuple):
    """One row and where it is stored. `partition` is empty if the table has none.

    `offset` is None for the rows of a primary-key table's initial state.
    """

    value: dict[str, Any]
    bucket: int
    offset: int | None
    kind: str
    partition: dict[str, Any]
    table: str


def records_of(definition: Definition, batch: ReadBatch) -> Iterator[Record]:
    return records_and_values(definition, batch)[0]


def records_and_values(definition: Definition, batch: ReadBatch) -> tuple[Iterator[Record], Iterator[object]]:
    """The records, and the iterator from which they take their values. Its length hint says how many are left.

    A record is made only when it is taken. A list of them would live through young garbage collections, and so
    bring on full ones. Dicts of plain values do not, as the collector does not track them.
    """
    rows, kinds = batch.rows, repeat(row_kinds.DEFAULT_KIND)
    if definition.has_row_kinds:
        rows, kinds = rows.drop_columns(row_kinds.KIND_COLUMN), rows.column(row_kinds.KIND_COLUMN).to_pylist()
    values = iter(to_dicts(rows))
    fields = zip(
        values,
        repeat(batch.bucket_id.bucket),
        repeat(None) if batch.is_initial_state else batch.row_offsets(),
        kinds,
        repeat(definition.partition_of(batch.bucket_id)),
        repeat(definition.name),
    )
    return map(_new_record, repeat(Record), fields), values


class Batch:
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
    ) -> None:
        self._definition, self._schema, self._batches = definition, schema, batches
        self.table = definition.name
        self.watermark: datetime | None = times.to_datetime(watermark_ms)
        self.late_rows = late_rows

    def __repr__(self) -> str:
        return f"<Batch of {len(self)} records from {self.table}>"

    def __len__(self) -> int:
        return sum(len(batch.rows) for batch in self._batches)

    def __iter__(self) -> Iterator[Record]:
        for batch in self._batches:
            yield from records_of(self._definition, batch)

    def to_arrow(self, *, offsets: bool = False) -> pa.Table:
        """The rows, with `_kind` if the table has a primary key. `offsets` adds `_bucket` and `_offset`."""
        rows = pa.Table.from_batches(
            [part for batch in self._batches for part in batch.rows.to_batches()], self._schema
        )
        if not offsets:
            return rows
        buckets = [
            buffers.array_of(np.full(len(one.rows), one.bucket_id.bucket), pa.int32())
            for one in self._batches
        ]
        numbers = [batch.offset_column() for batch in self._batches]
        rows = rows.append_column("_bucket", pa.chunked_array(buckets, pa.int32()))
        return rows.append_column("_offset", pa.chunked_array(numbers, pa.int64()))

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_arrow().__arrow_c_stream__(requested_schema)
