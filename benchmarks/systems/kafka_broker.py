"""One Apache Kafka broker for all workloads, because a JVM is fast only after some work."""

import asyncio
import atexit
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import MappingProxyType

from benchmarks.rows import make_rows
from benchmarks.systems import KAFKA, KAFKA_SYNCING, Goal, Place
from benchmarks.timing import time_checked_receipt, time_each_commit, time_sends
from benchmarks.trickle import trickle
from tests.support import TOOLS
from tests.support.kafka import Broker

_BULK_ROWS, _SINGLE_ROWS, _STEADY_ROWS = 500_000, 10_000, 30_000
_QUICK_DIVISOR = 100


class _FastBroker(Broker):
    """With the heap and collector of Kafka's own start script, and none of the tests' economies."""

    jvm_flags = (
        "-Xms1g",
        "-Xmx1g",
        "-XX:+UseG1GC",
        "-XX:MaxGCPauseMillis=20",
        "-XX:InitiatingHeapOccupancyPercent=35",
    )
    tuning = MappingProxyType({})


def start_warm_broker(*, quick: bool) -> int:
    """Returns its port. It ends with this process."""
    print("Starting Kafka, and warming it up", file=sys.stderr)
    folder = TemporaryDirectory(prefix="bench-kafka-", dir=TOOLS)
    atexit.register(folder.cleanup)
    broker = _FastBroker(Path(folder.name))
    atexit.register(broker.stop)
    broker.start()
    port = int(broker.address.rpartition(":")[2])
    for system in (KAFKA, KAFKA_SYNCING):
        _warm_up(Place(system, f"{folder.name}/{system}", port=port), _QUICK_DIVISOR if quick else 1)
    return port


def _warm_up(place: Place, divisor: int) -> None:
    """Large batches, single records and waiting fetches take different paths through a broker."""
    rows = make_rows(_BULK_ROWS // divisor)
    with (queue := place.queue()).created():
        asyncio.run(time_sends(queue, rows))
        asyncio.run(time_checked_receipt(queue, rows))
    with (queue := place.inside("single").aiming_at(Goal.ROUND_TRIP).queue()).created():
        asyncio.run(time_each_commit(queue, rows[: _SINGLE_ROWS // divisor]))
    with (steady := place.inside("steady").aiming_at(Goal.LATENCY)).queue().created():
        trickle(steady, steady, _STEADY_ROWS // divisor, 10_000)
