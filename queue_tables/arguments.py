"""Checks on what callers pass in."""

import re
import sys
from collections.abc import Hashable, Iterable, Sequence
from datetime import timedelta
from typing import Any

from queue_tables.errors import InvalidArgumentError

_MAX_NAME_BYTES = 200


def is_name(name: object) -> bool:
    """Whether it can be used as a file's name on every store, and cannot lead out of its folder."""
    return (
        isinstance(name, str)
        and re.fullmatch(r"\w[\w.-]*", name) is not None
        and len(name.encode()) <= _MAX_NAME_BYTES
    )


def checked_name(what: str, name: str) -> str:
    if not is_name(name):
        raise InvalidArgumentError(
            f"{name!r:.80} is not a valid {what}. Use up to {_MAX_NAME_BYTES} letters, digits, '_', '-' and "
            "'.', starting with a letter, a digit or '_'."
        )
    return name


def checked_seconds(what: str, value: float | timedelta, *, allow_zero: bool = False) -> float:
    seconds: Any = value.total_seconds() if isinstance(value, timedelta) else value
    is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if not is_number or not 0 <= seconds <= sys.float_info.max or (seconds == 0 and not allow_zero):
        least = "zero or more" if allow_zero else "above zero"
        raise InvalidArgumentError(f"`{what}` must be a number of seconds, {least}, not {value!r:.80}.")
    return float(seconds)


def checked_integer(what: str, value: int, least: int, most: int | None = None) -> int:
    is_integer = hasattr(value, "__index__") and not getattr(value, "ndim", 0) and not isinstance(value, bool)
    if not is_integer or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise InvalidArgumentError(f"`{what}` must be a whole number {bounds}, not {value!r:.80}.")
    return int(value)


def check_flags(**flags: bool) -> None:
    """Text such as "false" would count as true."""
    for name, flag in flags.items():
        if not isinstance(flag, Hashable) or flag not in {True, False}:
            raise InvalidArgumentError(f"`{name}` must be True or False, not {flag!r:.80}.")


def check_choice(what: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = " or ".join(f'"{choice}"' for choice in choices)
        raise InvalidArgumentError(f"`{what}` must be {listed}, not {value!r:.80}.")


def check_type(name: str, value: object, kind: type, wanted: str) -> None:
    """For an argument that may be None."""
    if value is not None and not isinstance(value, kind):
        raise InvalidArgumentError(f"`{name}` must be {wanted}, not {value!r:.80}.")


def check_functions(**functions: object) -> None:
    """For arguments that may be None."""
    check_required_functions(**{name: one for name, one in functions.items() if one is not None})


def check_required_functions(**functions: object) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise InvalidArgumentError(f"`{name}` must be a function, not {function!r:.80}.")


def checked_names(what: str, given: str | Iterable[str]) -> tuple[str, ...]:
    """One name or several, as a tuple."""
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise InvalidArgumentError(f"`{what}` must be a name or a list of names, not {given!r:.80}.")
    return names


def checked_columns(what: str, given: str | Iterable[str], known: Sequence[str]) -> tuple[str, ...]:
    """One column's name or several, as a tuple."""
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for index, name in enumerate(names):
        if not isinstance(name, str) or name not in known:
            raise InvalidArgumentError(f"`{what}` names {name!r}, but the columns are {', '.join(known)}.")
        if name in names[:index]:
            raise InvalidArgumentError(f"`{what}` names {name!r} twice.")
    return names
