"""Kafka's transactions in one table's journal. Their rows have offsets before it is known whether they count.

Invariant: the rows of an entry with a ticket are undecided until a later entry has that ticket's verdict. Readers
stop at a bucket's first undecided row, and a snapshot is cut only once all its rows are decided. So no snapshot
knows of transactions, and all of this follows from the entries that are not cut yet.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from msgspec.structs import replace

from queue_tables.core.metadata.journal_entries import JournalEntry, Slot
from queue_tables.core.metadata.state import QueueState, TransactionTicket
from queue_tables.format.file_names import HOLES, INLINE
from queue_tables.format.manifest import BucketId, DataFile


class Undecided(NamedTuple):
    """One transaction's undecided rows in a table."""

    ticket: TransactionTicket
    since_ms: int
    watermark_ms: int | None  # the table's before the first of them
    slots: tuple[Slot, ...] = ()
    starts: Mapping[BucketId, int] = {}
    watermarks: Mapping[str, int] = {}  # by source: what a commit reports


class OpenTransactions(NamedTuple):
    """What a run of entries says of transactions. Immutable."""

    undecided: Mapping[str, Undecided] = {}  # by token, the oldest first
    aborted: frozenset[Slot] = frozenset()
    wanted_until_ms: int = 0  # until when a barrier asks new transactions to wait for it

    @property
    def oldest(self) -> Undecided | None:
        return next(iter(self.undecided.values()), None)

    def after(self, entries: Iterable[JournalEntry], watermark_ms: int | None) -> Self:
        """`watermark_ms` is the table's before these entries."""
        now = self
        for entry in entries:
            if entry.content.transactions is not None:
                now = now._with(entry, watermark_ms)
            watermark_ms = entry.content.watermark_ms
        return now

    def up_to(self, slot: Slot) -> Self:
        """For the entries up to a slot, with the verdicts that are known now."""
        return self._replace(
            undecided={key: one for key, one in self.undecided.items() if one.slots[0] <= slot}
        )

    def stable(self, state: QueueState) -> QueueState:
        """The state with each bucket's end at its first undecided row, which Kafka calls the last stable offset."""
        offsets = dict(state.offsets)
        for one in self.undecided.values():
            for bucket_id, start in one.starts.items():
                offsets[bucket_id] = offsets[bucket_id]._replace(end=min(start, offsets[bucket_id].end))
        return state._replace(offsets=offsets)

    def files_of(self, entry: JournalEntry) -> Sequence[DataFile]:
        """An entry's files. If it is aborted, they cover the same offsets and have no rows."""
        files = entry.content.files
        return list(map(_emptied, files)) if entry.slot in self.aborted else files

    def with_verdicts(self, verdicts: Mapping[str, bool]) -> Self:
        """True is for a commit."""
        lost = (one.slots for token, one in self.undecided.items() if verdicts.get(token) is False)
        undecided = {token: one for token, one in self.undecided.items() if token not in verdicts}
        return self._replace(undecided=undecided, aborted=self.aborted.union(*lost))

    def _with(self, entry: JournalEntry, watermark_ms: int | None) -> Self:
        assert entry.content.transactions is not None
        ticket, verdicts, wanted_until_ms, watermarks = entry.content.transactions
        if ticket is None:
            until_ms = wanted_until_ms or self.wanted_until_ms
            return self.with_verdicts(verdicts)._replace(wanted_until_ms=until_ms)
        own = self.undecided.get(ticket.token) or Undecided(ticket, entry.content.time_ms, watermark_ms)
        starts = {file.bucket_id: file.start for file in reversed(entry.content.files)}
        raised = {source: max(ms, own.watermarks.get(source, ms)) for source, ms in watermarks.items()}
        own = own._replace(
            slots=(*own.slots, entry.slot),
            starts={**starts, **own.starts},
            watermarks={**own.watermarks, **raised},
        )
        return self._replace(undecided={**self.undecided, ticket.token: own})


NO_TRANSACTIONS = OpenTransactions()


def _emptied(file: DataFile) -> DataFile:
    inline = file.inline and replace(file.inline, row_count=0)
    name = f"{INLINE}{HOLES}-{file.start}"
    return replace(file, name=name, size_bytes=0, row_count=0, inline=inline)
