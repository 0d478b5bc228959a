"""The change records of a primary-key table that have outlived their snapshots, and the index that lists them.

Invariant: expiry stores the index before it publishes its boundary, and a kept file is deleted only once the index
has dropped it. So a reader that misses a snapshot or a file finds the records in a newer index, unless they are
gone. `keyed/keeping.py` fills and trims it.

It all lies under `queue/`, which Paimon's clean-up leaves alone, and under the table's identity, which keeps a
dropped namesake's expiry away from it.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from queue_tables.core.datafiles.commit_times import index_of_mark, read_marks
from queue_tables.core.metadata.changes import InitialPosition
from queue_tables.core.metadata.clock import Timeline
from queue_tables.core.metadata.documents import (
    bucket_text,
    decode_document,
    encode_document,
    offsets_from_json,
    offsets_to_json,
    parse_bucket_text,
)
from queue_tables.core.metadata.snapshots import Snapshots
from queue_tables.core.metadata.state import OffsetRange, QueueState
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.metadata.versioned_document import VersionedDocument
from queue_tables.core.read.anchors import NO_ANCHOR, Anchor, is_in_history
from queue_tables.errors import CorruptFileError, MissingFileError
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.format.snapshot import Snapshot
from queue_tables.format.statistics import EMPTY_STATS
from queue_tables.runtime import Deadline

_FOLDER = "queue/changes"
_FILE_FIELDS = ("name", "size_bytes", "schema_id", "total_buckets", "start", "row_count", "creation_ms")


class InitialState(NamedTuple):
    """A snapshot whose rows a reader begins with. Of its state, only the offsets are known for sure."""

    snapshot: Snapshot
    state: QueueState


class KeptChanges(NamedTuple):
    """One version of the index. A file knows its offsets, and its time is that of its last record."""

    files: Mapping[BucketId, Sequence[DataFile]] = {}  # in offset order
    anchor: Anchor = NO_ANCHOR  # the first snapshot whose changes have yet to be kept
    lost_through_ms: int = 0  # every record that was committed after this is still there
    rescales: Mapping[int, Mapping[BucketId, int]] = {}  # by snapshot id, the ends as of it
    states: Mapping[int, InitialState] = {}  # by snapshot id, those that consumer IDs stand in
    serial: int = 0  # rises with every swap
    sweeps: int = 0  # rises before orphans are deleted

    def all_files(self) -> Iterator[DataFile]:
        for files in self.files.values():
            yield from files

    def holding(self, bucket_id: BucketId, start: int, end: int) -> list[DataFile]:
        """The file that has the offset `start`, and those that follow it without a break towards `end`."""
        files, found = self.files.get(bucket_id, ()), []
        for file in files[bisect_right(files, start, key=attrgetter("end")) :]:
            if not file.start <= start < end:
                break
            found.append(file)
            start = file.end
        return found

    def start_before(self, bucket_id: BucketId, offset: int) -> int:
        """The first offset from which the records reach `offset` without a break."""
        for file in reversed(self.files.get(bucket_id, ())):
            if file.end >= offset:
                offset = min(offset, file.start)
        return offset

    def encode(self) -> bytes:
        fields = attrgetter(*_FILE_FIELDS)
        return encode_document(
            {
                **self._asdict(),
                "files": {bucket_text(key): list(map(fields, files)) for key, files in self.files.items()},
                "rescales": {key: offsets_to_json(ends) for key, ends in self.rescales.items()},
                "states": [
                    [snapshot.to_json().decode(), offsets_to_json(state.ends())]
                    for snapshot, state in self.states.values()
                ],
            }
        )

    @classmethod
    def decode(cls, data: bytes, path: str, folder: str) -> "KeptChanges":
        def initial(text: str, ends: dict[str, int]) -> InitialState:
            offsets = {key: OffsetRange(0, end) for key, end in offsets_from_json(ends).items()}
            return InitialState(Snapshot.from_json(text.encode(), path), QueueState(offsets))

        def build(body: dict[str, Any]) -> KeptChanges:
            files = {parse_bucket_text(text): values for text, values in body["files"].items()}
            return cls(
                {key: [kept_file(folder, key, *one) for one in values] for key, values in files.items()},
                Anchor.from_json(body["anchor"]),
                int(body["lost_through_ms"]),
                {int(key): offsets_from_json(ends) for key, ends in body["rescales"].items()},
                {one.snapshot.id: one for one in (initial(*values) for values in body["states"])},
                int(body["serial"]),
                int(body["sweeps"]),
            )

        return decode_document(data, path, build)


def kept_file(
    folder: str,
    bucket_id: BucketId,
    name: str,
    size_bytes: int,
    schema_id: int,
    total_buckets: int,
    start: int,
    row_count: int,
    time_ms: int | None,
) -> DataFile:
    file = DataFile(bucket_id, total_buckets, name, size_bytes, row_count, schema_id, EMPTY_STATS, source=1)
    return replace(file, folder=folder).placed_at(start, time_ms)


def is_older(file: DataFile, age_ms: int, timeline: Timeline) -> bool:
    """Whether all of a change file's records have reached this age."""
    return timeline.stored_ms(file.creation_ms or 0) <= timeline.now_ms - age_ms


class _IndexVersion(NamedTuple):
    """The index as a process last read it."""

    version: int = 0
    value: bytes | None = None
    kept: KeptChanges = KeptChanges()
    boundary: int = 0  # the expiry boundary that was known by then


_seen: WeakKeyDictionary[Snapshots, _IndexVersion] = WeakKeyDictionary()  # frozen views of a store share it


class ChangeIndex:
    """The way to a table's stored `KeptChanges`. Making one takes no request. Not for several threads."""

    def __init__(self, store: TableStore) -> None:
        self._store, folder = store, f"{_FOLDER}/{store.schemas.identity}"
        self.files_folder, self.index_folder = f"{folder}/files/", f"{folder}/index"
        self._document = VersionedDocument(store.storage, self.index_folder)
        self._last = _seen.get(store.snapshots, _IndexVersion())
        self._document.version, self._document.value = self._last.version, self._last.value

    @property
    def stored(self) -> KeptChanges:
        """As last seen, even if it is of a history that the table no longer has."""
        return self._last.kept

    def known(self) -> KeptChanges:
        """As last seen. It is empty after Paimon has rewritten the table or rolled it back."""
        with suppress(CorruptFileError):  # a damaged snapshot tells nothing
            if self.stored.anchor.is_set and not is_in_history(self._store, self.stored.anchor):
                return KeptChanges(serial=self.stored.serial, sweeps=self.stored.sweeps)
        return self.stored

    def recent(self) -> KeptChanges:
        """Read again only if snapshots are known to have expired since."""
        return self.read() if self._store.snapshots.boundary.last_seen > self._last.boundary else self.known()

    def read(self) -> KeptChanges:
        if not self._store.kind.offsets_in_files:
            boundary = self._store.snapshots.boundary.last_seen
            self._remember(self._document.refresh(), boundary)
        return self.known()

    def swap(self, kept: KeptChanges, deadline: Deadline) -> bool:
        """Store a successor of what was last read. False if another has been stored since."""
        planned_on, value = self._last.value, kept._replace(serial=self.stored.serial + 1).encode()
        self._document.update(lambda stored: value if stored == planned_on else None, deadline)
        self._remember(self._document.value, self._last.boundary)
        return self._document.value == value

    def overtake(self, deadline: Deadline, change: Callable[[KeptChanges], KeptChanges]) -> None:
        """Make every swap fail that is being planned now."""
        self.read()
        while not self.swap(change(self.stored), deadline):
            self.read()

    def _remember(self, value: bytes | None, boundary: int) -> None:
        kept = self.stored
        if value != self._last.value:
            kept = (
                KeptChanges.decode(value, self._document.path, self.files_folder) if value else KeptChanges()
            )
        self._last = _seen[self._store.snapshots] = _IndexVersion(
            self._document.version, value, kept, boundary
        )


def find_initial_state(store: TableStore, snapshot_id: int) -> InitialState | None:
    """None if the snapshot has expired, and no consumer ID holds it."""
    snapshot = store.snapshots.get(snapshot_id)
    if snapshot is not None and snapshot_id >= store.snapshots.boundary.last_seen:
        with suppress(MissingFileError):
            return InitialState(snapshot, store.state(snapshot))
    index = ChangeIndex(store)
    return index.known().states.get(snapshot_id) or index.read().states.get(snapshot_id)


def kept_commit_time(store: TableStore, bucket_id: BucketId, offset: int) -> int | None:
    """The stored time of a kept record, or of the held snapshot that a position is in."""
    kept = ChangeIndex(store).recent()
    if (initial := InitialPosition.of(offset)) and initial.snapshot_id in kept.states:
        return kept.states[initial.snapshot_id].snapshot.time_ms
    for file in kept.holding(bucket_id, offset, offset + 1):
        marks = read_marks(store, file)
        return marks[index_of_mark(marks, offset)].time_ms
    return None


def kept_offsets_at(
    store: TableStore,
    timeline: Timeline,
    times_ms: Sequence[int],
    first_id: int,
    starts: Mapping[BucketId, int],
) -> list[dict[BucketId, int] | None]:
    """Where the records from each of some times on begin, or None if some of those are gone.

    The times are not after that of the first snapshot, whose own records begin at `starts`.
    """
    kept, marks_by_name = ChangeIndex(store).recent(), {}

    def first_since(files: Sequence[DataFile], time_ms: int) -> Iterator[int]:
        for file in files:
            if timeline.stored_ms(file.creation_ms or 0) >= time_ms:
                if file.name not in marks_by_name:
                    marks_by_name[file.name] = read_marks(store, file)
                yield from (at for at, ms in marks_by_name[file.name] if timeline.stored_ms(ms) >= time_ms)

    def offsets_at(time_ms: int) -> dict[BucketId, int] | None:
        if kept.anchor.snapshot_id < first_id or time_ms <= timeline.stored_ms(kept.lost_through_ms):
            return None
        return {
            key: min(start, next(first_since(kept.files.get(key, ()), time_ms), start))
            for key, start in starts.items()
        }

    return list(map(offsets_at, times_ms))
