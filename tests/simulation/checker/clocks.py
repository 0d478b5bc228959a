"""Whatever the clock has shown, a table's times are right once it has been right for hours."""

from queue_tables.table import store_of
from queue_tables.times import to_datetime
from tests.simulation.checker.violation import require


def check_recovery(table, check, process):
    """Call it after maintenance, with no consumer ID left."""
    now_ms, options = process.now_ms(), store_of(table).definition.options
    now, head = to_datetime(now_ms), check.history.head
    if not head.id:
        return
    times = table.snapshots()["committed_at"].to_pylist()
    require(times == sorted(times) and times[-1] <= now, "Commit times are in order and past", now, times)
    check.check_scan([head.id], table.read(timestamp=now).to_pylist(), is_past=True)
    is_plausible = (head.watermark or 0) <= now_ms + options.watermark_lead_ms
    require(is_plausible, "A watermark is not far beyond the clock", head.watermark)
    if options.retention_ms is not None:
        process.sleep(1 + options.retention_ms / 1000)
        table.maintain()
        left, steps = check.model.scanned(None), store_of(table).known_state().clock_steps
        require(not left, "Retention removes old rows", table.files()["committed_at"].to_pylist(), steps)
