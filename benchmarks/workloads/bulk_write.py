"""Write 2M Arrow rows as one commit."""

from benchmarks.rows import check_rows, make_rows
from benchmarks.systems import DELTA, JAVA_PAIMON, PAIMON_RUST, PARQUET, PYPAIMON, Place
from benchmarks.timing import time_writes
from benchmarks.workload import Comparison, Figures, Workload


def measure(place: Place, count: int) -> Figures:
    rows, store = make_rows(count), place.store()
    store.create()
    seconds = time_writes(store, [rows])
    check_rows(store.read(), rows)
    return {"rate": count / seconds}


WORKLOAD = Workload(
    measure,
    size=2_000_000,
    tiny_size=5000,
    comparisons=[
        Comparison("Bulk write", "rate", "rows/s", peers=(PARQUET,), at_least=0.8),
        Comparison("Bulk write", "rate", "rows/s", peers=(PAIMON_RUST,), at_least=2),
        Comparison("Bulk write", "rate", "rows/s", peers=(DELTA,)),
        Comparison("Bulk write", "rate", "rows/s", peers=(JAVA_PAIMON,)),
        Comparison("Bulk write", "rate", "rows/s", peers=(PYPAIMON,)),
    ],
)
