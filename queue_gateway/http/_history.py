"""Throughput and backlog over time, worked out from the table, so that the server keeps no state for it."""

from itertools import pairwise
from typing import Any

from queue_tables.engine import ConsumerGroup, Offsets, TableReader, TableStore, times


def history(store: TableStore, step_seconds: int, points: int) -> dict[str, Any]:
    step_ms = 1000 * step_seconds
    last_ms = (store.runtime.now_ms() // step_ms + 1) * step_ms  # aligned, so that a chart holds still
    times_ms = range(last_ms - points * step_ms, last_ms + 1, step_ms)
    positions = ConsumerGroup.offsets_by_name(store)
    ends = TableReader(store).ends_before(times_ms)
    return {
        "step": step_seconds,
        "times": [times.to_datetime(time_ms) for time_ms in times_ms[1:]],
        "rows": [None if before is None else _beyond(after, before) for before, after in pairwise(ends)],
        "backlog": {name: [_beyond(one, offsets) for one in ends[1:]] for name, offsets in positions.items()},
    }


def _beyond(ends: Offsets | None, offsets: Offsets) -> int | None:
    if ends is None:
        return None
    return sum(max(0, end - max(0, offsets.get(bucket_id, 0))) for bucket_id, end in ends.items())
