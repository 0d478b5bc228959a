"""Check one Python value against a type that is not nested.

What a converter returns is immutable and is what Arrow stores: dates and times as counts of their unit,
decimals as unscaled integers. So building an array from it cannot fail.
"""

import decimal
import math
import struct
from collections.abc import Callable
from datetime import date, datetime, time
from typing import Any

import numpy as np
import pyarrow as pa

from queue_tables.rows.instants import EPOCH_DATE, EPOCH_NAIVE, EPOCH_UTC, NS_PER_UNIT, range_ns, tick_ns
from queue_tables.rows.problems import InvalidValueError, OversizeError, does_not_fit, shown, wrong_type

# Takes a value that is not None. Returns what to store, and its bytes beyond the type's fixed size.
Converter = Callable[[Any], tuple[Any, int]]

# The smallest magnitude that rounds to infinity in a float32.
FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


def scalar_converter(target: pa.DataType, limit_bytes: int) -> Converter:
    if pa.types.is_boolean(target):
        return _boolean
    if pa.types.is_integer(target):
        return _integer(target)
    if pa.types.is_floating(target):
        return _floating(target)
    if pa.types.is_decimal(target):
        return _decimal(target)
    if pa.types.is_string(target):
        return _string(target, limit_bytes)
    if pa.types.is_binary(target):
        return _binary(limit_bytes)
    if pa.types.is_date(target):
        return _temporal(target, _date_ns)
    if pa.types.is_time(target):
        return _temporal(target, _time_ns)
    return _temporal(target, _naive_ns if target.tz is None else _zoned_ns)


def _boolean(value: Any) -> tuple[bool, int]:
    if not isinstance(value, bool | np.bool_):
        raise wrong_type(value, "True or False")
    return bool(value), 0


def _as_int(value: Any, wanted: str) -> int:
    if isinstance(value, int) and not isinstance(value, bool):
        return int.__int__(value)
    if isinstance(value, np.integer) and not isinstance(value, np.timedelta64):
        return int(value)
    raise wrong_type(value, wanted)


def _integer(target: pa.DataType) -> Converter:
    bound = 1 << (target.bit_width - 1)

    def convert(value: Any) -> tuple[int, int]:
        number = value if type(value) is int else _as_int(value, "an integer")
        if not -bound <= number < bound:
            raise does_not_fit(value, target)
        return number, 0

    return convert


def _floating(target: pa.DataType) -> Converter:
    narrow = target.bit_width == 32
    overflow = FLOAT32_OVERFLOW if narrow else math.inf

    def from_int(value: Any) -> float:
        whole = _as_int(value, "a float")
        try:
            number = float(whole)
            if narrow:
                (number,) = struct.unpack("<f", struct.pack("<f", number))
        except OverflowError:
            raise does_not_fit(value, target) from None
        if number != whole:
            raise does_not_fit(value, target)
        return number

    def convert(value: Any) -> tuple[float, int]:
        if isinstance(value, float):
            number = float.__float__(value)
        elif isinstance(value, np.floating):
            number = float(value)
            if number != value and not math.isnan(number):
                raise does_not_fit(value, target)
        else:
            number = from_int(value)
        if overflow <= abs(number) < math.inf:
            raise does_not_fit(value, target)
        return number, 0

    return convert


def _decimal(target: pa.DataType) -> Converter:
    scale, bound = target.scale, 10 ** (target.precision - target.scale)
    # A context of our own, so that the caller's precision and traps have no say.
    exact = decimal.Context(prec=target.precision, traps=[decimal.Inexact, decimal.InvalidOperation])
    step = decimal.Decimal((0, (1,), -scale))

    def convert(value: Any) -> tuple[int, int]:
        if not isinstance(value, decimal.Decimal):
            whole = _as_int(value, "a Decimal or an integer")
            if abs(whole) >= bound:
                raise does_not_fit(value, target)
            return whole * 10**scale, 0
        if not value.is_finite():
            raise does_not_fit(value, target)
        try:
            return int(exact.scaleb(exact.quantize(value, step), scale)), 0
        except decimal.DecimalException:
            raise does_not_fit(value, target) from None

    return convert


def _string(target: pa.DataType, limit_bytes: int) -> Converter:
    def convert(value: Any) -> tuple[str, int]:
        if type(value) is not str:
            if not isinstance(value, str):
                raise wrong_type(value, "a string")
            value = str.__str__(value)  # An enum's own __str__ may give its name.
        size = len(value)
        if size > limit_bytes:
            raise OversizeError(size, limit_bytes)
        try:
            return value, size if value.isascii() else len(value.encode())
        except UnicodeEncodeError:
            raise does_not_fit(value, target) from None

    return convert


def _binary(limit_bytes: int) -> Converter:
    def convert(value: Any) -> tuple[bytes, int]:
        if type(value) is bytes:
            return value, len(value)
        if not isinstance(value, bytes | bytearray | memoryview):
            raise wrong_type(value, "bytes")
        try:
            view = memoryview(value)
        except ValueError:
            raise wrong_type(value, "bytes that are still readable") from None
        with view:
            if view.nbytes > limit_bytes:
                raise OversizeError(view.nbytes, limit_bytes)
            return view.tobytes(), view.nbytes

    return convert


def _temporal(target: pa.DataType, to_ns: Callable[[Any], int]) -> Converter:
    tick, (first, last) = tick_ns(target), range_ns(target)

    def convert(value: Any) -> tuple[int, int]:
        ns = to_ns(value)
        if ns % tick or not first <= ns <= last:
            raise does_not_fit(value, target)
        return ns // tick, 0

    return convert


def _date_ns(value: Any) -> int:
    if isinstance(value, date) and not isinstance(value, datetime):
        return date.__sub__(value, EPOCH_DATE).days * NS_PER_UNIT["D"]
    if isinstance(value, np.datetime64) and np.datetime_data(value.dtype)[0] == "D":
        return _numpy_ns(value)
    raise wrong_type(value, "a date")


def _time_ns(value: Any) -> int:
    if not isinstance(value, time) or value.tzinfo is not None:
        raise wrong_type(value, "a time of day with no time zone")
    return (value.hour * 3600 + value.minute * 60 + value.second) * 10**9 + value.microsecond * 1000


def _naive_ns(value: Any) -> int:
    if isinstance(value, np.datetime64):
        return _numpy_ns(value)
    if _has_zone(value):
        raise InvalidValueError(
            f"has no time zone, but {shown(value)} has one. Remove it, or use a zoned column."
        )
    return _ns_since(value, EPOCH_NAIVE)


def _zoned_ns(value: Any) -> int:
    if not _has_zone(value):
        raise InvalidValueError(f"needs a time zone, but {shown(value)} has none. Give it one, such as UTC.")
    return _ns_since(value, EPOCH_UTC)


def _has_zone(value: Any) -> bool:
    # pandas has datetimes whose year is NaN (NaT) or past 9999; their inherited fields hold a stand-in.
    if not isinstance(value, datetime) or not 1 <= value.year <= 9999:
        raise wrong_type(value, "a datetime in the years 1 to 9999")
    return value.utcoffset() is not None


def _ns_since(value: datetime, epoch: datetime) -> int:
    elapsed = datetime.__sub__(value, epoch)
    nanosecond: int = getattr(value, "nanosecond", 0)
    return (elapsed.days * 86_400 + elapsed.seconds) * 10**9 + elapsed.microseconds * 1000 + nanosecond


def _numpy_ns(value: np.datetime64) -> int:
    unit, multiple = np.datetime_data(value.dtype)
    if np.isnat(value) or unit not in NS_PER_UNIT:
        raise wrong_type(value, "a time counted in a unit from days to nanoseconds")
    return int(value.astype(np.int64)) * multiple * NS_PER_UNIT[unit]
