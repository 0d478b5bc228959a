"""What is left on the disk after records were acknowledged one by one, while a consumer ID stood still."""

import asyncio
from pathlib import Path

from benchmarks.rows import check_rows, make_rows
from benchmarks.systems import Place
from benchmarks.systems.ours import Ours
from benchmarks.timing import time_each_commit
from benchmarks.workload import Comparison, Figures, Workload


def measure(place: Place, count: int) -> Figures:
    rows, ours = make_rows(count), Ours(place)
    ours.create()
    ours.table().reset_consumer("stopped", "earliest", create=True)
    asyncio.run(time_each_commit(ours, rows))
    check_rows(ours.read(), rows)
    blocks = [path.stat().st_blocks for path in Path(ours.table().location).rglob("*") if path.is_file()]
    return {"files": len(blocks), "size": 512 * sum(blocks) / 1e6}


WORKLOAD = Workload(
    measure,
    size=10_000,
    tiny_size=10,
    comparisons=[
        Comparison("10,000 single records, stopped consumer: files", "files", "files", at_most=500),
        Comparison("10,000 single records, stopped consumer: size", "size", "MB", at_most=10),
    ],
    is_slow=True,
)
