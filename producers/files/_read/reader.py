"""Open an input: tell its format, infer its schema if there is none, and stream its records.

Invariant: memory does not grow with the input. Inference reads it twice rather than hold it.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self, TypeVar

import pyarrow as pa

from producers._ingest.chunks import codec_of, decompress, open_path, peek, read_chunks, size_of, spool
from producers._ingest.formats import refuse_other_formats, refuse_other_text
from producers._ingest.sources import Source, checked_source, is_file
from producers.files._csv.columns import CsvColumns
from producers.files._csv.header import read_header, skip_lines
from producers.files._csv.repeats import without_repeated_headers
from producers.files._csv.rows import Cells, CsvHeader, read_cells
from producers.files._csv.thousands import ThousandsCheck
from producers.files._hive import HiveColumns, hive_folders
from producers.files._infer.inference import Inference
from producers.files._parquet.rows import MAGIC, ParquetInput
from producers.files._read.ahead import read_ahead
from producers.files._read.bad_rows import B, BadRowFilter
from producers.files._read.replay import Replay
from producers.parsing.errors import Notify, Reject, once_each
from producers.parsing.json_columns import JsonColumns, announcing
from producers.parsing.json_rows import Values, read_objects
from producers.parsing.names import Names
from producers.parsing.options import MAX_RECORD_CHARS, ReadOptions, check_read_arguments
from producers.parsing.scalars import ScalarParser
from producers.parsing.text import decode
from queue_tables import InvalidArgumentError
from queue_tables.engine import arguments

T = TypeVar("T")
Progress = Callable[[int, int | None], None]

READ_AHEAD_ABOVE_BYTES = 16 * 2**20
_READ_AHEAD_BATCHES = 16
_DEFAULTS = ReadOptions()
_EXTENSION = re.compile(r"\.(csv|tsv|json|jsonl|ndjson|parquet)(?:\.(?:gz|gzip|zst|zstd|bz2))?$")
_JSON_START = re.compile(r'\s*(?:\{\s*(?:["}]|$)|\[\s*(?:[\[\]{]|$))')
_JSON_FORMATS = ("json", "jsonl", "ndjson")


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


@contextmanager
def open_records(
    source: Source,
    *,
    schema: pa.Schema | None = None,
    read_options: ReadOptions = _DEFAULTS,
    infer_within: float | None = None,
    on_progress: Progress | None = None,
    on_notice: Notify | None = None,
) -> Iterator[Records]:
    """Read CSV, TSV, JSON, JSON Lines or Parquet, compressed or not. A stream is left open.

    Text is parsed into `schema`, or without one into a schema inferred from the whole input on entry.
    Parquet keeps its own schema. A fault raises `InvalidRecordError` or `InvalidArgumentError`, on entry or
    in place of the batch that holds it. With `infer_within`, inference waits only that many seconds in all for
    a pipe's further records, and then settles for those it has.

    `on_progress` is told the bytes done and the input's size, if known; where there are two passes, each
    counts for half. `on_notice` is told, once each, of choices that the user may want to overrule.
    """
    check_read_arguments(read_options, schema)
    arguments.check_functions(on_progress=on_progress, on_notice=on_notice)
    if infer_within is not None:
        infer_within = arguments.checked_seconds("infer_within", infer_within, allow_zero=True)
    with ExitStack() as cleanup:
        reader = InputReader(checked_source(source), read_options, cleanup, on_progress, once_each(on_notice))
        yield reader.open(WantedColumns(schema, Inference(None) if schema is None else None), infer_within)


def format_named_by(source: Path | BinaryIO) -> str | None:
    extension = _EXTENSION.search(source.name.lower()) if isinstance(source, os.PathLike) else None
    return extension[1] if extension else None


class InputReader:
    """A reader of one source, for one `open` or `survey`. Bad rows stop it, unless `row_filter` takes them."""

    def __init__(
        self,
        source: Path | BinaryIO,
        options: ReadOptions,
        cleanup: ExitStack,
        on_progress: Progress | None,
        notify: Notify,
        row_filter: BadRowFilter | None = None,
    ) -> None:
        self._path = source if isinstance(source, os.PathLike) else None
        self._stream = cleanup.enter_context(open_path(source)) if isinstance(source, os.PathLike) else source
        self._options, self._cleanup, self._row_filter = options, cleanup, row_filter
        self._on_progress, self._notify = on_progress, notify
        self._reject = row_filter.reject if row_filter else None
        # The first of two passes leaves bad rows for the second to report.
        self._pass_over: Reject | None = (lambda *_: None) if row_filter else None
        self._extension = format_named_by(source)
        self._folders = hive_folders(self._path, options) if self._path and is_file(self._path) else []
        self._size = size_of(self._stream)
        self._position, self._passes, self._passes_done = 0, 1, 0
        self._replay: Replay | None = None

    def survey(self, schema: pa.Schema | None, inference: Inference) -> None:
        """Read the input only to add to an inference that several files share."""
        inference.observe_folders(self._folders, self._options)
        if (chunks := self._text_chunks()[0]) is None:
            inference.observe_parquet(self._read_parquet(schema))
            return
        is_json, texts = self._sniff(self._texts(chunks))
        if is_json:
            inference.observe_json(self._objects(texts, self._pass_over), self._parser())
        elif found := read_header(texts, schema and Names(schema.names), self._options, self._notify):
            header, texts = found
            cells = self._cells(texts, header, self._pass_over)
            inference.observe_csv(self._path, header, self._ahead(cells), self._parser(header.delimiter))

    def open(self, wanted: WantedColumns, infer_within: float | None = None) -> Records:
        chunks, is_compressed = self._text_chunks()
        if wanted.inference:
            wanted.inference.observe_folders(self._folders, self._options)
        if chunks is None:
            return self._open_parquet(wanted)
        self._passes = 2 if wanted.inference else 1
        if wanted.inference and self._size is None:
            max_wait_seconds = None if is_compressed else infer_within
            self._replay = Replay(self._stream, chunks, max_wait_seconds, self._cleanup)
            chunks, self._passes = self._replay.first_pass(), 1
        is_json, texts = self._sniff(self._texts(chunks))
        return (self._open_json if is_json else self._open_csv)(texts, wanted)

    def _text_chunks(self) -> tuple[Iterator[bytes] | None, bool]:
        """None for Parquet, which is left in the stream. And whether the input is compressed."""
        head, chunks, compressed = self._bytes()
        format_ = self._options.format or ("parquet" if head.startswith(MAGIC) else self._extension)
        if format_ != "parquet":
            refuse_other_formats(head)
            return chunks, compressed
        if compressed or self._size is None:
            self._stream = spool(chunks, self._cleanup)
            self._size = size_of(self._stream)
        return None, compressed

    def _open_parquet(self, wanted: WantedColumns) -> Records:
        file = self._read_parquet(wanted.schema)
        fields, known = list(file.schema), wanted.schema
        if wanted.inference and self._folders:
            wanted.inference.observe_parquet(file)
            known = wanted.inference.settle(self._notify)
        for folder in self._folders:
            is_in_file = Names(field.name for field in fields).find(folder.column) is not None
            if not is_in_file and known and (name := Names(known.names).find(folder.column)):
                fields.append(known.field(name))
        schema = pa.schema(fields, file.schema.metadata)
        hive = self._hive_columns(schema, wanted)
        batches = file.batches(lambda rows, total: self._report((self._size or 0) * rows // total))
        return Records(schema, self._converted(batches, lambda rows: hive.fill(file.convert(rows))))

    def _read_parquet(self, known: pa.Schema | None) -> ParquetInput:
        """The file's own columns, with their names spelled as in `known`."""
        for_text = replace(self._options, format=None, timezone=None, hive_partitioning=True)
        if for_text != _DEFAULTS and not self._folders:
            self._notify("Parquet has its own types, so the flags for text files have no effect.")
        return ParquetInput(self._stream, known, self._options.timezone, self._notify)

    def _hive_columns(self, schema: pa.Schema, wanted: WantedColumns) -> HiveColumns:
        parser = self._parser()
        parser.guarded = self._guarded(wanted)
        return HiveColumns(self._folders, schema, parser)

    def _open_json(self, texts: Iterator[str], wanted: WantedColumns) -> Records:
        schema, inference, styles = wanted.schema, wanted.inference, wanted.styles
        parser = self._parser()
        parser.settled = dict(styles.json_styles if styles else {})
        if self._options.delimiter or self._options.null or self._options.decimal_comma:
            self._notify("--delimiter, --null and --decimal-comma have no effect on JSON.")
        if inference:
            inference.observe_json(self._sample(self._objects(texts, self._pass_over)), parser)
            schema, texts = inference.settle(self._notify), self._read_again()
        parser.guarded = self._guarded(wanted)
        hive = self._hive_columns(schema, wanted)
        columns, batches = JsonColumns(parser, announcing(self._notify)), self._objects(texts, self._reject)

        def grow(objects: Values) -> Values:
            nonlocal schema
            later = Inference(schema)
            later.observe_json(iter([objects]), self._parser())
            schema = later.settle(self._notify)
            parser.guarded |= frozenset() if self._options.as_numbers else later.inferred
            return objects

        def convert(objects: Values) -> pa.RecordBatch:
            own = hive.file_schema if self._folders else schema
            return hive.fill(pa.RecordBatch.from_arrays(columns.fields(objects, list(own or ())), schema=own))

        batches = map(grow, batches) if wanted.may_grow and self._is_live else batches
        return Records(schema, self._converted(batches, convert), self._is_live)

    def _open_csv(self, texts: Iterator[str], wanted: WantedColumns) -> Records:
        schema, inference, styles = wanted.schema, wanted.inference, wanted.styles
        names, replay = None if schema is None else Names(schema.names), self._replay
        found = read_header(replay.for_header(texts) if replay else texts, names, self._options, self._notify)
        if found is None:
            if schema is None:
                raise InvalidArgumentError("The input is empty, so it names no columns. Check its source.")
            self._notify("The input is empty.")
            return Records(schema, iter(()))
        header, texts = found
        parser = self._parser(header.delimiter)
        parser.settled = dict(styles.csv_styles.get(self._path, {}) if styles else {})
        if inference:
            texts = replay.below_header(texts) if replay else texts
            cells = self._sample(self._cells(texts, header, self._pass_over))
            inference.observe_csv(self._path, header, self._ahead(cells), parser)
            schema = inference.settle(self._notify)
            texts = skip_lines(self._read_again(), header.next_line - 1 - (self._options.skip_rows or 0))
        parser.guarded = self._guarded(wanted)
        hive = self._hive_columns(schema, wanted)
        columns = CsvColumns(header, hive.file_schema, parser, self._notify, hive.names)
        batches = columns.noting_totals(self._cells(texts, header, self._reject))
        batches = map(ThousandsCheck(columns.fields, self._options).checked, batches)
        converted = self._converted(batches, lambda cells: hive.fill(columns.convert(cells)))
        return Records(schema, converted, self._is_live)

    def _cells(self, texts: Iterator[str], header: CsvHeader, reject: Reject | None) -> Iterator[Cells]:
        batches = read_cells(texts, header, self._notify, reject)
        return without_repeated_headers(batches, header, self._options, self._notify)

    def _guarded(self, wanted: WantedColumns) -> frozenset[str]:
        """The columns that refuse a lossy number. A live pipe's do, as only its first rows chose their types."""
        if self._options.as_numbers:
            return frozenset()
        if wanted.inference and self._is_live:
            return wanted.guarded | wanted.inference.inferred
        return wanted.guarded

    def _converted(
        self, batches: Iterator[B], convert: Callable[[B], pa.RecordBatch]
    ) -> Iterator[pa.RecordBatch]:
        if self._row_filter:
            return self._row_filter.batches(batches, convert)
        return self._ahead(map(convert, batches))

    def _ahead(self, items: Iterator[T]) -> Iterator[T]:
        is_large_file = self._size is not None and self._size > READ_AHEAD_ABOVE_BYTES
        return read_ahead(items, _READ_AHEAD_BATCHES, self._cleanup) if is_large_file else items

    def _objects(self, texts: Iterator[str], reject: Reject | None) -> Iterator[Values]:
        return read_objects(texts, 1 + (self._options.skip_rows or 0), reject)

    def _parser(self, delimiter: str | None = None) -> ScalarParser:
        return ScalarParser(self._options, self._notify, delimiter)

    @property
    def _is_live(self) -> bool:
        return self._size is None and not (self._replay and self._replay.has_ended)

    def _sample(self, batches: Iterator[T]) -> Iterator[T]:
        return batches if self._replay is None else self._replay.until_slow(batches, self._notify)

    def _sniff(self, texts: Iterator[str]) -> tuple[bool, Iterator[str]]:
        """Whether the text is JSON, and all of it again."""
        head = ""
        for text in texts:
            head += text
            if head.strip() or len(head) > MAX_RECORD_CHARS:
                break
        refuse_other_text(head, self._options)
        if self._options.format:
            is_json = self._options.format in _JSON_FORMATS
        else:
            is_json = self._extension in _JSON_FORMATS or bool(_JSON_START.match(head))
        return is_json, itertools.chain([head], texts)

    def _bytes(self) -> tuple[bytes, Iterator[bytes], bool]:
        head, chunks = peek(read_chunks(self._stream, self._note_position))
        if codec := codec_of(head):
            head, chunks = peek(decompress(chunks, codec))
        return head, chunks, codec is not None

    def _texts(self, chunks: Iterator[bytes]) -> Iterator[str]:
        """The text below the skipped lines. Its last line has a line end, like the others."""
        texts = skip_lines(decode(chunks, self._options.encoding), self._options.skip_rows or 0)
        text = "\n"
        while (more := next(texts, None)) is not None:
            text = more
            if self._position == self._size and not text.endswith(("\n", "\r")):
                # In the same batch, a file's last line can settle how the others are read.
                text += next(texts, "\n")
            self._report(self._position)
            yield text
        self._report(self._position)
        if not text.endswith(("\n", "\r")):
            yield "\n"

    def _read_again(self) -> Iterator[str]:
        if self._replay is not None:
            return self._texts(self._replay.second_pass())
        self._passes_done += 1
        self._stream.seek(0)
        return self._texts(self._bytes()[1])

    def _note_position(self, position: int) -> None:
        self._position = position

    def _report(self, position: int) -> None:
        if self._on_progress:
            self._on_progress((self._passes_done * (self._size or 0) + position) // self._passes, self._size)
