"""The latency workload on MinIO, with 30 ms added to each request.

Sender and receiver have a proxy each, so that the receiver's polls are not counted against a commit.
"""

import math
from statistics import median

from benchmarks.systems import Place
from benchmarks.trickle import Span, trickle
from benchmarks.workload import Comparison, Figures, Workload
from benchmarks.workloads import MINIO
from tests.support.minio import running_minio
from tests.support.slow_proxy import Request, SlowProxy

_DELAY_SECONDS = 0.03


def measure(place: Place, count: int) -> Figures:
    with (
        running_minio(place.location) as minio,
        SlowProxy(minio, _DELAY_SECONDS) as writes,
        SlowProxy(minio, _DELAY_SECONDS) as reads,
    ):
        warehouse = minio.new_warehouse()
        sender, receiver = (
            Place(place.system, warehouse.url, storage_options=proxy.route(warehouse).storage_options)
            for proxy in (writes, reads)
        )
        with sender.queue().created():
            latencies_ms, sends = trickle(sender, receiver, count)
    return {
        "round trips": median(_round_trips(writes.requests, send) for send in sends),
        "p50": median(latencies_ms),
    }


def _round_trips(requests: list[Request], send: Span) -> int:
    """The longest chain of requests within a send, each of which began after the one before had ended."""
    (free_at, acknowledged_at), length = send, 0
    for end, start in sorted((request.end or math.inf, request.start) for request in requests):
        if free_at <= start and end <= acknowledged_at:
            free_at, length = end, length + 1
    return length


WORKLOAD = Workload(
    measure,
    size=250,
    tiny_size=5,
    comparisons=[
        Comparison("Object store, commit", "round trips", "round trips", at_most=2),
        Comparison("Object store, latency p50", "p50", "ms", at_most=170),
    ],
    needs=(MINIO,),
)
