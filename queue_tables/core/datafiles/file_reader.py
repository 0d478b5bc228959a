"""The one read path: rows of data files, by offset.

A row's offset never changes, so when a file has been merged away and deleted the same rows are simply read
from wherever the latest head keeps them. That is how a long read outlives its snapshot.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from weakref import ref

import pyarrow as pa
import pyarrow.parquet as pq

from queue_tables.core.datafiles.commit_times import TimeMark, marks_of
from queue_tables.core.datafiles.file_opener import FileOpener
from queue_tables.core.metadata.definition import Definition
from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import CorruptFileError, MissingFileError, NotFoundError
from queue_tables.format.evolution import project, stored_names
from queue_tables.format.inline_rows import InlineRows, RowBlock
from queue_tables.format.manifest import BucketId, DataFile

_AHEAD_FILES = 16
_AHEAD_FILE_BYTES = 64 * 2**10
_AHEAD_BYTES = 2**20


class Span(NamedTuple):
    """The offsets from `start` up to `end` of one bucket, and the adjacent files that held them when planned."""

    bucket_id: BucketId
    start: int
    end: int
    files: Sequence[DataFile]

    @classmethod
    def of(cls, files: Sequence[DataFile]) -> "Span":
        return cls(files[0].bucket_id, files[0].start, files[-1].end, files)

    def placed_files(self, time_ms: int) -> Iterator[DataFile]:
        """For a commit's change files, which do not know their offsets: each with them, and with its time."""
        offset = self.start
        for file in self.files:
            yield file.placed_at(offset, time_ms)
            offset += file.row_count


def _plan_span(
    store: TableStore,
    live: LiveFiles,
    bucket_id: BucketId,
    start: int,
    end: int,
    max_files: int | None = None,
) -> Span:
    """The files for a range of offsets that `live` has reached, cut short after `max_files` or at a gap."""
    files = live.holding(bucket_id, start, end, max_files)
    if start < end and (not files or files[0].start > start):
        head = store.head()
        gap = head.gap_at(bucket_id, start)
        raise store.offset_gone(bucket_id, start, gap.end if gap else head.range_of(bucket_id).start)
    before_gap = (at for at in range(1, len(files)) if files[at].start > files[at - 1].end)
    files = files[: next(before_gap, len(files))]
    return Span(bucket_id, start, min(end, files[-1].end) if files else start, files)


def plan_spans(
    store: TableStore,
    live: LiveFiles,
    bucket_id: BucketId,
    start: int,
    end: int,
    max_files: int | None = None,
) -> tuple[list[Span], int]:
    """The spans in a range of offsets that `live` has reached, across its gaps, and the offset after them.

    A reader that stands inside a rollback's gap has read rows that were taken back, so that raises
    OffsetGoneError, as does an offset that has been removed.
    """
    # An entry can bring back a forgotten partition, whose gaps the snapshot does not have.
    head = live.head if live.head and live.head.entries else store.head_at(live.snapshot)
    spans, state = [], head.state
    while start < end and max_files != 0 and (start := state.past_gaps(bucket_id, start)) < end:
        spans.append(span := _plan_span(store, live, bucket_id, start, end, max_files))
        start, max_files = span.end, max_files and max_files - len(span.files)
    return spans, start


class FileReader:
    """A reader of the columns `names` as `definition` has them, whatever schema a file was written under."""

    def __init__(self, store: TableStore, definition: Definition, names: Sequence[str]) -> None:
        self._store, self._opener = store, FileOpener(store.storage, definition)
        self._definition, self._names = definition, names
        self._ahead: dict[str, pa.Table] = {}  # by file name
        self._projected: tuple[Callable[[], RowBlock | None], pa.Table | None] = lambda: None, None
        self._opened_at = store.snapshots.head.id

    def read_ahead(self, files: Sequence[DataFile]) -> None:
        """Keep the rows of a few small files. A name never has other content, so they cannot become wrong."""
        schema_id = self._definition.schema.id
        small = [one for one in files if one.size_bytes <= _AHEAD_FILE_BYTES and one.schema_id <= schema_id]
        self._ahead = {one.name: self._ahead[one.name] for one in small if one.name in self._ahead}
        room = _AHEAD_BYTES - sum(rows.get_total_buffer_size() for rows in self._ahead.values())
        missing = [one for one in small[:_AHEAD_FILES] if one.name not in self._ahead]
        for file, data in self._opener.with_small_contents(missing):
            with self._opener.opened(file, data) as opened:
                if room <= 0 or opened.metadata.num_row_groups != 1:
                    return
                [self._ahead[file.name]] = self._row_groups(file, opened, file.start, file.end)
            room -= self._ahead[file.name].get_total_buffer_size()

    def read_span(self, span: Span) -> Iterator[pa.Table]:
        """The span's rows in order, at most a row group at a time. A column dropped meanwhile may become null."""
        return self._read_span(span, lambda _: None)

    def read_as_planned(self, span: Span) -> Iterator[pa.Table]:
        """As `read_span`, but raises if values of a column that was dropped meanwhile are lost."""

        def check(replanned: Span) -> None:
            planned = (file for file in span.files if file.end > replanned.start)
            stored = {column for file in planned for column in self._columns_of(file)}
            for file in (one for one in replanned.files if one.schema_id > self._definition.schema.id):
                if lost := stored - self._columns_of(file):
                    raise NotFoundError(
                        f"Column {min(lost)!r} of {self._store.name} was dropped during this read, and its values "
                        "have expired. Read again, with the present columns."
                    )

        return self._read_span(span, check)

    def _columns_of(self, file: DataFile) -> set[str]:
        stored = self._store.schemas.get(file.schema_id).columns_by_id
        return {name for name in self._names if self._definition.schema.field_ids[name] in stored}

    def _read_span(self, span: Span, on_replanned: Callable[[Span], None]) -> Iterator[pa.Table]:
        position, end = span.start, span.end
        while position < end:
            if position >= span.end:  # planning again has met a gap, so this raises
                span = _plan_span(self._store, self._store.latest_files(), span.bucket_id, position, end)
            try:
                for rows in self.read_files(span.files, position, span.end):
                    position += rows.num_rows
                    yield rows
            except MissingFileError as error:
                live = self._store.latest_files()
                state = self._store.latest()[1]
                if not state.has_offsets or state.rewritten_at > self._opened_at:
                    raise
                span = _plan_span(self._store, live, span.bucket_id, position, end)
                if any(error.path.endswith(file.name) for file in span.files):
                    raise
                on_replanned(span)

    def read_files(self, files: Sequence[DataFile], start: int, end: int) -> Iterator[pa.Table]:
        """Rows from exactly these files."""
        position = start
        ahead = {file.name: rows for file in files if (rows := self._ahead.pop(file.name, None)) is not None}
        stored = [file for file in files if file.inline is None and file.name not in ahead]
        contents = self._opener.with_small_contents(stored)
        for file in files:
            if file.start != position and not file.start < position == start:
                raise CorruptFileError(
                    self._opener.describe(file), f"it starts at offset {file.start}, not {position}"
                )
            if file.inline is not None:
                yield self._inline_rows(file, file.inline, position, min(end, file.end))
            elif file.name in ahead:
                yield ahead[file.name].slice(position - file.start, min(end, file.end) - position)
            else:
                with self._opener.opened(*next(contents)) as opened:
                    yield from self._row_groups(file, opened, position, end)
            position = file.end

    def read_whole(self, file: DataFile, data: bytes | None, marks: list[TimeMark]) -> Iterator[pa.Table]:
        """A file's rows, adding their commit times to `marks`. `data` is its content, if at hand."""
        with self._opener.opened(file, data) as opened:
            marks += marks_of(file, opened.metadata, self._opener.describe(file))
            yield from self._row_groups(file, opened, file.start, file.end)

    def _inline_rows(self, file: DataFile, inline: InlineRows, start: int, end: int) -> pa.Table:
        block, (last_block, rows) = inline.block, self._projected
        if rows is None or last_block() is not block:
            if not block.is_at_hand:  # it was planned by another process
                raise MissingFileError(self._store.storage.describe(self._store.journal.folder))
            written, current = self._store.schemas.get(file.schema_id), self._definition.schema
            if written.id > current.id:  # later rows may not fit an older schema
                return project(
                    inline.table.slice(start - file.start, end - start), written, current, self._names
                )
            rows = project(block.table, written, current, self._names)
            self._projected = ref(block), rows
        return rows.slice(inline.first_row + start - file.start, end - start)

    def _row_groups(self, file: DataFile, opened: pq.ParquetFile, start: int, end: int) -> Iterator[pa.Table]:
        written, current = self._store.schemas.get(file.schema_id), self._definition.schema
        columns, group_start = stored_names(written, current, self._names), file.start
        for index in range(opened.metadata.num_row_groups):
            count = opened.metadata.row_group(index).num_rows
            first, last = max(start, group_start), min(end, group_start + count)
            if first < last:
                rows = self._opener.read_row_group(file, opened, index, columns, out_of=len(written.arrow))
                if last - first < count:  # first, as later rows may not fit an older schema
                    rows = rows.slice(first - group_start, last - first)
                yield project(rows, written, current, self._names)
            group_start += count
