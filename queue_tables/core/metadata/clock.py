"""Commit times that stay right after a clock has been wrong.

A commit takes its time from its own clock, or from its parent if that is slightly later. If the parent's time is
far later, one of the two clocks is wrong, and nobody can tell which. The commit then steps back to its own clock,
and the table records the step. While the step stands, the commits before it were made under a fast clock. If the
clock later leaps forward again, the step is undone, and the commits since then were made under a slow one.

Stored times are never rewritten. A `Timeline` reads them in the light of these steps.
"""

from collections.abc import Mapping
from typing import NamedTuple

from queue_tables.core.metadata.state import ClockStep
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import MissingFileError
from queue_tables.format.snapshot import Snapshot

SKEW_MS = 10_000  # clocks that differ by less are taken to agree

_MAX_STEPS = 32
# Two machines whose clocks disagree would step at every commit. Past this rate the later clock is followed.
_MAX_STEPS_IN_AN_HOUR = 4
_HOUR_MS = 3_600_000
_A_MOMENT_MS = 1000

Steps = Mapping[int, ClockStep]  # by the id of the snapshot that stepped back


def next_commit_time(steps: Steps, parent: Snapshot, now_ms: int) -> tuple[int, Steps]:
    """The time of the commit after `parent`, and the steps as of that commit."""
    if now_ms >= parent.time_ms - SKEW_MS:
        return max(now_ms, parent.time_ms), _after_leap(steps, parent, now_ms) if steps else steps
    if sum(abs(now_ms - step.to_ms) < _HOUR_MS for step in steps.values()) >= _MAX_STEPS_IN_AN_HOUR:
        return parent.time_ms, steps
    kept = {
        # A step was undone by a fast clock if this one goes on from where the step's own commits ended.
        step_id: step._replace(last_id=0, last_ms=0, undone_ms=0)
        if step.last_ms <= now_ms + SKEW_MS < step.from_ms
        else step
        for step_id, step in sorted(steps.items())[1 - _MAX_STEPS :]
    }
    return now_ms, {**kept, parent.id + 1: ClockStep(parent.time_ms, now_ms, parent.watermark)}


def _after_leap(steps: Steps, parent: Snapshot, now_ms: int) -> Steps:
    """Undo the steps that the clock has made up for at one stroke, rather than by the passing of time."""
    after, last_ms = dict(steps), parent.time_ms
    for step_id, step in sorted(steps.items(), reverse=True):
        is_leap = 2 * (now_ms - parent.time_ms) > step.from_ms - step.to_ms
        if not step.last_id and is_leap and parent.time_ms < step.from_ms - SKEW_MS <= now_ms:
            after[step_id] = step._replace(last_id=parent.id, last_ms=last_ms, undone_ms=now_ms)
            last_ms = max(last_ms, step.from_ms)
    return after


class Timeline(NamedTuple):
    """A table's stored times, corrected for wrong clocks as of `now_ms`."""

    steps: Steps
    now_ms: int

    def snapshot_ms(self, snapshot: Snapshot) -> int:
        """When a snapshot was committed. These times are in the order of the snapshots."""
        return self.commit_ms(snapshot.id, snapshot.time_ms)

    def commit_ms(self, snapshot_id: int, time_ms: int) -> int:
        """The same, for the stored time of one of a snapshot's commits."""
        for step_id, step in self.steps.items():
            if step_id <= snapshot_id <= step.last_id:
                time_ms = max(time_ms, step.from_ms)
        for step_id, step in self.steps.items():
            if snapshot_id < step_id and not step.last_id:
                time_ms = min(time_ms, step.to_ms)
        return time_ms

    def stored_ms(self, time_ms: int) -> int:
        """A time that is stored without its snapshot's id, as a file's is.

        Where it could be either a wrong clock's or a right one's, the later reading is given, so that nothing
        is removed early and a seek skips no row.
        """
        steps = self.steps.values()
        slow = (one.undone_ms for one in steps if one.last_id and one.to_ms <= time_ms <= one.last_ms)
        time_ms = max(slow, default=time_ms)
        while time_ms > self.now_ms + SKEW_MS:  # the clock may have stepped back more than once
            earlier = [one.to_ms for one in steps if not one.last_id and one.to_ms < time_ms <= one.from_ms]
            if not earlier:
                break
            time_ms = max(earlier)
        return time_ms


def timeline_of(store: TableStore, head: Snapshot | None = None, *, sought_ms: int | None = None) -> Timeline:
    """As of `head`, or the latest snapshot, and as if a successor followed its known entries now.

    A search passes the time that it seeks. If that is now, as the caller's clock showed it a moment ago, a head
    that is dated in the future counts as committed by then. If it is later, our own clock is not believed.
    """
    try:
        head, state = store.latest() if head is None else (head, store.state(head))
    except MissingFileError:  # it has expired meanwhile
        head, state = store.latest()
    if (known := store.journal.head) is not None and known.snapshot.id <= head.id < known.snapshot_id:
        head = Snapshot(known.snapshot_id, time_ms=known.time_ms, watermark=known.watermark_ms)
    now_ms = store.runtime.now_ms()
    if sought_ms is not None and sought_ms > now_ms - _A_MOMENT_MS:
        now_ms = sought_ms if sought_ms <= now_ms else max(sought_ms, head.time_ms)
    return Timeline(next_commit_time(state.clock_steps, head, now_ms)[1], now_ms)
