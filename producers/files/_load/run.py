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
from producers._ingest.target import Target
from producers.files._infer.inference import Sketch
from producers.files._load.commit import Entry, Overwrite, partitions_in
from producers.files._load.dead_letters import DeadLetters
from producers.files._load.receipt_search import Receipts
from producers.files._load.receipts import Receipt
from producers.files._load.settings import LoadSettings
from producers.files._load.versions import FileVersion, path_in
from producers.files._load.writers import refuse_half_written_lines
from producers.files._read.bad_rows import BadRow, Sieve
from producers.files._read.reader import Input, format_named_by
from producers.files._read.records import Columns, Records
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


class _Part(NamedTuple):
    source: Path | BinaryIO
    receipt: Receipt

    @property
    def size_bytes(self) -> int:
        return self.receipt.file.status["size"] if self.receipt.file else 0


def _described(receipt: Receipt) -> str | None:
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


def _set_aside(receipt: Receipt, letters: DeadLetters, place: int, row: BadRow) -> None:
    if receipt.note_bad_row(place):
        letters.add(row)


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
        self._target = Target(settings.catalog, settings.table, settings.create)
        self._rows = self._bad_rows = self._earlier_rows = 0
        self._snapshot_id: int | None = None
        self._entry: Entry | None = None  # the commit under way
        self._names_files = is_watching
        self._notices: set[str] = set()
        self._done_bytes = self._total_bytes = 0
        self._passes = 1
        self._sketch: Sketch | None = None
        self._guarded: frozenset[str] = frozenset()
        self._sources: list[Path | BinaryIO] = []
        self.receipts: list[Receipt] = []

    def run(self, sources: list[Path | BinaryIO], producer_id: str | None) -> LoadResult:
        try:
            return self._run(sources, producer_id)
        except BaseException as error:
            rows = self._rows and self._rows + self._earlier_rows
            stored = f"The input's first {rows:,} rows were" if rows else "Nothing was"
            stored = "The input's first row was" if rows == 1 else stored
            is_certain = isinstance(error, QueueTablesError) and not isinstance(error, CommitUnknownError)
            if self._entry and self._entry.has_begun_commit and not is_certain:
                doubt = f"the commit of {self._entry.rows:,} more may have landed"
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
            self._target.fit(settings.schema)
        with settings.interruptible():
            parts = self._plan(sources, producer_id)
        self.receipts = [part.receipt for part in parts]
        self._earlier_rows = sum(part.receipt.rows_before for part in parts[:1] if not part.receipt.file)
        skipped = [part for part in parts if part.receipt.is_complete]
        if renamed := [part.receipt for part in skipped if part.receipt.is_under_another_name]:
            Entry(self._target.table).store((), renamed)
        if parts := [part for part in parts if not part.receipt.is_complete]:
            self._store(parts)
        if copies := [part.receipt for part in skipped if part.receipt.original]:
            Entry(self._target.table).store((), copies)  # only now that their originals are stored
        paths = (
            tuple(one.receipt.file.path for one in some if one.receipt.file) for some in (parts, skipped)
        )
        table, created = self._target.table, self._target.is_created
        return LoadResult(table, self._rows, self._bad_rows, self._snapshot_id, created, *paths)

    def _plan(self, sources: list[Path | BinaryIO], producer_id: str | None) -> list[_Part]:
        receipts, parts = Receipts.read(self._target.table if self._target.exists else None), []
        self._guarded = receipts.inferred
        for source in sources:
            file = FileVersion(source) if isinstance(source, Path) and is_file(source) else None
            if file and producer_id is not None:
                raise InvalidArgumentError("A file is known by its path, so leave out --producer-id.")
            # A watcher that restarts must not undo an overwrite, or bring a dropped partition back.
            name, restores = file.id if file else producer_id, not self._is_watching
            parts.append(_Part(source, receipts.of(name, file, again=self._again, restores=restores)))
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

    def _store(self, parts: list[_Part]) -> None:
        schema, settings = self._target.schema, self._settings
        self._total_bytes = sum(part.size_bytes for part in parts)
        if file := parts[0].receipt.file:
            file.start_hashing()
        sketch = self._sketch = Sketch(schema) if schema is None or settings.add_columns else None
        wanted = Columns(schema, sketch, may_grow=settings.add_columns and not self._overwrite)
        if sketch and parts[0].receipt.file and (schema is not None or len(parts) > 1):
            wanted = self._survey(parts, sketch)
        wanted = wanted._replace(guarded=self._guarded)
        if len(parts) == 1 or settings.dead_letter is not None:
            for part in parts:
                self._store_alone(part, wanted)
            return
        entry = Entry(self._target.table)
        pieces = (piece for part in parts for piece in self._pieces(part, wanted, entry))
        self._commit(entry, pieces, parts)

    def _survey(self, parts: list[_Part], sketch: Sketch) -> Columns:
        """Settle the columns for all the files, and give them to the table."""
        self._passes, before = 2, self._target.schema
        for part in parts:
            sieve = None if self._settings.dead_letter is None else Sieve(lambda *_: None)
            with self._input(part, sieve) as input_, self._settings.interruptible():
                input_.survey(before, sketch)
        wanted = Columns(sketch.settle(self._notify), styles=sketch, guarded=self._guarded)
        if before is not None and wanted.schema != before and self._settings.dead_letter is None:
            self._passes = 3
            for part in parts:  # a bad row must not leave new columns behind
                with self._input(part) as input_, self._settings.interruptible():
                    for _ in input_.open(wanted):
                        pass
        self._fit(wanted.schema)
        return wanted

    def _pieces(self, part: _Part, wanted: Columns, entry: Entry) -> Iterator[pa.Table]:
        with self._input(part) as input_:
            records = self._open(input_, wanted)
            yield from self._checked(entry, part, records.schema, self._batches(part, records))

    def _store_alone(self, part: _Part, wanted: Columns) -> None:
        settings = self._settings
        with ExitStack() as stack:
            letters, sieve = None, None
            if settings.dead_letter is not None:
                letters = DeadLetters(
                    settings.catalog, settings.dead_letter, part.receipt, stack, again=self._again
                )
                sieve = Sieve(partial(_set_aside, part.receipt, letters), self._check)
            records = self._open(stack.enter_context(self._input(part, sieve)), wanted)
            self._check(pa.Table.from_batches([], records.schema))

            def then_bad_rows(pieces: Iterator[pa.Table]) -> Iterator[pa.Table]:
                yield from pieces
                self._bad_rows += letters.store(self._target.table.name) if letters else 0

            batches = self._batches(part, records)
            live = ((batch.schema, [batch]) for batch in batches)
            for schema, some in (
                live if records.is_live and not self._overwrite else [(records.schema, batches)]
            ):
                self._fit(schema)
                entry = Entry(self._target.table)
                self._commit(entry, then_bad_rows(self._checked(entry, part, schema, some)), [part])

    def _open(self, input_: Input, wanted: Columns) -> Records:
        with self._settings.interruptible():
            return input_.open(wanted, _INFER_WITHIN_SECONDS)

    def _batches(self, part: _Part, records: Records) -> Iterator[pa.RecordBatch]:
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
        self, entry: Entry, part: _Part, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
    ) -> Iterator[pa.Table]:
        rows_before = part.receipt.rows_before + (0 if part.receipt.file else self._rows)
        try:
            pieces = entry.checked(pa.RecordBatchReader.from_batches(schema, batches))
            yield from entry.noting_partitions(pieces, part.receipt)
        except InvalidRecordError as error:
            if error.row is None:
                raise
            # The engine counts from 0, and from the start of what it was given.
            raise InvalidRecordError(error.field, error.problem, rows_before + error.row + 1) from None

    def _check(self, batch: pa.RecordBatch | pa.Table) -> None:
        self._fit(batch.schema)
        for _ in Entry(self._target.table).checked(batch):
            pass

    def _fit(self, schema: pa.Schema) -> None:
        if not self._target.exists or self._settings.add_columns:
            self._check_is_data()
            for column in self._target.fit(declarable(schema)):
                self._notify(f"Column {column.name!r} is added to the table, as {column.type}.")

    def _check_is_data(self) -> None:
        """A column's type cannot be taken back, so neither a bare header nor a note in a folder chooses one."""
        if self._sketch is None or not self._sketch.has_new_text_columns:
            return
        if not self._sketch.has_rows:
            raise InvalidArgumentError(
                f"{self._sources[0] if self._names_files else 'The input'} has no rows to infer its columns' "
                "types from. Load a file with rows first, or give the table these columns."
            )
        is_declared = self._settings.read_options.format or format_named_by(self._sources[0])
        if self._is_watching and self._sketch.may_be_prose and not is_declared:
            raise InvalidArgumentError(
                f"{self._sources[0]} is one column of text, and may be a note. If it is data, pass --format csv."
            )

    def _commit(self, entry: Entry, pieces: Iterator[pa.Table], parts: list[_Part]) -> None:
        self._entry = entry
        if self._sketch and not self._snapshot_id:
            parts[0].receipt.inferred = self._sketch.inferred
        snapshot_id = entry.store(pieces, [part.receipt for part in parts], self._overwrite)
        self._entry, self._rows, self._snapshot_id = (
            None,
            self._rows + entry.rows,
            snapshot_id or self._snapshot_id,
        )
        if snapshot_id:
            entry.maintain()

    @contextmanager
    def _input(self, part: _Part, sieve: Sieve | None = None) -> Iterator[Input]:
        prefix = f"{part.source}: " if self._names_files else ""
        try:
            with ExitStack() as cleanup:
                yield Input(
                    part.source,
                    self._settings.read_options,
                    cleanup,
                    self._settings.on_progress and self._progress_in(part),
                    lambda notice: self._notify(prefix + notice),
                    sieve,
                )
        except (InvalidRecordError, InvalidArgumentError) as error:
            if self._names_files:
                error.add_note(f"The file is {part.source}.")
            raise
        self._done_bytes += part.size_bytes

    def _progress_in(self, part: _Part) -> Callable[[int, int | None], None]:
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
