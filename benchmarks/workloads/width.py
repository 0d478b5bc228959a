"""One gateway with many topics: what an idle group costs on a disk, and what idle topics cost on MinIO.

The size is the number of topics on a disk. Fifty groups share them, and then one group follows them all. MinIO
has a fifth as many, each of which has been read. Its figure is the rate of requests after that, plus those of
the gateway's first round of maintenance, spread over the time until the next.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from time import monotonic, sleep
from typing import Any

import psutil
from confluent_kafka import Consumer, TopicPartition

from benchmarks.rows import WrongRowsError
from benchmarks.systems import Place
from benchmarks.workload import Comparison, Figures, Workload
from benchmarks.workloads import MINIO
from queue_gateway._maintenance import FIRST_ROUND_SECONDS, round_seconds
from queue_tables import Catalog
from queue_tables.engine import Runtime
from tests.support.gateway import Gateway
from tests.support.minio import running_minio
from tests.support.slow_proxy import SlowProxy

_SIZE, _GROUPS = 1000, 50
_IDLE_SECONDS, _SILENT_SECONDS = 8, 2
_PATIENCE_SECONDS, _MAX_WAITS = 300, 10


def measure(place: Place, count: int) -> Figures:
    seconds = max(1, _IDLE_SECONDS * count // _SIZE)
    with ThreadPoolExecutor(1) as beside:  # both mostly wait, and neither figure depends on the other's load
        remote = beside.submit(_on_minio, place, math.ceil(count / 5), seconds)
        return _on_a_disk(place.inside("disk"), count, seconds) | remote.result()


def _on_a_disk(place: Place, count: int, seconds: float) -> Figures:
    topics = _filled_topics(Catalog(place.location), count)
    with Gateway(place.location, "--kafka-port", "0") as gateway, ExitStack() as consumers:

        def member(group: str, subscribed: list[str]) -> Any:
            consumer = consumers.enter_context(closing(_consumer(gateway.kafka_address, group)))
            consumer.subscribe(subscribed)
            return consumer

        shares = [topics[first::_GROUPS] for first in range(min(count, _GROUPS))]
        for consumer, share in [(member(f"group-{n}", share), share) for n, share in enumerate(shares)]:
            _read_and_commit(consumer, share)
        consumers.close()
        _read_and_commit(idle := member("idle", topics), topics)
        return _idle_figures(psutil.Process(gateway.process.pid), lambda: idle.poll(seconds))


def _idle_figures(server: psutil.Process, wait: Callable[[], object]) -> Figures:
    def counters() -> tuple[float, float, float]:
        return monotonic(), sum(server.cpu_times()[:2]), server.io_counters().write_bytes

    wait()  # for what the reading has set off to end
    before = counters()
    for _ in range(_MAX_WAITS):  # the counters are too coarse for a short wait
        wait()
        seconds, cpu_seconds, written_bytes = (
            now - then for now, then in zip(counters(), before, strict=True)
        )
        if cpu_seconds and written_bytes:
            break
    return {
        "cpu": 100 * cpu_seconds / seconds,
        "threads": server.num_threads(),
        "written": written_bytes / 1000 / seconds,
    }


def _on_minio(place: Place, count: int, seconds: float) -> Figures:
    with running_minio(place.location) as minio, SlowProxy(minio) as proxy:
        direct = minio.new_warehouse()
        counted = proxy.route(direct)
        topics = _filled_topics(Catalog(direct.url, storage_options=direct.storage_options), count)
        with Gateway(counted.url, "--kafka-port", "0", environment=counted.environment) as gateway:
            sleep(FIRST_ROUND_SECONDS)
            _wait_for_silence(proxy.requests)
            round_rate = len(proxy.requests) / round_seconds(count, is_remote=True)
            with closing(_consumer(gateway.kafka_address, "unused")) as consumer:
                consumer.assign([TopicPartition(topic, 0, 0) for topic in topics])
                _read(consumer, topics)
            _wait_for_silence(proxy.requests)
            proxy.requests.clear()
            sleep(seconds)
            return {"requests": round_rate + len(proxy.requests) / seconds}


def _wait_for_silence(requests: Sequence[object]) -> None:
    """A gateway that never falls silent is measured as it is."""
    count, give_up_at = -1, monotonic() + _PATIENCE_SECONDS
    while count != len(requests) and monotonic() < give_up_at:
        count = len(requests)
        sleep(_SILENT_SECONDS)


def _filled_topics(catalog: Catalog, count: int) -> list[str]:
    """Each has one record, whose value is the topic's name."""
    topics = [f"topic-{number}" for number in range(count)]
    Runtime().map(lambda name: catalog.create_topic(name, 1).write({"value": name.encode()}), topics, width=4)
    return topics


def _consumer(address: str, group: str) -> Any:
    settings = {"auto.offset.reset": "earliest", "enable.auto.commit": False, "enable.metrics.push": False}
    return Consumer({"bootstrap.servers": address, "group.id": group, **settings})


def _read_and_commit(consumer: Any, topics: Sequence[str]) -> None:
    _read(consumer, topics)
    if any(part.error for part in consumer.commit(asynchronous=False)):
        raise WrongRowsError("A group could not commit.")


def _read(consumer: Any, topics: Sequence[str]) -> None:
    found, give_up_at = list[tuple[str, bytes]](), monotonic() + _PATIENCE_SECONDS
    while len(found) < len(topics) and monotonic() < give_up_at:
        found += [(one.topic(), one.value()) for one in consumer.consume(len(topics) - len(found), 0.1)]
    if sorted(found) != sorted((topic, topic.encode()) for topic in topics):
        raise WrongRowsError(f"Expected a record from each of {len(topics):,} topics, but found others.")


WORKLOAD = Workload(
    measure,
    size=_SIZE,
    tiny_size=4,
    comparisons=[
        Comparison("One idle group on 1,000 topics, CPU", "cpu", "% of a core", at_most=5),
        Comparison("One idle group on 1,000 topics, threads", "threads", "threads", at_most=40),
        Comparison("One idle group on 1,000 topics, written", "written", "kB/s", at_most=10),
        Comparison("Idle gateway with 200 topics on MinIO", "requests", "requests/s", at_most=3),
    ],
    needs=(MINIO,),
    is_slow=True,
)
