"""What a filter can yield for the rows of a file, judged by the file's statistics alone.

Every condition says whether it can be true for some row and whether it can be false for some row;
a row for which it is null counts as neither. Both answers may err only towards yes, so whatever is not
understood exactly can be both. Any float column may hold a NaN that its bounds do not show.
"""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import pyarrow as pa

from queue_tables.format.expression_tree import FunctionCall, Literal, Node, Reference
from queue_tables.format.raw_values import UNITS_PER_SECOND

_MAX_DEPTH = 64
# Arrow compares an integer with a float as floats, which is exact up to here even at 32 bits.
_EXACT_IN_ANY_FLOAT = 2**24
# A column's value is below, equal to or above a constant, or is a NaN ("?"). Each comparison is true for some.
_TRUE_WHEN = {
    "equal": "=",
    "not_equal": "<>?",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}
_MIRRORED = str.maketrans("<>", "><")


class ValueRange(NamedTuple):
    """The values that a file's column may hold. The bounds are raw values, or None if they are unknown."""

    low: Any = None
    high: Any = None
    has_values: bool = True
    has_nulls: bool = True


class Outcomes(NamedTuple):
    """Whether a condition can be true for some row of a file, and whether it can be false."""

    true: bool
    false: bool


Ranges = Mapping[str, ValueRange]


class Condition:
    """A boolean expression. An instance of this base class stands for one that is not understood."""

    def outcomes(self, ranges: Ranges) -> Outcomes:
        return Outcomes(True, True)

    def required_values(self, column: str) -> frozenset[Any] | None:
        """The raw values of which the column must hold one for this to be true, or None for any."""
        return None


def condition_of(node: Node, schema: pa.Schema, depth: int = 0) -> Condition:
    """The condition for a boolean expression that is valid for `schema`."""
    if depth > _MAX_DEPTH:
        return Condition()
    match node:
        case Reference((column,)):
            return _Compare(column, "=", True, is_float=False)
        case Literal(value) if pa.types.is_boolean(value.type):
            return _Constant(value.as_py())
        case FunctionCall("and_kleene" | "and" | "or_kleene" | "or" as function, arguments):
            parts = [condition_of(argument, schema, depth + 1) for argument in arguments]
            return _All(parts) if function.startswith("and") else _Any(parts)
        case FunctionCall("invert", [argument]):
            return _Not(condition_of(argument, schema, depth + 1))
        case FunctionCall(function, [Reference((column,)), Literal(value)]) if function in _TRUE_WHEN:
            return _comparison(schema.field(column), _TRUE_WHEN[function], value)
        case FunctionCall(function, [Literal(value), Reference((column,))]) if function in _TRUE_WHEN:
            return _comparison(schema.field(column), _TRUE_WHEN[function].translate(_MIRRORED), value)
        case FunctionCall(function, [Reference((column,))], options):
            return _test(schema.field(column), function, options)
    return Condition()


@dataclass(eq=False, repr=False)
class _Constant(Condition):
    """True, false or null for every row."""

    value: bool | None

    def outcomes(self, ranges: Ranges) -> Outcomes:
        return Outcomes(self.value is True, self.value is False)


@dataclass(eq=False, repr=False)
class _Not(Condition):
    """A negation."""

    part: Condition

    def outcomes(self, ranges: Ranges) -> Outcomes:
        true, false = self.part.outcomes(ranges)
        return Outcomes(false, true)


@dataclass(eq=False, repr=False)
class _All(Condition):
    """Conditions joined by AND."""

    parts: list[Condition]

    def outcomes(self, ranges: Ranges) -> Outcomes:
        trues, falses = zip(*(part.outcomes(ranges) for part in self.parts), strict=True)
        return Outcomes(all(trues), any(falses))

    def required_values(self, column: str) -> frozenset[Any] | None:
        known = [values for part in self.parts if (values := part.required_values(column)) is not None]
        return frozenset.intersection(*known) if known else None


@dataclass(eq=False, repr=False)
class _Any(Condition):
    """Conditions joined by OR."""

    parts: list[Condition]

    def outcomes(self, ranges: Ranges) -> Outcomes:
        trues, falses = zip(*(part.outcomes(ranges) for part in self.parts), strict=True)
        return Outcomes(any(trues), all(falses))

    def required_values(self, column: str) -> frozenset[Any] | None:
        known = [values for part in self.parts if (values := part.required_values(column)) is not None]
        return frozenset.union(*known) if len(known) == len(self.parts) else None


@dataclass(eq=False, repr=False)
class _IsNull(Condition):
    """A test of a column for null."""

    column: str
    or_nan: bool = False

    def outcomes(self, ranges: Ranges) -> Outcomes:
        found = ranges[self.column]
        return Outcomes(found.has_nulls or self.or_nan, found.has_values)


@dataclass(eq=False, repr=False)
class _Compare(Condition):
    """A comparison of a column with a raw value."""

    column: str
    true_when: str
    value: Any
    is_float: bool

    def outcomes(self, ranges: Ranges) -> Outcomes:
        low, high, has_values, _ = ranges[self.column]
        if not has_values or low is None:
            return Outcomes(has_values, has_values)
        value = self.value
        possible = {"<": low < value, "=": low <= value <= high, ">": high > value, "?": self.is_float}
        results = [order in self.true_when for order, is_possible in possible.items() if is_possible]
        return Outcomes(True in results, False in results)

    def required_values(self, column: str) -> frozenset[Any] | None:
        return frozenset([self.value]) if (column, self.true_when) == (self.column, "=") else None


@dataclass(eq=False, repr=False)
class _IsIn(Condition):
    """A test of a column against a list of raw values."""

    column: str
    sorted_values: list[Any]
    lists_null: bool
    is_float: bool

    def outcomes(self, ranges: Ranges) -> Outcomes:
        low, high, has_values, has_nulls = ranges[self.column]
        some_listed, all_listed = has_values, False
        if low is not None:
            index = bisect_left(self.sorted_values, low)
            some_listed = index < len(self.sorted_values) and self.sorted_values[index] <= high
            all_listed = some_listed and low == high and not self.is_float
        # Unlike a comparison, `is_in` gives true or false for a null.
        return Outcomes(some_listed or (has_nulls and self.lists_null), has_nulls or not all_listed)

    def required_values(self, column: str) -> frozenset[Any] | None:
        return frozenset(self.sorted_values) if column == self.column and not self.lists_null else None


def _comparison(column: pa.Field, true_when: str, literal: pa.Scalar) -> Condition:
    if not literal.is_valid:
        return _Constant(None)
    value = _comparable(literal, column.type)
    if value is None:
        return Condition()
    return _Compare(column.name, true_when, value, pa.types.is_floating(column.type))


def _test(column: pa.Field, function: str, options: pa.StructScalar | None) -> Condition:
    is_float = pa.types.is_floating(column.type)
    if function == "is_valid":
        return _Not(_IsNull(column.name))
    if function == "is_null":
        return _IsNull(column.name, is_float and options is not None and options["nan_is_null"].as_py())
    if function != "is_in" or options is None:
        return Condition()
    listed = options["value_set"].values
    if column.type == pa.float32() and listed.type != column.type:
        # Arrow may round the listed values to the column's type.
        return Condition()
    values = [_comparable(literal, column.type) for literal in listed if literal.is_valid]
    if any(value is None for value in values):
        return Condition()
    return _IsIn(column.name, sorted(values), len(values) < len(listed), is_float)


def _comparable(literal: pa.Scalar, column: pa.DataType) -> Any:
    """What to compare the column's raw values with, or None if Arrow might compare them otherwise."""
    given, types = literal.type, pa.types
    if column in (pa.string(), pa.binary()):
        is_text = given in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())
        return literal.as_buffer().to_pybytes() if is_text else None
    if types.is_decimal(column) and (types.is_decimal(given) or types.is_integer(given)):
        return _whole_if_possible(Fraction(literal.as_py()) * 10**column.scale)
    if (types.is_timestamp(column) and types.is_timestamp(given)) or (
        types.is_time(column) and types.is_time(given)
    ):
        seconds = Fraction(literal.value, UNITS_PER_SECOND[given.unit])
        return _whole_if_possible(seconds * UNITS_PER_SECOND[column.unit])
    if column == given == pa.date32():
        return literal.value
    if column == given == pa.bool_():
        return literal.as_py()
    return _comparable_number(literal, column) if _is_number(column) and _is_number(given) else None


def _comparable_number(literal: pa.Scalar, column: pa.DataType) -> Any:
    value = literal.as_py()
    if pa.types.is_floating(column) == pa.types.is_floating(literal.type):
        return value if value == value else None
    return _whole_if_possible(Fraction(value)) if abs(value) < _EXACT_IN_ANY_FLOAT else None


def _is_number(arrow: pa.DataType) -> bool:
    return bool(pa.types.is_integer(arrow) or arrow in (pa.float32(), pa.float64()))


def _whole_if_possible(number: Fraction) -> Fraction | int:
    return number.numerator if number.denominator == 1 else number
