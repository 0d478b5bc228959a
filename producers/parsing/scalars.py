"""Parse a column of text into one type, in the one style that its values allow.

Invariant: a style (day or month first, decimal point or comma) is ruled out only by a value that it cannot
read. While two remain they must agree, or reading stops and asks for the flag.
"""

import base64
import re
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from producers.parsing import numbers, times
from producers.parsing.errors import (
    AmbiguityError,
    BadValuesError,
    LineError,
    Lines,
    LossError,
    NotANumberError,
    Notify,
    ParseError,
    bad_value,
    shown,
)
from producers.parsing.options import DATE_ORDERS, ReadOptions
from producers.parsing.plain import plain_values
from queue_tables import InvalidRecordError, UnsupportedFeatureError

_Parse = Callable[[pa.Array], pa.Array]

_DEFAULTS = ReadOptions()
_HEXADECIMAL = re.compile(r"(?=.{20})(?:0x)?(?:[0-9a-f]++|[0-9A-F]++)")
_TRUE = ("true", "t", "yes", "y", "1")
_FALSE = ("false", "f", "no", "n", "0")


def is_number(type_: pa.DataType) -> bool:
    return bool(pa.types.is_integer(type_) or pa.types.is_floating(type_) or pa.types.is_decimal(type_))


def is_datetime(type_: pa.DataType) -> bool:
    return bool(pa.types.is_date(type_) or pa.types.is_timestamp(type_))


def is_text(type_: pa.DataType) -> bool:
    return bool(pa.types.is_string(type_) or pa.types.is_large_string(type_))


def _number_styles(delimiter: str | None, options: ReadOptions) -> list[str]:
    if delimiter is None:
        return [numbers.PLAIN]
    if options.decimal_comma is not None:
        return [numbers.COMMA if options.decimal_comma else numbers.POINT]
    # Semicolons are the mark of a locale that writes 1.234 for a thousand and more.
    return [numbers.POINT, numbers.COMMA if delimiter == ";" else numbers.COMMA_FRACTION]


def located(value: pa.Scalar, texts: pa.Array, lines: Lines) -> tuple[int, str]:
    """The first line that has the value, and its text."""
    return int(lines[pc.index(texts, value).as_py()]), value.as_py()


def first_difference(one: pa.Array, other: pa.Array) -> int | None:
    if one.equals(other):
        return None
    # Compared as text, so that NaN equals itself.
    index = pc.index(pc.equal(one.cast(pa.string()), other.cast(pa.string())), False).as_py()
    return None if index < 0 else int(index)


def ambiguity(column: str, line: int, value: str, type_: pa.DataType) -> AmbiguityError:
    if is_datetime(type_):
        doubt, flags = "the day or the month first", "--date-order dmy or --date-order mdy"
    else:
        doubt = "decimals or a thousands separator"
        flags = "--decimal-comma for 1.234,5 or --no-decimal-comma for 1,234.5"
    fault = f"has {shown(value)}, which could have {doubt}."
    return AmbiguityError(column, line, f"{fault} Pass {flags}.", fault)


def first_refused(parse: _Parse, values: pa.Array, error: ParseError) -> tuple[int, ParseError]:
    """Find by halving the first value that `parse` refuses, given its `error` for all of them."""
    good, bad = 0, len(values)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            parse(values[good:middle])
            good = middle
        except ParseError:
            bad = middle
    try:
        parse(values[good:bad])
    except ParseError as exact:
        error = exact
    return good, error


def _all_refused(parse: _Parse, texts: pa.Array, start: int = 0) -> dict[int, ParseError]:
    try:
        parse(texts)
    except ParseError as error:
        if len(texts) == 1:
            # A copy, as the frames of its traceback would be kept for each bad value.
            return {start: type(error)(error.problem, error.flag_hint)}
        step = 1 if len(texts) <= 8 else len(texts) // 4
        parts = (_all_refused(parse, texts[at : at + step], start + at) for at in range(0, len(texts), step))
        return {index: error for part in parts for index, error in part.items()}
    return {}


class ScalarParser:
    """A parser for the columns of one input, which remembers the styles that each has left.

    A number that loses something, such as 007, is announced. In a `guarded` column it is refused.
    """

    def __init__(
        self, options: ReadOptions = _DEFAULTS, notify: Notify | None = None, delimiter: str | None = None
    ) -> None:
        """`delimiter` is that of a CSV file. Without one, numbers are written as in JSON."""
        self.options = options
        self.settled: dict[str, list[str]] = {}
        self.guarded: frozenset[str] = frozenset()
        self._number_styles, self._notify = _number_styles(delimiter, options), notify

    @property
    def has_guessed_date_order(self) -> bool:
        return any([order] in self.settled.values() for order in DATE_ORDERS)

    def styles(self, type_: pa.DataType) -> list[str]:
        if is_datetime(type_):
            return [self.options.date_order] if self.options.date_order else list(DATE_ORDERS)
        return self._number_styles if is_number(type_) else [numbers.PLAIN]

    def parse(self, texts: pa.Array, type_: pa.DataType, column: str, lines: Lines) -> pa.Array:
        if is_text(type_):
            return texts.cast(type_)
        if texts.null_count == len(texts):
            return pa.nulls(len(texts), type_)
        encoded = texts.dictionary_encode()
        distinct = encoded.dictionary
        readers, readings, errors = self._readers(type_, column), {}, {}
        for style, read in readers.items():
            try:
                readings[style] = read(distinct)
            except ParseError as error:
                errors[style] = error
        if not readings:
            refusals = (first_refused(readers[style], distinct, error) for style, error in errors.items())
            # The fault is that of the style that got furthest.
            index, cause = max(refusals, key=lambda one: (one[0], one[1].problem))
            first = self._fault(column, *located(distinct[index], texts, lines), cause)
            raise BadValuesError(first, lines, partial(self._faults, encoded, type_, column, lines))
        self.settled[column] = list(readings)
        values, *others = readings.values()
        if others and (differing := first_difference(values, others[0])) is not None:
            raise ambiguity(column, *located(distinct[differing], texts, lines), type_)
        if self._notify and is_number(type_) and (loss := numbers.loss_in(distinct, type_, min(readings))):
            self._notify(f"Column {column!r} is {type_}, so {loss} are not kept.")
        return values.take(encoded.indices)

    def plain(self, texts: pa.Array, type_: pa.DataType, column: str) -> pa.Array | None:
        """What `parse` would give, if there is a quick way to it."""
        return plain_values(texts, type_, self.settled.get(column) or self.styles(type_))

    def parse_as(self, texts: pa.Array, type_: pa.DataType, style: str) -> pa.Array:
        """Parse texts that hold no nulls, or raise `ParseError`."""
        if pa.types.is_integer(type_):
            return numbers.parse_integers(texts, type_, style)
        if pa.types.is_floating(type_):
            return numbers.parse_floats(texts, type_, style)
        if pa.types.is_decimal(type_):
            return numbers.parse_decimals(texts, type_, style)
        if is_datetime(type_):
            return times.parse_datetimes(texts, type_, style, self.options)
        if pa.types.is_time(type_):
            return times.parse_times(texts, type_)
        if pa.types.is_boolean(type_):
            return _parse_booleans(texts)
        if pa.types.is_binary(type_) or pa.types.is_large_binary(type_):
            return _parse_base64(texts, type_)
        raise UnsupportedFeatureError(f"A column of type {type_} cannot be read from text. Use Parquet.")

    def _readers(self, type_: pa.DataType, column: str) -> dict[str, _Parse]:
        """A parser for each style that the column has left."""
        is_guarded = is_number(type_) and any(
            f"{column}.".startswith((f"{name}.", f"{name}[")) for name in self.guarded
        )

        def read(style: str, texts: pa.Array) -> pa.Array:
            values = self.parse_as(texts, type_, style)
            if is_guarded and (loss := numbers.loss_in(texts, type_, style)):
                raise LossError(
                    f"would be changed: earlier rows made the column {type_}, which does not keep {loss}"
                )
            return values

        return {style: partial(read, style) for style in self.settled.get(column) or self.styles(type_)}

    def _faults(
        self, encoded: pa.DictionaryArray, type_: pa.DataType, column: str, lines: Lines
    ) -> dict[int, InvalidRecordError]:
        """The fault of each row that the best style refuses. Raises AmbiguityError if no style is best."""
        distinct = encoded.dictionary
        parsers = self._readers(type_, column)
        best, *others = sorted(parsers, key=lambda style: len(_all_refused(parsers[style], distinct[:32])))
        causes, self.settled[column] = _all_refused(parsers[best], distinct), [best]
        for style in others:
            refused = list(causes)
            again = _all_refused(parsers[style], distinct.take(refused))
            still = {refused[at]: error for at, error in again.items()}
            try:
                if len(refused) < len(distinct):
                    parsers[style](distinct.take(np.delete(np.arange(len(distinct)), refused)))
            except ParseError:
                if contested := causes.keys() - still.keys():
                    row = pc.index(encoded.indices, min(contested)).as_py()
                    raise ambiguity(column, lines[row], encoded[row].as_py(), type_) from None
            else:
                self.settled[column] = [best, style] if len(still) == len(causes) else [style]
                causes = still
        faults: dict[int, InvalidRecordError] = {}
        for row in pc.indices_nonzero(pc.is_in(encoded.indices, pa.array(causes, pa.int32()))).to_pylist():
            index = encoded.indices[row].as_py()
            faults[row] = self._fault(column, lines[row], distinct[index].as_py(), causes[index])
        return faults

    def _fault(self, column: str, line: int, value: str, cause: ParseError) -> LineError:
        problem, remedy = str(cause), "Correct the value"
        if isinstance(cause, LossError):
            remedy = (
                "To keep them, create the table with a text column. To store the number, pass --as-numbers"
            )
        elif self._number_styles != [numbers.PLAIN] and not cause.flag_hint:  # a cell of a delimited file
            remedy += ", or name it with --null if it stands for none"
            if isinstance(cause, NotANumberError) and re.fullmatch(r"[+-]?[\d.,]+", value):
                problem += " in this column's style (see --decimal-comma)"
        return bad_value(column, line, value, f"{problem}. {remedy}.", f"{cause.problem}. Correct the value.")


def _parse_booleans(texts: pa.Array) -> pa.Array:
    positions = pc.index_in(pc.ascii_lower(texts), pa.array(_TRUE + _FALSE))
    if positions.null_count:
        raise ParseError("is not true or false")
    return pc.less(positions, len(_TRUE))


def _is_hexadecimal(text: str) -> bool:
    """Databases export bytes as hex. That is valid base64 too, but real base64 looks so only if it repeats."""
    return bool(_HEXADECIMAL.fullmatch(text)) and "AAAA" not in text and len(set(text)) > 4


def _parse_base64(texts: pa.Array, type_: pa.DataType) -> pa.Array:
    if any(map(_is_hexadecimal, values := texts.to_pylist())):
        raise ParseError("is hexadecimal, not base64")
    try:
        return pa.array([base64.b64decode(text, validate=True) for text in values], type_)
    except ValueError:
        raise ParseError("is not base64") from None
