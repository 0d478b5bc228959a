"""Parse columns of text as dates, times of day and timestamps.

Invariant: no zone is assumed or dropped, and no fraction of a second is rounded away.
"""

from contextlib import suppress
from datetime import date
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from producers.parsing.errors import ParseError
from producers.parsing.numbers import any_match, cast_or_refuse
from producers.parsing.options import ReadOptions

_MONTHS = (
    "jan(?:uary)? feb(?:ruary)? mar(?:ch)? apr(?:il)? may june? july? aug(?:ust)? sep(?:t|tember)? "
    "oct(?:ober)? nov(?:ember)? dec(?:ember)?"
)
_CLOCK = (
    r"^(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d)(?:[.,](?P<fraction>\d+))?)?"
    r"[ \x{202f}]?(?P<half>[ap]m)?$"
)
_DATETIME = (
    r"^(?P<year>\d{4})[/.-](?P<month>\d\d?)[/.-](?P<day>\d\d?)"
    r"(?:(?:t|,? +)(?P<clock>\d[\d:.,]+(?:[ \x{202f}]?[ap]m)?)"
    r" ?(?P<zone>z|utc|gmt|[+-](?:[01]\d|2[0-3])(?::?[0-5]\d)?)?)?$"
)
_NOT_A_DATE = "is not a date such as 2025-03-31, 31/03/2025 or 31 Mar 2025, with or without a time"
_ORDER_HINT = "see --date-order if day and month are swapped"
_DATE_HINT = "a two-digit year needs --date-order; a spreadsheet's day number must be saved as a date"


def parse_times(texts: pa.Array, type_: pa.DataType) -> pa.Array:
    return _to_unit(_microseconds(pc.ascii_lower(texts)).cast(pa.time64("us")), type_)


def parse_datetimes(texts: pa.Array, type_: pa.DataType, order: str, options: ReadOptions) -> pa.Array:
    """Parse dates or timestamps. `order` says which of day and month leads when the year comes last."""
    if pc.any(pc.starts_with(texts, "0000")).as_py():
        raise ParseError(f"is before {date.min}")
    # Arrow takes strict ISO 8601 by itself, but a failing cast is slow, so one value goes first.
    with suppress(pa.ArrowInvalid):
        texts[:1].cast(type_)
        return texts.cast(type_)
    parts = pc.extract_regex(_year_first(pc.ascii_lower(texts), order, options), _DATETIME)
    if parts.null_count:
        raise ParseError(_NOT_A_DATE, _DATE_HINT)
    days = _days(parts)
    clock = _microseconds(_or_else(parts.field("clock"), "0:00"))
    zones = parts.field("zone")
    if getattr(type_, "tz", None) is None and any_match(zones, "."):
        raise ParseError(f"has a time zone, but a {type_} column keeps none")
    if pa.types.is_date(type_):
        if pc.max(clock).as_py():
            raise ParseError("has a time of day, but the column keeps only dates")
        return days.cast(type_)
    local = pc.add(days.cast(pa.timestamp("us")), clock.cast(pa.duration("us")))
    return _to_unit(local if type_.tz is None else _to_utc(local, zones, options.timezone), type_)


def _year_first(texts: pa.Array, order: str, options: ReadOptions) -> pa.Array:
    if any_match(texts, "[a-y]{3}"):
        for number, month in enumerate(_MONTHS.split(), start=1):
            texts = pc.replace_substring_regex(texts, rf"\b{month}\b\.?", f"<{number}>")
    if options.date_order:
        leading = r"^(\d\d?[/. -](?:\d\d?|<\d+>)[/. -])"
        texts = pc.replace_substring_regex(texts, leading + r"(69|[7-9]\d)\b", r"\119\2")
        texts = pc.replace_substring_regex(texts, leading + r"(\d\d)\b", r"\120\2")
    rewrites = {
        r"^(\d\d?)(?:st|nd|rd|th|\.)?[ /-]<(\d+)>,?[ /-](\d{4})": r"\3-\2-\1",
        r"^<(\d+)> (\d\d?)(?:st|nd|rd|th)?,? (\d{4})": r"\3-\1-\2",
        r"^(\d\d?)[/.-](\d\d?)[/.-](\d{4})": r"\3-\2-\1" if order == "dmy" else r"\3-\1-\2",
    }
    for pattern, replacement in rewrites.items():
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def _days(parts: pa.Array) -> pa.Array:
    month, day = (pc.ascii_lpad(parts.field(name), 2, "0") for name in ("month", "day"))
    iso = pc.binary_join_element_wise(parts.field("year"), month, day, "-")
    if pc.any(pc.starts_with(iso, "0000")).as_py():
        raise ParseError(f"is before {date.min}")
    return cast_or_refuse(iso, pa.date32(), "is not on the calendar", _ORDER_HINT)


def _microseconds(clocks: pa.Array) -> pa.Array:
    problem = "has no valid time of day, such as 14:30, 14:30:05.250 or 2:30 PM"
    parts = pc.extract_regex(clocks, _CLOCK)
    if parts.null_count:
        raise ParseError(problem)
    hour, minute, second = (_integers(parts.field(name)) for name in ("hour", "minute", "second"))
    halved = pc.not_equal(parts.field("half"), "")
    if pc.any(pc.greater(hour, pc.if_else(halved, 12, 23))).as_py():
        raise ParseError(problem)
    hour = pc.if_else(pc.and_(halved, pc.equal(hour, 12)), 0, hour)
    hour = pc.if_else(pc.equal(parts.field("half"), "pm"), pc.add(hour, 12), hour)
    fraction = pc.ascii_rpad(pc.ascii_rtrim(parts.field("fraction"), "0"), 6, "0")
    if any_match(fraction, r"\d{7}"):
        raise ParseError("is finer than a microsecond")
    seconds = (hour.to_numpy() * 60 + minute.to_numpy()) * 60 + second.to_numpy()
    return pa.array(seconds * 1_000_000 + _integers(fraction).to_numpy())


def _to_utc(local: pa.Array, zones: pa.Array, timezone: str | None) -> pa.Array:
    utc = pa.timestamp("us", "UTC")
    digits = pc.ascii_rpad(pc.replace_substring_regex(zones, r"\D", ""), 4, "0")
    hours, minutes = divmod(_integers(digits).to_numpy(), 100)
    offsets = pa.array((hours * 60 + minutes) * 60_000_000, pa.duration("us"))
    stated = pc.if_else(pc.starts_with(zones, "-"), pc.add(local, offsets), pc.subtract(local, offsets))
    zoneless = pc.equal(zones, "")
    if not pc.any(zoneless).as_py():
        return stated.cast(utc)
    if timezone is None:
        raise ParseError("has no time zone, but the column needs one", "name it with --timezone, such as UTC")
    assumed = zone_offsets(pc.if_else(zoneless, local, None), timezone)
    return pc.coalesce(pc.subtract(local, assumed), stated).cast(utc)


def zone_offsets(local: pa.Array, timezone: str) -> pa.Array:
    """How far each of these times, read on a clock in that zone, is ahead of UTC."""
    seconds = pc.floor_temporal(local, unit="second").cast(pa.timestamp("s")).dictionary_encode()
    # Arrow's `assume_timezone` forgets daylight saving after a zone's last listed change, in 2037 at best.
    zone, offsets = ZoneInfo(timezone), []
    for moment in seconds.dictionary.to_pylist():
        offsets.append(zone.utcoffset(moment))
        if offsets[-1] != zone.utcoffset(moment.replace(fold=1)):
            raise ParseError(
                f"is skipped or repeated when clocks change in {zone}, and so needs an offset such as +01:00"
            )
    return pa.array(offsets, pa.duration("us")).take(seconds.indices)


def _or_else(texts: pa.Array, default: str) -> pa.Array:
    return pc.if_else(pc.equal(texts, ""), default, texts)


def _integers(digits: pa.Array) -> pa.Array:
    return _or_else(digits, "0").cast(pa.int64())


def _to_unit(values: pa.Array, type_: pa.DataType) -> pa.Array:
    return cast_or_refuse(values, type_, f"is finer than {type_} can hold")
