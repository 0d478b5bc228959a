"""Choose a column's type by looking at all of its values.

Invariant: a column gets a type only if the parser that will read it took every value, and lost nothing that
tells values apart (leading zeros, a plus sign, digits, the lack of a zone). Every other column is text.
"""

import re
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from producers.files import _numbers
from producers.files._csv_rows import Lines
from producers.files._faults import MisfitError, Notify, bad_record, shown
from producers.files._json_columns import as_texts, flatten, keys_of, kinds_of, present
from producers.files._json_rows import Number, Values
from producers.files._names import join_path
from producers.files._numbers import all_match, any_match
from producers.files._options import MAX_COLUMNS
from producers.files._plain import plain_values
from producers.files._scalars import (
    ScalarParser,
    ambiguity,
    first_difference,
    first_misfit,
    is_number,
    line_of,
)
from queue_tables.errors import InvalidRecordError

_MAX_STRUCT_FIELDS = 256
_NUMBERS = (pa.int64(), pa.float64())
_ZONELESS, _ZONED = pa.timestamp("us"), pa.timestamp("us", "UTC")
_TIMES = (pa.date32(), _ZONELESS, _ZONED, pa.time32("ms"))
CSV_TYPES = (pa.bool_(), *_NUMBERS, *_TIMES)
# Postcodes and phone numbers: 007, +4722, 555 123 456.
_CODE = r"^[\x{2212}-]?0\d|^\+\d+$|^[^.,]* [^.,]*$"
# Anything but Nan, 12E3 or 192.168.100.200, which are numbers only in the company of other numbers.
_SURELY_A_NUMBER = r"^[^\d]?\d*[.,]?\d+([eE][+-]\d+)?$|^[^.,]*[.,]\d+[eE]|\..*,|,.*\.|\d[^\w.,+-]\d"
# A spreadsheet counts days from 1900, so that 45720 is a date in 2025.
_DAY_NUMBER = r"[2-5]\d{4}(?:[.,]\d+)?"
_NAMES_A_DATE = re.compile(r"(?i:date|time|(?<![a-z])(?:day|at|on)$)")
_LIKE_A_VALUE = r"^[^\pL\d]{0,2}\d[\d.,:/TZ +-]*\pL?[^\pL\d]{0,2}$"


class _Reading(NamedTuple):
    type: pa.DataType
    style: str


class ScalarGuess:
    """The readings that all of a column's values allow so far, the preferred one first."""

    def __init__(self, column: str, types: tuple[pa.DataType, ...], parser: ScalarParser) -> None:
        self._column, self._parser = column, parser
        if parser.options.timezone:
            types = tuple(type_ for type_ in types if type_ != _ZONELESS)
        self._readings = [_Reading(type_, style) for type_ in types for style in parser.styles(type_)]
        self._seen = False
        self._surely_numbers = False
        self._may_be_day_numbers = bool(_NAMES_A_DATE.search(column))
        self._ambiguity: InvalidRecordError | None = None
        self._why_text: str | None = None

    @property
    def undecided(self) -> bool:
        return bool(self._readings)

    def is_confirmed_by(self, texts: pa.Array) -> bool:
        """A quick test that `observe` would learn nothing from these."""
        styles: dict[pa.DataType, list[str]] = {}
        for reading in self._readings:
            styles.setdefault(reading.type, []).append(reading.style)
        is_known = self._seen and (self._surely_numbers or not any(map(is_number, styles)))
        return is_known and all(plain_values(texts, *reading) is not None for reading in styles.items())

    def observe(self, texts: pa.Array, lines: Lines, surely_numbers: bool = False) -> None:
        distinct = texts.unique().drop_null()
        if not len(distinct) or not self._readings:
            return
        results, errors = {}, {}
        for reading in self._readings:
            try:
                self._read(distinct[:1], reading)  # Most readings fail at once, and cheaply.
                results[reading] = self._read(distinct, reading)
            except MisfitError as error:
                errors[reading] = error
        if not results:
            self._explain_text(distinct, errors, texts, lines)
        self._readings, self._seen = list(results), True
        self._surely_numbers = self._surely_numbers or surely_numbers or any_match(distinct, _SURELY_A_NUMBER)
        self._may_be_day_numbers = self._may_be_day_numbers and all_match(distinct, _DAY_NUMBER)
        by_type: dict[pa.DataType, pa.Array] = {}
        for reading, values in results.items():
            other = by_type.setdefault(reading.type, values)
            if not self._ambiguity and (index := first_difference(other, values)) is not None:
                value = distinct[index]
                self._ambiguity = ambiguity(
                    self._column, line_of(value, texts, lines), value.as_py(), reading.type
                )

    def settle(self, notify: Notify, delimiter: str = "") -> pa.DataType:
        if self._why_text:
            notify(self._why_text)
        if not self._seen or not self._readings:
            return pa.string()
        type_, style = self._readings[0]
        if is_number(type_) and not self._surely_numbers:
            return pa.string()
        if style == _numbers.COMMA_FRACTION and delimiter == ",":  # "1,2" may as well be a list.
            notify(f"Column {self._column!r} is read as text. If it holds numbers, pass --decimal-comma.")
            return pa.string()
        if self._ambiguity and any(reading.style != style for reading in self._readings):
            raise self._ambiguity
        if is_number(type_) and self._may_be_day_numbers:
            notify(
                f"Column {self._column!r} is read as numbers. If they are a spreadsheet's dates, "
                "format them as dates there and save the file again."
            )
        self._parser.settled[self._column] = [style]
        return type_

    def _read(self, texts: pa.Array, reading: _Reading) -> pa.Array:
        values = self._parser.parse_as(texts, reading.type, reading.style)
        if not _keeps_meaning(texts, reading):
            raise MisfitError("would be changed")
        return values

    def _explain_text(
        self, distinct: pa.Array, errors: dict[_Reading, MisfitError], texts: pa.Array, lines: Lines
    ) -> None:
        """Where a column looks typed, say which value makes it text."""
        if (
            not self._seen
            and pc.match_substring_regex(texts, _LIKE_A_VALUE).true_count * 2 < pc.count(texts).as_py()
        ):
            return
        index, _ = max(
            first_misfit(partial(self._read, reading=reading), distinct, error)
            for reading, error in errors.items()
        )
        value = distinct[index]
        self._why_text = (
            f"Column {self._column!r} is read as text, to keep {shown(value.as_py())} "
            f"on line {line_of(value, texts, lines)} as it is."
        )


def _keeps_meaning(texts: pa.Array, reading: _Reading) -> bool:
    type_, style = reading
    if pa.types.is_boolean(type_):
        return all_match(texts, "(?i:true|false)")
    if pa.types.is_integer(type_):
        return not any_match(texts, _CODE + ("|[.]" if style in (_numbers.PLAIN, _numbers.POINT) else "|,"))
    if pa.types.is_floating(type_):
        return not any_match(texts, _CODE) and _numbers.doubles_keep_digits(_numbers.to_plain(texts, style))
    if pa.types.is_date(type_):
        return not any_match(texts, ":")
    if pa.types.is_time(type_):
        return all_match(texts, r"\d\d:\d\d:\d\d(\.\d+)?")  # 3:15 may be a duration or a score.
    return True


class JsonGuess:
    """What has been seen at one path of the records. Values of mixed kinds make it text."""

    def __init__(self, path: str, parser: ScalarParser) -> None:
        self.fields: dict[str, JsonGuess] = {}
        self._path, self._parser = path, parser
        self._kinds: set[type] = set()
        self._numbers = ScalarGuess(path, _NUMBERS, parser)
        self._strings = ScalarGuess(path, _TIMES, parser)
        self._members: JsonGuess | None = None

    def observe(self, values: Values) -> None:
        self._kinds |= {int if kind is Number else kind for kind in kinds_of(values)}
        if self._kinds == {int} and self._numbers.undecided:
            self._numbers.observe(as_texts(values), values.lines, surely_numbers=True)
        elif self._kinds == {str} and self._strings.undecided:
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
            if key not in self.fields:
                self.fields[key] = JsonGuess(join_path(self._path, key or '""'), self._parser)
            self.fields[key].observe(Values([item.get(key) for item in objects.items], objects.lines))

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
