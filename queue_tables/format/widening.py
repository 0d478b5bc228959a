"""Which types can take all the values of which others."""

import pyarrow as pa

from queue_tables.format.types import MAX_DECIMAL_PRECISION

_INTEGER_DIGITS = {8: 3, 16: 5, 32: 10, 64: 19}
_is = pa.types


def is_widening(old: pa.DataType, new: pa.DataType) -> bool:
    """Whether a column may go from one type to the other. It may even where that `may_round`."""
    if _is.is_integer(old) and _is.is_integer(new):
        return bool(old.bit_width <= new.bit_width)
    if _is_exact(old) and _is.is_decimal(new):
        return all(had <= has for had, has in zip(_digits(old), _digits(new), strict=True))
    if _is_binary_number(old) and _is.is_floating(new):
        return bool(old == new or old.bit_width < new.bit_width or new == pa.float64())
    if _is.is_timestamp(old) and _is.is_timestamp(new):
        return bool(old.tz == new.tz and (old.unit == new.unit or (old.unit, new.unit) == ("ms", "us")))
    return bool(old == new)


def may_round(old: pa.DataType, new: pa.DataType) -> bool:
    """Whether this is the one widening that keeps only some values exact."""
    return bool(old == pa.int64() and new == pa.float64())


def common_type(stored: pa.DataType, given: pa.DataType) -> pa.DataType | None:
    """A type for the values of both, if there is one. A decimal stops at 38 digits, so it may be no widening."""
    if stored == given:
        return stored
    pair = stored, given
    if all(map(_is.is_integer, pair)) or all(map(_is.is_floating, pair)):
        return max(pair, key=lambda kind: kind.bit_width)
    if all(map(_is_binary_number, pair)):
        return pa.float64()
    if all(map(_is_exact, pair)):
        whole, scale = map(max, zip(*map(_digits, pair), strict=True))
        return pa.decimal128(min(whole + scale, MAX_DECIMAL_PRECISION), scale)
    if all(map(_is.is_timestamp, pair)) and stored.tz == given.tz:
        return pa.timestamp("us", stored.tz)
    if all(map(_is.is_list, pair)) and common_type(stored.value_type, given.value_type) == stored.value_type:
        return stored
    return None


def roomier_type(number: pa.DataType) -> pa.DataType | None:
    """The type to suggest for a column that a sum or product has outgrown, if any has a wider range."""
    if _is.is_integer(number) and number != pa.int64():
        return pa.int64()
    widest = pa.decimal128(MAX_DECIMAL_PRECISION, _digits(number)[1]) if _is_exact(number) else pa.float64()
    return None if number == widest else widest


def _is_exact(kind: pa.DataType) -> bool:
    return bool(_is.is_integer(kind) or _is.is_decimal(kind))


def _is_binary_number(kind: pa.DataType) -> bool:
    return bool(_is.is_integer(kind) or _is.is_floating(kind))


def _digits(kind: pa.DataType) -> tuple[int, int]:
    """How many digits an integer or a decimal has before and after the point."""
    if _is.is_integer(kind):
        return _INTEGER_DIGITS[kind.bit_width], 0
    return kind.precision - kind.scale, kind.scale
