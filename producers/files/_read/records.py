"""What a reading is asked for, and what it gives."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import pyarrow as pa

from producers.files._infer.inference import Inference


class Records:
    """An input's record batches, in order. They can be read once, inside the `with` block.

    `is_live` says that they come from a pipe which is still open, so the next batch may take any time.
    """

    def __init__(self, schema: pa.Schema, batches: Iterator[pa.RecordBatch], is_live: bool = False) -> None:
        self.schema, self._batches, self.is_live = schema, batches, is_live

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pa.RecordBatch:
        return next(self._batches)

    def read_all(self) -> pa.Table:
        return pa.Table.from_batches(self, self.schema)


class WantedColumns(NamedTuple):
    """The columns to read text into."""

    schema: pa.Schema | None
    inference: Inference | None = None
    """Set if a first pass is to make the schema or add to it."""
    styles: Inference | None = None
    """An inference that has ended, and so knows how the columns' dates and numbers are written."""
    may_grow: bool = False
    """Each batch from a live pipe of JSON may add to the schema."""
    guarded: frozenset[str] = frozenset()
    """The columns whose types were inferred from other rows, and which refuse a value that they would change."""
