"""Keeping one snapshot's files for a long read that cannot be planned again, as a tag would.

A hold is written before a look at the expiry boundary, and expiry reads the holds after publishing it. What a
hold spares is left to orphan clean-up. One that is not renewed lapses, so a reader that dies keeps nothing.
"""

import os
from contextlib import suppress

from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import AccessDeniedError, CorruptFileError
from queue_tables.format.snapshot import Snapshot

_FOLDER = "queue/holds"
_LAPSES_AFTER_MS = 6 * 3_600_000
_RENEW_AFTER_SECONDS = 600.0


class SnapshotLease:
    """A reader without permission to write goes on without one."""

    def __init__(
        self, store: TableStore, live: LiveFiles, *, may_move_on: bool, is_shared: bool = False
    ) -> None:
        """With `may_move_on`, a later snapshot is held if this one has just expired.

        A shared hold is one file for all who share its snapshot. Nobody releases it, so it is left to lapse.
        """
        self._store, self.live = store, live
        self._token = None if is_shared else store.runtime.token()
        self._process_id = os.getpid()
        self._write()
        while may_move_on and self.live.snapshot.id < store.snapshots.gate.look():
            self.live = store.latest_files()
            self._write()

    def renew(self) -> None:
        if self._store.runtime.monotonic() - self._written_at > _RENEW_AFTER_SECONDS:
            self._write()

    def has_lapsed(self) -> bool:
        return self._store.storage.read(self._path) is None

    def release(self) -> None:
        """A forked child leaves the hold to its parent, who may still be reading."""
        if self._token is not None and self._process_id == os.getpid():
            self._store.storage.discard([self._path])

    @property
    def _path(self) -> str:
        name = self._token or f"snapshot-{self.live.snapshot.id}"
        return f"{_FOLDER}/v1-{name}"

    def _write(self) -> None:
        self._written_at = self._store.runtime.monotonic()
        with suppress(AccessDeniedError):
            self._store.storage.replace(self._path, self.live.snapshot.to_json(), durable=False)


def read_holds(store: TableStore) -> list[Snapshot]:
    """The snapshots that are held. Holds that have lapsed are deleted."""
    held, now_ms = [], store.runtime.now_ms()
    for file in store.storage.walk(_FOLDER):
        if abs(now_ms - file.modified_ms) > _LAPSES_AFTER_MS:
            store.storage.discard([file.path])
        elif data := store.storage.read(file.path):
            with suppress(CorruptFileError):  # a power cut took its content, and its reader too
                held.append(Snapshot.from_json(data, file.path))
    return held
