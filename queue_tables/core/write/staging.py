"""Turning rows into data files that wait for a commit to give them offsets."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from queue_tables.core.commit.draft import Draft
from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.core.datafiles.early_writes import early_writes
from queue_tables.core.datafiles.file_writer import encode_file
from queue_tables.core.metadata.definition import Definition
from queue_tables.core.metadata.state import QueueState
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.metadata.watermarks import highest
from queue_tables.core.write import placement
from queue_tables.core.write.routing import Integers, Router, Share, in_few_chunks, rows_of
from queue_tables.core.write.spool import Spool
from queue_tables.errors import InvalidRecordError, QueueTablesError, StorageError, UnsupportedFeatureError
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.rows import conform
from queue_tables.rows.buffers import numbers_of
from queue_tables.runtime import CPU_WIDTH, Deadline

_HELD_BYTES = 128 * 2**20
_SPOOL_ABOVE_BYTES = 16 * 2**20
_SPOOLED_SHARE_BYTES = 4 * 2**20
_SLIVER_BYTES = 4 * 2**20  # not worth cutting off
_THREADS_ABOVE_BYTES = 256 * 2**10
_TICKS_PER_MS = {"ms": 1, "us": 1000, "ns": 1_000_000}


class Added(NamedTuple):
    """The rows last added, kept in case the schema changes before their commit."""

    rows: pa.Table
    chosen: Integers | None
    schema_id: int
    first_file: int


@dataclass(eq=False, repr=False)
class Staged:
    """Data files in the order of their rows. Those in `unwritten` are still only in memory."""

    files: list[DataFile] = field(default_factory=list)
    unwritten: dict[str, bytes] = field(default_factory=dict)
    shares: list[Share] = field(default_factory=list)  # where the rows last added went
    event_times: Integers | None = None  # of the rows last added, in milliseconds
    max_event_ms: int | None = None  # of those that are not far beyond the clock
    late_rows: int = 0  # among the rows before those
    last: Added | None = None
    is_routed_by_hand: bool = False
    # For a primary-key table, whose files cannot be made before the commit:
    held: list[Any] = field(default_factory=list)
    held_rows: int = 0
    hashes: Any = None  # with dynamic buckets, of the rows last added
    indexes: dict[bytes, Any] = field(default_factory=dict)  # and where the commit put them, by partition
    numbered: list[Any] = field(default_factory=list)  # by `number_ahead`, oldest first

    @classmethod
    def join(cls, parts: Sequence["Staged"]) -> "Staged":
        """Parts that were written out, one after the other."""
        return cls(
            files=[file for part in parts for file in part.files],
            max_event_ms=highest(*(part.max_event_ms for part in parts)),
            late_rows=sum(part.late_rows for part in parts),
            numbered=[one for part in parts for one in part.numbered],
        )

    def by_bucket(self) -> list["Staged"]:
        """Written-out rows in parts that can be numbered ahead apart, and then joined again."""
        files: dict[BucketId, list[DataFile]] = {}
        for file in self.files:
            files.setdefault(file.bucket_id, []).append(file)
        return [
            Staged(mine, max_event_ms=self.max_event_ms, late_rows=0 if index else self.late_rows)
            for index, mine in enumerate(files.values())
        ]

    @property
    def schema_ids(self) -> set[int]:
        return {file.schema_id for file in self.files} | ({self.last.schema_id} if self.last else set())

    @property
    def row_count(self) -> int:
        return self.held_rows + sum(file.row_count for file in self.files)

    @property
    def buckets(self) -> set[BucketId]:
        return {file.bucket_id for file in self.files} | {bucket_id for bucket_id, _ in self.held}

    def rows_behind(self, watermark: int | None) -> int:
        if watermark is None or self.event_times is None:
            return self.late_rows
        return self.late_rows + int(np.count_nonzero(self.event_times < watermark))


def event_times_ms(column: pa.ChunkedArray) -> Integers:
    """The values that are not null. A zoneless time counts as UTC, and an integer as milliseconds."""
    ticks = numbers_of((column.drop_null() if column.null_count else column).combine_chunks())
    return ticks // _TICKS_PER_MS[column.type.unit] if pa.types.is_timestamp(column.type) else ticks


class Placement(NamedTuple):
    """Some of the rows last added, their bucket, and the first one's offset if they have offsets."""

    bucket_id: BucketId
    rows: Integers
    start: int | None


class Placing:
    """How staged rows enter the drafts of one commit."""

    def __init__(self, stager: "Stager", staged: Staged) -> None:
        self._stager, self._staged = stager, staged

    def place(self, draft: Draft) -> list[int]:
        return draft.append(self._staged.files)

    def placement(self, ends: Mapping[BucketId, int]) -> placement.Placement:
        ends, starts = dict(ends), []
        for file in self._staged.files:
            starts.append(ends[file.bucket_id])
            ends[file.bucket_id] += file.row_count
        parts = self._stager.placements(self._staged, starts[len(starts) - len(self._staged.shares) :])
        shares = [Share(part.bucket_id, part.rows) for part in parts]
        is_keyed = self._stager.definition.is_keyed
        return placement.Placement.of(shares, None if is_keyed else [part.start or 0 for part in parts])

    def recover_from(self, error: QueueTablesError) -> None:
        if not self.recover(error):
            raise error

    def recover(self, error: QueueTablesError) -> bool:
        """True if the cause of an error has been dealt with, and the commit should be tried again."""
        return False

    def clean_up(self, *, is_committed: bool) -> None:
        if not is_committed:
            self._stager.discard(self._staged)


class Stager:
    def __init__(self, store: TableStore) -> None:
        self._store = store
        self.definition = store.definition
        _check_writable(store, self.definition)
        self.router = Router(self.definition, store.runtime, is_remote=store.storage.remote)

    @property
    def check_insert(self) -> Callable[[Mapping[str, Any]], tuple[tuple[Any, ...], int]]:
        """The fastest function that does what `check_record` does by default."""
        needs_more = self.definition.is_keyed or self.router.text_partitions
        return self.check_record if needs_more else self.definition.checker.check

    @property
    def numbers_ahead(self) -> Literal["task", "bucket"] | None:
        """What `number_ahead` must be given at once: any one task's rows, or all of a bucket's."""
        return None

    def check_record(
        self, record: Mapping[str, Any], kind: str = "+I", bucket: int | None = None
    ) -> tuple[tuple[Any, ...], int]:
        """A record's checked values, for `to_arrow`, and its size."""
        checked = self._check_values(record, kind)
        if bucket is not None:
            self.check_bucket(bucket)
        if self.router.text_partitions:
            self.router.check_record(checked[0])
        return checked

    def check_bucket(self, bucket: int) -> int:
        return self.router.checked_bucket(bucket)

    def check_rows(self, data: Any, kind: str = "+I") -> Iterator[pa.Table]:
        return self.conform(data, kind)

    def stage_table(self, rows: pa.Table, buckets: Integers | None = None) -> Staged:
        staged = Staged()
        self.add(staged, rows, buckets)
        return staged

    def extend(self, staged: Staged, rows: pa.Table, bucket: int | None, deadline: Deadline) -> None:
        """Add rows to `staged` and write them out, outlasting a store that fails for a while."""
        self.add(staged, rows, None if bucket is None else np.full(rows.num_rows, bucket))
        while True:
            try:
                return self.write_out(staged)
            except StorageError as error:
                if not (error.retriable and deadline.remaining):
                    raise
                deadline.back_off()

    def number_ahead(self, staged: Staged, place: int = 0) -> Staged:
        """Do the heavy part of the commit now, for rows that are written out and follow those of lower `place`."""
        return staged

    def placer(self, staged: Staged, unwritten: dict[str, bytes], deadline: CommitDeadline) -> Placing:
        return self.placing(replace(staged, unwritten=unwritten), deadline)

    def _check_values(self, record: Mapping[str, Any], kind: str) -> tuple[tuple[Any, ...], int]:
        _check_insert(kind)
        return self.definition.checker.check(record)

    def to_arrow(self, values: list[Any]) -> pa.Table:
        """From checked records' values, end to end."""
        return self.definition.checker.flat_to_arrow(values)

    def conform(self, data: Any, kind: str = "+I") -> Iterator[pa.Table]:
        """Check a user's data and convert it to the table's columns, piece by piece."""
        _check_insert(kind)
        for piece in conform(data, self.definition.checker):
            self.router.check_rows(piece)
            yield piece

    def stage(self, pieces: Iterable[pa.Table], bucket: int | None = None) -> Staged:
        """Stage conformed rows in bounded memory. If that fails, no file is left behind."""
        pieces = iter(pieces)
        first, size_bytes = taken_up_to(pieces, _SPOOL_ABOVE_BYTES)
        if size_bytes > _SPOOL_ABOVE_BYTES and not self.definition.is_keyed:
            return self._spooled(chain(first, pieces), bucket)
        staged = Staged()
        try:
            for rows in gathered(chain(first, pieces)):
                self.write_out(staged)
                self.add(staged, rows, None if bucket is None else np.full(rows.num_rows, bucket))
        except BaseException:
            self.discard(staged)
            raise
        return staged

    def _spooled(self, pieces: Iterator[pa.Table], bucket: int | None) -> Staged:
        staged, spool = (
            Staged(is_routed_by_hand=bucket is not None),
            Spool(self.definition, self._store.storage),
        )
        # More buckets need a larger piece to give each a worthwhile share.
        piece_bytes = min(_HELD_BYTES, max(8, self.definition.options.buckets) * _SPOOLED_SHARE_BYTES)
        try:
            for rows in gathered(pieces, piece_bytes):
                stored, shares = self.router.split(
                    rows, None if bucket is None else np.full(len(rows), bucket)
                )
                spool.write(in_few_chunks(stored, shares), shares)
                self._note_event_times(staged, stored)
                self._count_late_rows(staged)
            staged.files = spool.finish()
        except BaseException:
            spool.abandon()
            raise
        return staged

    def add(self, staged: Staged, rows: pa.Table, chosen: Integers | None) -> None:
        """Encode rows into `staged`, which must have nothing unwritten."""
        staged.last = Added(rows, chosen, self.definition.schema.id, len(staged.files))
        staged.is_routed_by_hand |= chosen is not None
        self._add(staged, rows, chosen)

    def _add(self, staged: Staged, rows: pa.Table, chosen: Integers | None) -> None:
        definition, runtime = self.definition, self._store.runtime
        stored, shares = self.router.split(rows, chosen)
        size_bytes = stored.get_total_buffer_size()
        if size_bytes > definition.options.target_file_bytes:
            shares = _cut(
                shares, max(1, rows.num_rows * definition.options.target_file_bytes // stored.nbytes)
            )
        stored = in_few_chunks(stored, shares)

        def encode(share: Share) -> DataFile:
            file, data = encode_file(definition, runtime, share.bucket_id, rows_of(stored, share))
            add_files({definition.path_of(file): data})
            return file

        with early_writes(self._store.storage, staged.unwritten) as add_files:
            staged.files += runtime.map(encode, shares, CPU_WIDTH if size_bytes > _THREADS_ABOVE_BYTES else 1)
        staged.shares = shares
        self._note_event_times(staged, stored)

    def placing(self, staged: Staged, deadline: CommitDeadline) -> Placing:
        return Placing(self, staged)

    def placements(self, staged: Staged, starts: Sequence[int]) -> list[Placement]:
        """Where the rows last added are, once committed."""
        return [Placement(*share, start) for share, start in zip(staged.shares, starts, strict=True)]

    def _note_event_times(self, staged: Staged, rows: pa.Table) -> None:
        if (name := self.definition.options.event_time) is not None:
            staged.event_times = event_times_ms(rows.column(name))
            most_ms = self._store.runtime.now_ms() + self.definition.options.watermark_lead_ms
            if len(plausible := staged.event_times[staged.event_times <= most_ms]):
                staged.max_event_ms = highest(staged.max_event_ms, int(plausible.max()))

    def write_out(self, staged: Staged) -> None:
        """Make the unwritten files durable ahead of the commit, and let go of their rows."""
        self._store.storage.write_all(staged.unwritten)
        self._count_late_rows(staged)
        staged.unwritten, staged.shares, staged.last = {}, [], None

    def _count_late_rows(self, staged: Staged) -> None:
        if staged.event_times is not None:
            staged.late_rows = staged.rows_behind(self._store.snapshots.refresh().watermark)
        staged.event_times = None

    def discard(self, staged: Staged) -> None:
        """Delete files that are certain not to have been committed."""
        self._store.storage.discard([self.definition.path_of(file) for file in staged.files])


def _check_insert(kind: str) -> None:
    if not isinstance(kind, str) or kind != "+I":
        raise InvalidRecordError("_kind", f"is {kind!r}, but an append-only table takes only inserts ('+I').")


def _check_writable(store: TableStore, definition: Definition) -> None:
    store.require_offsets(QueueState())  # each commit checks the real state
    for column in definition.schema.arrow:
        if "timestamp[ns" in str(column.type):
            raise UnsupportedFeatureError(
                f"Column {column.name!r} of {store.name} has timestamps finer than microseconds, which can be "
                "read but not written. Use a precision of at most 6."
            )


def taken_up_to(pieces: Iterator[pa.Table], max_bytes: int) -> tuple[Iterator[pa.Table], int]:
    """The first pieces, until they are more than this, and their size. Each is let go of as it is handed on."""
    taken, size_bytes = deque[pa.Table](), 0
    while size_bytes <= max_bytes and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        size_bytes += piece.nbytes
    return (taken.popleft() for _ in range(len(taken))), size_bytes


def gathered(pieces: Iterable[pa.Table], size_bytes: int | None = None) -> Iterator[pa.Table]:
    """The same rows, in tables of about one size."""
    held: list[pa.Table] = []
    room = size_bytes = size_bytes or _HELD_BYTES
    for piece in pieces:
        row_bytes = piece.nbytes / max(1, len(piece))
        while len(piece) * row_bytes > room + _SLIVER_BYTES:
            count = int(max(room, _SLIVER_BYTES) / row_bytes) + 1
            rows, piece = pa.concat_tables([*held, piece.slice(0, count)]), piece.slice(count)
            held, room = [], size_bytes
            yield rows
        held += [piece] if len(piece) else []
        if (room := room - int(len(piece) * row_bytes)) <= 0:
            rows, held, room = pa.concat_tables(held), [], size_bytes
            yield rows
    if held:
        yield pa.concat_tables(held)


def _cut(shares: list[Share], max_rows: int) -> list[Share]:
    return [
        Share(share.bucket_id, share.rows[start : start + max_rows])
        for share in shares
        for start in range(0, len(share.rows), max_rows)
    ]
