"""Keeping the snapshot that a batch DataFrame reads, where its files' rows cannot be found again elsewhere.

Spark never says when a DataFrame is done with, so the hold is left to lapse. There is one for each snapshot
rather than for each read, or a query that reads in every micro-batch would pile them up.
"""

from typing import NamedTuple

from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.pins.snapshot_leases import SnapshotLease
from queue_tables.engine import TableStore
from queue_tables.format.snapshot import Snapshot

_RENEW_AFTER_MS = 600_000


class Held(NamedTuple):
    """Travels with each task, which renews the hold."""

    snapshot: Snapshot
    since_ms: int

    def renew(self, store: TableStore) -> None:
        if store.runtime.now_ms() - self.since_ms > _RENEW_AFTER_MS:
            SnapshotLease(store, LiveFiles(self.snapshot), may_move_on=False, is_shared=True)


def hold(store: TableStore, live: LiveFiles, *, may_move_on: bool) -> tuple[LiveFiles, Held]:
    live = SnapshotLease(store, live, may_move_on=may_move_on, is_shared=True).live
    return live, Held(live.snapshot, store.runtime.now_ms())
