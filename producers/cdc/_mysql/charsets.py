"""Text in any of MySQL's character sets, read as the server would convert it for a query."""

import codecs
import re
from collections.abc import Callable
from functools import partial
from typing import Any

Decode = Callable[[bytes], str]
Query = Callable[..., list[tuple[Any, ...]]]

BINARY = 63  # the collation of bytes
_UNICODE = {
    **dict.fromkeys(("utf8", "utf8mb3", "utf8mb4", "binary"), "utf-8"),
    **dict.fromkeys(("ucs2", "utf16"), "utf-16-be"),
    "utf16le": "utf-16-le",
    "utf32": "utf-32-be",
}
_ALIKE_IN_PYTHON = ("gbk", "gb18030")
_SWAPPED = re.compile("[\u1e3f\ue7c7]")  # by GB 18030's edition of 2005, which only MySQL follows
_COLLATIONS = """
    SELECT ID, CHARACTER_SET_NAME, MAXLEN FROM information_schema.COLLATIONS
        JOIN information_schema.CHARACTER_SETS USING (CHARACTER_SET_NAME)
"""


class Charsets:
    """A decoder for each of the server's collations.

    Python's codecs for the older sets differ from MySQL's or are missing, so the server is asked.
    """

    def __init__(self, query: Query) -> None:
        self._query = query
        self._by_collation = {number: (name, width) for number, name, width in query(_COLLATIONS)}
        self._decoders: dict[int, Decode] = {}

    def decoder(self, collation: int) -> Decode:
        if collation not in self._decoders:
            self._decoders[collation] = self._new_decoder(*self._by_collation[collation])
        return self._decoders[collation]

    def _new_decoder(self, name: str, max_bytes: int) -> Decode:
        if codec := _UNICODE.get(name):  # MySQL stores lone surrogates, which a column then refuses by name
            return lambda data: data.decode(codec, "surrogateescape" if codec == "utf-8" else "surrogatepass")
        if max_bytes == 1:
            letters = self._converted(name, bytes(range(256)))
            return lambda data: codecs.charmap_decode(data, "strict", letters)[0]
        return partial(self._decode_multibyte, name)

    def _decode_multibyte(self, name: str, data: bytes) -> str:
        try:
            text = data.decode(name if name in _ALIKE_IN_PYTHON else "ascii")
        except UnicodeDecodeError:
            return self._converted(name, data)
        return self._converted(name, data) if _SWAPPED.search(text) else text

    def _converted(self, name: str, data: bytes) -> str:
        convert = f"SELECT CONVERT(CONVERT(x'{data.hex()}' USING {name}) USING utf8mb4)"
        text: str | None = self._query(convert)[0][0]
        return data.decode("ascii", "surrogateescape") if text is None else text
