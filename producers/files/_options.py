"""What a user can say about a file, and the limits on what a file may hold."""

import zoneinfo
from dataclasses import dataclass

from queue_tables.errors import InvalidArgumentError

MAX_RECORD_CHARS = 16 * 1024 * 1024
MAX_NESTING = 32
MAX_COLUMNS = 4096

FORMATS = ("csv", "tsv", "json", "jsonl", "parquet")
DATE_ORDERS = ("dmy", "mdy")


@dataclass(frozen=True)
class ReadOptions:
    """Each field is the `qtab produce` flag of the same name. None leaves it to be read off the file."""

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

    def __post_init__(self) -> None:
        _check_choice("--format", self.format, FORMATS)
        _check_choice("--date-order", self.date_order, DATE_ORDERS)
        if self.delimiter in ("\\t", "tab"):
            object.__setattr__(self, "delimiter", "\t")
        object.__setattr__(self, "null", (self.null,) if isinstance(self.null, str) else tuple(self.null))
        if self.delimiter is not None:
            _check_delimiter(self.delimiter)
        if self.encoding is not None:
            _check_encoding(self.encoding)
        if self.timezone is not None:
            _check_timezone(self.timezone)
        if self.skip_rows is not None and self.skip_rows < 0:
            raise InvalidArgumentError(f"--skip-rows must be 0 or more, not {self.skip_rows}.")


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
