import json
import pickle

import pyarrow as pa
import pytest

from queue_tables.errors import CorruptFileError, UnsupportedFeatureError
from queue_tables.format.declare import declare_schema
from queue_tables.format.schema import TableSchema
from tests.queue_tables.format.samples import VALUES, schema_of

DOCUMENT = {
    "version": 3,
    "id": 0,
    "fields": [{"id": 0, "name": "k", "type": "INT NOT NULL"}, {"id": 1, "name": "v", "type": "STRING"}],
    "highestFieldId": 1,
    "partitionKeys": ["v"],
    "primaryKeys": [],
    "options": {"a": "b"},
    "timeMillis": 1,
}


def read(**changes):
    return TableSchema.from_json(json.dumps(DOCUMENT | changes).encode(), "schema/schema-0")


def test_a_new_schema_is_written_with_every_key_that_paimon_needs():
    schema = schema_of({"k": "INT NOT NULL", "v": str}, ["v"], {"a": "b"})

    assert json.loads(schema.to_json()) == DOCUMENT


def test_every_declarable_type_survives_the_schema_file_and_pickling():
    spec = {f"c{index}": arrow for index, arrow in enumerate(VALUES)}
    spec["né"] = "MAP<STRING, ARRAY<ROW<a INT NOT NULL>> NOT NULL>"
    schema = schema_of(spec)

    again = TableSchema.from_json(schema.to_json(), "schema")

    assert again == schema == pickle.loads(pickle.dumps(schema))
    assert again.arrow.equals(declare_schema(spec), check_metadata=True)


def test_row_members_draw_ids_from_the_counter_of_the_table():
    schema = schema_of({"a": {"x": int, "y": int}, "b": "ARRAY<ROW<z INT>>"})

    assert (schema.field_ids, schema.highest_field_id) == ({"a": 0, "b": 3}, 4)
    assert schema.arrow.field("b").type == pa.list_(pa.struct({"z": pa.int32()}))


@pytest.mark.parametrize(
    ("version", "defaults"),
    [(None, {"bucket": "1", "file.format": "orc"}), (2, {"file.format": "orc"}), (3, {})],
)
def test_an_old_file_gets_the_defaults_of_its_version(version, defaults):
    assert read(version=version, options={}, unknown=1).options == defaults
    assert read(version=version, options={"file.format": "parquet"}).options["file.format"] == "parquet"


def test_a_newer_format_version_is_refused():
    with pytest.raises(UnsupportedFeatureError, match="version 4"):
        read(version=4)


@pytest.mark.parametrize("data", [b"", b"\xff\xfe\xfd", b"[]", b"{}", b"[" * 100_000], ids=len)
def test_garbage_is_reported_with_its_path(data):
    with pytest.raises(CorruptFileError, match="schema-7"):
        TableSchema.from_json(data, "schema/schema-7")


@pytest.mark.parametrize(
    "changes",
    [
        {"id": "0"},
        {"highestFieldId": None},
        {"options": {"bucket": 2}},
        {"partitionKeys": [["k"]]},
        {"fields": [1]},
        {"fields": DOCUMENT["fields"] * 2},
        {"fields": [{"id": 0, "name": "v", "type": {"type": "ARRAY"}}]},
        {"fields": [{"id": 0, "name": "v", "type": "DECIMAL(99, 0)"}]},
    ],
)
def test_a_member_of_the_wrong_shape_is_reported_as_damage(changes):
    with pytest.raises(CorruptFileError):
        read(**changes)
