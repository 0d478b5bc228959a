"""Cutting a file's text into events: one on each line, or spread over lines, perhaps inside one array."""

import json
import math
import re
from collections.abc import Iterator
from itertools import chain, compress, count, repeat

from producers.cdc._events.event import Messages, Origin
from producers.cdc._model.errors import BadChangeError
from producers.parsing.json_splitter import INCOMPLETE, JsonSplitter
from producers.parsing.text import with_line_feeds

_MAX_EVENT_CHARACTERS = 64 * 2**20
# A first line that leaves an object open needs the start of the next one.
_TELLS_THE_LAYOUT = re.compile(r"\s*+(\[\s*+(\{|[^\r\n]++[\r\n])|(?!\[)[^\r\n]++((?<![,:{\[])[\r\n]|\s++\S))")
_SPREAD_OUT = re.compile(
    r'\s*+(\[\s*+([{\[\]]|null|$)|\{[ \t]*[\r\n]|\{[^\r\n]*+(?<=[,:{\[])[\r\n]++[ \t]++")'
)
_NUMBER = re.compile(r"[\d.eE+-]++")
_KEYED = re.compile(r"(\{.*?\}|null)\t(\{.*|null)")  # as Kafka's console consumer prints a key and a value
_scan = json.JSONDecoder().raw_decode


def split_events(texts: Iterator[str], file: str | None) -> Iterator[Messages]:
    """The events that each chunk of text completes."""
    head = ""
    for text in texts:
        head += text
        if _TELLS_THE_LAYOUT.match(head) or len(head) > _MAX_EVENT_CHARACTERS:
            break
    split = _spread_out if _SPREAD_OUT.match(head) else _lines
    return split(chain([head], texts), file)


def _lines(texts: Iterator[str], file: str | None) -> Iterator[Messages]:
    rest, number = "", 1
    for text in chain(map(with_line_feeds, texts), ["\n"]):
        lines, start = [], 0
        while (end := text.find("\n", start)) >= 0:  # for lines this long, faster than `split`
            lines.append(text[start:end])
            start = end + 1
        if lines:
            lines[0], rest = rest + lines[0], ""
            yield _messages_in(list(map(str.strip, lines)), file, number)
        rest, number = rest + text[start:], number + len(lines)
        _check_size(len(rest), Origin(file, number))


def _messages_in(lines: list[str], file: str | None, first_number: int) -> Messages:
    values = list(filter(None, lines))
    keys: list[str | None] = [None] * len(values)
    for at in [at for at, value in enumerate(values) if "\t" in value]:
        if match := _KEYED.fullmatch(values[at]):
            keys[at], values[at] = match.groups()
    return Messages(values, keys, list(map(Origin, repeat(file), compress(count(first_number), lines))))


class _EventSplitter(JsonSplitter):
    """A splitter that gives the text of each JSON value, and passes over the brackets and commas around them."""

    next_token = re.compile(r"[^\s,\[\]]")
    has_all_text = False
    fault = ""  # why the value at this place could not be read

    def read(self, first: str) -> object:
        start = self.position
        try:
            end = _scan(self.text, start)[1]
        except (ValueError, RecursionError) as error:  # cut short or damaged, which the end will tell
            self.fault = getattr(error, "msg", "it is nested too deeply, or has too long a number")
            return INCOMPLETE
        if not self.has_all_text and _NUMBER.fullmatch(self.text, start):  # it may go on in the next chunk
            return INCOMPLETE
        self.advance(end)
        return self.text[start:end]


def _spread_out(texts: Iterator[str], file: str | None) -> Iterator[Messages]:
    """Broken syntax is a fault of the whole input, as nothing says where the next event starts."""
    splitter = _EventSplitter(line=1)
    for text in chain(texts, [""]):
        splitter.add(text)
        splitter.has_all_text = not text
        values, lines = splitter.take(math.inf)
        yield Messages(values, [None] * len(values), list(map(Origin, repeat(file), lines)))
        _check_size(splitter.pending_chars, Origin(file, splitter.line))
    if splitter.pending_chars:
        raise BadChangeError(
            f"The event is not JSON ({splitter.fault}), so those after it cannot be found. Correct or remove it.",
            Origin(file, splitter.line),
        )


def _check_size(pending_chars: int, origin: Origin) -> None:
    if pending_chars > _MAX_EVENT_CHARACTERS:
        raise BadChangeError("The event is damaged, or larger than 64 MiB. Correct or remove it.", origin)
