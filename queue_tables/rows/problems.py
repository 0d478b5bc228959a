"""The wording of refusals, shared by records and batches. A message stays short whatever the value."""

import difflib
import reprlib
from collections.abc import Iterable

import pyarrow as pa

from queue_tables.errors import InvalidRecordError

_SHOWN_CHARACTERS = 80
_OVERSIZE_ADVICE = "Send less, or raise the table option queue.max-record-size."


class InvalidValueError(Exception):
    """A value does not fit its type. Callers see it as an `InvalidRecordError`.

    On the way out, each enclosing value adds its step to `path`, and in an array sets `index` to its own.
    """

    def __init__(self, problem: str, index: int = 0, path: str = "") -> None:
        super().__init__(problem)
        self.problem, self.index, self.path = problem, index, path

    def within(self, step: str, index: int | None = None) -> "InvalidValueError":
        self.path = step + self.path
        if index is not None:
            self.index = index
        return self

    def for_caller(self, row: int | None = None) -> InvalidRecordError:
        return InvalidRecordError(self.path[1:] if self.path else None, self.problem, row)


class OversizeError(InvalidValueError):
    """A value takes at least `size_bytes`, which is more than a whole record may."""

    def __init__(self, size_bytes: int, limit_bytes: int) -> None:
        super().__init__(
            f"is the largest in a record of at least {size_bytes:,} bytes, and the limit is {limit_bytes:,}. "
            + _OVERSIZE_ADVICE
        )
        self.size_bytes = size_bytes


def is_oversize(error: Exception) -> bool:
    """Whether an error that a caller got refuses a record for its size."""
    return isinstance(error, InvalidRecordError) and error.problem.endswith(_OVERSIZE_ADVICE)


class _ShortRepr(reprlib.Repr):
    """A `repr` that keeps a value short enough for an error message."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 2
        self.maxstring = self.maxother = self.maxlong = _SHOWN_CHARACTERS

    def repr1(self, x: object, level: int) -> str:
        if isinstance(x, int) and x.bit_length() > 1000:  # Python refuses to print huge integers.
            return f"an integer of {x.bit_length():,} bits"
        if isinstance(x, bytes | bytearray):
            x = x[:_SHOWN_CHARACTERS]
        return super().repr1(x, level)


_SHORT = _ShortRepr()


def shown(value: object) -> str:
    text = _SHORT.repr(value)
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."


def wrong_type(value: object, wanted: str) -> InvalidValueError:
    kind = type(value).__name__
    remedy = "Use None for a missing value." if kind in ("NAType", "NaTType") else "Convert it first."
    return InvalidValueError(f"takes {wanted}, but got {shown(value)} ({kind}). {remedy}")


def does_not_fit(value: object, target: pa.DataType) -> InvalidValueError:
    return InvalidValueError(f"is {target}, which cannot hold {shown(value)} exactly. {limits_of(target)}")


def limits_of(target: pa.DataType) -> str:
    """What a value must be like to fit the type, as a sentence."""
    if pa.types.is_integer(target):
        bound = 1 << (target.bit_width - 1)
        return f"Use a whole number from {-bound} to {bound - 1}."
    if pa.types.is_decimal(target):
        before = target.precision - target.scale
        return f"Use a finite number with at most {before} digits before the point and {target.scale} after."
    if pa.types.is_timestamp(target):
        years = "1678 to 2261" if target.unit == "ns" else "1 to 9999"
        return f"Use a time in the years {years}, rounded to whole {target.unit}."
    if pa.types.is_date(target):
        return "Use a whole day in the years 1 to 9999."
    if pa.types.is_time(target):
        return "Use a time of day rounded to whole ms."
    if pa.types.is_string(target):
        return "Use text that is valid as UTF-8, or a binary column."
    return "Round it to a float within the type's range, or use a wider type."


def required(index: int = 0) -> InvalidValueError:
    return InvalidValueError("is required, but is missing or null. Give it a value.", index)


def unknown_field(name: object, known: Iterable[str]) -> InvalidValueError:
    label = name if isinstance(name, str) and len(name) <= _SHOWN_CHARACTERS else shown(name)
    by_lower_case = {each.lower(): each for each in known}
    nearest = difflib.get_close_matches(label.lower(), by_lower_case, n=1)
    if isinstance(name, tuple):
        remedy = "Columns with several levels need plain names, as from `frame.columns.map('_'.join)`."
    elif not isinstance(name, str):
        remedy = f"Field names are strings, and this one is {type(name).__name__}."
    elif nearest:
        remedy = f"Did you mean {by_lower_case[nearest[0]]!r}?"
    else:
        remedy = f"Remove it; the fields are {shown(list(by_lower_case.values()))}."
    return InvalidValueError(f"is not in the schema. {remedy}", path=f".{label}")


def check_names(given: Iterable[object], fields: Iterable[pa.Field]) -> None:
    """Refuse a set of columns or struct members that has an unknown or repeated name."""
    known = dict.fromkeys(field.name for field in fields)
    seen = set()
    for name in given:
        if name not in known:
            raise unknown_field(name, known)
        if name in seen:
            raise InvalidValueError("is given more than once. Keep one.", path=f".{name}")
        seen.add(name)
