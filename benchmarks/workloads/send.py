"""Send 100,000 dicts one by one, until all are acknowledged."""

import asyncio

from benchmarks.rows import make_rows
from benchmarks.systems import NATS, REDIS, Place
from benchmarks.timing import time_checked_receipt, time_sends
from benchmarks.workload import Comparison, Figures, Workload, beside_kafka


def measure(place: Place, count: int) -> Figures:
    rows, queue = make_rows(count), place.queue()
    with queue.created():
        seconds = asyncio.run(time_sends(queue, rows))
        asyncio.run(time_checked_receipt(queue, rows))
    return {"rate": count / seconds}


WORKLOAD = Workload(
    measure,
    size=100_000,
    tiny_size=2000,
    comparisons=[
        Comparison("Send", "rate", "rows/s", peers=(REDIS, NATS), at_least=8),
        *beside_kafka("Send", "rate", "rows/s", at_least=1.2),
    ],
)
