"""What an append table holds at each commit: for each bucket, its rows by offset."""

from typing import NamedTuple

from tests.simulation.checker.rows import visible
from tests.simulation.checker.violation import require


class _State(NamedTuple):
    rows: dict  # by bucket, every row that it has ever had
    offsets: dict  # by bucket, those of the rows that it has now


class AppendModel:
    """Another kind of table needs a class with these methods. Its records are whatever consumers are given.

    Only a kind that can have a journal needs `append` and `check_cut`.
    """

    def __init__(self, history):
        self._history = history
        self._states = {0: _State({}, {})}  # by the index of a commit

    def apply(self, version, sent, *, overwrites):
        """Take in the next snapshot, which stores the rows `sent`, if they are known.

        Returns the id, bucket and offset of each row that it adds.
        """
        commit = version.commit
        rows, added = self._with_files(self._new_files(version), commit, self._states[commit.index - 1].rows)
        offsets = _offsets_in(version, rows)
        self._check_offsets(version, offsets, added, overwrites)
        return self._store(commit, _State(rows, offsets), added, sent)

    def append(self, commit, sent):
        """The same for an entry of the journal."""
        files, before = commit.entry.content.files, self._states[commit.index - 1]
        rows, added = self._with_files(files, commit, before.rows)
        require(len(added) == sum(file.row_count for file in files), "An entry only appends", commit)
        offsets = dict(before.offsets)
        for file in files:
            offsets[file.bucket_id] = [*offsets.get(file.bucket_id, ()), *range(file.start, file.end)]
        return self._store(commit, _State(rows, offsets), added, sent)

    def check_cut(self, version):
        state, earlier = self._state(version.commit), self._history.versions[-2].files
        offsets = _offsets_in(version, state.rows)
        is_exact = offsets == state.offsets and earlier.keys() <= version.files.keys()
        require(
            is_exact, "A cut holds exactly its entries' rows", version.snapshot.id, offsets, state.offsets
        )
        self._with_files(self._new_files(version), version.commit, state.rows)

    def starts(self, point=None):
        rows, offsets = self._state(point)
        return {bucket_id: kept[0] if kept else len(rows[bucket_id]) for bucket_id, kept in offsets.items()}

    def ends(self, point=None):
        return {bucket_id: len(rows) for bucket_id, rows in self._state(point).rows.items()}

    def earliest(self, boundary):
        """The offsets below which records may be gone, once the snapshots before `boundary` have expired."""
        return self.starts()

    def records(self, bucket_id, start, end):
        """What a consumer must be given for these offsets."""
        return list(self._state(None).rows.get(bucket_id, ())[start:end])

    def is_jump(self, bucket_id, start, end):
        """Whether a consumer can go from one position to the other with no record given."""
        return False

    def scanned(self, point):
        """What a scan must give."""
        rows, offsets = self._state(point)
        return [rows[bucket_id][offset] for bucket_id in sorted(rows) for offset in offsets[bucket_id]]

    def _new_files(self, version):
        known = self._history.versions[version.snapshot.id - 1].files
        return [file for path, file in version.files.items() if path not in known]

    def _with_files(self, files, commit, rows):
        """The rows by bucket with those that the files add, and the added ones with their buckets and offsets."""
        rows, added = dict(rows), []
        for file in sorted(files, key=lambda file: file.start):
            bucket_id, before = file.bucket_id, rows.get(file.bucket_id, ())
            stored = self._history.rows_in(file)
            if file.start == len(before):
                is_routed = str(file.total_buckets) == commit.schema.options["bucket"]
                require(is_routed, "New rows are routed by the number of buckets in force", file.name)
                rows[bucket_id] = (*before, *stored)
                added += [(row, bucket_id, offset) for offset, row in enumerate(stored, file.start)]
            else:
                _check_same(
                    stored, before[file.start : file.end], commit, "A row keeps its offset and values"
                )
        return rows, added

    def _store(self, commit, state, added, sent):
        if sent is not None:
            stored = sorted((row for row, _, _ in added), key=lambda row: row["id"])
            _check_same(stored, sent, commit, "A batch is stored whole")
        self._states[commit.index] = state
        return [(row["id"], bucket_id, offset) for row, bucket_id, offset in added]

    def _check_offsets(self, version, offsets, added, overwrites):
        snapshot_id, target_id = version.snapshot.id, self._history.rollback_target(version)
        before = {} if overwrites else self._state(target_id or snapshot_id - 1).offsets
        may_trim = target_id is None and not overwrites and self._history.definition.options.has_retention
        for bucket_id, kept in offsets.items():
            expected = [*before.get(bucket_id, ()), *(offset for _, key, offset in added if key == bucket_id)]
            trimmed = len(expected) - len(kept) if may_trim else 0
            promise = (
                "A rollback restores its rows" if target_id else "Only retention removes rows, oldest first"
            )
            require(kept == expected[trimmed:], promise, snapshot_id, kept, expected)

    def _state(self, point):
        return self._states[self._history.commit_at(point).index]


def _offsets_in(version, bucket_ids):
    offsets = {bucket_id: [] for bucket_id in bucket_ids}
    for file in sorted(version.files.values(), key=lambda file: file.start):
        offsets.setdefault(file.bucket_id, []).extend(range(file.start, file.end))
    return offsets


def _check_same(stored, expected, commit, promise):
    is_same = visible(stored, commit.schema) == visible(expected, commit.schema)
    require(is_same, promise, commit, stored, expected)
