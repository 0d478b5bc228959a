"""Spark and Kafka's clients on the same topic."""

import pytest

from tests.queue_gateway.kafka.clients import QUICK, Confluent, Sent
from tests.spark_source.conftest import spark as spark
from tests.spark_source.driving import FORMAT

pytestmark = pytest.mark.xdist_group("spark")


@pytest.mark.full
def test_spark_reads_what_a_kafka_client_wrote_and_the_client_reads_what_spark_wrote(spark, gateway, catalog):
    sent = Sent(b"\xffvalue", b"key", [("a", b"1"), ("a", b"2")], 1_700_000_000_123, 0)
    Confluent.send(gateway.address, "in", [sent])
    frame = spark.read.format(FORMAT).load(catalog.table("in").location)

    (row,) = frame.selectExpr("value", "key", "headers", "unix_millis(timestamp)").collect()
    frame.write.format(FORMAT).mode("append").save(catalog.create_topic("out").location)

    assert (row[0], row[1], [tuple(header) for header in row[2]], row[3]) == sent[:4]
    with Confluent(gateway.address, "out", "g", **QUICK) as reader:
        assert reader.take(1)[0][:5] == sent
