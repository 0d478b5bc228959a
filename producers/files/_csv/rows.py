"""Split delimited text into rows of cells that know their line.

Invariant: `split_rows` defines the grammar. Arrow parses a chunk only when it must give the same cells:
every line is one well-quoted row of the right width.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from producers.files._csv.grammar import CsvRow, split_rows
from producers.files._csv.quotes import shows_quoting
from producers.parsing.errors import Lines, Notify, Reject, bad_record, record_too_long, shown
from producers.parsing.options import MAX_RECORD_CHARS
from producers.parsing.text import count_lines
from queue_tables import InvalidRecordError

_ESCAPE = re.compile(r"\\[tnr\\]")


class Cells(NamedTuple):
    """Rows as columns of text, and the line on which each row starts."""

    columns: list[pa.Array]
    lines: Lines
    delimiter: str

    def take(self, rows: Lines) -> "Cells":
        return Cells([column.take(rows) for column in self.columns], self.lines[rows], self.delimiter)

    def text_of(self, row: int) -> str:
        text = io.StringIO()
        csv.writer(text, delimiter=self.delimiter).writerow(column[row].as_py() for column in self.columns)
        return text.getvalue().removesuffix("\r\n")


@dataclass(frozen=True)
class CsvHeader:
    """A delimited file's header, and what it shows about how the file is written."""

    line: int
    next_line: int  # on which the rows start
    names: list[str]
    """Empty where a column has no name."""
    delimiter: str
    padded: bool
    """Spaces follow the delimiters here, so those around an unquoted cell are not part of its value."""
    quoting: bool | None
    """Whether quotes enclose cells. None until the rows show it."""


def read_cells(
    texts: Iterator[str], header: CsvHeader, notify: Notify, reject: Reject | None
) -> Iterator[Cells]:
    """Yield the rows below the header, each batch as soon as its text arrives. Blank rows are left out."""
    pending, line = "", header.next_line
    for text in itertools.chain(texts, [None]):
        pending += text or ""
        end = pending.rfind("\n") + 1
        chunk = pending[: max(end, pending.rfind("\r", end) + 1)]
        if header.quoting is None:
            quoting = shows_quoting(chunk, header.delimiter, len(header.names), notify, is_all=text is None)
            header = replace(header, quoting=quoting)
            if quoting is False:
                notify("Quotes are kept as part of the values. If they enclose cells, pass --quoting.")
        if header.delimiter == "\t" and not header.quoting and "\\" in chunk and _ESCAPE.search(chunk):
            notify(
                r"\t, \n, \r and \\ are kept as written. If they are escapes, as PostgreSQL's COPY and mysql "
                "write them, export CSV instead."
            )
        data = chunk.encode()
        line_count = count_lines(data)
        if columns := _parse_regular(chunk, data, line_count, header):
            cells = Cells(columns, np.arange(line, line + line_count), header.delimiter)
        else:
            cells, end = _parse_irregular(chunk, line, header, reject)
            chunk, line_count = chunk[:end], count_lines(chunk[:end])
        pending, line = pending[len(chunk) :], line + line_count
        cells = _without_empty_rows(cells, notify)
        if len(cells.lines) or (reject and line_count):
            yield cells
        if len(pending) > MAX_RECORD_CHARS:
            raise record_too_long(line)
    if pending:
        raise bad_record(
            line,
            f"has a quote that is never closed: {shown(pending)}. Close or remove it, "
            "or pass --no-quoting if quotes are part of the values.",
        )


def _parse_regular(chunk: str, data: bytes, line_count: int, header: CsvHeader) -> list[pa.Array] | None:
    if header.padded or not 0 < len(chunk) <= MAX_RECORD_CHARS or chunk.startswith("\ufeff"):
        return None
    is_quoted = header.quoting is not False
    if is_quoted and '"' in chunk and not _well_quoted(chunk, header.delimiter):
        return None
    names = [str(index) for index in range(len(header.names))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter, quote_char=is_quoted and '"'),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:  # A row of another width, which the slower parser accepts or explains.
        return None
    if len(table) != line_count:
        return None
    return [one.chunk(0) if one.num_chunks == 1 else one.combine_chunks() for one in table.columns]


def _well_quoted(chunk: str, delimiter: str) -> bool:
    escaped = f"\\x{ord(delimiter):02x}"
    cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"{escaped}\r\n]*)'
    return bool(pc.match_substring_regex(chunk, rf"^(?:{cell}[{escaped}\r\n])*$").as_py())


def _parse_irregular(chunk: str, line: int, header: CsvHeader, reject: Reject | None) -> tuple[Cells, int]:
    rows, lines, end = [], [], 0
    width, quoting = len(header.names), header.quoting is not False
    for row in split_rows(chunk, line, header.delimiter, header.padded, reject, quoting=quoting):
        start, end = end, row.end
        try:
            if len(row.cells) == width or any(map(str.strip, row.cells)):
                rows.append(row.cells if len(row.cells) == width else _to_width(row, header))
                lines.append(row.line)
        except InvalidRecordError as error:
            if reject is None:
                raise
            reject(row.line, error, chunk[start:end].rstrip("\r\n"))
    columns = [pa.array([cells[index] for cells in rows], pa.string()) for index in range(width)]
    return Cells(columns, np.array(lines, np.int64), header.delimiter), end


def one_column_advice(delimiter: str) -> str:
    other = "|" if delimiter == ";" else ";"
    return f"If the file has one column whose values hold {delimiter!r}, pass --delimiter {other!r}."


def _to_width(row: CsvRow, header: CsvHeader) -> list[str]:
    """Allow for spare delimiters at the end of the row or of the header, and nothing else."""
    width, count = len(header.names), len(row.cells)
    if any(map(str.strip, row.cells[width:])) or any(header.names[count:]):
        misjudged = "If the header was misjudged, pass --skip-rows or --delimiter."
        raise bad_record(
            row.line,
            f"has {count} cell(s), but the header on line {header.line} has {width}: "
            f"{shown(header.delimiter.join(row.cells))}. Correct the row, and quote any cell that holds "
            f"{header.delimiter!r}. {one_column_advice(header.delimiter) if width == 1 else misjudged}",
        )
    return row.cells[:width] + [""] * (width - count)


def _without_empty_rows(cells: Cells, notify: Notify) -> Cells:
    empty = np.ones(len(cells.lines), bool)
    for column in cells.columns:
        empty &= pc.binary_length(pc.utf8_trim_whitespace(column)).to_numpy() == 0
        if not empty.any():
            return cells
    notify("Rows whose cells are all empty are skipped.")
    return cells.take(np.flatnonzero(~empty))
