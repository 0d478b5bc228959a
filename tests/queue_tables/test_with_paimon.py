from datetime import timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from tests.queue_tables.harness import WRITE_ONLY, numbers, write_each
from tests.queue_tables.helpers import both_kinds, changes_of, rows_of, squeeze


def by_number(rows):
    return sorted(rows, key=lambda row: row["n"])


@both_kinds
def test_java_reads_our_tags_and_its_expiry_spares_them(catalog, java, key):
    table = catalog.create_table("t", {"n": int}, **key, options=WRITE_ONLY)
    write_each(table, [1])
    table.create_tag("2020-01-01 10", lifetime=timedelta(days=3))
    write_each(table, [2])
    squeeze(table)
    table.create_tag("merged")
    write_each(table, [3])
    table.compact(full=True)

    java.expire_snapshots(table.location)

    assert java.read(table.location, tag="2020-01-01 10") == [{"n": 1}]
    assert (
        [row["n"] for row in java.read(table.location, tag="merged")]
        == numbers(table, tag="merged")
        == [1, 2]
    )


@both_kinds
def test_paimon_reads_our_evolved_tables(catalog, java, paimon_rust, key):
    table = catalog.create_table(
        "t", {"n": int, "a": str, "c": str, "i": "INT", "f": int, "d": "DECIMAL(5, 2)"}, **key
    )
    table.write({"n": 1, "a": "kept", "c": "dropped", "i": 7, "f": 3, "d": Decimal("1.25")})
    table.rename_column("a", "b")
    table.drop_column("c")
    table.add_column("c", {"x": int})
    for name, wider in {"i": int, "f": float, "d": "DECIMAL(10, 3)"}.items():
        table.widen_column(name, wider)
    assert java.read(table.location) == rows_of(table)

    table.write({"n": 2, "b": "new", "c": {"x": 1}, "i": 2**40, "f": 0.5})

    assert by_number(java.read(table.location)) == rows_of(table)
    assert by_number(paimon_rust.read(table.location).to_pylist()) == rows_of(table)
    assert java.read(table.location, where={"b": "kept"}) == rows_of(table)[:1]


def test_javas_filter_finds_a_column_added_to_a_table_without_a_key(catalog, java):
    table = catalog.create_table("t", {"n": int})
    table.add_column("z", int)
    table.write([{"n": 0, "z": 100}, {"n": 1, "z": None}])

    assert [row["n"] for row in java.read(table.location, where={"z": 100})] == [0]


def test_old_javas_filter_misses_its_own_files_after_a_drop_and_a_widening_until_they_merge(catalog, java):
    location, options = f"{catalog.location}/default.db/t", {"bucket": "1", "bucket-key": "n"}
    java.create_table(location, {"n": "BIGINT", "c": "STRING", "i": "INT"}, options=options)
    java.write(location, [{"n": 1, "c": "dropped", "i": 7}])
    table = catalog.table("t")
    table.drop_column("c")
    table.widen_column("i", int)

    assert java.read(location, where={"i": 7}) == ([{"n": 1, "i": 7}] if java.is_current else [])
    assert rows_of(table, filter=pc.field("i") == 7) == [{"n": 1, "i": 7}]
    table.write({"n": 2, "i": 8})
    table.compact(full=True)
    assert java.read(location, where={"i": 7}) == [{"n": 1, "i": 7}]


@both_kinds
def test_paimon_reads_a_table_after_rescales_and_a_rollback(catalog, java, pypaimon, paimon_rust, key):
    table = catalog.create_table("t", {"n": int}, **key, buckets=2)
    for step, buckets in enumerate([5, 3]):
        table.write(pa.table({"n": range(10 * step, 10 * step + 10)}))
        table.rescale(buckets)
    table.create_tag("good")
    write_each(table, range(100, 104))
    table.compact(full=True)
    table.rollback("good")
    write_each(table, [20])

    expected = [{"n": n} for n in range(21)]
    assert by_number(java.read(table.location)) == expected
    assert [java.read(table.location, where=row) for row in expected] == [[row] for row in expected]
    for reference in (pypaimon, paimon_rust):
        assert by_number(reference.read(table.location).to_pylist()) == expected


@pytest.mark.parametrize(
    "key",
    [{"options": {"bucket": "1", "bucket-key": "n"}}, {"primary_key": ["n"], "options": {"bucket": "1"}}],
)
def test_we_read_javas_tags_and_evolved_tables(catalog, java, key):
    location = f"{catalog.location}/default.db/t"
    java.create_table(location, {"n": "BIGINT", "a": "STRING", "c": "STRING"}, **key)
    java.write(location, [{"n": 1, "a": "kept", "c": "dropped"}])
    java.create_tag(location, "first", 1)
    table = catalog.table("t")
    java.rename_column(location, "a", "b")
    java.drop_column(location, "c")
    java.add_column(location, "c", "STRING")
    java.write(location, [{"n": 2, "b": "new", "c": "new"}])

    assert rows_of(table) == [{"n": 1, "b": "kept", "c": None}, {"n": 2, "b": "new", "c": "new"}]
    table.add_column("ours", int)
    squeeze(table)
    assert (
        rows_of(table, tag="first")
        == java.read(location, tag="first")
        == [{"n": 1, "a": "kept", "c": "dropped"}]
    )
    assert changes_of(table, "first") == [("+I", 2, "new", "new", None)]
    assert by_number(java.read(location)) == rows_of(table)
