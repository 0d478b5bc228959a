"""Send one dict, wait for its acknowledgement, and repeat."""

import asyncio

from benchmarks.rows import make_rows
from benchmarks.systems import Goal, Place
from benchmarks.timing import time_checked_receipt, time_each_commit
from benchmarks.workload import Figures, Workload, beside_kafka

_WARM_UP_RECORDS = 20  # The client is new.


def measure(place: Place, count: int) -> Figures:
    rows, queue = make_rows(_WARM_UP_RECORDS + count), place.aiming_at(Goal.ROUND_TRIP).queue()
    with queue.created():
        durations = asyncio.run(time_each_commit(queue, rows))
        asyncio.run(time_checked_receipt(queue, rows))
    return {"rate": count / sum(durations[_WARM_UP_RECORDS:])}


WORKLOAD = Workload(
    measure,
    size=2000,
    tiny_size=10,
    comparisons=beside_kafka("Send one and wait", "rate", "rows/s", at_least=0.5),
)
