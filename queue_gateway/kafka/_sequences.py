"""Idempotent produce: a producer numbers its batches in each partition, and each is stored once, in order.

The last batches' numbers are stored in the commit that stores their rows, so they hold across restarts and
between gateways.
"""

from dataclasses import dataclass
from typing import Any

from kio.schema.errors import ErrorCode

from queue_gateway._append_requests import Appended
from queue_gateway.kafka._batches import BatchHeader
from queue_gateway.kafka._errors import RefusalError
from queue_tables.engine import Placement

_REMEMBERED_BATCHES = 5  # as many as a client may have in flight
_SEQUENCES = 2**31


@dataclass(slots=True)
class SequenceCheck:
    """The idempotency check of one batch, by its producer's epoch and sequence number.

    The stored value is the epoch, then the sequence, size and first offset of each recent batch. A producer without
    one may start at any sequence, as its key may have expired or the topic have been created anew, unless it is
    known to have sent an earlier batch that may not have been stored.
    """

    header: BatchHeader
    partition: int
    follows_unstored: bool

    @property
    def key(self) -> str:
        return f"kafka/{self.header.producer_id}/{self.partition}"

    def check(self, stored: Any | None, /) -> Appended | None:
        header = self.header
        if stored is None:
            is_next = header.base_sequence == 0 or not self.follows_unstored
        elif header.producer_epoch < stored[0]:
            raise RefusalError(
                ErrorCode.invalid_producer_epoch, "A newer epoch of this producer has written."
            )
        elif header.producer_epoch > stored[0]:
            is_next = header.base_sequence == 0
        else:
            for sequence, count, offset in stored[1]:
                if (sequence, count) == (header.base_sequence, header.record_count):
                    return Appended(0, Placement.in_one_bucket(self.partition, offset, count))
            sequence, count, _ = stored[1][-1]
            is_next = header.base_sequence == (sequence + count) % _SEQUENCES
        if not is_next:
            raise RefusalError(
                ErrorCode.out_of_order_sequence_number, "An earlier batch of this producer is not stored."
            )
        return None

    def new_value(self, stored: Any | None, appended: Appended, /) -> Any:
        header = self.header
        earlier = stored[1] if stored is not None and stored[0] == header.producer_epoch else []
        first_offset = appended.placement.first_offset_in(self.partition)
        batch = [header.base_sequence, header.record_count, first_offset]
        return [header.producer_epoch, [*earlier, batch][-_REMEMBERED_BATCHES:]]
