"""What cannot be honoured, or would depend on when compaction runs, is refused when the table is created."""

from decimal import Decimal

import pytest

from queue_tables.errors import InvalidArgumentError, UnsupportedFeatureError
from tests.queue_tables.keyed.helpers import accounts

COLUMNS = {"id": int, "day": str, "v": int, "at": int, "ratio": float, "price": Decimal, "tags": list[str]}
PARTIAL, AGGREGATION = {"merge-engine": "partial-update"}, {"merge-engine": "aggregation"}
GROUPED = PARTIAL | {"fields.at.sequence-group": "v"}


def refused(catalog, reason, columns=COLUMNS, **arguments):
    with pytest.raises((InvalidArgumentError, UnsupportedFeatureError), match=reason):
        catalog.create_table("t", columns, **{"primary_key": "id", **arguments})
    return catalog.tables() == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"merge-engine": "newest"}, "newest.*deduplicate"),
        ({"changelog-producer": "all"}, "all.*lookup"),
        (AGGREGATION | {"fields.v.aggregate-function": "hll_sketch"}, "hll_sketch"),
        (AGGREGATION | {"fields.default-aggregate-function": "median"}, "median"),
        (AGGREGATION | {"fields.day.aggregate-function": "sum"}, "sum.*day"),
        (AGGREGATION | {"fields.price.aggregate-function": "product"}, "product.*price"),
        (AGGREGATION | {"fields.id.aggregate-function": "sum"}, "fields.id"),
        (AGGREGATION | {"fields.missing.aggregate-function": "sum"}, "fields.missing"),
        (AGGREGATION | {"fields.v.agregate-function": "sum"}, "fields.v.aggregate-function"),
        (AGGREGATION | {"fields.v.distinct": True}, "distinct"),
        (AGGREGATION | {"fields.v.ignore-retract": "maybe"}, "true or false"),
        (AGGREGATION | {"fields.at.sequence-group": "v"}, "partial-update"),
        (AGGREGATION | {"sequence.field": "at"}, "when compaction runs"),
        (PARTIAL | {"sequence.field": "at"}, "when compaction runs"),
        ({"merge-engine": "first-row", "sequence.field": "at"}, "when compaction runs"),
        (GROUPED | {"fields.v.aggregate-function": "first_value"}, "when compaction runs"),
        (GROUPED | {"fields.ratio.sequence-group": "v"}, "two sequence groups"),
        (GROUPED | {"partial-update.remove-record-on-delete": True}, "without sequence groups"),
        (PARTIAL | {"fields.v.aggregate-function": "sum"}, "sequence group"),
        (PARTIAL | {"fields.at.sequence-group": "missing"}, "missing"),
        ({"fields.v.aggregate-function": "sum"}, "deduplicate"),
        ({"fields.default-aggregate-function": "sum"}, "deduplicate"),
        ({"merge-engine": "first-row", "changelog-producer": "input"}, "none or lookup"),
        ({"changelog-producer.row-deduplicate": True}, "lookup or full-compaction"),
        ({"sequence.field": "tags"}, "cannot order"),
        ({"sequence.field": "missing"}, "missing"),
        ({"rowkind.field": "v"}, "string column"),
        ({"queue.retention-time": "1 d"}, "primary_key"),
        ({"dynamic-bucket.target-row-num": 10}, "buckets=-1"),
    ],
)
def test_options_are_refused_with_the_reason(catalog, options, reason):
    assert refused(catalog, reason, options=options)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"primary_key": "missing"}, "missing"),
        ({"primary_key": "ratio"}, "ratio"),
        ({"primary_key": "tags"}, "tags"),
        ({"partition_by": "day"}, "partition columns"),
        ({"primary_key": "day", "partition_by": "day"}, "at least one more"),
        ({"bucket_key": "day"}, "part of `primary_key`"),
        ({"buckets": -1, "bucket_key": "id"}, "Dynamic buckets"),
        ({"primary_key": None, "options": {"merge-engine": "first-row"}}, "primary_key"),
    ],
)
def test_keys_are_refused_with_the_reason(catalog, arguments, reason):
    assert refused(catalog, reason, **arguments)


@pytest.mark.parametrize("name", ["_kind", "_SEQUENCE_NUMBER", "_VALUE_KIND", "_KEY_id"])
def test_a_column_cannot_have_a_name_that_the_files_use(catalog, name):
    assert refused(catalog, name, {"id": int, name: int})


def test_a_column_in_a_sequence_group_cannot_be_required(catalog):
    assert refused(catalog, "NOT NULL", {"id": int, "v": "BIGINT NOT NULL", "at": int}, options=GROUPED)


def test_a_count_is_stored_as_a_sum(catalog):
    counting = AGGREGATION | {"fields.v.aggregate-function": "count"}
    table = accounts(catalog, counting)

    assert table.options["fields.v.aggregate-function"] == "sum"
    assert accounts(catalog, counting, exist_ok=True).location == table.location


def test_the_default_count_leaves_out_the_columns_that_order_a_sequence_group(catalog):
    options = {
        "merge-engine": "partial-update",
        "fields.at.sequence-group": "v",
        "fields.default-aggregate-function": "count",
    }
    table = catalog.create_table("t", {"id": int, "at": int, "v": int}, primary_key="id", options=options)
    table.add_column("step", int, options={"fields.step.sequence-group": "step"})

    table.write([{"id": 1, "at": 5, "v": 7, "step": 9}] * 2)

    assert table.get({"id": 1}) == {"id": 1, "at": 5, "v": 2, "step": 9}


def test_a_new_table_has_a_required_key_and_64_levels(catalog):
    table = accounts(catalog)

    assert not table.schema.field("id").nullable
    assert (table.primary_key, table.options["num-levels"]) == (("id",), "64")


def test_the_kind_column_cannot_be_part_of_the_key(catalog):
    with pytest.raises(InvalidArgumentError, match="cannot be part of the key"):
        catalog.create_table(
            "t", {"id": int, "op": str}, primary_key=["id", "op"], options={"rowkind.field": "op"}
        )
