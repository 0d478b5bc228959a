import random

import pyarrow as pa
import pytest

from queue_tables.format.byte_spans import BLOCK_ROWS
from queue_tables.format.kafka_hash import kafka_partitions

PARTITIONS = 1_000_003
# What kafka-python's partitioner, which follows the Java client's, gives for that many partitions.
EXPECTED = {
    b"": 645856,
    b"a": 100772,
    b"ab": 154486,
    b"\xff\xfe\xfd": 634098,
    b"user": 404045,
    b"user-42": 640083,
    b"order-17": 314257,
    b"customer-1234": 441256,
    b"a key that is longer than most": 929872,
}


@pytest.mark.parametrize("copies", [0, 1, BLOCK_ROWS // 4])
def test_keys_go_where_a_kafka_client_sends_them(copies):
    keys = pa.array(list(EXPECTED) * copies, pa.binary())

    assert kafka_partitions(keys, PARTITIONS).tolist() == list(EXPECTED.values()) * copies


def test_sliced_and_chunked_keys_of_any_length_go_where_they_go_one_by_one():
    rng = random.Random(1)
    keys = pa.array([rng.randbytes(length) for length in [*range(100), 5000]])
    one_by_one = [kafka_partitions(keys[row : row + 1], PARTITIONS)[0] for row in range(len(keys))]

    assert kafka_partitions(keys[3:], PARTITIONS).tolist() == one_by_one[3:]
    assert kafka_partitions(pa.chunked_array([keys[:40], keys[40:]]), PARTITIONS).tolist() == one_by_one
