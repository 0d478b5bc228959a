"""The table's watermark: the lowest among the sources that are not idle. Only a reset takes it back.

The wall clock only decides who is idle. When every source is, nobody is left to wait for, so the highest
of their watermarks stands.
"""

from contextlib import suppress

from queue_tables.core.metadata.commit_marks import Cut
from queue_tables.core.metadata.state import QueueState, WatermarkSource
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import MissingFileError
from queue_tables.format.snapshot import Snapshot


def highest(*watermarks: int | None) -> int | None:
    return max((one for one in watermarks if one is not None), default=None)


def is_idle(source: WatermarkSource, now_ms: int, idle_ms: int) -> bool:
    return not source.active_ms or abs(now_ms - source.active_ms) > idle_ms


def watermark_as_of(state: QueueState, snapshot_id: int, watermark_ms: int | None) -> int | None:
    """What the watermark of an earlier snapshot counts as in `state`, so that watermarks are in order.

    That is no more than any reset since then, and no less than what a slow clock has taken back by mistake.
    """
    for step_id, step in state.clock_steps.items():
        if step_id <= snapshot_id <= step.last_id:
            watermark_ms = highest(watermark_ms, step.watermark_ms)
    for reset_id, (reset_ms,) in state.watermark_resets.items():
        if snapshot_id < reset_id and watermark_ms is not None:
            watermark_ms = None if reset_ms is None else min(watermark_ms, reset_ms)
    return watermark_ms


def last_watermark_up_to(store: TableStore, head: Snapshot, most_ms: int) -> int | None:
    """The watermark of the last kept commit before it passed `most_ms`."""
    state, snapshots = store.state(head), store.snapshots

    def watermark_of(snapshot: Snapshot | None) -> int | None:
        return None if snapshot is None else watermark_as_of(state, snapshot.id, snapshot.watermark)

    passed_id = snapshots.first(
        lambda one: (watermark_of(one) or 0) > most_ms, snapshots.earliest_id(), head.id
    )
    passed = snapshots.get(passed_id)
    if passed is not None and (cut := Cut.of(passed)) and cut.marks_file:
        with suppress(MissingFileError):  # it has just expired
            for mark in reversed(store.commit_marks(passed_id, cut.marks_file)):
                if ((mark_ms := watermark_as_of(state, passed_id, mark.watermark_ms)) or 0) <= most_ms:
                    return mark_ms
    before_ms = watermark_of(snapshots.get(passed_id - 1))
    return before_ms if (before_ms or 0) <= most_ms else None


def table_watermark(state: QueueState, previous: int | None, now_ms: int, idle_ms: int) -> int | None:
    sources = state.watermarks.values()
    if not sources:
        return previous
    active = [source.watermark_ms for source in sources if not is_idle(source, now_ms, idle_ms)]
    watermark = min(active) if active else max(source.watermark_ms for source in sources)
    return watermark if previous is None else max(previous, watermark)
