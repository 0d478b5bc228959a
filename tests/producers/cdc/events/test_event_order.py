"""Debezium's events as a topic delivers them: repeated after a crash, and spread over partitions."""

import json
from datetime import UTC, datetime
from itertools import count
from random import Random

import pytest

from producers.cdc import ChangeWriter, SourceError
from tests.producers.cdc.events.messages import apply, debezium, stored
from tests.producers.cdc.sources import by_key

UNAVAILABLE = "__debezium_unavailable_value"
NOW = datetime(2025, 1, 1, tzinfo=UTC)
KEYS_BY_BUCKET = [b"f", b"a", b"b"]  # Kafka's hash puts each in another of three buckets


def event(op, row, lsn, *, commit=None, sent=None, committed=None):
    """By default each is a transaction of its own, and is sent once."""
    message = debezium(row if op == "d" else None, None if op == "d" else row, op, lsn=lsn)
    place = {"sequence": json.dumps([str(commit or lsn), str(lsn)], separators=(",", ":"))}
    message["source"] |= place | {"ts_ms": committed or commit or lsn}
    return message | {"ts_ms": sent or lsn}


def record(message, **headers):
    row = message["after"] or message["before"]
    return {
        "key": row and json.dumps({"id": row["id"]}).encode(),
        "value": json.dumps(message).encode(),
        "headers": [
            {"key": f"__debezium.{name}", "value": b'{"id":%d}' % key} for name, key in headers.items()
        ],
        "timestamp": NOW,
    }


def move(old, new, lsn, **more):
    delete = record(event("d", {"id": old, "note": None}, lsn, **more), newkey=new)
    insert = record(event("c", {"id": new, "note": UNAVAILABLE}, lsn, **more), oldkey=old)
    return [delete, delete | {"value": None}, insert]


@pytest.fixture
def deliver(qtab, catalog):
    """Adds records to a topic, applies it in a run of its own, and returns the number of changes."""

    def deliver(*records, buckets=1):
        catalog.create_topic("events", buckets, exist_ok=True).write(records)
        result = qtab.run("produce", "items", "topic://events", "--format", "debezium-json")
        assert (result.exit_code, result.stderr) == (0, "")
        return json.loads(result.stdout)["rows"]

    return deliver


def test_a_replay_changes_no_row_wherever_a_run_ends_in_it(catalog, deliver):
    def history(sent):
        first, second = ({"id": 1, "note": note} for note in ("first", "second"))
        return [
            record(event("c", first, 1, sent=sent)),
            *move(1, 2, 2, sent=sent),
            record(event("c", second, 3, sent=sent)),
            record(event("c", {"id": 3, "note": None}, 4, sent=sent)),
        ]

    deliver(*history(sent=10))
    rows = stored(catalog)

    for repeat in history(sent=20):
        deliver(repeat)
        assert stored(catalog) == rows
    assert [row["note"] for row in rows] == ["second", "first", None]


@pytest.mark.parametrize(
    "earlier",
    [
        pytest.param({"lsn": 5, "commit": 11, "committed": 10, "sent": 20}, id="a long transaction"),
        pytest.param({"lsn": 5, "committed": 15, "sent": 20}, id="a restored database"),
        pytest.param({"lsn": 5, "sent": 5}, id="partitions that were copied into one"),
    ],
)
def test_an_event_that_is_earlier_in_the_log_is_applied_if_it_is_no_repeat(catalog, deliver, earlier):
    deliver(record(event("c", {"id": 1}, 10)), record(event("c", {"id": 2}, **earlier)))

    assert stored(catalog) == [{"id": 1}, {"id": 2}]


def test_a_repeat_is_applied_if_its_original_has_expired(qtab, catalog):
    topic = catalog.create_topic("events")
    topic.write([record(event("c", {"id": 1}, 1))])
    topic.write([record(event("c", {"id": 2}, 2)), record(event("c", {"id": 1}, 1, sent=9))], overwrite=True)

    qtab("produce", "items", "topic://events", "--format", "debezium-json", "--allow-missing-start")

    assert stored(catalog) == [{"id": 1}, {"id": 2}]


@pytest.mark.parametrize("seed", range(4))
def test_a_table_equals_its_source_though_crashes_lose_and_repeat_events_in_each_partition(
    catalog, deliver, seed
):
    chance, source, history = Random(seed), {}, []
    for lsn in range(1, 120):
        key, roll = chance.randrange(12), chance.random()
        if roll < 0.03:
            history.append(("t", None, lsn))
            source.clear()
        elif roll < 0.3 and key in source:
            history.append(("d", source.pop(key), lsn))
        else:
            source[key] = {"id": key, "version": lsn}
            history.append(("u", source[key], lsn))
    clock, start, committed = count(1000), 0, {}
    while start < len(history):  # each connector but the last dies with the end of some partitions unsent
        stop, records = start + 30, []
        lost_from = {key: chance.randint(stop - 8, stop) for key in range(3)}
        for at, (op, row, lsn) in enumerate(history[start:stop], start):
            sent, bucket = next(clock), row["id"] % 3 if row else 0
            message = event(op, row, lsn, sent=sent, committed=committed.setdefault(lsn, sent))
            if stop >= len(history) + 8 or at < lost_from[bucket]:
                key = {"key": KEYS_BY_BUCKET[bucket], "timestamp": datetime.fromtimestamp(sent, UTC)}
                records.append(record(message) | key)
        catalog.create_table("items", {"id": int, "version": int}, primary_key="id", exist_ok=True)
        deliver(*records, buckets=3)
        start = stop - chance.randint(8, 20)

    assert len(catalog.table("events").offsets()) == 3
    assert stored(catalog) == by_key(source.values())


def test_a_repeat_is_applied_if_its_original_may_have_been_lost_before_partitions_were_added(
    catalog, deliver
):
    def in_bucket(bucket, key, sent):
        at = {"key": KEYS_BY_BUCKET[bucket], "timestamp": datetime.fromtimestamp(sent, UTC)}
        return record(event("c", {"id": key}, key, sent=sent)) | at

    catalog.create_table("items", {"id": int}, primary_key="id")

    deliver(in_bucket(1, 3, sent=10), in_bucket(2, 1, sent=20), in_bucket(1, 2, sent=21), buckets=3)

    assert stored(catalog) == [{"id": 1}, {"id": 2}, {"id": 3}]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)], ids=["the delete first", "the insert first"])
def test_a_moved_row_keeps_its_large_value_though_each_half_comes_in_a_run_of_its_own(
    catalog, deliver, order
):
    deliver(record(event("c", {"id": 1, "note": "long"}, 1)))

    for index in order:
        deliver(move(1, 2, 2)[index])

    assert stored(catalog) == [{"id": 2, "note": "long"}]
    assert "moving" not in str(catalog.table("items").producers().to_pylist())


def test_a_moved_row_keeps_its_large_value_across_commits_without_headers(catalog):
    writer = ChangeWriter(catalog, "items", "debezium-json", primary_key="id")
    inserts = [record(event("c", {"id": key, "note": f"of {key}"}, key)) for key in (1, 5)]

    for records in inserts, move(1, 2, 6)[:1], move(1, 2, 6)[1:] + move(5, 1, 7):
        writer.add_batch([one["value"] for one in records], [one["key"] for one in records])
        writer.commit()

    assert stored(catalog) == [{"id": 1, "note": "of 5"}, {"id": 2, "note": "of 1"}]


@pytest.mark.parametrize(
    ("items", "toast_nulls", "is_kept"),
    [(3, None, False), (3, "keep", False), (900, "keep", True), (900, "store", False)],
)
def test_a_null_replaces_an_array_that_was_small_or_if_the_user_says_so(catalog, items, toast_nulls, is_kept):
    (row,) = apply(catalog, "debezium-json", event("c", {"id": 1, "list": [0.5] * items}, 1))
    update = event("u", {"id": 1, "list": None}, 2)

    rows = apply(catalog, "debezium-json", update, toast_nulls=toast_nulls)

    assert rows == [row if is_kept else {"id": 1, "list": None}]


def test_a_null_for_a_large_array_is_in_doubt_only_if_the_log_lacked_the_old_row(catalog):
    row = {"id": 1, "list": [0.5] * 900}
    insert, update = event("c", row, 1), event("u", {"id": 1, "list": None}, 2)

    with pytest.raises(SourceError, match=r"At event 2: .*'list'"):
        apply(catalog, "debezium-json", insert, update, dead_letter="bad")

    assert apply(catalog, "debezium-json", insert, update | {"before": row}) == [{"id": 1, "list": None}]


def test_a_moved_row_takes_a_null_if_the_log_had_its_old_row_in_an_earlier_run(catalog, deliver):
    row = {"id": 1, "list": [0.5] * 900}
    deliver(record(event("c", row, 1)))

    deliver(record(event("d", row, 2), newkey=2))
    deliver(record(event("c", {"id": 2, "list": None}, 2), oldkey=1))

    assert stored(catalog) == [{"id": 2, "list": None}]
