"""Inputs that fuzzing has found. A seed would not find them again once its fuzzer changes."""

import json
import math

import pytest

from queue_tables import CorruptFileError, InvalidArgumentError
from queue_tables.core.groups.group_state import GroupState, Member
from queue_tables.core.metadata.documents import decode_document, encode_document
from queue_tables.core.metadata.state import QueueState
from queue_tables.format.declare import declare_schema
from queue_tables.format.schema import TableSchema
from queue_tables.format.type_text import type_text
from tests.queue_tables.format.samples import schema_of


@pytest.mark.parametrize("name", ["a·b", "e\u0301"])
def test_a_members_name_that_is_an_identifier_only_to_python_is_quoted(name):
    schema = declare_schema({"row": {name: int}})

    assert declare_schema({"row": type_text(schema.field(0))}) == schema


def test_a_stored_column_name_that_is_not_unicode_is_reported_as_damage():
    data = schema_of({"mine": int}).to_json().replace(b"mine", rb"\ud800")

    with pytest.raises(CorruptFileError, match="schema-0"):
        TableSchema.from_json(data, "schema-0")


@pytest.mark.parametrize(
    "options",
    [
        lambda: {10**5000: "1"},
        lambda: {"snapshot.expire.limit": 10**5000},
        lambda: {"partition.timestamp-pattern": "$day\ud800"},
    ],
)
def test_an_option_that_cannot_be_stored_as_text_is_refused(catalog, options):
    given = {"partition.expiration-time": "1 d", **options()}

    with pytest.raises(InvalidArgumentError, match="text"):
        catalog.create_table("t", {"n": int, "day": str}, partition_by="day", options=given)


@pytest.mark.parametrize(
    "change",
    [
        *({"offsets": {"0": offset}} for offset in (math.inf, 1.5, "1", True, 2**63)),
        {"pin": "everything"},
        {"generation": None},
        {"plan": {"0": []}},
        {"members": {"a": [1, "long", None]}},
        {"members": {"a": [1, 1, [{}]]}},
    ],
)
def test_a_position_with_a_value_of_the_wrong_kind_is_reported_as_damage(change):
    data = encode_document(json.loads(GroupState().encode())["body"] | change)

    with pytest.raises(CorruptFileError, match="billing/1"):
        GroupState.decode(data, "billing/1")


def test_a_member_without_a_name_gets_its_share():
    assert GroupState().regrouped({"": Member(0, 1, None)}, buckets=2).plan == {0: "", 1: ""}


def test_a_count_without_end_is_reported_as_damage():
    with pytest.raises(CorruptFileError, match="snapshot-1"):
        decode_document(encode_document({"late_rows": math.inf}), "snapshot-1", QueueState().overlaid)
