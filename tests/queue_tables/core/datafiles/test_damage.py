"""Damage gives an error that names the file, or changes nothing. It never gives wrong rows."""

import random
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from queue_tables import CorruptFileError, MissingFileError, QueueTablesError
from tests.queue_tables.harness import (
    WRITE_ONLY,
    another_handle,
    consumed,
    flip,
    live_paths,
    stored,
    write_each,
)


def unnoticed_damage(path, read, flips):
    """The flips after which `read` gives something else, or fails without naming the file."""
    expected, unnoticed = read(), []
    for index, mask in flips:
        flip(path, index, mask)
        try:
            if read() != expected:
                unnoticed.append((index, mask, "wrong rows"))
        except QueueTablesError as error:
            if str(path) not in str(error):
                unnoticed.append((index, mask, str(error)))
        flip(path, index, mask)
    return unnoticed


def one_bit_of_each(indices):
    return [(index, 1 << index % 8) for index in indices]


@pytest.mark.parametrize("is_merged", [False, True])
def test_any_byte_of_a_small_data_file_is_checked(table, is_merged):
    write_each(table, range(2))
    table.compact(full=is_merged)
    path = live_paths(table)[0]

    assert unnoticed_damage(path, table.read, one_bit_of_each(range(path.stat().st_size))) == []


@pytest.fixture
def large(catalog):
    """One file that is too large to be fetched and checked as a whole."""
    table = catalog.create_table("large", {"n": int, "tag": str, "blob": bytes}, options=WRITE_ONLY)
    noise = random.Random(1)
    table.write(
        {"n": noise.getrandbits(62) if n % 50 else None, "tag": "abc"[n % 3], "blob": noise.randbytes(4400)}
        for n in range(1000)
    )
    return table


def test_the_pages_of_a_large_data_file_are_checked(large):
    (path,) = live_paths(large)
    places = random.Random(2).sample(range(path.stat().st_size), 25)

    assert unnoticed_damage(path, large.read, one_bit_of_each(places)) == []


def test_the_footer_of_a_large_data_file_is_checked(large):
    (path,) = live_paths(large)
    size, (footer_bytes,) = path.stat().st_size, struct.unpack("<i", path.read_bytes()[-8:-4])
    flips = [(index, mask) for index in range(size - 8 - footer_bytes, size) for mask in (0x02, 0x0C)]

    assert unnoticed_damage(path, lambda: large.read(["n", "tag"]), flips) == []


def test_the_page_headers_of_a_large_data_file_are_checked(large):
    (path,) = live_paths(large)
    group = pq.read_metadata(path).row_group(0)
    starts = [group.column(0).data_page_offset, group.column(1).dictionary_page_offset]
    starts.append(group.column(1).data_page_offset)
    masks = (0x02, 0x0E, 0x10, 0x12)  # which turn one encoding into another
    flips = [(start + index, mask) for start in starts for index in range(32) for mask in masks]

    assert unnoticed_damage(path, lambda: large.read(["n", "tag"]), flips) == []


@pytest.mark.parametrize("kept_bytes", [0, 100, -1])
def test_a_data_file_that_is_cut_short_is_named(large, table, kept_bytes):
    table.write([{"n": 1}])
    for one in (large, table):
        (path,) = live_paths(one)
        path.write_bytes(path.read_bytes()[:kept_bytes])

        with pytest.raises(CorruptFileError, match=path.name):
            one.read()


async def test_every_way_of_reading_names_a_missing_data_file(table):
    write_each(table, range(3))
    path = live_paths(table)[1]
    path.unlink()

    for read in (table.read, lambda: table.scan().read_all()):
        with pytest.raises(MissingFileError, match=path.name):
            read()
    with pytest.raises(MissingFileError, match=path.name):
        await consumed(table)


def test_manifests_and_their_lists_are_checked(table):
    table.write([{"n": 1}])

    for path in stored(table, "manifest/*"):
        size = path.stat().st_size
        places = [*range(0, size - 150, 23), *range(max(0, size - 150), size)]  # the records are at the end
        assert unnoticed_damage(path, lambda: another_handle(table).read(), one_bit_of_each(places)) == []


def test_any_byte_of_a_snapshots_state_is_checked(table):
    write_each(table, range(2))
    (path,) = stored(table, "snapshot/snapshot-2")
    places = range(path.read_bytes().index(b"queue.state"), path.stat().st_size)

    assert unnoticed_damage(path, lambda: another_handle(table).offsets(), one_bit_of_each(places)) == []


def test_the_side_file_of_a_snapshots_state_is_checked(catalog):
    table = catalog.create_table("t", {"n": int, "p": int}, partition_by="p", options=WRITE_ONLY)
    table.write({"n": 0, "p": p} for p in range(70))
    table.write([{"n": 1, "p": 0}])
    (path,) = stored(table, "queue/state/*")
    places = range(0, path.stat().st_size, 29)

    assert unnoticed_damage(path, lambda: another_handle(table).offsets(), one_bit_of_each(places)) == []


def test_a_large_file_from_columns_that_share_one_small_buffer_has_checksums(catalog):
    shared = pa.array(np.random.default_rng(1).integers(2**62, size=55_000))
    rows = pa.table({f"c{n}": shared for n in range(12)})
    table = catalog.create_table("t", rows.schema)
    table.write(rows)
    [path] = Path(table.location).rglob("*.parquet")
    data = bytearray(path.read_bytes())
    assert len(data) > 4 * 2**20

    data[len(data) // 2] ^= 1
    path.write_bytes(data)

    with pytest.raises(CorruptFileError):
        table.read()
