"""What an append table holds at each snapshot: for each bucket, its rows by offset."""

from typing import NamedTuple

from tests.simulation.checker.rows import visible
from tests.simulation.checker.violation import require


class _State(NamedTuple):
    rows: dict  # by bucket, every row that it has ever had
    offsets: dict  # by bucket, those of the rows that it has now


class AppendModel:
    """Another kind of table needs a class with these methods. Its records are whatever consumers are given."""

    def __init__(self, history):
        self._history = history
        self._states = {0: _State({}, {})}

    def apply(self, version, sent, *, overwrites):
        """Take in the next snapshot, which stores the rows `sent`, if they are known.

        Returns the id, bucket and offset of each row that it adds.
        """
        snapshot_id = version.snapshot.id
        known = self._history.versions[snapshot_id - 1].files
        rows, added = dict(self._states[snapshot_id - 1].rows), []
        offsets = {bucket_id: [] for bucket_id in rows}
        for path, file in sorted(version.files.items(), key=lambda item: item[1].start):
            bucket_id, before = file.bucket_id, rows.get(file.bucket_id, ())
            offsets.setdefault(bucket_id, []).extend(range(file.start, file.end))
            if path in known:
                continue
            stored = self._history.rows_in(file)
            if file.start == len(before):
                is_routed = str(file.total_buckets) == version.schema.options["bucket"]
                require(is_routed, "New rows are routed by the number of buckets in force", path)
                rows[bucket_id] = (*before, *stored)
                added += [(row, bucket_id, offset) for offset, row in enumerate(stored, file.start)]
            else:
                _check_same(
                    stored, before[file.start : file.end], version, "A row keeps its offset and values"
                )
        self._check_offsets(version, offsets, added, overwrites)
        if sent is not None:
            stored = sorted((row for row, _, _ in added), key=lambda row: row["id"])
            _check_same(stored, sent, version, "A batch is stored whole")
        self._states[snapshot_id] = _State(rows, offsets)
        return [(row["id"], bucket_id, offset) for row, bucket_id, offset in added]

    def starts(self, snapshot_id=None):
        rows, offsets = self._state(snapshot_id)
        return {bucket_id: kept[0] if kept else len(rows[bucket_id]) for bucket_id, kept in offsets.items()}

    def ends(self, snapshot_id=None):
        return {bucket_id: len(rows) for bucket_id, rows in self._state(snapshot_id).rows.items()}

    def earliest(self, boundary):
        """The offsets below which records may be gone, once the snapshots before `boundary` have expired."""
        return self.starts()

    def records(self, bucket_id, start, end):
        """What a consumer must be given for these offsets."""
        return list(self._state(None).rows.get(bucket_id, ())[start:end])

    def is_jump(self, bucket_id, start, end):
        """Whether a consumer can go from one position to the other with no record given."""
        return False

    def scanned(self, snapshot_id):
        """What a scan of a snapshot must give."""
        rows, offsets = self._states[snapshot_id]
        return [rows[bucket_id][offset] for bucket_id in sorted(rows) for offset in offsets[bucket_id]]

    def _check_offsets(self, version, offsets, added, overwrites):
        snapshot_id, target_id = version.snapshot.id, self._history.rollback_target(version)
        before = {} if overwrites else self._states[target_id or snapshot_id - 1].offsets
        may_trim = target_id is None and not overwrites and self._history.definition.options.has_retention
        for bucket_id, kept in offsets.items():
            expected = [*before.get(bucket_id, ()), *(offset for _, key, offset in added if key == bucket_id)]
            trimmed = len(expected) - len(kept) if may_trim else 0
            promise = (
                "A rollback restores its rows" if target_id else "Only retention removes rows, oldest first"
            )
            require(kept == expected[trimmed:], promise, snapshot_id, kept, expected)

    def _state(self, snapshot_id):
        return self._states[self._history.head.id if snapshot_id is None else snapshot_id]


def _check_same(stored, expected, version, promise):
    is_same = visible(stored, version.schema) == visible(expected, version.schema)
    require(is_same, promise, version.snapshot.id, stored, expected)
