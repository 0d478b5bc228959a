"""confluent-kafka through `qtab serve`: records of 100 bytes in each direction, and one every 20 ms.

The client has its default settings, but that the producer is idempotent, and does not linger when latency is
measured. The native latency beside it is the `latency` workload's, taken in the same run.
"""

import asyncio
from collections.abc import Callable
from multiprocessing.connection import Connection
from time import monotonic, perf_counter, sleep
from typing import Any

import numpy as np
from confluent_kafka import Consumer, Producer

from benchmarks.children import child
from benchmarks.rows import BUCKETS, WrongRowsError, make_rows
from benchmarks.systems import Place
from benchmarks.systems.kafka import running_gateway
from benchmarks.timing import start_clock
from benchmarks.workload import Comparison, Figures, Workload
from benchmarks.workloads import latency
from queue_tables import Catalog

_RECORDS_PER_TRICKLED = 4000
_INTERVAL_SECONDS = 0.02
_PATIENCE_SECONDS = 120


def measure(place: Place, count: int) -> Figures:
    values = [text.encode() for text in make_rows(count)["payload"].to_pylist()]
    trickled, warehouse = max(5, count // _RECORDS_PER_TRICKLED), place.inside("served").location
    for topic in ("bulk", "trickle"):
        Catalog(warehouse).create_topic(topic, BUCKETS)
    with running_gateway(warehouse) as (address, _):
        p50, p99 = np.percentile(_latencies_ms(address, values[:trickled]), [50, 99])
        produce_seconds = _time_producing(address, values)
    with running_gateway(warehouse) as (address, _):  # a new one has nothing cached
        consume_seconds = _time_checked_consuming(address, values)
    native = latency.measure(place.inside("native"), trickled)["p50"]
    return {
        "produce": count / produce_seconds,
        "consume": count / consume_seconds,
        "p50": p50,
        "p99": p99,
        "native p50": native,
    }


def _client(kind: Any, address: str, topic: str, settings: dict[str, Any]) -> Any:
    """Connected, and with the topic's metadata."""
    client = kind({"bootstrap.servers": address, "enable.metrics.push": False, **settings})
    client.list_topics(topic, _PATIENCE_SECONDS)
    return client


def _subscribed(address: str, topic: str, on_assign: Callable[[], None] = lambda: None) -> Any:
    consumer = _client(Consumer, address, topic, {"group.id": "benchmark", "auto.offset.reset": "earliest"})
    consumer.subscribe([topic], on_assign=lambda *_: on_assign())
    return consumer


def _time_producing(address: str, values: list[bytes]) -> float:
    producer = _client(Producer, address, "bulk", {"enable.idempotence": True})
    producer.produce("trickle", b"")  # so that it has its producer ID
    producer.flush(_PATIENCE_SECONDS)
    started = start_clock()
    for value in values:
        while True:
            try:
                producer.produce("bulk", value)
                break
            except BufferError:
                producer.poll(0.005)
    if producer.flush(_PATIENCE_SECONDS):
        raise WrongRowsError("Some records were never acknowledged.")
    return perf_counter() - started


def _time_checked_consuming(address: str, values: list[bytes]) -> float:
    """From when the group has formed."""
    found, times = list[bytes](), list[float]()
    consumer = _subscribed(address, "bulk", lambda: times.append(perf_counter()))
    give_up_at = monotonic() + _PATIENCE_SECONDS
    while len(found) < len(values) and monotonic() < give_up_at:
        found += [message.value() for message in consumer.consume(min(10_000, len(values) - len(found)), 0.1)]
    seconds = perf_counter() - times[0]
    consumer.close()
    _check(found, values)
    return seconds


def _latencies_ms(address: str, values: list[bytes]) -> np.ndarray:
    producer = _client(Producer, address, "trickle", {"enable.idempotence": True, "linger.ms": 0})
    sent_at = {}
    with child(_receive, address, BUCKETS, len(values)) as receiver:
        for bucket in range(BUCKETS):
            producer.produce("trickle", b"", partition=bucket)
        receiver.recv()
        for value in values:
            sleep(_INTERVAL_SECONDS)
            sent_at[value] = monotonic()
            producer.produce("trickle", value, key=value[:10])
        receipts = receiver.recv()
    producer.flush(_PATIENCE_SECONDS)
    _check([value for value, _ in receipts], values)
    return 1000 * np.array([time - sent_at[value] for value, time in receipts])


async def _receive(parent: Connection, address: str, warm_up: int, count: int) -> list[tuple[bytes, float]]:
    def take(count: int) -> list[tuple[bytes, float]]:
        return [(consumer.poll(_PATIENCE_SECONDS).value(), monotonic()) for _ in range(count)]

    consumer = _subscribed(address, "trickle")
    await asyncio.to_thread(take, warm_up)
    parent.send("warm")
    return await asyncio.to_thread(take, count)


def _check(found: list[bytes], expected: list[bytes]) -> None:
    if sorted(found) != sorted(expected):
        raise WrongRowsError(f"Expected {len(expected):,} records, but found {len(found):,} or other values.")


WORKLOAD = Workload(
    measure,
    size=1_000_000,
    tiny_size=2000,
    comparisons=[
        Comparison("Kafka client, produce", "produce", "rows/s", at_least=100_000),
        Comparison("Kafka client, consume", "consume", "rows/s", at_least=100_000),
        Comparison("Kafka client, latency p50", "p50", "ms", own="native p50", at_most=2),
        Comparison("Kafka client, latency p99", "p99", "ms", own="p50"),
    ],
)
