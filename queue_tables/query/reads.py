"""A table's rows, now or as they were."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc

from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.pins.snapshot_leases import SnapshotLease
from queue_tables.core.read.search import surviving_expiry
from queue_tables.errors import MissingFileError, NotFoundError
from queue_tables.query.as_of import AsOf

_READ_AT_ONCE_BYTES = 4 * 2**20  # quicker than writing a hold


class Read:
    """An append table's read is planned again if its files go. A keyed table's holds its snapshot instead."""

    def __init__(
        self, store: TableStore, columns: Iterable[str] | None, filter: pc.Expression | None, moment: AsOf
    ) -> None:
        self._store, self._moment, self._is_latest = store, moment, moment.is_now
        self._live = surviving_expiry(store, self._find_files)
        self._scan = store.kind.scan(moment.definition(store, self._live.snapshot), columns, filter)

    def table(self) -> pa.Table:
        try:
            return self._scan.read(self._scan.plan(self._live))
        except MissingFileError:
            if not self._store.definition.is_keyed:
                raise
        with self._held(surviving_expiry(self._store, self._find_files)) as hold:
            return self._scan.read(self._scan.plan(hold.live))

    def stream(self) -> pa.RecordBatchReader:
        spans = self._scan.plan(self._live)
        if not self._store.definition.is_keyed:
            return pa.RecordBatchReader.from_batches(self._scan.schema, self._scan.batches(spans))
        if sum(file.size_bytes for span in spans for file in span.files) <= _READ_AT_ONCE_BYTES:
            return self.table().to_reader()
        batches = self._held_batches()
        next(batches)  # takes the hold now, and makes closing the generator release it
        return pa.RecordBatchReader.from_batches(self._scan.schema, batches)

    def _held_batches(self) -> Iterator[pa.RecordBatch | None]:
        with self._held(self._live) as hold:
            yield None
            for batch in self._scan.batches(self._scan.plan(hold.live)):
                hold.renew()
                yield batch

    @contextmanager
    def _held(self, live: LiveFiles) -> Iterator[SnapshotLease]:
        hold = SnapshotLease(self._store, live, may_move_on=self._is_latest)
        try:
            if not self._is_latest:  # raises if it went just before the hold
                AsOf(None if self._moment.tag else live.snapshot.id, self._moment.tag).find(self._store)
            yield hold
        except MissingFileError as error:
            if hold.live.snapshot.id >= self._store.snapshots.gate.look() or not hold.has_lapsed():
                raise
            raise NotFoundError(
                f"Snapshot {hold.live.snapshot.id} of {self._store.name} expired during this read, which paused "
                "for hours, or whose clock jumped. Read again."
            ) from error
        finally:
            hold.release()

    def _find_files(self) -> LiveFiles:
        return (
            self._store.latest_files()
            if self._is_latest
            else self._store.files(self._moment.find(self._store))
        )
