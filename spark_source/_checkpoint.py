"""The offsets that Spark keeps in a query's checkpoint.

Spark compares them as text, so equal positions must be written alike. It never stores the initial offset and
asks for it again on a replay, so that one is a constant, and the first batch's end records where it began.
"""

from typing import Any, NamedTuple

from queue_tables import InvalidArgumentError, UnsupportedFeatureError
from queue_tables.core.metadata.documents import offsets_from_json, offsets_to_json
from queue_tables.core.read.anchors import NO_ANCHOR, Anchor, anchor_for, check_anchor
from queue_tables.core.read.search import Offsets
from queue_tables.engine import BucketId, TableStore

Document = dict[str, Any]

_VERSION = 1
INITIAL: Document = {"version": _VERSION}


class Checkpoint(NamedTuple):
    offsets: Offsets  # the next to read
    began_at: Offsets | None = None  # only at the end of the first batch
    anchor: Anchor = NO_ANCHOR  # when encoding, that of the batch before

    def encode(self, store: TableStore) -> Document:
        document = {**INITIAL, "table": store.schemas.identity, "offsets": _canonical(self.offsets)}
        document["anchor"] = list(anchor_for(store, self.offsets, self.anchor))
        return document if self.began_at is None else {**document, "began_at": _canonical(self.began_at)}

    @classmethod
    def decode(cls, store: TableStore, document: Document) -> "Checkpoint":
        try:
            if document["version"] > _VERSION:
                raise UnsupportedFeatureError(
                    f"The checkpoint has format version {document['version']}. Upgrade queue_tables."
                )
            identity, offsets = document["table"], offsets_from_json(document["offsets"])
            began_at = offsets_from_json(document["began_at"]) if "began_at" in document else None
            anchor = Anchor.from_json(document.get("anchor"))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InvalidArgumentError(
                f"The checkpoint is damaged or belongs to another source: it holds {document!r:.200}. "
                "Use a new checkpointLocation."
            ) from error
        if identity != store.schemas.identity:
            raise InvalidArgumentError(
                f"The checkpoint belongs to another table, or {store.name} was dropped and created again. "
                "Use a new checkpointLocation."
            )
        check_anchor(store, anchor, "The checkpoint", "Use a new checkpointLocation, and choose its `start`.")
        return cls(offsets, began_at, anchor)


def batch_range(store: TableStore, start: Document, end: Document) -> tuple[Offsets, Offsets]:
    last = Checkpoint.decode(store, end)
    if start == INITIAL and last.began_at is not None:
        return last.began_at, last.offsets
    return Checkpoint.decode(store, start).offsets, last.offsets


def _canonical(offsets: Offsets) -> dict[str, int]:
    moved: dict[BucketId, int] = {key: offset for key, offset in offsets.items() if offset}
    return offsets_to_json(moved)
