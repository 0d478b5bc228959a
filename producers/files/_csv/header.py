"""Find a delimited file's delimiter and header.

Invariant: a line above the header is skipped only on request or with a notice, and a first row that looks
like data is never taken for the header unasked.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from producers.files._csv.columns import NO_VALUE
from producers.files._csv.grammar import LINE, CsvRow, split_rows
from producers.files._csv.quotes import OFTEN_UNQUOTED
from producers.files._csv.rows import CsvHeader, one_column_advice
from producers.parsing.errors import Notify, bad_record, record_too_long, shown
from producers.parsing.names import Names
from producers.parsing.options import MAX_COLUMNS, MAX_RECORD_CHARS, ReadOptions
from producers.parsing.text import count_lines
from queue_tables import InvalidArgumentError, InvalidRecordError

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 100
_EXCEL_HINT = re.compile(r'"?sep=([,;\t|:^~ ])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
# A number, a date, an email address, a URL or a UUID. Years are left out because they often head columns.
_NEVER_A_NAME = re.compile(
    r"(?!(?:19|20)\d\d$)[+-]?\d[\d.,:/TZ +-]*|[\w.+-]++@[\w-]++(?:\.[a-z]++)++|https?://\S+"
    r"|(?i:[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12})"
)
_VALUE = re.compile(r"[+-]?\d[\d.,:/TZ +-]*")
_VALUE_WORDS = {word.casefold() for word in (*NO_VALUE, "true", "false", "nan", "inf", "infinity")}
_LETTERS, _DIGITS = re.compile(r"[^\W\d_]+"), re.compile(r"\d+")
_MAX_TITLE_ROWS = 10
_SAY_WHERE = "Pass --skip-rows with the number of lines above the header (0 if it is the first line)."


@dataclass
class _Sample:
    """The first rows of a file, as one delimiter splits them."""

    delimiter: str
    rows: list[CsvRow]
    null_words: tuple[str, ...]

    @property
    def filled(self) -> list[CsvRow]:
        return list(filter(_extent, self.rows))

    def shown(self, row: CsvRow) -> str:
        return shown(self.delimiter.join(row.cells))

    def columns(self, header: CsvRow, rows: list[CsvRow]) -> list[set[str]]:
        """The values that these rows have under each name of the header."""
        blank, positions = {"", *NO_VALUE, *self.null_words}, range(_extent(header))
        return [{row.cells[at].strip() for row in rows if at < len(row.cells)} - blank for at in positions]

    def typed_columns(self, header: CsvRow) -> int:
        """How many columns hold only numbers or dates below that header."""
        columns = self.columns(header, [row for row in self.rows if row.line > header.line])
        return sum(bool(cells) and all(map(_VALUE.fullmatch, cells)) for cells in columns)

    def not_a_header(self, row: CsvRow) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"Line {row.line} does not look like a header that names each column: {self.shown(row)}. "
            f"Add one if there is none. {_SAY_WHERE}"
        )


def read_header(
    texts: Iterator[str], names: Names | None, options: ReadOptions, notify: Notify
) -> tuple[CsvHeader, Iterator[str]] | None:
    """The header, and the text below it. None for a blank input.

    `texts` starts below the lines that the options skip. With the table's `names`, this reads no
    further than the text that holds the header.
    """
    text, line = "", 1 + (options.skip_rows or 0)
    delimiters = options.delimiter or ("\t" if options.format == "tsv" else _DELIMITERS)
    samples: list[_Sample] = []
    found = None
    for more in texts:
        text += more
        if hint := _EXCEL_HINT.match(text):
            text, line, delimiters = text[hint.end() :], line + 1, options.delimiter or hint[1]
        samples = [_sample(text, line, delimiter, options) for delimiter in delimiters]
        if options.skip_rows is not None and names:
            samples = [_Sample(one.delimiter, one.filled[:1], options.null) for one in samples]
        found = _by_names(samples, names) if names else None
        if found or count_lines(text) >= _SAMPLE_ROWS or len(text) > MAX_RECORD_CHARS:
            break
    if not any(more.strip(_DELIMITERS + " \r\n") for more in itertools.chain([text], texts)):
        return None
    if not any(sample.filled for sample in samples):
        if len(text) > MAX_RECORD_CHARS:
            raise record_too_long(line)
        raise bad_record(line, f"is blank or has a misplaced quote: {shown(text)}. {_SAY_WHERE}")
    sample, row = found or _by_shape(samples, options)
    if not found and options.skip_rows is None:
        _check_is_no_record(row, sample, names, notify)
    if skipped := [above for above in sample.filled if above.line < row.line]:
        notify(
            f"Line {row.line} is taken as the header, and {len(skipped)} line(s) above it are skipped, "
            f"starting with {sample.shown(skipped[0])}. If that is wrong, pass --skip-rows."
        )
    header = _header(row, sample, text, line + count_lines(text[: row.end]), options.quoting)
    return header, itertools.chain([text[row.end :]], texts)


def skip_lines(texts: Iterator[str], count: int) -> Iterator[str]:
    for text in texts:
        start = 0
        while count and (line := LINE.match(text, start)):
            start, count = line.end(), count - 1
        if not count and start < len(text):
            yield text[start:]


def _header(row: CsvRow, sample: _Sample, text: str, next_line: int, quoting: bool | None) -> CsvHeader:
    if len(row.cells) > MAX_COLUMNS:
        raise bad_record(row.line, f"has more than the limit of {MAX_COLUMNS:,} columns. Split the file.")
    start = max((above.end for above in sample.rows if above.end < row.end), default=0)
    is_quoted = text.count('"', start, row.end) > sum(cell.count('"') for cell in row.cells)
    if quoting is None and (is_quoted or sample.delimiter not in OFTEN_UNQUOTED):
        quoting = True
    padded = any(cell.startswith(" ") for cell in row.cells[1:])
    names = [cell.strip() for cell in row.cells]
    return CsvHeader(row.line, next_line, names, sample.delimiter, padded, quoting)


def _sample(text: str, line: int, delimiter: str, options: ReadOptions) -> _Sample:
    """Where quoting is in doubt, the rows are read in the way that gives more of one width."""
    rows = _first_rows(text, line, delimiter, quoting=options.quoting is not False)
    if options.quoting is None and delimiter in OFTEN_UNQUOTED and '"' in text and delimiter in text:
        rows = max(rows, _first_rows(text, line, delimiter, quoting=False), key=_count_of_one_width)
    return _Sample(delimiter, rows, options.null)


def _count_of_one_width(rows: list[CsvRow]) -> int:
    return max(Counter(len(row.cells) for row in rows if len(row.cells) > 1).values(), default=0)


def _first_rows(text: str, line: int, delimiter: str, *, quoting: bool) -> list[CsvRow]:
    rows: list[CsvRow] = []
    # With the wrong delimiter quotes seem misplaced. With the right one the fault is met again later.
    with suppress(InvalidRecordError):
        for row in split_rows(text, line, delimiter, quoting=quoting):
            rows.append(row)
            if len(rows) >= _SAMPLE_ROWS and _extent(row):
                break
    return rows


def _extent(row: CsvRow) -> int:
    """The number of cells up to the last that holds something."""
    return next((index for index in range(len(row.cells), 0, -1) if row.cells[index - 1].strip()), 0)


def _by_names(samples: list[_Sample], names: Names) -> tuple[_Sample, CsvRow] | None:
    """The first of the rows that name the most columns."""
    best, best_score = None, (0, 0)
    for sample in samples:
        for row in sample.rows:
            score = len({names.find(cell) for cell in row.cells[:MAX_COLUMNS]} - {None}), -row.line
            if score > best_score:
                best, best_score = (sample, row), score
    return best


def _by_shape(samples: list[_Sample], options: ReadOptions) -> tuple[_Sample, CsvRow]:
    """The row that the widths and the values of the rows show to be the header."""
    sample = _most_regular(samples)
    filled = sample.filled
    if options.skip_rows is not None:
        return sample, filled[0]
    usual = _commonest([_extent(row) for row in filled])
    width = max(usual, min(2, _commonest([len(row.cells) for row in filled])))
    row = _below_wide_title(_below_title(sample.rows, width) or filled[0], sample)
    unnamed = sum(not cell.strip() for cell in row.cells[:usual])
    if any(_NEVER_A_NAME.fullmatch(cell.strip()) for cell in row.cells) or unnamed > max(1, usual // 3):
        if row is not filled[0] and len(filled[0].cells) == 1:
            raise InvalidArgumentError(
                f"Line {filled[0].line} has one cell, but line {row.line} has {len(row.cells)} and is no header: "
                f"{sample.shown(row)}. {one_column_advice(sample.delimiter)} Otherwise add a header."
            )
        raise sample.not_a_header(row)
    if not options.delimiter and sample.delimiter != "\t":
        _check_is_not_one_column(row, sample)
    return sample, row


def _check_is_no_record(header: CsvRow, sample: _Sample, names: Names | None, notify: Notify) -> None:
    """A name above numbers or dates shows a header. Without one, the line may be the first record."""
    own = {cell.strip().casefold() for cell in header.cells}
    below = [
        row
        for row in sample.rows
        if row.line > header.line and {cell.strip('\ufeff" ').casefold() for cell in row.cells} != own
    ]
    width = _extent(header)
    columns = list(zip(map(str.strip, header.cells), sample.columns(header, below), strict=False))
    typed = [name for name, cells in columns if cells and all(map(_is_typed, cells))]
    if not below or any(name and name.casefold() not in _VALUE_WORDS for name in typed):
        return
    repeats = width > 1 and any(name in cells for name, cells in columns)  # a lone column may hold its name
    if any(typed) or repeats or any(itertools.starmap(_is_code_like, columns)) or (names and width > 1):
        raise sample.not_a_header(header)
    notify(
        f"Line {header.line} is taken as the header: {sample.shown(header)}. "
        "If it is a record, add a header above it."
    )


def _is_typed(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell)) or cell.casefold() in _VALUE_WORDS


def _is_code_like(name: str, cells: set[str]) -> bool:
    """Whether it has digits, and the same form as all the cells, such as `A-1001` above `B-1002`."""
    forms = {_DIGITS.sub("0", text) for text in (name, *cells)}
    if any(len(digits) > 2 for digits in _DIGITS.findall(name)):  # unlike `col1` above `val1`
        forms = {_LETTERS.sub("a", form) for form in forms}
    return bool(cells) and len(forms) == 1 and bool(_DIGITS.search(name))


def _check_is_not_one_column(header: CsvRow, sample: _Sample) -> None:
    """Lone cells right above a header are its title only if numbers or dates below it show that it is one."""
    above = [row for row in sample.filled if row.line < header.line]
    if any(len(row.cells) > 1 for row in above) or all(row.cells[0].startswith("# ") for row in above):
        return  # no lone cells, or only comments
    first = above[0]
    is_title_apart = len(above) == 1 and header.line > first.line + 1 and len(first.cells[0].split()) > 1
    if not is_title_apart and not sample.typed_columns(header):
        raise InvalidArgumentError(
            f"The header could be line {first.line}, {sample.shown(first)}, or line {header.line}, "
            f"{sample.shown(header)}. {one_column_advice(sample.delimiter)} "
            f"If the first is a title, pass --skip-rows {header.line - 1}."
        )


def _commonest(counts: list[int]) -> int:
    tally = Counter(counts)
    return max(tally, key=lambda count: (tally[count], count))


def _most_regular(samples: list[_Sample]) -> _Sample:
    """The sample whose delimiter splits the most rows into the same number of cells."""
    scored = [(_regularity(sample), sample) for sample in samples if sample.filled]
    highest = max(score for score, _ in scored)
    best = [sample for score, sample in scored if score == highest]
    if len(best) > 1 and highest[0]:
        delimiters = " or ".join(repr(sample.delimiter) for sample in best)
        raise InvalidArgumentError(f"Cells could be separated by {delimiters}. Say which with --delimiter.")
    return best[0]


def _regularity(sample: _Sample) -> tuple[int, int]:
    """How many rows have the usual width, and that width. If it is one cell, only the first row counts."""
    widths = [len(row.cells) for row in sample.filled]
    width = _commonest(widths)
    return (widths.count(width), width) if width > 1 else (0, widths[0] if widths[0] > 1 else 0)


def _below_title(rows: list[CsvRow], width: int) -> CsvRow | None:
    """The first row that is no title. Titles are lone cells, or narrow rows with a blank row below them."""
    header = None
    for row in rows:
        extent = _extent(row)
        if extent >= width:
            return header or row
        if extent == 0:
            header = None
        elif extent > 1:
            header = header or row
    return None


def _below_wide_title(first: CsvRow, sample: _Sample) -> CsvRow:
    """`first`, unless it is a title as wide as the table, and a later row is clearly the header."""
    filled = [row for row in sample.filled if row.line >= first.line]
    above_blank = {one.line for one, after in itertools.pairwise(sample.rows) if not _extent(after)}
    apart = next((at for at, row in enumerate(filled[:_MAX_TITLE_ROWS], 1) if row.line in above_blank), None)
    for at in sorted({1, apart or 1}, reverse=True):
        if at + 1 >= len(filled) or not _is_all_names(rival := filled[at], sample.null_words):
            continue
        typed = sample.typed_columns(rival)
        is_apart = at == apart and rival.line not in above_blank  # or every other line is blank
        if is_apart and at == 1 and typed:
            return rival
        if is_apart:
            is_doubtful = bool(typed) or (at == 1 and _extent(rival) > 1)
        else:
            is_wordy = any(len(cell.split()) != 1 for cell in first.cells[: _extent(rival)])
            is_doubtful = at == 1 and typed >= (1 if is_wordy else 2)
        if is_doubtful:
            raise InvalidArgumentError(
                f"The header could be line {first.line}, {sample.shown(first)}, or line "
                f"{rival.line}, {sample.shown(rival)}. Pass --skip-rows {first.line - 1} "
                f"for the first or --skip-rows {rival.line - 1} for the second."
            )
    return first


def _is_all_names(row: CsvRow, null_words: tuple[str, ...]) -> bool:
    cells = [cell.strip() for cell in row.cells[: _extent(row)]]
    return len(set(cells)) == len(cells) and all(
        cell.lstrip("_")[:1].isalpha() and cell.casefold() not in _VALUE_WORDS and cell not in null_words
        for cell in cells
    )
