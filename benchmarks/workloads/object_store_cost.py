"""The price of one commit a second on MinIO, with cuts and maintenance, by S3 Standard's prices in us-east-1.

The clock skips to each next second, and the steps that a producer takes in the background are taken in between.
The size is the number of seconds that count. They follow twenty minutes, by when snapshots expire.
"""

from collections import Counter

from benchmarks.rows import SCHEMA, check_rows, make_rows
from benchmarks.systems import Place
from benchmarks.workload import Comparison, Figures, Workload
from benchmarks.workloads import MINIO
from queue_tables.catalog import catalog_on
from queue_tables.engine import Runtime, TableWriter, maintenance_of, store_of
from queue_tables.maintenance.maintainer import MaintenanceReport
from queue_tables.storage import open_storage
from tests.support.minio import running_minio
from tests.support.slow_proxy import SlowProxy

_MAINTENANCE_SECONDS = 5
_MONTH_SECONDS = 30 * 86_400
_GET_DOLLARS, _OTHER_DOLLARS = 0.0004 / 1000, 0.005 / 1000


class _SkippingClock(Runtime):
    skipped_seconds = 0

    def monotonic(self) -> float:
        return super().monotonic() + self.skipped_seconds

    def now_ms(self) -> int:
        return super().now_ms() + 1000 * self.skipped_seconds


def measure(place: Place, seconds: int) -> Figures:
    clock, warm_up_seconds = _SkippingClock(), min(seconds, 1200)
    rows = make_rows(warm_up_seconds + seconds)
    with running_minio(place.location) as minio, SlowProxy(minio, 0) as proxy:
        warehouse = proxy.route(minio.new_warehouse())
        catalog = catalog_on(open_storage(warehouse.url, warehouse.storage_options, clock))
        table = catalog.create_table("rows", SCHEMA)
        writer = TableWriter(store_of(table), uses_journal=True)
        for second in range(len(rows)):
            if second == warm_up_seconds:
                proxy.requests.clear()
            clock.skipped_seconds += 1
            writer.append(writer.stager.stage(writer.stager.check_rows(rows.slice(second, 1))))
            if second % _MAINTENANCE_SECONDS == 0:
                maintenance_of(table).step(MaintenanceReport())
        kinds = Counter("LIST" if "list-type" in one.path else one.method for one in proxy.requests)
        check_rows(table.read(), rows)
    dollars = _GET_DOLLARS * kinds["GET"] + _OTHER_DOLLARS * (kinds.total() - kinds["GET"])
    return {"price": dollars * _MONTH_SECONDS / seconds} | {kind: n / seconds for kind, n in kinds.items()}


WORKLOAD = Workload(
    measure,
    size=1200,
    tiny_size=5,
    comparisons=[Comparison("Object store, one commit a second", "price", "dollars a month", at_most=35)],
    needs=(MINIO,),
    is_slow=True,
)
