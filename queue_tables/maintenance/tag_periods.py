"""The periods that automatic tags are named for."""

import re

from queue_tables.core.metadata.clock import timeline_of
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.metadata.watermarks import watermark_as_of
from queue_tables.format.snapshot import Snapshot
from queue_tables.format.tag import Tag
from queue_tables.options import TableOptions
from queue_tables.times import to_datetime

_PERIODS_MS = {"daily": 86_400_000, "hourly": 3_600_000, "two-hours": 7_200_000}


class Periods:
    """The periods of a table's snapshots, allowing for wrong clocks and for resets of the watermark."""

    def __init__(self, store: TableStore) -> None:
        self.head, self._state = store.latest()
        self.options, self._timeline = store.definition.options, timeline_of(store, self.head)

    def last_ended(self, snapshot: Snapshot) -> str:
        watermark_ms = watermark_as_of(self._state, snapshot.id, snapshot.watermark)
        corrected = snapshot._replace(time_ms=self._timeline.snapshot_ms(snapshot), watermark=watermark_ms)
        return last_ended_as_stored(self.options, corrected)

    def is_past(self, name: str, snapshot: Snapshot) -> bool:
        return self.last_ended(snapshot) > name

    def ended_among(self, names: list[str]) -> list[str]:
        """Oldest first. A tag with a later period's name was made by hand, or under a fast clock."""
        shape = r"\d{4}-\d\d-\d\d" + ("" if self.options.tag_period == "daily" else r" \d\d")
        ended = self.last_ended(self.head)
        return sorted(name for name in names if name <= ended and re.fullmatch(shape, name))

    def is_premature(self, tag: Tag) -> bool:
        """Whether a fast clock gave a tag the name of a period that was still over a period from its end."""
        if self.options.tag_clock != "process-time":
            return False
        later_ms = self._timeline.snapshot_ms(tag.snapshot) + _PERIODS_MS[self.options.tag_period]
        by_then = last_ended_as_stored(self.options, tag.snapshot._replace(time_ms=later_ms))
        return by_then < tag.name == last_ended_as_stored(self.options, tag.snapshot)


def last_ended_as_stored(options: TableOptions, snapshot: Snapshot) -> str:
    """The name of the last period that had ended by a snapshot, or none. Names sort in time's order."""
    time_ms = {"process-time": snapshot.time_ms, "watermark": snapshot.watermark}.get(options.tag_clock)
    if time_ms is None or not snapshot.id:
        return ""
    period_ms = _PERIODS_MS[options.tag_period]
    start = to_datetime(((time_ms - options.tag_delay_ms) // period_ms - 1) * period_ms)
    return start.date().isoformat() + ("" if options.tag_period == "daily" else f" {start.hour:02}")
