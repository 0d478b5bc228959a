"""10,000 records a second for three seconds, each from its send to its receipt in another process."""

from benchmarks.systems import REDIS, Goal, Place
from benchmarks.trickle import latency_percentiles
from benchmarks.workload import Comparison, Figures, Workload, beside_kafka

RATE = 10_000


def measure(place: Place, count: int) -> Figures:
    return latency_percentiles(place.aiming_at(Goal.LATENCY), count, RATE)


WORKLOAD = Workload(
    measure,
    size=3 * RATE,
    tiny_size=100,
    comparisons=[
        Comparison("Latency at 10,000 rows/s, p50", "p50", "ms", peers=(REDIS,), at_most=5),
        *beside_kafka("Latency at 10,000 rows/s, p50", "p50", "ms", at_most=0.5),
        *beside_kafka("Latency at 10,000 rows/s, p99", "p99", "ms"),
    ],
)
