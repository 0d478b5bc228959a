"""Applying the change events of a partitioned topic, whether Kafka's or one of ours.

Invariant: the offsets are stored with the rows, in the writer's position.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from producers.cdc._events.event import RecordOrigin
from producers.cdc._events.merge import Offsets, PartitionMerge, TopicRecord
from producers.cdc._events.writer import ChangeWriter, buffer_of
from producers.cdc._model.errors import SourceError


class TopicApplier(ABC):
    """The loop from a topic to a `ChangeWriter`. A subclass reaches the topic, and names its parts `unit`.

    It works in rounds, each up to the ends that the partitions had when it began: only below those can records
    be put in order.
    """

    def __init__(self, writer: ChangeWriter, topic: str, unit: str, *, allow_missing_start: bool) -> None:
        self._writer, self._buffer, self._merge = writer, buffer_of(writer), PartitionMerge()
        self._name, self._unit, self._allow_missing_start = topic, unit, allow_missing_start

    def _allow_rereading(self) -> None:
        """For a topic whose records have timestamps, by which to go back after a late truncation."""
        self._buffer.truncations.can_reread = True

    def _start(self, partition: int, earliest: int, stored: int | None) -> int:
        """Begin a partition at its stored offset, or else at its earliest. Returns that offset."""
        if stored is None and earliest and not self._allow_missing_start:
            raise SourceError(
                f"{self._unit.title()} {partition} of {self._name} starts at offset {earliest}: its earlier events "
                "are gone, and the table would lack their rows. Have the source send a snapshot, and then pass "
                "--allow-missing-start (allow_missing_start=True)."
            )
        self._merge.start({partition: earliest if stored is None else stored})
        self._buffer.places = {one: f"{self._unit} {one}" for one in sorted(self._merge.fetched)}
        return self._merge.fetched[partition]

    async def _apply(self, ends: Offsets, follow: bool, should_stop: Callable[[], bool]) -> None:
        merge, truncations = self._merge, self._buffer.truncations.state
        while not should_stop():
            if truncations.reread_ms is not None:  # a truncation came late, and deleted newer rows
                behind = merge.go_back(await self._offsets_at(truncations.reread_ms))
                truncations.reread_ms = None
                await self._seek(behind)
            if not (wanted := merge.wanted(ends)):
                if not follow:
                    return
                await self._end_round()
            has_fetched = await self._fetch(wanted) if wanted or merge.is_empty else False
            if not wanted and not merge.is_empty:
                ends = await self._ends()
            records, places = merge.take(ends), self._buffer.places
            origins = [
                RecordOrigin(places[one.partition], one.offset, "offset", one.headers) for one in records
            ]
            self._writer.add_batch(
                [one.value for one in records], [one.key for one in records], origins=origins
            )
            await self._store(records, is_idle=not has_fetched)

    @abstractmethod
    async def _ends(self) -> Offsets: ...

    @abstractmethod
    async def _fetch(self, partitions: Sequence[int]) -> bool:
        """Add the next records of these partitions, or with none of all, to the merge. False if none came."""

    @abstractmethod
    async def _offsets_at(self, time_ms: int) -> Offsets:
        """The offset of each partition's first record with that timestamp or a later one."""

    @abstractmethod
    async def _seek(self, offsets: Offsets) -> None: ...

    @abstractmethod
    async def _store(self, added: Sequence[TopicRecord], *, is_idle: bool) -> None:
        """Commit the writer if that is due, now that these records have been added to it."""

    async def _end_round(self) -> None:  # noqa: B027
        """Everything up to the round's ends has been given to `_store`."""
