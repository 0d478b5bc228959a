import json
import random
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from producers.cdc import BadChangeError, ChangeWriter
from queue_tables import FencedError, InvalidArgumentError
from tests.producers.cdc.events.messages import DIALECTS, apply, canal, debezium, enveloped, maxwell, stored
from tests.producers.cdc.sources import by_key

in_each_dialect = pytest.mark.parametrize(("format", "spell"), DIALECTS.values(), ids=DIALECTS)
UNAVAILABLE = "__debezium_unavailable_value"


def named(name, kind, **parameters):
    return {"type": kind, "name": name, "parameters": parameters}


@in_each_dialect
def test_a_table_equals_its_source_after_random_inserts_updates_changed_keys_and_deletes(
    catalog, format, spell
):
    chance, source = random.Random(3), {}
    writer = ChangeWriter(catalog, "items", format, primary_key="id")
    for version in range(600):
        key, other, roll = chance.randrange(40), chance.randrange(40), chance.random()
        before = source.pop(key, None)
        key = other if before and roll < 0.3 and other not in source else key
        after = (
            None
            if before and roll > 0.7
            else {"id": key, "version": version, "note": chance.choice(["é", "", None])}
        )
        source |= {key: after} if after else {}
        writer.add(json.dumps(spell(before, after)))
        if version % 100 == 99:
            writer.commit()
            assert stored(catalog) == by_key(source.values())


@in_each_dialect
def test_new_columns_are_added_and_integers_widen_to_doubles(catalog, format, spell):
    apply(catalog, format, spell(None, {"id": 1, "size": 2}))

    rows = apply(
        catalog, format, spell(None, {"id": 2, "size": 3}), spell(None, {"id": 3, "size": 0.5, "note": "x"})
    )

    assert [list(row.values()) for row in rows] == [[1, 2.0, None], [2, 3.0, None], [3, 0.5, "x"]]
    assert catalog.table("items").schema.field("size").type == pa.float64()


@in_each_dialect
@pytest.mark.parametrize("commits", [1, 2])
@pytest.mark.parametrize("sizes", [(2**53 + 1, 0.5), (0.5, -(2**53) - 1)])
def test_doubles_and_the_integers_that_they_would_round_are_both_stored(
    catalog, format, spell, sizes, commits
):
    events = [spell(None, {"id": key, "size": size}) for key, size in enumerate(sizes)]

    for part in [events] if commits == 1 else [events[:1], events[1:]]:
        rows = apply(catalog, format, *part)

    values = [one for row in rows for name, one in row.items() if name != "id" and one is not None]
    assert [Decimal(one) for one in values] == [Decimal(size) for size in sizes]


def test_declared_types_widen_and_a_key_has_room_from_the_start(catalog):
    narrow, wide = (
        {"id": "int", "n": "tinyint", "price": "decimal(4,1)"},
        {"id": "bigint", "n": "int", "price": "decimal(9,3)"},
    )
    apply(catalog, "canal-json", canal(None, {"id": 1, "n": 1, "price": "1.5"}, narrow))

    rows = apply(catalog, "canal-json", canal(None, {"id": 2**40, "n": 2**20, "price": "1000.125"}, wide))

    assert rows == [
        {"id": 1, "n": 1, "price": Decimal("1.5")},
        {"id": 2**40, "n": 2**20, "price": Decimal("1000.125")},
    ]


def test_debeziums_snapshots_partial_before_images_and_other_messages(catalog):
    rows = apply(
        catalog,
        "debezium-json",
        {"source": {}, "databaseName": "shop", "ddl": "CREATE TABLE items (...)", "tableChanges": []},
        *(debezium(None, {"id": key, "note": "read"}, "r") for key in (1, 2, 3)),
        {"status": "BEGIN", "id": "7", "event_count": None},
        debezium(None, {"id": 1, "note": "no before"}, "u"),
        debezium({"id": 2, "note": None}, {"id": 4, "note": "moved"}),
        debezium({"id": 3}, None),
        "null",
        {"schema": None, "payload": None},
        {"ts_ms": 5},
    )

    assert rows == [{"id": 1, "note": "no before"}, {"id": 4, "note": "moved"}]


def test_debeziums_encodings_are_read_by_the_schema_envelope(catalog):
    decimal, time = "org.apache.kafka.connect.data.Decimal", "io.debezium.time"
    cases = [
        (
            named(decimal, "bytes", scale="2", **{"connect.decimal.precision": "6"}),
            "z8c=",
            Decimal("-123.45"),
        ),
        (named(decimal, "bytes", scale="2"), 123.45, Decimal("123.45")),
        (named(decimal, "bytes", scale="1", **{"connect.decimal.precision": "50"}), "AIA=", "12.8"),
        (named("io.debezium.data.VariableScaleDecimal", "struct"), {"scale": 3, "value": "MDk="}, "12.345"),
        (named(f"{time}.Date", "int32"), -1, date(1969, 12, 31)),
        (named(f"{time}.Time", "int32"), 3_600_500, "01:00:00.5"),
        (named(f"{time}.MicroTime", "int64"), -90_000_000_001, "-25:00:00.000001"),
        (named(f"{time}.Timestamp", "int64"), 1529476623000, datetime(2018, 6, 20, 6, 37, 3)),
        (
            named(f"{time}.MicroTimestamp", "int64"),
            1529507596945104,
            datetime(2018, 6, 20, 15, 13, 16, 945104),
        ),
        (named(f"{time}.MicroTimestamp", "int64"), 9223372036825200000, datetime.max),
        (named(f"{time}.NanoTimestamp", "int64"), 1_000_000_100, "1970-01-01T00:00:01.000000100"),
        (
            named(f"{time}.ZonedTimestamp", "string"),
            "2024-06-01T12:00:00+02:00",
            datetime(2024, 6, 1, 10, tzinfo=UTC),
        ),
        (named("org.apache.kafka.connect.data.Timestamp", "int64"), 1000, datetime(1970, 1, 1, 0, 0, 1)),
        ({"type": "bytes"}, "AP8=", b"\0\xff"),
        ({"type": "double"}, "-Infinity", float("-inf")),
        ({"type": "array", "items": named(f"{time}.Date", "int32")}, [1, None], [date(1970, 1, 2), None]),
        ({"type": "map", "keys": {"type": "string"}, "values": {"type": "int32"}}, {"a": 1}, {"a": 1}),
        ({"type": "struct", "fields": [{"type": "bytes", "field": "wkb"}]}, {"wkb": "AQ=="}, {"wkb": b"\1"}),
    ]
    fields = {"id": {"type": "int32"}} | {f"c{index}": case[0] for index, case in enumerate(cases)}
    row = {"id": 1} | {f"c{index}": case[1] for index, case in enumerate(cases)}
    event = enveloped(debezium(None, row), fields)

    apply(catalog, "debezium-json", event, dict(reversed(event.items())))

    expected = {"id": 1} | {f"c{index}": case[2] for index, case in enumerate(cases)}
    assert catalog.table("items").get({"id": 1}) == expected


@pytest.mark.parametrize("price", ["MDk=", "123.45", 123.45], ids=["precise", "string", "double"])
def test_without_the_envelope_the_tables_own_types_say_how_to_read(catalog, price):
    columns = {"id": int, "price": "DECIMAL(6, 2)", "day": date, "ms": "TIMESTAMP(3)", "us": "TIMESTAMP(6)"}
    catalog.create_table("items", columns | {"at": datetime, "raw": bytes}, primary_key="id")
    row = {"id": 1, "price": price, "day": 19782, "ms": 1529476623000, "us": 1529476623000001}

    (found,) = apply(
        catalog, "debezium-json", debezium(None, row | {"at": "2024-06-01T12:00:00Z", "raw": "AP8="})
    )

    assert list(found.values()) == [
        *(1, Decimal("123.45"), date(2024, 2, 29), datetime(2018, 6, 20, 6, 37, 3)),
        *(datetime(2018, 6, 20, 6, 37, 3, 1), datetime(2024, 6, 1, 12, tzinfo=UTC), b"\0\xff"),
    ]


@pytest.mark.parametrize(
    ("kind", "value", "said"),
    [
        (int, "7", "cannot hold '7'"),
        ("DECIMAL(6, 2)", 1.005, "cannot hold 1.005"),
        ("TIMESTAMP(6)", 1529476623000, "looks like milliseconds"),
        (datetime, "2024-06-01 12:00:00", "names no zone"),
        (datetime, "2024-06-01T12:00:00.0000001Z", "microseconds at most"),
        (date, 1.5, "cannot hold 1.5"),
        (bool, 2, "cannot hold 2"),
        ("STRING NOT NULL", None, "is required"),
    ],
)
def test_a_value_that_its_column_would_change_is_refused_with_its_place(catalog, kind, value, said):
    catalog.create_table("items", {"id": int, "x": kind}, primary_key="id")

    with pytest.raises(BadChangeError, match=f"At event 2: .*'x'.*{said}"):
        apply(catalog, "debezium-json", debezium({"id": 1}, None), debezium(None, {"id": 2, "x": value}))

    assert stored(catalog) == []


def test_bare_json_keeps_every_digit_and_leaves_text_alone(catalog):
    data = '{"id":1,"big":18446744073709551615,"long":12345678901234567890.12,"zip":"007",'
    data += '"doc":{"a":[1.10000000000000000001]}}'

    (row,) = apply(
        catalog,
        "maxwell-json",
        f'{{"type":"bootstrap-insert","data":{data}}}',
        {"type": "bootstrap-complete"},
    )

    assert list(row.values()) == [
        1,
        2**64 - 1,
        Decimal("12345678901234567890.12"),
        "007",
        '{"a":[1.10000000000000000001]}',
    ]


def test_canals_text_is_read_by_its_mysql_types_and_its_key_is_known(catalog):
    cases = [
        ("bigint(20) unsigned", str(2**64 - 1), 2**64 - 1),
        ("DECIMAL(10, 2)", "5.10", Decimal("5.1")),
        ("datetime(3)", "2024-06-01 12:00:00.250", datetime(2024, 6, 1, 12, 0, 0, 250000)),
        ("timestamp", "0000-00-00 00:00:00", None),
        ("date", "2024-02-29", date(2024, 2, 29)),
        ("enum('it''s','b')", "1", "it's"),
        ("set('a','b','c')", "5", "a,c"),
        ("blob", "\0ÿ", b"\0\xff"),
        ("varchar(3)", "007", "007"),
    ]
    types = {"id": "int(11)"} | {f"c{index}": case[0] for index, case in enumerate(cases)}
    event = canal(None, {"id": 1} | {f"c{index}": case[1] for index, case in enumerate(cases)}, types)
    event["data"].append(event["data"][0] | {"id": "2"})
    ddl = {"data": None, "isDdl": True, "type": "ALTER", "sql": "ALTER TABLE items ..."}

    rows = apply(catalog, "canal-json", ddl, event, primary_key=())

    assert [list(row.values()) for row in rows] == [[key, *(case[2] for case in cases)] for key in (1, 2)]


@pytest.mark.parametrize(
    ("format", "spell", "truncation"),
    [
        ("debezium-json", debezium, debezium(None, None, "t")),
        ("canal-json", canal, {"type": "TRUNCATE", "isDdl": True, "database": "shop", "table": "items"}),
    ],
)
def test_a_truncation_removes_what_came_before_it(catalog, format, spell, truncation):
    apply(catalog, format, spell(None, {"id": 1}), spell(None, {"id": 2}))

    assert apply(catalog, format, spell(None, {"id": 3}), truncation, spell(None, {"id": 2})) == [{"id": 2}]


def test_debeziums_placeholder_for_an_unchanged_value_is_never_stored(catalog):
    def row(key, version, note=UNAVAILABLE):
        return {"id": key, "version": version, "note": note}

    notices = []
    apply(catalog, "debezium-json", debezium(None, row(1, 0, "one")), debezium(None, row(2, 0, "two")))

    rows = apply(
        catalog,
        "debezium-json",
        debezium(None, row(1, 1), "u"),
        debezium({"id": 2, "version": 0, "note": ""}, None, lsn=7),
        debezium(None, row(3, 1), lsn=7),
        debezium(None, row(3, 2), "u"),
        debezium(row(4, 0, "four"), row(4, 1)),
        debezium(None, row(5, 1), "u"),
        on_notice=notices.append,
    )

    assert rows == [row(1, 1, "one"), row(3, 2, "two"), row(4, 1, "four"), row(5, 1, None)]
    assert "note of key (5,)" in notices[0]


def test_message_keys_name_the_key_and_a_lone_tombstone_deletes(catalog):
    writer = ChangeWriter(catalog, "items", "debezium-json")
    for key in (1, 2, 3):
        writer.add(json.dumps(debezium(None, {"id": key})).encode(), b'{"id": %d}' % key)
    writer.add(json.dumps(debezium({"id": 1}, None)).encode(), b'{"id": 1}')
    writer.add(None, b'{"id": 1}')
    writer.add(
        None, json.dumps({"schema": {"fields": [{"type": "int32", "field": "id"}]}, "payload": {"id": 2}})
    )
    writer.commit()

    assert (stored(catalog), writer.applied.changes) == ([{"id": 3}], 5)


def test_events_of_several_tables_are_merged_only_on_request(catalog):
    events = [
        debezium(None, {"id": key}, table=name) for key, name in enumerate(["items_a", "users", "items_b"])
    ]

    with pytest.raises(InvalidArgumentError, match=r"shop\.public\.users.*--source-table"):
        apply(catalog, "debezium-json", *events)

    assert apply(catalog, "debezium-json", *events, source_table="items_*") == [{"id": 0}, {"id": 2}]


@pytest.mark.parametrize(
    ("event", "said"),
    [
        ('{"op": "c", ', "is not JSON"),
        ("[" * 100_000, "not laid out as debezium-json"),
        (maxwell(None, {"id": 1}), "looks like maxwell-json"),
        (canal(None, {"id": 1}), "looks like canal-json"),
        (debezium(None, None, "d"), "'before' is None"),
        (debezium(None, {"id": 1}, "x"), "'op' is 'x'"),
        (debezium(None, {"name": "x"}), "no value for the key column 'id'"),
        (debezium({"id": 1}, {"id": 1}) | {"before": 5}, "'before' is 5"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_event_is_explained_or_goes_to_the_dead_letter_table(catalog, event, said):
    events = debezium(None, {"id": 1}), event, debezium(None, {"id": 2})
    with pytest.raises(BadChangeError, match=f"At event 2: .*{said}"):
        apply(catalog, "debezium-json", *events)
    assert catalog.tables() == []

    assert [row["id"] for row in apply(catalog, "debezium-json", *events, dead_letter="bad")] == [1, 2]

    (letter,) = catalog.table("bad").read().to_pylist()
    assert (letter["_line"], letter["_text"]) == (2, event if isinstance(event, str) else json.dumps(event))
    assert said in letter["_error"]


def test_the_position_is_stored_with_the_rows_and_an_earlier_writer_is_fenced(any_catalog):
    first = ChangeWriter(any_catalog, "items", "maxwell-json", primary_key="id")
    first.add(json.dumps(maxwell(None, {"id": 1})))
    first.commit({"offset": 1})

    second = ChangeWriter(any_catalog, "items", "maxwell-json")
    first.add(json.dumps(maxwell(None, {"id": 2})))

    with pytest.raises(FencedError):
        first.commit({"offset": 2})
    assert (second.position, stored(any_catalog)) == ({"offset": 1}, [{"id": 1}])


def test_a_missing_or_different_key_and_a_table_without_one_are_refused(catalog):
    event = maxwell(None, {"id": 1, "n": 1})
    with pytest.raises(InvalidArgumentError, match="--primary-key"):
        apply(catalog, "maxwell-json", event, primary_key=())
    apply(catalog, "maxwell-json", event | {"primary_key_columns": ["id"]}, primary_key=())
    with pytest.raises(InvalidArgumentError, match=r"is \(id\), not \(n\)"):
        apply(catalog, "maxwell-json", event, primary_key="n")
    catalog.create_table("log", {"id": int})
    with pytest.raises(InvalidArgumentError, match="takes a primary key"):
        ChangeWriter(catalog, "log", "maxwell-json")


@pytest.mark.parametrize(("in_source", "in_table"), [("ID", "id"), ("_offset", "source__offset")])
def test_a_changed_key_is_seen_where_the_table_spells_its_column_otherwise(catalog, in_source, in_table):
    catalog.create_table("items", {in_table: int}, primary_key=in_table)
    events = debezium(None, {in_source: 1}), debezium({in_source: 1}, {in_source: 2})
    writer = ChangeWriter(catalog, "items", "debezium-json")

    for event in events:
        writer.add(json.dumps(event))
    writer.commit()

    assert writer.table.read().to_pylist() == [{in_table: 2}]


def test_a_writer_does_not_wait_for_ever_for_the_insert_after_a_delete(catalog, monkeypatch):
    monkeypatch.setattr("producers.cdc._events.buffer.MAX_PENDING_BYTES", 100)
    writer = ChangeWriter(catalog, "items", "debezium-json", primary_key="id", dead_letter="bad")

    writer.add(json.dumps(debezium({"id": 1}, None)))
    assert not writer.is_full
    writer.add("not an event " * 10)
    assert writer.is_full


def test_a_repeated_schema_does_not_count_as_held_memory(catalog, monkeypatch):
    texts = [json.dumps(enveloped(debezium(None, {"id": n}))) for n in range(3)]
    monkeypatch.setattr("producers.cdc._events.buffer.MAX_PENDING_BYTES", sum(map(len, texts)))
    writer = ChangeWriter(catalog, "items", "debezium-json", primary_key="id")

    for text in texts:
        writer.add(text)

    assert not writer.is_full
