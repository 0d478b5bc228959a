"""Finding one commit among those that share a snapshot, whether they are still in the journal or have been cut."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence

from queue_tables.core.metadata.clock import Timeline
from queue_tables.core.metadata.commit_marks import CommitMark, Cut
from queue_tables.core.metadata.head import Head, commit_number_after
from queue_tables.core.metadata.journal_entries import Slot
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.metadata.watermarks import watermark_as_of
from queue_tables.format.manifest import BucketId
from queue_tables.format.snapshot import Snapshot


class CommitRun:
    """The commits that lead up to `last`: a journal's entries, or those of a cut."""

    def __init__(self, last: Head, marks: Sequence[CommitMark]) -> None:
        self.last, self.marks = last, marks

    @classmethod
    def in_journal(cls, head: Head) -> "CommitRun":
        return cls(head, [entry.mark for entry in head.entries])

    @classmethod
    def in_snapshot(cls, store: TableStore, snapshot: Snapshot | None) -> "CommitRun | None":
        """None unless it was cut from several commits. Raises MissingFileError if it has expired."""
        if snapshot is None or (cut := Cut.of(snapshot)) is None or cut.marks_file is None:
            return None
        return cls(store.head_of(snapshot), store.commit_marks(snapshot.id, cut.marks_file))

    @classmethod
    def of(cls, store: TableStore, head: Head, snapshot_id: int) -> "CommitRun | None":
        """Those of a snapshot up to `head`. The id after its last stands for its journal."""
        if snapshot_id > head.snapshot.id:
            return cls.in_journal(head) if head.entries else None
        return cls.in_snapshot(store, store.snapshots.get(snapshot_id))

    def after(self, count: int) -> Head | None:
        """The head after the first few, or None after none. Of its state, only the offsets go back."""
        if count >= len(self.marks):
            return self.last
        if not count:
            return None
        mark = self.marks[count - 1]
        slot = Slot(mark.snapshot_id, mark.number)
        offsets = dict(self.last.state.offsets)
        for bucket_id, end in self._starts_from(count).items():
            offsets[bucket_id] = offsets[bucket_id]._replace(end=end)
        number = commit_number_after(slot, is_last=self.marks[count].snapshot_id > mark.snapshot_id)
        state = self.last.state._replace(offsets=offsets, side_file=None)
        transactions = self.last.transactions.up_to(slot)
        unstable = state if transactions.undecided else None
        return Head(
            self.last.snapshot, state, number, self.last.entries[:count], mark, 0, transactions, unstable
        )

    def ends_after(self, count: int) -> dict[BucketId, int]:
        return self.last.ends() | self._starts_from(count)

    def count_before(self, is_reached: Callable[[CommitMark], bool]) -> int:
        """How many come before the first that is reached. Once one is, all later ones must be."""
        return bisect_left(self.marks, True, key=is_reached)

    def count_before_time(self, timeline: Timeline, time_ms: int) -> int:
        return self.count_before(lambda mark: timeline.commit_ms(mark.snapshot_id, mark.time_ms) >= time_ms)

    def first_with_watermark(self, store: TableStore, watermark_ms: int) -> Head:
        """The last must have reached it."""
        state = store.known_state()

        def is_reached(mark: CommitMark) -> bool:
            reached_ms = watermark_as_of(state, mark.snapshot_id, mark.watermark_ms)
            return reached_ms is not None and reached_ms >= watermark_ms

        return self.after(self.count_before(is_reached) + 1) or self.last

    def count_consumed(self, offsets: Mapping[BucketId, int], buckets: frozenset[int] | None) -> int:
        """How many of the first have all their rows, in `buckets` if given, before `offsets`."""
        for count, mark in enumerate(self.marks):
            for bucket_id, _, end in mark.ranges:
                if end > offsets.get(bucket_id, 0) and (buckets is None or bucket_id.bucket in buckets):
                    return count
        return len(self.marks)

    def last_read(self, offsets: Mapping[BucketId, int]) -> CommitMark:
        """The last that has a row before `offsets`, or else the first."""
        found = (
            mark
            for mark in reversed(self.marks)
            if any(start < offsets.get(bucket_id, 0) for bucket_id, start, _ in mark.ranges)
        )
        return next(found, self.marks[0])

    def _starts_from(self, count: int) -> dict[BucketId, int]:
        starts = {key: start for mark in reversed(self.marks[count:]) for key, start, _ in mark.ranges}
        if self.last.has_undecided_rows:
            return {key: min(start, self.last.range_of(key).end) for key, start in starts.items()}
        return starts
