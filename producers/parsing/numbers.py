"""Parse columns of text as numbers.

Invariant: an integer or a decimal is exact or refused; a float is the nearest one, and never overflows.
"""

import re
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from producers.parsing.errors import NotANumberError, ParseError

# The ways to write a number. Only under COMMA does 1.234 mean a thousand and more.
PLAIN, POINT, COMMA, COMMA_FRACTION = "plain", "point", "comma", "comma-fraction"

_SPACES = " \u00a0\u202f\u2009'\u2019"
_EXPONENT = r"(?:[eE][+-]?\d{1,4})?"
_WORDS = r"(?i:nan|inf|infinity)"
_GROUPED = {
    POINT: rf"[1-9]\d{{0,2}}(?:[,{_SPACES}]\d{{3}})+(?:\.\d+)?",
    COMMA: rf"[1-9]\d{{0,2}}(?:[.{_SPACES}]\d{{3}})+(?:,\d+)?",
    COMMA_FRACTION: rf"[1-9]\d{{0,2}}(?:(?:[.{_SPACES}]\d{{3}})+,\d+|(?:[{_SPACES}]\d{{3}})+)",
}
EXACT_FLOAT_DIGITS = 15
# Postcodes and phone numbers: 007, +4722, 555 123 456.
_CODE = r"^[\x{2212}-]?0\d|^\+\d+$|^[^.,]* [^.,]*$"


def all_match(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts, f"^(?:{pattern})$"), min_count=0).as_py())


def any_match(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())


def cast_or_refuse(values: pa.Array, type_: pa.DataType, problem: str = "", flag_hint: str = "") -> pa.Array:
    try:
        return values.cast(type_)
    except pa.ArrowInvalid:
        raise ParseError(problem or f"does not fit in {type_}", flag_hint) from None


def decimal_mark(style: str) -> str:
    """A pattern for what stands before the decimals in that style."""
    return r"\." if style in (PLAIN, POINT) else ","


def to_plain(texts: pa.Array, style: str) -> pa.Array:
    """Rewrite numbers in the given style with a decimal point, no grouping and no plus sign."""
    mark = decimal_mark(style)
    digits = rf"(?:\d+(?:{mark}\d*)?|{mark}\d+){_EXPONENT}|{_WORDS}"
    if not all_match(texts, f"-?(?:{digits})"):
        if not all_match(texts, f"[+\u2212-]?(?:{digits}|{_GROUPED.get(style, digits)})"):
            raise NotANumberError("is not a number")
        grouping = "." if mark == "," else ","
        texts = pc.replace_substring_regex(texts, rf"^\+|[{grouping}{_SPACES}]", "")
        texts = pc.replace_substring(texts, "\u2212", "-")
    return pc.replace_substring(texts, ",", ".") if mark == "," else texts


def parse_integers(texts: pa.Array, type_: pa.DataType, style: str) -> pa.Array:
    if not pc.all(pc.ascii_is_decimal(texts)).as_py():
        texts = pc.replace_substring_regex(to_plain(texts, style), r"\.0*$", "")
        # No exponents: 1.23457E+15 is what a spreadsheet leaves of a long id.
        if not all_match(texts, r"-?\d+"):
            raise ParseError("is not a whole number in plain digits")
    return cast_or_refuse(texts, type_)


def parse_floats(texts: pa.Array, type_: pa.DataType, style: str) -> pa.Array:
    texts = to_plain(texts, style)
    values = cast_or_refuse(texts, type_)
    if any_match(texts.filter(pc.is_inf(values)), r"\d"):
        raise ParseError(f"does not fit in {type_}")
    return values


def parse_decimals(texts: pa.Array, type_: pa.DataType, style: str) -> pa.Array:
    texts = to_plain(texts, style)
    whole, fraction = type_.precision - type_.scale, type_.scale
    fits = rf"-?0*\d{{0,{max(whole, 0)}}}(?:\.\d{{0,{max(fraction, 0)}}})?"
    if all_match(texts, fits):
        return cast_or_refuse(texts, type_)
    # Arrow's cast can wrap around on long digit strings and large exponents; Python's decimals cannot.
    try:
        return pa.array([_exact_decimal(text, type_) for text in texts.to_pylist()], type_)
    except pa.ArrowInvalid:
        raise ParseError(f"does not fit in {type_}") from None


def _exact_decimal(text: str, type_: pa.DataType) -> Decimal:
    value = Decimal(text)
    if value.is_finite() and (not value or value.adjusted() < type_.precision - type_.scale):
        rounded = Decimal(f"{value:.{max(type_.scale, 0)}f}")
        if rounded == value:
            return rounded
    raise ParseError(f"does not fit in {type_} without losing digits")


def loss_in(texts: pa.Array, type_: pa.DataType, style: str) -> str | None:
    """What storing these numbers in that type would lose, in words for a message."""
    if any_match(texts, _CODE):
        return "leading zeros, plus signs and spaces"
    if pa.types.is_float64(type_) and not doubles_keep_digits(to_plain(texts, style)):
        return "the last digits of long numbers"
    return None


def doubles_keep_digits(plain: pa.Array) -> bool:
    """Whether each of these plain numbers can be written again from the double nearest to it."""
    long = pc.greater(pc.binary_length(plain), EXACT_FLOAT_DIGITS)
    doubtful = plain.filter(pc.or_(long, pc.match_substring_regex(plain, r"[eE]-\d{3}")))
    whole = doubtful.filter(pc.match_substring_regex(doubtful, r"^-?\d+$"))
    if pc.any(pc.greater_equal(pc.abs(whole.cast(pa.float64())), float(2**53))).as_py():
        return False
    rewritten = doubtful.cast(pa.float64()).cast(pa.string())
    return all(map(_double_keeps_digits, doubtful.filter(pc.not_equal(doubtful, rewritten)).to_pylist()))


def _double_keeps_digits(text: str) -> bool:
    digits = len(re.sub(r"[eE].*|\D", "", text).lstrip("0"))
    written = Decimal(text)
    return written in (Decimal(repr(float(text))), Decimal(f"{float(text):.{max(digits - 1, 0)}e}"))
