"""One record every 20 ms, from its send to its receipt in another process."""

from benchmarks.systems import PAIMON_RUST, PYPAIMON, REDIS, Goal, Place
from benchmarks.trickle import latency_percentiles
from benchmarks.workload import Comparison, Figures, Workload, beside_kafka


def measure(place: Place, count: int) -> Figures:
    return latency_percentiles(place.aiming_at(Goal.LATENCY), count)


WORKLOAD = Workload(
    measure,
    size=250,
    tiny_size=5,
    comparisons=[
        Comparison("Latency, p50", "p50", "ms", peers=(PAIMON_RUST,), at_most=0.25),
        Comparison("Latency, p50", "p50", "ms", peers=(REDIS,), at_most=2.5),
        Comparison("Latency, p50", "p50", "ms", peers=(PYPAIMON,)),
        *beside_kafka("Latency, p50", "p50", "ms", at_most=2),
        Comparison("Latency, p99", "p99", "ms", own="p50", at_most=4),
    ],
)
