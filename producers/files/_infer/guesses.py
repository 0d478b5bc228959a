"""Choose a column's type by looking at all of its values.

Invariant: a column gets a type only if the parser that will read it took every value, and lost nothing that
tells values apart (leading zeros, a plus sign, digits, the lack of a zone). Every other column is text.
"""

import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from producers.parsing import numbers
from producers.parsing.errors import AmbiguityError, Lines, LossError, Notify, ParseError, bad_record, shown
from producers.parsing.json_columns import as_texts, flatten, keys_of, kinds_of, present
from producers.parsing.json_rows import Number, Values
from producers.parsing.names import join_path
from producers.parsing.numbers import all_match, any_match
from producers.parsing.options import MAX_COLUMNS
from producers.parsing.plain import plain_values
from producers.parsing.scalars import (
    ScalarParser,
    ambiguity,
    first_difference,
    first_refused,
    is_datetime,
    is_number,
    located,
)
from queue_tables import InvalidRecordError

_MAX_STRUCT_FIELDS = 256
_NUMBERS = (pa.int64(), pa.float64())
_ZONELESS, _ZONED = pa.timestamp("us"), pa.timestamp("us", "UTC")
_TIMES = (pa.date32(), _ZONELESS, _ZONED, pa.time32("ms"))
CSV_TYPES = (pa.bool_(), *_NUMBERS, *_TIMES)
# Anything but Nan, 12E3 or 192.168.100.200, which are numbers only in the company of other numbers.
_SURELY_A_NUMBER = r"^[^\d]?\d*[.,]?\d+([eE][+-]\d+)?$|^[^.,]*[.,]\d+[eE]|\..*,|,.*\.|\d[^\w.,+-]\d"
# Among whole numbers, 12E3 is as likely to be a product code.
_BARE_EXPONENT, _FRACTION = r"^\d+[eE]\d+$", r"[.,]|[eE][+-]"
_CALENDAR_VERSION = r"^\d{4}\.(?:\d\.\d\d?|\d\d\.\d)$"  # 2024.1.5
# A spreadsheet counts days from 1900, so that 45720 is a date in 2025.
_DAY_NUMBER = r"[2-5]\d{4}(?:[.,]\d+)?"
_NAMES_A_DATE = re.compile(r"(?i:date|time|(?<![a-z])(?:day|at|on)$)")
_NAMES_A_VERSION = re.compile(r"(?i:(?<![a-z])(?:version|ver|release|firmware))$|Version$")
_LIKE_A_VALUE = r"^[^\pL\d]{0,2}\d[\d.,:/TZ +-]*\pL?[^\pL\d]{0,2}$"


class Reading(NamedTuple):
    """A way to read text: as a type, in a style such as day first."""

    type: pa.DataType
    style: str


class ScalarGuess:
    """The readings that all of a column's values allow so far, the preferred one first. With none, it is text."""

    def __init__(self, column: str, types: tuple[pa.DataType, ...], parser: ScalarParser) -> None:
        self.column, self._parser = column, parser
        if parser.options.timezone:
            types = tuple(type_ for type_ in types if type_ != _ZONELESS)
        self.readings = [Reading(type_, style) for type_ in types for style in parser.styles(type_)]
        self.has_values = False
        self.why_text: str | None = None
        self.surely_numbers = self.has_bare_exponents = self.has_fractions = False
        self.may_be_day_numbers = bool(_NAMES_A_DATE.search(column))
        self.has_twins = False  # two spellings of one number, such as 1.1 and 1.10
        self._ambiguity: InvalidRecordError | None = None

    def is_confirmed_by(self, texts: pa.Array) -> bool:
        """A quick test that `observe` would learn nothing from these."""
        styles: dict[pa.DataType, list[str]] = {}
        for reading in self.readings:
            styles.setdefault(reading.type, []).append(reading.style)
        is_known = self.has_values and (_are_numbers([self]) or not any(map(is_number, styles)))
        return is_known and all(plain_values(texts, *reading) is not None for reading in styles.items())

    def observe(self, texts: pa.Array, lines: Lines, surely_numbers: bool = False) -> None:
        distinct = texts.unique().drop_null()
        if not len(distinct) or not self.readings:
            return
        results, errors = {}, {}
        for reading in self.readings:
            try:
                self._read(distinct[:1], reading)  # Most readings fail at once, and cheaply.
                results[reading] = self._read(distinct, reading)
            except ParseError as error:
                errors[reading] = error
        if not results:
            self._explain_text(distinct, errors, texts, lines)
        self.readings, self.has_values = list(results), True
        self.surely_numbers = self.surely_numbers or surely_numbers or any_match(distinct, _SURELY_A_NUMBER)
        if doubles := [values for reading, values in results.items() if pa.types.is_floating(reading.type)]:
            self.has_bare_exponents |= any_match(distinct, _BARE_EXPONENT)
            self.has_fractions |= surely_numbers or any_match(distinct, _FRACTION)
            if not surely_numbers and not self._parser.options.as_numbers:
                self.has_twins |= _has_twins(distinct, doubles[0])
        self.may_be_day_numbers = self.may_be_day_numbers and all_match(distinct, _DAY_NUMBER)
        by_type: dict[pa.DataType, pa.Array] = {}
        for reading, values in results.items():
            other = by_type.setdefault(reading.type, values)
            if not self._ambiguity and (index := first_difference(other, values)) is not None:
                self._ambiguity = ambiguity(
                    self.column, *located(distinct[index], texts, lines), reading.type
                )

    def settle(self, notify: Notify) -> pa.DataType:
        type_ = _common_type([self], [reading.type for reading in self.readings], notify)
        self.adopt(type_, self.readings, notify)
        return type_

    def adopt(self, type_: pa.DataType, shared: list[Reading], notify: Notify) -> None:
        """Tell the parser how this input writes that type. `shared` suit the inputs like it too."""
        own = [reading for reading in self.readings if reading.type == type_]
        if not self.has_values or not own:
            return
        if self._ambiguity and any(reading.style != own[0].style for reading in self.readings):
            # A day's file often has a single date, so only for dates may other files speak.
            own = [reading for reading in own if reading in shared]
            if is_number(type_) or len(own) > 1:
                raise self._ambiguity
            notify(
                f"Column {self.column!r} has dates that fit either order in some files. They are read as "
                f"{own[0].style}, like those of the other files. If that is wrong, load each with --date-order."
            )
        self._parser.settled[self.column] = [reading.style for reading in own]

    def _read(self, texts: pa.Array, reading: Reading) -> pa.Array:
        values = self._parser.parse_as(texts, reading.type, reading.style)
        if not _keeps_meaning(texts, reading):
            raise LossError("would be changed")
        return values

    def _explain_text(
        self, distinct: pa.Array, errors: dict[Reading, ParseError], texts: pa.Array, lines: Lines
    ) -> None:
        """Where a column looks typed, say which value makes it text."""
        if not self.has_values:
            like_values = pc.match_substring_regex(texts, _LIKE_A_VALUE)
            if like_values.true_count < like_values.false_count:
                return
        index = max(
            first_refused(partial(self._read, reading=reading), distinct, error)[0]
            for reading, error in errors.items()
        )
        line, value = located(distinct[index], texts, lines)
        self.why_text = (
            f"Column {self.column!r} is read as text, to keep {shown(value)} on line {line} as it is."
        )


def _common_type(guesses: list[ScalarGuess], types: list[pa.DataType], notify: Notify) -> pa.DataType:
    """A column's type, from its guess in each input and the `types` that all of them allow."""
    column, guesses = guesses[0].column, [guess for guess in guesses if guess.has_values]
    if not guesses or not types:
        if why := next(filter(None, (guess.why_text for guess in guesses)), None):
            notify(why)
        elif any(guess.readings for guess in guesses):
            notify(f"Column {column!r} is read as text, as the files have different kinds of values in it.")
        return pa.string()
    if not is_number(types[0]):
        return types[0]
    if not _are_numbers(guesses):
        if any(guess.surely_numbers for guess in guesses):
            notify(f"Column {column!r} is read as text, to keep codes such as 12E3 as they are.")
        return pa.string()
    if any(guess.has_twins for guess in guesses):
        notify(
            f"Column {column!r} is read as text, to keep values such as 1.1 and 1.10 apart. "
            "If they are the same number, pass --as-numbers."
        )
        return pa.string()
    if all(guess.may_be_day_numbers for guess in guesses):
        notify(
            f"Column {column!r} is read as numbers. If they are a spreadsheet's dates, "
            "format them as dates there and save the file again."
        )
    return types[0]


def _are_numbers(guesses: list[ScalarGuess]) -> bool:
    has_fractions = any(guess.has_fractions for guess in guesses)
    may_be_codes = not has_fractions and any(guess.has_bare_exponents for guess in guesses)
    return not may_be_codes and any(guess.surely_numbers for guess in guesses)


def _has_twins(distinct: pa.Array, values: pa.Array) -> bool:
    fractions = values.filter(pc.match_substring_regex(distinct, r"^\d+\.\d*[1-9]0*$"))
    return len(fractions.unique()) < len(fractions)


def _keeps_meaning(texts: pa.Array, reading: Reading) -> bool:
    type_, style = reading
    if pa.types.is_boolean(type_):
        return all_match(texts, "(?i:true|false)")
    if pa.types.is_integer(type_) and any_match(texts, numbers.decimal_mark(style)):
        return False
    if is_number(type_):
        return numbers.loss_in(texts, type_, style) is None
    if is_datetime(type_) and any_match(texts, _CALENDAR_VERSION):
        return False
    if pa.types.is_date(type_):
        return not any_match(texts, ":")
    if pa.types.is_time(type_):
        return all_match(texts, r"\d\d:\d\d:\d\d(\.\d+)?")  # 3:15 may be a duration or a score.
    return True


class CsvGuess:
    """The types that one column may still have, given all the delimited files so far.

    Invariant: files with different delimiters come from different programs, so they share a type but no style.
    """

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
        if styles == [numbers.COMMA_FRACTION]:  # "1,2" may as well be a list.
            notify(f"Column {self._column!r} is read as text. If it holds numbers, pass --decimal-comma.")
            return pa.string()
        type_ = _common_type([guess for *_, guess in self._files], self._types, notify)
        for path, delimiter, guess in self._files:
            try:
                guess.adopt(type_, self._shared.get(delimiter, []), notify)
            except AmbiguityError as error:
                if len(self._files) > 1:
                    error.add_note(f"The file is {path}.")
                raise
        return type_

    def _narrow(self) -> None:
        """Drop the types and styles that the latest file has ruled out."""
        for _, delimiter, guess in self._files[-1:]:
            if guess.has_values:
                shared = [one for one in self._shared.get(delimiter, guess.readings) if one in guess.readings]
                self._shared[delimiter] = shared
                self._types = [type_ for type_ in self._types if any(one.type == type_ for one in shared)]


class JsonGuess:
    """What has been seen at one path of the records. Values of mixed kinds make it text."""

    def __init__(self, path: str, parser: ScalarParser) -> None:
        self.fields: dict[str, JsonGuess] = {}
        self._path, self._parser = path, parser
        self._kinds: set[type] = set()
        self._numbers = ScalarGuess(path, _NUMBERS, parser)
        self._strings = ScalarGuess(path, _TIMES, parser)
        self._members: JsonGuess | None = None
        self._names: dict[str, str] = {}  # the field of each key
        self._by_case: dict[str, str] = {}

    def observe(self, values: Values) -> None:
        self._kinds |= {int if kind is Number else kind for kind in kinds_of(values)}
        if self._kinds == {int} and self._numbers.readings:
            self._numbers.observe(as_texts(values), values.lines, surely_numbers=True)
        elif self._kinds == {str} and self._strings.readings:
            self._strings.observe(as_texts(values), values.lines)
        elif self._kinds == {list}:
            self._members = self._members or JsonGuess(f"{self._path}[]", self._parser)
            self._members.observe(flatten(*present(values)))
        elif self._kinds == {dict}:
            self._observe_objects(present(values))

    def _observe_objects(self, objects: Values) -> None:
        keys = keys_of(objects)
        count = len(self.fields.keys() | keys)
        if self._path and count > _MAX_STRUCT_FIELDS:  # The keys are data, not names.
            self._kinds.add(str)
            self.fields.clear()
            return
        if count > MAX_COLUMNS:
            raise bad_record(
                objects.lines[0],
                f"and those after it have more than the limit of {MAX_COLUMNS:,} different keys. "
                "Move keys that vary into a nested object.",
            )
        for key in keys:
            if key not in self._names:
                self._names[key] = self._field_for(key, objects)
            members = Values([item.get(key) for item in objects.items], objects.lines)
            self.fields[self._names[key]].observe(members)

    def _field_for(self, key: str, objects: Values) -> str:
        """Keys that differ only in case are one field, unless an object has both."""
        first = self._by_case.setdefault(key.casefold(), key)
        if first != key and not any(key in item and first in item for item in objects.items):
            return first
        self.fields[key] = JsonGuess(join_path(self._path, key or '""'), self._parser)
        return key

    def settle(self, notify: Notify) -> pa.DataType:
        if self._kinds == {bool}:
            return pa.bool_()
        if self._kinds == {int}:
            return self._numbers.settle(notify)
        if self._kinds == {str}:
            return self._strings.settle(notify)
        if self._kinds == {list} and self._members:
            return pa.list_(self._members.settle(notify))
        if self._kinds == {dict} and self.fields:
            return pa.struct([(key, guess.settle(notify)) for key, guess in self.fields.items()])
        return pa.string()
