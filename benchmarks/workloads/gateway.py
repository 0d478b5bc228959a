"""One Kafka client, through `qtab serve` and against Apache Kafka: sending, receiving and latency.

The gateway alone also meets clients that are not tuned, and a topic with many partitions. The size is the number of
dicts to send. At the full size, each rate is offered for three seconds, and memory is measured with 600 records of
1 MB that are produced and then consumed.
"""

import asyncio
import os
import time
from contextlib import closing
from dataclasses import replace

import psutil
from confluent_kafka import Consumer, Producer, TopicPartition

from benchmarks.footprint import peak_memory_bytes
from benchmarks.rows import BUCKETS, WrongRowsError, make_rows
from benchmarks.systems import GATEWAY, OURS, Goal, Place
from benchmarks.systems.kafka import running_gateway
from benchmarks.timing import time_checked_receipt, time_sends
from benchmarks.trickle import latency_percentiles
from benchmarks.workload import Comparison, Figures, Workload, beside_kafka
from queue_tables import Catalog

_SIZE, _OFFERED_SECONDS = 300_000, 3
_LARGE_RECORDS, _LARGE_BYTES, _REST_SECONDS = 600, 1_000_000, 30
_PATIENCE_SECONDS = 120
_BUSY, _FEW_PARTITIONS, _NATIVE = "tuned client", "8 partitions", "no gateway"


def measure(place: Place, count: int) -> Figures:
    def p50(name: str, goal: Goal, rate: int, **changes: object) -> Figures:
        offered = max(5, rate * _OFFERED_SECONDS * count // _SIZE)
        inside = replace(place.inside(name).aiming_at(goal), **changes)
        return {name: latency_percentiles(inside, offered, rate)["p50"]}

    rows, queue = make_rows(count), place.inside("bulk").queue()
    with queue.created():
        figures = {"send": count / asyncio.run(time_sends(queue, rows))}
        figures["receive"] = count / asyncio.run(time_checked_receipt(queue, rows))
    figures |= p50(_BUSY, Goal.LATENCY, 10_000)
    if place.system == GATEWAY:
        figures |= p50("no linger", Goal.NO_LINGER, 10_000)
        figures |= p50(_FEW_PARTITIONS, Goal.NONE, 2000)
        figures |= p50("100 partitions", Goal.NONE, 2000, partitions=100)
        figures |= p50("quiet", Goal.LATENCY, 50)
        figures |= p50(_NATIVE, Goal.LATENCY, 50, system=OURS)
        figures |= _memory_mb(place.inside("large").location, count / _SIZE)
    return figures


def _memory_mb(warehouse: str, scale: float) -> Figures:
    count, filling = max(2, int(_LARGE_RECORDS * scale)), os.urandom(_LARGE_BYTES - 8)
    Catalog(warehouse).create_topic("large", BUCKETS)
    with running_gateway(warehouse) as (address, pid):
        settings = {"bootstrap.servers": address, "enable.metrics.push": False, "log_level": 0}
        producer = Producer({**settings, "message.max.bytes": 2 * _LARGE_BYTES})
        for number in range(count):
            producer.produce("large", number.to_bytes(8) + filling, partition=number % BUCKETS)
        producer.flush(_PATIENCE_SECONDS)
        with closing(Consumer({**settings, "group.id": "unused", "enable.auto.commit": False})) as consumer:
            consumer.assign([TopicPartition("large", partition, 0) for partition in range(BUCKETS)])
            missing = set(range(count))
            while missing:
                message = consumer.poll(_PATIENCE_SECONDS)
                if message is None or message.value()[8:] != filling:
                    raise WrongRowsError(f"{len(missing):,} large records never came.")
                missing.remove(int.from_bytes(message.value()[:8]))
        time.sleep(_REST_SECONDS * scale)
        return {"peak": peak_memory_bytes(pid) / 1e6, "at rest": psutil.Process(pid).memory_info().rss / 1e6}


WORKLOAD = Workload(
    measure,
    size=_SIZE,
    tiny_size=1000,
    comparisons=[
        replace(comparison, title=f"Gateway, {comparison.title}", system=GATEWAY)
        for comparison in [
            *beside_kafka("send", "send", "rows/s", at_least=0.75),
            *beside_kafka("receive", "receive", "rows/s", at_least=0.75),
            *beside_kafka("p50 at 10,000 rows/s", _BUSY, "ms", at_most=1),
            Comparison("the same with only `linger.ms=0`", "no linger", "ms", own=_BUSY, at_most=2),
            Comparison(
                "default client at 2,000 rows/s on 100 partitions",
                "100 partitions",
                "ms",
                own=_FEW_PARTITIONS,
                at_most=3,
            ),
            Comparison("p50 at 50 rows/s", "quiet", "ms", own=_NATIVE, at_most=1.5, subtracts=True),
            Comparison("memory with 600 records of 1 MB, at the peak", "peak", "MB", at_most=500),
            Comparison("the same half a minute later", "at rest", "MB", at_most=250),
        ]
    ],
)
