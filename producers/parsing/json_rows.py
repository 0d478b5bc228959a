"""Split JSON text into records that know their line: one object after another, or an array of them.

Invariant: a number keeps every digit until its column's type is known.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from producers.parsing.errors import Lines, MisfitError, Reject, bad_record, record_too_long, shown
from producers.parsing.options import MAX_NESTING, MAX_RECORD_CHARS
from queue_tables import InvalidRecordError

_BATCH_ROWS = 8192
_LONGEST_TOKEN = len("-Infinity") + len("\\ud83d\\ude00")
_NEXT_TOKEN = re.compile(r"[^ \t\n\ufeff]")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# A line that goes on with a record, as in indented JSON.
_CONTINUATION = re.compile(r'\n+[ \t"}\]]')
_TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."

# Where the reader stands, and the punctuation that moves it on.
_OUTSIDE, _FIRST_ITEM, _NEXT_ITEM, _AFTER_ITEM = range(4)
_MOVES = {
    (_OUTSIDE, "["): _FIRST_ITEM,
    (_FIRST_ITEM, "]"): _OUTSIDE,
    (_AFTER_ITEM, "]"): _OUTSIDE,
    (_AFTER_ITEM, ","): _NEXT_ITEM,
}


class Number(str):
    """A JSON number with a fraction or an exponent, as it was written."""

    __slots__ = ()


class Values(NamedTuple):
    """JSON values, and the line on which the record that holds each starts."""

    items: list[Any]
    lines: Lines

    def take(self, rows: Lines) -> "Values":
        return Values([self.items[row] for row in rows], self.lines[rows])

    def text_of(self, row: int) -> str:
        return to_text(self.items[row])


def to_text(value: Any) -> str:
    """A value as compact JSON."""
    if isinstance(value, Number):
        return str(value)
    if isinstance(value, list):
        return f"[{','.join(map(to_text, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{to_text(key)}:{to_text(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise MisfitError(f"has the key {shown(key)} twice. Remove one.")
    return result


_DECODER = json.JSONDecoder(parse_float=Number, parse_constant=Number, object_pairs_hook=_object)


def _decode(text: str, start: int) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise MisfitError(_TOO_DEEP) from None
    except (json.JSONDecodeError, MisfitError):
        raise
    except ValueError:  # Python's own limit on the digits of an integer.
        raise MisfitError("has a number with thousands of digits. Put it in quotes.") from None
    if text.count("{", start, end) + text.count("[", start, end) > MAX_NESTING:
        _check_nesting(value)
    if _SURROGATE_ESCAPE.search(text, start, end):
        try:
            to_text(value).encode()
        except UnicodeEncodeError:
            raise MisfitError("has half of a \\u surrogate pair. Complete or remove it.") from None
    return value, end


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        groups = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
    if level:
        raise MisfitError(_TOO_DEEP)


def parse_cell(text: str) -> Any:
    """The value of a cell that holds JSON and no surrounding space."""
    try:
        value, end = _decode(text, 0)
    except json.JSONDecodeError as error:
        raise MisfitError(f"is not JSON ({error.msg}). Write lists and objects as JSON.") from None
    if end < len(text):
        raise MisfitError("is not one JSON value. Write lists and objects as JSON.")
    return value


def read_objects(texts: Iterator[str], line: int, reject: Reject | None = None) -> Iterator[Values]:
    """Yield the records, each batch as soon as its text arrives. `reject` gets the bad lines of JSON Lines."""
    scanner = _Scanner(line, reject)
    for text in texts:
        scanner.add(text)
        while (batch := scanner.take()).items:
            yield batch
        if reject:
            yield batch
    while reject and scanner.reject_unfinished():
        while (batch := scanner.take()).items:
            yield batch
        yield batch
    scanner.finish()


class _Scanner:
    def __init__(self, line: int, reject: Reject | None = None) -> None:
        self._text, self._position, self._line, self._state = "", 0, line, _OUTSIDE
        self._reject = reject

    def add(self, text: str) -> None:
        # JSON strings hold no raw line ends, so this changes no value.
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        self._text, self._position = self._text[self._position :] + text, 0

    def take(self) -> Values:
        records: list[Any] = []
        lines = []
        while len(records) < _BATCH_ROWS:
            token = _NEXT_TOKEN.search(self._text, self._position)
            self._advance(token.start() if token else len(self._text))
            if not token:
                break
            if (self._state, token[0]) in _MOVES:
                self._state = _MOVES[self._state, token[0]]
                self._position += 1
                continue
            try:
                line, record = self._line, self._record(token[0])
            except InvalidRecordError as error:
                if self._reject and self._state == _OUTSIDE and self._awaits_line_end():
                    break
                self._skip_line(error)
                continue
            if record is None:
                break
            records.append(record)
            lines.append(line)
        return Values(records, np.array(lines, np.int64))

    def reject_unfinished(self) -> bool:
        """At the end of the input. False if nothing is left."""
        if self._position == len(self._text):
            return False
        self._skip_line(self._cut_short())
        return True

    def finish(self) -> None:
        if self._position < len(self._text):
            raise self._cut_short()
        if self._state != _OUTSIDE:
            raise bad_record(self._line, "is missing: the input ends inside an array. Get a complete copy.")

    def _cut_short(self) -> InvalidRecordError:
        return bad_record(self._line, f"is cut short or is not JSON: {self._excerpt()}. Complete it.")

    def _awaits_line_end(self) -> bool:
        return (
            self._text.find("\n", self._position) < 0 and len(self._text) - self._position <= MAX_RECORD_CHARS
        )

    def _skip_line(self, error: InvalidRecordError) -> None:
        """Only where a line is a record is it certain where the next one starts."""
        end = self._text.find("\n", self._position)
        if not self._reject or self._state != _OUTSIDE or end < 0 or _CONTINUATION.match(self._text, end):
            raise error
        self._reject(self._line, error, self._text[self._position : end])
        self._advance(end)

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _excerpt(self) -> str:
        return shown(self._text[self._position : self._position + 200].partition("\n")[0])

    def _record(self, first: str) -> Any:
        """The object that starts here, or None if its end has yet to arrive."""
        if self._state == _AFTER_ITEM:
            raise bad_record(self._line, f"needs a comma before it: {self._excerpt()}. Add one.")
        if first != "{":
            raise bad_record(
                self._line,
                f"is not a JSON object: {self._excerpt()}. Write each record as {{...}}, "
                "with no comments or spare commas.",
            )
        try:
            record, end = _decode(self._text, self._position)
        except MisfitError as error:
            raise bad_record(self._line, str(error)) from None
        except json.JSONDecodeError as error:
            self._check_incomplete(error)
            record, end = None, len(self._text)
        if end - self._position > MAX_RECORD_CHARS:
            raise record_too_long(self._line)
        if record is not None:
            self._advance(end)
            self._state = _OUTSIDE if self._state == _OUTSIDE else _AFTER_ITEM
        return record

    def _check_incomplete(self, error: json.JSONDecodeError) -> None:
        """Raise unless more text could put the error right."""
        near_end = len(self._text) - error.pos < _LONGEST_TOKEN and "\n" not in self._text[error.pos :]
        if not near_end and not error.msg.startswith("Unterminated string"):
            raise bad_record(
                self._line,
                f"is not valid JSON ({error.msg.removesuffix(' at')} at character "
                f"{error.pos - self._position + 1}): {self._excerpt()}. Correct it.",
            ) from None
