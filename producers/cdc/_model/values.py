"""Readers for the values that several sources spell alike. None of them rounds."""

import base64
import json
import re
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

import msgspec
import pyarrow as pa

from producers.cdc._model.row_schemas import MAX_DIGITS, ExplainedError, SourceColumn

LOCAL_TIME, INSTANT = pa.timestamp("us"), pa.timestamp("us", "UTC")

_ALWAYS_EXACT_CHARACTERS = 15
_DOUBLE_DIGITS = 17
_MAX_TEXT_DIGITS = 131_072  # on either side of the point, which is the most that a database has
_INFINITE_DAYS, _INFINITE_TICKS = 2_146_000_000, 9 * 10**18
_ENDS = {"infinity": "9999-12-31T23:59:59.999999Z", "-infinity": "0001-01-01T00:00:00Z"}
_BELOW_MICROSECONDS = re.compile(r"\.\d{6}0*[1-9]")
_ZERO_DATE = re.compile(r"0000-|\d{4}-00|\d{4}-\d\d-00")


def exact_number(text: str) -> float | Decimal:
    """A JSON number with a fraction: a float, unless that would lose some of its digits."""
    number = float(text)
    if len(text) <= _ALWAYS_EXACT_CHARACTERS and "e" not in text and "E" not in text:
        return number
    exact = Decimal(text)
    digits = len(bytes(exact.as_tuple().digits).rstrip(b"\0")) or 1
    if exact == Decimal(repr(number)):
        return number
    return number if digits <= _DOUBLE_DIGITS and exact == Decimal(f"{number:.{digits - 1}e}") else exact


parse_json: Callable[[str], Any] = msgspec.json.Decoder(float_hook=exact_number).decode


def json_text(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{json_text(key)}:{json_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(json_text, value)) + "]"
    return str(value) if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json_text(value)


def to_decimal(value: Any) -> Decimal:
    if isinstance(value, bool):
        raise TypeError
    return Decimal(repr(value) if isinstance(value, float) else value)


def decimal_column(precision: int, scale: int, parse: Callable[[Any], Decimal] = to_decimal) -> SourceColumn:
    """Text, where a table's decimals are too short."""
    precision, scale = max(precision, scale) - min(scale, 0), max(scale, 0)
    if precision > MAX_DIGITS:
        return SourceColumn(pa.string(), lambda value: decimal_text(parse(value)))
    return SourceColumn(pa.decimal128(precision, scale), parse)


def decimal_text(number: Decimal) -> str:
    if abs(number.adjusted()) > _MAX_TEXT_DIGITS:
        raise ExplainedError("It has too many digits.")
    return format(number, "f")


def from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def parse_date(text: str) -> date | None:
    """MySQL's zero dates are null."""
    return None if _ZERO_DATE.match(text) else date.fromisoformat(text)


def parse_local_time(text: str) -> datetime | None:
    time = _parse_time(text)
    if time is not None and time.tzinfo is not None:
        raise ExplainedError("The time has a zone, and the column has none.")
    return time


def instant_or_end(text: str) -> datetime | None:
    time = _parse_time(_ENDS.get(text, text))
    if time is not None and time.tzinfo is None:
        raise ExplainedError("The time names no zone. Declare the column as TIMESTAMP(6), which has none.")
    return time and time.astimezone(UTC)


def _parse_time(text: str) -> datetime | None:
    if len(text) > len("2000-01-01 00:00:00.000000") and _BELOW_MICROSECONDS.search(text):
        raise ExplainedError("Tables keep microseconds at most.")
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        if _ZERO_DATE.match(text):
            return None
        raise


def clock_text(count: int | timedelta, digits: int = 6) -> str:
    """A time of day or a span, given in units of 10**-digits seconds. A table's own times hold neither."""
    ticks = count // timedelta(microseconds=1) if isinstance(count, timedelta) else count
    seconds, fraction = divmod(abs(ticks), 10**digits)
    text = f"{'-' * (ticks < 0)}{seconds // 3600:02d}:{seconds // 60 % 60:02d}:{seconds % 60:02d}"
    return f"{text}.{fraction:0{digits}d}".rstrip("0") if fraction else text


def days_or_end(days: Any) -> Any:
    """Debezium's date. It sends PostgreSQL's infinity as a day beyond any real one."""
    return days if abs(days) < _INFINITE_DAYS else date.max if days > 0 else date.min


def ticks_or_end(unit: str, ticks: Any) -> Any:
    """Debezium's timestamp, in `ms` or `us`. It sends PostgreSQL's infinity as a number just below 2**63."""
    if abs(ticks) < _INFINITE_TICKS:
        return ticks
    latest = datetime.max.replace(microsecond=999_000) if unit == "ms" else datetime.max
    return datetime.min if ticks < 0 else latest


def scaled_decimal(scale: int, value: Any) -> Decimal:
    """Kafka Connect's decimal: the unscaled value in two's complement, in base64, or else a plain number."""
    if not isinstance(value, str):
        return to_decimal(value)
    return Decimal(f"{int.from_bytes(from_base64(value), signed=True)}E{-scale}")
