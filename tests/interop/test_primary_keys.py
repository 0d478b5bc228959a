"""Primary-key tables mean the same to Java Paimon and to us, whoever wrote them."""

from dataclasses import replace
from datetime import UTC, date, datetime, time
from decimal import Decimal
from itertools import product
from random import Random

import pyarrow as pa
import pytest

from consumers import Consumer
from queue_tables.errors import AggregateError, UnsupportedFeatureError
from tests.interop.observing import take
from tests.interop.samples import rows_of
from tests.queue_tables.keyed.helpers import (
    LOOKUP,
    SUM,
    accounts,
    changes,
    dicts,
    upsert,
    values,
    write_and_compact,
)
from tests.queue_tables.keyed.model import ADDS, ENGINES, LAYOUTS, Model, combinations

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("java")]

KEYS = {
    "boolean": (pa.bool_(), [False, True]),
    "tinyint": (pa.int8(), [-128, -1, 0, 127]),
    "string": (pa.string(), ["", "\0", "\1", "a", "a\0b", "longer than eight", "é", "\uffff", "😀"]),
    "bytes": (pa.binary(), [b"", b"\0", b"\0\0", b"\1", b"\x7f", b"\x80", b"\xff" * 9]),
    "date": (pa.date32(), [date(1900, 1, 1), date(1970, 1, 1), date(2024, 2, 29)]),
    "time": (pa.time32("ms"), [time(0), time(1, 2, 3, 4000), time(23, 59)]),
    "timestamp": (
        pa.timestamp("us", "UTC"),
        [datetime(year, 1, 1, microsecond=micros, tzinfo=UTC) for year in (1969, 2024) for micros in (1, 2)],
    ),
    "decimal": (pa.decimal128(9, 2), [Decimal("-2.56"), Decimal("0.00"), Decimal("2.56")]),
    "wide decimal": (pa.decimal128(38, 0), [Decimal(-(10**30)), Decimal(-128), Decimal(0), Decimal(10**30)]),
}


def create_in_java(java, location, model, **options):
    """Java's own count changes with each compaction, so it is left out."""
    arguments = model.layout.arguments
    options |= model.engine.options | model.layout.options | {"bucket": str(arguments.get("buckets", 1))}
    options.pop("fields.count.aggregate-function", None)
    if "bucket_key" in arguments:
        options["bucket-key"] = arguments["bucket_key"]
    partition_by = [arguments["partition_by"]] if "partition_by" in arguments else []
    keys = list(model.layout.keys)
    java.create_table(location, model.types, primary_key=keys, partition_by=partition_by, options=options)


def comparable(rows, without=()):
    """Java keeps a distinct list in the order of its hash set, and takes back the first of equal items."""
    rows = [{name: row[name] for name in row if name not in without} for row in rows]
    return [
        row | {name: sorted(row[name]) for name in ("collect", "distinct") if row.get(name)} for row in rows
    ]


def with_empty_containers(rows):
    """Java 0.9 fails on its own retractions of null."""
    empty = {"collect": [], "distinct": [], "merge_map": {}}
    return [
        row | {name: row[name] or empty[name] for name in empty if name in row and row["_kind"][0] == "-"}
        for row in rows
    ]


def by_key_in_order(model, rows):
    return sorted(rows, key=model.key_of)


@pytest.mark.parametrize(("engine", "producer", "layout"), combinations())
def test_java_reads_our_table_and_its_changes(java, catalog, engine, producer, layout):
    model, random = Model(ENGINES[engine], LAYOUTS[layout]), Random(f"{engine} {producer}")
    table = model.create(catalog, **{"changelog-producer": producer, "write-only": True})
    if engine == "sequence groups":  # Java 0.9 loses the key of a row that has had only retractions
        model.engine = replace(model.engine, kinds=ADDS)
        table.write(model.random_write(random, 100))
        model.engine = ENGINES[engine]
    for _ in write_and_compact(table, model, random, writes=6):
        pass
    if engine == "remove on delete" and producer != "lookup":
        table.compact(full=True)  # Java 0.9 fails when it merges a row that came back, also in its own files

    assert model.by_key(comparable(java.read(table.location))) == model.by_key(
        comparable(model.rows().values())
    )

    table.compact(full=True)
    theirs, ours = java.changes(table.location, from_snapshot=1), dicts(table.changes(0))
    assert by_key_in_order(model, theirs) == by_key_in_order(model, ours)


@pytest.mark.parametrize(
    ("engine", "layout", "producer"),
    [
        *((engine, layout, "none") for engine, layout in zip(ENGINES, [*LAYOUTS, *LAYOUTS], strict=True)),
        *((engine, "one bucket", "lookup") for engine in ("sequence field", "partial update", "aggregation")),
    ],
)
def test_the_same_writes_through_java_and_through_us_give_equal_tables(
    java, catalog, foreign_location, engine, layout, producer
):
    kinds = ADDS if producer == "lookup" else ENGINES[engine].kinds
    model, random = Model(replace(ENGINES[engine], kinds=kinds), LAYOUTS[layout]), Random(engine)
    options = {"changelog-producer": producer}
    # Java 0.9 loses some retractions when it compacts, or merges the records of one commit.
    is_fragile = "-D" in kinds and engine in ("sequence field", "sequence groups", "retraction")
    create_in_java(java, foreign_location, model, **options, **{"write-only": str(is_fragile)})
    ours = model.create(catalog, **options)
    if (
        engine == "sequence groups"
    ):  # what Java makes of a retraction before the row depends on its compaction
        rows = [model.named(key) for key in product(*(keys for _, keys in model.layout.keys.values()))]
        java.write(foreign_location, rows)
        ours.write(rows)

    for _ in range(7):
        rows = model.random_write(random, 10, repeats_keys=not is_fragile and engine != "remove on delete")
        java.write(foreign_location, with_empty_containers(rows))
        ours.write(rows)
        if engine == "remove on delete":
            java.compact(foreign_location)

    theirs = java.read(foreign_location)
    assert model.by_key(comparable(dicts(ours.read()), ["count"])) == model.by_key(
        comparable(theirs, ["count"])
    )
    assert model.by_key(comparable(dicts(catalog.table("foreign").read()))) == model.by_key(
        comparable(theirs)
    )


@pytest.mark.parametrize(
    ("producer", "layout"), list(zip(ENGINES["deduplicate"].producers, LAYOUTS, strict=False))
)
async def test_we_consume_the_changes_that_java_writes(java, catalog, foreign_location, producer, layout):
    model, random = Model(ENGINES["deduplicate"], LAYOUTS[layout]), Random(producer)
    create_in_java(java, foreign_location, model, **{"changelog-producer": producer})
    for commit in range(4):
        java.write(foreign_location, model.random_write(random, 10))
        if commit % 2:
            java.compact(foreign_location)
    table, theirs = catalog.table("foreign"), java.changes(foreign_location, from_snapshot=1)

    async with Consumer(table, start=1) as consumer:
        consumed = [record.value | {"_kind": record.kind} for record in await take(consumer, len(theirs))]

    assert theirs
    assert by_key_in_order(model, consumed) == by_key_in_order(model, theirs)
    assert by_key_in_order(model, dicts(table.changes(0))) == by_key_in_order(model, theirs)
    assert table.get_many([model.named(key) for key in model.rows()]) == list(model.rows().values())


@pytest.mark.parametrize("creator", ["java", "us"])
@pytest.mark.parametrize(("producer", "layout"), [("none", "dynamic buckets"), ("lookup", "composite key")])
def test_java_and_we_can_take_turns_to_write(java, catalog, foreign_location, creator, producer, layout):
    model, random = Model(ENGINES["deduplicate"], LAYOUTS[layout]), Random(creator)
    if creator == "java":
        create_in_java(java, foreign_location, model, **{"changelog-producer": producer})
    else:
        model.create(catalog, "foreign", **{"changelog-producer": producer})
    table = catalog.table("foreign")

    for _ in range(4):
        java.write(foreign_location, model.random_write(random, 6))
        table.write(model.random_write(random, 6))

    assert model.by_key(dicts(table.read())) == model.by_key(java.read(foreign_location)) == model.rows()
    if producer == "lookup":
        assert model.replay(dicts(table.changes(0))) == model.rows()
    table.verify()


@pytest.mark.parametrize("type_name", KEYS)
def test_java_and_we_agree_on_the_order_of_every_type_of_key(java, catalog, type_name):
    kind, keys = KEYS[type_name]
    table = catalog.create_table("keyed", {"key": kind, "id": int, "v": int}, primary_key=["key", "id"])
    table.write([{"key": key, "id": 0, "v": 1} for key in reversed(keys)])
    java.write(table.location, [{"key": key, "id": 0, "v": 2} for key in keys[::2]])
    expected = [{"key": key, "id": 0, "v": 2 - index % 2} for index, key in enumerate(keys)]

    assert java.read(table.location) == dicts(table.read()) == expected
    assert [table.get({"key": key, "id": 0}) for key in keys] == expected


@pytest.mark.parametrize("options", [{}, LOOKUP], ids=["none", "lookup"])
def test_every_paimon_reads_updates_and_deletes(catalog, paimon_read, options):
    table = accounts(catalog, options, buckets=2)
    upsert(table, range(6), 1)
    upsert(table, [1, 2], 2)
    table.write([{"id": 2}, {"id": 3}], kind="-D")

    assert {row["id"]: row["v"] for row in paimon_read(table)} == {0: 1, 1: 2, 4: 1, 5: 1}


def test_paimon_reads_a_looked_up_aggregation_of_ours_as_it_reads_javas(java, catalog, paimon_rust):
    ours, options = accounts(catalog, LOOKUP | SUM), LOOKUP | SUM | {"bucket": "1"}
    javas = ours.location.replace("accounts", "javas")
    java.create_table(javas, {"id": "BIGINT", "v": "BIGINT"}, primary_key=["id"], options=options)
    for rows in ([{"id": key, "v": 1} for key in range(5000)], [{"id": 0, "v": 2}]):
        ours.write(rows)
        java.write(javas, rows)

    assert java.read(ours.location) == java.read(javas) == dicts(catalog.table("javas").read())
    assert rows_of(paimon_rust.read(ours.location)) == rows_of(paimon_rust.read(javas))  # both wrongly
    ours.compact(full=True)
    assert rows_of(paimon_rust.read(ours.location)) == java.read(javas)


@pytest.mark.parametrize("producer", ["none", "lookup"])
def test_java_reads_the_same_aggregates_after_an_overflow_and_its_remedy(java, catalog, producer):
    options = SUM | {"fields.p.aggregate-function": "product", "changelog-producer": producer}
    table = catalog.create_table("t", {"id": int, "v": "INT", "p": int}, primary_key="id", options=options)
    row = {"id": 1, "v": 2_000_000_000, "p": 2**40}
    table.write(row)
    with pytest.raises(AggregateError):
        table.write(row)
    assert java.read(table.location) == [row]

    table.widen_column("v", "BIGINT")
    table.widen_column("p", "DECIMAL(38, 0)")
    table.write(row)
    table.write({"id": 1, "v": 1, "p": 2}, "-U")

    assert java.read(table.location) == dicts(table.read()) == [{"id": 1, "v": 3_999_999_999, "p": 2**79}]


def test_java_reads_a_delete_that_leaves_out_a_required_column(java, catalog):
    table = catalog.create_table("keyed", {"id": int, "v": "BIGINT NOT NULL"}, primary_key="id")
    upsert(table, [1, 2], 1)
    table.write({"id": 1}, kind="-D")

    assert java.read(table.location) == [{"id": 2, "v": 1}]


def test_our_first_write_emits_the_changes_that_java_had_yet_to_look_up(java, catalog, foreign_location):
    options = LOOKUP | SUM | {"bucket": "1", "write-only": "true"}
    java.create_table(foreign_location, {"id": "BIGINT", "v": "BIGINT"}, primary_key=["id"], options=options)
    table = catalog.table("foreign")
    upsert(table, [1], 1)
    upsert(table, [1], 2)
    java.write(foreign_location, [{"id": 1, "v": 4}])
    assert values(table) == {1: 7}

    upsert(table, [1], 8)

    assert [v for kind, _, v in changes(table) if kind[0] == "+"] == [1, 3, 7, 15]
    assert java.read(foreign_location) == [{"id": 1, "v": 15}]


@pytest.mark.parametrize("producer", ["none", "lookup"])
def test_paimon_sees_the_rows_of_a_first_row_table_straight_after_the_write(catalog, paimon_read, producer):
    table = accounts(catalog, {"merge-engine": "first-row", "changelog-producer": producer})
    upsert(table, [1, 2], 1)
    upsert(table, [2, 3], 2)

    assert sorted((row["id"], row["v"]) for row in paimon_read(table)) == [(1, 1), (2, 1), (3, 2)]
    assert values(table) == {1: 1, 2: 1, 3: 2}


@pytest.mark.parametrize("producer", ["none", "input", "lookup", "full-compaction"])
def test_a_new_java_stream_starts_with_our_current_state(java, catalog, producer):
    table = accounts(catalog, {"changelog-producer": producer})
    upsert(table, [1, 2, 3], 1)
    upsert(table, [2], 2)
    table.delete({"id": 3})

    assert java.changes(table.location) == [
        {"id": 1, "v": 1, "_kind": "+I"},
        {"id": 2, "v": 2, "_kind": "+I"},
    ]


def test_java_skips_buckets_and_files_by_our_keys(java, catalog):
    table = accounts(catalog, {"write-only": True}, buckets=4)
    for start in (0, 100, 200):
        upsert(table, range(start, start + 100), start)

    assert len(java.planned_files(table.location, where={"id": 150})) == 1
    assert java.read(table.location, where={"id": 150}) == [{"id": 150, "v": 100}]


def test_javas_clean_up_leaves_our_changelog_and_hash_index(java, catalog):
    table = accounts(catalog, LOOKUP | {"dynamic-bucket.target-row-num": 2}, buckets=-1)
    upsert(table, [1, 2, 3], 1)
    upsert(table, [3, 4], 2)

    assert java.remove_orphans(table.location) == []
    assert java.expire_snapshots(table.location) == 1
    table.verify()
    assert rows_of(table.changes(1))[0] == {"id": 3, "v": 1, "_kind": "-U"}


def test_a_table_whose_rows_depend_on_compaction_is_read_but_not_written(java, catalog, foreign_location):
    options = {"bucket": "1", "merge-engine": "partial-update", "sequence.field": "at"}
    java.create_table(
        foreign_location, dict.fromkeys(["id", "at", "v"], "INT"), primary_key=["id"], options=options
    )
    java.write(foreign_location, [{"id": 1, "at": 2, "v": 2}, {"id": 2, "at": 2}])
    java.write(foreign_location, [{"id": 1, "at": 1, "v": 1}, {"id": 2, "at": 1, "v": 1}])
    table = catalog.table("foreign")

    assert dicts(table.read()) == java.read(foreign_location)
    with pytest.raises(UnsupportedFeatureError, match="when compaction runs"):
        table.write({"id": 1})


def test_old_javas_count_is_refused_by_name(old_java, catalog, foreign_location):
    options = {"bucket": "1", "merge-engine": "aggregation", "fields.v.aggregate-function": "count"}
    old_java.create_table(foreign_location, {"id": "INT", "v": "INT"}, primary_key=["id"], options=options)

    with pytest.raises(UnsupportedFeatureError, match="count"):
        catalog.table("foreign")
