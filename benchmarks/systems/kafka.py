"""confluent-kafka with `acks=all` and records as JSON, against Apache Kafka or through `qtab serve`.

The reader is assigned every partition. It joins no group and stores no position, as no other reader does.
"""

import hashlib
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from time import monotonic
from typing import Any, ClassVar, NamedTuple

import msgspec
from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from benchmarks.rows import Record, WrongRowsError
from benchmarks.systems import Goal, Place, Receive, Send, Take
from benchmarks.systems.broker import HOST
from queue_tables import Catalog

_PATIENCE_SECONDS = 120


class _Tuning(NamedTuple):
    producer: dict[str, Any]
    consumer: dict[str, Any]
    records_per_poll: int = 1  # A larger batch would wait until it is full.
    awaits_acks: bool = False  # Otherwise only closing does, and a record never waits for an earlier one's.


# With no bound on the requests in flight, a broker that syncs each of them falls seconds behind.
_AT_ONCE = {"linger.ms": 0, "max.in.flight": 1}
_NO_BACKOFF = {"fetch.queue.backoff.ms": 1}
_TUNINGS = {
    Goal.THROUGHPUT: _Tuning({}, _NO_BACKOFF, records_per_poll=1000, awaits_acks=True),
    Goal.ROUND_TRIP: _Tuning(_AT_ONCE, _NO_BACKOFF, awaits_acks=True),
    Goal.LATENCY: _Tuning(_AT_ONCE, _NO_BACKOFF),
    Goal.NO_LINGER: _Tuning({"linger.ms": 0}, {}),
    Goal.NONE: _Tuning({}, {}),
}


class Kafka:
    """A topic of its own for each run, on a broker that is already running. It does not fsync."""

    topic_settings: ClassVar[dict[str, str]] = {}

    def __init__(self, place: Place) -> None:
        self._place, self._tuning = place, _TUNINGS[place.goal]
        self._topic = f"rows_{hashlib.sha256(place.location.encode()).hexdigest()[:16]}"

    @contextmanager
    def created(self) -> Iterator[None]:
        admin, topic = self._client(AdminClient, {}), self._topic
        wanted = NewTopic(topic, self._place.partitions, config=self.topic_settings)
        admin.create_topics([wanted])[topic].result()
        try:
            self._wait_for_partitions(admin)
            yield
        finally:
            admin.delete_topics([topic])[topic].result()

    @asynccontextmanager
    async def sending(self) -> AsyncIterator[Send]:
        async def send(records: list[Record]) -> None:
            for record in records:
                while True:
                    try:
                        produce(topic, encode(record), record["key"])
                        break
                    except BufferError:
                        producer.poll(0.001)
            if self._tuning.awaits_acks:
                _flush(producer)
            else:
                producer.poll(0)

        reports = {"on_delivery": _raise_failure, "delivery.report.only.error": True}
        producer = self._client(Producer, {"acks": "all", **reports, **self._tuning.producer})
        producer.list_topics(self._topic, _PATIENCE_SECONDS)
        produce, topic, encode = producer.produce, self._topic, msgspec.json.Encoder().encode
        yield send
        _flush(producer)

    @asynccontextmanager
    async def receiving(self) -> AsyncIterator[Receive]:
        async def receive(count: int, take: Take) -> None:
            while count:
                messages = consumer.consume(min(count, self._tuning.records_per_poll), _PATIENCE_SECONDS)
                if not messages:
                    raise WrongRowsError(f"{count:,} records never came.")
                for message in messages:
                    take(decode(message.value()))
                count -= len(messages)

        decode, settings = msgspec.json.Decoder().decode, {"group.id": "unused", "enable.auto.commit": False}
        with closing(self._client(Consumer, settings | self._tuning.consumer)) as consumer:
            consumer.assign(self._partitions())  # Asking for metadata first would cost it 50 ms.
            yield receive

    def _client(self, kind: Any, settings: dict[str, Any]) -> Any:
        address = f"{HOST}:{self._place.port}"
        return kind({"bootstrap.servers": address, "enable.metrics.push": False, "log_level": 0, **settings})

    def _partitions(self) -> list[TopicPartition]:
        return [TopicPartition(self._topic, number, 0) for number in range(self._place.partitions)]

    def _wait_for_partitions(self, admin: AdminClient) -> None:
        """A broker opens them after it has answered, and a client that came too early would back off."""
        deadline = monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                for end in admin.list_offsets(
                    dict.fromkeys(self._partitions(), OffsetSpec.latest())
                ).values():
                    end.result()
                return
            except KafkaException:
                if monotonic() > deadline:
                    raise


class SyncingKafka(Kafka):
    """As durable as we are."""

    topic_settings: ClassVar[dict[str, str]] = {"flush.messages": "1"}


class Gateway(Kafka):
    """A gateway of its own for each run."""

    @contextmanager
    def created(self) -> Iterator[None]:
        Catalog(self._place.location).create_topic(self._topic, self._place.partitions)
        with running_gateway(self._place.location, self._place.port):
            yield


class RunningGateway(NamedTuple):
    address: str  # for Kafka's clients
    pid: int


@contextmanager
def running_gateway(warehouse: str, port: int = 0) -> Iterator[RunningGateway]:
    command = [
        sys.executable,
        "-m",
        "queue_cli",
        "-w",
        warehouse,
        "serve",
        "--port=0",
        f"--kafka-port={port}",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr or () if line.startswith("Kafka clients"))
            yield RunningGateway(line.split()[-1], server.pid)
        finally:
            server.terminate()
            server.communicate()


def _flush(producer: Producer) -> None:
    if producer.flush(_PATIENCE_SECONDS):
        raise WrongRowsError("Some records were never acknowledged.")


def _raise_failure(error: Any, _message: Any) -> None:
    raise KafkaException(error)
