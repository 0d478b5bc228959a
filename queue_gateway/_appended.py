"""Where a request's rows were stored, and how a request asks to be stored only once."""

import base64
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, count, pairwise
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from queue_tables.core.metadata.documents import bucket_text, parse_bucket_text
from queue_tables.core.write.routing import Integers
from queue_tables.core.write.staging import Placement
from queue_tables.engine import BucketId
from queue_tables.format.binary_row import EMPTY_ROW

T = TypeVar("T")


class Run(NamedTuple):
    """A request's rows in one bucket. They have consecutive offsets, or none in a primary-key table."""

    bucket_id: BucketId
    offset: int | None
    row_count: int


@dataclass(frozen=True)
class Appended:
    """`run_of_row` has an index into `runs` for each row. It may be None if there is just one run."""

    snapshot_id: int
    runs: Sequence[Run]
    run_of_row: Integers | None = None
    is_duplicate: bool = False

    @classmethod
    def in_one_bucket(cls, snapshot_id: int, bucket: int, offset: int | None, row_count: int) -> "Appended":
        return cls(snapshot_id, [Run(BucketId(EMPTY_ROW, bucket), offset, row_count)])

    @property
    def row_count(self) -> int:
        return sum(run.row_count for run in self.runs)

    def for_each_row(self, of_runs: Sequence[T]) -> list[T]:
        if self.run_of_row is None:
            return list(of_runs) * self.row_count
        return list(map(of_runs.__getitem__, self.run_of_row.tolist()))

    def offsets(self) -> list[int]:
        """Each row's, unless the table has a primary key."""
        return list(map(next, self.for_each_row([count(run.offset or 0) for run in self.runs])))

    def to_json(self) -> list[Any]:
        runs = [[bucket_text(bucket_id), offset, rows] for bucket_id, offset, rows in self.runs]
        if self.run_of_row is None:
            return [self.snapshot_id, runs, None]
        packer = zlib.compressobj(1, wbits=9, memLevel=1)  # a full-size one takes long to set up
        packed = packer.compress(self.run_of_row.astype(_index_type(len(runs))).tobytes()) + packer.flush()
        return [self.snapshot_id, runs, base64.b64encode(packed).decode()]

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> "Appended":
        snapshot_id, texts, packed = stored
        runs = [Run(parse_bucket_text(text), offset, rows) for text, offset, rows in texts]
        if packed is None:
            return cls(snapshot_id, runs)
        indices = np.frombuffer(zlib.decompress(base64.b64decode(packed)), _index_type(len(runs)))
        return cls(snapshot_id, runs, indices)


class Once(Protocol):
    """Both methods run off the event loop, perhaps many times for one request, so they must have no effects."""

    @property
    def key(self) -> str:
        """Begins with the protocol's name, such as `http/`, because a table has one set of keys."""

    def check(self, stored: Any | None, /) -> Appended | None:
        """None for a new request, or the earlier result for a duplicate. Raises to refuse the request."""

    def record(self, stored: Any | None, appended: Appended, /) -> Any:
        """The JSON value to store under the key. With dynamic buckets, those in `appended` are not final."""


def split_by_request(
    snapshot_id: int, placements: Sequence[Placement], row_counts: Sequence[int]
) -> list[Appended]:
    """Each request's part of a commit whose rows are those of the requests, one after the other."""
    bucket_ids = sorted({placement.bucket_id for placement in placements})
    number_of = {bucket_id: number for number, bucket_id in enumerate(bucket_ids)}
    numbers, offsets = np.empty(sum(row_counts), np.int32), np.empty(sum(row_counts), np.int64)
    for bucket_id, rows, start in placements:
        numbers[rows], offsets[rows] = number_of[bucket_id], (start or 0) + np.arange(len(rows))
    has_offsets = all(placement.start is not None for placement in placements)
    requests = np.repeat(np.arange(len(row_counts)), row_counts)
    # A run for each request and bucket, in that order.
    _, first_rows, run_of_row, counts = np.unique(
        requests * len(bucket_ids) + numbers, return_index=True, return_inverse=True, return_counts=True
    )
    firsts = zip(numbers[first_rows].tolist(), offsets[first_rows].tolist(), counts.tolist(), strict=True)
    runs = [Run(bucket_ids[number], offset if has_offsets else None, rows) for number, offset, rows in firsts]
    first_runs = np.searchsorted(requests[first_rows], np.arange(len(row_counts) + 1))
    run_of_row -= first_runs[requests]
    spans = zip(pairwise(first_runs.tolist()), pairwise(accumulate(row_counts, initial=0)), strict=True)
    return [
        Appended(snapshot_id, runs[first:last], run_of_row[begin:end] if last - first > 1 else None)
        for (first, last), (begin, end) in spans
    ]


def _index_type(run_count: int) -> str:
    return "u1" if run_count <= 256 else "<u4"
