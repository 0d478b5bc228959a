import math
import random

import pyarrow as pa
import pytest

from queue_tables.format.binary_row import decode_row, encode_row, slot_of
from queue_tables.format.raw_values import raw_values
from queue_tables.format.statistics import (
    EMPTY_STATS,
    Stats,
    collect_stats,
    decode_stats,
    merge_stats,
    offered_columns,
    partition_stats,
)
from tests.queue_tables.format.samples import TOP, VALUES, random_column


def stats_of(values, arrow=None):
    return collect_stats(pa.table({"c": pa.array(values, arrow)}))


def summary(stats, arrow):
    return (
        *decode_row(stats.min_values, [arrow]),
        *decode_row(stats.max_values, [arrow]),
        *stats.null_counts,
    )


@pytest.mark.parametrize("copies", [1, 200])
@pytest.mark.parametrize(
    ("values", "low", "high"),
    [
        ([3, -1, 2], -1, 3),
        ([True, False], False, True),
        (["é", "z", ""], "", "é"),
        (["é" * 16], "é" * 16, "é" * 16),
        (["é" * 17], "é" * 16, "é" * 15 + "ê"),
        (["a" * 15 + TOP * 2], "a" * 15 + TOP, "a" * 14 + "b"),
        (["\ud7ff" * 17], "\ud7ff" * 16, "\ud7ff" * 15 + "\ue000"),
        (["a", TOP * 17], None, None),
        ([0.0], -0.0, 0.0),
        ([-0.0], -0.0, 0.0),
        ([1.0, math.nan], None, None),
        ([b"a"], None, None),
        ([[1]], None, None),
        ([{"a": 1}], None, None),
    ],
)
def test_bounds_are_those_that_paimon_expects(values, low, high, copies):
    arrow = pa.array(values).type

    assert repr(summary(stats_of([*values, None] * copies), arrow)) == repr((low, high, copies))


@pytest.mark.parametrize("arrow", list(VALUES), ids=str)
def test_bounds_cover_every_value_however_the_rows_were_split_and_merged(arrow):
    rng = random.Random(1)
    for _ in range(30):
        parts = [random_column(rng, arrow, rng.choice([0, 2, 200]), distinct=2) for _ in range(3)]
        column = pa.chunked_array(parts)
        merged = merge_stats([stats_of(part) for part in parts], [len(part) for part in parts], [arrow])

        assert merged == collect_stats(pa.table({"c": column})) or arrow == pa.string()
        ((low, high, nulls),) = decode_stats(merged, [slot_of(arrow)])
        assert nulls == column.null_count
        assert low is None or all(low <= value <= high for value in raw_values(column.drop_null()))


def test_a_part_of_only_nulls_leaves_the_bounds_of_the_others():
    merged = merge_stats([stats_of([None], pa.int64()), stats_of([4, 7])], [1, 2], [pa.int64()])

    assert summary(merged, pa.int64()) == (4, 7, 1)


NULL_ROW = encode_row([None], [pa.int64()])


@pytest.mark.parametrize("unknown", [EMPTY_STATS, Stats(NULL_ROW, NULL_ROW, None), Stats(b"", b"", (0,))])
def test_a_part_without_statistics_makes_the_whole_unknown(unknown):
    merged = merge_stats([stats_of([4, 7]), unknown], [2, 5], [pa.int64()])

    assert summary(merged, pa.int64()) == (None, None, None)


def test_partition_bounds_are_not_shortened():
    partitions = {encode_row([value], [pa.string()]) for value in ("a" * 20, "z" * 20, None)}

    assert summary(partition_stats(partitions, [pa.string()]), pa.string()) == ("a" * 20, "z" * 20, 1)


def test_no_partitions_give_nulls_and_no_partition_columns_give_the_empty_row():
    assert summary(partition_stats([], [pa.int32()]), pa.int32()) == (None, None, 0)
    assert partition_stats([encode_row([], [])], []) == EMPTY_STATS


@pytest.mark.parametrize(
    ("values", "offered"), [([1.0, 2.0], None), ([None, None], None), ([1.0, math.nan], ("id", "bytes"))]
)
def test_paimon_is_offered_no_number_that_has_values_but_no_bounds(values, offered):
    rows = pa.table({"id": [1, 2], "bytes": [b"a", b"b"], "x": pa.array(values, pa.float64()), "n": [3, 4]})

    assert offered_columns(collect_stats(rows), rows.schema, 2) == offered
