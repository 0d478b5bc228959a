"""Three real Kafka clients behind the same few blocking calls.

Settings are given by Kafka's names, with `_` for `.`. Whatever a test does not give is the client's default.
"""

import asyncio
import ssl
from typing import NamedTuple

import aiokafka
import confluent_kafka
import kafka

from tests.queue_gateway.kafka.serving import PATIENCE_SECONDS, BackgroundLoop, wait_until

QUICK = {"auto_offset_reset": "earliest", "heartbeat_interval_ms": 100, "fetch_max_wait_ms": 50}


class Sent(NamedTuple):
    value: bytes | None
    key: bytes | None = None
    headers: list | None = None
    timestamp: int | None = None
    partition: int | None = None


class Got(NamedTuple):
    value: bytes | None
    key: bytes | None
    headers: list
    timestamp: int
    partition: int
    offset: int


def confluent_settings(address, **settings):
    names = {"fetch_max_wait_ms": "fetch_wait_max_ms", "sasl_plain_username": "sasl_username"}
    names |= {"sasl_plain_password": "sasl_password", "ssl_cafile": "ssl_ca_location"}
    names |= {"metadata_max_age_ms": "topic_metadata_refresh_interval_ms"}
    given = {names.get(name, name).replace("_", "."): value for name, value in settings.items()}
    return {"bootstrap.servers": address, "enable.metrics.push": False, **given}


class Reader:
    def take(self, count):
        found = []
        wait_until(lambda: found.extend(self.poll(count - len(found))) or len(found) >= count)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Confluent(Reader):
    error = confluent_kafka.KafkaException

    @staticmethod
    def send(address, topic, records, **settings):
        """Returns each record's partition and offset."""
        producer, reports = confluent_kafka.Producer(confluent_settings(address, **settings)), {}
        for index, record in enumerate(records):
            given = {name: value for name, value in record._asdict().items() if value is not None}
            producer.produce(
                topic, **given, on_delivery=lambda *report, at=index: reports.update({at: report})
            )
        assert producer.flush(PATIENCE_SECONDS) == 0
        for error, _ in reports.values():
            if error is not None:
                raise confluent_kafka.KafkaException(error)
        return [(message.partition(), message.offset()) for _, (_, message) in sorted(reports.items())]

    def __init__(self, address, topic, group, **settings):
        self.client = confluent_kafka.Consumer(confluent_settings(address, group_id=group, **settings))
        self.client.subscribe([topic])
        self._topic = topic

    def poll(self, most=1000):
        messages = self.client.consume(most, 0.05)
        for message in messages:
            if message.error():
                raise confluent_kafka.KafkaException(message.error())
        return [
            Got(
                one.value(), one.key(), one.headers() or [], one.timestamp()[1], one.partition(), one.offset()
            )
            for one in messages
        ]

    def assignment(self):
        return {one.partition for one in self.client.assignment()}

    def commit(self):
        self.client.commit(asynchronous=False)

    def seek(self, partition, offset):
        self.client.seek(confluent_kafka.TopicPartition(self._topic, partition, offset))

    def offset_at(self, partition, time_ms):
        (found,) = self.client.offsets_for_times(
            [confluent_kafka.TopicPartition(self._topic, partition, time_ms)]
        )
        return None if found.offset < 0 else found.offset

    def bounds(self, partition):
        return self.client.get_watermark_offsets(confluent_kafka.TopicPartition(self._topic, partition))

    def close(self):
        self.client.close()


def _got(fetched):
    return [
        Got(one.value, one.key, list(one.headers), one.timestamp, one.partition, one.offset)
        for records in fetched.values()
        for one in records
    ]


def _arguments(record):
    value, key, headers, timestamp, partition = record
    return {"value": value, "key": key, "headers": headers, "timestamp_ms": timestamp, "partition": partition}


class KafkaPython(Reader):
    error = kafka.errors.KafkaError

    @staticmethod
    def send(address, topic, records, **settings):
        producer = kafka.KafkaProducer(bootstrap_servers=address, **settings)
        try:
            pending = [producer.send(topic, **_arguments(record)) for record in records]
            return [(ack.partition, ack.offset) for ack in (one.get(PATIENCE_SECONDS) for one in pending)]
        finally:
            producer.close()

    def __init__(self, address, topic, group, **settings):
        self.client = kafka.KafkaConsumer(topic, bootstrap_servers=address, group_id=group, **settings)
        self._topic = topic
        if settings:  # it can stall if it joins before it knows the topic, and tests skip a new group's pause
            self.client.partitions_for_topic(topic)

    def poll(self, most=1000):
        return _got(self.client.poll(50, most))

    def assignment(self):
        return {one.partition for one in self.client.assignment()}

    def commit(self):
        self.client.commit()

    def seek(self, partition, offset):
        self.client.seek(kafka.TopicPartition(self._topic, partition), offset)

    def offset_at(self, partition, time_ms):
        (found,) = self.client.offsets_for_times(
            {kafka.TopicPartition(self._topic, partition): time_ms}
        ).values()
        return found and found.offset

    def bounds(self, partition):
        one = kafka.TopicPartition(self._topic, partition)
        return self.client.beginning_offsets([one])[one], self.client.end_offsets([one])[one]

    def close(self):
        self.client.close()


def _with_context(settings):
    if "ssl_cafile" not in settings:
        return settings
    others = {name: value for name, value in settings.items() if name != "ssl_cafile"}
    return {**others, "ssl_context": ssl.create_default_context(cafile=settings["ssl_cafile"])}


class Aiokafka(Reader):
    error = aiokafka.errors.KafkaError

    @staticmethod
    def send(address, topic, records, **settings):
        async def send():
            producer = aiokafka.AIOKafkaProducer(bootstrap_servers=address, **_with_context(settings))
            try:
                await producer.start()
                pending = [await producer.send(topic, **_arguments(record)) for record in records]
                return [(ack.partition, ack.offset) for ack in await asyncio.gather(*pending)]
            finally:
                await producer.stop()

        return asyncio.run(send())

    def __init__(self, address, topic, group, **settings):
        async def start():
            self.client = aiokafka.AIOKafkaConsumer(
                topic, bootstrap_servers=address, group_id=group, **_with_context(settings)
            )
            await self.client.start()

        self._topic, self._loop = topic, BackgroundLoop()
        self._loop.run(start())

    def poll(self, most=1000):
        return _got(self._loop.run(self.client.getmany(timeout_ms=50, max_records=most)))

    def assignment(self):
        return {one.partition for one in self.client.assignment()}

    def commit(self):
        self._loop.run(self.client.commit())

    def seek(self, partition, offset):
        async def seek():
            self.client.seek(aiokafka.TopicPartition(self._topic, partition), offset)

        self._loop.run(seek())

    def offset_at(self, partition, time_ms):
        one = aiokafka.TopicPartition(self._topic, partition)
        found = self._loop.run(self.client.offsets_for_times({one: time_ms}))[one]
        return found and found.offset

    def bounds(self, partition):
        one = aiokafka.TopicPartition(self._topic, partition)
        calls = self.client.beginning_offsets, self.client.end_offsets
        return tuple(self._loop.run(call([one]))[one] for call in calls)

    def close(self):
        self._loop.run(self.client.stop())
        self._loop.close()


CLIENTS = [Confluent, Aiokafka, KafkaPython]


def numbered(count, start=0, partitions=None):
    return [
        Sent(b"%d" % n, partition=None if partitions is None else n % partitions)
        for n in range(start, start + count)
    ]


def numbers(records):
    return [int(record.value) for record in records]
