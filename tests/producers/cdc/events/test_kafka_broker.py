"""Change events and mirrors from Apache Kafka, whose topics are replaced, trimmed, widened and cut off."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from producers.cdc import ChangeWriter, apply_kafka
from tests.producers.cdc.events.messages import debezium, maxwell, stored
from tests.queue_cli.running import wait_until
from tests.support.databases import new_name
from tests.support.kafka import on_kafka

pytestmark = on_kafka


@pytest.fixture
def topic(broker):
    broker.create_topic(name := new_name())
    return name


def inserts(*keys, **more):
    return [
        {"key": json.dumps({"id": key}), "value": json.dumps(debezium(None, {"id": key})), "timestamp": 1000}
        | more
        for key in keys
    ]


def count_in(catalog, name):
    return len(catalog.table(name).read()) if f"default.{name}" in catalog.tables() else 0


def test_a_topic_that_was_created_anew_is_refused_though_its_records_are_the_same(qtab, broker, topic):
    produce = ("produce", "items", broker.url(topic), "--format", "debezium-json")
    mirror = ("mirror", broker.url(topic), "copy")
    broker.send(topic, inserts(1, 2))
    assert [qtab(*command)[0]["rows"] for command in (produce, mirror)] == [2, 2]

    broker.delete_topic(topic)
    broker.create_topic(topic)
    broker.send(topic, inserts(7, 2, 3))

    assert "another topic of that name" in qtab.error(*produce)
    assert "created anew" in qtab.error(*mirror)


def test_a_topic_whose_start_is_gone_is_applied_only_on_request(qtab, catalog, broker, topic):
    produce = ("produce", "items", broker.url(topic), "--format", "debezium-json")
    broker.send(topic, inserts(1, 2, 3))
    broker.remove_records(topic, before=2)

    assert "starts at offset 2" in qtab.error(*produce)
    assert catalog.tables() == []
    assert qtab(*produce, "--allow-missing-start")[0]["rows"] == 1
    broker.send(topic, inserts(4))
    assert qtab(*produce)[0]["rows"] == 1


def test_a_mirror_says_that_a_topics_start_is_gone(qtab, catalog, broker, topic, caplog):
    broker.send(topic, inserts(1, 2, 3))
    broker.remove_records(topic, before=2)

    result = qtab.run("mirror", broker.url(topic), "copy")

    assert "removed the first 2 record(s)" in result.stderr + caplog.text
    assert count_in(catalog, "copy") == 1


def test_a_new_partition_that_has_lost_its_start_is_refused(qtab, broker, topic):
    commands = [
        ("produce", "items", broker.url(topic), "--format", "debezium-json"),
        ("mirror", broker.url(topic), "copy"),
    ]
    broker.send(topic, inserts(1))
    for command in commands:
        qtab(*command)
    broker.add_partitions(topic, 2)
    broker.send(topic, inserts(2, 3, partition=1))
    broker.remove_records(topic, before=1, partition=1)

    assert all("Partition 1 of" in qtab.error(*command) for command in commands)


def test_a_keys_newer_event_wins_across_partitions_and_polls(catalog, broker, topic, monkeypatch):
    monkeypatch.setattr("producers.cdc._events.kafka_applier.RECORDS_PER_POLL", 7)
    broker.add_partitions(topic, 4)
    for version, partitions in enumerate([4, 3, 2]):
        events = {key: json.dumps(maxwell(None, {"id": key, "version": version})) for key in range(50)}
        sent = [
            {"value": text, "partition": key % partitions, "timestamp": 1 + version}
            for key, text in events.items()
        ]
        broker.send(topic, sent)

    applied = apply_kafka(ChangeWriter(catalog, "items", "maxwell-json", primary_key="id"), broker.url(topic))

    assert (stored(catalog), applied.changes) == ([{"id": key, "version": 2} for key in range(50)], 150)


def test_followers_wait_out_an_outage_and_find_new_partitions(qtab, catalog, broker, topic, monkeypatch):
    monkeypatch.setattr("producers.kafka._reader.LOOK_SECONDS", 0.1)
    notices, stop = [], threading.Event()
    writer = ChangeWriter(catalog, "items", "debezium-json", on_notice=notices.append)
    broker.send(topic, inserts(1))
    mirror = qtab.start("mirror", broker.url(topic), "copy", "--follow")
    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(apply_kafka, writer, broker.url(topic), follow=True, should_stop=stop.is_set)
        try:
            wait_until(lambda: count_in(catalog, "items") == count_in(catalog, "copy") == 1)
            broker.stop()
            try:
                wait_until(lambda: following.result() if following.done() else notices)
            finally:
                broker.start()
            broker.send(topic, inserts(2))
            wait_until(lambda: count_in(catalog, "items") == count_in(catalog, "copy") == 2)
            broker.add_partitions(topic, 2)
            broker.send(topic, inserts(3, partition=1))
            wait_until(lambda: count_in(catalog, "items") == 3)
        finally:
            stop.set()
            mirror.kill()
            mirror.wait()

    assert following.result().changes == 3
    assert "Waiting for the brokers" in notices[0]
