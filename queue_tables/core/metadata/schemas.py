"""A table's schema files, and which of them is in force.

A schema change is ordered with the commits: the snapshot that announces the new schema decides it, and its file
follows. Whoever commits next writes that file if it is still missing, so a crash leaves no change half made.
On an object store, a writer of a dropped namesake can leave its schema file here. That one is passed over, and
replaced when this table reaches its id.

A writer checks records against the schema that it knows, and trusts that for `trusted_seconds` after each look.
Most changes need no more: a record for the new schema does not fit the old one, which makes the writer look.
A change that gives a fitting record another meaning waits out that time before it returns.
"""

import hashlib

from queue_tables.core.metadata.cache import Cache
from queue_tables.core.metadata.commit_marks import COMMITS_PER_SNAPSHOT
from queue_tables.core.metadata.definition import Definition
from queue_tables.errors import NotFoundError
from queue_tables.forks import Lock
from queue_tables.format.schema import TableSchema
from queue_tables.format.snapshot import Snapshot
from queue_tables.runtime import Deadline
from queue_tables.storage import Storage

NEXT_SCHEMA_PROPERTY = "queue.next-schema"
TABLE_ID_OPTION = "queue.table-id"

# All versions that share a table must agree on these: a later one may trust for less, or wait for longer.
_LOCAL_TRUSTED_SECONDS, _REMOTE_TRUSTED_SECONDS = 0.25, 7.0


def schema_path(schema_id: int) -> str:
    return f"schema/schema-{schema_id}"


def schema_id_after(snapshot: Snapshot) -> int:
    """The schema that is in force once this snapshot exists."""
    return snapshot.schema_id + (NEXT_SCHEMA_PROPERTY in snapshot.properties)


class Schemas:
    """A table's schema versions. `identity` tells this table from an earlier or later one of the same name."""

    def __init__(self, storage: Storage, name: str) -> None:
        self._storage, self._name = storage, name
        first = storage.read(schema_path(0))
        if first is None:
            raise NotFoundError(f"There is no table {name} at {storage.location}. Create it first.")
        self._first, self._lock = first, Lock()
        self.identity = hashlib.sha256(first).hexdigest()[:16]
        self.is_dropped = False  # as of the last check
        self._most_buckets = 0  # Paimon changes their number without noting what it was
        self._known = {0: self._parse(0, first)}
        self._earlier: Cache[int, Definition] = Cache(2)
        self.trusted_seconds = _REMOTE_TRUSTED_SECONDS if storage.remote else _LOCAL_TRUSTED_SECONDS
        self.trusted_until = storage.runtime.monotonic() + self.trusted_seconds  # read it before `definition`
        self.definition = self._defined(self._newest_after(self._known[0]))

    @property
    def is_trusted(self) -> bool:
        """Whether a record may be checked against `definition` without another look."""
        return self._storage.runtime.monotonic() < self.trusted_until

    def get(self, schema_id: int) -> TableSchema:
        if schema_id not in self._known:
            self._known[schema_id] = self._parse(schema_id, self._storage.require(schema_path(schema_id)))
        return self._known[schema_id]

    def definition_of(self, schema_id: int) -> Definition:
        definition = self.definition
        return definition if schema_id == definition.schema.id else self._defined(self.get(schema_id))

    def after(self, snapshot: Snapshot) -> Definition:
        """The definition that a snapshot leaves in force.

        It alone decides whether the next commit goes through the journal, so all writers agree on that.
        """
        definition, schema_id = self.definition, schema_id_after(snapshot)
        if schema_id == definition.schema.id:
            return definition
        return self._earlier.get(schema_id) or self._earlier.put(
            schema_id, self._defined(self.get(schema_id))
        )

    def commit_number_of(self, snapshot: Snapshot) -> int:
        may_journal = self.definition.may_journal and self.after(snapshot).may_journal
        return snapshot.id * (COMMITS_PER_SNAPSHOT if may_journal else 1)

    def has_journal(self, snapshot: Snapshot) -> bool:
        return self.definition.may_journal and self.after(snapshot).has_journal

    def note_buckets(self, count: int) -> None:
        """Let readers reach this many buckets, whatever the options say."""
        if count > self.definition.bucket_limit and self.definition.options.buckets > 0:
            with self._lock:
                self._most_buckets = max(self._most_buckets, count)
                self.definition = self._defined(self.definition.schema)

    def refresh(self) -> Definition:
        started = self._storage.runtime.monotonic()
        self._put_in_force(self._newest_after(self.definition.schema))
        self.confirm(started)
        return self.definition

    def refresh_within(self, deadline: Deadline) -> Definition:
        """Like `refresh`, but outlasts a store that fails for a while."""
        return deadline.retrying(self.refresh)

    def confirm(self, as_of: float) -> None:
        """Note that `definition` has every change that was made before this time on the monotonic clock."""
        self.trusted_until = max(self.trusted_until, as_of + self.trusted_seconds)

    def follow(self, snapshot: Snapshot) -> None:
        """Make the definition at least as new as a snapshot's. Usually that takes no request."""
        if (schema_id := schema_id_after(snapshot)) > self.definition.schema.id:
            if text := snapshot.properties.get(NEXT_SCHEMA_PROPERTY):
                self._known[schema_id] = self._parse(schema_id, text.encode())
            self._put_in_force(self.get(schema_id))

    def store_announced(self, snapshot: Snapshot) -> None:
        if text := snapshot.properties.get(NEXT_SCHEMA_PROPERTY):
            schema_id, data = schema_id_after(snapshot), text.encode()
            self.check_identity()
            if not self._storage.create(schema_path(schema_id), data) and self._read(schema_id) is None:
                self.check_identity()
                self._storage.replace(schema_path(schema_id), data, durable=True)

    def check_identity(self) -> None:
        self.is_dropped = self._storage.read(schema_path(0)) != self._first
        if self.is_dropped:
            raise self.dropped()

    def dropped(self) -> NotFoundError:
        return NotFoundError(f"Table {self._name} has been dropped. If it was created again, open it again.")

    def _put_in_force(self, schema: TableSchema) -> None:
        if schema.id > self.definition.schema.id:
            self.check_identity()  # it may be the schema of a later table of this name
            with self._lock:
                if schema.id > self.definition.schema.id:
                    self.definition = self._defined(schema)

    def _defined(self, schema: TableSchema) -> Definition:
        counts = (one.options.get("bucket", "") for one in list(self._known.values()) if one.id < schema.id)
        earlier = (int(count) for count in counts if count.isdecimal())
        return Definition(self._name, schema, max([self._most_buckets, *earlier]))

    def _newest_after(self, schema: TableSchema) -> TableSchema:
        while (newer := self._read(schema.id + 1)) is not None:
            self._known[schema.id + 1] = newer
            schema = newer
        return schema

    def _read(self, schema_id: int) -> TableSchema | None:
        """None if there is no such file, or it is a namesake's."""
        if (data := self._storage.read(schema_path(schema_id))) is None:
            return None
        schema = self._parse(schema_id, data)
        if schema.options.get(TABLE_ID_OPTION) in (None, self._known[0].options.get(TABLE_ID_OPTION)):
            return schema
        self.check_identity()  # or it is we who belong to the dropped table
        return None

    def _parse(self, schema_id: int, data: bytes) -> TableSchema:
        return TableSchema.from_json(data, self._storage.describe(schema_path(schema_id)))
