"""Types as users write them: one that is accepted can be stored, read back and written out again."""

from queue_tables.format.declare import declare_schema
from queue_tables.format.schema import TableSchema
from queue_tables.format.type_text import type_text
from tests.fuzz.inputs import damaged_text, outcome
from tests.queue_tables.format.samples import schema_of

_ATOMS = [
    *("int", "float", "str", "bool", "bytes", "datetime", "date", "int8", "float32", "INT", "BIGINT"),
    *("DOUBLE PRECISION", "STRING", "VARCHAR(20)", "BINARY(4)", "DECIMAL", "DECIMAL(38, 18)", "NUMERIC(5)"),
    *("TIME(3)", "TIMESTAMP(9)", "TIMESTAMP_LTZ(0)", "TIMESTAMP(6) WITH LOCAL TIME ZONE"),
]
_NAMES = ["a", "A", "b", "_1", "é", "NOT", "null", "ROW", "`a b`", "`a``b`", "`<,>`", "`a·b`", "`e\u0301`"]


def valid_type(random, depth=0):
    match random.randrange(6) if depth < 4 else None:
        case 0:
            text = f"ARRAY<{valid_type(random, depth + 1)}>"
        case 1:
            text = f"MAP<{valid_type(random, depth + 1)}, {valid_type(random, depth + 1)}>"
        case 2:
            names = random.sample(_NAMES, random.randint(1, 3))
            text = f"ROW<{', '.join(f'{name} {valid_type(random, depth + 1)}' for name in names)}>"
        case _:
            text = random.choice(_ATOMS)
    return text + random.choice(["", "", " NOT NULL", " NULL"])


def try_one(random):
    text = valid_type(random)
    if random.random() < 0.05:
        levels = random.choice([28, 31, 32, 33, 5000])
        text = random.choice(["ARRAY<", "ROW<a ", "MAP<INT, "]) * levels + text + ">" * levels
    schema = outcome(declare_schema, {"column": damaged_text(random, text)})
    if schema is not None:
        assert declare_schema({"column": type_text(schema.field(0))}) == schema
        assert TableSchema.from_json(schema_of(schema).to_json(), "schema").arrow == schema
