"""The times of Paimon's data files and tags, which Java stores as its local time, without the zone.

The zone is found from when the store says that the file was written, since zones differ by quarters of an hour.
A copy looks younger than it is, so a time can come out up to 26 hours late, but not early.
"""

import posixpath

from queue_tables.core.metadata.cache import Cache
from queue_tables.storage import Storage

EASTMOST_MS, WESTMOST_MS = -14 * 3_600_000, 12 * 3_600_000  # what takes a zone's time to UTC

_QUARTER_MS = 900_000
_WRITING_MS = 60_000  # how long after its stored time a file may be finished


class LocalTimes:
    """A converter of local times to UTC. It lists a folder once for all the files that are in it by then."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._modified_ms: Cache[str, int] = Cache(100_000)

    def utc_ms(self, path: str, local_ms: int) -> int:
        """The time that Paimon noted on writing the file at `path`."""
        modified_ms = self._modified_ms.get(path)
        if modified_ms is None:
            listed = {file.path: file.modified_ms for file in self._storage.walk(posixpath.dirname(path))}
            for one, time_ms in listed.items():
                self._modified_ms.put(one, time_ms)
            modified_ms = listed.get(path, 2**62)  # a file that has gone gets the latest reading
        quarters = -((local_ms + _WRITING_MS - modified_ms) // _QUARTER_MS)
        return local_ms + min(max(quarters * _QUARTER_MS, EASTMOST_MS), WESTMOST_MS)
