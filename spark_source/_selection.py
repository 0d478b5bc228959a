"""The columns and rows that a read asks for, and reading them in a task."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from queue_tables import AggregateError, InvalidArgumentError, UnsupportedFeatureError
from queue_tables.core.datafiles.file_reader import FileReader, Span
from queue_tables.core.metadata.changes import InitialPosition
from queue_tables.core.read.batches import ReadBatch
from queue_tables.core.read.scan import Scan
from queue_tables.engine import DEFAULT_KIND, KIND_COLUMN, TableStore, array_of, checked_columns
from queue_tables.query.increments import read_part
from spark_source._changes import state_expired
from spark_source._filter import parse_filter
from spark_source._handle import TableHandle
from spark_source._options import Options
from spark_source._packing import Work

_POSITION_FIELDS = (
    pa.field("_bucket", pa.int32(), nullable=False),
    pa.field("_offset", pa.int64()),
    pa.field(KIND_COLUMN, pa.string(), nullable=False),
)
_NO_OFFSET = -1


class Selection:
    """Travels to the tasks. It keeps to one schema, so any column may be null: it could be dropped meanwhile."""

    def __init__(
        self, handle: TableHandle, schema_id: int, options: Options, columns: Sequence[str] | None
    ) -> None:
        self._handle, self._schema_id = handle, schema_id
        definition = self._store.definition
        visible, self.is_keyed = definition.visible, definition.is_keyed
        offered = {one.name: one.with_nullable(True) for one in visible}
        offered |= {one.name: one for one in _POSITION_FIELDS}
        # Spark asks for the columns without saying whether it is for a stream, which cannot do without kinds.
        columns = columns or (["*", KIND_COLUMN] if self.is_keyed or options.changes else ["*"])
        names = [name for given in columns for name in (visible.names if given == "*" else [given])]
        self.schema = pa.schema(offered[name] for name in checked_columns("columns", names, list(offered)))
        if options.changes and {"_bucket", "_offset"} & set(names):
            raise InvalidArgumentError(
                "Changes between two points have no `_bucket` or `_offset`. Leave them out."
            )
        if "_offset" in names:
            handle.store.require_offsets(handle.store.latest()[1])
        parsed = None if options.filter is None else parse_filter(options.filter, visible)
        self._expression = None if parsed is None else parsed.expression
        needed = {*names, *(parsed.columns if parsed else ())}
        # With no column at all, there would be nothing to count the rows by.
        self._stored = [name for name in visible.names if name in needed] or visible.names[:1]

    def scan(self) -> Scan:
        return self._store.kind.scan(self._store.definition, self._stored, self._expression)

    def read(self, work: Sequence[Work]) -> Iterator[pa.Table]:
        if self.is_keyed:
            self._store.snapshots.refresh()
        try:
            for rows in (rows for one in work for rows in self._rows(one)):
                if self._expression is not None:
                    rows = rows.filter(self._expression)
                yield rows.select(self.schema.names)
        except (AggregateError, UnsupportedFeatureError) as error:
            cause = f"field {error.field!r}" if isinstance(error, AggregateError) else error.__cause__
            if not isinstance(cause, str | pa.ArrowException) or not self._is_outdated():
                raise
            raise UnsupportedFeatureError(
                f"A column of {self._store.name} was widened after `load`, and now has a value that its old type "
                f"cannot hold ({cause}). Call `load` again; a stream goes on from its checkpoint."
            ) from error

    @property
    def _store(self) -> TableStore:
        return self._handle.log_under(self._schema_id)

    def _is_outdated(self) -> bool:
        return self._handle.latest_schema_id() > self._schema_id

    def _rows(self, work: Work) -> Iterator[pa.Table]:
        if not isinstance(work, Span):
            return read_part(self._store, self._store.definition, self._stored, work)
        if not self.is_keyed:
            chunks = self._appended(work)
        elif work.start == work.end:  # it stands for its files' merged rows
            chunks = (ReadBatch.of(work.bucket_id, _NO_OFFSET, rows) for rows in self.scan().pieces(work))
        else:
            chunks = self._state_or_changes(work)
        return map(self._with_positions, chunks)

    def _appended(self, span: Span) -> Iterator[ReadBatch]:
        offset = span.start
        for rows in FileReader(self._store, self._store.definition, self._stored).read_as_planned(span):
            yield ReadBatch.of(span.bucket_id, offset, rows)
            offset += rows.num_rows

    def _state_or_changes(self, span: Span) -> Iterator[ReadBatch]:
        store, position = self._store, span.start
        source, head = store.kind.row_source(self._stored), store.snapshots.head
        while position < span.end:
            for chunk in source.read(head, span.bucket_id, position, span.end, None):
                if len(chunk.rows):
                    yield chunk.slice(0, chunk.rows_before(span.end))
                elif chunk.next_offset < 0 and (initial := InitialPosition.of(position)):
                    raise state_expired(
                        store, initial.snapshot_id
                    )  # a later one would not fit the checkpoint
                position = chunk.next_offset
                if position >= span.end:
                    return

    def _with_positions(self, chunk: ReadBatch) -> pa.Table:
        rows, count = chunk.rows, len(chunk.rows)
        builders = {
            "_bucket": lambda: array_of(np.full(count, chunk.bucket_id.bucket, np.int32), pa.int32()),
            "_offset": lambda: chunk.offset_column(),
            KIND_COLUMN: lambda: pa.repeat(DEFAULT_KIND, count),
        }
        for field in self.schema:
            if field.name not in rows.column_names:
                rows = rows.append_column(field, builders[field.name]())
        return rows
