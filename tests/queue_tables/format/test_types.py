import pyarrow as pa
import pytest

from queue_tables.errors import UnsupportedFeatureError
from queue_tables.format.types import MAX_NESTING, columns_from_json


def read(node):
    (column,) = columns_from_json([{"id": 0, "name": "c", "type": node}])
    return column.type


@pytest.mark.parametrize(
    ("node", "arrow"),
    [
        ("TINYINT", pa.int8()),
        ("FLOAT", pa.float32()),
        ("VARCHAR(2147483647)", pa.string()),
        ("CHAR(5)", pa.string()),
        ("BINARY(16)", pa.binary()),
        ("VARBINARY(9)", pa.binary()),
        ("TIME(0)", pa.time32("ms")),
        ("TIMESTAMP(0)", pa.timestamp("ms")),
        ("TIMESTAMP(4)", pa.timestamp("us")),
        ("TIMESTAMP(7)", pa.timestamp("ns")),
        ("TIMESTAMP(3) WITH LOCAL TIME ZONE", pa.timestamp("ms", "UTC")),
        ("TIMESTAMP_LTZ(6)", pa.timestamp("us", "UTC")),
        ("DECIMAL(38, 10) NOT NULL", pa.decimal128(38, 10)),
        ({"type": "ARRAY NOT NULL", "element": "INT"}, pa.list_(pa.int32())),
        ({"type": "MULTISET", "element": "STRING"}, pa.map_(pa.string(), pa.int32())),
        ({"type": "MAP", "key": "STRING", "value": "DATE"}, pa.map_(pa.string(), pa.date32())),
        (
            {"type": "ROW", "fields": [{"id": 1, "name": "a", "type": "INT NOT NULL", "description": "x"}]},
            pa.struct([pa.field("a", pa.int32(), nullable=False)]),
        ),
    ],
    ids=str,
)
def test_a_paimon_type_maps_to_arrow_and_is_written_back_unchanged(node, arrow):
    assert read(node).arrow == arrow
    assert read(node).to_json() == node


def test_a_map_that_is_spelled_out_in_full_is_read():
    found = read({"type": "MAP<STRING NOT NULL, INT>", "key": "STRING NOT NULL", "value": "INT"})

    assert (found.arrow, found.nullable) == (pa.map_(pa.string(), pa.int32()), True)


@pytest.mark.parametrize("name", ["VARIANT", "BLOB", "GEOMETRY(OGC:CRS84)"])
def test_an_unknown_type_is_refused_by_name(name):
    with pytest.raises(UnsupportedFeatureError, match=name[:4]):
        read({"type": "ARRAY", "element": f"{name} NOT NULL"})


def test_nesting_is_read_up_to_the_limit_and_no_further():
    node = "INT"
    for _ in range(MAX_NESTING):
        node = {"type": "ARRAY", "element": node}

    assert read(node).to_json() == node
    with pytest.raises(UnsupportedFeatureError, match="32 levels"):
        read({"type": "ARRAY", "element": node})
