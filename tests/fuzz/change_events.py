"""Change events in each format and layout, up to their commit, and PostgreSQL's replication messages."""

import io
import json
import tempfile
from contextlib import suppress

from producers.cdc import BadChangeError, ChangeWriter, apply_files
from producers.cdc._model.row_schemas import BadValueError, ColumnTypes
from queue_tables import Catalog, QueueTablesError
from tests.fuzz.inputs import damaged_bytes, damaged_json, damaged_text, odd_value, outcome
from tests.producers.cdc.events.messages import canal, debezium, enveloped, maxwell
from tests.producers.cdc.postgres.replication import MESSAGES, entries_of

_TIME, _DECIMAL = "io.debezium.time", "org.apache.kafka.connect.data.Decimal"
_CONNECT_VALUES = [
    ({"type": "int8"}, 7),
    ({"type": "float"}, 0.5),
    ({"type": "boolean"}, True),
    ({"type": "string"}, "__debezium_unavailable_value"),
    ({"type": "bytes"}, "AP8="),
    ({"type": "bytes", "name": _DECIMAL, "parameters": {"scale": "2"}}, "z8c="),
    (
        {"type": "bytes", "name": _DECIMAL, "parameters": {"scale": "1", "connect.decimal.precision": "50"}},
        1.5,
    ),
    ({"type": "struct", "name": "io.debezium.data.VariableScaleDecimal"}, {"scale": 3, "value": "MDk="}),
    *(({"type": "int64", "name": f"{_TIME}.{name}"}, 19782) for name in ("Date", "Time", "NanoTime")),
    *(({"type": "int64", "name": f"{_TIME}.{unit}Timestamp"}, 10**14) for unit in ("", "Micro", "Nano")),
    ({"type": "string", "name": f"{_TIME}.ZonedTimestamp"}, "2024-06-01T12:00:00+02:00"),
    ({"type": "array", "items": {"type": "int32"}}, [1, None]),
    ({"type": "map", "keys": {"type": "string"}, "values": {"type": "int32"}}, {"a": 1}),
    ({"type": "struct", "fields": [{"type": "bytes", "field": "wkb"}]}, {"wkb": "AQ=="}),
]
_MYSQL_VALUES = [
    *(("bigint(20) unsigned", "7"), ("decimal(10,2)", "5.10"), ("decimal(65,2)", "5.10"), ("float", "0.5")),
    *(("datetime(3)", "2024-06-01 12:00:00.250"), ("date", "2024-02-29"), ("bit(8)", "5"), ("blob", "\0ÿ")),
    *(("enum('a','b')", "1"), ("set('a','b')", "3"), ("varchar(3)", "007")),
]
_BARE_VALUES = [  # with the type that a table may declare
    *(("INT", 7), ("DOUBLE", 0.5), ("BOOLEAN", 1), ("STRING", {"a": [1.5]}), ("BYTES", "AP8=")),
    *(("DECIMAL(6, 2)", "MDk="), ("DECIMAL(6, 2)", "1.25"), ("DECIMAL(38, 0)", 2**70), ("DATE", 19782)),
    *(("TIMESTAMP(3)", 10**12), ("TIMESTAMP(6)", "2024-06-01 12:00:00"), ("ARRAY<INT>", [1])),
]
_ODD_NUMBERS = [
    "1e999999999",
    "1e-999999999",
    "1E9999999999999999999",
    "0e99999",
    "9" * 5000,
    "0." + "1" * 5000,
]


def _dialect(random):
    """A format, how to spell a change in it, a value for the column `x`, and a type that would hold it."""
    field, connect_value = random.choice(_CONNECT_VALUES)
    fields = {"id": {"type": "int32"}, "x": field}
    sql_type, text = random.choice(_MYSQL_VALUES)
    declared, bare = random.choice(_BARE_VALUES)
    return random.choice(
        [
            ("debezium-json", lambda *images: enveloped(debezium(*images), fields), connect_value, None),
            ("canal-json", lambda *images: canal(*images, {"id": "int", "x": sql_type}), text, None),
            ("debezium-json", debezium, bare, declared),
            ("maxwell-json", maxwell, bare, declared),
        ]
    )


def _events(random, spell, value):
    def row(key):
        return {"id": key, "x": value}

    odd = random.choice([odd_value(random), "@", damaged_json(random, value), damaged_json(random, value)])
    events = [spell(None, row(1)), spell(row(1), row(2)), spell(row(2), None), spell(None, row(3))]
    at = random.randrange(len(events))
    events[at] = random.choice([damaged_json(random, events[at]), spell(None, {"id": 4, "x": odd})])
    return events[: random.randint(at + 1, len(events))]


def _file(random, events):
    keys = [{"id": 1}, {"pk.id": 1}, {"schema": {"fields": [{"type": "int8", "field": "id"}]}, "payload": {}}]
    key, lines = json.dumps(damaged_json(random, random.choice(keys))), list(map(json.dumps, events))
    text = random.choice(
        [
            *["\n".join(lines)] * 3,
            "".join(f"{key}\t{line}\r\n" for line in [*lines, "null"]),
            json.dumps(events, indent=random.choice([None, 1])),
        ]
    )
    number = random.choice(_ODD_NUMBERS)
    text = text.replace('"@"', random.choice([number, f'"{number}"']))
    data = (damaged_text(random, text) if random.random() < 0.2 else text).encode(errors="surrogatepass")
    return damaged_bytes(random, data) if random.random() < 0.1 else data


def _apply_a_file(random):
    format_name, spell, value, declared = _dialect(random)
    data = _file(random, _events(random, spell, value))
    dead_letter = random.choice([None, None, None, "bad"])
    with tempfile.TemporaryDirectory() as folder:
        catalog, key = Catalog(folder), random.choice(["id", "id", ()])
        if declared and random.random() < 0.5:
            catalog.create_table("items", {"id": int, "x": declared}, primary_key="id")
        writer = ChangeWriter(
            catalog, "items", format_name, primary_key=key, dead_letter=dead_letter, on_notice=lambda _: None
        )
        try:
            apply_files(writer, io.BytesIO(data))
        except BadChangeError as error:
            mixes_decimals = spell is debezium and "is decimal" in error.problem
            if dead_letter and not mixes_decimals and "cannot be found" not in error.problem:
                raise
        except QueueTablesError:
            pass
        if writer.table is not None:
            writer.table.read().validate(full=True)


def _read_replication(random):
    messages, at = list(MESSAGES), random.randrange(len(MESSAGES))
    messages[at] = damaged_bytes(random, messages[at])
    for entry in outcome(entries_of, messages) or ():
        for change in entry.changes:
            with suppress(BadValueError):
                change.row_schema.arrays([change.row], ColumnTypes(None))


def try_one(random):
    (_read_replication if random.random() < 0.3 else _apply_a_file)(random)
