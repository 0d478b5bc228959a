"""A merge copies large row groups as they are, and gives the same rows as if it had decoded them."""

from datetime import UTC, datetime

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from queue_tables import CorruptFileError, UnsupportedFeatureError
from queue_tables.core.datafiles import block_checksums
from queue_tables.format import parquet, splicing, thrift
from tests.interop.samples import EVERY_TYPE, column_of
from tests.queue_tables.harness import (
    WRITE_ONLY,
    WatchedDisk,
    another_handle,
    consumed,
    data_files,
    flip,
    live_paths,
)
from tests.queue_tables.maintenance.large_commits import HUGE, LARGE, SCHEMA, row_groups, rows, write_commits


def footer_of(data):
    return data[-parquet.footer_bytes(data) :]


@pytest.fixture
def table(catalog):
    return catalog.create_table("t", SCHEMA, options=WRITE_ONLY)


@pytest.mark.parametrize(
    ("counts", "groups"),
    [
        ([LARGE, LARGE], [LARGE, LARGE]),
        ([1, 2, LARGE, 3, 4, HUGE, 5], [3, LARGE, 7, HUGE, 5]),
        ([HUGE, 1, 1], [HUGE, 2]),
        ([LARGE] * 17, [LARGE] * 17),
        ([600, 600, 600], [1800]),
    ],
    ids=str,
)
async def test_large_row_groups_are_kept_and_small_ones_gathered(table, counts, groups):
    written = write_commits(table, counts)

    assert table.compact(full=True) == len(counts)

    assert row_groups(table) == groups
    assert another_handle(table).read().equals(written)
    assert await consumed(table) == [(0, n, n) for n in range(len(written))]
    assert table.read(filter=pc.field("n") == len(written) - 1).num_rows == 1
    [path] = live_paths(table)
    assert duckdb.execute("select n, tag, blob from read_parquet(?)", [str(path)]).fetchall() == [
        tuple(row.values()) for row in written.to_pylist()
    ]
    table.verify()


async def test_a_copy_can_be_copied_again_and_keeps_its_commit_times(table, clock):
    times = []
    for _ in range(3):
        for _ in range(2):
            clock.advance(minutes=1)
            times.append(datetime.fromtimestamp(clock.now_ms() / 1000 - 1, UTC))
            write_commits(table, [LARGE])
        table.compact(full=True)
    table.expire_snapshots(retain=1)

    assert row_groups(table) == [LARGE] * 6
    assert [(await consumed(table, start=time))[0][1] for time in times] == [n * LARGE for n in range(6)]


def test_a_file_that_keeps_getting_a_few_rows_does_not_fill_with_tiny_row_groups(table):
    write_commits(table, [HUGE])
    for _ in range(10):
        write_commits(table, [1])
        table.compact(full=True)
        assert len(row_groups(table)) <= 5
    assert table.read(["n"])["n"].to_pylist() == list(range(HUGE + 10))


def test_a_tiny_first_commit_does_not_cost_later_rows_their_dictionaries_and_bounds(table):
    write_commits(table, [1, LARGE, 300, 300])

    table.compact(full=True)

    assert row_groups(table) == [1, LARGE, 600]
    last = pq.read_metadata(live_paths(table)[0]).row_group(2)
    assert (last.column(0).statistics.min, last.column(1).has_dictionary_page) == (LARGE + 1, True)


def test_a_file_that_turns_out_not_to_be_worth_copying_is_fetched_once(table):
    write_commits(table, [600, 600])
    paths, disk = live_paths(table), WatchedDisk()

    another_handle(table, disk=disk).compact(full=True)

    assert disk.paths("read", ".parquet") == list(map(str, paths))


def test_a_pyarrow_that_writes_more_than_a_footer_at_the_end_is_refused(table, monkeypatch):
    written = write_commits(table, [LARGE, 300])
    before, writer = data_files(table), pq.ParquetWriter
    monkeypatch.setattr(pq, "ParquetWriter", lambda *a, **k: writer(*a, **k | {"write_page_index": True}))

    with pytest.raises(UnsupportedFeatureError, match="more than a footer"):
        table.compact(full=True)

    assert data_files(table) == before
    assert table.read().equals(written)


def test_a_merge_still_applies_new_columns_and_compression(table):
    written = write_commits(table, [LARGE, LARGE])
    table.set_options({"file.compression": "snappy"})
    table.rename_column("tag", "label")

    table.compact(full=True)

    [path] = live_paths(table)
    assert pq.read_metadata(path).row_group(0).column(0).compression == "SNAPPY"
    assert pq.read_table(path, columns=["label"])["label"].equals(written["tag"])


@pytest.mark.parametrize("count", [LARGE, HUGE])
@pytest.mark.parametrize("place", [5000, -40], ids=["page", "footer"])
def test_damage_is_not_copied(table, count, place):
    written = write_commits(table, [count, count])
    before, damaged = data_files(table), live_paths(table)[1]
    flip(damaged, place % damaged.stat().st_size)

    with pytest.raises(CorruptFileError, match=damaged.name):
        table.compact(full=True)

    assert data_files(table) == before
    flip(damaged, place % damaged.stat().st_size)
    assert table.compact(full=True) == 2
    assert table.read().equals(written)


def test_files_from_another_version_of_pyarrow_are_decoded(table, monkeypatch):
    written = write_commits(table, [LARGE, LARGE])
    empty_file, version = parquet.empty_file, pa.cpp_version.encode()
    monkeypatch.setattr(
        parquet, "empty_file", lambda *a: empty_file(*a).replace(version, b"9" * len(version))
    )

    table.compact(full=True)

    assert row_groups(table) == [2 * LARGE]
    assert table.read().equals(written)


def test_a_footer_with_positions_that_we_do_not_know_is_not_moved(tmp_path):
    footers = []
    for has_index in (False, True):
        pq.write_table(rows(0, 20), tmp_path / "file", write_page_index=has_index)
        footers.append(footer_of((tmp_path / "file").read_bytes()))
    splice = splicing.Splice(footers[0])

    assert [splice.movable(footer) is not None for footer in footers] == [True, False]


@pytest.mark.parametrize("type_name", EVERY_TYPE)
def test_the_footer_of_every_type_is_understood_and_written_back_unchanged(catalog, type_name):
    schema, values = column_of(*EVERY_TYPE[type_name])
    table = catalog.create_table("values", schema)
    table.write(values * 20)
    footer = footer_of(live_paths(table)[0].read_bytes())

    assert thrift.encode(thrift.decode(footer)) == footer[: -parquet.TRAILER_BYTES]
    assert splicing.Splice(footer).movable(footer)


@pytest.mark.parametrize("gap", [b"", b"more than a checksum"])
def test_a_copy_takes_whole_pages_whatever_lies_before_the_footer(catalog, monkeypatch, gap):
    table = catalog.create_table("t", SCHEMA, bucket_key="n", options=WRITE_ONLY)
    with monkeypatch.context() as patch:
        patch.setattr(block_checksums, "footer_checksum", lambda footer: gap)
        written = write_commits(table, [LARGE, LARGE])

    table.compact(full=True)

    assert row_groups(table) == [LARGE, LARGE]
    assert table.read().equals(written)


@pytest.mark.parametrize("type_name", EVERY_TYPE)
def test_the_end_of_the_pages_is_found_whatever_the_last_column_is(type_name):
    schema, values = column_of(*EVERY_TYPE[type_name])
    column = pa.Table.from_pylist(values * 20, schema).columns[-1]
    for last in (column, column[:2], pa.nulls(50, column.type)):
        sample, sink = pa.table({"last": last}), pa.BufferOutputStream()
        with parquet.open_writer(sink, parquet.layout_for(sample), "zstd", 1) as writer:
            writer.write_table(sample, row_group_size=30)
            written_bytes = sink.tell()

        assert parquet.pages_end(parquet.parse_footer(footer_of(bytes(sink.getvalue())))) == written_bytes
