"""One open table: its storage and what has been read from it."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

from msgspec.structs import replace

from queue_tables.core.metadata.cache import Cache
from queue_tables.core.metadata.commit_marks import CommitMark, decode_commit_marks
from queue_tables.core.metadata.decisions import warehouse_of
from queue_tables.core.metadata.definition import Definition
from queue_tables.core.metadata.documents import decode_document
from queue_tables.core.metadata.forgotten import ForgottenPartitions
from queue_tables.core.metadata.head import Head
from queue_tables.core.metadata.journal import Journal
from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.local_times import LocalTimes
from queue_tables.core.metadata.manifests import Manifests
from queue_tables.core.metadata.schemas import Schemas
from queue_tables.core.metadata.snapshots import Snapshots, snapshot_path
from queue_tables.core.metadata.state import STATE_FOLDER, STATE_PROPERTY, QueueState
from queue_tables.errors import (
    HistoryMismatchError,
    MissingFileError,
    OffsetGoneError,
    StorageError,
    UnsupportedFeatureError,
)
from queue_tables.format.file_names import check_content, written_ms
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.format.snapshot import Snapshot
from queue_tables.names import checked_full_name, folder_of
from queue_tables.storage import Storage

if TYPE_CHECKING:
    from queue_tables.kinds.base import TableKind

T = TypeVar("T")

_MAX_REPLAYED_SNAPSHOTS = 8


class WriterIdentity:
    """The name under which one process commits to a table. Its threads queue on `lock` rather than race."""

    def __init__(self, token: str) -> None:
        self.id, self.sequence = token, 0
        self.lost_a_race_at = float("-inf")
        self.lock, self.process_id = threading.Lock(), os.getpid()


class _Shared:
    """The changing parts that a store shares with its frozen views."""

    def __init__(self, writer: WriterIdentity) -> None:
        self.writer, self.files = writer, LiveFiles()


class TableStore:
    """An open table: its storage, and the metadata that has been read from it.

    It is safe to share between threads. Everything cached is immutable, except for which snapshot is the head.
    """

    def __init__(
        self,
        storage: Storage,
        name: str,
        schemas: Schemas,
        kind: "Callable[[TableStore], TableKind]",
        open_store: "Callable[[Storage, str], TableStore]",
    ) -> None:
        self.storage, self.runtime, self.name = storage, storage.runtime, name
        self.schemas, self._kind, self._open_store = schemas, kind, open_store
        storage.guard(self.schemas.check_identity)
        self.snapshots = Snapshots(storage, self.schemas)
        self.journal = Journal(storage, self.schemas, self.snapshots)
        self.manifests = Manifests(storage)
        self.forgotten = ForgottenPartitions(storage, schemas.definition)
        self._local_times = LocalTimes(storage)
        self._shared = _Shared(WriterIdentity(self.runtime.token()))
        self.commit_listeners: set[Callable[[], None]] = set()  # which must not block
        self._frozen: Definition | None = None
        self._states: Cache[int, QueueState] = Cache(20_000)
        self._decoded: Cache[str, QueueState] = Cache(1)  # by text, as a snapshot read ahead may lose its id
        self._marks: Cache[str, list[CommitMark]] = Cache(2)
        self._side_files: Cache[str, QueueState] = Cache(2)

    @property
    def definition(self) -> Definition:
        """It follows the snapshots that any thread sees, so read it once, or use `frozen`."""
        return self._frozen or self.schemas.definition

    @property
    def kind(self) -> "TableKind":
        return self._kind(self)

    def neighbour(self, name: str) -> "TableStore":
        """Open another table of the same warehouse."""
        name = checked_full_name(name)
        return self._open_store(warehouse_of(self.storage).child(folder_of(name)), name)

    def frozen(self, definition: Definition | None = None) -> Self:
        """A view whose definition stays this one, or the newest that is known now."""
        view = object.__new__(type(self))
        vars(view).update(vars(self))  # several times faster than `copy`, and each commit makes one
        view._frozen = definition or self.schemas.definition
        return view

    @property
    def writer(self) -> WriterIdentity:
        if self._shared.writer.process_id != os.getpid():  # a forked child must not pass for its parent
            self._shared.writer = WriterIdentity(self.runtime.token())
        return self._shared.writer

    @property
    def known_commit_number(self) -> int:
        """That of the last head that this process has seen."""
        return self.journal.commit_number

    def note_commit(self) -> None:
        """Tell the listeners that a writer has made a commit, or a reader has found one."""
        for listener in tuple(self.commit_listeners):
            listener()

    def head(self) -> Head:
        """The latest head. It holds every commit that was acknowledged before this call, or that was decided."""
        head = self.journal.refresh(self.head_at)
        with suppress(StorageError):  # not every reader may write
            return self.finish_barrier(head)
        return head

    def finish_barrier(self, head: Head) -> Head:
        """Create the snapshot of a barrier that follows `head`, whose writer may have died. Returns the head then.

        Otherwise whoever looks would take its rows for lost and send them again, and the next writer store both.
        """
        if (barrier := self.journal.barrier_after(head)) is None:
            return head
        self.snapshots.create_for_another(barrier, head.snapshot)
        return self.journal.refresh(self.head_at)

    def poll_head(self, read_ahead: Callable[[Sequence[Snapshot]], None] | None = None) -> Head:
        """Like `head`, but costs one GET while nothing happens, and may be late to notice clean-up."""
        return self.journal.poll(self.head_at, read_ahead)

    def known_head(self) -> Head:
        """The last head that this process has seen, which usually takes no request."""
        return self.journal.known_head(self.head_at)

    def head_at(self, snapshot: Snapshot) -> Head:
        """The table as of a snapshot, or as of a later one if it expires under us."""
        return self._despite_expiry(self.head_of, snapshot)

    def head_of(self, snapshot: Snapshot) -> Head:
        return Head(snapshot, self.state(snapshot), self.schemas.commit_number_of(snapshot))

    def may_journal(self) -> bool:
        """Whether it can have a journal now. Another process may have upgraded it since we last looked."""
        if not self.schemas.definition.may_journal and not self.definition.is_keyed:
            self.snapshots.refresh()
        return self.schemas.definition.may_journal

    def journal_head(self) -> Head | None:
        """The latest head, if it has entries. Without a journal it reads no state, which is dear if Paimon's."""
        if not self.schemas.has_journal(self.snapshots.head) and not self.schemas.has_journal(
            self.snapshots.refresh()
        ):
            return None
        head = self.head()
        return head if head.entries else None

    def committed_definition(self) -> Definition:
        """The newest definition, even if its change is only in a snapshot, and has no file of its own yet."""
        self.snapshots.refresh()
        return self.schemas.refresh()

    def require_version_2(self, feature: str) -> None:
        """Makes a request only for a table that looks too old, as another process may have upgraded it."""
        if self.definition.options.format_version < 2:
            self.committed_definition().require_version_2(feature)

    def latest(self) -> tuple[Snapshot, QueueState]:
        """The latest snapshot, and the state after the journal's entries."""
        head = self.head()
        return head.snapshot, head.state

    def known_state(self) -> QueueState:
        """The state of the last known head, which usually takes no request."""
        return self.known_head().state

    def state_of(self, live: LiveFiles) -> QueueState:
        return self.state(live.snapshot) if live.head is None else live.head.state

    def latest_watermark_ms(self) -> int | None:
        head = self.journal_head()
        return self.snapshots.head.watermark if head is None else head.watermark_ms

    def latest_files(self) -> LiveFiles:
        """The files with every acknowledged row, those of the journal included."""
        head = self.journal_head()
        return self.files_from(self.snapshots.head) if head is None else self.files_at(head)

    def latest_snapshot_files(self) -> LiveFiles:
        """For maintenance, which leaves the journal's rows alone."""
        return self.files_from(self.snapshots.refresh())

    def known_files(self) -> LiveFiles:
        return self.files_at(self.known_head())

    def files_at(self, head: Head) -> LiveFiles:
        """The files of a head, or of a later one if it has been cut or has expired since."""
        if not head.entries:
            return self.files_from(head.snapshot)
        live = self.journal.files
        if live is None or live.head is None or live.snapshot.id != head.snapshot.id:
            live = self.files_from(self.snapshots.head)
        if live.snapshot.id != head.snapshot.id:
            return self.known_files()
        if live.head is None or live.head.commit_number < head.commit_number:
            live = self.journal.files = live.as_of(head)
        return live

    def commit_marks(self, snapshot_id: int, path: str) -> list[CommitMark]:
        if marks := self._marks.get(path):
            return marks
        data, described = self.storage.require(path), self.storage.describe(path)
        check_content(described, data)
        return self._marks.put(path, decode_commit_marks(snapshot_id, data, described))

    def files_from(self, snapshot: Snapshot) -> LiveFiles:
        """The files of a snapshot, or of a later one if it expires under us."""
        return self._despite_expiry(self.files, snapshot)

    def files(self, snapshot: Snapshot) -> LiveFiles:
        known = self._shared.files
        between = range(known.snapshot.id + 1, snapshot.id)
        is_near = known.snapshot.id < snapshot.id and len(between) < _MAX_REPLAYED_SNAPSHOTS
        files = known.moved_to(
            snapshot, self.manifests, self.snapshots.all_cached(between) if is_near else None
        )
        if snapshot.id > self._shared.files.snapshot.id:
            self._shared.files = files
        return files

    def dated(self, file: DataFile) -> DataFile:
        """The file with its time in UTC. Only one that Paimon wrote can differ, and may take a request."""
        if file.creation_ms is None or file.inline is not None or written_ms(file.name) is not None:
            return file
        return replace(
            file, creation_ms=self._local_times.utc_ms(self.definition.path_of(file), file.creation_ms)
        )

    def state(self, snapshot: Snapshot) -> QueueState:
        if not snapshot.id:
            return QueueState()
        state = self._states.get(snapshot.id)
        if state is None:
            is_ours = STATE_PROPERTY in snapshot.properties
            state = self.stored_state(snapshot) if is_ours else self.kind.derived_state(snapshot)
            self.remember_state(snapshot, state)
        return state

    def cached_state(self, snapshot_id: int) -> QueueState | None:
        return self._states.get(snapshot_id)

    def remember_state(self, snapshot: Snapshot, state: QueueState) -> None:
        self.schemas.note_buckets(state.most_buckets)
        self._states.put(snapshot.id, state, weight=100 + len(state.offsets) + len(state.writers))

    def stored_state(self, snapshot: Snapshot) -> QueueState:
        def build(body: dict[str, Any]) -> QueueState:
            return self._side_file(body.get("side_file")).overlaid(body)

        text, path = snapshot.properties[STATE_PROPERTY], self.storage.describe(snapshot_path(snapshot.id))
        return self._decoded.get(text) or self._decoded.put(text, decode_document(text.encode(), path, build))

    def side_file_path(self, snapshot: Snapshot) -> str | None:
        """The side file that a snapshot names, which need not exist any more."""
        if STATE_PROPERTY not in snapshot.properties:
            return None
        data, path = snapshot.properties[STATE_PROPERTY].encode(), snapshot_path(snapshot.id)
        name = decode_document(data, self.storage.describe(path), lambda body: body.get("side_file"))
        return None if name is None else f"{STATE_FOLDER}/{name}"

    def require_offsets(self, state: QueueState) -> None:
        if self.definition.bucket_limit < 1:
            problem = f"has no buckets of its own (bucket={self.definition.options.buckets})"
        elif not state.has_offsets:
            problem = self.kind.why_no_offsets
        else:
            return
        raise UnsupportedFeatureError(
            f"Table {self.name} {problem}, so its rows have no offsets. It can be read, but not used as a "
            "queue. Copy it into a new table with `write(old.scan())`."
        )

    def check_not_rewritten(self, state: QueueState, snapshot_id: int, what: str, remedy: str) -> None:
        """Raise HistoryMismatchError if offsets as of a snapshot mean nothing in a later state."""
        if snapshot_id < state.rewritten_at:
            raise HistoryMismatchError(
                f"{what} is from before snapshot {state.rewritten_at} of table {self.name}, and cannot go on "
                f"through it: {self.kind.why_rewritten}. {remedy}"
            )

    def check_no_rows_lost(self, offsets: Mapping[BucketId, int], since: int, what: str, remedy: str) -> None:
        """Raise HistoryMismatchError if a repair after snapshot `since` has given up rows ahead of `offsets`."""
        if since < (state := self.known_state()).lost_rows_at and (count := state.gap_rows_ahead(offsets)):
            raise HistoryMismatchError(
                f"{what} would skip rows of table {self.name} that a repair gave up, {count:,} in all. {remedy}"
            )

    def bucket_count(self) -> int:
        """With dynamic buckets, how many are in use as of the last known snapshot."""
        if not self.definition.is_dynamic:
            return self.definition.bucket_limit
        state = self.known_state()
        return 1 + max((bucket_id.bucket for bucket_id in (*state.offsets, *state.horizons)), default=0)

    def offset_gone(self, bucket_id: BucketId, offset: int, earliest: int) -> OffsetGoneError:
        partition, head = self.definition.partition_of(bucket_id), self.snapshots.head
        if forgotten := self._despite_expiry(
            lambda one: self.forgotten.find(self.state(one), bucket_id), head
        ):
            earliest = forgotten.offsets.end  # it may have been forgotten during the read
        return OffsetGoneError(self.name, partition, bucket_id.bucket, offset, earliest)

    def _despite_expiry(self, read: Callable[[Snapshot], T], snapshot: Snapshot) -> T:
        while True:
            try:
                return read(snapshot)
            except MissingFileError:
                if (head := self.snapshots.refresh()).id == snapshot.id:
                    raise
                snapshot = head

    def _side_file(self, name: str | None) -> QueueState:
        if name is None:
            return QueueState()
        state = self._side_files.get(name)
        if state is None:
            path = f"{STATE_FOLDER}/{name}"
            state = decode_document(
                self.storage.require(path), self.storage.describe(path), QueueState().overlaid
            )
        return self._side_files.put(name, state)
