import re
from dataclasses import fields
from datetime import date, timedelta
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from queue_tables import InvalidArgumentError, InvalidRecordError, UnsupportedFeatureError
from queue_tables.options import TableOptions
from tests.queue_tables.harness import live_paths, numbers, write_each

ROOT = Path(__file__).parents[2]
OPTIONS = {option.metadata["key"]: option for option in fields(TableOptions) if "key" in option.metadata}


def test_every_option_is_read_by_some_code():
    packages = ["queue_tables", "producers", "consumers", "spark_source"]
    source = "".join(path.read_text() for package in packages for path in (ROOT / package).rglob("*.py"))

    unread = {key for key, option in OPTIONS.items() if not re.search(rf"\.{option.name}\b", source)}
    assert unread <= {"file.format"}  # which has one possible value


@pytest.mark.parametrize(
    ("given", "nearest"),
    [
        ("write_only", "write-only"),
        ("snapshot.num-retained.mx", "snapshot.num-retained.max"),
        ("retention-time", "queue.retention-time"),
        ("buckets", "bucket"),
    ],
)
def test_an_unknown_option_is_refused_with_the_nearest_spelling(catalog, given, nearest):
    with pytest.raises(InvalidArgumentError, match=f"{given}.*Did you mean '{nearest}'"):
        catalog.create_table("t", {"n": int}, options={given: "1"})


@pytest.mark.parametrize("key", OPTIONS)
@pytest.mark.parametrize("value", ["no/such value", None])
def test_every_option_refuses_nonsense(catalog, key, value):
    with pytest.raises((InvalidArgumentError, UnsupportedFeatureError), match=f"{key}|no/such value"):
        catalog.create_table("t", {"n": int, "day": str}, partition_by="day", options={key: value})
    assert catalog.tables() == []


@pytest.mark.parametrize(
    "options",
    [
        {"snapshot.time-retained": "-1 s"},
        {"snapshot.time-retained": "1.5 h"},
        {"snapshot.time-retained": "9" * 30},
        {"queue.retention-size": "0 mb"},
        {"snapshot.num-retained.min": 0},
        {"snapshot.num-retained.min": 5, "snapshot.num-retained.max": 4},
        {"compaction.min.file-num": 1},
        {"write-only": 1},
    ],
)
def test_a_value_out_of_range_is_refused_by_name(catalog, options):
    with pytest.raises(InvalidArgumentError, match=next(iter(options))):
        catalog.create_table("t", {"n": int}, options=options)


@pytest.mark.parametrize(
    "options",
    [
        {"queue.watermark-delay": "5 s"},
        {"file.compression.zstd-level": 9, "file.compression": "snappy"},
        {"partition.default-name": "none"},
        {"partition.legacy-name": False},
    ],
)
def test_an_option_that_could_have_no_effect_is_refused(catalog, options):
    with pytest.raises(InvalidArgumentError, match=f"{next(iter(options))}' has no effect without"):
        catalog.create_table("t", {"n": int}, options=options)


def test_python_values_are_stored_as_paimon_spells_them(catalog):
    given = {"write-only": True, "queue.retention-time": timedelta(minutes=1), "snapshot.expire.limit": 7}
    options = catalog.create_table("t", {"n": int}, options=given).options

    assert [options[key] for key in given] == ["true", "60000 ms", "7"]


@pytest.mark.parametrize("codec", ["zstd", "gzip", "lz4", "snappy", "none"])
def test_written_and_merged_files_have_the_chosen_compression(catalog, codec):
    table = catalog.create_table("t", {"n": int}, options={"file.compression": codec})
    write_each(table, range(6))

    used = {pq.read_metadata(path).row_group(0).column(0).compression for path in live_paths(table)}
    assert used == {"UNCOMPRESSED" if codec == "none" else codec.upper()}
    assert numbers(table) == list(range(6))


def test_a_large_write_is_cut_at_the_target_file_size(catalog):
    table = catalog.create_table("t", {"n": int}, options={"target-file-size": "20 kb", "write-only": True})
    table.write({"n": n} for n in range(10_000))

    assert table.files().num_rows > 3
    assert max(table.files()["size_bytes"].to_pylist()) < 20 * 1024
    assert numbers(table) == list(range(10_000))


def test_a_record_above_the_size_limit_is_refused(catalog):
    table = catalog.create_table("t", {"text": str}, options={"queue.max-record-size": "1 kb"})

    with pytest.raises(InvalidRecordError, match=r"queue\.max-record-size"):
        table.write([{"text": "x" * 2000}])


def test_partition_folders_are_named_as_the_options_say(catalog):
    options = {"partition.default-name": "unknown", "partition.legacy-name": False}
    table = catalog.create_table("t", {"n": int, "day": date}, partition_by="day", options=options)
    table.write([{"n": 1, "day": date(2024, 2, 29)}, {"n": 2}])

    assert set(table.files()["partition"].to_pylist()) == {"day=2024-02-29", "day=unknown"}
