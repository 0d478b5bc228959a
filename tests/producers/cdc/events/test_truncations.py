"""Truncations and other DDL that removes rows: among merged tables, and out of order."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from threading import Event

import pytest

from producers.cdc import ChangeWriter, apply_kafka
from producers.cdc._apply.target_table import TargetTable
from tests.producers.cdc.events.messages import apply, canal, debezium, maxwell, stored
from tests.producers.cdc.events.test_event_order import KEYS_BY_BUCKET, event, record
from tests.queue_cli.running import wait_until
from tests.support.databases import new_name
from tests.support.kafka import on_kafka

DEBEZIUM = "debezium-json"


def ids(rows):
    return [row["id"] for row in rows]


def canal_ddl(sql, table="items"):
    kind = {"DROP TABLE": "ERASE", "DROP TEMPO": "ERASE", "ALTER TABL": "ALTER"}.get(sql[:10], "QUERY")
    return {"type": kind, "isDdl": True, "database": "shop", "table": table, "sql": sql, "data": None}


def maxwell_ddl(sql, table="items"):
    kind = "table-drop" if sql.startswith("DROP TABLE") else "table-alter"
    return {"type": kind, "database": "shop", "table": table, "sql": sql}


with_ddl = pytest.mark.parametrize(
    ("format", "spell", "ddl"), [("canal-json", canal, canal_ddl), ("maxwell-json", maxwell, maxwell_ddl)]
)


@pytest.mark.parametrize("runs", [1, 2])
def test_a_truncation_spares_the_tables_that_are_merged_with_its_own(catalog, runs):
    notices = []
    inserts = [debezium(None, {"id": key}, table=f"items_{key}") for key in (1, 2)]
    truncation = debezium(None, None, "t", table="items_2")

    for part in [[*inserts, truncation]] if runs == 1 else [inserts, [truncation]]:
        writer = ChangeWriter(
            catalog, "items", DEBEZIUM, primary_key="id", source_table="items_*", on_notice=notices.append
        )
        writer.add_batch(list(map(json.dumps, part)))
        writer.commit(len(part))

    assert ids(stored(catalog)) == [1, 2]
    assert ["truncated shop.public.items_2" in notice for notice in notices] == [True]


def test_a_truncation_spares_the_table_that_another_producer_has_merged(catalog):
    for key in 1, 2:
        apply(catalog, DEBEZIUM, debezium(None, {"id": key}, table=f"items_{key}"), producer_id=f"of-{key}")

    rows = apply(catalog, DEBEZIUM, debezium(None, None, "t", table="items_2"), producer_id="of-2")

    assert ids(rows) == [1, 2]


@pytest.mark.parametrize(("pattern", "left"), [("items*", [1]), ("items", [])])
def test_a_truncation_spares_what_a_pattern_may_have_merged_before_tables_were_recorded(
    catalog, pattern, left
):
    apply(catalog, DEBEZIUM, debezium(None, {"id": 1}), source_table=pattern)
    target = TargetTable(catalog, "items", "changes", None, print)
    target.commit(None, target.claim() | {"learnt": {}})

    assert ids(apply(catalog, DEBEZIUM, debezium(None, None, "t"), source_table=pattern)) == left


@pytest.mark.parametrize(("truncated", "left"), [("items_1", []), ("items_2", [1])])
def test_a_truncation_under_a_pattern_deletes_the_rows_if_all_are_its_tables(catalog, truncated, left):
    apply(catalog, DEBEZIUM, debezium(None, {"id": 1}, table="items_1"), source_table="items_*")

    rows = apply(catalog, DEBEZIUM, debezium(None, None, "t", table=truncated), source_table="items_*")

    assert ids(rows) == left


@with_ddl
def test_a_table_that_is_dropped_and_made_anew_loses_its_old_rows(catalog, format, spell, ddl):
    notices = []
    others = ddl("DROP TABLE other", "other"), ddl("DROP TEMPORARY TABLE items")
    assert ids(apply(catalog, format, spell(None, {"id": 1}), *others, spell(None, {"id": 2}))) == [1, 2]

    assert ids(apply(catalog, format, ddl("DROP TABLE `items`"), on_notice=notices.append)) == [1, 2]

    assert ids(apply(catalog, format, spell(None, {"id": 4}), spell(None, {"id": 5}))) == [4, 5]
    assert ["dropped shop.items" in notice for notice in notices] == [True]


@with_ddl
@pytest.mark.parametrize(
    ("sql", "is_told"),
    [
        ("ALTER TABLE items TRUNCATE PARTITION p0", True),
        ("ALTER TABLE other EXCHANGE PARTITION p0 WITH TABLE `items`", True),
        ("RENAME TABLE items TO old, new TO items", True),
        ("DROP DATABASE shop", True),
        ("ALTER TABLE other DROP PARTITION p0", False),
        ("ALTER TABLE items RENAME INDEX a TO b", False),
    ],
)
def test_ddl_that_removes_rows_without_events_is_told(catalog, format, spell, ddl, sql, is_told):
    notices = []

    apply(catalog, format, spell(None, {"id": 1}), ddl(sql), on_notice=notices.append)

    assert [sql in notice for notice in notices] == [True] * is_told


def test_a_row_that_a_truncation_has_overtaken_stays_deleted(catalog):
    catalog.create_table("items", {"id": int}, primary_key="id")
    apply(catalog, DEBEZIUM, event("c", {"id": 1}, 1), event("t", None, 3))

    rows = apply(catalog, DEBEZIUM, event("c", {"id": 2}, 2), event("c", {"id": 4}, 4))

    assert ids(rows) == [4]


def test_a_late_truncation_is_told_and_applying_the_events_again_mends_it(catalog):
    catalog.create_table("items", {"id": int}, primary_key="id")
    notices, events = [], [event("c", {"id": 1}, 1), event("c", {"id": 3}, 3), event("t", None, 2)]
    apply(catalog, DEBEZIUM, *events, on_notice=notices.append)
    assert "apply the events again" in notices[0]

    assert ids(apply(catalog, DEBEZIUM, *events)) == [3]


def test_the_rows_that_overtook_a_truncation_are_read_again_from_a_topic_of_ours(qtab, catalog):
    def at(bucket, op, lsn):
        place = {"key": KEYS_BY_BUCKET[bucket], "timestamp": datetime.fromtimestamp(lsn / 1000, UTC)}
        return record(event(op, {"id": lsn} if op == "c" else None, lsn)) | place

    topic = catalog.create_topic("events", 3)
    catalog.create_table("items", {"id": int}, primary_key="id")

    for records in [at(1, "c", 1), at(1, "c", 4)], [at(0, "t", 3), at(2, "c", 2), at(2, "c", 5)]:
        topic.write(records)
        result = qtab.run("produce", "items", "topic://events", "--format", DEBEZIUM)
        assert (result.exit_code, result.stderr) == (0, "")

    assert ids(stored(catalog)) == [4, 5]


@on_kafka
@pytest.mark.parametrize("follow", [False, True])
def test_the_rows_that_overtook_a_truncation_are_read_again(catalog, broker, follow):
    def send(partition, op, lsn):
        value = json.dumps(event(op, {"id": lsn} if op == "c" else None, lsn))
        broker.send(topic, [{"value": value, "partition": partition, "timestamp": lsn}])

    def run(**arguments):
        writer = ChangeWriter(catalog, "items", DEBEZIUM, on_notice=notices.append)
        apply_kafka(writer, broker.url(topic), **arguments)

    notices, stop = [], Event()
    catalog.create_table("items", {"id": int}, primary_key="id")
    broker.create_topic(topic := new_name(), 3)
    for lsn in 1, 4, 5:
        send(1, "c", lsn)
    with ThreadPoolExecutor(1) as pool:
        try:
            running = pool.submit(run, follow=follow, should_stop=stop.is_set)
            wait_until(lambda: ids(stored(catalog)) == [1, 4, 5] and (follow or running.done()))
            send(0, "t", 3)
            send(2, "c", 2)
            send(2, "c", 6)
            if follow:
                wait_until(lambda: ids(stored(catalog)) == [4, 5, 6])
            else:
                run()
        finally:
            stop.set()

    running.result()
    assert (ids(stored(catalog)), notices) == ([4, 5, 6], [])
