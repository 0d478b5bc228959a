"""Events that could be taken in more than one way, and tables that would not take them all."""

import json
from decimal import Decimal

import pytest

from producers.cdc import BadChangeError, ChangeWriter
from queue_tables import InvalidArgumentError
from tests.producers.cdc.events.messages import apply, canal, debezium, maxwell, stored

DEBEZIUM = "debezium-json"


@pytest.fixture
def items(catalog):
    return catalog.create_table("items", {"id": int, "price": "DECIMAL(12, 2)"}, primary_key="id")


def priced(*prices):
    return [debezium(None, {"id": key, "price": price}) for key, price in enumerate(prices)]


def prices(rows):
    return [str(row["price"]) for row in rows]


@pytest.mark.parametrize("kind", ["DECIMAL(12, 2)", "DECIMAL(12, 0)"])
def test_text_that_is_both_a_number_and_base64_is_refused_with_the_flag_that_settles_it(catalog, kind):
    catalog.create_table("items", {"id": int, "price": kind}, primary_key="id")

    with pytest.raises(BadChangeError, match=r"'1000'.*base64 for -26672.*--decimal-encoding"):
        apply(catalog, DEBEZIUM, *priced("1000"))


@pytest.mark.parametrize(
    ("encoding", "other", "meant"), [("plain", "1.5", "1000"), ("base64", "MDk=", "-26672.12")]
)
def test_the_caller_or_the_columns_other_values_settle_it(catalog, items, encoding, other, meant):
    assert apply(catalog, DEBEZIUM, *priced("1000"), decimal_encoding=encoding)[0]["price"] == Decimal(meant)
    assert apply(catalog, DEBEZIUM, *priced("1000", other))[0]["price"] == Decimal(meant)

    writer = ChangeWriter(catalog, "items", DEBEZIUM)
    for event in priced(other, "1000"):
        writer.add(json.dumps(event))
        writer.commit()
    assert stored(catalog)[1]["price"] == Decimal(meant)


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (["oops", "1.5", "2"], ["1.50", "2.00"]),
        (["", "n/a", "MDk=", "1.5", "AQ=="], ["123.45", "1.50", "0.01"]),
    ],
)
def test_text_that_is_no_decimal_of_its_column_is_a_dead_letter(catalog, items, given, kept):
    assert prices(apply(catalog, DEBEZIUM, *priced(*given), dead_letter="bad")) == kept
    assert len(catalog.table("bad").read()) == len(given) - len(kept)


def test_an_unchanged_value_is_kept_though_the_table_spells_its_column_otherwise(catalog):
    catalog.create_table("items", {"id": int, "n": int, "note": str}, primary_key="id")
    apply(catalog, DEBEZIUM, debezium(None, {"id": 1, "n": 0, "Note": "long"}))

    update = debezium(None, {"id": 1, "n": 1, "Note": "__debezium_unavailable_value"}, "u")

    assert apply(catalog, DEBEZIUM, update) == [{"id": 1, "n": 1, "note": "long"}]


def test_a_fraction_that_would_round_the_integers_of_a_declared_column_is_a_dead_letter(catalog):
    catalog.create_table("items", {"id": int, "x": int}, primary_key="id")
    apply(catalog, DEBEZIUM, debezium(None, {"id": 1, "x": 2**53 + 1}))
    events = debezium(None, {"id": 2, "x": 0.5}), debezium(None, {"id": 3, "x": 1})

    assert [row["x"] for row in apply(catalog, DEBEZIUM, *events, dead_letter="bad")] == [2**53 + 1, 1]
    assert len(catalog.table("bad").read()) == 1


def test_a_maxwell_tombstone_deletes_only_in_the_table_that_it_names(catalog):
    apply(catalog, "maxwell-json", maxwell(None, {"id": 1}), maxwell(None, {"id": 2}))
    writer = ChangeWriter(catalog, "items", "maxwell-json")

    writer.add(None, '{"database": "shop", "table": "items", "pk.id": 1}')
    writer.commit()
    with pytest.raises(InvalidArgumentError, match=r"is for shop\.users"):
        writer.add(None, '{"database": "shop", "table": "users", "pk.id": 2}')

    assert stored(catalog) == [{"id": 2}]


def test_a_canal_set_with_more_bits_than_members_is_refused(catalog):
    event = canal(None, {"id": 1, "years": "2020"}, {"id": "int", "years": "set('2019','2020')"})

    with pytest.raises(BadChangeError, match="cannot hold '2020'"):
        apply(catalog, "canal-json", event)


@pytest.mark.parametrize(
    "options", [{"sequence.field": "n"}, {"rowkind.field": "op"}, {"ignore-delete": True}]
)
def test_a_table_that_would_drop_changes_is_refused(catalog, options):
    catalog.create_table("items", {"id": int, "n": int, "op": str}, primary_key="id", options=options)

    with pytest.raises(InvalidArgumentError, match="would drop some of the changes"):
        ChangeWriter(catalog, "items", DEBEZIUM)
