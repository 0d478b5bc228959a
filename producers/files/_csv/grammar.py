"""The grammar of delimited text: where its rows and cells start and end."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from producers.parsing.errors import Reject, bad_record, record_too_long, shown
from producers.parsing.options import MAX_RECORD_CHARS
from producers.parsing.text import count_lines
from queue_tables import InvalidRecordError

LINE = re.compile(r"([^\r\n]*+)(?:\r\n?|\n)")

_OR_WITHOUT_QUOTING = "or pass --no-quoting if quotes are part of the values."
_NOT_WITH_A_BACKSLASH = (
    """not as \\". Spark does so with .option("escape", '"'), and MySQL with ESCAPED BY ''."""
)


class CsvRow(NamedTuple):
    """A row's cells, the line on which it starts, and the position in the text after its end."""

    line: int
    end: int
    cells: list[str]


def split_rows(
    text: str,
    line: int,
    delimiter: str,
    padded: bool = False,
    reject: Reject | None = None,
    *,
    quoting: bool = True,
) -> Iterator[CsvRow]:
    """Yield the complete rows at the start of `text`: those with a line end, and no quote left open."""
    escaped = re.escape(delimiter)
    space = "" if delimiter == " " else " *+"
    cell = re.compile(rf'{space}"((?:[^"]++|"")*+)("?){space}|([^{escaped}\r\n]*+)')
    start = 0
    while whole := LINE.match(text, start):
        if quoting and '"' in whole[1]:
            try:
                row = _quoted_row(text, start, line, cell, delimiter, padded)
            except InvalidRecordError as error:
                if reject is None:
                    raise
                reject(line, error, whole[1])
                row = CsvRow(line, whole.end(), [])
            if row is None:
                return
            line += count_lines(text[start : row.end])
        else:
            cells = whole[1].split(delimiter)
            row = CsvRow(line, whole.end(), [cell.strip(" ") for cell in cells] if padded else cells)
            line += 1
        if row.end - start > MAX_RECORD_CHARS:
            raise record_too_long(row.line)
        yield row
        start = row.end


def _quoted_row(
    text: str, position: int, line: int, cell: re.Pattern[str], delimiter: str, padded: bool
) -> CsvRow | None:
    cells = []
    while match := cell.match(text, position):
        quoted, closed, bare = match.groups()
        position = match.end()
        if position == len(text):
            break
        if closed:
            cells.append(quoted.replace('""', '"'))
        else:
            cells.append(bare.strip(" ") if padded else bare)
        if text[position] in "\r\n":
            return CsvRow(line, position + 1 + text.startswith("\r\n", position), cells)
        if text[position] != delimiter:
            is_escaped = text.endswith('\\"', 0, position)
            raise bad_record(
                line,
                f"has text after the closing quote in cell {len(cells)}: "
                f'{shown(text[match.start() : position + 10])}. Write a quote inside quotes as "", '
                + (_NOT_WITH_A_BACKSLASH if is_escaped else _OR_WITHOUT_QUOTING),
            )
        position += 1
    return None
