"""Tell whether quotes enclose the cells of a tab-separated file, or are part of their values.

Spreadsheets and DataFrame libraries quote such files as they do CSV; databases and scripts do not. The first
cells that start with a quote settle it for the whole file. Between commas and semicolons, quotes always enclose.
"""

import re
from collections import Counter

from producers.files._csv.grammar import LINE, split_rows
from producers.parsing.errors import Notify

OFTEN_UNQUOTED = "\t|"
_ROWS_AFTER_AN_OPEN_QUOTE = 3


def shows_quoting(text: str, delimiter: str, width: int, notify: Notify, *, is_all: bool) -> bool | None:
    """None while the text does not tell. It is whole lines, from the start of a row of `width` cells."""
    if not _has_leading_quote(text, delimiter):
        return None
    broken: list[int] = []
    rows = list(split_rows(text, 1, delimiter, reject=lambda line, *_: broken.append(line)))
    end = rows[-1].end if rows else 0
    if not _has_leading_quote(text[:end], delimiter):  # so the first quote is still open
        lines = _plain_rows(text[end:], delimiter)
        if _ragged_rows(lines, width):
            return True
        return False if is_all or (width > 1 and len(lines) >= _ROWS_AFTER_AN_OPEN_QUOTE) else None
    lines = _plain_rows(text[:end], delimiter)
    if '\\"' in text or any(_has_doubled_quote(cell) for cells in lines for cell in cells):
        return True
    quoted_faults = len(broken) + _ragged_rows([row.cells for row in rows], width)
    if quoted_faults != (plain_faults := _ragged_rows(lines, width)):
        return quoted_faults < plain_faults
    joins_rows = width > 1 and len(lines) > len(rows)
    is_quoted = not joins_rows and (delimiter != "\t" or _is_quoted_by_rule(lines))
    if is_quoted and delimiter == "\t":
        notify("Quotes around cells are taken off. If they are part of the values, pass --no-quoting.")
    return is_quoted


def _has_leading_quote(text: str, delimiter: str) -> bool:
    return '"' in text and bool(re.search(rf'(?:^|[{re.escape(delimiter)}\r\n]) *+"', text))


def _plain_rows(text: str, delimiter: str) -> list[list[str]]:
    return [line.split(delimiter) for line in LINE.findall(text)]


def _ragged_rows(rows: list[list[str]], width: int) -> int:
    return sum(len(cells) != width and any(map(str.strip, cells)) for cells in rows)


def _has_doubled_quote(cell: str) -> bool:
    return '""' in cell[1:-1] and bool(re.fullmatch(r'"(?:[^"]++|"")*+"', cell))


def _is_quoted_by_rule(rows: list[list[str]]) -> bool:
    """Whether the quotes are where a program puts them: around all of a column, or around empty text and commas."""
    filled: Counter[int] = Counter()
    quoted: Counter[int] = Counter()
    has_only_reasons = True
    for cells in rows:
        for position, cell in enumerate(map(str.strip, cells)):
            if '"' in cell and not cell.startswith('"'):
                return False
            filled[position] += bool(cell)
            if cell.startswith('"'):
                quoted[position] += 1
                has_only_reasons &= cell == '""' or "," in cell
    return has_only_reasons or all(1 < count == filled[position] for position, count in quoted.items())
