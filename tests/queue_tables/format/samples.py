"""Seeded columns that are dense in awkward values, and schemas to put them in."""

import json
import math
from decimal import Decimal

import pyarrow as pa

from queue_tables.format.declare import declare_schema
from queue_tables.format.schema import TableSchema

TOP = "\U0010ffff"
_WIDE = [0, 1, -1, 127, 128, -128, -129, 2**63, -(2**63), 2**64, 10**38 - 1, 1 - 10**38]
_TEXTS = ["", "a", "b", "1", "abcdefg", "abcdefgh", "é" * 17, TOP * 17, "a" * 15 + "\ud7ffz"]
_TEXTS += ["a" * 16, "a" * 17, "a" * 16 + "z", "a" * 15 + "b", "a" * 15 + TOP * 2, "x" * 100]
_FLOATS = [0.0, -0.0, 0.1, 1.0, 1.5, -2.0, 2.0**24, math.nan, math.inf, -math.inf]
_COUNTS = [0, 1, -1, 999, 1000, 1001, -1001, 86_400_000, 2**50]
VALUES = {
    pa.bool_(): [True, False],
    pa.int8(): [0, 1, -1, 127, -128],
    pa.int16(): [0, 1, -1, 32767],
    pa.int32(): [0, 1, 2, 3, -1, 2**24 + 1, 2**31 - 1, -(2**31)],
    pa.int64(): [0, 1, 2, 3, -1, 2**53 + 1, 2**63 - 1, -(2**63)],
    pa.float32(): _FLOATS,
    pa.float64(): _FLOATS,
    pa.string(): _TEXTS,
    pa.binary(): [b"", b"\0", b"a", b"\xff" * 7, b"\xff" * 8, b"\x80" * 23],
    pa.date32(): [0, 1, -1, 19782, 3_000_000],
    pa.time32("ms"): [0, 1, 1000, 86_399_999],
    pa.timestamp("ms"): _COUNTS,
    pa.timestamp("us"): _COUNTS,
    pa.timestamp("us", "UTC"): [*_COUNTS, 2**62],
    pa.timestamp("ns"): _COUNTS,
    pa.decimal128(10, 2): [Decimal(text) for text in ("0", "0.1", "1", "1.5", "-2", "99999999.99")],
    pa.decimal128(38, 1): [Decimal(f"{unscaled}E-1") for unscaled in _WIDE],
}


def random_column(rng, arrow, rows, distinct=None):
    choices = [*VALUES[arrow], None]
    if distinct is not None:
        choices = rng.choices(choices, k=distinct)
    return pa.array(rng.choices(choices, k=rows), arrow)


def schema_of(spec, partition_keys=(), options=None):
    return TableSchema.first(
        declare_schema(spec), partition_keys=partition_keys, primary_keys=(), options=options or {}, time_ms=1
    )


def evolved(schema, change):
    """The next version of a schema, after `change` has edited the list of fields in its JSON."""
    document = json.loads(schema.to_json())
    change(document["fields"])
    return TableSchema.from_json(json.dumps(document | {"id": schema.id + 1}).encode(), "schema")
