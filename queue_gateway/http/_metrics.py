"""Prometheus metrics. Counters are this server's own; gauges come from its survey of the warehouse."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

_Sample = tuple[str, tuple[str, ...], float | None]

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_OF_TABLES = {
    "table_readable": "1 if the table's metadata could be read at the last try, else 0.",
    "table_read_timestamp_seconds": "When the gauges of the table and its consumer IDs were read, as a Unix time.",
    "table_committed_rows": "Rows ever committed, by any writer, and those of aborted Kafka transactions.",
    "table_rows": "Rows in the live data files.",
    "table_files": "Live data files.",
    "table_size_bytes": "The size of the live data files.",
    "table_snapshots": "Snapshots that have not expired.",
    "table_watermark_timestamp_seconds": "The watermark, as a Unix time.",
    "table_last_commit_timestamp_seconds": "When the latest snapshot was committed, as a Unix time.",
}
_OF_CONSUMERS = {
    "consumer_broken": "1 if it cannot go on until it is reset, else 0.",
    "consumer_rows_behind": "Rows that the consumer ID has yet to consume.",
    "consumer_time_behind_seconds": "How long its oldest unconsumed row has waited.",
    "consumer_pinned_snapshots": "Snapshots that it keeps from expiring.",
    "consumer_held_bytes": "The size of its unconsumed rows and pinned snapshots.",
    "consumer_members": "Its live consumers and workers.",
    "consumer_ready": "Its jobs that no worker has.",
    "consumer_in_flight": "Its jobs that workers have claimed.",
    "consumer_waiting": "Its jobs that wait for a retry, and the table's delayed sends.",
    "consumer_dead_letters": "Its jobs that were given up, and not redriven.",
}


class Metrics:
    """One server's counters, and their text for a scrape."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "qtab", "registry": self._registry}
        ProcessCollector(registry=self._registry)
        self.requests = Counter("http_requests", "HTTP requests answered.", ["route", "status"], **ours)
        self.connections = Gauge("http_connections", "Open HTTP connections.", **ours)
        self.refused_connections = Counter("http_refused_connections", "Connections over the limit.", **ours)
        self.delivered = Counter("rows_delivered", "Rows sent to HTTP clients.", ["table"], **ours)
        self._stored = Counter("rows_stored", "Rows that this server committed.", ["table"], **ours)
        self._commits = Histogram(
            "commit_seconds", "The time per commit.", ["table"], buckets=_SECONDS, **ours
        )

    def note_commit(self, table: str, rows: int, seconds: float) -> None:
        self._stored.labels(table).inc(rows)
        self._commits.labels(table).observe(seconds)

    def text(self, survey: dict[str, Any]) -> bytes:
        """The counters, and a gauge for each of a survey's figures that is known."""
        scrape = CollectorRegistry()
        gauges = {
            name: Gauge(name, meaning, labels, namespace="qtab", registry=scrape)
            for meanings, labels in ((_OF_TABLES, ["table"]), (_OF_CONSUMERS, ["table", "consumer_id"]))
            for name, meaning in meanings.items()
        }
        for name, labels, value in _samples(survey):
            if value is not None:
                gauges[name].labels(*labels).set(value)
        return generate_latest(self._registry) + generate_latest(scrape)


def _samples(survey: dict[str, Any]) -> Iterator[_Sample]:
    for one in survey["unreadable"]:
        yield "table_readable", (one["table"],), 0
    for table in survey["tables"]:
        times = {"read": "read_at", "watermark": "watermark", "last_commit": "committed_at"}
        values = {
            f"{name}_timestamp_seconds": table[key] and table[key].timestamp() for name, key in times.items()
        }
        values |= table | {"readable": 1}
        yield from ((name, (table["table"],), values[name.removeprefix("table_")]) for name in _OF_TABLES)
        for one in table["consumers"]:
            values = one | {"broken": one["error"] is not None, "time_behind_seconds": one["time_behind"]}
            labels = table["table"], one["consumer_id"]
            yield from ((name, labels, values[name.removeprefix("consumer_")]) for name in _OF_CONSUMERS)
