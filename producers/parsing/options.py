"""What a user can say about a file, and the limits on what a file may hold."""

import re
import zoneinfo
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from queue_tables import InvalidArgumentError
from queue_tables.engine import arguments

MAX_RECORD_CHARS = 16 * 1024 * 1024
MAX_NESTING = 32
MAX_COLUMNS = 4096

FORMATS = ("csv", "tsv", "json", "jsonl", "parquet")
DATE_ORDERS = ("dmy", "mdy")
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")  # how Python passes on an argument that is not UTF-8


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. Each field is the `qtab produce` flag of that name; None leaves it to be detected."""

    format: str | None = None
    """csv, tsv, json, jsonl or parquet."""
    delimiter: str | None = None
    """The character between cells; `\\t` and `tab` stand for a tab."""
    encoding: str | None = None
    date_order: str | None = None
    """dmy or mdy: how to read 03/04/2025."""
    decimal_comma: bool | None = None
    """True reads 1.234,5 and False reads 1,234.5."""
    timezone: str | None = None
    """The zone of times that name none, such as UTC or Europe/Oslo."""
    null: tuple[str, ...] = ()
    """Cells that mean "no value" in any column. In text columns they take the place of the empty cell."""
    skip_rows: int | None = None
    """The number of lines above the header."""
    quoting: bool | None = None
    """True reads quotes around a cell as CSV does, and False as part of its value."""
    hive_partitioning: bool = True
    """Folders such as `day=mon` in a file's path give it columns."""
    as_numbers: bool = False
    """Store `007` as 7 in a column of numbers that a file created, and infer numbers from `1.1` and `1.10`."""

    def __post_init__(self) -> None:
        for name in ("format", "delimiter", "encoding", "date_order", "timezone"):
            arguments.check_type(name, getattr(self, name), str, "text")
        arguments.check_flags(hive_partitioning=self.hive_partitioning, as_numbers=self.as_numbers)
        arguments.check_type("decimal_comma", self.decimal_comma, bool, "True, False or None")
        arguments.check_type("quoting", self.quoting, bool, "True, False or None")
        _check_choice("--format", self.format, FORMATS)
        _check_choice("--date-order", self.date_order, DATE_ORDERS)
        if self.delimiter in ("\\t", "tab"):
            object.__setattr__(self, "delimiter", "\t")
        object.__setattr__(self, "null", _checked_null_words(self.null))
        if self.delimiter is not None:
            _check_delimiter(self.delimiter)
        if self.encoding is not None:
            _check_encoding(self.encoding)
        if self.timezone is not None:
            _check_timezone(self.timezone)
        if self.skip_rows is not None:
            arguments.checked_integer("--skip-rows", self.skip_rows, 0)


def check_read_arguments(read_options: object, schema: object) -> None:
    if not isinstance(read_options, ReadOptions):
        raise InvalidArgumentError(f"`read_options` must be a ReadOptions, not {read_options!r:.80}.")
    arguments.check_type("schema", schema, pa.Schema, "a pyarrow.Schema")


def _checked_null_words(given: str | Iterable[str]) -> tuple[str, ...]:
    words = (given,) if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)
    for word in words:
        if not isinstance(word, str) or _HALF_A_CHARACTER.search(word):
            raise InvalidArgumentError(f"--null takes text such as NA, not {word!r:.80}.")
    return words


def _check_choice(flag: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise InvalidArgumentError(f"{flag} must be one of {', '.join(choices)}, not {value!r}.")


def _check_delimiter(delimiter: str) -> None:
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0':
        raise InvalidArgumentError(
            f"--delimiter must be one ASCII character other than a quote or a line end, not {delimiter!r}."
        )


def _check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise InvalidArgumentError(
            f"--encoding {encoding!r} is not a text encoding. Use a name such as utf-8, cp1252 or shift_jis."
        ) from None


def _check_timezone(timezone: str) -> None:
    try:
        zoneinfo.ZoneInfo(timezone)
    except (LookupError, ValueError, OSError):
        raise InvalidArgumentError(
            f"--timezone {timezone!r} is not a time zone. Use a name such as UTC or Europe/Oslo."
        ) from None
