"""Turn bytes into text.

Invariant: no character is replaced or dropped, and no chunk ends between the CR and LF of a line end.
"""

import codecs
import re
from collections.abc import Iterator

import numpy as np

from producers.files._faults import Notify, bad_record
from producers.files._source import peek

_SHORT_BYTES, _PIECE_BYTES = 4096, 131_072
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_SIGNATURES = {
    "utf-32": re.compile(rb"\xff\xfe\0\0|\0\0\xfe\xff"),
    "utf-16": re.compile(rb"\xff\xfe|\xfe\xff"),
    "utf-8": re.compile(rb"\xef\xbb\xbf"),
    "utf-16-le": re.compile(rb"([^\0]\0){2}"),
    "utf-16-be": re.compile(rb"(\0[^\0]){2}"),
}
# Western text has neither UTF-8's sequences nor whole words outside ASCII, as Cyrillic or Japanese has.
_NOT_WESTERN = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\xbf]{2}|[\x80-\xff]{5}")


def count_lines(text: str | bytes) -> int:
    """The number of line ends, be they LF, CRLF or CR. Bytes are UTF-8, and faster."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    if len(data) < _SHORT_BYTES:
        return data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")
    codes, has_returns, count = np.frombuffer(data, np.uint8), b"\r" in data, int(data.endswith(b"\r"))
    # numpy counts several times faster than `bytes.count`, if each piece stays in the processor's cache.
    for start in range(0, len(codes), _PIECE_BYTES):
        piece = codes[start : start + _PIECE_BYTES + 1]  # with the byte that may complete a CRLF
        feeds = piece == ord("\n")
        count += int(np.count_nonzero(feeds[:_PIECE_BYTES]))
        if has_returns:
            count += int(np.count_nonzero((piece[:-1] == ord("\r")) > feeds[1:]))
    return count


def decode(chunks: Iterator[bytes], encoding: str | None, notify: Notify) -> Iterator[str]:
    head, chunks = peek(chunks)
    encoding = encoding or next((name for name, mark in _SIGNATURES.items() if mark.match(head)), None)
    decoder = _Decoder(encoding, notify)
    held, at_start = "", True
    for chunk in chunks:
        text, was_held = held + decoder.decode(chunk), bool(held)
        if at_start and text:
            text, at_start = text.removeprefix("\ufeff"), False
        text, held = (text[:-1], "\r") if text.endswith("\r") else (text, "")
        if text:
            is_whole_chunk = decoder.is_utf8 and not was_held and not held
            decoder.line += count_lines(chunk if is_whole_chunk else text)  # which saves encoding it again
            yield text
    if text := held + decoder.decode(b"", final=True):
        yield text


class _Decoder:
    """Decodes as told, or else as UTF-8, changing to cp1252 if the first byte outside ASCII demands it."""

    def __init__(self, encoding: str | None, notify: Notify) -> None:
        self.line = 1
        self._encoding = encoding or "utf-8"
        self._decoder = codecs.getincrementaldecoder(self._encoding)()
        self._may_change, self._changed = encoding is None, False
        self._notify = notify

    @property
    def is_utf8(self) -> bool:
        return self._encoding == "utf-8"

    def decode(self, chunk: bytes, final: bool = False) -> str:
        if self._changed and (odd := _NOT_WESTERN.search(chunk)):
            raise self._refusal(chunk[: odd.start()], odd[0])
        try:
            text = self._decoder.decode(chunk, final)
        except UnicodeDecodeError as error:
            before = error.object[: error.start]
            if not (self._may_change and before.isascii()):
                raise self._refusal(before, error.object[error.start : error.end]) from None
            return self._change_to_cp1252(error.object, self._line_after(before))
        except UnicodeError:  # UTF-16 or UTF-32 without the mark that gives its byte order.
            raise self._refusal(b"", chunk[:4]) from None
        self._may_change = self._may_change and text.isascii()
        return text

    def _change_to_cp1252(self, data: bytes, line: int) -> str:
        self._encoding, self._may_change, self._changed = "cp1252", False, True
        self._decoder = codecs.getincrementaldecoder(self._encoding)()
        text = self.decode(data)
        self._notify(
            f"Line {line} is not UTF-8, so the input is read as cp1252 (Western Windows). "
            "If letters look wrong, pass --encoding."
        )
        return text

    def _line_after(self, data: bytes) -> int:
        return self.line + count_lines(data.decode(self._encoding, "replace"))

    def _refusal(self, before: bytes, odd: bytes) -> Exception:
        tried = "UTF-8 or cp1252 throughout" if self._changed else self._encoding
        return bad_record(
            self._line_after(before),
            f"has the bytes {odd.hex(' ')}, so the input is not {tried}. "
            "Name its encoding with --encoding, or save it as UTF-8.",
        )
