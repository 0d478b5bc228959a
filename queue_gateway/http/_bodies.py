"""Reading a request's body within the limits on its size, its time, and all bodies together."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from queue_gateway.http._context import Context
from queue_gateway.http._errors import HttpError, too_large, unavailable
from queue_tables import InvalidArgumentError

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_INFLATED_AT_ONCE = 2**20
_MAX_GZIP_MEMBERS = 1000


@asynccontextmanager
async def held_body(request: web.Request, context: Context, limit_bytes: int) -> AsyncIterator[bytes]:
    """The body, decompressed. It counts against the server's memory until the block ends."""
    chunks: list[bytes] = []
    held_bytes = 0

    def keep(chunk: bytes) -> None:
        nonlocal held_bytes
        if held_bytes + len(chunk) > limit_bytes:
            raise _over(limit_bytes)
        if context.held_body_bytes + len(chunk) > max(limit_bytes, context.limits.all_bodies_bytes):
            raise unavailable("The server holds as many requests as its memory allows.")
        held_bytes += len(chunk)
        context.held_body_bytes += len(chunk)
        chunks.append(chunk)

    try:
        await _read(request, limit_bytes, context.limits.patience_seconds, keep)
        body = b"".join(chunks)
        chunks.clear()
        yield body
    finally:
        context.held_body_bytes -= held_bytes


async def _read(
    request: web.Request, limit_bytes: int, seconds: float, keep: Callable[[bytes], None]
) -> None:
    if (request.content_length or 0) > limit_bytes:
        raise _over(limit_bytes)
    inflater, sent_bytes = _Inflater(request.headers.get("Content-Encoding", "identity").lower()), 0
    try:
        async with asyncio.timeout(seconds):
            async for data in request.content.iter_any():
                if (sent_bytes := sent_bytes + len(data)) > limit_bytes:
                    raise _over(limit_bytes)
                for chunk in inflater.chunks(data):
                    keep(chunk)
        inflater.finish()
    except TimeoutError:
        message = f"The body did not arrive within {seconds:g} s. Nothing was stored. Send less at a time."
        raise HttpError(408, "TooSlowError", message) from None
    except (zlib.error, web.RequestPayloadError, HttpProcessingError, ConnectionError) as error:
        raise InvalidArgumentError(f"The body is damaged ({error}). Send it again.") from None


def _over(limit_bytes: int) -> HttpError:
    return too_large(f"The body is over the limit of {limit_bytes:,} bytes, as sent or once decompressed.")


class _Inflater:
    """A decompressor for one body, which gives a bounded amount at a time."""

    def __init__(self, encoding: str) -> None:
        if encoding not in ("identity", *_WINDOW_BITS):
            raise HttpError(415, "MediaTypeError", "`Content-Encoding` must be gzip or deflate, or left out.")
        self._bits, self._members = _WINDOW_BITS.get(encoding, 0), 1
        self._stream = zlib.decompressobj(self._bits) if self._bits else None

    def chunks(self, data: bytes) -> Iterator[bytes]:
        if self._stream is None:
            yield data
            return
        while data:
            if self._stream.eof:  # gzip files can be joined end to end
                self._stream, self._members = zlib.decompressobj(self._bits), self._members + 1
                if self._members > _MAX_GZIP_MEMBERS:
                    raise too_large(f"The body has over {_MAX_GZIP_MEMBERS:,} compressed parts.")
            yield self._stream.decompress(data, _INFLATED_AT_ONCE)
            data = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail

    def finish(self) -> None:
        if self._stream is not None and not self._stream.eof:
            raise zlib.error("its compressed data is cut short")
