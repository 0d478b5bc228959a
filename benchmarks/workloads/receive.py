"""Receive 100,000 records one by one as dicts, from the beginning and without storing a position."""

import asyncio

from benchmarks.rows import make_rows
from benchmarks.systems import NATS, REDIS, Place
from benchmarks.timing import time_checked_receipt, time_sends
from benchmarks.workload import Comparison, Figures, Workload, beside_kafka


def measure(place: Place, count: int) -> Figures:
    rows, queue = make_rows(count), place.queue()
    with queue.created():
        asyncio.run(time_sends(queue, rows))
        return {"rate": count / asyncio.run(time_checked_receipt(queue, rows))}


WORKLOAD = Workload(
    measure,
    size=100_000,
    tiny_size=2000,
    comparisons=[
        Comparison("Receive", "rate", "rows/s", peers=(REDIS, NATS), at_least=3),
        *beside_kafka("Receive", "rate", "rows/s", at_least=1.5),
    ],
)
