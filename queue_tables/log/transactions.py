"""Committing output rows and the input's position in one snapshot of the output table.

Invariant: the output holds the results of exactly the input rows before its stored position. A commit goes
through only if that position is not past where its batch began, so when two processes transform the same rows,
as after a crash or a lost lease, one result is stored and the other process moves on.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from queue_tables.errors import FencedError, QueueTablesError
from queue_tables.format.manifest import BucketId
from queue_tables.log.commit import CommitDeadline
from queue_tables.log.documents import offsets_from_json, offsets_to_json
from queue_tables.log.draft import Draft
from queue_tables.log.log import Log
from queue_tables.log.search import Offsets
from queue_tables.log.staging import Staged
from queue_tables.log.state import QueueState
from queue_tables.log.writer import Writer

_MARKER_VERSION = 1


class AlreadyTransformedError(QueueTablesError):
    """The output has the results of some of the batch's rows."""


class Step(NamedTuple):
    """The input rows from `starts` up to `ends`, after which `buckets` have reached `watermark_ms`."""

    starts: Offsets
    ends: Offsets
    buckets: Collection[int]
    watermark_ms: int | None


class Transactions:
    """`generation` is the consumer ID's: resetting the ID voids the positions that outputs have stored."""

    def __init__(self, source: Log, consumer_id: str, generation: int, output: Log) -> None:
        self._source, self._consumer_id, self._generation = source, consumer_id, generation
        self._name = f"transform:{source.name}:{source.schemas.identity}:{consumer_id}"
        has_own_time = source.definition.options.event_time is None
        self.writer = Writer(output, self._name, follows_event_time=has_own_time)

    def stored_offsets(self) -> dict[BucketId, int]:
        return offsets_from_json(self._marker(self.writer.log.latest()[1])["offsets"])

    def commit(self, staged: Staged, step: Step, deadline: CommitDeadline) -> None:
        """Store a step's results, or raise AlreadyTransformedError."""

        def prepare(draft: Draft) -> dict[str, Any]:
            marker = self._marker(draft.state)
            stored = offsets_from_json(marker["offsets"])
            if any(stored.get(bucket_id, start) > start for bucket_id, start in step.starts.items()):
                raise AlreadyTransformedError
            watermarks = _raised(marker["watermarks"], step)
            # Other members may have the other buckets, and the output must wait for the slowest.
            if len(watermarks) >= self._source.bucket_count():
                draft.report_watermark(self._name, min(watermarks.values()), is_closing=False)
            return {
                "version": _MARKER_VERSION,
                "generation": self._generation,
                "offsets": offsets_to_json({**stored, **step.ends}),
                "watermarks": watermarks,
            }

        self.writer.commit(staged, deadline, prepare=prepare)

    def _marker(self, state: QueueState) -> Mapping[str, Any]:
        marker = state.marker_of(self._name, _MARKER_VERSION)
        if not marker or marker["generation"] < self._generation:
            return {"offsets": {}, "watermarks": {}}
        if marker["generation"] > self._generation:
            raise FencedError(f"Consumer ID {self._consumer_id!r} has been reset. Open the consumer again.")
        return marker


def _raised(watermarks: Mapping[str, int], step: Step) -> dict[str, int]:
    if (reached := step.watermark_ms) is None:
        return dict(watermarks)
    keys = map(str, sorted(step.buckets))
    return {**watermarks, **{key: max(reached, watermarks.get(key, reached)) for key in keys}}
