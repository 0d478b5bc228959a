"""Passing over the events that Debezium sends again after Kafka Connect has crashed.

Invariant: an event is passed over only if its original must have been read. A connector sends in the log's order,
so that holds for one that is earlier in the log than its partition's last event, and yet was sent after it. A
restored or replaced database also has earlier places, but later commit times.

A crash can lose the end of each partition separately. So an event has to be earlier than every partition's last if
it concerns them all, as a truncation does, or if it may have gone elsewhere before partitions were added.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from producers.cdc._event import TRUNCATE, Event, Origin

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
    """`first` is the place of the first event after missing offsets, whose events may never have been read.

    `opened_ms` is when its first event was sent.
    """

    next_offset: int = 0
    last: _Stamp | None = None
    first: list[int] | None = None
    has_gap: bool = False
    is_replaying: bool = False
    opened_ms: int | None = None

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
        """`origins` has one for each message, and `places` names all the topic's partitions, in order."""
        self._partitions = dict.fromkeys(places, _Partition()) | self._partitions
        by_index, kept = {event.index: event for event in events}, []
        for index, origin in enumerate(origins):
            event = by_index.get(index)
            if (
                not self._is_repeat(event, origin, self._partitions[places[-1]].opened_ms)
                and event is not None
            ):
                kept.append(event)
        return kept

    def _is_repeat(self, event: Event | None, origin: Origin, complete_ms: int | None) -> bool:
        """Takes note of one message. The topic has had all its partitions since `complete_ms`."""
        partitions, name = self._partitions, str(origin.place)
        own = partitions[name]
        if origin.number != own.next_offset:
            own = partitions[name] = own._replace(last=None, has_gap=True, is_replaying=False)
        _, last, first, has_gap, was_replaying, opened_ms = own
        if event is None or event.source is None:  # a tombstone goes the way of its delete
            partitions[name] = _Partition(origin.number + 1, last, first, has_gap, False, opened_ms)
            return was_replaying
        stamp = _stamp_of(event)
        is_repeat = stamp is not None and own.has_passed(stamp)
        if stamp is not None and is_repeat:
            is_own = event.kind != TRUNCATE and complete_ms is not None and stamp.committed_ms > complete_ms
            is_repeat = is_own or all(one.has_passed(stamp) for one in partitions.values())
        if not is_repeat and event.kind == TRUNCATE:  # what follows it has to be applied again too
            partitions.update({other: one._replace(last=None) for other, one in partitions.items()})
            last = None
        if not is_repeat and stamp is not None:
            last, first, has_gap = stamp, stamp.place if has_gap else first, False
        if opened_ms is None and type(sent_ms := event.sent_ms or event.source.ts_ms) is int:
            opened_ms = sent_ms
        partitions[name] = _Partition(origin.number + 1, last, first, has_gap, is_repeat, opened_ms)
        return is_repeat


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
