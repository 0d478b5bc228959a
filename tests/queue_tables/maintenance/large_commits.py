"""Commits that are large enough for a merge to copy."""

import random

import pyarrow as pa
import pyarrow.parquet as pq

from tests.queue_tables.harness import live_paths

SCHEMA = pa.schema({"n": pa.int64(), "tag": pa.string(), "blob": pa.binary()})
LARGE, HUGE = 1100, 4500  # rows for a file that is worth copying, and for one with block checksums


def rows(start, count):
    noise = random.Random(start)
    return pa.table(
        {
            "n": range(start, start + count),
            "tag": [None if n % 7 == 0 else "abc"[n % 3] for n in range(count)],
            "blob": [noise.randbytes(1000) for _ in range(count)],
        },
        SCHEMA,
    )


def write_commits(table, counts):
    start = table.read([]).num_rows
    commits = [rows(start + sum(counts[:index]), count) for index, count in enumerate(counts)]
    for commit in commits:
        table.write(commit)
    return pa.concat_tables(commits)


def row_groups(table):
    (path,) = live_paths(table)
    metadata = pq.read_metadata(path)
    return [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
