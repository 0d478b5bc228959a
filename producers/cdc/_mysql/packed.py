"""MySQL's packed forms of decimals, dates and times, read into what PyMySQL gives for a query.

So a date that is in no calendar, such as 31 April or a zero date, stays text.
"""

from datetime import date, datetime, timedelta

_GROUP_DIGITS = 9
_GROUP_BYTES = (0, 1, 1, 2, 2, 3, 3, 4, 4, 4)  # by the number of digits
_EPOCH = datetime(1970, 1, 1)


def decimal_bytes(precision: int, scale: int) -> int:
    return sum(_GROUP_BYTES[count] for count in _groups(precision, scale))


def decimal_digits(precision: int, scale: int, data: bytes) -> str:
    """A negative number has every bit inverted."""
    is_negative = data[0] < 0x80
    data = bytes(byte ^ (0xFF * is_negative) for byte in (data[0] ^ 0x80, *data[1:]))
    whole, digits, at = precision - scale, "", 0
    for count in _groups(precision, scale):
        digits += f"{int.from_bytes(data[at : at + _GROUP_BYTES[count]]):0{count}d}"
        at += _GROUP_BYTES[count]
    return f"{'-' * is_negative}{int(digits[:whole] or 0)}.{digits[whole:]}".rstrip(".")


def read_date(data: bytes) -> date | str:
    packed = int.from_bytes(data, "little")
    year, month, day = packed >> 9, packed >> 5 & 15, packed & 31
    try:
        return date(year, month, day)
    except ValueError:
        return f"{year:04d}-{month:02d}-{day:02d}"


def read_datetime(data: bytes) -> datetime | str:
    *day, hour, minute, second = calendar_fields(int.from_bytes(data[:5]) - (1 << 39))
    try:
        return datetime(day[0], day[1], day[2], hour, minute, second, _microseconds(data[5:]))
    except ValueError:
        return f"{day[0]:04d}-{day[1]:02d}-{day[2]:02d} {hour:02d}:{minute:02d}:{second:02d}"


def read_timestamp(data: bytes) -> datetime:
    return _EPOCH + timedelta(0, int.from_bytes(data[:4]), _microseconds(data[4:]))


def read_time(data: bytes) -> timedelta:
    """The clock's three bytes and the fraction are one signed number."""
    packed = int.from_bytes(data) - (1 << 8 * len(data) - 1)
    plain = abs(packed).to_bytes(len(data))
    clock = int.from_bytes(plain[:3])
    span = timedelta(
        0, (clock >> 12) * 3600 + (clock >> 6 & 63) * 60 + (clock & 63), _microseconds(plain[3:])
    )
    return -span if packed < 0 else span


def calendar_fields(packed: int) -> tuple[int, int, int, int, int, int]:
    """From the year to the second."""
    year, month = divmod(packed >> 22, 13)
    return year, month, packed >> 17 & 31, packed >> 12 & 31, packed >> 6 & 63, packed & 63


def _microseconds(fraction: bytes) -> int:
    """Each byte holds two digits."""
    return int.from_bytes(fraction) * (1_000_000, 10_000, 100, 1)[len(fraction)]


def _groups(precision: int, scale: int) -> list[int]:
    """The digits are in groups of nine, counted from the point."""
    whole = precision - scale
    full = [_GROUP_DIGITS] * (whole // _GROUP_DIGITS + scale // _GROUP_DIGITS)
    return [count for count in (whole % _GROUP_DIGITS, *full, scale % _GROUP_DIGITS) if count]
