import random
import tracemalloc

import pyarrow as pa
import pytest

from queue_tables.format.binary_row import slot_of
from queue_tables.format.bucket_hash import bucket_ids, key_hash, route_values
from queue_tables.format.byte_spans import BLOCK_ROWS
from queue_tables.format.raw_values import raw_values
from tests.queue_tables.format.java_vectors import VECTORS, key_columns
from tests.queue_tables.format.samples import VALUES, random_column

MANY_BUCKETS = 2**31 - 1


def one_by_one(columns):
    slots = [slot_of(column.type) for column in columns]
    return [abs(key_hash(key, slots)) % MANY_BUCKETS for key in zip(*map(raw_values, columns), strict=True)]


def test_keys_hash_as_in_java():
    for vector in VECTORS:
        columns = key_columns(vector)
        key = [raw_values(column)[0] for column in columns]

        assert key_hash(key, [slot_of(column.type) for column in columns]) == vector["hash"], vector


@pytest.mark.parametrize("rows", [1, 200])
def test_keys_go_to_the_buckets_that_java_chose(rows):
    for vector in VECTORS:
        columns = [pa.repeat(column[0], rows) for column in key_columns(vector)]

        for buckets, bucket in vector["buckets"].items():
            assert bucket_ids(columns, int(buckets)).tolist() == [bucket] * rows, vector


def test_sliced_and_chunked_composite_keys_hash_as_they_do_one_by_one():
    rng = random.Random(1)
    for _ in range(150):
        columns = []
        for arrow in rng.choices(list(VALUES), k=rng.randint(1, 4)):
            whole, start = random_column(rng, arrow, 220), rng.randrange(20)
            column, cut = whole.slice(start, 200), rng.randrange(200)
            columns.append(rng.choice([column, pa.chunked_array([column[:cut], column[:0], column[cut:]])]))

        assert bucket_ids(columns, MANY_BUCKETS).tolist() == one_by_one(columns)


@pytest.mark.parametrize("arrow", list(VALUES), ids=str)
def test_whatever_lies_under_a_null_is_ignored(arrow):
    filled = random_column(random.Random(1), arrow, 200)
    hidden = pa.Array.from_buffers(arrow, 200, [pa.py_buffer(bytes(25)), *filled.buffers()[1:]])

    assert bucket_ids([hidden], MANY_BUCKETS).tolist() == one_by_one([pa.nulls(200, arrow)])


def test_one_huge_key_among_many_costs_memory_only_for_itself():
    keys = [f"customer-{index}" for index in range(BLOCK_ROWS + 3)]
    keys[7] = "x" * 100_003
    column = pa.array(keys)

    tracemalloc.start()
    try:
        found = bucket_ids([column], MANY_BUCKETS)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < 10_000_000
    assert found.tolist() == one_by_one([column])


def test_no_rows_give_no_buckets():
    assert bucket_ids([pa.chunked_array([], pa.string())], 4).tolist() == []


@pytest.mark.parametrize("buckets", [1, 2, 7, 1024])
def test_each_route_value_hashes_to_its_bucket(buckets):
    assert bucket_ids([pa.array(route_values(buckets))], buckets).tolist() == list(range(buckets))


@pytest.mark.parametrize("longest", [0, 7, 8, 9, 16, 39, 40, 41])
def test_short_strings_of_every_length_hash_as_they_do_one_by_one(longest):
    noise = random.Random(longest)
    values = [noise.randbytes(length) for length in [*range(longest + 1), *range(longest, -1, -1)] * 10]
    column = pa.array([b"left out", *values]).slice(1)
    assert bucket_ids([column], MANY_BUCKETS).tolist() == one_by_one([column])
