"""What waits in a producer's queue, and how a run of it becomes one commit."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from producers._pending import Outcome, Places
from queue_tables import AggregateError
from queue_tables.core.commit.protocol import CommitDeadline, Committed
from queue_tables.core.write.routing import ANY_BUCKET
from queue_tables.core.write.staging import Staged, Stager
from queue_tables.core.write.writer import Writer
from queue_tables.engine import Definition
from queue_tables.keyed.aggregate_errors import rows_concerned
from queue_tables.keyed.records import Flags, take


@dataclass(slots=True, eq=False, repr=False)
class Parcel:
    """Single records, or one batch, or neither: then it only marks a place in the queue."""

    stager: Stager | None = None  # the one that checked its rows
    definition: Definition | None = None  # the stager's, if records can join
    values: list[Any] = field(default_factory=list)  # of its single records, end to end
    records: int = 0
    outcome: Outcome = field(default_factory=Outcome)
    buckets: dict[int, int] = field(default_factory=dict)  # by record, where the caller chose one
    batch: pa.Table | None = None
    batch_bucket: int = ANY_BUCKET
    staged: Staged | None = None  # a batch too large for the buffer, which gets a commit of its own
    size_bytes: int = 0
    max_bytes: int = 0  # records join it without waiting in line until it is this large
    marker: Any = None
    watermark_ms: int | None = None
    is_last: bool = False
    is_urgent: bool = False  # its commit does not linger
    done: asyncio.Future[int | None] | None = None  # gives the snapshot id
    refused: dict[int, AggregateError] = field(default_factory=dict)  # by record, or at 0 for its batch

    @property
    def changes_the_table(self) -> bool:
        has_rows = self.records > 0 or self.batch is not None or self.staged is not None
        return has_rows or self.is_last or self.marker is not None or self.watermark_ms is not None


def commit_parcels(
    writer: Writer, parcels: Sequence[Parcel], deadline: CommitDeadline
) -> tuple[int, list[Places]]:
    """Blocks. Returns the snapshot id, and the places of each parcel that has single records.

    Keys whose aggregates do not fit are left out, as the parcels' `refused` then tells. A named producer fails
    instead, as its marker would claim their records.
    """
    stager = next((parcel.stager for parcel in parcels if parcel.stager), writer.stager)
    tables = [stager.to_arrow(parcel.values) if parcel.records else parcel.batch for parcel in parcels]
    bounds = list(accumulate((len(table or ()) for table in tables), initial=0))
    spans, is_stored = [slice(*span) for span in pairwise(bounds)], np.ones(bounds[-1], bool)
    rows = pa.concat_tables(table for table in tables if table) if any(tables) else None
    staged, marker = parcels[0].staged or Staged(), None
    for parcel in parcels:
        writer.raise_watermark(parcel.watermark_ms)
        marker = marker if parcel.marker is None else parcel.marker
    while True:
        if rows is not None and is_stored.any():
            kept = rows if is_stored.all() else take(rows, np.flatnonzero(is_stored))
            stager.add(staged, kept, _chosen_buckets(parcels, tables))
        try:
            committed = writer.commit(staged, deadline, prepare=lambda _: marker, is_last=parcels[-1].is_last)
        except AggregateError as error:
            if writer.name is not None:
                raise
            staged = Staged()
            _refuse(
                parcels, spans, is_stored, is_stored if rows is None else rows_concerned(error, rows), error
            )
        else:
            singles = [span for parcel, span in zip(parcels, spans, strict=True) if parcel.records]
            return committed.snapshot_id, _places(
                writer, staged, committed, is_stored, singles
            ) if singles else []


def _refuse(
    parcels: Sequence[Parcel],
    spans: Sequence[slice],
    is_stored: Flags,
    concerned: Flags,
    error: AggregateError,
) -> None:
    """Take the rows concerned out of `is_stored`, and with them the rest of their batches."""
    for parcel, span in zip(parcels, spans, strict=True):
        indexes = np.flatnonzero(concerned[span] & is_stored[span])
        if parcel.records:
            parcel.refused |= dict.fromkeys(indexes.tolist(), error)
            is_stored[span.start + indexes] = False
        elif len(indexes) or parcel.staged is not None:
            parcel.refused[0], is_stored[span] = error, False


def _chosen_buckets(parcels: Sequence[Parcel], tables: Sequence[pa.Table | None]) -> Any:
    if not any(parcel.buckets or parcel.batch_bucket != ANY_BUCKET for parcel in parcels):
        return None
    parts = []
    for parcel, table in zip(parcels, tables, strict=True):
        parts.append(np.full(len(table or ()), parcel.batch_bucket))
        if parcel.buckets:
            parts[-1][list(parcel.buckets)] = list(parcel.buckets.values())
    return np.concatenate(parts)


def _places(
    writer: Writer, staged: Staged, committed: Committed[list[int]], is_stored: Flags, spans: Sequence[slice]
) -> list[Places]:
    definition, count, stored = writer.stager.definition, len(is_stored), np.flatnonzero(is_stored)
    partitions = np.empty(count, object)
    buckets, offsets = np.empty(count, np.int64), np.empty(count, np.int64)
    for bucket_id, share, start in writer.stager.placements(staged, committed.result):
        rows = stored[share]
        partitions[rows], buckets[rows] = definition.partition_of(bucket_id), bucket_id.bucket
        offsets[rows] = np.arange(start or 0, (start or 0) + len(rows))
    return [
        Places(
            partitions[span].tolist(),
            buckets[span].tolist(),
            [None] * (span.stop - span.start) if definition.is_keyed else offsets[span].tolist(),
            committed.snapshot_id,
        )
        for span in spans
    ]
