"""A table's commits and recent rows, shared by all who follow it.

However many wait, a table has one watcher, and only while somebody waits. Rows that several readers want are
read and decoded once, and kept within a budget that all tables share.
"""

import asyncio
from bisect import bisect_right, insort
from collections import OrderedDict, deque
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from queue_async.threads import notifier, off_loop
from queue_gateway._shared_calls import SharedCalls
from queue_tables import QueueTablesError
from queue_tables.core.metadata.snapshots import SNAPSHOT_FOLDER
from queue_tables.core.metadata.state import OffsetRange, QueueState
from queue_tables.core.read.anchors import Anchor, anchor_for, check_anchor
from queue_tables.core.read.row_source import Chunk, RowSource
from queue_tables.core.read.search import Offsets
from queue_tables.engine import BucketId, Definition, TableStore
from queue_tables.format.snapshot import Snapshot

_POLL_SECONDS = 0.25  # behind file events, which can be lost, and which object stores never send
_WATCH_ON_SECONDS = 5.0  # after the last wait, since a client that polls is soon back
_BLOCK_BYTES = 2 * 2**20
_FILES_PER_BLOCK = 64
_READS_AT_ONCE = 8
_RECENT_ANCHORS = 64


class Head(NamedTuple):
    snapshot: Snapshot
    state: QueueState


@dataclass(eq=False)
class Block:
    """Rows as they were read. A protocol may keep its encoding of them in `encoded`, under its own name."""

    chunk: Chunk
    definition: Definition
    gaps: Sequence[OffsetRange] = ()  # the bucket's, at the time; a rollback changes them
    encoded: dict[str, Any] = field(default_factory=dict)


class BlockBudget:
    """Drops the least recently used blocks. Each is counted with room for its encodings."""

    def __init__(self, size_bytes: int = 192 * 2**20) -> None:
        self._room_bytes = size_bytes
        self._blocks: OrderedDict[Block, list[Block]] = OrderedDict()
        self.reading = asyncio.Semaphore(_READS_AT_ONCE)

    def add(self, block: Block, shelf: list[Block]) -> None:
        insort(shelf, block, key=_start_of)
        self._blocks[block] = shelf
        self._room_bytes -= _weight(block)
        while self._room_bytes < 0 and len(self._blocks) > 1:
            oldest, its_shelf = self._blocks.popitem(last=False)
            its_shelf.remove(oldest)
            self._room_bytes += _weight(oldest)

    def touch(self, block: Block) -> None:
        self._blocks.move_to_end(block)


class Feed:
    def __init__(self, store: TableStore, budget: BlockBudget) -> None:
        self.store, self._budget = store, budget
        self._heads, self._reads = SharedCalls[Head](), SharedCalls[Block]()
        self._shelves: dict[BucketId, list[Block]] = {}
        self._source: tuple[Definition, RowSource] | None = None
        self._head: Head | None = None
        self._waiters: set[asyncio.Future[None]] = set()
        self._watcher: asyncio.Task[None] | None = None
        self._woken = asyncio.Event()
        self._waited_at = 0.0
        self._merging = asyncio.Lock()
        self._recent_anchors = deque[Anchor](maxlen=_RECENT_ANCHORS)

    async def latest(self) -> Head:
        """Holds every commit that anyone had acknowledged before this call."""
        return self._publish(await self._heads.later_result("latest", partial(off_loop, self._latest)))

    async def after(self, snapshot_id: int, timeout: float) -> Head:
        """The head, as soon as it is past this snapshot, or else at the timeout."""
        head = self._head or await self.latest()
        if head.snapshot.id > snapshot_id or timeout <= 0:
            return head
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self._waiters.add(waiter)
        self._watcher = self._watcher or asyncio.create_task(self._watch())
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await waiter
        finally:
            self._waiters.discard(waiter)
            self._waited_at = loop.time()
        return self._head or head

    async def block(self, head: Head, bucket_id: BucketId, offset: int) -> Block:
        """The block with an offset below the bucket's end. It may begin earlier, and end later than `head`.

        A block with no rows is a jump to its start. Raises OffsetGoneError.
        """
        if (block := self.block_at_hand(head, bucket_id, offset)) is not None:
            return block
        return await self._reads.result((bucket_id, offset), partial(self._load, head, bucket_id, offset))

    def block_at_hand(self, head: Head, bucket_id: BucketId, offset: int) -> Block | None:
        shelf = self._shelves.get(bucket_id, [])
        index = bisect_right(shelf, offset, key=_start_of) - 1
        if index < 0 or 0 <= offset < head.state.range_of(bucket_id).start:
            return None
        block = shelf[index]
        is_outdated = block.definition is not self.store.definition or block.gaps != head.state.gaps_of(
            bucket_id
        )
        if offset >= block.chunk.end or is_outdated:
            return None
        self._budget.touch(block)
        return block

    async def read(self, head: Head, bucket_id: BucketId, offset: int) -> Chunk:
        """Some rows from an offset below the bucket's end, with all columns; or no rows, which is a jump."""
        chunk = (await self.block(head, bucket_id, offset)).chunk
        if not len(chunk.rows):
            return chunk
        count = min(chunk.end, head.state.range_of(bucket_id).end) - offset
        return Chunk(bucket_id, offset, chunk.rows.slice(offset - chunk.start, count))

    async def anchor_for(self, head: Head, offsets: Offsets, previous: Anchor) -> Anchor:
        """The anchor of offsets that were read at `head`. For a reader that keeps up, this reads nothing."""
        if all(offset == head.state.range_of(bucket_id).end for bucket_id, offset in offsets.items()):
            return Anchor.at(head.snapshot)
        return await off_loop(anchor_for, self.store, offsets, previous)

    async def check_anchor(self, anchor: Anchor, what: str, remedy: str) -> None:
        """Raise HistoryMismatchError unless the table's history has the anchor."""
        if anchor.snapshot_id and anchor not in self._recent_anchors:
            await off_loop(check_anchor, self.store, anchor, what, remedy)

    def wake(self) -> None:
        """Look for a commit now."""
        self._woken.set()

    def release_waiters(self, error: Exception | None = None) -> None:
        waiters, self._waiters = self._waiters, set()
        for waiter in waiters:
            if waiter.done():
                continue
            if error is None:
                waiter.set_result(None)
            else:
                waiter.set_exception(error)

    async def close(self) -> None:
        self.release_waiters()
        if watcher := self._watcher:
            watcher.cancel()
            await asyncio.wait([watcher])

    def _publish(self, head: Head) -> Head:
        if self._head is None or head.snapshot.id > self._head.snapshot.id:
            self._head = head
            self._recent_anchors.append(Anchor.at(head.snapshot))
            self.release_waiters()
        return self._head

    async def _watch(self) -> None:
        """A failure goes to all who wait, and the next to wait starts a new watcher."""
        loop, watching = asyncio.get_running_loop(), ExitStack()
        try:
            watching.callback(self.store.storage.watch(SNAPSHOT_FOLDER, notifier(self.wake)))
            while self._waiters or loop.time() - self._waited_at < _WATCH_ON_SECONDS:
                self._woken.clear()
                self._publish(await off_loop(self._poll))
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await self._woken.wait()
        except Exception as error:  # noqa: BLE001 - handed to all who wait
            self.release_waiters(error)
        finally:
            self._watcher = None
            watching.close()

    def _poll(self) -> Head:
        snapshot = self.store.snapshots.poll()
        try:
            return self._checked(Head(snapshot, self.store.state(snapshot)))
        except QueueTablesError:
            return self._latest()

    def _latest(self) -> Head:
        return self._checked(Head(*self.store.latest()))

    def _checked(self, head: Head) -> Head:
        self.store.require_offsets(head.state)
        return head

    async def _load(self, head: Head, bucket_id: BucketId, offset: int) -> Block:
        # A primary-key table's initial state comes from a merge that stays open between reads.
        async with self._merging if offset < 0 else nullcontext(), self._budget.reading:
            block = await off_loop(self._read_block, self._publish(head), bucket_id, offset)
        if len(block.chunk.rows):
            self._budget.add(block, self._shelves.setdefault(bucket_id, []))
        return block

    def _read_block(self, head: Head, bucket_id: BucketId, offset: int) -> Block:
        definition = self.store.definition
        if self._source is None or self._source[0] is not definition:
            self._source = definition, self.store.frozen(definition).kind.row_source(definition.visible.names)
        end = head.state.range_of(bucket_id).end
        pieces, size_bytes = list[pa.Table](), 0
        for chunk in self._source[1].read(head.snapshot, bucket_id, offset, end, _FILES_PER_BLOCK):
            if not len(chunk.rows):
                if pieces:
                    break
                return Block(chunk, definition)
            pieces.append(chunk.rows)
            size_bytes += chunk.rows.get_total_buffer_size()
            if size_bytes >= _BLOCK_BYTES:
                break
        rows = pa.concat_tables(pieces).combine_chunks() if pieces else self._source[1].schema.empty_table()
        return Block(Chunk(bucket_id, offset, rows, size_bytes), definition, head.state.gaps_of(bucket_id))


def _start_of(block: Block) -> int:
    return block.chunk.start


def _weight(block: Block) -> int:
    rows = block.chunk.rows
    bytes_per_row = 128 + sum(len(name) + 8 for name in rows.column_names)  # what JSON adds
    return 3 * block.chunk.held_bytes + len(rows) * bytes_per_row + 16_384
