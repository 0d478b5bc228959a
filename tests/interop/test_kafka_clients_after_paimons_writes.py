"""After Paimon has rewritten a table, Kafka's clients get none of the rows that it removed, and all later ones."""

import json
import time
from contextlib import closing

import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from tests.interop.test_positions_after_paimons_writes import both_kinds, on_java, ours, rows
from tests.support.gateway import Gateway


def client(gateway):
    settings = {"group.id": "g", "auto.offset.reset": "earliest", "enable.metrics.push": False}
    return closing(Consumer({"bootstrap.servers": gateway.kafka_address, **settings}))


def ids_through(consumer, last_id):
    ids, deadline = [], time.monotonic() + 60
    while last_id not in ids and time.monotonic() < deadline:
        if (record := consumer.poll(0.1)) is not None:
            assert record.error() is None
            ids.append(json.loads(record.value())["id"])
    return ids


@on_java
@both_kinds
@pytest.mark.parametrize(
    ("change", "arguments", "left"), [("truncate", [], []), ("overwrite", [rows(9)], [9])]
)
def test_the_earliest_records_are_those_since_a_rewrite(
    old_java, catalog, primary_key, change, arguments, left
):
    table = ours(catalog, primary_key)
    getattr(old_java, change)(table.location, *arguments)
    old_java.write(table.location, rows(10))
    catalog.table("t").write(rows(11))

    with Gateway(catalog.location, "--kafka-port", "0") as gateway:
        with client(gateway) as member:
            member.subscribe(["t"])
            assert ids_through(member, 11) == [*left, 10, 11]
        with client(gateway) as alone:
            alone.assign([TopicPartition("t", 0, OFFSET_BEGINNING)])
            assert ids_through(alone, 11) == [*left, 10, 11]


@on_java
def test_a_topic_that_is_being_served_does_not_vanish_at_a_rewrite(old_java, catalog):
    table = ours(catalog)
    with Gateway(catalog.location, "--kafka-port", "0") as gateway, client(gateway) as consumer:
        assert consumer.list_topics("t", 60).topics["t"].error is None

        old_java.overwrite(table.location, rows(9))

        assert consumer.list_topics("t", 60).topics["t"].error is None


@on_java
def test_a_group_that_is_reset_to_a_keyed_tables_rewrite_gets_the_rows_from_there(old_java, catalog):
    table = ours(catalog, "id")
    table.reset_consumer("g", "latest")
    old_java.overwrite(table.location, rows(9))
    catalog.table("t").write(rows(10))

    catalog.table("t").reset_consumer("g", 4)

    with Gateway(catalog.location, "--kafka-port", "0") as gateway, client(gateway) as member:
        member.subscribe(["t"])
        assert ids_through(member, 10) == [9, 10]
