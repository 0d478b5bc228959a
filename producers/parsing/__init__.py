"""Text and JSON as Arrow columns. Files, change events and the gateway share it, so they read a value alike.

It is not for users, and may change in any release. Packages outside `producers` import only the names below.
"""

from producers.parsing.errors import LineError, ParseError, bad_value
from producers.parsing.json_columns import JsonColumns
from producers.parsing.json_rows import Values, parse_cell, read_objects, to_text
from producers.parsing.json_slices import check_value_count, record_slices
from producers.parsing.scalars import ScalarParser

__all__ = [
    "JsonColumns",
    "LineError",
    "ParseError",
    "ScalarParser",
    "Values",
    "bad_value",
    "check_value_count",
    "parse_cell",
    "read_objects",
    "record_slices",
    "to_text",
]
