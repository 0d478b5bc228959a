"""Keeping a key's changes in order across a rescale, which moves the key to another bucket.

A reader finishes all that its buckets had before the rescale, and only then reads anything later.
"""

from collections.abc import Collection
from contextlib import suppress

from queue_tables.core.metadata.changes import InitialPosition
from queue_tables.core.metadata.schemas import schema_id_after
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.kept_changes import ChangeIndex
from queue_tables.core.read.search import Offsets
from queue_tables.errors import MissingFileError
from queue_tables.format.manifest import BucketId
from queue_tables.format.snapshot import Snapshot


class Rescales:
    """The rescales of a primary-key table that one reader has found, in its snapshots and its kept changes."""

    def __init__(self, store: TableStore) -> None:
        self._store = store
        self._ends: dict[int, Offsets] = {}  # by snapshot id
        self._searched_schema_id = 0

    def limited(self, offsets: Offsets, ends: Offsets, head: Snapshot) -> Offsets:
        """`ends`, or the ends at the first rescale that one of those buckets has yet to reach."""
        if not self._store.kind.rescale_moves_rows or not ends:
            return ends
        self._search(head)
        for snapshot_id in sorted(self._ends):
            if before := self._unread_before(snapshot_id, offsets, ends):
                return {key: min(end, ends[key]) for key, end in before.items()}
        return ends

    def _unread_before(self, snapshot_id: int, offsets: Offsets, keys: Collection[BucketId]) -> Offsets:
        ends = self._ends[snapshot_id]

        def is_before(key: BucketId) -> bool:
            initial = InitialPosition.of(offset := offsets.get(key, 0))
            return initial.snapshot_id < snapshot_id if initial else offset < ends.get(key, 0)

        return {key: ends.get(key, 0) for key in keys if is_before(key)}

    def _search(self, head: Snapshot) -> None:
        snapshots, schemas, newest_id = self._store.snapshots, self._store.schemas, schema_id_after(head)
        if newest_id <= self._searched_schema_id:
            return
        earliest_id = snapshots.earliest_id()
        earliest = snapshots.get(earliest_id)
        first_id = max(self._searched_schema_id, earliest.schema_id if earliest else 0)
        for schema_id in range(first_id + 1, newest_id + 1):
            after, before = schemas.get(schema_id).options, schemas.get(schema_id - 1).options
            if after.get("bucket") != before.get("bucket"):
                with suppress(MissingFileError):  # it has expired
                    if snapshot := snapshots.get(self._first_under(schema_id, earliest_id, head)):
                        self._ends[snapshot.id] = self._store.state(snapshot).ends()
        self._ends |= ChangeIndex(self._store).read().rescales  # last, for those that expired meanwhile
        self._searched_schema_id = newest_id

    def _first_under(self, schema_id: int, low: int, head: Snapshot) -> int:
        return self._store.snapshots.first(lambda one: schema_id_after(one) >= schema_id, low, head.id)
