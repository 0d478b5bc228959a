"""What a producer reports once rows are durable."""

from typing import Any, NamedTuple


class Ack(NamedTuple):
    """Where a record is stored. `partition` is empty without partitions; `offset` is None with a primary key."""

    partition: dict[str, Any]
    bucket: int
    offset: int | None
    snapshot: int


class BatchAck(NamedTuple):
    """How many rows a batch had, and the snapshot that holds them all, or None for an empty batch."""

    rows: int
    snapshot: int | None


class LastCommit(NamedTuple):
    """What a producer ID has committed: its last snapshot, its rows in all, and its last marker."""

    snapshot: int
    rows: int
    marker: Any
