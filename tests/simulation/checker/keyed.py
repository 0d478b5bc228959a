"""What a primary-key table holds at each snapshot: a dict, changed by each batch in commit order.

The live files, merged here by sequence number, must give that dict, and so must the changelog when replayed.
"""

from typing import NamedTuple

from queue_tables.core.metadata.changes import InitialPosition
from tests.simulation.checker.rows import visible
from tests.simulation.checker.violation import require


class _State(NamedTuple):
    rows: dict  # by key
    by_bucket: dict  # the same rows, by bucket and key
    told: dict  # by bucket and key, those that the changelog has told of
    changes: dict  # by bucket, every change record that it has ever had


class KeyedModel:
    """Has the methods of AppendModel. Each commit is a snapshot."""

    def __init__(self, history):
        self._history, self._options = history, history.definition.options
        self._states = {0: _State({}, {}, {}, {})}
        self._has_whole_changes = self._options.changelog_producer in ("lookup", "full-compaction")

    def apply(self, version, sent, *, overwrites):
        snapshot, schema = version.snapshot, version.schema
        before = self._states[snapshot.id - 1]
        rows = dict(self._state(self._history.rollback_target(version) or snapshot.id - 1).rows)
        if overwrites:
            rows.clear()
        for row in sent or ():
            self._merge(rows, row)
        rows = _visible(rows, schema)
        by_bucket, homes = self._merged(version, version.files.values())
        require(_united(by_bucket) == rows, "A table equals its model", snapshot.id, by_bucket, rows)
        told = by_bucket
        if self._options.changelog_producer == "full-compaction":
            top = [file for file in version.files.values() if file.level == self._options.top_level]
            told, _ = self._merged(version, top)
        changes, replayed = dict(before.changes), _visible(_united(before.told), schema)
        for file in self._change_files(version, overwrites):
            records = self._history.rows_in(file)
            changes[file.bucket_id] = (*changes.get(file.bucket_id, ()), *records)
            for record in records:
                self._replay(replayed, record, version)
        is_rebuilt = _visible(replayed, schema) == _united(told)
        require(is_rebuilt, "The changelog rebuilds the table", snapshot.id, replayed, told)
        self._states[snapshot.id] = _State(rows, by_bucket, told, dict.fromkeys(homes.values(), ()) | changes)
        return [(row["id"], homes.get(self.key_of(row)), None) for row in sent or ()]

    def starts(self, point=None):
        return {}

    def ends(self, point=None):
        return {bucket_id: len(records) for bucket_id, records in self._state(point).changes.items()}

    def earliest(self, boundary):
        return self.ends(max(0, boundary - 1))

    def records(self, bucket_id, start, end):
        if (initial := InitialPosition.of(start)) is None:
            return list(self._state(None).changes.get(bucket_id, ())[start:end])
        rows = self._state(initial.snapshot_id).told.get(bucket_id, {})
        keys = sorted(rows)[initial.rows_read :][: end - start]
        return [{**rows[key], "_kind": "+I"} for key in keys]

    def is_jump(self, bucket_id, start, end):
        """From the end of a state to the changes after it; or, before its first row, to a later state."""
        initial, later = InitialPosition.of(start), InitialPosition.of(end)
        if initial is None:
            return False
        last_id = initial.snapshot_id if initial.rows_read else self._history.head.id
        if later is not None:
            return not later.rows_read and initial.snapshot_id < later.snapshot_id <= last_id
        return any(
            len(self._state(snapshot_id).told.get(bucket_id, ())) == initial.rows_read
            and self.ends(snapshot_id).get(bucket_id, 0) == end
            for snapshot_id in range(initial.snapshot_id, last_id + 1)
        )

    def scanned(self, point):
        by_bucket = self._state(point).by_bucket
        return [row for bucket_id in sorted(by_bucket) for _, row in sorted(by_bucket[bucket_id].items())]

    def key_of(self, row):
        return tuple(row[name] for name in self._history.definition.schema.primary_keys)

    def row_of(self, key, snapshot_id):
        return self._states[snapshot_id].rows.get(self.key_of(key))

    def check_all_is_told(self):
        state = self._state(None)
        require(_united(state.told) == state.rows, "A full compaction completes the changelog")

    def _state(self, point):
        return self._states[self._history.commit_at(point).snapshot_id]

    def _merge(self, rows, record, *, is_whole=False):
        key = self.key_of(record)
        if record["_kind"] in ("-U", "-D"):
            rows.pop(key, None)
        elif is_whole or key not in rows or self._options.merge_engine == "deduplicate":
            rows[key] = record
        else:  # `total` is a sum, and the others keep their last value that is not null
            rows[key] = {**rows[key], **record, "total": rows[key]["total"] + record["total"]}

    def _merged(self, version, files):
        """The rows by bucket, and each key's bucket."""
        by_bucket, homes = {}, {}
        records = [(record, file.bucket_id) for file in files for record in self._history.rows_in(file)]
        for record, bucket_id in sorted(records, key=lambda pair: pair[0]["_sequence"]):
            home = homes.setdefault(self.key_of(record), bucket_id)
            require(home == bucket_id, "A key has one bucket", version.snapshot.id, record)
            is_whole = self._options.changelog_producer == "lookup"
            self._merge(by_bucket.setdefault(bucket_id, {}), record, is_whole=is_whole)
        return {bucket_id: _visible(rows, version.schema) for bucket_id, rows in by_bucket.items()}, homes

    def _change_files(self, version, overwrites):
        if self._options.changelog_producer == "none" and (
            overwrites or version.snapshot.commit_kind == "APPEND"
        ):
            known = self._history.versions[version.snapshot.id - 1].files
            return [*version.changelog, *(file for path, file in version.files.items() if path not in known)]
        return version.changelog

    def _replay(self, rows, record, version):
        is_whole = self._has_whole_changes or version.snapshot.commit_kind == "OVERWRITE"
        if is_whole:
            old = [row for row in [rows.get(self.key_of(record))] if row]
            expected = [record] if record["_kind"] in ("-U", "-D") else []
            is_true = visible(old, version.schema) == visible(expected, version.schema)
            require(is_true, "A change tells the true old row", version.snapshot.id, record, old)
        self._merge(rows, record, is_whole=is_whole)


def _visible(rows, schema):
    return dict(zip(rows, visible(rows.values(), schema), strict=True))


def _united(by_bucket):
    return {key: row for rows in by_bucket.values() for key, row in rows.items()}
