"""Worked examples of each engine, before and after compaction."""

import math
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from queue_tables.errors import InvalidRecordError
from queue_tables.keyed import intake
from tests.queue_tables.keyed.helpers import LOOKUP, SUM, WRITE_ONLY, accounts, changes, dicts, upsert, values

PARTIAL = {"merge-engine": "partial-update"}
REMOVING = PARTIAL | {"partial-update.remove-record-on-delete": True}


@pytest.fixture
def merged(catalog):
    """What some records of one key come to, which must be the same however they are written and compacted."""

    def merge(columns, options, *records):
        rows = [{"id": 1, "_kind": kind, **dict(zip(columns, row, strict=False))} for kind, *row in records]
        together, apart = (
            catalog.create_table(name, {"id": int, **columns}, primary_key="id", options=options | WRITE_ONLY)
            for name in ("together", "apart")
        )
        together.write(rows)
        for row in rows:
            apart.write([row])
        results = [together.get({"id": 1}), apart.get({"id": 1})]
        apart.compact(full=True)
        results.append(next(iter(dicts(apart.read())), None))
        assert len(set(map(repr, results))) == 1, results
        return results[0] and tuple(results[0].values())[1:]

    return merge


def aggregating(function, **settings):
    options = {f"fields.v.{name.replace('_', '-')}": value for name, value in settings.items()}
    return {"merge-engine": "aggregation", "fields.v.aggregate-function": function, **options}


def test_a_partial_update_fills_in_the_columns_that_it_has(merged):
    columns = {"price": float, "stock": int, "about": str}
    records = ("+I", 23.0, 10, None), ("+I", None, None, "This is a book"), ("+I", 25.2, None, None)

    assert merged(columns, PARTIAL, *records) == (25.2, 10, "This is a book")


def test_a_partial_update_starts_afresh_after_a_delete(merged):
    records = ("+I", "a", "b"), ("-D",), ("+I", None, "c")

    assert merged({"one": str, "other": str}, REMOVING, *records) == (None, "c")


def test_each_sequence_group_keeps_its_own_latest_values(merged):
    columns = {"paid": int, "paid_at": int, "status": str, "status_at": int}
    options = PARTIAL | {"fields.paid_at.sequence-group": "paid", "fields.status_at.sequence-group": "status"}
    records = ("+I", 10, 2, "packed", 1), ("+I", 5, 1, None, 2), ("+I", 99, None, None, None)

    assert merged(columns, options, *records) == (10, 2, None, 2)


def test_retractions_from_a_sequence_group_make_no_row_of_their_own(merged):
    options = PARTIAL | {"fields.at.sequence-group": "paid"}

    assert merged({"paid": int, "at": int}, options, ("-D", 1, 1), ("-D", 1, 2)) is None


def test_a_late_row_loses_to_a_delete_even_after_full_compaction(catalog):
    table = accounts(catalog, {"sequence.field": "v"})
    upsert(table, [1], 1)
    upsert(table, [1], 5, kind="-D")
    table.compact(full=True)

    upsert(table, [1], 3)
    assert values(table) == {}
    upsert(table, [1], 5)
    assert values(table) == {1: 5}


def test_a_late_row_makes_no_change_record(catalog):
    table = accounts(catalog, LOOKUP | {"sequence.field": "v"})
    for v in (2, 1, 3):
        upsert(table, [1], v)

    assert changes(table) == [("+I", 1, 2), ("-U", 1, 2), ("+U", 1, 3)]


def test_a_filter_sees_the_sum_and_not_its_parts(catalog):
    table = accounts(catalog, SUM)
    upsert(table, [1], 1)
    upsert(table, [1], 2)

    assert values(table, filter=pc.field("v") == 3) == {1: 3}
    assert values(table, filter=pc.field("v") == 1) == {}


@pytest.mark.parametrize(
    ("kind", "options", "records", "expected"),
    [
        (int, aggregating("sum"), [("-D", 5)], None),
        (int, aggregating("sum"), [("-D", 5), ("+I", 7)], (2,)),
        (int, aggregating("sum"), [("+I", 5), ("-D", 5)], (0,)),
        (pa.int8(), aggregating("sum"), [("+I", -1), ("-D", -128)], (127,)),
        ("DECIMAL(2, 0)", aggregating("sum"), [("+I", Decimal(-98)), ("-D", Decimal(1))], (Decimal(-99),)),
        (float, aggregating("product"), [("+I", 3.0), ("+I", 4.0), ("-U", 3.0)], (4.0,)),
        (int, aggregating("count"), [("+I", 7), ("+I", None), ("+I", 0), ("+I", 7), ("-D", 7)], (2,)),
        (float, aggregating("max"), [("+I", math.inf), ("+I", None), ("+I", 1.0)], (math.inf,)),
        (float, aggregating("min"), [("+I", math.nan), ("+I", 1.0)], (1.0,)),
        (int, aggregating("max", ignore_retract=True), [("+I", 3), ("-D", 3)], (3,)),
        (str, aggregating("listagg", list_agg_delimiter="|"), [("+I", "a"), ("+I",), ("+I", "b")], ("a|b",)),
        (list[int], aggregating("collect"), [("+I", [1, 2]), ("+I", [1]), ("-U", [1])], ([1, 2],)),
        (list[int], aggregating("collect", distinct=True), [("+I", [1, None]), ("+I", [1])], ([1, None],)),
        (list[int], aggregating("collect", distinct=True), [("+I", [2, 1, 2])], ([2, 1],)),
        (int, {"merge-engine": "aggregation"}, [("+I", 1), ("+I", None)], (1,)),
    ],
)
def test_aggregates_at_their_edges(merged, kind, options, records, expected):
    assert merged({"v": kind}, options, *records) == expected


def test_the_kind_can_come_from_a_column(catalog):
    table = catalog.create_table(
        "t", {"id": int, "op": str}, primary_key="id", options={"rowkind.field": "op"}
    )
    table.write([{"id": 1, "op": "+I"}, {"id": 2, "op": "+I"}, {"id": 1, "op": "-D"}])

    assert table.read()["id"].to_pylist() == [2]
    assert table.delete({"id": 2}) == 1
    assert len(table.read()) == 0
    with pytest.raises(InvalidRecordError, match=r"op.*'gone'"):
        table.write({"id": 1, "op": "gone"})
    with pytest.raises(InvalidRecordError, match="takes it from 'op'"):
        table.write({"id": 1, "op": "+I"}, kind="-D")


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"merge-engine": "first-row"}, "ignore-delete"),
        (PARTIAL, "remove-record-on-delete"),
        (aggregating("max"), "fields.v.ignore-retract"),
        (aggregating("product"), "is 0"),
    ],
)
def test_a_retraction_that_the_engine_cannot_honour_stores_nothing(catalog, options, remedy):
    table = accounts(catalog, options)

    with pytest.raises(InvalidRecordError, match=remedy):
        table.write([{"id": 1, "v": 1}, {"id": 1, "v": 0, "_kind": "-D"}])

    assert values(table) == {}


@pytest.mark.parametrize(("function", "retracted"), [("last_value", 1), ("sum", None)])
def test_a_retraction_never_leaves_a_required_column_null(catalog, function, retracted):
    columns = {"id": int, "v": "BIGINT NOT NULL"}
    table = catalog.create_table("t", columns, primary_key="id", options=aggregating(function))

    with pytest.raises(InvalidRecordError, match="null"):
        table.write({"id": 1, "v": retracted}, kind="-U")


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"v": 1}, "id"),
        ({"id": 1}, "v.*required"),
        ({"id": 1, "v": 1, "_kind": "D"}, r"_kind.*\+I, -U, \+U, -D"),
        ({"v": 1, "_kind": "-D"}, "id"),
    ],
)
def test_a_bad_row_is_refused_by_its_field(catalog, row, problem):
    table = catalog.create_table("t", {"id": int, "v": "BIGINT NOT NULL"}, primary_key="id")

    with pytest.raises(InvalidRecordError, match=problem):
        table.write([{"id": 0, "v": 0}, row])

    assert values(table) == {}


def test_a_stored_lone_list_keeps_its_duplicates_whatever_merges_beside_it(catalog, monkeypatch):
    monkeypatch.setattr(intake, "without_duplicates", lambda lists: lists)  # as Paimon writes
    options = {
        "merge-engine": "aggregation",
        "fields.l.aggregate-function": "collect",
        "fields.l.distinct": True,
    }
    table = catalog.create_table("t", {"id": int, "l": list[int]}, primary_key="id", options=options)
    table.write([{"id": 1, "l": [7, 7]}, {"id": 2, "l": [1]}])
    table.write({"id": 2, "l": [1]})

    before = table.read()["l"].to_pylist()
    table.compact(full=True)

    assert before == table.read()["l"].to_pylist() == [[7, 7], [1]]


def test_an_added_first_value_is_null_for_every_stored_key_however_it_was_compacted(catalog):
    table = accounts(catalog, SUM | WRITE_ONLY)
    for ids in ([1], [1, 2]):
        upsert(table, ids, 1, kind="-D")
    table.compact(full=True)
    for _ in range(2):
        upsert(table, [3], 1, kind="-D")
    table.add_column("first", str, options={"fields.first.aggregate-function": "first_value"})

    table.write([{"id": key, "first": "a"} for key in (1, 2, 3, 4)])

    assert table.read()["first"].to_pylist() == [None, None, None, "a"]
