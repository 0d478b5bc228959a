"""Text and JSON as Arrow columns. Files, change events and the gateway share it, so they read a value alike.

It is not for users, and may change in any release.
"""

from producers.parsing.errors import LineError, MisfitError, Notify, bad_value
from producers.parsing.json_columns import JsonColumns, kinds_of
from producers.parsing.json_rows import Values, parse_cell, read_objects, to_text
from producers.parsing.json_slices import TooManyValuesError, check_value_count, record_slices
from producers.parsing.numbers import PLAIN
from producers.parsing.options import ReadOptions
from producers.parsing.scalars import ScalarParser, is_text

__all__ = [
    "PLAIN",
    "JsonColumns",
    "LineError",
    "MisfitError",
    "Notify",
    "ReadOptions",
    "ScalarParser",
    "TooManyValuesError",
    "Values",
    "bad_value",
    "check_value_count",
    "is_text",
    "kinds_of",
    "parse_cell",
    "read_objects",
    "record_slices",
    "to_text",
]
