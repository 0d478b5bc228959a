import math
import operator
import random
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from msgspec.structs import replace
from pyarrow.compute import field

from queue_tables.errors import InvalidArgumentError
from queue_tables.format.binary_row import encode_raw, encode_row, slot_of
from queue_tables.format.bucket_hash import bucket_ids
from queue_tables.format.evolution import project
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.format.raw_values import raw_values
from queue_tables.format.skipping import FileFilter
from queue_tables.format.statistics import EMPTY_STATS, Stats, collect_stats
from tests.queue_tables.format.samples import VALUES, evolved, random_column, schema_of

BUCKETS = 64
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
NOON = datetime(2024, 2, 29, 12, tzinfo=UTC)
ORDERS = schema_of(
    {
        "day": date,
        "id": int,
        "user": str,
        "at": datetime,
        "price": "DECIMAL(10,2)",
        "x": float,
        "s": {"a": int},
    },
    partition_keys=["day"],
    options={"bucket": str(BUCKETS), "bucket-key": "user,id"},
)
ROWS = pa.Table.from_pylist(
    [
        {"day": NOON.date(), "id": number, "user": user, "at": NOON, "price": Decimal("1.50"), "x": 1.5}
        for number, user in [(10, "ada"), (20, "bob")]
    ],
    ORDERS.arrow,
)


def entry_of(rows, written, bucket=0, total_buckets=-1, stats=None, stats_columns=None, **changes):
    """What a manifest says about a file of these rows, and its schema. The first row gives the partition."""
    columns = [rows[name] for name in written.partition_keys]
    partition = encode_raw([raw_values(c)[0] for c in columns], [slot_of(c.type) for c in columns])
    bucket_id = BucketId(changes.pop("partition", partition), bucket)
    file = DataFile(bucket_id, total_buckets, "data", 1, len(rows), written.id, stats or collect_stats(rows))
    described = None if stats_columns is None else tuple(stats_columns)
    return replace(file, stats_columns=described, **changes), written


def may_match(expression, schema=ORDERS, **changes):
    return FileFilter(expression, schema).may_match(*entry_of(ROWS, ORDERS, **changes))


@pytest.mark.parametrize(
    "expression",
    [
        field("id") > 20,
        field("id") < 9.5,
        pc.scalar(9) >= field("id"),
        ~(field("id") >= 10),
        field("id").isin([1, 30]),
        field("id").is_null(),
        field("s").is_valid(),
        field("user") == "cy",
        field("at") > NOON,
        field("price") != Decimal("1.5"),
        field("price") >= Decimal(2),
        field("x") > 2,
        ~field("day").isin([NOON.date()]),
        (field("id") < 5) | (field("id") > 25),
        (field("id") < 5) & pc.starts_with(field("user"), "a"),
        reduce(operator.or_, [field("id") == number for number in range(100, 400)]),
        pc.scalar(False),
    ],
    ids=lambda expression: str(expression)[:40],
)
def test_a_file_whose_statistics_rule_the_filter_out_is_skipped(expression):
    assert not may_match(expression)
    assert may_match(~expression)


def test_a_partition_is_skipped_without_any_statistics():
    assert not may_match(field("day") < NOON.date(), stats=EMPTY_STATS, stats_columns=[])
    assert may_match(field("id") > 20, stats=EMPTY_STATS, stats_columns=[])


def test_statistics_that_paimon_is_not_offered_still_skip_files():
    assert not may_match(field("id") > 20, stats_columns=["day"])


def test_statistics_for_some_columns_are_matched_by_their_names():
    listed = {"stats": collect_stats(ROWS.select(["user", "id"])), "stats_columns": ["user", "id"]}

    assert not may_match(field("id") > 20, **listed)
    assert may_match(field("x") > 20, **listed)


@pytest.mark.parametrize(
    "expression", [field("x") != 1.5, ~(field("x") < 9), field("x").is_null(True)], ids=str
)
def test_a_nan_may_hide_behind_the_bounds_of_another_writer(expression):
    assert may_match(expression)


def test_a_nan_as_a_bound_rules_nothing_out():
    low, high = (encode_row([value], [pa.float64()]) for value in (1.0, math.nan))

    assert may_match(field("x") > 5, stats=Stats(low, high, (0,)), stats_columns=["x"])


def buckets_read(expression, schema=ORDERS):
    keep = FileFilter(expression, schema).may_match
    return {
        bucket for bucket in range(BUCKETS) if keep(*entry_of(ROWS, schema, bucket, BUCKETS, EMPTY_STATS, []))
    }


def test_only_the_buckets_of_the_keys_asked_for_are_read():
    users = (field("user") == "ada") | field("user").isin(["bob"])
    expected = bucket_ids([pa.array(["ada", "bob"]), pa.array([10, 10])], BUCKETS)

    assert buckets_read(users & (field("id") == 10)) == set(expected)
    assert len(buckets_read(users)) == len(buckets_read(users | (field("id") == 10))) == BUCKETS


def test_no_bucket_is_skipped_under_another_bucket_function():
    options = {"bucket": str(BUCKETS), "bucket-key": "id", "bucket-function.type": "mod"}

    assert len(buckets_read(field("id") == 10, schema_of(ORDERS.arrow, options=options))) == BUCKETS


def test_statistics_follow_a_renamed_column_and_an_added_one_is_null():
    def change(fields):
        fields[1]["name"] = "number"
        fields.append({"id": 99, "name": "id", "type": "BIGINT"})

    current = evolved(ORDERS, change)

    assert may_match((field("number") == 10) & field("id").is_null(), current)
    assert not may_match(field("number") == 9, current)
    assert not may_match(field("id") == 10, current)


def test_the_columns_that_a_filter_reads_are_known():
    expression = (field("s", "a") + field("id") > 1) & pc.match_substring(field("user"), "at")

    assert FileFilter(expression, ORDERS).columns == {"s", "id", "user"}
    assert FileFilter(field("a.b'\n") > 1, schema_of({"a.b'\n": int})).columns == {"a.b'\n"}


@pytest.mark.parametrize(
    ("expression", "problem"),
    [
        (field("nope") > 5, "unknown column 'nope'"),
        (field(0) > 5, "by name"),
        (field("s", "nope") > 5, "does not fit"),
        (field("id") + 1, "does not fit"),
        (field("user") > 5, "does not fit"),
    ],
    ids=str,
)
def test_a_filter_that_cannot_work_is_refused(expression, problem):
    with pytest.raises(InvalidArgumentError, match=problem):
        FileFilter(expression, ORDERS)


def random_filter(rng, rows, depth):
    if depth and rng.random() < 0.6:
        left, right = (random_filter(rng, rows, depth - 1) for _ in range(2))
        return rng.choice([left & right, left | right, ~left, pc.and_(left, right), pc.or_(left, right)])
    name = rng.choice(rows.column_names)
    column, arrow = field(name), rows[name].type
    literals = rng.choice([rows[name].combine_chunks(), random_column(rng, arrow, 3), None])
    if literals is None:
        literals = random_column(rng, rng.choice([other for other in VALUES if related(arrow, other)]), 3)
    compare, literal = rng.choice([*COMPARISONS, operator.eq]), pc.scalar(rng.choice(literals))
    test = rng.choices(
        [compare(column, literal), compare(literal, column), column.isin(literals), column.is_null(True)],
        weights=[4, 2, 3, 1],
    )[0]
    return rng.choice([test, ~test])


def related(left, right):
    def family(arrow):
        return pa.types.is_temporal(arrow), arrow in (pa.string(), pa.binary())

    return family(left) == family(right)


def random_schemas(rng):
    options = {"bucket": str(BUCKETS), "bucket-key": "k"}
    written = schema_of({name: rng.choice(list(VALUES)) for name in "pkv"}, ["p"], options)
    wider = {"INT": "BIGINT", "TINYINT": "DOUBLE", "FLOAT": "DOUBLE", "TIMESTAMP(3)": "TIMESTAMP(6)"}

    def change(fields):
        fields[2] |= {"name": "w", "type": wider.get(fields[2]["type"], fields[2]["type"])}
        fields.append({"id": 3, "name": "v", "type": "INT"})

    return written, rng.choice([written, evolved(written, change)])


def random_file(rng, written):
    """Rows of one partition and one bucket, and that bucket."""
    columns = [random_column(rng, column.type, 4, 1 if column.name == "p" else 3) for column in written.arrow]
    rows = pa.Table.from_arrays(columns, schema=written.arrow)
    buckets = bucket_ids([rows["k"]], 2)
    return rows.filter(buckets == buckets[0]), int(buckets[0])


@pytest.mark.parametrize("seed", range(3))
def test_a_file_with_a_matching_row_is_never_skipped(seed):
    rng, matched, skipped = random.Random(seed), 0, 0
    for _ in range(60):
        written, current = random_schemas(rng)
        stored, bucket = random_file(rng, written)
        entry = entry_of(stored, written, bucket=bucket, total_buckets=2)
        rows = project(stored, written, current, current.arrow.names)
        for _ in range(12):
            expression = random_filter(rng, rows, depth=2)
            try:
                matches = rows.filter(expression).num_rows
            except pa.ArrowException:
                continue
            kept = FileFilter(expression, current).may_match(*entry)

            assert kept or not matches, (expression, rows)
            matched, skipped = matched + bool(matches), skipped + (not kept)

    assert min(matched, skipped) > 100
