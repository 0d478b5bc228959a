"""The limits on one batch of a stream, and spending them on commits.

Rows are taken in the order of their commits, and each bucket gets a fair share of a commit that does not fit. So
no bucket runs ahead of the others and makes their rows late for the reader's watermark.
"""

import heapq
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from queue_tables.core.datafiles.file_reader import Span
from queue_tables.format.manifest import BucketId, DataFile

_UNLIMITED = 2**63


class BatchLimits(NamedTuple):
    """The most that one batch of a stream takes. It always takes at least one row."""

    rows: int | None = None
    files: int | None = None
    size_bytes: int | None = None


class FileSlice(NamedTuple):
    """The rows of a file that one commit wrote."""

    time_ms: int
    file: DataFile
    start: int
    end: int


def stored_bytes(file: DataFile, start: int, end: int) -> float:
    """The part of a file's size that falls to a range of offsets, if its rows are alike."""
    return file.size_bytes * (min(end, file.end) - max(start, file.start)) / file.row_count


class Budget:
    """What is left of one batch's limits."""

    def __init__(self, limits: BatchLimits) -> None:
        self._rows, self._max_files, size_bytes = (limit or _UNLIMITED for limit in limits)
        self._bytes = float(size_bytes)
        self._files: set[str] = set()
        self.is_spent = False

    def covers(self, spans: list[Span]) -> bool:
        return (
            sum(span.end - span.start for span in spans) <= self._rows
            and sum(len(span.files) for span in spans) <= self._max_files
            and sum(stored_bytes(file, one.start, one.end) for one in spans for file in one.files)
            <= self._bytes
        )

    def spend(self, commits: Iterable[list[FileSlice]]) -> dict[BucketId, int]:
        """The offset that each bucket reaches, by taking commits until the budget is spent."""
        reached: dict[BucketId, int] = {}
        for commit in commits:
            reached |= self._take(commit)
            if self.is_spent:
                break
        return reached

    def _take(self, commit: list[FileSlice]) -> dict[BucketId, int]:
        """Take all of a commit's rows, or an equal fraction in each bucket."""
        least = 0 if self._files else 1
        wanted: Counter[BucketId] = Counter()
        size_bytes = 0.0
        for _, file, start, end in commit:
            if file.name in self._files or len(self._files) < self._max_files:
                self._files.add(file.name)
                wanted[file.bucket_id] += end - start
                size_bytes += stored_bytes(file, start, end)
        total = wanted.total()
        affordable = total if size_bytes <= self._bytes else int(total * self._bytes / size_bytes)
        taken = max(least, min(affordable, self._rows))
        self._rows, self._bytes = self._rows - taken, self._bytes - size_bytes
        self.is_spent = taken < sum(one.end - one.start for one in commit) or self._bytes <= 0
        shares, reached = _shared_out(taken, wanted), {}
        for _, file, start, end in commit:
            if rows := min(end - start, shares.get(file.bucket_id, 0)):
                shares[file.bucket_id] -= rows
                reached[file.bucket_id] = start + rows
        return reached


def _shared_out(rows: int, wanted: Counter[BucketId]) -> dict[BucketId, int]:
    """In proportion, with what rounding leaves over going to the largest remainders."""
    total = wanted.total() or 1
    shares = {key: rows * count // total for key, count in wanted.items()}
    for key in heapq.nlargest(rows - sum(shares.values()), wanted, lambda key: rows * wanted[key] % total):
        shares[key] += 1
    return shares
