"""Passing over the events that Debezium sends again after Kafka Connect has crashed.

Invariant: an event is passed over only if its original must have been read. A connector sends in the log's order,
so that holds for one that is earlier in the log than its partition's last event, and yet was sent after it. A
restored or replaced database also has earlier places, but later commit times.

A crash can lose the end of each partition separately. So an event has to be earlier than every partition's last if
it concerns them all, as a truncation does, or if it may have gone elsewhere before partitions were added.
"""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import msgspec

from producers.cdc._events.event import TRUNCATE, Event, Origin

_SEQUENCE = re.compile(r'\[(?:null|"(\d{1,20})"),"(\d{1,20})"\]')  # the last commit's LSN, and its own
_GTID = re.compile(r"(.+):(\d{1,20})")
_BINLOG_FILE = re.compile(r"(.+)\.(\d{1,20})")


class EventStamp(msgspec.Struct, gc=False):
    """An event's place in the source's log, and its times."""

    log: str
    place: list[int]
    committed_ms: int
    sent_ms: int


class _PartitionProgress(msgspec.Struct, gc=False, omit_defaults=True):
    """What has been read of one partition.

    `first` is the place of the first event after missing offsets, whose events may never have been read.
    `opened_ms` is when its first event was sent.
    """

    next_offset: int = 0
    last: EventStamp | None = None
    first: list[int] | None = None
    has_gap: bool = False
    is_replaying: bool = False
    opened_ms: int | None = None

    def has_passed(self, stamp: EventStamp) -> bool:
        return (
            (last := self.last) is not None
            and stamp.log == last.log
            and stamp.place < last.place
            and stamp.committed_ms <= last.committed_ms
            and stamp.sent_ms > last.sent_ms
            and (self.first is None or stamp.place > self.first)
        )


class Replays:
    """A filter for the events that Debezium repeats.

    A shallow copy goes on from the same point, and leaves the original where it was.
    """

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self._partitions = msgspec.convert(saved.get("partitions", {}), dict[str, _PartitionProgress])

    def saved(self) -> dict[str, Any]:
        return {"partitions": msgspec.to_builtins(self._partitions)}

    def without(
        self, events: Sequence[Event], origins: Sequence[Origin], places: Sequence[str]
    ) -> list[Event]:
        """`origins` has one for each message, and `places` names all the topic's partitions, in order."""
        partitions = {place: copy(self._partitions.get(place) or _PartitionProgress()) for place in places}
        self._partitions, newest = partitions, partitions[places[-1]]
        by_index, kept = {event.index: event for event in events}, []
        unstamped: dict[str, Event] = {}  # each partition's last event, until its stamp is needed
        for index, origin in enumerate(origins):
            own, event = partitions[place := str(origin.place)], by_index.get(index)
            if origin.number != own.next_offset:
                unstamped.pop(place, None)
                own.last, own.has_gap, own.is_replaying = None, True, False
            own.next_offset = origin.number + 1
            if event is None or event.source is None:  # a tombstone goes the way of its delete
                is_repeat, own.is_replaying = own.is_replaying, False
            elif (last := unstamped.get(place)) is not None and _is_plainly_new(event, last):
                unstamped[place], is_repeat = event, False
            else:
                self._stamp(unstamped)
                unstamped.pop(place, None)
                is_repeat = own.is_replaying = self._is_repeat(event, own, newest.opened_ms)
                if is_repeat or event.kind == TRUNCATE:
                    unstamped.clear()
                elif not own.has_gap and own.last is not None and own.last.sent_ms == event.sent_ms:
                    unstamped[place] = event
            if event is not None and not is_repeat:
                kept.append(event)
        self._stamp(unstamped)
        return kept

    def _stamp(self, events: Mapping[str, Event]) -> None:
        for place, event in events.items():
            own = self._partitions[place]
            own.last = stamp_of(event) or own.last

    def _is_repeat(self, event: Event, own: _PartitionProgress, complete_ms: int | None) -> bool:
        """If not, it becomes its partition's last. The topic has had all its partitions since `complete_ms`."""
        if own.opened_ms is None and type(sent_ms := event.sent_ms or event.source.ts_ms) is int:
            own.opened_ms = sent_ms
        stamp = stamp_of(event)
        if stamp is not None and own.has_passed(stamp):
            is_own = event.kind != TRUNCATE and complete_ms is not None and stamp.committed_ms > complete_ms
            if is_own or all(one.has_passed(stamp) for one in self._partitions.values()):
                return True
        if event.kind == TRUNCATE:  # what follows it has to be applied again too
            for one in self._partitions.values():
                one.last = None
        if stamp is not None:
            own.last, own.first, own.has_gap = stamp, stamp.place if own.has_gap else own.first, False
        return False


def _is_plainly_new(event: Event, last: Event) -> bool:
    """A repeat is sent after its partition's last event, and committed no later. Times are quick to compare."""
    committed_ms, sent_ms = event.source.ts_ms, event.sent_ms
    return (
        type(committed_ms) is type(sent_ms) is type(last.source.ts_ms) is int
        and (sent_ms <= last.sent_ms or committed_ms > last.source.ts_ms)
        and event.kind != TRUNCATE
    )


def stamp_of(event: Event) -> EventStamp | None:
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
    return EventStamp(f"{source.name}/{log}", place, source.ts_ms, event.sent_ms)
