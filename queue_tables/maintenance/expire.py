"""Expiring snapshots, and deleting the files that only they needed.

The order is what makes it safe: publish the intent, read the pins again, keep the change records, publish the
boundary, read the tags, and only then delete.

Nothing that the first surviving snapshot or a tag uses is deleted, whatever the expired snapshots say; one of them
could be a stray from a writer that slept. A run that is cut short leaves only garbage, which the next one takes.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from queue_tables.core.groups.consumer_pins import ConsumerPin, read_consumer_pins
from queue_tables.core.groups.lapsing import lapse_pins
from queue_tables.core.groups.pinning import sync_pin_files
from queue_tables.core.metadata.clock import SKEW_MS, timeline_of
from queue_tables.core.metadata.manifests import manifest_path
from queue_tables.core.metadata.snapshots import snapshot_path
from queue_tables.core.metadata.state import STATE_PROPERTY, derived_state_path
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.kept_changes import ChangeIndex, is_older
from queue_tables.errors import CorruptFileError, FencedError, HistoryMismatchError, MissingFileError
from queue_tables.format.snapshot import Snapshot
from queue_tables.maintenance.forgetting import remove_emptied_folders
from queue_tables.maintenance.references import (
    data_paths,
    leased_and_tagged_paths,
    metadata_paths,
    paths_in_use,
)
from queue_tables.runtime import Deadline

_LOOK_AT_CHANGES_SECONDS = 600.0
_SLACK = 0.1  # expire in batches, by letting the oldest snapshot run over by this part of the limit
# On an object store a run costs some twenty requests however little it expires, so a few snapshots wait longer.
_REMOTE_BATCH, _REMOTE_SLACK = 10, 3


class _SnapshotLimits(NamedTuple):
    """How many snapshots the options keep, and for how long."""

    least: int
    most: int
    retained_ms: int


class Expiry:
    """One table's snapshot expiry. The *survivor* is the first snapshot that a run of it keeps."""

    def __init__(self, store: TableStore) -> None:
        self._store, self._snapshots = store, store.snapshots
        self._cleaned_to = 0  # every snapshot below this is known to be gone
        self._next_look_at_changes = 0.0

    def is_due(self, head: Snapshot) -> bool:
        """Whether the options call for expiry. While they do not, this makes no requests."""
        _, limits = self._limits()
        if head.id <= limits.least:
            return False
        first = self._cleaned_to = self._cleaned_to or self._first_stored()
        count = head.id - first + 1
        if count <= limits.least:
            return False
        if count > limits.most + int(limits.most * _SLACK):
            return True
        timeline = timeline_of(self._store, head)

        def are_over(batch: int, slack: float) -> bool:
            if count - limits.least < batch:
                return False
            successor = self._snapshots.get(first + batch)
            age_ms = timeline.now_ms - (timeline.snapshot_ms(successor) if successor else 0)
            return age_ms >= limits.retained_ms * (1 + slack)

        if not are_over(1, _SLACK):
            return False
        return not self._store.storage.remote or are_over(_REMOTE_BATCH, 0) or are_over(1, _REMOTE_SLACK)

    def wanted_survivor(self, head: Snapshot, retain: int | None) -> int:
        """The first snapshot to keep, by `retain` or else by the options, before pins are considered."""
        own, limits = self._limits()
        if retain is not None and limits == own:
            return head.id - retain + 1
        low, high = max(1, head.id - limits.most + 1), head.id - max(limits.least, retain or 0) + 1
        # A snapshot's age counts from its successor, because until then readers were still starting on it.
        timeline = timeline_of(self._store, head)
        cutoff_ms = timeline.now_ms - limits.retained_ms
        young_id = self._snapshots.first(lambda one: timeline.snapshot_ms(one) > cutoff_ms, low + 1, high)
        return min(high, young_id - 1)

    def next_survivor(self, wanted: int) -> int | None:
        """How far one bounded step towards `wanted` can go, or None if there is nothing to do.

        Pins that stand in the way lapse here, if they are past the bound.
        """
        first = self._cleaned_to = self._first_stored()
        store, pins = self._store, read_consumer_pins(self._store)
        if lapse_pins(store, pins, wanted):
            pins = read_consumer_pins(store)
        limit = store.definition.options.expire_limit
        survivor = max(min(wanted, first + limit, _lowest_pin(store, pins)), self._snapshots.boundary.look())
        return survivor if survivor > first else None

    def expire_to(self, survivor_id: int) -> int:
        """Expire the snapshots before one. Returns how many went: none if a pin or another process came first."""
        store, snapshots, first = self._store, self._snapshots, self._cleaned_to
        head = snapshots.refresh()
        survivor = snapshots.get(survivor_id)
        if survivor is None:
            return 0
        if STATE_PROPERTY not in survivor.properties:
            store.head_at(survivor)  # its state follows from those that are about to go
        snapshots.write_hint("LATEST", head.id, durable=True)  # Paimon would believe a hint that has expired
        snapshots.boundary.publish_intent(survivor_id)
        pins = read_consumer_pins(store)
        if _lowest_pin(store, pins) < survivor_id:
            return 0
        if any(pin.state and pin.state.is_pin_lapsed for pin in pins):
            sync_pin_files(store)
        expired = range(first, survivor_id)
        with suppress(CorruptFileError):
            snapshots.prefetch(expired)
        store.kind.keep_changes(survivor)
        snapshots.expired.record(filter(None, map(self._readable, expired)))
        store.schemas.check_identity()
        snapshots.boundary.publish_boundary(survivor_id)
        try:
            kept = paths_in_use(store, survivor) | leased_and_tagged_paths(store)
        except MissingFileError:
            if snapshots.boundary.look() == survivor_id:
                raise
            return 0
        parts = store.runtime.map(self._garbage_of, expired, store.storage.read_width)
        data_files = self._deleted_data(survivor).union(*(data for data, _ in parts)) - kept
        other_files = set().union(*(metadata for _, metadata in parts)) - kept
        store.storage.delete(sorted(data_files))
        store.storage.delete(sorted(other_files))
        remove_emptied_folders(store, data_files | other_files)
        store.schemas.check_identity()  # a later table of this name would have these same paths
        store.storage.delete([snapshot_path(snapshot_id) for snapshot_id in expired])
        snapshots.write_hint("EARLIEST", survivor_id, durable=False)
        self._cleaned_to = survivor_id
        return len(expired)

    def is_trim_due(self, head: Snapshot) -> bool:
        """Whether some kept changes are past their retention. It seldom looks, as expiry drops them too."""
        store, now = self._store, self._store.runtime.monotonic()
        has_expired_any = self._snapshots.boundary.last_seen > 1
        if not store.definition.keeps_changes or not has_expired_any or now < self._next_look_at_changes:
            return False
        self._next_look_at_changes = now + _LOOK_AT_CHANGES_SECONDS
        timeline, retention_ms = timeline_of(store, head), store.definition.options.change_retention_ms
        return any(is_older(file, retention_ms, timeline) for file in ChangeIndex(store).read().all_files())

    def trim_changes(self) -> None:
        """Drop the kept changes that are past their retention."""
        with self._store.storage.freeing_space():
            self._store.kind.keep_changes(None)

    def mend_latest_hint(self) -> None:
        """A process that stalled can write a hint that has expired meanwhile, and Paimon would believe it."""
        snapshots = self._snapshots
        hint = snapshots.read_hint("LATEST")
        if hint is not None and hint < snapshots.boundary.look():
            snapshots.write_hint("LATEST", snapshots.refresh().id, durable=True)

    def _limits(self) -> tuple[_SnapshotLimits, _SnapshotLimits]:
        """The snapshots' own limits, and those with `changelog.*`. We keep a changelog by keeping its snapshot."""
        options = self._store.definition.options
        own = _SnapshotLimits(options.min_snapshots, options.max_snapshots, options.snapshot_retained_ms)
        changelog = options.min_changelogs, options.max_changelogs, options.changelog_retained_ms
        return own, _SnapshotLimits(*map(max, own, changelog))

    def _first_stored(self) -> int:
        hint = self._snapshots.read_hint("EARLIEST") or 1
        if self._store.storage.read(snapshot_path(hint)) is None:
            hint = min(self._snapshots.stored_ids(), default=hint)
        return hint

    def _readable(self, snapshot_id: int) -> Snapshot | None:
        with suppress(CorruptFileError):
            return self._snapshots.get(snapshot_id)
        return None

    def _garbage_of(self, snapshot_id: int) -> tuple[set[str], set[str]]:
        """The data files that a snapshot removed, and its metadata, as far as they can still be told.

        Damage to a snapshot must not keep it from expiring. What it hides is left to orphan clean-up.
        """
        data: set[str] = set()
        metadata: set[str] = set()
        with suppress(MissingFileError, CorruptFileError):
            if snapshot := self._snapshots.cached(snapshot_id) or self._snapshots.peek(snapshot_id):
                data = self._deleted_data(snapshot)
                metadata = set(map(manifest_path, snapshot.manifest_lists))  # in case the next line fails
                metadata = metadata_paths(self._store, snapshot)
                if STATE_PROPERTY not in snapshot.properties:
                    metadata.add(derived_state_path(snapshot))
        return data, metadata

    def _deleted_data(self, snapshot: Snapshot) -> set[str]:
        if snapshot.commit_kind != "APPEND":
            with suppress(MissingFileError, CorruptFileError):
                entries = self._store.manifests.delta(snapshot)
                return data_paths(self._store, (entry.file for entry in entries if entry.is_delete))
        return set()


def drop_unused_consumer_ids(store: TableStore) -> None:
    """Apply `consumer.expiration-time`."""
    expiration_ms = store.definition.options.consumer_expiration_ms
    if expiration_ms is not None:
        store.schemas.check_identity()  # the IDs of a later table of this name are not ours to drop
        now_ms = store.runtime.now_ms()
        for pin in read_consumer_pins(store):
            if pin.state is not None and pin.updated_ms > now_ms + SKEW_MS:
                with suppress(FencedError, HistoryMismatchError):
                    pin.consumer_id.update(lambda same: same, Deadline(store.runtime))  # it ages from now
            elif pin.updated_ms < now_ms - expiration_ms:
                pin.consumer_id.drop_if_unused_since(now_ms - expiration_ms, Deadline(store.runtime))


def _first_needed(store: TableStore, pin: ConsumerPin) -> int | None:
    """To stream an overwrite, Paimon reads the files that it removed, which only the snapshot before it keeps."""
    pinned = pin.pinned_snapshot
    if pin.state is None and pinned and store.definition.options.streams_overwrites:
        snapshot = store.snapshots.get(pinned)
        if snapshot and snapshot.commit_kind == "OVERWRITE" and pinned > store.snapshots.boundary.look():
            return pinned - 1
    return pinned


def _lowest_pin(store: TableStore, pins: Iterable[ConsumerPin]) -> int:
    pinned = (_first_needed(store, pin) for pin in pins)
    return min((snapshot_id for snapshot_id in pinned if snapshot_id is not None), default=2**63)
