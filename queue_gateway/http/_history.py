"""Throughput and backlog over time, with no state in the server.

Data files know when their rows were committed, so an append table's history outlives its snapshots. A
primary-key table's reaches only as far back as they do.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from queue_tables.core.datafiles.file_reader import FileReader
from queue_tables.core.groups.consumer_pins import read_consumer_pins
from queue_tables.core.metadata.clock import timeline_of
from queue_tables.core.read.search import Offsets, surviving_expiry
from queue_tables.engine import BucketId, TableStore, to_datetime
from queue_tables.format.manifest import DataFile
from queue_tables.format.snapshot import Snapshot

Ends = list[Offsets | None]  # the end offsets just before each time, where they are known


def history(store: TableStore, step_seconds: int, points: int) -> dict[str, Any]:
    step_ms = 1000 * step_seconds
    last_ms = (store.runtime.now_ms() // step_ms + 1) * step_ms  # aligned, so that a chart holds still
    times_ms = range(last_ms - points * step_ms, last_ms + 1, step_ms)
    positions = surviving_expiry(
        store, lambda: {one.consumer_id.name: one.offsets(store) for one in read_consumer_pins(store)}
    )
    search = _ends_by_snapshots if store.definition.is_keyed else _ends_by_files
    ends = surviving_expiry(store, lambda: search(store, times_ms))
    return {
        "step": step_seconds,
        "times": [to_datetime(time_ms) for time_ms in times_ms[1:]],
        "rows": [None if before is None else _beyond(after, before) for before, after in pairwise(ends)],
        "backlog": {name: [_beyond(one, offsets) for one in ends[1:]] for name, offsets in positions.items()},
    }


def _beyond(ends: Offsets | None, offsets: Offsets) -> int | None:
    if ends is None:
        return None
    return sum(max(0, end - max(0, offsets.get(bucket_id, 0))) for bucket_id, end in ends.items())


def _ends_by_snapshots(store: TableStore, times_ms: Sequence[int]) -> Ends:
    head = store.snapshots.refresh()
    low = max(1, store.snapshots.earliest_id())
    time_of = timeline_of(store, head).snapshot_ms
    ends: Ends = []
    for time_ms in times_ms:
        following = store.snapshots.get(low)
        if following is not None and time_of(following) < time_ms:
            low = _first_at_or_after(store, time_of, time_ms, low, head.id)
        before = store.snapshots.get(low - 1)
        is_known = before is not None and time_of(before) < time_ms
        ends.append(store.state(before).ends() if before and is_known else {} if low == 1 else None)
    return ends


def _first_at_or_after(
    store: TableStore, time_of: Callable[[Snapshot], int], time_ms: int, low: int, high: int
) -> int:
    return store.snapshots.first(lambda snapshot: time_of(snapshot) >= time_ms, low, high)


def _ends_by_files(store: TableStore, times_ms: Sequence[int]) -> Ends:
    live, reader = store.latest_files(), FileReader(store, store.definition, ())
    state, time_of = store.state(live.snapshot), timeline_of(store, live.snapshot).stored_ms
    recent: list[DataFile] = [file for file in live if time_of(file.creation_ms or 0) >= times_ms[0]]
    marks: dict[BucketId, list[tuple[int, int]]] = {bucket_id: [] for bucket_id in state.offsets}
    found = store.runtime.map(reader.commit_times, recent, 16 if store.storage.remote else 1)
    for file, file_marks in zip(recent, found, strict=True):
        marks[file.bucket_id] += [(time_of(mark.time_ms), mark.offset) for mark in file_marks]

    def end_before(bucket_id: BucketId, time_ms: int) -> int:
        index = bisect_left(marks[bucket_id], (time_ms, 0))
        return marks[bucket_id][index][1] if index < len(marks[bucket_id]) else state.range_of(bucket_id).end

    return [{bucket_id: end_before(bucket_id, time_ms) for bucket_id in marks} for time_ms in times_ms]
