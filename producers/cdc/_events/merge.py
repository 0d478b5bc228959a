"""Putting the records of a topic's partitions back into the order in which they were sent.

A key's events are in two partitions once partitions have been added. So are the halves of a changed key, and a
truncation and the rows around it.

Invariant: a record is given out only when no partition can still have an earlier one below its end.
"""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, takewhile
from operator import attrgetter
from typing import Any, Protocol

import msgspec

Offsets = Mapping[int, int]  # by partition

_MAX_EQUAL_TIMES = 10_000  # a partition with more records at one time is not timed at all


class TopicRecord(Protocol):
    """A topic's record, with the attributes that aiokafka gives it. `timestamp` is in milliseconds."""

    partition: int
    offset: int
    timestamp: int
    key: Any
    value: Any
    headers: Any


class PartitionMerge:
    """A buffer for each partition's fetched records, which gives them out in order."""

    def __init__(self) -> None:
        self._waiting: dict[int, list[TopicRecord]] = {}
        self.fetched: dict[int, int] = {}  # the next offset to fetch

    @property
    def offsets(self) -> dict[str, int]:
        """The next offset to apply, as it is stored."""
        return {
            str(partition): waiting[0].offset if waiting else self.fetched[partition]
            for partition, waiting in self._waiting.items()
        }

    @property
    def is_empty(self) -> bool:
        return not any(self._waiting.values())

    def start(self, offsets: Offsets) -> Offsets:
        """Have these partitions fetched from these offsets, which it returns."""
        self._waiting |= {partition: [] for partition in offsets}
        self.fetched |= offsets
        return offsets

    def go_back(self, offsets: Offsets) -> Offsets:
        """Rewind the partitions that have given out records from these offsets on. Returns where to seek to."""
        applied = self.offsets
        behind = {one: offset for one, offset in offsets.items() if offset < applied.get(str(one), 0)}
        return self.start(behind)

    def drop_waiting(self) -> Offsets:
        """Forget the records that have not been given out. Returns the offsets to fetch them again from."""
        return self.start({one: waiting[0].offset for one, waiting in self._waiting.items() if waiting})

    def add(self, partition: int, records: Sequence[TopicRecord], next_offset: int) -> None:
        self._waiting[partition] += records
        self.fetched[partition] = next_offset

    def wanted(self, ends: Offsets) -> list[int]:
        """The partitions that hold the others up. There are none once all have been fetched to their ends."""
        reached = self._reached(ends)
        earliest = min(reached.values(), default=None)
        return [partition for partition, time in reached.items() if time == earliest]

    def take(self, ends: Offsets) -> list[TopicRecord]:
        """Give out the records whose turn has come."""
        reached = self._reached(ends)
        limit = min(reached.values(), default=math.inf) if len(self._waiting) > 1 else math.inf
        if any(time == limit and len(self._waiting[one]) > _MAX_EQUAL_TIMES for one, time in reached.items()):
            limit += 1
        runs = []
        for partition, waiting in self._waiting.items():
            if run := _before(waiting, ends.get(partition, 0), limit):
                runs.append(run)
                del waiting[: len(run)]
        return runs[0] if len(runs) == 1 else list(_merged(runs))

    def _reached(self, ends: Offsets) -> dict[int, float]:
        """For each partition that has more to fetch, the time up to which its records are here."""
        return {
            partition: max(map(_time_of, self._waiting[partition]), default=-math.inf)
            for partition, end in ends.items()
            if self.fetched[partition] < end
        }


_time_of = attrgetter("timestamp")


def _before(records: list[TopicRecord], end: int, time: float) -> list[TopicRecord]:
    if records and records[-1].offset < end and time == math.inf:
        return records.copy()
    return list(takewhile(lambda record: record.offset < end and record.timestamp < time, records))


def _merged(runs: list[list[TopicRecord]]) -> Iterator[TopicRecord]:
    for _, group in groupby(heapq.merge(*runs, key=_time_of), _time_of):
        tied = [list(run) for _, run in groupby(group, attrgetter("partition"))]
        yield from tied[0] if len(tied) == 1 else heapq.merge(*tied, key=_order_within_a_millisecond)


class _LogPlace(msgspec.Struct, gc=False):
    """A change's place in PostgreSQL's or MySQL's log."""

    lsn: int | None = None
    pos: int | None = None
    row: int | None = None


class _Sent(msgspec.Struct, gc=False):
    """The fields that order a Debezium event among its connector's. Releases before 2.6 have no `ts_ns`."""

    payload: "_Sent | None" = None
    ts_ns: int = 0
    source: _LogPlace | None = None
    op: str = ""


_decode_sent = msgspec.json.Decoder(_Sent).decode


def _order_within_a_millisecond(record: TopicRecord) -> tuple[int, ...]:
    """A record without these fields, such as a tombstone, sorts first: straight after the one before it."""
    try:
        sent = _decode_sent(record.value or b"{}")
    except (ValueError, RecursionError):  # the writer says what is wrong with it
        return ()
    sent = sent.payload or sent
    place = sent.source or _LogPlace()
    return sent.ts_ns, place.lsn or place.pos or 0, place.row or 0, sent.op not in ("d", "")
