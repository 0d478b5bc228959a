"""Tables and progress bars for a person.

Invariant: rich is given stored text only after `printable`, and never as markup.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from decimal import Decimal

import pyarrow as pa
from rich import box
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from queue_cli._text import counted, printable, reported_text, stored_text
from queue_tables.engine import json_text

_GAP = "  "
_NARROWEST_CUT = 28  # a timestamp stays whole
_HEADINGS = {"size_bytes": "size", "held_bytes": "held data", "consumer_id": "consumer"}


def plain_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_table(rows: Sequence[json_text.Row], names: Sequence[str]) -> None:
    """Nothing is cut. Where room is short, headings are stacked, and then cells are folded."""
    console = plain_console()
    columns = [[reported_text(name, row[name]) for row in rows] for name in names]
    headings = [_HEADINGS.get(name, name.replace("_", " ")) for name in names]
    widths = (max(map(cell_len, [heading, *cells])) for heading, cells in zip(headings, columns, strict=True))
    if sum(width + len(_GAP) for width in widths) > console.width:
        headings = [heading.replace(" ", "\n") for heading in headings]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name, heading in zip(names, headings, strict=True):
        is_number = any(isinstance(row[name], int | Decimal | timedelta) for row in rows)
        table.add_column(heading, justify="right" if is_number else "left", overflow="fold")
    for cells in zip(*columns, strict=True):
        table.add_row(*map(Text, cells))
    console.print(table)


def print_facts(facts: json_text.Row) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, value in facts.items():
        table.add_row(Text(_HEADINGS.get(name, name.replace("_", " "))), Text(reported_text(name, value)))
    plain_console().print(table)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int | None], None]]:
    """Gives a function to tell the bytes done and the bytes in all. The bar is wiped at the end."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(),
        TimeElapsedColumn(),
    )
    console = plain_console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(printable(label), total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)


class Grid:
    """A table whose rows keep coming, which rich's cannot be. The heading is repeated when a column widens."""

    def __init__(self, schema: pa.Schema) -> None:
        self._console = plain_console()
        self._names = [printable(name) for name in schema.names]
        self._is_number = [_is_number(field.type) for field in schema]
        self._wanted = list(map(cell_len, self._names))
        self._widths: list[int] = []

    def render(self, rows: Sequence[json_text.Row]) -> str:
        cells = [list(map(stored_text, row.values())) for row in rows]
        for index, column in enumerate(zip(*cells, strict=True)):
            self._wanted[index] = max(self._wanted[index], *map(cell_len, column))
        widths = _fitted(self._wanted, self._console.width)
        is_new, self._widths = widths != self._widths, widths
        return (self._heading() if is_new else "") + "".join([self._line(row) + "\n" for row in cells])

    def _heading(self) -> str:
        with self._console.capture() as captured:
            if hidden := len(self._names) - len(self._widths):
                note = f"No room for {counted(hidden, 'more column')}. Choose with --columns, or use --json."
                self._console.print(note, style="dim")
            self._console.print(self._line(self._names), style="bold", soft_wrap=True)
            rule = "-" if self._console.options.ascii_only else "─"
            self._console.print(_GAP.join(rule * width for width in self._widths), soft_wrap=True)
        return captured.get()

    def _line(self, cells: Sequence[str]) -> str:
        return _GAP.join(map(_cell, cells, self._widths, self._is_number)).rstrip()


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def _fitted(wanted: Sequence[int], room: int) -> list[int]:
    """The widths of the leading columns that fit. Only the longest are cut."""

    def needed(widths: Sequence[int], cut: int) -> int:
        return sum(min(width, cut) + len(_GAP) for width in widths) - len(_GAP)

    shown = wanted[:room]
    while len(shown) > 1 and needed(shown, _NARROWEST_CUT) > room:
        shown = shown[:-1]
    cut = next((cut for cut in range(room, 1, -1) if needed(shown, cut) <= room), 1)
    return [min(width, cut) for width in shown]


def _cell(text: str, width: int, is_number: bool) -> str:
    spare = width - cell_len(text)
    if spare < 0:
        return set_cell_size(text, width - 1) + "…"
    return " " * spare + text if is_number else text + " " * spare
