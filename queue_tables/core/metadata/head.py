"""A table as of one commit."""

from dataclasses import dataclass

from queue_tables.core.metadata.state import OffsetRange, QueueState
from queue_tables.format.manifest import BucketId
from queue_tables.format.snapshot import Snapshot


@dataclass(frozen=True, slots=True, eq=False)
class Head:
    """A table as of the latest commit that somebody saw. Only the engine looks at `snapshot` and `state`."""

    snapshot: Snapshot
    state: QueueState

    @property
    def commit_number(self) -> int:
        """Rises with every commit, so it is what tells a newer head from an older one."""
        return self.snapshot.id

    @property
    def has_commits(self) -> bool:
        return self.commit_number > 0

    @property
    def snapshot_id(self) -> int:
        """For time travel and pins only. Do not count on each commit having a snapshot of its own."""
        return self.snapshot.id

    @property
    def watermark_ms(self) -> int | None:
        return self.snapshot.watermark

    @property
    def rewritten_at(self) -> int:
        """The last commit in which Paimon's writers made all earlier positions void, or 0."""
        return self.state.rewritten_at

    def range_of(self, bucket_id: BucketId) -> OffsetRange:
        return self.state.range_of(bucket_id)

    def starts(self) -> dict[BucketId, int]:
        return self.state.starts()

    def ends(self) -> dict[BucketId, int]:
        return self.state.ends()

    def gaps_of(self, bucket_id: BucketId) -> tuple[OffsetRange, ...]:
        """The offsets that rollbacks have taken back."""
        return self.state.gaps_of(bucket_id)

    def gap_at(self, bucket_id: BucketId, offset: int) -> OffsetRange | None:
        return next((gap for gap in self.gaps_of(bucket_id) if gap.start <= offset < gap.end), None)
