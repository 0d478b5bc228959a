"""The blocking face of a table."""

import logging
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from queue_tables.arguments import check_flags, check_type, checked_integer, checked_seconds
from queue_tables.core.commit.draft import Draft
from queue_tables.core.commit.protocol import CommitDeadline, commit
from queue_tables.core.groups.consumer_group import ConsumerGroup
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.search import Start, checked_start
from queue_tables.errors import (
    AggregateError,
    InvalidArgumentError,
    NotFoundError,
    StorageError,
    UnsupportedFeatureError,
    VerificationError,
)
from queue_tables.forks import import_lock
from queue_tables.format.row_kinds import DEFAULT_KIND
from queue_tables.kinds import open_store
from queue_tables.maintenance.maintainer import Maintenance, MaintenanceReport
from queue_tables.maintenance.removal import drop_partitions, roll_back
from queue_tables.maintenance.repair import repair
from queue_tables.maintenance.tagging import delete_tag, tag_snapshot
from queue_tables.maintenance.verify import find_faults
from queue_tables.query.as_of import AsOf, Point
from queue_tables.query.reads import Read
from queue_tables.query.system_tables import SystemTables
from queue_tables.query.table_info import TableInfo
from queue_tables.schema import alterations
from queue_tables.storage import Storage
from queue_tables.times import to_datetime, to_ms
from queue_tables.writer.planning import Overwrite
from queue_tables.writer.table_writer import TableWriter

if TYPE_CHECKING:
    from queue_tables.keyed.getter import Getter

_LONGEST_LIFETIME = timedelta(days=365_250)

_logger = logging.getLogger("queue_tables")


class Table(SystemTables, TableInfo):
    """A topic, and a Paimon table. Get one from a `Catalog`. It can be shared by threads, and pickled."""

    def __init__(self, store: TableStore) -> None:
        self._store = store
        self._maintenance = Maintenance(store)
        self._writers: dict[bool, TableWriter] = {}  # by whether it adds columns
        self._getter: Getter | None = None

    def __repr__(self) -> str:
        return f"<Table {self.name} at {self.location}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._store.storage, self.name, self._store.schemas.identity)

    def write(
        self,
        data: Any,
        kind: str = DEFAULT_KIND,
        *,
        bucket: int | None = None,
        overwrite: bool = False,
        partition: Mapping[str, Any] | None = None,
        force: bool = False,
        add_columns: bool = False,
    ) -> int | None:
        """Store rows in one durable commit, and return its snapshot id, or None if there was nothing to do.

        `data` is any Arrow table or stream, a DataFrame, a dict or an iterable of dicts. One bad row stores
        nothing. `overwrite` replaces all rows, or those of a `partition`; unless forced, it refuses to remove
        rows that a consumer ID has yet to read. `add_columns` adds those that the table lacks.
        """
        store = self._store
        check_flags(overwrite=overwrite, force=force, add_columns=add_columns)
        if partition is not None and not overwrite:
            raise InvalidArgumentError(
                "`partition` says what to overwrite. Pass `overwrite=True`, or leave it out."
            )
        if partition is not None:
            store.definition.partition_test(partition)  # refuses a bad one before any row is read
        if (writer := self._writers.get(add_columns)) is None:
            writer = self._writers[add_columns] = TableWriter(store, adds_columns=add_columns)
        try:
            stager, pieces = writer.check(data, kind)
        except StorageError as error:  # from the look for a newer schema
            raise CommitDeadline(store).abandon(error) from error
        staged = stager.stage(pieces, None if bucket is None else stager.check_bucket(bucket))
        if not overwrite and not staged.row_count:
            return None
        replacing = Overwrite(partition, force=force) if overwrite else None
        committed = writer.append(staged, replacing=replacing, is_last=True)
        self._maintenance.after_write()
        return committed.snapshot_id

    def read(
        self,
        columns: Iterable[str] | None = None,
        filter: pc.Expression | None = None,
        *,
        snapshot: int | None = None,
        tag: str | None = None,
        timestamp: datetime | None = None,
        watermark: datetime | None = None,
    ) -> pa.Table:
        """The rows, bucket after bucket, each in offset or key order.

        The past has the columns that it had: a snapshot, a tag, a time, or the first snapshot to reach a watermark.
        """
        return Read(self._store, columns, filter, AsOf(snapshot, tag, timestamp, watermark)).table()

    def scan(
        self,
        columns: Iterable[str] | None = None,
        filter: pc.Expression | None = None,
        *,
        snapshot: int | None = None,
        tag: str | None = None,
        timestamp: datetime | None = None,
        watermark: datetime | None = None,
    ) -> pa.RecordBatchReader:
        """The same rows as `read`, streamed. Merging and expiry meanwhile do not disturb it."""
        return Read(self._store, columns, filter, AsOf(snapshot, tag, timestamp, watermark)).stream()

    def changes(self, start: Point, end: Point | None = None) -> pa.Table:
        """What changed after `start` up to `end`, with a `_kind` column. Each is a snapshot id, a time or a tag.

        From or to a tag that is the net difference. Otherwise it is every record that a consumer got.
        """
        with import_lock:
            from queue_tables.query.increments import read_changes
        return read_changes(self._store, start, end)

    def get(self, key: Mapping[str, Any]) -> dict[str, Any] | None:
        """The row with this primary key as of the latest commit, or None."""
        getter = self._keyed("get", is_fresh=False)  # the getter looks for new commits itself
        try:
            row = getter.get(key)
        except (AggregateError, UnsupportedFeatureError):  # a value may need a column that was just widened
            if getter.definition is self._store.definition:
                raise
            return self.get(key)
        return row if getter.definition is self._store.definition else self.get(key)

    def get_many(self, keys: Any) -> list[dict[str, Any] | None]:
        """A row or None for each key. `keys` is anything that `write` takes, with the key's columns."""
        return list(self._keyed("get_many").get_many(keys))

    def lookup_join(
        self,
        rows: Any,
        on: str | Iterable[str] | Mapping[str, str] | None = None,
        *,
        columns: Iterable[str] | None = None,
        how: Literal["left", "inner"] = "left",
    ) -> pa.Table:
        """Add this table's `columns` to a consumer's batch or other Arrow data, by primary key, keeping its order.

        `on` names the columns of `rows` that hold the key, in the key's order or as a dict by key column.
        """
        return self._keyed("lookup_join").join(rows, on, columns, how)

    def delete(self, keys: Any = None, *, filter: pc.Expression | None = None) -> int:
        """Delete rows by primary key, or those that match a filter, in one commit. Returns how many.

        The rows are read first, so one that another writer changes meanwhile is deleted all the same.
        """
        getter = self._keyed("delete")
        if (keys is None) == (filter is None):
            raise InvalidArgumentError("`delete` takes `keys` or a `filter`.")
        found = (
            self.scan(filter=filter)
            if keys is None
            else (batch for rows in getter.existing(keys) for batch in rows.to_batches())
        )
        with import_lock:
            from queue_tables.keyed.deletions import Deletions
        deletions = Deletions(getter.store, found)
        self.write(deletions.stream())
        return deletions.count

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.scan().__arrow_c_stream__(requested_schema)

    def create_tag(
        self, name: str, snapshot: int | None = None, *, lifetime: timedelta | float | None = None
    ) -> int:
        """Keep a snapshot, by default the latest, under a name until it is deleted. Returns the snapshot's id."""
        seconds = None if lifetime is None else checked_seconds("lifetime", lifetime)
        if seconds is not None and seconds > _LONGEST_LIFETIME.total_seconds():
            raise InvalidArgumentError(
                "`lifetime` is over 1,000 years. Leave it out to keep the tag for good."
            )
        return tag_snapshot(self._store, name, snapshot, None if seconds is None else round(1000 * seconds))

    def delete_tag(self, name: str) -> None:
        """Delete a tag, and the files that only it kept."""
        delete_tag(self._store, name)

    def rollback(self, to: Point, *, force: bool = False) -> int:
        """Commit the rows as they were at a snapshot id, a tag or a time, and return the new snapshot's id.

        Offsets are not used again. Unless forced, it refuses to remove rows that a consumer ID has yet to read.
        """
        check_flags(force=force)
        return roll_back(self._store, partial(AsOf.at("to", to).files, self._store), force=force)

    def drop_partition(self, partition: Mapping[str, Any], *, force: bool = False) -> int:
        """Remove the partitions that have these values, refusing as `rollback` does. Returns the snapshot's id."""
        check_flags(force=force)
        return drop_partitions(self._store, self._store.definition.partition_test(partition), force=force)

    def add_column(self, name: str, type: Any, *, options: Mapping[str, object] | None = None) -> None:
        """Earlier rows have null in it. `options` may say how a primary-key table merges it."""
        alterations.add_columns(
            self._store, {_checked_text("name", name): type}, {} if options is None else options
        )

    def rename_column(self, old: str, new: str) -> None:
        """Its values stay. Producers that are open may go on using the old name."""
        alterations.rename_column(self._store, _checked_text("old", old), _checked_text("new", new))

    def drop_column(self, name: str) -> None:
        """A later column of the same name starts empty. Snapshots and tags from before still show it."""
        alterations.drop_column(self._store, name)

    def widen_column(self, name: str, type: Any) -> None:
        """Change a column to a type that holds all its values, or let it be null."""
        alterations.widen_column(self._store, _checked_text("name", name), type)

    def set_options(self, options: Mapping[str, object]) -> None:
        """Change options; None restores the default. Those that the stored rows depend on are refused."""
        with self._store.storage.freeing_space():  # a shorter retention is one way off a full disk
            alterations.set_options(self._store, options)

    def upgrade(self) -> None:
        """Move the table to the newest format version, which earlier releases refuse. No row is rewritten."""
        alterations.upgrade(self._store)

    def rescale(self, buckets: int, *, force: bool = False) -> None:
        """Change the number of buckets. Offsets and consumers' positions stay.

        Keys move to other buckets, so unless forced it refuses while a consumer ID is behind.
        """
        check_flags(force=force)
        alterations.rescale(self._store, self._maintenance, buckets, force=force)

    def reset_watermark(self, to: datetime | None = None) -> datetime | None:
        """Set the watermark, also to an earlier time, and return it. Open producers and consumers follow.

        By default it goes back to its last value that is not beyond the clock by `queue.watermark-max-lead`.
        """
        watermark_ms = None if to is None else to_ms("to", to)

        def reset(draft: Draft) -> int | None:
            if watermark_ms is None:
                draft.reset_watermark_if_ahead()
            else:
                draft.reset_watermark(watermark_ms)
            return draft.watermark

        return to_datetime(commit(self._store, reset).result)

    def compact(self, full: bool = False) -> int:
        """Merge small files now; with `full`, into as few as their target size allows. Returns how many."""
        check_flags(full=full)
        return self._maintenance.compact(full=full)

    def expire_snapshots(self, retain: int | None = None) -> int:
        """Expire snapshots by the table's options, or all but the last `retain`. Returns how many went.

        What a tag holds always stays, as does what a consumer ID pins within `queue.max-pinned-snapshots`.
        """
        return self._maintenance.expire(None if retain is None else checked_integer("retain", retain, 1))

    def remove_orphans(self, older_than: timedelta | float | None = None) -> int:
        """Delete files that no snapshot names and that are older than this or `queue.orphan-age`."""
        age_ms = self._store.definition.options.orphan_age_ms
        if older_than is not None:
            age_ms = int(1000 * checked_seconds("older_than", older_than, allow_zero=True))
        return self._maintenance.sweep(age_ms)

    def maintain(self) -> MaintenanceReport:
        """Do all the maintenance that is due. Writers do this by themselves, unless `write-only` is set."""
        return self._maintenance.catch_up()

    def verify(self) -> None:
        """Read the whole table afresh. Raises VerificationError, naming each fault."""
        if faults := find_faults(_same_log(self._store.storage, self.name, self._store.schemas.identity)):
            raise VerificationError(self.name, faults)

    def repair(self) -> int:
        """After Paimon has committed over an uncut journal, add the journal's rows after its. Returns how many."""
        return repair(_same_log(self._store.storage, self.name, self._store.schemas.identity))

    def reset_consumer(
        self, consumer_id: str, to: Start, *, force: bool = False, create: bool | None = None
    ) -> bool:
        """Move a consumer ID. `to` is like a consumer's `start`. `force` fences running members.

        An ID that does not exist is created, and then the result is True. That logs a warning unless you pass
        `create=True`; with `create=False` it raises NotFoundError instead.
        """
        check_flags(force=force, create=False if create is None else create)
        group, start = ConsumerGroup(self._store, consumer_id), checked_start("to", to)
        is_new = group.check_creation(is_allowed=create is not False)
        group.reset(start, force=force)
        if is_new and create is None:
            _logger.warning(
                "Created consumer ID %r of %s, which holds back retention until it is deleted. If you meant to, "
                "pass create=True.",
                consumer_id,
                self.name,
            )
        return is_new

    def delete_consumer(self, consumer_id: str, *, force: bool = False) -> None:
        """Forget a consumer ID's position, and release what it holds back."""
        check_flags(force=force)
        self._store.schemas.check_identity()
        ConsumerGroup(self._store, consumer_id).delete(force=force)

    def delete_producer(self, producer_id: str) -> None:
        """Forget what a named producer committed. If it runs again, it starts from nothing."""
        check_type("producer_id", producer_id, str, "text")

        def forget(draft: Draft) -> None:
            if producer_id not in draft.state.producers:
                raise NotFoundError(f"Table {self.name} has no producer ID {producer_id!r}.")
            draft.editor.put("producers", producer_id, None)
            draft.editor.put("watermarks", producer_id, None)

        commit(self._store, forget)

    def _keyed(self, action: str, *, is_fresh: bool = True) -> "Getter":
        if not self._store.definition.is_keyed:
            raise InvalidArgumentError(f"`{action}` needs a primary key, and table {self.name} has none.")
        if is_fresh:
            self._store.snapshots.poll()
        if self._getter is None or self._getter.definition is not self._store.definition:
            with import_lock:
                from queue_tables.keyed.getter import Getter
            self._getter = Getter(self._store.frozen())
        return self._getter


def store_of(table: Table) -> TableStore:
    """For the producer, the consumer and Spark, which are built on the engine."""
    if not isinstance(table, Table):
        raise InvalidArgumentError(f"Expected a Table, such as `catalog.table(name)`, not {table!r:.80}.")
    return table._store


def maintenance_of(table: Table) -> Maintenance:
    """The handle's own, so that all who use it take turns and share what it has learned."""
    return table._maintenance


def _checked_text(what: str, name: str) -> str:
    if not isinstance(name, str):
        raise InvalidArgumentError(f"`{what}` must be a column's name, not {name!r:.80}.")
    return name


def _same_log(storage: Storage, name: str, identity: str) -> TableStore:
    """Open a table afresh, but not a later one of the same name."""
    store = open_store(storage, name)
    if store.schemas.identity != identity:
        raise store.schemas.dropped()
    return store


def _reopen(storage: Storage, name: str, identity: str) -> Table:
    return Table(_same_log(storage, name, identity))
