"""Writes that are too large to hold, and go straight to their files."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from queue_tables import InvalidRecordError
from queue_tables.core.write import staging
from tests.queue_tables.harness import data_files

SCHEMA = pa.schema({"n": pa.int64(), "key": pa.int64(), "noise": pa.int64()})
PIECE_ROWS = 20_000


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(staging, "SPOOL_ABOVE_BYTES", 1000)
    monkeypatch.setattr(staging, "HELD_BYTES", 2**18)
    monkeypatch.setattr("queue_tables.rows.batches.PIECE_BYTES", 2**18)


def stream(pieces, last=None):
    def batches():
        for start in range(0, pieces * PIECE_ROWS, PIECE_ROWS):
            numbers = np.arange(start, start + PIECE_ROWS)
            noise = np.random.default_rng(start).integers(2**62, size=PIECE_ROWS)
            yield pa.record_batch([numbers, numbers % 997, noise], schema=SCHEMA)
        yield from [last] if last else []

    return pa.RecordBatchReader.from_batches(SCHEMA, batches())


@pytest.mark.parametrize("buckets", [1, 3, 70])
def test_each_keys_rows_keep_their_order_however_many_files_can_be_open(any_catalog, buckets):
    table = any_catalog.create_table(
        "t", SCHEMA, buckets=buckets, bucket_key="key", options={"write-only": True}
    )

    table.write(stream(3))

    rows = table.read()
    assert rows.sort_by("key")["n"] == stream(3).read_all().sort_by("key")["n"]
    assert table.read(filter=pc.field("n") == 777)["key"].to_pylist() == [777]
    assert len(table.files()) == buckets or buckets == 70


def test_files_are_cut_at_their_target_size_so_that_none_is_merged_again(catalog):
    table = catalog.create_table("t", SCHEMA, options={"target-file-size": "256 kb"})

    table.write(stream(12))

    sizes = table.files()["size_bytes"].to_pylist()
    assert (len(table.snapshots()), len(sizes) > 4) == (1, True)
    assert all(2**18 <= size < 2**19 for size in sizes[:-1])
    table.verify()


def test_a_bad_row_at_the_end_leaves_no_file(catalog):
    table = catalog.create_table(
        "t", {"n": "INT", "key": int, "noise": int}, options={"target-file-size": "256 kb"}
    )

    with pytest.raises(InvalidRecordError, match="'n'"):
        table.write(stream(6, pa.record_batch([[2**40], [0], [0]], schema=SCHEMA)))

    assert data_files(table) == []


def test_the_watermark_and_late_rows_count_every_piece(catalog):
    table = catalog.create_table("t", SCHEMA, event_time="n")
    table.write({"n": 30_000})

    table.write(stream(3))

    assert (table.late_rows(), table.watermark()) == (30_000, datetime.fromtimestamp(59.999, UTC))


def test_text_that_is_not_utf8_is_refused_in_a_long_column(catalog):
    texts = pa.array([b"plain"] * 2000 + [b"\xff"]).view(pa.string())

    with pytest.raises(InvalidRecordError, match="Row 2000"):
        catalog.create_table("t", {"text": str}).write(pa.table({"text": texts}))
