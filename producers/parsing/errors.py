"""Wording that every complaint about a file shares: it names the line, and quotes the value briefly."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from producers.parsing.options import MAX_RECORD_CHARS
from queue_tables import InvalidRecordError

Lines = npt.NDArray[np.int64]
Notify = Callable[[str], None]
Reject = Callable[[int, InvalidRecordError, str], None]
"""Takes a row's line, its fault and its text, so that reading can go on."""

_SHOWN_CHARS = 60


class MisfitError(ValueError):
    """A parser met a value that it cannot take. It never leaves this package, which adds the place.

    The message continues "has 'value', which ...".
    """


class LineError(InvalidRecordError):
    """A fault on a line. `fault` is the problem without its place, for callers that count in another way."""

    def __init__(self, field: str | None, line: int, fault: str) -> None:
        super().__init__(field, f"on line {line} {fault}")
        self.line, self.fault = int(line), fault

    def __reduce__(self) -> tuple[Any, ...]:
        return InvalidRecordError, (self.field, self.problem)


class AmbiguityError(LineError):
    """The input has two readings, and only a flag can settle it."""


class BadValuesError(LineError):
    """The first fault among some values. `find_all` gives each one's, by its index in `lines`."""

    def __init__(
        self, first: LineError, lines: Lines, find_all: Callable[[], dict[int, InvalidRecordError]]
    ) -> None:
        super().__init__(first.field, first.line, first.fault)
        self.lines, self.find_all = lines, find_all


def shown(text: str) -> str:
    return repr(text if len(text) <= _SHOWN_CHARS else text[:_SHOWN_CHARS] + "...")


def bad_record(line: int, problem: str) -> LineError:
    return LineError(None, line, problem)


def bad_value(column: str, line: int, value: str, problem: str) -> LineError:
    return LineError(column, line, f"has {shown(value)}, which {problem}")


def record_too_long(line: int) -> InvalidRecordError:
    return bad_record(
        line,
        f"is longer than the limit of {MAX_RECORD_CHARS:,} characters. "
        "Look for a quote or bracket that is never closed, or split the record.",
    )
