"""Finding the snapshot that a user means by an id, a tag, a time or a watermark."""

from datetime import datetime
from typing import NamedTuple

from queue_tables.arguments import checked_integer
from queue_tables.core.metadata.definition import Definition
from queue_tables.core.metadata.schemas import schema_id_after
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.pins.tags import read_tags, require_tag
from queue_tables.core.read.search import first_reaching_watermark, snapshot_at_time
from queue_tables.errors import InvalidArgumentError, NotFoundError
from queue_tables.format.snapshot import Snapshot
from queue_tables.times import to_ms

Point = int | str | datetime  # a snapshot's id, a tag's name or a time


class AsOf(NamedTuple):
    """A point in a table's history, given by at most one of these fields. With none, it is the present."""

    snapshot: int | None = None
    tag: str | None = None
    timestamp: datetime | None = None
    watermark: datetime | None = None

    @classmethod
    def at(cls, what: str, point: Point) -> "AsOf":
        if isinstance(point, datetime):
            return cls(timestamp=point)
        if isinstance(point, str):
            return cls(tag=point)
        if not hasattr(point, "__index__") or getattr(point, "ndim", 0) > 0:
            raise InvalidArgumentError(
                f"`{what}` must be a snapshot id, a tag's name or a datetime, not {point!r:.80}."
            )
        return cls(snapshot=point)

    @property
    def is_now(self) -> bool:
        return all(value is None for value in self)

    def find(self, store: TableStore) -> Snapshot:
        if len(given := [name for name, value in self._asdict().items() if value is not None]) > 1:
            raise InvalidArgumentError(f"Give `{given[0]}` or `{given[1]}`, not both.")
        if self.snapshot is not None:
            return _kept_or_tagged(store, checked_integer("snapshot", self.snapshot, 1))
        if self.tag is not None:
            return require_tag(store, self.tag).snapshot
        if self.timestamp is not None:
            return snapshot_at_time(store, to_ms("timestamp", self.timestamp))
        head = store.snapshots.refresh()
        if self.watermark is None:
            return head
        watermark_ms, earliest = to_ms("watermark", self.watermark), store.snapshots.earliest_id()
        found = first_reaching_watermark(store, watermark_ms, earliest, head.id)
        if found is None:
            raise NotFoundError(f"The watermark of {store.name} has not reached {self.watermark}.")
        if found.id == earliest > 1 and found.watermark != watermark_ms:
            raise NotFoundError(
                f"The snapshots of {store.name} from before its watermark passed {self.watermark} have expired. "
                "Use tags to look back so far."
            )
        return found

    def definition(self, store: TableStore, found: Snapshot) -> Definition:
        """The past is read with the columns that it had."""
        return store.schemas.refresh() if self.is_now else store.schemas.definition_of(schema_id_after(found))


def _kept_or_tagged(store: TableStore, snapshot_id: int) -> Snapshot:
    try:
        return store.snapshots.require(snapshot_id)
    except NotFoundError:
        for tag in read_tags(store):
            if tag.snapshot.id == snapshot_id:
                return tag.snapshot
        raise
