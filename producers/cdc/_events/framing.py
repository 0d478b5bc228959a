"""Cutting a file's text into events: one on each line, or spread over lines, perhaps inside one array."""

import json
import re
from collections.abc import Iterator
from itertools import chain, compress, count, repeat

from producers.cdc._events.event import Messages, Origin
from producers.cdc._model.errors import BadChangeError

_MAX_EVENT_CHARACTERS = 64 * 2**20
_LINE_END = re.compile(r"\r\n?")
# A first line that leaves an object open needs the start of the next one.
_TELLS_THE_LAYOUT = re.compile(r"\s*+(\[\s*+(\{|[^\r\n]++[\r\n])|(?!\[)[^\r\n]++((?<![,:{\[])[\r\n]|\s++\S))")
_SPREAD_OUT = re.compile(
    r'\s*+(\[\s*+([{\[\]]|null|$)|\{[ \t]*[\r\n]|\{[^\r\n]*+(?<=[,:{\[])[\r\n]++[ \t]++")'
)
_BETWEEN_EVENTS = re.compile(r"[\s,\[\]]*")
_NUMBER = re.compile(r"[\d.eE+-]++")
_KEYED = re.compile(r"(\{.*?\}|null)\t(\{.*|null)")  # as Kafka's console consumer prints a key and a value
_scan = json.JSONDecoder().raw_decode


def split_events(texts: Iterator[str], file: str | None) -> Iterator[Messages]:
    """The events that each piece of text completes."""
    head = ""
    for text in texts:
        head += text
        if _TELLS_THE_LAYOUT.match(head) or len(head) > _MAX_EVENT_CHARACTERS:
            break
    split = _spread_out if _SPREAD_OUT.match(head) else _lines
    return split((_LINE_END.sub("\n", text) if "\r" in text else text for text in chain([head], texts)), file)


def _lines(texts: Iterator[str], file: str | None) -> Iterator[Messages]:
    rest, number = "", 1
    for text in chain(texts, ["\n"]):
        lines, start = [], 0
        while (end := text.find("\n", start)) >= 0:  # for lines this long, faster than `split`
            lines.append(text[start:end])
            start = end + 1
        if lines:
            lines[0], rest = rest + lines[0], ""
            yield _messages_in(list(map(str.strip, lines)), file, number)
        rest, number = rest + text[start:], number + len(lines)
        _check_size(rest, Origin(file, number))


def _messages_in(lines: list[str], file: str | None, first_number: int) -> Messages:
    values = list(filter(None, lines))
    keys: list[str | None] = [None] * len(values)
    for at in [at for at, value in enumerate(values) if "\t" in value]:
        if match := _KEYED.fullmatch(values[at]):
            keys[at], values[at] = match.groups()
    return Messages(values, keys, list(map(Origin, repeat(file), compress(count(first_number), lines))))


def _spread_out(texts: Iterator[str], file: str | None) -> Iterator[Messages]:
    """Broken syntax is a fault of the whole input, as nothing says where the next event starts."""
    rest, line, fault = "", 1, ""
    for text in chain(texts, [""]):
        rest, at, values, origins = rest + text, 0, [], []
        while True:
            start = _BETWEEN_EVENTS.match(rest, at).end()  # type: ignore[union-attr]
            line, at = line + rest.count("\n", at, start), start
            try:
                end = _scan(rest, start)[1]
            except (ValueError, RecursionError) as error:  # cut short or damaged, which the end will tell
                fault = getattr(error, "msg", "it is nested too deeply, or has too long a number")
                break
            if text and _NUMBER.fullmatch(rest, start):  # which may go on in the next piece
                break
            values.append(rest[start:end])
            origins.append(Origin(file, line))
            line, at = line + rest.count("\n", start, end), end
        rest = rest[at:]
        yield Messages(values, [None] * len(values), origins)
        _check_size(rest, Origin(file, line))
    if rest:
        raise BadChangeError(
            f"The event is not JSON ({fault}), so those after it cannot be found. Correct or remove it.",
            Origin(file, line),
        )


def _check_size(unfinished: str, origin: Origin) -> None:
    if len(unfinished) > _MAX_EVENT_CHARACTERS:
        raise BadChangeError("The event is damaged, or larger than 64 MiB. Correct or remove it.", origin)
