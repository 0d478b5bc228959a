"""Set bad rows aside instead of stopping at the first.

Invariant: each row of the input comes out once, as good or as bad, and both kinds keep the input's order.
An ambiguity is no row's fault, so it still stops the reading.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np
import pyarrow as pa

from producers.parsing.errors import AmbiguityError, BadValuesError, Lines
from queue_tables import InvalidRecordError


class BadRow(NamedTuple):
    """A row that was rejected, and why."""

    line: int
    """Where the row starts. In Parquet, the row's number from 1."""
    column: str | None
    error: str
    text: str


class RawBatch(Protocol):
    """Rows of any format as they were read, before they are converted."""

    @property
    def lines(self) -> Lines: ...
    def take(self, rows: Lines) -> Self: ...
    def text_of(self, row: int) -> str: ...


B = TypeVar("B", bound=RawBatch)


class BadRowFilter:
    """A filter that takes the bad rows out of an input's batches.

    `on_bad_row` is told a row's number among all the rows, from 1, and the row. `check` may refuse a batch for
    reasons that only the table knows.
    """

    def __init__(
        self,
        on_bad_row: Callable[[int, BadRow], None],
        check: Callable[[pa.RecordBatch], None] = lambda _: None,
    ) -> None:
        self._on_bad_row, self._check = on_bad_row, check
        self._held: list[BadRow] = []

    def reject(self, line: int, error: InvalidRecordError, text: str) -> None:
        self._held.append(_bad_row(line, error, text))

    def batches(
        self, batches: Iterator[B], convert: Callable[[B], pa.RecordBatch]
    ) -> Iterator[pa.RecordBatch]:
        """A converted batch for each raw one, perhaps empty, once its bad rows have been reported."""
        passed = 0
        for raw in batches:
            good, bad = self._separate(raw, convert)
            held, self._held = self._held, []
            # Each bad row, with the number of the batch's rows above it. Those that were held are in no batch.
            found = [(int(np.searchsorted(raw.lines, one.line, "right")), False, one) for one in held]
            found += [(row, True, _bad_row(raw.lines[row], bad[row], raw.text_of(row))) for row in bad]
            for rows_above, is_in_batch, bad_row in sorted(found, key=lambda one: (*one[:2], one[2].line)):
                self._on_bad_row(passed + int(rows_above) + 1, bad_row)
                passed += not is_in_batch
            passed += len(raw.lines)
            good = good or [convert(raw.take(np.arange(0)))]
            yield pa.concat_batches(good) if len(good) > 1 else good[0]

    def _separate(
        self, raw: B, convert: Callable[[B], pa.RecordBatch]
    ) -> tuple[list[pa.RecordBatch], dict[int, InvalidRecordError]]:
        good: dict[int, pa.RecordBatch] = {}
        bad: dict[int, InvalidRecordError] = {}
        parts, ambiguous_in_a_row = deque([np.arange(len(raw.lines))]), 0
        while parts:
            if not len(rows := parts.popleft()):
                continue
            part = raw if len(rows) == len(raw.lines) else raw.take(rows)
            try:
                self._check(batch := convert(part))
                good[rows[0]] = batch
            except AmbiguityError:
                if (ambiguous_in_a_row := ambiguous_in_a_row + 1) > len(parts):
                    raise
                parts.append(rows)  # another part may settle it
                continue
            except InvalidRecordError as error:
                faults = _known_faults(error, part.lines)
                bad |= {int(rows[index]): one for index, one in faults.items()}
                rest = np.delete(rows, list(faults))
                parts.extendleft([rest] if len(faults) > 1 else np.array_split(rest, 2)[::-1])
            ambiguous_in_a_row = 0
        return [good[row] for row in sorted(good)], bad


def _bad_row(line: int, error: InvalidRecordError, text: str) -> BadRow:
    message = str(InvalidRecordError(error.field, error.problem))  # its row counts within a batch
    return BadRow(int(line), error.field, message, text)


def _known_faults(error: InvalidRecordError, lines: Lines) -> dict[int, InvalidRecordError]:
    """The rows that an error is known to be about. The others are found by halving."""
    if isinstance(error, BadValuesError) and error.lines is lines:  # or they are members of nested values
        return error.find_all()
    if error.row is not None:
        return {error.row: error}
    return {0: error} if len(lines) == 1 else {}
