"""Choose the type of a column that several delimited files have.

Invariant: files with different delimiters come from different programs, so they share a type but no style.
"""

import re
from pathlib import Path

import pyarrow as pa

from producers.files._infer.guesses import CSV_TYPES, Reading, ScalarGuess, common_type
from producers.parsing.errors import AmbiguityError, Notify
from producers.parsing.numbers import COMMA_FRACTION
from producers.parsing.scalars import ScalarParser

_NAMES_A_VERSION = re.compile(r"(?i:(?<![a-z])(?:version|ver|release|firmware))$|Version$")


class CsvGuess:
    """The types that one column may still have, given all the delimited files so far."""

    def __init__(self, column: str) -> None:
        self._column = column
        self._types = list(CSV_TYPES)
        if _NAMES_A_VERSION.search(column):  # 1.10 is not 1.1
            self._types.remove(pa.float64())
        self._files: list[tuple[Path | None, str, ScalarGuess]] = []
        self._shared: dict[str, list[Reading]] = {}  # what suits all the files with a delimiter

    def begin(self, path: Path | None, delimiter: str, parser: ScalarParser) -> ScalarGuess:
        """The guess for the next file, which tries only the types that are left."""
        self._narrow()
        self._files.append((path, delimiter, guess := ScalarGuess(self._column, tuple(self._types), parser)))
        return guess

    def settle(self, notify: Notify) -> pa.DataType:
        self._narrow()
        styles = [one.style for one in self._shared.get(",", ()) if one.type in self._types[:1]]
        if styles == [COMMA_FRACTION]:  # "1,2" may as well be a list.
            notify(f"Column {self._column!r} is read as text. If it holds numbers, pass --decimal-comma.")
            return pa.string()
        type_ = common_type([guess for *_, guess in self._files], self._types, notify)
        for path, delimiter, guess in self._files:
            try:
                guess.adopt(type_, self._shared.get(delimiter, []), notify)
            except AmbiguityError as error:
                if len(self._files) > 1:
                    error.add_note(f"The file is {path}.")
                raise
        return type_

    def _narrow(self) -> None:
        """By what the latest file has shown."""
        for _, delimiter, guess in self._files[-1:]:
            if guess.has_values:
                shared = [one for one in self._shared.get(delimiter, guess.readings) if one in guess.readings]
                self._shared[delimiter] = shared
                self._types = [type_ for type_ in self._types if any(one.type == type_ for one in shared)]
