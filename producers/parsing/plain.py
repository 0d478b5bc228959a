"""A shortcut for the columns of clean files.

Invariant: where it gives values, the full parsers give the same ones, and inference finds nothing lost.
"""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from producers.parsing.numbers import EXACT_FLOAT_DIGITS, PLAIN, POINT, doubles_keep_digits

_MINUS, _ZERO, _POINT = b"-0."


def plain_values(texts: pa.Array, type_: pa.DataType, styles: list[str]) -> pa.Array | None:
    """The values of texts that each of the styles reads alike: -12, 3.5 or ISO 8601. Otherwise None."""
    with suppress(pa.ArrowInvalid):
        if pa.types.is_integer(type_):
            return texts.cast(type_) if _is_plain_number(texts, b"") else None
        if pa.types.is_float64(type_):
            if not _is_plain_number(texts, b"." if set(styles) <= {PLAIN, POINT} else b""):
                return None
            values, long = texts.cast(type_), pc.greater(pc.binary_length(texts), EXACT_FLOAT_DIGITS)
            return values if not long.true_count or doubles_keep_digits(texts.filter(long)) else None
        if pa.types.is_date32(type_) or pa.types.is_timestamp(type_):
            texts[:8].cast(type_)  # a failing cast is slow, so a few values go first
            return None if pc.starts_with(texts, "0000").true_count else texts.cast(type_)
    return None


def _is_plain_number(texts: pa.Array, marks: bytes) -> bool:
    """Only digits, a minus and these marks, and no leading zero. A cast has to check their order."""
    _, offsets_buffer, data_buffer = texts.buffers()
    offsets = np.frombuffer(offsets_buffer, np.int32)[texts.offset : texts.offset + len(texts) + 1]
    if not len(texts) or offsets[0] == offsets[-1]:
        return False
    data = data_buffer[offsets[0] : offsets[-1]].to_pybytes()
    if data.translate(None, b"0123456789-" + marks):
        return False
    characters, starts = np.frombuffer(data + b"..", np.uint8), offsets[:-1] - offsets[0]
    starts = starts + (characters[starts] == _MINUS)
    zeros = np.flatnonzero(characters[starts] == _ZERO)
    seconds = starts[zeros] + 1
    return not np.any((seconds < offsets[zeros + 1] - offsets[0]) & (characters[seconds] != _POINT))
