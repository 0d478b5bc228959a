"""Sharing work out among tasks.

Invariant: the tasks, one after another, hold each bucket's rows and each key's rows in the order of their
commits. A Python task costs as much as reading several megabytes, so small files share one, and a large file is
cut by offset. Files that must be merged by key stay together.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import TypeGuard

from queue_tables.core.datafiles.file_reader import Span
from queue_tables.format.manifest import DataFile
from queue_tables.query.increments import Part, Records, Rows
from spark_source._limits import stored_bytes

Work = Span | Part

_BYTES_PER_FILE = 32 * 2**10  # what opening one is worth
_BYTES_PER_ROW = 16  # a row that compresses to nothing is still work for Spark
_SMALLEST_TASK_BYTES = 4 * 2**20
_LARGEST_TASK_BYTES = 128 * 2**20


def pack(work: Sequence[Work], task_bytes: int | None) -> list[list[Work]]:
    """Each task's work. Unless their size is given, both it and their number grow with the total."""
    whole = [one for one in work if not _has_offsets(one) and _files(one)]
    single = _in_layout_order([part for one in work if _has_offsets(one) for part in _by_file(one)])
    if task_bytes is None:
        balanced = int(math.sqrt(_SMALLEST_TASK_BYTES * sum(map(_cost, [*whole, *single]))))
        task_bytes = min(max(balanced, _SMALLEST_TASK_BYTES), _LARGEST_TASK_BYTES)
    tasks: list[list[Work]] = []
    room = 0.0
    for part in (*whole, *(part for span in single for part in _cut(span, task_bytes))):
        cost = _cost(part)
        if room < cost / 2:
            tasks.append([])
            room = task_bytes
        _add(tasks[-1], part)
        room -= cost
    return tasks


def _has_offsets(work: Work) -> TypeGuard[Span]:
    """A primary-key table's merged rows have none, in a batch or at the beginning of a stream."""
    return isinstance(work, Span) and 0 <= work.start < work.end


def _files(work: Work) -> Sequence[DataFile]:
    if isinstance(work, Span | Records):
        return work.files
    return work.span.files if isinstance(work, Rows) else [*work.before, *work.after]


def _by_file(span: Span) -> list[Span]:
    return [
        Span(span.bucket_id, max(span.start, file.start), min(span.end, file.end), [file])
        for file in span.files
        if file.row_count
    ]


def _in_layout_order(spans: list[Span]) -> list[Span]:
    """A rescale moves keys to other buckets, so all that was written before it goes first."""
    by_time = sorted(spans, key=lambda span: (span.files[0].creation_ms or 0, span.start))
    eras = groupby(by_time, lambda span: span.files[0].total_buckets)
    era_of = {id(span): era for era, (_, members) in enumerate(eras) for span in members}
    return sorted(spans, key=lambda span: era_of[id(span)])


def _cost(work: Work) -> float:
    if _has_offsets(work):
        rows = work.end - work.start
        return _BYTES_PER_FILE + _BYTES_PER_ROW * rows + stored_bytes(work.files[0], work.start, work.end)
    return sum(_BYTES_PER_FILE + _BYTES_PER_ROW * file.row_count + file.size_bytes for file in _files(work))


def _cut(span: Span, task_bytes: int) -> Iterator[Span]:
    rows = span.end - span.start
    count = min(rows, max(1, round((_cost(span) - _BYTES_PER_FILE) / task_bytes)))
    for start, end in pairwise(span.start + rows * index // count for index in range(count + 1)):
        yield span._replace(start=start, end=end)


def _add(task: list[Work], part: Work) -> None:
    """Adjacent files go into one span, within which the reader fetches ahead."""
    if task and _has_offsets(last := task[-1]) and _has_offsets(part) and _follows(last, part):
        task[-1] = last._replace(end=part.end, files=[*last.files, *part.files])
    else:
        task.append(part)


def _follows(last: Span, part: Span) -> bool:
    return (last.bucket_id, last.end, last.files[-1].end) == (part.bucket_id, part.start, part.files[0].start)
