"""Parsers for options' text. Each raises a ValueError that says what the text must be."""

import csv
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from queue_tables.engine import Point, Start, times


def parse_whole_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ValueError("a whole number")
    return int(text)


def parse_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text) or not int(text):
        raise ValueError("a whole number above zero")
    return int(text)


def parse_boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError("true or false")
    return text.lower() == "true"


def parse_names(text: str) -> list[str]:
    with suppress(csv.Error):
        names = [name.strip() for name in next(csv.reader([text], quotechar="`", skipinitialspace=True))]
        if names and all(names):
            return names
    raise ValueError("names with commas between them, in backticks if they have a comma themselves")


def parse_time(text: str) -> datetime:
    with suppress(ValueError):
        if (time := datetime.fromisoformat(text)).tzinfo is not None:
            return time
    raise ValueError("a time with a zone, such as 2030-01-31T12:00:00Z")


def parse_epoch_time(text: str) -> datetime:
    time = times.to_datetime(int(text)) if re.fullmatch(r"-?[0-9]{1,18}", text) else None
    if time is None:
        raise ValueError("a whole number of milliseconds since 1970")
    return time


def parse_start(text: str) -> Start:
    if text.lower() in ("earliest", "latest"):
        return "latest" if text.lower() == "latest" else "earliest"
    try:
        return parse_count(text) if text.isdigit() else parse_time(text)
    except ValueError as error:
        raise ValueError(f"earliest, latest, a snapshot id or a time; here {error}") from None


def parse_choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text.lower()

    return parse


def parse_changes(text: str) -> tuple[Point, Point | None]:
    points = [part.strip() for part in text.split(",")]
    if len(points) > 2 or not all(points):
        raise ValueError("`start` or `start,end`, each a snapshot id, a tag or a time with a zone")
    return _point(points[0]), _point(points[1]) if points[1:] else None


def parse_time_range(text: str) -> tuple[Point, Point | None]:
    with suppress(ValueError):
        parts = (part.strip() for part in text.split(","))
        start, end = (parse_time(part) if ":" in part else parse_epoch_time(part) for part in parts)
        return start, end
    raise ValueError("`start,end`, each in milliseconds since 1970 or a time with a zone")


def _point(text: str) -> Point:
    """No tag's name has a colon, or only digits."""
    return parse_whole_number(text) if text.isdigit() else parse_time(text) if ":" in text else text
