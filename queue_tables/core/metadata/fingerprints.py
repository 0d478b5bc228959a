"""The fingerprints of expired snapshots, which tell whether an old position counts in this table's history.

They are kept in pages of four bytes for each snapshot id. A zero means "not known", so a lost page or a lost
update only skips a check.
"""

import struct
import zlib
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby

from queue_tables.errors import StorageError
from queue_tables.format.snapshot import Snapshot
from queue_tables.storage import Storage

_FOLDER = "queue/fingerprints"
_PAGE_IDS = 4096
_KEPT_PAGES = 1024
_PAGE = struct.Struct(f"<{_PAGE_IDS}I")


class ExpiredFingerprints:
    """The stored pages of one table's fingerprints."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def get(self, snapshot_id: int) -> int | None:
        page, index = divmod(snapshot_id, _PAGE_IDS)
        return self._read(page)[index] or None

    def record(self, snapshots: Iterable[Snapshot]) -> None:
        """Call it before they expire. A failure is passed over, as expiry has to work on a full disk."""
        with suppress(StorageError):
            for page, members in groupby(snapshots, lambda snapshot: snapshot.id // _PAGE_IDS):
                entries = self._read(page)
                if page >= _KEPT_PAGES and not any(entries):
                    self._storage.discard([_path(page - _KEPT_PAGES)])
                for snapshot in members:
                    entries[snapshot.id % _PAGE_IDS] = snapshot.fingerprint
                self._storage.replace(_path(page), zlib.compress(_PAGE.pack(*entries), 1), durable=True)

    def _read(self, page: int) -> list[int]:
        with suppress(zlib.error, struct.error):  # missing, or damaged: zlib has a checksum
            data = self._storage.read(_path(page)) or b""
            return list(_PAGE.unpack(zlib.decompressobj().decompress(data, _PAGE.size + 1)))
        return [0] * _PAGE_IDS


def _path(page: int) -> str:
    return f"{_FOLDER}/v1-{page}"
