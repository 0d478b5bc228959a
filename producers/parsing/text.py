"""An input's text, and its lines.

Invariant: no character is replaced or dropped, and no chunk ends between the CR and LF of a line end.
"""

import codecs
from collections.abc import Iterator

import numpy as np
import webencodings

from producers.parsing.errors import bad_record

_SHORT_BYTES, COUNTED_AT_ONCE_BYTES = 4096, 131_072
ENCODING_ADVICE = "Name its encoding with --encoding, such as cp1252 or utf-16-le, or save it as UTF-8."


def decode(chunks: Iterator[bytes], encoding: str | None) -> Iterator[str]:
    """The text in the encoding of its byte-order mark, or else in `encoding`, or else in UTF-8."""
    codec, line = codecs.lookup(encoding or "utf-8"), 1
    try:
        texts, _ = webencodings.iter_decode(chunks, webencodings.Encoding(codec.name, codec), "strict")
        for text in _with_whole_line_ends(texts):
            line += count_lines(text)
            yield text
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        line += count_lines(before.encode(errors="replace"))
        odd = error.object[error.start : error.end].hex(" ")
        problem = f"has the bytes {odd}, which are not {encoding or error.encoding}."
        raise bad_record(line, f"{problem} {ENCODING_ADVICE}") from None
    except UnicodeError as error:
        raise bad_record(line, f"is not {codec.name} ({error}). {ENCODING_ADVICE}") from None


def _with_whole_line_ends(texts: Iterator[str]) -> Iterator[str]:
    held = ""
    for more in texts:
        text = held + more
        text, held = (text[:-1], "\r") if text.endswith("\r") else (text, "")
        if text:
            yield text
    if held:
        yield held


def with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def count_lines(text: str | bytes) -> int:
    """The number of line ends, be they LF, CRLF or CR. Bytes are UTF-8, and faster."""
    data = text.encode() if isinstance(text, str) else text
    if len(data) < _SHORT_BYTES:
        return data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")
    codes, has_returns, count = np.frombuffer(data, np.uint8), b"\r" in data, int(data.endswith(b"\r"))
    # numpy counts several times faster than `bytes.count`, if each chunk stays in the processor's cache.
    for start in range(0, len(codes), COUNTED_AT_ONCE_BYTES):
        chunk = codes[start : start + COUNTED_AT_ONCE_BYTES + 1]  # with the byte that may complete a CRLF
        feeds = chunk == ord("\n")
        count += int(np.count_nonzero(feeds[:COUNTED_AT_ONCE_BYTES]))
        if has_returns:
            count += int(np.count_nonzero((chunk[:-1] == ord("\r")) > feeds[1:]))
    return count
