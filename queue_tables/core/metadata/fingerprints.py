"""The fingerprints of expired snapshots, which tell whether an old position counts in this table's history.

They are kept in pages of four bytes for each snapshot id. A zero means "not known", so a lost page or a lost
update only skips a check. A table with a journal also has pages with each writer's last commit in each snapshot.
"""

import json
import struct
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import groupby

from queue_tables.core.metadata.commit_marks import Cut
from queue_tables.core.metadata.schemas import Schemas
from queue_tables.format.snapshot import Snapshot
from queue_tables.storage import Storage
from queue_tables.storage.base import DiskFullError

_FOLDER = "queue/fingerprints"
_PAGE_IDS = 4096
_COMMITS_PAGE_IDS = 512
_KEPT_PAGES = 1024
_PAGE = struct.Struct(f"<{_PAGE_IDS}I")


class ExpiredFingerprints:
    """The stored pages of one table's fingerprints."""

    def __init__(self, storage: Storage, schemas: Schemas) -> None:
        self._storage, self._schemas = storage, schemas

    def get(self, snapshot_id: int) -> int | None:
        page, index = divmod(snapshot_id, _PAGE_IDS)
        return self._read(page)[index] or None

    def last_commits(self, snapshot_id: int) -> Mapping[int, int] | None:
        stored = self._read_commits(snapshot_id // _COMMITS_PAGE_IDS).get(str(snapshot_id))
        return None if stored is None else {int(writer): number for writer, number in stored.items()}

    def record(self, snapshots: Iterable[Snapshot]) -> None:
        """Call it before they expire. Only a full disk is passed over, as expiry has to work there."""
        snapshots = list(snapshots)
        with suppress(DiskFullError):
            if self._schemas.definition.has_journal or any(map(Cut.of, snapshots)):
                self.record_commits(snapshots)
            for page, members in groupby(snapshots, lambda snapshot: snapshot.id // _PAGE_IDS):
                entries = self._read(page)
                if page >= _KEPT_PAGES and not any(entries):
                    self._storage.discard([_path(page - _KEPT_PAGES)])
                for snapshot in members:
                    entries[snapshot.id % _PAGE_IDS] = snapshot.fingerprint
                self._storage.replace(_path(page), zlib.compress(_PAGE.pack(*entries), 1), durable=True)

    def record_commits(self, snapshots: Iterable[Snapshot]) -> None:
        for page, members in groupby(snapshots, lambda snapshot: snapshot.id // _COMMITS_PAGE_IDS):
            stored = self._read_commits(page)
            if page >= _KEPT_PAGES and not stored:
                self._storage.discard([_commits_path(page - _KEPT_PAGES)])
            text = json.dumps(stored | {str(one.id): Cut.last_commits_of(one) for one in members})
            self._storage.replace(_commits_path(page), zlib.compress(text.encode(), 1), durable=True)

    def _read_commits(self, page: int) -> dict[str, Mapping[int, int]]:
        with suppress(zlib.error):
            return dict(json.loads(zlib.decompress(self._storage.read(_commits_path(page)) or b"")))
        return {}

    def _read(self, page: int) -> list[int]:
        with suppress(zlib.error, struct.error):  # missing, or damaged: zlib has a checksum
            data = self._storage.read(_path(page)) or b""
            return list(_PAGE.unpack(zlib.decompressobj().decompress(data, _PAGE.size + 1)))
        return [0] * _PAGE_IDS


def _commits_path(page: int) -> str:
    return f"{_FOLDER}/v2-commits-{page}"


def _path(page: int) -> str:
    return f"{_FOLDER}/v1-{page}"
