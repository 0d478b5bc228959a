from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest

from queue_tables.errors import InvalidArgumentError, UnsupportedFeatureError
from queue_tables.format.partitions import check_key_type, partition_path


@pytest.mark.parametrize(
    ("value", "arrow", "text"),
    [
        (-7, pa.int8(), "-7"),
        (True, pa.bool_(), "true"),
        ("a/b é#+", pa.string(), "a%2Fb é%23+"),
        ("..\\\n\x7f%", pa.string(), "..%5C%0A%7F%25"),
        (None, pa.int32(), "__DEFAULT_PARTITION__"),
        ("", pa.string(), "__DEFAULT_PARTITION__"),
        (" \t\u3000", pa.string(), "__DEFAULT_PARTITION__"),
        ("\xa0", pa.string(), "\xa0"),
        (date(2024, 2, 29), pa.date32(), "19782"),
        (time(0, 0, 1), pa.time32("ms"), "1000"),
        (Decimal("1E-8"), pa.decimal128(12, 9), "0.000000010"),
        (datetime(2024, 2, 29, 1, 2), pa.timestamp("ms"), "2024-02-29T01%3A02"),
        (datetime(2024, 2, 29, 1, 2, 3, 400_000), pa.timestamp("us"), "2024-02-29T01%3A02%3A03.400"),
        (datetime(1, 1, 1, 0, 0, 0, 10, UTC), pa.timestamp("us", "UTC"), "0001-01-01T00%3A00%3A00.000010"),
        (253_402_300_800_000, pa.timestamp("ms"), "+10000-01-01T00%3A00"),
    ],
)
def test_a_value_is_named_as_java_names_it(value, arrow, text):
    assert partition_path(["p"], [value], [arrow]) == f"p={text}/"


def test_directories_nest_in_order_and_column_names_are_escaped():
    assert partition_path([], [], []) == ""
    assert partition_path(["../a", "b"], [1, None], [pa.int32()] * 2, "n/a") == "..%2Fa=1/b=n%2Fa/"


def test_a_date_is_spelled_out_without_legacy_names():
    assert partition_path(["p"], [date(2024, 2, 29)], [pa.date32()], legacy_names=False) == "p=2024-02-29/"


def test_a_foreign_partition_without_a_dependable_name_is_refused():
    with pytest.raises(UnsupportedFeatureError, match="'p' has the type double"):
        partition_path(["p"], [1.5], [pa.float64()])


@pytest.mark.parametrize("arrow", [pa.float64(), pa.binary(), pa.decimal128(5, 2), pa.time32("ms")], ids=str)
def test_some_types_can_choose_a_bucket_but_not_a_partition(arrow):
    check_key_type("k", arrow, "bucket key")

    with pytest.raises(InvalidArgumentError, match="partitioned by column 'k'"):
        check_key_type("k", arrow, "partition")


@pytest.mark.parametrize("role", ["partition", "bucket key"])
def test_a_string_can_be_any_key_and_a_list_none(role):
    check_key_type("k", pa.string(), role)

    with pytest.raises(InvalidArgumentError, match="'k'"):
        check_key_type("k", pa.list_(pa.string()), role)
