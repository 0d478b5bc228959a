"""Decimals that Debezium sends as text, with no schema to say whether that is base64 or plain.

Invariant: text that could be either, such as "1000", is read only as the caller or its column's other values say.
"""

import re
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from functools import partial
from typing import Any

import pyarrow as pa

from producers.cdc._model.row_schemas import ExplainedError, SourceColumn
from producers.cdc._model.values import scaled_decimal, to_decimal

BASE64, PLAIN = ENCODINGS = ("base64", "plain")

_BASE64 = re.compile(r"(?=.)(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{2}==)?")
_EITHER = re.compile(rf"-?\d+(?:\.\d+)?|{_BASE64.pattern}")


class DecimalText:
    """A reader of decimals in text, which learns each column's encoding unless it is given one."""

    def __init__(self, encoding: str | None) -> None:
        self._given = encoding
        self._learnt: dict[str, str] = {}  # by column

    def column(self, name: str, kind: pa.DataType, values: Iterable[Any]) -> SourceColumn:
        encoding = self._given or self._learnt.get(name)
        if encoding is None:
            texts = [value for value in values if isinstance(value, str)]
            votes = Counter(map(_encoding_of, filter(_EITHER.fullmatch, texts)))
            if votes[BASE64] or votes[PLAIN]:
                encoding = self._learnt[name] = BASE64 if votes[BASE64] > votes[PLAIN] else PLAIN
        return SourceColumn(kind, to_decimal if encoding == PLAIN else partial(_read, encoding, kind.scale))


def _encoding_of(text: str) -> str | None:
    """None if it may be either."""
    if not _BASE64.fullmatch(text):
        return PLAIN
    return None if text.isdecimal() else BASE64


def _read(encoding: str | None, scale: int, value: Any) -> Decimal:
    own = _encoding_of(value) if isinstance(value, str) else PLAIN
    if own is None and encoding is None:
        raise ExplainedError(
            f"It may be that number, or base64 for {scaled_decimal(scale, value)}. Pass --decimal-encoding "
            "base64 for Debezium's default, or plain if its decimal.handling.mode is string."
        )
    return to_decimal(value) if own == PLAIN else scaled_decimal(scale, value)
