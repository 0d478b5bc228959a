"""A placement is stored as the answer under an idempotency key, so its JSON must not change."""

import numpy as np
import pytest

from queue_tables.engine import BucketId, Placement
from queue_tables.format.binary_row import EMPTY_ROW


def placement_in(buckets, offsets, bucket_count=3):
    bucket_ids = [BucketId(EMPTY_ROW, bucket) for bucket in range(bucket_count)]
    return Placement(bucket_ids, np.array(buckets), None if offsets is None else np.array(offsets))


def contents(placement):
    buckets = placement.for_each_row(lambda bucket_id: bucket_id.bucket)
    return buckets, None if placement.offsets is None else placement.offsets.tolist()


@pytest.mark.parametrize(
    ("buckets", "offsets", "stored"),
    [
        ([2, 2], [7, 8], [[["2", 7, 2]], None]),
        ([1], None, [[["1", None, 1]], None]),
        ([2, 2, 0, 0, 2], [81, 82, 27, 28, 83], [[["0", 27, 2], ["2", 81, 3]], "GBljZGRgYAQAAA8ABA=="]),
    ],
)
def test_a_placement_is_stored_as_version_0_1_stored_it(buckets, offsets, stored):
    assert placement_in(buckets, offsets).to_json() == stored
    assert contents(Placement.from_json(stored)) == (buckets, offsets)


def test_a_placement_in_more_buckets_than_a_byte_can_number_is_read_back():
    buckets, offsets = [*range(300)] * 2, [5] * 300 + [6] * 300

    assert contents(Placement.from_json(placement_in(buckets, offsets, 300).to_json())) == (buckets, offsets)


def test_a_part_has_a_first_offset_only_in_the_one_bucket_that_holds_all_its_rows():
    alone, spread = placement_in([1, 1, 1, 2], [4, 5, 6, 0]).split([2, 2])

    assert [alone.first_offset_in(1), alone.first_offset_in(2), spread.first_offset_in(1)] == [4, None, None]
