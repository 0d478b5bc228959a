"""A connection's incoming bytes, cut into frames. One read takes all the small frames that have arrived."""

import asyncio

from queue_gateway.kafka._errors import CloseConnectionError

SMALL_FRAME_BYTES = 2**16  # these never wait for memory, so groups keep their heartbeats

_SIZE_BYTES = 4


class Frames:
    """A reader of frames. Its waits are safe to cancel, and raise IncompleteReadError if the client closes."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self._reader, self._ahead = reader, bytearray()

    async def next_size(self, limit: int) -> int:
        """The size of the next frame, which stays to be taken."""
        while len(self._ahead) < _SIZE_BYTES:
            if not (more := await self._reader.read(min(limit, SMALL_FRAME_BYTES))):
                raise asyncio.IncompleteReadError(b"", _SIZE_BYTES)
            self._ahead += more
        size = int.from_bytes(self._ahead[:_SIZE_BYTES])
        if size > limit:
            raise CloseConnectionError(
                f"A frame of {size:,} bytes is over the limit of {limit:,}. Is the client set up for the same "
                "`security.protocol` as the gateway?"
            )
        return size

    async def take(self, size: int) -> bytes:
        """The frame whose size `next_size` gave."""
        end = _SIZE_BYTES + size
        rest = await self._reader.readexactly(end - len(self._ahead)) if end > len(self._ahead) else b""
        return self._cut(end) + rest

    def take_if_here(self, start: bytes) -> bytes | None:
        """The next frame, if all of it has been read and it starts with these bytes."""
        end = _SIZE_BYTES + int.from_bytes(self._ahead[:_SIZE_BYTES])
        return (
            self._cut(end)
            if end <= len(self._ahead) and self._ahead.startswith(start, _SIZE_BYTES, end)
            else None
        )

    def _cut(self, end: int) -> bytes:
        frame = bytes(self._ahead[_SIZE_BYTES:end])
        del self._ahead[:end]
        return frame
