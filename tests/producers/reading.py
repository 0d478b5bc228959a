from pathlib import Path

import pyarrow as pa

from queue_tables.core.read.commits import CommitRun
from queue_tables.table import store_of


def stored(table):
    return table.read()["n"].to_pylist()


def batch_of(*bounds):
    return pa.table({"n": pa.array(range(*bounds), pa.int64())})


def data_files_on_disk(table):
    return list(Path(table.location).rglob("*.parquet"))


def commits_of(table):
    """The number of rows and the watermark of each commit, whether or not it has a snapshot of its own."""
    store, commits = store_of(table), []
    head = store.head()
    rows_by_id = {one["snapshot_id"]: one["added_rows"] for one in table.snapshots().to_pylist()}
    for snapshot_id in [*rows_by_id, head.snapshot.id + 1]:
        if run := CommitRun.of(store, head, snapshot_id):
            marks = [mark for mark in run.marks if mark.ranges]
            commits += [(sum(end - start for _, start, end in one.ranges), one.watermark_ms) for one in marks]
        elif snapshot_id in rows_by_id:
            commits.append((rows_by_id[snapshot_id], store.snapshots.get(snapshot_id).watermark))
    return commits
