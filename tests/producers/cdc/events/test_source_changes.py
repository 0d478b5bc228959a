"""Events whose table changes its key, its columns or their types along the way."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from producers.cdc import BadChangeError, ChangeWriter, SourceError
from tests.producers.cdc.events.messages import apply, canal, debezium, enveloped, maxwell, stored

DEBEZIUM = "debezium-json"
LOCAL = {"type": "int64", "name": "io.debezium.time.MicroTimestamp"}
ZONED = {"type": "string", "name": "io.debezium.time.ZonedTimestamp"}


def keyed(key, event):
    row = event["after"] or event["before"]
    return json.dumps(enveloped(event)), json.dumps({name: row[name] for name in key.split()})


def run(catalog, *messages, format=DEBEZIUM, **arguments):
    """One run of the command. Returns what it said."""
    notices = []
    writer = ChangeWriter(catalog, "items", format, on_notice=notices.append, **arguments)
    writer.add_batch(*zip(*messages, strict=True))
    writer.commit()
    return " ".join(notices)


def naming_its_key(format, key, row):
    if format == "canal-json":
        return json.dumps(canal(None, row) | {"pkNames": key.split()}), None
    if format == "maxwell-json":
        return json.dumps(maxwell(None, row)), json.dumps({f"pk.{name}": row[name] for name in key.split()})
    return keyed(key, debezium(None, row))


@pytest.mark.parametrize("format", [DEBEZIUM, "canal-json", "maxwell-json"])
@pytest.mark.parametrize(("old", "new"), [("id", "tenant id"), ("tenant id", "id"), ("id", "tenant")])
def test_another_primary_key_is_an_error_and_no_dead_letter(catalog, format, old, new):
    row = {"id": 1, "tenant": 1}
    run(catalog, naming_its_key(format, old, row), format=format)
    changed = naming_its_key(format, new, {"id": 1, "tenant": 2})

    with pytest.raises(SourceError, match="primary key has changed"):
        run(catalog, changed, format=format, primary_key=old.split(), dead_letter="bad")

    assert (stored(catalog), catalog.tables()) == ([row], ["default.items"])


def test_messages_may_be_keyed_by_other_columns_if_the_user_names_the_key(catalog):
    catalog.create_table("items", {"id": int, "tenant": int}, primary_key="id")
    messages = [keyed("tenant", debezium(None, {"id": key, "tenant": 1})) for key in (1, 2, 3)]

    with pytest.raises(SourceError, match="--primary-key"):
        run(catalog, messages[0])
    with pytest.raises(SourceError, match="would be merged"):
        run(catalog, keyed("id tenant", debezium(None, {"id": 1, "tenant": 1})), primary_key="id")
    run(catalog, *messages[:2], primary_key="id")
    run(catalog, messages[2])

    assert len(stored(catalog)) == 3


def test_a_tables_key_may_have_more_columns_until_a_delete_lacks_them(catalog):
    row = {"id": 1, "day": 5}
    run(catalog, keyed("id", debezium(None, row, lsn=1)), primary_key=["day", "id"])

    with pytest.raises(SourceError, match="REPLICA IDENTITY FULL"):
        run(catalog, keyed("id", debezium({"id": 1, "day": 0}, None, lsn=2)))
    run(catalog, keyed("id", debezium(row, None, lsn=2)))

    assert stored(catalog) == []


def test_a_field_that_a_router_adds_to_the_message_key_is_no_key_column(catalog):
    run(catalog, (json.dumps(debezium(None, {"id": 1})), '{"id": 1, "__dbz__physicalTableIdentifier": "a"}'))

    assert catalog.table("items").primary_key == ("id",)


def test_a_renamed_key_column_keeps_its_name_in_this_run_and_later_ones(catalog):
    said = run(
        catalog,
        *(keyed("id", debezium(None, {"id": key, "n": 0})) for key in (1, 2, 3)),
        keyed("item", debezium({"item": 1, "n": 0}, {"item": 4, "n": 1})),
    )
    run(catalog, (None, '{"item": 2}'))
    run(catalog, keyed("code", debezium(None, {"code": 5, "n": 2})))
    run(catalog, keyed("code", debezium(None, {"code": 5, "n": 2, "id": "another"}, "u")))

    assert "renamed the key column 'id' to 'item'" in said
    assert [list(row.values()) for row in stored(catalog)] == [[3, 0, None], [4, 1, None], [5, 2, "another"]]


def test_a_new_key_column_elsewhere_in_the_row_is_not_taken_for_a_renamed_one(catalog):
    run(catalog, keyed("id", debezium(None, {"id": 1, "n": 0})))

    with pytest.raises(SourceError, match=r"key is \(serial\)"):
        run(catalog, keyed("serial", debezium(None, {"n": 0, "serial": 7})))


@pytest.mark.parametrize("runs", [1, 2])
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            ({"type": "int32"}, 1),
            ({"type": "string"}, "ten"),
            [{"v": 1, "v__string": None}, {"v": None, "v__string": "ten"}],
        ),
        (({"type": "string"}, "ten"), ({"type": "int32"}, 1), [{"v": "ten"}, {"v": "1"}]),
        (
            (LOCAL, 0),
            (ZONED, "1970-01-01T00:00:00Z"),
            [
                {"v": datetime(1970, 1, 1), "v__timestamp_us_tz_utc": None},
                {"v": None, "v__timestamp_us_tz_utc": datetime(1970, 1, 1, tzinfo=UTC)},
            ],
        ),
    ],
)
def test_values_of_a_type_that_their_column_cannot_hold_go_beside_it(catalog, old, new, expected, runs):
    events = [
        enveloped(debezium(None, {"id": key, "v": value}), {"id": {"type": "int32"}, "v": kind})
        for key, (kind, value) in enumerate([old, new])
    ]

    for part in [events] if runs == 1 else [events[:1], events[1:]]:
        rows = apply(catalog, DEBEZIUM, *part)

    assert rows == [{"id": key} | row for key, row in enumerate(expected)]


def test_a_large_unchanged_value_is_kept_beside_its_column_too(catalog):
    values = [1, "long", "__debezium_unavailable_value"]

    for value in values:
        rows = apply(catalog, DEBEZIUM, enveloped(debezium(None, {"id": 1, "v": value}, "u")))

    assert rows == [{"id": 1, "v": None, "v__string": "long"}]


def test_a_key_of_another_type_loads_into_the_table_that_the_error_asks_for(catalog):
    events = [enveloped(debezium(None, {"id": key})) for key in (1, "b")]
    with pytest.raises(BadChangeError, match="new table in which it is STRING"):
        apply(catalog, DEBEZIUM, *events)

    catalog.create_table("items", {"id": "STRING"}, primary_key="id")

    assert apply(catalog, DEBEZIUM, *events) == [{"id": "1"}, {"id": "b"}]


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [
        ("12.50", "12345678901234567.89", [[Decimal("12.5")], [Decimal("12345678901234567.89")]]),
        ("12.25", "12.50", [[12.25], [12.5]]),
        ("12.25", "12345678901234567.89", [[12.25, None], [None, "12345678901234567.89"]]),
        ("1", '"ten"', [[1, None], [None, "ten"]]),
    ],
)
def test_a_column_that_went_by_its_first_value_loses_no_later_one(catalog, first, later, expected):
    for key, text in enumerate([first, later]):
        rows = apply(catalog, "maxwell-json", f'{{"type": "insert", "data": {{"id": {key}, "v": {text}}}}}')

    assert [list(row.values())[1:] for row in rows] == expected


@pytest.mark.parametrize(
    ("format", "spell"), [(DEBEZIUM, debezium), ("canal-json", canal), ("maxwell-json", maxwell)]
)
def test_columns_that_come_or_go_are_told_once_with_their_remedy(catalog, format, spell):
    def said(before, after):
        return run(catalog, (json.dumps(spell(before, after)), None), format=format, primary_key="id")

    assert said(None, {"id": 1, "old": 1}) == said({"id": 9}, None) == ""
    renamed = said(None, {"id": 2, "new": 2})

    assert "now sends 'new'" in renamed
    assert "no longer sends 'old'" in renamed
    assert "snapshot" in renamed
    assert said(None, {"id": 3, "new": 3}) == ""


def test_a_field_that_canals_types_lack_is_text(catalog):
    event = canal(None, {"id": 1}) | {"data": [{"id": "1"}, {"id": "2", "more": "007"}]}

    assert apply(catalog, "canal-json", event) == [{"id": 1, "more": None}, {"id": 2, "more": "007"}]


@pytest.mark.parametrize("format", [DEBEZIUM, "maxwell-json"])
def test_among_several_tables_a_lone_tombstone_deletes_in_the_table_that_it_names(catalog, format):
    def tombstone(table, key):
        if format != DEBEZIUM:
            return None, json.dumps({"database": "shop", "table": table, "pk.id": key})
        schema = {"fields": [{"type": "int32", "field": "id"}], "name": f"pg.public.{table}.Key"}
        return None, json.dumps({"schema": schema, "payload": {"id": key}})

    inserts = [naming_its_key(format, "id", {"id": key}) for key in (1, 2, 3)]
    tombstones = tombstone("items", 1), tombstone("users", 2), (None, '{"id": 3}')

    run(catalog, *inserts, *tombstones, format=format, source_table="items")

    assert stored(catalog) == [{"id": 2}, {"id": 3}]


def test_a_delete_without_a_before_image_goes_by_its_message_key(catalog):
    inserts = [keyed("id", debezium(None, {"id": key})) for key in (1, 2)]

    run(catalog, *inserts, (json.dumps(debezium(None, None, "d")), '{"id": 1}'))

    assert stored(catalog) == [{"id": 2}]


@pytest.mark.parametrize(
    ("microseconds", "text"),
    [
        (37091106789000, "PT10303H5M6.789S"),
        (-3_600_500_000, "PT-1H-0.5S"),
        (600_000_000, "PT10M"),
        (0, "PT0S"),
    ],
)
def test_an_interval_that_comes_as_microseconds_is_text_with_a_notice(catalog, microseconds, text):
    fields = {"id": {"type": "int32"}, "v": {"type": "int64", "name": "io.debezium.time.MicroDuration"}}
    event = enveloped(debezium(None, {"id": 1, "v": microseconds}), fields)

    said = run(catalog, (json.dumps(event), '{"id": 1}'))

    assert stored(catalog) == [{"id": 1, "v": text}]
    assert "interval.handling.mode=string" in said
