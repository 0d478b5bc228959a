"""Passing over the events that Debezium sends again after Kafka Connect has crashed.

Invariant: an event is passed over only if its original must have been read. A connector sends in the log's order,
so that holds for one that is earlier in the log than the last event of every partition, and yet was sent after
them. A restored or replaced database also has earlier places, but later commit times. What is not passed over is
the end of a replay, which leaves the rows as they were.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from producers.cdc._event import Event, Origin

_SEQUENCE = re.compile(
    r'\[(?:null|"(\d{1,20})"),"(\d{1,20})"\]'
)  # the last commit's LSN, and the change's own
_GTID = re.compile(r"(.+):(\d{1,20})")
_BINLOG_FILE = re.compile(r"(.+)\.(\d{1,20})")


class _Stamp(NamedTuple):
    log: str
    place: list[int]
    committed_ms: int
    sent_ms: int


class _Partition(NamedTuple):
    """`first` is the place of the first event after missing offsets, whose events may never have been read."""

    next_offset: int = 0
    last: _Stamp | None = None
    first: list[int] | None = None
    has_gap: bool = False
    is_replaying: bool = False

    def has_passed(self, stamp: _Stamp) -> bool:
        return (
            (last := self.last) is not None
            and stamp.log == last.log
            and stamp.place < last.place
            and stamp.committed_ms <= last.committed_ms
            and stamp.sent_ms > last.sent_ms
            and (self.first is None or stamp.place > self.first)
        )


class Replays:
    """A shallow copy goes on from the same point, and leaves the original where it was."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self._partitions = {
            name: _Partition(offset, last and _Stamp(*last), *rest)
            for name, (offset, last, *rest) in saved.get("partitions", {}).items()
        }

    def saved(self) -> dict[str, Any]:
        return {"partitions": self._partitions}

    def without(
        self, events: Sequence[Event], origins: Sequence[Origin], places: Sequence[str]
    ) -> list[Event]:
        """`origins` has one for each message, and `places` names all the topic's partitions."""
        self._partitions = partitions = dict.fromkeys(places, _Partition()) | self._partitions
        by_index, kept = {event.index: event for event in events}, []
        for index, origin in enumerate(origins):
            offset, last, first, has_gap, is_replaying = partitions[place := str(origin.place)]
            if origin.number != offset:
                last, has_gap, is_replaying = None, True, False
            event = by_index.get(index)
            if event is not None and event.source is not None:  # a tombstone goes the way of its delete
                stamp = _stamp_of(event)
                is_replaying = (
                    stamp is not None
                    and last is not None
                    and all(one.has_passed(stamp) for one in partitions.values())
                )
                if stamp is not None and not is_replaying:
                    last, first, has_gap = stamp, stamp.place if has_gap else first, False
            if event is not None and not is_replaying:
                kept.append(event)
            is_replaying = is_replaying and event is not None and event.source is not None
            partitions[place] = _Partition(origin.number + 1, last, first, has_gap, is_replaying)
        return kept


def _stamp_of(event: Event) -> _Stamp | None:
    source = event.source
    if type(event.sent_ms) is not int or type(source.ts_ms) is not int:
        return None
    if source.sequence and (match := _SEQUENCE.fullmatch(str(source.sequence))):
        log, place = "", [int(match[1] or 0), int(match[2])]
    elif source.gtid and (match := _GTID.fullmatch(str(source.gtid))):
        log, place = match[1], [int(match[2])]
    elif type(source.pos) is int and (match := _BINLOG_FILE.fullmatch(str(source.file))):
        log, place = match[1], [int(match[2]), source.pos]
    else:
        return None
    return _Stamp(f"{source.name}/{log}", place, source.ts_ms, event.sent_ms)
