"""One run of a loader.

Invariant: a file is stored whole or not at all, and what a pipe has stored is always its first rows.
Whatever ends a load early has a note that says how many those are.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pyarrow as pa

from producers._ingest.dead_letters import existing_dead_letter_table
from producers._ingest.sources import is_file
from producers._ingest.target import LoadTarget
from producers.files._infer.inference import Inference
from producers.files._load.commit import LoadCommit, Overwrite, partitions_in
from producers.files._load.dead_letters import RejectedRows
from producers.files._load.input_state import InputState
from producers.files._load.marker_search import MarkerSearch
from producers.files._load.settings import LoadSettings
from producers.files._load.versions import FileVersion, path_in
from producers.files._load.writers import refuse_half_written_lines
from producers.files._read.bad_rows import BadRow, BadRowFilter
from producers.files._read.reader import InputReader, format_named_by
from producers.files._read.records import Records, WantedColumns
from producers.files._schemas import declarable
from queue_tables import CommitUnknownError, InvalidArgumentError, InvalidRecordError, QueueTablesError, Table

_INFER_WITHIN_SECONDS = 2.0


class LoadResult(NamedTuple):
    table: Table
    rows: int
    bad_rows: int
    """How many went to the dead-letter table."""
    snapshot: int | None
    """Of the last commit, or None if there was none."""
    created: bool
    files: tuple[Path, ...]
    skipped_files: tuple[Path, ...]
    """Those that the table had taken before."""


class _Input(NamedTuple):
    source: Path | BinaryIO
    receipt: InputState

    @property
    def size_bytes(self) -> int:
        return self.receipt.file.status["size"] if self.receipt.file else 0


def _described(receipt: InputState) -> str | None:
    """What will be done with an input, unless it is simply new."""
    if receipt.original:
        return (
            f"is skipped, as it is a copy of {receipt.original}. To add its rows, load it alone with --again."
        )
    if receipt.is_complete:
        other = (
            f" as {path_in(receipt.earlier_id)}"
            if receipt.earlier_id and receipt.earlier_id != receipt.id
            else ""
        )
        return f"is skipped, as it was loaded before{other}. To add its rows again, pass --again."
    if receipt.was_removed:
        return "has rows that an overwrite or a dropped partition has removed, which are stored again."
    if receipt.rows_before:
        return f"goes on after the {receipt.rows_before:,} row(s) stored before."
    if receipt.mark and receipt.mark.rows and not receipt.earlier and not receipt.is_again:
        return "has changed since it was loaded, so all its rows are added."
    return None


def _set_aside(receipt: InputState, rejected: RejectedRows, place: int, row: BadRow) -> None:
    if receipt.note_bad_row(place):
        rejected.add(row)


class Load:
    def __init__(
        self,
        settings: LoadSettings,
        *,
        again: bool,
        is_watching: bool = False,
        overwrite: Overwrite | None = None,
    ) -> None:
        self._overwrite = overwrite
        self._settings, self._again, self._is_watching = settings, again, is_watching
        self._target = LoadTarget(settings.catalog, settings.table, settings.create)
        self._rows = self._bad_rows = self._earlier_rows = 0
        self._snapshot_id: int | None = None
        self._open_commit: LoadCommit | None = None  # the commit under way
        self._names_files = is_watching
        self._notices: set[str] = set()
        self._done_bytes = self._total_bytes = 0
        self._passes = 1
        self._inference: Inference | None = None
        self._guarded: frozenset[str] = frozenset()
        self._sources: list[Path | BinaryIO] = []
        self.receipts: list[InputState] = []

    def run(self, sources: list[Path | BinaryIO], producer_id: str | None) -> LoadResult:
        try:
            return self._run(sources, producer_id)
        except BaseException as error:
            rows = self._rows and self._rows + self._earlier_rows
            stored = f"The input's first {rows:,} rows were" if rows else "Nothing was"
            stored = "The input's first row was" if rows == 1 else stored
            is_certain = isinstance(error, QueueTablesError) and not isinstance(error, CommitUnknownError)
            if self._open_commit and self._open_commit.has_begun_commit and not is_certain:
                doubt = f"the commit of {self._open_commit.rows:,} more may have landed"
                error.add_note(f"{stored} stored for certain; {doubt}.")
            else:
                error.add_note(f"{stored} stored.")
                with suppress(QueueTablesError):  # the failure that led here is the one to report
                    self._target.undo_creation()
            if self._bad_rows:
                error.add_note(f"{self._bad_rows:,} bad row(s) went to {self._settings.dead_letter}.")
            raise

    def _run(self, sources: list[Path | BinaryIO], producer_id: str | None) -> LoadResult:
        settings = self._settings
        self._sources = sources
        self._names_files |= len(sources) > 1
        if settings.dead_letter is not None:
            existing_dead_letter_table(settings.catalog, settings.dead_letter)
        if not self._target.exists and settings.schema is not None:
            self._target.ensure_columns(settings.schema)
        with settings.interruptible():
            parts = self._plan(sources, producer_id)
        self.receipts = [part.receipt for part in parts]
        self._earlier_rows = sum(part.receipt.rows_before for part in parts[:1] if not part.receipt.file)
        skipped = [part for part in parts if part.receipt.is_complete]
        if renamed := [part.receipt for part in skipped if part.receipt.is_under_another_name]:
            LoadCommit(self._target.table).store((), renamed)
        if parts := [part for part in parts if not part.receipt.is_complete]:
            self._store(parts)
        if copies := [part.receipt for part in skipped if part.receipt.original]:
            LoadCommit(self._target.table).store((), copies)  # only now that their originals are stored
        paths = (
            tuple(one.receipt.file.path for one in some if one.receipt.file) for some in (parts, skipped)
        )
        table, created = self._target.table, self._target.is_created
        return LoadResult(table, self._rows, self._bad_rows, self._snapshot_id, created, *paths)

    def _plan(self, sources: list[Path | BinaryIO], producer_id: str | None) -> list[_Input]:
        receipts, parts = MarkerSearch.read(self._target.table if self._target.exists else None), []
        self._guarded = receipts.inferred
        for source in sources:
            file = FileVersion(source) if isinstance(source, Path) and is_file(source) else None
            if file and producer_id is not None:
                raise InvalidArgumentError("A file is known by its path, so leave out --producer-id.")
            # A watcher that restarts must not undo an overwrite, or bring a dropped partition back.
            name, restores = file.id if file else producer_id, not self._is_watching
            parts.append(_Input(source, receipts.of(name, file, again=self._again, restores=restores)))
        ids = {part.receipt.id for part in parts if part.receipt.id}
        for source, receipt in parts:
            if not receipt.is_complete:
                receipt.original = receipts.original_of(receipt, ids)
            if receipt.file and not receipt.is_complete:
                receipt.copy = receipts.rotated_files.latest_copy_of(receipt.file)
            if (plan := _described(receipt)) and not (self._is_watching and receipt.is_complete):
                self._notify(f"{source if receipt.file else 'The input'} {plan}")
        refuse_half_written_lines(one.file for _, one in parts if one.file and not one.is_complete)
        return parts

    def _store(self, parts: list[_Input]) -> None:
        schema, settings = self._target.schema, self._settings
        self._total_bytes = sum(part.size_bytes for part in parts)
        if file := parts[0].receipt.file:
            file.start_hashing()
        inference = self._inference = Inference(schema) if schema is None or settings.add_columns else None
        wanted = WantedColumns(schema, inference, may_grow=settings.add_columns and not self._overwrite)
        if inference and parts[0].receipt.file and (schema is not None or len(parts) > 1):
            wanted = self._survey(parts, inference)
        wanted = wanted._replace(guarded=self._guarded)
        if len(parts) == 1 or settings.dead_letter is not None:
            for part in parts:
                self._store_alone(part, wanted)
            return
        commit = LoadCommit(self._target.table)
        pieces = (piece for part in parts for piece in self._pieces(part, wanted, commit))
        self._commit(commit, pieces, parts)

    def _survey(self, parts: list[_Input], inference: Inference) -> WantedColumns:
        """Settle the columns for all the files, and give them to the table."""
        self._passes, before = 2, self._target.schema
        for part in parts:
            row_filter = None if self._settings.dead_letter is None else BadRowFilter(lambda *_: None)
            with self._input(part, row_filter) as reader, self._settings.interruptible():
                reader.survey(before, inference)
        wanted = WantedColumns(inference.settle(self._notify), styles=inference, guarded=self._guarded)
        if before is not None and wanted.schema != before and self._settings.dead_letter is None:
            self._passes = 3
            for part in parts:  # a bad row must not leave new columns behind
                with self._input(part) as reader, self._settings.interruptible():
                    for _ in reader.open(wanted):
                        pass
        self._ensure_columns(wanted.schema)
        return wanted

    def _pieces(self, part: _Input, wanted: WantedColumns, commit: LoadCommit) -> Iterator[pa.Table]:
        with self._input(part) as reader:
            records = self._open(reader, wanted)
            yield from self._checked(commit, part, records.schema, self._batches(part, records))

    def _store_alone(self, part: _Input, wanted: WantedColumns) -> None:
        settings = self._settings
        with ExitStack() as stack:
            rejected, row_filter = None, None
            if settings.dead_letter is not None:
                rejected = RejectedRows(
                    settings.catalog, settings.dead_letter, part.receipt, stack, again=self._again
                )
                row_filter = BadRowFilter(partial(_set_aside, part.receipt, rejected), self._check)
            records = self._open(stack.enter_context(self._input(part, row_filter)), wanted)
            self._check(pa.Table.from_batches([], records.schema))

            def then_bad_rows(pieces: Iterator[pa.Table]) -> Iterator[pa.Table]:
                yield from pieces
                self._bad_rows += rejected.store(self._target.table.name) if rejected else 0

            batches = self._batches(part, records)
            live = ((batch.schema, [batch]) for batch in batches)
            for schema, some in (
                live if records.is_live and not self._overwrite else [(records.schema, batches)]
            ):
                self._ensure_columns(schema)
                commit = LoadCommit(self._target.table)
                self._commit(commit, then_bad_rows(self._checked(commit, part, schema, some)), [part])

    def _open(self, reader: InputReader, wanted: WantedColumns) -> Records:
        with self._settings.interruptible():
            return reader.open(wanted, _INFER_WITHIN_SECONDS)

    def _batches(self, part: _Input, records: Records) -> Iterator[pa.RecordBatch]:
        batches = part.receipt.new_rows(records, lambda batch: partitions_in(self._target.table, batch))
        while True:
            with self._settings.interruptible():
                batch = next(batches, None)
            if batch is None:
                break
            yield batch
        if part.receipt.file:
            part.receipt.file.check_unchanged()

    def _checked(
        self, commit: LoadCommit, part: _Input, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
    ) -> Iterator[pa.Table]:
        rows_before = part.receipt.rows_before + (0 if part.receipt.file else self._rows)
        try:
            pieces = commit.checked(pa.RecordBatchReader.from_batches(schema, batches))
            yield from commit.noting_partitions(pieces, part.receipt)
        except InvalidRecordError as error:
            if error.row is None:
                raise
            # The engine counts from 0, and from the start of what it was given.
            raise InvalidRecordError(error.field, error.problem, rows_before + error.row + 1) from None

    def _check(self, batch: pa.RecordBatch | pa.Table) -> None:
        self._ensure_columns(batch.schema)
        for _ in LoadCommit(self._target.table).checked(batch):
            pass

    def _ensure_columns(self, schema: pa.Schema) -> None:
        if not self._target.exists or self._settings.add_columns:
            self._check_is_data()
            for column in self._target.ensure_columns(declarable(schema)):
                self._notify(f"Column {column.name!r} is added to the table, as {column.type}.")

    def _check_is_data(self) -> None:
        """A column's type cannot be taken back, so neither a bare header nor a note in a folder chooses one."""
        if self._inference is None or not self._inference.has_new_text_columns:
            return
        if not self._inference.has_rows:
            raise InvalidArgumentError(
                f"{self._sources[0] if self._names_files else 'The input'} has no rows to infer its columns' "
                "types from. Load a file with rows first, or give the table these columns."
            )
        is_declared = self._settings.read_options.format or format_named_by(self._sources[0])
        if self._is_watching and self._inference.may_be_prose and not is_declared:
            raise InvalidArgumentError(
                f"{self._sources[0]} is one column of text, and may be a note. If it is data, pass --format csv."
            )

    def _commit(self, commit: LoadCommit, pieces: Iterator[pa.Table], parts: list[_Input]) -> None:
        self._open_commit = commit
        if self._inference and not self._snapshot_id:
            parts[0].receipt.inferred = self._inference.inferred
        snapshot_id = commit.store(pieces, [part.receipt for part in parts], self._overwrite)
        self._open_commit, self._rows, self._snapshot_id = (
            None,
            self._rows + commit.rows,
            snapshot_id or self._snapshot_id,
        )
        if snapshot_id:
            commit.maintain()

    @contextmanager
    def _input(self, part: _Input, row_filter: BadRowFilter | None = None) -> Iterator[InputReader]:
        prefix = f"{part.source}: " if self._names_files else ""
        try:
            with ExitStack() as cleanup:
                yield InputReader(
                    part.source,
                    self._settings.read_options,
                    cleanup,
                    self._settings.on_progress and self._progress_in(part),
                    lambda notice: self._notify(prefix + notice),
                    row_filter,
                )
        except (InvalidRecordError, InvalidArgumentError) as error:
            if self._names_files:
                error.add_note(f"The file is {part.source}.")
            raise
        self._done_bytes += part.size_bytes

    def _progress_in(self, part: _Input) -> Callable[[int, int | None], None]:
        def report(done: int, total: int | None) -> None:
            if part.receipt.file:
                done, total = (self._done_bytes + done) // self._passes, self._total_bytes
            if self._settings.on_progress:
                self._settings.on_progress(done, total)

        return report

    def _notify(self, notice: str) -> None:
        if self._settings.on_notice and notice not in self._notices:
            self._notices.add(notice)
            self._settings.on_notice(notice)
