"""Reading redriven jobs from their dead-letter table, as rows of the table that they came from."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby

import numpy as np
import pyarrow as pa

from queue_tables.core.groups.job_state import JobState
from queue_tables.core.groups.redrive_state import Redrive, SeenLetters, packed, unpacked
from queue_tables.core.metadata.documents import bucket_text
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.anchors import NO_ANCHOR, Anchor, is_in_history
from queue_tables.core.read.batches import ReadBatch, gather
from queue_tables.core.read.search import surviving_expiry
from queue_tables.core.read.selection import ColumnSelection
from queue_tables.errors import NotFoundError, OffsetGoneError
from queue_tables.format.manifest import BucketId
from queue_tables.format.row_kinds import KIND_COLUMN
from queue_tables.format.widening import is_widening
from queue_tables.rows.buffers import array_of, validity

_LETTERS_AT_ONCE = 1024
_READ_BYTES = 2 * 2**20
_FILES_PER_READ = 64
_NO_OFFSET = -(2**100)  # as for the rows of an initial state

_logger = logging.getLogger("queue_tables")


class LetterBatch(ReadBatch):
    """Consecutive jobs of a redrive."""

    shown: ReadBatch  # the same rows, with the bucket and offsets that they first had
    whole: pa.Table  # with the columns that the consumer does not read, too


class LetterRows:
    """One worker's reader of its consumer ID's redrives."""

    def __init__(self, store: TableStore, selection: ColumnSelection) -> None:
        self._store, self._selection = store, selection
        self._redrives: dict[BucketId, Redrive] = {}
        self._tables: dict[str, tuple[TableStore, int]] = {}  # by identity, each with its `holes_at`

    def follow(self, redrives: Iterable[Redrive]) -> None:
        self._redrives = {one.bucket_id: one for one in redrives}

    def has_lost_rows(self) -> bool:
        """Whether letters that it has read may have been deleted since."""
        before, self._tables = self._tables, {}
        for identity, (table, holes_at) in before.items() if self._redrives else ():
            with suppress(NotFoundError):
                if table.head().holes_at == holes_at:
                    self._tables[identity] = table, holes_at
        return len(self._tables) < len(before)

    def read(self, bucket_id: BucketId, index: int) -> ReadBatch:
        """A `LetterBatch` from `index` on, or a batch without rows that steps over letters which are gone."""
        redrive = self._redrives[bucket_id]
        wanted: list[int] = unpacked(redrive.letters)[index : index + _LETTERS_AT_ONCE].tolist()
        found, places = self._find(redrive, wanted)
        offsets = found.rows["_origin_offset"].to_pylist() if places else []
        has_offset, alike = next(
            groupby(
                (at for at in wanted if at < found.next_offset),
                lambda at: offsets[places[at]] is not None if at in places else None,
            )
        )
        taken = [places.get(at, 0) for at in alike]
        if has_offset is None:
            _logger.warning(
                "%d redriven jobs of %s are left out, as their letters have been removed from %s.",
                len(taken),
                self._store.name,
                redrive.table,
            )
            return ReadBatch(bucket_id, index, self._selection.schema.empty_table(), index + len(taken))
        self._selection.follow()
        letters = found.rows.take(array_of(np.array(taken), pa.int64()))
        origin = ReadBatch.of(
            redrive.origin, _NO_OFFSET, self._as_rows(letters, self._selection.source.schema)
        )
        if has_offset:
            first = np.array([offsets[place] for place in taken], np.int64)
            origin = origin._replace(start=int(first[0]), next_offset=int(first.max()) + 1, offsets=first)
        shown, definition = self._selection.renamed(origin), self._store.definition
        batch = LetterBatch(bucket_id, index, shown.rows, index + len(taken), held_bytes=letters.nbytes)
        kinds = [pa.field(KIND_COLUMN, pa.string())] if definition.has_row_kinds else []
        batch.shown = shown
        batch.whole = self._as_rows(
            letters, pa.schema([*definition.change_schema_of(definition.visible.names), *kinds])
        )
        return batch

    def _find(self, redrive: Redrive, wanted: Sequence[int]) -> tuple[ReadBatch, dict[int, int]]:
        """Letters from the first wanted on, and by offset the index of each that is this consumer ID's."""
        try:
            if redrive.identity not in self._tables:
                table = self._store.neighbour(redrive.table)
                if table.schemas.identity != redrive.identity:
                    raise table.schemas.dropped()
                self._tables[redrive.identity] = table, table.head().holes_at
            table = self._tables[redrive.identity][0]
            found = read_letters(table, redrive.letter_bucket, wanted[0], wanted[-1] + 1)
        except NotFoundError:
            return ReadBatch(redrive.letter_bucket, wanted[0], pa.table({}), wanted[-1] + 1), {}
        # After a restore of that table, an offset can have another's letter.
        owners = zip(*found.rows.select(["_origin_table", "_consumer_id"]).to_pydict().values(), strict=True)
        return found, {
            at: place
            for place, (at, owner) in enumerate(zip(found.row_offsets(), owners, strict=True))
            if owner == (self._store.name, redrive.consumer_id)
        }

    def _as_rows(self, letters: pa.Table, schema: pa.Schema) -> pa.Table:
        columns = [
            letters["_origin_kind"].cast(field.type)
            if field.name == KIND_COLUMN
            else source_column(self._store, letters, field)
            for field in schema
        ]
        return pa.Table.from_arrays(columns, schema=schema)


def read_letters(
    table: TableStore, bucket_id: BucketId, start: int, end: int, names: Sequence[str] = ()
) -> ReadBatch:
    """A few MiB of letters from `start` towards `end`, in these columns or all. It skips those that are gone."""

    def read() -> ReadBatch:
        head, definition = table.head(), table.definition
        source = table.frozen(definition).kind.row_source(names or definition.visible.names)
        stop, next_offset = min(end, head.range_of(bucket_id).end), end
        try:
            if start < stop:
                return next(gather(source.read(head, bucket_id, start, stop, _FILES_PER_READ), _READ_BYTES))
        except OffsetGoneError as error:
            next_offset = max(error.earliest, start + 1)
        return ReadBatch(bucket_id, start, source.schema.empty_table(), next_offset)

    return surviving_expiry(table, read)


def seen_letters_key(table: TableStore, bucket_id: BucketId) -> str:
    return f"{table.name}/{bucket_text(bucket_id)}"


def seen_letters(table: TableStore, bucket_id: BucketId, jobs: JobState) -> SeenLetters:
    """The letters of a bucket that an ID has got back. None count if their table was replaced or restored."""
    seen, identity = jobs.seen_letters.get(seen_letters_key(table, bucket_id)), table.schemas.identity
    if seen and seen.identity == identity and is_in_history(table, Anchor(*seen[3:])):
        return seen
    return SeenLetters(identity, 0, packed([]), *NO_ANCHOR)


def source_column(source: TableStore, letters: pa.Table, field: pa.Field) -> pa.ChunkedArray:
    """A column of the source table. A letter has it under the name and type that it had when the job failed."""
    schema = source.definition.schema
    field_id = schema.field_ids.get(field.name, -1)
    earlier = (source.schemas.get(one).columns_by_id.get(field_id) for one in reversed(range(schema.id)))
    names = dict.fromkeys(
        [field.name, *(one.name for one in earlier if one and one.name not in schema.field_ids)]
    )
    parts = [
        column.cast(field.type)
        for column in (letters[name] for name in names if name in letters.column_names)
        if is_widening(column.type, field.type) or is_widening(field.type, column.type)
    ]
    if len(parts) < 2:
        return parts[0] if parts else pa.chunked_array([pa.nulls(len(letters), field.type)])
    first_valid = np.argmax([validity(part.combine_chunks()) for part in parts], axis=0)
    stacked = pa.chunked_array([chunk for part in parts for chunk in part.chunks], field.type)
    return stacked.take(array_of(first_valid * len(letters) + np.arange(len(letters)), pa.int64()))
