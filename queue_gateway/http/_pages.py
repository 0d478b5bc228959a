"""The next records from a position, as JSON. Each row is encoded once, however many clients read it."""

import asyncio
from dataclasses import replace
from typing import NamedTuple

from queue_gateway._feed import Block, Feed, Head
from queue_gateway.http._limits import PAGE_BYTES
from queue_gateway.http._positions import ReadPosition
from queue_gateway.http._record_text import record_texts
from queue_gateway.http._responses import json_bytes
from queue_tables.core.read.row_source import Chunk
from queue_tables.engine import BucketId, Definition, to_datetime

# Rows are encoded on the event loop, in pieces small enough not to hold it up.
_PIECE_ROWS = 2048
_PIECE_BYTES = 256 * 2**10
_BUCKETS_AT_ONCE = 8


class _Piece(NamedTuple):
    text: memoryview  # each record is followed by a comma
    starts: memoryview


class Page(NamedTuple):
    """Never changed, so that clients at the same position can share one."""

    event: bytes  # as a server-sent event
    body: memoryview  # the JSON in it
    record_count: int
    is_caught_up: bool
    position: ReadPosition  # just after it


async def read_page(feed: Feed, head: Head, position: ReadPosition, max_records: int) -> Page:
    moving = replace(position, offsets=dict(position.offsets))
    return await _Filling(feed.store.definition, head, moving, max_records).fill(feed)


class _Filling:
    def __init__(self, definition: Definition, head: Head, position: ReadPosition, max_records: int) -> None:
        self._definition, self._head, self._position = definition, head, position
        self._max_records = max_records
        self._texts: list[memoryview] = []
        self._size_bytes = 0
        self._record_count = 0

    async def fill(self, feed: Feed) -> Page:
        while (unread := self._unread()) and not self._is_full:
            blocks = await self._blocks(feed, unread[: min(_BUCKETS_AT_ONCE, self._room)])
            for index, block in enumerate(blocks):
                if not self._is_full:
                    self._take(block, max(1, self._room // (len(blocks) - index)))
        position = self._position
        if self._record_count or (not position.anchor.snapshot_id and any(position.offsets.values())):
            position.anchor = await feed.anchor_for(self._head, position.offsets, position.anchor)
        watermark = None if unread else to_datetime(self._head.snapshot.watermark)
        rest = json_bytes({"position": self._position.text, "caught_up": not unread, "watermark": watermark})
        texts = [*self._texts[:-1], self._texts[-1][:-1]] if self._texts else []
        start = b"id: %b\ndata: " % self._position.text.encode()
        event = b"".join([start, b'{"records":[', *texts, b"],", rest[1:], b"\n\n"])
        return Page(event, memoryview(event)[len(start) : -2], self._record_count, not unread, self._position)

    @property
    def _room(self) -> int:
        return self._max_records - self._record_count

    @property
    def _is_full(self) -> bool:
        return not self._room or self._size_bytes >= PAGE_BYTES

    def _unread(self) -> list[BucketId]:
        """In an order that changes as the position moves, so that a busy bucket does not starve the others."""
        position, offsets = self._position, self._position.offsets
        unread = sorted(
            bucket_id
            for bucket_id, (_, end) in self._head.state.offsets.items()
            if offsets.get(bucket_id, 0) < end and position.selects(self._definition, bucket_id)
        )
        if len(unread) < 2:
            return unread
        first = hash(tuple(offsets.values())) % len(unread) if any(offsets.values()) else 0
        return unread[first:] + unread[:first]

    async def _blocks(self, feed: Feed, bucket_ids: list[BucketId]) -> list[Block]:
        places = [
            (self._head, bucket_id, self._position.offsets.get(bucket_id, 0)) for bucket_id in bucket_ids
        ]
        at_hand = [block for place in places if (block := feed.block_at_hand(*place))]
        if len(at_hand) == len(places):
            return at_hand
        return await asyncio.gather(*(feed.block(*place) for place in places))

    def _take(self, block: Block, max_records: int) -> None:
        chunk, offsets = block.chunk, self._position.offsets
        if chunk.start == chunk.end:
            offsets[chunk.bucket_id] = chunk.start
            return
        offset = offsets.get(chunk.bucket_id, 0)
        end = min(chunk.end, self._head.state.range_of(chunk.bucket_id).end, offset + max_records)
        piece_rows = max(1, min(_PIECE_ROWS, _PIECE_BYTES * len(chunk.rows) // max(1, chunk.held_bytes)))
        while offset < end and self._size_bytes < PAGE_BYTES:
            number, first = divmod(offset - chunk.start, piece_rows)
            text, starts = _piece(block, number * piece_rows, piece_rows)
            count = min(end - offset, piece_rows - first)
            self._texts.append(text[starts[first] : starts[first + count]])
            self._size_bytes += len(self._texts[-1])
            self._record_count += count
            offset += count
        offsets[chunk.bucket_id] = offset


def _piece(block: Block, first: int, count: int) -> _Piece:
    pieces: dict[int, _Piece] = block.encoded.setdefault("http", {})
    if first not in pieces:
        bucket_id, start, rows, _ = block.chunk
        texts = record_texts(block.definition, Chunk(bucket_id, start + first, rows.slice(first, count)))
        _, starts, text = texts.buffers()
        pieces[first] = _Piece(memoryview(text), memoryview(starts).cast("i"))
    return pieces[first]
