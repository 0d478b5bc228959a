"""The two latency workloads for a minute each, which takes in cuts and merges."""

from benchmarks.systems import Goal, Place
from benchmarks.trickle import latency_percentiles
from benchmarks.workload import Comparison, Figures, Workload

_RATES = {"50 rows/s": 50, "10,000 rows/s": 10_000}


def measure(place: Place, milliseconds: int) -> Figures:
    figures = {}
    for name, rate in _RATES.items():
        own = place.inside(str(rate)).aiming_at(Goal.LATENCY)
        found = latency_percentiles(own, rate * milliseconds // 1000, rate)
        figures |= {f"{percentile} at {name}": ms for percentile, ms in found.items()}
    return figures


WORKLOAD = Workload(
    measure,
    size=60_000,
    tiny_size=100,
    comparisons=[
        Comparison(
            f"Latency for 60 s, p99 at {name}", f"p99 at {name}", "ms", own=f"p50 at {name}", at_most=5
        )
        for name in _RATES
    ],
    is_slow=True,
)
