"""Where a primary-key table's change records are, and positions among the rows that precede them.

A keyed table's offsets count change records. A reader that starts with the table's state reads that first, and
its position there is a negative number that rises like any offset, so it is stored and compared like one.
"""

from collections import defaultdict
from typing import NamedTuple

from queue_tables.core.metadata.definition import Definition
from queue_tables.core.metadata.manifests import Manifests
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.format.snapshot import Snapshot

_ROWS = 2**62
_LOWEST = -(2**126)


class InitialPosition(NamedTuple):
    """A position in one bucket's initial state: a snapshot, and how many of its rows have been read."""

    snapshot_id: int
    rows_read: int

    @property
    def offset(self) -> int:
        return _LOWEST + self.snapshot_id * _ROWS + self.rows_read

    @classmethod
    def of(cls, offset: int) -> "InitialPosition | None":
        return cls(*divmod(offset - _LOWEST, _ROWS)) if offset < 0 else None


def change_files(
    manifests: Manifests, definition: Definition, snapshot: Snapshot
) -> dict[BucketId, list[DataFile]]:
    """The files with a snapshot's new records, in order."""
    entries = manifests.changelog(snapshot)
    if definition.options.changelog_producer == "none" and snapshot.commit_kind != "COMPACT":
        # What a rollback or a rescale has rewritten is not new.
        entries += [entry for entry in manifests.delta(snapshot) if not entry.file.source]
    files: defaultdict[BucketId, list[DataFile]] = defaultdict(list)
    for entry in entries:
        if not entry.is_delete:
            files[entry.file.bucket_id].append(entry.file)
    return dict(files)
