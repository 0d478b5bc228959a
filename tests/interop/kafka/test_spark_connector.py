"""Spark's own Kafka source and sink on the gateway."""

import pytest

from tests.spark_source.conftest import spark as spark
from tests.support import maven_tool

pytestmark = pytest.mark.xdist_group("spark")

START_MS = 1_700_000_000_000


@pytest.fixture(scope="module")
def spark_with_kafka(spark):
    for jar in maven_tool("spark-kafka").glob("*.jar"):
        spark.sql(f"ADD JAR '{jar}'")
    return spark


@pytest.fixture
def kafka(gateway):
    return {"kafka.bootstrap.servers": gateway.kafka_address, "kafka.enable.metrics.push": "false"}


def write(spark, kafka, topic, start, stop):
    columns = "cast(id as string) as key", "concat('v', id) as value", "cast(id % 2 as int) as partition"
    headers = "array(named_struct('key', 'trace', 'value', cast('t' as binary))) as headers"
    frame = spark.range(start, stop, numPartitions=1).selectExpr(*columns, headers)
    frame.write.format("kafka").options(**kafka, topic=topic).save()


def test_spark_writes_and_reads_in_batch(spark_with_kafka, kafka, served_catalog):
    served_catalog.create_topic("spark-batch", 2)
    write(spark_with_kafka, kafka, "spark-batch", 0, 6)

    def read(**options):
        reader = spark_with_kafka.read.format("kafka").options(**kafka, **options, subscribe="spark-batch")
        columns = "partition", "offset", "cast(value as string)", "cast(headers[0].value as string)"
        return sorted(map(tuple, reader.option("includeHeaders", True).load().selectExpr(*columns).collect()))

    rows = sorted((n % 2, n // 2, f"v{n}", "t") for n in range(6))
    assert read(startingTimestamp=START_MS) == rows
    assert read(startingOffsets='{"spark-batch": {"0": 2, "1": 3}}') == [(0, 2, "v4", "t")]


def test_a_stream_from_topic_to_topic_resumes_at_its_checkpoint(
    spark_with_kafka, kafka, served_catalog, tmp_path
):
    served_catalog.create_topic("spark-in", 2)
    copy = served_catalog.create_topic("spark-out")

    for start, stop in [(0, 6), (6, 10)]:
        write(spark_with_kafka, kafka, "spark-in", start, stop)
        source = spark_with_kafka.readStream.format("kafka").options(**kafka, subscribe="spark-in")
        stream = source.option("startingOffsets", "earliest").load().select("key", "value")
        sink = stream.writeStream.format("kafka").options(**kafka, topic="spark-out")
        sink.trigger(availableNow=True).start(checkpointLocation=str(tmp_path)).awaitTermination()

        assert sorted(copy.read()["value"].to_pylist()) == [b"v%d" % n for n in range(stop)]
