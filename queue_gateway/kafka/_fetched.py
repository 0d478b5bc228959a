"""Where a connection's fetches have left its client, and in which history of each table.

A client keeps its offsets in memory. If a table is replaced, or restored from an older copy, and grows past them,
the client would skip the rows before them. So it is told that its offset is out of range, as a broker tells it
of a log that has become shorter.
"""

from typing import NamedTuple
from weakref import ReferenceType, ref

from kio.schema.errors import ErrorCode

from queue_gateway._feed import Feed, Head
from queue_gateway.kafka._errors import RefusalError, logger
from queue_tables.errors import HistoryMismatchError
from queue_tables.format.manifest import BucketId
from queue_tables.log.anchors import Anchor


class _Place(NamedTuple):
    offset: int
    table_identity: str
    anchor: Anchor
    feed: ReferenceType[Feed]  # a feed has one history, so only another needs a check


class Fetched:
    """The offset after the last records that a connection was sent from each partition."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, BucketId], _Place] = {}

    async def note(self, feed: Feed, head: Head, bucket_id: BucketId, offset: int) -> None:
        """The client is about to be sent the records before `offset`."""
        anchor = await feed.anchor_for(head, {bucket_id: offset}, Anchor())
        self._places[feed.log.name, bucket_id] = _Place(offset, feed.log.schemas.identity, anchor, ref(feed))

    async def check(self, feed: Feed, bucket_id: BucketId, offset: int) -> None:
        """Refuse, once, to go on from an offset of another history. A client that has moved is believed."""
        name = feed.log.name
        place = self._places.get((name, bucket_id))
        if place is None or place.offset != offset or place.feed() is feed:
            return
        what, remedy = f"A Kafka client's offset {offset}", "It goes on as its `auto.offset.reset` says."
        try:
            if place.table_identity != feed.log.schemas.identity:
                raise HistoryMismatchError(f"{what} is from before {name} was created again. {remedy}")
            await feed.check_anchor(place.anchor, what, remedy)
        except HistoryMismatchError as error:
            del self._places[name, bucket_id]
            logger.warning("%s", error)
            raise RefusalError(ErrorCode.offset_out_of_range, str(error)) from None
        self._places[name, bucket_id] = place._replace(feed=ref(feed))
