"""Limit how much of a client's JSON is parsed at once, as parsed JSON takes up to 40 times its size.

The splitter finds a record's end by parsing it, which is too late for that. So this counts a large body's values
first, refuses a record that has too many, and hands the splitter the rest in small chunks.
"""

from collections.abc import Iterator

import numpy as np

from producers.parsing.errors import ParseError

MAX_VALUES_PER_RECORD = 2**20  # counted by the punctuation before each key and value, so a little high

_SLICE_BYTES = 2**18
_STARTS_A_VALUE = np.isin(np.arange(256), list(b"{[,:"))


def check_value_count(record: bytes) -> None:
    """Raise ParseError if one record's text has too many values."""
    if len(record) > MAX_VALUES_PER_RECORD:
        list(record_slices(b'{"":%b}' % record))  # whatever it is, it counts as one


def record_slices(text: bytes) -> Iterator[slice]:
    """Slices that cover the text. Each but the last ends with a record, and has little more than its first."""
    if len(text) <= MAX_VALUES_PER_RECORD:
        yield slice(0, len(text))
        return
    unescaped = np.frombuffer(text.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    start = depth = values = 0  # of the record that the last chunk ended in
    is_in_string = False
    for at in range(0, len(text), _SLICE_BYTES):
        chunk = unescaped[at : at + _SLICE_BYTES]
        is_quoted = np.logical_xor.accumulate(chunk == ord('"')) ^ is_in_string
        syntax = np.where(is_quoted, 0, chunk)
        closes = syntax == ord("}")
        depths = depth + np.cumsum((syntax == ord("{")).view(np.int8) - closes.view(np.int8))
        ends = np.flatnonzero(closes & (depths == 0)).tolist()
        counted = _STARTS_A_VALUE[syntax]
        values += int(np.count_nonzero(counted[: ends[0]] if ends else counted))
        if values > MAX_VALUES_PER_RECORD:
            raise ParseError(f"has more than {MAX_VALUES_PER_RECORD:,} keys and values. Split it.")
        is_in_string, depth = bool(is_quoted[-1]), int(depths[-1])
        if ends:
            yield slice(start, at + ends[-1] + 1)
            start, values = at + ends[-1] + 1, int(np.count_nonzero(counted[ends[-1] :]))
    yield slice(start, len(text))
