"""Fetch: long polling, limits, and offsets that are gone."""

import select

import pytest
from kio.schema.errors import ErrorCode

from queue_gateway.kafka._apis import Api
from tests.queue_gateway.kafka.clients import QUICK, Confluent, numbered, numbers
from tests.queue_gateway.kafka.serving import wait_until
from tests.queue_gateway.kafka.wire import batch, fetching, records_in

LONG_MS = 30_000


def offsets(answer):
    return [record.offset for record in records_in(answer.records)]


def test_a_fetch_waits_for_a_commit_by_any_writer(wire, topic):
    wire.send(Api.FETCH, **fetching("t", 0, max_wait=LONG_MS))
    assert not select.select([wire.socket], [], [], 0.05)[0]

    topic.write([{"value": b"late"}], bucket=0)

    (answer,) = wire.receive().responses[0].partitions
    assert ([record.value for record in records_in(answer.records)], answer.high_watermark) == ([b"late"], 1)


def test_a_fetch_waits_for_its_minimum_size_and_ends_empty_at_its_deadline(gateway, connect, wire, topic):
    wire.send(Api.FETCH, **fetching("t", 0, max_wait=LONG_MS, min_bytes=2500))
    for _ in range(3):
        connect(gateway).produce("t", batch([bytes(1000)]))

    assert offsets(wire.receive().responses[0].partitions[0]) == [0, 1, 2]
    assert offsets(wire.fetch("t", 3, max_wait=20)) == []


def test_a_size_limit_gives_every_record_in_several_fetches_and_never_stalls(wire, topic):
    topic.write([{"value": bytes(100_000 if n == 150 else 1000)} for n in range(300)], bucket=0)

    fetched = [[-1]]
    while fetched[-1][-1] < 299:
        fetched.append(offsets(wire.fetch("t", fetched[-1][-1] + 1, max_bytes=70_000)))

    assert [offset for some in fetched[1:] for offset in some] == list(range(300))
    assert [150] in fetched
    assert max(map(len, fetched)) <= 70


def test_offsets_outside_the_table_are_out_of_range(wire, catalog):
    topic = catalog.create_topic("t", options={"queue.retention-time": "0 ms", "write-only": True})
    topic.write([{"value": b"old"}] * 3)
    wait_until(lambda: topic.maintain() and topic.offsets()["start_offset"][0].as_py() == 3)

    codes = [wire.fetch("t", offset).error_code for offset in (-1, 2, 3, 4)]

    assert [code == ErrorCode.offset_out_of_range for code in codes] == [True, True, False, True]
    assert [wire.offset_at("t", which).offset for which in (-2, -1)] == [3, 3]


def test_a_client_steps_over_the_offsets_that_a_rollback_removed(gateway, catalog, client):
    topic = catalog.create_topic("t")
    kept = topic.write([{"value": b"0"}])
    topic.write([{"value": b"-1"}] * 2)
    topic.rollback(kept)

    with client(gateway.address, "t", "g", **QUICK) as reader:
        found = reader.take(1)
        topic.write([{"value": b"3"}])
        found += reader.take(1)

    assert [(record.value, record.offset) for record in found] == [(b"0", 0), (b"3", 3)]


def test_a_client_that_stands_within_what_a_rollback_removed_gets_all_that_follows(wire, catalog):
    topic = catalog.create_topic("t")
    kept = topic.write([{"value": b"0"}])
    topic.write([{"value": b"-1"}] * 3)
    topic.rollback(kept)
    topic.write([{"value": b"4"}])

    for offset in (1, 2, 3):
        assert [(one.offset, one.value) for one in records_in(wire.fetch("t", offset).records)] == [(4, b"4")]


def test_one_fetch_gives_the_records_on_both_sides_of_a_gap(wire, catalog):
    topic = catalog.create_topic("t")
    kept = topic.write([{"value": b"0"}])
    topic.write([{"value": b"-1"}] * 3)
    topic.rollback(kept)
    topic.write([{"value": b"4"}, {"value": b"5"}])

    found = records_in(wire.fetch("t", 0).records)

    assert [(one.offset, one.value) for one in found] == [(0, b"0"), (4, b"4"), (5, b"5")]


def test_a_waiting_fetch_hears_that_its_topic_was_dropped(wire, catalog, topic):
    wire.send(Api.FETCH, **fetching("t", 0, max_wait=LONG_MS))

    catalog.drop_table("t")

    wire.receive()
    wait_until(lambda: wire.fetch("t", 0).error_code == ErrorCode.unknown_topic_or_partition)


@pytest.mark.parametrize("any_catalog", ["s3"], indirect=True)
def test_a_topic_on_s3_is_written_read_and_committed(serve, any_catalog):
    gateway = serve(any_catalog)

    Confluent.send(gateway.address, "t", numbered(50), enable_idempotence=True)
    with Confluent(gateway.address, "t", "g", **QUICK) as reader:
        assert numbers(reader.take(50)) == list(range(50))

    assert any_catalog.table("t").lag()["offset"].to_pylist() == [50]


def test_an_answer_has_no_record_twice_where_it_meets_what_another_client_has_read(gateway, wire, catalog):
    table = catalog.create_topic("t", options={"write-only": True})
    for start in range(0, 700, 10):
        table.write([{"value": b"%d" % n} for n in range(start, start + 10)])
    wire.fetch("t", 595)  # a read from 0 takes only so many files, and ends among these rows

    found = offsets(wire.fetch("t", 0))

    assert found == list(range(len(found)))
    with Confluent(gateway.address, "t", "g", **QUICK) as reader:
        assert numbers(reader.take(700)) == list(range(700))
