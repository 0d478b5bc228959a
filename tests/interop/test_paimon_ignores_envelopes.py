"""The column in which files keep Kafka's keys, headers and timestamps is in no schema, so Paimon passes over it."""

import pytest

from tests.queue_gateway.kafka.sending import produce_with_envelopes


@pytest.mark.parametrize("primary_key", [None, "n"])
def test_paimon_reads_rows_that_a_kafka_client_sent(catalog, paimon_read, primary_key):
    table = catalog.create_table("t", {"n": int, "v": int}, primary_key=primary_key)
    rows = [{"n": number, "v": -number} for number in range(3)]
    produce_with_envelopes(catalog, "t", rows)

    assert [{"n": row["n"], "v": row["v"]} for row in paimon_read(table)] == rows
    assert set(paimon_read(table)[0]) <= {"n", "v", "_route"}
