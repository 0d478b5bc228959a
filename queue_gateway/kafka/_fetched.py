"""Where a connection's fetches have left its client, and in which history of each table.

A client keeps its offsets in memory. If a table is replaced, or restored from an older copy, and grows past them,
the client would skip the rows before them. So it is told that its offset is out of range, as a broker tells it
of a log that has become shorter, and it may not commit that offset either.
"""

from collections.abc import Iterable
from typing import NamedTuple
from weakref import ReferenceType, ref

from kio.schema.errors import ErrorCode

from queue_async.threads import off_loop
from queue_gateway._feed import Feed, Head
from queue_gateway.kafka._errors import RefusalError, logger
from queue_tables.core.read.anchors import NO_ANCHOR, Anchor, anchor_for, is_in_history
from queue_tables.engine import BucketId


class _Place(NamedTuple):
    offset: int
    table_identity: str
    anchor: Anchor
    feed: ReferenceType[Feed]  # a feed has one history, so only another needs a check
    was_refused: bool = False

    async def is_in(self, feed: Feed) -> bool:
        """Whether the offset counts in the history that the table has now."""
        if self.feed() is feed:
            return True
        is_same_table = self.table_identity == feed.store.schemas.identity
        return is_same_table and await off_loop(is_in_history, feed.store, self.anchor)


class Fetched:
    """The offset at which a connection's last fetch from each partition ended, even one that found nothing."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, BucketId], _Place] = {}

    def place(self, feed: Feed, bucket_id: BucketId) -> _Place | None:
        return self._places.get((feed.store.name, bucket_id))

    async def note(self, feed: Feed, head: Head, bucket_id: BucketId, offset: int) -> None:
        """The client has the records before `offset`, or is about to be sent them."""
        store, last = feed.store, self.place(feed, bucket_id)
        if not offset:  # the start of any history
            self._places.pop((store.name, bucket_id), None)
            return
        if last is None or last.feed() is not feed:
            # The head may be much later than this partition's rows, and a copy without it may have them all.
            anchor = await off_loop(anchor_for, store, {bucket_id: offset}, NO_ANCHOR)
        elif last.offset != offset:
            anchor = await feed.anchor_for(head, {bucket_id: offset}, NO_ANCHOR)
        else:
            return
        self._places[store.name, bucket_id] = _Place(offset, store.schemas.identity, anchor, ref(feed))

    async def check(self, feed: Feed, bucket_id: BucketId, offset: int) -> None:
        """Refuse, once, to go on from an offset of another history. A client that has moved is believed."""
        place = self.place(feed, bucket_id)
        if place is None or place.offset != offset or place.was_refused:
            return
        if await place.is_in(feed):
            self._places[feed.store.name, bucket_id] = place._replace(feed=ref(feed))
            return
        self._places[feed.store.name, bucket_id] = place._replace(was_refused=True)
        raise _refusal(feed, offset, "It goes on as its `auto.offset.reset` says.")


async def check_commit(connections: Iterable[Fetched], feed: Feed, bucket_id: BucketId, offset: int) -> None:
    """Refuse an offset that a client's connections have reached only in another history.

    A client commits on one connection and fetches on another, and clients may share a name. So one that has
    reached the offset in this history is enough.
    """
    places = (connection.place(feed, bucket_id) for connection in connections)
    reached = [place for place in places if place is not None and 0 < offset <= place.offset]
    if reached and not any([await place.is_in(feed) for place in reached]):
        raise _refusal(feed, offset, "It was not committed.")


def _refusal(feed: Feed, offset: int, outcome: str) -> RefusalError:
    message = (
        f"A Kafka client's offset {offset} is from before {feed.store.name} was created again, or restored from an "
        f"older copy. {outcome}"
    )
    logger.warning("%s", message)
    return RefusalError(ErrorCode.offset_out_of_range, message)
