from datetime import UTC, datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from queue_tables import AlreadyExistsError, CommitFailedError, InvalidArgumentError, InvalidRecordError
from tests.queue_tables.harness import WatchedDisk, another_handle, stored
from tests.queue_tables.helpers import both_kinds, rows_of, squeeze


@both_kinds
def test_old_rows_keep_a_renamed_column_lose_a_readded_one_and_share_one_schema(any_catalog, key):
    table = any_catalog.create_table("t", {"n": int, "a": str, "c": str, "i": "INT"}, **key)
    table.write({"n": 1, "a": "kept", "c": "dropped", "i": 7})

    table.rename_column("a", "b")
    table.drop_column("c")
    table.add_column("c", str)
    table.widen_column("i", "BIGINT")
    table.write({"n": 2, "b": "new", "c": "new", "i": 2**40})

    expected = [{"n": 1, "b": "kept", "i": 7, "c": None}, {"n": 2, "b": "new", "i": 2**40, "c": "new"}]
    assert rows_of(any_catalog.table("t")) == expected
    assert all(batch.schema == table.schema for batch in table.scan())
    assert rows_of(table, filter=pc.field("c").is_null() & (pc.field("i") == 7)) == expected[:1]
    squeeze(table)
    assert rows_of(table) == expected
    assert [column["id"] for column in table.schemas()["columns"][-1].as_py()] == [0, 1, 3, 4]
    table.verify()


@pytest.mark.parametrize("value_bytes", [1, 2**19], ids=["small", "spooled"])
@pytest.mark.parametrize(
    "create",
    [
        lambda catalog: catalog.create_table("t", {"value": bytes}),
        lambda catalog: catalog.create_table("t", {"value": bytes, "k": int}, bucket_key="k"),
        lambda catalog: catalog.create_topic("t", 2),
    ],
    ids=["keyless", "bucket key", "topic"],
)
def test_a_filter_on_an_added_column_finds_its_rows(catalog, create, value_bytes):
    table = create(catalog)
    table.add_column("z", int)
    for _ in range(2):
        table.write(pa.table({"value": [bytes(value_bytes)] * 40, "z": [100, None] * 20}))
    filters = [pc.field("z") == 100, pc.field("z").is_null()]

    assert [table.read(["z"], filter=one).num_rows for one in filters] == [40, 40]
    squeeze(table)
    assert [table.read(["z"], filter=one).num_rows for one in filters] == [40, 40]


@pytest.mark.parametrize(
    ("old", "new", "value"),
    [
        ("TINYINT", "SMALLINT", -128),
        ("INT", float, 2**31 - 1),
        (int, float, -(2**53)),
        (int, "DECIMAL(19, 0)", 2**63 - 1),
        ("FLOAT", "DOUBLE", 0.5),
        ("DECIMAL(5, 2)", "DECIMAL(20, 3)", Decimal("123.45")),
        (pa.timestamp("ms", "UTC"), datetime, datetime(2020, 1, 1, tzinfo=UTC)),
        ("STRING NOT NULL", str, "x"),
    ],
)
def test_widening_keeps_the_value(catalog, old, new, value):
    table = catalog.create_table("t", {"n": int, "v": old})
    table.write({"n": 1, "v": value})

    table.widen_column("v", new)
    table.write({"n": 2})
    squeeze(table)

    assert table.schema.field("v") == catalog.create_table("like", {"v": new}).schema.field("v")
    assert rows_of(table) == [{"n": 1, "v": value}, {"n": 2, "v": None}]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda t: t.add_column("x", "INT NOT NULL"), "stored rows have no value"),
        (lambda t: t.add_column("V", int), "has a column 'v'"),
        (lambda t: t.add_column("_kind", str), "reserved"),
        (lambda t: t.add_column("x", int, options={"write-only": True}), "only be about the new column"),
        (lambda t: t.rename_column("v", "at"), "has a column 'at'"),
        (lambda t: t.rename_column("missing", "x"), "the columns are"),
        (lambda t: t.rename_column("n", "x"), "primary key"),
        (lambda t: t.drop_column("day"), "primary key"),
        (lambda t: t.drop_column("at"), "event time"),
        (lambda t: t.drop_column("version"), "how records merge"),
        (lambda t: t.widen_column("n", "DECIMAL(30, 0)"), "primary key"),
        (lambda t: t.widen_column("v", "INT"), "does not hold all its values"),
        (lambda t: t.widen_column("v", str), "does not hold all its values"),
        (lambda t: t.widen_column("v", "BIGINT NOT NULL"), "does not hold all its values"),
        (lambda t: t.widen_column("v", float), r"beyond 2\*\*53"),
        (lambda t: t.set_options({"merge-engine": "first-row"}), "stored rows depend on it"),
        (lambda t: t.set_options({"sequence.field": None}), "stored rows depend on it"),
        (lambda t: t.set_options({"num-levels": 10}), "stored rows depend on it"),
        (lambda t: t.set_options({"bucket": 2}), "`rescale`"),
        (lambda t: t.set_options({"write-onli": True}), "Did you mean 'write-only'"),
        (lambda t: t.set_options({"snapshot.time-retained": "soon"}), "must be a duration"),
        (lambda t: t.set_options({"tag.creation-delay": "1 h"}), "no effect"),
    ],
)
def test_an_unsafe_change_is_refused_with_the_reason(catalog, change, reason):
    columns = {"day": str, "n": int, "v": int, "version": int, "at": datetime}
    table = catalog.create_table(
        "t",
        columns,
        primary_key=["day", "n"],
        partition_by="day",
        event_time="at",
        options={"sequence.field": "version"},
    )
    table.write({"day": "mon", "n": 1, "v": 2**53 + 1})
    files = stored(table)

    with pytest.raises((InvalidArgumentError, AlreadyExistsError), match=reason):
        change(table)
    assert stored(table) == files


def test_a_topic_keeps_kafkas_columns_and_a_table_its_last_one(catalog):
    with pytest.raises(InvalidArgumentError, match="Kafka-shaped"):
        catalog.create_topic("topic").drop_column("headers")
    with pytest.raises(InvalidArgumentError, match="only one"):
        catalog.create_table("t", {"n": int}).drop_column("n")


def test_options_change_for_every_handle_and_can_be_reset(catalog):
    table = catalog.create_table("t", {"n": int})
    other, defaults = another_handle(table), dict(table.options)
    other.write({"n": 1})

    table.set_options({"queue.max-record-size": "1 b", "snapshot.time-retained": "1 d"})
    with pytest.raises(InvalidRecordError):
        other.write({"n": 2})
    table.set_options({"queue.max-record-size": None, "snapshot.time-retained": None})
    table.set_options({"write-only": None})

    assert (other.options, len(other.schemas())) == (defaults, 3)


def test_merge_rules_follow_their_columns(catalog):
    options = {
        "merge-engine": "aggregation",
        "fields.a.aggregate-function": "sum",
        "fields.c.aggregate-function": "count",
    }
    table = catalog.create_table("t", {"n": int, "a": int, "c": int}, primary_key="n", options=options)
    table.write({"n": 1, "a": 1, "c": 7})

    table.rename_column("a", "total")
    table.drop_column("c")
    table.add_column("c", int, options={"fields.c.aggregate-function": "max"})
    table.add_column("times", int, options={"fields.times.aggregate-function": "count"})
    table.write([{"n": 1, "total": 2, "c": 9, "times": 5}, {"n": 1, "total": 3, "c": 4, "times": 5}])

    assert table.get({"n": 1}) == {"n": 1, "total": 6, "c": 9, "times": 2}


def test_a_new_column_can_join_a_sequence_group(catalog):
    options = {"merge-engine": "partial-update", "fields.at.sequence-group": "a"}
    table = catalog.create_table("t", {"n": int, "at": int, "a": str}, primary_key="n", options=options)

    table.add_column("b", str, options={"fields.at.sequence-group": "a,b"})
    table.drop_column("a")
    table.write([{"n": 1, "at": 2, "b": "newer"}, {"n": 1, "at": 1, "b": "older"}])

    assert rows_of(table) == [{"n": 1, "at": 2, "b": "newer"}]


def test_two_changes_that_race_are_both_made(catalog):
    table, disk = catalog.create_table("t", {"n": int}), WatchedDisk()
    disk.before_commit(lambda: table.add_column("a", int))

    another_handle(table, disk=disk).add_column("b", str)

    assert table.schema.names == ["n", "a", "b"]


def test_a_change_whose_author_dies_after_its_commit_is_finished_by_the_next_writer(catalog):
    table, disk = catalog.create_table("t", {"n": int}), WatchedDisk()

    def die():
        raise KeyboardInterrupt

    disk.once("before link", "schema-1", die)
    with pytest.raises(KeyboardInterrupt):
        another_handle(table, disk=disk).add_column("a", int)

    assert another_handle(table).read().column_names == ["n", "a"]
    table.write({"n": 1})
    assert another_handle(table).schema.names == ["n", "a"]


@both_kinds
def test_an_integer_that_a_double_cannot_hold_never_slips_past_a_widening(catalog, key):
    table, disk = catalog.create_table("t", {"n": int, "v": int}, **key), WatchedDisk()
    disk.before_commit(lambda: table.widen_column("v", float))
    with pytest.raises(CommitFailedError, match="is now double"):
        another_handle(table, disk=disk).write({"n": 1, "v": 2**53 + 1})
    assert (rows_of(table), stored(table, "**/data-*")) == ([], [])

    table.add_column("w", int)
    disk.before_commit(lambda: table.write({"n": 2, "w": 2**53 + 1}))
    with pytest.raises(InvalidArgumentError, match="beyond"):
        another_handle(table, disk=disk).widen_column("w", float)


@both_kinds
@pytest.mark.parametrize(
    "form",
    [list, iter, pa.Table.from_pylist, pd.DataFrame, lambda rows: pa.Table.from_pylist(rows).to_reader()],
)
def test_new_columns_are_added_on_write_only_on_request(catalog, key, form):
    table = catalog.create_table("t", {"n": int}, **key)
    rows = [{"n": 1, "score": 0.5, "tags": ["a"], "nothing": None}]
    with pytest.raises(InvalidRecordError):
        table.write(form(rows))

    table.write(form(rows), add_columns=True)

    assert rows_of(table) == [{"n": 1, "score": 0.5, "tags": ["a"]}]


def test_a_new_column_with_mixed_values_is_refused(catalog):
    table = catalog.create_table("t", {"n": int})

    with pytest.raises(InvalidRecordError, match="'v'"):
        table.write([{"n": 1, "v": 1}, {"n": 2, "v": "one"}], add_columns=True)
    assert table.schema.names == ["n"]


def test_an_integer_that_only_a_tag_keeps_forbids_a_double_too(catalog):
    table = catalog.create_table("t", {"v": int})
    table.write({"v": 2**53 + 1})
    table.create_tag("large")
    table.write({"v": 1}, overwrite=True)

    with pytest.raises(InvalidArgumentError, match="beyond"):
        table.widen_column("v", float)


@both_kinds
def test_an_integer_that_a_rollback_could_bring_back_forbids_a_double_until_it_expires(catalog, clock, key):
    table = catalog.create_table("t", {"n": int, "v": int}, **key)
    table.write({"n": 1, "v": 2**53 + 1})
    table.write({"n": 2, "v": 1})
    table.expire_snapshots(retain=1)
    table.write({"n": 3, "v": 1}, overwrite=True)

    with pytest.raises(InvalidArgumentError, match="only old snapshots"):
        table.widen_column("v", float)
    table.write({"n": 4, "v": 1})
    clock.advance(days=2)  # for a primary-key table's kept changes
    table.expire_snapshots(retain=1)
    table.widen_column("v", float)

    assert [row["v"] for row in rows_of(table)] == [1.0, 1.0]


def test_the_default_count_counts_added_columns_too(catalog):
    options = {"merge-engine": "aggregation", "fields.default-aggregate-function": "count"}
    table = catalog.create_table("t", {"n": int, "a": int}, primary_key="n", options=options)
    table.add_column("b", int)
    table.add_column("c", int, options={"fields.c.aggregate-function": "max"})

    for _ in range(2):
        table.write(dict.fromkeys("nabcd", 7), add_columns=True)

    assert rows_of(table) == [{"n": 7, "a": 2, "b": 2, "c": 7, "d": 2}]


def test_adding_columns_takes_each_record_of_a_generator_that_reuses_its_dict(catalog):
    table, record = catalog.create_table("reused", {"id": int}), {"tags": []}

    def records():
        for number in range(3):
            record["id"], record["tags"][:] = number, [number]
            yield record

    table.write(records(), add_columns=True)

    assert table.read().to_pylist() == [{"id": number, "tags": [number]} for number in range(3)]


@pytest.mark.parametrize("group", [{"fields.at.sequence-group": "a"}, {"fields.at,a.sequence-group": "at"}])
def test_a_stored_column_cannot_join_a_new_sequence_group_but_a_new_one_can(catalog, group):
    table = catalog.create_table(
        "t", {"n": int, "a": str}, primary_key="n", options={"merge-engine": "partial-update"}
    )
    table.write({"n": 1, "a": "kept"})

    with pytest.raises(InvalidArgumentError, match="'a' cannot join a new sequence group"):
        table.add_column("at", int, options=group)
    table.add_column("at", int, options={"fields.at.sequence-group": "at"})
    table.add_column("b", str, options={"fields.at.sequence-group": "at,b"})
    table.write([{"n": 1, "at": 2, "b": "newer"}, {"n": 1, "at": 1, "b": "older"}])

    assert rows_of(table) == [{"n": 1, "a": "kept", "at": 2, "b": "newer"}]


@pytest.mark.parametrize(
    ("options", "later", "merged"),
    [
        ({"merge-engine": "partial-update"}, None, [{"n": 1, "a": 100, "b": 5}]),
        (
            {"merge-engine": "aggregation", "fields.a.aggregate-function": "sum"},
            1,
            [{"n": 1, "a": 101, "b": 5}],
        ),
        ({"merge-engine": "first-row"}, 1, []),
        ({"sequence.field": "a"}, 1, []),
    ],
)
def test_a_filter_on_an_added_column_applies_to_merged_rows(catalog, options, later, merged):
    table = catalog.create_table("t", {"n": int, "a": int}, primary_key="n", options=options)
    table.write({"n": 1, "a": 100})
    table.add_column("b", int)
    table.write({"n": 1, "a": later, "b": 5})

    assert table.read(filter=pc.field("b") == 5).to_pylist() == merged


@pytest.mark.parametrize("function", ["sum", "product"])
def test_the_type_that_is_offered_instead_of_a_double_is_accepted(catalog, function):
    options = {"merge-engine": "aggregation", "fields.total.aggregate-function": function}
    table = catalog.create_table("t", {"n": int, "total": int}, primary_key="n", options=options)
    table.write({"n": 1, "total": 2**60 + 1})

    with pytest.raises(InvalidArgumentError, match="cannot become a double") as refusal:
        table.widen_column("total", float)
    table.widen_column("total", str(refusal.value).split("Widen it to '")[1].split("'")[0])

    assert rows_of(table) == [{"n": 1, "total": 2**60 + 1}]


def test_a_sum_keeps_its_column_and_is_not_rounded_to_a_double(catalog):
    options = {"merge-engine": "aggregation", "fields.total.aggregate-function": "sum"}
    table = catalog.create_table("t", {"n": int, "total": int}, primary_key="n", options=options)
    table.write({"n": 1, "total": 2**53})
    table.write({"n": 1, "total": 1})

    with pytest.raises(InvalidArgumentError, match="cannot become a double"):
        table.widen_column("total", float)
    with pytest.raises(InvalidArgumentError, match="the last outside the key"):
        table.drop_column("total")

    assert rows_of(table) == [{"n": 1, "total": 2**53 + 1}]
